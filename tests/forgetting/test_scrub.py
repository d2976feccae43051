import copy

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_digits
from torch import nn

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn._network import scrub
from cfsm_sklearn.forgetting import audit_removal
from cfsm_sklearn.modules import MLP, Conv4, Linear
from tests.helpers import make_data, make_model, reloaded

X, Y = load_digits(return_X_y=True)
X = (X / 16).astype(np.float32)


def weights(model):
    return nn.utils.parameters_to_vector(model.module_.parameters()).detach()


@pytest.fixture
def short_scrubs(monkeypatch):
    """Small networks get a scrub, where they would retrain."""
    monkeypatch.setattr(scrub, "MIN_DEEP_STEPS", 2)


@pytest.fixture(scope="module")
def memorised():
    """A network that has learnt 800 rows by heart: their features are mostly noise."""
    rng = np.random.default_rng(0)
    noisy = np.hstack([X, 0.6 * rng.normal(size=(len(X), 200))]).astype(np.float32)
    noisy, y = noisy[order := rng.permutation(len(X))], Y[order]
    model = CSVRGClassifier(MLP, random_state=0).fit(noisy[:800], y[:800], sample_ids=range(800))
    return model, noisy, y


def test_a_scrub_comes_much_nearer_to_retraining_than_doing_nothing_for_less_work(memorised):
    before, X, y = memorised
    model = copy.deepcopy(before).partial_unfit(X[:80], y[:80])
    audit = audit_removal(model, X[:80], y[:80], X[800:], y[800:], before=before)
    assert audit.forgot
    assert audit.test_change > -2
    assert model.history_[-1]["n_grad_evals"] == 400 * 32 < 30 * 720
    frame = audit.to_frame()
    assert frame.removed["before"] - 7 > frame.removed["retrained"] > frame.removed["estimator"] - 4


def test_one_rows_label_is_forgotten_when_the_call_returns(short_scrubs):
    rng = np.random.default_rng(0)
    noise, y = rng.normal(size=(200, 100)), rng.integers(5, size=200)
    model = CSVRGClassifier(MLP, random_state=0).fit(noise, y, sample_ids=range(200))
    assert model.score(noise, y) == 1
    recalled = [
        model.partial_unfit(sample_ids=[row]).score(noise[[row]], y[[row]]) for row in range(12)
    ]
    assert np.mean(recalled) < 0.5


def make_dense():
    return nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 3))


@pytest.mark.parametrize("module", [MLP, make_dense])
def test_dense_weights_do_not_depend_on_rows_whose_scrub_was_put_off(module, short_scrubs):
    ends = []
    for contents in (1, 2):
        rows, y = make_data("multiclass", 100)
        rows[:9], y[:9] = make_data("multiclass", 9, seed=contents)
        model = make_model("multiclass", module=module, max_epochs=20, refresh_fraction=0.08)
        model.fit(rows, y, sample_ids=range(100)).partial_unfit(sample_ids=range(4))
        model.partial_unfit(sample_ids=range(4, 9))
        assert model.history_[-1]["n_grad_evals"] <= 0.25 * 20 * 91
        ends.append(model.module_.state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["multiclass", "regression"])
def test_where_a_scrub_would_be_no_cheaper_the_network_is_retrained(kind):
    rows, y = make_data(kind, 100)
    model = make_model(kind, module=MLP, max_epochs=5).fit(rows, y).partial_unfit(rows[:5], y[:5])
    retrained = clone(model).fit(rows[5:], y[5:])
    assert model.history_[-1]["n_grad_evals"] == retrained.n_grad_evals_
    torch.testing.assert_close(weights(model), weights(retrained))


@pytest.mark.parametrize("refresh_fraction", [None, 1], ids=["deep", "quick"])
def test_scrub_removes_a_backdoor(refresh_fraction):
    poisoned, y = X[:1000].copy(), Y[:1000].copy()
    poisoned[:50, [0, 7]], y[:50] = 1, 0
    triggered = X[1000:][Y[1000:] != 0]
    triggered[:, [0, 7]] = 1
    model = CSVRGClassifier(MLP, refresh_fraction=refresh_fraction, random_state=0).fit(poisoned, y)
    assert np.mean(model.predict(triggered) == 0) > 0.8
    assert np.mean(model.partial_unfit(poisoned[:50], y[:50]).predict(triggered) == 0) < 0.05
    assert model.score(X[1000:], Y[1000:]) > 0.9


