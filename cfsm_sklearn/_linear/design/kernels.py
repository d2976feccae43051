"""Compiled loops over sparse rows. This imports Numba, so only training imports this.

Row ``i`` has the entries ``starts[i]:ends[i]`` of ``data`` and ``indices``, in rising order of
column. Indices are cast to unsigned, which spares Numba's test for negative ones.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array

#: The most outputs that one call of ``matvec`` or ``rmatvec`` takes.
MAX_LANES = 16
#: A zero for each output, padded to a multiple of four from three on. Its length is a part of its
#: type, and so is known to the compiler.
Lanes = tuple[float, ...]


def _vectors(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: int) -> Any:
    """Pointers to one line of a C-ordered array of ``count`` columns, as vectors of a size that
    the processor has."""
    start, size = context.make_array(kind)(context, builder, array).data, math.gcd(count, MAX_LANES)
    line = builder.gep(start, [builder.mul(index, index.type(count))])
    line = builder.bitcast(line, ir.VectorType(ir.DoubleType(), size).as_pointer())
    return [builder.gep(line, [index.type(part)]) for part in range(count // size)]


def _vector_axpy(_: Any, lanes: Any, a: Any, x: Any, i: Any, y: Any, j: Any) -> Any:
    """``y[j] += a * x[i]`` in vector operations, since LLVM does not vectorise so short a loop.

    ``x`` and ``y`` are C-ordered, with one column for each item of the tuple ``lanes``.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        sources = _vectors(context, builder, x, values[2], values[3], len(lanes))
        targets = _vectors(context, builder, y, values[4], values[5], len(lanes))
        factor = sources[0].type.pointee(ir.Undefined)
        for lane in range(factor.type.count):
            factor = builder.insert_element(factor, values[1], ir.IntType(32)(lane))
        for source, target in zip(sources, targets, strict=True):
            product = builder.fmul(factor, builder.load(source, align=8), flags=["contract"])
            total = builder.fadd(builder.load(target, align=8), product, flags=["contract"])
            builder.store(total, target, align=8)

    return types.void(lanes, types.float64, x, types.uint64, y, types.uint64), generate


