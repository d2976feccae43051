"""Decide which rows a call adds and which leave. This needs no features, and changes nothing.

Every rule on what is held is here. In order: ``if_held`` skips or replaces rows; *now* is the
latest time of the rest; ``max_age`` expires the rows that are too old; and ``max_samples`` then
evicts those that came first.
"""

from __future__ import annotations

import re
import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._data.ids import fields_of_ids
from cfsm_sklearn._data.times import Unit, span_in_ticks, time_as_text
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.base import NO_SLOTS, Fields
from cfsm_sklearn._rows.search import among
from cfsm_sklearn._training import jumps
from cfsm_sklearn._training.contents import Contents
from cfsm_sklearn._training.jumps import Spans
from cfsm_sklearn._training.removal import Removal
from cfsm_sklearn._training.state import Fitted, Timeline, Training
from cfsm_sklearn._training.strays import check_strays
from cfsm_sklearn._typing import Array


class Call(NamedTuple):
    """What ``history_`` is told."""

    method: str
    #: When it began, by ``time.perf_counter``.
    started: float
    n_added: int = 0
    n_missing: int = 0
    n_expired: int = 0
    n_replaced: int = 0
    n_skipped: int = 0


class Plan(NamedTuple):
    call: Call
    #: The call's rows that get in, or None for a removal. There may be none.
    new: Contents | None = None
    #: Their positions in the call, or None if all get in.
    entering: Array | None = None
    #: The slots of the held rows that go, in order.
    leaving: Array = NO_SLOTS
    #: Those of them to forget at once, as when the user removed or replaced them. Others expire.
    withdrawn: Array = NO_SLOTS
    #: After the call. None for rows without times.
    timeline: Timeline | None = None
    #: In ticks.
    half_life: float | None = None
    warnings: tuple[str, ...] = ()
    #: Whether ``forget="retrain"`` applies.
    retrains: bool = False
    #: Whether no row is left.
    empties: bool = False

    @property
    def n_entering(self) -> int:
        return 0 if self.new is None else len(self.new.y)

    @property
    def is_idle(self) -> bool:
        return not (self.n_entering or len(self.leaving))

    def remaining(self, state: Fitted | None) -> Contents:
        """All the rows that are held after the call, in order."""
        if state is None or state.training is None:
            assert self.new is not None
            return self.new
        held = Contents.of(state, without=self.leaving)
        return held if self.new is None else Contents.joined([held, self.new])


def plan_addition(
    estimator: Any,
    state: Fitted | None,
    new: Contents,
    method: str = "partial_fit",
    if_held: str = "add",
    started: float | None = None,
) -> Plan:
    """For ``fit``, ``state`` is None or has no rows."""
    held, n_rows = state.training if state else None, len(new.y)
    call = Call(method, started or time.perf_counter(), n_rows)
    if held is not None and (held.timeline is None) != (new.times is None):
        raise ValueError(
            "The rows held have times, so these need timestamps too."
            if new.times is None
            else "The rows held were added without timestamps, so no later row can have one. To "
            "give them all times, call fit, for example on held_rows()."
        )
    if new.ids is None and held is not None and held.id_kind is not None:
        _check_may_lack_ids(held)
    spans, size = spans_of(estimator, new.time_unit), held.rows.size if held else 0
    limit, known = estimator.max_samples, state.targets if state else None
    if spans is None and if_held == "add" and (limit is None or size + n_rows <= limit):
        return Plan(call, new, warnings=check_strays(estimator, known, new.targets, new.y))

    twins = _twins(held, new, if_held)
    replaced = twins.slots if if_held == "replace" else NO_SLOTS
    held_now = _now_without(held, replaced)
    skipped, kept_twins, now = _find_skipped(
        new, twins if if_held == "skip" else None, held_now, spans
    )
    counted, expired, warnings = np.ones(n_rows, bool), NO_SLOTS, []
    if spans is not None:
        assert new.times is not None
        assert now is not None
        if spans.max_age is not None:
            counted = skipped | (new.times >= now - spans.max_age)
        expired = _find_expired(held, replaced, now, spans)
        _check_not_months(estimator.max_age, held, new.times, now, spans)
        if len(replaced) and spans.max_age is not None:
            _check_replacements_enter(twins, new, now - spans.max_age, spans)
        if spans.horizon < np.inf:
            earlier = _describe_earlier(held, replaced, held_now, expired, spans)
            # A model that partial_unfit has emptied has been told that the old rows are to go.
            may_drop = method == "fit" or (held is None and bool(estimator._past))
            warnings = jumps.check_times(new.times[~skipped], earlier, spans, may_drop)
    if limit is not None:
        counted[np.flatnonzero(counted)[:-limit]] = False
    entering = np.flatnonzero(counted & ~skipped)
    # A row that stands in for a skipped one is spared, or repeating the call would add that one.
    spared = kept_twins.newest_of(new, counted & skipped) if kept_twins else NO_SLOTS
    gone = _union(replaced, expired)
    evicted = _find_evicted(held, gone, spared, len(entering), limit)
    leaving, n_skipped = _union(gone, evicted), int(skipped.sum())
    kept = new if len(entering) == n_rows else new.select(entering)
    if spans is not None and limit is not None:  # which may have taken the latest row
        now = _latest(_now_without(held, leaving), kept.times)
    call = call._replace(
        n_added=n_rows - n_skipped,
        n_expired=n_rows - n_skipped - len(entering) + len(leaving) - len(replaced),
        n_replaced=len(replaced),
        n_skipped=n_skipped,
    )
    withdrawn = _choose_withdrawn(estimator, replaced, leaving)
    return Plan(
        call,
        kept,
        None if kept is new else entering,
        leaving,
        withdrawn,
        _timeline(spans, now),
        spans and spans.half_life,
        (*warnings, *check_strays(estimator, known, kept.targets, kept.y)),
        retrains=estimator.forget == "retrain" and bool(len(withdrawn)),
    )


