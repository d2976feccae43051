"""What makes two rows equal: the same numbers, whatever the dtype, layout or sign of zero."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array, Table

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_NOTE_MARK = b"\xffa note\xfe"


def with_note(content: bytes, note: bytes) -> bytes:
    """A row of bytes that is equal to any other with this content, whatever their notes."""
    return b"".join([content, note, len(note).to_bytes(4), _NOTE_MARK])


def split_note(row: bytes) -> tuple[bytes, bytes]:
    if not row.endswith(_NOTE_MARK):
        return row, b""
    stop = len(row) - len(_NOTE_MARK) - 4
    start = stop - int.from_bytes(row[stop : stop + 4])
    return row[:start], row[start:stop]


def _without_notes(values: Array) -> Array:
    if values.dtype != object or not len(values) or not isinstance(values[0], bytes):
        return values
    return np.fromiter((split_note(row)[0] for row in values), object, len(values))


def scramble(positions: Array) -> Array:
    """An odd, random-looking number for each of ``positions``."""
    mixed = (positions.astype(np.uint64) + np.uint64(1)) * _GOLDEN
    mixed ^= mixed >> np.uint64(29)
    mixed *= _GOLDEN
    mixed ^= mixed >> np.uint64(32)
    return mixed | np.uint64(1)


@lru_cache(8)
def _first_scrambled(count: int) -> Array:
    return scramble(np.arange(count))


def _bits(values: Array) -> Array:
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # adding 0.0 turns -0.0 into 0.0
    bits ^= bits >> np.uint64(32)
    return bits


def hash_rows(values: Table, digest: Callable[[Any], int] = hash) -> Array:
    """A 64-bit key for each row. Zeros add nothing, so dense and sparse forms agree."""
    if not isinstance(values, np.ndarray):
        running = np.zeros(values.nnz + 1, np.uint64)
        np.cumsum(_bits(values.data) * scramble(values.indices), out=running[1:])
        return np.diff(running[values.indptr])
    if values.dtype == object:
        values = _without_notes(values)
        return np.fromiter(map(digest, values), np.int64, len(values)).view(np.uint64) * _GOLDEN
    flat = values.reshape(len(values), math.prod(values.shape[1:]))
    dtype = np.float32 if flat.dtype == np.float32 else np.float64
    keys = np.empty(len(flat), np.uint64)
    _hash_dense(np.ascontiguousarray(flat, dtype), _first_scrambled(flat.shape[1]), keys)
    return keys


@kernel
def _hash_dense(values: Array, multipliers: Array, keys: Array) -> None:
    """``keys = _bits(values) @ multipliers``, in one pass."""
    for i in range(len(values)):
        row, key = values[i], np.uint64(0)
        for j in range(len(row)):
            bits = np.float64(row[j] + 0.0).view(np.uint64)
            key += (bits ^ (bits >> np.uint64(32))) * multipliers[j]
        keys[i] = key


def hash_ids(ids: Array, digest: Callable[[Any], int] = hash) -> Array:
    """The same key for the same id, whether it is in an array of int64 or of objects."""
    if ids.dtype == object:
        return hash_rows(ids, digest)
    # Python's hash of an integer, as its manual defines it under "Hashing of numeric types".
    hashes = np.fmod(ids, sys.hash_info.modulus)
    hashes[hashes == -1] = -2
    return hashes.view(np.uint64) * _GOLDEN


def hash_pairs(x: Table, y: Array, digest: Callable[[Any], int] = hash) -> Array:
    label = y.astype(np.uint64) if y.ndim == 1 else hash_rows(y)
    return (hash_rows(x, digest) + label) * _GOLDEN


def equal_rows(left: Table, right: Table) -> Array:
    """Whether each row of ``left`` equals the row of ``right`` at the same place."""
    if not (isinstance(left, np.ndarray) and isinstance(right, np.ndarray)):
        return np.diff((sparse.csr_array(left) != sparse.csr_array(right)).indptr) == 0
    same = _without_notes(left) == _without_notes(right)
    return same if same.ndim == 1 else same.reshape(len(left), -1).all(axis=1)
