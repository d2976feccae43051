"""A hash table from a row's key to its slots, in flat arrays: a dict costs five times as much."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array

#: The arrays of a ``KeyIndex`` and its shift, as its kernels take them.
Links: TypeAlias = tuple[Array, Array, Array, Array, np.uint64]


class KeyIndex:
    """Each bucket is a doubly linked list of slots, the newest first. -1 ends a list.

    A key's highest bits name its bucket.
    """

    def __init__(self, size: int) -> None:
        #: Slots from this one on have not been indexed yet.
        self.covered = 0
        self.capacity = int(size * 1.5) + 1024
        bits = self.capacity.bit_length() - 1
        link = np.int32 if self.capacity < 2**31 else np.int64
        self._shift = 64 - bits
        self._newest = np.full(1 << bits, -1, link)
        self._older, self._newer = np.full((2, self.capacity), -1, link)
        self.keys = np.zeros(self.capacity, np.uint64)
        shift = np.uint64(self._shift)
        self._table: Links = self._newest, self._older, self._newer, self.keys, shift

    def insert(self, slots: Array, keys: Array) -> None:
        """Add ``slots``, which ascend and are newer than all that is here."""
        _insert(self._table, slots, keys)

    def remove(self, slots: Array) -> None:
        _remove(self._table, slots, self.covered)

    def slots(self, key: int) -> Iterator[int]:
        """The slots with this key, the newest first."""
        older, keys = self._older.data, self.keys.data
        slot = self._newest.data[key >> self._shift]
        while slot >= 0:
            if keys[slot] == key:
                yield slot
            slot = older[slot]

    def all_with(self, keys: Array) -> Array:
        """The slots that have one of ``keys``, in order."""
        keys = np.sort(keys)
        slots = np.empty(_all_with(self._table, keys, np.empty(0, np.intp)), np.intp)
        _all_with(self._table, keys, slots)
        slots.sort()
        return slots

    def one_for_each(self, keys: Array) -> Array:
        """The newest slot with each key, or -1. A key that comes again gets the next older one."""
        slots = np.empty(len(keys), np.intp)
        _one_for_each(self._table, keys, keys.argsort(kind="stable"), slots)
        return slots


@kernel
def _insert(table: Links, slots: Array, new: Array) -> None:
    newest, older, newer, keys, shift = table
    for i in range(len(slots)):
        slot, bucket = slots[i], new[i] >> shift
        head = newest[bucket]
        newer[head if head >= 0 else slot] = slot  # a branch would wait for memory at each row
        keys[slot], older[slot], newer[slot], newest[bucket] = new[i], head, -1, slot


@kernel
def _remove(table: Links, slots: Array, covered: int) -> None:
    newest, older, newer, keys, shift = table
    for slot in slots:
        if slot >= covered:
            continue
        before, after, bucket = older[slot], newer[slot], keys[slot] >> shift
        if newest[bucket] == slot:
            newest[bucket] = before
        elif after >= 0:
            older[after] = before
        if before >= 0:
            newer[before] = after
        older[slot], newer[slot], keys[slot] = -1, -1, 0


@kernel
def _all_with(table: Links, ascending: Array, out: Array) -> int:
    """How many slots there are. ``out`` gets those that it has room for."""
    newest, older, _, keys, shift = table
    count = 0
    for i in range(len(ascending)):
        key = ascending[i]
        slot = -1 if i and key == ascending[i - 1] else newest[key >> shift]
        while slot >= 0:
            if keys[slot] == key:
                if count < len(out):
                    out[count] = slot
                count += 1
            slot = older[slot]
    return count


@kernel
def _one_for_each(table: Links, asked: Array, order: Array, out: Array) -> None:
    newest, older, _, keys, shift = table
    slot = -1
    for i in range(len(order)):
        key = asked[order[i]]
        if not i or key != asked[order[i - 1]]:
            slot = newest[key >> shift]
        elif slot >= 0:
            slot = older[slot]
        while slot >= 0 and keys[slot] != key:
            slot = older[slot]
        out[order[i]] = slot
