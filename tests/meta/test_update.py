"""The update, beside finite differences and a naive version of the paper's two algorithms."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from cfsm_sklearn import OnlineMetaClassifier, OnlineMetaRegressor


def flat(module):
    return parameters_to_vector(module.parameters()).detach().clone()


def network(n_outputs, norm):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        middle = nn.BatchNorm1d(4) if norm else nn.Identity()
        middle.running_var = torch.full([4], 1e-6)  # or it would set a floor for few rows
        return nn.Sequential(nn.Linear(2, 4), middle, nn.Tanh(), nn.Linear(4, n_outputs)).double()


def tasks(classify, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        X = rng.normal(size=(15, 2))
        y = np.arange(15) % 3 if classify else X @ rng.normal(size=(2, 1))
        yield (X[:6], y[:6]), (X[6:], y[6:])


def loss(module, X, y):
    scores, y = module(torch.tensor(X)), torch.tensor(y)
    return ((scores - y) ** 2).mean() / 2 if y.ndim == 2 else functional.cross_entropy(scores, y)


def adapted(module, w, support, steps=1, lr=0.1):
    module = copy.deepcopy(module).train()
    vector_to_parameters(w.clone(), module.parameters())
    optimizer = torch.optim.SGD(module.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(module, *support).backward()
        optimizer.step()
    if isinstance(module[1], nn.BatchNorm1d):
        inputs = module[0](torch.tensor(support[0])).detach()
        module[1].running_var, module[1].running_mean = torch.var_mean(inputs, 0, correction=0)
    return module.eval()


def task_loss(module, w, task, steps=1, query_statistics=False):
    return loss(adapted(module, w, task[0], steps).train(query_statistics), *task[1]).item()


def numeric_gradient(function, w):
    steps = 1e-5 * torch.eye(len(w), dtype=w.dtype)
    return torch.tensor([(function(w + h) - function(w - h)) / 2e-5 for h in steps], dtype=w.dtype)


def make(classify, module, **params):
    kind = OnlineMetaClassifier if classify else OnlineMetaRegressor
    return kind(module, adaptation="gradient", **params)


@pytest.mark.parametrize(
    ("norm", "steps", "query_statistics"),
    [(0, 1, False), (0, 3, False), (1, 2, False), (1, 1, True)],
)
@pytest.mark.parametrize("classify", [True, False])
def test_the_meta_gradient_matches_finite_differences(classify, norm, steps, query_statistics):
    module, task = network(3 if classify else 1, norm), next(tasks(classify, 1))
    meta = make(classify, module, inner_steps=steps, query_statistics=query_statistics)
    meta.partial_fit(*task[0], query=task[1])
    found = (flat(module) - flat(meta.module_)) * (1 + meta.local_regret_) ** 0.5
    expected = numeric_gradient(
        lambda w: task_loss(module, w, task, steps, query_statistics), flat(module)
    )
    assert_allclose(found, expected, atol=1e-7)


def test_first_order_uses_the_query_gradient_at_the_adapted_weights():
    module, (support, query) = network(3, False), next(tasks(True, 1))
    meta = OnlineMetaClassifier(module, first_order=True).partial_fit(*support, query=query)
    there = adapted(module, flat(module), support)
    expected = parameters_to_vector(torch.autograd.grad(loss(there, *query), [*there.parameters()]))
    assert_allclose((flat(module) - flat(meta.module_)) * (1 + meta.local_regret_) ** 0.5, expected)


@pytest.mark.parametrize(("window", "eta", "b1"), [(1, 1, 1), (3, 0.7, 0.4)])
@pytest.mark.parametrize("classify", [True, False])
def test_the_rounds_follow_algorithms_1_and_2(classify, window, eta, b1):
    module = network(3 if classify else 1, norm=False)
    meta = make(classify, module, window=window, eta=eta, b1=b1)
    w, b_squared, regret, seen = flat(module), b1**2, 0, []
    for task in tasks(classify, 5):
        seen.append(task)
        suffered = task_loss(module, w, task)
        G = numeric_gradient(
            lambda w: sum(task_loss(module, w, one) for one in seen[-window:]) / window, w
        )
        b_squared, regret = b_squared + G @ G, regret + G @ G
        w = w - eta / b_squared**0.5 * G

        score = meta.adapt(*task[0]).score(*task[1]) if len(seen) > 1 else None
        meta.partial_fit(*task[0], query=task[1])
        assert_allclose(flat(meta.module_), w, atol=1e-7)
        assert meta.local_regret_ == pytest.approx(float(regret))
        assert meta.history_[-1]["query_loss"] == pytest.approx(suffered)
        assert score in (None, pytest.approx(meta.history_[-1]["query_score"]))


def test_adapt_takes_the_inner_steps_and_keeps_the_support_rows_statistics():
    module, (first, (support, query)) = network(3, norm=True), tasks(True, 2)
    meta = OnlineMetaClassifier(module, inner_steps=2, inner_lr=0.3).partial_fit(*first[0])
    expected = adapted(module, flat(meta.module_), support, 2, 0.3)(torch.tensor(query[0]))
    model = meta.adapt(*support)
    assert_allclose(model.decision_function(query[0]), expected.detach())
    assert_allclose(model.decision_function(query[0][:1]), expected[:1].detach())
