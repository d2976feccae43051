"""Growable buffers, one for each field of a row.

A column does not know how many of its slots are in use. Writing past that count is invisible to
whoever holds the old count, which is why a failed call has nothing to undo.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from scipy import sparse

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._rows.chunks import TableColumn
from cfsm_sklearn._typing import Array, Table

# The old and the new buffer are both alive during a move, so slow growth keeps peak memory low.
GROWTH = 1.2
#: Places in a buffer. Erasing a row writes zeros to its cells.
Cells: TypeAlias = tuple[Array, Array]
#: A CSR array's data, indices and indptr.
Parts: TypeAlias = tuple[Array, Array, Array]


def _capacity(count: int) -> int:
    return int(count * GROWTH) + 64


def _written(buffer: Array, start: int, values: Array) -> Array:
    """``buffer`` with ``values`` from ``start`` on, moved if it is too short or too narrow."""
    stop = start + len(values)
    same = values.dtype == buffer.dtype
    dtype = buffer.dtype if same else np.promote_types(buffer.dtype, values.dtype)
    if stop > len(buffer) or dtype != buffer.dtype:
        larger = np.zeros((_capacity(stop), *buffer.shape[1:]), dtype)
        larger[:start] = buffer[:start]
        buffer = larger
    buffer[start:stop] = values
    return buffer


class DenseColumn:
    """Rows of one shape: numbers, or Python objects such as ids."""

    def __init__(self, buffer: Array) -> None:
        self.buffer = buffer
        #: Whether it is sparse, and its dtype.
        self.form = False, buffer.dtype

    def extend_by(self, size: int, values: Table) -> Column:
        if isinstance(values, np.ndarray):
            buffer = _written(self.buffer, size, values)
            return self if buffer is self.buffer else DenseColumn(buffer)
        return column_of(sparse.csr_array(self.buffer[:size])).extend_by(size, values)

    def take(self, slots: Array | slice) -> Array:
        return self.buffer[slots] if isinstance(slots, slice) else self.buffer.take(slots, 0)

    def view(self, span: slice) -> Array:
        return self.buffer[span]

    def cells(self, slots: Array) -> list[Cells]:
        return [(self.buffer, slots)]

    def erase_from(self, size: int) -> None:
        self.buffer[size:] = 0

    def row_bytes(self, size: int) -> float:
        return self.buffer[:1].nbytes


class CSRView(NamedTuple):
    """The parts of a CSR array. SciPy's own is slow to make, and copies a view of a buffer."""

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int]


class SparseColumn:
    """Rows in CSR form."""

    def __init__(self, data: Array, indices: Array, indptr: Array, width: int) -> None:
        self.data, self.indices, self.indptr, self.width = data, indices, indptr, width
        self.form = True, data.dtype

    def extend_by(self, size: int, values: Table) -> Column:
        if isinstance(values, np.ndarray):
            values = sparse.csr_array(values)
        filled = int(self.indptr[size])
        return SparseColumn(
            _written(self.data, filled, values.data),
            _written(self.indices, filled, values.indices.astype(self.indices.dtype, copy=False)),
            _written(self.indptr, size + 1, values.indptr[1:].astype(np.int64) + filled),
            self.width,
        )

    def take(self, slots: Array | slice) -> Any:
        entries, indptr = self._entries(slots)
        if indptr[-1] < 2**31:
            indptr = indptr.astype(self.indices.dtype)
        parts = self.data[entries], self.indices[entries], indptr
        return sparse.csr_array(parts, shape=(len(indptr) - 1, self.width))

    def rewrite(self, size: int, source: Array, slots: Array, rows: Table) -> SparseColumn:
        """Copy it in one pass, with room to grow, and with ``rows`` in the ascending ``slots``.

        Its column ``j`` is the old column ``source[j]``, or new for -1. The old keep their order.
        """
        places = np.full(self.width, -1, self.indices.dtype)
        places[source[source >= 0]] = np.flatnonzero(source >= 0)
        room = _capacity(int(self.indptr[size]) + rows.nnz)
        data = np.zeros(room, np.promote_types(self.data.dtype, rows.dtype))
        new = data, np.zeros(room, places.dtype), np.zeros(_capacity(size + 1), np.int64)
        old = self.data, self.indices, self.indptr[: size + 1]
        _rewrite(old, places, slots, (rows.data, rows.indices, rows.indptr), new)
        return SparseColumn(*new, len(source))

    def view(self, span: slice) -> CSRView:
        entries, indptr = self._entries(span)
        shape = len(indptr) - 1, self.width
        return CSRView(self.data[entries], self.indices[entries], indptr, shape)

    def cells(self, slots: Array) -> list[Cells]:
        entries = np.asarray(self._entries(slots)[0])
        return [(self.data, entries), (self.indices, entries)]

    def erase_from(self, size: int) -> None:
        filled = self.indptr[size]
        self.data[filled:] = 0
        self.indices[filled:] = 0

    def row_bytes(self, size: int) -> float:
        return (self.data.itemsize + self.indices.itemsize) * int(self.indptr[size]) / max(size, 1)

    def _entries(self, slots: Array | slice) -> tuple[Array | slice, Array]:
        """Where the rows' entries lie, and the ``indptr`` of those rows alone."""
        if isinstance(slots, slice):
            ends = self.indptr[slots.start : slots.stop + 1]
            return slice(ends[0], ends[-1]), ends - ends[0]
        starts = self.indptr[slots]
        lengths = self.indptr[slots + 1] - starts
        indptr = np.zeros(len(slots) + 1, np.int64)
        np.cumsum(lengths, out=indptr[1:])
        return np.repeat(starts - indptr[:-1], lengths) + np.arange(indptr[-1]), indptr


@kernel
def _rewrite(old: Parts, places: Array, slots: Array, patch: Parts, new: Parts) -> None:
    (data, indices, indptr), (new_data, new_indices, new_indptr) = old, new
    filled = patched = 0
    for slot in range(len(indptr) - 1):
        if patched < len(slots) and slots[patched] == slot:
            for entry in range(patch[2][patched], patch[2][patched + 1]):
                new_data[filled], new_indices[filled] = patch[0][entry], patch[1][entry]
                filled += 1
            patched += 1
        else:
            # Unsigned indices spare Numba its checks for negative ones.
            for entry in range(np.uint64(indptr[slot]), np.uint64(indptr[slot + 1])):
                place = places[np.uint64(indices[entry])]
                if place >= 0:
                    new_data[np.uint64(filled)], new_indices[np.uint64(filled)] = data[entry], place
                    filled += 1
        new_indptr[slot + 1] = filled


Column: TypeAlias = DenseColumn | SparseColumn


def column_of(values: Table) -> Any:
    """A full column that takes ``values`` as its buffer, without a copy."""
    if hasattr(values, "erase_from"):  # it is a column already
        return values
    if isinstance(values, pa.Table):
        return TableColumn().extend_by(0, values)
    if not sparse.issparse(values):
        return DenseColumn(values)
    width = values.shape[1]
    indices = values.indices.astype(np.int32 if width < 2**31 else np.int64, copy=False)
    return SparseColumn(values.data, indices, values.indptr.astype(np.int64), width)
