"""The true gap, against a tightly converged scikit-learn solve. The tests use this too."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression, Ridge


class Oracle:
    """The objective of some rows and its minimum, with no code from the library."""

    def __init__(
        self,
        X: Any,
        y: np.ndarray,
        *,
        classify: bool,
        alpha: float = 1e-4,
        weight: np.ndarray | None = None,
        fit_intercept: bool = True,
        near: Any = None,
        precision: float = 1e-8,
    ) -> None:
        """A large solve starts from the weights of the model ``near``, if it has these classes."""
        weight = np.ones(len(y)) if weight is None else np.asarray(weight, float)
        counted = np.flatnonzero(weight)
        X = X.toarray() if sparse.issparse(X) and X.shape[1] <= 1000 else X
        self.X, self.y, weight = (
            X[counted].astype(float, copy=False),
            np.asarray(y)[counted],
            weight[counted],
        )
        self.classify, self.alpha, self.share = classify, alpha, weight / weight.sum()
        self.unit, self.minimum = 1.0, 0.0
        self.classes = np.unique(self.y) if classify else None
        if classify and len(self.classes) == 1:
            return
        if classify:
            small = self.X.shape[1] * len(self.classes) <= 2000
            self.model = LogisticRegression(
                C=1 / (alpha * weight.sum()) if alpha else np.inf,
                solver="newton-cholesky" if small else "newton-cg",
                tol=1e-11 if small else precision,
                max_iter=1000,
                fit_intercept=fit_intercept,
            )
            large = not small or len(self.y) > 100_000
            if near is not None and large and np.array_equal(near.classes_, self.classes):
                self.model.warm_start = True
                self.model.coef_, self.model.intercept_ = (
                    np.copy(near.coef_),
                    np.copy(near.intercept_),
                )
        else:
            solver = (
                "lsqr" if sparse.issparse(self.X) else "svd" if len(self.y) < 1e5 else "cholesky"
            )
            self.model = Ridge(
                alpha * weight.sum(), solver=solver, tol=1e-14, fit_intercept=fit_intercept
            )
            self.unit = float(np.sum(self.share @ (self.y - self.share @ self.y) ** 2)) or 1.0
        with warnings.catch_warnings():
            # At these tolerances the line search ends on rounding error, and says so.
            warnings.simplefilter("ignore")
            self.model.fit(self.X, self.y, weight)
        self.minimum = self.value(self.model)

    def value(self, model: Any) -> float:
        """The objective at the ``coef_`` and ``intercept_`` of any linear model."""
        coef, intercept = np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)
        scores = self.X @ coef.T + intercept
        if self.classify:
            scores = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
            columns = np.searchsorted(model.classes_, self.y)
            losses = -log_softmax(scores, axis=1)[np.arange(len(scores)), columns]
            if len(coef) > 2 == len(self.classes):  # two active classes among more: binary
                coef = np.diff(coef[np.searchsorted(model.classes_, self.classes)], axis=0)
        else:
            losses = 0.5 * ((scores - self.y.reshape(len(scores), -1)) ** 2).sum(axis=1)
        return float(self.share @ losses + self.alpha / 2 * np.sum(coef**2))

    def gap(self, model: Any) -> float:
        if self.classify and len(self.classes) == 1:
            return 0.0
        return (self.value(model) - self.minimum) / self.unit
