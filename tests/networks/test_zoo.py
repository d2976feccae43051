"""Modules as users write them, trained through the estimator and through a plain torch loop."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn._rows import MemoryRows
from tests.helpers import reloaded

RNG = np.random.default_rng(0)
X, IDS, Y = RNG.normal(size=(48, 8)).astype("f4"), RNG.integers(9, size=(48, 5)), np.arange(48) % 3
WEIGHT, ALPHA, BATCH = RNG.uniform(0.5, 2, 48), 0.01, 8


class Lora(nn.Module):
    """Folds its update into the frozen weight in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.base, self.folded = nn.Linear(8, 3).requires_grad_(False), False
        self.down, self.up = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.zeros(3, 2))

    def train(self, mode=True):
        if mode == self.folded:
            self.base.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        return self.base(x) + (0 if self.folded else x @ self.down.T @ self.up.T)


class Caching(nn.Linear):
    """Predicts with a weight that it computes on entering evaluation mode."""

    def train(self, mode=True):
        self.cache = None if mode else self.weight.detach().tanh()
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight.tanh() if self.training else self.cache).T + self.bias


class Stateful(nn.Linear):
    """Keeps a counter, a plain tensor and a buffer that ``state_dict`` leaves out."""

    def __init__(self):
        super().__init__(8, 3)
        self.steps, self.centre = 0, torch.zeros(8)
        self.register_buffer("spread", torch.ones(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.steps, self.centre = self.steps + 1, self.centre.lerp(x.mean(0), 0.2)
            self.spread.lerp_(x.std(), 0.2)
        return super().forward((x - self.centre) / self.spread) * self.steps / (self.steps + 3)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[2], self[1](self[0](x)), use_reentrant=self.reentrant)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.rnn = nn.Embedding(9, 4), nn.GRU(4, 4, batch_first=True)
        self.out, self.unused = nn.Linear(4, 9), nn.Linear(2, 2)
        self.out.weight = self.words.weight

    def forward(self, ids):
        return self.out(self.rnn(self.words(ids))[0][:, -1])[:, :3]


class FrozenBackbone(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.reduction, self.heat = "mean", nn.Parameter(torch.zeros(1, 1))

    def forward(self, scores, y):
        return nn.functional.cross_entropy(scores * self.heat.exp(), y, reduction=self.reduction)


def checkpointed(reentrant):
    module = Checkpointed(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 3))
    module.reentrant = reentrant
    return module


def convolutional():
    """With a momentum that a short call need not raise."""
    layers = [
        nn.Unflatten(1, (2, 2, 2)),
        nn.Conv2d(2, 3, 2, bias=False),
        nn.BatchNorm2d(3, 1e-5, 0.6),
    ]
    return nn.Sequential(*layers, nn.Flatten()).to(memory_format=torch.channels_last)


def frozen_backbone():
    backbone = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).requires_grad_(False)
    return FrozenBackbone(backbone, nn.Linear(4, 3))


ADAM, SGD = (torch.optim.Adam, {}), (torch.optim.SGD, {"momentum": 0.9})
ZOO = {
    "channels last, with batch norm": (convolutional, X, ADAM),
    "LoRA": (Lora, X, ADAM),
    "a cache": (lambda: Caching(8, 3), X, SGD),
    "state outside state_dict": (Stateful, X, SGD),
    "reentrant checkpoint": (lambda: checkpointed(True), X, ADAM),
    "checkpoint": (lambda: checkpointed(False), X, (torch.optim.Adagrad, {})),
    "tied and unused weights": (Tied, IDS, (torch.optim.AdamW, {"weight_decay": 0.1})),
    "sparse": (lambda: nn.EmbeddingBag(99, 3, sparse=True), IDS, (torch.optim.SparseAdam, {})),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(8, 3)), X, SGD),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(8, 3)), X, SGD),
    "writes to its input": (lambda: nn.Sequential(nn.ReLU(True), nn.Linear(8, 3)), X, SGD),
    "frozen backbone": (frozen_backbone, X, (torch.optim.NAdam, {})),
    "a criterion that learns": (lambda: nn.Linear(8, 3), X, ADAM),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("between", [lambda model: model, reloaded], ids=["live", "reloaded"])
