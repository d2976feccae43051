"""The rows held, as snapshots that share their buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy import sparse

from cfsm_sklearn._rows.batch import Batch
from cfsm_sklearn._rows.columns import Column, DenseColumn, column_of
from cfsm_sklearn._rows.equality import hash_pairs, hash_rows
from cfsm_sklearn._rows.index import KeyIndex
from cfsm_sklearn._rows.segments import Segments
from cfsm_sklearn._rows.threads import in_order
from cfsm_sklearn._typing import Array, Plain, Table

BLOCK_BYTES = 4 << 20
#: The share of empty slots at which the rows are packed into new buffers.
MAX_EMPTY = 0.15
_NO_SLOTS = np.empty(0, np.intp)


@dataclass
class _Housekeeping:
    """What the snapshots over one numbering of the slots share."""

    #: Slots up to here may have been written, perhaps by a call that then failed.
    written: int
    #: False for arrays from a file, which may be read-only or mapped.
    writable: bool = True
    #: Built on demand. One is taken out while it changes, so an interruption only loses it.
    indexes: dict[str, KeyIndex] = field(default_factory=dict)


@dataclass(eq=False)
class Rows:
    """The rows held at one moment, oldest first.

    ``add`` and ``drop`` return a new snapshot and leave this one valid. Dropped rows stay in the
    buffers until ``settle`` is called on the snapshot that was kept, which ends all the others.

    A *slot* is a place in the buffers, and a *rank* a place among the rows held. Sweeps and samples
    go by rank, so no result depends on where earlier removals left gaps.
    """

    columns: dict[str, Column | Segments]
    n_slots: int
    size: int
    next_serial: int
    _shared: _Housekeeping
    #: Slots that were dropped and are not yet erased.
    _dropped: Array = field(default_factory=lambda: _NO_SLOTS)
    #: No slot before this one is in use.
    _first: int = 0

    @classmethod
    def of(
        cls, x: Table, y: Array, weight: Array, ids: Array | None, raw: Array | None = None
    ) -> Rows:
        """A new store with a copy of these rows."""
        values = {"x": x, "y": y, "weight": weight, "serial": np.arange(len(y))}
        values |= {name: part for name, part in (("id", ids), ("raw", raw)) if part is not None}
        return cls._copying([values], len(y))

    @classmethod
    def _copying(cls, blocks: Iterable[dict[str, Table]], next_serial: int) -> Rows:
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
    ) -> tuple[Rows, Batch]:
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
        return Rows(columns, *counts, rows._shared, rows._dropped, rows._first), added

    def drop(self, slots: Array) -> tuple[Rows, Batch]:
        counts, dropped = (
            (self.n_slots, self.size - len(slots), self.next_serial),
            (self._dropped, slots),
        )
        rows = Rows(self.columns, *counts, self._shared, np.concatenate(dropped), self._first)
        return rows if self._shared.writable else rows.packed(), self.at(slots)

    def oldest(self, count: int) -> Array:
        """The slots of the oldest rows of a snapshot with nothing dropped."""
        held, span = self.field("held"), count
        while True:
            slots = self._first + np.flatnonzero(held[self._first : self._first + span])
            if len(slots) >= count:
                self._first = int(slots[0])
                return slots[:count]
            span *= 2

    def packed(self) -> Rows:
        """The same rows in new buffers with no gaps."""
        names = [name for name in self.columns if name != "held"]
        spans = list(self._spans(0)) or [slice(0, 0)]
        blocks = ({name: self.columns[name].take(span) for name in names} for span in spans)
        return self._copying(blocks, self.next_serial)

    def settle(self) -> None:
        """Erase dropped rows, and any that a failed call wrote. Safe to interrupt and repeat."""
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
            self._dropped = _NO_SLOTS
            if self.size < (1 - MAX_EMPTY) * self.n_slots:
                # Only now, when the call's own memory is free. Gaps do no harm if this fails.
                with suppress(MemoryError):
                    self.__dict__ = vars(self.packed())

    def at(self, slots: Array | slice) -> Batch:
        return Batch(*[self.columns[name].take(slots) for name in Batch._fields])

    def take(self, ranks: Array) -> Batch:
        return self.at(ranks if self.size == self.n_slots else self._slots[ranks])

    def since(self, serial: int) -> Batch:
        """The rows held from this serial number on."""
        start = max(self.n_slots - (self.next_serial - serial), 0)
        held = self.field("held")[start:] & (self.field("serial")[start:] >= serial)
        held[self._dropped[self._dropped >= start] - start] = False
        return self.at(slice(start, self.n_slots) if held.all() else start + np.flatnonzero(held))

    def take_serials(self, serials: Array) -> Batch:
        return self.take(np.searchsorted(self.values("serial"), serials))

    def blocks(self) -> Iterator[Batch]:
        """Every row once, in order, in batches of bounded size."""
        return map(self.at, self._spans(0))

    def sweep(
        self, work: Callable[[Batch], Any], keep: Callable[[Any], object], scratch: int
    ) -> None:
        """Hand ``keep`` the result of ``work`` on each block, in order. Threads share the work.

        ``scratch`` is how many bytes it needs for each row.
        """
        in_order(lambda span: work(self.at(span)), list(self._spans(scratch)), keep)

    def _spans(self, scratch: int) -> Iterator[Array | slice]:
        step = self.block_rows(scratch)
        for start in range(0, self.size, step):
            stop = min(start + step, self.size)
            if self.size == self.n_slots:
                yield slice(start, stop)
                continue
            slots = self._slots[start:stop]
            unbroken = slots[-1] - slots[0] == len(slots) - 1
            yield slice(slots[0], slots[-1] + 1) if unbroken else slots

    @property
    def is_sparse(self) -> bool:
        return self.columns["x"].form[0]

    def field(self, name: str) -> Array:
        """A dense field by slot, gaps included."""
        return self.columns[name].take(slice(0, self.n_slots))

    def values(self, name: str) -> Table:
        """A copy of one field of all the rows held."""
        column = self.columns[name]
        if self.size == self.n_slots and isinstance(column, DenseColumn):
            return column.buffer[: self.size].copy()
        return column.take(self._slots)

    @property
    def has_ids(self) -> bool:
        return "id" in self.columns

    def optional(self, name: Literal["id", "raw"]) -> Array | None:
        return self.values(name) if name in self.columns else None

    def index(self, kind: Literal["x", "raw", "id"]) -> KeyIndex:
        """The index of a settled snapshot, brought up to date."""
        index = self._shared.indexes.pop(kind, None)
        if index is None or index.capacity < self.n_slots:
            index = KeyIndex(self.n_slots)

        def keyed(start: int) -> tuple[Array, Array]:
            slots = start + np.flatnonzero(held[start : start + step])
            if not len(slots):
                return slots, slots
            which = slice(start, start + len(slots)) if slots[-1] - start < len(slots) else slots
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
    def from_plain(cls, plain: Plain) -> Rows:
        values = {name: table_from_plain(part) for name, part in plain["fields"].items()}
        size = len(values["y"])
        columns: dict[str, Column | Segments] = {k: column_of(part) for k, part in values.items()}
        columns["held"] = DenseColumn(np.ones(size, bool))
        return cls(columns, size, size, plain["next_serial"], _Housekeeping(size, writable=False))

    @cached_property
    def _slots(self) -> Array:
        """The slot of each rank."""
        held = self.field("held").copy()
        held[self._dropped] = False
        return np.flatnonzero(held)

    def block_rows(self, scratch: int = 0) -> int:
        # A power of two, so that gaps, which shift a sparse column's mean, seldom change it.
        rows = BLOCK_BYTES / max(self.columns["x"].row_bytes(self.n_slots), scratch, 64)
        return 1 << max(int(rows).bit_length() - 1, 6)


def table_to_plain(values: Table) -> object:
    if sparse.issparse(values):
        names = ("data", "indices", "indptr", "shape")
        return {name: getattr(values, name) for name in names}
    return values.tolist() if values.dtype == object else values


def table_from_plain(plain: object) -> Table:
    if isinstance(plain, dict):
        parts = (plain["data"], plain["indices"], plain["indptr"])
        return sparse.csr_array(parts, shape=tuple(plain["shape"]))
    if isinstance(plain, list):
        return np.fromiter(plain, object, len(plain))
    return np.asarray(plain)
