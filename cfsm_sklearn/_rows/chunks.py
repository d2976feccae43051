"""The column of a pipeline's raw rows: an Arrow table, in chunks that are never changed."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfsm_sklearn._typing import Array, Plain

#: A removal copies each chunk that it touches.
CHUNK_ROWS, CHUNK_BYTES = 8192, 4 << 20
#: The type of cells that Arrow cannot give back as they came, such as dicts. Each is a pickle.
PICKLED = pa.large_binary()
TEXT = pa.large_string()
#: Text is held as codes if at most a quarter of this many first values are distinct.
_SAMPLE = 1024


class Chunk(NamedTuple):
    """Rows that own their buffers, so that dropping the chunk leaves no byte of them."""

    slots: Array
    table: pa.Table
    #: Whether the table is just what ``_pack`` gives for these rows.
    is_packed: bool = False


class TableColumn:
    """It takes slots in ascending order. A dropped row has no place in it."""

    def __init__(self, chunks: Sequence[Chunk] = ()) -> None:
        self.chunks = chunks

    @classmethod
    def of(cls, tables: Iterable[pa.Table], are_packed: bool = False) -> TableColumn:
        """Give these chunks' tables the slots from 0 on, with no copy."""
        chunks, start = [], 0
        for table in tables:
            slots = np.arange(start, start := start + table.num_rows)
            chunks.append(Chunk(slots, table, are_packed))
        return cls(chunks)

    def extend_by(self, size: int, values: pa.Table) -> TableColumn:
        return self.append(np.arange(size, size + values.num_rows), values)

    def append(self, slots: Array, values: pa.Table) -> TableColumn:
        chunks, limit = list(self.chunks), CHUNK_ROWS
        if values.get_total_buffer_size() > CHUNK_BYTES:  # ``nbytes`` is slow
            limit = min(max(CHUNK_BYTES * len(slots) // max(values.nbytes, 1), 1), limit)
        for start in range(0, len(slots), limit):
            _push(chunks, Chunk(slots[start : start + limit], values.slice(start, limit)), True)
        return TableColumn(chunks)

    def without(self, slots: Array) -> TableColumn:
        chunks: list[Chunk] = []
        for chunk, own in self._group(np.sort(slots)):
            if not len(own):
                chunks.append(chunk)
            elif (stays := np.isin(chunk.slots, own, assume_unique=True, invert=True)).any():
                left = Chunk(chunk.slots[stays], chunk.table.filter(stays))
                _push(chunks, left, _has_unused_values(left.table))
        return TableColumn(chunks)

    def take(self, slots: Array | slice) -> pa.Table:
        return pa.concat_tables(map(_decode, self._cut(slots)))

    def pack(self, slots: Array | slice) -> pa.Table:
        """Give rows in buffers that hold nothing else, with text that repeats as codes."""
        tables = self._cut(slots)
        if len(tables) == 1 and any(
            one.is_packed and one.table is tables[0] for one in self.chunks
        ):
            return tables[0]
        return _pack(tables)

    def list_distinct(self, field: str, ignoring: Array) -> Iterator[pa.Array]:
        """List each chunk's distinct values of one field, outside these slots."""
        for chunk, own in self._group(ignoring):
            values = chunk.table[field]
            if len(own):
                values = values.filter(np.isin(chunk.slots, own, invert=True))
            yield _decode_array(pc.unique(values))

    def cells(self, slots: Array) -> list[Any]:
        return []  # nothing is erased in place

    def erase_from(self, size: int) -> None:
        return None

    def row_bytes(self, size: int) -> float:
        return float(self.chunks[0].table.nbytes / len(self.chunks[0].slots))

    def to_plain(self) -> list[Plain]:
        """Pickled cells go as the objects that they are, so that skops can vet them."""
        entries = []
        for _, table, _ in self.chunks:
            fields, sink = _list_pickled(table), pa.BufferOutputStream()
            cells = [[one and pickle.loads(one) for one in table[f].to_pylist()] for f in fields]
            rest = table.drop_columns(fields)
            with pa.ipc.new_stream(sink, rest.schema) as writer:
                writer.write_table(rest)
            arrow = np.frombuffer(sink.getvalue(), np.uint8)
            named = dict(zip(fields, cells, strict=True))
            entries.append({"arrow": arrow, "cells": named, "fields": table.column_names})
        return entries

    @classmethod
    def from_plain(cls, entries: Iterable[Plain]) -> TableColumn:
        def read(entry: Plain) -> pa.Table:
            table = pa.ipc.open_stream(entry["arrow"].tobytes()).read_all()
            table.validate(full=True)
            parts = dict(zip(table.column_names, table.columns, strict=True))
            parts |= {field: pickle_cells(cells) for field, cells in entry["cells"].items()}
            return _pack([pa.table({field: parts[field] for field in entry["fields"]})])

        return cls.of(map(read, entries))

    def _group(self, slots: Array) -> list[tuple[Chunk, Array]]:
        """Pair each chunk with those of ``slots`` that lie before the next chunk."""
        cuts = [*slots.searchsorted([one.slots[0] for one in self.chunks]).tolist(), len(slots)]
        return [(one, slots[cuts[n] : cuts[n + 1]]) for n, one in enumerate(self.chunks)]

    def _cut(self, slots: Array | slice) -> list[pa.Table]:
        if isinstance(slots, slice):
            slots = np.arange(slots.start, slots.stop)
        tables = [
            table if len(own) == len(held) else _take(table, held.searchsorted(own))
            for (held, table, _), own in self._group(slots)
            if len(own)
        ]
        return tables or [self.chunks[0].table.slice(0, 0)]


def pickle_cells(cells: Sequence[Any]) -> pa.Array:
    try:
        return pa.array([None if one is None else pickle.dumps(one, 5) for one in cells], PICKLED)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ValueError(f"X has a value that cannot be copied and held: {error}") from error


def _take(table: pa.Table, places: Array) -> pa.Table:
    """Rows that came together, as those that a window drops, take no copy."""
    is_run = places[-1] - places[0] == len(places) - 1
    return table.slice(places[0], len(places)) if is_run else table.take(places)


def _has_unused_values(table: pa.Table) -> bool:
    """A filter copies the rows that stay, but shares each dictionary."""
    coded = (one for one in table.columns if type(one.type) is pa.DictionaryType)
    return any(
        len(part.indices.unique().drop_null()) < len(part.dictionary)
        for column in coded
        for part in column.chunks
    )


def _push(chunks: list[Chunk], new: Chunk, needs_copy: bool) -> None:
    """Merge chunks of about one size, as a binary counter does, so a row is copied log n times."""
    parts, size = [new], len(new.slots)
    while chunks and len(chunks[-1].slots) <= min(2 * size, CHUNK_ROWS - size):
        n_bytes = chunks[-1].table.get_total_buffer_size() * (1 + size / len(chunks[-1].slots))
        if max(n_bytes, parts[0].table.get_total_buffer_size()) > CHUNK_BYTES:
            break
        parts.insert(0, chunks.pop())
        size += len(parts[0].slots)
    if needs_copy or len(parts) > 1:
        slots, tables, _ = zip(*parts, strict=True)
        new = Chunk(np.concatenate(slots), _pack(tables), is_packed=True)
    chunks.append(new)


def _pack(tables: Sequence[pa.Table]) -> pa.Table:
    """The result depends on the values alone, so that a save can tell an unchanged file."""
    if sum(table.num_rows for table in tables) < _SAMPLE:
        parts = [*map(_decode, tables)]  # the empty one makes Arrow copy a lone part too
        return pa.concat_tables([*parts, parts[0].slice(0, 0)]).combine_chunks()
    columns = zip(*(table.columns for table in tables), strict=True)
    arrays = [_encode([part for one in column for part in one.chunks]) for column in columns]
    return pa.Table.from_arrays(arrays, tables[0].column_names)


def _encode(parts: list[pa.Array]) -> pa.Array:
    kinds = [part.type for part in parts if type(part.type) is pa.DictionaryType]
    if kinds and kinds[0].value_type in (TEXT, PICKLED):  # which spares hashing each value again
        wide = pa.dictionary(pa.int32(), kinds[0].value_type)
        joined = pa.concat_arrays([part.dictionary_encode().cast(wide) for part in parts])
        values, dictionary = joined.indices, joined.dictionary
    else:
        values, dictionary = pa.concat_arrays([*map(_decode_array, parts)]), None
        if values.type not in (TEXT, PICKLED):
            return values
    if len(pc.unique(values[:_SAMPLE])) > _SAMPLE // 4:
        return values if dictionary is None else dictionary.take(values)
    encoded = values.dictionary_encode()
    used = encoded.dictionary if dictionary is None else dictionary.take(encoded.dictionary)
    index = pa.from_numpy_dtype(np.min_scalar_type(-len(used) - 1))
    return pa.DictionaryArray.from_arrays(encoded.indices.cast(index), used, safe=False)


def _decode(table: pa.Table) -> pa.Table:
    for position, arrow in enumerate(table.schema.types):
        if type(arrow) is pa.DictionaryType:
            values = table.column(position).cast(arrow.value_type)
            table = table.set_column(position, table.field(position).name, values)
    return table


def _decode_array(values: pa.Array) -> pa.Array:
    return values.dictionary_decode() if type(values.type) is pa.DictionaryType else values


def _list_pickled(table: pa.Table) -> list[str]:
    return [field.name for field in _decode(table.slice(0, 0)).schema if field.type == PICKLED]
