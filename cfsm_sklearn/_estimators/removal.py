"""Turn a request to remove rows into the slots of those that are held."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._data.ids import check_query
from cfsm_sklearn._data.inputs import check_length, has_no_rows
from cfsm_sklearn._data.times import check_times
from cfsm_sklearn._estimators.state import Fitted
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._rows.ids import IdQuery
from cfsm_sklearn._typing import Array, Table


class Removal(NamedTuple):
    slots: Array
    #: How many of the rows or ids asked for matched nothing.
    n_missing: int


def asks_for_nothing(X: Any, y: Any, sample_ids: Any, missing: str, before: Any = None) -> bool:
    """Checks the form of ``partial_unfit``'s arguments."""
    if missing not in ("raise", "ignore"):
        raise ValueError(f"missing must be 'raise' or 'ignore', got {missing!r}.")
    if (X is None) != (y is None) or (X is None and sample_ids is None and before is None):
        raise ValueError(
            "partial_unfit needs both X and y, or sample_ids=..., or all three, or before=...."
        )
    if X is not None and before is not None:
        raise ValueError("partial_unfit takes before= alone or with sample_ids, not with X and y.")
    return has_no_rows(sample_ids) if X is None else has_no_rows(X) and has_no_rows(y)


class Request(NamedTuple):
    """Rows to remove by value, or by id or time alone."""

    x: Table | None
    y: Any
    sample_ids: Any
    before: Any = None


class _Absent(NamedTuple):
    """What a request asked for and is not held."""

    n_absent: int
    n_asked: int
    unit: str
    first: str


def find(state: Fitted, requests: Iterable[Request], missing: str) -> Removal:
    """Several requests are the blocks of one ``X``."""
    assert state.training is not None
    rows, slots, query = state.training.rows, NO_SLOTS, None
    n_absent, n_asked, unit, first = 0, 0, "rows", ""
    for x, y, sample_ids, before in requests:
        if sample_ids is not None:
            query = check_query(sample_ids, state.id_kind)
        if x is not None:
            codes = state.targets.encode(y)
            check_length(codes, x.shape[0], "y")
            found, absent = rows.find_values(x, codes, query, slots)
            first = first or (f"row {n_asked + absent[0]} of X" if absent else "")
            n_asked, n_absent = n_asked + x.shape[0], n_absent + len(absent)
            slots = np.union1d(slots, found) if len(slots) else found
            continue
        cutoff = None if before is None else _checked_time(before, state)
        if query is None:
            assert cutoff is not None
            return Removal(rows.older_than(cutoff), 0)
        slots, (n_absent, n_asked, unit, first) = _matching(rows, query)
        if cutoff is not None:
            slots = slots[rows.select(slots, ["time"])["time"] < cutoff]
    if n_absent and missing == "raise":
        hint = ""
        if query is not None and state.id_kind is None:
            hint = " No row was added with sample_ids."
        elif unit == "rows":
            hint = " A row must equal a held one exactly, label included."
        raise ValueError(
            f"{n_absent} of the {n_asked} {unit} to remove {'is' if n_absent == 1 else 'are'} not "
            f"held; the first is {first}.{hint} Nothing was removed. Pass missing='ignore' to "
            "skip what is not held."
        )
    return Removal(slots, n_absent)


def _checked_time(before: Any, state: Fitted) -> float:
    if state.time_unit is None:
        raise ValueError("before= needs the rows' times, and these were added without timestamps.")
    if np.ndim(before):
        raise ValueError(f"before must be one time, got {before!r}.")
    return check_times(before, state.time_unit, 1, "before")[0].item()


def _matching(rows: Rows, query: IdQuery) -> tuple[Array, _Absent]:
    (field, ids), *others = query.columns.items()
    slots, found = rows.find_ids(field, ids, [name for name, _ in others])
    if others:
        lines = zip(*(column.tolist() for column in found.values()), strict=True)
        match = np.fromiter(map(query.accepts, lines), bool, len(slots))
        slots, found = slots[match], {name: column[match] for name, column in found.items()}
    # Each thing that was asked for, as a label, a position and a value, and whether it was found.
    groups: list[tuple[str, list[Any], set[Any]]]
    if others and query.paired:
        groups = [("sample_ids", query.lines, set(IdQuery(found, True).lines))]
    else:
        groups = [
            (_label(name), column.tolist(), set(found[name].tolist()))
            for name, column in query.columns.items()
        ]
    count, n_asked, first = 0, 0, ""
    for label, asked, held in groups:
        absent = set(asked) - held
        count, n_asked = count + len(absent), n_asked + len(set(asked))
        if absent and not first:
            position = next(place for place, one in enumerate(asked) if one in absent)
            first = f"{label}[{position}] = {asked[position]!r}"
    return slots, _Absent(count, n_asked, "ids", first)


def _label(field: str) -> str:
    _, named, name = field.partition(":")
    return f"sample_ids[{name!r}]" if named else "sample_ids"
