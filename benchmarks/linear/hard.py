"""Seeded streams that are hard for the proof, and a check of every call against an oracle."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from benchmarks.datasets import Dataset, zipf_columns
from benchmarks.linear import streams
from benchmarks.linear.methods import Product
from benchmarks.linear.oracle import Oracle
from benchmarks.linear.streams import NOTHING, Call, Stream

LOSSES = ("binary", "multiclass", "squared_error", "poisson", "gamma", "tweedie", "huber")
TOTAL_TOL = 0.1
Rng = np.random.Generator


class Case(NamedTuple):
    data: Dataset
    stream: Stream
    tol: float


class Checked(NamedTuple):
    gap: float
    bound: float
    warned: bool
    #: The least of ``tol`` and ``total_tol`` over the effective number of rows.
    tol: float


def targets(loss: str, scores: np.ndarray, rng: Rng) -> np.ndarray:
    """Drawn from the loss's own kind of model."""
    size, mean = len(scores), np.exp(scores.clip(-6, 6))
    draws: dict[str, Callable[[], np.ndarray]] = {
        "binary": lambda: 1 * (2 * scores + rng.logistic(size=size) > 0),
        "multiclass": lambda: np.digitize(2 * scores + rng.logistic(size=size), [-1, 1]),
        "squared_error": lambda: scores + rng.normal(size=size),
        "poisson": lambda: 1.0 * rng.poisson(mean),
        "gamma": lambda: rng.gamma(2, mean / 2),
        "tweedie": lambda: rng.poisson(mean) * rng.gamma(2, 0.5, size),
        "huber": lambda: scores + rng.standard_t(2, size),
    }
    return draws[loss]()


def _data(
    X: Any, rng: Rng, losses: tuple[str, ...] = LOSSES, scores: Any = None, **params: Any
) -> Dataset:
    if scores is None:
        scores = X @ rng.normal(size=X.shape[1])
        scores = scores / np.median(np.abs(scores - np.median(scores))) / 2
    loss = losses[rng.integers(len(losses))]
    classify, alpha = loss in LOSSES[:2], params.pop("alpha", 10 ** rng.uniform(-6, -2))
    params |= {} if classify else {"loss": loss}
    return Dataset(X, targets(loss, scores, rng), classify, alpha, None, params)


