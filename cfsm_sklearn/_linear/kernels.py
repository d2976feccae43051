"""Compiled loops over sparse rows. This imports Numba, so only training imports this.

Row ``i`` has the entries ``starts[i]:ends[i]`` of ``data`` and ``indices``, in rising order of
column. Indices are cast to unsigned, which spares Numba's test for negative ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array

#: The most outputs that one call of ``matvec`` or ``rmatvec`` takes.
MAX_LANES = 16


def _vector_axpy(_: Any, lanes: Any, a: Any, x: Any, i: Any, y: Any, j: Any) -> Any:
    """``y[j] += a * x[i]`` as one vector operation. LLVM does not vectorise so short a loop.

    ``x`` and ``y`` are C-ordered, with one column for each item of the tuple ``lanes``.
    """
    count = len(lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), count)

        def line(place: int) -> Any:
            array = context.make_array(signature.args[place])(context, builder, values[place])
            offset = builder.mul(values[place + 1], values[place + 1].type(count))
            return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())

        factor = vector(ir.Undefined)
        for lane in range(count):
            factor = builder.insert_element(factor, values[1], ir.IntType(32)(lane))
        product = builder.fmul(factor, builder.load(line(2), align=8), flags=["contract"])
        total = builder.fadd(builder.load(line(4), align=8), product, flags=["contract"])
        builder.store(total, line(4), align=8)

    return types.void(lanes, types.float64, x, types.uint64, y, types.uint64), generate


_axpy: Any = intrinsic(_vector_axpy)


@kernel
def matvec(
    data: Array, indices: Array, starts: Array, ends: Array, lanes: tuple[int, ...], w: Array
) -> Array:
    """``X @ w``."""
    out = np.zeros((len(starts), len(lanes)))
    for row in range(len(starts)):
        entries = range(np.uint64(starts[row]), np.uint64(ends[row]))
        if len(lanes) == 1:
            total = 0.0
            for k in entries:
                total += data[k] * w[np.uint64(indices[k]), 0]
            out[row, 0] = total
        else:
            for k in entries:
                _axpy(lanes, data[k], w, indices[k], out, row)
    return out


@kernel
def rmatvec(
    data: Array,
    indices: Array,
    starts: Array,
    ends: Array,
    lanes: tuple[int, ...],
    factors: Array,
    width: int,
    power: int,
) -> Array:
    """``X.T @ factors``, or with ``abs(X) ** power`` for ``X`` if that is 1 or 2."""
    out = np.zeros((width, len(lanes)))
    for row in range(len(starts)):
        for k in range(np.uint64(starts[row]), np.uint64(ends[row])):
            value = np.float64(data[k])
            if power:
                value = abs(value) if power == 1 else value * value
            _axpy(lanes, value, factors, row, out, indices[k])
    return out


@kernel
def add_gram(
    data: Array,
    indices: Array,
    starts: Array,
    ends: Array,
    intercept: bool,
    weight: Array,
    out: Array,
) -> None:
    """Set ``out``, which is 0, to ``X.T @ diag(weight) @ X``."""
    last = len(out) - 1
    for row in range(len(starts)):
        start = np.uint64(starts[row])
        for k in range(start, np.uint64(ends[row])):
            value, column = weight[row] * data[k], np.uint64(indices[k])
            for other in range(start, k + np.uint64(1)):
                out[column, np.uint64(indices[other])] += value * data[other]
            if intercept:
                out[last, column] += value
        if intercept:
            out[last, last] += weight[row]
    for i in range(len(out)):
        for j in range(i):
            out[j, i] = out[i, j]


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
