"""The raw rows held, in immutable Arrow chunks, under the last step's serial numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfsm_sklearn._pipeline.raw import columns
from cfsm_sklearn._pipeline.raw.form import Form, Raw, converted
from cfsm_sklearn._pipeline.raw.keys import keys_of
from cfsm_sklearn._typing import Array

#: A removal copies each chunk that it touches, and a save writes it.
CHUNK_ROWS = 8192
CHUNK_BYTES = 4 << 20
SERIAL = "serial"
_SAMPLE = 1024


class Chunk:
    """Rows that own their buffers, so that dropping the chunk leaves no byte of them."""

    def __init__(self, table: pa.Table, keys: Array | None = None) -> None:
        self.table, self.size = table, int(table.num_rows)
        #: Made when a row is first sought by value.
        self.keys = keys

    @classmethod
    def copy_of(cls, form: Form, table: pa.Table, keys: Array | None = None) -> Chunk:
        arrays, fields, is_long = [], [*form.types, SERIAL], table.num_rows >= _SAMPLE
        for field in fields:
            array = pa.concat_arrays((values := table.column(field)).chunks)
            is_category = field != SERIAL and form.types[field].container == "category"
            if is_category or (is_long and _repeats(array)):
                array = array.dictionary_encode()
                index = pa.int8() if len(array.dictionary) < 128 else pa.int16()
                array = array.cast(pa.dictionary(index, values.type))
            arrays.append(array)
        return cls(pa.Table.from_arrays(arrays, fields), keys)

    @cached_property
    def serials(self) -> Array:
        return self.table[SERIAL].to_numpy()

    @cached_property
    def by_key(self) -> Array:
        assert self.keys is not None
        return np.argsort(self.keys).astype(np.int16)

    def decode(self, places: Array | None = None) -> pa.Table:
        table = self.table if places is None else self.table.take(places)
        for position, arrow in enumerate(table.schema.types):
            if type(arrow) is pa.DictionaryType:
                values = table.column(position).cast(arrow.value_type)
                table = table.set_column(position, table.field(position).name, values)
        return table


@dataclass(frozen=True)
class RawRows:
    """Oldest first. Every change gives a new snapshot, and leaves this one as it was."""

    form: Form
    chunks: tuple[Chunk, ...] = ()

    @cached_property
    def size(self) -> int:
        return sum(map(attrgetter("size"), self.chunks))

    def serials(self) -> Array:
        return np.concatenate([chunk.serials for chunk in self.chunks])

    def all(self) -> Raw:
        return Raw(self.form, pa.concat_tables([chunk.decode() for chunk in self.chunks]))

    def at(self, serials: Array) -> Raw:
        """The rows of these ascending serial numbers."""
        parts = [self.chunks[n].decode(places) for n, places in self._places(serials)]
        return Raw(self.form, pa.concat_tables(parts or [self.chunks[0].decode().slice(0, 0)]))

    def add(self, raw: Raw, serials: Array) -> RawRows:
        """Add these rows, which are in this form."""
        table = raw.table.select(list(self.form.types)).append_column(SERIAL, pa.array(serials))
        limit = min(max(CHUNK_BYTES * raw.size // max(table.nbytes, 1), 1), CHUNK_ROWS)
        chunks = list(self.chunks)
        for start in range(0, raw.size, limit):
            part = table.slice(start, limit)
            # Merging those of about one size, as a binary counter does, copies a row log n times.
            while chunks and chunks[-1].size <= min(2 * part.num_rows, limit - part.num_rows):
                part = pa.concat_tables([chunks.pop().decode(), part])
            chunks.append(Chunk.copy_of(self.form, part))
        return RawRows(self.form, tuple(chunks))

    def remove(self, serials: Array) -> RawRows:
        if not len(serials):
            return self
        chunks: list[Chunk | None] = list(self.chunks)
        for number, places in self._places(serials):
            old, stays = self.chunks[number], np.ones(self.chunks[number].size, bool)
            stays[places], chunks[number] = False, None
            if stays.any():
                keys = None if old.keys is None else old.keys[stays]
                chunks[number] = Chunk.copy_of(self.form, old.decode().filter(stays), keys)
        return RawRows(self.form, tuple(_pack(self.form, filter(None, chunks))))

    def prune(self, removed: Raw) -> RawRows:
        """Blank the categories whose last rows these were, other than booleans."""
        types = dict(self.form.types)
        for field, kind in self.form.types.items():
            if not kind.categories or pa.types.is_boolean(kind.arrow):
                continue
            gone = set(columns.factorize(removed.column(field))[1])
            for chunk in self.chunks:
                if not gone:
                    break
                held = pc.unique(chunk.table[field]).dictionary
                gone.difference_update(columns.Column(held, kind).cells())
            if gone:
                categories = tuple(None if one in gone else one for one in kind.categories)
                types[field] = kind._replace(categories=categories)
        return RawRows(self.form._replace(types=types), self.chunks)

    def widen(self, form: Form) -> RawRows:
        """Put the rows in a form that has room for more kinds of value."""
        if form is self.form:
            return self
        if _layout(form) == _layout(self.form):
            return RawRows(form, self.chunks)
        return RawRows(form).add(converted(self.all(), form), self.serials())

    def renumber(self) -> RawRows:
        """Give the rows the serials 0, 1, 2 and so on."""
        serials = np.arange(self.size)
        if np.array_equal(serials, self.serials()):
            return self
        return RawRows(self.form).add(self.all(), serials)

    def find_keys(self, keys: Array) -> tuple[Array, Array]:
        """Find the serials of the rows with one of ``keys``, ascending, and which key each has."""
        serials, places = [], []
        for chunk in self.chunks:
            if chunk.keys is None:
                chunk.keys = keys_of(Raw(self.form, chunk.decode()))
            start = np.searchsorted(chunk.keys, keys, "left", chunk.by_key)
            counts = np.searchsorted(chunk.keys, keys, "right", chunk.by_key) - start
            offsets = np.repeat(start - np.cumsum(counts) + counts, counts)
            serials.append(chunk.serials[chunk.by_key[offsets + np.arange(len(offsets))]])
            places.append(np.repeat(np.arange(len(keys)), counts))
        order = np.argsort(found := np.concatenate(serials))
        return found[order], np.concatenate(places)[order]

    def _places(self, serials: Array) -> list[tuple[int, Array]]:
        """Each chunk that has some of these ascending serial numbers, and their places in it."""
        cuts = [*np.searchsorted(serials, [one.serials[0] for one in self.chunks]), len(serials)]
        return [
            (number, np.searchsorted(chunk.serials, serials[cuts[number] : cuts[number + 1]]))
            for number, chunk in enumerate(self.chunks)
            if cuts[number] < cuts[number + 1]
        ]


def _repeats(values: pa.Array) -> bool:
    """Whether this is text with few distinct values, which takes far less room as codes."""
    if not columns.is_text(values.type):
        return False
    return len(pc.unique(values[:_SAMPLE])) <= _SAMPLE // 4


def _layout(form: Form) -> Sequence[object]:
    return [form.dtype, *((one.arrow, one.container == "category") for one in form.types.values())]


def _pack(form: Form, chunks: Iterable[Chunk]) -> list[Chunk]:
    """Merge neighbours by the rule of ``add``. Any other rule would keep that one idle."""
    packed: list[Chunk] = []
    for chunk in chunks:
        while (
            packed
            and packed[-1].size <= min(2 * chunk.size, CHUNK_ROWS - chunk.size)
            and packed[-1].table.nbytes + chunk.table.nbytes <= CHUNK_BYTES
        ):
            chunk = Chunk.copy_of(form, pa.concat_tables([packed.pop().decode(), chunk.decode()]))
        packed.append(chunk)
    return packed
