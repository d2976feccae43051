import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import make_incremental_pipeline
from cfsm_sklearn.inspection import _jackknife, prediction_interval
from tests.helpers import make_data, make_model
from tests.linear.test_families import model_of


def cover(result, y):
    return (result.lower <= y) & (y <= result.upper)


def draw(loss, rng, n_rows, exposure=1.0):
    """The noise is skewed, and grows with the mean under a log link."""
    X = rng.normal(size=(n_rows, 3))
    mean = np.exp(X @ [0.6, -0.3, 0] + 1)
    if loss in ("squared_error", "huber"):
        return X, X[:, 0] + (rng.exponential(size=n_rows) - 1) / np.sqrt(exposure)
    if loss == "gamma":
        return X, rng.gamma(exposure, mean / exposure)
    if loss == "poisson":
        return X, rng.poisson(mean * exposure * rng.gamma(3, 1 / 3, n_rows)) / exposure
    return X, rng.gamma(rng.poisson(exposure * mean**0.5), mean**0.5) / exposure


@pytest.mark.parametrize("shape", [(39, 30), (59, 150), (139, 3)])
@pytest.mark.parametrize("options", [{"alpha": 0.1}, {"C": 1.0}])
def test_it_is_the_jackknife_plus_of_real_refits(shape, options, storage):
    X, y = make_data("multioutput", shape[0] + 20, shape[1])
    (new, X), y, count = np.split(X, [20]), y[20:, :2], shape[0]
    new[0] *= 30
    model, values = make_model("regression", tol=1e-13, **options).fit(X, y), []
    for row in range(count):
        ridge = Ridge(1 if "C" in options else 0.1 * (count - 1))
        ridge.fit(np.delete(X, row, 0), np.delete(y, row, 0))
        values.append(ridge.predict(new) + y[row] - ridge.predict(X[[row]]))
    values, rank = np.sort(values, axis=0), (count + 1) // 20
    result = prediction_interval(model, new)
    assert_allclose(result.prediction, model.predict(new))
    assert_allclose(result.lower, values[rank - 1], atol=1e-5)
    assert_allclose(result.upper, values[-rank], atol=1e-5)


def test_unequal_masses_give_the_weighted_quantile_of_every_moved_residual():
    rng = np.random.default_rng(0)
    residuals, mass = rng.normal(size=500), rng.random(500)
    moves = _jackknife.Moves(rng.standard_t(2, (30, 2)), rng.normal(0, 0.02, (500, 2)))
    values = np.c_[residuals + moves.rows @ moves.steps.T, np.full(30, np.inf)]
    wanted = np.quantile(values, 0.9, axis=1, weights=np.r_[mass, 1], method="inverted_cdf")
    assert_allclose(_jackknife.find_top(residuals, mass, 0.1, moves), wanted)


@pytest.mark.parametrize("loss", ["squared_error", "huber", "poisson", "gamma", "tweedie"])
def test_every_loss_covers_new_rows_with_or_without_their_exposure(loss):
    rng = np.random.default_rng(0)
    exposure = rng.choice([0.3, 3.0], (2, 4000))
    (X, y), (new, truth) = (draw(loss, rng, 4000, one) for one in exposure)
    model = make_incremental_pipeline(StandardScaler(), model_of(loss))
    model.fit(X, y, sample_weight=exposure[0])
    result = prediction_interval(model, new)
    assert 0.87 < cover(result, truth).mean() < 0.93
    covered = cover(prediction_interval(model, new, sample_weight=exposure[1]), truth)
    assert 0.87 < covered.mean() < 0.93
    assert covered[exposure[1] < 1].mean() > cover(result, truth)[exposure[1] < 1].mean()
    if loss not in ("squared_error", "huber"):
        assert (result.lower > 0).all() if loss == "gamma" else (result.lower >= 0).all()
        assert np.corrcoef(result.prediction, result.upper - result.lower)[0, 1] > 0.95


def test_rare_counts_keep_zero_in_every_range():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 1))
    model = model_of("poisson").fit(X, rng.poisson(0.1 * np.exp(X[:, 0] / 2)))
    assert not prediction_interval(model, X[abs(X[:, 0]) < 3]).lower.any()


def test_decay_follows_the_noise_of_the_recent_rows():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(6000, 1)), rng.normal(size=6000) * np.repeat([10, 1], [2000, 4000])
    model = make_model("regression", half_life=400).fit(X, y, timestamps=np.arange(6000))
    result = prediction_interval(model, X[:5])
    assert_allclose(result.upper - result.lower, 2 * 1.645, rtol=0.1)


def test_by_covers_new_customers_where_rows_have_copies():
    X, y = make_data("regression", 2100, 60)
    ids = np.arange(100).repeat(5)
    model = make_model("regression").fit(X[ids], y[ids], sample_ids=ids)
    assert cover(prediction_interval(model, X[100:]), y[100:]).mean() < 0.7
    assert cover(prediction_interval(model, X[100:], by=True), y[100:]).mean() > 0.85


def test_a_selector_that_has_seen_y_does_not_narrow_the_range():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(700, 1000)), rng.normal(size=700)
    model = make_incremental_pipeline(SelectKBest(f_regression, k=30), make_model("regression"))
    result = prediction_interval(model.fit(X[:150], y[:150]), X[150:])
    assert 0.85 < cover(result, y[150:]).mean() < 0.96
    assert "for 550 rows" in repr(result)
    result.plot().canvas.draw()


def test_components_that_fit_their_own_rows_best_do_not_narrow_the_range():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(700, 10))
    X = factors @ rng.normal(0, 0.14, (10, 600)) + rng.normal(size=(700, 600))
    model, y = make_incremental_pipeline(PCA(10), make_model("regression")), factors.sum(axis=1)
    assert cover(prediction_interval(model.fit(X[:119], y[:119]), X[119:]), y[119:]).mean() > 0.86


def test_what_has_no_interval_is_refused():
    X, y = make_data("regression", 18)
    model = make_model("regression").fit(X, y)
    for call, message in (
        (lambda: prediction_interval(model, X), "needs 19 rows"),
        (lambda: prediction_interval(model, X, level=90), "between 0 and 1"),
        (lambda: prediction_interval(model, X[:0]), "no rows"),
        (lambda: prediction_interval(model, X, sample_weight=0 * y), "above 0"),
        (lambda: prediction_interval(model, X, sample_weight=[1]), "inconsistent"),
        (lambda: prediction_interval(make_model("binary").fit(X, y > 0), X), "for regressors"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
