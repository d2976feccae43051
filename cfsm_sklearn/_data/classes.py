"""How a linear map's lines go with the classes.

It has one line for each active class, or one line in all for two: the second's log-odds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._typing import Array

#: The score of a class with no weight. Active scores sum to 0, so its probability is exactly 0.
INACTIVE = -1e4


def coefficients_of(
    w: Array, width: int, active: Sequence[int], targets: Targets
) -> tuple[Array, Array]:
    """The coefficients and intercept of each class or target. In ``w``, intercepts come last."""
    if w.shape[1] == width:
        w = np.pad(w, [(0, 0), (0, 1)])
    if isinstance(targets, Labels):
        by_code = _spread(w, active, range(targets.n_codes))
        if active:
            by_code[np.bincount(active, minlength=len(by_code)) == 0, -1] = INACTIVE
        w = by_code[targets.order]
    return w[:, :-1], w[:, -1]


def regroup(w: Array, old: Sequence[Any], new: Sequence[Any]) -> Array:
    """Weights for the ``new`` active classes that predict as those for the ``old`` ones did."""
    lines = _spread(w, old, new)
    if len(new) > 2:
        return lines - lines.mean(axis=0)
    return lines[1:] - lines[:1] if len(new) == 2 else np.zeros((1, w.shape[1]))


def _spread(w: Array, active: Sequence[Any], classes: Sequence[Any]) -> Array:
    """One line for each of ``classes``, which is 0 unless it is active."""
    lines = np.zeros((len(classes), w.shape[1]))
    if len(active) > 1:
        by_class = dict(zip(active, np.vstack([-w, w]) / 2 if len(active) == 2 else w, strict=True))
        for line, name in zip(lines, classes, strict=True):
            line[:] = by_class.get(name, 0)
    return lines
