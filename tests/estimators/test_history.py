"""``new_loss`` and ``seconds`` in ``history_``, and their plot."""

import time

import numpy as np
import pytest
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import make_incremental_pipeline
from cfsm_sklearn.plotting import plot_history
from tests.helpers import KINDS, make_data, make_model


def loss_of(model, X, y, weight):
    if hasattr(model, "classes_"):
        return log_loss(y, model.predict_proba(X), sample_weight=weight, labels=model.classes_)
    errors = (model.predict(X) - y).reshape(len(y), -1)
    return np.average((errors**2).sum(axis=1) / 2, weights=weight)


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_new_loss_is_that_of_the_model_before_the_call(kind, piped):
    (X, y), weight = make_data(kind), np.linspace(0.1, 3, 50)
    X[200:] *= 3  # which moves the scaler
    model = make_model(kind, max_samples=200)
    model = make_incremental_pipeline(StandardScaler(), model) if piped else model
    model.fit(X[:150], y[:150])
    expected = []
    for rows in (slice(150, 200), slice(200, 250), slice(250, 300)):
        expected.append(loss_of(model, X[rows], y[rows], weight))
        model.partial_fit(X[rows], y[rows], sample_weight=weight)
    model.partial_unfit(X[-1:], y[-1:])
    assert [call["new_loss"] for call in model.history_] == pytest.approx([None, *expected, None])
    calls, losses = plot_history(model).axes[1].child_axes[0].lines[0].get_data()
    assert (list(calls), list(losses)) == ([2, 3, 4], pytest.approx(expected))


def test_seconds_is_the_time_of_the_call_itself():
    model = make_model("binary", solver="sgd", n_steps=lambda _: time.sleep(0.02) or 1)
    start = time.perf_counter()
    model.partial_fit(*make_data("binary"))
    assert 0.02 <= model.history_[-1]["seconds"] <= time.perf_counter() - start
