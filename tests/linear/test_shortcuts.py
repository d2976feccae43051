"""What makes a call cheap: running sums, bounds without a pass, fewer columns, and threads."""

import threading
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.datasets import Dataset
from benchmarks.linear import streams
from cfsm_sklearn._linear.narrow import solver as narrow
from cfsm_sklearn._linear.narrow.expansion import Expansion
from cfsm_sklearn._linear.progress import Solution, Stop
from cfsm_sklearn._linear.wide import solver as wide
from cfsm_sklearn._linear.wide.preconditioner import Preconditioner
from cfsm_sklearn._rows import memory, segments, threads
from tests.helpers import KINDS, flat_weights, make_data, make_model, reloaded, true_gap
from tests.linear.test_streams import rare_features, worst_gap


@pytest.mark.parametrize("kind", KINDS)
def test_a_one_row_call_reads_no_other_row_and_moves_as_the_optimum_does(kind):
    X, y = make_data(kind, 5001)
    model, exact = make_model(kind).fit(X[:5000], y[:5000]), make_model(kind, tol=1e-16)
    optimum = flat_weights(exact.fit(X[:5000], y[:5000]))
    for call, row, held in (
        (model.partial_fit, 5000, slice(None)),
        (model.partial_unfit, 0, slice(1, None)),
    ):
        before, was = flat_weights(model), optimum
        call(X[row : row + 1], y[row : row + 1])
        assert model.history_[-1]["n_grad_evals"] <= 3
        optimum = flat_weights(exact.fit(X[held], y[held]))
        error = (flat_weights(model) - before) - (optimum - was)
        assert np.linalg.norm(error) < 0.2 * np.linalg.norm(optimum - was)


@pytest.mark.parametrize("kind", KINDS)
def test_with_many_rows_held_most_calls_read_only_their_own(kind):
    X, y = make_data(kind, 40_300, 5)
    model = make_model(kind).fit(X[:40_000], y[:40_000])
    for start in range(0, 300, 10):
        model.partial_fit(X[40_000 + start :][:10], y[40_000 + start :][:10])
        model.partial_unfit(X[start : start + 10], y[start : start + 10])
    assert sum(call["n_grad_evals"] > 10 for call in model.history_[1:]) <= 1
    assert true_gap(model, X[300:], y[300:]) <= model.gap_bound_ <= 1e-4


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_the_sums_are_those_of_each_rows_own_expansion(class_weight):
    X, y = make_data("binary", 1500)
    model = make_model("binary", tol=1e-7, class_weight=class_weight).fit(X[:1000], y[:1000])
    for start in range(0, 500, 20):
        model.partial_fit(X[1000 + start :][:20], y[1000 + start :][:20])
        model.partial_unfit(X[start : start + 20 : 2], y[start : start + 20 : 2])
    expansion, held = model._state.model.state[0].state.expansion, np.r_[1:500:2, 500:1500]
    rows = np.column_stack([X, np.ones(1500)])
    scores = rows @ expansion.centre[0]
    points = scores.copy()
    points[expansion.serials] = expansion.points[0]
    assert 100 < np.sum(abs(points - scores)[held] > 1e-3) < len(held)
    proba = 1 / (1 + np.exp(-points))
    curvature = proba * (1 - proba)
    slopes = proba - y + curvature * (scores - points)
    sums = expansion.sums.weighted(np.ones(2) if class_weight else None)
    np.testing.assert_allclose(sums.gradient[0], slopes[held] @ rows[held], atol=1e-11)
    np.testing.assert_allclose(sums.hessian, (rows.T * curvature)[:, held] @ rows[held])


def test_hubers_sums_keep_their_damping_when_the_wide_solver_takes_over(monkeypatch):
    def stalled(objective, *_):
        objective.loss = replace(objective.loss, damping=0.5)
        solution = Solution(objective.baseline(), np.inf, Stop.STALLED)
        return narrow.Outcome(solution, Expansion.at(objective, solution.w), True)

    X, y = make_data("regression")
    model = make_model("regression", loss="huber", huber_delta=0.3, tol=1e-9)
    with monkeypatch.context() as patch:
        patch.setattr(narrow, "solve", stalled)
        model.fit(X, y)
    state = model._state.model.state[0].state
    size = np.abs(state.expansion.centre[0, -1] - y)
    curvature = np.where(size > 0.3, state.damping * 0.3 / size, 1)
    assert state.expansion.sums.weighted(None).hessian[-1, -1] == pytest.approx(curvature.sum())
    assert true_gap(model.partial_unfit(X[:5], y[:5]), X[5:], y[5:]) <= model.gap_bound_ + 1e-13


