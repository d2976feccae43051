"""A change of variables between the columns that are held and the features that they stand for.

The rows hold ``x``, and the features are ``z = x * scale + shift``. The score ``z·v + b`` equals
``x·w + c`` for ``w = v * scale`` and ``c = b + shift·v``. The solvers work with ``w`` and ``c``. So
the losses do not depend on the scaling, and it moves only the penalty, which touches no row.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._typing import Array, Table


class Scaling(NamedTuple):
    scale: Array
    shift: Array

    @classmethod
    def of(cls, scale: Array | None, shift: Array | None, width: int) -> Scaling:
        scaling = cls(
            scale=np.ones(width) if scale is None else np.array(scale, float),
            shift=np.zeros(width) if shift is None else np.array(shift, float),
        )
        if scaling.scale.shape != (width,) or scaling.shift.shape != (width,):
            raise ValueError(
                f"A scaling needs one scale and one shift for each of {width} columns."
            )
        if not (np.isfinite(scaling).all() and scaling.scale.all()):
            raise ValueError("A scaling must be finite, and have no scale of 0.")
        return scaling

    def transform(self, x: Table) -> Table:
        """Return the features of these rows, in float64."""
        if not sparse.issparse(x):
            return x * self.scale + self.shift
        z = sparse.csr_array((x.data * self.scale[x.indices], x.indices, x.indptr), x.shape)
        if not self.shift.any():
            return z
        return z + sparse.csr_array(np.ones((x.shape[0], 1))) @ sparse.csr_array(self.shift[None])

    def convert_weights(self, weights: Array, bounds: Array | None) -> Array:
        """Return the features' weights, within ``bounds``, from those of the columns."""
        coef = weights[:, : len(self.scale)] / self.scale + 0.0
        if bounds is not None:  # the division may round a coefficient past its bound
            coef = coef.clip(*bounds)
        return np.hstack([coef, weights[:, len(self.scale) :] - coef.dot(self.shift)[:, None]])

    def restore_weights(self, weights: Array) -> Array:
        """Return the columns' weights, from those of the features."""
        coef, intercept = weights[:, : len(self.scale)], weights[:, len(self.scale) :]
        return np.hstack([coef * self.scale, intercept + coef.dot(self.shift)[:, None]])

    def take(self, source: Array) -> Scaling:
        """Return that of the columns at ``source``. A new one, at -1, is left as it is."""
        return Scaling(np.append(self.scale, 1.0)[source], np.append(self.shift, 0.0)[source])

    def convert_penalty(self, penalty: Penalty) -> Penalty:
        """Return the penalty on the columns' weights, from that on the features'."""
        bounds = None
        if penalty.bounds is not None:
            one, other = penalty.bounds[0] * self.scale, penalty.bounds[1] * self.scale
            bounds = np.minimum(one, other) + 0.0, np.maximum(one, other) + 0.0
        sizes = penalty.n_features, penalty.intercept
        return Penalty(penalty.l1, penalty.l2, bounds, *sizes, spread=1 / np.abs(self.scale))
