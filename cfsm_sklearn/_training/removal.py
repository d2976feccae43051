"""Turn a request to remove rows into the slots of those that are held."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._data.ids import check_query, fields_of_ids
from cfsm_sklearn._data.inputs import check_cells, check_length, has_no_rows
from cfsm_sklearn._data.times import check_times
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._rows.equality import hash_pairs
from cfsm_sklearn._rows.ids import IdQuery
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._typing import Array, Table


class Removal(NamedTuple):
    slots: Array
    #: How many of the rows or ids asked for matched nothing.
    n_missing: int
    #: Why it is not clear that these are the rows meant, if it is not. They can be counted even so.
    doubt: str | None = None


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
    id_fields = fields_of_ids(state.id_kind)
    alike: list[Array] = []
    for x, y, sample_ids, before in requests:
        if sample_ids is not None:
            query = check_query(sample_ids, state.id_kind, None if x is None else x.shape[0])
        if x is not None:
            check_cells(y, "y")
            codes = state.targets.encode(y)
            check_length(codes, x.shape[0], "y")
            found, absent = rows.find_values(x, codes, query, slots)
            if len(id_fields) > len(query.paired if query else ()):
                alike.append(rows.find_alike(x, codes))
            first = first or (f"row {n_asked + absent[0]} of X" if absent else "")
            n_asked, n_absent = n_asked + x.shape[0], n_absent + len(absent)
            slots = np.union1d(slots, found) if len(slots) else found
            continue
        cutoff = None if before is None else _check_time(before, state)
        if query is None:
            assert cutoff is not None
            return Removal(rows.older_than(cutoff), 0)
        slots, (n_absent, n_asked, unit, first) = _find_matches(rows, query)
        if cutoff is not None:
            slots = slots[rows.select(slots, ["time"])["time"] < cutoff]
    if n_absent and query is not None and state.id_kind is None:
        doubt = (
            "No row was added with sample_ids, so these ids are not held, though their rows may "
            "be. Nothing was removed. Remove the rows by value, or call fit with their ids."
        )
        return Removal(NO_SLOTS, n_absent, doubt)
    if n_absent and missing == "raise":
        hint = " A row must equal a held one exactly, label included." * (unit == "rows")
        raise ValueError(
            f"{n_absent} of the {n_asked} {unit} to remove {'is' if n_absent == 1 else 'are'} not "
            f"held; the first is {first}.{hint} Nothing was removed. Pass missing='ignore' to "
            "skip what is not held."
        )
    if sum(map(len, alike)) <= len(slots):
        return Removal(slots, n_absent)
    candidates = np.unique(np.concatenate(alike))
    return Removal(slots, n_absent, _find_doubt(rows, slots, candidates, id_fields, query))


def _find_doubt(
    rows: Rows, chosen: Array, candidates: Array, id_fields: list[str], query: IdQuery | None
) -> str | None:
    """Say so if the request fits equal rows with different ids, and leaves some of them."""
    paired, is_chosen = query.paired if query else (), np.isin(candidates, chosen)
    # Paired ids set rows apart through their groups, whichever block of X they came with.
    sets = {name: ids for name, ids in query.columns.items() if name not in paired} if query else {}
    groups: dict[tuple[Any, ...], tuple[set[bool], dict[tuple[Any, ...], None]]] = {}
    step = min(rows.max_take, rows.block_rows())
    for start in range(0, len(candidates), step):
        some = slice(start, start + step)
        held = rows.select(candidates[some], ["x", "y", *id_fields])
        fits = np.flatnonzero(IdQuery(sets, ()).accepts_each(held)) if sets else slice(None)
        keys = [hash_pairs(held["x"], held["y"]), *(held[name] for name in paired)]
        lines = _lines([held[name][fits] for name in id_fields])
        fates = is_chosen[some][fits].tolist()
        for key, ids, fate in zip(_lines([one[fits] for one in keys]), lines, fates, strict=True):
            group = groups.setdefault(key, (set(), {}))
            group[0].add(fate)
            group[1][ids] = None
    for seen, distinct in groups.values():
        if len(seen) > 1 and len(distinct) > 1:
            one, other, *_ = (repr(ids if len(ids) > 1 else ids[0]) for ids in distinct)
            return (
                f"A row to remove equals several held rows with different ids, such as {one} and "
                f"{other}, so nothing was removed. Pass sample_ids too, with one line for each "
                "row, to say which is meant."
            )
    return None


def _lines(columns: list[Array]) -> list[tuple[Any, ...]]:
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _check_time(before: Any, state: Fitted) -> float:
    if state.time_unit is None:
        raise ValueError("before= needs the rows' times, and these were added without timestamps.")
    if np.ndim(before):
        raise ValueError(f"before must be one time, got {before!r}.")
    return check_times(before, state.time_unit, 1, "before")[0].item()


def _find_matches(rows: Rows, query: IdQuery) -> tuple[Array, _Absent]:
    (field, ids), *others = query.columns.items()
    slots, found = rows.find_ids(field, ids, [name for name, _ in others])
    if others:
        match = query.accepts_each(found)
        slots, found = slots[match], {name: column[match] for name, column in found.items()}
    # Each thing that was asked for, as a label, a position and a value, and whether it was found.
    groups: list[tuple[str, list[Any], set[Any]]] = []
    together = query.paired if len(query.paired) > 1 else ()
    if together:
        groups.append(("sample_ids", query.lines, set(query.lines_of(found))))
    groups += [
        (_label(name), column.tolist(), set(found[name].tolist()))
        for name, column in query.columns.items()
        if name not in together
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
