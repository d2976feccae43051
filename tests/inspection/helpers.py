"""Real refits, by the estimator itself at a tight tol. The solver's tests check that elsewhere."""

import numpy as np
from sklearn.base import clone, is_classifier

from benchmarks.linear.oracle import Oracle


def refit_without(model, X, y, rows, weight=None):
    kept = np.delete(np.arange(len(y)), rows)
    twin = clone(model).set_params(tol=1e-12, storage=None)
    return twin.fit(X[kept], y[kept], sample_weight=None if weight is None else weight[kept])


def predicted(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def losses_of(model, X, y):
    if is_classifier(model):
        return -model.predict_log_proba(X)[np.arange(len(y)), model.classes_.searchsorted(y)]
    scores = (X @ np.atleast_2d(model.coef_).T + model.intercept_).reshape(len(y), -1)
    family = {name: getattr(model, name) for name in ("loss", "power", "huber_delta")}
    return Oracle(np.eye(2), [1.0, 2.0], classify=False, **family).losses(scores, y)


def compared(result, model, X, y, groups, weight=None):
    """The mean loss over that of real refits, and the share of their change that is recovered."""
    rows = np.concatenate(groups)
    refits = [refit_without(model, X, y, group, weight) for group in groups]
    pairs = list(zip(refits, groups, strict=True))
    wanted = np.concatenate([predicted(refit, X[group]) for refit, group in pairs])
    losses = np.concatenate([losses_of(refit, X[group], y[group]) for refit, group in pairs])
    change = np.abs(wanted - predicted(refit_without(model, X, y, [], weight), X[rows])).sum()
    error = np.abs(result.predictions[rows] - wanted).sum()
    return result.losses[rows].mean() / losses.mean(), 1 - error / change
