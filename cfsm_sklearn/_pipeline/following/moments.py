"""Running means, variances, extremes and medians of columns that may have NaN.

``update`` adds rows with the sign 1 and subtracts them with -1. A summary that can no longer answer
says so, and is then made again from the rows held.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._typing import Array

#: A variance is summed again once it is this far below the squares that have passed through it.
_CANCELLED = 1e-3
#: How many values on each side of a median are kept.
_REACH = 512


class Moments(NamedTuple):
    #: Near the mean, so that the squares of the offsets from it do not cancel.
    origin: Array
    n_values: Array
    first: Array
    second: Array
    #: ``second``, had removed rows been added instead of subtracted.
    gross: Array

    @classmethod
    def measure(cls, X: Array) -> Moments:
        zeros = np.zeros(X.shape[1])
        moments = cls(zeros, zeros.astype(np.int64), zeros, zeros, zeros)
        if len(X):  # a value of the column, so that a constant one has offsets of exactly 0
            first_values = X[np.isnan(X).argmin(axis=0), np.arange(X.shape[1])]
            moments = moments._replace(origin=np.nan_to_num(first_values).astype(float))
        mean = np.nan_to_num(moments.update(X, 1).mean)
        return moments._replace(origin=mean).update(X, 1)

    def update(self, X: Array, sign: int) -> Moments:
        offsets = X - self.origin
        missing = np.isnan(offsets)
        offsets[missing] = 0
        squares = np.einsum("ij,ij->j", offsets, offsets)
        return Moments(
            origin=self.origin,
            n_values=self.n_values + sign * (len(X) - missing.sum(axis=0)),
            first=self.first + sign * offsets.sum(axis=0),
            second=self.second + sign * squares,
            gross=self.gross + squares,
        )

    @property
    def mean(self) -> Array:
        """NaN for a column with no values."""
        return self.origin + self.first / np.where(self.n_values, self.n_values, np.nan)

    @property
    def variance(self) -> Array:
        count = np.where(self.n_values, self.n_values, np.nan)
        return (self.second - self.first * (self.first / count)) / count

    @property
    def is_exact(self) -> bool:
        """Whether rounding has cost at most three digits."""
        is_precise = self.variance * self.n_values >= _CANCELLED * self.gross
        return bool((is_precise | (self.gross == 0)).all())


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
            return Extremes(self.values, np.full_like(self.counts, -(2**62)))
        return Extremes(self.values, self.counts + sign * (self.values[:, None] == X).sum(axis=1))

    @property
    def is_exact(self) -> bool:
        """Whether these are still the extremes."""
        return bool((self.counts >= ~np.isnan(self.values)).all())


class Medians(NamedTuple):
    """For each column, the values in a range around its median, and counts of the others."""

    low: Array
    high: Array
    #: Four lines: how many values are below ``low``, at it, at a different ``high``, and above.
    counts: Array
    #: One sorted line a column, of the values strictly inside the range. It ends in infinities.
    inside: Array

    @classmethod
    def measure(cls, X: Array) -> Medians:
        ordered, count = np.sort(X.T), (~np.isnan(X)).sum(axis=0)  # NaN comes last
        ranks = np.clip([count // 2 - _REACH, count // 2 + _REACH], 0, np.maximum(count - 1, 0))
        low, high = np.nan_to_num(ordered[np.arange(len(count)), ranks]).astype(float)
        empty = cls(low, high, np.zeros((4, len(count)), np.int64), np.empty((len(count), 0)))
        return empty.update(X, 1)

    def update(self, X: Array, sign: int) -> Medians:
        low, high, inside = self.low, self.high, self.inside
        is_over_low, is_under_high = low < X, high > X
        places = np.array([low > X, low == X, (high == X) & is_over_low, high < X])
        is_inside = is_over_low & is_under_high
        if is_inside.any():
            lines = np.sort(np.where(is_inside, X, np.inf).T)[:, : is_inside.sum(axis=0).max()]
            inside = np.hstack([inside, lines]) if sign > 0 else _strike(inside, lines)
            inside.sort(kind="stable")  # which merges the sorted runs
            inside = inside[:, : np.isfinite(inside).sum(axis=1).max()]
        return Medians(low, high, self.counts + sign * places.sum(axis=1), inside)

    def find_medians(self) -> Array | None:
        """Give None if one has left its range. A column with no values has NaN."""
        below, at_low, at_high, _ = self.counts
        n_inside = np.isfinite(self.inside).sum(axis=1)
        count = self.counts.sum(axis=0) + n_inside
        ranks = np.array([(count - 1) // 2, count // 2]) - below - at_low
        has_left = (ranks[0] < -at_low) | (ranks[1] >= n_inside + at_high)
        if (has_left & (count > 0)).any() or self.inside.shape[1] > 8 * _REACH:
            return None
        lines = np.column_stack([self.low, self.inside, self.high])
        places = np.where(ranks < n_inside, np.maximum(ranks + 1, 0), -1)
        return np.where(count > 0, lines[np.arange(len(count)), places].sum(axis=0) / 2, np.nan)


def _strike(inside: Array, lines: Array) -> Array:
    """Replace by infinity one occurrence of each value of the sorted ``lines``."""
    inside = inside.copy()
    for own, gone in zip(inside, lines, strict=True):
        gone = gone[gone < np.inf]
        repeats = np.arange(len(gone)) - gone.searchsorted(gone)
        own[own.searchsorted(gone) + repeats] = np.inf
    return inside
