"""The rows in this process's memory, as snapshots that share their buffers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from cfsm_sklearn._rows import search
from cfsm_sklearn._rows.base import NO_SLOTS, Fields, Result, Rows, Storage, fields_of
from cfsm_sklearn._rows.batch import Batch, table_from_plain, table_to_plain
from cfsm_sklearn._rows.columns import Column, DenseColumn, column_of
from cfsm_sklearn._rows.equality import hash_pairs, hash_rows
from cfsm_sklearn._rows.index import KeyIndex
from cfsm_sklearn._rows.segments import Segments
from cfsm_sklearn._rows.threads import in_order
from cfsm_sklearn._typing import Array, Plain, Table

BLOCK_BYTES = 4 << 20
#: The share of empty slots at which the rows are packed into new buffers.
MAX_EMPTY = 0.15


@dataclass
class _Housekeeping:
    """What the snapshots over one numbering of the slots share."""

    #: Slots up to here may have been written, perhaps by a call that then failed.
    written: int
    writable: bool = True
    #: Built on demand. One is taken out while it changes, so an interruption only loses it.
    indexes: dict[str, KeyIndex] = field(default_factory=dict)


@dataclass(eq=False)
class MemoryRows(Rows):
    """A slot is a place in the buffers, where a dropped row stays until ``erase_dropped``.

    Sweeps and samples go by rank, so no result depends on where earlier removals left gaps. Only a
    settled snapshot can be searched, or asked for its oldest rows.
    """

    columns: dict[str, Column | Segments]
    n_slots: int
    size: int
    next_serial: int
    _shared: _Housekeeping
    #: Slots that were dropped and are not yet erased.
    _dropped: Array = field(default_factory=lambda: NO_SLOTS)
    #: No slot before this one is in use.
    _first: int = 0

    @classmethod
    def of(
        cls, x: Table, y: Array, weight: Array, ids: Array | None, raw: Array | None = None
    ) -> MemoryRows:
        """A new store with a copy of these rows."""
        return cls.copying([fields_of(x, y, weight, ids, raw)], len(y))

    @classmethod
    def around(cls, fields: Fields, next_serial: int) -> MemoryRows:
        """With no copy until it is changed, since these arrays may be read-only or mapped."""
        size = len(fields["y"])
        columns: dict[str, Column | Segments] = {k: column_of(part) for k, part in fields.items()}
        columns["held"] = DenseColumn(np.ones(size, bool))
        return cls(columns, size, size, next_serial, _Housekeeping(size, writable=False))

    @classmethod
    def copying(cls, blocks: Iterable[Fields], next_serial: int) -> MemoryRows:
        columns: dict[str, Column | Segments] = {}
        size = 0
        for block in blocks:
            count = len(block["y"])
            for name, part in {**block, "held": np.ones(count, bool)}.items():
                if name not in columns:
                    columns[name] = (
                        Segments.like(part) if name == "x" else column_of(part[:0].copy())
                    )
                columns[name] = columns[name].extended(size, part)
            size += count
        return cls(columns, size, size, next_serial, _Housekeeping(size))

    def add(
        self, x: Table, y: Array, weight: Array, ids: Array | None, raw: Array | None = None
    ) -> tuple[MemoryRows, Batch]:
        rows = self if self._shared.writable else self.packed()
        count = len(y)
        added = Batch(x, y, weight, np.arange(rows.next_serial, rows.next_serial + count))
        values = {**added._asdict(), "held": np.ones(count, bool)}
        columns = dict(rows.columns)
        for name, part in (("id", ids), ("raw", raw)):
            if part is not None and name not in columns:
                columns[name] = DenseColumn(np.full(rows.n_slots, None, object))
            if name in columns:
                values[name] = np.full(count, None, object) if part is None else part
        rows._shared.written = max(rows._shared.written, rows.n_slots + count)
        columns = {k: column.extended(rows.n_slots, values[k]) for k, column in columns.items()}
        counts = rows.n_slots + count, rows.size + count, rows.next_serial + count
        return MemoryRows(columns, *counts, rows._shared, rows._dropped, rows._first), added

    def without(self, slots: Array) -> MemoryRows:
        counts = self.n_slots, self.size - len(slots), self.next_serial
        dropped = np.concatenate([self._dropped, slots])
        rows = MemoryRows(self.columns, *counts, self._shared, dropped, self._first)
        return rows if self._shared.writable else rows.packed()

    def oldest(self, count: int) -> Array:
        held, span = self.field("held"), count
        while True:
            slots = self._first + np.flatnonzero(held[self._first : self._first + span])
            if len(slots) >= count:
                self._first = int(slots[0])
                return slots[:count]
            span *= 2

    def packed(self) -> MemoryRows:
        """The same rows in new buffers with no gaps."""
        return self.copying(self.fields(), self.next_serial)

    def erase_dropped(self) -> None:
        shared = self._shared
        if shared.written > self.n_slots:
            for column in self.columns.values():
                column.erase_from(self.n_slots)
            shared.written = self.n_slots
        if len(self._dropped):
            for kind in list(shared.indexes):
                index = shared.indexes.pop(kind)
                index.remove(self._dropped)
                shared.indexes[kind] = index
            for column in self.columns.values():
                column.erase(self._dropped)
            self._dropped = NO_SLOTS
            if self.size < (1 - MAX_EMPTY) * self.n_slots:
                # Only now, when the call's own memory is free. Gaps do no harm if this fails.
                with suppress(MemoryError):
                    self.__dict__ = vars(self.packed())

    def at(self, slots: Array | slice) -> Batch:
        return Batch(*[self.columns[name].take(slots) for name in Batch._fields])

    def take(self, ranks: Array) -> Batch:
        return self.at(ranks if self.size == self.n_slots else self._slots[ranks])

    def since(self, serial: int) -> Iterator[Batch]:
        start = max(self.n_slots - (self.next_serial - serial), 0)
        held = self.field("held")[start:] & (self.field("serial")[start:] >= serial)
        held[self._dropped[self._dropped >= start] - start] = False
        slots, step = start + np.flatnonzero(held), self.block_rows()
        return (self.at(_span(slots[i : i + step])) for i in range(0, len(slots), step))

    def ranks_of(self, serials: Array) -> Array:
        return np.searchsorted(self.values("serial"), serials)

    def fields(self) -> Iterator[Fields]:
        names = [name for name in self.columns if name != "held"]
        for span in list(self._spans(0)) or [slice(0, 0)]:
            yield {name: self.columns[name].take(span) for name in names}

    def between(self, first: int, stop: int) -> Fields:
        """All that is held of the rows whose serial numbers are in this range. It has some."""
        start, end = np.searchsorted(self._serials, [first, stop])
        span = _span(self._slots[start:end])
        return {name: column.take(span) for name, column in self.columns.items() if name != "held"}

    def blocks(self) -> Iterator[Batch]:
        """Every row once, in order, in batches of bounded size."""
        return map(self.at, self._spans(0))

    def reduce(
        self,
        work: Callable[[MemoryRows], Result],
        merge: Callable[[Result, Result], Result],
        needs: str = "rows",
    ) -> Result:
        return work(self)

    def sweep(
        self,
        work: Callable[[Batch], Result],
        merge: Callable[[Result, Result], Result],
        scratch: int = 0,
    ) -> Result:
        """``reduce`` over blocks, on several threads. ``work`` needs ``scratch`` bytes a row."""
        total: list[Result] = []

        def keep(result: Result) -> None:
            total[:] = [merge(total[0], result) if total else result]

        in_order(lambda span: work(self.at(span)), list(self._spans(scratch)), keep)
        return total[0]

    find_ids = search.find_ids
    find_values = search.find_values

    def _spans(self, scratch: int) -> Iterator[Array | slice]:
        step = self.block_rows(scratch)
        for start in range(0, self.size, step):
            stop = min(start + step, self.size)
            unbroken = self.size == self.n_slots
            yield slice(start, stop) if unbroken else _span(self._slots[start:stop])

    @property
    def max_take(self) -> int:
        return sys.maxsize

    @property
    def is_sparse(self) -> bool:
        return self.columns["x"].form[0]

    def field(self, name: str) -> Array:
        """A dense field by slot, gaps included."""
        return self.columns[name].take(slice(0, self.n_slots))

    def values(self, name: str) -> Table:
        column = self.columns[name]
        if self.size == self.n_slots and isinstance(column, DenseColumn):
            return column.buffer[: self.size].copy()
        return column.take(self._slots)

    @property
    def has_ids(self) -> bool:  # type: ignore[override]
        return "id" in self.columns

    def index(self, kind: Literal["x", "raw", "id"]) -> KeyIndex:
        """The index of a settled snapshot, brought up to date."""
        index = self._shared.indexes.pop(kind, None)
        if index is None or index.capacity < self.n_slots:
            index = KeyIndex(self.n_slots)

        def keyed(start: int) -> tuple[Array, Array]:
            slots = start + np.flatnonzero(held[start : start + step])
            if not len(slots):
                return slots, slots
            which = _span(slots)
            values = self.columns[kind].take(which)
            return slots, hash_rows(values) if kind == "id" else hash_pairs(values, y[which])

        if index.covered < self.n_slots:
            step, y, held = max(self.block_rows() // 4, 64), self.field("y"), self.field("held")
            in_order(
                keyed, range(index.covered, self.n_slots, step), lambda pair: index.insert(*pair)
            )
        index.covered = self.n_slots
        self._shared.indexes[kind] = index
        return index

    def to_plain(self) -> Plain:
        fields = {
            name: table_to_plain(self.values(name)) for name in self.columns if name != "held"
        }
        return {"fields": fields, "next_serial": self.next_serial}

    @classmethod
    def from_plain(cls, plain: Plain) -> MemoryRows:
        values = {name: table_from_plain(part) for name, part in plain["fields"].items()}
        return cls.around(values, plain["next_serial"])

    @cached_property
    def _slots(self) -> Array:
        """The slot of each rank."""
        held = self.field("held").copy()
        held[self._dropped] = False
        return np.flatnonzero(held)

    @cached_property
    def _serials(self) -> Array:
        return self.values("serial")

    def block_rows(self, scratch: int = 0) -> int:
        return rows_within(BLOCK_BYTES, max(self.columns["x"].row_bytes(self.n_slots), scratch))


class _Memory(Storage):
    def _hold(self, blocks: Iterable[Fields], next_serial: int) -> MemoryRows:
        return MemoryRows.copying(blocks, next_serial)

    def _holds(self, rows: Rows) -> bool:
        return type(rows) is MemoryRows


MEMORY = _Memory()


def rows_within(n_bytes: int, row_bytes: float) -> int:
    """A power of two, so that gaps, which shift a sparse row's mean size, seldom change it."""
    return 1 << max(int(n_bytes / max(row_bytes, 64)).bit_length() - 1, 6)


def _span(slots: Array) -> Array | slice:
    """A slice, which takes no copy, if these ascending slots have no gap."""
    return slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] == len(slots) - 1 else slots
