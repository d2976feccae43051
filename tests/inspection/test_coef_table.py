import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from cfsm_sklearn.inspection import alpha_path, coef_table, leave_one_out, row_influence
from tests.helpers import make_data, make_model
from tests.inspection.test_leave_one_out import data, texts
from tests.linear.test_families import model_of

LOG = sm.families.links.Log()
FAMILIES = {
    "binary": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(LOG),
    "tweedie": sm.families.Tweedie(LOG, 1.5),
}


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")  # said of any clusters
@pytest.mark.parametrize("kind", ["nonrobust", "HC0", "cluster"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("loss", ["squared_error", *FAMILIES])
def test_the_table_is_that_of_statsmodels(loss, weighted, kind, storage):
    (X, y), rng = data(loss, 400), np.random.default_rng(1)
    X, groups = X[:, :4] * [1, 100, 0.01, 1] + 3, rng.integers(40, size=400)
    weight, rows = rng.uniform(0.2, 3, 400) if weighted else np.ones(400), sm.add_constant(X)
    options = {"cov_type": kind, "cov_kwds": {"groups": groups} if kind == "cluster" else None}
    if loss == "squared_error":
        peer = sm.WLS(y, rows, weight).fit(**options)
    else:
        peer = sm.GLM(y, rows, FAMILIES[loss], var_weights=weight).fit(tol=1e-13, **options)
    model = model_of(loss, alpha=0).fit(X, y, sample_weight=weight, sample_ids=groups)
    table = coef_table(model, robust=kind == "HC0", by=kind == "cluster", level=0.9)
    wanted = np.column_stack([peer.params, peer.bse, peer.conf_int(0.1), peer.pvalues])
    assert_allclose(table.to_frame(), wanted, rtol=5e-5, atol=1e-20)


def test_several_classes_are_given_about_their_mean():
    X, y = make_data("multiclass", 500, 2)
    table = coef_table(make_model("multiclass", alpha=0).fit(X, y))
    peer = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0)
    centring = np.kron((np.eye(3) - 1 / 3)[:, 1:], np.eye(3))
    assert_allclose(table.coef.ravel(), centring @ peer.params.T.ravel(), rtol=1e-5)
    variance = (centring @ peer.cov_params() @ centring.T).diagonal()
    assert_allclose(table.std_error.ravel() ** 2, variance, rtol=1e-5)
    assert table.to_frame().index.names == ["class", "feature"]


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize(("loss", "alpha"), [("huber", 0), ("poisson", 1.0)])
def test_the_errors_are_the_spread_over_new_targets(loss, alpha, robust):
    rng, (X, _) = np.random.default_rng(0), make_data("regression", 300, 2)
    draws = (
        rng.poisson(np.exp(0.3 * X[:, :1]), (300, 300)) if alpha else rng.standard_t(3, (300, 300))
    )
    model = model_of(loss, alpha=alpha).fit(X, draws)
    errors = coef_table(model_of(loss, alpha=alpha).fit(X, draws[:, :10]), robust=robust).std_error
    assert_allclose(errors[:, 1:].mean(axis=0), model.coef_.std(axis=0), rtol=0.13)


def test_clustered_errors_under_a_penalty_are_the_spread_over_new_samples():
    rng, ids = np.random.default_rng(0), np.arange(2000) // 50
    X = rng.normal(size=(300, 2000))
    y = 3 * X + rng.normal(size=X.shape)
    slopes = np.mean(X * y, axis=1) / (np.mean(X**2, axis=1) + 1)
    model = make_model("regression", alpha=1.0, fit_intercept=False)
    table = coef_table(model.fit(X[:1].T, y[0], sample_ids=ids), by=True)
    assert_allclose(table.std_error, slopes.std(), rtol=0.25)


def test_long_names_can_be_told_apart():
    X, y = make_data("regression", 50, 2)
    frame = pd.DataFrame(X, columns=["pipeline__" * 9 + end for end in ("east", "west")])
    text = repr(coef_table(make_model("regression").fit(frame, y)))
    assert "__east " in text
    assert "__west " in text


def test_decayed_rows_count_at_their_true_weights():
    (X, y), times = data("poisson"), 1e4 + np.arange(200)
    model = model_of("poisson", half_life=70).fit(X, y, timestamps=times)
    weighted = model_of("poisson").fit(X, y, 2 ** ((times - times[-1]) / 70))
    assert_allclose(coef_table(model).std_error, coef_table(weighted).std_error, rtol=1e-6)


@pytest.mark.parametrize("alpha", [0, 1e-9])
def test_collinear_columns_are_named_and_the_others_keep_their_errors(alpha):
    X, y = make_data("regression", 200, 3)
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(up=X[:, 2] > 0)
    wanted = coef_table(make_model("regression", alpha=0).fit(frame, y)).to_frame()
    frame = frame.assign(down=~frame.up, twice=2 * frame.a, empty=0)
    table = coef_table(make_model("regression", alpha=alpha).fit(frame, y))
    assert table.collinear == ["intercept", "a", "up", "down", "twice"]
    assert_allclose(table.to_frame().dropna(), wanted.loc[["b", "c"]], rtol=1e-4)
    assert "Collinear, so without standard errors: intercept, a, up" in repr(table)
    (crosses,), _ = table.plot().axes[0].get_legend_handles_labels()
    assert crosses.get_ydata().tolist() == [0, 1, 4, 5, 6, 7]


def test_coefficients_that_are_held_in_place_have_no_error():
    X, y = data("poisson")
    model = model_of("poisson", l1_ratio=1.0, alpha=0.3, bounds=(None, 0.3)).fit(X, y)
    is_held = (model.coef_ == 0) | (model.coef_ == 0.3)
    assert 1 < is_held.sum() < 6
    assert np.isnan(coef_table(model).std_error[1:]).tolist() == is_held.tolist()


def test_too_many_coefficients_are_refused():
    X, y = texts("binary")
    with pytest.raises(ValueError, match="at most 3,000 free"):
        coef_table(make_model("binary").fit(X, y))
    with pytest.raises(ValueError, match="nothing to estimate"):
        coef_table(make_model("regression", alpha=0).fit([[0], [1]], [0, 1]))


def test_users_text_stays_text():
    X, y = make_data("multiclass", 100, 2)
    names = np.array(["<b>x</b>", r"$\oops$", "two\nlines\x1b[2J"])
    frame, y = pd.DataFrame(X, columns=names[:2]), names[y]
    model = make_model("multiclass").fit(
        frame, y, sample_ids={"<i>": names[[0] * 100], "loss": range(100)}
    )
    results = leave_one_out(model), row_influence(model, frame, y), coef_table(model)
    for result in results:
        assert "&lt;b&gt;x" in result._repr_html_()
        assert "<b>" not in result._repr_html_()
        assert "<i>" not in result._repr_html_()
        assert "\x1b" not in repr(result)
    for result in (*results, alpha_path(model, [0.1, 1])):
        result.plot().canvas.draw()
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
    assert results[0].to_frame().y.tolist() == y.tolist()
