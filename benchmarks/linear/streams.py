"""Sequences of calls over a data set's rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

NOTHING = np.empty(0, int)


class Call(NamedTuple):
    """Row numbers. A row that a window pushes out is in neither ``added`` nor ``removed``."""

    added: np.ndarray
    removed: np.ndarray
    #: The rows held afterwards, or a function that lists them, where every call's would not fit.
    listed: np.ndarray | Callable[[], np.ndarray]

    @property
    def held(self) -> np.ndarray:
        return self.listed() if callable(self.listed) else self.listed


class Stream(NamedTuple):
    calls: list[Call]
    max_samples: int | None = None
    #: Whether the first call only sets the scene, and is not timed.
    preloaded: bool = False

    def spread(self, count: int) -> set[int]:
        """The first calls, and about ``count`` more: half evenly spaced, half geometrically."""
        last = len(self.calls) - 1
        even, early = np.linspace(0, last, count // 2 + 1), np.geomspace(1, last or 1, count // 2)
        return {min(round(call), last) for call in (*range(5), *even, *early)}


def adding(n_rows: int, size: int, start: int = 0, window: int | None = None) -> Stream:
    """``start`` rows in one call, then the rest in order."""
    rows, calls = np.arange(n_rows), []
    ends = [*range(start or size, n_rows, size), n_rows]
    for begin, end in zip([0, *ends], ends, strict=False):
        calls.append(Call(rows[begin:end], NOTHING, rows[max(end - (window or end), 0) : end]))
    return Stream(calls, window)


def removing(n_rows: int, size: int, n_calls: int, seed: int = 0) -> Stream:
    """Every row in one call, then random ones out."""
    order = np.random.default_rng(seed).permutation(n_rows)
    calls = [Call(np.arange(n_rows), NOTHING, order)]
    for end in range(size, min(n_calls * size + 1, n_rows), size):
        calls.append(Call(NOTHING, order[end - size : end], order[end:]))
    return Stream(calls)


def mixing(n_rows: int, size: int, start: int = 0, seed: int = 0) -> Stream:
    """Rows come in order, and after every second call as many as one call brought go at random."""
    rng, held, calls = np.random.default_rng(seed), NOTHING, []
    for number, call in enumerate(adding(n_rows, size, start).calls):
        held = np.append(held, call.added)
        calls.append(Call(call.added, NOTHING, held))
        if number % 2:
            leaving = rng.choice(len(held), min(size, len(held) // 2), replace=False)
            calls.append(Call(NOTHING, held[leaving], np.delete(held, leaving)))
            held = calls[-1].held
    return Stream(calls)


def churning(n_rows: int, size: int, n_calls: int) -> Stream:
    """Most rows at once. Then the rest come, and as many random ones go, in alternate calls."""
    first = n_rows - size * (n_calls // 2)
    leaving = np.random.default_rng(0).permutation(first)

    def held(n_added: int, n_removed: int) -> np.ndarray:
        return np.delete(np.arange(first + n_added), leaving[:n_removed])

    calls = [Call(np.arange(first), NOTHING, partial(held, 0, 0))]
    for done in range(0, n_rows - first, size):
        added = np.arange(first + done, first + done + size)
        calls.append(Call(added, NOTHING, partial(held, done + size, done)))
        calls.append(
            Call(NOTHING, leaving[done : done + size], partial(held, done + size, done + size))
        )
    return Stream(calls, preloaded=True)
