"""The trainer that lasts between calls, the default optimizer, and the objective's options."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model, metrics
from sklearn.datasets import load_digits
from torch import nn

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn.modules import MLP, Linear, RandomCropFlip
from tests.helpers import make_data, make_model, reloaded

X, Y = make_data("multiclass", 120)


def network(**params):
    return make_model("multiclass", **{"module": MLP, "module__hidden": 8, **params})


def test_a_module_that_the_user_holds_never_changes_and_is_not_needed_to_go_on():
    watched, alone, held = network(), network(), []
    for start in range(0, 120, 30):
        for model in (watched, alone):
            model.partial_fit(X[start : start + 30], Y[start : start + 30])
        held.append(
            (watched.module_, pickle.dumps(watched.module_.state_dict()["head.bias"].tolist()))
        )
    assert all(pickle.dumps(m.state_dict()["head.bias"].tolist()) == bias for m, bias in held)
    assert_array_equal(watched.predict_proba(X), alone.predict_proba(X))


def test_the_next_call_starts_from_what_the_user_did_to_the_module():
    model = network().partial_fit(X, Y)
    model.module_.body.requires_grad_(False)[0].weight.data.fill_(0.25)
    assert (model.partial_fit(X, Y).module_.body[0].weight == 0.25).all()


def test_a_criterion_that_is_changed_in_place_takes_effect():
    criterion = nn.CrossEntropyLoss(torch.ones(3))
    model = network(criterion=criterion).partial_fit(X, Y)
    criterion.weight[0] = 0
    assert 0 not in model.partial_fit(X, Y).predict(X)


@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adagrad, torch.optim.SparseAdam, torch.optim.Rprop]
)
def test_an_optimizer_goes_on_when_a_class_arrives(optimizer):
    model = network(optimizer=optimizer, lr=0.03).partial_fit(X[Y < 2], Y[Y < 2])
    assert reloaded(model).partial_fit(X[Y == 2], Y[Y == 2]).score(X, Y) >= 0.65


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    def life():
        model = reloaded(network(max_epochs=2).fit(X.astype("f4"), Y)).partial_fit(X, Y)
        return model.partial_unfit(X[:9], Y[:9]).predict_proba(X), model.gradient_norm(), model

    with mode():
        *inside, model = life()
    np.testing.assert_equal(inside, list(life()[:2]))
    model.partial_fit(X, Y)


def test_the_average_predicts_and_a_pickle_goes_on_from_the_iterate():
    # With no weight on the other class's side, every step moves the bias the same way.
    steps = {"n_steps": 40, "lr": 0.01, "lr_schedule": "constant"}
    rows, y = np.zeros((2000, 1)), np.full(2000, 3.0)
    module = nn.Linear(1, 1)
    nn.init.constant_(module.bias, -37)
    averaged = CSVRGRegressor(module, **steps).partial_fit(rows, y)
    plain = CSVRGRegressor(module, optimizer__eps=1e-4, **steps).partial_fit(rows, y)
    for _ in range(2):
        offset = averaged._state.model.offsets["bias"].item()
        assert averaged.predict([[0]]) + offset == pytest.approx(plain.predict([[0]]), abs=1e-5)
        averaged = reloaded(averaged).partial_fit(rows[:20], y[:20])
        plain.partial_fit(rows[:20], y[:20])
    assert plain.predict([[0]]) - 0.4 < averaged.predict([[0]]) < plain.predict([[0]]) - 0.05


def test_the_default_optimizer_penalises_the_weights_and_not_the_biases():
    module, params = nn.Linear(5, 3), {"alpha": 5, "lr": 0.01, "n_steps": 30}
    tuned, plain = (
        make_model("multiclass", module=module, **params, **more).partial_fit(X, Y)
        for more in ({}, {"optimizer__eps": 1e-4})
    )
    for name, expected in plain.module_.named_parameters():
        iterate = getattr(tuned.module_, name) + tuned._state.model.offsets[name]
        torch.testing.assert_close(iterate, expected)


def test_only_layers_with_a_random_start_get_longer_steps():
    torch.manual_seed(0)
    layers = [nn.Linear(5, 50), nn.Linear(50, 50, bias=False), nn.BatchNorm1d(50), nn.Linear(50, 3)]
    layers[0].weight.data *= 1.2  # as training would leave it
    model = make_model("multiclass", module=nn.Sequential(*layers), n_steps=1).partial_fit(X, Y)
    names = {p: name for name, p in model.module_.named_parameters()}
    rates = {names[p]: g["lr"] for g in model.net_.optimizer_.param_groups for p in g["params"]}
    assert [rates[f"{i}.weight"] for i in (0, 1, 3)] == pytest.approx([1e-3, 3e-3, 4e-3])
    groups = model.set_params(lr=0.01).partial_fit(X, Y).net_.optimizer_.param_groups
    assert [group["lr"] for group in groups] == [0.01]


def test_a_stream_in_class_order_ends_near_one_fit():
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    train, test, X = order[:800][np.argsort(y[order[:800]])], order[800:], X.astype("f4") / 16

    def module():
        return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    fitted, streamed = (make_model("multiclass", module=module) for _ in range(2))
    for rows in np.split(train, 8):
        streamed.partial_fit(X[rows], y[rows])
    expected = fitted.fit(X[train], y[train]).score(X[test], y[test])
    assert streamed.score(X[test], y[test]) > expected - 0.03
    assert streamed.n_grad_evals_ <= 1.2 * fitted.n_grad_evals_


COUNTS = np.random.default_rng(0).poisson(np.exp(1 + 0.4 * X[:, 0] - 0.3 * X[:, 1])).astype(float)


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.3), ("gamma", 2)])
def test_the_log_link_gives_scikit_learns_model_in_the_targets_units(loss, power):
    y, weight = COUNTS + (power == 2), np.linspace(1, 3, 120)
    peer = linear_model.TweedieRegressor(power=power, link="log", alpha=0.01, tol=1e-10)
    model = CSVRGRegressor(Linear, loss=loss, power=1.3, alpha=0.01)
    expected = peer.fit(X[:100], y[:100], weight[:100]).predict(X)
    assert_allclose(reloaded(model.fit(X[:100], y[:100], weight[:100])).predict(X), expected, 1e-4)
    model.partial_fit(X[100:], y[100:], sample_weight=weight[100:])
    deviance = metrics.mean_tweedie_deviance(
        y[100:], expected[100:], sample_weight=weight[100:], power=power
    )
    assert model.history_[-1]["new_loss"] == pytest.approx(deviance / 2, 1e-3)
    with pytest.raises(ValueError, match="needs y"):
        model.partial_fit(X[:1], [-1])
    with pytest.raises(ValueError, match="different scales"):
        model.set_params(loss="huber").partial_fit(X[:1], [1])


def test_a_network_learns_large_counts_and_shrugs_off_outliers():
    model = make_model("regression", module=MLP, loss="poisson").fit(X, 100 * COUNTS)
    assert model.predict(X).mean() == pytest.approx(100 * COUNTS.mean(), 0.03)
    y = X[:, 0] + 40 * (np.arange(120) < 6)
    model = make_model("regression", module=MLP, loss="huber", huber_delta=0.2).fit(X, y)
    assert np.abs(model.predict(X) - X[:, 0]).mean() < 0.15


def test_c_follows_the_rows_weight():
    weight, model = np.linspace(1, 3, 120), CSVRGClassifier(Linear, C=0.05)
    model.fit(X[:60], Y[:60], weight[:60]).partial_fit(X[60:], Y[60:], sample_weight=weight[60:])
    peer = linear_model.LogisticRegression(C=0.05, tol=1e-10).fit(X, Y, weight)
    assert_allclose(model.coef_, peer.coef_, atol=1e-5)


def test_new_loss_is_from_before_the_call():
    model, weight = network().partial_fit(X[:60], Y[:60]), np.linspace(0, 1, 60)
    expected = metrics.log_loss(Y[60:], model.predict_proba(X[60:]), sample_weight=weight)
    model.partial_fit(X[60:], Y[60:], sample_weight=weight)
    assert [line["new_loss"] for line in model.history_] == [None, pytest.approx(expected)]
    assert [line["new_loss"] for line in model.partial_unfit(X[:1], Y[:1]).history_] == [None] * 3


@pytest.mark.parametrize(
    "params", [{"l1_ratio": 0.5}, {"bounds": (0, None)}, {"loss": "huber", "criterion": nn.L1Loss}]
)
def test_what_a_module_cannot_do_is_refused_by_name(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        CSVRGRegressor(MLP, **params).fit(X, COUNTS)


def test_torchs_poisson_loss_warns_once_and_names_ours(recwarn):
    CSVRGRegressor(criterion=nn.PoissonNLLLoss).fit(X, COUNTS).partial_fit(X, COUNTS)
    assert ['loss="poisson"' in str(warning.message) for warning in recwarn] == [True]


@pytest.mark.parametrize("shape", [(2, 4, 5), (4, 5)])
@pytest.mark.parametrize("flip", [True, False])
def test_random_crop_flip_gives_each_image_its_own_shift_and_side(shape, flip):
    torch.manual_seed(0)
    image = 1 + torch.rand(shape)
    padded = nn.functional.pad(image, (1, 1, 1, 1))
    crops = [padded[..., i : i + 4, j : j + 5] for i in range(3) for j in range(3)]
    expected = crops + [crop.flip(-1) for crop in crops if flip]
    found = RandomCropFlip(1, flip)(image.expand(400, *shape))
    assert torch.equal(found.unique(dim=0), torch.stack(expected).unique(dim=0))
