"""The linear model's objective."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._objectives.base import Objective
from cfsm_sklearn._objectives.linear.design import Design
from cfsm_sklearn._objectives.linear.losses import Loss
from cfsm_sklearn._objectives.tally import Tally
from cfsm_sklearn._rows import Batch, Rows
from cfsm_sklearn._typing import Array, Table


class Terms(NamedTuple):
    """Some terms of the sum, ready to evaluate."""

    design: Design
    y: Array
    #: The sample weight, without the class weight.
    weight: Array
    serial: Array

    def select(self, keep: Array) -> Terms:
        return Terms(self.design.select(keep), self.y[keep], self.weight[keep], self.serial[keep])

    def joined(self, other: Terms) -> Terms:
        rest = (np.concatenate(pair) for pair in zip(self[1:], other[1:], strict=True))
        return Terms(self.design.joined(other.design), *rest)


class LinearObjective(Objective):
    def __init__(
        self,
        rows: Rows,
        tally: Tally,
        class_weight: Array | None,
        alpha: float,
        *,
        loss: Loss,
        used: Array,
        intercept: bool,
    ) -> None:
        super().__init__(rows, tally, class_weight, alpha)
        self.loss = loss
        #: Whether any row of positive weight has each feature.
        self.used = used
        self.n_features = len(used)
        self.intercept = intercept
        #: The penalty's curvature in each column of the weights.
        self.ridge = np.full(self.n_features + intercept, alpha)
        self.ridge[self.n_features :] = 0
        #: The gap is measured in multiples of this.
        self.unit = tally.target_variance if loss.quadratic else 1.0

    def design(self, blocks: Iterable[Table]) -> Design:
        return Design(blocks, self.n_features, self.intercept)

    def terms(self, batch: Batch) -> Terms:
        return Terms(self.design([batch.x]), *batch[1:])

    @cached_property
    def everything(self) -> Terms:
        """All the rows held. These may be views of the store, and must not outlive the call."""
        x, *rest = zip(*self.rows.blocks(), strict=True)
        return Terms(self.design(x), *map(np.concatenate, rest))

    def gradient(self, w: Array, batch: Batch) -> Array:
        design = self.design([batch.x])
        residual, _ = self.loss.derivatives(design.scores(w), self.loss.targets(batch.y))
        self.count(batch.size)
        return design.pull(residual * self.weights(batch))

    def penalty_gradient(self, w: Array) -> Array:
        return self.ridge * w

    def without_unused(self, w: Array) -> Array:
        """``w`` with 0 for each feature that no row has, which can only lower ``g``."""
        if self.used.all():
            return w
        w = w.copy()
        w[:, : self.n_features] *= self.used
        return w + 0.0  # no negative zeros

    def value(self, w: Array, scores: Array) -> float:
        """``g(w)``, given the scores of ``everything``."""
        losses = self.loss.value(scores, self.loss.targets(self.everything.y))
        data = losses @ self.weights(self.everything) / self.total_weight
        return float(data + 0.5 * np.vdot(w, self.ridge * w))

    def baseline(self) -> tuple[Array, float]:
        """Weights that ignore the features, and ``g`` there."""
        w = np.zeros((self.loss.n_outputs, len(self.ridge)))
        if not self.loss.quadratic:
            return w, float(np.log(max(len(w), 2)))
        mean = self.tally.target_mean
        if self.intercept:
            w[:, -1] = mean
            return w, self.unit / 2
        return w, float(self.unit + mean @ mean) / 2

    def default_lr(self, batch_size: int) -> float:
        terms = self.everything
        smoothness = self.loss.smoothness * (terms.design.squared_norms() + self.intercept)
        return safe_lr(smoothness, self.weights(terms) / self.total_weight, batch_size, self.alpha)

    def norm(self, vector: Array) -> float:
        return float(np.linalg.norm(vector))


def safe_lr(smoothness: Array, share: Array, batch_size: int, alpha: float) -> float:
    """The inverse of a bound on a batch's expected smoothness, given each row's own."""
    each = smoothness * share
    bound = each.sum() + len(each) * each.max() / batch_size + alpha
    return 1 / float(bound) if bound else 1.0
