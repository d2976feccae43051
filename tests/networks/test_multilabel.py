import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import MLP, Linear
from tests.helpers import reloaded

X = np.random.default_rng(0).normal(size=(400, 4))
Y = np.column_stack([X[:, 0] > 0, X[:, 0] * X[:, 1] > 0, X[:, 2] > 0.5]).astype(int)
FRAME = pd.DataFrame(Y, columns=list("cba"))


def make_users(width=3, *ending):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, width), *ending)


@pytest.mark.parametrize(
    "params",
    [
        {"module": MLP},
        {"module": make_users(4), "lr": 0.02},
        {"module": make_users(3, nn.Sigmoid()), "criterion": nn.BCELoss, "lr": 0.02},
    ],
)
def test_a_network_learns_a_label_that_comes_late(params):
    model = CSVRGClassifier(**params, random_state=0)
    quiet = Y[:, 2] == 0
    model.fit(X[quiet], FRAME[quiet][["c", "b"]])
    model = reloaded(model.set_params(n_steps=150)).partial_fit(X[~quiet], FRAME[~quiet])
    assert model.classes_.tolist() == list("cba")
    assert ((model.predict(X) == Y).mean(axis=0) > 0.9).all()
    assert_array_equal(model.without_data().predict_proba(X) > 0.5, model.predict(X))
    assert not model.partial_unfit(X[~quiet], Y[~quiet]).predict(X)[:, 2].any()


@pytest.mark.parametrize("module", [MLP, Linear])
def test_a_network_starts_from_one_label_and_gives_a_vacant_column_to_another(module):
    tags = np.array([{"a"} if one else set() for one in Y[:, 0]])
    model = CSVRGClassifier(module, n_steps=150, lr=0.05, forget="descend", random_state=0)
    assert model.fit(X, tags, sample_ids=[0] * 400).score(X, tags) > 0.9
    model.partial_fit(X[:50] + 9, [{"b"}] * 50, sample_ids=[1] * 50).partial_unfit(sample_ids=[1])
    assert not model.predict(X + 9)[:, 1].any()
    model.partial_fit(X[:50] - 9, [{"c"}] * 50, sample_ids=[2] * 50)
    assert model.classes_.tolist() == ["a", "c"]
    assert model.score(X[50:] - 9, [{"c"}] * 350) > 0.9


def test_the_linear_module_has_the_linear_models_optimum():
    exact = CSVRGClassifier(alpha=0.1).fit(X, Y)
    model = CSVRGClassifier(Linear, alpha=0.1, n_steps=300, random_state=0).fit(X, Y)
    model.partial_fit(X[:1], Y[:1]).partial_unfit(X[:1], Y[:1])
    assert_allclose(model.coef_, exact.coef_, atol=0.03)
    assert_allclose(model.intercept_, exact.intercept_, atol=0.03)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"module": make_users(2)}, "2 outputs, and there are 3 labels"),
        ({"module": make_users(3, nn.Softmax(1))}, "softmax"),
        ({"module": MLP, "criterion": nn.CrossEntropyLoss}, "no criterion for a multi-label"),
        ({"module": MLP, "loss": "squared_error"}, "for the linear model"),
        ({"class_weight": "balanced"}, "one label a row"),
    ],
)
def test_what_cannot_take_labels_is_refused(params, message):
    with pytest.raises(ValueError, match=message):
        CSVRGClassifier(**params).fit(X, Y)


def test_the_first_y_says_whether_it_is_multi_label():
    X, frame = np.eye(2), pd.DataFrame({"bug": [1, 0]})
    model = CSVRGClassifier(C=100).partial_fit(X, frame, classes=["urgent", "bug"])
    assert model.predict(X).tolist() == [[0, 1], [0, 0]]
    with pytest.raises(ValueError, match="outside the declared labels"):
        model.partial_fit(X, frame.assign(typo=1))
    for y in ([["bug", "urgent"], ["bug"]], pd.Series([["bug"], []]), [["a", "b"], ["b", "c"]]):
        with pytest.raises(ValueError, match="a set"):
            model.fit(X, y)
