import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.linalg import sqrtm
from scipy.stats import ttest_1samp
from sklearn.feature_selection import SelectKBest

from benchmarks.linear.coverage import CASES, simulate
from cfsm_sklearn import make_incremental_pipeline
from cfsm_sklearn.inspection import _sandwich, alpha_path, coef_table, leave_one_out, row_influence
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
    assert_allclose(table.to_frame().iloc[:, :5], wanted, rtol=5e-5, atol=1e-20)


def test_several_classes_are_given_about_their_mean():
    X, y = make_data("multiclass", 500, 2)
    table = coef_table(make_model("multiclass", alpha=0).fit(X, y), robust=False)
    peer = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0)
    centring = np.kron((np.eye(3) - 1 / 3)[:, 1:], np.eye(3))
    assert_allclose(table.coef.ravel(), centring @ peer.params.T.ravel(), rtol=1e-5)
    variance = (centring @ peer.cov_params() @ centring.T).diagonal()
    assert_allclose(table.std_error.ravel() ** 2, variance, rtol=1e-5)
    assert table.to_frame().index.names == ["class", "feature"]


@pytest.mark.parametrize("robust", [False, True, "auto"])
def test_hubers_errors_are_the_spread_over_new_targets(robust):
    rng, (X, _) = np.random.default_rng(0), make_data("regression", 300, 2)
    draws = rng.standard_t(3, (300, 300))
    model = model_of("huber", alpha=0).fit(X, draws)
    errors = coef_table(model_of("huber").fit(X, draws[:, :10]), robust=robust).std_error
    assert_allclose(errors[:, 1:].mean(axis=0), model.coef_.std(axis=0), rtol=0.13)


@pytest.mark.parametrize("by", [None, True])
@pytest.mark.parametrize("chunk", [1 << 20, 30])
def test_the_default_is_bell_and_mccaffreys_sandwich(by, chunk, storage, monkeypatch):
    monkeypatch.setattr(_sandwich, "CHUNK", chunk)
    (X, y), rng = make_data("regression", 90, 3), np.random.default_rng(0)
    ids = rng.zipf(1.2, 90) % 15 if by else np.arange(90)
    weight = rng.uniform(0.5, 2, 90) * (np.arange(90) != 7)
    table = coef_table(make_model("regression", alpha=3).fit(X, y, weight, sample_ids=ids), by=by)
    peer = sm.WLS(y, sm.add_constant(X), weight).fit()
    rows, meat = peer.model.wexog, 0
    bread = np.linalg.inv(rows.T @ rows)
    for own in (ids == one for one in np.unique(ids)):
        left = np.eye(own.sum()) - rows[own] @ bread @ rows[own].T
        slope = rows[own].T @ np.linalg.solve(sqrtm(left), peer.wresid[own])
        meat = meat + np.outer(slope, slope)
    assert_allclose(table.unbiased, peer.params)
    assert_allclose(table.std_error**2, (bread @ meat @ bread).diagonal())


def test_a_level_has_one_degree_of_freedom_fewer_than_it_has_rows():
    y, level = np.random.default_rng(0).normal(size=40), np.repeat([0, 1, 2], [34, 5, 1])
    model = make_model("regression", fit_intercept=False).fit(np.eye(3)[level], y)
    table = coef_table(model)
    assert_allclose(table.p_value[:2], [ttest_1samp(y[level == k], 0).pvalue for k in (0, 1)])
    assert np.isnan(table.p_value[2])
    assert table.note.tolist() == ["", "", "too few rows behind it"]


@pytest.mark.parametrize("case", [name for name in CASES if "Huber" not in name][::2])
def test_intervals_cover_the_truth(case):
    """The benchmark has enough samples for a closer range. The faults were far outside this one."""
    covered, significant, withheld = simulate(case, 40)
    assert covered > 0.88
    assert significant < 0.11
    assert withheld < 0.03


def test_a_penalty_moves_the_coefficient_and_not_its_interval():
    X, y = data("poisson")
    wanted = coef_table(model_of("poisson", alpha=0).fit(X, y))
    model = model_of("poisson", l1_ratio=1.0, alpha=0.3, bounds=(None, 0.3), tol=1e-12).fit(X, y)
    table = coef_table(model)
    assert_allclose(table.coef[1:], model.coef_, atol=1e-5)
    assert_allclose([table.lower, table.upper], [wanted.lower, wanted.upper], rtol=1e-6)
    assert "moves coef" in table.note[1]
    assert not any(wanted.note)


