import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks, get_tags

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from tests.helpers import KINDS, make_data, make_model, true_gap


@estimator_checks.parametrize_with_checks(
    [CSVRGClassifier(), CSVRGClassifier(loss="squared_error"), CSVRGRegressor()]
    + [CSVRGRegressor(loss=loss) for loss in ("poisson", "gamma", "tweedie", "huber")]
)
def test_scikit_learns_checks(estimator, check, monkeypatch):
    def positive_regression(**options):
        X, y = make_regression(**options)
        return X, np.exp(y / 100)

    # Alone among the checks, this one gives negative targets to a model whose tags rule them out.
    is_multioutput = check.func is estimator_checks.check_regressor_multioutput
    if is_multioutput and get_tags(estimator).target_tags.positive_only:
        monkeypatch.setattr(estimator_checks, "make_regression", positive_regression)
    check(estimator)


@pytest.mark.parametrize("estimator", [CSVRGClassifier(), CSVRGRegressor()])
def test_scikit_learns_check_of_column_names(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("kind", KINDS)
def test_attributes_and_predictions_match_scikit_learns(kind):
    X, y = make_data(kind)
    weight = np.arange(300) % 3
    peer = LogisticRegression(C=1 / 3, solver="newton-cholesky", tol=1e-12)
    peer = (peer if kind in KINDS[:2] else Ridge(alpha=3)).fit(X, y, weight)
    model = make_model(kind, alpha=0.01).fit(X, y, weight)
    for name in ("coef_", "intercept_"):
        assert_allclose(getattr(model, name), getattr(peer, name), atol=1e-8, strict=True)
    for name in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        if hasattr(peer, name):
            assert_allclose(getattr(model, name)(X), getattr(peer, name)(X), atol=1e-7, strict=True)
    assert model.gradient_norm() < 1e-9


def test_gradient_norm_is_that_of_the_objective():
    X, y = make_data("regression")
    model = make_model("regression", solver="sgd", alpha=0.1).partial_fit(X, y)
    residual = model.predict(X) - y
    gradient = np.append(residual @ X / 300 + 0.1 * model.coef_, residual.mean())
    assert model.gradient_norm() == pytest.approx(np.linalg.norm(gradient))


@pytest.mark.parametrize("kind", ["multiclass", "regression"])
def test_the_winner_of_a_parallel_search_goes_on_training(kind):
    X, y = make_data(kind)
    pipeline = make_pipeline(StandardScaler(), make_model(kind))
    grid = {f"{pipeline.steps[-1][0]}__alpha": [1e-3, 100]}
    search = GridSearchCV(pipeline, grid, n_jobs=2, cv=3, error_score="raise").fit(X[:200], y[:200])
    scaled, model = search.best_estimator_[0].transform(X), search.best_estimator_[-1]
    model.partial_fit(scaled[200:], y[200:]).partial_unfit(scaled[:50], y[:50])
    assert model.alpha == 1e-3
    assert true_gap(model, scaled[50:], y[50:]) <= 1e-4


def test_history_is_a_bounded_table_of_calls():
    X, y = make_data("regression", 1010)
    model = make_model("regression", max_samples=5).fit(X[:8], y[:8], sample_ids=range(8))
    model.partial_unfit(sample_ids=[7, 0], missing="ignore")
    history = pd.DataFrame(model.history_)
    counts = history[["n_added", "n_removed", "n_missing", "n_samples"]].to_numpy().tolist()
    assert counts == [[8, 3, 0, 5], [0, 1, 1, 4]]
    assert history["n_grad_evals"].sum() == model.n_grad_evals_
    for row in range(1005):
        model.partial_fit(X[row : row + 1], y[row : row + 1], sample_ids=[row])
    assert [call["call"] for call in model.history_] == list(range(8, 1008))


def test_verbose_shows_a_bar_and_the_default_is_silent(capsys):
    make_model("binary").fit(*make_data("binary"))
    assert capsys.readouterr() == ("", "")
    make_model("binary", verbose=2).fit(*make_data("binary"))
    assert "gradients" in capsys.readouterr().err


def test_labels_and_ids_stay_text_in_a_notebook():
    model = CSVRGClassifier().fit([[0], [1]], ["<u>", "b"], sample_ids=["<u>", "b"])
    assert "<u>" not in model._repr_html_()


def test_a_linear_run_never_imports_torch():
    program = """
import pickle, sys
import cfsm_sklearn.theory
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
for kind in (CSVRGClassifier, CSVRGRegressor):
    for solver in ("auto", "csvrg-pl", "sgd"):
        model = kind(solver=solver).fit([[0], [1], [2]], [0, 1, 1]).partial_fit([[3]], [2])
        model = pickle.loads(pickle.dumps(model.partial_unfit([[2]], [1])))
        model.optimality_gap(), model.gradient_norm(), model.without_data().predict([[1]])
        dir(model), repr(model), model._repr_html_()
assert not {"torch", "skorch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
