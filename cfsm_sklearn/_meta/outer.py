"""The parts of a round that do not depend on the adaptation: AdaGrad-Norm, and the history."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.metrics import r2_score
from torch import Tensor

from cfsm_sklearn import _tensors
from cfsm_sklearn._meta.state import HISTORY_LENGTH, Learnt, Round
from cfsm_sklearn._meta.tasks import Task
from cfsm_sklearn._network import NetworkModel
from cfsm_sklearn._network.outputs import make_mixing
from cfsm_sklearn._typing import Array


def add_share(mean: list[Tensor], gradient: Sequence[Tensor], estimator: Any) -> None:
    """Add one task's gradient to line 3 of Algorithm 2. Tasks before the first count as zero."""
    torch._foreach_add_(mean, list(gradient), alpha=1 / estimator.window)


@torch.no_grad()
def descend(
    weights: list[Any], mean: list[Tensor], eta: float, b1: float, regret: float, limit: float
) -> float:
    """Run lines 4 and 5 on a gradient that is cut to the norm ``limit``. Return the new regret."""
    norm = float(torch.stack([one.double() for one in torch._foreach_norm(mean)]).norm())
    if not math.isfinite(norm):
        return math.inf
    cut = limit / norm if norm > limit else 1.0
    regret += (cut * norm) * (cut * norm)
    step = eta / math.hypot(b1, math.sqrt(regret))
    torch._foreach_add_(weights, mean, alpha=-step * cut)
    return regret


def extend_history(
    state: Learnt, task: Task, loss: float, scores: Tensor, regret: float
) -> tuple[Round, ...]:
    record = Round(
        round=state.n_rounds + 1,
        n_support=len(task.support.y),
        n_query=len(task.query.y),
        query_loss=loss,
        query_score=_score(_tensors.to_numpy(scores), task.query.y),
        local_regret=regret,
    )
    return (*state.history[1 - HISTORY_LENGTH :], record)


def grow_outputs(model: NetworkModel, n_classes: int) -> NetworkModel:
    """Give one of our modules enough outputs, in place."""
    module, size = model.serving.module_, max(n_classes, 2)
    if size <= len(model.outputs):
        return model
    old, new = tuple(range(len(model.outputs))), tuple(range(size))
    module._mix_outputs(torch.from_numpy(make_mixing(old, new, module.head.out_features, False)))
    return replace(model, outputs=(None,) * size)


def _score(predicted: Array, y: Array) -> float:
    if y.ndim == 1:
        return float(np.mean(predicted.argmax(axis=1) == y))
    return float(r2_score(y, predicted)) if len(y) > 1 else math.nan
