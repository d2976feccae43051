"""Notice a time that is far in the future, before it ages every other row.

*Now* is the latest time held, so one mistyped year can empty a window, or take all the weight from
the other rows. Such a time follows a *jump*: a pause with no rows that is long beside the window,
and beside every pause before it. A partial call in which a jump would cost rows is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._data.times import Unit, measure_elapsed, span_in_ticks, time_as_text
from cfsm_sklearn._typing import Array

#: A pause of this many half-lives leaves the rows before it a thousandth of their weight.
HALF_LIVES = 10
#: A jump is longer than this many times any earlier pause, and than that part of the window.
RATIO = 4
#: Among dates, a weekend or a holiday is no jump, and most of a year is one in any window.
WEEK, NEARLY_A_YEAR = "7D", "300D"


class Spans(NamedTuple):
    """``max_age`` and ``half_life``, in ticks of ``unit``."""

    unit: Unit
    max_age: float | None
    half_life: float | None

    @property
    def horizon(self) -> float:
        """The age beyond which a row has left, or has next to no weight."""
        return min(self.max_age or np.inf, HALF_LIVES * (self.half_life or np.inf))

    def limit_pause(self, length: Any) -> Any:
        """``length``, brought within the bounds that the calendar sets to an ordinary pause."""
        if self.unit == "number":
            return length
        least, most = (
            float(span_in_ticks(one, self.unit, "") or 0) for one in (WEEK, NEARLY_A_YEAR)
        )
        return np.minimum(np.maximum(length, least), most)


class Earlier(NamedTuple):
    """The rows that were held before the call, apart from those that the user takes out in it."""

    now: float
    size: int
    #: How many of them the call would expire.
    n_expired: int
    #: Whether ``max_age`` or ``half_life`` has been set since the last call.
    has_new_spans: bool
    read_times: Callable[[], Array]


def check_times(
    times: Array, earlier: Earlier | None, spans: Spans, may_drop: bool = False
) -> list[str]:
    """Refuse a call whose jump would cost rows, or else return its warnings.

    With ``may_drop``, a jump among the first rows may keep the others out.
    """
    shortest = spans.limit_pause(min((spans.max_age or np.inf) / RATIO, spans.horizon))
    if earlier is None:
        return _check_arrivals(times, shortest, spans, may_drop)
    now = max(earlier.now, times.max().item()) if len(times) else earlier.now
    warnings = _warn_of_lateness(times, earlier, spans)
    if warnings and len(times) > earlier.size:  # then it is the held times that stand out
        _check_arrivals(np.append(earlier.read_times(), times), shortest, spans, may_drop)
    if now - earlier.now <= shortest and not earlier.has_new_spans:
        return warnings
    recent, held = times[measure_elapsed(times, earlier.now) > -spans.horizon], earlier.read_times()
    jump = _find_jump(np.append(held, recent), earlier.now, shortest, spans)
    if jump is None and earlier.has_new_spans:  # it may have got in while it did no harm
        jump = _find_jump(held, None, shortest, spans)
    if jump is None:
        return warnings
    if earlier.n_expired:
        assert spans.max_age is not None
        raise ValueError(
            f"{jump.describe(spans)} That looks like a mistake, and {earlier.n_expired:,} of the "
            f"{earlier.size:,} rows held would be erased for good, so nothing was changed. If it "
            "is one, mend or remove the rows with that time. If not, first call "
            f"partial_unfit(before={time_as_text(now - spans.max_age, spans.unit)})."
        )
    if jump.end - jump.start <= spans.horizon:
        return warnings
    if jump.end > earlier.now and len(recent) and recent.min() <= jump.start:
        raise ValueError(
            f"{jump.describe(spans)} That looks like a mistake, so nothing was changed. If the "
            "time is right, add the rows from then on in a call of their own."
        )
    return [*warnings, f"{jump.describe(spans)} Is it a mistake?"]


def _check_arrivals(times: Array, shortest: float, spans: Spans, may_drop: bool) -> list[str]:
    """Look for a few times so late that most of the rows would never count."""
    if (jump := _find_jump(times, None, shortest, spans)) is None:
        return []
    span = -measure_elapsed(times, now := times.max().item()).min()
    if spans.max_age is not None and span > spans.max_age and not may_drop:
        raise ValueError(
            f"{jump.describe(spans)} That looks like a mistake, so nothing was changed. If it is "
            "one, mend or remove the rows with that time. If not, leave out the rows from before "
            f"{time_as_text(now - spans.max_age, spans.unit)}."
        )
    return [f"{jump.describe(spans)} Is it a mistake?"] if span > spans.horizon else []


class _Jump(NamedTuple):
    start: float
    end: float

    def describe(self, spans: Spans) -> str:
        start, end = (time_as_text(time, spans.unit) for time in self)
        effect = "next to no weight" if spans.horizon != spans.max_age else "no place in the window"
        return f"The time {end} is far after {start}, which leaves earlier rows {effect}."


def _find_jump(times: Array, since: float | None, shortest: float, spans: Spans) -> _Jump | None:
    """The first jump after ``since``. With None, the first that fewer rows follow than precede."""
    if not len(times) or times.max().item() - times.min().item() <= shortest:
        return None
    points, counts = np.unique(times, return_counts=True)
    pauses = np.diff(measure_elapsed(points, points[-1].item()))
    longest = np.maximum.accumulate(np.append(0, pauses[:-1]))
    ordinary = np.maximum(spans.limit_pause(RATIO * longest), 1.1 * longest)
    # With no pause to go by, this may be a job that fills its whole window in each call.
    ordinary[0] = spans.limit_pause(1.5 * spans.horizon)
    counts_as_late = 2 * counts.cumsum()[:-1] > len(times) if since is None else points[1:] > since
    places = np.flatnonzero((pauses > np.maximum(ordinary, shortest)) & counts_as_late)
    return _Jump(*points[places[0] : places[0] + 2].tolist()) if len(places) else None


def _warn_of_lateness(times: Array, earlier: Earlier, spans: Spans) -> list[str]:
    """A few rows may simply be late. A whole batch hints at a held time that is wrong."""
    if len(times) < min(earlier.size, 10) or earlier.now - times.max().item() <= spans.horizon:
        return []
    return [
        f"The rows of this call are too old to count: the latest is from "
        f"{time_as_text(times.max().item(), spans.unit)}, and a held row is from "
        f"{time_as_text(earlier.now, spans.unit)}. If that one is a mistake, remove or replace it."
    ]
