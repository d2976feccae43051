"""One stage: follow the changed rows, step, and move the anchor only if the gap asks for it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._objectives.linear.curvature import has_small_hessian
from cfsm_sklearn._objectives.linear.objective import LinearObjective
from cfsm_sklearn._solvers.base import Outcome, Stage
from cfsm_sklearn._solvers.curved.anchor import Anchor, follow, place
from cfsm_sklearn._solvers.curved.geometry import Geometry
from cfsm_sklearn._solvers.curved.newton import Descent, descend, line_search
from cfsm_sklearn._solvers.curved.separation import has_no_minimum
from cfsm_sklearn._solvers.curved.surrogate import Surrogate
from cfsm_sklearn._typing import Array

MAX_EPOCHS = 5000
REFRESH_FRACTION = 0.5
#: Hessian products after which a fresh Hessian is the better way on.
EXACT_PRODUCTS = 24
#: Rows times weights up to which ``fit`` solves to rounding error, since it costs next to nothing.
SMALL_PROBLEM = 200_000
ROUNDING = 1e-20


class CurvedState(NamedTuple):
    geometry: Geometry
    anchor: Anchor | None

    @property
    def remembers_removed(self) -> bool:
        return self.geometry.remembers_removed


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
            return cls(tol / 100, tol / 12, min(tol / 100, 10 * unit / objective.rows.size**2))
        return cls(tol / 4, tol / 5, tol / 4)

    def met(self, descent: Descent) -> bool:
        # A long step is no more accurate than the curvature that it was computed from.
        precise = 1e-10 * descent.decrease <= self.noise
        return descent.unsolved <= self.unsolved and descent.noise <= self.noise and precise


def curved_csvrg(
    objective: LinearObjective, w: Array, state: CurvedState | None, stage: Stage
) -> Outcome:
    settings, size = stage.settings, objective.rows.size
    geometry, anchor = state or (None, None)
    if geometry is not None and stage.change is not None:
        fraction = settings.refresh_fraction
        limit = size * (REFRESH_FRACTION if fraction is None else fraction)
        if anchor is not None and anchor.n_changed + stage.change.size >= limit:
            anchor = None
        anchor, geometry = follow(objective, anchor, geometry, stage.change, stage.rng)

    w = objective.without_unused(w)
    goals, max_evals = Goals.of(objective, settings.tol), size * (settings.max_epochs or MAX_EPOCHS)
    moved, warning = True, None
    if anchor is not None and geometry is not None:
        descent, geometry = _descend(objective, w, anchor, geometry, goals, max_evals)
        moved = not goals.met(descent)
        if descent.noise <= max(descent.decrease, 10 * goals.noise):
            w = descent.w
    if moved or geometry is None:
        if geometry is not None and geometry.is_due(size):
            geometry = None
        wish = _fit_tol(objective, w, settings.tol) if stage.number == 1 else settings.tol
        descent, anchor, geometry = solve(
            objective, w, geometry, settings.tol, wish, max_evals, stage.rng
        )
        w, warning = descent.w, _shortfall(objective, descent, stage)
        anchor = None if anchor.gradient is None else anchor
    if stage.removes:
        geometry = replace(geometry, remembers_removed=True)
    return Outcome(objective.without_unused(w), CurvedState(geometry, anchor), moved, warning)


def solve(
    objective: LinearObjective,
    w: Array,
    geometry: Geometry | None,
    tol: float,
    wish: float,
    max_evals: float,
    rng: np.random.Generator,
) -> tuple[Descent, Anchor, Geometry]:
    """Move the anchor, to lower ground each time, until a descent from it meets ``tol``.

    It then goes on towards ``wish``, for as long as rounding allows.
    """
    needed, goals = Goals.of(objective, tol), Goals.of(objective, wish)
    design = objective.everything.design
    scores = design.scores(w)
    value = objective.value(w, scores)
    baseline, baseline_value = objective.baseline()
    if not value <= baseline_value:  # an outlier came or went, and the old weights are no help
        w, scores, value = baseline, design.scores(baseline), baseline_value
    effort, stalls = 1.0, 0
    if has_small_hessian(objective.loss, w.shape[1]):
        # At a tight tol, one small group of rows that the sample misses is enough to break it.
        effort = float(np.clip((1e-4 / tol) ** 0.25, 1, 4))
    enough: tuple[Descent, Anchor, Geometry] | None = None
    while True:
        anchor, geometry = place(objective, w, scores, geometry, rng, effort)
        descent, geometry = _descend(objective, w, anchor, geometry, goals, max_evals)
        if goals.met(descent):
            return descent, anchor, geometry
        if enough and not descent.error < enough[0].error / 2:
            return enough
        if needed.met(descent):
            enough = descent, anchor, geometry
        if descent.noise > descent.decrease / 2 and not geometry.exact:
            effort *= 2
        next_w, next_scores = descent.w, design.scores(descent.w)
        next_value = objective.value(next_w, next_scores)
        if not next_value <= value * (1 + 1e-13) + needed.unsolved / 10:  # the sample misled
            effort *= 2
            next_w, next_scores = _best_between(objective, w, scores, next_w, next_scores)
            next_value = objective.value(next_w, next_scores)
            descent = descent._replace(w=next_w, unsolved=np.inf)
        stalls = 0 if next_value < value * (1 - 1e-13) else stalls + 1
        if stalls >= 8 or objective.n_evals >= max_evals:
            return enough or (descent, anchor, geometry)
        w, scores, value = next_w, next_scores, next_value
        if geometry.has_paid:
            geometry = None


def _descend(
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


def _best_between(
    objective: LinearObjective, w: Array, scores: Array, other: Array, other_scores: Array
) -> tuple[Array, Array]:
    """A line search on ``g`` itself."""
    loss, terms = objective.loss, objective.everything
    direction, delta, target = other - w, other_scores - scores, loss.targets(terms.y)
    pulled = delta * (objective.weights(terms) / objective.total_weight)

    def slope(length: float) -> float:
        residual, _ = loss.derivatives(scores + length * delta, target)
        penalty = objective.penalty_gradient(w + length * direction)
        return float(np.vdot(pulled, residual) + np.vdot(direction, penalty))

    initial = slope(0)
    if not initial < 0:
        return w, scores
    w = w + line_search(slope, initial, float(loss.reach(delta).max())) * direction
    return w, terms.design.scores(w)


def _fit_tol(objective: LinearObjective, w: Array, tol: float) -> float:
    """``fit`` goes past ``tol`` where that is cheap."""
    if objective.rows.size * w.size <= SMALL_PROBLEM and objective.alpha:
        return min(tol, 100 * ROUNDING)
    return tol * 1e-4 if has_small_hessian(objective.loss, w.shape[1]) else tol


def _shortfall(objective: LinearObjective, descent: Descent, stage: Stage) -> str | None:
    if has_no_minimum(objective, descent.w):
        return (
            "A hyperplane separates some rows of a class from the others, so with alpha=0 the loss "
            "has no minimum and the weights are arbitrary. Set alpha above 0."
        )
    tol, gap = stage.settings.tol, descent.error / objective.unit
    if gap <= 0.7 * tol:
        return None
    epochs = stage.settings.max_epochs or MAX_EPOCHS
    if objective.n_evals >= epochs * objective.rows.size:
        return (
            f"The gap may still be above tol={tol:g} after max_epochs={epochs} passes. "
            "Raise max_epochs, tol or alpha, or scale the features."
        )
    return (
        f"Rounding error stopped the solver while the gap may still be above tol={tol:g}. "
        "Raise tol or alpha, or scale the features and remove extreme values."
    )
