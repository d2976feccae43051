"""A torch criterion, row by row."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from cfsm_sklearn._family import Family
from cfsm_sklearn._typing import Array


class FamilyLoss(nn.Module):
    """A regressor's ``loss`` of the linear predictor: half the deviance, or Huber's loss."""

    def __init__(self, family: Family) -> None:
        super().__init__()
        self.family, self.reduction = family, "none"

    def forward(self, z: Tensor, y: Tensor) -> Tensor:
        _, power, delta = self.family
        if delta is not None:
            return nn.functional.huber_loss(z, y, reduction="none", delta=delta)
        if power is None:
            return 0.5 * (z - y) ** 2
        # With the mean exp(z). The terms in y alone make a perfect prediction's loss 0.
        if power == 1:
            return z.exp() - y * z + torch.xlogy(y, y) - y
        if power == 2:
            return z + y * (-z).exp() - y.log() - 1
        a, b = 1 - power, 2 - power
        return (b * z).exp() / b - y * (a * z).exp() / a + y**b / (a * b)


def apply_link(mean: Array, family: Family) -> Array:
    """The linear predictor that gives this mean."""
    return mean if family.power is None else np.log(np.maximum(mean, 1e-9))


def row_losses(
    criterion: nn.Module, scores: Tensor, target: Tensor, factor: Tensor | None = None
) -> Tensor:
    """Return one loss a row. ``factor`` weighs each of a regressor's targets."""
    losses = element_losses(criterion, scores, target)
    if factor is not None:
        if losses.shape == target.shape and losses.dtype == factor.dtype:
            return losses @ factor
        losses = losses * (factor if losses.shape == target.shape else factor[0])
    return losses if losses.ndim == 1 else losses.flatten(1).sum(dim=1)


def element_losses(criterion: nn.Module, scores: Tensor, target: Tensor) -> Tensor:
    """``target`` holds output numbers or values. The criterion gets the form that it expects."""
    if target.is_floating_point():
        losses = criterion(scores, target)
    elif isinstance(criterion, nn.MSELoss | nn.L1Loss | nn.HuberLoss | nn.SmoothL1Loss):
        raise ValueError(f"{type(criterion).__name__} is a criterion for CSVRGRegressor.")
    elif isinstance(criterion, nn.NLLLoss):
        losses = criterion(scores.log_softmax(dim=1), target)
    elif isinstance(criterion, nn.BCELoss | nn.BCEWithLogitsLoss | nn.SoftMarginLoss):
        if scores.shape[1] != 2:
            raise ValueError(
                f"{type(criterion).__name__} takes two classes, not {scores.shape[1]}."
            )
        logit, truth = scores[:, 1] - scores[:, 0], target.to(scores.dtype)
        if isinstance(criterion, nn.SoftMarginLoss):
            truth = 2 * truth - 1
        losses = criterion(logit.sigmoid() if isinstance(criterion, nn.BCELoss) else logit, truth)
    else:
        losses = criterion(scores, target)
    if not isinstance(losses, torch.Tensor) or losses.shape[:1] != (len(scores),):
        raise ValueError("The criterion must give one loss a row, as with reduction='none'.")
    return losses
