import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse
from torch import nn

from cfsm_sklearn.modules import Linear
from tests.helpers import KINDS, flat_weights, make_data, make_model, true_gap, untimed_history


@pytest.mark.parametrize("kind", KINDS)
def test_through_skorch_it_reaches_the_tuned_paths_optimum(kind):
    X, y = make_data(kind, 1000)
    weight = 1 + np.arange(1000) % 3
    model = make_model(kind, module=Linear).fit(X[:900], y[:900], weight[:900])
    tuned = make_model(kind).fit(X[:900], y[:900], weight[:900])
    assert_allclose(flat_weights(model), flat_weights(tuned), atol=1e-5)
    assert len(model.module_.head.weight) == (1 if kind in ("binary", "regression") else 3)
    for start in range(900, 1000, 10):
        rows = slice(start, start + 10)
        model.partial_fit(X[rows], y[rows], sample_weight=weight[rows])
        assert true_gap(model, X[: rows.stop], y[: rows.stop], weight[: rows.stop]) < 1e-3
    assert true_gap(model.partial_unfit(X[:99], y[:99]), X[99:], y[99:], weight[99:]) < 1e-9
    assert model.gradient_norm() < 1e-5


@pytest.mark.parametrize("solver", ["csvrg-pl", "sgd"])
@pytest.mark.parametrize("start", ["fit", "partial_fit"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kind", KINDS)
def test_under_the_papers_solvers_both_paths_take_the_same_steps(kind, form, start, solver):
    X, y = make_data(kind, 200)
    if kind in KINDS[:2]:  # the classes arrive one by one, the last first
        X, y = X[np.argsort(-y)], np.sort(y)[::-1]
    X, weight = form(X), np.linspace(0.5, 2, 200)
    params = {
        "solver": solver,
        "refresh_fraction": 0.3,
        "n_steps": 3,
        "max_epochs": 2,
        "alpha": 0.1,
    }
    models = [make_model(kind, module=module, **params) for module in (None, Linear)]
    for model in models:
        getattr(model, start)(X[:20], y[:20], sample_weight=weight[:20])
    for row in range(20, 200, 20):
        for model in models:
            model.partial_fit(X[row : row + 20], y[row : row + 20], sample_weight=weight[row:][:20])
            model.partial_unfit(X[row : row + 2], y[row : row + 2])
        assert_allclose(*map(flat_weights, models), atol=1e-12)
    for ours, theirs in zip(*map(untimed_history, models), strict=True):
        assert {**ours, "new_loss": None} == {**theirs, "new_loss": None}
    assert models[0].gradient_norm() == pytest.approx(models[1].gradient_norm())


def test_a_criterion_alone_runs_the_linear_model_through_skorch():
    X, y = make_data("regression")
    y[:20] += 50
    params = {"criterion": nn.HuberLoss, "criterion__delta": 0.5, "fit_intercept": False}
    model = make_model("regression", alpha=0.1, **params).fit(X, y)

    def objective(w):
        size = np.abs(X @ w - y)
        return np.where(size < 0.5, size**2 / 2, (size - 0.25) / 2).mean() + 0.05 * w @ w

    assert_allclose(model.coef_, optimize.minimize(objective, np.zeros(5)).x, atol=1e-4)
