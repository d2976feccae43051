"""Find held rows by value, through an index of their keys."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from cfsm_sklearn._rows.equality import equal_rows, hash_ids, hash_pairs
from cfsm_sklearn._rows.ids import IdQuery
from cfsm_sklearn._rows.index import KeyIndex
from cfsm_sklearn._typing import Array, Table

#: Reads one field at some slots.
Reader = Callable[[Any], Table]


def among(values: Array, wanted: Array) -> Array:
    """Whether each of these ids is one of ``wanted``."""
    # NumPy would compare every pair of objects, and is slow to start.
    if object in (values.dtype, wanted.dtype) or len(values) + len(wanted) < 200:
        has = set(wanted.tolist()).__contains__
        return np.fromiter(map(has, values.tolist()), bool, len(values))
    return np.isin(values, wanted)


def find_ids(index: KeyIndex, held: Array, ids: Array) -> Array:
    """The ascending slots at which ``held`` has one of ``ids``."""
    slots = index.all_with(hash_ids(ids))
    return slots[among(held[slots], ids)]


def find_values(
    index: KeyIndex,
    read_x: Reader,
    read_y: Reader,
    x: Table,
    y: Array,
    ids: IdQuery | None,
    held_ids: Mapping[str, Array],
    taken: Array,
) -> tuple[Array, list[int]]:
    """As ``Rows.find_values``. ``held_ids`` has the fields of ``ids``, by slot."""
    keys, skipped = hash_pairs(x, y), set(taken.tolist())
    own_ids = ids.lines if ids and ids.paired else [None] * len(keys)

    def has_ids(slot: int, own: tuple[Any, ...] | None) -> bool:
        assert ids is not None
        return ids.accepts({field: held_ids[field][slot] for field in ids.columns}, own)

    def candidates(position: int) -> Iterator[int]:
        slots, own = index.slots(int(keys[position])), own_ids[position]
        slots = (slot for slot in slots if slot not in skipped) if skipped else slots
        return slots if ids is None else (slot for slot in slots if has_ids(slot, own))

    def equal(positions: Array | None, slots: Array) -> Array:
        asked_x, asked_y = (x, y) if positions is None else (x[positions], y[positions])
        return equal_rows(read_x(slots), asked_x) & equal_rows(read_y(slots), asked_y)

    if ids is None and not skipped:
        match = index.one_for_each(keys)
    else:  # equal requests share a cursor, so that each takes the next older copy
        requests = list(zip(keys.tolist(), own_ids, strict=True))
        cursors = {request: candidates(position) for position, request in enumerate(requests)}
        match = np.array([next(cursors[request], -1) for request in requests], np.intp)
    slots = np.sort(match) if len(match) > 1 else match
    if slots[0] >= 0 and np.count_nonzero(equal(None, match)) == len(match):
        return slots, []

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
