"""``history_``, its plot, and the log."""

import logging
import time

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.metrics import log_loss
from sklearn.preprocessing import Normalizer, StandardScaler

from cfsm_sklearn import make_incremental_pipeline
from cfsm_sklearn.plotting import plot_history
from tests.helpers import KINDS, make_data, make_model, reloaded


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
    assert [call["new_loss"] for call in model.history_] == pytest.approx([None, *expected])
    calls, losses = plot_history(model).axes[1].child_axes[0].lines[0].get_data()
    assert (list(calls), list(losses)) == ([2, 3, 4], pytest.approx(expected))


def test_seconds_is_the_time_of_the_call_itself():
    model = make_model("binary", solver="sgd", n_steps=lambda _: time.sleep(0.02) or 1)
    start = time.perf_counter()
    model.partial_fit(*make_data("binary"))
    assert 0.02 <= model.history_[-1]["seconds"] <= time.perf_counter() - start


def list_calls_with_a_loss(model):
    return [call["call"] for call in reloaded(model).history_ if call["new_loss"] is not None]


def test_no_loss_outlives_a_row_that_it_was_made_from():
    (X, y), model = make_data("regression"), make_model("regression", max_samples=35)
    for start in range(0, 60, 10):
        model.partial_fit(X[start : start + 10], y[start : start + 10])
    assert list_calls_with_a_loss(model) == [4, 5, 6]  # half of the third call's rows have expired
    model = reloaded(model).partial_fit(X[60:70], y[60:70])
    assert list_calls_with_a_loss(model) == [5, 6, 7]
    assert list_calls_with_a_loss(model.partial_unfit(X[60:61], y[60:61])) == []
    assert list_calls_with_a_loss(model.partial_fit(X[:1], y[:1])) == [9]


@pytest.mark.parametrize("piped", [False, True])
def test_the_history_outlives_the_last_row(piped):
    (X, y), model = make_data("binary"), make_model("binary")
    model = make_incremental_pipeline(Normalizer(), model) if piped else model
    model = reloaded(model.fit(X[:9], y[:9]).partial_fit(X[9:], y[9:]).partial_unfit(X, y))
    lines = [(1, 9, 0, 9), (2, 291, 0, 300), (3, 0, 300, 0), (4, 300, 0, 300)]
    names = "call", "n_added", "n_removed", "n_samples"
    assert [tuple(map(call.get, names)) for call in model.history_] == lines[:3]
    assert list_calls_with_a_loss(model) == []
    assert [tuple(map(call.get, names)) for call in model.partial_fit(X, y).history_] == lines
    assert len(model.partial_unfit(X, y).fit(X, y).history_) == 1


def test_each_call_is_logged_once_with_no_value_or_id(caplog):
    X, y = make_data("binary")
    ids = [f"secret{row}" for row in range(len(y))]
    model = make_incremental_pipeline(PCA(2), make_model("binary"))
    with caplog.at_level(logging.INFO, "cfsm_sklearn"):
        model.fit(X, y, sample_ids=ids).partial_unfit(sample_ids=ids[:7]).partial_fit(X[:0], y[:0])
    first, second, third = caplog.messages
    assert "n_added=300" in first
    assert all(part in second for part in ("n_removed=7", "gap_bound=", "seconds=", "[PCA]"))
    assert "no rows" in third
    assert "secret" not in caplog.text
