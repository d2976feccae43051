"""What a pickle keeps of a removed row, and what ``forget="retrain"`` gives."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import KNNImputer
from sklearn.preprocessing import OneHotEncoder
from torch import nn

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn._linear.narrow.sums import ALL
from cfsm_sklearn.modules import MLP, Conv4
from tests.helpers import KINDS, flat_weights, make_data, make_model

SECRET, WORD, ID = 1.2345678912345, "xylophonequartz", "the-secret-customer"
RNG = np.random.default_rng(0)


class Letters(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(256, 2)

    def forward(self, texts):
        return torch.cat([self.bag(torch.tensor([list(text.encode())])) for text in texts])


def case(name):
    """A model, 30 rows, and the traces of the first."""
    table, texts = (
        RNG.normal(size=(30, 3)),
        np.array([f"plain text {i}" for i in range(30)], object),
    )
    table[0, 1], texts[0], number = SECRET, f"a {WORD}", np.float64(SECRET).tobytes()
    images = RNG.integers(256, size=(30, 1, 6, 6), dtype=np.uint8)
    frame = pd.DataFrame({"n": table[:, 1], "c": texts})
    columns = (KNNImputer(), ["n"]), (OneHotEncoder(handle_unknown="ignore"), ["c"])
    linear = CSVRGClassifier()
    return {
        "dense": (linear, table, [number]),
        "sparse": (linear, sparse.csr_array(table), [number]),
        "dense network": (CSVRGClassifier(MLP, max_epochs=1), table, [number]),
        "sparse network": (CSVRGClassifier(MLP, max_epochs=1), sparse.csr_array(table), [number]),
        "text": (CSVRGClassifier(Letters, max_epochs=1), texts, [WORD.encode()]),
        "images": (
            CSVRGClassifier(Conv4, module__width=2, max_epochs=1),
            images,
            [images[0].tobytes()],
        ),
        "text pipeline": (
            make_incremental_pipeline(TfidfVectorizer(), linear),
            texts,
            [WORD.encode()],
        ),
        "table pipeline": (
            make_incremental_pipeline(make_column_transformer(*columns), linear),
            frame,
            [number, WORD.encode()],
        ),
    }[name]


@pytest.mark.parametrize("way", ["value", "id", "window"])
@pytest.mark.parametrize(
    "name",
    [
        "dense",
        "sparse",
        "dense network",
        "sparse network",
        "text",
        "images",
        "text pipeline",
        "table pipeline",
    ],
)
def test_a_removed_row_is_nowhere_in_a_pickle(name, way):
    (model, X, traces), y = case(name), np.arange(30) % 2
    traces, last = [*traces, ID.encode()], lambda: model[-1] if "pipeline" in name else model
    model.fit(X[:29], y[:29], sample_ids=[ID, *map(str, range(28))])
    assert all(trace in pickle.dumps(model) for trace in traces)
    if way == "window":
        last().set_params(max_samples=29)
        model.partial_fit(X[29:], y[29:], sample_ids=["last"])
    elif way == "id":
        model.partial_unfit(sample_ids=[ID])
    else:
        model.partial_unfit(X[:1], y[:1])
    assert not any(trace in pickle.dumps(model) for trace in traces)


def test_without_data_drops_the_name_of_a_class_that_has_left():
    X, y = RNG.normal(size=(9, 2)), [WORD, *"ab" * 4]
    model = CSVRGClassifier(nn.Linear(2, 3), max_epochs=1).fit(X, y)
    assert WORD.encode() in pickle.dumps(model.without_data())
    shipped = model.partial_unfit(X[:1], y[:1]).without_data()
    assert WORD.encode() not in pickle.dumps(shipped)
    assert (shipped.predict_proba(X) == model.predict_proba(X)).all()


def arrays_in(value):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)
    elif isinstance(value, np.ndarray):
        yield value


@pytest.mark.parametrize("solver", ["auto", "csvrg-pl"])
def test_no_saved_vector_of_a_ridge_model_points_along_the_removed_row(solver):
    X, y = make_data("regression", 500, 20)
    X = np.linalg.qr(X)[0] * 22
    model = CSVRGRegressor(alpha=0, solver=solver, n_steps=2000, refresh_fraction=0).fit(X, y)
    for _ in range(2):  # this brings the anchor to the optimum, where the gradient is 0
        model.partial_fit(X[1:2], y[1:2], sample_weight=[0])
    before = model._state.model.weights
    model.set_params(n_steps=1, refresh_fraction=0.5).partial_unfit(X[:1], y[:1])

    def alignment(vector):
        return abs(vector[:20] @ X[0]) / np.linalg.norm(vector[:20]) / np.linalg.norm(X[0])

    state = model._state.model.state
    if solver == "auto":
        centre, sums = state[0].state.expansion.centre, state[0].state.expansion.sums[ALL]
        assert alignment((sums.gradient + (before - centre) @ sums.hessian)[0]) > 0.999
    else:
        assert alignment(state.gradient[0]) > 0.999
    saved = [a for a in arrays_in(model.__getstate__()) if a.ndim and a.shape[-1] in (20, 21)]
    assert max(alignment(line) for array in saved for line in np.atleast_2d(array)) < 0.9


@pytest.mark.parametrize("solver", ["auto", "csvrg-pl"])
@pytest.mark.parametrize("window", [False, True])
def test_a_network_saves_no_optimizer_state_or_anchor_from_before_a_removal(solver, window):
    X, y = make_data("binary", 40)
    model = make_model(
        "binary", module=MLP, solver=solver, optimizer=torch.optim.Adam, max_epochs=1
    )
    model.set_params(forget="descend", refresh_fraction=0.9).fit(X[:38], y[:38])
    assert model.__getstate__()["_state"]["model"]["moments"]
    if window:
        model.set_params(max_samples=38).partial_fit(X[38:39], y[38:39]).set_params(
            max_samples=None
        )
    else:
        model.partial_unfit(X[:1], y[:1])
    saved = model.partial_fit(X[39:], y[39:]).__getstate__()["_state"]["model"]
    assert (saved["moments"], saved["anchor"]) == ({}, None)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("solver", ["auto", "csvrg-pl", "sgd"])
@pytest.mark.parametrize("kind", KINDS)
def test_retrain_gives_a_fresh_linear_fit_bit_for_bit(kind, solver, form):
    (X, y), weight = make_data(kind), np.linspace(0.5, 2, 300)
    model = make_model(kind, solver=solver, forget="retrain", max_epochs=50)
    model.partial_fit(form(X[:200]), y[:200], None, weight[:200])
    model.partial_fit(form(X[200:]), y[200:], None, weight[200:]).partial_unfit(X[::7], y[::7])
    kept = np.arange(300) % 7 > 0
    fresh = clone(model).fit(form(X[kept]), y[kept], weight[kept])
    assert (flat_weights(model) == flat_weights(fresh)).all()


@pytest.mark.parametrize("solver", ["auto", "csvrg-pl"])
def test_retrain_gives_a_fresh_network_bit_for_bit(solver):
    X, y = RNG.integers(256, size=(60, 1, 8, 8), dtype=np.uint8), np.arange(60)[::-1] // 20
    model = CSVRGClassifier(Conv4, module__width=3, solver=solver, max_epochs=2, random_state=3)
    model.set_params(forget="retrain", augment=lambda x: x + torch.rand_like(x))
    model.fit(X[:30], y[:30]).partial_fit(X[30:], y[30:]).partial_unfit(X[:25], y[:25])
    fresh = clone(model).fit(X[25:], y[25:])
    torch.testing.assert_close(
        model.module_.state_dict(), fresh.module_.state_dict(), rtol=0, atol=0
    )
