"""The default optimizer's step sizes and weight decay. See ``docs/network-method.md``."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from cfsm_sklearn import _tensors
from cfsm_sklearn._network.parts import Tuning
from cfsm_sklearn._network.replay import BATCH_SIZE
from cfsm_sklearn.modules._base import SelfSizing

#: A layer that is untrained takes steps of about this over the root of its fan-in, in units of the
#: default step size: a fixed share of its weights' scale. These are the limits, and the factor for
#: a layer in front of batch norm.
RELATIVE_STEP, MAX_FACTOR, NORMALISED_FACTOR = 35, 4, 3
#: Weights in front of a normalisation are shrunk by a factor of e over about this many passes, or
#: steps if that is longer. It changes no prediction, and keeps a long-trained network learning.
SHRINK_PASSES, SHRINK_STEPS = 3, 150
#: Up to this many layers on top of an embedding are learnt again within a call.
READOUT_LAYERS = 3
_EMBEDDINGS = nn.Embedding | nn.EmbeddingBag
_WEIGHTED = nn.Linear | _ConvNd | _EMBEDDINGS


def of_ours(module: SelfSizing, batch_size: int) -> Tuning:
    """For one of our modules that did not come trained."""
    normalised, lr = tuple(module._list_normalised_weights()), module._adam_lr
    if normalised:  # such a network can take the longer steps that larger batches allow
        lr *= min(max(batch_size / BATCH_SIZE, 1), 4)
    factors = dict.fromkeys(("head.weight", "head.bias"), module._head_lr_factor)
    return Tuning(factors, normalised, tuple(module._list_restarting_weights()), lr)


def of_users(module: nn.Module, forward: Callable[[], object]) -> Tuning:
    """Only a layer that still has its random start is treated apart. The rest may be pretrained."""
    factors: dict[str, float] = {}
    normalised = []
    norm_after = _fresh_norms_after(module, forward)
    for path, layer in module.named_modules():
        if not isinstance(layer, _WEIGHTED):
            continue
        factor = _factor(layer, layer.weight)
        if layer in norm_after and (factor or _is_he_normal(layer.weight)):
            factor = NORMALISED_FACTOR
            normalised.append(f"{path}.weight")
        if factor:
            factors |= {name: float(factor) for name, _ in layer.named_parameters(path, False)}
    known = dict(module.named_parameters())
    # A word's vector is learnt from few rows, so what it loses is not made up.
    tables = {f"{k}.weight": v for k, v in module.named_modules() if isinstance(v, _EMBEDDINGS)}
    restarting = () if normalised else tuple(k for k in factors if k in known and k not in tables)
    n_looked_up = sum(layer.weight.numel() for name, layer in tables.items() if name in factors)
    is_shallow = len({name.rpartition(".")[0] for name in restarting}) <= READOUT_LAYERS
    is_readout = is_shallow and 2 * n_looked_up > sum(p.numel() for p in known.values())
    return Tuning(
        lr_factors=factors,
        normalised=tuple(name for name in normalised if name in known),
        restarting=restarting,
        is_readout=is_readout,
    )


def began_at_random(module: nn.Module, first: dict[str, Tensor]) -> bool:
    """Whether most of these first weights of ``module`` are as torch starts them, or 0."""
    n_random = 0
    for path, layer in module.named_modules():
        weight = first.get(f"{path}.weight".lstrip("."))
        if weight is not None and isinstance(layer, _WEIGHTED):
            is_random = not weight.any() or _factor(layer, weight) or _is_he_normal(weight)
            n_random += weight.numel() * bool(is_random)
    return 2 * n_random >= sum(p.numel() for p in module.parameters() if p.ndim > 1)


def decay_rate(default_lr: float, n_rows: int, batch_size: int) -> float:
    return 1 / (default_lr * max(SHRINK_PASSES * n_rows / batch_size, SHRINK_STEPS))


def _factor(layer: nn.Module, weight: Tensor) -> int:
    """0 unless the layer's weights are distributed as torch starts them."""
    weight = weight.detach().float()
    if not weight.numel():
        return 0
    if isinstance(layer, _EMBEDDINGS):
        return MAX_FACTOR * _has_spread(weight, 1)
    bound = 1 / math.sqrt(weight[0].numel())
    if weight.abs().max() > bound * (1 + 1e-6) or not _has_spread(weight, bound / math.sqrt(3)):
        return 0
    return min(max(round(RELATIVE_STEP * bound), 1), MAX_FACTOR)


def _is_he_normal(weight: Tensor) -> bool:
    """As torchvision's convolutions have."""
    weight = weight.detach().float()
    return _has_spread(weight, math.sqrt(2 / (len(weight) * weight[0, 0].numel())))


def _has_spread(weight: Tensor, deviation: float) -> bool:
    """Within the chance error of a sample of this size, or a little for a row of padding."""
    allowed = 3 / math.sqrt(weight.numel()) + 0.01
    return abs(float(weight.square().mean().sqrt()) / deviation - 1) < allowed


@torch.no_grad()
def _fresh_norms_after(module: nn.Module, forward: Callable[[], object]) -> set[nn.Module]:
    """The layers whose output goes straight into a batch norm that is yet to count any row."""
    if not (norms := _tensors.batch_norms(module)):
        return set()
    module.train()
    norms = [layer for layer in norms if layer.training and (layer.running_var == 1).all()]  # type: ignore[union-attr]
    module.eval()
    latest: list[Any] = [None, None]
    found: set[nn.Module] = set()

    def note(layer: nn.Module, _: Any, output: Any) -> None:
        latest[:] = layer, output

    def match(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and inputs[0] is latest[1]:
            found.add(latest[0])

    layers = (layer for layer in module.modules() if isinstance(layer, nn.Linear | _ConvNd))
    hooks = [layer.register_forward_hook(note) for layer in layers]
    hooks += [layer.register_forward_pre_hook(match) for layer in norms]
    forward()
    for hook in hooks:
        hook.remove()
    return found
