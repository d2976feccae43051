"""Tells from a transformer's input alone when a fresh fit would be likely to differ from it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from cfsm_sklearn._pipeline.following.flow import Call, Data, Flow, columns_of, native, rows_of
from cfsm_sklearn._pipeline.raw import columns
from cfsm_sklearn._pipeline.raw.columns import Column
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._typing import Array, Table

#: How far a column's mean, deviation or range may move, as a share of its deviation or its range.
TOLERANCE = 0.05
#: A sparse column counts on its own once this many rows have gained or lost it.
MIN_ENTRIES = 10


class Baseline(NamedTuple):
    """The numeric columns when the transformer was fitted, and now."""

    #: The sums are taken around this, lest they cancel.
    origin: Array
    #: The count, the sum, the sum of squares, and the count of non-zeros or of missing values.
    fitted: Array
    now: Array
    #: The least and greatest values at the fit. Single precision keeps no row's exact value.
    ends: Array
    #: How many rows have come or gone since.
    n_changed: int = 0

    @classmethod
    def of(cls, data: Data, encodes: bool) -> Baseline:
        return cls._of_parts([_split(data, encodes)[0]])

    @classmethod
    def before(cls, flow: Flow, call: Call, encodes: bool) -> Baseline:
        """Of the rows held before this call."""
        parts = [] if flow.removed is None else [flow.removed()]
        if n_stay := call.n_held - call.n_added:
            parts.append(rows_of(flow.held(), np.arange(n_stay)))
        return cls._of_parts([_split(part, encodes)[0] for part in parts])

    @classmethod
    def _of_parts(cls, parts: list[Table]) -> Baseline:
        ends = _ends(np.vstack([_ends(part) for part in parts]))
        origin = np.nan_to_num(ends.mean(axis=0, dtype=float))
        sums = sum(_sums(part, origin) for part in parts)
        return cls(origin, np.asarray(sums), np.asarray(sums), ends)

    def after(self, flow: Flow, call: Call, encodes: bool) -> Baseline | None:
        """With this call's rows counted, or None if they make the transformer stale."""
        now, is_sparse, n_changed = self.now, False, self.n_changed
        slack = TOLERANCE * (self.ends[1] - self.ends[0])
        for data, sign in flow.signed():
            X, levels = _split(data, encodes)
            if X.shape[1] != len(self.origin):
                return None
            if levels and _changes_levels(levels, _split(flow.held(), encodes)[1], sign, call):
                return None
            low, high = (_ends(X) - self.ends) * [[-1], [1]]  # how far beyond each end
            if sign > 0 and (np.fmax(low, high) > slack).any():
                return None
            if sign < 0 and (np.fmax(low, high) > -slack).any():
                ends = _ends(_split(flow.held(), encodes)[0])
                if (abs(ends - self.ends) > slack).any():
                    return None
            now, is_sparse = now + sign * _sums(X, self.origin), sparse.issparse(X)
            n_changed += X.shape[0]
        if _has_moved(self.fitted, now, is_sparse):
            return None
        return self._replace(now=now, n_changed=n_changed)

    def has_turned_over(self, call: Call) -> bool:
        return self.n_changed > TOLERANCE * call.n_held


def _split(data: Data, encodes: bool) -> tuple[Table, list[Column]]:
    """The columns that are quantities, and those whose every distinct value may matter."""
    if not (isinstance(data, Raw) and data.form.has_columns):
        X = native(data)
        if sparse.issparse(X):
            return sparse.csr_array(X, dtype=np.float64), []
        if isinstance(X, np.ndarray) and X.dtype.kind in "biufmM" and not (encodes and X.ndim == 2):
            return X.reshape(len(X), -1).astype(np.float64), []
    parts, quantities, levels = columns_of(data), [], []
    for column in parts:
        values, arrow = column.values, column.type.arrow
        if pa.types.is_timestamp(arrow) or pa.types.is_duration(arrow):
            values = values.cast(pa.int64())
        is_number = columns.is_number(values.type) or pa.types.is_decimal(arrow)
        if is_number and not encodes and column.type.container != "category":
            quantities.append(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
        elif not pa.types.is_nested(arrow):
            levels.append(column)
    return np.array(quantities).reshape(len(quantities), len(parts[0].values)).T, levels


def _changes_levels(changed: list[Column], held: list[Column], sign: int, call: Call) -> bool:
    """Whether a value has come for the first time, or has left with its last row."""
    for some, (values, kind) in zip(changed, held, strict=False):
        others = values[: call.n_held - call.n_added] if sign > 0 else values
        if some.type.arrow != kind.arrow:
            return True
        distinct = pc.unique(some.values)
        if len(pc.unique(others.filter(pc.is_in(others, distinct)))) < len(distinct):
            return True
    return len(changed) != len(held)


def _ends(X: Table) -> Array:
    if sparse.issparse(X):
        return np.zeros((2, X.shape[1]), np.float32)
    with np.errstate(over="ignore"):
        return np.array([np.fmin.reduce(X, axis=0), np.fmax.reduce(X, axis=0)], np.float32)


def _sums(X: Table, origin: Array) -> Array:
    if sparse.issparse(X):
        data, width = np.nan_to_num(X.data), X.shape[1]
        sums = [np.bincount(X.indices, part, width) for part in (data, data**2, data != 0)]
        return np.array([np.full(width, X.shape[0]), *sums])
    missing = ~np.isfinite(X)
    centred = np.where(missing, 0, X - origin)
    return np.array([(~missing).sum(0), centred.sum(0), (centred**2).sum(0), missing.sum(0)])


def _has_moved(fitted: Array, now: Array, is_sparse: bool) -> bool:
    (mean, variance), (new_mean, new_variance) = (_moments(sums) for sums in (fitted, now))
    shift, few, many = (
        (new_mean - mean) ** 2,
        np.fmin(fitted[3], now[3]),
        np.fmax(fitted[3], now[3]),
    )
    if is_sparse:  # most columns have too few entries to be judged alone
        shift, variance, new_variance = shift.sum(), variance.sum(), new_variance.sum()
        pattern = (many - few >= MIN_ENTRIES) & (many > 2 * few)
    else:
        pattern = (few == 0) & (many > 0)
    spread = abs(np.sqrt(new_variance) - np.sqrt(variance)) > TOLERANCE * np.sqrt(variance)
    return bool(pattern.any() or np.any(spread | (shift > TOLERANCE**2 * variance)))


def _moments(sums: Array) -> tuple[Array, Array]:
    mean, square = sums[1:3] / np.maximum(sums[0], 1)
    return mean, np.maximum(square - mean**2, 0)
