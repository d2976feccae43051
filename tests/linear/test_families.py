"""Losses and penalties beyond ridge and logistic regression, against independent optima."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import load_diabetes
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LogisticRegression, PoissonRegressor, Ridge
from sklearn.preprocessing import OneHotEncoder

from benchmarks.linear.hard import LOSSES, targets
from cfsm_sklearn import make_incremental_pipeline
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.wide.hessian import Hessian
from tests.helpers import make_data, make_model, reloaded, true_gap

pytestmark = pytest.mark.usefixtures("storage")
PENALTIES = {
    "ridge": {},
    "elastic net": {"l1_ratio": 0.5, "alpha": 0.02},
    "lasso": {"l1_ratio": 1.0, "alpha": 0.02},
    "bounds": {"bounds": (-0.1, [0, 0.2, 0.2, 1, 1, 1])},
    "lasso and bounds": {"l1_ratio": 1.0, "alpha": 0.01, "bounds": (0, None)},
}


def data(loss, n_rows=500, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 6)) * (rng.random((n_rows, 6)) < 0.7)
    X[:, 1:] += 0.5 * X[:, :-1]
    return X, targets(loss, X @ [0.6, -0.4, 0.3, 0, 0, 0.02], rng)


def model_of(loss, **params):
    if loss in ("binary", "multiclass"):
        return make_model(loss, **params)
    return make_model("regression", loss=loss, **params)


def assert_proven(model, X, y, weight=None):
    assert true_gap(model, X, y, weight) - 1e-13 <= model.gap_bound_ <= model.tol


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.cluster
def test_a_weighted_window_with_removals_is_proven_on_every_call(loss, penalty, solver):
    params = PENALTIES[penalty]
    if loss == "multiclass":
        params = {name: value for name, value in params.items() if name != "bounds"}
    (X, y), weight = data(loss), np.random.default_rng(1).lognormal(size=500)
    form = sparse.csr_array if len(loss + penalty) % 2 else np.asarray
    model, held = model_of(loss, tol=1e-7, max_samples=300, **params), np.empty(0, int)
    for rows in np.split(np.arange(500), [200, 201, 320, 330]):
        model.partial_fit(form(X[rows]), y[rows], sample_weight=weight[rows], sample_ids=rows)
        held = np.append(held, rows)[-300:]
        assert_proven(model, X[held], y[held], weight[held])
        model.partial_unfit(sample_ids=held[::20])
        held = np.delete(held, np.s_[::20])
        assert_proven(model, X[held], y[held], weight[held])
        if model.bounds is not None:
            lower, upper = model.bounds
            assert (model.coef_ >= lower).all()
            assert upper is None or (model.coef_ <= upper).all()


@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie"])
@pytest.mark.parametrize("l1_ratio", [0, 0.7])
def test_the_coefficients_are_glums(loss, l1_ratio):
    glum = pytest.importorskip("glum", reason="it does not install beside the lowest versions")
    (X, y), weight = data(loss), np.arange(500) % 3 + 0.5
    options = {"alpha": 0.01, "l1_ratio": l1_ratio}
    model = model_of(loss, tol=1e-13, bounds=(-0.2, None), **options)
    model.fit(X[:400], y[:400], weight[:400]).partial_fit(X[400:], y[400:], None, weight[400:])
    family = "tweedie (1.5)" if loss == "tweedie" else loss
    options |= {"family": family, "link": "log", "lower_bounds": np.full(6, -0.2)}
    peer = glum.GeneralizedLinearRegressor(gradient_tol=1e-9, **options).fit(X, y, weight)
    assert_allclose(model.coef_, peer.coef_, atol=1e-6)
    assert_allclose(model.predict(X), peer.predict(X), rtol=1e-5)
    assert model.coef_[1] == -0.2


def test_the_score_under_the_log_link_is_scikit_learns():
    X, y = data("poisson")
    peer = PoissonRegressor(alpha=0.1, tol=1e-10).fit(X, y)
    model = model_of("poisson", alpha=0.1).fit(X, y).set_params(loss="huber")  # not yet trained
    assert_allclose(model.score(X, y), peer.score(X, y), 1e-7)


def test_a_class_of_no_weight_can_come_under_class_weights(narrow_only):
    X, y = make_data("binary", 2001)
    model = make_model("binary", class_weight={0: 3}).fit(X[:2000], y[:2000])
    model.partial_fit(X[2000:], [2], sample_weight=[0])
    assert_allclose(model.predict_proba(X)[:, 2], 0)
    assert model.gap_bound_ <= 1e-4


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_counts_that_are_nearly_all_zero_and_a_category_with_no_events(loss, solver):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.eye(4)[rng.integers(4, size=3000)], rng.normal(size=3000)])
    y = rng.poisson(0.005 * (1 - X[:, 0]) * np.exp(X[:, 4]))
    model = model_of(loss, alpha=1e-6, tol=1e-6).fit(X[:1500], y[:1500])
    for end in range(1800, 3001, 300):
        assert_proven(model.partial_fit(X[end - 300 : end], y[end - 300 : end]), X[:end], y[:end])
    held = np.ones(3000, bool)
    for row in np.flatnonzero(y)[1:]:
        held[row] = False
        assert_proven(model.partial_unfit(X[row : row + 1], y[row : row + 1]), X[held], y[held])


@pytest.mark.parametrize("scale", [1, 1e9])
@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie", "huber"])
@pytest.mark.cluster
def test_one_huge_claim_comes_and_goes(loss, scale, solver):
    X, y = data(loss)
    y, claim = y * scale, np.array([1e6 * scale])
    model = model_of(loss, huber_delta=scale, alpha=1e-3).fit(X, y)
    before = model.predict(X)
    assert_proven(model, X, y)
    assert_proven(model.partial_fit(X[:1], claim), np.vstack([X, X[:1]]), np.append(y, claim))
    assert_proven(model.partial_unfit(X[:1], claim), X, y)
    assert np.abs(model.predict(X) - before).mean() < 0.03 * y.std()


def test_hubers_loss_with_targets_far_beyond_delta_is_a_median_regression(solver):
    X, y = data("huber")
    model = model_of("huber", alpha=1e-9).fit(X[:450], 1e4 * y[:450])
    assert_proven(model.partial_fit(X[450:], 1e4 * y[450:]), X, 1e4 * y)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_coefficient_enters_and_leaves_the_support_exactly(loss, solver):
    (X, y), rng = data(loss), np.random.default_rng(1)
    telling = np.zeros((80, 6))
    telling[:, 4] = 2 * rng.normal(size=80)
    labels = targets(loss, telling[:, 4], rng)
    model = model_of(loss, l1_ratio=1.0, alpha=0.09).fit(X, y)
    assert not model.coef_[..., 4].any()
    assert model.partial_fit(telling, labels).coef_[..., 4].any()
    assert not model.partial_unfit(telling, labels).coef_[..., 4].any()
    assert_proven(model, X, y)


@pytest.mark.cluster
def test_a_lasso_with_more_features_than_rows_has_scikit_learns_zeros(solver):
    X, y = make_data("regression", 60, 200)
    model = make_model("regression", l1_ratio=1.0, alpha=0.2, tol=1e-11).fit(X[:50], y[:50])
    peer = Lasso(0.2, tol=1e-13, max_iter=100_000).fit(X, y)
    assert_allclose(model.partial_fit(X[50:], y[50:]).coef_, peer.coef_, atol=1e-5)
    assert ((model.coef_ == 0) == (peer.coef_ == 0)).all()


@pytest.mark.parametrize("l1_ratio", [0.5, 1])
@pytest.mark.parametrize("loss", ["binary", "multiclass", "poisson", "huber"])
@pytest.mark.cluster
def test_a_small_support_is_stepped_in_by_itself_and_proven_in_every_column(
    loss, l1_ratio, monkeypatch, wide_only
):
    widths, product = [], Hessian.product
    monkeypatch.setattr(Hessian, "product", lambda h, e: widths.append(e.shape[1]) or product(h, e))
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((700, 400)) < np.geomspace(0.3, 0.005, 400))
    X[500:, -1] = rng.random(200) < 0.5  # a column from far outside the support comes to matter
    X, y = sparse.csr_array(X), targets(loss, X[:, [0, 3, -1]] @ [1, -1, 2.0] - 0.5, rng)
    model = model_of(loss, alpha=0.03 / l1_ratio, l1_ratio=l1_ratio, tol=1e-7)
    model.fit(X[:500], y[:500])
    for end in range(550, 701, 50):
        assert_proven(model.partial_fit(X[end - 50 : end], y[end - 50 : end]), X[:end], y[:end])
    assert model.coef_[..., -1].any()
    assert_proven(model.partial_unfit(X[:100], y[:100]), X[100:], y[100:])
    assert 0 < np.median(widths) <= 100


@pytest.mark.parametrize("loss", ["poisson", "huber", "squared_error"])
@pytest.mark.cluster
def test_several_targets_are_fitted_as_each_would_be_alone(loss):
    X, y = data(loss)
    y, options = np.column_stack([y, 3 * y[::-1]]), {"l1_ratio": 0.5, "alpha": 0.01, "tol": 1e-12}
    model = reloaded(model_of(loss, **options).fit(X[:400], y[:400])).partial_fit(X[400:], y[400:])
    alone = [model_of(loss, **options).fit(X, column).predict(X) for column in y.T]
    assert_allclose(model.predict(X), np.transpose(alone), atol=1e-4)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("kind", ["binary", "multiclass"])
def test_with_C_every_call_matches_logistic_regression(kind, class_weight, solver):
    X, y = make_data(kind, 400)
    model = make_model(kind, C=0.05, alpha=7, tol=1e-10, class_weight=class_weight)
    peer = LogisticRegression(C=0.05, class_weight=class_weight, solver="newton-cg", tol=1e-10)
    for start, end in ((0, 30), (30, 31), (31, 400)):
        model.partial_fit(X[start:end], y[start:end])
        assert_allclose(model.coef_, peer.fit(X[:end], y[:end]).coef_, atol=1e-4)
    model.partial_unfit(X[:200], y[:200])
    assert_allclose(model.coef_, peer.fit(X[200:], y[200:]).coef_, atol=1e-4)


def test_with_C_a_regressor_is_ridge_and_reads_no_held_row(narrow_only):
    X, y = make_data("regression", 400)
    model = make_model("regression", C=0.01).fit(X[:390], y[:390]).partial_fit(X[390:], y[390:])
    assert_allclose(model.coef_, Ridge(100).fit(X, y).coef_, rtol=1e-9)
    assert model.history_[-1]["n_grad_evals"] == 10


@pytest.mark.parametrize("first", [None, {0: 5.0}])
def test_class_weights_can_be_set_and_unset_between_calls(first, solver):
    (X, y), then = make_data("binary", 2001), None if first else {0: 5.0}
    model = make_model("binary", class_weight=first).fit(X[:2000], y[:2000])
    model.set_params(class_weight=then).partial_fit(X[2000:], y[2000:])
    assert_proven(model, X, y, np.where(y == 0, 5, 1) if then else None)


@pytest.mark.parametrize(("loss", "bad"), [("poisson", -1), ("tweedie", -1e-9), ("gamma", 0)])
def test_a_target_outside_the_domain_is_refused_by_name(loss, bad):
    X, y = data(loss)
    model = model_of(loss).fit(X, y)
    with pytest.raises(ValueError, match=f"loss='{loss}' needs y >"):
        model.partial_fit(X[:2], [1, bad])
    assert model.n_samples_ == 500
    other = model_of("squared_error").fit(X[:2], [1, bad]).set_params(loss=loss)
    with pytest.raises(ValueError, match=f"loss='{loss}' needs y >"):
        other.partial_fit(X[:1], [1])


def test_an_optimum_that_does_not_exist_warns_until_it_does():
    X, model = np.eye(2)[[0, 0, 1, 1]][:, :1], model_of("poisson", alpha=0)
    with pytest.warns(ConvergenceWarning, match="Every target is 0"):
        model.fit(X, [0, 0, 0, 0])
    with pytest.warns(ConvergenceWarning, match="single out rows"):
        model.partial_fit(X[:1], [3])
    assert_allclose(model.partial_fit(X[2:3], [6]).predict(X[1:3]), [1, 2], rtol=0.02)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((1, 0), "leaves no value"),
        (([0, 0], None), "each of the 6 features"),
        ({"a": (0, 1)}, "no names"),
        ((np.nan, 1), "leaves no value"),
    ],
)
def test_bad_bounds_are_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        model_of("poisson", bounds=bounds).fit(*data("poisson"))


def test_bounds_that_may_mean_something_else_are_refused():
    X, y = data("poisson")
    frame, lower = pd.DataFrame(X[:, :2], columns=["a", "b"]), pd.Series({"a": 0.0, "b": 1.0})
    assert model_of("poisson", bounds=(lower, None)).fit(frame, y).coef_[1] == 1
    with pytest.raises(ValueError, match="in their order"):
        model_of("poisson", bounds=(lower[::-1], None)).fit(frame, y)
    with pytest.raises(ValueError, match="a pair for each feature"):
        model_of("poisson", bounds=[(0, None), (0, None)]).fit(frame, y)


@pytest.mark.parametrize("loss", ["poisson", "gamma", "binary"])
def test_a_bound_can_keep_a_years_coefficient_away_from_zero(loss, solver):
    X, y = data(loss)
    model = model_of(loss, bounds=([None, 0.5, *[None] * 4], None))
    model.fit(X + np.array([0, 2020, 0, 0, 0, 0]), y)
    centred = model_of(loss, bounds=model.bounds, tol=1e-9).fit(X, y)
    assert model.coef_.ravel()[1] == 0.5
    assert_allclose(model.coef_, centred.coef_, atol=0.03)


def test_bounds_that_overflow_the_link_warn():
    model = model_of("poisson", bounds=(1e6, None), max_epochs=20)
    with pytest.warns(ConvergenceWarning):
        model.fit(*load_diabetes(return_X_y=True))


def test_a_fixed_coefficient_is_an_offset_and_costs_no_pass(narrow_only):
    (X, _), rng = data("poisson", 5001), np.random.default_rng(0)
    y, free = rng.poisson(np.exp(X[:, 0] + 0.3 * X[:, 1])), [None] * 5
    model = model_of("poisson", bounds=([1, *free], [1, *free]), storage=None).fit(X[1:], y[1:])
    with mock.patch.object(LinearObjective, "sweep", side_effect=AssertionError):
        model.partial_fit(X[:1], y[:1])
    years = np.exp(X[:, 0])
    peer = PoissonRegressor(alpha=0, tol=1e-9).fit(X[:, 1:], y / years, years)
    assert_allclose(model.coef_, [1, *peer.coef_], atol=0.01)


@pytest.mark.parametrize("weight", [1e-3, 1e-20])
@pytest.mark.parametrize("loss", ["binary", "multiclass"])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_class_of_next_to_no_weight_is_proven(l1_ratio, loss, weight, solver):
    X, y = data(loss)
    weights = np.where(y == y[0], weight, 1)
    model = model_of(loss, l1_ratio=l1_ratio, alpha=0.01, tol=1e-7).fit(X, y, weights)
    assert_proven(model, X, y, weights)


def test_a_step_that_stays_at_its_bounds_leaves_the_sums_right(narrow_only):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 1))
    y, far = 0.3 * X[:, 0] + rng.normal(size=300), (np.full((1, 1), 900.0), [-1e4])
    model = model_of("huber", bounds=(0, None), fit_intercept=False, tol=1e-9).fit(X, y)
    assert model.partial_fit(*far).coef_ == 0
    assert model.history_[-1]["n_grad_evals"] < 10 * 300
    assert_proven(model.partial_unfit(*far), X, y)


def test_bounds_by_name_follow_a_pipelines_columns(storage):
    frame, y = pd.DataFrame({"zone": list("bbccaa")}), np.array([1, 1, 9, 9, 30, 30])
    last = model_of("poisson", alpha=1e-3, bounds={"zone_c": (None, 0.25)}, storage=None)
    model = make_incremental_pipeline(OneHotEncoder(), last).fit(frame[:4], y[:4])
    assert model[-1].coef_[1] == 0.25
    model.partial_fit(frame[4:], y[4:]).partial_unfit(frame[4:5], y[4:5])
    assert model[-1].coef_[0] > 0.25
    assert model[-1].coef_[2] <= 0.25


@pytest.mark.parametrize("name", ["csvrg-pl", "sgd"])
@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie", "huber"])
def test_the_papers_solvers_take_the_smooth_losses(loss, name):
    X, y = data(loss)
    model = model_of(loss, solver=name, alpha=0.01).fit(X[:400], y[:400])
    assert true_gap(model.partial_fit(X[400:], y[400:]), X, y) < 0.02
    with pytest.raises(ValueError, match="smooth"):
        model.set_params(l1_ratio=0.5).partial_fit(X[:1], y[:1])
