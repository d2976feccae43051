"""How often ``coef_table``'s intervals cover the truth, by simulation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn.inspection import coef_table

#: Half of the features are noise.
TRUTH = np.array([0.5, -0.4, 0.3, 0.2, 0, 0, 0, 0])
Rng = np.random.Generator


class Sample(NamedTuple):
    model: Any
    truth: np.ndarray = TRUTH
    by: bool = False


def _draw(rng: Rng, n_rows: int) -> np.ndarray:
    """Correlated features, of which two are binary and two are skewed."""
    X = rng.normal(size=(n_rows, 8))
    X[:, 1:] += 0.4 * X[:, :-1]
    X[:, [1, 5]] = X[:, [1, 5]] > 1
    X[:, [2, 6]] = np.exp(X[:, [2, 6]] / 2)
    return X


def _fit_labels(rng: Rng, n_rows: int, shift: float, **params: Any) -> Sample:
    X = _draw(rng, n_rows)
    y = rng.random(n_rows) < expit(X @ TRUTH + shift)
    return Sample(CSVRGClassifier(**params).fit(X, y, timestamps=np.arange(n_rows)))


def _fit_values(rng: Rng, n_rows: int, uneven: bool = False, **params: Any) -> Sample:
    X = _draw(rng, n_rows)
    spread = X[:, 6] * (1 + 2 * X[:, 1]) if uneven else 1
    y = X @ TRUTH + spread * rng.standard_t(5, n_rows)
    return Sample(CSVRGRegressor(**params).fit(X, y, timestamps=np.arange(n_rows)))


def _fit_counts(rng: Rng, shape: float = 1e9, has_exposure: bool = False) -> Sample:
    X, exposure = _draw(rng, 1000), rng.uniform(0.05, 1, 1000) ** has_exposure
    counts = rng.poisson(exposure * np.exp(X @ TRUTH - 1) * rng.gamma(shape, 1 / shape, 1000))
    return Sample(CSVRGRegressor(loss="poisson").fit(X, counts / exposure, exposure))


def _fit_amounts(rng: Rng) -> Sample:
    X = _draw(rng, 300)
    return Sample(CSVRGRegressor(loss="gamma").fit(X, rng.gamma(2, np.exp(X @ TRUTH))))


def _fit_customers(rng: Rng, count: int, classify: bool = False) -> Sample:
    ids = np.arange(count).repeat(1 + rng.geometric(0.1, count))
    X = _draw(rng, len(ids))
    X[:, [0, 4]] += 2 * rng.normal(size=(count, 2))[ids]
    if not classify:
        y = X @ TRUTH + rng.normal(size=count)[ids] + rng.normal(size=len(ids))
        return Sample(CSVRGRegressor().fit(X, y, sample_ids=ids), by=True)
    draws = np.where(rng.random(len(ids)) < 0.5, rng.random(count)[ids], rng.random(len(ids)))
    return Sample(CSVRGClassifier().fit(X, draws < expit(X @ TRUTH), sample_ids=ids), by=True)


def _fit_small_units(rng: Rng) -> Sample:
    X = _draw(rng, 500)
    y = X @ TRUTH + rng.normal(size=500)
    return Sample(CSVRGRegressor().fit(X / 100, y), 100 * TRUTH)


CASES: dict[str, Callable[[Rng], Sample]] = {
    "Logistic": lambda rng: _fit_labels(rng, 500, -1),
    "Logistic, 100 rows": lambda rng: _fit_labels(rng, 100, -0.5),
    "Balanced class weights, 8% positive": (
        lambda rng: _fit_labels(rng, 1000, -3.1, class_weight="balanced")
    ),
    "Logistic, with decay": lambda rng: _fit_labels(rng, 1000, -1, half_life=150),
    "Squares, 40 rows": lambda rng: _fit_values(rng, 40),
    "Squares, with decay": lambda rng: _fit_values(rng, 500, half_life=50),
    "Uneven variance": lambda rng: _fit_values(rng, 200, uneven=True),
    "Huber, uneven variance": lambda rng: _fit_values(rng, 300, uneven=True, loss="huber"),
    "Huber, noise far above `huber_delta`": (
        lambda rng: _fit_values(rng, 300, loss="huber", huber_delta=0.01)
    ),
    "Poisson, with exposure": lambda rng: _fit_counts(rng, has_exposure=True),
    "Overdispersed counts": lambda rng: _fit_counts(rng, shape=1),
    "Gamma": _fit_amounts,
    "`by=`, 20 customers": lambda rng: _fit_customers(rng, 20),
    "`by=`, logistic, 60 customers": lambda rng: _fit_customers(rng, 60, classify=True),
    "A penalty that halves the coefficients": _fit_small_units,
    "Lasso": lambda rng: _fit_values(rng, 200, alpha=0.1, l1_ratio=1.0),
}


def simulate(case: str, n_samples: int, **options: Any) -> tuple[float, float, float]:
    """Return the coverage of real effects, the share of noise found, and the share withheld."""
    rng, misses = np.random.default_rng(0), []
    for _ in range(n_samples):
        model, truth, by = CASES[case](rng)
        result = coef_table(model, by=by, **options)
        lower, upper = result.lower[1:], result.upper[1:]
        misses.append(np.where(np.isnan(lower), np.nan, (truth < lower) | (upper < truth)))
    real, noise = np.hsplit(np.array(misses), 2)
    return 1 - np.nanmean(real), np.nanmean(noise), np.isnan(misses).mean()


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--samples", type=int, default=500)
    count = parser.parse_args(argv).samples
    lines = [[case, *(f"{share:.1%}" for share in simulate(case, count))] for case in CASES]
    print(table(["Case", "Covered", "Noise significant", "Withheld"], lines))


if __name__ == "__main__":
    main()
