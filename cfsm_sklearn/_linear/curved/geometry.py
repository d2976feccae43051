"""The curvature that the solver steps by, and the signs that it has gone out of date."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from cfsm_sklearn._linear.curvature import (
    MAX_HESSIAN,
    MAX_ROTATION,
    Curvature,
    Factored,
    Hessian,
    has_small_hessian,
    hessian_sum,
)
from cfsm_sklearn._linear.curved.sampling import Lottery, lottery_seed
from cfsm_sklearn._linear.design import Design
from cfsm_sklearn._linear.objective import Found, LinearObjective, Terms
from cfsm_sklearn._rows import MemoryRows
from cfsm_sklearn._rows.base import evenly
from cfsm_sklearn._typing import Array

#: A row is a giant if its squared distance from the median is this many times a typical row's.
GIANT = 1e4
#: The curvature is rebuilt when a feature's spread has grown or shrunk by this factor.
MAX_DRIFT = 20.0
#: Rows that a rotation is estimated from.
ROTATION_ROWS = 3000
#: Rows that the median is estimated from.
TYPICAL_ROWS = 128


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
    #: Whether any of the rows is, or was, a giant.
    has_giants: bool
    work: int = 0
    n_changed: int = 0
    #: The most by which ``curvature`` has been seen to understate a gap.
    stretch: float = 1.0
    remembers_removed: bool = False

    @classmethod
    def of(cls, objective: LinearObjective, w: Array, rng: np.random.Generator) -> Geometry:
        """Built on all the rows, with their curvature at ``w``."""
        loss, size, ridge = objective.loss, objective.size, objective.ridge
        n_features, total = objective.n_features, objective.total_weight
        (median, giant_distance), has_giants = _typical(objective), True
        small = has_small_hessian(loss, len(ridge))
        rotate = n_features <= (MAX_HESSIAN if objective.rows.is_sparse else MAX_ROTATION)

        seed = lottery_seed(rng)

        def read(terms: Terms) -> tuple[Array, Array]:
            """The rows' curvature, and their weights in the sums."""
            weight = objective.weights(terms)
            if has_giants:
                weight = weight * _share(terms.design, median, giant_distance)
            return objective.derivatives(w, terms)[1], weight

        def masses(terms: Terms) -> Found:
            local, weight = read(terms)
            mass = loss.diagonal(local).sum(axis=0) * weight
            sums = [terms.design.pull(mass[None])[0], (weight < objective.weights(terms)).sum()]
            if rotate and not small:
                sums.append(Lottery(terms.serial, mass, 0 * mass, seed, ROTATION_ROWS))
            return Found(sums)

        centre, first = np.zeros(n_features), objective.sweep(masses)
        has_giants = bool(first.sums[1])
        if objective.intercept and first.sums[0][-1] > 0:
            centre = first.sums[0][:-1] / first.sums[0][-1]

        def second_moments(terms: Terms) -> Found:
            design, (local, weight) = terms.design, read(terms)
            if small:
                part = hessian_sum(design, loss, local, weight, centre)
                return Found([design.moments(weight[None], centre), part])
            lines = weight[None] if rotate else np.vstack([weight, loss.diagonal(local) * weight])
            return Found([design.moments(lines, centre)])

        moments, *sums = objective.sweep(second_moments).sums
        objective.count(size)
        curvature: Curvature
        spread, cost = moments[0], 6.0 * size
        if small:
            curvature = Hessian(sums[0], centre, ridge, total)
        elif rotate:
            serial, chance, _ = first.sums[2].drawn(ROTATION_ROWS)
            ranks = objective.rows.ranks_of(serial)
            local, weight = read(some := objective.terms(objective.rows.take(ranks)))
            weights = loss.diagonal(local) * (weight / (chance * total))
            curvature = Factored.rotated(some.design, loss, weights, centre, ridge)
            cost += (len(ranks) + 5 * len(ridge)) * len(ridge) / (3 * loss.n_outputs)
        else:
            curvature = Factored.diagonal(moments[1:] / total, loss, centre, ridge)
        exact = isinstance(curvature, Hessian) and curvature.accurate
        scales = _scales(objective, spread)
        return cls(curvature, exact, median, giant_distance, spread, scales, cost, has_giants)

    def moved(self, objective: LinearObjective, w: Array, rng: np.random.Generator) -> Geometry:
        """With the exact Hessian at ``w``. The rest is kept if the rows are much the same."""
        if self.remembers_removed or self.n_changed >= objective.size / 2:
            return self.of(objective, w, rng)
        centre = self.curvature.centre

        def block(terms: Terms) -> Found:
            local, weight = objective.derivatives(w, terms)[1], objective.weights(terms)
            weight = weight * self.held_share(terms.design)
            return Found([hessian_sum(terms.design, objective.loss, local, weight, centre)])

        (sums,), _ = objective.sweep(block)
        objective.count(objective.size)
        hessian = Hessian(sums, centre, objective.ridge, objective.total_weight)
        if not hessian.accurate:
            return self.of(objective, w, rng)
        return replace(self, curvature=hessian, work=0, stretch=1.0)

    def share(self, design: Design) -> Array:
        """How much of each row goes into the running sums: all of it, unless it is a giant.

        A giant would drown the other rows in rounding error, and its curvature, which vanishes
        after the least step, would hide a large gap. What is left out is handled row by row.
        """
        return _share(design, self.median, self.giant_distance)

    def held_share(self, design: Design) -> Array:
        """``share``, for rows that have been counted already."""
        return self.share(design) if self.has_giants else np.ones(design.size)

    def allows_single(self, objective: LinearObjective, tol: float) -> bool:
        """Whether float32's rounding, under the penalty's curvature alone, is far below ``tol``."""
        if self.exact or self.has_giants or objective.loss.quadratic or objective.rows.is_sparse:
            return False
        centre = self.curvature.centre
        squared_norm = self.spread.sum() / objective.total_weight + centre @ centre
        return bool(1e-12 * squared_norm < min(objective.alpha, 1) * tol)

    def has_drifted(self, objective: LinearObjective) -> bool:
        now = _scales(objective, self.spread)
        return bool(((now > MAX_DRIFT * self.scales) | (MAX_DRIFT * now < self.scales)).any())

    @property
    def has_paid(self) -> bool:
        """Whether a rebuild would add only a fraction to the work done. A poor one goes sooner."""
        return self.work * max(self.stretch / 2, 1) >= 4 * self.cost

    def is_due(self, n_rows: int) -> bool:
        return self.has_paid and self.n_changed >= n_rows / 10


