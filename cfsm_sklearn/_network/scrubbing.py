"""The objective of a scrub, in which removed rows take part with negative weights."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfsm_sklearn import _tensors
from cfsm_sklearn._network.losses import row_losses
from cfsm_sklearn._network.objective import NetworkObjective, Prepared
from cfsm_sklearn._rows import Batch
from cfsm_sklearn._typing import Array

STATISTICS_BATCH = 128


class ScrubObjective(NetworkObjective):
    """A removed row is climbed only up to the loss of a model that knows nothing."""

    def __init__(self, *args: Any, first: dict[str, Tensor], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._first = first
        #: Each batch's losses, as shares of that ceiling.
        self._relative: list[Tensor] = []

    def sensitivity(self, batches: Iterable[Batch]) -> Tensor:
        """For each weight, the rows' weighted mean squared derivative of the scores.

        Each row's scores get random factors, so that on average the rows' cross terms cancel.
        """
        total, n_rows = torch.zeros_like(self.current), 0
        for batch in batches:
            prepared, n_rows = self._prepare(batch), n_rows + batch.size
            with self._statistics(update=False, n_rows=1):  # so that rows don't interact
                scores = self.net.infer(prepared.x)
            factors = torch.randn_like(scores) * prepared.weight.sqrt()[:, None]
            total += self._backward((scores * factors).sum()).square_()
        self.count(n_rows)
        return total / n_rows

    def rewind(self, kept: Tensor) -> Tensor:
        """Move each weight back, until this share is left of its way from where it began."""
        names = {parameter: name for name, parameter in self.net.module_.named_parameters()}
        with torch.no_grad():
            for parameter, share in self._shaped(kept.nan_to_num(1)):
                first = self._first.get(names[parameter], parameter)
                parameter.lerp_(first.to(parameter), 1 - share)
        self.current = self._flat(self.parameters)
        return self.current

    def can_climb(self, removed: Batch) -> Array:
        """Rows of a class that has left have no output to be wrong about."""
        weighs = self.weights(removed) > 0
        return (
            weighs
            if removed.y.ndim == 2
            else weighs & (self.statistics.weighted_count[removed.y] > 0)
        )

    def misfits(self, batch_size: int) -> Array:
        """From 0 to 1, for the first rows of each batch since this was last asked."""
        losses = _tensors.to_numpy(torch.cat([part[:batch_size] for part in self._relative]))
        self._relative.clear()
        return 1 - np.exp(-math.log(10) * np.nan_to_num(losses, nan=1).clip(0, 10))

    @property
    def has_statistics(self) -> bool:
        return any(layer.training for layer in self._norms)

    @torch.no_grad()
    def recount_statistics(self, ranks: Array) -> None:
        """Replace batch norm's running statistics by those of these rows."""
        if len(ranks) < 2:
            return
        # A layer that its module keeps in evaluation mode has never counted these rows.
        own = [(layer, layer.momentum) for layer in self._norms if layer.training]
        module = self.net.module_.eval()
        for layer, _ in own:
            layer.train().momentum = None
            layer.reset_running_stats()
        for batch in self.rows.take_each(self._split(ranks, STATISTICS_BATCH)):
            self.net.infer(self._prepare(batch).x)
        self.count(len(ranks))
        for layer, momentum in own:
            layer.momentum = momentum
        module.train()

    def _weighted_sum(self, losses: Tensor, scores: Tensor, prepared: Prepared) -> Tensor:
        blank = torch.zeros_like(scores)
        if self.output_of is None:
            blank += self._target_mean
        ceiling = row_losses(self.net.criterion_, blank, prepared.target).mean()
        self._relative.append(losses.detach() / ceiling)
        capped = torch.where(prepared.weight < 0, losses.clamp(max=ceiling), losses)
        return super()._weighted_sum(capped, scores, prepared)

    @cached_property
    def _target_mean(self) -> Tensor:
        return _tensors.to_device(self.statistics.target_mean, self.net.device, self._dtype)
