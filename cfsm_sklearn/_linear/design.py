"""The design matrix of a block of rows. The only place that tells dense from sparse.

It has a last column of ones if there is an intercept. Every product is computed in float64.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from cfsm_sklearn._typing import Array, Table

#: Entries in a scratch array, which then stays in the processor's cache.
SCRATCH = 1 << 16


class Design(ABC):
    size: int
    #: Columns, with the intercept's.
    width: int

    @abstractmethod
    def matvec(self, w: Array) -> Array:
        """``w @ X.T``: the rows' scores."""

    @abstractmethod
    def rmatvec(self, factors: Array, power: int = 0) -> Array:
        """``factors @ X``, or ``factors @ abs(X) ** power`` for a power of 1 or 2."""

    @abstractmethod
    def select(self, which: Array | slice) -> Design:
        """Some of the rows, by position."""

    @abstractmethod
    def dense(self) -> Array:
        """As a float64 array, which must not be changed."""

    def chunks(self, repeats: int = 1) -> Iterator[tuple[Array, slice]]:
        """``dense`` in pieces, small enough to be made ``repeats`` times wider."""
        step = max(SCRATCH // (self.width * repeats), min(self.width, 512), 32)
        if self.size <= step:
            yield self.dense(), slice(None)
            return
        for start in range(0, self.size, step):
            span = slice(start, start + step)
            yield self.select(span).dense(), span

    def grams(self, weights: Array) -> Array:
        """``X.T @ diag(weight) @ X`` for each line of ``weights``, which are not negative."""
        total = None
        for rows, span in self.chunks(len(weights)):
            if len(rows) == 1:
                part = weights[:, span, None] * (rows.T * rows)
            elif len(weights) == 1:  # BLAS then computes only one triangle
                scaled = rows * np.sqrt(weights[0, span, None])
                part = (scaled.T @ scaled)[None]
            else:
                scaled = (weights[:, None, span] * rows.T).reshape(-1, len(rows))
                part = (scaled @ rows).reshape(len(weights), self.width, self.width)
            total = part if total is None else np.add(total, part, out=total)
        assert total is not None
        return total

    def quadratic_forms(self, matrix: Array) -> Array:
        """``x @ matrix @ x`` for each row ``x``."""
        parts = [np.vecdot(rows @ matrix, rows) for rows, _ in self.chunks()]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def squared_norms(self) -> Array:
        return np.concatenate([np.vecdot(rows, rows) for rows, _ in self.chunks()])

    def transformed(self, basis: Array) -> Design:
        """``X @ basis``."""
        return Explicit(np.concatenate([rows @ basis for rows, _ in self.chunks()]))

    def in_columns(self, column: Array, n_features: int) -> Design:
        """With each feature moved to its ``column``, in the same order, or left out for a -1."""
        raise NotImplementedError


def design_of(block: Table, intercept: bool, may_copy: bool = True) -> Design:
    if not isinstance(block, np.ndarray):
        ends = block.indptr.astype(np.int64, copy=False)
        indices = block.indices.astype(np.int32, copy=False)
        return Sparse(block.data, indices, ends[:-1], ends[1:], block.shape[1], intercept)
    design = Dense(block, intercept)
    return Explicit(design.dense()) if may_copy and block.size <= SCRATCH else design


class Explicit(Design):
    """A float64 array that has the column of ones in it, which is the quickest for a few rows."""

    def __init__(self, rows: Array) -> None:
        self._rows = rows
        self.size, self.width = rows.shape

    def matvec(self, w: Array) -> Array:
        return w.dot(self._rows.T)

    def rmatvec(self, factors: Array, power: int = 0) -> Array:
        return factors.dot(_raised(self._rows, power))

    def select(self, which: Array | slice) -> Design:
        return Explicit(self._rows[which])

    def dense(self) -> Array:
        return self._rows


class Dense(Design):
    """A view of stored rows. ``places`` says which of them count, if not all do."""

    def __init__(self, block: Array, intercept: bool, places: Array | None = None) -> None:
        self._block, self._intercept, self._places = block, intercept, places
        self.size = len(block if places is None else places)
        self.width = block.shape[1] + intercept

    def matvec(self, w: Array) -> Array:
        coef, scores = w[:, : self._block.shape[1]], np.empty((len(w), len(self._block)))
        for rows, span in self._pieces():
            np.matmul(coef, rows.T, out=scores[:, span])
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
        for rows, span in self._pieces(copied=power > 0):
            total[:, : rows.shape[1]] += spread[:, span] @ _raised(rows, power)
        if self._intercept:
            total[:, -1] = factors.sum(axis=1)
        return total

    def select(self, which: Array | slice) -> Design:
        places = which if self._places is None else self._places[which]
        if isinstance(places, slice) or 2 * len(places) < len(self._block):
            return Dense(self._block[places], self._intercept)
        return Dense(self._block, self._intercept, places)

    def dense(self) -> Array:
        rows, n_features = np.empty((self.size, self.width)), self._block.shape[1]
        rows[:, :n_features] = self._block if self._places is None else self._block[self._places]
        rows[:, n_features:] = 1
        return rows

    def _pieces(self, copied: bool = False) -> Iterator[tuple[Array, slice]]:
        """The block in float64. Where that or its reader takes a copy, a little at a time."""
        block = self._block
        whole = block.dtype == np.float64 and not copied
        step = max(len(block) if whole else SCRATCH // block.shape[1], 32)
        for start in range(0, len(block), step):
            span = slice(start, start + step)
            yield block[span].astype(np.float64, copy=False), span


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
            by_feature = np.ascontiguousarray(w[span].T)
            scores[span] = _kernels().matvec(*self._rows, lanes, by_feature).T
        if self._intercept:
            scores += w[:, -1:]
        return scores

    def rmatvec(self, factors: Array, power: int = 0) -> Array:
        total = np.empty((len(factors), self.width))
        for span, lanes in _lanes(len(factors)):
            by_row = np.ascontiguousarray(factors[span].T)
            total[span] = _kernels().rmatvec(*self._rows, lanes, by_row, self.width, power).T
        if self._intercept:
            total[:, -1] = factors.sum(axis=1)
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

    def grams(self, weights: Array) -> Array:
        if self._is_crowded():
            return super().grams(weights)
        grams = np.zeros((len(weights), self.width, self.width))
        for weight, gram in zip(np.ascontiguousarray(weights), grams, strict=True):
            _kernels().add_gram(*self._rows, self._intercept, weight, gram)
        return grams

    def quadratic_forms(self, matrix: Array) -> Array:
        if self._is_crowded():
            return super().quadratic_forms(matrix)
        return _kernels().quadratic_forms(*self._rows, self._intercept, matrix)

    def squared_norms(self) -> Array:
        entries, owners = self._entries()
        squares = np.square(self._rows[0][entries], dtype=np.float64)
        return np.bincount(owners, squares, self.size) + self._intercept

    def in_columns(self, column: Array, n_features: int) -> Design:
        data, indices, starts, ends = self._rows
        indices = column.take(indices)
        if len(indices) and indices.min() < 0:
            kept = np.flatnonzero(indices >= 0)
            data, indices = data[kept], indices[kept]
            starts, ends = kept.searchsorted(starts), kept.searchsorted(ends)
        return Sparse(data, indices, starts, ends, n_features, self._intercept)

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


def _raised(rows: Array, power: int) -> Array:
    return rows if not power else np.abs(rows) if power == 1 else np.square(rows)


def _lanes(n_outputs: int) -> list[tuple[slice, tuple[int, ...]]]:
    step = _kernels().MAX_LANES
    return [
        (slice(i, i + step), (0,) * min(step, n_outputs - i)) for i in range(0, n_outputs, step)
    ]


def _kernels() -> ModuleType:
    import cfsm_sklearn._linear.kernels as kernels

    return kernels
