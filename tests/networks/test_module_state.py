"""What a module keeps beside its weights, and what users do to ``module_``."""

import copy
import pickle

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
