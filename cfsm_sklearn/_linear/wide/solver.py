"""The wide solver's loop: a Newton step by conjugate gradients, and then the exact duality gap."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear import active_set
from cfsm_sklearn._linear.line_search import better_start, line_search
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.progress import Goal, Progress, Solution, Stop
from cfsm_sklearn._linear.wide import preconditioner as preconditioners
from cfsm_sklearn._linear.wide.certificate import Certificate, certify
from cfsm_sklearn._linear.wide.conjugate_gradients import ConjugateGradients
from cfsm_sklearn._linear.wide.preconditioner import Preconditioner
from cfsm_sklearn._typing import Array

#: A rotation is made again once the rows have grown or shrunk by this factor, or a solve has
#: needed this many products.
ROTATION_LIFE, SLOW_SOLVE = 1.5, 40
MAX_PRODUCTS = 500
#: How far a solve shrinks its residual, far from the minimum and near it.
LOOSE, TIGHT = 0.25, 0.03


class Outcome(NamedTuple):
    solution: Solution
    #: For the next call, if it is costly to make.
    preconditioner: Preconditioner | None


def solve(objective: LinearObjective, w: Array, kept: Preconditioner | None, goal: Goal) -> Outcome:
    if not objective.is_local and objective.size <= objective.rows.max_take:
        objective.blocks()  # one copy costs less than a trip to the cluster for every product
    w, progress = better_start(objective, w), Progress(objective, goal)
    rotates = preconditioners.can_rotate(objective)
    if kept and not (rotates and 1 / ROTATION_LIFE < objective.size / kept.n_rows < ROTATION_LIFE):
        kept = None
    certificate, stop, decrease = certify(objective, w), None, math.inf
    is_cold = not w[:, : objective.n_features].any()
    while stop is None:
        if rotates:
            kept = kept or preconditioners.rotated(objective, w)
        preconditioner = kept or preconditioners.diagonal(objective, w)
        is_near = objective.loss.is_quadratic or not is_cold
        is_stuck = decrease < goal.gap / 1000
        forcing = 1e-6 if is_stuck else TIGHT if is_near else LOOSE
        enough = objective.penalty.small_subgradient(goal.gap / 2, objective.ceiling())
        limit = min(MAX_PRODUCTS, (goal.budget - objective.n_evals) // objective.size)
        solver = ConjugateGradients(objective, w, preconditioner, forcing, enough, int(limit))
        target, decrease = _newton_step(solver, certificate)
        if solver.n_products > SLOW_SOLVE:
            kept = None
        if is_stuck:
            exact = certify(objective, w, target - w)
            if exact.gap <= goal.gap:
                stop = progress.record(exact.w, exact.gap, decrease, is_far=False)
                break
        length, w = line_search(objective, w, target)
        objective.loss = objective.loss.after_step(length)
        is_cold = length != 1 or decrease > 0.02 * objective.value(w)
        certificate, decrease = certify(objective, w), decrease * min(length, 1)
        stop = progress.record(certificate.w, certificate.gap, decrease, is_far=False)
    if (
        stop is None or stop is Stop.NO_MINIMUM
    ):  # with no penalty, this solver has no proof either way
        stop = Stop.STALLED
    return Outcome(progress.solution(w, stop), kept)


def _newton_step(solver: ConjugateGradients, start: Certificate) -> tuple[Array, float]:
    """The minimum of the expansions plus the penalty, roughly, and how much lower that is."""
    penalty = solver.objective.penalty
    if penalty.is_smooth:
        step = solver.solve(start.gradient)
        return start.w - step, float(np.vdot(step, start.gradient)) / 2

    def length(w: Array, gradient: Array) -> float:
        return float(np.linalg.norm(penalty.least_subgradient(w, gradient)))

    wanted = max(solver.forcing * length(start.w, start.gradient), solver.enough)

    def is_enough(w: Array, gradient: Array) -> bool:
        return length(w, gradient) <= wanted or solver.n_products >= solver.max_products

    solver.forcing = max(solver.forcing, 0.1)
    w, gradient = active_set.minimise(start.w, start.gradient, solver, penalty, is_enough, 100)
    return w, float(np.vdot(w - start.w, gradient - start.gradient)) / 2
