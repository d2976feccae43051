"""The objective as the anchor sees it, at the cost of the sample rather than of all the rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.curvature import Hessian
from cfsm_sklearn._linear.curved.anchor import Anchor
from cfsm_sklearn._linear.curved.geometry import Geometry
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._paper.objective import row_weights
from cfsm_sklearn._typing import Array

#: How far a sampled row's scores may move from the anchor's, with and without the exact Hessian.
#: A row that was certain to be sampled is less like the others, and may move twice as far.
MAX_REACH = {True: 1.5, False: 4.0}


class Point(NamedTuple):
    """Weights, and the sampled rows' state there."""

    w: Array
    scores: Array
    residual: Array
    local: Array


class Surrogate:
    """Its gradient is ``G + H (w - z) + sampled remainder + penalty``: unbiased for ``grad g``.

    Without the Hessian ``H`` that is the paper's estimator, on one sample for the whole stage.
    With no ``G`` either, it is ``g`` itself.
    """

    def __init__(self, objective: LinearObjective, anchor: Anchor, geometry: Geometry) -> None:
        self.objective, self.anchor = objective, anchor
        self.loss, self.design = objective.loss, anchor.terms.design
        self.curvature = geometry.curvature
        self.target = self.loss.targets(anchor.terms.y)
        scale = 1 / (anchor.readings.chance * objective.total_weight)
        #: Each sampled row's weight in ``g``, and in the sums that it is subtracted from.
        self.weight = scale * objective.weights(anchor.terms)
        self._summed = (
            scale * anchor.readings.share * row_weights(anchor.terms, anchor.class_weight)
        )
        #: What each row's squared remainder counts for in the sampling error. Without the Hessian
        #: the weights are fitted to the sample, whose remainders are then about half the others'.
        self._doubt = (1 if geometry.exact else 2) * (1 - anchor.readings.chance)
        self._leverage = anchor.readings.leverage
        self._hessian = None
        if isinstance(self.curvature, Hessian) and geometry.exact and anchor.gradient is not None:
            self._hessian = self.curvature
            # A second-order remainder can lie in a few rows that the sample missed. Rows that are
            # certain add no error themselves, but a large remainder in one warns of others like it.
            unsampled = 1 - self.design.size / objective.size
            self._doubt = np.maximum(self._doubt, 0.3 * unsampled * (anchor.readings.share == 1))

    def at(self, w: Array, scores: Array | None = None) -> Point:
        if scores is None:
            known = w is self.anchor.point
            scores = self.anchor.readings.scores if known else self.design.scores(w)
        return Point(w, scores, *self.loss.derivatives(scores, self.target))

    def gradient(self, point: Point) -> tuple[Array, float]:
        """The gradient, and the gap that its sampling error is expected to leave."""
        objective, anchor, readings = self.objective, self.anchor, self.anchor.readings
        objective.count(self.design.size)
        remainder, gradient = self.weight * point.residual, objective.ridge * point.w
        if anchor.gradient is None:
            return gradient + self.design.pull(remainder), 0.0
        summed, expected = anchor.gradient, readings.residual
        if self._hessian is not None:
            summed = summed + self._hessian.product(point.w - anchor.point)
            expected = expected + self.loss.bend(readings.local, point.scores - readings.scores)
        remainder -= self._summed * expected
        gradient += summed / objective.total_weight + self.design.pull(remainder)
        if self.loss.coupled:
            sizes = np.einsum("pkn,kn->pn", readings.probed, remainder) ** 2
        else:
            sizes = self._leverage * (remainder**2).sum(axis=0, keepdims=True)
        return gradient, 0.5 * float((sizes @ self._doubt).sum()) / len(sizes)

    def product(self, point: Point, direction: Array) -> tuple[Array, Array]:
        """The Hessian at ``point`` times ``direction``, and the scores of ``direction``."""
        objective = self.objective
        objective.count(self.design.size)
        delta = self.design.scores(direction)
        bent, product = (
            self.weight * self.loss.bend(point.local, delta),
            objective.ridge * direction,
        )
        if self._hessian is not None:
            bent -= self._summed * self.loss.bend(self.anchor.readings.local, delta)
            product += self._hessian.product(direction) / objective.total_weight
        return product + self.design.pull(bent), delta

    @property
    def is_sampled(self) -> bool:
        return self.design.size < self.objective.size

    @property
    def has_own_hessian(self) -> bool:
        """Whether ``curvature`` is this model's Hessian at the anchor, with no giant left out."""
        return self._hessian is not None and bool((self.anchor.readings.share == 1).all())

    def strayed(self, point: Point) -> tuple[float, bool]:
        """How far scores have moved, and whether a well-fitted, unsampled row may now be wrong."""
        readings = self.anchor.readings
        reach = self.loss.reach(point.scores - readings.scores) * (readings.share == 1)
        limit = MAX_REACH[self._hessian is not None] * np.where(readings.chance < 1, 1, 2)
        return float(reach.max(initial=0)), bool((reach > limit).any())

    def is_blocked(self, point: Point, delta: Array) -> bool:
        """Whether a step leaned on curvature that the step itself changes.

        One well-fitted row of high leverage can make Newton's step tiny while the gap is large.
        """
        bend = self.loss.unsettled(point.local, delta)
        return bool(bend.any() and self.weight @ (bend * self._leverage) > 0.25)
