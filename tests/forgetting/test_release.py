import pickle

import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, sparse, stats
from scipy.special import softmax
from sklearn.base import clone, is_classifier
from sklearn.feature_extraction.text import TfidfVectorizer

from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline
from cfsm_sklearn._linear.radius import distance_bounds
from cfsm_sklearn.forgetting import _release, certified_release
from cfsm_sklearn.forgetting._release import RADII, noise_scale
from cfsm_sklearn.modules import MLP, Linear
from tests.helpers import KINDS, flat_weights, make_data, make_model, reloaded


def exact(model, X, y):
    """The optimum by plain Newton steps, with the intercepts last."""
    n, d = X.shape
    X = np.column_stack([X, np.ones(n)]) if model.fit_intercept else X
    ridge = np.diag([model.alpha] * d + [0] * model.fit_intercept)
    if not is_classifier(model):
        return np.linalg.solve(X.T @ X / n + ridge, X.T @ y.reshape(n, -1) / n).T
    count = y.max() + 1
    lines = slice(1, 2) if count == 2 else slice(None)
    w = np.zeros((count, X.shape[1]))
    for _ in range(30):
        p = softmax(X @ w.T, axis=1)
        gradient = ((p - np.eye(count)[y]).T @ X / n + w @ ridge)[lines]
        bend = (p[:, :, None] * (np.eye(count) - p[:, None]))[:, lines, lines]
        hessian = np.einsum("nab,ni,nj->aibj", bend, X, X).reshape(gradient.size, -1) / n
        hessian += np.kron(np.eye(len(gradient)), ridge)
        w[lines] -= np.linalg.lstsq(hessian, gradient.ravel(), 1e-13)[0].reshape(gradient.shape)
    return w[lines]


def radii(model, y):
    unit = 1 if is_classifier(model) else np.ptp(y, axis=0).max()
    return unit * np.array([RADII[0]] * model.n_features_in_ + [RADII[1]] * model.fit_intercept)


