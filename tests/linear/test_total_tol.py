"""``total_tol`` bounds the gap of the objective summed over the rows."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from benchmarks.linear.oracle import Oracle
from tests.helpers import make_data, make_model


def test_false_rows_of_a_rare_level_leave_no_effect_behind():
    rng, n_rows = np.random.default_rng(0), 60_000
    level = np.append(rng.integers(300, size=n_rows), [3] * 12)
    X = sparse.csr_array((np.ones(len(level)), (np.arange(len(level)), level)))
    y = np.append(rng.poisson(0.15, n_rows), [2] * 12)
    best = make_model("regression", loss="poisson", tol=1e-13).fit(X[:n_rows], y[:n_rows])
    model = make_model("regression", loss="poisson").fit(X, y).partial_unfit(X[-12:], y[-12:])
    assert model.gap_bound_ <= 0.1 / n_rows
    assert model.predict(X[-1:]) == pytest.approx(best.predict(X[-1:]), rel=0.05)


def test_rows_that_were_fitted_almost_exactly_leave_no_effect_behind():
    X, y = load_digits(return_X_y=True)  # the whole objective is about as large as tol
    model = make_model("multiclass").fit(X[:300], y[:300]).partial_unfit(X[:100], y[:100])
    best = LogisticRegression(C=50, solver="newton-cg", tol=1e-10).fit(X[100:300], y[100:300])
    assert abs(model.predict_proba(X) - best.predict_proba(X)).max() < 0.1


def test_a_regression_with_little_noise_is_within_that_noise_of_retraining(wide_only):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 400))
    y = X @ rng.normal(size=400) + 0.03 * rng.normal(size=700)
    model = make_model("regression").fit(X, y).partial_unfit(X[:200], y[:200])
    best = Ridge(alpha=500 * 1e-4).fit(X[200:], y[200:])
    assert np.std(model.predict(X[:200]) - best.predict(X[:200])) < 0.03


@pytest.mark.parametrize("class_weight", [None, {0: 30, 1: 1}])
def test_rows_are_counted_by_their_weights_even_after_a_huge_one_has_left(class_weight):
    X, y = make_data("binary", 4001)
    weight = np.append(np.random.default_rng(0).lognormal(size=4000), 1e12)
    model = make_model("binary", tol=1, total_tol=0.01, class_weight=class_weight)
    model.fit(X[:3000], y[:3000], weight[:3000]).partial_fit(
        X[3000:], y[3000:], None, weight[3000:]
    )
    model.partial_unfit(X[4000:], y[4000:]).partial_unfit(X[:50], y[:50])
    X, y, weight = X[50:4000], y[50:4000], weight[50:4000]
    weight = weight * np.where(y == 0, 30 if class_weight else 1, 1)
    allowed = 0.01 * (weight @ weight) / weight.sum() ** 2
    linear, problem = model._current(model._state)
    assert linear.tolerance(model, problem) == pytest.approx(allowed)
    oracle = Oracle(X, y, classify=True, alpha=1e-4, weight=weight)
    assert oracle.gap(model) - 1e-13 <= model.gap_bound_ <= allowed


def test_a_call_that_misses_only_total_tol_names_it():
    X, y = make_data("binary", 3000, 80)
    with pytest.warns(ConvergenceWarning, match="total_tol asks for"):
        make_model("binary", tol=1, total_tol=1e-12, max_epochs=2).fit(X, y)
