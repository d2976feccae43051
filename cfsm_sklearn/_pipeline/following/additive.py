"""``AdditiveFeatures``: a count of the rows with each value, from which its knots follow."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import clone

from cfsm_sklearn._pipeline.following.data import Data, to_native
from cfsm_sklearn._pipeline.following.flow import Call, Flow
from cfsm_sklearn._pipeline.raw.columns import PICKLED, ColumnType
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._training.rewriting import ColumnMap
from cfsm_sklearn._typing import Array, Table
from cfsm_sklearn.preprocessing import AdditiveFeatures
from cfsm_sklearn.preprocessing._basis import Basis
from cfsm_sklearn.preprocessing._counts import Counts, count_values
from cfsm_sklearn.preprocessing._reading import (
    Values,
    is_blank,
    list_variables,
    read_variables,
    spell_dates,
    warn_of_unparsed_values,
)
from cfsm_sklearn.preprocessing._recipe import make_axes, make_basis

Variables = dict[str, Values]


@dataclass(frozen=True)
class Additive:
    step: AdditiveFeatures
    #: By variable. None until a call needs them.
    counts: dict[str, Counts] | None = None

    def follow(self, flow: Flow, call: Call) -> tuple[Additive, Flow]:
        old = self.step
        values = flow.apply(partial(_read, old))
        if call.is_still:
            return self, values.apply(partial(_encode, old))
        counts = None if flow.columns else self._count(values, call)
        if counts is None or self._has_other_kinds(counts, flow, call):
            step = clone(old).fit(to_native(flow.after[call.held]))
            output = flow.apply(partial(_read, step)).apply(partial(_encode, step))
            moved = ColumnMap.of(step._basis.find_sources(old._basis))
            return Additive(step), output._replace(edited=None, columns=moved)

        self._check_texts(counts, call)
        basis = make_basis(make_axes(counts, old._columns), old._resolve_pairs())
        if basis == old._basis:
            return Additive(old, counts), values.apply(partial(_encode, old))
        step = old._copy_with(basis)
        output = values.apply(partial(_encode, old), partial(_encode, step))
        edited = self._find_edited(basis, flow, call)
        moved = ColumnMap.of(basis.find_sources(old._basis))
        return Additive(step, counts), output._replace(edited=edited, columns=moved)

    def _count(self, values: Flow, call: Call) -> dict[str, Counts]:
        if self.counts is None or values.is_new:
            return {name: count_values(own) for name, own in values.after[call.held].items()}
        counts: dict[str, Any] = self.counts
        for changed, sign in values.list_changes(call):
            counts = {
                name: own.add(count_values(changed[name]), sign) for name, own in counts.items()
            }
        return counts

    def _check_texts(self, counts: dict[str, Any], call: Call) -> None:
        """Warn as a fit would, but only when a column's levels pass a power of two, for speed."""
        if call.added is None:
            return
        known: Any = self.counts
        for name in self.step._list_texts():
            levels = counts[name].counts
            n_before = len(known[name].counts) if known else max(len(levels) - call.added.size, 0)
            if n_before.bit_length() < len(levels).bit_length():
                warn_of_unparsed_values(name, levels)

    def _has_other_kinds(self, counts: dict[str, Any], flow: Flow, call: Call) -> bool:
        """Whether a column is now read otherwise: it has its first value, none, or only dates."""
        columns = self.step._columns
        if any(one.has_values and counts[one.name].is_blank for one in columns):
            return True
        if any(spell_dates(counts[name].counts) for name in self.step._list_texts()):
            return True
        blanks = [place for place, one in enumerate(columns) if not one.has_values]
        rows = call.held if flow.is_edited else call.added
        if not blanks or rows is None:
            return False
        arrays = _get_arrays(self.step, flow.after[rows])
        return not all(is_blank(arrays[place]) for place in blanks)

    def _find_edited(self, basis: Basis, flow: Flow, call: Call) -> Array | None:
        """Find the rows that stay, and that have other features under this basis.

        Even most of the rows are worth listing, since the solver then keeps its state.
        """
        old, n_staying = self.step._basis, call.held.size - (call.added.size if call.added else 0)
        if flow.edited is None or basis.terms != old.terms:
            return None
        changed: dict[Any, Any] = {k: axis for k, axis in basis.axes.items() if axis != old.axes[k]}
        names, marks = {name for name, _ in changed}, np.zeros(call.held.size, bool)
        arrays = _get_arrays(self.step, flow.after[call.held])
        for array, column in zip(arrays, self.step._columns, strict=True):
            if names.isdisjoint(own := list_variables(column)):
                continue
            variables = dict(zip(own, read_variables(array, column), strict=True))
            for key, axis in changed.items():
                if key[0] in variables:
                    marks |= axis.mark_changed(old.axes[key], variables[key[0]])
        return np.union1d(flow.edited, call.held.serials[np.flatnonzero(marks[:n_staying])])


def _get_arrays(step: AdditiveFeatures, data: Data) -> list[Any]:
    """Get the columns as they are held in Arrow, where that is how the step would read them."""
    if isinstance(data, Raw) and data.form.kind == "frame":
        columns = data.columns()
        if not any(_is_opaque(column.type) for column in columns):
            return [column.values for column in columns]
    return step._convert(to_native(data), reset=False)


def _is_opaque(kind: ColumnType) -> bool:
    is_extension = isinstance(kind.arrow, pa.BaseExtensionType)
    return is_extension or kind.arrow == PICKLED or kind.container == "other"


def _read(step: AdditiveFeatures, data: Data) -> Variables:
    return step._read(_get_arrays(step, data))


def _encode(step: AdditiveFeatures, variables: Variables) -> Table:
    return step._encode(variables)
