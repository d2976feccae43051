"""Notice a time that is far in the future, before it ages every other row.

*Now* is the latest time held, so one mistyped year can empty a window, or take all the weight from
the other rows. Such a time follows a long gap in which no row lies. If the call's other times show
that the gap is out of the ordinary, the call is refused. Otherwise it may be real: a warning.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._data.times import Unit, elapsed, time_as_text
from cfsm_sklearn._typing import Array

#: A gap of this many half-lives leaves the rows before it a thousandth of their weight.
HALF_LIVES = 10
#: A gap of less than this share of ``max_age`` is never suspect.
WINDOW_SHARE = 0.25
#: Nor is a longer one, while the rows that it expires are few. They are many if they are more than
#: those left, or if their ratio to the rows after the gap, times their ratio to the rows that stay
#: before it, is above this.
LOSS = 20
#: A gap is out of the ordinary at this many times the 90th percentile of the others.
ORDINARY = 6


class Spans(NamedTuple):
    """``max_age`` and ``half_life``, in ticks of ``unit``."""

    unit: Unit
    max_age: float | None
    half_life: float | None

    @property
    def horizon(self) -> float:
        """The age beyond which a row has left, or has next to no weight."""
        return min(self.max_age or np.inf, HALF_LIVES * (self.half_life or np.inf))

    @property
    def harmless(self) -> float:
        """The longest gap that needs no closer look."""
        return min(self.horizon, WINDOW_SHARE * (self.max_age or np.inf))


class Earlier(NamedTuple):
    """The rows that were held before the call, apart from those that it replaces."""

    now: float
    size: int
    #: How many of them the call would expire.
    n_expired: int


def check_jump(times: Array, earlier: Earlier | None, spans: Spans, refuse: bool) -> str | None:
    """The warning that these new ``times`` deserve, if any. With ``refuse``, it may raise."""
    latest = times.max().item()
    if latest - (earlier.now if earlier else times.min().item()) <= spans.harmless:
        return None
    ages = np.sort(-elapsed(times, latest))
    held_age = latest - earlier.now if earlier else np.inf
    points = np.unique(np.append(ages, held_age) if earlier else ages)
    gaps = np.diff(points)
    for place in np.flatnonzero((gaps > spans.harmless) & (points[1:] <= held_age))[::-1]:
        young, old = points[place : place + 2]
        n_after = int(np.searchsorted(ages, young, "right"))
        if young >= old - young or not _harms(ages, n_after, old, earlier, spans):
            continue
        row, unit = int(times.argmax()), spans.unit
        before = [*times[elapsed(times, latest) < -young].tolist(), *(earlier or ())[:1]]
        finding = (
            f"The time {time_as_text(latest, unit)} (row {row:,}) is far after "
            f"{time_as_text(max(before), unit)}, and only {n_after:,} of the rows "
            f"{'is' if n_after == 1 else 'are'} later than that."
        )
        effect = (
            "leaves the earlier rows with next to no weight"
            if old - young > HALF_LIVES * (spans.half_life or np.inf) or not spans.max_age
            else "takes earlier rows out of the max_age window for good"
        )
        others = np.delete(gaps, place)
        usual = np.quantile(others, 0.9, method="lower") if len(others) else 0
        is_lone = len(ages) - n_after >= 3 and n_after <= max(1, len(ages) // 20)
        if refuse and is_lone and old - young > ORDINARY * usual:
            raise ValueError(
                f"{finding} That looks like a mistake, and one that {effect}, so nothing was "
                "changed. If the time is right, add those rows in a call of their own."
            )
        return f"{finding} That {effect}. Is it a mistake?"
    return None


def check_lateness(times: Array, now: float, n_counting: float, spans: Spans) -> str | None:
    """A warning if all these rows are too old to count, and are more than the rows that do."""
    latest = times.max().item()
    if now - latest <= spans.horizon or len(times) < n_counting:
        return None
    return (
        f"The rows of this call are too old to count: the latest is from "
        f"{time_as_text(latest, spans.unit)}, and a held row is from "
        f"{time_as_text(now, spans.unit)}. If that one is a mistake, remove or replace it."
    )


def _harms(ages: Array, n_after: int, old: float, earlier: Earlier | None, spans: Spans) -> bool:
    """Whether the gap after the first ``n_after`` of ``ages`` costs the rows beyond it dearly."""
    n_held, n_lost = (earlier.size, earlier.n_expired) if earlier else (0, 0)
    if old - ages[n_after - 1] > spans.horizon:
        return earlier is not None or 2 * n_after <= len(ages)
    if spans.max_age is None:
        return False
    n_within, n_without_gap = np.searchsorted(ages, [spans.max_age, spans.max_age + old], "right")
    n_staying = n_held - n_lost + n_within - n_after
    n_lost += int(n_without_gap - n_within)
    is_many = n_lost > n_after and n_lost**2 > LOSS * n_after * n_staying
    return bool(is_many or n_lost > n_after + n_staying)
