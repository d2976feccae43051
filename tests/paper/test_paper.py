import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from cfsm_sklearn._paper.objective import correct_gradient
from cfsm_sklearn._rows import MemoryRows
from tests.helpers import flat_weights, make_data, make_model

ALPHA = 0.05


@pytest.fixture
def draws(monkeypatch):
    """The ranks of each batch that a solver samples."""
    seen, take = [], MemoryRows.take
    monkeypatch.setattr(
        MemoryRows, "take", lambda rows, ranks: seen.append(ranks) or take(rows, ranks)
    )
    return seen


def row_gradient(kind, x, y, w):
    x = np.append(x, 1)
    prediction = expit(x @ w) if kind == "binary" else x @ w
    return (prediction - y) * x + ALPHA * np.append(w[:-1], 0)


def algorithms_1_and_2(gradient, n, samples, refresh, rates, width):
    """The paper's two boxes. ``gradient(j, x)`` is that of ``f_j``; yields each stage's output."""
    x = {1: np.zeros(width)}
    for rate in rates:
        x[1] = x[1] - rate * gradient(1, x[1])
    estimator, prev, update = gradient(1, x[1]), 1, False
    yield x[1]
    for i in range(2, n + 1):
        if i - prev >= refresh * i:
            estimator = sum(gradient(j, x[i - 1]) for j in range(1, i + 1)) / i
            prev, update = i - 1, True
        else:
            estimator = (1 - 1 / i) * estimator + gradient(i, x[prev]) / i
        x[i] = x[i - 1]
        for rate in rates:
            u = next(samples)
            x[i] = x[i] - rate * (gradient(u, x[i]) - gradient(u, x[prev]) + estimator)
        if update:
            estimator = sum(gradient(j, x[i]) for j in range(1, i + 1)) / i
            prev, update = i, False
        yield x[i]


@pytest.mark.parametrize("kind", ["regression", "binary"])
@pytest.mark.parametrize("refresh", [0.01, 0.23, 2])
@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.1] * 4),
        ("linear", [0.1, 0.07, 0.04, 0.01]),
        (lambda t: 1 / (t + 10), [1 / 10, 1 / 11, 1 / 12, 1 / 13]),
    ],
)
def test_csvrg_pl_follows_the_paper_step_for_step(kind, refresh, schedule, rates, draws):
    # Each f_j is the mean of two rows, one of each class, so that stage 1 has a loss too.
    X, y = make_data(kind, 80, 3)
    y = np.arange(80) % 2 if kind == "binary" else y
    model = make_model(kind, solver="csvrg-pl", alpha=ALPHA, n_steps=4, batch_size=1, lr=0.1)
    model.set_params(lr_schedule=schedule, refresh_fraction=refresh)
    ours = [flat_weights(model.partial_fit(X[i : i + 2], y[i : i + 2]))[0] for i in range(0, 80, 2)]

    def gradient(j, w):
        rows = j if isinstance(j, np.ndarray) else (2 * j - 2, 2 * j - 1)
        return np.mean([row_gradient(kind, X[row], y[row], w) for row in rows], axis=0)

    naive = list(algorithms_1_and_2(gradient, 40, iter(draws), refresh, rates, 4))
    assert len(draws) == 39 * 4
    assert_allclose(ours, naive, atol=1e-12)