def test_removing_most_of_a_class_costs_the_class_no_more_than_retraining_does():
    model = CSVRGClassifier(MLP, random_state=0)
    rows, later = np.flatnonzero(Y[:600] == 3)[:40], np.flatnonzero(Y == 3)[70:]
    model.fit(X[:600], Y[:600]).partial_unfit(X[rows], Y[rows])
    retrained = clone(model).fit(np.delete(X[:600], rows, 0), np.delete(Y[:600], rows))
    assert model.score(X[later], Y[later]) >= retrained.score(X[later], Y[later]) - 0.03


def test_scrub_undoes_wrong_targets_in_a_regressor():
    X, y = make_data("regression", 400)
    X[:40] += 4
    model = CSVRGRegressor(MLP, random_state=0).fit(X, np.where(np.arange(400) < 40, 15, y))
    assert model.predict(X[:40]).mean() > 10
    model.partial_unfit(X[:40], np.full(40, 15.0))
    retrained = clone(model).fit(X[40:], y[40:])
    assert model.predict(X[:40]).mean() == pytest.approx(retrained.predict(X[:40]).mean(), abs=3)


def test_a_network_whose_units_a_removed_outlier_had_set_is_retrained(short_scrubs):
    rows, y = make_data("regression", 100)
    model = CSVRGRegressor(MLP, max_epochs=8, random_state=0).fit(rows, np.r_[1e9, y[1:]])
    model.partial_unfit(rows[:1], [1e9])
    np.testing.assert_allclose(model.predict(rows), clone(model).fit(rows[1:], y[1:]).predict(rows))


@pytest.mark.parametrize("solver", ["auto", "csvrg-pl", "sgd"])
def test_statistics_optimizer_state_and_anchor_forget(solver, short_scrubs):
    def network():
        return nn.Sequential(nn.BatchNorm1d(5, momentum=0.01), nn.Linear(5, 2))

    X, y = make_data("binary", 101)
    X[0] = 1e4
    model = CSVRGClassifier(network, solver=solver, optimizer=torch.optim.Adam, forget="scrub")
    model.set_params(random_state=0).fit(X, y)
    assert model.module_[0].running_mean.min() > 5
    model.partial_unfit(X[:1], y[:1])
    np.testing.assert_allclose(model.module_[0].running_mean, X[1:].mean(axis=0), atol=1e-5)
    assert model.module_[0].momentum == 0.01
    state = model._state.model
    assert state.anchor is None
    assert not state.momentum.state
    assert not state.offsets
    assert not model.net_.optimizer_.state
    assert model.partial_fit(X[1:5], y[1:5]).n_samples_ == 104


@pytest.mark.parametrize(
    ("params", "mode"),
    [({}, "scrub"), ({"solver": "sgd"}, "descend"), ({"module": Linear}, "scrub")],
)
def test_what_auto_means(params, mode):
    X, y = make_data("multiclass", 60)
    model = make_model("multiclass", **{"module": MLP, "max_epochs": 2, **params}).fit(X, y)
    found = {
        forget: weights(copy.deepcopy(model).set_params(forget=forget).partial_unfit(X[:5], y[:5]))
        for forget in ("auto", "scrub", "descend")
    }
    assert [name for name, w in found.items() if torch.equal(w, found["auto"])] == ["auto", mode]


def test_with_one_class_left_the_weights_are_those_of_retraining():
    images, y = X[:40].reshape(-1, 8, 8), np.arange(40) % 2
    model = CSVRGClassifier(Conv4, module__width=2, max_epochs=3, random_state=0)
    fresh = copy.deepcopy(model).fit(images[::2], y[::2])
    model.fit(images, y).partial_unfit(images[1::2], y[1::2])
    torch.testing.assert_close(model.module_.state_dict(), fresh.module_.state_dict())


def test_a_pretrained_module_is_not_shrunk_and_its_frozen_part_stays():
    module = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3))
    module[0].requires_grad_(False)
    X, y = make_data("multiclass", 50)
    model = CSVRGClassifier(module, lr=1e-9, max_epochs=1).fit(X, y).partial_unfit(X[:25], y[:25])
    assert torch.equal(model.module_[0].weight, module[0].weight)
    torch.testing.assert_close(model.module_[1].weight, module[1].weight)


