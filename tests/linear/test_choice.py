"""The solver follows the work that it counts, and a small call agrees with the long way."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Lasso

from benchmarks.linear.grid import correlated
from benchmarks.linear.hard import targets
from cfsm_sklearn._linear.narrow import small
from cfsm_sklearn._linear.narrow import solver as narrow
from cfsm_sklearn._linear.narrow.expansion import Expansion
from cfsm_sklearn._linear.wide import solver as wide
from cfsm_sklearn._linear.wide.quasi_newton import Descent
from cfsm_sklearn._training.calls import problem_of
from tests.helpers import flat_weights, make_data, make_model, reloaded, true_gap


def is_narrow(model):
    return model._state.model.state[0].state.expansion is not None


def passes(model):
    return [call["n_grad_evals"] / call["n_samples"] for call in model.history_]


@pytest.mark.parametrize("n_features", [68, 72, 100, 104])
def test_many_classes_take_a_few_passes_whatever_the_width(n_features):
    X, y, *_ = correlated(300, n_features, 10, None)
    model = make_model("multiclass", total_tol=None).fit(X[:3000], y[:3000])
    for end in (3100, 3200, 3300):
        model.partial_fit(X[end - 100 : end], y[end - 100 : end])
    assert not is_narrow(model)
    assert passes(model)[0] < 30
    assert max(passes(model)[1:]) < 14


def test_small_calls_earn_the_hessian_and_large_ones_give_it_up():
    X, y, *_ = correlated(3000, 40, 4, None)
    model = make_model("multiclass").fit(X[:3000], y[:3000])
    assert not is_narrow(model)
    twin = reloaded(model)
    for end in range(3001, 3031):
        for one in (model, twin):
            one.partial_fit(X[end - 1 : end], y[end - 1 : end])
        twin = reloaded(twin)
    assert is_narrow(model)
    assert (flat_weights(model) == flat_weights(twin)).all()
    assert true_gap(model, X[:3030], y[:3030]) <= model.gap_bound_
    for _ in range(2):
        model.partial_fit(X[4000:], y[4000:][::-1]).partial_unfit(X[4000:], y[4000:][::-1])
    assert not is_narrow(model)
    assert true_gap(model, X[:3030], y[:3030]) <= model.gap_bound_ <= 0.1 / 3030


def test_newtons_method_goes_on_where_lbfgs_gives_up(monkeypatch, wide_only):
    monkeypatch.setattr(wide, "descend", lambda _, start, *rest: Descent(start, 1.0))
    X, y = make_data("multiclass", 400)
    model = make_model("multiclass", tol=1e-9).fit(X[:300], y[:300]).partial_fit(X[300:], y[300:])
    assert true_gap(model, X, y) - 1e-13 <= model.gap_bound_ <= 1e-9


@pytest.mark.parametrize("alpha", [1e-3, 0.1])
def test_a_lasso_with_a_weight_for_nearly_every_row_proves_tol(alpha):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(65, 2100)) + 50 * rng.normal(size=2100)
    y = X[:, :10].sum(axis=1) + rng.normal(size=65)
    model = make_model("regression", alpha=alpha, l1_ratio=1.0, tol=1e-9).fit(X[:60], y[:60])
    assert model.partial_fit(X[60:], y[60:]).gap_bound_ <= 1e-9
    peer = Lasso(alpha, tol=1e-9, warm_start=True)
    peer.coef_ = model.coef_.copy()  # from here, it goes on only if its own duality gap is large
    np.testing.assert_allclose(peer.fit(X, y).coef_, model.coef_, atol=1e-6)
    assert max(passes(model)) < 60


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("loss", ["binary", "squared_error", "poisson"])
def test_the_kernel_of_a_small_call_takes_the_same_step_and_proves_the_same(
    loss, form, monkeypatch
):
    rng, update, done = np.random.default_rng(0), small.update, []
    X = rng.normal(size=(4200, 6)) * (rng.random((4200, 6)) < 0.7)
    y, weight = targets(loss, X.sum(axis=1) / 3, rng), rng.uniform(0.5, 2, 4200)
    weight[4050], X = 0, form(X)
    options = {"C": 1.0, "max_samples": 4100, "fit_intercept": loss != "poisson"}
    options |= {} if loss == "binary" else {"loss": loss}
    found = []
    for way in (lambda *given: done.append(update(*given)) or done[-1], lambda *_: None):
        monkeypatch.setattr(small, "update", way)
        model = make_model(loss, **options).fit(X[:3000], y[:3000], weight[:3000])
        model.partial_fit(X[3000:4000], y[3000:4000], sample_weight=weight[3000:4000])
        for start in range(4000, 4200, 5):
            rows = slice(start, start + 5)
            model.partial_fit(X[rows], y[rows], sample_weight=weight[rows])
            if start % 4 == 0:
                model.partial_unfit(X[start - 3 : start + 1 : 3], y[start - 3 : start + 1 : 3])
        lines = [(line["gap_bound"], line["new_loss"] or 0) for line in model.history_]
        found.append(np.append(flat_weights(model), lines))
    assert sum(one is not None for one in done) > 30
    np.testing.assert_allclose(*found, rtol=1e-6)


@pytest.mark.parametrize("loss", ["binary", "multiclass", "poisson"])
def test_the_bound_without_a_pass_is_at_least_what_a_pass_finds(loss, monkeypatch, narrow_only):
    bound, shares = narrow.bound_without_pass, []

    def compare(objective, expansion, step):
        found = objective.variant()
        found.on_progress = None
        gap = step.total_gap(expansion.check(found, step.w).gap)
        if (proven := bound(objective, expansion, step)) < np.inf:
            shares.append(gap / proven)
        return proven

    monkeypatch.setattr(narrow, "bound_without_pass", compare)
    # Where all rows move alike, the two are close.
    rng = np.random.default_rng(0)
    X = rng.choice([-1.0, 1.0], size=(1500, 1))
    y = targets(loss, X[:, 0] * np.linspace(0.1, 1, 1500) ** 4, rng)
    options = {"loss": loss} if loss == "poisson" else {}
    model = make_model(loss, tol=1e-3, total_tol=None, fit_intercept=False, **options)
    model.fit(X[:600], y[:600])
    for start in range(600, 1500, 10):
        model.partial_fit(X[start : start + 10], y[start : start + 10])
    assert 0.2 < max(shares) <= 1


@pytest.mark.parametrize("growth", [0.25, 1.0, 4.0])
def test_the_bound_without_a_pass_is_exact_where_all_rows_move_alike(growth):
    X, y = np.ones((40, 1)), np.arange(40) % 2
    model = make_model("binary", fit_intercept=False, class_weight="balanced").fit(X, y)
    state = model._state
    problem = problem_of(state, state.training)
    ((then, _),) = state.model.objectives(problem)
    ((now, _),) = state.model.objectives(problem._replace(class_weight=np.full(2, growth)))
    # Each row is expanded at the score 0, checked at 0.1, and then moved on to 0.3.
    expansion, checked = Expansion.at(then, np.zeros((1, 1))), np.full((1, 1), 0.1)
    spread = expansion.check(then, checked).spread
    expansion = expansion.recentre(then, checked, checked, spread, goal=1.0)
    stiffness = 0.2**2 * now.total_weight / 4
    psi = np.exp(-0.3) + 0.7 * np.log(0.7) - 0.7**2
    assert expansion.gap_without_pass(now, 0.2, stiffness) == pytest.approx(psi / 4, rel=1e-9)
