"""Give the rows held other features, as a pipeline does when a transformer has changed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import sparse

from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._linear.scaling import Scaling
from cfsm_sklearn._model import Model
from cfsm_sklearn._rows import MemoryRows
from cfsm_sklearn._rows.base import drop_raw
from cfsm_sklearn._rows.batch import stack_batches
from cfsm_sklearn._rows.columns import SparseColumn
from cfsm_sklearn._rows.segments import Segments
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._typing import Array, Table

__all__ = ["ColumnMap", "Scaling"]


class ColumnMap(NamedTuple):
    """New column ``j`` is ``scale[j]`` times old column ``source[j]``, plus ``shift[j]``.

    A new column has the source -1, and is 0 in the rows that are not given new values.
    """

    source: Array
    scale: Array
    shift: Array

    @classmethod
    def of(cls, source: Array) -> ColumnMap:
        return cls(source, np.ones(len(source)), np.zeros(len(source)))

    @classmethod
    def keep(cls, width: int) -> ColumnMap:
        return cls.of(np.arange(width))

    @classmethod
    def match_names(cls, old: Sequence[Any] | Array, new: Sequence[Any] | Array) -> ColumnMap:
        place = {name: position for position, name in enumerate(old)}
        return cls.of(np.array([place.get(name, -1) for name in new], np.intp))

    def is_identity(self, width: int) -> bool:
        """Whether each of this many old columns keeps its place, in whatever unit."""
        return len(self.source) == width and bool((self.source == np.arange(width)).all())

    def limit(self, old_width: int, new_width: int) -> ColumnMap:
        """Make it fit these widths, since a step that is not followed gives only a guess."""
        if len(self.source) != new_width:
            return ColumnMap.of(np.full(new_width, -1))
        return self._replace(source=np.where(self.source < old_width, self.source, -1))

    def take(self, positions: Any) -> ColumnMap:
        """Narrow a map that keeps every place to some of the columns."""
        return ColumnMap(np.arange(len(positions)), self.scale[positions], self.shift[positions])

    def rescale(self, old: Scaling, new: Scaling) -> ColumnMap:
        """Turn the map of a scaler's input into that of its output."""
        source = np.where(self.source < len(old.scale), self.source, -1)
        scale = new.scale * self.scale / old.scale[source]
        shift = new.scale * self.shift + new.shift - scale * old.shift[source]
        return ColumnMap(source, scale, np.where(source < 0, 0, shift))

    def move(self, x: Table) -> Table:
        """Put rows that are in the old columns into the new ones."""
        source, is_old = self.source, self.source >= 0
        if not sparse.issparse(x):
            moved = np.where(is_old, x[:, source], 0)
        else:
            place = np.full(x.shape[1], -1, x.indices.dtype)
            place[source[is_old]] = np.flatnonzero(is_old)
            indices, data, ends = place[x.indices], x.data, x.indptr
            if (place < 0).any():
                stays = indices >= 0
                ends = np.append(0, np.cumsum(stays))[ends].astype(ends.dtype)
                indices, data = indices[stays], data[stays]
            moved = sparse.csr_array((data.copy(), indices, ends.copy()), (x.shape[0], len(source)))
            moved.sort_indices()
        if (self.scale == 1).all() and not self.shift.any():
            return moved
        return Scaling(self.scale, self.shift).transform(moved).astype(x.dtype)


def patch_rows(x: Table, positions: Array, rows: Table) -> Table:
    """Copy ``x``, with these rows at the ascending ``positions``."""
    if not (sparse.issparse(x) or sparse.issparse(rows)):
        x = x.astype(np.result_type(x, rows))
        x[positions] = rows
        return x
    order = np.arange(x.shape[0])
    order[positions] = np.arange(len(order), len(order) + len(positions))
    return stack_batches([x, rows])[order]


def edit_features(
    rows: MemoryRows, columns: ColumnMap | None, slots: Array, x: Table | None
) -> MemoryRows:
    """Move the columns of the features held, and put ``x`` in the ascending ``slots``."""
    held = rows.columns["x"]
    parts, length = (
        (held.parts, held.length) if isinstance(held, Segments) else ([held], rows.n_slots)
    )
    if isinstance(first := parts[0], SparseColumn):
        source, scale, shift = columns or ColumnMap.keep(first.width)
        if (np.diff(source[source >= 0]) > 0).all() and (scale == 1).all() and not shift.any():
            patch = sparse.csr_array(
                np.empty((0, len(source)), first.data.dtype) if x is None else x
            )
            new: list[Any] = []
            for part, start in zip(cast("list[SparseColumn]", parts), count(0, length)):
                size = min(length, rows.n_slots - start)
                own = slice(*slots.searchsorted([start, start + size]))
                new.append(part.rewrite(size, source, slots[own] - start, patch[own]))
            is_split = isinstance(held, Segments)
            return rows.with_column("x", Segments(new, length) if is_split else new[0])
    features = rows.field("x")
    if columns:
        features = columns.move(features)
    return rows.with_column("x", features if x is None else patch_rows(features, slots, x))


def get_memory_rows(state: Fitted) -> MemoryRows:
    assert state.training is not None
    assert isinstance(state.training.rows, MemoryRows)
    return state.training.rows


def replace_features(state: Fitted, model: Model, slots: Array | None, x: Table) -> Fitted:
    """Give ``state`` this model, and ``x`` as the features of all its rows, which are in ``slots``.

    None stands for every row, in order.
    """
    rows = get_memory_rows(state)
    if slots is None:
        slots = np.flatnonzero(rows.in_use())
    if (slots[1:] < slots[:-1]).any():
        order = slots.argsort(kind="stable")
        slots, x = slots[order], x[order]
    rows = rows.with_column("x", _spread(x, slots, rows.n_slots))
    return replace_rows(evolve(state, model=model), rows)


def replace_rows(state: Fitted, rows: MemoryRows) -> Fitted:
    return evolve(state, training=evolve(state.training, rows=rows))


def detach(state: Fitted) -> Fitted:
    """Return a last step's state as that of an estimator that was given the features itself."""
    model: Any = state.model
    scaling = getattr(model, "scaling", None)
    if state.front is not None:
        state = evolve(state, front=None)
        if state.training is not None:
            state = replace_rows(state, drop_raw(get_memory_rows(state)))
    if scaling is None or state.training is None:
        return state
    x = scaling.transform(get_memory_rows(state).values("x"))
    return replace_features(state, model.with_scaling(None, None), None, x)


def _spread(x: Table, slots: Array, n_slots: int) -> Table:
    """Leave an empty row in each slot that has none. The result owns its buffers."""
    if not sparse.issparse(x):
        spread = np.zeros((n_slots, *x.shape[1:]), x.dtype)
        spread[slots] = x
        return spread
    ends = np.zeros(n_slots + 1, x.indptr.dtype)
    ends[slots + 1] = np.diff(x.indptr)
    parts = x.data.copy(), x.indices.copy(), ends.cumsum(dtype=ends.dtype)
    return sparse.csr_array(parts, (n_slots, x.shape[1]))
