"""A torch criterion, row by row."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class HalfSquaredError(nn.Module):
    def __init__(self, reduction: str = "none") -> None:
        super().__init__()
        self.reduction = reduction

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return 0.5 * (prediction - target) ** 2


def row_losses(criterion: nn.Module, scores: Tensor, target: Tensor) -> Tensor:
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
    return losses.reshape(len(scores), -1).sum(dim=1)
