"""The units of a table's columns and of a regressor's targets do not matter."""

import io

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from torch import nn

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn.modules import MLP
from tests.helpers import reloaded

X = np.random.default_rng(0).normal(size=(240, 3))
Y = X[:, 0] + np.abs(X[:, 1])


def regressor(module=MLP, **params):
    return CSVRGRegressor(module, **{"max_epochs": 12, "random_state": 0} | params)


def own(*ending):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1), *ending)


def live(model, X, y):
    for rows in (slice(1), slice(1, 40), slice(40, 240)):
        model.partial_fit(X[rows], y[rows], sample_ids=range(240)[rows])
    return reloaded(model).partial_unfit(sample_ids=[0, 50])


def test_a_whole_life_is_the_same_in_other_units():
    y, scale, shift = np.column_stack([Y, X[:, 2]]), [1e-4, 1, 1e6], [0, 2020, -3e7]
    plain = live(regressor(), X, y)
    other = live(regressor(), X * scale + shift, y * [1e5, 1e-3] + [3e5, 1])
    converted = (other.predict(X * scale + shift) - [3e5, 1]) / [1e5, 1e-3]
    assert_allclose(converted, plain.predict(X), atol=1e-5)
    assert plain.score(X, y) > 0.8


@pytest.mark.parametrize(
    ("params", "y"),
    [
        ({"module": own()}, 3e5 + 1e5 * Y),
        ({"module": own()}, 2 + 1e-3 * Y),
        ({"module": own(nn.Flatten(0))}, 1e-5 * Y),
        ({"module": own(nn.Softplus())}, 1e5 * (Y + 4)),
        ({"module": own(nn.Sigmoid())}, 0.5 + Y / 10),
        ({"module": own(), "criterion": nn.L1Loss}, 1e5 * Y),
        ({"module": own(), "loss": "huber"}, 1e5 * Y),
        ({"module": own(), "loss": "poisson"}, 1e6 * np.exp(Y / 2)),
        ({"module": MLP, "loss": "gamma"}, 1e-6 * np.exp(Y / 2)),
    ],
)
def test_any_module_learns_targets_of_any_size(params, y):
    assert live(regressor(**params), X, y).score(X, y) > 0.7


def test_a_robust_loss_is_not_scaled_by_its_outliers():
    y = np.where(np.arange(240) % 20, Y, 1e6)
    assert regressor(loss="huber").fit(X, y).score(X, Y) > 0.8


def test_the_module_takes_and_gives_the_users_units():
    big, y = X * 1e3, 1e5 * Y
    model = regressor(max_epochs=2).fit(big, y)
    torch.save(model.module_, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    (fresh := MLP(n_outputs=1))(torch.tensor(big))
    fresh.load_state_dict(model.module_.state_dict())
    for module in (model.without_data().module_, loaded, fresh):
        assert_allclose(module(torch.tensor(big)).detach()[:, 0], model.predict(big))


def test_a_module_that_already_suits_the_targets_is_left_as_in_plain_torch():
    near_one = regressor(own(), max_epochs=1).fit(X, Y).module_
    assert near_one.state_dict().keys() == own().state_dict().keys()
    pretrained = nn.Linear(3, 1)
    pretrained.load_state_dict({"weight": 1e5 * torch.eye(1, 3), "bias": torch.tensor([3e5])})
    y = 3e5 + 1e5 * X[:, 0]
    assert regressor(pretrained).partial_fit(X[:5], y[:5]).score(X, y) > 0.999
    trained = regressor(own()).fit(X, y).module_
    assert regressor(trained, lr=1e-5).partial_fit(X[:9], y[:9]).score(X, y) > 0.9


def test_an_output_that_the_criterion_reads_as_a_log_is_not_rescaled():
    with pytest.warns(UserWarning, match="log"):
        model = regressor(criterion=nn.PoissonNLLLoss).fit(X, np.full(240, 5.0))
    assert np.median(model.predict(X)) == pytest.approx(np.log(5), abs=0.3)


@pytest.mark.parametrize("forget", ["auto", "descend", "rollback"])
def test_the_units_are_those_of_the_rows_held(forget):
    model = regressor(max_epochs=2, forget=forget).fit(X, Y)
    model.partial_fit([[1e9, 0, 0]], [1e9])
    assert model.module_.target_scale > 1e7
    module = model.partial_unfit([[1e9, 0, 0]], [1e9]).module_
    assert_allclose([module.feature_shift, 1 / module.feature_factor], [X.mean(0), X.std(0)])
    assert_allclose([module.target_shift, module.target_scale], [[Y.mean()], [Y.std()]])


def test_sparse_rows_weights_and_constant_columns():
    rare = np.arange(240) % 60 == 1
    table, weight = np.column_stack([X, 7 * rare, np.full(240, 0.1)]), np.arange(240) % 4
    table[weight == 0] = 1e9
    dense, compressed = (
        CSVRGClassifier(MLP, max_epochs=1, random_state=0).fit(form(table), Y > 1, weight)
        for form in (np.array, sparse.csr_array)
    )
    assert_allclose(dense.predict_proba(table[1:4]), compressed.predict_proba(table[1:4]))
    assert 7 * dense.module_.feature_factor[3] == pytest.approx(1, abs=0.01)
    assert dense.module_.feature_factor[4] == compressed.module_.feature_factor[4] == 0
    assert dense.partial_fit([[0, 0, 0, 0, 5]], [True]).module_.feature_factor[4] > 0


def test_units_and_validation_rows_are_the_same_on_dask(on_dask):
    params = {"early_stopping": True, "max_epochs": 2}
    models = [
        regressor(storage=where, **params).fit(X[:200], 1e5 * Y[:200]) for where in (None, on_dask)
    ]
    for model in models:
        model.partial_fit(X[200:], 1e5 * Y[200:]).partial_unfit(X[:9], 1e5 * Y[:9])
    assert_allclose(*(model.predict(X) for model in models), rtol=1e-6)


@pytest.mark.parametrize("name", ["X", "y"])
def test_a_spread_that_float32_cannot_hold_is_named(name):
    rows = {"X": np.arange(20)[:, None], "y": np.arange(20.0)}
    rows[name] = rows[name] + 1_700_000_000
    with pytest.warns(UserWarning, match=f"Column 0 of {name} .* float32"):
        CSVRGRegressor(MLP, max_epochs=1).fit(**rows)
    CSVRGRegressor(MLP, max_epochs=1).fit(rows["X"].astype(float), rows["y"])
