"""Raw rows and their form, as they are saved."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from cfsm_sklearn._pipeline.raw.columns import PICKLED, Column, ColumnType, pickled
from cfsm_sklearn._pipeline.raw.form import Form
from cfsm_sklearn._pipeline.raw.store import Chunk, RawRows
from cfsm_sklearn._typing import Array, Plain


def form_to_plain(form: Form) -> Plain:
    schema = pa.schema({field: kind.arrow for field, kind in form.types.items()})
    types = {field: {**kind._asdict(), "arrow": None} for field, kind in form.types.items()}
    return {**form._asdict(), "types": types, "schema": _array(schema.serialize())}


def form_from_plain(plain: Plain) -> Form:
    plain = dict(plain)
    schema = pa.ipc.read_schema(pa.py_buffer(plain.pop("schema").tobytes()))
    types = {
        field: ColumnType(**{**kind, "arrow": schema.field(field).type})
        for field, kind in plain["types"].items()
    }
    is_renumbered = plain.get("is_renumbered", False)
    return Form(**{"has_labels": not is_renumbered, **plain, "types": types})


def rows_to_plain(rows: RawRows, for_a_folder: bool) -> list[Any]:
    """One entry a chunk. A folder has a file for each table, so it rewrites only those changed."""
    if for_a_folder:
        return [chunk.table for chunk in rows.chunks]
    return [_chunk_to_plain(chunk.table, rows.form) for chunk in rows.chunks]


def rows_from_plain(plain: list[Any], form: Form) -> RawRows:
    tables = (one if isinstance(one, pa.Table) else _chunk_from_plain(one, form) for one in plain)
    return RawRows(form, tuple(map(Chunk, tables)))


def _pickled_fields(form: Form) -> list[str]:
    return [field for field, kind in form.types.items() if kind.arrow == PICKLED]


def _chunk_to_plain(table: pa.Table, form: Form) -> Plain:
    """Pickled cells go as the objects that they are, so that skops can vet them."""
    fields = _pickled_fields(form)
    cells = [Column(table[field].cast(PICKLED), form.types[field]).cells() for field in fields]
    table, sink = table.drop_columns(fields), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return {"arrow": _array(sink.getvalue()), "cells": cells}


def _chunk_from_plain(plain: Plain, form: Form) -> pa.Table:
    table = pa.ipc.open_stream(plain["arrow"].tobytes()).read_all()
    table.validate(full=True)
    cells = dict(zip(_pickled_fields(form), map(pickled, plain["cells"]), strict=True))
    parts = dict(zip(table.column_names, table.columns, strict=True)) | cells
    return Chunk.copy_of(form, Chunk(pa.table(parts)).decode()).table


def _array(buffer: pa.Buffer) -> Array:
    return np.frombuffer(buffer, np.uint8)
