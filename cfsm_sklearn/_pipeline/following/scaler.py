"""``StandardScaler``.

On many rows, the mean and the scale in use may lag behind the true ones for as long as that cannot
matter, so that most calls leave the held features alone. They are rounded to a grid. An exact
statistic that lagged would give a removed row away, as its total less that of the rows held.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import clone

from cfsm_sklearn._estimators.last_step import ColumnMap
from cfsm_sklearn._pipeline.following.flow import (
    Call,
    Data,
    Flow,
    Lazy,
    dense,
    gives_frames,
    joined,
    native,
    numbers,
    same_columns,
)
from cfsm_sklearn._typing import Array, Plain, Table

#: The grid has this many scales to a doubling, so that a variance is at most 1.1% off.
SCALES = 64
#: And at least this many means to a standard deviation.
MEANS = 16
#: However little it matters, a variance lags by at most this share, and a mean by this many
#: standard deviations.
MAX_LAG, MAX_SHIFT = 0.2, 0.2
#: Values are summed as whole multiples of one standard deviation over this.
_QUANTA = 4096
_EPSILON = np.finfo(np.float64).eps


class Moments(NamedTuple):
    """Sums of whole numbers. They are exact, so a row that is subtracted leaves no trace."""

    mean: Array
    #: The standard deviation, or 0 for a constant column.
    deviation: Array
    #: The count, the sum and the sum of squares of each column's standardised values.
    sums: Array

    def after(self, X: Array, sign: int) -> Moments:
        centred, is_constant = X - self.mean, self.deviation == 0
        whole = np.rint(centred * (_QUANTA / np.where(is_constant, 1, self.deviation)))
        whole[:, is_constant] = np.sign(centred[:, is_constant])
        missing = np.isnan(whole)
        whole[missing] = 0
        with np.errstate(over="ignore"):
            sums = [len(X) - missing.sum(0), whole.sum(0), np.einsum("ij,ij->j", whole, whole)]
        return self._replace(sums=self.sums + sign * np.array(sums))

    def lag(self) -> float:
        """The largest share by which a variance in use is off, or inf if a mean is too far off."""
        varies = self.deviation > 0
        count, total, squares = self.sums[:, varies]
        if self.sums[2, ~varies].any() or not self.sums[0].all() or (squares >= 2**52).any():
            return np.inf
        shift = total / count / _QUANTA
        variance = np.maximum(squares / count / _QUANTA**2 - shift**2, _EPSILON)
        if (abs(shift) > MAX_SHIFT).any():
            return np.inf
        return float(np.maximum(variance, 1 / variance).max(initial=1) - 1)


def _rounded(mean: Array, deviation: Array) -> tuple[Array, Array]:
    varies = deviation > 0
    exponent = np.rint(np.log2(np.where(varies, deviation, 1)) * SCALES) / SCALES
    step = 2 ** np.floor(exponent) / MEANS
    return np.where(varies, np.rint(mean / step) * step, mean), np.where(varies, 2**exponent, 0)


def _exact(X: Array) -> tuple[Array, Array, Array]:
    """The count, mean and deviation of each column, with scikit-learn's test for a constant one."""
    missing = np.isnan(X)
    count, has_missing = len(X) - missing.sum(axis=0), missing.any()
    with np.errstate(invalid="ignore"):  # a column may have no values
        mean = (np.where(missing, 0, X) if has_missing else X).sum(axis=0, dtype=float) / count
        centred = np.where(missing, 0, X - mean) if has_missing else X - mean
        variance = np.einsum("ij,ij->j", centred, centred) / count - (centred.sum(0) / count) ** 2
        is_constant = variance <= count * _EPSILON * variance + (count * mean * _EPSILON) ** 2
    return count, mean, np.sqrt(np.where(is_constant, 0, variance))


