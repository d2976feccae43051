"""``SimpleImputer``. When a fill value moves, only the rows that were filled with it change."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from sklearn.base import clone

from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._pipeline.following.data import (
    Data,
    gives_frames,
    split_columns,
    to_dense,
    to_native,
    to_numbers,
)
from cfsm_sklearn._pipeline.following.flow import Call, Flow, Stored
from cfsm_sklearn._pipeline.following.moments import Medians, Moments
from cfsm_sklearn._pipeline.raw import columns
from cfsm_sklearn._pipeline.raw.columns import Column, ColumnType
from cfsm_sklearn._pipeline.raw.form import Form, Raw
from cfsm_sklearn._rows.search import among
from cfsm_sklearn._training.rewriting import ColumnMap
from cfsm_sklearn._typing import Array, Table


class Gaps(NamedTuple):
    """The rows that have a missing value, and in which columns."""

    serials: Array
    is_missing: Array
    #: That of the numbers.
    dtype: Any

    @classmethod
    def find(cls, serials: Array, X: Array) -> Gaps:
        is_missing = np.isnan(X)
        has_gap = is_missing.any(axis=1)
        return cls(serials[has_gap], is_missing[has_gap], X.dtype)

    def update(self, numbers: Flow, call: Call) -> Gaps:
        serials, is_missing, dtype = self
        if call.removed and len(serials):
            stays = ~among(serials, call.removed.serials)
            serials, is_missing = serials[stays], is_missing[stays]
        if call.added and len((new := Gaps.find(call.added.serials, numbers.after[call.added]))[0]):
            serials = np.concatenate([serials, new.serials])
            is_missing = np.concatenate([is_missing, new.is_missing])
        return Gaps(serials, is_missing, dtype)


@dataclass(frozen=True)
class NumberImputer:
    """For the mean or the median, where NaN is missing."""

    step: Any
    summary: Moments | Medians | None = None
    gaps: Gaps | None = None

    def follow(self, flow: Flow, call: Call, stored: Stored = None) -> tuple[NumberImputer, Flow]:
        numbers = flow.apply(to_numbers)
        new, is_refitted = (self, False) if call.is_still else self._update(flow, numbers, call)
        old, step = self.step, new.step
        source = flow if gives_frames(old) else numbers
        output = source.apply(partial(_fill_numbers, old), partial(_fill_numbers, step))
        if step is old:
            return new, output
        moved = _map_columns(old, step, flow.columns) if is_refitted else None
        if moved is not None or new.gaps is None:
            return new, output._replace(edited=None, columns=moved)
        is_filled_anew = new.gaps.is_missing[:, old.statistics_ != step.statistics_].any(axis=1)
        if call.added:
            is_filled_anew &= new.gaps.serials < call.added.serials[0]
        edited = call.unite(flow.edited, new.gaps.serials[is_filled_anew])
        if stored and edited is not None and len(edited) and not (flow.is_edited or is_refitted):
            # The features held have these rows' numbers, and are far quicker to read than raw rows.
            rows, is_missing = call.select(edited), new.gaps.is_missing[is_filled_anew]
            X = np.where(is_missing, np.nan, to_dense(stored(rows))[:, : is_missing.shape[1]])
            numbers.before[rows] = numbers.after[rows] = X.astype(new.gaps.dtype, copy=False)
        return new, output._replace(edited=edited)

    def _update(self, flow: Flow, numbers: Flow, call: Call) -> tuple[NumberImputer, bool]:
        """Also say whether the step was fitted again, and so may have other columns."""
        old, summary, gaps = self.step, None, self.gaps
        if self.summary and gaps and not flow.is_edited:
            summary, gaps = self.summary, gaps.update(numbers, call)
            for X, sign in numbers.list_changes(call):
                summary = summary.update(X, sign)
        if not (summary and gaps and summary.is_exact):
            X = numbers.after[call.held]
            if not isinstance(X, np.ndarray):
                return NumberImputer(_fit_again(old, flow.after[call.held])), True
            summary = (Moments if old.strategy == "mean" else Medians).measure(X)
            gaps = Gaps.find(call.held.serials, X)
        fill = summary.mean if isinstance(summary, Moments) else summary.values
        has_gaps = np.asarray(gaps.is_missing.any(axis=0))
        if flow.columns or not _has_same_columns(old, ~np.isnan(fill), has_gaps):
            return NumberImputer(_fit_again(old, flow.after[call.held]), summary, gaps), True
        step = evolve(old, statistics_=fill) if (fill != old.statistics_).any() else old
        return NumberImputer(step, summary, gaps), False


def _fill_numbers(step: Any, X: Data) -> Table:
    if not isinstance(X, np.ndarray) or gives_frames(step):
        return step.transform(to_native(X))
    fill, missing = step.statistics_, np.isnan(X)
    filled = np.where(missing, fill.astype(X.dtype), X) if missing.any() else X
    if np.isnan(fill).any():
        filled = filled[:, ~np.isnan(fill)]
    if step.add_indicator:
        return np.hstack([filled, missing[:, step.indicator_.features_]])
    return filled


@dataclass(frozen=True)
class ValueImputer:
    """For the most frequent value, or a constant."""

    step: Any
    #: How many rows have each value in each column. The key None is for missing, and with a
    #: constant, True is for all the rest.
    counts: list[Counter[Any]] | None = None

    def follow(self, flow: Flow, call: Call) -> tuple[ValueImputer, Flow]:
        old = step = self.step
        if call.is_still:
            return self, flow.apply(partial(_fill_values, old))
        counts = None if flow.is_new else self.counts
        if counts is None:
            counts = list(map(self._count, split_columns(flow.after[call.held])))
        else:
            for data, sign in flow.list_changes(call):
                pairs = zip(counts, map(self._count, split_columns(data)), strict=True)
                counts = [total + part if sign > 0 else total - part for total, part in pairs]
        missing = np.array([one[None] for one in counts])
        if flow.columns or not counts or not self._is_current(counts, call.held.size, missing):
            step = _fit_again(old, flow.after[call.held])
        new = ValueImputer(step, counts or None)
        output = flow.apply(partial(_fill_values, old), partial(_fill_values, step))
        if step is old:
            return new, output
        moved = _map_columns(old, step, flow.columns)
        if moved or not counts or ((old.statistics_ != step.statistics_) & (missing > 0)).any():
            return new, output._replace(edited=None, columns=moved)
        return new, output

    def _count(self, column: Column) -> Counter[Any]:
        codes, found = columns.factorize(column)
        counts: Counter[Any] = Counter()
        # scikit-learn takes a null for a value like any other, unless it is written as the marker.
        values, marker = [column.type.missing_value, *found], self.step.missing_values
        for value, count in zip(values, np.bincount(codes + 1).tolist(), strict=False):
            kind, wanted = columns.identify_missing(value), columns.identify_missing(marker)
            is_missing = (
                kind == wanted or wanted == "NA" if kind else not wanted and value == marker
            )
            key = True if self.step.strategy == "constant" else (kind,) if kind else value
            counts[None if is_missing else key] += count
        return +counts

    def _is_current(self, counts: list[Counter[Any]], n_rows: int, missing: Array) -> bool:
        if not _has_same_columns(self.step, n_rows - missing, missing):
            return False
        if self.step.strategy == "constant":
            return True
        for fill, counted in zip(self.step.statistics_.tolist(), counts, strict=True):
            top = [pair for pair in counted.most_common(3) if pair[0] is not None]
            if top and (top[0][0] != fill or top[0][1] in (count for _, count in top[1:])):
                return False  # scikit-learn settles a tie
        return True


def _fill_values(step: Any, data: Data) -> Data:
    """Text stays in Arrow, where an encoder reads it far quicker."""
    is_plain = isinstance(data, Raw) and data.form.kind in ("frame", "table")
    if is_plain and not (step.add_indicator or gives_frames(step)):
        marker = columns.identify_missing(step.missing_values)
        pairs = list(zip(data.columns(), step.statistics_, strict=True))
        if all(
            columns.is_text(kind.arrow)
            and isinstance(fill, str)
            and marker == columns.identify_missing(kind.missing_value)
            for (_, kind), fill in pairs
        ):
            text = ColumnType(pa.large_string(), "object", "object")
            filled = [Column(column.values.fill_null(fill), text) for column, fill in pairs]
            form = Form("table", "numpy", {}, shape=(len(filled),))
            return Raw.of(form, {str(place): one for place, one in enumerate(filled)})
    return step.transform(to_native(data))


def _fit_again(old: Any, held: Data) -> Any:
    return clone(old).fit(to_native(held))


def _find_empty(step: Any) -> Array:
    fill = step.statistics_
    if fill.dtype.kind == "f":
        return np.isnan(fill)
    return np.array([columns.identify_missing(one) == "nan" for one in fill.tolist()])


def _has_same_columns(step: Any, present: Array, missing: Array) -> bool:
    """Whether a fresh fit would leave out the same empty columns, and add the same indicators."""
    if step.add_indicator and not np.array_equal(step.indicator_.features_, missing.nonzero()[0]):
        return False
    return bool(present.all() and not _find_empty(step).any())


def _map_columns(old: Any, new: Any, inputs: ColumnMap | None) -> ColumnMap | None:
    """Give None if the output has the same columns."""

    def list_outputs(step: Any, names: Array) -> list[tuple[int, bool]]:
        indicated = names[step.indicator_.features_].tolist() if step.add_indicator else []
        filled = names[~_find_empty(step)].tolist()
        return [(name, False) for name in filled] + [(name, True) for name in indicated]

    places = np.arange(old.n_features_in_)
    before = list_outputs(old, places)
    after = list_outputs(new, places if inputs is None else inputs.source)
    if inputs is None and before == after:
        return None
    if inputs is not None and len(before) == len(places) and len(after) == len(inputs.source):
        return inputs
    return ColumnMap.match_names(before, after)
