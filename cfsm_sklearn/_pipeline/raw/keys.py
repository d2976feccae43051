"""A 64-bit key for each raw row's value. Keys are good for one process, and are never saved."""

from __future__ import annotations

import datetime
import decimal
import hashlib
import math
import pickle
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from cfsm_sklearn._pipeline.raw import columns
from cfsm_sklearn._pipeline.raw.columns import PICKLED, Column
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._typing import Array

_MISSING = np.uint64(0x7FF8DEADBEEF0001)
_NO_TEXT = int(_MISSING)
#: Up to this many texts are hashed one by one, which is quicker than Arrow is to start.
_FEW = 128


def keys_of(raw: Raw) -> Array:
    """Equal rows in the same types have the same key, and others by a 2⁻⁶⁴ chance."""
    if raw.form.has_columns:
        parts = raw.columns()
        floats = [one.values.to_numpy() for one in parts if pa.types.is_floating(one.type.arrow)]
        others = [_column_bits(one) for one in parts if not pa.types.is_floating(one.type.arrow)]
        numbers = np.array(floats, np.float64).reshape(len(floats), raw.size)
        return _sums(np.vstack([_bits(numbers), *others]).T)
    X = raw.native()
    if not sparse.issparse(X):
        return _sums(_bits(X.reshape(raw.size, math.prod(raw.form.shape))))
    X = sparse.csr_array(X)
    X.eliminate_zeros()
    running = np.zeros(X.nnz + 1, np.uint64)
    np.cumsum(_mix(_bits(X.data) + _mix(X.indices.astype(np.uint64))), out=running[1:])
    return np.diff(running[X.indptr])


def _sums(bits: Array) -> Array:
    return _mix(bits + _mix(np.arange(bits.shape[1], dtype=np.uint64))).sum(axis=1)


def _mix(bits: Array) -> Array:
    """The output function of the SplitMix64 generator."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _bits(numbers: Array) -> Array:
    if numbers.dtype.kind != "f":
        return numbers.astype(np.int64).view(np.uint64)
    bits = np.add(numbers, 0.0, dtype=np.float64).view(np.uint64)  # adding 0.0 turns -0.0 into 0.0
    return np.where(np.isnan(numbers), _MISSING, bits)


def _column_bits(column: Column) -> Array:
    """Of any type but floats."""
    values, arrow = column.values, column.type.arrow
    if pa.types.is_integer(arrow) or pa.types.is_timestamp(arrow) or pa.types.is_duration(arrow):
        whole = values.cast(pa.int64(), safe=False).fill_null(int(_MISSING))
        return whole.to_numpy().view(np.uint64)
    if columns.is_text(arrow):
        if len(values) <= _FEW:
            hashes = (_NO_TEXT if one is None else hash(one) for one in values.to_pylist())
            return np.fromiter(hashes, np.int64, len(values)).view(np.uint64)
        codes, found = columns.factorize(column)
        return np.array([*map(hash, found), _NO_TEXT], np.int64).view(np.uint64)[codes]
    cells = column.cells() if arrow == PICKLED else values.to_pylist()
    digests = (hashlib.blake2b(ascii(_canonical(one)).encode(), digest_size=8) for one in cells)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), np.uint64)


def _canonical(cell: Any) -> Any:
    """Equal cells give the same built-in value."""
    if isinstance(cell, np.generic | np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, str | bytes):
        return cell
    if columns.identify_missing(cell) or (isinstance(cell, decimal.Decimal) and cell.is_nan()):
        return None
    if isinstance(cell, int | float | decimal.Decimal):
        return int(cell) if abs(cell) != np.inf and cell == int(cell) else float(cell)
    if isinstance(cell, list | tuple):
        return list(map(_canonical, cell))
    if isinstance(cell, Mapping | Set):
        items = cell.items() if isinstance(cell, Mapping) else cell
        return "unordered", sorted(map(_canonical, items), key=ascii)
    if isinstance(cell, datetime.datetime) and cell.tzinfo:
        cell = cell.astimezone(datetime.UTC)
    if isinstance(cell, datetime.date | datetime.time):
        return "time", cell.isoformat()
    if isinstance(cell, datetime.timedelta):
        return "duration", cell.days, cell.seconds, cell.microseconds
    # A repr may leave out what tells two objects apart.
    return "object", pickle.dumps(cell, 5)
