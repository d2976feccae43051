"""Sparse rows."""

from __future__ import annotations

from functools import cache
from types import ModuleType

import numpy as np
from scipy import sparse

from cfsm_sklearn._jit import import_numba
from cfsm_sklearn._linear.design.base import Design
from cfsm_sklearn._linear.design.dense import Explicit
from cfsm_sklearn._typing import Array, Table


class Sparse(Design):
    """CSR rows with a start and an end each, so that choosing some of them copies no entry."""

    def __init__(
        self,
        data: Array,
        indices: Array,
        starts: Array,
        ends: Array,
        n_features: int,
        intercept: bool,
    ) -> None:
        self._rows = data, indices, starts, ends
        self._n_features, self._intercept = n_features, intercept
        self.size, self.width = len(starts), n_features + intercept

    def matvec(self, w: Array) -> Array:
        scores = np.empty((len(w), self.size))
        for span, lanes in _lanes(len(w)):
            lines = w[span]
            if len(lanes) == 1:
                by_feature = np.ascontiguousarray(lines.T)
            else:
                by_feature = _allocate_aligned(self.width, len(lanes))
                by_feature[:, : len(lines)] = lines.T
            _kernels().matvec(*self._rows, self._intercept, lanes, by_feature, scores[span])
        return scores

    def rmatvec(self, factors: Array, power: int = 0) -> Array:
        total = np.empty((len(factors), self.width))
        for span, lanes in _lanes(len(factors)):
            by_row, part = (
                np.ascontiguousarray(factors[span]),
                _allocate_aligned(self.width, len(lanes)),
            )
            _kernels().rmatvec(*self._rows, self._intercept, lanes, by_row, power, part)
            total[span] = part.T[: len(by_row)]
        return total

    def select(self, which: Array | slice) -> Design:
        data, indices, starts, ends = self._rows
        starts, ends = np.ascontiguousarray(starts[which]), np.ascontiguousarray(ends[which])
        return Sparse(data, indices, starts, ends, self._n_features, self._intercept)

    def dense(self) -> Array:
        rows, (entries, owners) = np.zeros((self.size, self.width)), self._entries()
        rows[owners, self._rows[1][entries]] = self._rows[0][entries]
        rows[:, self._n_features :] = 1
        return rows

    def gram_product(self, weights: Array, direction: Array) -> Array:
        if len(direction) > 1:
            return super().gram_product(weights, direction)
        total, line = np.zeros((1, self.width)), np.ascontiguousarray(direction[0])
        _kernels().gram_product(*self._rows, self._intercept, weights, line, total[0])
        return total

    def grams(self, weights: Array) -> Array:
        if self._is_crowded():
            return super().grams(weights)
        grams, none = np.zeros((len(weights), self.width, self.width)), np.empty((0, 0))
        ones, unused = np.ones((1, self.size)), np.zeros(self.width)
        for weight, gram in zip(np.ascontiguousarray(weights), grams, strict=True):
            self.add_moments(weight, ones, none, 1.0, gram, none, none, unused)
        return grams

    def add_moments(
        self, weight: Array, curvature: Array, residual: Array, sign: float, *sums: Array
    ) -> None:
        if self._is_crowded():
            return super().add_moments(weight, curvature, residual, sign, *sums)
        terms = map(np.ascontiguousarray, (weight, curvature, residual))
        _kernels().add_moments(*self._rows, self._intercept, *terms, sign, *sums)
        return None

    def quadratic_forms(self, matrix: Array) -> Array:
        if self._is_crowded():
            return super().quadratic_forms(matrix)
        return _kernels().quadratic_forms(*self._rows, self._intercept, matrix)

    def sum_squares(self) -> Array:
        entries, owners = self._entries()
        squares = np.square(self._rows[0][entries], dtype=np.float64)
        return np.bincount(owners, squares, self.size) + self._intercept

    def table(self) -> Table:
        (data, indices, starts, ends), entries = self._rows, self._entries()[0]
        parts = (
            data[entries].astype(np.float64),
            indices[entries],
            np.append(0, (ends - starts).cumsum()),
        )
        features = sparse.csr_array(parts, shape=(self.size, self._n_features))
        ones = sparse.csr_array(np.ones((self.size, int(self._intercept))))
        return sparse.hstack([features, ones], "csr")

    def transformed(self, basis: Array) -> Design:
        return Explicit(self.table() @ basis)

    def shift(self, offsets: Array) -> Design:
        every_row = sparse.csr_array(np.ones((self.size, 1))) @ sparse.csr_array(offsets[None])
        x = (self.table() + every_row)[:, : self._n_features].sorted_indices()
        indices, ends = x.indices.astype(np.int32), x.indptr.astype(np.int64)
        return Sparse(x.data, indices, ends[:-1], ends[1:], self._n_features, True)

    def in_columns(self, column: Array, n_features: int) -> Design:
        data, indices, starts, ends = self._rows
        moved = np.empty(len(indices), np.int32)
        if _kernels().relabel(indices, column, moved):
            return Sparse(data, moved, starts, ends, n_features, self._intercept)
        room, indptr = (ends - starts).sum() + 1, np.zeros(self.size + 1, starts.dtype)
        data, moved = np.empty(room, data.dtype), np.empty(room, np.int32)
        _kernels().keep_columns(*self._rows, column, data, moved, indptr)
        data, moved = data[: indptr[-1]], moved[: indptr[-1]]
        return Sparse(data, moved, indptr[:-1], indptr[1:], n_features, self._intercept)

    def _entries(self) -> tuple[Array, Array]:
        """The place of each entry of these rows, and its row."""
        _, _, starts, ends = self._rows
        counts = ends - starts
        owners = np.repeat(np.arange(self.size), counts)
        return np.arange(len(owners)) + (ends - counts.cumsum())[owners], owners

    def _is_crowded(self) -> bool:
        """Whether BLAS would be quicker at pairs of entries, zeros and all."""
        _, _, starts, ends = self._rows
        return self.size > 256 and bool((ends - starts).mean() > 12 + 0.15 * self.width)


def compress(x: Array) -> Table:
    """As a CSR array. SciPy's own conversion takes several times as long."""
    count = np.count_nonzero(x != 0)
    data, indices = np.empty(count + 1, x.dtype), np.empty(count + 1, np.int32)
    indptr = np.zeros(len(x) + 1, np.int32 if count < 2**31 else np.int64)
    _kernels().compress(x, data, indices, indptr)
    return sparse.csr_array((data[:-1], indices[:-1], indptr), shape=x.shape)


def _allocate_aligned(n_lines: int, n_lanes: int) -> Array:
    """Starting on a cache line, so that no vector lies across two."""
    if n_lanes < 4:
        return np.zeros((n_lines, n_lanes))
    room = np.zeros(n_lines * n_lanes + 8)
    return room[-room.ctypes.data % 64 // 8 :][: n_lines * n_lanes].reshape(n_lines, n_lanes)


@cache
def _lanes(n_outputs: int) -> list[tuple[slice, tuple[float, ...]]]:
    step = _kernels().MAX_LANES
    counts = {start: min(step, n_outputs - start) for start in range(0, n_outputs, step)}
    return [
        (slice(start, start + step), (0.0,) * (count if count < 3 else count + -count % 4))
        for start, count in counts.items()
    ]


@cache
def _kernels() -> ModuleType:
    import_numba()
    import cfsm_sklearn._linear.design.kernels as kernels

    return kernels
