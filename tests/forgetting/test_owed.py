"""Every row that leaves a network is scrubbed, from every weight, towards the true start."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.preprocessing import FunctionTransformer
from skorch.callbacks import Freezer
from torch import nn

from cfsm_sklearn import make_incremental_pipeline
from cfsm_sklearn.modules import MLP, Linear
from tests.helpers import make_data, make_model, reloaded

X, Y = make_data("multiclass", 140)


def make_network():
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 3)).double()


def fit(module=make_network, wrap=lambda model: model, **params):
    model = make_model("multiclass", module=module, max_epochs=2, n_steps=2, **params)
    return wrap(model).fit(X[:100], Y[:100], sample_ids=range(100))


def add(model, start, stop):
    return model.partial_fit(X[start:stop], Y[start:stop], sample_ids=range(start, stop))


def is_retrained(model, start, stop):
    """So small a network retrains for a deep scrub, and is then a fresh fit."""
    fresh = clone(model).fit(X[start:stop], Y[start:stop])
    return np.allclose(model.predict_proba(X), fresh.predict_proba(X), atol=1e-9, rtol=0)


WRAPS = pytest.mark.parametrize(
    "wrap",
    [lambda model: model, lambda model: make_incremental_pipeline(FunctionTransformer(), model)],
    ids=["estimator", "pipeline"],
)


@WRAPS
def test_expired_rows_are_scrubbed_once_they_are_a_tenth(wrap):
    model, found = fit(wrap=wrap, max_samples=100), []
    for start in range(100, 120, 2):
        model = reloaded(add(model, start, start + 2))
        found.append(is_retrained(model, start - 98, start + 2))
    assert found == [False, False, False, False, True] * 2


@WRAPS
def test_the_next_partial_unfit_scrubs_for_expired_rows_and_a_repeated_call_does_not(wrap):
    model = add(fit(wrap=wrap, max_samples=100), 100, 102)
    model.partial_fit(X[100:102], Y[100:102], sample_ids=[100, 101], if_held="skip")
    assert model.history_[-1]["n_grad_evals"] == 0
    assert is_retrained(model.partial_unfit(sample_ids=[0], missing="ignore"), 2, 102)
    model.partial_unfit(sample_ids=[0], missing="ignore")
    assert model.history_[-1]["n_grad_evals"] == 0


@pytest.mark.parametrize("forget", ["retrain", "descend"])
def test_expired_rows_are_forgotten_as_forget_says(forget):
    model = add(fit(max_samples=100, forget=forget), 100, 101)
    assert is_retrained(model, 1, 101) == is_retrained(model.without_data(), 1, 101)
    assert is_retrained(model, 1, 101) == (forget == "retrain")


@WRAPS
@pytest.mark.parametrize("expires", [False, True])
def test_a_shipped_copy_pays_what_is_owed_and_the_model_is_unchanged(wrap, expires):
    model = fit(wrap=wrap, max_samples=100, refresh_fraction=0.5)
    if expires:
        add(model, 100, 103)
    else:
        model.partial_unfit(sample_ids=range(3))
    stop, before = 100 + 3 * expires, pickle.dumps(model)
    assert not is_retrained(model, 3, stop)
    assert is_retrained(model.without_data(), 3, stop)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("by_callback", [False, True])
def test_weights_that_trained_before_they_were_frozen_are_scrubbed_and_stay_frozen(by_callback):
    model = fit(callbacks=[Freezer("0.*", at=2)] * by_callback)
    model.module_[0].requires_grad_(False)
    model = reloaded(model).set_params(callbacks=None).partial_unfit(sample_ids=range(5))
    assert is_retrained(model, 5, 100)
    assert not model.module_[0].weight.requires_grad


class WithTeacher(nn.Module):
    """It predicts by a frozen average of its weights, which ``forward`` keeps."""

    def __init__(self):
        super().__init__()
        self.student = nn.Linear(5, 3).double()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        if self.training:
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.1)
        return (self.student if self.training else self.teacher)(x)


def test_a_frozen_weight_that_the_module_updates_itself_is_scrubbed():
    assert is_retrained(reloaded(fit(WithTeacher)).partial_unfit(sample_ids=range(5)), 5, 100)


def test_the_linear_module_forgets_when_the_call_returns_or_the_copy_is_shipped():
    assert is_retrained(fit(Linear).partial_unfit(sample_ids=[0]), 1, 100)
    assert is_retrained(add(fit(Linear, max_samples=100), 100, 101).without_data(), 1, 101)


def test_a_scrub_frees_the_output_and_the_name_of_a_class_that_has_left():
    names = np.array(["alice", "bobby", "carol"])[Y]
    model = make_model("multiclass", module=make_network, max_epochs=2)
    model.fit(X, names, sample_ids=Y).partial_unfit(sample_ids=[1])
    assert b"bobby" not in pickle.dumps(model)
    model.partial_fit(X[:1], ["david"], sample_ids=[3])
    assert model.classes_.tolist() == ["alice", "carol", "david"]


def test_rows_that_came_while_there_was_one_class_get_their_steps_with_the_second():
    model = make_model("multiclass", module=MLP, max_epochs=30).partial_fit(X, np.zeros(140))
    assert model.n_grad_evals_ == 0
    assert model.partial_fit(X[:2] + 3, [1, 1]).n_grad_evals_ >= 30 * 142


def test_a_weight_that_never_trained_is_not_stored_twice_and_keeps_an_edit():
    module = make_network()
    module[0].requires_grad_(False)
    model = fit(module)
    assert set(model.__getstate__()["_state"]["model"]["first"]["weights"]) == {
        "2.weight",
        "2.bias",
    }
    model.module_[0].weight.fill_(0.5)
    assert (model.partial_unfit(sample_ids=[0]).module_[0].weight == 0.5).all()


@pytest.mark.parametrize("forget", ["auto", "retrain", "rollback"])
@pytest.mark.parametrize("through_file", [False, True])
def test_trained_weights_that_are_saved_over_the_start_do_not_come_back(
    forget, through_file, tmp_path
):
    instance, path = make_network(), tmp_path / "start.pt"

    def load():
        module = make_network()
        module.load_state_dict(torch.load(path))
        return module

    torch.save(instance.state_dict(), path)
    model = fit(load if through_file else instance, forget=forget)
    expected = copy.deepcopy(model).partial_unfit(sample_ids=range(5)).predict_proba(X)
    instance.load_state_dict(model.module_.state_dict())
    torch.save(instance.state_dict(), path)
    found = model.partial_unfit(sample_ids=range(5)).predict_proba(X)
    np.testing.assert_array_equal(found, expected)


def test_a_scrub_needs_no_files_unless_the_first_weights_were_not_saved(tmp_path):
    path = tmp_path / "start.pt"
    torch.save(make_network().state_dict(), path)

    def load():
        module = make_network()
        module.load_state_dict(torch.load(path))
        return module

    model = fit(load)
    attributes = model.__getstate__()
    del attributes["_state"]["model"]["first"]  # as in formats 1 and 2
    older = object.__new__(type(model))
    older.__setstate__(attributes)
    expected = copy.deepcopy(older).partial_unfit(sample_ids=[0]).predict_proba(X)
    path.unlink()
    np.testing.assert_array_equal(model.partial_unfit(sample_ids=[0]).predict_proba(X), expected)
    with pytest.raises(ValueError, match="first weights"):
        older.partial_unfit(sample_ids=[0])
    assert older.n_samples_ == 100


def test_a_shipped_copy_has_no_first_weights():
    assert fit(MLP).without_data().__getstate__()["_state"]["model"]["first"] is None
