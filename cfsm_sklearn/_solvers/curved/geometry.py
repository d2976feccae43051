"""The curvature that the solver steps by, and the signs that it has gone out of date."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from cfsm_sklearn._objectives.linear.curvature import (
    MAX_HESSIAN,
    MAX_ROTATION,
    Curvature,
    Factored,
    Hessian,
    has_small_hessian,
    hessian_sum,
)
from cfsm_sklearn._objectives.linear.design import Design
from cfsm_sklearn._objectives.linear.objective import LinearObjective, Terms
from cfsm_sklearn._typing import Array

#: A row is a giant if its squared distance from the median is this many times a typical row's.
GIANT = 1e4
#: The curvature is rebuilt when a feature's spread has grown or shrunk by this factor.
MAX_DRIFT = 20.0
#: Rows that a rotation is estimated from.
ROTATION_ROWS = 3000


@dataclass(frozen=True)
class Geometry:
    curvature: Curvature
    #: Whether ``curvature`` is the Hessian at the anchor, fit to stand in for the rows themselves.
    exact: bool
    median: Array
    giant_distance: float
    #: The weighted sum of each feature's squared distance from the centre, over the rows now held.
    spread: Array
    #: What ``_scales`` gave when this was built.
    scales: Array
    #: What building this cost, and how much solving it has served since, in one-row gradients.
    cost: float
    work: int = 0
    n_changed: int = 0
    #: The most by which ``curvature`` has been seen to understate a gap.
    stretch: float = 1.0
    remembers_removed: bool = False

    @classmethod
    def of(cls, objective: LinearObjective, local: Array, rng: np.random.Generator) -> Geometry:
        """Built on all the rows, where their curvature is ``local``."""
        terms, loss = objective.everything, objective.loss
        design, size = terms.design, objective.rows.size
        weight = objective.weights(terms)
        median, giant_distance = _typical(objective, weight)
        weight = weight * _share(design, median, giant_distance)
        diagonal = loss.diagonal(local) * weight
        mass = diagonal.sum(axis=0)
        centre = np.zeros(design.n_features)
        if design.intercept and mass.sum() > 0:
            centre = design.pull(mass[None])[0, :-1] / mass.sum()

        curvature: Curvature
        width, total = len(objective.ridge), objective.total_weight
        if has_small_hessian(loss, width):
            sums = hessian_sum(design, loss, local, weight, centre)
            curvature = Hessian(sums, centre, objective.ridge, total)
            cost = 6.0 * size
        else:
            is_sparse = sparse.issparse(design.parts[0][0])
            rotate = design.n_features <= (MAX_HESSIAN if is_sparse else MAX_ROTATION)
            some, cost = design, 6.0 * size
            if rotate:
                chance = inclusion(mass, threshold_for(mass, ROTATION_ROWS))
                keep = rng.random(size) < chance
                some, diagonal = design.select(keep), diagonal[:, keep] / chance[keep]
                cost += (some.size + 5 * width) * width / (3 * loss.n_outputs)
            curvature = Factored.of(some, loss, diagonal / total, centre, objective.ridge, rotate)
        objective.count(size)
        spread = design.moments(weight[None], centre)[0]
        exact = isinstance(curvature, Hessian) and curvature.accurate
        scales = _scales(objective, spread)
        return cls(curvature, exact, median, giant_distance, spread, scales, cost)

    def share(self, design: Design) -> Array:
        """How much of each row goes into the running sums: all of it, unless it is a giant.

        A giant would drown the other rows in rounding error, and its curvature, which vanishes
        after the least step, would hide a large gap. What is left out is handled row by row.
        """
        return _share(design, self.median, self.giant_distance)

    def following(self, terms: Terms, weight: Array) -> Geometry:
        """Note rows that came (positive ``weight``) or went (negative)."""
        moments = terms.design.moments(weight[None], self.curvature.centre)[0]
        n_changed = self.n_changed + terms.design.size
        return replace(self, spread=self.spread + moments, n_changed=n_changed)

    def has_drifted(self, objective: LinearObjective) -> bool:
        now = _scales(objective, self.spread)
        return bool((now > MAX_DRIFT * self.scales).any() or (MAX_DRIFT * now < self.scales).any())

    @property
    def has_paid(self) -> bool:
        """Whether a rebuild would add only a fraction to the work done. A poor one goes sooner."""
        return self.work * max(self.stretch / 2, 1) >= 4 * self.cost

    def is_due(self, n_rows: int) -> bool:
        return self.has_paid and self.n_changed >= n_rows / 10


def threshold_for(importance: Array, size: float) -> float:
    """The importance from which rows are certain, if ``size`` rows are to be drawn in all."""
    positive = importance[importance > 0]
    if len(positive) <= size:
        return 0.0
    count = int(size)
    split = np.partition(positive, len(positive) - count)
    largest = np.sort(split[-count:])
    # The threshold if all rows above each of the largest were certain; the first that fits is it.
    candidates = (split[:-count].sum() + np.cumsum(largest)) / (size - np.arange(count)[::-1])
    return float(candidates[np.flatnonzero(candidates >= largest)[-1]])


def inclusion(importance: Array, threshold: float) -> Array:
    return np.minimum(importance / threshold, 1) if threshold else 1.0 * (importance > 0)


def _typical(objective: LinearObjective, weight: Array) -> tuple[Array, float]:
    """The median row, and the squared distance from it at which giants begin."""
    counted = np.flatnonzero(weight)
    design = objective.design([objective.rows.take(counted[:: len(counted) // 128 + 1]).x])
    median = design.median()
    distance = np.sort(_distance(design, median))
    distance = distance[distance > 1e-14 * (median @ median)]
    return median, GIANT * distance[int(0.75 * (len(distance) - 1))] if len(distance) else np.inf


def _distance(design: Design, median: Array) -> Array:
    line = np.append(-2 * median, [0.0] * design.intercept)[None]
    return np.asarray(design.squared_norms() + design.scores(line)[0] + median @ median)


def _share(design: Design, median: Array, giant_distance: float) -> Array:
    return np.asarray(1 / np.maximum(_distance(design, median) / giant_distance, 1))


def _scales(objective: LinearObjective, spread: Array) -> Array:
    """Sizes that the running sums and the sample rely on."""
    features = spread / objective.total_weight + objective.alpha / objective.loss.smoothness
    return np.append(features, [objective.total_weight, objective.unit])
