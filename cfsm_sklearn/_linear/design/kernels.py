"""Compiled loops over sparse rows. This imports Numba, so only training imports this.

Row ``i`` has the entries ``starts[i]:ends[i]`` of ``data`` and ``indices``, in rising order of
column. Indices are cast to unsigned, which spares Numba's test for negative ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array

#: The most outputs that one call of ``matvec`` or ``rmatvec`` takes.
MAX_LANES = 16
#: A 0.0 for each output. Its length is a part of its type, so each is compiled for.
Lanes = tuple[float, ...]


def _line(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: int) -> Any:
    """A pointer to one line of a C-ordered array, as a vector."""
    start = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(ir.DoubleType(), count)
    offset = builder.mul(index, index.type(count))
    return builder.bitcast(builder.gep(start, [offset]), vector.as_pointer())


def _vector_product(_: Any, lanes: Any, a: Any, x: Any, i: Any, total: Any) -> Any:
    """``total + a * x[i]`` as one vector operation, since LLVM does not vectorise so short a loop.

    ``x`` is C-ordered, and ``total`` and the result are tuples with an item for each column.
    """
    count = len(lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, factor, array, index, result = values
        line = builder.load(_line(context, builder, x, array, index, count), align=8)
        before = _packed(builder, cgutils.unpack_tuple(builder, result))
        product = builder.fmul(_packed(builder, [factor] * count), line, flags=["contract"])
        after = builder.fadd(before, product, flags=["contract"])
        items = [builder.extract_element(after, ir.IntType(32)(k)) for k in range(count)]
        return context.make_tuple(builder, total, items)

    return total(lanes, types.float64, x, types.uint64, total), generate


def _vector_store(_: Any, y: Any, j: Any, total: Any) -> Any:
    """``y[j] += total``, likewise."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        line = _line(context, builder, y, values[0], values[1], len(total))
        added = _packed(builder, cgutils.unpack_tuple(builder, values[2]))
        builder.store(builder.fadd(builder.load(line, align=8), added), line, align=8)

    return types.void(y, types.uint64, total), generate


def _packed(builder: Any, items: list[Any]) -> Any:
    vector = ir.VectorType(ir.DoubleType(), len(items))(ir.Undefined)
    for lane, item in enumerate(items):
        vector = builder.insert_element(vector, item, ir.IntType(32)(lane))
    return vector


_plus_product: Any = intrinsic(_vector_product)
_add_to: Any = intrinsic(_vector_store)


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
    first = _plus_product(lanes, 1.0, w, len(w) - 1, lanes) if intercept else lanes
    for row in range(len(starts)):
        total = first
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            total = _plus_product(lanes, data[k], w, indices[k], total)
        for lane in range(len(lanes)):
            out[lane, row] = total[lane]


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
    """Add ``X.T @ factors`` to ``out``, or with ``abs(X) ** power`` for ``X`` if that is 1 or 2."""
    ones = lanes
    for row in range(len(starts)):
        ones = _plus_product(lanes, 1.0, factors, row, ones)
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            value = np.float64(data[k])
            if power:
                value = abs(value) if power == 1 else value * value
            _add_to(out, indices[k], _plus_product(lanes, value, factors, row, lanes))
    if intercept:
        _add_to(out, len(out) - 1, ones)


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
    for i in range(len(hessian)):
        for j in range(i):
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
