"""What a module keeps beside its weights, and what users do to ``module_``."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from cfsm_sklearn import CSVRGClassifier, load, save
from cfsm_sklearn.modules import MLP
from tests.helpers import make_data, reloaded

X, Y = make_data("multiclass", 60)


def plain():
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 3))


def trained(module, **params):
    model = CSVRGClassifier(module, n_steps=2, max_epochs=1, random_state=0, **params)
    return model.partial_fit(X, Y)


class Caching(nn.Linear):
    """Has a table that grows to the longest batch, and a scale that a flag says is filled."""

    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("table", torch.ones(0, 1))
        self.register_buffer("scale", torch.zeros(()))
        self.register_buffer("peak", None)
        self.length, self.is_filled, self.lowest = 0, False, torch.zeros(())

    def forward(self, x):
        if len(x) > self.length:
            self.table, self.length = torch.ones(len(x), 1), len(x)
        if not self.is_filled:
            self.scale.fill_(2)
            self.is_filled = True
        if self.training:
            self.peak = x.max() if self.peak is None else self.peak.maximum(x.max())
            self.lowest = self.lowest.minimum(x.min())
        self.squash = nn.Identity()
        return self.squash(super().forward(x)) * self.table[: len(x)] * self.scale


def test_buffers_and_layers_that_forward_makes_come_back_from_a_pickle():
    model = trained(Caching)
    twin = reloaded(reloaded(model).partial_fit(X, Y))
    np.testing.assert_array_equal(twin.predict_proba(X), model.partial_fit(X, Y).predict_proba(X))
    assert twin.module_.peak == model.module_.peak > 0


def test_a_deep_scrub_starts_a_layers_own_state_again_and_leaves_it_consistent():
    outliers = np.array([[50.0] * 5, [-50.0] * 5] * 8)
    model = trained(Caching).set_params(n_steps=9).partial_fit(outliers, [0] * 16)
    assert (model.module_.peak, model.module_.lowest) == (50, -50)
    module = model.partial_unfit(outliers, [0] * 16).module_
    assert (module.peak, module.lowest) == pytest.approx((X.max(), X.min()))
    rows = torch.tensor(X[:9], dtype=torch.float32)
    torch.testing.assert_close(module(rows), 2 * nn.Linear.forward(module, rows))


def wrapped():
    return nn.Sequential(nn.Linear(5, 5), MLP(hidden=4, n_outputs=3))


def test_a_deep_scrub_rewinds_one_of_our_modules_inside_the_users():
    model = trained(wrapped, lr=0.05).set_params(n_steps=30).partial_fit(X, Y)
    before = model.module_[1].head.weight.norm()  # which began at 0
    model.set_params(lr=1e-9).partial_unfit(X[:9], Y[:9])
    assert model.module_[1].head.weight.norm() <= 0.31 * before


def test_a_module_from_torch_fx_is_saved_although_each_copy_has_its_own_class():
    model = trained(torch.fx.symbolic_trace(plain()))
    np.testing.assert_array_equal(reloaded(model).predict_proba(X), model.predict_proba(X))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_must_be_frozen():
    with pytest.raises(ValueError, match="TorchScript"):
        trained(torch.jit.script(plain()))
    backbone = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)).requires_grad_(False)
    head, ends = nn.Linear(5, 3), []
    for part in (backbone, torch.jit.script(backbone)):
        model = trained(nn.Sequential(part, head), solver="sgd")
        ends.append(model.predict_proba(X))
    np.testing.assert_allclose(*ends, atol=1e-6)
    model = trained(lambda: nn.Sequential(part, head)).partial_unfit(X[:9], Y[:9])
    np.testing.assert_array_equal(copy.deepcopy(model).predict_proba(X), model.predict_proba(X))


EDITS = {
    "another activation": lambda module: module.__setitem__(1, nn.Tanh()),
    "one more layer": lambda module: module.append(nn.Tanh()),
    "pruning": lambda module: prune.l1_unstructured(module[0], "weight", 0.5),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_module_that_would_not_load_as_it_is_now_is_not_saved(edit, tmp_path):
    model = trained(plain)
    save(model, tmp_path)
    expected = model.predict_proba(X)
    EDITS[edit](model.module_)
    for write in (pickle.dumps, lambda model: save(model, tmp_path)):
        with pytest.raises(ValueError, match="Pass the edited module"):
            write(model.partial_fit(X, Y))
    np.testing.assert_array_equal(load(tmp_path).predict_proba(X), expected)


def test_a_layer_of_another_size_does_not_get_the_old_ones_optimizer_state():
    model = trained(plain, optimizer=torch.optim.Adam)
    model.module_[0], model.module_[2] = nn.Linear(5, 9), nn.Linear(9, 3)
    with pytest.raises(ValueError, match=r"'0\.weight' in module_"):
        model.partial_fit(X, Y)


class Shifted(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(size))

    def forward(self, scores, y):
        return nn.functional.cross_entropy(scores + self.shift, y, reduction="none")


def test_a_new_criterion_does_not_get_the_old_ones_optimizer_state():
    model = trained(plain, criterion=Shifted(3)).set_params(criterion=Shifted(1))
    net = model.partial_fit(X, Y).net_
    assert net.optimizer_.state[net.criterion_.shift]["step"] == 2
    assert net.optimizer_.state[net.module_[0].bias]["step"] == 4


class Bag(nn.EmbeddingBag):
    def forward(self, ids):
        return super().forward(ids)


@pytest.mark.parametrize("dtype", ["Int64", "category"])
def test_a_dict_may_hold_frames_of_ids(dtype):
    ids, model = (X > 0).astype(int), CSVRGClassifier(Bag(2, 3), n_steps=2, random_state=0)
    found = model.partial_fit({"ids": pd.DataFrame(ids).astype(dtype)}, Y).held_rows().X
    np.testing.assert_array_equal(found["ids"], ids, strict=True)


@pytest.mark.parametrize(
    ("module", "rows", "advice"),
    [
        (Bag(2, 3), pd.DataFrame({"a": ["x"], "b": [1]}, dtype="category"), "OrdinalEncoder"),
        (Bag(2, 3), pd.DataFrame({"a": ["x"]}, dtype="category"), "needs integers"),
        (nn.Conv2d(3, 3, 2), np.zeros((1, 2, 2), np.uint8), r"X\[:, None\]"),
    ],
)
def test_rows_that_a_module_cannot_take_bring_advice(module, rows, advice):
    with pytest.raises(Exception, match=advice):
        CSVRGClassifier(module).fit(rows, [0])


class Late(nn.Linear):
    """Makes something in its first forward pass."""

    def __init__(self, make):
        super().__init__(5, 3)
        self.make, self.is_made = make, False

    def forward(self, x):
        if not self.is_made:
            self.make(self, x)
            self.is_made = True
        return super().forward(x * getattr(self, "made", 1))


def draw(module, x):
    module.made, module.example = torch.randn(x.shape[1]), x


def register(module, x):
    module.register_buffer("made", x.std(dim=0))


def test_a_tensor_drawn_in_forward_is_saved_and_outlasts_a_scrub_but_rows_are_not_saved():
    model = trained(Late, module__make=draw)
    twin = reloaded(reloaded(model))
    np.testing.assert_array_equal(twin.predict_proba(X), model.predict_proba(X))
    assert not hasattr(twin.module_, "example")
    assert torch.equal(twin.partial_unfit(X[:9], Y[:9]).module_.made, model.module_.made)


def test_what_forward_makes_from_the_rows_is_saved_as_a_buffer_or_refused_by_name():
    model = trained(Late, module__make=register)
    np.testing.assert_array_equal(reloaded(model).predict_proba(X), model.predict_proba(X))
    with pytest.raises(ValueError, match="makes 'made' in its first forward"):
        trained(Late(lambda module, x: setattr(module, "made", x.std(dim=0))))
    model = trained(Late(lambda module, x: setattr(module, "made", nn.Parameter(x[0]))))
    with pytest.raises(ValueError, match="'made' in module_"):
        copy.deepcopy(model)


class Silent(nn.Linear):
    def train(self, mode=True):
        super().train(mode)


def test_an_override_of_train_need_not_return_the_module():
    model = reloaded(trained(Silent(5, 3))).partial_fit(X, Y).partial_unfit(X[:9], Y[:9])
    assert model.gradient_norm() > 0
    assert not model.without_data().module_.training


def test_one_seed_gives_one_model_in_threads():
    def train(_):
        return trained(MLP, module__dropout=0.5).fit(X, Y).predict_proba(X)

    with ThreadPoolExecutor(3) as pool:
        for result in list(pool.map(train, range(6))):
            np.testing.assert_array_equal(result, train(0))


@pytest.mark.parametrize(
    "edit",
    [
        lambda module: module[0].weight.data.mul_(2),
        lambda module: module[0].requires_grad_(False),
        lambda module: module[2].register_forward_hook(lambda *parts: 2 * parts[-1]),
    ],
)
def test_the_next_call_starts_from_an_edit(edit):
    edited, expected = trained(plain), reloaded(trained(plain))
    for model in (edited, expected):
        edit(model.module_)
        model.partial_fit(X, Y)
    np.testing.assert_allclose(edited.predict_proba(X), expected.predict_proba(X), atol=1e-6)
