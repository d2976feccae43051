"""Before a scrub, move the weights back towards those that retraining would start from."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import numpy as np
import torch

from cfsm_sklearn import _tensors
from cfsm_sklearn._estimators.network import start
from cfsm_sklearn._estimators.params import outside_this_package
from cfsm_sklearn._estimators.state import Problem
from cfsm_sklearn._objectives.base import row_weights
from cfsm_sklearn._rows import Batch

if TYPE_CHECKING:
    from cfsm_sklearn._estimators.network.model import NetworkModel

#: Of the way from the first weights, the share kept is the share of the rows kept, to this power.
POWER = 3
#: Rows of a class that has left cannot be climbed, so they count this many times.
DEPARTED = 2


def rewind(model: NetworkModel, problem: Problem, removed: Batch) -> None:
    """Change the module in place: all the way, if the rows left have nothing to teach it."""
    amount = 1.0 if model.has_nothing_to_learn else _amount(problem, removed)
    module, rows = model.net.module_, start.first_rows(problem)
    try:
        cpu = torch.device("cpu")
        fresh = start.started(model.restarted(), *rows, model.criterion, model.seed, cpu)
    except OSError as error:  # a saved text model works without its files, and so must a deletion
        message = f"The first weights cannot be loaded, so this scrub forgets less: {error}"
        warnings.warn(message, stacklevel=outside_this_package())
        return
    first = fresh.net.module_.state_dict()
    with torch.no_grad():
        for name, weights in module.named_parameters():
            # A head that has grown since began with zeros.
            same = name in first and first[name].shape == weights.shape
            weights.lerp_(first[name].to(weights) if same else torch.zeros_like(weights), amount)
    for layer, was in zip(*map(_tensors.batch_norms, (module, fresh.net.module_)), strict=True):
        for ours, theirs in zip(layer.buffers(), was.buffers(), strict=True):
            ours.copy_(theirs)


def _amount(problem: Problem, removed: Batch) -> float:
    weight, held = row_weights(removed, problem.class_weight), problem.tally.weight
    held = held if problem.class_weight is None else held * problem.class_weight
    if removed.y.ndim == 1:
        weight = weight * np.where(np.isin(removed.y, problem.active_codes()), 1, DEPARTED)
    return float(1 - (held.sum() / (held.sum() + weight.sum())) ** POWER)
