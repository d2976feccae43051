"""The anchor: exact sums over all the rows at one point, and a sample for what the sums miss."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._objectives.base import row_weights
from cfsm_sklearn._objectives.linear.curvature import Hessian, hessian_sum
from cfsm_sklearn._objectives.linear.objective import LinearObjective, Terms
from cfsm_sklearn._rows import Change
from cfsm_sklearn._solvers.curved.geometry import Geometry, inclusion, threshold_for
from cfsm_sklearn._typing import Array

MIN_SAMPLE = 768
#: Sampled rows for each dimension that the rows pin down, with and without the exact Hessian.
OVERSAMPLING = {True: 4.0, False: 3.0}
#: A row's least chance, as a multiple of the curvature that it supplies. This keeps the rows that
#: might come to matter from crowding out those that do.
AT_LEAST = {True: 6.0, False: 1.0}
#: How far a new row may move its own score and still be left to chance.
HARD_PULL = {True: 0.1, False: 0.02}
N_PROBES = 16


class Readings(NamedTuple):
    """What is known of some rows at the anchor. Rows lie along the last axis."""

    scores: Array
    residual: Array
    local: Array
    share: Array
    #: Scores under the anchor's ``probes``. Their mean square is the row's leverage.
    probed: Array
    #: The chance that the row had of being sampled.
    chance: Array

    def select(self, keep: Array) -> Readings:
        return Readings(*(field.compress(keep, axis=-1) for field in self))

    def joined(self, other: Readings) -> Readings:
        return Readings(*(np.concatenate(pair, axis=-1) for pair in zip(self, other, strict=True)))

    def leverage(self) -> Array:
        return np.einsum("pkn,pkn->n", self.probed, self.probed) / math.prod(self.probed.shape[:2])


@dataclass(frozen=True)
class Anchor:
    point: Array
    #: The sum of the rows' gradients at ``point``, each times its share. None if nothing is
    #: sampled because most rows would be: ``terms`` is then every row, and lasts for one call.
    gradient: Array | None
    #: The class weights in the sums. Later drift, as under "balanced", is left to the sample.
    class_weight: Array | None
    terms: Terms
    readings: Readings
    #: Random weights whose covariance is the inverse curvature.
    probes: Array
    threshold: float
    #: Scales the sample's size.
    effort: float
    max_sample: int
    n_changed: int = 0


def place(
    objective: LinearObjective,
    w: Array,
    scores: Array,
    geometry: Geometry | None,
    rng: np.random.Generator,
    effort: float,
) -> tuple[Anchor, Geometry]:
    """An anchor at ``w``, where the rows have ``scores``."""
    terms, loss, size = objective.everything, objective.loss, objective.rows.size
    residual, local = loss.derivatives(scores, loss.targets(terms.y))
    if geometry is None or geometry.exact:
        geometry = Geometry.of(objective, local, rng)
    # Outputs that share one Hessian have the same leverage, so one of them stands for all.
    outputs = len(w) if loss.coupled else 1
    count = math.ceil(N_PROBES / outputs**0.5 if geometry.exact else N_PROBES / (2 * outputs))
    probes = geometry.curvature.draw(rng.standard_normal((count, outputs, w.shape[1])))
    share = geometry.share(terms.design)
    readings = Readings(scores, residual, local, share, _probed(terms, probes), np.ones(size))
    objective.count(size)

    weight = objective.weights(terms)
    importance = _importance(objective, readings, weight, geometry.exact)
    held = _curvature_held(objective, readings, weight)
    wanted = effort * max(MIN_SAMPLE, OVERSAMPLING[geometry.exact] * held.sum())
    if wanted == np.inf or (not geometry.exact and wanted > 0.7 * size):
        return Anchor(w, None, None, terms, readings, probes, 0.0, effort, size), geometry

    threshold = threshold_for(importance, wanted)
    gradient = terms.design.pull(residual * (weight * share))
    chance = np.maximum(inclusion(importance, threshold), effort * AT_LEAST[geometry.exact] * held)
    sample, readings = _draw(
        terms, readings, chance * _needs_sample(objective, geometry), weight, rng
    )
    max_sample = 2 * max(int(wanted), sample.design.size)
    sample = sample._replace(design=sample.design.detached())
    anchor = Anchor(
        w, gradient, objective.class_weight, sample, readings, probes, threshold, effort, max_sample
    )
    return anchor, geometry


def follow(
    objective: LinearObjective,
    anchor: Anchor | None,
    geometry: Geometry,
    change: Change,
    rng: np.random.Generator,
) -> tuple[Anchor | None, Geometry | None]:
    """Bring the sums and the sample up to date from the changed rows alone.

    Whatever would no longer be reliable comes back as None.
    """
    changed = []
    for batch, sign in change.signed():
        terms = objective.terms(batch)
        share = geometry.share(terms.design)
        geometry = geometry.following(terms, sign * share * objective.weights(terms))
        changed.append((terms, share, sign))
    if geometry.has_drifted(objective):
        return None, None
    if anchor is None or _reweighted(objective, anchor):
        return None, geometry

    loss, curvature = objective.loss, geometry.curvature
    gradient, sample, sampled = anchor.gradient, anchor.terms, anchor.readings
    sums = curvature.sums if isinstance(curvature, Hessian) and geometry.exact else None
    for terms, share, sign in changed:
        scores = terms.design.scores(anchor.point)
        residual, local = loss.derivatives(scores, loss.targets(terms.y))
        weight = row_weights(terms, anchor.class_weight)
        gradient = gradient + sign * terms.design.pull(residual * (weight * share))
        objective.count(terms.design.size)
        if sums is not None:
            part = hessian_sum(terms.design, loss, local, weight * share, curvature.centre)
            sums = sums + part if sign > 0 else sums - part
            objective.count(terms.design.size)
        if sign > 0:
            probed = _probed(terms, anchor.probes)
            readings = Readings(scores, residual, local, share, probed, np.ones(len(share)))
            chance = _chance_on_arrival(objective, anchor, geometry, readings, weight)
            drawn, readings = _draw(terms, readings, chance, weight, rng)
            if drawn.design.size:
                sample, sampled = sample.joined(drawn), sampled.joined(readings)
        else:
            keep = ~np.isin(sample.serial, terms.serial, assume_unique=True)
            if not keep.all():
                sample, sampled = sample.select(keep), sampled.select(keep)

    if sums is not None:
        hessian = Hessian(sums, curvature.centre, objective.ridge, objective.total_weight)
        if not hessian.accurate:
            return None, None
        geometry = replace(geometry, curvature=hessian)
    if sample.design.size > anchor.max_sample:
        return None, geometry
    n_changed = anchor.n_changed + change.size
    return (
        replace(anchor, gradient=gradient, terms=sample, readings=sampled, n_changed=n_changed),
        geometry,
    )


def _reweighted(objective: LinearObjective, anchor: Anchor) -> bool:
    """Whether the class weights have moved too far from those that the sample was drawn under."""
    then, now = anchor.class_weight, objective.class_weight
    if then is None or now is None or len(then) != len(now):
        return then is not now
    return bool((np.abs(now - then) > 0.1 * then).any())


def _probed(terms: Terms, probes: Array) -> Array:
    scores = terms.design.scores(probes.reshape(-1, probes.shape[-1]))
    return scores.reshape(*probes.shape[:2], -1)


def _needs_sample(objective: LinearObjective, geometry: Geometry) -> bool:
    """Least squares has no remainder beyond its Hessian."""
    return not (objective.loss.quadratic and geometry.exact)


def _curvature_held(objective: LinearObjective, readings: Readings, weight: Array) -> Array:
    """How many directions' worth of the curvature each row supplies, up to 1."""
    bent = (readings.probed * objective.loss.bend(readings.local, readings.probed)).sum(axis=1)
    return np.minimum(weight * bent.mean(axis=0) / objective.total_weight, 1)


