"""Algorithm 1's loop over tasks, and the model for one task. Both work on copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cfsm_sklearn import _tensors
from cfsm_sklearn._meta import gradient_rounds, head_rounds
from cfsm_sklearn._meta.head import start_head
from cfsm_sklearn._meta.state import Adaptation, Learnt
from cfsm_sklearn._meta.tasks import Examples, Task
from cfsm_sklearn._network import NetworkModel, start
from cfsm_sklearn._network.parts import Recipe
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules import MLP, Linear


def read_recipe(estimator: Any) -> Recipe:
    maker, arguments = Recipe.of(estimator, "module")
    return Recipe(MLP if maker is None else maker, arguments)


def start_learning(estimator: Any, state: Learnt, rows: Examples, adaptation: str) -> Learnt:
    """Build the module for rows like these, and settle how it is adapted."""
    (x, y), device = rows, start.device_of(estimator)
    # The head starts at 0 as well: the first task's mean says little of the others.
    mean = np.zeros(y.shape[1]) if y.ndim == 2 else None
    with _differentiate(_draw_seed(state), device):
        model = start.start_model(state.model, x[:4], mean, state.seed, device)
        if adaptation == "gradient":
            return replace(state, model=model)
        is_dense = model.resizes and isinstance(model.serving.module_, MLP | Linear)
        n_targets = None if mean is None else len(mean)
        head = start_head(model.serving, x, n_targets, is_dense and x.ndim == 2)
    if head is None and adaptation == "head":
        raise ValueError(
            "adaptation='head' needs a module whose output is that of a torch.nn.Linear with a "
            "bias. End it in one, or set adaptation='gradient'."
        )
    return replace(state, model=model, head=head)


def play(
    estimator: Any, state: Learnt, tasks: Iterable[Task], progress: Callable[[int], Any] | None
) -> Learnt:
    """Play one round on each task."""
    state.model.recipe.check_unchanged(read_recipe(estimator))
    device = start.device_of(estimator)
    with _differentiate(state.seed, device):
        module = _tensors.set_mode(_tensors.copy_module(state.model.serving.module_), True)
        state = replace(state, model=state.model.around(module, device))
        play_round = head_rounds.play_round if state.head else gradient_rounds.play_round
        for task in tasks:
            _tensors.reseed(_draw_seed(state), device)
            state = play_round(estimator, state, task)
            if progress:
                progress(1)
    module.eval()
    return state


def build_start(state: Learnt) -> torch.nn.Module:
    """Return a new module with the layers of an adapted one, and the learnt weights."""
    with _differentiate(state.seed, state.model.serving.device):
        if state.head:
            return head_rounds.build_start(state)
        return gradient_rounds.build_start(state)


def adapt(state: Learnt, task: Task, weight: Array, adaptation: Adaptation) -> NetworkModel:
    """Return the model for a task, whose support rows have these positive weights."""
    with _differentiate(state.seed, state.model.serving.device):
        if state.head:
            return head_rounds.adapt(state, task, weight)
        return gradient_rounds.adapt(state, task, weight, adaptation)


def _draw_seed(state: Learnt) -> int:
    return int(np.random.default_rng([state.seed, state.n_rounds, 1]).integers(2**62))


@contextmanager
def _differentiate(seed: int, device: torch.device) -> Iterator[None]:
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
