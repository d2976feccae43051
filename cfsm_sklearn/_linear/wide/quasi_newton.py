"""Preconditioned L-BFGS, for a smooth objective under an L2 penalty.

Every pass gives an exact gradient, so each is a chance to stop, and none goes to a Hessian.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.line_search import better_start, line_search
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.progress import Goal
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._linear.wide.certificate import Certificate, certify
from cfsm_sklearn._linear.wide.preconditioner import Preconditioner
from cfsm_sklearn._typing import Array

#: The range of the number of steps that are remembered. Using them costs less than a pass.
MIN_PAIRS, MAX_PAIRS = 3, 30
#: Steps in a row that may fail to halve the squared gradient, and proofs that may fail.
PATIENCE, MAX_FAILURES = 30, 4
#: Along a step that gains less than this share of the null loss, a quadratic is a fair guide.
NEAR = 0.01
#: A step is likely to shrink the squared gradient by this factor.
LIKELY_GAIN = 10
#: So many steps show the rate of progress, or that the preconditioner is worth mending.
MANY_STEPS = 8


class Pair(NamedTuple):
    step: Array
    #: Of the gradient, and its product with the step.
    change: Array
    curvature: float


class Descent(NamedTuple):
    #: Its gap is above the goal if the method gave up.
    last: Certificate
    #: The factor that the preconditioner is best multiplied by.
    scale: float
    #: The preconditioner, if the steps have improved it.
    mended: Preconditioner | None = None


def descend(
    objective: LinearObjective,
    start: Certificate,
    scale: float,
    precondition: Callable[[Array, float], Preconditioner],
    goal: Goal,
) -> Descent:
    """Take at least one step from ``start``, so that every change of the rows takes effect.

    ``precondition`` is given the weights, and a forecast of the passes that are still to come.
    """
    room = objective.n_entries // (8 * objective.width)
    pairs: deque[Pair] = deque(maxlen=min(max(room, MIN_PAIRS), MAX_PAIRS))
    here, ceiling, is_gauged = start, objective.ceiling(), objective.loss.is_shift_invariant
    best, n_idle, n_failures, hope = math.inf, 0, 0, goal.gap
    preconditioner = precondition(here.w, 0)
    estimates = [estimate := _estimate_gap(objective, preconditioner, here.gradient)]
    while n_idle < PATIENCE and n_failures < MAX_FAILURES and objective.n_evals < goal.budget:
        step = _find_step(here.gradient, pairs, preconditioner, scale, is_gauged)
        slope = float(np.vdot(step, here.gradient))
        has_outlier = here is start and not -slope < 2 * ceiling
        if has_outlier and (w := better_start(objective, here.w)) is not here.w:
            here = measure_gradient(objective, w)
            continue
        if not -math.inf < slope <= 0:
            break
        evaluate = certify if estimate < LIKELY_GAIN * hope else measure_gradient
        there = evaluate(objective, here.w + step)
        if there.gap <= goal.gap:
            return _conclude(objective, there, scale, preconditioner, pairs)
        there = _shorten(objective, here, there, is_near=-slope < NEAR * ceiling)
        step, change = there.w - here.w, there.gradient - here.gradient
        if not (curvature := float(np.vdot(step, change))) > 0:
            break
        pairs.append(Pair(step, change, curvature))
        here, estimate = there, _estimate_gap(objective, preconditioner, there.gradient)
        if estimate <= hope:
            if (proof := certify(objective, here.w)).gap <= goal.gap:
                return _conclude(objective, proof, scale, preconditioner, pairs)
            n_failures, hope = n_failures + 1, estimate / 2
        best, n_idle = (estimate, 0) if estimate < best / 2 else (best, n_idle + 1)
        estimates.append(min(estimate, estimates[-1]))
        preconditioner = precondition(here.w, _forecast_steps(estimates, hope))
        if _has_true_scale(objective, preconditioner):
            scale = 1.0
        else:
            scale = curvature / np.vdot(change, preconditioner.solve(change, is_gauged))
    return Descent(here._replace(gap=math.inf), 1.0)


def measure_gradient(objective: LinearObjective, w: Array) -> Certificate:
    """Make one pass, which proves nothing."""

    def block(terms: Terms) -> Found:
        residual = terms.derivatives(objective.loss, w)[0]
        return Found([terms.design.rmatvec(residual * terms.weight)])

    objective.count(objective.size)
    return add_penalty(objective, w, objective.sweep(block).sums[0])


def add_penalty(objective: LinearObjective, w: Array, losses_gradient: Array) -> Certificate:
    gradient = losses_gradient / objective.total_weight + objective.penalty.ridge * w
    return Certificate(w, math.inf, gradient, losses_gradient, decrease=0.0)


def _has_true_scale(objective: LinearObjective, base: Preconditioner) -> bool:
    """Whether it is the inverse Hessian, but for its sample and a few columns that have changed."""
    is_single = objective.loss.is_quadratic and objective.loss.n_outputs == 1
    return is_single and base.inverse_correlations is not None


def _conclude(
    objective: LinearObjective,
    last: Certificate,
    scale: float,
    base: Preconditioner,
    pairs: deque[Pair],
) -> Descent:
    if len(pairs) < MANY_STEPS or not _has_true_scale(objective, base):
        return Descent(last, scale)
    steps, changes, _ = zip(*pairs, strict=True)
    return Descent(last, scale, base.mend(np.vstack(steps), np.vstack(changes)))


def _forecast_steps(estimates: list[float], goal: float) -> float:
    """Return the steps to the goal at the last few steps' rate, or 0 if that is not yet known."""
    if len(estimates) <= MANY_STEPS or not 0 < goal < estimates[-1] < estimates[-1 - MANY_STEPS]:
        return 0
    earlier, now = estimates[-1 - MANY_STEPS], estimates[-1]
    return MANY_STEPS * math.log(now / goal) / math.log(earlier / now)


def _find_step(
    gradient: Array, pairs: deque[Pair], base: Preconditioner, scale: float, is_gauged: bool
) -> Array:
    """Run the two-loop recursion."""
    step, shares = -gradient, []
    for pair in reversed(pairs):
        shares.append(np.vdot(pair.step, step) / pair.curvature)
        step -= shares[-1] * pair.change
    step = base.solve(step, is_gauged)
    step *= scale
    for pair, share in zip(pairs, reversed(shares), strict=True):
        step += (share - np.vdot(pair.change, step) / pair.curvature) * pair.step
    return step


def _shorten(
    objective: LinearObjective, here: Certificate, there: Certificate, is_near: bool
) -> Certificate:
    """Return ``there`` unless the step went too far, and otherwise a lower point on the way."""
    step = there.w - here.w
    before, after = np.vdot(step, here.gradient), np.vdot(step, there.gradient)
    is_quadratic = is_near or objective.loss.is_quadratic
    if after <= 0:  # the objective is convex, so it has fallen
        return there
    if after < -0.9 * before:
        if is_quadratic or objective.value(there.w) <= objective.value(here.w):
            return there
    elif is_quadratic and after < -100 * before:
        length = before / (before - after)
        gradient = here.losses_gradient + length * (there.losses_gradient - here.losses_gradient)
        return add_penalty(objective, here.w + length * step, gradient)
    return measure_gradient(objective, line_search(objective, here.w, there.w)[1])


def _estimate_gap(objective: LinearObjective, base: Preconditioner, gradient: Array) -> float:
    """Return about what ``certify`` would prove."""
    penalty = objective.penalty
    centred = penalty.unscale(base.centre(gradient))[:, : objective.n_features]
    return float(np.vecdot(centred, centred).sum() / (2 * penalty.l2))
