"""Running totals of the rows held, which the solvers need and no call should have to count."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.columns import take_columns
from cfsm_sklearn._linear.design import column_counts
from cfsm_sklearn._rows import Batch, Change, MemoryRows, Rows
from cfsm_sklearn._typing import Array

#: The squares are counted again once they are this far below the terms that have passed through.
CANCELLED = 1e-9


class Tally(NamedTuple):
    #: How many rows of positive weight have each feature.
    usage: Array
    #: The sum of the squared weights of each class code, and the same had removals been added.
    squares: Array
    gross_squares: Array

    @classmethod
    def of(cls, rows: Rows, n_codes: int) -> Tally:
        count = partial(_count, n_codes=n_codes)
        return rows.reduce(lambda part: part.sweep(count, _merge), _merge)

    def follow(self, change: Change, rows: Rows, n_codes: int) -> Tally:
        """Return the totals of ``rows``, which differ by ``change`` from those counted here."""
        usage, squares, gross = self
        if n_codes < len(squares):
            return self.of(rows, n_codes)
        if n_codes > len(squares):
            squares, gross = np.pad([squares, gross], [(0, 0), (0, n_codes - len(squares))])
        if change.added is not None:
            counts, part = _count_usage(change.added), _sum_squares(*change.added[1:3], n_codes)
            usage, squares, gross = np.add(usage, counts, out=counts), squares + part, gross + part
        if change.removed is not None:
            counts, part = _count_usage(change.removed), _sum_squares(*change.removed[1:3], n_codes)
            usage, squares = np.subtract(usage, counts, out=counts), squares - part
            if np.count_nonzero(squares < CANCELLED * gross):
                count = partial(_count_part, n_codes=n_codes)
                squares = gross = rows.reduce(count, np.add, "labels")
        return Tally(usage, squares, gross)

    def rewrite(
        self, before: Batch | None, after: Batch | None, source: Array | None
    ) -> Tally | None:
        """Follow rows whose features change. Return None if another row has a column that goes."""
        usage = self.usage if before is None else self.usage - _count_usage(before)
        if source is not None:
            total, usage = usage.sum(), take_columns(usage, source, len(usage))
            if usage.sum() != total:
                return None
        return self._replace(usage=usage if after is None else usage + _count_usage(after))

    def count_effective(self, total_weight: float, class_weight: Array | None, size: int) -> float:
        """Return ``sum(s)² / sum(s²)``, or the number of rows where the squares underflow."""
        squares = self.squares if class_weight is None else self.squares * class_weight**2
        total = sum(squares.tolist())
        return min(total_weight * total_weight / total, size) if 0 < total < np.inf else size


def _count(batch: Batch, n_codes: int) -> Tally:
    squares = _sum_squares(batch.y, batch.weight, n_codes)
    return Tally(_count_usage(batch), squares, squares)


def _count_usage(batch: Batch) -> Array:
    x, _, weight, _ = batch
    return column_counts(x if np.count_nonzero(weight) == len(weight) else x[weight > 0])


def _count_part(part: MemoryRows, n_codes: int) -> Array:
    return _sum_squares(part.values("y"), part.values("weight"), n_codes)


def _sum_squares(y: Array, weight: Array, n_codes: int) -> Array:
    return np.bincount(y, weight * weight, n_codes) if y.ndim == 1 else weight.dot(weight)[None]


def _merge(one: Tally, other: Tally) -> Tally:
    return Tally(*map(np.add, one, other))
