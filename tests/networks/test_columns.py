"""A network follows its columns as they come, go and change their units."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import OneHotEncoder
from torch import nn

from cfsm_sklearn import CSVRGClassifier, load, make_incremental_pipeline, save
from cfsm_sklearn._data.inputs import Features
from cfsm_sklearn.modules import MLP, Linear

X = np.random.default_rng(0).normal(size=(60, 3))
Y = (X[:, 0] > 0).astype(int)


def scores(state, model, X):
    return model.scores(model.check_rows(X, "")[1], state.targets)


@pytest.mark.parametrize("module", [MLP, Linear])
def test_our_modules_score_as_before_on_moved_rescaled_and_new_columns(module):
    estimator = CSVRGClassifier(module, forget="rollback", max_epochs=2, random_state=0)
    state = estimator.fit(X[:40], Y[:40]).partial_fit(X[40:], Y[40:])._state
    source, scale, shift = np.array([2, -1, 0, 1]), np.array([-3, 1, 1, 0.1]), np.arange(4.0)
    new = state.model.with_columns(Features(4, None), source, scale, shift)
    assert_allclose(scores(state, new, X[:, source] * scale + shift), scores(state, state.model, X))
    (checkpoint,) = new.checkpoints
    name = "body.0.weight" if module is MLP else "head.weight"
    assert checkpoint.learnt["weights"][name].shape[1] == 4
    wider = CSVRGClassifier(module, max_epochs=1, random_state=0).fit(X[:, source], Y)
    assert_array_equal(new.first.weights[name], wider._state.model.first.weights[name])


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_a_module_of_fixed_width_frees_an_input_and_gives_it_to_a_new_column(form):
    state = CSVRGClassifier(nn.Linear(3, 2), max_epochs=1).fit(X, Y)._state
    fewer = state.model.with_columns(Features(2, None), np.array([2, 1]))
    assert_allclose(
        scores(state, fewer, form(X[:, [2, 1]])), scores(state, state.model, X * [0, 1, 1])
    )
    again, rows = fewer.with_columns(Features(3, None), np.array([0, -1, 1])), X[:, [2, 0, 1]]
    assert_allclose(scores(state, again, form(rows)), scores(state, state.model, X))
    assert not (again.as_given(again.check_rows(form(rows), "")[1]) != rows).any()
    with pytest.raises(ValueError, match="makes 4 columns, and the module takes 3"):
        again.with_columns(Features(4, None), np.array([0, 1, 2, -1]))


@pytest.mark.parametrize(
    "params", [{}, {"forget": "rollback"}, {"solver": "csvrg-pl", "n_steps": 60}]
)
def test_a_pipeline_learns_a_new_word_and_drops_a_removed_one(params, tmp_path):
    network = CSVRGClassifier(MLP, module__hidden=8, max_epochs=40, random_state=0, **params)
    model = make_incremental_pipeline(TfidfVectorizer(), network)
    model.fit(["good day", "bad day"] * 10 + ["quagga"], [0, 1] * 10 + [0], sample_ids=range(21))
    model.partial_fit(["fine day", "awful day"] * 20, [0, 1] * 20, sample_ids=range(21, 61))
    save(model, tmp_path)
    model = load(tmp_path).partial_unfit(sample_ids=[20])
    assert model.predict(["fine day", "awful day"]).tolist() == [0, 1]
    assert model[-1].module_.body[0].weight.shape == (8, 5)
    assert b"quagga" not in pickle.dumps(model)


def test_a_pipeline_refuses_more_categories_than_its_module_takes(tmp_path):
    network = CSVRGClassifier(nn.Linear(3, 2), lr=0.3, random_state=0)
    model = make_incremental_pipeline(OneHotEncoder(), network)
    model.fit([["Ely"], ["Rye"], ["Wem"]], [0, 0, 1], sample_ids=[0, 1, 2])
    with pytest.raises(ValueError, match="new word or category"):
        model.partial_fit([["Yarm"]], [1], sample_ids=[3])
    save(model.partial_unfit(sample_ids=[0]), tmp_path)
    assert b"Ely" not in pickle.dumps(model)
    model = load(tmp_path).partial_fit([["Yarm"]], [1], sample_ids=[3])
    for trained in (model, pickle.loads(pickle.dumps(model)).refit()):
        assert trained.predict([["Rye"], ["Wem"], ["Yarm"]]).tolist() == [0, 1, 1]