def _case(data: Dataset, rng: Rng, n_calls: int = 40) -> Case:
    """Some rows at once, and then the rest in calls that add, remove, or push out of a window."""
    n_rows, size = len(data.y), int(rng.choice([1, 5, 20]))
    size = min(size, n_rows // (2 * n_calls) or 1)
    stream = [
        streams.mixing(n_rows, size, n_rows - size * (2 * n_calls // 3)),
        streams.adding(n_rows, size, start := n_rows - size * n_calls, window=start),
        streams.removing(n_rows, size, n_calls),
    ][rng.integers(3)]
    return Case(data, stream, float(rng.choice([1e-4, 1e-6, 1e-8])))


def _gaussian(rng: Rng) -> np.ndarray:
    X = rng.normal(size=(int(rng.choice([300, 1500, 6000])), rng.integers(2, 15)))
    X[:, 1:] += rng.uniform(0, 3) * X[:, :-1]
    return X


def zipf(rng: Rng) -> Case:
    """One category with 50 to 20,000 levels, beside two numbers."""
    levels = int(rng.choice([50, 500, 1500, 3000, 20_000]))
    n_rows = min(3 * levels + 1000, 12_000)
    X = sparse.hstack([zipf_columns(n_rows, [levels], rng), rng.normal(size=(n_rows, 2))], "csr")
    losses = ("binary", "squared_error", "poisson") + ("multiclass",) * (levels <= 500)
    return _case(_data(X, rng, losses, alpha=10 ** rng.uniform(-5, -3)), rng, 12)


def separable(rng: Rng) -> Case:
    """Nearly separable classes, with just fewer or just more weights than one of the limits."""
    n_classes, limit = int(rng.choice([2, 10])), int(rng.choice([100, 700, 1025, 2049]))
    width = limit // (1 if n_classes == 2 else 10) - 1 + int(rng.integers(2))
    X = rng.normal(size=(1500, width)) / width**0.5
    if width > 300:
        X = sparse.csr_array(X * (rng.random(X.shape) < 0.04) * 5)
    scores = X @ rng.normal(size=(width, n_classes))
    y = (50 * scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    return _case(Dataset(X, y, alpha=10 ** rng.uniform(-6, -4)), rng, 6)


def rare_level(rng: Rng) -> Case:
    """A rare level, whose rows leave one by one, from the lowest target to the highest."""
    X = _gaussian(rng)
    X = np.column_stack([X, np.arange(len(X)) < 25])
    data, held = _data(X, rng, alpha=1e-6), np.arange(len(X))
    calls = [Call(held, NOTHING, held)]
    for row in np.argsort(data.y[:25], kind="stable"):
        held = held[held != row]
        calls.append(Call(NOTHING, np.array([row]), held))
    return Case(data, Stream(calls), float(rng.choice([1e-4, 1e-7])))


def heavy_tails(rng: Rng) -> Case:
    return _case(_data(rng.standard_t(rng.uniform(1, 3), _gaussian(rng).shape), rng), rng)


def drift(rng: Rng) -> Case:
    """The features' mean moves, and the coefficients change sign."""
    X = _gaussian(rng)
    time = np.linspace(-1, 1, len(X))
    scores = np.tanh(20 * (time - 0.8)) * X[:, 0]
    return _case(_data(X + 10 * time[:, None] ** 9, rng, scores=scores), rng)


def uneven_weights(rng: Rng) -> Case:
    data = _data(_gaussian(rng), rng)
    weight = rng.lognormal(0, 3, len(data.y)) * (rng.random(len(data.y)) < 0.9)
    return _case(data._replace(weight=weight), rng)


def alphas(rng: Rng) -> Case:
    """From 0 to 1."""
    alpha = float(rng.choice([0, 0, 1e-12, 1e-8, 1e-2, 1]))
    return _case(_data(_gaussian(rng), rng, alpha=alpha), rng)


def no_intercept(rng: Rng) -> Case:
    return _case(_data(_gaussian(rng) + 1, rng, fit_intercept=False), rng)


def float32(rng: Rng) -> Case:
    X = _gaussian(rng)
    data = _data(X, rng)
    X = (X * 10 ** rng.uniform(-2, 2, X.shape[1]) + 100).astype(np.float32)
    return _case(data._replace(X=X), rng)


def l1_and_bounds(rng: Rng) -> Case:
    data = _data(_gaussian(rng), rng, alpha=10 ** rng.uniform(-4, -1))
    params = {"l1_ratio": float(rng.choice([0.3, 1]))}
    if rng.integers(2) and not (data.classify and data.y.max() > 1):
        params = {"l1_ratio": float(rng.choice([0, 1])), "bounds": (0, 0.2)}
    return _case(data._replace(params={**data.params, **params}), rng)


def many_weights(rng: Rng) -> Case:
    """Correlated columns, some far from 0: too many for the Hessian to pay at once, or ever."""
    X = rng.normal(size=(int(rng.choice([120, 1200])), int(rng.choice([60, 160]))))
    X[:, 1:] += rng.uniform(0, 1) * X[:, :-1]
    l1_ratio = float(rng.choice([0, 0, 0.5, 1]))
    data = _data(X, rng, alpha=10 ** rng.uniform(-3, -1.5), l1_ratio=l1_ratio)
    return _case(data._replace(X=X + 4 * rng.normal(size=X.shape[1])), rng, 6)


FAMILIES = {
    family.__name__: family
    for family in (
        *(zipf, separable, rare_level, heavy_tails, drift, uneven_weights, alphas),
        *(no_intercept, float32, l1_and_bounds, many_weights),
    )
}


def checked_calls(case: Case, rng: Rng) -> Iterator[Checked]:
    """Before one call in ten, the model goes through a pickle."""
    data, stream, tol = case
    product = Product(data, stream, tol=tol, total_tol=TOTAL_TOL)
    for number, call in enumerate(stream.calls):
        if number and rng.random() < 0.1:
            product.model = pickle.loads(pickle.dumps(product.model))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            product.prepare(call)()
        held, model = call.held, product.model
        options = {"alpha": data.alpha, "weight": data.weight_of(held), **data.params}
        oracle = Oracle(data.X[held], data.y[held], classify=data.classify, near=model, **options)
        weight = np.ones(len(held)) if data.weight is None else data.weight[held]
        allowed = min(tol, TOTAL_TOL * (weight @ weight) / weight.sum() ** 2 * (1 + 1e-6))
        yield Checked(oracle.gap(model), model.gap_bound_, bool(caught), allowed)


def is_a_miss(call: Checked) -> bool:
    """The gap above the bound, by more than the oracle's rounding, or a high bound in silence."""
    return not (call.gap <= call.bound + 1e-13 and (call.bound <= call.tol or call.warned))
