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

    Examples
    --------
    >>> import torch
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.modules import Linear
    >>> model = CSVRGRegressor(Linear, criterion=torch.nn.HuberLoss)
    >>> model.fit([[0], [1], [2]], [0, 2, 4]).coef_.round(1).tolist()
    [2.0]
    """

    _adam_lr = 0.03

    def __init__(self, bias: bool = True, n_outputs: int | None = None) -> None:
        super().__init__(n_outputs)
        self.bias = bias

    def _make_body(self, blueprint: dict[str, Any]) -> int:
        return math.prod(blueprint["shape"])

    def _features(self, x: Tensor) -> Tensor:
        return self._floats(x).reshape(len(x), -1)

    def _has_bias(self) -> bool:
        return self.bias


class MLP(SelfSizing):
    """Fully connected layers with ReLU between them.

    In an estimator, it standardises a table's columns by the rows held, whatever their units.

    Parameters
    ----------
    hidden : int or sequence of int, default=(100,)
        The width of each hidden layer.
    dropout : float, default=0
    n_outputs : int, optional
        Only for use outside the estimators, which set it themselves.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGClassifier
    >>> from cfsm_sklearn.modules import MLP
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> CSVRGClassifier(MLP, module__hidden=64, random_state=0).fit(X, y).score(X, y)
    1.0
    """

    def __init__(
        self, hidden: int | Sequence[int] = (100,), dropout: float = 0, n_outputs: int | None = None
    ) -> None:
        super().__init__(n_outputs)
        self.hidden = list(hidden) if isinstance(hidden, Sequence) else [hidden]
        self.dropout = dropout

    def _make_body(self, blueprint: dict[str, Any]) -> int:
        self.body, width = nn.Sequential(), math.prod(blueprint["shape"])
        for size in self.hidden:
            self.body.extend([nn.Linear(width, size), nn.ReLU(), nn.Dropout(self.dropout)])
            width = size
        return width

    def _list_restarting_weights(self) -> list[str]:
        return [name for name, _ in self.body.named_parameters("body")]

    def _features(self, x: Tensor) -> Tensor:
        x = self._floats(x).reshape(len(x), -1)
        if (factor := self._buffers.get("feature_factor")) is not None:
            x = (x - self._buffers["feature_shift"]) * factor  # type: ignore[operator]
        return self.body(x)