def _on_stack(_: Any, lanes: Any) -> Any:
    """Room for two lines. Nothing else can point there, so LLVM keeps them in registers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once(builder, ir.DoubleType(), 2 * len(lanes))

    return types.CPointer(types.float64)(lanes), generate


_axpy: Any = intrinsic(_vector_axpy)
_scratch: Any = intrinsic(_on_stack)


@kernel
def matvec(
    data: Array,
    indices: Array,
    starts: Array,
    ends: Array,
    intercept: bool,
    lanes: Lanes,
    w: Array,
    out: Array,
) -> None:
    """Set ``out`` to ``(X @ w).T``."""
    # Entries go to two totals in turn, so that an addition need not wait for the one before.
    totals, one = carray(_scratch(lanes), (2, len(lanes))), np.uint64(1)
    for row in range(len(starts)):
        for lane in range(len(lanes)):
            totals[0, lane], totals[1, lane] = w[-1, lane] if intercept else 0.0, 0.0
        k, end = np.uint64(starts[row]), np.uint64(ends[row])
        while k + one < end:
            _axpy(lanes, data[k], w, indices[k], totals, 0)
            _axpy(lanes, data[k + one], w, indices[k + one], totals, 1)
            k += one + one
        if k < end:
            _axpy(lanes, data[k], w, indices[k], totals, 0)
        for lane in range(len(lanes)):
            if lane < len(out):
                out[lane, row] = totals[0, lane] + totals[1, lane]


@kernel
def rmatvec(
    data: Array,
    indices: Array,
    starts: Array,
    ends: Array,
    intercept: bool,
    lanes: Lanes,
    factors: Array,
    power: int,
    out: Array,
) -> None:
    """Add ``(factors @ X).T`` to ``out``, with ``abs(X) ** power`` for ``X`` if that is 1 or 2."""
    own = carray(_scratch(lanes), (2, len(lanes)))
    for lane in range(len(lanes)):
        own[1, lane] = 0
    for row in range(len(starts)):
        for lane in range(len(lanes)):
            own[0, lane] = factors[lane, row] if lane < len(factors) else 0.0
            own[1, lane] += own[0, lane]
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            value = np.float64(data[k])
            if power:
                value = abs(value) if power == 1 else value * value
            _axpy(lanes, value, own, 0, out, indices[k])
    for lane in range(len(lanes) if intercept else 0):
        out[-1, lane] += own[1, lane]


@kernel
def gram_product(
    data: Array,
    indices: Array,
    starts: Array,
    ends: Array,
    intercept: bool,
    weights: Array,
    direction: Array,
    out: Array,
) -> None:
    """Add ``X.T @ (weights * (X @ direction))`` to ``out``. Each row is read from memory once."""
    total, one = 0.0, np.uint64(1)
    for row in range(len(starts)):
        k = start = np.uint64(starts[row])
        end, even, odd = np.uint64(ends[row]), direction[-1] if intercept else 0.0, 0.0
        while k + one < end:
            even += data[k] * direction[np.uint64(indices[k])]
            odd += data[k + one] * direction[np.uint64(indices[k + one])]
            k += one + one
        if k < end:
            even += data[k] * direction[np.uint64(indices[k])]
        factor = weights[row] * (even + odd)
        total += factor
        for entry in range(start, end):
            out[np.uint64(indices[entry])] += factor * data[entry]
    if intercept:
        out[-1] += total


@kernel
def add_moments(
    data: Array,
    indices: Array,
    starts: Array,
    ends: Array,
    intercept: bool,
    weight: Array,
    curvature: Array,
    residual: Array,
    sign: float,
    hessian: Array,
    gradient: Array,
    gross_gradient: Array,
    gross_diagonal: Array,
) -> None:
    """As ``Design.add_moments``."""
    last = len(hessian) - 1
    for row in range(len(starts)):
        start, end = np.uint64(starts[row]), np.uint64(ends[row])
        gross = weight[row] * curvature[0, row]
        for k in range(start, end):
            value, column = sign * gross * data[k], np.uint64(indices[k])
            for other in range(start, k + np.uint64(1)):
                hessian[column, np.uint64(indices[other])] += value * data[other]
            gross_diagonal[column] += gross * data[k] * data[k]
            if intercept:
                hessian[last, column] += value
        if intercept:
            hessian[last, last] += sign * gross
            gross_diagonal[last] += gross
        for line in range(len(residual)):
            slope = sign * weight[row] * residual[line, row]
            for k in range(start, end):
                gradient[line, np.uint64(indices[k])] += slope * data[k]
                gross_gradient[line, np.uint64(indices[k])] += abs(slope * data[k])
            if intercept:
                gradient[line, last] += slope
                gross_gradient[line, last] += abs(slope)
    for first in range(0, len(hessian), 16):  # in strips, which stay in the cache
        for i in range(first, len(hessian)):
            for j in range(first, min(first + 16, i)):
                hessian[j, i] = hessian[i, j]


@kernel
def quadratic_forms(
    data: Array, indices: Array, starts: Array, ends: Array, intercept: bool, matrix: Array
) -> Array:
    """``x @ matrix @ x`` for each row ``x``. The matrix is symmetric."""
    out, last = np.zeros(len(starts)), len(matrix) - 1
    for row in range(len(starts)):
        start, total = np.uint64(starts[row]), matrix[last, last] if intercept else 0.0
        for k in range(start, np.uint64(ends[row])):
            column = np.uint64(indices[k])
            below = matrix[column, last] if intercept else 0.0
            for other in range(start, k):
                below += matrix[column, np.uint64(indices[other])] * data[other]
            total += data[k] * (2 * below + matrix[column, column] * data[k])
        out[row] = total
    return out


@kernel
def compress(x: Array, data: Array, indices: Array, indptr: Array) -> None:
    """Write the CSR form of ``x``. A spare last entry saves a branch that cannot be predicted."""
    count = np.uint64(0)
    for row in range(x.shape[0]):
        for column in range(x.shape[1]):
            data[count], indices[count] = x[row, column], column
            count += np.uint64(x[row, column] != 0)
        indptr[row + 1] = count


@kernel
def relabel(indices: Array, column: Array, out: Array) -> bool:
    """Set ``out`` to ``column[indices]``, unless one of those is -1. Return whether none is."""
    for k in range(len(indices)):
        out[k] = label = column[np.uint64(indices[k])]
        if label < 0:
            return False
    return True


@kernel
def keep_columns(
    data: Array,
    indices: Array,
    starts: Array,
    ends: Array,
    column: Array,
    kept_data: Array,
    kept_indices: Array,
    indptr: Array,
) -> None:
    """Write the CSR form of the entries whose ``column`` is not -1, with a spare last entry."""
    count = np.uint64(0)
    for row in range(len(starts)):
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            label = column[np.uint64(indices[k])]
            kept_data[count], kept_indices[count] = data[k], label
            count += np.uint64(label >= 0)
        indptr[row + 1] = count
