"""Streams of ordinary and of extreme data, under each solver."""

import tracemalloc
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from sklearn.exceptions import ConvergenceWarning

from benchmarks.datasets import Dataset
from benchmarks.linear import streams
from benchmarks.linear.harness import Bench
from benchmarks.linear.methods import Product
from benchmarks.linear.oracle import Oracle
from tests.helpers import (
    DEFAULTS,
    KINDS,
    flat_weights,
    make_data,
    make_model,
    reloaded,
    true_gap,
    untimed_history,
)

pytestmark = pytest.mark.usefixtures("storage")


def rare_features(n_rows, seed=0):
    """Binary features from common to very rare, as in a table of categories."""
    rng = np.random.default_rng(seed)
    X = 1.0 * (rng.random((n_rows, 40)) < np.geomspace(0.5, 3e-4, 40))
    return X, (X @ rng.normal(size=40) * 1.5 + rng.logistic(size=n_rows) > 0).astype(int)


STREAMS = {
    "add": lambda n, size: streams.adding(n, size),
    "remove": lambda n, size: streams.removing(n, size, n),
    "mix": lambda n, size: streams.mixing(n, size),
    "window": lambda n, size: streams.adding(n, size, window=n // 3),
}


def worst_gap(data, stream, tol, checked=None):
    bench = Bench(data, stream, checked or range(len(stream.calls)))
    return bench.run(Product(data, stream, tol=tol, **DEFAULTS), threads=1).worst_gap


@pytest.mark.parametrize("tol", [1e-4, 1e-8])
@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_call_is_within_tol(kind, stream, tol, regime):
    data = Dataset(*make_data(kind, 2400, 8), classify=kind in KINDS[:2])
    assert worst_gap(data, STREAMS[stream](2400, 150), tol) <= tol


@pytest.mark.parametrize("tol", [1e-4, 1e-8])
@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("load", [load_breast_cancer, load_diabetes, load_digits])
def test_unscaled_real_data_sorted_by_label_is_within_tol(load, stream, tol):
    X, y = load(return_X_y=True)
    X, y = (X[::3, ::2], y[::3]) if load is load_digits else (X, y)
    order = np.argsort(y, kind="stable")
    data = Dataset(X[order], y[order], classify=load is not load_diabetes)
    assert worst_gap(data, STREAMS[stream](len(y), 40), tol) <= tol


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.cluster
def test_calls_of_one_row_from_the_first_are_within_tol(kind):
    data = Dataset(*make_data(kind, 50, 4), classify=kind in KINDS[:2])
    assert worst_gap(data, streams.mixing(50, 1), 1e-4) <= 1e-4


@pytest.mark.parametrize("tol", [1e-4, 1e-7])
def test_rare_features_are_within_tol(tol):
    assert worst_gap(Dataset(*rare_features(8000)), streams.adding(8000, 100), tol) <= tol


@pytest.mark.parametrize("seed", range(3))
def test_a_handful_of_heavily_weighted_positives_are_within_tol(seed):
    X, y = rare_features(20_000, seed)
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.r_[np.flatnonzero(y == 0)[:6000], np.flatnonzero(y)[:15]])
    X, y = X[rows], y[rows]
    model = make_model("binary", class_weight="balanced", max_samples=3000).fit(X[:3000], y[:3000])
    for end in range(3200, len(y), 200):
        model.partial_fit(X[end - 200 : end], y[end - 200 : end])
        held = slice(end - 3000, end)
        weight = 1500 / np.bincount(y[held])[y[held]]
        assert true_gap(model, X[held], y[held], weight) <= 1e-4


def test_two_large_and_nearly_equal_features_are_told_apart(regime):
    X, y = make_data("regression", 1000)
    price = np.exp(10 + X[:, 0])
    X = np.column_stack([price, price + 20 * y, X[:, 1:]])
    assert true_gap(make_model("regression").fit(X, y), X, y) <= 1e-4


@pytest.mark.parametrize("scale", [1e9, 1e15])
@pytest.mark.cluster
def test_one_huge_feature_does_not_hide_the_others(scale, regime):
    X, y = make_data("multiclass", 1000)
    model = make_model("multiclass", alpha=1e-8).fit(X * [scale, 1, 1, 1, 1], y)
    assert model.optimality_gap() <= 1e-4
    expected = Oracle(X, y, classify=True, alpha=1e-8).model.predict_proba(X)
    assert_allclose(model.predict_proba(X * [scale, 1, 1, 1, 1]), expected, atol=0.01)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("where", ["one feature", "every feature", "label", "weight"])
