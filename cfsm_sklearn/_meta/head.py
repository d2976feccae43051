"""A module split into a body and a learnt head, to which a task adds a linear correction."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._meta.state import Head
from cfsm_sklearn._meta.units import Units
from cfsm_sklearn._network.net import Net
from cfsm_sklearn._typing import Array, Table
from cfsm_sklearn.modules import Linear
from cfsm_sklearn.modules._units import FEATURE_BUFFERS, TARGET_BUFFERS, set_units

#: The features' first scale, which is the prior standard deviation of the correction's effect: for
#: a regressor, a classifier of a table's columns, and a classifier of the body's features alone.
FOR_VALUES, FOR_COLUMNS, FOR_BODY = 3.0, 6.0, 16.0
#: Beside the columns of a table, the body's features start at this share of that.
BODY_SHARE = 0.25
#: A regressor's learnt scores are features too, and start at this share.
GAIN_SHARE = 0.25
#: One step size serves all weights, so this sets how fast a single feature's scale learns.
SCALE_SPEED = 2.0
#: A classifier's features are shrunk towards length 1 once their squared length passes this.
SOFT_LENGTH = 4.0
#: Values of this size at the last layer are far from the standard units that the steps suit.
FAR_FROM_ONE = 100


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
        if (units := head.inputs) is not None:  # a column that has never varied has no known unit
            inverse = np.divide(
                1, units.spread, np.zeros_like(units.spread), where=units.spread > 0
            )
            self.inputs = self.inputs.new_tensor(np.stack([units.centre, inverse]))
        if (units := head.targets) is not None:
            self.targets = self.targets.new_tensor(np.stack([units.centre, _choose_unit(head)]))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        scores, features = self._describe(args, kwargs)
        if not len(self.correction):
            return torch.hstack([scores, features])
        scores = scores.double() @ self.selection + features.double() @ self.correction
        if self.classifies:
            return scores
        return self.targets[0] + scores * self.targets[1]

    @torch.no_grad()
    def release_module(self, labels: tuple[Any, ...]) -> nn.Module:
        """Return the module, changed in place to use the user's units and sorted ``labels``."""
        last: Any = self.module.get_submodule(self.layer)
        order = sorted(range(len(labels)), key=lambda k: (isinstance(labels[k], str), labels[k]))
        for part in (last.weight, last.bias):
            if len(order) <= len(part):
                part[: len(order)] = part[order]
            elif order[0]:  # one logit stands for two classes
                part.neg_()
        units: dict[str, Tensor] = {}
        if self.reads_table and isinstance(self.module, Linear):
            last.bias.sub_((last.weight * self.inputs[1]) @ self.inputs[0])
            last.weight.mul_(self.inputs[1])
        elif self.reads_table:
            units.update(zip(FEATURE_BUFFERS, self.inputs, strict=True))
        if not self.classifies and isinstance(self.module, Linear):
            last.weight.mul_(self.targets[1][:, None])
            last.bias.mul_(self.targets[1]).add_(self.targets[0])
        elif not self.classifies:
            units.update(zip(TARGET_BUFFERS, (*self.targets, self.targets[1] ** -2), strict=True))
        set_units(self.module, units)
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
        if not self.classifies:  # so that a task can be a multiple of the shared curve
            blocks.append(GAIN_SHARE * scores)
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
            lambda layer, given, out, name=name: calls.append((name, layer, given[0], out.clone()))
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
    name, layer, body, scores = calls[-1]
    if scores.ndim != 2 or layer.bias is None:
        return None
    size = float(torch.hstack([body, scores]).abs().max())
    if "target_scale" in module._buffers:  # an estimator has trained it, in standard units
        scores = module.get_buffer("target_shift") + scores * module.get_buffer("target_scale")
    if n_targets is None:
        scores, expected = _widen_logit(scores).softmax(dim=1), expected.softmax(dim=1)
    if scores.shape != expected.shape or not torch.allclose(scores, expected, atol=1e-5):
        return None
    if size > FAR_FROM_ONE and not reads_table:
        warn(
            f"The module's last layer has values as large as {size:.3g}, so it may learn nothing. "
            "This module gets X as it is: scale X to values near 1. Its outputs should be near 1 "
            "too, since the learner standardises a regressor's y.",
            ConvergenceWarning,
        )
    n_columns = x.shape[1] if reads_table else 0
    targets = None if n_targets is None else Units.create(n_targets)
    return Head(
        layer=name,
        log_scales=np.zeros(3 + layer.in_features + 1 + n_columns + (n_targets or 0)),
        average={},
        inputs=Units.create(n_columns) if reads_table else None,
        targets=targets,
        within=targets,
    )


def standardise(y: Any, head: Head) -> Any:
    """Return a regressor's targets in standard units, and class codes as they are."""
    if head.targets is None:
        return y
    return (y - head.targets.centre) / _choose_unit(head)


def estimate_level(head: Head, scores: Tensor, y: Array, weight: Array) -> Tensor:
    """Return a task's mean residual, shrunk as a random intercept is, in standard units.

    Tasks' levels may be any number of those apart, which the head's penalty could not allow.
    """
    if head.targets is None:
        return scores.new_zeros(scores.shape[1])
    variance = torch.tensor(np.square(head.targets.spread / _choose_unit(head)) - 1).relu()
    total = torch.tensor(weight) @ (torch.tensor(y) - scores)
    return variance * total / (1 + variance * weight.sum())


def _choose_unit(head: Head) -> Array:
    """Return each target's spread within a task, or failing that between tasks."""
    assert head.targets is not None
    assert head.within is not None
    spreads = [head.within.spread, head.targets.spread]
    return np.select([one > 0 for one in spreads], spreads, 1)


def _widen_logit(scores: Tensor) -> Tensor:
    """One logit stands for two classes."""
    if scores.shape[1] == 1:
        return torch.hstack([torch.zeros_like(scores), scores])
    return scores
