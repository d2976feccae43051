"""How many rows have each value of a variable. The features depend on nothing else."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array
from cfsm_sklearn.preprocessing._reading import Categories, Values


class NumberCounts(NamedTuple):
    #: Distinct and sorted. Every count is above 0.
    values: Array
    counts: Array
    n_missing: int

    @property
    def is_blank(self) -> bool:
        return not len(self.values)

    def add(self, other: Self, sign: int) -> NumberCounts:
        """Return the counts with those of other rows added, or taken away if ``sign`` is -1."""
        values, counts = _merge(self.values, self.counts, other.values, sign * other.counts)
        return NumberCounts(values, counts, self.n_missing + sign * other.n_missing)


class LevelCounts(NamedTuple):
    counts: dict[Any, int]

    @property
    def is_blank(self) -> bool:
        return self.counts.keys() <= {None}

    def add(self, other: Self, sign: int) -> LevelCounts:
        """Return the counts with those of other rows added, or taken away if ``sign`` is -1."""
        counts = self.counts.copy()
        for level, count in other.counts.items():
            counts[level] = counts.get(level, 0) + sign * count
            if not counts[level]:
                del counts[level]
        return LevelCounts(counts)


Counts: TypeAlias = NumberCounts | LevelCounts


def count_values(values: Values) -> Counts:
    if isinstance(values, Categories):
        counts: Counter[Any] = Counter()
        for level, count in zip(values.levels, np.bincount(values.codes).tolist(), strict=True):
            counts[level] += count  # NaN and null are two codes for one level
        return LevelCounts(dict(counts))
    present = values[~np.isnan(values)]
    return NumberCounts(*np.unique(present, return_counts=True), len(values) - len(present))


@kernel
def _merge(values: Array, counts: Array, more: Array, changes: Array) -> tuple[Array, Array]:
    merged, sums = np.empty(len(values) + len(more)), np.empty(len(values) + len(more), np.int64)
    size = place = 0
    for value, change in zip(more, changes):  # noqa: B905, since Numba's zip has no strict
        while place < len(values) and values[place] < value:
            merged[size], sums[size] = values[place], counts[place]
            size, place = size + 1, place + 1
        if place < len(values) and values[place] == value:
            change += counts[place]
            place += 1
        if change:
            merged[size], sums[size] = value, change
            size += 1
    for rest in range(place, len(values)):
        merged[size], sums[size] = values[rest], counts[rest]
        size += 1
    return merged[:size], sums[:size]