def test_sgd_steps_on_draws_from_all_the_rows_held(draws):
    X, y = make_data("regression", 40, 3)
    model = make_model("regression", solver="sgd", alpha=ALPHA, lr=0.1, lr_schedule="constant")
    model.partial_fit(X[:30], y[:30]).partial_fit(X[30:], y[30:])
    w = np.zeros(4)
    for batch in draws:
        w = w - 0.1 * np.mean([row_gradient("regression", X[u], y[u], w) for u in batch], axis=0)
    assert [len(batch) for batch in draws] == [100] * 20
    assert set(np.concatenate(draws[10:])) == set(range(40))
    assert_allclose(flat_weights(model)[0], w)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_the_anchor_gradient_stays_exact_through_additions_and_removals(class_weight):
    X, y = make_data("binary", 200, 3)
    X[70] = 1e9
    y[70] = 1 - y[70]
    weight, held = np.random.default_rng(0).uniform(0.5, 2, 200), []
    model = make_model("binary", solver="csvrg-pl", alpha=ALPHA, refresh_fraction=0.4)
    model.set_params(class_weight=class_weight)
    for start in range(0, 200, 10):
        rows = list(range(start, start + 10))
        for leaving in ([], rows[:3]):
            if leaving:
                model.partial_unfit(sample_ids=leaving)
            else:
                model.partial_fit(X[rows], y[rows], sample_weight=weight[rows], sample_ids=rows)
            held = [row for row in sorted({*held, *rows}) if row not in leaving]
            s = weight[held]
            if class_weight:
                s = s * (s.sum() / (2 * np.bincount(y[held], s)))[y[held]]
            anchor = model._state.model.state
            z = anchor.point[0]
            expected = s @ [row_gradient("binary", X[u], y[u], z) for u in held] / s.sum()
            actual = anchor.gradient[0] / s.sum() + ALPHA * np.append(z[:-1], 0)
            assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)
    assert 1 < sum(call["anchor_moved"] for call in model.history_) < 20


def test_the_estimator_is_unbiased():
    X, y = make_data("binary", 12, 3)
    weight = np.arange(12.0)
    model = make_model("binary", solver="csvrg-pl", alpha=ALPHA, refresh_fraction=0.9)
    model.partial_fit(X[:9], y[:9], sample_weight=weight[:9])
    model.partial_fit(X[9:], y[9:], sample_weight=weight[9:]).partial_unfit(X[-1:], y[-1:])
    [(objective, _)] = model._state.model.objectives(model._problem(model._state))
    w = np.array([[1, -2, 0.5, 0.3]])
    every_batch = [objective.rows.take(np.array(u)) for u in itertools.product(range(11), repeat=2)]
    estimates = [correct_gradient(objective, w, model._state.model.state, b) for b in every_batch]
    rows = [row_gradient("binary", X[u], y[u], w[0]) for u in range(11)]
    assert np.std(estimates, axis=0).min() > 0.01
    assert_allclose(np.mean(estimates, axis=0)[0], np.average(rows, axis=0, weights=weight[:11]))


@pytest.mark.parametrize("refresh", [0.05, 0.3])
def test_the_gradient_count_is_within_corollary_1(refresh):
    n, steps = 400, 3
    X, y = make_data("regression", n, 2)
    model = make_model("regression", solver="csvrg-pl", n_steps=steps, batch_size=1)
    model.set_params(refresh_fraction=refresh)
    expected, prev = steps + 1, 1
    for i in range(1, n + 1):
        model.partial_fit(X[i - 1 : i], y[i - 1 : i])
        if i > 1 and i - prev >= refresh * i:
            expected, prev = expected + 2 * steps + i + (1 if prev == i - 1 else i), i
        elif i > 1:
            expected += 2 * steps + 1
    assert model.n_grad_evals_ == expected
    assert expected <= 2 * n * steps + 2 * n * math.ceil(math.log(n) / refresh)


@pytest.mark.parametrize("solver", ["csvrg-pl", "sgd"])
@pytest.mark.parametrize("kind", ["multiclass", "multioutput"])
def test_fit_with_default_steps_comes_near_the_optimum(solver, kind):
    model = make_model(kind, solver=solver, max_epochs=100).fit(*make_data(kind))
    assert model.optimality_gap() < 0.01
    assert model.n_grad_evals_ == 300 * (100 + (solver == "csvrg-pl"))


def test_divergence_is_undone_and_says_what_to_lower():
    X, y = make_data("regression")
    model = make_model("regression", solver="csvrg-pl").fit(X, y)
    before = flat_weights(model)
    with pytest.raises(ValueError, match="Lower lr"):
        model.set_params(lr=1e3, n_steps=200).partial_fit(X, y)
    assert model.n_samples_ == 300
    assert (flat_weights(model) == before).all()