def _chance_on_arrival(
    objective: LinearObjective,
    anchor: Anchor,
    geometry: Geometry,
    readings: Readings,
    weight: Array,
) -> Array:
    if not _needs_sample(objective, geometry):
        return 0 * weight
    chance = np.maximum(
        inclusion(_importance(objective, readings, weight, geometry.exact), anchor.threshold),
        anchor.effort * AT_LEAST[geometry.exact] * _curvature_held(objective, readings, weight),
    )
    # A new row that pulls hard must also be there to say when it has pulled enough.
    pull = weight * np.abs(readings.residual).sum(axis=0) * readings.leverage()
    return np.where(
        pull > HARD_PULL[geometry.exact] * objective.total_weight * objective.unit**0.5, 1, chance
    )


def _importance(
    objective: LinearObjective, readings: Readings, weight: Array, exact: bool
) -> Array:
    """How large an error each row is likely to leave in the sums once the weights move."""
    leverage = readings.leverage()
    if objective.loss.quadratic:
        return weight * leverage
    # A row with no curvature now may gain some, so none is left without a chance.
    bend = objective.loss.diagonal(readings.local).sum(axis=0)
    bend += 0.05 * np.abs(readings.residual).sum(axis=0) + 0.002
    if not exact:
        return weight * bend * leverage
    # The remainder is then of second order, and grows exponentially with a large move.
    move = np.sqrt(leverage / objective.rows.size)
    return weight * bend * leverage**1.5 * np.exp(2 * np.minimum(move, 2))


def _draw(
    terms: Terms, readings: Readings, chance: Array, weight: Array, rng: np.random.Generator
) -> tuple[Terms, Readings]:
    """Each row on its own chance, so that rows can join and leave without biasing the sample."""
    chance = np.where((readings.share < 1) & (weight > 0), 1, np.minimum(chance, 1))
    keep = rng.random(len(chance)) < chance
    return terms.select(keep), readings._replace(chance=chance).select(keep)
