"""The exact minimum of a small quadratic plus the L1 term, on the face where the weights are.

This is the classical active-set step. Unlike a projected one, it is sure of progress where columns
are dependent, as one-hot ones are. But it takes a factorisation for each coefficient that leaves.
"""

from __future__ import annotations

import math

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array

#: No pivot is below this share of its diagonal entry. Along a flat direction the step is then very
#: long, and ends at the face's edge.
MIN_PIVOT = 1e-11


@kernel
def minimise_on_face(
    matrix: Array,
    diagonal: Array,
    w: Array,
    gradient: Array,
    lasso: Array,
    lower: Array,
    upper: Array,
    free: Array,
    step: Array,
    factor: Array,
) -> None:
    """Changes ``w`` and ``gradient``. The last three are scratch space."""
    for _ in range(len(w)):
        count = 0
        for j in range(len(w)):
            if lower[j] < w[j] < upper[j] and (w[j] != 0 or not lasso[j]) and diagonal[j] > 1e-200:
                free[count], count = j, count + 1
        for i in range(count):  # a row of the upper Cholesky factor, with the slope as last column
            j, row, whole = free[i], factor[i, i : count + 1], i - i % 4
            for k in range(count - i):
                row[k] = matrix[j, free[i + k]]
            row[0], row[-1] = diagonal[j], -gradient[j] - math.copysign(lasso[j], w[j])
            for k in range(0, whole, 4):  # four at a time, to write the row less often
                p, q, r, s = factor[k, i:], factor[k + 1, i:], factor[k + 2, i:], factor[k + 3, i:]
                by_p, by_q, by_r, by_s = p[0], q[0], r[0], s[0]
                for m in range(len(row)):
                    row[m] -= by_p * p[m] + by_q * q[m] + by_r * r[m] + by_s * s[m]
            for k in range(whole, i):
                p, by_p = factor[k, i:], factor[k, i]
                for m in range(len(row)):
                    row[m] -= by_p * p[m]
            row[0] = max(row[0], MIN_PIVOT * diagonal[j])
            scale = 1 / math.sqrt(row[0])
            for m in range(len(row)):
                row[m] *= scale
        length, leaving, edge = 1.0, -1, 0.0
        for i in range(count - 1, -1, -1):
            j, move, row, solved = (
                free[i],
                factor[i, count],
                factor[i, i + 1 : count],
                step[i + 1 :],
            )
            for m in range(len(row)):
                move -= row[m] * solved[m]
            step[i] = move = move / factor[i, i]
            if not abs(move) < math.inf:
                return
            end = upper[j] if move > 0 else lower[j]
            end = 0.0 if lasso[j] and w[j] * end < 0 else end
            if move != 0 and (end - w[j]) / move < length:
                length, leaving, edge = (end - w[j]) / move, j, end
        for i in range(count):
            j = free[i]
            new = edge if j == leaving else min(max(w[j] + length * step[i], lower[j]), upper[j])
            move, own, w[j] = new - w[j], gradient[j], new
            for k in range(len(w)):
                gradient[k] += move * matrix[j, k]
            gradient[j] = own + move * diagonal[j]
        if leaving < 0:
            return
