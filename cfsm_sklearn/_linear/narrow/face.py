"""The exact minimum of a quadratic plus the L1 term, on the face where the weights are.

This is the classical active-set step. Unlike a projected one, it is sure of progress where columns
are dependent, as one-hot ones are, or outnumber the rows. It factors the face's Hessian once, and
takes each coefficient that leaves out of the factor by Givens rotations.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.linalg import lapack

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array

#: These shares of the diagonal are added to it, until it has a factor. Along a flat direction the
#: step is then very long, and ends at the face's edge.
DAMPINGS = 1e-13, 1e-10, 1e-7


def minimise_on_face(
    matrix: Array,
    diagonal: Array,
    w: Array,
    gradient: Array,
    lasso: Array,
    lower: Array,
    upper: Array,
) -> None:
    """Change ``w`` and ``gradient``. The diagonal of ``matrix`` is ignored."""
    free = np.flatnonzero(
        (lower < w) & (w < upper) & ((w != 0) | (lasso == 0)) & (diagonal > 1e-200)
    )
    for damping in DAMPINGS if len(free) else ():
        face = matrix.take(free, 0).take(free, 1)
        face.flat[:: len(free) + 1] = diagonal[free] * (1 + damping)
        factor, failed = lapack.dpotrf(face.T, 1, 0, 1)
        if not failed:
            start, pull = w.copy(), -gradient[free] - np.copysign(lasso[free], w[free])
            _walk(factor.T, free, pull, np.empty(len(free)), w, lasso, lower, upper)
            step = w - start
            gradient += step.dot(matrix) + (diagonal - matrix.diagonal()) * step
            return


@kernel
def _walk(
    factor: Array,
    free: Array,
    pull: Array,
    step: Array,
    w: Array,
    lasso: Array,
    lower: Array,
    upper: Array,
) -> None:
    """Step towards the minimum, and go on without each weight that meets an edge on the way."""
    count = len(free)
    for i in range(count):  # the forward solve, which the rotations then keep true
        pull[i] = known = pull[i] / factor[i, i]
        row, rest = factor[i, i + 1 : count], pull[i + 1 :]
        for m in range(len(row)):
            rest[m] -= known * row[m]
    while count:
        length, leaving, edge, size = 1.0, -1, 0.0, 0.0
        for i in range(count - 1, -1, -1):
            j, move, row, solved = free[i], pull[i], factor[i, i + 1 : count], step[i + 1 :]
            for m in range(len(row)):
                move -= row[m] * solved[m]
            step[i] = move = move / factor[i, i]
            size += abs(move)
            end = upper[j] if move > 0 else lower[j]
            end = 0.0 if lasso[j] and not w[j] * end > 0 else end
            if move != 0 and (end - w[j]) / move < length:
                length, leaving, edge = max((end - w[j]) / move, 0.0), i, end
        if not size < math.inf:
            break
        for i in range(count):
            j = free[i]
            w[j] = edge if i == leaving else min(max(w[j] + length * step[i], lower[j]), upper[j])
            pull[i] *= 1 - length
        if leaving < 0:
            break
        count -= 1
        for i in range(count + 1):  # take out its column, which leaves one entry below each pivot
            row = factor[i, max(leaving, i - 1) : count + 1]
            for m in range(len(row) - 1):
                row[m] = row[m + 1]
        for i in range(leaving, count):
            free[i], above, below = free[i + 1], factor[i, i:count], factor[i + 1, i:count]
            radius = math.hypot(above[0], below[0])
            cos, sin = above[0] / radius, below[0] / radius
            for m in range(len(above)):
                above[m], below[m] = (
                    cos * above[m] + sin * below[m],
                    cos * below[m] - sin * above[m],
                )
            pull[i], pull[i + 1] = (
                cos * pull[i] + sin * pull[i + 1],
                cos * pull[i + 1] - sin * pull[i],
            )
