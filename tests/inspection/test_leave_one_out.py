import copy
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.stats import spearmanr
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as LDA
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from torch import nn

from benchmarks.linear.hard import LOSSES, targets
from cfsm_sklearn import make_incremental_pipeline
from cfsm_sklearn._rows.sharded import store
from cfsm_sklearn.inspection import (
    _hessian,
    _left_out,
    _optimum,
    alpha_path,
    coef_table,
    leave_one_out,
    row_influence,
)
from tests.helpers import make_data, make_model
from tests.inspection.helpers import compared, losses_of, predicted, refit_without
from tests.linear.test_families import model_of


def data(loss, n_rows=200, seed=0):
    """With heavy tails, and a level that only three rows have."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.standard_t(4, (n_rows, 5)), np.arange(n_rows) < 3])
    return X, targets(loss, X @ [0.5, -0.4, 0.3, 0, 0, 1], rng)


def chosen(result, count=24):
    """Half of them of the highest leverage."""
    order = np.argsort(-result.leverages)
    return np.r_[order[: count // 2], order[count // 2 :: len(order) // count * 2]][:, None]


def assert_near_refits(result, model, X, y, groups, weight=None):
    ratio, recovered = compared(result, model, X, y, groups, weight)
    assert abs(ratio - 1) < 0.03
    assert recovered > 0.9


@pytest.fixture
def no_refits(monkeypatch):
    monkeypatch.setattr(_left_out.LeftOut, "refine", lambda *_: None)


@pytest.mark.parametrize("by", [None, True])
@pytest.mark.parametrize("shape", [(40, 4), (20, 70)])
@pytest.mark.parametrize("options", [{"alpha": 0.3}, {"C": 0.2, "fit_intercept": False}])
def test_ridge_is_exact(options, shape, by, storage, no_refits):
    (X, y), rng = make_data("multioutput", *shape), np.random.default_rng(0)
    weight, ids = rng.lognormal(size=len(y)) * (np.arange(len(y)) != 5), rng.zipf(1.6, len(y))
    model = make_model("regression", **options).fit(X, y, weight, sample_ids=ids)
    result = leave_one_out(model, by=by)
    for row in range(len(y)):
        kept = ids != ids[row] if by else np.arange(len(y)) != row
        penalty = 5 if "C" in options else 0.3 * weight[kept].sum()
        peer = Ridge(penalty, fit_intercept=model.fit_intercept).fit(X[kept], y[kept], weight[kept])
        assert_allclose(result.predictions[row], peer.predict(X[row : row + 1])[0], atol=1e-9)
    assert_allclose(result.losses, ((result.predictions - y) ** 2).sum(axis=1) / 2)
    assert not result.errors.any()


def test_ridge_is_exact_beside_a_timestamp_and_a_duplicate():
    X, y = make_data("regression", 50)
    X = np.round(X * 1024) / 1024
    odd = np.column_stack([X[:, 0] + 1.7e9, X[:, 1:], X[:, 1]])
    plain, hard = (leave_one_out(make_model("regression", alpha=0).fit(x, y)) for x in (X, odd))
    assert_allclose(hard.predictions, plain.predictions, atol=1e-5)
    assert_allclose(hard.leverages.sum(), 6, atol=1e-5)


@pytest.mark.parametrize("penalty", [{}, {"l1_ratio": 1.0, "alpha": 0.01}, {"bounds": (0, 0.4)}])
@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_is_near_real_refits(loss, penalty):
    (X, y), weight = data(loss), np.random.default_rng(0).uniform(0.3, 2, 200)
    penalty = {"C": 1.0} if loss == "multiclass" and "bounds" in penalty else penalty
    model = model_of(loss, **{"alpha": 1e-3, **penalty}).fit(X, y, sample_weight=weight)
    result = leave_one_out(model)
    assert_near_refits(result, model, X, y, chosen(result), weight)
    assert result.reliable.all()


@pytest.mark.parametrize("loss", ["binary", "multiclass", "poisson", "huber"])
def test_whole_ids_are_near_real_refits(loss, storage):
    (X, y), customer = data(loss, 300), np.random.default_rng(0).zipf(1.3, 300) % 97
    ids = {"order": np.arange(300), "customer": [f"c{one}" for one in customer]}
    model = model_of(loss, alpha=1e-3).fit(sparse.csr_array(X), y, sample_ids=ids)
    groups = [np.flatnonzero(customer == one) for one in np.unique(customer)[:20]]
    assert_near_refits(leave_one_out(model, by="customer"), model, X, y, groups)


def test_whole_ids_of_sparse_rows_with_some_coefficients_held_in_place():
    (X, y), ids = data("poisson"), np.arange(200) // 4
    model = model_of("poisson", bounds=(0, None)).fit(sparse.csr_array(X), y, sample_ids=ids)
    assert not model.coef_.all()
    groups = np.arange(40).reshape(10, 4)
    assert_near_refits(leave_one_out(model, by=True), model, X, y, groups)


@pytest.mark.parametrize("options", [{"alpha": 0.1}, {"C": 0.01}])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 4}])
@pytest.mark.parametrize("loss", ["binary", "multiclass"])
def test_one_step_allows_for_the_penalty_and_class_weights(loss, class_weight, options, no_refits):
    X, y = make_data(loss, 300)
    model = model_of(loss, class_weight=class_weight, **options).fit(X, y)
    assert compared(leave_one_out(model), model, X, y, np.arange(10)[:, None])[1] > 0.98


def test_nearly_separable_rows_are_refitted_or_else_flagged(monkeypatch):
    X, y = load_breast_cancer(return_X_y=True)
    X = StandardScaler().fit_transform(X)
    model = make_model("binary", alpha=1e-5).fit(X, y)
    result = leave_one_out(model)
    assert_near_refits(result, model, X, y, chosen(result))
    monkeypatch.setattr(_left_out, "n_affordable", lambda _: 0)
    rough = leave_one_out(model)
    wrong = np.abs(rough.losses - result.losses) > 0.25
    assert wrong.any()
    assert not rough.reliable[wrong].any()
    assert "not reliable for" in repr(rough)


def test_rows_that_nothing_can_replace_get_no_number():
    X, y = make_data("regression", 30)
    result = leave_one_out(make_model("regression", alpha=0).fit(np.c_[X, np.arange(30) == 4], y))
    assert np.flatnonzero(np.isnan(result.predictions)).tolist() == [4]
    assert np.flatnonzero(~result.reliable).tolist() == [4]
    model = make_model("binary").fit(X, ["typo", *np.where(y[1:] > 0, "yes", "no")])
    result = leave_one_out(model)
    assert (result.predictions[0, 1], result.losses[0], result.reliable[0]) == (0, np.inf, False)
    assert np.isfinite(result.mean_loss)


@pytest.mark.parametrize("loss", ["gamma", "squared_error"])
def test_rounding_does_not_hide_that_a_row_alone_fixes_a_coefficient(loss):
    X, y = data("gamma", 100)
    for offset in range(200, 1200, 100):
        x = np.column_stack([X[:, :3] + offset, X[:, 0] + X[:, 1] + 2 * offset])
        x[7, 3] += 0.5
        result = leave_one_out(model_of(loss, alpha=0).fit(x, y))
        assert np.flatnonzero(np.isnan(result.predictions)).tolist() == [7]


@pytest.mark.parametrize("loss", ["squared_error", "multiclass"])
def test_a_model_with_no_free_weight_predicts_as_it_did(loss):
    X, y = data(loss)
    model = model_of(loss, alpha=100, l1_ratio=1.0, fit_intercept=False).fit(X, y)
    assert_allclose(leave_one_out(model).predictions, predicted(model, X))
    assert not row_influence(model, X, y).changes.any()


def test_decay_and_a_window_weigh_rows_as_training_does():
    (X, y), times = data("poisson"), np.arange(200)[::-1]
    model = model_of("poisson", C=1.0, half_life=50, max_age=150).fit(X, y, timestamps=times)
    weighted = model_of("poisson", C=1.0).fit(X[:151], y[:151], 2.0 ** (-np.arange(151) / 50))
    assert_allclose(leave_one_out(model).losses, leave_one_out(weighted).losses, rtol=0.01)


def test_rows_too_many_to_copy_are_inspected_on_the_cluster(on_dask, monkeypatch):
    X, y = make_data("binary", 1500)
    here = make_model("binary", storage=None).fit(X, y, sample_ids=np.arange(1500) // 3)
    there = make_model("binary").fit(X, y, sample_ids=np.arange(1500) // 3)
    monkeypatch.setattr(store, "TAKE_BYTES", 1 << 12)
    for read in (
        lambda model: leave_one_out(model).losses,
        lambda model: row_influence(model, X[:50], y[:50]).changes,
        lambda model: coef_table(model, by=True).std_error,
        lambda model: alpha_path(model, [0.1]).losses,
    ):
        assert_allclose(read(there), read(here), rtol=1e-3, atol=1e-7)
    with pytest.raises(ValueError, match="too many"):
        leave_one_out(there, by=True)


def texts(kind, n_rows=500):
    rng = np.random.default_rng(0)
    columns = (100_000 * rng.random(20 * n_rows) ** 6).astype(np.int32)
    X = sparse.csr_array(
        (np.full(len(columns), 0.2), columns, 20 * np.arange(n_rows + 1)), (n_rows, 100_000)
    )
    X.sum_duplicates()
    return X, targets(kind, X @ rng.normal(size=100_000), rng)


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_a_wide_model_with_few_rows_works_in_their_space(kind):
    X, y = texts(kind, 150)
    model = make_model(kind, alpha=1e-3).fit(X, y)
    tracemalloc.start()
    result = leave_one_out(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6
    assert "probes" not in repr(result)
    assert_near_refits(result, model, X, y, chosen(result, 10))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_the_space_of_the_rows_keeps_small_features_beside_a_timestamp(container):
    X, y = make_data("regression", 20, 70)
    X[:, 9] = 1.7e9 + 1e6 * X[:, 9]
    model = make_model("regression", alpha=1.0).fit(container(X), y)
    assert compared(leave_one_out(model), model, X, y, np.arange(6)[:, None])[1] > 0.9999


def use_probes(monkeypatch):
    for module in (_hessian, _optimum):
        monkeypatch.setattr(module, "MAX_DIRECT", 100)


@pytest.mark.parametrize(
    ("kind", "alpha"), [("multiclass", 1e-4), ("binary", 1e-5), ("squared_error", 1e-7)]
)
def test_probes_hold_for_leverages_near_one(kind, alpha, monkeypatch, no_refits):
    X, y = texts(kind, 200)
    model = model_of(kind, alpha=alpha).fit(X, y)
    exact = leave_one_out(model)
    use_probes(monkeypatch)
    result = leave_one_out(model)
    assert_allclose(result.mean_loss, exact.mean_loss, rtol=0.07)
    change = np.abs(exact.predictions - predicted(model, X)).sum()
    assert np.abs(result.predictions - exact.predictions).sum() < 0.2 * change


@pytest.mark.parametrize("copies", [1, 2])
def test_probes_follow_an_id_of_unrelated_or_repeated_texts(copies, monkeypatch, no_refits):
    X, y = (part[np.arange(200) // copies] for part in texts("multiclass", 200))
    model = make_model("multiclass", alpha=3e-3).fit(X, y, sample_ids=np.arange(200) // 8)
    exact = leave_one_out(model, by=True)
    use_probes(monkeypatch)
    error = np.abs(leave_one_out(model, by=True).predictions - exact.predictions).sum()
    assert error < 0.2 * np.abs(exact.predictions - predicted(model, X)).sum()


def test_probes_keep_real_differences_between_the_classes(monkeypatch, no_refits):
    X, y = load_digits(n_class=6, return_X_y=True)
    model = make_model("multiclass", alpha=1e-3).fit(X[:200] / 16, y[:200])
    exact = leave_one_out(model)
    use_probes(monkeypatch)
    assert_allclose(leave_one_out(model).leverages.sum(), exact.leverages.sum(), rtol=0.05)


def test_refits_show_that_the_other_texts_are_reliable(monkeypatch):
    X, y = texts("multiclass", 200)
    model = make_model("multiclass", alpha=5e-4).fit(X, y)
    monkeypatch.setattr(_left_out, "n_affordable", lambda _: 10)
    result = leave_one_out(model)
    assert result.reliable.mean() > 0.9
    for row in range(5):
        wanted = refit_without(model, X, y, [row]).predict_log_proba(X[[row]])
        assert np.ptp(np.log(result.predictions[row]) - wanted) < 0.25


def test_the_path_of_a_wide_ridge_picks_as_scikit_learn_does(monkeypatch, no_refits):
    (X, _), alphas = texts("squared_error", 200), np.array([1e-8, 1e-3, 1e-1])
    y = X[:, :30].sum(axis=1) + np.random.default_rng(0).normal(0, 0.2, 200)
    use_probes(monkeypatch)
    path = alpha_path(make_model("regression").fit(X, y), alphas)
    assert path.best_alpha * 199 == RidgeCV(alphas * 199).fit(X, y).alpha_


@pytest.mark.parametrize("kind", ["multiclass", "squared_error"])
def test_a_wide_model_with_many_rows_uses_probes_and_gives_their_error(
    kind, monkeypatch, no_refits
):
    X, y = texts(kind, 300)
    model = model_of(kind, alpha=3e-3).fit(X, y)
    exact = leave_one_out(model), row_influence(model, X[:99], y[:99])
    use_probes(monkeypatch)
    result = leave_one_out(model)
    assert "200 random probes" in repr(result)
    assert_allclose(result.mean_loss, exact[0].mean_loss, rtol=0.03)
    assert spearmanr(row_influence(model, X[:99], y[:99]).changes, exact[1].changes)[0] > 0.95
    if kind == "squared_error":
        assert 0.6 < np.std((result.predictions - exact[0].predictions) / result.errors) < 1.3


@pytest.mark.parametrize("own_rows", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_influence_ranks_rows_as_real_refits_do(loss, own_rows):
    (X, y), rows = data(loss), np.arange(30)
    test = (X, y) if own_rows else data(loss, 100, seed=1)
    model = model_of(loss, alpha=1e-3, l1_ratio=0.5 * (loss == "gamma")).fit(X, y)
    before = losses_of(refit_without(model, X, y, []), *test).mean()
    wanted = [losses_of(refit_without(model, X, y, [row]), *test).mean() - before for row in rows]
    changes = row_influence(model, *test).changes[rows]
    assert spearmanr(changes, wanted)[0] > 0.95
    assert np.abs(changes - wanted).sum() < 0.15 * np.abs(wanted).sum()


def test_a_pipeline_is_inspected_by_feature_name_and_nothing_changes():
    X, y = data("binary")
    frame = pd.DataFrame({"n": X[:, 0], "zone": np.where(X[:, 1] > 0, "east", "west")})
    columns = make_column_transformer(
        (OneHotEncoder(drop="first"), ["zone"]), remainder="passthrough"
    )
    model = make_incremental_pipeline(columns, make_model("binary")).fit(frame, y)
    x, saved = model[:-1].transform(frame), pickle.dumps(copy.deepcopy(model)[-1])
    plain = make_model("binary").fit(x, y)
    assert_allclose(leave_one_out(model).losses, leave_one_out(plain).losses, rtol=1e-4)
    changes = row_influence(model, frame[:20], y[:20]).changes
    assert_allclose(changes, row_influence(plain, x[:20], y[:20]).changes, atol=1e-8)
    assert coef_table(model).features == ["intercept", "onehotencoder__zone_west", "remainder__n"]
    assert alpha_path(model).best_alpha == alpha_path(plain).best_alpha
    assert pickle.dumps(copy.deepcopy(model)[-1]) == saved


def test_what_cannot_be_inspected_is_refused():
    X, y = data("binary")
    model = make_model("binary").fit(X, y, sample_ids={"a": range(200), "b": range(200)})
    alone = make_model("regression").fit(X, y, sample_ids=[3] * 200)
    for call, error, message in (
        (lambda: leave_one_out(LogisticRegression()), TypeError, "not a LogisticRegression"),
        (lambda: leave_one_out(make_model("binary")), NotFittedError, "not fitted"),
        (lambda: leave_one_out(model.without_data()), ValueError, "holds no rows"),
        (lambda: leave_one_out(model, by=True), ValueError, r"one of \['a', 'b'\]"),
        (lambda: leave_one_out(make_model("binary").fit(X, y), by=True), ValueError, "needs ids"),
        (lambda: leave_one_out(make_model("binary").fit(X, 0 * y)), ValueError, "one class"),
        (lambda: alpha_path(make_model("regression").fit(X[:1], y[:1])), ValueError, "one row"),
        (lambda: leave_one_out(alone, by=True), ValueError, "one id"),
        (lambda: row_influence(model, X[:2], [0, 7]), ValueError, "Row 1 of y"),
        (lambda: row_influence(model, X[:2], [0]), ValueError, "inconsistent"),
        (lambda: row_influence(model, X[:0], []), ValueError, "no rows"),
        (lambda: alpha_path(model, [0, 1]), ValueError, "above 0"),
        (lambda: coef_table(model, level=95), ValueError, "between 0 and 1"),
    ):
        with pytest.raises(error, match=message):
            call()
    with pytest.raises(ValueError, match="for the linear model"):
        leave_one_out(make_model("binary", module=nn.Linear(6, 2), max_epochs=1).fit(X, y))


class Centre(TransformerMixin, BaseEstimator):
    """It declares nothing, and takes y as optional either way."""

    def __init__(self, reads_y=False):
        self.reads_y = reads_y

    def fit(self, X, y=None):
        weights = np.asarray(y) if self.reads_y and y is not None else None
        self.mean_ = np.average(X, axis=0, weights=weights)
        return self

    def transform(self, X):
        return X - self.mean_


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (SelectKBest(k=2), "SelectKBest"),
        (make_column_transformer((TargetEncoder(), [5]), remainder=PCA(2)), "TargetEncoder"),
        (make_union(PCA(2), make_pipeline(StandardScaler(), LDA())), "LinearDiscriminantAnalysis"),
        (make_column_transformer((PCA(2), [0, 1]), remainder=Centre(reads_y=True)), "Centre"),
        (make_column_transformer((PCA(2), [0, 1]), remainder=Centre()), None),
        (FrozenEstimator(SelectKBest(k=2).fit(*data("binary", seed=1))), None),
    ],
)
def test_a_step_that_has_seen_y_is_refused(step, name):
    X, y = data("binary")
    model = make_incremental_pipeline(step, make_model("binary")).fit(X, y)
    if name is None:
        assert leave_one_out(model).reliable.all()
        return
    for call in (
        leave_one_out,
        alpha_path,
        lambda model: row_influence(model, X, y),
        lambda model: leave_one_out(model[-1]),
    ):
        with pytest.raises(ValueError, match=f"{name} has learnt from the y"):
            call(model)
