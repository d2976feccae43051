"""Fit clones of the steps from the start, through scikit-learn's own ``Pipeline.fit``."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline

from cfsm_sklearn._pipeline.held import Steps, is_step
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._typing import Array

#: Transformers that cannot be fitted on this many rows are not waiting for more.
MAX_WAITING = 1000
#: Where scikit-learn refuses a value or a column, as against finding too little to learn from.
_INPUT_CHECKS = ("sklearn.utils.validation", "sklearn.utils._indexing")
#: What ``set_callbacks``, and a meta-estimator that has callbacks, leave on a pipeline.
_CALLBACKS = ("_skl_callbacks", "_parent_callback_ctx")


class CannotFitError(Exception):
    """The transformers raised ``error``. It never reaches the user."""

    def __init__(self, error: ValueError) -> None:
        self.error = error


def clones(steps: Steps) -> Steps:
    return [(name, clone(step) if is_step(step) else step) for name, step in steps]


def fitted(
    like: Any,
    rows: Raw,
    y: Array,
    metadata: Mapping[str, Array],
    train: Callable[[Steps, Any], Any],
) -> Steps:
    """The steps of ``like``. ``train`` makes the last from the others and their output."""
    *front, (name, _) = like.steps
    plain = Pipeline(clones(front), memory=like.memory, verbose=like.verbose)
    vars(plain).update({key: vars(like)[key] for key in _CALLBACKS if key in vars(like)})
    has_features = False

    def fit_last(X: Any) -> None:
        nonlocal has_features
        if getattr(X, "shape", ())[1:] == (0,):
            raise ValueError("The transformers give no features.")
        has_features = True
        plain.steps[-1] = name, train(plain.steps[:-1], X)

    plain.steps.append((name, _Final(fit_last)))
    routes = bool(metadata) or get_config()["enable_metadata_routing"]
    try:
        with config_context(enable_metadata_routing=routes):
            return plain.fit(rows.native(), y, **metadata).steps
    except ValueError as error:
        if has_features or isinstance(error, TypeError):  # an invalid parameter is both
            raise
        raise CannotFitError(error) from error


def more_rows_may_help(error: ValueError, front: Steps, rows: Raw, y: Array) -> bool:
    if rows.size >= MAX_WAITING:
        return False
    if not _is_about_input(error):
        return True
    repeated = np.arange(MAX_WAITING) % rows.size  # the input checks also count the rows
    try:
        Pipeline([*clones(front), ("end", None)]).fit(rows.take(repeated).native(), y[repeated])
    except ValueError as again:
        return not _is_about_input(again)
    return True


def _is_about_input(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_globals.get("__name__") in _INPUT_CHECKS for frame, _ in frames):
        return True
    return error.__context__ is not None and _is_about_input(error.__context__)


class _Final(BaseEstimator):
    """Stands in for the last step, so that callbacks and ``verbose`` see its training too."""

    def __init__(self, train: Callable[[Any], None]) -> None:
        self.train = train

    def fit(self, X: Any, y: Any) -> _Final:
        self.train(X)
        return self