@pytest.mark.parametrize("name", ZOO)
def test_it_trains_as_a_plain_loop_does_on_the_same_batches(name, between, monkeypatch):
    torch.manual_seed(0)
    make, rows, (kind, options) = ZOO[name]
    module, criterion = make(), Tempered() if "criterion" in name else nn.CrossEntropyLoss()
    drawn, take_each = [], MemoryRows.take_each
    monkeypatch.setattr(
        MemoryRows,
        "take_each",
        lambda s, draws: take_each(s, (drawn.append(d) or d for d in draws)),
    )
    model = CSVRGClassifier(module, criterion=criterion, optimizer=kind, alpha=ALPHA, lr=0.02)
    model.set_params(**{f"optimizer__{key}": value for key, value in options.items()})
    model.set_params(batch_size=BATCH, n_steps=4, lr_schedule="constant")

    module, criterion = copy.deepcopy((module, criterion))
    optimizer = kind([*module.parameters(), *criterion.parameters()], lr=0.02, **options)
    criterion.reduction = "none"
    for stop in (16, 32, 48):
        part = slice(stop - 16, stop)
        model = between(model.partial_fit(rows[part], Y[part], sample_weight=WEIGHT[part]))
        module.train()
        for batch in np.concatenate(drawn).reshape(4, BATCH):
            optimizer.zero_grad()
            losses = criterion(module(torch.tensor(rows[batch])), torch.tensor(Y[batch]))
            (losses * torch.tensor(WEIGHT[batch] / WEIGHT[:stop].mean())).mean().backward()
            for p in module.parameters():
                if p.ndim > 1 and p.grad is not None:
                    own = p.sparse_mask(p.grad.coalesce()) if p.grad.is_sparse else p
                    p.grad = p.grad + ALPHA * own.detach()
            optimizer.step()
        drawn.clear()

    expected = module.eval()(torch.tensor(rows)).softmax(1).detach()
    for one in (model, pickle.loads(pickle.dumps(model.without_data())), copy.deepcopy(model)):
        torch.testing.assert_close(one.module_.state_dict(), module.state_dict(), atol=2e-5, rtol=0)
        np.testing.assert_allclose(one.predict_proba(rows), expected, atol=2e-5)
    torch.testing.assert_close(model.net_.criterion_.state_dict(), criterion.state_dict())


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("solver", ["auto", "csvrg-pl"])
@pytest.mark.parametrize("name", ZOO)
def test_it_goes_through_a_whole_life_with_default_settings(name, solver):
    make, rows, (kind, _) = ZOO[name]
    optimizer = kind if name == "sparse" else None
    model = CSVRGClassifier(make(), solver=solver, optimizer=optimizer, max_epochs=2, n_steps=2)
    model.set_params(forget="scrub", refresh_fraction=0.1).fit(rows[:40], Y[:40])
    twin = reloaded(model)
    for one in (model, twin):
        one.partial_fit(rows[40:], Y[40:]).partial_unfit(rows[:1], Y[:1])
        one.partial_unfit(rows[1:9], Y[1:9]).gradient_norm()
    np.testing.assert_array_equal(model.predict_proba(rows), twin.predict_proba(rows))


def test_a_frozen_backbones_statistics_stay_as_they_are():
    module = frozen_backbone()
    module[0][1].running_mean.fill_(0.3)
    model = CSVRGClassifier(module, max_epochs=2).fit(X, Y).partial_fit(X, Y)
    model.partial_unfit(X[:1], Y[:1]).partial_unfit(X[1:], Y[1:])
    torch.testing.assert_close(
        model.module_[0].state_dict(), module[0].state_dict(), rtol=0, atol=0
    )


def test_a_layer_that_a_copy_would_not_train_is_refused():
    class Closed(nn.Module):
        def __init__(self):
            super().__init__()
            self.line = nn.Linear(8, 3)
            self.forward = lambda x: self.line(x)

    with pytest.raises(ValueError, match="not one of its own"):
        CSVRGClassifier(Closed).fit(X, Y)
