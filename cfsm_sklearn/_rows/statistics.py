"""Running totals of the rows' labels and weights, so that no call has to count them again."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from cfsm_sklearn._rows import Change, MemoryRows, Rows
from cfsm_sklearn._typing import Array

#: A sum is recounted once it is this far below the terms that have passed through it.
_CANCELLED = 1e-4


class TargetStatistics(NamedTuple):
    """The first three fields go by class code. Regression counts as one class."""

    held: Array
    #: Rows of positive weight. Being exact, it says which classes are active.
    weighted_count: Array
    weight: Array
    #: Regression: the weighted sums of ``y - shift`` and of its square, one entry a target.
    shift: Array
    first: Array
    second: Array
    #: The same as ``weight`` and ``second``, had removals been added instead of subtracted.
    gross_weight: Array
    gross_second: Array

    @classmethod
    def of(cls, rows: Rows, n_codes: int) -> TargetStatistics:
        def count_shifted(shift: Array | None) -> TargetStatistics:
            def count(part: MemoryRows) -> TargetStatistics:
                y = part.values("y")
                zeros = np.zeros(y.shape[1] if y.ndim == 2 else 0)
                by_code = (
                    np.zeros(n_codes, np.int64),
                    np.zeros(n_codes, np.int64),
                    np.zeros(n_codes),
                )
                empty = cls(
                    *by_code, zeros if shift is None else shift, zeros, zeros, by_code[2], zeros
                )
                return empty._plus(y, part.values("weight"), 1)

            return rows.reduce(count, cls._merge, "labels")

        statistics = count_shifted(None)
        return (
            count_shifted(statistics.target_mean)
            if len(statistics.shift) and statistics.weight[0]
            else statistics
        )

    def _merge(self, other: TargetStatistics) -> TargetStatistics:
        return TargetStatistics(*map(np.add, self, other))._replace(shift=self.shift)

    def after(self, change: Change, rows: Rows, n_codes: int) -> TargetStatistics:
        """The totals of ``rows``, which differ by ``change`` from those counted here."""
        if n_codes != len(self.held):
            return self.of(rows, n_codes)
        statistics = self
        for batch, sign in change.signed():
            statistics = statistics._plus(batch.y, batch.weight, sign)
        return self.of(rows, n_codes) if statistics._has_cancelled() else statistics

    @property
    def target_mean(self) -> Array:
        return self.shift + self.first / self.weight[0]

    @property
    def target_variance(self) -> float:
        """The total variance of the targets, with a floor where they differ only by rounding."""
        mean = self.target_mean
        return max(float(self._scatter().sum() / self.weight[0]), 1e-20 * (mean @ mean), 1e-280)

    def _scatter(self) -> Array:
        return self.second - self.first**2 / self.weight[0]

    def _plus(self, y: Array, weight: Array, sign: int) -> TargetStatistics:
        held, counted, total, shift, first, second, gross_weight, gross_second = self
        count: Array | int
        positive: Array | np.intp
        if y.ndim == 2:
            offset = y - shift
            squares = weight @ offset**2
            first = first + sign * (weight @ offset)
            second, gross_second = second + sign * squares, gross_second + squares
            count, positive, by_class = len(y), np.count_nonzero(weight), weight.sum()
        else:
            count = positive = np.bincount(y, None, len(held))
            by_class = np.bincount(y, weight, len(held))
            if np.count_nonzero(weight) < len(weight):
                positive = np.bincount(y[weight > 0], None, len(held))
        plus = np.add if sign > 0 else np.subtract
        totals = plus(held, count), plus(counted, positive), plus(total, by_class)
        return TargetStatistics(
            *totals, shift, first, second, gross_weight + by_class, gross_second
        )

    def _has_cancelled(self) -> bool:
        if np.count_nonzero(self.weight < _CANCELLED * self.gross_weight):
            return True
        if not len(self.shift) or not self.weighted_count[0]:
            return False
        return bool(self.target_variance * self.weight[0] < _CANCELLED**2 * self.gross_second.sum())


class WeightedRows(Protocol):
    """The rows of an objective, with their totals and the weight of each class code."""

    @property
    def rows(self) -> Rows: ...

    @property
    def statistics(self) -> TargetStatistics: ...

    @property
    def class_weight(self) -> Array | None: ...
