"""Accuracy and R², without scikit-learn's checks, which take up to a third of a split's time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.metrics import r2_score

from cfsm_sklearn._estimators.classifier import CSVRGClassifier
from cfsm_sklearn._estimators.regressor import CSVRGRegressor
from cfsm_sklearn.model_selection._steps import get_last_step


def find_quick_scorer(estimator: Any, y: Any, scoring: Any) -> Callable[..., float] | None:
    """Return one for an unweighted score, if ``y`` is a column that needs no check."""
    last, values = get_last_step(estimator), np.asarray(y)
    if values.ndim != 1:
        return None
    if type(last) is CSVRGClassifier and values.dtype.kind in "biuU":
        return _score_accuracy if scoring in (None, "accuracy") else None
    if type(last) is CSVRGRegressor and values.dtype.kind in "iuf":
        is_r2 = scoring == "r2" or (scoring is None and last.loss == "squared_error")
        return _score_r2 if is_r2 else None
    return None


def _score_accuracy(model: Any, X: Any, y: Any) -> float:
    return float(np.mean(model.predict(X) == np.asarray(y)))


def _score_r2(model: Any, X: Any, y: Any) -> float:
    predicted, values = model.predict(X), np.asarray(y, float)
    error, variance = np.square(predicted - values).mean(), values.var()
    if variance > 0 and np.isfinite(error):
        return float(1 - error / variance)
    return float(r2_score(y, predicted))
