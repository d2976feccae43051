"""Work on a list of transformers through scikit-learn's own interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from cfsm_sklearn._pipeline import routing
from cfsm_sklearn._pipeline.cloning import clone_as_given, note_overwritten
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._typing import Array

Steps: TypeAlias = list[tuple[str, Any]]
#: What ``set_callbacks``, and a meta-estimator that has callbacks, leave on a pipeline.
_CALLBACKS = ("_skl_callbacks", "_parent_callback_ctx")


class CannotFitError(Exception):
    """The transformers raised ``error``. It never reaches the user."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def is_step(step: Any) -> bool:
    return step is not None and not isinstance(step, str)


def clone_steps(steps: Steps) -> Steps:
    return [(name, clone_as_given(step) if is_step(step) else step) for name, step in steps]


def fit_steps(
    like: Any, rows: Raw, y: Any, metadata: Mapping[str, Array], train: Callable[[Steps, Any], Any]
) -> None:
    """Fit clones of the transformers of ``like``, and hand them and their output to ``train``.

    That returns the last step. It runs inside ``Pipeline.fit``, for callbacks and ``verbose``.
    """
    *front, (name, _) = like.steps
    plain = Pipeline(clone_steps(front), memory=like.memory, verbose=like.verbose)
    vars(plain).update({key: vars(like)[key] for key in _CALLBACKS if key in vars(like)})
    has_features = False

    def fit_last(X: Any) -> None:
        nonlocal has_features
        if getattr(X, "shape", ())[1:] == (0,):
            raise ValueError("The transformers give no features.")
        has_features = True
        note_overwritten(Pipeline(front), Pipeline(plain.steps[:-1]))
        plain.steps[-1] = name, train(plain.steps[:-1], X)

    plain.steps.append((name, _Final(fit_last)))
    routes = bool(metadata) or get_config()["enable_metadata_routing"]
    try:
        with config_context(enable_metadata_routing=routes):
            plain.fit(rows.to_input(), y, **metadata)
    except Exception as error:
        if has_features:
            raise
        raise CannotFitError(error) from error


def transform_rows(front: Steps, rows: Raw) -> Any:
    """``Pipeline.transform`` would refuse a last transformer that has nothing to fit."""
    X, metadata = rows.to_input(), rows.metadata()
    for name, step in front:
        if wanted := routing.find_consumed([(name, step)], "transform", metadata):
            with config_context(enable_metadata_routing=True):
                alone = Pipeline([(name, step), ("end", "passthrough")])
                X = alone.transform(X, **{key: metadata[key] for key in wanted})
        elif is_step(step):
            X = step.transform(X)
    return X


def name_features(front: Steps, columns: tuple[Any, ...]) -> Array | None:
    """Name the transformers' output, if they all give names."""
    if not any(is_step(step) for _, step in front):
        return np.array(columns, object) if columns else None
    try:
        return np.asarray(Pipeline(front).get_feature_names_out(), object)
    except AttributeError:  # which NotFittedError is too
        return None


class _Final(BaseEstimator):
    def __init__(self, train: Callable[[Any], None]) -> None:
        self.train = train

    def fit(self, X: Any, y: Any) -> _Final:
        self.train(X)
        return self
