"""The arithmetic around a Newton step, compiled: a small call is mostly the cost of starting it.

A gradient or a step has one line for each output that shares the Hessian.
"""

from __future__ import annotations

import math

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array


@kernel
def assemble(
    matrix: Array,
    ridge: Array,
    gross_gradient: Array,
    gross_diagonal: Array,
    diagonal: Array,
) -> tuple[float, float]:
    """Set ``diagonal`` to that of ``matrix`` plus ``ridge``. Return the length of the gross
    gradient under it, and the largest ratio of the gross diagonal to it, or NaN."""
    squares, cancellation = 0.0, 0.0
    for j in range(len(matrix)):
        diagonal[j] = max(matrix[j, j] + ridge[j], 1e-250)
        if not gross_diagonal[j] / diagonal[j] <= cancellation and cancellation == cancellation:
            cancellation = gross_diagonal[j] / diagonal[j]
        for line in range(len(gross_gradient)):
            squares += (gross_gradient[line, j] / math.sqrt(diagonal[j])) ** 2
    return math.sqrt(squares), cancellation


@kernel
def with_diagonal(matrix: Array, diagonal: Array, factor: float, out: Array) -> None:
    """Set the upper triangle of ``out`` to that of ``matrix``, with ``factor * diagonal``."""
    for i in range(len(matrix)):
        source, target = matrix[i, i:], out[i, i:]
        for j in range(len(source)):
            target[j] = source[j]
        target[0] = factor * diagonal[i]


@kernel
def least_pivot(factor: Array, diagonal: Array) -> float:
    """Of a Cholesky factor, as a share of the matrix's diagonal entry. 0 if one is NaN."""
    least = 1.0
    for j in range(len(diagonal)):
        share = factor[j, j] ** 2 / diagonal[j]
        least = min(least, share) if share == share else 0.0
    return least


@kernel
def measure(
    step: Array, gradient: Array, hessian: Array, diagonal: Array, w: Array, squares: Array
) -> tuple[float, float, float, float]:
    """The step's length under ``diagonal``, its product with ``gradient``, its ``eᵀHe``, and the
    length of ``abs(w) @ sqrt(squares)``. With an empty ``hessian``, ``eᵀHe`` is left 0."""
    length = slope = stiffness = size = 0.0
    for line in range(len(step)):
        e = step[line]
        for j in range(len(e)):
            length += diagonal[j] * e[j] ** 2
            slope += e[j] * gradient[line, j]
        for j in range(len(hessian)):
            below, row = 0.0, hessian[j]
            for k in range(j):
                below += row[k] * e[k]
            stiffness += e[j] * (2 * below + row[j] * e[j])
    for line in range(len(w)):
        total = 0.0
        for j in range(len(squares)):
            total += abs(w[line, j]) * math.sqrt(squares[j])
        size += total * total
    return math.sqrt(length), slope, stiffness, math.sqrt(size)
