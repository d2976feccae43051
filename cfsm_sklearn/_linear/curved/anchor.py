"""The anchor: exact sums over all the rows at one point, and a sample for what the sums miss."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._linear.curved.geometry import Geometry
from cfsm_sklearn._linear.curved.sampling import Lottery, inclusion, lottery_seed
from cfsm_sklearn._linear.objective import Found, LinearObjective, Terms
from cfsm_sklearn._typing import Array

MIN_SAMPLE = 768
#: Without the Hessian, a sample of more than this share of the rows is no better than them all.
MAX_SAMPLE = 0.7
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
    #: Scores under the anchor's ``probes``, kept only if the outputs interact.
    probed: Array
    #: Their mean square, and their mean square under the row's Hessian.
    leverage: Array
    bent: Array
    #: The chance that the row had of being sampled.
    chance: Array

    def select(self, keep: Array) -> Readings:
        return Readings(*(field.compress(keep, axis=-1) for field in self))

    def joined(self, other: Readings) -> Readings:
        return Readings(*(np.concatenate(pair, axis=-1) for pair in zip(self, other, strict=True)))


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


def place(
    objective: LinearObjective,
    w: Array,
    geometry: Geometry | None,
    rng: np.random.Generator,
    effort: float,
    tol: float,
) -> tuple[Anchor, Geometry]:
    """An anchor at ``w``."""
    loss, size = objective.loss, objective.size
    if geometry is None:
        geometry = Geometry.of(objective, w, rng)
    elif geometry.exact:
        geometry = geometry.moved(objective, w, rng)
    exact, single = geometry.exact, geometry.allows_single(objective, tol)
    # Outputs that share one Hessian have the same leverage, so one of them stands for all.
    outputs = len(w) if loss.coupled else 1
    count = math.ceil(N_PROBES / outputs**0.5 if exact else N_PROBES / (2 * outputs))
    probes = geometry.curvature.draw(rng.standard_normal((count, outputs, w.shape[1])))
    objective.count(size)

    def read(terms: Terms) -> Readings:
        return read_rows(objective, terms, w, probes, geometry.held_share(terms.design))

    def whole() -> tuple[Anchor, Geometry]:
        terms = objective.everything(single)
        return Anchor(w, None, None, terms, read(terms), probes, 0.0, effort, size), geometry

    def survey(terms: Terms) -> Found:
        readings, weight = read(terms), objective.weights(terms)
        held = _curvature_held(objective, readings, weight)
        sums = [terms.design.pull(readings.residual * (weight * readings.share)), held.sum()]
        least = _least_chance(objective, readings, weight, effort * AT_LEAST[exact] * held, exact)
        importance = _importance(objective, readings, weight, exact)
        return Found([*sums, Lottery(terms.serial, importance, least, seed, limit)])

    if not exact and effort * MIN_SAMPLE > MAX_SAMPLE * size:
        return whole()
    # The rows cannot pin down more dimensions than there are, but the estimate of them can.
    seed, limit = (
        lottery_seed(rng),
        effort * max(MIN_SAMPLE, 4 * OVERSAMPLING[exact] * probes[0].size),
    )
    gradient, held, lottery = objective.sweep(survey).sums
    wanted = effort * max(MIN_SAMPLE, OVERSAMPLING[exact] * held)
    if not exact and wanted > MAX_SAMPLE * size:
        return whole()

    serial, chance, threshold = lottery.drawn(wanted)
    sample = objective.gathered(objective.rows.ranks_of(serial), single)
    readings = read(sample)._replace(chance=chance)
    most = 2 * max(int(wanted), len(serial))
    anchor = Anchor(
        w, gradient, objective.class_weight, sample, readings, probes, threshold, effort, most
    )
    return anchor, geometry


def read_rows(
    objective: LinearObjective, terms: Terms, w: Array, probes: Array, share: Any
) -> Readings:
    loss, design = objective.loss, terms.design
    both = design.scores(np.concatenate([w, probes.reshape(-1, w.shape[1])]))
    scores, probed = both[: len(w)].copy(), both[len(w) :].reshape(*probes.shape[:2], design.size)
    residual, local = loss.derivatives(scores, loss.targets(terms.y))
    leverage = np.einsum("pkn,pkn->n", probed, probed) / math.prod(probes.shape[:2])
    if loss.coupled:
        bent = np.einsum("pkn,pkn->n", probed, loss.bend(local, probed)) / len(probes)
    else:
        bent, probed = local[0] * leverage, np.empty((0, 1, design.size))
    return Readings(scores, residual, local, share, probed, leverage, bent, np.ones(design.size))


def _needs_sample(objective: LinearObjective, exact: bool) -> bool:
    """Least squares has no remainder beyond its Hessian."""
    return not (objective.loss.quadratic and exact)


def _curvature_held(objective: LinearObjective, readings: Readings, weight: Array) -> Array:
    """How many directions' worth of the curvature each row supplies, up to 1."""
    return np.minimum(weight * readings.bent / objective.total_weight, 1)


def _least_chance(
    objective: LinearObjective, readings: Readings, weight: Array, least: Array, exact: bool
) -> Array:
    """A giant is always sampled."""
    giant = (readings.share < 1) & (weight > 0)
    return np.maximum(np.minimum(least, _needs_sample(objective, exact)), giant)


def chance_on_arrival(
    objective: LinearObjective, anchor: Anchor, readings: Readings, weight: Array, exact: bool
) -> Array:
    if not _needs_sample(objective, exact):
        return _least_chance(objective, readings, weight, weight, exact)
    # A new row that pulls hard must also be there to say when it has pulled enough.
    pull = weight * np.abs(readings.residual).sum(axis=0) * readings.leverage
    least = anchor.effort * AT_LEAST[exact] * _curvature_held(objective, readings, weight)
    least += pull > HARD_PULL[exact] * objective.total_weight * objective.unit**0.5
    return np.maximum(
        inclusion(_importance(objective, readings, weight, exact), anchor.threshold),
        _least_chance(objective, readings, weight, least, exact),
    )


def _importance(
    objective: LinearObjective, readings: Readings, weight: Array, exact: bool
) -> Array:
    """How large an error each row is likely to leave in the sums once the weights move."""
    leverage = readings.leverage
    if objective.loss.quadratic:
        return weight * leverage * _needs_sample(objective, exact)
    # A row with no curvature now may gain some, so none is left without a chance.
    bend = objective.loss.diagonal(readings.local).sum(axis=0)
    bend += 0.05 * np.abs(readings.residual).sum(axis=0) + 0.002
    if not exact:
        return weight * bend * leverage
    # The remainder is then of second order, and grows exponentially with a large move.
    move = np.sqrt(leverage / objective.size)
    return weight * bend * (leverage * np.sqrt(leverage)) * np.exp(2 * np.minimum(move, 2))