def plan_removal(
    estimator: Any,
    state: Fitted,
    removal: Removal,
    method: str = "partial_unfit",
    started: float | None = None,
) -> Plan:
    """The windows apply too, since they may have been narrowed after the last call."""
    held, slots = state.training, removal.slots
    assert held is not None
    if removal.doubt:
        raise ValueError(removal.doubt)
    call = Call(method, started or time.perf_counter(), 0, removal.n_missing)
    if len(slots) == held.rows.size:
        return Plan(call, leaving=slots, withdrawn=slots, empties=True)
    spans, leaving, now = spans_of(estimator, state.time_unit), slots, _now_without(held, slots)
    warnings = []
    if spans is not None:
        assert now is not None
        _check_not_months(estimator.max_age, held, NO_SLOTS, now, spans)
        leaving = _union(slots, expired := _find_expired(held, slots, now, spans))
        if spans.horizon < np.inf:
            earlier = _describe_earlier(held, slots, now, expired, spans)
            warnings = jumps.check_times(NO_SLOTS, earlier, spans)
    if len(evicted := _find_evicted(held, leaving, NO_SLOTS, 0, estimator.max_samples)):
        leaving = _union(leaving, evicted)
        now = _now_without(held, leaving)
    if leaving is not slots:
        call = call._replace(n_expired=len(leaving) - len(slots))
    slots = _choose_withdrawn(estimator, slots, leaving)
    retrains = estimator.forget == "retrain" and bool(len(slots))
    timeline, half_life = _timeline(spans, now), spans and spans.half_life
    return Plan(call, None, None, leaving, slots, timeline, half_life, tuple(warnings), retrains)


def _choose_withdrawn(estimator: Any, asked: Array, leaving: Array) -> Array:
    """A network's exact modes forget a row that expires as they do one that the user removes."""
    if estimator.module is not None and estimator.forget in ("retrain", "rollback"):
        return leaving
    return asked


def check_if_held(if_held: Any) -> None:
    if not isinstance(if_held, str) or if_held not in ("add", "skip", "replace"):
        raise ValueError(f"if_held must be 'add', 'skip' or 'replace', got {if_held!r}.")


def spans_of(estimator: Any, unit: Unit | None) -> Spans | None:
    """None for rows without times."""
    max_age, half_life = estimator.max_age, estimator.half_life
    if unit is not None:
        ticks = span_in_ticks(max_age, unit, "max_age"), span_in_ticks(half_life, unit, "half_life")
        return Spans(unit, *ticks)
    if max_age is not None or half_life is not None:
        raise ValueError(
            f"{'half_life' if max_age is None else 'max_age'} needs every row's time. Pass "
            "timestamps= to fit and partial_fit, from the first call on."
        )
    return None