@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("order", ["by label", "by a feature", "by misfit"])
def test_small_calls_that_all_push_one_way_stay_within_tol(kind, order):
    X, y = make_data(kind, 4000, 4)
    scores = make_model(kind).fit(X, y).predict(X)
    key = {"by label": y, "by a feature": abs(X[:, 0]), "by misfit": abs(scores - y)}[order]
    rows = np.r_[:3000, 3000 + np.argsort(key[3000:], kind="stable")]
    data = Dataset(X[rows], y[rows], classify=kind != "regression")
    stream = streams.adding(4000, 4, start=3000, window=3500)
    assert worst_gap(data, stream, 1e-4, range(0, 251, 7)) <= 1e-4


@pytest.mark.parametrize("classify", [True, False])
def test_a_group_that_leaves_row_by_row_takes_its_curvature_with_it(classify):
    X, y = rare_features(6000)
    y = y if classify else y + X[:, 22] * np.random.default_rng(0).normal(3, 3, 6000)
    model, held = (
        make_model("binary" if classify else "regression", alpha=1e-6).fit(X, y),
        np.ones(6000, bool),
    )
    group = np.flatnonzero(X[:, 22])
    for number, row in enumerate(group[np.argsort(y[group])]):
        model.partial_unfit(X[row : row + 1], y[row : row + 1])
        held[row] = False
        if number % 6 == 0 or number > len(group) - 6:
            assert true_gap(model, X[held], y[held]) <= 1e-4
    assert not model.coef_.ravel()[22]


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_rows_that_keep_coming_and_going_leave_no_drift(kind):
    X, y = make_data(kind, 5000)
    X = np.column_stack([X, np.arange(5000) < 200])
    model, rows = make_model(kind).fit(X, y), np.tile([0, 0, 0, 0, 0, 1.0], (20, 1))
    labels = np.full(20, 1 if kind == "binary" else y.mean() + 1.5 * y.std())
    for cycle in range(40):
        model.partial_fit(rows, labels).partial_unfit(rows, labels)
        assert cycle % 4 or true_gap(model, X, y) <= 1e-4


def test_one_row_calls_on_separable_classes_are_within_tol():
    X = np.random.default_rng(0).normal(size=(450, 10))
    y = 1 * (X[:, 0] > 0)
    model = make_model("binary", alpha=1e-6, tol=1e-7).fit(X[:300], y[:300])
    for end in range(301, 400):
        model.partial_fit(X[end - 1 : end], y[end - 1 : end])
        assert true_gap(model, X[:end], y[:end]) <= 1e-7


def test_rows_that_came_since_the_last_pass_can_leave_and_a_copy_goes_on_exactly():
    X, y = make_data("binary", 5400)
    model = make_model("binary").fit(X[:5000], y[:5000])
    for start in range(5000, 5020, 4):
        model.partial_fit(X[start : start + 4], y[start : start + 4])
    assert [call["n_grad_evals"] for call in model.history_[1:]] == [4] * 5
    twin = reloaded(model)
    for one in (model, twin):
        one.partial_unfit(X[4998:5003], y[4998:5003]).set_params(tol=1e-9).partial_fit(
            X[5020:], y[5020:]
        )
    assert (flat_weights(model) == flat_weights(twin)).all()
    held = np.r_[:4998, 5003:5400]
    assert true_gap(model, X[held], y[held]) <= 1e-9


@pytest.mark.parametrize("kind", ["multiclass", "regression"])
def test_hashed_features_are_solved_in_the_columns_in_use(kind, monkeypatch):
    widths, solve = [], wide.solve
    monkeypatch.setattr(
        wide, "solve", lambda *given: widths.append(given[0].width) or solve(*given)
    )
    rng, (_, y) = np.random.default_rng(0), make_data(kind, 900)
    # The vocabulary drifts, so features keep coming and, through the window, going.
    words = (np.arange(900)[:, None] * 3 + rng.integers(2500, size=(900, 8))) * 7 % 20_000
    X = sparse.csr_array(
        (np.full(words.size, 0.3), words.ravel(), np.arange(901) * 8), (900, 20_000)
    )
    X.sum_duplicates()
    model, weight = (
        make_model(kind, alpha=1e-3).fit(X[:500], y[:500]),
        1.0 * (np.arange(900) != 520),
    )
    for end in range(550, 901, 50):
        twin, rows = reloaded(model), slice(end - 50, end)
        for one in (model, twin):
            one.set_params(max_samples=600).partial_fit(X[rows], y[rows], None, weight[rows])
        assert end > 600 or (flat_weights(model) == flat_weights(twin)).all()
        held = np.flatnonzero(weight[:end] * (np.arange(end) >= end - 600))
        assert true_gap(model, X[held], y[held]) <= 1e-4
        assert set(X[held].indices) == set(np.atleast_2d(model.coef_)[0].nonzero()[0])
        assert widths[-1] == len(set(X[held].indices)) + 1