@pytest.mark.parametrize(
    ("scale", "params", "kept"), [(1, {}, 0.3), (1, {"augment": torch.clone}, 0.6), (2, {}, 0)]
)
def test_how_far_a_deep_scrub_goes_back(scale, params, kept, short_scrubs):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 40, 7), nn.Conv2d(40, 10, 2), nn.Flatten())
    for layer in module[:2]:
        layer.weight.data *= scale  # twice torch's own spread passes for pretrained
    images = X[:200].reshape(-1, 1, 8, 8)
    model = CSVRGClassifier(module, max_epochs=2, random_state=0, **params).fit(images, Y[:200])
    way = model.module_[0].weight - module[0].weight
    model.set_params(lr=1e-12).partial_unfit(images[:10], Y[:10])
    left = (model.module_[0].weight - module[0].weight)[way.abs() > 1e-3] / way[way.abs() > 1e-3]
    assert left.max().item() == pytest.approx(kept, abs=1e-3)


SMOOTHED = {"lr": 0.1, "criterion": nn.CrossEntropyLoss(label_smoothing=0.2)}


@pytest.mark.parametrize(
    ("params", "low", "high"),
    [({"lr": 1e-3}, 0.29, 0.301), ({"lr": 0.5}, 0, 0.1), (SMOOTHED, 0, 0.1)],
)
def test_a_dense_layer_keeps_less_the_closer_it_fits(params, low, high, short_scrubs):
    torch.manual_seed(0)
    module = nn.Linear(64, 10)
    model = CSVRGClassifier(module, max_epochs=10, random_state=0, **params).fit(X[:200], Y[:200])
    way = model.module_.weight - module.weight
    model.set_params(lr=1e-12).partial_unfit(X[:10], Y[:10])
    left = (model.module_.weight - module.weight)[way.abs() > 1e-3] / way[way.abs() > 1e-3]
    assert low <= left.max() <= high


def test_a_weight_that_only_the_removed_rows_use_keeps_nothing(short_scrubs):
    rng, module = np.random.default_rng(0), nn.Sequential(nn.Embedding(20, 1), nn.Flatten())
    users, ratings = np.arange(600)[:, None] % 20, rng.normal(size=600)
    model = CSVRGRegressor(module, alpha=0, max_epochs=4, random_state=0)
    model.fit(users, ratings, sample_ids=users[:, 0]).set_params(lr=1e-12)
    way = model.module_[0].weight - module[0].weight
    left = (model.partial_unfit(sample_ids=[7]).module_[0].weight - module[0].weight) / way
    assert left[7] == 0
    assert left.median() > 0.2


def test_a_deep_scrub_keeps_less_of_a_weight_that_the_removed_rows_use_more(short_scrubs):
    torch.manual_seed(0)
    module, rows = nn.Linear(4, 10), np.ones((200, 4), np.float32)
    rows[:10, 0] = 2
    model = CSVRGClassifier(module, max_epochs=5, random_state=0)
    way = model.fit(rows, Y[:200], sample_ids=range(200)).module_.weight - module.weight
    model.set_params(lr=1e-12).partial_unfit(sample_ids=range(10))
    left = ((model.module_.weight - module.weight) / way).median(0).values
    assert left[0] < 0.8 * left[1]


@pytest.mark.parametrize("refresh_fraction", [None, 99], ids=["deep", "quick"])
@pytest.mark.parametrize("rows", [[0], [0, 1, 2], list(range(1, 12))])
@pytest.mark.parametrize("kind", ["multiclass", "multioutput"])
def test_scrub_takes_few_rows_and_rows_of_no_weight_and_a_copy_agrees(
    kind, rows, refresh_fraction, short_scrubs
):
    X, y = make_data(kind, 12)
    model = make_model(kind, module=MLP, max_epochs=2).fit(X, y, np.arange(12) % 11 > 0)
    twin = reloaded(model.set_params(refresh_fraction=refresh_fraction)).partial_unfit(
        X[rows], y[rows]
    )
    assert torch.equal(weights(model.partial_unfit(X[rows], y[rows])), weights(twin))


