"""Find rows by time without a scan, whatever the order in which they came."""

from __future__ import annotations

import numpy as np

from cfsm_sklearn._typing import Array

#: Slots in a block. A search reads one bound for each block, and then the blocks that may match.
BLOCK = 256


class TimeIndex:
    """The earliest and latest time held in each block of slots. A database calls it a zone map.

    Its methods take the store's ``time`` and ``held`` fields, by slot.
    """

    def __init__(self, size: int, dtype: np.dtype) -> None:
        #: Slots from this one on have not been indexed yet.
        self.covered = 0
        self.capacity = int(size * 1.5) + 1024
        self.dtype = dtype
        limits = np.iinfo(np.int64) if dtype.kind == "i" else np.finfo(np.float64)
        self._lowest, self._highest = limits.min, limits.max
        self._earliest = np.full(self.capacity // BLOCK + 1, self._highest, dtype)
        self._latest = np.full(self.capacity // BLOCK + 1, self._lowest, dtype)

    def cover(self, times: Array, held: Array) -> None:
        """Take in the slots that were filled since the last search."""
        start = self.covered - self.covered % BLOCK
        if self.covered < len(times):
            blocks = slice(start // BLOCK, -(-len(times) // BLOCK))
            own, is_held, starts = (
                times[start:],
                held[start:],
                np.arange(0, len(times) - start, BLOCK),
            )
            self._earliest[blocks] = np.minimum.reduceat(
                np.where(is_held, own, self._highest), starts
            )
            self._latest[blocks] = np.maximum.reduceat(np.where(is_held, own, self._lowest), starts)
        self.covered = len(times)

    def remove(self, slots: Array, times: Array, held: Array) -> None:
        """Forget the times of ``slots``, which ``held`` no longer has."""
        blocks = np.unique(slots[slots < self.covered] // BLOCK)
        grid = self._slots_of(blocks)
        own, is_held = times[grid], held[grid]
        self._earliest[blocks] = np.where(is_held, own, self._highest).min(axis=1)
        self._latest[blocks] = np.where(is_held, own, self._lowest).max(axis=1)

    def older_than(self, time: float, times: Array, held: Array) -> Array:
        blocks = np.flatnonzero(self._earliest < time)
        slots = (blocks[:, None] * BLOCK + np.arange(BLOCK)).ravel()
        slots = slots[slots < self.covered]
        return slots[held[slots] & (times[slots] < time)]

    def latest(self, ignoring: Array, times: Array, held: Array) -> float:
        """The latest time of the rows in other slots than these. There must be one."""
        bounds = self._latest.copy()
        blocks, line = np.unique(ignoring // BLOCK, return_inverse=True)
        grid = self._slots_of(blocks)
        counts = held[grid] & (grid % BLOCK == np.arange(BLOCK))
        counts[line, ignoring % BLOCK] = False
        bounds[blocks] = np.where(counts, times[grid], self._lowest).max(axis=1)
        return bounds.max().item()

    def _slots_of(self, blocks: Array) -> Array:
        """One line a block. The last block's line is filled up with its last slot."""
        return np.minimum(blocks[:, None] * BLOCK + np.arange(BLOCK), self.covered - 1)
