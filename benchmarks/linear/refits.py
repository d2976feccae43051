"""Peers that fit all the rows held at every call, from their last weights where they can.

Slicing the rows, and putting them in the layout that a peer likes best, is not timed.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge, TweedieRegressor

from benchmarks.datasets import Dataset
from benchmarks.linear.methods import Method
from benchmarks.linear.streams import Call

POWERS = {"poisson": 1, "gamma": 2}


def refit(data: Dataset, solver: str, tol: float) -> Method:
    """``solver`` is "glum", "skglm", or the name of one in scikit-learn."""
    return {"glum": Glum, "skglm": Skglm}.get(solver, ScikitLearn)(data, solver, tol)


class Refit(Method):
    def __init__(self, data: Dataset, solver: str, tol: float) -> None:
        self.data, self.name = data, f"refit {solver}, tol={tol:g}"
        self.l1_ratio, self.loss = data.params.get("l1_ratio", 0.0), data.params.get("loss")
        self.peer = self.made(solver, tol)

    @property
    def model(self) -> Any:
        return self.peer

    def made(self, solver: str, tol: float) -> Any:
        raise NotImplementedError

    def ready(self, X: Any, y: np.ndarray, weight: np.ndarray | None) -> Callable[[], object]:
        raise NotImplementedError

    def prepare(self, call: Call) -> Callable[[], object]:
        held = call.held
        X, y = self.data.X[held], self.data.y[held]
        if self.data.classify and (y == y[0]).all():
            return lambda: None
        return self.ready(X, y, self.data.weight_of(held))


class ScikitLearn(Refit):
    """liblinear and Ridge have no warm start."""

    def made(self, solver: str, tol: float) -> Any:
        options = {"solver": solver, "tol": tol, "max_iter": 10_000}
        if self.data.classify:  # liblinear penalises the intercept, but less so once it is scaled
            return LogisticRegression(l1_ratio=self.l1_ratio, intercept_scaling=10, **options)
        if self.loss is None:
            self.name = f"refit Ridge, {solver}"
            return Ridge(solver=solver)
        power, alpha = POWERS[self.loss], self.data.alpha
        return TweedieRegressor(power=power, link="log", alpha=alpha, warm_start=True, **options)

    def ready(self, X: Any, y: np.ndarray, weight: np.ndarray | None) -> Callable[[], object]:
        penalty = self.data.alpha * (len(y) if weight is None else weight.sum())
        if self.data.classify:
            warm = np.array_equal(np.unique(y), getattr(self.peer, "classes_", []))
            self.peer.set_params(C=1 / penalty, warm_start=warm)
        elif self.loss is None:
            self.peer.set_params(alpha=penalty)
        return lambda: self.peer.fit(X, y, weight)


class ByColumn(Refit):
    """For solvers of one output that read the features by column. They get only those in use."""

    @property
    def model(self) -> Any:
        if not hasattr(self, "coef"):
            return None
        classes = np.unique(self.data.y) if self.data.classify else None
        return SimpleNamespace(coef_=self.coef, intercept_=self.intercept, classes_=classes)

    def ready(self, X: Any, y: np.ndarray, weight: np.ndarray | None) -> Callable[[], object]:
        width = X.shape[1]
        used = np.unique(X.indices) if sparse.issparse(X) else np.arange(width)
        X = sparse.csc_matrix(X[:, used]) if sparse.issparse(X) else X
        y = 1.0 * (y == y.max()) if self.data.classify else y
        start = (self.coef[used], self.intercept) if hasattr(self, "coef") else None

        def work() -> None:
            self.coef = np.zeros(width)
            self.coef[used], self.intercept = self.fitted(X, y, weight, start)

        return work

    def fitted(self, X: Any, y: np.ndarray, weight: Any, start: Any) -> tuple[np.ndarray, float]:
        raise NotImplementedError


class Glum(ByColumn):
    def made(self, solver: str, tol: float) -> Any:
        from glum import GeneralizedLinearRegressor

        family = "binomial" if self.data.classify else self.loss or "normal"
        penalty = {"alpha": self.data.alpha, "l1_ratio": self.l1_ratio}
        return GeneralizedLinearRegressor(family=family, gradient_tol=tol, **penalty)

    def fitted(self, X: Any, y: np.ndarray, weight: Any, start: Any) -> tuple[np.ndarray, float]:
        self.peer.start_params = start and np.append(start[1], start[0])
        self.peer.fit(X, y, sample_weight=weight)
        return self.peer.coef_, self.peer.intercept_


class Skglm(ByColumn):
    """Its proximal Newton solver, called directly. It takes no sample weights."""

    def made(self, solver: str, tol: float) -> Any:
        from skglm.solvers import ProxNewton

        return ProxNewton(tol=tol, max_iter=100)

    def fitted(self, X: Any, y: np.ndarray, weight: Any, start: Any) -> tuple[np.ndarray, float]:
        from skglm import datafits, penalties

        coef, intercept = start or (np.zeros(X.shape[1]), 0.0)
        datafit = datafits.Logistic() if self.data.classify else datafits.Gamma()
        y = 2 * y - 1 if self.data.classify else y
        X = X if sparse.issparse(X) else np.asfortranarray(X)
        penalty = penalties.L1_plus_L2(self.data.alpha, self.l1_ratio)
        w = self.peer.solve(
            X, y, datafit, penalty, np.append(coef, intercept), X @ coef + intercept
        )
        return w[0][:-1], w[0][-1]
