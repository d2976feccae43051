"""The features' column, in pieces of bounded size, so that growing never copies all the rows."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from cfsm_sklearn._rows.columns import Cells, Column, DenseColumn, column_of
from cfsm_sklearn._typing import Array, Table

SEGMENT_BYTES = 16 << 20
#: A large first batch fills at most twice this many, since a removal visits each of them.
FIRST_SEGMENTS = 6


class Segments:
    """Columns of ``length`` slots each, apart from the last. All have one form and dtype."""

    def __init__(self, parts: list[Column], length: int) -> None:
        self.parts, self.length = parts, length

    @classmethod
    def like(cls, values: Table) -> Segments:
        """With no rows yet."""
        sample = column_of(values[:1024])
        rows = SEGMENT_BYTES / max(sample.row_bytes(min(values.shape[0], 1024)), 64)
        rows = max(rows, values.shape[0] / FIRST_SEGMENTS)
        # A power of two, as blocks are, so that a block lies within one segment.
        return cls([column_of(values[:0].copy())], 1 << max(int(rows).bit_length() - 1, 2))

    @property
    def form(self) -> tuple[bool, np.dtype]:
        return self.parts[0].form

    def extend_by(self, size: int, values: Table) -> Segments:
        parts, length, count = list(self.parts), self.length, values.shape[0]
        filled, done = size - (len(parts) - 1) * length, 0
        if (not isinstance(values, np.ndarray), values.dtype) != parts[0].form:
            sizes = [length] * (len(parts) - 1) + [filled]
            parts = [part.extend_by(n, values[:0]) for part, n in zip(parts, sizes, strict=True)]
        while done < count:
            if filled == length:
                if not isinstance(parts[-1], DenseColumn):  # it has no more use for room to grow
                    parts[-1] = column_of(parts[-1].take(slice(0, length)).copy())
                parts.append(self._next(parts[0]))
                filled = 0
            step = min(length - filled, count - done)
            parts[-1] = parts[-1].extend_by(
                filled, values if step == count else values[done : done + step]
            )
            filled, done = filled + step, done + step
        return self if parts == self.parts else Segments(parts, length)

    def take(self, slots: Array | slice) -> Table:
        if len(self.parts) == 1:
            return self.parts[0].take(slots)
        if isinstance(slots, slice):
            number = min(slots.start // self.length, len(self.parts) - 1)
            start = number * self.length
            if slots.stop - start <= self.length:
                return self.parts[number].take(slice(slots.start - start, slots.stop - start))
            slots = np.arange(slots.start, slots.stop)
        if len(slots) == 1:
            return self.parts[slots.item() // self.length].take(slots % self.length)
        order = slots.argsort(kind="stable") if np.count_nonzero(slots[1:] < slots[:-1]) else None
        groups = self._groups(slots if order is None else slots[order])
        if len(groups) == 1:
            return groups[0][0].take(slots % self.length)
        pieces = [part.take(own) for part, own in groups]
        taken = sparse.vstack(pieces, "csr") if self.form[0] else np.concatenate(pieces)
        return taken if order is None else taken[order.argsort()]

    def view(self, span: slice) -> Table:
        """The rows of a span that starts in one segment, as far as its end."""
        number, start = divmod(span.start, self.length)
        return self.parts[number].view(
            slice(start, min(start + span.stop - span.start, self.length))
        )

    def cells(self, slots: Array) -> list[Cells]:
        groups = self._groups(np.sort(slots) if len(slots) > 1 else slots)
        return [cells for part, own in groups for cells in part.cells(own)]

    def erase_from(self, size: int) -> None:
        self.parts[-1].erase_from(size - (len(self.parts) - 1) * self.length)

    def row_bytes(self, size: int) -> float:
        return self.parts[0].row_bytes(min(size, self.length))

    def _next(self, first: Column) -> Column:
        if isinstance(first, DenseColumn):
            return DenseColumn(np.zeros((self.length, *first.buffer.shape[1:]), first.buffer.dtype))
        return column_of(first.take(slice(0, 0)).copy())

    def _groups(self, slots: Array) -> list[tuple[Column, Array]]:
        """Each segment that has some of the ascending ``slots``, and their places in it."""
        if len(self.parts) == 1 or len(slots) < 2:
            number = int(slots[0]) // self.length if len(slots) else 0
            return [(self.parts[number], slots - number * self.length)]
        own = slots % self.length
        ends = slots.searchsorted(np.arange(len(self.parts) + 1) * self.length).tolist()
        spans = zip(self.parts, ends[:-1], ends[1:], strict=True)
        return [(part, own[start:stop]) for part, start, stop in spans if start < stop]