@dataclass(frozen=True)
class Scaler:
    step: Any
    #: Whether its output goes straight to the model.
    may_round: bool
    #: None while the statistics are exact.
    moments: Moments | None

    @classmethod
    def of(cls, step: Any, may_round: bool, summary: Plain | None) -> Scaler:
        return cls(step, may_round, Moments(**summary) if summary else None)

    def summaries(self) -> list[Plain | None]:
        return [self.moments and self.moments._asdict()]

    def follow(self, flow: Flow, call: Call, previous: Lazy[Table] | None) -> tuple[Scaler, Flow]:
        rounds, inputs = self.may_round and call.may_round, flow.through(numbers)
        if flow.is_still:
            return self, self._output(flow, inputs, None)
        moments = self.moments if rounds and flow.remap is None else None
        for X, sign in inputs.signed() if moments else ():
            moments = moments and moments.after(dense(X), sign)
        if moments and (lag := moments.lag()) <= min(call.slack, MAX_LAG):
            call.lags.append(lag)
            new = replace(self, step=_seeing(self.step, moments.sums[0]), moments=moments)
            return new, new._output(flow, inputs, None)

        if rounds:
            call.lags.append(2 ** (1 / SCALES) - 1)
        return self._changed(flow, inputs, rounds, previous)

    def _changed(
        self, flow: Flow, inputs: Flow, rounds: bool, previous: Lazy[Table] | None
    ) -> tuple[Scaler, Flow]:
        if flow.is_costly and flow.remap is None and previous is not None:
            recovered = Lazy(lambda: joined(self._unscaled(previous()), inputs.added))
            new = self._learnt(flow._replace(held=recovered), recovered(), rounds)
            # Values that were scaled beside an outlier have lost digits.
            if (_scale(new.step) > _scale(self.step) / 4).all():
                inputs = inputs._replace(held=recovered)
                return new, new._output(flow, inputs, self._remap(new.step, None))
        new = self._learnt(flow, inputs.held(), rounds)
        return new, new._output(flow, inputs, self._remap(new.step, flow.remap))

    def _learnt(self, flow: Flow, X: Table, rounds: bool) -> Scaler:
        step = self.step
        if sparse.issparse(X) or (flow.remap and not flow.remap.keeps_places(step.n_features_in_)):
            step = clone(step).fit(native(flow.held()))
        if sparse.issparse(X) or step.mean_ is None:
            return replace(self, step=step, moments=None)
        (count, mean, deviation), moments = _exact(X), None
        if rounds:
            mean, deviation = _rounded(mean, deviation)
            moments = Moments(mean, deviation, np.zeros((3, len(mean)))).after(X, 1)
        step = _seeing(step, count)
        step.mean_ = mean
        if step.with_std:
            step.var_, step.scale_ = deviation**2, np.where(deviation == 0, 1, deviation)
        return replace(self, step=step, moments=moments)

    def _output(self, flow: Flow, inputs: Flow, remap: ColumnMap | None) -> Flow:
        if gives_frames(self.step):
            return flow.through(lambda data: self.step.transform(native(data)), remap)
        return inputs.through(self._scaled, remap)

    def _scaled(self, X: Data) -> Table:
        if sparse.issparse(X):
            return self.step.transform(X, copy=True)
        return (X - _mean(self.step).astype(X.dtype)) / _scale(self.step).astype(X.dtype)

    def _unscaled(self, X: Table) -> Table:
        if sparse.issparse(X) and not self.step.with_mean:
            return self.step.inverse_transform(X, copy=True)
        return (dense(X) * _scale(self.step) + _mean(self.step)).astype(X.dtype)

    def _remap(self, new: Any, inputs: ColumnMap | None) -> ColumnMap | None:
        old_mean, old_scale, mean, scale = (f(s) for s in (self.step, new) for f in (_mean, _scale))
        if inputs is None and (old_mean == mean).all() and (old_scale == scale).all():
            return None
        source, factor, shift = inputs or same_columns(len(mean))
        source = np.where(source < len(old_mean), source, -1)
        shift = (factor * old_mean[source] + shift - mean) / scale
        return ColumnMap(source, factor * old_scale[source] / scale, shift)


def _mean(step: Any) -> Array:
    return step.mean_ if step.with_mean else np.zeros(step.n_features_in_)


def _scale(step: Any) -> Array:
    return step.scale_ if step.with_std else np.ones(step.n_features_in_)


def _seeing(step: Any, count: Array) -> Any:
    step, count = copy.copy(step), count.astype(np.int64)
    step.n_samples_seen_ = count[0] if count.min() == count.max() else count
    return step
