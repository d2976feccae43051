"""Reach ``tol`` from any weights, by moving the anchor as often as it takes."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.curvature import has_small_hessian
from cfsm_sklearn._linear.curved.anchor import MIN_SAMPLE, Anchor, place
from cfsm_sklearn._linear.curved.geometry import Geometry
from cfsm_sklearn._linear.curved.newton import Descent, descend, line_search
from cfsm_sklearn._linear.curved.surrogate import Surrogate
from cfsm_sklearn._linear.objective import Found, LinearObjective, Terms
from cfsm_sklearn._rows import MemoryRows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array

MAX_EPOCHS = 5000
#: Hessian products after which a fresh Hessian is the better way on.
EXACT_PRODUCTS = 24
#: A large fit starts from one row in this many, solved to this gap in at most these passes.
THINNING, ROUGH, ROUGH_EPOCHS = 8, 0.01, 200


class Goals(NamedTuple):
    """The estimated gaps to stay under. Their sum is well below ``tol``, being an estimate."""

    unsolved: float
    noise: float
    #: Where the inner steps stop, if they get that far.
    aim: float

    @classmethod
    def of(cls, objective: LinearObjective, tol: float) -> Goals:
        tol, unit = tol * objective.unit, objective.unit
        if has_small_hessian(objective.loss, len(objective.ridge)):
            # One row moves the optimum by about 1 / n², and that must not be lost in what is left.
            return cls(tol / 25, tol / 12, min(tol / 100, 10 * unit / objective.size**2))
        return cls(tol / 4, tol / 5, tol / 4)

    def met(self, descent: Descent) -> bool:
        # A long step is no more accurate than the curvature that it was computed from.
        precise = 1e-10 * descent.decrease <= self.noise
        return descent.unsolved <= self.unsolved and descent.noise <= self.noise and precise


def from_fewer_rows(objective: LinearObjective, w: Array, rng: np.random.Generator) -> Array:
    """A start for a large fit: the rough optimum of a sample, found in the same way."""
    size = min(objective.size // THINNING, objective.rows.max_take)
    if size < MIN_SAMPLE * 2 or objective.loss.quadratic or not objective.alpha:
        return w
    ranks = np.sort(rng.choice(objective.size, size, replace=False))
    rows = MemoryRows.of(*objective.rows.take(ranks)[:3], None)
    statistics = TargetStatistics.of(rows, len(objective.statistics.held))
    if ((statistics.weighted_count > 0) != (objective.statistics.weighted_count > 0)).any():
        return w
    fewer = objective.like(rows=rows, statistics=statistics)
    w = from_fewer_rows(fewer, w, rng)
    # From a cold start a sample misleads, and the fewest rows are few enough to use them all.
    effort = size / MIN_SAMPLE if size < THINNING * 2 * MIN_SAMPLE else 1
    max_evals = fewer.n_evals + ROUGH_EPOCHS * size
    return solve(fewer, w, None, ROUGH, ROUGH, max_evals, rng, effort)[0].w


def solve(
    objective: LinearObjective,
    w: Array,
    geometry: Geometry | None,
    tol: float,
    wish: float,
    max_evals: float,
    rng: np.random.Generator,
    effort: float = 1,
) -> tuple[Descent, Anchor, Geometry]:
    """Move the anchor, to lower ground each time, until a descent from it meets ``tol``.

    It then goes on towards ``wish``, for as long as rounding allows.
    """
    needed, goals = Goals.of(objective, tol), Goals.of(objective, wish)
    value, (baseline, baseline_value) = objective.value(w), objective.baseline()
    if not value <= baseline_value:  # an outlier came or went, and the old weights are no help
        w, value = baseline, baseline_value
    stalls = 0
    if has_small_hessian(objective.loss, w.shape[1]):
        # At a tight tol, one small group of rows that the sample misses is enough to break it.
        effort *= float(np.clip((1e-4 / tol) ** 0.25, 1, 4))
    enough: tuple[Descent, Anchor, Geometry] | None = None
    while True:
        anchor, geometry = place(objective, w, geometry, rng, effort, wish)
        descent, geometry = descend_from(objective, w, anchor, geometry, goals, max_evals)
        if goals.met(descent):
            return descent, anchor, geometry
        if enough and not descent.error < enough[0].error / 2:
            return enough
        if needed.met(descent):
            enough = descent, anchor, geometry
        if descent.noise > descent.decrease / 2 and not geometry.exact:
            effort *= 2
        next_w, next_value = descent.w, objective.value(descent.w)
        if not next_value <= value * (1 + 1e-13) + needed.unsolved / 10:  # the sample misled
            effort *= 2
            next_w = _best_between(objective, w, next_w)
            next_value = objective.value(next_w)
            descent = descent._replace(w=next_w, unsolved=np.inf)
        stalls = 0 if next_value < value * (1 - 1e-13) else stalls + 1
        if stalls >= 8 or objective.n_evals >= max_evals:
            return enough or (descent, anchor, geometry)
        w, value = next_w, next_value
        del anchor
        if geometry.has_paid:
            geometry = None


def polished(
    objective: LinearObjective,
    w: Array,
    geometry: Geometry | None,
    tol: float,
    wish: float,
    rng: np.random.Generator,
) -> tuple[Array, Geometry]:
    """``solve`` with no limit from the user, and the curvature where it ends."""
    max_evals = objective.n_evals + MAX_EPOCHS * objective.size
    descent, _, geometry = solve(objective, w, geometry, tol, wish, max_evals, rng)
    return descent.w, geometry.moved(objective, descent.w, rng) if geometry.exact else geometry


def descend_from(
    objective: LinearObjective,
    w: Array,
    anchor: Anchor,
    geometry: Geometry,
    goals: Goals,
    max_evals: float,
) -> tuple[Descent, Geometry]:
    model, start = Surrogate(objective, anchor, geometry), objective.n_evals
    rows = max(model.design.size, 1)
    # Conjugate gradients lose their memory at a restart, so they get a run worth having.
    wanted = EXACT_PRODUCTS if geometry.exact else max(4 * geometry.cost / rows, 300)
    max_products = int(min(wanted, (max_evals - start) / rows))
    descent = descend(model, w, goals.aim, goals.noise, geometry.stretch, max_products)
    work = geometry.work + objective.n_evals - start
    return descent, replace(geometry, work=work, stretch=descent.stretch)


def _best_between(objective: LinearObjective, w: Array, other: Array) -> Array:
    """A line search on ``g`` itself."""
    loss, direction = objective.loss, other - w

    def look(length: float) -> tuple[float, float]:
        """The slope there, and the whole step's reach."""

        def block(terms: Terms) -> Found:
            delta = terms.design.scores(direction)
            scores = terms.design.scores(w) + length * delta
            residual, _ = loss.derivatives(scores, loss.targets(terms.y))
            pulled = np.vdot(delta * objective.weights(terms), residual)
            return Found([pulled], [loss.reach(delta).max()])

        (pulled,), (reach,) = objective.sweep(block)
        penalty = np.vdot(direction, objective.penalty_gradient(w + length * direction))
        return float(pulled / objective.total_weight + penalty), float(reach)

    initial, reach = look(0)
    if not initial < 0:
        return w
    return w + line_search(lambda length: look(length)[0], initial, reach) * direction
