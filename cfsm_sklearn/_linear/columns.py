"""Move arrays to another set of columns, as categories, words and knots come and go.

``source`` gives each new feature's old column, or -1. The intercept's column stays last.
"""

from __future__ import annotations

import numpy as np

from cfsm_sklearn._typing import Array


def take_columns(values: Array, source: Array, n_features: int, axis: int = -1) -> Array:
    """Return a copy of ``values``, which had ``n_features``, with 0 for each new feature."""
    places = np.append(source, np.arange(n_features, values.shape[axis]))
    taken = values.take(places, axis)
    np.moveaxis(taken, axis, 0)[places < 0] = 0
    return taken
