"""Running means, variances, extremes and medians of columns that may have NaN.

``update`` adds rows with the sign 1 and subtracts them with -1. A summary that can no longer answer
says so, and is then made again from the rows held.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array

#: A variance is summed again once it is this far below the squares that have passed through it.
_CANCELLED = 1e-3
#: How many values on each side of a median are kept.
_REACH = 1024
#: The count of a summary that cannot answer, whatever rows come later.
_LOST = -(2**62)


class Moments(NamedTuple):
    #: Near the mean, so that the squares of the offsets from it do not cancel.
    origin: Array
    #: Five lines: the number of values; the sums of their offsets and of their squares; the last
    #: again, had removed rows been added instead of subtracted; and the mean.
    sums: Array
    variance: Array
    #: Whether rounding has cost at most three digits.
    is_exact: bool = True

    @classmethod
    def measure(cls, X: Array) -> Moments:
        sums, variance = np.zeros((5, X.shape[1])), np.empty(X.shape[1])
        # A value of the column, so that a constant one has offsets of exactly 0.
        origin = np.nan_to_num(X[np.isnan(X).argmin(axis=0), np.arange(X.shape[1])]).astype(float)
        origin = np.nan_to_num(cls(origin, sums, variance).update(X, 1).mean)
        return cls(origin, sums, variance).update(X, 1)

    def update(self, X: Array, sign: int) -> Moments:
        new = self.sums.copy(), np.empty(len(self.origin))
        is_exact = _add_moments(np.array(X.T, np.float64, order="C"), sign, self.origin, *new)
        return Moments(self.origin, *new, is_exact)

    @property
    def n_values(self) -> Array:
        return self.sums[0].astype(np.int64)

    @property
    def mean(self) -> Array:
        """NaN for a column with no values."""
        return self.sums[4].copy()


@kernel
def _add_moments(lines: Array, sign: int, origin: Array, sums: Array, variance: Array) -> bool:
    is_exact = True
    for j in range(len(lines)):
        count = first = second = 0.0
        for value in lines[j]:
            offset = value - origin[j] if value == value else 0.0
            count, first, second = count + (value == value), first + offset, second + offset**2
        sums[3, j] += second
        count = sums[0, j] = sums[0, j] + sign * count
        first = sums[1, j] = sums[1, j] + sign * first
        second = sums[2, j] = sums[2, j] + sign * second
        shift = first / count if count else np.nan
        sums[4, j], variance[j] = origin[j] + shift, (second - first * shift) / count
        is_exact &= variance[j] * count >= _CANCELLED * sums[3, j] or sums[3, j] == 0
    return is_exact


class Extremes(NamedTuple):
    """Each column's least and greatest value, in two lines, and how many rows have each."""

    values: Array
    counts: Array

    @classmethod
    def measure(cls, X: Array) -> Extremes:
        values = np.array([np.fmin.reduce(X), np.fmax.reduce(X)])
        return cls(values, (values[:, None] == X).sum(axis=1))

    def update(self, X: Array, sign: int) -> Extremes:
        low, high = self.values
        is_beyond = ((low > X) | (high < X) | (np.isnan(low) & ~np.isnan(X))).any()
        if is_beyond:
            return Extremes(self.values, np.full_like(self.counts, _LOST))
        return Extremes(self.values, self.counts + sign * (self.values[:, None] == X).sum(axis=1))

    @property
    def is_exact(self) -> bool:
        """Whether these are still the extremes."""
        return bool((self.counts >= ~np.isnan(self.values)).all())


class Medians(NamedTuple):
    """For each column, the values in a range around its median, and counts of the others."""

    #: One line a column: the two ends of the range.
    ends: Array
    #: How many values are below the range, at its start, inside, at a different end, and above.
    counts: Array
    #: Each line begins with the values strictly inside the range, in order.
    inside: Array
    #: NaN for a column with no values, and infinite where the median has left its range.
    values: Array

    @classmethod
    def measure(cls, X: Array) -> Medians:
        lines, count = _sort_columns(X), (~np.isnan(X)).sum(axis=0)[:, None]
        ranks = np.clip(count // 2 + [-_REACH, _REACH], 0, np.maximum(count - 1, 0))
        ends, width = np.nan_to_num(np.take_along_axis(lines, ranks, 1)), len(lines)
        blank = cls(ends, np.zeros((width, 5), np.int64), np.empty((width, 0)), np.empty(width))
        return blank._merge(lines, 1)

    def update(self, X: Array, sign: int) -> Medians:
        return self._merge(_sort_columns(X), sign)

    @property
    def is_exact(self) -> bool:
        return not np.isinf(self.values).any()

    def _merge(self, lines: Array, sign: int) -> Medians:
        room = min(self.inside.shape[1] + max(sign, 0) * lines.shape[1], 4 * _REACH)
        new = self.counts.copy(), np.empty((len(lines), room)), np.empty(len(lines))
        _merge_lines(lines, sign, self.ends, self.inside, *new)
        return Medians(self.ends, *new)


def _sort_columns(X: Array) -> Array:
    """Give one line a column, with NaN last."""
    lines = np.array(X.T, np.float64, order="C")
    lines.sort()
    return lines


@kernel
def _merge_lines(
    lines: Array, sign: int, ends: Array, old: Array, counts: Array, inside: Array, medians: Array
) -> None:
    for j in range(len(lines)):
        low, high, count, n_read, n_written = ends[j, 0], ends[j, 1], counts[j], 0, 0
        n_old = count[2]
        for value in lines[j]:
            if not low < value < high:
                if value == value:
                    count[
                        0 if value < low else 1 if value == low else 4 if value > high else 3
                    ] += sign
            elif count[2] + sign > inside.shape[1] or count[0] < 0:
                count[0] = _LOST
            else:
                while n_read < n_old and old[j, n_read] < value:
                    inside[j, n_written] = old[j, n_read]
                    n_read, n_written = n_read + 1, n_written + 1
                if sign > 0:
                    inside[j, n_written] = value
                    n_written += 1
                elif n_read < n_old:
                    n_read += 1
                else:
                    count[0] = _LOST
                count[2] = n_written + n_old - n_read
        for place in range(n_old - n_read):
            inside[j, n_written + place] = old[j, n_read + place]
        total = count[0] + count[1] + count[2] + count[3] + count[4]
        medians[j] = 0 if total else np.nan
        for rank in ((total - 1) // 2, total // 2):
            place = rank - count[0] - count[1]
            if total and (rank < count[0] or place >= count[2] + count[3] or total < 0):
                medians[j] = np.inf
            elif total:
                medians[j] += low if place < 0 else inside[j, place] if place < count[2] else high
        medians[j] /= 2
