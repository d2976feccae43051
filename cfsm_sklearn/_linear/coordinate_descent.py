"""Cyclic coordinate descent on a quadratic plus the L1 term, within the bounds.

Both kernels change ``w`` in place. They stop once a sweep gains a small share of what all have.
"""

from __future__ import annotations

import numpy as np

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array

SETTLED = 1e-4
#: Dependent columns leave slopes that equal the L1 term's but for rounding. Those weights stay 0.
TIE = 1e-10


@kernel
def on_matrix(
    matrix: Array,
    diagonal: Array,
    w: Array,
    gradient: Array,
    lasso: Array,
    lower: Array,
    upper: Array,
    n_sweeps: int,
) -> bool:
    """From the Hessian, whose own diagonal is ignored. This also changes ``gradient``.

    Returns whether any coefficient changed its sign, or left 0 or a bound.
    """
    total, is_new_face = 0.0, False
    for _ in range(n_sweeps):
        gain = 0.0
        for j in range(len(w)):
            pull = diagonal[j] * w[j] - gradient[j]
            if w[j] == 0 and abs(pull) < (1 + TIE) * lasso[j]:
                continue
            best = (pull - min(max(pull, -lasso[j]), lasso[j])) / diagonal[j]
            best = min(max(best, lower[j]), upper[j])
            move = best - w[j]
            if move != 0 and diagonal[j] > 1e-200:
                is_new_face |= (lasso[j] > 0 and best * w[j] <= 0) or not lower[j] < w[j] < upper[j]
                w[j], gain, own = best, gain + diagonal[j] * move**2, gradient[j]
                for k in range(len(w)):
                    gradient[k] += move * matrix[j, k]
                gradient[j] = own + move * diagonal[j]
        total += gain
        if not gain > SETTLED * total:
            break
    return is_new_face


@kernel
def on_columns(
    data: Array,
    indices: Array,
    indptr: Array,
    weight: Array,
    curvature: Array,
    is_softmax: bool,
    w: Array,
    gradient: Array,
    ridge: Array,
    lasso: Array,
    lower: Array,
    upper: Array,
    n_sweeps: int,
) -> None:
    """From the design matrix in CSC form, and the rows' curvature."""
    start, changes, total = w.copy(), np.zeros(curvature.shape), 0.0
    mean_change = np.zeros(len(weight))  # under each row's probabilities, for softmax
    for _ in range(n_sweeps):
        gain = 0.0
        for k in range(len(w)):
            for j in range(w.shape[1]):
                slope, stiffness = gradient[k, j] + ridge[j] * (w[k, j] - start[k, j]), ridge[j]
                for entry in range(indptr[j], indptr[j + 1]):
                    i = np.uint64(indices[entry])
                    share = data[entry] * weight[i] * curvature[k, i]
                    slope += share * (changes[k, i] - mean_change[i])
                    stiffness += share * data[entry] * (1 - is_softmax * curvature[k, i])
                pull = stiffness * w[k, j] - slope
                best = (pull - min(max(pull, -lasso[j]), lasso[j])) / stiffness
                best = min(max(best, lower[j]), upper[j])
                move = best - w[k, j]
                if move != 0 and stiffness > 1e-200:
                    w[k, j], gain = best, gain + stiffness * move**2
                    for entry in range(indptr[j], indptr[j + 1]):
                        i = np.uint64(indices[entry])
                        changes[k, i] += move * data[entry]
                        mean_change[i] += is_softmax * curvature[k, i] * move * data[entry]
        total += gain
        if not gain > SETTLED * total:
            return