@pytest.mark.parametrize("robust", ["auto", True])
@pytest.mark.parametrize("empty", [0, 2])
@pytest.mark.parametrize("loss", ["binary", "multiclass", "poisson", "tweedie"])
def test_a_level_with_no_events_is_withheld_and_the_rest_is_as_without_it(loss, empty, robust):
    (X, y), level = data(loss, 600), np.arange(600) % 3
    X, y = np.c_[X[:, :2], level == 1, level == 2], np.where(level == empty, 0, y)
    table = coef_table(model_of(loss).fit(X, y), robust=robust)
    frame, withheld = table.to_frame().reset_index(), ["x3"] if empty else ["intercept", "x2", "x3"]
    is_withheld = frame.feature.isin(withheld)
    assert frame.p_value.isna().tolist() == is_withheld.tolist()
    assert frame.note[is_withheld].str.contains("no events").all()
    rest = coef_table(model_of(loss).fit(X[level != empty, :3], y[level != empty]), robust=robust)
    assert_allclose(table.lower[..., 1:3], rest.lower[..., 1:3], rtol=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
@pytest.mark.parametrize("empty", [0, 2])
def test_a_level_whose_targets_are_all_alike_is_not_found_to_be_sure(loss, empty):
    level = np.repeat([0, 1, 2] if empty else [2, 1, 0], [400, 200, 12])
    y = np.where((np.arange(612) % 15 == 0) & (level != empty), 1.5, 0)
    X = np.c_[level == 1, level == 2] - 0.3
    notes = coef_table(model_of(loss).fit(X, y)).note
    assert ["no events" in note for note in notes[1:]] == [not empty, True]


def test_hubers_errors_hold_where_the_noise_is_far_above_delta():
    """The fit is then the median's, whose error for normal noise is the root of pi / 2n."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1000, 4)), rng.normal(0, 1000, (1000, 6))
    errors = coef_table(model_of("huber").fit(X, y)).std_error
    assert_allclose(errors.mean(), 1000 * np.sqrt(np.pi / 2000), rtol=0.1)


def test_an_offset_stays_fixed():
    X, y = data("poisson")
    model = model_of("poisson", bounds=([1, 0, None], [1, None, None])).fit(X[:, :3], y)
    peer = sm.GLM(y, sm.add_constant(X[:, 1:3]), FAMILIES["poisson"], X[:, 0]).fit(tol=1e-13)
    table = coef_table(model, robust=False)
    assert_allclose(table.lower[[0, 2, 3]], peer.conf_int()[:, 0], rtol=1e-5)
    assert (table.coef[1], table.note[1]) == (1, "bounds fix it")


def test_a_far_row_is_not_taken_for_separation():
    X, y = data("binary")
    X[y.argmax(), 0] = 9999
    assert np.isfinite(coef_table(model_of("binary").fit(X[:, :3], y)).p_value).all()


@pytest.mark.parametrize("slopes", [[-0.75, 0.75], [-1.5, 0, 1.5]])
def test_estimates_that_few_rows_bias_are_mended(slopes):
    """By simulation, the first coefficient is too large by 0.21 on average."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 15))
    y = (X[:, :1] * slopes + rng.gumbel(size=(200, len(slopes)))).argmax(axis=1)
    table = coef_table(make_model("binary").fit(X, y))
    assert "few rows bias" in np.atleast_2d(table.note)[-1, 1]
    assert 0.1 < np.atleast_2d(table.coef - table.unbiased)[-1, 1] < 0.45


def test_what_class_weights_or_a_selector_bias_is_withheld():
    X, y = make_data("binary")
    table = coef_table(make_model("binary", class_weight={1: 9}).fit(X, y, sample_ids=y))
    assert table.note.tolist() == ["class weights shift it", *[""] * 5]
    assert "pass by=" in repr(table)
    model = make_incremental_pipeline(SelectKBest(k=2), make_model("binary")).fit(X, y)
    assert np.isnan(coef_table(model).p_value).all()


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
    assert_allclose(
        table.to_frame().dropna().iloc[:, :5], wanted.loc[["b", "c"]].iloc[:, :5], rtol=1e-4
    )
    assert repr(table).count("collinear with other features") == 5
    (crosses,), _ = table.plot().axes[0].get_legend_handles_labels()
    assert crosses.get_ydata().tolist() == [0, 1, 4, 5, 6, 7]


def test_too_many_coefficients_are_refused():
    X, y = texts("binary")
    with pytest.raises(ValueError, match="at most 3,000 coefficients"):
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