@pytest.mark.parametrize(
    "params", [{}, {"fit_intercept": False}, {"solver": "sgd", "max_epochs": 1}, {"alpha": 10}]
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kind", KINDS)
def test_before_the_noise_the_weights_are_within_the_radius_of_an_exact_solve(
    kind, form, params, monkeypatch
):
    monkeypatch.setattr(_release, "noise_scale", lambda *_: 0)
    X, y = make_data(kind)
    X = X * [1, 30, 0.01, 1, 1] + [0, 5, 0, 0, 20]
    model = make_model(kind, tol=0.1, **params).fit(form(X), y).partial_unfit(X[:50], y[:50])
    found = flat_weights(certified_release(model, 1, 1e-6))[:, : 5 + model.fit_intercept]
    assert np.linalg.norm((found - exact(model, X[50:], y[50:])) / radii(model, y[50:])) <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_the_bounds_hold_in_every_direction(kind):
    X, y = make_data(kind)
    model = make_model(kind, alpha=0.01).fit(X + 3, y)
    objective, best = (
        model._state.model.objectives(model._problem(model._state))[0][0],
        exact(model, X + 3, y),
    )
    rng, finite = np.random.default_rng(0), 0
    for size in np.logspace(-9, 1, 200):
        move = size * rng.normal(size=best.shape) * (rng.random(6) < 0.5)
        move[:, -1] -= 3 * move[:, :-1].sum(axis=1) * rng.integers(2)  # where the loss is flattest
        move -= move.mean(axis=0) * (kind == "multiclass")
        bounds = distance_bounds(objective, best + move)
        assert np.linalg.norm(move[:, :-1]) <= bounds[0] + 1e-12
        assert np.linalg.norm(move[:, -1]) <= bounds[1] + 1e-12
        finite += np.isfinite(bounds[0])
    assert finite > 50


@pytest.mark.parametrize(("epsilon", "delta"), [(0.01, 1e-3), (1, 1e-6), (10, 1e-9), (200, 0.3)])
def test_the_noise_is_the_least_that_gives_epsilon_and_delta(epsilon, delta):
    scale = noise_scale(epsilon, delta)

    def excess(x):
        return stats.norm.pdf(x, 1, scale) - np.exp(epsilon + stats.norm.logpdf(x, 0, scale))

    start = 0.5 + epsilon * scale**2  # from where one density is over e^epsilon times the other
    found = integrate.quad(excess, start, start + 20 * scale, epsabs=0)[0]
    assert found == pytest.approx(delta, rel=1e-5)


@pytest.mark.parametrize("delta", [0.3, 1e-6, 1e-12, 1e-40])
@pytest.mark.parametrize("epsilon", [1e-4, 1e-6, 1e-9, 1e-12, 1e-30, 1e-300])
def test_the_noise_is_enough_at_a_tiny_epsilon(epsilon, delta):
    with mpmath.workdps(120):
        scale = mpmath.mpf(noise_scale(epsilon, delta))
        half, shift = 0.5 / scale, epsilon * scale
        found = mpmath.ncdf(half - shift) - mpmath.exp(epsilon) * mpmath.ncdf(-half - shift)
    assert 0.999 * delta < found <= delta


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_the_noise_is_calibrated_to_twice_the_radius_and_fresh_each_time(kind):
    X, y = make_data(kind, 60)
    model, draws = make_model(kind).fit(X, y), []
    for _ in range(60):
        np.random.seed(0)  # noqa: NPY002
        draws.append(flat_weights(certified_release(model, 1, 1e-6))[0])
    assert len({draw[0] for draw in draws}) == 60
    draws = [flat_weights(certified_release(model, 1, 1e-6, seed))[0] for seed in range(150)]
    expected = 2 * radii(model, y) * noise_scale(1, 1e-6)
    np.testing.assert_allclose(np.std(draws, axis=0), expected, rtol=0.2)


def test_a_release_holds_nothing_of_the_models_history():
    X, y = make_data("multiclass")
    X, labels = pd.DataFrame(X).add_prefix("c"), np.array(["b", "c", "d"])[y]
    veteran = CSVRGClassifier(random_state=123456).fit(X[:9] * 50, ["z", "a-secret", "d"] * 3)
    veteran.partial_fit(X, labels, sample_ids=range(300))
    veteran.partial_unfit(X[:9] * 50, ["z", "a-secret", "d"] * 3)
    releases = [certified_release(m, 1, 1e-6, 7) for m in (veteran, clone(veteran).fit(X, labels))]
    states = [release.__getstate__() for release in releases]
    weights = [state["_state"]["model"].pop("weights") for state in states]
    assert repr(states[0]) == repr(states[1])
    assert states[0]["random_state"] is states[0]["_state"]["training"] is None
    np.testing.assert_allclose(*weights, atol=1e-8)
    assert (reloaded(releases[0]).predict(X) == veteran.predict(X)).mean() > 0.99


def test_under_C_a_release_does_not_show_how_the_weights_were_summed():
    (X, y), times = make_data("regression"), np.arange(300.0)
    veteran = make_model("regression", C=0.3, half_life=70).fit(X[:9], y[:9], timestamps=-123.4)
    veteran.partial_fit(X, y, timestamps=times).partial_unfit(before=0)
    fresh = clone(veteran).fit(X, y, timestamps=times)
    releases = [certified_release(model, 1, 1e-6, 7) for model in (veteran, fresh)]
    assert [release.to_sklearn().alpha for release in releases] == [1 / 0.3] * 2
    np.testing.assert_allclose(*map(flat_weights, releases), atol=1e-8)


def test_a_removed_label_leaves_no_trace_in_the_type_of_the_classes():
    X, y = make_data("binary")
    model = make_model("binary").fit(X, y).partial_fit(X[:1], [2.0]).partial_unfit(X[:1], [2.0])
    assert certified_release(model, np.float32(1), 1e-6).classes_.dtype == y.dtype


def test_a_release_follows_todays_parameters_and_changes_nothing():
    X, y = make_data("binary")
    model = make_model("binary").fit(X, y, classes=[0, 1, 2])
    saved = pickle.dumps(model.set_params(alpha=0.5, class_weight="balanced"))
    release, fresh = certified_release(model, 1, 1e-6), clone(model).fit(X, y, classes=[0, 1, 2])
    np.testing.assert_allclose(release.predict_proba(X), fresh.predict_proba(X), atol=0.01)
    assert pickle.dumps(model) == saved
    assert certified_release(clone(model).fit(X, 0 * y), 1, 1e-6).predict(X).tolist() == [0] * 300


def test_a_pipeline_is_released_with_refitted_transformers():
    texts, y = ["good film", "good play", "bad film", "bad play", "xylophone"], [1, 1, 0, 0, 1]
    model = make_incremental_pipeline(TfidfVectorizer(), CSVRGClassifier(), refit_fraction=None)
    model.fit(texts, y)
    release = certified_release(model.partial_unfit(texts[4:], y[4:]), 1, 1e-6)
    assert b"xylophone" in pickle.dumps(model)
    assert b"xylophone" not in pickle.dumps(release)
    assert release.predict(texts[:4]).tolist() == y[:4]


def test_what_cannot_be_certified_is_refused():
    X, y = make_data("binary", 50)
    model = make_model("binary").fit(X, y)
    for estimator, epsilon, delta, message in [
        (make_model("binary", module=MLP, max_epochs=1).fit(X, y), 1, 0.1, "network"),
        (make_model("binary", module=Linear), 1, 0.1, "network"),
        (make_model("binary", alpha=0).fit(X, y), 1, 0.1, "alpha > 0"),
        (make_model("binary").fit(X * 1e9, y), 1, 0.1, "Scale the features"),
        (make_model("binary", C=np.inf).fit(X, y), 1, 0.1, "alpha > 0"),
        (make_model("binary", l1_ratio=0.1).fit(X, y), 1, 0.1, "no proof for l1_ratio"),
        (make_model("binary", bounds=(0, None)).fit(X, y), 1, 0.1, "no proof for bounds"),
        (make_model("regression", loss="poisson").fit(X, y), 1, 0.1, "no proof for loss"),
        (make_model("regression", loss="huber").fit(X, y), 1, 0.1, "no proof for loss"),
        (model.without_data(), 1, 0.1, "without_data"),
        (TfidfVectorizer(), 1, 0.1, "estimator must be"),
        (model, 0, 0.1, "'epsilon'"),
        (model, np.inf, 0.1, "'epsilon'"),
        (model, 1, 0, "'delta'"),
        (model, 1, 1, "'delta'"),
    ]:
        with pytest.raises(ValueError, match=message):
            certified_release(estimator, epsilon, delta)
