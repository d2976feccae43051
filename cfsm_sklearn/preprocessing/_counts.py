"""How many rows have each value of a variable. The features depend on nothing else."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array
from cfsm_sklearn.preprocessing._reading import Categories, Values


class NumberCounts(NamedTuple):
    #: Distinct and sorted. Some row has each.
    values: Array
    #: The number of rows below each value, and then of them all.
    below: Array
    n_missing: int

    @property
    def is_blank(self) -> bool:
        return not len(self.values)

    def add(self, other: Self, sign: int) -> NumberCounts:
        """Return the counts with those of other rows added, or taken away if ``sign`` is -1."""
        room, changes = len(self.values) + len(other.values), sign * np.diff(other.below)
        values, below = np.empty(room), np.empty(room + 1, np.int64)
        size = _merge(self.values, self.below, other.values, changes, values, below)
        return NumberCounts(
            values[:size], below[: size + 1], self.n_missing + sign * other.n_missing
        )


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
    present = np.sort(values[~np.isnan(values)])
    is_first = np.ones(len(present) + 1, bool)
    is_first[1:-1] = present[1:] != present[:-1]
    below = np.flatnonzero(is_first)
    return NumberCounts(present[below[:-1]], below, len(values) - len(present))


@kernel
def _merge(
    values: Array, below: Array, more: Array, changes: Array, out: Array, sums: Array
) -> int:
    """Write the distinct values, and the rows below each. Return how many there are."""
    size = place = shift = sums[0] = 0
    for k in range(len(more) + 1):
        stop = np.searchsorted(values, more[k]) if k < len(more) else len(values)
        for step in range(np.uint64(stop - place)):  # unsigned, so that the loop is vectorised
            old, new = np.uint64(place) + step, np.uint64(size) + step
            out[new], sums[new + np.uint64(1)] = values[old], below[old + np.uint64(1)] + shift
        size, place = size + stop - place, stop
        if k < len(more):
            place += place < len(values) and values[place] == more[k]
            shift += changes[k]
            if below[place] + shift > sums[size]:
                out[size], sums[size + 1] = more[k], below[place] + shift
                size += 1
    return size
