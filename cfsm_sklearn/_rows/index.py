"""A hash table from a row's key to its slots, in flat arrays: a dict costs five times as much."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cfsm_sklearn._typing import Array

#: Up to this many slots, a loop is quicker than NumPy.
FEW = 16


class KeyIndex:
    """Each bucket is a doubly linked list of slots, the newest first. -1 ends a list."""

    def __init__(self, size: int) -> None:
        #: Slots from this one on have not been indexed yet.
        self.covered = 0
        self.capacity = int(size * 1.5) + 1024
        bits = self.capacity.bit_length() - 1
        link = np.int32 if self.capacity < 2**31 else np.int64
        self._shift = 64 - bits
        self._newest = np.full(1 << bits, -1, link)
        self._older = np.full(self.capacity, -1, link)
        self._newer = np.full(self.capacity, -1, link)
        self._keys = np.zeros(self.capacity, np.uint64)

    def insert(self, slots: Array, keys: Array) -> None:
        """Add ``slots``, which ascend and are newer than all that is here."""
        if len(slots) <= FEW:
            self._insert_each(slots.tolist(), keys.tolist())
            return
        self._keys[slots] = keys
        buckets = keys >> np.uint64(self._shift)
        order = np.argsort(buckets, kind="stable")
        slots, buckets = slots[order], buckets[order]
        boundary = buckets[1:] != buckets[:-1]
        first, last = np.append(True, boundary), np.append(boundary, True)
        older = np.where(first, self._newest[buckets], np.append(-1, slots[:-1]))
        self._older[slots] = older
        self._newer[older[older >= 0]] = slots[older >= 0]
        self._newest[buckets[last]] = slots[last]

    def _insert_each(self, slots: list[int], keys: list[int]) -> None:
        newest, older, newer = self._newest.data, self._older.data, self._newer.data
        for slot, key in zip(slots, keys, strict=True):
            before = older[slot] = newest[key >> self._shift]
            if before >= 0:
                newer[before] = slot
            self._keys.data[slot], newest[key >> self._shift] = key, slot

    def remove(self, slots: Array) -> None:
        newest, older, newer = self._newest.data, self._older.data, self._newer.data
        keys = self._keys.data
        for slot in slots.tolist():
            if slot >= self.covered:
                continue
            before, after = older[slot], newer[slot]
            if after >= 0:
                older[after] = before
            elif newest[keys[slot] >> self._shift] == slot:
                newest[keys[slot] >> self._shift] = before
            if before >= 0:
                newer[before] = after
            older[slot] = newer[slot] = -1
            keys[slot] = 0

    def slots(self, key: int) -> Iterator[int]:
        """The slots with this key, the newest first."""
        older, keys = self._older.data, self._keys.data
        slot = self._newest.data[key >> self._shift]
        while slot >= 0:
            if keys[slot] == key:
                yield slot
            slot = older[slot]