def test_a_batch_norm_layer_that_its_module_keeps_frozen_is_not_counted_again(short_scrubs):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    module = Frozen(nn.BatchNorm1d(64), nn.BatchNorm1d(64), nn.Linear(64, 10))
    model = CSVRGClassifier(module, max_epochs=4).fit(X[:50], Y[:50]).partial_unfit(X[:1], Y[:1])
    assert [bool(layer.running_mean.any()) for layer in model.module_[:2]] == [False, True]


def test_the_linear_model_refuses_scrub():
    with pytest.raises(ValueError, match="for networks"):
        CSVRGClassifier(forget="scrub").fit(X, Y)


def deep_calls(model):
    return [line["call"] for line in model.history_[1:] if line["anchor_moved"]]


def test_long_weights_in_front_of_batch_norm_do_not_outweigh_their_start(short_scrubs):
    images, cosines = X[:100].reshape(-1, 1, 8, 8), []
    for scale in (1, 100):
        model = CSVRGClassifier(Conv4, module__width=4, max_epochs=2, random_state=0)
        weight = model.fit(images, Y[:100], sample_ids=range(100)).module_.body[0].weight.data
        learnt = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        weight.copy_(learnt * scale * weight.norm() / learnt.norm())
        after = model.partial_unfit(sample_ids=range(10)).module_.body[0].weight.data
        cosines.append(float(torch.cosine_similarity(after.flatten(), learnt.flatten(), 0)))
    assert cosines[1] < cosines[0] + 0.1 < 0.9


def test_small_requests_add_up_to_a_deep_scrub_also_across_pickles():
    model = make_model("multiclass", module=MLP, max_epochs=2, refresh_fraction=0.02).fit(
        X[:500], Y[:500], sample_ids=range(500)
    )
    for start in range(0, 24, 3):  # each is 0.6% of the rows
        model = reloaded(model.partial_unfit(sample_ids=range(start, start + 3)))
    assert deep_calls(model) == [5, 9]


def test_a_deep_scrub_can_be_forced_without_removing_more(memorised):
    before, X, y = memorised
    model = copy.deepcopy(before).set_params(refresh_fraction=1)
    for request in np.split(np.arange(80), 20):
        model.partial_unfit(sample_ids=request)
    quick = model.score(X[:80], y[:80])
    for _ in range(2):  # the second time, nothing is owed
        model.set_params(refresh_fraction=0).partial_unfit(sample_ids=[0], missing="ignore")
    assert deep_calls(model) == [22]
    assert model.history_[-1]["n_grad_evals"] == 0
    assert model.score(X[:80], y[:80]) < quick


def test_a_replaced_row_is_scrubbed_and_its_successor_learnt():
    wrong = np.where(np.arange(300) < 30, (Y[:300] + 1) % 10, Y[:300])
    model = make_model("multiclass", module=MLP, max_epochs=100).fit(
        X[:300], wrong, sample_ids=range(300)
    )
    assert model.score(X[:30], Y[:30]) < 0.5
    model.partial_fit(X[:30], Y[:30], sample_ids=range(30), if_held="replace")
    assert deep_calls(model) == [2]
    assert model.score(X[:30], Y[:30]) > 0.9


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.largest = self.largest.maximum(x.max())
        return x


@pytest.mark.parametrize(
    "layer", [nn.InstanceNorm1d(1, track_running_stats=True), nn.BatchNorm1d(1), Centring()]
)
def test_no_buffer_keeps_the_removed_rows(layer, short_scrubs):
    rows = X[:200, None] + 1000 * (np.arange(200) < 20)[:, None, None]
    module = nn.Sequential(layer, nn.Flatten(), nn.Linear(64, 10))
    model = make_model("multiclass", module=module, max_epochs=4).fit(rows, Y[:200])

    def largest():
        return max(b.max() for b in model.module_.buffers() if b.is_floating_point())

    assert largest() > 10
    model.partial_unfit(rows[:20], Y[:20])
    assert largest() <= 1


@pytest.mark.parametrize("forget", ["scrub", "descend"])
def test_the_average_from_before_a_removal_is_gone(forget):
    model = make_model("multiclass", module=MLP, forget=forget).partial_fit(X[:200], Y[:200])
    assert model.__getstate__()["_state"]["model"]["offsets"]
    model.set_params(n_steps=5).partial_unfit(X[:1], Y[:1])
    assert not model.__getstate__()["_state"]["model"]["offsets"]
    state = model._state.model
    assert not state.offsets if forget == "scrub" else state.n_averaged == 5
