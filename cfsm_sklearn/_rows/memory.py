"""The rows in this process's memory, as snapshots that share their buffers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from cfsm_sklearn._rows import search
from cfsm_sklearn._rows.base import NO_SLOTS, RAW, Fields, Result, Rows, Storage, fields_of
from cfsm_sklearn._rows.batch import Batch, table_from_plain, table_to_plain
from cfsm_sklearn._rows.chunks import TableColumn
from cfsm_sklearn._rows.columns import Cells, DenseColumn, column_of
from cfsm_sklearn._rows.equality import hash_ids, hash_pairs
from cfsm_sklearn._rows.ids import IdQuery
from cfsm_sklearn._rows.index import KeyIndex
from cfsm_sklearn._rows.segments import Segments
from cfsm_sklearn._rows.threads import in_order
from cfsm_sklearn._rows.times import TimeIndex
from cfsm_sklearn._typing import Array, Plain, Table

#: Each is a ``Column``, ``Segments`` of them, or a ``TableColumn``.
Columns: TypeAlias = dict[str, Any]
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
    times: TimeIndex | None = None
    #: The snapshot whose commit is under way, and what its erasure has overwritten.
    journal: tuple[MemoryRows, list[tuple[Cells, Array]]] | None = None


@dataclass(eq=False)
class MemoryRows(Rows):
    """A slot is a place in the buffers, where a dropped row stays until it is erased.

    Sweeps and samples go by rank, so no result depends on where earlier removals left gaps. A gap
    keeps its serial number, so that the serials ascend by slot.
    """

    columns: Columns
    n_slots: int
    size: int
    next_serial: int
    _shared: _Housekeeping
    #: Slots that were dropped and are not yet erased.
    _dropped: Array = field(default_factory=lambda: NO_SLOTS)
    #: No slot before this one is in use.
    _first: int = 0

    @classmethod
    def of(cls, x: Table, y: Array, weight: Array, extras: Fields | None) -> MemoryRows:
        """A new store with a copy of these rows."""
        return MEMORY._hold([fields_of(x, y, weight, extras)], len(y))

    @classmethod
    def around(cls, fields: Fields, next_serial: int) -> MemoryRows:
        """With no copy until it is changed, since these arrays may be read-only or mapped."""
        size = len(fields["y"])
        columns: Columns = {k: column_of(part) for k, part in fields.items()}
        columns["held"] = DenseColumn(np.ones(size, bool))
        return cls(columns, size, size, next_serial, _Housekeeping(size, writable=False))

    @classmethod
    def copying(
        cls, blocks: Iterable[Fields], next_serial: int, are_files: bool = False
    ) -> MemoryRows:
        """The raw rows of a saved file are packed already, and become a chunk with no copy."""
        columns: Columns = {}
        size, tables = 0, []
        for block in blocks:
            if are_files and RAW in block:
                tables.append(block.pop(RAW))
            columns = _append(columns, size, block)
            size += len(block["y"])
        if tables:
            columns[RAW] = TableColumn.of(tables, are_packed=True)
        return cls(columns, size, size, next_serial, _Housekeeping(size))

    def add(
        self, x: Table, y: Array, weight: Array, extras: Fields | None
    ) -> tuple[MemoryRows, Batch]:
        rows = self if self._shared.writable else self.pack()
        count, shared = len(y), rows._shared
        fields = fields_of(x, y, weight, extras, rows.next_serial)
        shared.written = max(shared.written, rows.n_slots + count)
        columns = _append(rows.columns, rows.n_slots, fields)
        counts = rows.n_slots + count, rows.size + count, rows.next_serial + count
        added = Batch(x, y, weight, fields["serial"])
        return MemoryRows(columns, *counts, shared, rows._dropped, rows._first), added

    def without(self, slots: Array) -> MemoryRows:
        rows = self if self._shared.writable else self.pack()
        counts = rows.n_slots, rows.size - len(slots), rows.next_serial
        dropped = np.concatenate([rows._dropped, slots]) if len(rows._dropped) else slots
        return MemoryRows(rows.columns, *counts, rows._shared, dropped, rows._first)

    def with_fields(self, work: Callable[[Fields], Fields], names: Sequence[str]) -> MemoryRows:
        made = work({name: self.field(name) for name in names})
        columns = {name: column for name, column in self.columns.items() if name not in made}
        columns |= {name: column_of(new.copy()) for name, new in made.items() if new is not None}
        return replace(self, columns=columns)

    def with_column(self, name: str, values: Table) -> MemoryRows:
        """With ``values`` as the buffer of one field, by slot. Slots stay the same."""
        self._shared.indexes.pop(name, None)
        columns, counts = {**self.columns, name: column_of(values)}, (self.n_slots, self.size)
        return MemoryRows(
            columns, *counts, self.next_serial, self._shared, self._dropped, self._first
        )

    def oldest(self, count: int) -> Array:
        held, span = self.field("held"), count
        while True:
            slots = self._first + np.flatnonzero(held[self._first : self._first + span])
            if len(slots) >= count:
                self._first = int(slots[0])
                return slots[:count]
            span *= 2

    def older_than(self, time: float) -> Array:
        return self._time_index().older_than(time, self.field("time"), self.field("held"))

    def latest(self, ignoring: Array) -> float:
        return self._time_index().latest(ignoring, self.field("time"), self.field("held"))

    def find_ids(self, field: str, ids: Array, names: Sequence[str] = ()) -> tuple[Array, Fields]:
        slots = NO_SLOTS
        if field in self.columns:
            slots = search.find_ids(self._index(field), self.field(field), ids)
        return slots, self.select(slots, [field, *names])

    def find_values(
        self,
        x: Table,
        y: Array,
        ids: IdQuery | None,
        taken: Array = NO_SLOTS,
    ) -> tuple[Array, list[int]]:
        if ids is not None and not ids.columns.keys() <= self.columns.keys():
            return NO_SLOTS, list(range(len(y)))
        held_ids = {name: self.field(name) for name in ids.columns} if ids else {}
        read_x, read_y = self.columns["x"].take, self.columns["y"].take
        return search.find_values(self._index("x"), read_x, read_y, x, y, ids, held_ids, taken)

    def find_alike(self, x: Table, y: Array) -> Array:
        return self._index("x").all_with(hash_pairs(x, y))

    def find_raw(self, keys: Array, hash_rows: Callable[[Table], Array]) -> tuple[Array, Array]:
        """Find the slots, in order, whose raw rows have one of ``keys``, and the key of each."""
        index = self._index(RAW, hash_rows)
        return (slots := index.all_with(keys)), index.keys[slots]

    def pack(self) -> MemoryRows:
        """The same rows in new buffers with no gaps."""
        return self.copying(self.fields(), self.next_serial)

    def erase_dropped(self) -> None:
        if self._shared.journal:
            self.recover()
        if len(self._dropped) or self._shared.written > self.n_slots:
            self.confirm()
        if self.size < (1 - MAX_EMPTY) * self.n_slots:
            # Between calls, when a call's own memory is free. Gaps do no harm if this fails.
            with suppress(MemoryError):
                self.__dict__ = vars(self.pack())

    def prepare(self) -> None:
        shared, dropped = self._shared, self._dropped
        if shared.written > self.n_slots:
            for column in self.columns.values():
                column.erase_from(self.n_slots)
            shared.written = self.n_slots
        if not len(dropped):
            return
        if RAW in self.columns:  # other snapshots keep the old chunks, so this needs no journal
            self.columns = {**self.columns, RAW: self.raw.without(dropped)}
        erased = (column for name, column in self.columns.items() if name != "serial")
        cells = [cells for column in erased for cells in column.cells(dropped)]
        shared.journal = self, [(cell, cell[0].take(cell[1], 0)) for cell in cells]
        for buffer, places in cells:
            buffer[places] = 0
        indexes, times, shared.indexes, shared.times = shared.indexes, shared.times, {}, None
        for index in indexes.values():
            index.remove(dropped)
        if times is not None:
            times.remove(dropped, self.field("time"), self.field("held"))
        shared.indexes, shared.times = indexes, times

    def recover(self) -> None:
        shared = self._shared
        if shared.journal is not None and shared.journal[0] is not self:
            shared.indexes, shared.times = {}, None
            for (buffer, places), values in shared.journal[1]:
                buffer[places] = values
        shared.journal = None

    def confirm(self) -> None:
        # A signal handler may have read the old snapshot, which undoes the erasure.
        is_pending = len(self._dropped) or self._shared.written > self.n_slots
        if is_pending and self._shared.journal is None:
            self.prepare()
        self._dropped, self._shared.journal = NO_SLOTS, None

    def select(self, slots: Array | None, names: Sequence[str]) -> Fields:
        count, columns = self.size if slots is None else len(slots), self.columns
        take = self.values if slots is None else lambda name: columns[name].take(slots)
        return {name: take(name) if name in columns else np.full(count, None) for name in names}

    def slots_of(self, serials: Array) -> Array:
        return np.searchsorted(self.field("serial"), serials)

    def between(self, first: int, stop: int) -> Fields:
        """All fields of the rows with ``first <= serial < stop``. They may be views."""
        slots = self._held_within(*self.slots_of(np.array([first, stop])))
        return self._read_block(_span(slots) if len(slots) else slice(0, 0))

    def at(self, slots: Array | slice) -> Batch:
        return Batch(*[self.columns[name].take(slots) for name in Batch._fields])

    def take(self, ranks: Array) -> Batch:
        return self.at(ranks if self.size == self.n_slots else self._slots[ranks])

    def since(self, serial: int) -> Iterator[Batch]:
        start = int(self.field("serial").searchsorted(serial))
        slots, step = self._held_within(start, self.n_slots), self.block_rows()
        return (self.at(_span(slots[i : i + step])) for i in range(0, len(slots), step))

    def ranks_of(self, serials: Array) -> Array:
        return np.searchsorted(self.values("serial"), serials)

    def fields(self) -> Iterator[Fields]:
        return map(self._read_block, list(self._spans(self._raw_bytes)) or [slice(0, 0)])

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

    def feature_views(self) -> Iterator[tuple[int, Table]]:
        """The features by slot, gaps included and with no copy: each block, and its first slot."""
        column, step, start = self.columns["x"], self.block_rows(), 0
        while start < self.n_slots:
            yield start, (view := column.view(slice(start, min(start + step, self.n_slots))))
            start += view.shape[0]

    def in_use(self) -> Array:
        """Whether each slot has a row of this snapshot."""
        held = self.field("held").copy()
        held[self._dropped] = False
        return held

    def _read_block(self, span: Array | slice) -> Fields:
        return {
            name: column.pack(span) if name == RAW else column.take(span)
            for name, column in self.columns.items()
            if name != "held"
        }

    def _held_within(self, start: int, stop: int) -> Array:
        held, dropped = self.field("held")[start:stop].copy(), self._dropped
        held[dropped[(start <= dropped) & (dropped < stop)] - start] = False
        return start + np.flatnonzero(held)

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

    @property
    def raw(self) -> TableColumn:
        return self.columns[RAW]

    @property
    def _raw_bytes(self) -> int:
        return int(self.raw.row_bytes(self.n_slots)) if RAW in self.columns else 0

    def field(self, name: str) -> Array:
        """A dense field by slot, gaps included."""
        return self.columns[name].take(slice(0, self.n_slots))

    def values(self, name: str) -> Table:
        column = self.columns[name]
        if self.size == self.n_slots and isinstance(column, DenseColumn):
            return column.buffer[: self.size].copy()
        return column.take(self._slots)

    def _time_index(self) -> TimeIndex:
        index, self._shared.times, times = self._shared.times, None, self.field("time")
        if index is None or index.capacity < self.n_slots or index.dtype != times.dtype:
            index = TimeIndex(self.n_slots, times.dtype)
        index.cover(times, self.field("held"))
        self._shared.times = index
        return index

    def _index(self, kind: str, hash_rows: Callable[[Table], Array] = hash_ids) -> KeyIndex:
        """The index of one field of a settled snapshot, brought up to date."""
        index = self._shared.indexes.pop(kind, None)
        if index is None or index.capacity < self.n_slots:
            index = KeyIndex(self.n_slots)

        def keyed(start: int) -> tuple[Array, Array]:
            slots = start + np.flatnonzero(held[start : start + step])
            if not len(slots):
                return slots, slots
            which = _span(slots)
            values = self.columns[kind].take(which)
            return slots, hash_pairs(values, y[which]) if kind == "x" else hash_rows(values)

        if index.covered < self.n_slots:
            step = self.block_rows(self._raw_bytes if kind == RAW else 0)
            y, held = self.field("y"), self.field("held")
            in_order(
                keyed, range(index.covered, self.n_slots, step), lambda pair: index.insert(*pair)
            )
        index.covered = self.n_slots
        self._shared.indexes[kind] = index
        return index

    def to_plain(self) -> Plain:
        names = [name for name in self.columns if name not in ("held", RAW)]
        fields = {name: table_to_plain(self.values(name)) for name in names}
        if RAW in self.columns:
            fields[RAW] = self.raw.without(self._dropped).to_plain()
        return {"fields": fields, "next_serial": self.next_serial}

    @classmethod
    def from_plain(cls, plain: Plain) -> MemoryRows:
        values = {
            name: TableColumn.from_plain(part) if name == RAW else table_from_plain(part)
            for name, part in plain["fields"].items()
        }
        return cls.around(values, plain["next_serial"])

    @cached_property
    def _slots(self) -> Array:
        """The slot of each rank."""
        return self._held_within(0, self.n_slots)

    def block_rows(self, scratch: int = 0) -> int:
        return rows_within(BLOCK_BYTES, max(self.columns["x"].row_bytes(self.n_slots), scratch))


class _Memory(Storage):
    def _hold(self, blocks: Iterable[Fields], next_serial: int) -> MemoryRows:
        return MemoryRows.copying(blocks, next_serial)

    def _holds(self, rows: Rows) -> bool:
        return type(rows) is MemoryRows


MEMORY = _Memory()


def _append(columns: Columns, size: int, fields: Fields) -> Columns:
    """With these rows after the first ``size`` slots. A field that some rows lack is None there."""
    count = len(fields["y"])
    fields = {**fields, "held": np.ones(count, bool)}
    if fields.keys() != columns.keys():
        fields = {name: np.full(count, None) for name in columns.keys() - fields.keys()} | fields
        columns = dict(columns)
        for name, values in fields.items():
            if name == "x" and not size:
                columns[name] = Segments.like(values)
            elif name == RAW and not size:
                columns[name] = TableColumn()
            elif name not in columns:
                columns[name] = column_of(np.full(size, None) if size else values[:0].copy())
    columns, stop = dict(columns), size + count
    for name, column in columns.items():
        values = fields[name]
        buffer = column.buffer if type(column) is DenseColumn else NO_SLOTS
        if (
            size < stop <= len(buffer)
            and type(values) is np.ndarray
            and values.dtype == buffer.dtype
        ):
            buffer[size:stop] = values
        else:
            columns[name] = column.extend_by(size, values)
    return columns


def rows_within(n_bytes: int, row_bytes: float) -> int:
    """A power of two, so that gaps, which shift a sparse row's mean size, seldom change it."""
    return 1 << max(int(n_bytes / max(row_bytes, 64)).bit_length() - 1, 6)


def _span(slots: Array) -> Array | slice:
    """A slice, which takes no copy, if these ascending slots have no gap."""
    return slice(slots[0], slots[-1] + 1) if slots[-1] - slots[0] == len(slots) - 1 else slots
