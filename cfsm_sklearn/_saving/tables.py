"""Rows as an Arrow table with one column a field, and that table as an Arrow IPC file.

| A field that is | becomes |
| --- | --- |
| An array of one dimension | A column of its type |
| An array of more | A fixed-size list |
| A sparse matrix | A map from column number to value |
| A pipeline's raw rows | A struct |
| An array of Python objects | Integers or text if that is what they are, else a pickle each |

Each column's metadata says how to turn it back, as JSON.
"""

from __future__ import annotations

import json
import math
import pickle
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from xxhash import xxh3_128

from cfsm_sklearn._rows.base import Fields
from cfsm_sklearn._typing import Array, Plain, Table

_KEY = b"cfsm_sklearn"
_OBJECT_TYPES = {int: pa.int64(), str: pa.large_string(), bytes: pa.large_binary()}


def to_arrow(fields: Fields) -> pa.RecordBatch:
    columns = {name: _column(values) for name, values in sorted(fields.items())}
    schema = pa.schema(
        pa.field(name, column.type, metadata={_KEY: json.dumps(form)})
        for name, (column, form) in columns.items()
    )
    return pa.record_batch([column for column, _ in columns.values()], schema)


def from_arrow(batch: pa.RecordBatch) -> Fields:
    """Numbers are read-only views of the batch."""
    return {
        field.name: _values(column, json.loads(field.metadata[_KEY]))
        for field, column in zip(batch.schema, batch.columns, strict=True)
    }


def digest(batch: pa.RecordBatch) -> str:
    """A hash of the types and the values, taken without a copy."""
    sink = _Hasher()
    with pa.ipc.new_stream(pa.PythonFile(sink, "w"), batch.schema) as writer:
        writer.write_batch(batch)
    return sink.state.hexdigest()


def to_file(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)
    with pa.ipc.new_file(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def from_file(content: bytes) -> pa.RecordBatch:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_file(pa.py_buffer(content), options=options).get_batch(0)


class _Hasher:
    """As much of a file as Arrow's writer needs."""

    closed = False

    def __init__(self) -> None:
        self.state = xxh3_128()
        self.write = self.state.update


def _column(values: Table) -> tuple[pa.Array, Plain]:
    if isinstance(values, pa.Table):
        return values.to_batches()[0].to_struct_array(), {"kind": "table"}
    if sparse.issparse(values):
        width = values.shape[1]
        keys = values.indices.astype(np.int32 if width < 2**31 else np.int64, copy=False)
        column = pa.MapArray.from_arrays(values.indptr.astype(np.int32), keys, _flat(values.data))
        return column, {"kind": "sparse", "dtype": values.dtype.str, "width": int(width)}
    if values.dtype == object and values.ndim == 1:
        return _objects(values)
    form = {"kind": "dense", "dtype": values.dtype.str, "shape": values.shape[1:]}
    if values.ndim == 1:
        return _flat(values), form
    if not (width := math.prod(values.shape[1:])):
        return pa.nulls(len(values)), form
    return pa.FixedSizeListArray.from_arrays(_flat(values.reshape(-1)), width), form


def _values(column: pa.Array, form: Plain) -> Table:
    match form["kind"]:
        case "table":
            return pa.Table.from_struct_array(column)
        case "sparse":
            parts = (_unflat(column.items, form), column.keys.to_numpy(), column.offsets.to_numpy())
            return sparse.csr_array(parts, shape=(len(column), form["width"]))
        case "dense" if pa.types.is_null(column.type):
            return np.empty((len(column), *form["shape"]), form["dtype"])
        case "dense":
            flat = column.values if form["shape"] else column
            return _unflat(flat, form).reshape(len(column), *form["shape"])
        case "objects":
            values = np.full(len(column), None)
            present = column.is_valid().to_numpy(zero_copy_only=False)
            values[present] = column.drop_null().to_numpy(zero_copy_only=False)
            return values
    return np.fromiter(map(pickle.loads, column.to_pylist()), object, len(column))


def _flat(values: Array) -> pa.Array:
    if values.dtype.kind in "biuf" and values.dtype.isnative and values.itemsize <= 8:
        return pa.array(values)
    content = pa.py_buffer(values.tobytes())  # Arrow has no such type
    return pa.Array.from_buffers(pa.binary(values.itemsize), len(values), [None, content])


def _unflat(column: pa.Array, form: Plain) -> Array:
    if pa.types.is_fixed_size_binary(column.type):
        return np.frombuffer(column.buffers()[1], form["dtype"], len(column))
    return column.to_numpy(zero_copy_only=False)


def _objects(values: Array) -> tuple[pa.Array, Plain]:
    kinds = set(map(type, values.tolist())) - {type(None)} or {int}
    if len(kinds) == 1 and (arrow_type := _OBJECT_TYPES.get(kinds.pop())):
        with suppress(OverflowError, UnicodeEncodeError):  # past 64 bits, or a lone surrogate
            return pa.array(values, arrow_type, from_pandas=False), {"kind": "objects"}
    pickles: list[Any] = [pickle.dumps(value, 5) for value in values]
    return pa.array(pickles, pa.large_binary()), {"kind": "pickles"}
