"""Scalers, which multiply each column by one number and add another.

Right before a linear model, that is a change of variables: the rows are held unscaled, the model is
told the new numbers, and no row is touched. Anywhere else, new numbers change every row.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._pipeline.following.data import Data, gives_frames, to_native, to_numbers
from cfsm_sklearn._pipeline.following.flow import Call, Flow
from cfsm_sklearn._pipeline.following.moments import Extremes, Moments
from cfsm_sklearn._training.rewriting import ColumnMap, Scaling
from cfsm_sklearn._typing import Table

_SUMMARIES: dict[type, Any] = {
    StandardScaler: Moments,
    MinMaxScaler: Extremes,
    MaxAbsScaler: Extremes,
    RobustScaler: None,
}
_EPSILON = np.finfo(np.float64).eps


def is_scaler(step: Any) -> bool:
    return type(step) in _SUMMARIES and not getattr(step, "clip", False)


@dataclass(frozen=True)
class Scaler:
    step: Any
    #: Whether the model applies the scaling.
    defers: bool
    summary: Moments | Extremes | None = None

    def follow(self, flow: Flow, call: Call) -> tuple[Scaler, Flow]:
        numbers = flow.apply(to_numbers)
        new = self if call.is_still else self._update(flow, numbers, call)
        scaling = read_scaling(new.step)
        if self.defers:
            return new, numbers._replace(scaling=scaling)
        source = flow if gives_frames(self.step) else numbers
        output = source.apply(partial(_scale, self.step), partial(_scale, new.step))
        old = read_scaling(self.step)
        if flow.columns is None and np.array_equal(old, scaling):
            return new, output
        columns = flow.columns or ColumnMap.keep(len(old.scale))
        return new, output._replace(edited=None, columns=columns.rescale(old, scaling))

    def _update(self, flow: Flow, numbers: Flow, call: Call) -> Scaler:
        summary = None if flow.is_new else self.summary
        for X, sign in numbers.list_changes(call) if summary else ():
            summary = summary.update(X, sign) if summary and isinstance(X, np.ndarray) else None
        if summary and summary.is_exact:
            return evolve(self, step=_advance(self.step, summary, call), summary=summary)
        X, kind = numbers.after[call.held], _SUMMARIES[type(self.step)]
        summary = kind.measure(X) if kind and isinstance(X, np.ndarray) else None
        has_same_columns = flow.columns is None or flow.columns.is_identity(
            self.step.n_features_in_
        )
        if isinstance(summary, Moments) and has_same_columns:
            return evolve(self, step=_advance(self.step, summary, call), summary=summary)
        step = clone(self.step).fit(to_native(flow.after[call.held]))
        return evolve(self, step=step, summary=summary)


def read_scaling(step: Any) -> Scaling:
    """Read off what a fitted scaler does. A column with no values is left as it is."""
    if isinstance(step, MinMaxScaler):
        scale, shift = step.scale_, step.min_
    else:
        scale = np.ones(step.n_features_in_) if step.scale_ is None else 1 / step.scale_
        centre = getattr(step, "center_", None)
        if getattr(step, "with_mean", False):
            centre = step.mean_
        shift = np.zeros(len(scale)) if centre is None else -centre * scale
    is_known = np.isfinite(scale + shift)
    return Scaling(
        np.where(is_known, scale, np.float64(1)), np.where(is_known, shift, np.float64(0))
    )


def _advance(old: Any, summary: Moments | Extremes, call: Call) -> Any:
    """Copy a fitted scaler, with what a fit on the rows of ``summary`` would learn."""
    step = evolve(old)
    if isinstance(summary, Extremes):
        step.n_samples_seen_ = call.held.size
        return step
    count, mean, variance = summary.n_values, summary.mean, np.maximum(summary.variance, 0)
    step.n_samples_seen_ = count[0] if count.min() == count.max() else count
    if step.mean_ is not None:
        step.mean_ = mean
    if step.with_std:
        # scikit-learn's test for a constant column.
        is_constant = variance <= count * _EPSILON * variance + (count * mean * _EPSILON) ** 2
        step.var_, step.scale_ = variance, np.where(is_constant, 1, np.sqrt(variance))
    return step


def _scale(step: Any, X: Data) -> Table:
    if type(step) is not StandardScaler or not isinstance(X, np.ndarray) or gives_frames(step):
        return step.transform(to_native(X))
    if step.with_mean:
        X = X - step.mean_.astype(X.dtype)
    return X / step.scale_.astype(X.dtype) if step.with_std else X