def _typical(objective: LinearObjective) -> tuple[Array, float]:
    """The median row, and the squared distance from it at which giants begin."""
    rows = objective.rows

    def some(part: MemoryRows) -> Array:
        weight = part.values("weight")
        if objective.class_weight is not None:
            weight *= objective.class_weight[part.values("y")]
        share = math.ceil(TYPICAL_ROWS * part.size / objective.size)
        return part.values("serial")[evenly(np.flatnonzero(weight), share)]

    serials = evenly(rows.reduce(some, np.append, "labels"), TYPICAL_ROWS)
    design = objective.design([rows.take(rows.ranks_of(serials)).x])
    median = design.median()
    distance = np.sort(_distance(design, median))
    distance = distance[distance > 1e-14 * (median @ median)]
    return median, GIANT * distance[int(0.75 * (len(distance) - 1))] if len(distance) else np.inf


def _distance(design: Design, median: Array) -> Array:
    offset, norms = median @ median, design.squared_norms()
    return norms - 2 * design.times(median) + offset if offset else norms


def _share(design: Design, median: Array, giant_distance: float) -> Array:
    return np.asarray(1 / np.maximum(_distance(design, median) / giant_distance, 1))


def _scales(objective: LinearObjective, spread: Array) -> Array:
    """Sizes that the running sums and the sample rely on."""
    features = spread / objective.total_weight + objective.alpha / objective.loss.smoothness
    return np.concatenate([features, (objective.total_weight, objective.unit)])
