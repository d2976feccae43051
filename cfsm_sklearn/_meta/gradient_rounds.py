"""Rounds and adapted models under ``adaptation="gradient"``, which is the paper's algorithm."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from sklearn.exceptions import ConvergenceWarning

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.targets import Labels
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._meta import outer
from cfsm_sklearn._meta.learner import Learner
from cfsm_sklearn._meta.state import Adaptation, Learnt, Seen
from cfsm_sklearn._meta.tasks import Task
from cfsm_sklearn._network import NetworkModel
from cfsm_sklearn._network.outputs import make_mixing
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules._base import SelfSizing

DIVERGED = (
    "The adaptation diverged, so nothing was changed. Lower inner_lr, or scale X (and a "
    "regressor's y) to values near 1."
)
#: Running statistics serve only those who use ``module_`` itself. This is torch's default.
MOMENTUM = 0.1
#: A round that multiplies the paper's ``b^2`` by this much gets a warning.
SPIKE = 1000


def play_round(estimator: Any, state: Learnt, task: Task) -> Learnt:
    """Play one round of Algorithm 2 on the query loss after the gradient steps."""
    model, labels, outputs = _assign_outputs(state.model, state.labels, task)
    window = (*state.window, Seen(task.support, task.query, outputs))[-estimator.window :]
    learner = Learner(model.serving, Adaptation(estimator.inner_lr, estimator.inner_steps))
    weights = list(learner.weights.values())
    mean = [torch.zeros_like(one) for one in weights]
    for seen in window:
        gradient, loss, scores = learner.meta_gradient(
            *seen, estimator.first_order, estimator.query_statistics
        )
        outer.add_share(mean, gradient, estimator)
    regret = outer.descend(weights, mean, estimator.eta or 1, estimator.b1, state.regret, math.inf)
    if not math.isfinite(regret + float(loss)):
        raise ValueError(DIVERGED)
    if state.n_rounds and regret > SPIKE * (estimator.b1**2 + state.regret):
        warn(
            f"Task {state.n_rounds + 1} has a far larger gradient than all before it, which "
            "shortens every later update. Check its scale. To recover, start a new learner from "
            "module_. adaptation='head' gets over such a task.",
            ConvergenceWarning,
        )
    learner.keep_statistics(MOMENTUM)
    history = outer.extend_history(state, task, float(loss), scores, regret)
    return replace(state, model=model, labels=labels, window=window, history=history)


def build_start(state: Learnt) -> torch.nn.Module:
    return _tensors.set_mode(_tensors.copy_module(state.model.serving.module_))


def adapt(state: Learnt, task: Task, weight: Array, adaptation: Adaptation) -> NetworkModel:
    """Return a plain network for this task, whose running statistics are its support rows'."""
    model, _, outputs = _assign_outputs(state.model.around(build_start(state)), state.labels, task)
    if len(weight):
        learner = Learner(model.serving, adaptation)
        support = learner.tensors(task.support, weight)
        weights = learner.adapt(support, outputs, detach=True)
        with torch.no_grad():
            learner.note_statistics(weights, support)
            learner.keep_statistics(1)
            for name, parameter in learner.weights.items():
                parameter.copy_(weights[name])
    module = model.serving.module_
    if not all(part.isfinite().all() for part in module.state_dict().values()):
        raise ValueError(DIVERGED)
    if outputs is None or not isinstance(task.targets, Labels):
        return replace(model, active=(0,))
    labels = task.targets.by_code
    label_of = dict(zip(outputs, labels, strict=True))
    model = replace(
        model, active=labels, outputs=tuple(map(label_of.get, range(len(model.outputs))))
    )
    if model.resizes:
        # Ours have one output a class, in order.
        lines = make_mixing(model.outputs, labels, len(model.outputs), linear=False)
        if model.is_linear and len(labels) < 3:
            lines = (lines[1:] - lines[:1]) * (len(labels) - 1)
        module._mix_outputs(torch.from_numpy(lines))
        model = replace(model, outputs=labels)
    return model.around(module)


def _assign_outputs(
    model: NetworkModel, known: tuple[Any, ...], task: Task
) -> tuple[NetworkModel, tuple[Any, ...], list[int] | None]:
    """Return the model with enough outputs, their labels from now on, and each class's output."""
    if not isinstance(task.targets, Labels):
        return model, known, None
    labels, size = task.targets.by_code, len(model.outputs)
    if isinstance(model.serving.module_, SelfSizing):
        model = outer.grow_outputs(model, len(labels))
    elif len(labels) > size:
        raise ValueError(
            f"The module has outputs for {size} classes, and this task has {len(labels)}. "
            "Give it more outputs, or use one of cfsm_sklearn.modules."
        )
    # Where tasks share their labels, one that lacks a class must not shift the others' outputs.
    if set(labels) <= set(known):
        return model, known, [known.index(label) for label in labels]
    return model, labels if len(labels) >= len(known) else known, list(range(len(labels)))