def _check_may_lack_ids(held: Training) -> None:
    """Rows without ids may join only others of their kind. The oldest row is quick to look at."""
    rows, field = held.rows, fields_of_ids(held.id_kind)[0]
    for slots in (rows.oldest(1), None):
        if None in rows.select(slots, [field])[field]:
            return
    raise ValueError(
        "Every row held has an id, so these need sample_ids too: no deletion by id could find "
        "them otherwise. Nothing was changed."
    )


def _check_not_months(
    max_age: Any, held: Training | None, times: Array, now: float, spans: Spans
) -> None:
    """pandas reads "6m" as minutes. Among rows that are days apart, months may well be meant."""
    if isinstance(max_age, str) and re.fullmatch(r"\s*\d\d?\s*m\s*", max_age):
        yesterday = now - (span_in_ticks("1D", spans.unit, "max_age") or 0)
        if (times < yesterday).any() or (held and len(held.rows.older_than(yesterday))):
            raise ValueError(
                f"max_age={max_age!r} could mean minutes or months, so nothing was changed. Write "
                "minutes as in '6min', and months in days, as in '183D'."
            )


def _describe_earlier(
    held: Training | None, gone: Array, now: float | None, expired: Array, spans: Spans
) -> jumps.Earlier | None:
    if held is None or held.timeline is None or now is None:
        return None
    return jumps.Earlier(
        now=now,
        size=held.rows.size - len(gone),
        n_expired=len(expired),
        has_new_spans=(held.timeline.max_age, held.half_life) != spans[1:],
        read_times=lambda: _times_without(held.rows, gone),
    )


class _Twins(NamedTuple):
    """The held rows that have the id of one of a call's rows."""

    field: str
    slots: Array
    fields: Fields

    def select(self, which: Array) -> _Twins:
        return _Twins(self.field, self.slots[which], {k: v[which] for k, v in self.fields.items()})

    def newest_of(self, new: Contents, rows: Array) -> Array:
        """The slot of one twin for each id among these of the ``new`` rows."""
        assert new.ids is not None
        twins = self.select(among(self.fields[self.field], new.ids[self.field][rows]))
        newest = dict(zip(twins.fields[self.field].tolist(), twins.slots.tolist(), strict=True))
        return np.array(sorted(newest.values()), np.intp)


def _twins(held: Training | None, new: Contents, if_held: str) -> _Twins:
    check_if_held(if_held)
    if if_held == "add":
        return _Twins("", NO_SLOTS, {})
    if new.ids is None:
        raise ValueError(f"if_held={if_held!r} goes by the rows' ids, so it needs sample_ids.")
    field = next(iter(new.ids))
    if field != fields_of_ids(new.id_kind)[0]:
        assert isinstance(new.id_kind, dict)
        raise ValueError(
            f"if_held goes by the first id, so sample_ids must begin with that of the rows held: "
            f"{next(iter(new.id_kind))!r}."
        )
    if held is None:
        return _Twins(field, NO_SLOTS, {})
    names = fields_of_ids(new.id_kind)[1:] + ["time"] * bool(held.timeline)
    twins = _Twins(field, *held.rows.find_ids(field, new.ids[field], names))
    if len(new.ids) > 1 and len(twins.slots):
        _check_first_id_suffices(twins, new.ids, if_held)
    if if_held == "replace" and len(twins.slots) > 1:
        _check_groups_are_whole(twins.fields[field], new.ids[field])
    return twins


def _check_first_id_suffices(twins: _Twins, ids: Fields, if_held: str) -> None:
    """Going by the first id must replace or skip the very rows that going by all of them would."""
    ours, theirs = (
        dict.fromkeys(zip(*(rows[field].tolist() for field in ids), strict=True))
        for rows in (twins.fields, ids)
    )
    at_stake, others = (ours, theirs) if if_held == "replace" else (theirs, ours)
    by_first = {line[0]: line for line in others}
    for line in at_stake:
        if line not in others and line[0] in by_first:
            names = tuple(field.partition(":")[2] for field in ids)
            raise ValueError(
                f"if_held={if_held!r} goes by the first id, {names[0]!r}, but rows that share it "
                f"differ in another: {names} is {line} in one and {by_first[line[0]]} in another. "
                "Nothing was changed. Put each row's own id first, from the first call on. Or "
                "remove the held rows with partial_unfit, and then add these."
            )


