"""The product and the online learners, behind one interface."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import SGDClassifier, SGDRegressor

from benchmarks.datasets import Dataset
from benchmarks.linear.streams import Call, Stream
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor


class Method:
    """``prepare`` does the untimed work of a call, such as slicing, and returns the timed part."""

    name: str
    model: Any
    n_gradients: float = math.nan

    def prepare(self, call: Call) -> Callable[[], object]:
        raise NotImplementedError


class Product(Method):
    def __init__(self, data: Dataset, stream: Stream, **params: Any) -> None:
        kind = CSVRGClassifier if data.classify else CSVRGRegressor
        params = {
            "random_state": 0,
            "total_tol": None,
            "alpha": data.alpha,
            **data.params,
            **params,
        }
        self.data, self.name = data, f"cfsm_sklearn {params.get('solver', 'auto')}"
        self.model = kind(max_samples=stream.max_samples, **params)
        self.fits = len(stream.calls) == 1

    @property
    def n_gradients(self) -> float:
        return self.model.n_grad_evals_

    def prepare(self, call: Call) -> Callable[[], object]:
        rows = call.added if len(call.added) else call.removed
        method = self.model.partial_fit if len(call.added) else self.model.partial_unfit
        method = method if hasattr(self.model, "n_samples_") or not self.fits else self.model.fit
        X, y, weight = self.data.X[rows], self.data.y[rows], self.data.weight_of(rows)
        extra = {"sample_weight": weight} if len(call.added) else {}
        return lambda: method(X, y, **extra)


class OnlineSGD(Method):
    """``partial_fit`` on the new rows alone. It cannot remove any."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.n_gradients = data, 0
        if data.classify:
            self.model = SGDClassifier(loss="log_loss", alpha=data.alpha, random_state=0)
            self.extra = {"classes": np.unique(data.y)}
        else:
            self.model, self.extra = SGDRegressor(alpha=data.alpha, random_state=0), {}
        self.name = f"{type(self.model).__name__}.partial_fit"

    def prepare(self, call: Call) -> Callable[[], object]:
        X, y = self.data.X[call.added], self.data.y[call.added]
        self.n_gradients += len(y)
        return lambda: len(y) and self.model.partial_fit(X, y, **self.extra)


class River(Method):
    """River's logistic regression with its default optimizer, on frames, or on dicts if wide."""

    def __init__(self, data: Dataset) -> None:
        from river import linear_model, multiclass

        self.data, self.classes, self.n_gradients = data, np.unique(data.y), 0
        self.by_row = data.X.shape[1] > 1000
        self.learner = linear_model.LogisticRegression(l2=data.alpha)
        if len(self.classes) > 2:
            self.learner = multiclass.OneVsRestClassifier(self.learner)
        self.name = f"River {'learn_one' if self.by_row else 'learn_many'}"

    @property
    def model(self) -> Any:
        parts = getattr(self.learner, "classifiers", {self.classes[-1]: self.learner})
        coef = np.zeros((len(parts), self.data.X.shape[1]))
        for line, label in zip(coef, sorted(parts), strict=True):
            weights = parts[label].weights
            line[list(weights)] = list(weights.values())
        intercept = np.array([parts[label].intercept for label in sorted(parts)])
        classes = self.classes if len(self.classes) == 2 else np.array(sorted(parts))
        if len(coef) == 2:
            coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
        return SimpleNamespace(coef_=coef, intercept_=intercept, classes_=classes)

    def prepare(self, call: Call) -> Callable[[], object]:
        X, y = self.data.X[call.added], self.data.y[call.added]
        y, self.n_gradients = (
            y if len(self.classes) > 2 else y == self.classes[1],
            self.n_gradients + len(y),
        )
        if self.by_row:
            rows = [dict(zip(row.indices.tolist(), row.data.tolist(), strict=True)) for row in X]
            return lambda: list(map(self.learner.learn_one, rows, y.tolist()))
        frame, labels = pd.DataFrame(X.toarray() if sparse.issparse(X) else X), pd.Series(y)
        return lambda: self.learner.learn_many(frame, labels)