@pytest.mark.parametrize("unit", [1e-60, 1, 1e45])
@pytest.mark.parametrize(("copies", "dtype"), [(1, np.float32), (3, np.float64)])
def test_the_correlations_are_in_single_precision_only_where_that_loses_nothing(
    unit, copies, dtype, wide_only
):
    X, y = make_data("regression", 600)
    X = np.tile(X, copies)
    model = make_model("regression", alpha=1e-9, tol=1e-12).fit(X[:500], unit * y[:500])
    model.partial_fit(X[500:], unit * y[500:])
    assert model._state.model.state[0].state.memory.kept.inverse_correlations.dtype == dtype
    exact = Ridge(alpha=600 * 1e-9, solver="svd").fit(X, y)
    np.testing.assert_allclose(model.predict(X) / unit, exact.predict(X), atol=1e-4)


def test_a_mended_preconditioner_is_the_one_that_bfgs_gives():
    rng = np.random.default_rng(0)
    first, second = (np.cov(rng.normal(size=(6, 20))) for _ in range(2))
    base = Preconditioner(np.zeros((1, 6)), rng.uniform(1, 2, (1, 6)), first)
    steps, expected = rng.normal(size=(4, 6)), base.solve(np.eye(6), False)
    for step, change in zip(steps, steps @ second, strict=True):
        away = np.eye(6) - np.outer(step, change) / (step @ change)
        expected = away @ expected @ away.T + np.outer(step, step) / (step @ change)
    np.testing.assert_allclose(base.mend(steps, steps @ second).solve(np.eye(6), False), expected)


def test_a_pass_keeps_to_blass_threads_and_puts_their_count_back():
    for limit in (1, 2):
        seen = []
        with threadpool_limits(limit):
            counts = [pool["num_threads"] for pool in threadpool_info()]
            meeting = threading.Barrier(limit, timeout=30)

            def work(job, meeting=meeting):
                meeting.wait()
                return job, threading.get_ident(), threads._blas().lib_controllers[0].num_threads

            threads.in_order(work, range(10), seen.append)
            with threads.take_threads():  # as a solver does, around all its passes
                threads.in_order(work, range(10, 20), seen.append)
            assert [pool["num_threads"] for pool in threadpool_info()] == counts
        jobs, workers, blas = zip(*seen, strict=True)
        assert (jobs, set(blas)) == (tuple(range(20)), {1})
        assert len(set(workers[:10])) == len(set(workers[10:])) == limit


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_many_blocks_and_segments_give_one_model_on_any_thread_count(form, monkeypatch):
    monkeypatch.setattr(memory, "BLOCK_BYTES", 1 << 17)
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1 << 16)
    monkeypatch.setattr("cfsm_sklearn._linear.objective.THREADED_WORK", 0)
    (X, y), found = make_data("multiclass", 15_000), []
    for limit in (1, 2):
        with threadpool_limits(limit):
            model = make_model("multiclass").fit(form(X[:13_000]), y[:13_000])
            model.partial_unfit(X[:13_000:5], y[:13_000:5]).partial_fit(
                form(X[13_000:]), y[13_000:]
            )
            found.append(flat_weights(model))
    np.testing.assert_allclose(*found, rtol=1e-12)
    held = np.setdiff1d(range(15_000), range(0, 13_000, 5))
    assert true_gap(model, X[held], y[held]) <= 1e-4


def test_peak_memory_stays_near_the_rows_own(monkeypatch):
    monkeypatch.setattr(memory, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1 << 19)
    X, y = make_data("binary", 50_000, 40)
    X, model = X.astype(np.float32), make_model("binary")
    make_model("binary").fit(X[:9], y[:9]).partial_unfit(X[:1], y[:1])  # compiles the kernels
    tracemalloc.start()
    for rows in np.split(np.arange(50_000), [30_000, 40_000]):
        model.partial_fit(X[rows[0] : rows[-1] + 1], y[rows])
    for start in range(5):
        model.partial_unfit(X[start::25], y[start::25])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * X.nbytes + 100 * len(X)


def test_the_scores_of_many_classes_are_not_all_kept(monkeypatch):
    monkeypatch.setattr(memory, "BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr("cfsm_sklearn._linear.objective.SMALL_BYTES", 0)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 46))
    y = (X + rng.gumbel(size=X.shape)).argmax(axis=1)
    model = make_model("multiclass", alpha=0.01).fit(X[:300], y[:300])  # compiles the kernels
    tracemalloc.start()
    with threadpool_limits(1):
        model.fit(X[:7000], y[:7000]).partial_fit(X[7000:], y[7000:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * X.nbytes + 100 * len(X)
    assert true_gap(model, X, y) <= 1e-4


def test_a_narrow_model_that_keeps_no_scores_takes_the_same_steps(monkeypatch, narrow_only):
    (X, y), found = make_data("multiclass", 900), []
    for kept_bytes in (0, 1 << 30):
        monkeypatch.setattr("cfsm_sklearn._linear.objective.KEPT_BYTES", kept_bytes)
        model = make_model("multiclass")
        for rows in np.split(np.arange(900), 30):
            model.partial_fit(X[rows], y[rows])
        found.append(flat_weights(model))
    np.testing.assert_array_equal(*found)
