"""Draw rows by importance in one pass, in memory for the sample rather than for all the rows.

This is priority sampling (Duffield, Lund and Thorup). A row's priority is its importance over a
uniform number, and the threshold is the first priority that misses the cut. Whatever the other rows
drew, a row's chance is then its importance over that threshold.
"""

from __future__ import annotations

from typing import NamedTuple, Self

import numpy as np

from cfsm_sklearn._rows.equality import scrambled
from cfsm_sklearn._typing import Array


class Drawn(NamedTuple):
    serial: Array
    chance: Array
    threshold: float


class Lottery:
    """The rows that may yet be drawn, if at most ``most`` are. Add up those of a pass's blocks."""

    def __init__(
        self, serial: Array, importance: Array, least: Array, seed: int, most: float
    ) -> None:
        """``least`` is a floor on each row's chance."""
        # From the serial number, so that the draw is the same however the rows are split up.
        uniform = (scrambled(serial + seed) >> np.uint64(11)).astype(np.float64) + 0.5
        uniform *= 2.0**-53
        self._most, self._count = int(most), len(serial)
        self._parts = [(serial, importance, least, importance / uniform, uniform < least)]

    def __iadd__(self, other: Lottery) -> Self:
        self._parts += other._parts
        self._count += other._count
        if self._count > 4 * self._most:
            self._parts = [self._best(self._most + 1)[0]]
            self._count = self._most
        return self

    def drawn(self, size: float) -> Drawn:
        (serial, importance, least, *_), threshold = self._best(min(int(size), self._most))
        return Drawn(serial, np.maximum(inclusion(importance, threshold), least), threshold)

    def _best(self, count: int) -> tuple[tuple[Array, Array, Array, Array, Array], float]:
        serial, importance, least, priority, forced = map(
            np.concatenate, zip(*self._parts, strict=True)
        )
        cut = len(priority) - count - 1
        threshold = float(np.partition(priority, cut)[cut]) if cut >= 0 else 0.0
        keep = np.flatnonzero((priority > threshold) | forced)
        best = serial[keep], importance[keep], least[keep], priority[keep], forced[keep]
        return best, threshold


def inclusion(importance: Array, threshold: float) -> Array:
    return np.minimum(importance / threshold, 1) if threshold else 1.0 * (importance > 0)


def lottery_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))
