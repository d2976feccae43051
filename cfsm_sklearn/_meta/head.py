"""A module split into a body and a learnt head, to which a task adds a linear correction."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._meta.state import Head
from cfsm_sklearn._meta.units import Units
from cfsm_sklearn._network.net import Net
from cfsm_sklearn._typing import Table

#: The features' first scale, which is the prior standard deviation of the correction's effect: for
#: a regressor, a classifier of a table's columns, and a classifier of the body's features alone.
FOR_VALUES, FOR_COLUMNS, FOR_BODY = 3.0, 6.0, 16.0
#: Beside the columns of a table, the body's features start at this share of that.
BODY_SHARE = 0.25
#: One step size serves all weights, so this sets how fast a single feature's scale learns.
SCALE_SPEED = 2.0
#: A classifier's features are shrunk towards length 1 once their squared length passes this.
SOFT_LENGTH = 4.0


class HeadNetwork(nn.Module):
    """Takes and gives values in the user's units.

    Until it is given a correction, it returns the learnt head's scores and the features that a
    correction is linear in, side by side and in standard units.
    """

    inputs: Tensor
    targets: Tensor
    selection: Tensor
    correction: Tensor

    def __init__(self, module: nn.Module, head: Head, log_scales: Tensor) -> None:
        super().__init__()
        self.module, self.layer = module, head.layer
        self.classifies, self.reads_table = head.targets is None, head.inputs is not None
        self.log_scales = nn.Parameter(log_scales.to(_tensors.float_dtype(module), copy=True))
        for name in ("inputs", "targets", "selection", "correction"):
            self.register_buffer(name, log_scales.new_zeros(0, dtype=torch.float64))
        self.set_units(head)

    def set_units(self, head: Head) -> None:
        """Ignore a feature that has never varied, since its unit is unknown."""
        if (units := head.inputs) is not None:
            inverse = np.divide(
                1, units.spread, np.zeros_like(units.spread), where=units.spread > 0
            )
            self.inputs = self.inputs.new_tensor(np.stack([units.centre, inverse]))
        if (units := head.targets) is not None:
            self.targets = self.targets.new_tensor(np.stack([units.centre, _fill_spread(units)]))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        scores, features = self._describe(args, kwargs)
        if not len(self.correction):
            return torch.hstack([scores, features])
        scores = scores.double() @ self.selection + features.double() @ self.correction
        if self.classifies:
            return scores
        return self.targets[0] + scores * self.targets[1]

    @torch.no_grad()
    def fold_units(self) -> nn.Module:
        """Return the module, changed in place to take and give values in the user's units."""
        layers: Any = [layer for layer in self.module.modules() if isinstance(layer, nn.Linear)]
        if self.reads_table:
            weight = layers[0].weight * self.inputs[1]
            layers[0].bias.sub_(weight @ self.inputs[0])
            layers[0].weight.copy_(weight)
        if not self.classifies:
            last: Any = self.module.get_submodule(self.layer)
            last.weight.mul_(self.targets[1][:, None])
            last.bias.mul_(self.targets[1]).add_(self.targets[0])
        return self.module

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if self.reads_table:
            args = (((args[0] - self.inputs[0]) * self.inputs[1]).to(self.log_scales.dtype),)
        found: list[Tensor] = []
        with self.module.get_submodule(self.layer).register_forward_hook(
            lambda _, given, output: found.extend([given[0], output.clone()])
        ):
            self.module(*args, **kwargs)
        body, scores = found[-2:]
        blocks = [self._normalise(body), torch.ones_like(body[:, :1]) / 2]
        if self.reads_table:
            blocks = [BODY_SHARE * blocks[0], blocks[1], self._normalise(args[0])]
        blocks = [
            one * scale for one, scale in zip(blocks, self.log_scales[:3].exp(), strict=False)
        ]
        features = torch.hstack(blocks) * (SCALE_SPEED * self.log_scales[3:]).exp()
        if not self.classifies:
            return scores, FOR_VALUES * features
        return _widen_logit(scores), (FOR_COLUMNS if self.reads_table else FOR_BODY) * features

    def _normalise(self, features: Tensor) -> Tensor:
        if self.classifies:
            return features * (SOFT_LENGTH + features.square().sum(dim=1, keepdim=True)).rsqrt()
        return features / float(np.sqrt(features.shape[1]))


def start_head(net: Net, x: Table, n_targets: int | None, reads_table: bool) -> Head | None:
    """Return None unless the module's output on ``x`` is that of a linear layer with a bias."""
    module, calls = net.module_, []
    hooks = [
        layer.register_forward_hook(
            lambda layer, _, output, name=name: calls.append((name, layer, output.clone()))
        )
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    with torch.no_grad():
        expected = net.infer(net.to_input(x[:1]))
    for hook in hooks:
        hook.remove()
    if not calls:
        return None
    name, layer, scores = calls[-1]
    if scores.ndim != 2 or layer.bias is None:
        return None
    if n_targets is None:
        scores, expected = _widen_logit(scores).softmax(dim=1), expected.softmax(dim=1)
    if scores.shape != expected.shape or not torch.allclose(scores, expected, atol=1e-5):
        return None
    n_columns = x.shape[1] if reads_table else 0
    return Head(
        layer=name,
        log_scales=np.zeros(3 + layer.in_features + 1 + n_columns),
        average={},
        inputs=Units.create(n_columns) if reads_table else None,
        targets=None if n_targets is None else Units.create(n_targets),
    )


def standardise(y: Any, units: Units | None) -> Any:
    """Return a regressor's targets in standard units, and class codes as they are."""
    if units is None:
        return y
    return (y - units.centre) / _fill_spread(units)


def _fill_spread(units: Units) -> Any:
    return np.where(units.spread > 0, units.spread, 1)


def _widen_logit(scores: Tensor) -> Tensor:
    """One logit stands for two classes."""
    if scores.shape[1] == 1:
        return torch.hstack([torch.zeros_like(scores), scores])
    return scores
