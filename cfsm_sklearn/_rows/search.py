"""Find held rows by value or by id, without a scan."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._rows.equality import equal_rows, hash_pairs, hash_rows
from cfsm_sklearn._typing import Array, Table

if TYPE_CHECKING:
    from cfsm_sklearn._rows.memory import MemoryRows


def find_ids(rows: MemoryRows, ids: Array) -> tuple[Array, list[int]]:
    if not rows.has_ids:
        return np.empty(0, np.intp), np.sort(np.unique(ids, return_index=True)[1]).tolist()
    index, held = rows.index("id"), rows.field("id")
    found: list[int] = []
    missing: list[int] = []
    seen = set()
    for position, (wanted, key) in enumerate(zip(ids, hash_rows(ids).tolist(), strict=True)):
        if wanted not in seen:
            seen.add(wanted)
            slots = [slot for slot in index.slots(key) if held[slot] == wanted]
            found += slots
            if not slots:
                missing.append(position)
    return np.sort(np.array(found, np.intp)), missing


def find_values(
    rows: MemoryRows,
    x: Table,
    y: Array,
    ids: Array | None,
    ordered: bool = True,
    field: Literal["x", "raw"] = "x",
    taken: Array = NO_SLOTS,
) -> tuple[Array, list[int]]:
    if ids is not None and not rows.has_ids:
        return np.empty(0, np.intp), list(range(len(y)))
    index = rows.index(field)
    keys, skipped = hash_pairs(x, y).tolist(), set(taken.tolist())
    allowed: list[frozenset[Any] | None]
    if ids is None or not ordered or len(ids) != len(keys):
        allowed = [None if ids is None else frozenset(ids)] * len(keys)
    else:
        allowed = [frozenset([one]) for one in ids]

    def candidates(position: int) -> Iterator[int]:
        slots, wanted = index.slots(keys[position]), allowed[position]
        slots = (slot for slot in slots if slot not in skipped) if skipped else slots
        return slots if wanted is None else (s for s in slots if rows.field("id")[s] in wanted)

    def equal(positions: Array | None, slots: Array) -> Array:
        asked_x, asked_y = (x, y) if positions is None else (x[positions], y[positions])
        same_x = equal_rows(rows.columns[field].take(slots), asked_x)
        return same_x & equal_rows(rows.columns["y"].take(slots), asked_y)

    # Equal requests share a cursor, so that each takes the next older copy.
    cursors: dict[Any, Iterator[int]] = {}
    found = []
    for position, request in enumerate(zip(keys, allowed, strict=True)):
        if request not in cursors:
            cursors[request] = candidates(position)
        found.append(next(cursors[request], -1))
    match = np.array(found, np.intp)
    if -1 not in found and equal(None, match).all():
        return np.sort(match), []

    matched = np.flatnonzero(match >= 0)
    if len(matched) and not equal(matched, match[matched]).all():
        # Unequal rows share a key. That is rare enough to settle one comparison at a time.
        match[:] = -1
        for position in range(len(keys)):
            for slot in candidates(position):
                if slot not in match and equal(np.array([position]), np.array([slot]))[0]:
                    match[position] = slot
                    break
    return np.sort(match[match >= 0]), np.flatnonzero(match < 0).tolist()
