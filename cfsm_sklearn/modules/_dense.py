"""Modules for rows of numbers. They compute in float64 if the first rows are float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from cfsm_sklearn.modules._base import SelfSizing


class Linear(SelfSizing):
    """The linear model as a torch module, with one logit for two classes.

    It has the objective of ``module=None``, and takes any criterion, optimizer or device.

    Parameters
    ----------
    bias : bool, default=True
    n_outputs : int, optional
        Only for use outside the estimators, which set it themselves.
    """

    adam_lr = 0.03

    def __init__(self, bias: bool = True, n_outputs: int | None = None) -> None:
        super().__init__(n_outputs)
        self.bias = bias

    def make_body(self, blueprint: dict[str, Any]) -> int:
        return math.prod(blueprint["shape"])

    def features(self, x: Tensor) -> Tensor:
        return self._floats(x).reshape(len(x), -1)

    def _has_bias(self) -> bool:
        return self.bias


class MLP(SelfSizing):
    """Fully connected layers with ReLU between them.

    Parameters
    ----------
    hidden : int or sequence of int, default=(100,)
        The width of each hidden layer.
    dropout : float, default=0
    n_outputs : int, optional
        Only for use outside the estimators, which set it themselves.
    """

    def __init__(
        self, hidden: int | Sequence[int] = (100,), dropout: float = 0, n_outputs: int | None = None
    ) -> None:
        super().__init__(n_outputs)
        self.hidden = list(hidden) if isinstance(hidden, Sequence) else [hidden]
        self.dropout = dropout

    def make_body(self, blueprint: dict[str, Any]) -> int:
        self.body, width = nn.Sequential(), math.prod(blueprint["shape"])
        for size in self.hidden:
            self.body.extend([nn.Linear(width, size), nn.ReLU(), nn.Dropout(self.dropout)])
            width = size
        return width

    def features(self, x: Tensor) -> Tensor:
        return self.body(self._floats(x).reshape(len(x), -1))
