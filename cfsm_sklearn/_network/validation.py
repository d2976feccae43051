"""``early_stopping``: set some rows aside, and keep the weights that do best on them."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfsm_sklearn import _tensors
from cfsm_sklearn._model import Problem
from cfsm_sklearn._network.net import PREDICTION_BATCH
from cfsm_sklearn._paper.stage import Stage
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array

if TYPE_CHECKING:
    from cfsm_sklearn._network.objective import NetworkObjective

#: Training stops after this many passes with no new best.
PATIENCE = 10
_GOLDEN = (math.sqrt(5) - 1) / 2


class HeldOut(NamedTuple):
    """The rows of these ranks, among all that are held."""

    rows: Rows
    ranks: Array


def is_held_out(serials: Array, fraction: float) -> Array:
    """Choose by the order of arrival alone, so that no row ever changes sides.

    Multiples of the golden ratio spread evenly, so each run of one class gives its share.
    """
    return serials * _GOLDEN % 1 > 1 - fraction


def set_aside(
    problem: Problem, stage: Stage, fraction: float
) -> tuple[Problem, Stage, HeldOut | None]:
    """Take the validation rows out of a call, unless it would then have no others."""
    rows, change = problem.rows, stage.change
    serials = rows.values("serial")
    ranks = np.flatnonzero(is_held_out(serials, fraction))
    if not 0 < len(ranks) < rows.size:
        return problem, stage, None
    kept = rows.without(rows.slots_of(serials[ranks]))
    statistics = TargetStatistics.of(kept, problem.targets.n_codes)
    if change is not None and change.added is not None:
        added = change.added.select(np.flatnonzero(~is_held_out(change.added.serial, fraction)))
        stage = replace(stage, change=change._replace(added=added if added.size else None))
    return problem._replace(rows=kept, statistics=statistics), stage, HeldOut(rows, ranks)


class Validation:
    """Scores the weights that would predict, during one call."""

    def __init__(self, objective: NetworkObjective, held_out: HeldOut, selects: bool) -> None:
        """Unless it ``selects``, it only reports the loss, and neither stops nor goes back."""
        self._objective, self._held_out, self._selects = objective, held_out, selects
        #: In a partial call, which is one epoch, the number of steps between checks.
        self.period: int | None = None
        self._best: dict[str, Tensor] = {}
        self._least, self._n_worse, self._n_steps = math.inf, 0, 0

    def after_step(self) -> None:
        self._n_steps += 1
        if self._n_steps == self.period:
            self.check()

    def check(self, ends_epoch: bool = False) -> None:
        objective, self._n_steps = self._objective, 0
        with objective.average.applied() if objective.average else nullcontext():
            loss = self._score(ends_epoch)
            if loss is not None and ends_epoch:
                history = objective.net.history
                earlier = (epoch.get("valid_loss", math.inf) for epoch in history)
                history.record("valid_loss_best", loss < min(earlier))
                history.record("valid_loss", loss)
            if loss is None or not self._selects:
                return
            self._n_worse += 1
            if loss <= self._least:
                self._least, self._n_worse = loss, 0
                self._best = {name: one.detach().clone() for name, one in self._state().items()}
        if self._n_worse >= PATIENCE:
            objective.stepper.hooks.stopped = True

    @torch.no_grad()
    def restore_best(self) -> bool:
        """Go back to the best weights, and say whether those were not the last."""
        if not self._n_worse:
            return False
        for name, tensor in self._state().items():
            if name in self._best and self._best[name].shape == tensor.shape:
                tensor.copy_(self._best[name])
        return True

    def _state(self) -> dict[str, Tensor]:
        net, trained = self._objective.net, set(self._objective.parameters)
        weights: dict[str, Tensor] = {k: p for k, p in net.learnable().items() if p in trained}
        return weights | dict(net.module_.named_buffers())

    @torch.no_grad()
    def _score(self, notifies: bool) -> float | None:
        """Return the weighted mean loss, or None if no row has weight and a class that trains."""
        objective, (rows, ranks) = self._objective, self._held_out
        step, total, total_weight = objective.stepper, 0.0, 0.0
        for part in objective.net.modules():
            part.eval()
        for batch in rows.take_each(_tensors.chunks(ranks, PREDICTION_BATCH)):
            counts = objective.weights(batch) > 0
            if batch.y.ndim == 1:
                counts &= objective.statistics.weighted_count[batch.y] > 0
            if not counts.any():
                continue
            batch = batch.select(np.flatnonzero(counts))
            inputs, weight = objective.inputs_of(batch), objective.weights(batch)
            scores = objective.net.infer(inputs.x)
            summed = float(_tensors.to_numpy(step.losses(scores, inputs.target)) @ weight)
            total, total_weight = total + summed, total_weight + float(weight.sum())
            if notifies and step.hooks.active:
                step.hooks.batch_validated(step.shown(inputs), summed / weight.sum(), scores)
        for part in objective.net.modules():
            part.train()
        return total / total_weight if total_weight else None
