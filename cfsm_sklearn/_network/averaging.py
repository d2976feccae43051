"""What ``solver="auto"`` does to the weights between steps. See ``docs/network-method.md``."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from cfsm_sklearn import _tensors

#: Both passes over the weights are made once in this many steps, or more often in a short average.
PERIOD = 8
#: The step count of an average that is not to be hurried, since its weights are good already.
SETTLED = 10**9


class Average:
    """A moving average of some tensors, which predicts in their place between calls.

    The optimizer's own iterate is kept as its offset from the average.
    """

    def __init__(
        self, tensors: dict[str, Tensor], offsets: dict[str, Tensor], n_steps: int
    ) -> None:
        """``tensors`` hold the average, over ``n_steps`` so far, and are moved to the iterate."""
        self._names, self._iterate = list(tensors), [one.detach() for one in tensors.values()]
        self._average = [one.clone() for one in self._iterate]
        self.n_steps, self._pending = n_steps, 0
        #: About how many steps it looks back.
        self.horizon = 1.0
        for name, tensor in zip(self._names, self._iterate, strict=True):
            if name in offsets:
                tensor.add_(offsets[name].to(tensor.device))

    def after_step(self) -> None:
        self._pending += 1
        if self._pending >= min(PERIOD, self.horizon / PERIOD):
            self._update()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average in the tensors' place for a while."""
        if self._pending:
            self._update()
        iterate = [one.clone() for one in self._iterate]
        _tensors.assign(self._iterate, self._average)
        yield
        _tensors.assign(self._iterate, iterate)

    def finish(self) -> dict[str, Tensor]:
        """Put the average in the tensors' place, and return the offsets."""
        if self._pending:
            self._update()
        offsets = torch._foreach_sub(self._iterate, self._average)
        _tensors.assign(self._iterate, self._average)
        return dict(zip(self._names, offsets, strict=True))

    def _update(self) -> None:
        # A young average looks back over a third of its steps, so that it soon forgets its start.
        share = self._pending / min(self.horizon, self.n_steps / 3 + self._pending)
        torch._foreach_lerp_(self._average, self._iterate, min(share, 1.0))
        self.n_steps, self._pending = self.n_steps + self._pending, 0


class Damping:
    """Gives batch norm a momentum from outside the step, since a CUDA graph would freeze it.

    The layers step with ``MOMENTUM``, and a share of each step's change is kept.
    """

    MOMENTUM = 0.5

    def __init__(self, layers: list[Any], momentum: float) -> None:
        self._running = [one for layer in layers for one in (layer.running_mean, layer.running_var)]
        self._damped, self._share = [one.clone() for one in self._running], momentum / self.MOMENTUM

    def after_step(self) -> None:
        torch._foreach_lerp_(self._damped, self._running, self._share)
        _tensors.assign(self._running, self._damped)


class Decay:
    """Decoupled weight decay: a step of size ``lr`` multiplies by ``exp(-rate * lr)``."""

    def __init__(self, weights: list[Tensor], rate: float) -> None:
        self._weights, self._rate = weights, rate
        self._lrs: list[float] = []

    def after_step(self, lr: float) -> None:
        self._lrs.append(lr)
        if len(self._lrs) == PERIOD:
            self.finish()

    def finish(self) -> None:
        weights = [one.detach() for one in self._weights if one.requires_grad]
        if weights and self._lrs:
            torch._foreach_mul_(weights, math.exp(-self._rate * sum(self._lrs)))
        self._lrs = []
