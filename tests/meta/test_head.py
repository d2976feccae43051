"""``adaptation="head"``, and what an adapted estimator does under either adaptation."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from torch import nn

from cfsm_sklearn import CSVRGRegressor, OnlineMetaClassifier, OnlineMetaRegressor, load, save
from cfsm_sklearn._meta import convex
from cfsm_sklearn.modules import MLP, Conv4, Linear
from tests.helpers import make_data, reloaded

X, Y = make_data("multiclass", 240)
IMAGES = np.random.default_rng(0).integers(256, size=(240, 8, 8), dtype=np.uint8)


def draw_sensor(rng, n_rows):
    x = rng.uniform(-1, 1, (n_rows, 2))
    return x, rng.normal(1, 0.3) * np.tanh(3 * x[:, 0]) + rng.normal(0, 0.5)


def learn_sensors(n_tasks, change):
    rng, meta = np.random.default_rng(0), OnlineMetaRegressor(random_state=0)
    for number in range(n_tasks):
        meta.partial_fit(*change(number, *draw_sensor(rng, 20)))
    return meta


@pytest.mark.parametrize("shape", [(6, 20), (50, 3)])
def test_the_solve_matches_ridge_and_a_general_minimiser(shape):
    rng = np.random.default_rng(0)
    features, scores = (
        rng.normal(size=shape) * np.geomspace(0.1, 30, shape[1]),
        rng.normal(size=(shape[0], 3)),
    )
    weight, values, codes = (
        rng.uniform(0, 3, shape[0]),
        rng.normal(size=scores.shape),
        np.arange(shape[0]) % 2,
    )

    def solve(y):
        return convex.solve_head(
            torch.tensor(features), torch.tensor(scores), y, weight, convex.EXACT
        )

    def objective(w):
        logs = log_softmax(scores + features @ w.reshape(-1, 3), axis=1)
        return w @ w / 2 - weight @ logs[np.arange(len(codes)), codes]

    ridge = Ridge(fit_intercept=False).fit(features, values - scores, weight)
    assert_allclose(solve(values), ridge.coef_.T, atol=1e-8)
    best = minimize(objective, np.zeros(3 * shape[1]), jac="3-point", tol=1e-9).x
    assert_allclose(solve(codes).ravel(), best, atol=1e-5)


@pytest.mark.parametrize("y", [np.arange(5) % 3, np.linspace(-1, 1, 15).reshape(5, 3)])
def test_the_gradient_through_the_solve_matches_finite_differences(y):
    rng = np.random.default_rng(0)
    inputs = [torch.tensor(rng.normal(size=(5, k)), requires_grad=True) for k in (2, 3)]
    assert torch.autograd.gradcheck(
        lambda a, b: convex.solve_head(a, b, y, np.ones(5), 1e-12), inputs
    )


@pytest.mark.parametrize("adaptation", ["head", "gradient"])
@pytest.mark.parametrize(
    ("kind", "params", "rows", "y"),
    [
        (OnlineMetaRegressor, {}, pd.DataFrame(X, columns=list("abcde")), X[:, :2] ** 2),
        (
            OnlineMetaClassifier,
            {"module": Conv4, "module__width": 4},
            IMAGES,
            np.array(list("cab"))[Y],
        ),
    ],
)
def test_an_adapted_estimator_is_always_what_adapting_to_its_rows_gives(
    kind, params, rows, y, adaptation, tmp_path
):
    meta = kind(adaptation=adaptation, n_tasks=5, random_state=0, **params).fit(rows, y)

    def check(model, held):
        method = "predict_proba" if kind is OnlineMetaClassifier else "predict"
        found, expected = (
            getattr(one, method)(rows) for one in (model, meta.adapt(rows[held], y[held]))
        )
        assert_allclose(found, expected, atol=1e-6)

    model = meta.adapt(rows[:2], y[:2]).partial_fit(rows[2:12], y[2:12])
    check(model, slice(12))
    model = reloaded(model).partial_unfit(rows[:3], y[:3])
    check(model, slice(3, 12))
    check(reloaded(model.without_data()), slice(3, 12))
    assert b"_meta" not in pickle.dumps(model)
    model = clone(model).set_params(max_samples=10).fit(rows[:14], y[:14], sample_ids=range(14))
    save(model, tmp_path / "model")
    check(load(tmp_path / "model").partial_unfit(sample_ids=range(5, 14)), slice(4, 5))


def test_a_weight_counts_as_copies_and_a_removed_row_leaves_no_bytes():
    meta = OnlineMetaRegressor(n_tasks=5, random_state=0).fit(X[100:], X[100:, 0] ** 2)
    model = clone(meta.adapt(X[:1], Y[:1])).fit(X[:3], Y[:3], sample_weight=[2, 0, 1])
    assert_allclose(model.predict(X), meta.adapt(X[[0, 0, 2]], Y[[0, 0, 2]]).predict(X))
    stored = pickle.dumps(model.partial_unfit(X[:1], Y[:1]))
    assert [row.tobytes() in stored for row in X[[0, 2, -1]]] == [False, True, False]


def test_the_units_of_features_and_targets_change_nothing():
    scale, shift = np.array([1e5, 1e-4]), np.array([1e7, -3])
    plain = learn_sensors(40, lambda _, x, y: (x, y))
    other = learn_sensors(40, lambda _, x, y: (x * scale + shift, 1e6 * y + 1e8))
    x, y = draw_sensor(np.random.default_rng(1), 50)
    moved = x * scale + shift
    found = other.adapt(moved[:5], 1e6 * y[:5] + 1e8).predict(moved)
    assert_allclose((found - 1e8) / 1e6, plain.adapt(x[:5], y[:5]).predict(x), atol=1e-3)
    start = other.module_(torch.tensor(moved)).detach()
    assert_allclose((start - 1e8) / 1e6, plain.module_(torch.tensor(x)).detach(), atol=1e-3)
    weightless = clone(plain.adapt(x, y)).fit(x[:1], y[:1], sample_weight=[1e-20])
    assert_allclose(plain.module_(torch.tensor(x)).detach()[:, 0], weightless.predict(x))


@pytest.mark.parametrize(("odd", "factors"), [(0, (1, 100)), (1, (100, 1)), (50, (100, 100))])
def test_one_task_on_a_far_larger_scale_does_no_lasting_harm(odd, factors):
    def change(number, x, y):
        return (x * factors[0], y * factors[1]) if number == odd else (x, y)

    meta, rng = learn_sensors(90, change), np.random.default_rng(1)
    tasks = [draw_sensor(rng, 60) for _ in range(10)]
    assert np.mean([meta.adapt(x[:5], y[:5]).score(x[5:], y[5:]) for x, y in tasks]) > 0.9


def score_sensors(meta, change):
    rng = np.random.default_rng(1)
    tasks = [change(number, *draw_sensor(rng, 60)) for number in range(10)]
    return np.mean([meta.adapt(x[:5], y[:5]).score(x[5:], y[5:]) for x, y in tasks])


@pytest.mark.parametrize(
    "change",
    [
        lambda number, x, y: (x, y + 1e4 * np.sin(number)),
        lambda number, x, y: (x, (y + 3) * 4 ** np.sin(number)),
        lambda number, x, y: (x * [1, 1 if number % 5 < 2 else 0.01], y),
    ],
    ids=["levels", "sizes", "a column that is mostly calm"],
)
def test_tasks_may_differ_far_more_than_the_rows_of_one(change):
    assert score_sensors(learn_sensors(150, change), change) > 0.8


@pytest.mark.parametrize("level", [1e3, 1e5, 1e7])
def test_the_head_is_solved_where_the_scores_are_far_larger_than_their_errors(level):
    rng = np.random.default_rng(0)
    features, errors = rng.normal(size=(5, 30)) + 2, rng.normal(0, 0.01, (5, 1))
    scores = level + rng.normal(size=(5, 1))
    problem = convex.HeadProblem(features, scores, scores + errors, np.ones(5), classifies=False)
    expected = Ridge(1, fit_intercept=False).fit(features, errors).coef_
    assert_allclose(problem.solve(convex.EXACT).ravel(), expected.ravel(), atol=1e-8)


def test_a_task_of_one_row_is_not_scored_on_a_row_that_it_was_adapted_to():
    meta = OnlineMetaClassifier().partial_fit([[0], [1]], ["a", "b"]).partial_fit([[1]], ["a"])
    assert [(one["n_support"], one["n_query"]) for one in meta.history_] == [(0, 2), (0, 1)]
    assert meta.history_[0]["query_loss"] == pytest.approx(np.log(2))


def test_a_trained_module_is_a_start_in_any_units():
    def change(_, x, y):
        return 100 * x + 500, 1e3 * y + 1e4

    x, y = change(0, *draw_sensor(np.random.default_rng(2), 100))
    start = learn_sensors(40, change).module_
    network = CSVRGRegressor(start, max_epochs=10, random_state=0).fit(x, y)
    assert network.score(x, y) > 0.7
    afresh = OnlineMetaRegressor(random_state=0).partial_fit(x, y).partial_fit(x, y)
    for module in (start, network.module_):
        meta = OnlineMetaRegressor(module, random_state=0).partial_fit(x, y).partial_fit(x, y)
        assert meta.adaptation_ == "head"
        assert score_sensors(meta, change) > score_sensors(afresh, change) + 0.1


def test_a_users_module_that_gets_unscaled_features_warns():
    module = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 1))
    with pytest.warns(ConvergenceWarning, match="scale X"):
        OnlineMetaRegressor(module).partial_fit(1e4 * X, Y)


@pytest.mark.parametrize("module", [MLP, Linear, partial(nn.Linear, 1, 1)])
def test_the_shared_modules_outputs_follow_the_sorted_labels(module):
    x = np.linspace(-1, 1, 20)[:, None]
    meta = OnlineMetaClassifier(module, random_state=0).partial_fit(x[10:], ["yes"] * 10)
    for _ in range(10):
        meta.partial_fit(x, np.where(x[:, 0] > 0, "yes", "no"))
    shared = meta.module_
    scores = shared(torch.tensor([[-1.0], [1.0]]).to(next(shared.parameters())))
    odds = scores[:, -1] - scores[:, :-1].sum(dim=1)
    faint = clone(meta.adapt(x[:2], ["no", "yes"])).fit(x[:2], ["no", "yes"], sample_weight=1e-20)
    assert odds.abs().min() > 1e-3
    assert_allclose(odds.detach(), faint.decision_function(x[[0, -1]]), atol=1e-5)


def test_a_constant_column_is_ignored_until_it_varies():
    def add(x, value):
        return np.column_stack([x, np.broadcast_to(value, len(x))])

    meta = learn_sensors(3, lambda _, x, y: (add(x, 0.1), y))
    x, y = draw_sensor(np.random.default_rng(1), 40)
    model = meta.adapt(add(x, 0.1), y)
    assert_allclose(model.predict(add(x, 1e9)), model.predict(add(x, 0.1)))
    noise = np.random.default_rng(2).normal(size=40)
    meta.partial_fit(add(x, 1e6 * noise), noise)
    assert meta.adapt(add(x, 1e6 * noise)[:20], noise[:20]).score(add(x, 1e6 * noise), noise) > 0.9


def test_a_label_keeps_what_was_learnt_of_it_and_a_new_one_inherits_nothing():
    meta = OnlineMetaClassifier(n_tasks=60, random_state=0).fit(X, Y, classes=[0, 1, 2])
    assert meta.adapt(X[:1], Y[:1]).score(X, Y) > 0.6

    def adapt_faintly(labels):
        return clone(meta.adapt(X[:2], labels)).fit(X[:2], labels, sample_weight=1e-20)

    rows = Y > 0
    meta.partial_fit(X[:6], [0, 1, 2] * 2)
    assert adapt_faintly([1, 2]).score(X[rows], Y[rows]) > 0.7
    assert_allclose(adapt_faintly([7, 8]).predict_proba(X), 0.5)


def test_auto_adapts_the_head_wherever_it_can():
    def choose(*ending, **params):
        module = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3), *ending)
        return OnlineMetaClassifier(module, **params).partial_fit(X, Y)

    assert choose().adaptation_ == choose(nn.Softmax(dim=1)).adaptation_ == "head"
    assert choose(nn.Hardtanh(5, 6)).adaptation_ == choose(inner_steps=2).adaptation_ == "gradient"
    with pytest.raises(ValueError, match=r"torch\.nn\.Linear"):
        choose(nn.Hardtanh(5, 6), adaptation="head")
    with pytest.raises(ValueError, match="inner_steps applies only"):
        choose().set_params(inner_steps=5).adapt(X, Y)


def test_a_round_that_overflows_changes_nothing():
    meta = OnlineMetaRegressor(nn.Linear(5, 1)).partial_fit(X, Y)
    before = pickle.dumps(meta)
    with pytest.raises(ValueError, match="nothing was changed"):
        meta.partial_fit(X * 1e45, Y)
    assert pickle.dumps(meta) == before
