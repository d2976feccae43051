import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from skl2onnx import to_onnx
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from cfsm_sklearn import CSVRGClassifier, load, make_incremental_pipeline, save
from cfsm_sklearn.modules import MLP, FrozenEncoder
from tests.helpers import make_data, make_model

CPU = ["CPUExecutionProvider"]
#: The kind of data, the parameters, the class exported, and whether it has the same objective.
CASES = {
    "binary": ("binary", {"alpha": 0.02}, "LogisticRegression", True),
    "balanced": (
        "multiclass",
        {"alpha": 0.1, "class_weight": "balanced"},
        "LogisticRegression",
        True,
    ),
    "weighted": ("binary", {"alpha": 0.1, "class_weight": {0: 5}}, "LogisticRegression", True),
    "no penalty": ("binary", {"alpha": 0, "fit_intercept": False}, "LogisticRegression", True),
    "ridge": ("regression", {"alpha": 0.3}, "Ridge", True),
    "ridge of three": ("multioutput", {"alpha": 0.3, "fit_intercept": False}, "Ridge", True),
    "C": ("multiclass", {"C": 0.03}, "LogisticRegression", True),
    "sparse logistic": ("binary", {"alpha": 0.05, "l1_ratio": 0.6}, "LogisticRegression", True),
    "bounded logistic": ("binary", {"bounds": (0, 0.5)}, "LogisticRegression", False),
    "ridge by C": ("regression", {"C": 0.01}, "Ridge", True),
    "bounded ridge": ("regression", {"bounds": (0, None)}, "Ridge", False),
    "lasso": ("regression", {"alpha": 0.5, "l1_ratio": 1.0}, "ElasticNet", True),
    "elastic net of three": ("multioutput", {"C": 0.005, "l1_ratio": 0.3}, "ElasticNet", True),
    "poisson": ("regression", {"loss": "poisson", "alpha": 0.2}, "PoissonRegressor", True),
    "gamma": ("regression", {"loss": "gamma", "C": 0.01}, "GammaRegressor", True),
    "tweedie": (
        "regression",
        {"loss": "tweedie", "power": 1.2, "alpha": 0.1, "fit_intercept": False},
        "TweedieRegressor",
        True,
    ),
    "sparse poisson": (
        "regression",
        {"loss": "poisson", "alpha": 0.2, "l1_ratio": 0.5},
        "PoissonRegressor",
        False,
    ),
    "three gammas": ("multioutput", {"loss": "gamma", "alpha": 0.1}, "MultiOutputRegressor", True),
    "huber": ("regression", {"loss": "huber", "huber_delta": 0.2}, "HuberRegressor", False),
    "three hubers": ("multioutput", {"loss": "huber"}, "MultiOutputRegressor", False),
}


def trained(name):
    kind, params, _, _ = CASES[name]
    X, y = make_data(kind)
    y = np.exp(y / 3) if params.get("loss") in ("poisson", "gamma", "tweedie") else y
    y = np.array(["b", "c", "a"])[y] if kind == "multiclass" else y
    weight = np.random.default_rng(0).uniform(0.5, 3, len(y))
    model = make_model(kind, tol=1e-9, **params).fit(X, y, weight)
    return model.partial_unfit(X[:50], y[:50]), X[50:], y[50:], weight[50:]