@pytest.mark.cluster
def test_removing_gross_outliers_gives_the_model_that_never_saw_them(kind, where, first, regime):
    X, y = make_data(kind, 1500)
    bad_X, bad_y, weight = X[:4].copy(), y[:4].copy(), np.ones(4)
    bad_y = (bad_y == 0).astype(int) if kind in KINDS[:2] else -bad_y
    if where == "one feature":
        bad_X[:, 0] = 1e9
    elif where == "every feature":
        bad_X *= 1e9
    elif where == "weight":
        weight *= 1e9
    elif kind in KINDS[2:]:
        bad_y *= 1e9
    model = make_model(kind)
    if first:
        model.fit(
            np.vstack([bad_X, X]), np.concatenate([bad_y, y]), np.append(weight, np.ones(1500))
        )
    else:
        model.fit(X[:1400], y[:1400]).partial_fit(bad_X, bad_y, sample_weight=weight)
        model.partial_fit(X[1400:], y[1400:])
    assert model.optimality_gap() <= 1e-4
    assert true_gap(model.partial_unfit(bad_X, bad_y), X, y) <= 1e-4


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_an_outlier_that_the_optimum_fits_does_not_stall_the_solver(kind, regime):
    X, y = make_data(kind, 1500)
    oracle = Oracle(X, y, classify=True)
    far = X[:3] * 1e9
    all_X, all_y = np.vstack([X, far]), np.append(y, oracle.model.predict(far))
    assert oracle.gap(make_model(kind).fit(all_X, all_y)) <= 1.01e-4


