"""Let a class that comes late catch up, by solving the last layer before a call's steps.

The other classes' outputs have grown over all the steps so far, and the steps of one call cannot
match that. The last layer alone is a convex problem, which needs one forward pass.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._network.net import PREDICTION_BATCH
from cfsm_sklearn._network.objective import NetworkObjective
from cfsm_sklearn._rows import Batch
from cfsm_sklearn._typing import Array

#: A class is late if the share of its rows that are new exceeds that of all rows by this much.
LATE = 0.2
#: The variance of the change in a logit that the solve expects, before it sees the rows.
PRIOR_VARIANCE = 1.0
MAX_ROWS, MAX_ITERATIONS = 2048, 30


def has_late_class(objective: NetworkObjective, added: Batch | None) -> bool:
    if added is None or objective.output_of is None or objective.output_of.ndim > 1:
        return False
    held = objective.statistics.weighted_count
    new = np.bincount(added.y[added.weight > 0], minlength=len(held))
    return bool((new / np.maximum(held, 1) >= new.sum() / held.sum() + LATE).any())


def solve_last_layer(objective: NetworkObjective, n_rows: int, rng: np.random.Generator) -> None:
    """Fit it to about ``n_rows``, with a ridge penalty that is centred on its present weights.

    A module whose scores do not come from a trainable ``nn.Linear`` is left as it is.
    """
    ranks, stands_for = _sample_classes(objective, min(n_rows, MAX_ROWS), rng)
    batches = list(objective.rows.take_each(_tensors.chunks(ranks, PREDICTION_BATCH)))
    if (found := _read_features(objective, batches)) is None:
        return
    (layer, features, logits), step, device = found, objective.stepper, objective.net.device
    codes = np.concatenate([batch.y for batch in batches])
    weights = np.concatenate([objective.weights(batch) for batch in batches]) * stands_for
    if not weights.any():
        return
    assert objective.output_of is not None
    target = _tensors.to_device(objective.output_of[codes], device)
    weight = _tensors.to_device(weights / weights.sum(), device, step.precise)
    has_bias = layer.bias is not None and layer.bias.requires_grad
    centre = weight @ features * has_bias
    size = (weight @ (features - centre).square().sum(dim=1)).sqrt().clamp(min=1e-12)
    ones = torch.full_like(features[:, :1], has_bias)
    design = torch.hstack([(features - centre) / size, ones])
    change = design.new_zeros(design.shape[1], logits.shape[1]).requires_grad_()
    optimizer = torch.optim.LBFGS([change], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        losses = step.losses(_pad(logits + design @ change).to(step.dtype), target)
        penalty = change.square().sum() / (2 * PRIOR_VARIANCE * len(ranks))
        loss = losses.to(weight) @ weight + penalty
        (change.grad,) = torch.autograd.grad(loss, change)
        return loss.detach()

    optimizer.step(evaluate)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        layer.weight.add_((slopes := change[:-1] / size).T)
        if has_bias:
            layer.bias.add_(change[-1] - centre @ slopes)


def _sample_classes(
    objective: NetworkObjective, n_rows: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draw about as many rows of each class. Also return how many rows each stands for."""
    order = rng.permutation(np.flatnonzero(objective.rows.values("weight")))
    codes = objective.rows.values("y")[order]
    counts, by_class = np.bincount(codes), np.argsort(codes, kind="stable")
    turn = np.empty(len(codes), np.intp)
    turn[by_class] = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts)
    drawn = np.argsort(turn, kind="stable")[: max(n_rows, len(counts))]
    return order[drawn], counts[codes[drawn]] / np.bincount(codes[drawn])[codes[drawn]]


@torch.no_grad()
def _read_features(
    objective: NetworkObjective, batches: list[Batch]
) -> tuple[nn.Linear, Tensor, Tensor] | None:
    """Return the layer that gives the scores, and its input and output for these rows."""
    net, features, logits = objective.net, [], []
    latest: list[Any] = []

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        latest[:] = [(layer, inputs, output)]

    layers = (layer for layer in net.module_.modules() if type(layer) is nn.Linear)
    hooks = [layer.register_forward_hook(note) for layer in layers]
    net.module_.eval()
    try:
        for batch in batches:
            scores = net.infer(objective.inputs_of(batch).x)
            objective.count(batch.size // 3)  # a forward pass is about a third of a gradient
            if not latest:
                return None
            layer, inputs, output = latest.pop()
            gives_scores = output.ndim == 2 and _pad(output).shape == scores.shape
            if not (gives_scores and inputs and layer.weight.requires_grad):
                return None
            if not torch.allclose(_pad(output).softmax(1), scores.softmax(1), atol=1e-4):
                return None
            features.append(inputs[0].to(objective.stepper.precise))
            logits.append(output.to(objective.stepper.precise))
    finally:
        net.module_.train()
        for hook in hooks:
            hook.remove()
    return layer, torch.cat(features), torch.cat(logits)


def _pad(logits: Tensor) -> Tensor:
    """One logit stands for two classes."""
    return torch.hstack([torch.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits
