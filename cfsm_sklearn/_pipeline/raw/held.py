"""Read the raw rows in the last step's store, as they are or as a call will leave them."""

from __future__ import annotations

from itertools import chain

import numpy as np
import pyarrow as pa

from cfsm_sklearn._pipeline.raw import columns
from cfsm_sklearn._pipeline.raw.form import Form, Raw
from cfsm_sklearn._pipeline.raw.reading import convert
from cfsm_sklearn._rows.base import NO_SLOTS, RAW
from cfsm_sklearn._rows.chunks import TableColumn
from cfsm_sklearn._training.rewriting import get_memory_rows, replace_rows
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._typing import Array


class RawRows:
    """The rows of ``state`` outside the slots ``leaving``, and then those ``added``."""

    def __init__(
        self, form: Form, state: Fitted, leaving: Array = NO_SLOTS, added: Raw | None = None
    ) -> None:
        self.form, self._leaving, self._added = form, leaving, added
        self._store = get_memory_rows(state) if state.training else None
        self._n_added = added.size if added else 0
        self.size = (self._store.size if self._store else 0) - len(leaving) + self._n_added

    def serials(self) -> Array:
        if (store := self._store) is None:
            return np.arange(self.size)
        new = np.arange(store.next_serial, store.next_serial + self._n_added)
        return np.concatenate([store.field("serial")[self._list_staying()], new])

    def all(self) -> Raw:
        parts = [self.take(self._list_staying())] if self._store else []
        parts += [self._added] if self._added else []
        return Raw(self.form, pa.concat_tables([part.table for part in parts]))

    def take(self, slots: Array) -> Raw:
        assert self._store is not None
        return Raw(self.form, self._store.raw.take(slots))

    def at(self, serials: Array) -> Raw:
        """Read rows of the store by their ascending serial numbers."""
        assert self._store is not None
        return self.take(self._store.slots_of(serials))

    def prune(self, removed: Raw) -> None:
        """Blank the categories whose last rows these were, other than booleans."""
        types = dict(self.form.types)
        for field, kind in self.form.types.items():
            if not kind.categories or pa.types.is_boolean(kind.arrow):
                continue
            gone = set(columns.factorize(removed.column(field))[1])
            added = [self._added.table[field].unique()] if self._added else []
            held = self._store.raw.list_distinct(field, self._leaving) if self._store else ()
            for values in chain(added, held):
                gone.difference_update(columns.Column(values, kind).cells())
                if not gone:
                    break
            if gone:
                categories = tuple(None if one in gone else one for one in kind.categories)
                types[field] = kind._replace(categories=categories)
        self.form = self.form._replace(types=types)

    def _list_staying(self) -> Array:
        assert self._store is not None
        stays = self._store.in_use()
        stays[self._leaving] = False
        return np.flatnonzero(stays)


def read_raw(state: Fitted) -> RawRows | None:
    """Give None for a copy that only predicts, or a last step that was trained on its own."""
    has_raw = state.front and state.training and RAW in get_memory_rows(state).columns
    return RawRows(state.front.form, state) if has_raw else None


def widen(state: Fitted, form: Form) -> Fitted:
    """Hold the raw rows in a form that has room for more kinds of value."""
    old = state.front.form
    if _list_types(form) == _list_types(old):
        return state
    store, table = get_memory_rows(state), convert(RawRows(old, state).all(), form).table
    column = TableColumn().append(np.flatnonzero(store.in_use()), table)
    return replace_rows(state, store.with_column(RAW, column))


def _list_types(form: Form) -> list[object]:
    return [form.dtype, *(one.arrow for one in form.types.values())]
