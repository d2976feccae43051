"""What the solvers ask of a block of rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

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
        step = max(SCRATCH // max(self.width * repeats, 1), min(self.width, 512), 32)
        if self.size <= step:
            yield self.dense(), slice(None)
            return
        for start in range(0, self.size, step):
            span = slice(start, start + step)
            yield self.select(span).dense(), span

    def gram_product(self, weights: Array, direction: Array) -> Array:
        """``direction @ X.T @ diag(weights) @ X``."""
        scores = self.matvec(direction)
        return self.rmatvec(np.multiply(scores, weights, out=scores))

    def grams(self, weights: Array) -> Array:
        """``X.T @ diag(weight) @ X`` for each line of ``weights``, which are not negative."""
        total = None
        for rows, span in self.chunks(len(weights)):
            if len(weights) == 1:  # BLAS then computes only one triangle
                scaled = rows * np.sqrt(weights[0, span, None])
                part = (scaled.T @ scaled)[None]
            else:
                scaled = (weights[:, None, span] * rows.T).reshape(-1, len(rows))
                part = (scaled @ rows).reshape(len(weights), self.width, self.width)
            total = part if total is None else np.add(total, part, out=total)
        assert total is not None
        return total

    def add_moments(
        self, weight: Array, curvature: Array, residual: Array, sign: float, *sums: Array
    ) -> None:
        """Add ``sign`` times the rows' weighted Hessian and gradient to the first two ``sums``.

        To the other two, add the gradient and the Hessian's diagonal with every term's sign
        dropped. ``curvature`` has one line, for all the outputs.
        """
        self.add_gradient(self.grams(curvature * weight)[0], residual * weight, sign, *sums)

    def add_gradient(self, hessian: Array, residual: Array, sign: float, *sums: Array) -> None:
        """``add_moments``, from the rows' Hessian and their weighted residuals."""
        signed = np.add if sign > 0 else np.subtract
        signed(sums[0], hessian, out=sums[0])
        signed(sums[1], self.rmatvec(residual), out=sums[1])
        np.add(sums[2], self.rmatvec(np.abs(residual), 1), out=sums[2])
        np.add(sums[3], hessian.diagonal(), out=sums[3])

    def quadratic_forms(self, matrix: Array) -> Array:
        """``x @ matrix @ x`` for each row ``x``."""
        return np.concatenate([np.vecdot(rows @ matrix, rows) for rows, _ in self.chunks()])

    def sum_squares(self) -> Array:
        return np.concatenate([np.vecdot(rows, rows) for rows, _ in self.chunks()])

    @abstractmethod
    def transformed(self, basis: Array) -> Design:
        """``X @ basis``."""

    @abstractmethod
    def shift(self, offsets: Array) -> Design:
        """Add ``offsets`` to every row. There is an intercept, and its offset is 0."""

    @abstractmethod
    def in_columns(self, column: Array, n_features: int) -> Design:
        """With each feature moved to its ``column``, in the same order, or left out for a -1."""

    def table(self) -> Table:
        """As a float64 array or a CSR array, which must not be changed."""
        return self.dense()
