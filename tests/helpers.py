import pickle
import tempfile

import numpy as np
from sklearn.base import is_classifier

from benchmarks.linear.oracle import PARAMS, Oracle
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, load, save

KINDS = ["binary", "multiclass", "regression", "multioutput"]
#: The ``storage`` fixture adds to these.
DEFAULTS = {"random_state": 0}


def make_data(kind, n_rows=300, n_features=5, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    X[:, 1:] += 0.5 * X[:, :-1]
    scores = X @ rng.normal(size=(n_features, 3)) * (2 / np.sqrt(n_features))
    noisy = scores + rng.gumbel(size=scores.shape)
    y = {
        "binary": noisy[:, :2].argmax(axis=1),
        "multiclass": noisy.argmax(axis=1),
        "regression": noisy[:, 0],
        "multioutput": noisy,
    }
    return X, y[kind]


def make_model(kind, **params):
    estimator = CSVRGClassifier if kind in ("binary", "multiclass") else CSVRGRegressor
    return estimator(**{**DEFAULTS, **params})


def true_gap(model, X, y, weight=None):
    params = {name: getattr(model, name) for name in PARAMS if hasattr(model, name)}
    oracle = Oracle(X, y, classify=is_classifier(model), alpha=model.alpha, weight=weight, **params)
    return oracle.gap(model)


def flat_weights(model):
    return np.column_stack([np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)])


def untimed_history(model):
    return [{**line, "seconds": None} for line in model.history_]


def reloaded(model):
    if getattr(model, "storage", None) is None:
        return pickle.loads(pickle.dumps(model))
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        return load(folder, model.storage._client)
