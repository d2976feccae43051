"""Find out whether a user's step mixes rows, as ``X - X.mean()`` or ``X.fillna(X.median())`` does.

Nothing declares that, so a few rows are transformed together, and then each alone. They are those
most likely to show it: with a missing, a least or a greatest value, and some evenly spaced ones.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from cfsm_sklearn._encodings import name_rows
from cfsm_sklearn._pipeline.following.data import Data, take_rows, to_dense, to_native
from cfsm_sklearn._pipeline.following.flow import Call, Flow, Selection
from cfsm_sklearn._pipeline.raw import columns
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._typing import Array

_N_SPACED, _N_UNUSUAL = 4, 12
#: A matrix product in single precision may round this much otherwise in a batch of another size.
_ROUNDING = 1e-5


def may_mix_rows(step: Any) -> bool:
    if type(step) is FunctionTransformer:
        return not (step.func is None or isinstance(step.func, np.ufunc))
    is_known = type(step).__module__.startswith(("sklearn.", "cfsm_sklearn."))
    return not is_known or isinstance(step, Pipeline | FeatureUnion | ColumnTransformer)


def mixes_rows(step: Any, twin: Any, flow: Flow, call: Call) -> bool:
    """Whether ``twin`` gives a row alone other features than ``step`` gives it among others."""
    unusual = _list_unusual(_read_numbers(flow, call.held, call))[:_N_UNUSUAL]
    spaced = np.linspace(0, call.held.size - 1, _N_SPACED).astype(int)
    chosen, held = np.unique([*unusual, *spaced]), call.held
    rows = Selection(len(chosen), lambda: held.serials[chosen], lambda: held.read().take(chosen))
    X, places = flow.after[rows], np.arange(rows.size)[:, None]
    # A step that cannot take a row alone counts as one that mixes them.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), name_rows(None):
        together = step.transform(to_native(X))
        alone = (twin.transform(to_native(take_rows(X, place))) for place in places)
        return not all(map(_are_close, alone, (take_rows(together, place) for place in places)))
    return True


def find_gaps(flow: Flow, rows: Selection, call: Call) -> frozenset[int]:
    """Find the raw columns in which these rows have a missing value."""
    return frozenset(np.flatnonzero(np.isnan(_read_numbers(flow, rows, call)).any(axis=0)).tolist())


def _read_numbers(flow: Flow, rows: Selection, call: Call) -> Array:
    """Read the step's raw columns, or all after another step. Text is 0, or NaN if missing."""
    raw = flow.after[rows] if isinstance(flow.after[call.sample], Raw) else rows.read()
    if (
        raw.form.kind == "array"
        and len(raw.form.shape) < 2
        and np.dtype(raw.form.dtype).kind in "if"
    ):
        return raw.native().reshape(raw.size, -1)
    lines = [
        np.asarray(values, float)
        if columns.is_number(values.type)
        else np.where(values.is_null(), np.nan, 0)
        for values, _ in raw.columns()
    ]
    return np.array(lines).T


def _list_unusual(X: Array) -> list[int]:
    is_missing = np.isnan(X)
    gaps = is_missing.argmax(axis=0)[is_missing.any(axis=0)]
    ends = (end(X) == X for end in (np.fmin.reduce, np.fmax.reduce))
    return list(dict.fromkeys(np.concatenate([gaps, *(at.argmax(axis=0) for at in ends)]).tolist()))


def _are_close(first: Data, second: Data) -> bool:
    first, second = (np.asarray(to_dense(row), object) for row in (first, second))
    if first.shape != second.shape:
        return False
    if repr(first.tolist()) == repr(second.tolist()):
        return True
    first, second = first.astype(float), second.astype(float)
    slack = _ROUNDING * np.nanmedian(abs(second))
    return np.allclose(first, second, _ROUNDING, slack, equal_nan=True)
