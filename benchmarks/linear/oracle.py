"""The true gap, against a tight solve by scikit-learn or SciPy. The tests use this too."""

from __future__ import annotations

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.special import huber, log_softmax, softmax, xlogy
from sklearn.linear_model import LogisticRegression, Ridge, TweedieRegressor

#: The estimators' parameters that define the objective, beside ``alpha``.
PARAMS = ("fit_intercept", "loss", "power", "huber_delta", "l1_ratio", "bounds")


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
        loss: str = "squared_error",
        power: float = 1.5,
        huber_delta: float = 1.0,
        l1_ratio: float = 0.0,
        bounds: Any = None,
        near: Any = None,
        precision: float = 1e-8,
    ) -> None:
        """A large solve starts from the weights of the model ``near``, if it has these classes."""
        weight = np.ones(len(y)) if weight is None else np.asarray(weight, float)
        counted = np.flatnonzero(weight)
        X = X.toarray() if sparse.issparse(X) and np.prod(X.shape) < 3e5 + 5 * X.nnz else X
        self.X, self.y = X[counted].astype(float, copy=False), np.asarray(y)[counted]
        self.total, self.share = weight.sum(), weight[counted] / weight.sum()
        self.classify, self.alpha, self.l1_ratio = classify, alpha, l1_ratio
        self.fit_intercept, self.bounds = fit_intercept, bounds
        self.power = {"poisson": 1.0, "gamma": 2.0, "tweedie": power}.get(loss)
        self.delta = huber_delta if loss == "huber" else None
        self.unit, self.minimum = 1.0, 0.0
        self.classes = np.unique(self.y) if classify else None
        if classify and len(self.classes) == 1:
            return
        if classify and near is not None and not np.array_equal(near.classes_, self.classes):
            near = None
        if not classify:
            self.unit = 2 * self._constant_loss() or 1.0
        is_plain = not (l1_ratio or bounds is not None or self.delta)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            # At these tolerances the line search ends on rounding error, and says so.
            warnings.simplefilter("ignore")
            if is_plain and (self.power is None or self.y.ndim == 1):
                self.model = self._by_scikit_learn(near, precision)
            else:
                self.model = self._by_scipy(near)
        self.minimum = self.value(self.model)

    def value(self, model: Any) -> float:
        """The objective at the ``coef_`` and ``intercept_`` of any linear model."""
        coef, intercept = np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)
        if self.classify and len(coef) > 2:  # some classes may have no rows
            lines = np.searchsorted(model.classes_, self.classes)
            coef, intercept = coef[lines], intercept[lines]
            if len(lines) == 2:
                coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
        penalty = self.l1_ratio * np.abs(coef).sum() + (1 - self.l1_ratio) / 2 * np.sum(coef**2)
        return float(self.share @ self.losses(self.X @ coef.T + intercept) + self.alpha * penalty)

    def gap(self, model: Any) -> float:
        if self.classify and len(self.classes) == 1:
            return 0.0
        return (self.value(model) - self.minimum) / self.unit

    def losses(self, scores: np.ndarray, y: np.ndarray | None = None) -> np.ndarray:
        """Of its own rows, or of others with the targets ``y``."""
        y = self.y if y is None else y
        if self.classify:
            scores = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
            own = np.arange(len(scores)), np.searchsorted(self.classes, y)
            return -log_softmax(scores, axis=1)[own]
        y, p = y.reshape(len(scores), -1), self.power
        if p is None:
            error = scores - y
            return (huber(self.delta, error) if self.delta else error**2 / 2).sum(axis=1)
        mean = np.exp(scores)
        if p == 1:
            return (xlogy(y, y / mean) - y + mean).sum(axis=1)
        if p == 2:
            return (np.log(mean / y) + y / mean - 1).sum(axis=1)
        rising, falling = mean ** (2 - p) / (2 - p), y * mean ** (1 - p) / (p - 1)
        return (y ** (2 - p) / ((1 - p) * (2 - p)) + rising + falling).sum(axis=1)

    def _slopes(self, scores: np.ndarray) -> np.ndarray:
        if self.classify:
            both = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
            slopes = softmax(both, axis=1) - (self.y[:, None] == self.classes)
            return slopes[:, -scores.shape[1] :]
        y = self.y.reshape(len(scores), -1)
        if self.power is not None:
            return (np.exp(scores) - y) * np.exp((1 - self.power) * scores)
        return np.clip(scores - y, -self.delta, self.delta) if self.delta else scores - y

    def _constant(self) -> np.ndarray:
        """The best constant score of each target."""
        y = self.y.reshape(len(self.y), -1)
        if self.delta is None:
            return self.share @ y if self.power is None else np.log(self.share @ y)

        def root(column: np.ndarray) -> float:
            def slope(c: float) -> float:
                return self.share @ np.clip(c - column, -self.delta, self.delta)

            return optimize.brentq(slope, column.min() - 1, column.max() + 1, maxiter=999)

        return np.array([root(column) for column in y.T])

    def _constant_loss(self) -> float:
        return float(self.share @ self.losses(np.tile(self._constant(), (len(self.y), 1))))

    def _by_scikit_learn(self, near: Any, precision: float) -> Any:
        n_weights = self.X.shape[1] * (len(self.classes) if self.classify else 1)
        small, penalty = n_weights <= 1200, self.alpha * self.total
        options = {"fit_intercept": self.fit_intercept, "max_iter": 10_000}
        if self.classify:
            solver, tol = ("newton-cholesky", 1e-11) if small else ("newton-cg", precision)
            C = 1 / penalty if penalty else np.inf
            model = LogisticRegression(C=C, solver=solver, tol=tol, **options)
        elif self.power is not None:
            solver = "newton-cholesky" if small else "lbfgs"
            size = self.share @ self.y if self.fit_intercept else 1.0  # its tol is not relative
            options |= {"alpha": self.alpha / size ** (2 - self.power), "link": "log", "tol": 1e-11}
            model = TweedieRegressor(power=self.power, solver=solver, warm_start=True, **options)
            if near is not None:
                model.coef_, model.intercept_ = np.copy(near.coef_), near.intercept_ - np.log(size)
            model.fit(self.X, self.y / size, self.share * self.total).intercept_ += np.log(size)
            return model
        else:
            solver = "svd" if len(self.y) < 1e5 else "cholesky"
            solver = "lsqr" if sparse.issparse(self.X) else solver
            model = Ridge(penalty, solver=solver, tol=1e-14, **options)
        if near is not None and (n_weights > 200 or len(self.y) > 100_000):
            model.warm_start = True
            model.coef_, model.intercept_ = np.copy(near.coef_), np.copy(near.intercept_)
        return model.fit(self.X, self.y, self.share * self.total)

    def _by_scipy(self, near: Any) -> Any:
        """L-BFGS-B on scaled features. Each coefficient is a positive part less a negative one."""
        X, share, width = self.X, self.share, self.X.shape[1]
        if self.classify:
            start = np.zeros((len(self.classes) if len(self.classes) > 2 else 1, width + 1))
        else:
            start = np.pad(self._constant()[:, None] * self.fit_intercept, [(0, 0), (width, 0)])
        if near is not None:
            start = np.column_stack([np.atleast_2d(near.coef_), np.atleast_1d(near.intercept_)])
        l1, l2 = self.alpha * self.l1_ratio, self.alpha * (1 - self.l1_ratio)
        squares = X.multiply(X) if sparse.issparse(X) else X**2
        scale = np.append(np.tile(np.sqrt(squares.T @ share + self.alpha + 1e-12), 2), 1)
        lower, upper = (
            np.broadcast_to(fill if side is None else side, width)
            for side, fill in zip(self.bounds or (None, None), (-np.inf, np.inf), strict=True)
        )
        free = np.inf if self.fit_intercept else 0
        low = np.r_[np.maximum(lower, 0), np.maximum(-upper, 0), -free] * scale
        high = np.r_[np.maximum(upper, 0), np.maximum(-lower, 0), free] * scale

        def evaluate(flat: np.ndarray) -> tuple[float, np.ndarray]:
            parts = flat.reshape(len(start), -1) / scale
            coef = parts[:, :width] - parts[:, width:-1]
            scores = X @ coef.T + parts[:, -1]
            value = (
                share @ self.losses(scores) + l1 * parts[:, :-1].sum() + l2 / 2 * np.sum(coef**2)
            )
            slopes = self._slopes(scores) * share[:, None]
            smooth = (X.T @ slopes).T + l2 * coef
            gradient = np.column_stack([l1 + smooth, l1 - smooth, slopes.sum(axis=0)]) / scale
            return value / self.unit, gradient.ravel() / self.unit

        coef = start[:, :-1]
        flat = (np.column_stack([coef.clip(0), (-coef).clip(0), start[:, -1]]) * scale).ravel()
        box = optimize.Bounds(np.tile(low, len(start)), np.tile(high, len(start)))
        options = {"ftol": 0, "gtol": 1e-11, "maxiter": 3000, "maxcor": 20, "maxls": 60}
        flat = optimize.minimize(evaluate, flat, jac=True, bounds=box, options=options).x
        parts = flat.reshape(len(start), -1) / scale
        coef = parts[:, :width] - parts[:, width:-1]
        return SimpleNamespace(coef_=coef, intercept_=parts[:, -1], classes_=self.classes)
