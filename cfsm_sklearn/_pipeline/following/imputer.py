"""``SimpleImputer``.

On many rows, a mean or a median is rounded to a grid and may lag by about a step, as a scaler's
statistics may. The middle half of the values sets the step, so no outlier makes it coarse.
"""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.base import clone

from cfsm_sklearn._estimators.last_step import ColumnMap
from cfsm_sklearn._pipeline.following.flow import (
    Call,
    Data,
    Flow,
    Lazy,
    by_name,
    columns_of,
    gives_frames,
    native,
    numbers,
    same_columns,
)
from cfsm_sklearn._pipeline.raw import columns
from cfsm_sklearn._pipeline.raw.columns import Column, ColumnType
from cfsm_sklearn._pipeline.raw.form import Form, Raw
from cfsm_sklearn._typing import Array, Plain, Table

#: The middle half of a column's values spans at least this many steps of a new grid. The histogram
#: reaches as far to each side, and the grid is made again once it shows a quarter fewer.
STEPS = 128
#: Values are summed as whole multiples of one step over this.
_QUANTA = 256
#: Beyond this many of those, a value may cost the sum its last digits.
_FAR = 2**28


class Centre(NamedTuple):
    """Each column's fill value, and exact counts from which it can be moved without a pass."""

    fill: Array
    #: The grid: a point near the median, and the step. That is 0 where the fill value is exact.
    origin: Array
    step: Array
    #: How many values are nearest to each point. The first and last also count those beyond, and
    #: with no step, all that are below and above the origin.
    histogram: Array
    missing: Array
    #: The sum of the values less the origin, in quanta. NaN if it has to be taken again.
    total: Array

    @classmethod
    def of(cls, X: Array, strategy: str, rounds: bool) -> Centre:
        (fill, origin), step = np.full((2, X.shape[1]), np.nan), np.zeros(X.shape[1])
        for position, column in enumerate(X.T):
            values = np.sort(column)  # NaN comes last
            if not (count := int(np.searchsorted(values, np.nan))):
                continue
            median = values[(count - 1) // 2 : count // 2 + 1].mean(dtype=float)
            both = np.array(
                [median if strategy == "median" else values[:count].mean(dtype=float), median]
            )
            spread = float(values[3 * count // 4]) - float(values[count // 4])
            if rounds and spread > 0:
                step[position] = 2 ** np.floor(np.log2(spread / STEPS))
                both = np.rint(both / step[position]) * step[position]
            fill[position], origin[position] = both
        return cls(fill, origin, step, *_counted(X, origin, step)[:3])

    @property
    def present(self) -> Array:
        return self.histogram.sum(axis=1)

    def after(self, X: Array, sign: int) -> Centre:
        histogram, missing, total, is_far = _counted(X, self.origin, self.step)
        return self._replace(
            histogram=self.histogram + sign * histogram,
            missing=self.missing + sign * missing,
            total=np.where(is_far, np.nan, self.total + sign * total),
        )

    def moved(self, strategy: str) -> tuple[Centre, Array]:
        """With each fill value brought up to date, and the columns for which that takes a pass."""
        below = self.histogram.cumsum(axis=1)
        count, has_grid = below[:, -1], self.step > 0
        ranks = np.array([count // 4, (count - 1) // 2, count // 2, 3 * count // 4])
        lower, left, right, upper = (below <= ranks[:, :, None]).sum(axis=2) - STEPS
        if strategy == "median":
            target, is_known = (left + right) / 2, (left > -STEPS) & (right < STEPS)
        else:
            target = self.total / np.maximum(count, 1) / _QUANTA
            is_known = has_grid & np.isfinite(target)
        is_known &= (count > 0) & ~np.isnan(self.fill)
        is_known &= ~has_grid | (4 * (upper - lower) >= 3 * STEPS)
        lags = is_known & (abs(self.origin + target * self.step - self.fill) > self.step)
        fill = np.where(lags, self.origin + np.rint(target) * self.step, self.fill)
        return self._replace(fill=fill), ~is_known


def _counted(X: Array, origin: Array, step: Array) -> tuple[Array, Array, Array, Array]:
    """The histogram, missing values and total of these rows, and which columns have a far value."""
    missing, width = np.isnan(X), 2 * STEPS + 1
    with np.errstate(over="ignore"):
        offset = np.where(missing, 0, X - np.nan_to_num(origin))
        steps = offset / np.where(step > 0, step, np.inf)
        whole = np.rint(steps * _QUANTA)
    steps[:, step == 0] = np.sign(offset[:, step == 0]) * STEPS
    cells = (
        np.rint(steps.clip(-STEPS, STEPS)).astype(np.intp) + STEPS + width * np.arange(len(step))
    )
    histogram = np.bincount(cells.ravel("K"), minlength=width * len(step)).reshape(-1, width)
    histogram[:, STEPS] -= (n_missing := missing.sum(axis=0))
    return histogram, n_missing, whole.sum(axis=0), abs(whole).max(axis=0) > _FAR


@dataclass(frozen=True)
class NumberImputer:
    """For the mean or the median, where NaN is missing."""

    step: Any
    #: Whether its output goes to the model through nothing but scalers.
    may_round: bool
    centre: Centre | None

    @classmethod
    def of(cls, step: Any, may_round: bool, summary: Plain | None) -> NumberImputer:
        return cls(step, may_round, Centre(**summary) if summary else None)

    def summaries(self) -> list[Plain | None]:
        return [self.centre and self.centre._asdict()]

    def follow(
        self, flow: Flow, call: Call, previous: Lazy[Table] | None
    ) -> tuple[NumberImputer, Flow]:
        old, rounds, inputs = self.step, self.may_round and call.may_round, flow.through(numbers)
        if flow.is_still:
            return self, self._output(flow, inputs, None)
        centre = self.centre if flow.remap is None else None
        for X, sign in inputs.signed() if centre else ():
            centre = centre and (None if sparse.issparse(X) else centre.after(X, sign))
        if centre is not None:
            centre, stale = centre.moved(old.strategy)
            stale |= (centre.step > 0) & (not rounds)
            if stale.any():
                again = Centre.of(inputs.held()[:, stale], old.strategy, rounds)
                centre = Centre(*(part.copy() for part in centre))
                for part, fresh in zip(centre, again, strict=True):
                    part[stale] = fresh
        elif not sparse.issparse(inputs.held()):
            centre = Centre.of(inputs.held(), old.strategy, rounds)

        if centre and flow.remap is None and _has_same_columns(old, centre.present, centre.missing):
            step = copy.copy(old)
        else:
            step = _learnt(old, flow.held())
        if centre is not None:
            step.statistics_ = np.where(centre.present > 0, centre.fill, step.statistics_)
        remap = _remap(old, step, flow.remap, centre.missing > 0 if centre else True)
        new = replace(self, step=step, centre=centre)
        removed = self._output(flow, inputs, None).removed  # as later steps counted them
        return new, new._output(flow, inputs, remap)._replace(removed=removed)

    def _output(self, flow: Flow, inputs: Flow, remap: ColumnMap | None) -> Flow:
        if gives_frames(self.step):
            return flow.through(lambda data: self.step.transform(native(data)), remap)
        return inputs.through(self._filled, remap)

    def _filled(self, X: Table) -> Table:
        if sparse.issparse(X):
            return self.step.transform(X.copy())
        fill, missing = self.step.statistics_, np.isnan(X)
        filled = np.where(missing, fill.astype(X.dtype), X) if missing.any() else X
        filled = filled[:, ~np.isnan(fill)] if np.isnan(fill).any() else filled
        if self.step.add_indicator:
            return np.hstack([filled, missing[:, self.step.indicator_.features_]])
        return filled


@dataclass(frozen=True)
class ValueImputer:
    """For the most frequent value, or a constant."""

    step: Any
    #: How many rows have each value in each column. The key None is for missing, and with a
    #: constant, True is for all the rest.
    counts: list[Counter[Any]] | None

    @classmethod
    def of(cls, step: Any, summary: Plain | None) -> ValueImputer:
        pairs = zip(summary["values"], summary["counts"], strict=True) if summary else ()
        return cls(step, [Counter(dict(zip(*pair, strict=True))) for pair in pairs] or None)

    def summaries(self) -> list[Plain | None]:
        if self.counts is None:
            return [None]
        counts = [list(one.values()) for one in self.counts]
        return [{"values": [list(one) for one in self.counts], "counts": counts}]

    def follow(
        self, flow: Flow, call: Call, previous: Lazy[Table] | None
    ) -> tuple[ValueImputer, Flow]:
        old = step = self.step
        if flow.is_still:
            return self, flow.through(self._filled)
        counts = self.counts if flow.remap is None else None
        if counts is None:
            counts = list(map(self._counted, columns_of(flow.held())))
        else:
            for data, sign in flow.signed():
                pairs = zip(counts, map(self._counted, columns_of(data)), strict=True)
                counts = [total + part if sign > 0 else total - part for total, part in pairs]
        missing = np.array([one[None] for one in counts])
        if flow.remap or not counts or not self._is_current(counts, call.n_held - missing, missing):
            step = _learnt(old, flow.held())
        new = ValueImputer(step, counts or None)
        remap = (
            None if step is old else _remap(old, step, flow.remap, missing > 0 if counts else True)
        )
        removed = flow.through(self._filled).removed  # as later steps counted them
        return new, flow.through(new._filled, remap)._replace(removed=removed)

    def _counted(self, column: Column) -> Counter[Any]:
        codes, found = columns.factorized(column)
        counts: Counter[Any] = Counter()
        # scikit-learn takes a null for a value like any other, unless it is written as the marker.
        values, marker = [column.type.missing_value, *found], self.step.missing_values
        for value, count in zip(values, np.bincount(codes + 1).tolist(), strict=False):
            kind, wanted = columns.missing_kind(value), columns.missing_kind(marker)
            is_missing = (
                kind == wanted or wanted == "NA" if kind else not wanted and value == marker
            )
            key = True if self.step.strategy == "constant" else (kind,) if kind else value
            counts[None if is_missing else key] += count
        return +counts

    def _is_current(self, counts: list[Counter[Any]], present: Array, missing: Array) -> bool:
        if not _has_same_columns(self.step, present, missing):
            return False
        if self.step.strategy == "constant":
            return True
        for fill, counted in zip(self.step.statistics_.tolist(), counts, strict=True):
            top = [pair for pair in counted.most_common(3) if pair[0] is not None]
            if top and (top[0][0] != fill or top[0][1] in (count for _, count in top[1:])):
                return False  # scikit-learn settles a tie
        return True

    def _filled(self, data: Data) -> Data:
        """Text stays in Arrow, where an encoder reads it far quicker."""
        step = self.step
        is_plain = isinstance(data, Raw) and data.form.kind in ("frame", "table")
        if is_plain and not (step.add_indicator or gives_frames(step)):
            marker = columns.missing_kind(step.missing_values)
            pairs = list(zip(data.columns(), step.statistics_, strict=True))
            if all(
                columns.is_text(kind.arrow)
                and isinstance(fill, str)
                and marker == columns.missing_kind(kind.missing_value)
                for (_, kind), fill in pairs
            ):
                text = ColumnType(pa.large_string(), "object", "object")
                filled = [Column(column.values.fill_null(fill), text) for column, fill in pairs]
                form = Form("table", "numpy", {}, shape=(len(filled),))
                return Raw.of(form, {str(place): one for place, one in enumerate(filled)})
        return step.transform(native(data))


def _learnt(old: Any, held: Data) -> Any:
    """scikit-learn's own fit, which must leave the rows as they are."""
    return clone(old).set_params(copy=True).fit(native(held)).set_params(copy=old.copy)


def _is_empty(step: Any) -> Array:
    return np.array([columns.missing_kind(fill) == "nan" for fill in step.statistics_.tolist()])


def _has_same_columns(step: Any, present: Array, missing: Array) -> bool:
    """Whether a fresh fit would leave out the same empty columns, and add the same indicators."""
    if step.add_indicator and not np.array_equal(step.indicator_.features_, missing.nonzero()[0]):
        return False
    return bool(present.all() and not _is_empty(step).any())


def _remap(old: Any, new: Any, inputs: ColumnMap | None, has_missing: Any) -> ColumnMap | None:
    """None if no held row's output changes."""

    def outputs(step: Any) -> list[int]:
        indicated = step.indicator_.features_ if step.add_indicator else ()
        return [*np.flatnonzero(~_is_empty(step)), *(-1 - column for column in indicated)]

    before, after = outputs(old), outputs(new)
    if before != after:
        return by_name(before, after)
    if inputs is None and not ((old.statistics_ != new.statistics_) & has_missing).any():
        return None
    return inputs if inputs and len(inputs.source) == len(after) else same_columns(len(after))
