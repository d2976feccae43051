"""A network follows its columns as they come, go and change their units."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from torch import nn

from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn._data.inputs import Features
from cfsm_sklearn.modules import MLP, Linear

X = np.random.default_rng(0).normal(size=(60, 3))
Y = (X[:, 0] > 0).astype(int)


def scores(state, model, X):
    return model.scores(model.check_rows(X, "")[1], state.targets)


@pytest.mark.parametrize("module", [MLP, Linear])
def test_our_modules_score_as_before_on_moved_rescaled_and_new_columns(module):
    estimator = CSVRGClassifier(module, forget="rollback", max_epochs=2).fit(X[:40], Y[:40])
    state = estimator.partial_fit(X[40:], Y[40:])._state
    source, scale, shift = np.array([2, -1, 0, 1]), np.array([-3, 1, 1, 0.1]), np.arange(4.0)
    new = state.model.with_columns(Features(4, None), source, scale, shift)
    assert_allclose(scores(state, new, X[:, source] * scale + shift), scores(state, state.model, X))
    (checkpoint,) = new.checkpoints
    name = "body.0.weight" if module is MLP else "head.weight"
    assert checkpoint.learnt["weights"][name].shape[1] == 4
    assert_array_equal(new.first.weights[name][:, [2, 3, 0]], state.model.first.weights[name])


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