def _check_groups_are_whole(held_ids: Array, ids: Array) -> None:
    """Fewer rows than are held under an id may be meant for some of those, or for them all."""
    held = Counter(held_ids.tolist())
    if len(held) < len(held_ids):
        for one, excess in (held - (given := Counter(ids.tolist()))).items():
            raise ValueError(
                f"if_held='replace' would put {given[one]:,} in place of the {held[one]:,} rows "
                f"with the id {one!r}, and so erase {excess:,}. Nothing was changed. To correct "
                "single rows, give each an id of its own. To replace them all, remove them with "
                "partial_unfit, and then add these."
            )


def _check_replacements_enter(twins: _Twins, new: Contents, cutoff: float, spans: Spans) -> None:
    """A correction with a time that is too old would take the row out, and put nothing in."""
    assert new.ids is not None
    assert new.times is not None
    ids, held_ids = new.ids[twins.field], twins.fields[twins.field]
    lost = held_ids[(twins.fields["time"] >= cutoff) & ~among(held_ids, ids[new.times >= cutoff])]
    if len(lost):
        row = int(among(ids, lost).argmax())
        raise ValueError(
            f"Row {row:,} would replace a held row, but its time, "
            f"{time_as_text(new.times[row].item(), spans.unit)}, is outside the max_age window, so "
            "both would go. Nothing was changed. If the time is right, use partial_unfit."
        )


def _find_skipped(
    new: Contents, twins: _Twins | None, held_now: float | None, spans: Spans | None
) -> tuple[Array, _Twins | None, float | None]:
    """Which rows to skip, the twins that they are skipped for, and *now* with the others in.

    A twin that this very call expires does not count, or repeating the call would add its row.
    """
    if twins is None or new.ids is None or not len(twins.slots):
        return np.zeros(len(new.y), bool), None, _latest(held_now, new.times)
    while True:
        skipped = among(new.ids[twins.field], twins.fields[twins.field])
        now = _latest(held_now, None if new.times is None else new.times[~skipped])
        if spans is None or spans.max_age is None or now is None:
            return skipped, twins, now
        stays = twins.fields["time"] >= now - spans.max_age
        if stays.all():
            return skipped, twins, now
        twins = twins.select(stays)


def _latest(now: float | None, times: Array | None) -> float | None:
    if times is None or not len(times):
        return now
    latest = times.max().item()
    return latest if now is None else max(now, latest)


def _now_without(held: Training | None, slots: Array) -> float | None:
    """The latest time of the other rows held, if there is one."""
    if held is None or held.timeline is None or len(slots) == held.rows.size:
        return None
    return held.rows.latest(slots) if len(slots) else held.timeline.now


def _timeline(spans: Spans | None, now: float | None) -> Timeline | None:
    return None if spans is None or now is None else Timeline(spans.unit, now, spans.max_age)


def _find_expired(held: Training | None, gone: Array, now: float, spans: Spans) -> Array:
    """The slots of the rows that are too old, apart from those that are ``gone`` anyway."""
    if held is None or held.timeline is None or spans.max_age is None:
        return NO_SLOTS
    if now <= held.timeline.now and spans.max_age == held.timeline.max_age:
        return NO_SLOTS
    slots = held.rows.older_than(now - spans.max_age)
    return np.setdiff1d(slots, gone, assume_unique=True) if len(gone) else slots


def _find_evicted(
    held: Training | None, gone: Array, spared: Array, n_entering: int, limit: int | None
) -> Array:
    """The slots of the rows that ``max_samples`` has no more room for."""
    excess = 0 if held is None or limit is None else held.rows.size - len(gone) + n_entering - limit
    if held is None or excess <= 0:
        return NO_SLOTS
    passed_over = _union(gone, spared)
    slots = held.rows.oldest(excess + len(passed_over))
    return (
        np.setdiff1d(slots, passed_over, assume_unique=True)[:excess] if len(passed_over) else slots
    )


def _union(first: Array, second: Array) -> Array:
    return (
        np.union1d(first, second)
        if len(first) and len(second)
        else (second if len(second) else first)
    )


def _times_without(rows: Rows, slots: Array) -> Array:
    fields = rows.select(None, ["time", "serial"])
    return fields["time"][~np.isin(fields["serial"], rows.select(slots, ["serial"])["serial"])]