@pytest.mark.parametrize("streamed", [False, True])
def test_removing_one_row_takes_effect_although_tol_would_allow_doing_nothing(streamed):
    X, y = rare_features(20_000)
    X = np.column_stack([X, np.arange(20_000) == 7])
    y[7] = 1 - Oracle(X, y, classify=True).model.predict(X[7:8])[0]
    model = make_model("binary")
    for rows in np.array_split(np.arange(20_000), 20 if streamed else 1):
        model.partial_fit(X[rows], y[rows])
    then = Oracle(X, y, classify=True)
    now = Oracle(np.delete(X, 7, 0), np.delete(y, 7), classify=True)
    before = flat_weights(model)
    assert now.gap(model) < 1e-4
    assert abs(model.coef_[0, -1]) > 0.1

    model.partial_unfit(X[7:8], y[7:8])
    assert model.coef_[0, -1] == 0
    moved = np.delete(flat_weights(model) - before, -2)
    wanted = np.delete(flat_weights(now.model) - flat_weights(then.model), -2)
    assert np.linalg.norm(moved - wanted) < 0.2 * np.linalg.norm(wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_a_timestamp_feature_is_no_obstacle(kind, regime):
    X, y = make_data(kind, 2000)
    X = np.round(X * 1024) / 1024
    shift = np.array([1.7e9, 0, 0, 0, 0])
    model = make_model(kind)
    for start in range(0, 2000, 200):
        model.partial_fit(X[start : start + 200] + shift, y[start : start + 200])
    unshifted = model.without_data()
    weights = unshifted._state.model.weights.copy()
    weights[:, -1] += weights[:, :-1] @ shift
    object.__setattr__(unshifted._state.model, "weights", weights)
    assert true_gap(unshifted, X, y) <= 1e-4


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("offset", [10**10, 10**12])
@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_the_bound_allows_for_an_intercept_that_cancels_a_huge_feature(kind, offset, solver):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = 3 * rng.normal(size=(200, 3)) + [offset, 0, 0]
        centred = X - [offset, 0, 0]
        y = centred @ [0.5, 0.3, 0.1] + rng.logistic(size=200)
        y = y > 0 if kind == "binary" else y
        model = make_model(kind, alpha=0.01, tol=1e-9).fit(X, y)
        first, *_, intercept = map(Fraction, flat_weights(model)[0])
        exact = SimpleNamespace(coef_=model.coef_, intercept_=float(intercept + first * offset))
        gap = Oracle(centred, y, classify=kind == "binary", alpha=0.01).gap(exact)
        assert gap <= model.gap_bound_
        assert model.n_grad_evals_ < 300 * len(X)  # it does not chase rounding error


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("scale", [1e7, 1e9, 1e11, 1e13])
def test_the_bound_allows_for_huge_features_that_cancel_each_other(scale, solver):
    exact = np.vectorize(Fraction, otypes=[object])
    for seed in range(4):
        rng = np.random.default_rng(seed)
        start, length = scale * rng.normal(size=60), rng.normal(size=60)
        X, y = np.c_[start, start + length], length + rng.normal(size=60)
        model = make_model("regression", alpha=0.5, tol=1e-9, fit_intercept=False).fit(X, y)
        X, w = exact(X), exact(model.coef_)
        (a, b), (_, c) = X.T @ X / 60 + exact(np.eye(2) / 2)
        g, h = X.T @ (X @ w - exact(y)) / 60 + w / 2
        gap = (c * g * g - 2 * b * g * h + a * h * h) / (a * c - b * b) / 2
        assert float(gap) / y.var() <= model.gap_bound_


def test_a_column_of_large_totals_is_dropped_as_dependent():
    X, y = make_data("regression", 300)
    model = make_model("regression", storage=None).fit(1e9 * np.c_[X, X.sum(axis=1)], y)
    assert model.n_grad_evals_ < 20 * len(X)
    plain = np.c_[X, np.ones(300)]
    wanted = plain @ np.linalg.lstsq(plain, y)[0]
    assert_allclose(model.predict(1e9 * np.c_[X, X.sum(axis=1)]), wanted, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("storage", [None])  # rows on a cluster cannot be pickled
def test_a_pickled_copy_goes_on_exactly(kind, form, regime):
    X, y = make_data(kind, 4000)
    X, weight = form(X), np.random.default_rng(0).uniform(0.5, 2, 4000)
    model = make_model(kind, random_state=None)
    for start in range(0, 4000, 200):
        copy, rows = reloaded(model), slice(start, start + 200)
        for one in (model, copy):
            one.partial_fit(X[rows], y[rows], sample_weight=weight[rows])
        assert start == 0 or (flat_weights(copy) == flat_weights(model)).all()


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.cluster
def test_wide_sparse_rows_are_within_tol_and_never_made_dense(kind):
    rng = np.random.default_rng(0)
    columns = (100_000 * rng.random(12_000) ** 4).astype(np.int32)
    X = sparse.csr_array((rng.random(12_000), columns, np.arange(0, 12_001, 20)), (600, 100_000))
    y = make_data(kind, 600)[1]
    model = make_model(kind)
    tracemalloc.start()
    model.fit(X[:500], y[:500]).partial_fit(X[500:], y[500:]).partial_unfit(X[:50], y[:50])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6  # dense, the rows alone would take 480 MB
    assert true_gap(model, X[50:], y[50:]) <= 1e-4
    assert not np.atleast_2d(model.coef_)[:, X[50:].sum(axis=0) == 0].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("alpha", [0, 1e-4, 1])
def test_optimality_gap_is_an_upper_bound_and_a_tight_one(kind, fit_intercept, alpha, regime):
    X, y = make_data(kind)
    weight = np.arange(300) % 4
    rough = make_model(kind, solver="sgd", max_epochs=1, alpha=alpha, fit_intercept=fit_intercept)
    for model in (
        rough.fit(X, y, weight),
        reloaded(rough).set_params(solver="auto", max_epochs=None),
    ):
        if model is not rough:
            model.fit(X, y, weight)
        gap, saved = true_gap(model, X, y, weight), reloaded(model)
        assert gap - 1e-13 <= model.optimality_gap() <= 1.05 * gap + 2e-6
        assert untimed_history(model) == untimed_history(saved)
        assert (flat_weights(model) == flat_weights(saved)).all()


@pytest.mark.parametrize("kind", KINDS)
def test_no_penalty_with_constant_duplicate_and_empty_features_is_within_tol(kind, narrow_only):
    X, y = make_data(kind, 2000)
    wide = np.column_stack([X, X[:, 0], np.full(2000, 0.3), np.zeros(2000)])
    model = make_model(kind, alpha=0)
    for start in range(0, 2000, 250):
        model.partial_fit(wide[start : start + 250], y[start : start + 250])
    classify = kind in KINDS[:2]
    best, oracle = (Oracle(x, y, classify=classify, alpha=0) for x in (X, wide))
    assert (oracle.value(model) - best.minimum) / best.unit <= 1e-4


@pytest.mark.cluster
def test_reaching_the_work_limit_warns():
    X, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(ConvergenceWarning, match="max_epochs=2"):
        model = make_model("binary", max_epochs=2).fit(X, y)
    assert true_gap(model, X, y) > 1e-4


@pytest.mark.parametrize("y", [[0, 0, 1, 1], [0, 1, 1, 2], [0, 1, 0, 2]])
def test_a_loss_with_no_minimum_warns(y):
    with pytest.warns(ConvergenceWarning, match="no minimum"):
        make_model("binary", alpha=0).fit([[0], [0.5], [1], [2]], y)


@pytest.mark.parametrize("value", [0, 3, 1e9])
def test_constant_targets_are_fitted_without_a_warning(value):
    X, y = make_data("regression")
    model = make_model("regression").fit(X[:100], y[:100])
    model.partial_fit(X[100:], np.full(200, value)).partial_unfit(X[:100], y[:100])
    assert_allclose(model.predict(X), value, rtol=1e-11)
    assert model.optimality_gap() <= 1e-4
