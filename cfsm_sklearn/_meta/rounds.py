"""A round of online meta-learning, and the model for one task. Both work on copies."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from torch import Tensor

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.targets import Labels
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._meta.learner import Learner
from cfsm_sklearn._meta.state import HISTORY_LENGTH, Adaptation, Learnt, Round, Seen
from cfsm_sklearn._meta.tasks import Task
from cfsm_sklearn._network import NetworkModel, start
from cfsm_sklearn._network.outputs import mixing
from cfsm_sklearn._network.parts import Recipe
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules import MLP
from cfsm_sklearn.modules._base import SelfSizing

DIVERGED = (
    "The adaptation diverged, so nothing was changed. Lower inner_lr, or scale X (and a "
    "regressor's y) to values near 1."
)
#: Running statistics serve only those who use ``module_`` itself. This is torch's default.
MOMENTUM = 0.1
#: A round that multiplies the paper's ``b^2`` by this much gets a warning.
SPIKE = 1000


def recipe_of(estimator: Any) -> Recipe:
    maker, arguments = Recipe.of(estimator, "module")
    return Recipe(MLP if maker is None else maker, arguments)


def play(
    estimator: Any, state: Learnt, tasks: Iterable[Task], progress: Callable[[int], Any] | None
) -> Learnt:
    """Algorithm 1's loop, over these tasks."""
    state.model.recipe.check_unchanged(recipe_of(estimator))
    device, copied = start.device_of(estimator), False
    for task in tasks:
        seed = np.random.default_rng([state.seed, state.n_rounds, 1]).integers(2**62)
        with _differentiating(int(seed), device):
            if state.model.serving is None:
                state = replace(state, model=_started(state, task, device))
            if not copied:
                module, copied = _tensors.copy_module(state.model.serving.module_), True
                state = replace(state, model=state.model.around(module.train(), device))
            state = _round(estimator, state, task)
        if progress:
            progress(1)
    state.model.serving.module_.eval()
    return state


def _round(estimator: Any, state: Learnt, task: Task) -> Learnt:
    """The comments give the line numbers of Algorithm 2."""
    model, labels, outputs = _with_outputs(state.model, state.labels, task)
    window = (*state.window, Seen(task.support, task.query, outputs))[-estimator.window :]
    learner = Learner(model.serving, Adaptation(estimator.inner_lr, estimator.inner_steps))
    mean = [torch.zeros_like(w) for w in learner.weights.values()]
    for seen in window:  # 3. Tasks before the first count as zero.
        gradient, loss, scores = learner.meta_gradient(
            *seen, estimator.first_order, estimator.query_statistics
        )
        for total, part in zip(mean, gradient, strict=True):
            total.add_(part, alpha=1 / estimator.window)
    regret = state.regret + float(sum(part.square().sum() for part in mean))  # 4
    if not math.isfinite(regret + float(loss)):
        raise ValueError(DIVERGED)
    if state.n_rounds >= 3 and regret > SPIKE * (estimator.b1**2 + state.regret):
        warn(
            f"Task {state.n_rounds + 1} has a far larger gradient than all before it, which "
            "shortens every later update. Check its scale. To recover, start a new learner from "
            "module_.",
            ConvergenceWarning,
        )
    step = estimator.eta / math.hypot(estimator.b1, math.sqrt(regret))
    with torch.no_grad():
        for weights, part in zip(learner.weights.values(), mean, strict=True):
            weights.sub_(part, alpha=step)  # 5
    learner.keep_statistics(MOMENTUM)

    sizes, score = (len(task.support.y), len(task.query.y)), _score(scores, task.query.y)
    record = Round(state.n_rounds + 1, *sizes, float(loss), score, regret)
    history = (*state.history[1 - HISTORY_LENGTH :], record)
    return replace(state, model=model, labels=labels, window=window, history=history)


def adapted(state: Learnt, task: Task, adaptation: Adaptation) -> NetworkModel:
    """A plain network for this task, with its support rows' statistics as the running ones."""
    with _differentiating(state.seed, state.model.serving.device):
        model = state.model.around(_tensors.copy_module(state.model.serving.module_).eval())
        model, _, outputs = _with_outputs(model, state.labels, task)
        learner = Learner(model.serving, adaptation)
        support = learner.tensors(task.support)
        weights = learner.adapted(support, outputs, detach=True)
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
        lines = mixing(model.outputs, labels, len(model.outputs), linear=False)
        if model.is_linear and len(labels) < 3:
            lines = (lines[1:] - lines[:1]) * (len(labels) - 1)
        module._mix_outputs(torch.from_numpy(lines))
        model = replace(model, outputs=labels)
    return model.around(module)


@contextmanager
def _differentiating(seed: int, device: torch.device) -> Iterator[None]:
    try:
        with _tensors.seeded(seed, device):
            yield
    except RuntimeError as error:
        if "derivative for" in str(error):
            advice = "has a layer with no second derivative. Set first_order=True"
        elif "torch.func" in str(error) or "captured Tensor" in str(error):
            advice = "must work under torch.func: no checkpointing, and no change to a buffer"
        else:
            raise
        raise ValueError(f"The module {advice}.") from error


def _started(state: Learnt, task: Task, device: torch.device) -> NetworkModel:
    x, y = task.support
    # The head starts at 0 as well: the first task's mean says little of the others.
    mean = np.zeros(y.shape[1]) if y.ndim == 2 else None
    return start.started(state.model, x[:4], mean, state.seed, device)


def _with_outputs(
    model: NetworkModel, known: tuple[Any, ...], task: Task
) -> tuple[NetworkModel, tuple[Any, ...], list[int] | None]:
    """The model with enough outputs, their labels from now on, and the output of each class."""
    if not isinstance(task.targets, Labels):
        return model, known, None
    labels, module, size = task.targets.by_code, model.serving.module_, len(model.outputs)
    if max(len(labels), 2) > size:
        if not isinstance(module, SelfSizing):
            raise ValueError(
                f"The module has outputs for {size} classes, and this task has {len(labels)}. "
                "Give it more outputs, or use one of cfsm_sklearn.modules."
            )
        old, new = tuple(range(size)), tuple(range(max(len(labels), 2)))
        module._mix_outputs(torch.from_numpy(mixing(old, new, module.head.out_features, False)))
        model = replace(model, outputs=(None,) * len(new))
    # Where tasks share their labels, one that lacks a class must not shift the others' outputs.
    if set(labels) <= set(known):
        return model, known, [known.index(label) for label in labels]
    return model, labels if len(labels) >= len(known) else known, list(range(len(labels)))


def _score(scores: Tensor, y: Array) -> float:
    predicted = _tensors.to_numpy(scores)
    if y.ndim == 1:
        return float((predicted.argmax(axis=1) == y).mean())
    return float(r2_score(y, predicted)) if len(y) > 1 else math.nan