def trained_pipeline():
    """It has gained a category and a word since its fit."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"plan": rng.choice(["free", "paid"], 300), "visits": rng.normal(5, 2, 300)})
    X["note"] = rng.choice(["very slow", "quick enough", "slow but sure"], 300)
    y = np.where(X["visits"] + rng.logistic(size=300) > 5, "stays", "leaves")
    X.loc[250:, ["plan", "note"]], X.loc[::9, "visits"] = ["team", "splendid"], np.nan
    features = make_column_transformer(
        (OneHotEncoder(), ["plan"]),
        (make_pipeline(SimpleImputer(), StandardScaler()), ["visits"]),
        (TfidfVectorizer(), "note"),
    )
    model = make_incremental_pipeline(features, CSVRGClassifier())
    model.fit(X[:250], y[:250], sample_ids=range(250))
    model.partial_fit(X[250:], y[250:], sample_ids=range(250, 300))
    return model.partial_unfit(sample_ids=[3]), X.astype({"visits": np.float32})


def outputs(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


@pytest.mark.parametrize("name", CASES)
def test_it_predicts_the_same_and_so_does_its_onnx(name):
    model, X, y, _ = trained(name)
    plain, expected = model.to_sklearn(), outputs(model, X)
    assert type(plain).__name__ == CASES[name][2]
    for rows in (X, sparse.csr_array(X)):
        assert outputs(plain, rows).shape == expected.shape
        assert_allclose(outputs(plain, rows), expected, rtol=1e-10, atol=1e-12)
    if name != "three gammas":  # MultiOutputRegressor scores by R², whatever its parts do
        assert plain.score(X, y) == pytest.approx(model.score(X, y))
    assert_allclose(outputs(model.without_data().to_sklearn(), X), expected, atol=1e-10)

    options = {"zipmap": False} if is_classifier(model) else None
    graph = to_onnx(plain, X[:1].astype(np.float32), options=options).SerializeToString()
    session = onnxruntime.InferenceSession(graph, providers=CPU)
    found = session.run(None, {"X": X.astype(np.float32)})
    assert_allclose(found[-1].reshape(expected.shape), expected, rtol=1e-4, atol=1e-4)
    if is_classifier(model):
        assert found[0].tolist() == model.predict(X).tolist() == plain.predict(X).tolist()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[3]])
def test_its_parameters_give_the_same_model_in_scikit_learn(name):
    model, X, y, weight = trained(name)
    fresh = clone(model.to_sklearn())
    getattr(fresh, "estimator", fresh).set_params(tol=1e-9, max_iter=5000)
    fresh.fit(X, y, sample_weight=weight)
    assert_allclose(outputs(fresh, X), outputs(model, X), atol=1e-3)


def test_it_exports_the_loss_that_was_fitted_and_not_one_set_since():
    model, X, _, _ = trained("poisson")
    expected = model.predict(X)
    assert_allclose(model.set_params(loss="huber").to_sklearn().predict(X), expected)


def test_under_a_half_life_its_penalty_suits_the_decayed_weights():
    (X, y), days = make_data("regression", 300), np.arange(300)
    model = make_model("regression", alpha=0.3, half_life=70, tol=1e-9).fit(X, y, timestamps=days)
    fresh = clone(model.to_sklearn()).fit(X, y, sample_weight=0.5 ** ((days[-1] - days) / 70))
    assert_allclose(fresh.predict(X), model.predict(X), atol=1e-3)


def test_a_pipeline_becomes_a_plain_one_that_predicts_the_same_and_so_does_its_onnx(tmp_path):
    model, X = trained_pipeline()
    save(model, tmp_path)
    expected = model.predict_proba(X)
    for source in (load(tmp_path), model.without_data(), model):
        plain = source.to_sklearn()
        assert type(plain) is Pipeline
        assert_allclose(plain.predict_proba(X), expected, rtol=1e-10)
    model.partial_fit(
        X[:50].assign(plan="trial", visits=99.0), ["leaves"] * 50, sample_ids=[-1] * 50
    )
    assert_allclose(plain.predict_proba(X), expected, rtol=1e-10)

    options = {type(plain[-1]): {"zipmap": False}, TfidfVectorizer: {"locale": "C"}}
    graph = to_onnx(plain, X[1:2].astype({"plan": object, "note": object}), options=options)
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=CPU)
    labels, proba = session.run(None, {name: X[[name]].to_numpy() for name in X})
    assert_allclose(proba, expected, atol=1e-4)
    assert labels.tolist() == plain.predict(X).tolist()


def test_it_loads_where_this_package_and_torch_cannot_be_imported(tmp_path):
    models = [*map(trained, CASES), trained_pipeline()]
    cases = [(model.to_sklearn(), X, outputs(model, X)) for model, X, *_ in models]
    (path := tmp_path / "models.pkl").write_bytes(pickle.dumps(cases))
    serve = """
import pickle, sys

class Absent:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("cfsm_sklearn", "torch", "skorch", "numba", "xxhash"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
for plain, X, expected in pickle.load(open(sys.argv[1], "rb")):
    found = getattr(plain, "predict_proba", plain.predict)(X)
    assert abs(found - expected).max() < 1e-9
"""
    subprocess.run([sys.executable, "-c", serve, path], check=True)


@pytest.mark.filterwarnings("error")
def test_it_checks_column_names_keeps_absent_classes_and_shares_no_memory():
    X, y = make_data("binary")
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = CSVRGClassifier().fit(frame, 2 * y, classes=[0, 1, 2])
    plain, expected = model.to_sklearn(), model.predict_proba(frame)
    assert_allclose(plain.predict_proba(frame), expected)
    with pytest.raises(ValueError, match="feature names"):
        plain.predict(frame[list("edcba")])
    plain.coef_[:] = 0
    assert (model.predict_proba(frame) == expected).all()


def test_what_it_cannot_export_is_refused():
    X, y = make_data("binary", 40)
    with pytest.raises(NotFittedError):
        CSVRGClassifier().to_sklearn()
    with pytest.raises(ValueError, match="only the class 'yes'"):
        CSVRGClassifier().fit(X, ["yes"] * 40).to_sklearn()
    with pytest.raises(ValueError, match="has a module"):
        CSVRGClassifier(MLP, max_epochs=1).fit(X, y).to_sklearn()
    pipeline = make_incremental_pipeline(StandardScaler(), CSVRGClassifier())
    with pytest.raises(NotFittedError):
        pipeline.to_sklearn()


def test_a_transformer_that_needs_this_package_is_refused(monkeypatch):
    X, y = make_data("binary", 40)
    monkeypatch.setattr(FrozenEncoder, "fit", lambda self, *_: self)
    monkeypatch.setattr(FrozenEncoder, "transform", lambda self, X: np.asarray(X))
    features = make_column_transformer((FrozenEncoder(), [0, 1]))
    with pytest.raises(ValueError, match="is a FrozenEncoder, which needs this package"):
        make_incremental_pipeline(features, CSVRGClassifier()).fit(X, y).to_sklearn()
