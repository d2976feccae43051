"""Dense rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._linear.design.base import SCRATCH, Design
from cfsm_sklearn._typing import Array

#: Multiplications up to which one compiled loop is quicker than several calls to BLAS.
FEW_PRODUCTS = 100_000
#: Multiplications up to which BLAS does not repack its operands, which with few outputs takes
#: longer than the product. Pieces are cut to that size if it leaves them this many rows.
SMALL_PRODUCT, MIN_PIECE = 1_000_000, 64


def dense_design(block: Array, intercept: bool, may_copy: bool) -> Design:
    if may_copy and block.size <= SCRATCH:
        return Explicit(_with_ones(block, block.shape[1] + intercept))
    return View(block, intercept)


class _Dense(Design):
    def transformed(self, basis: Array) -> Design:
        return Explicit(np.concatenate([rows @ basis for rows, _ in self.chunks()]))

    def shift(self, offsets: Array) -> Design:
        return Explicit(self.dense() + offsets)

    def in_columns(self, column: Array, n_features: int) -> Design:
        kept = np.append(np.flatnonzero(column >= 0), np.arange(len(column), self.width))
        return Explicit(np.concatenate([rows[:, kept] for rows, _ in self.chunks()]))


class Explicit(_Dense):
    """A float64 array that has the column of ones in it, which is the quickest for a few rows."""

    def __init__(self, rows: Array) -> None:
        self._rows = rows
        self.size, self.width = rows.shape

    def matvec(self, w: Array) -> Array:
        return w.dot(self._rows.T)

    def rmatvec(self, factors: Array, power: int = 0) -> Array:
        return factors.dot(_raise_to(self._rows, power))

    def select(self, which: Array | slice) -> Design:
        return Explicit(self._rows[which])

    def dense(self) -> Array:
        return self._rows

    def add_moments(
        self, weight: Array, curvature: Array, residual: Array, sign: float, *sums: Array
    ) -> None:
        if self.size * self.width**2 > FEW_PRODUCTS:
            return super().add_moments(weight, curvature, residual, sign, *sums)
        return _add_few_moments(self._rows, weight, curvature, residual, sign, *sums)

    def quadratic_forms(self, matrix: Array) -> Array:
        return np.vecdot(self._rows.dot(matrix), self._rows)


class View(_Dense):
    """A view of stored rows. ``places`` says which of them count, if not all do."""

    def __init__(self, block: Array, intercept: bool, places: Array | None = None) -> None:
        self._block, self._intercept, self._places = block, intercept, places
        self.size = len(block if places is None else places)
        self.width = block.shape[1] + intercept

    def matvec(self, w: Array) -> Array:
        coef, scores = w[:, : self._block.shape[1]].T.copy(), np.empty((len(w), len(self._block)))
        for rows, span in self._pieces(len(w)):
            scores[:, span] = rows.dot(coef).T
        if self._places is not None:
            scores = scores.take(self._places, axis=1)
        if self._intercept:
            scores += w[:, -1:]
        return scores

    def rmatvec(self, factors: Array, power: int = 0) -> Array:
        total, spread = np.zeros((len(factors), self.width)), factors
        if self._places is not None:
            spread = np.zeros((len(factors), len(self._block)))
            spread[:, self._places] = factors
        for rows, span in self._pieces(len(factors), copied=power > 0):
            total[:, : rows.shape[1]] += spread[:, span] @ _raise_to(rows, power)
        if self._intercept:
            total[:, -1] = factors.sum(axis=1)
        return total

    def select(self, which: Array | slice) -> Design:
        places = which if self._places is None else self._places[which]
        if isinstance(places, slice) or 2 * len(places) < len(self._block):
            return View(self._block[places], self._intercept)
        return View(self._block, self._intercept, places)

    def dense(self) -> Array:
        block = self._block if self._places is None else self._block[self._places]
        return _with_ones(block, self.width)

    def _pieces(self, n_outputs: int, copied: bool = False) -> Iterator[tuple[Array, slice]]:
        """The block in float64. Where that or its reader takes a copy, a little at a time."""
        block = self._block
        whole = block.dtype == np.float64 and not copied
        step = max(len(block) if whole else SCRATCH // block.shape[1], 32)
        if n_outputs > 1 and (small := SMALL_PRODUCT // n_outputs // block.shape[1]) >= MIN_PIECE:
            step = min(step, small)
        for start in range(0, len(block), step):
            span = slice(start, start + step)
            yield block[span].astype(np.float64, copy=False), span


def _with_ones(block: Array, width: int) -> Array:
    rows = np.empty((len(block), width))
    rows[:, -1] = 1
    rows[:, : block.shape[1]] = block
    return rows


def _raise_to(rows: Array, power: int) -> Array:
    return rows if not power else np.abs(rows) if power == 1 else np.square(rows)


@kernel
def _add_few_moments(
    rows: Array,
    weight: Array,
    curvature: Array,
    residual: Array,
    sign: float,
    hessian: Array,
    gradient: Array,
    gross_gradient: Array,
    gross_diagonal: Array,
) -> None:
    for row in range(len(rows)):
        x, gross = rows[row], weight[row] * curvature[0, row]
        for j in range(len(x)):
            value, target = sign * gross * x[j], hessian[j]
            for k in range(len(x)):
                target[k] += value * x[k]
            gross_diagonal[j] += gross * x[j] * x[j]
            for line in range(len(residual)):
                slope = sign * weight[row] * residual[line, row] * x[j]
                gradient[line, j] += slope
                gross_gradient[line, j] += abs(slope)


@kernel
def add_counts(block: Array, counts: Array) -> None:
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            counts[column] += block[row, column] != 0
