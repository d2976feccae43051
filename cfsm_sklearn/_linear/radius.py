"""Weights that are provably near the exact optimum. ``docs/certificate.md`` has the argument.

It covers squares and cross-entropy under an L2 penalty.
"""

from __future__ import annotations

import math

import numpy as np

from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.progress import Goal
from cfsm_sklearn._linear.stage import MAX_EPOCHS, solve
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array

REFINEMENTS = 4


def within(objective: LinearObjective, w: Array, radii: tuple[float, float]) -> Array | None:
    """Weights inside the ellipsoid around the optimum with these two radii, or None.

    The first is for the coefficients, and the second for the intercepts.
    """
    gap = objective.alpha * radii[0] ** 2
    for _ in range(REFINEMENTS):
        gap /= 1000
        goal = Goal(gap, objective.n_evals + objective.size * MAX_EPOCHS)
        w = objective.without_unused(solve(objective, w, goal).solution.w)
        if objective.loss.is_shift_invariant:
            # Adding the same to every class changes no loss, so that part could carry history.
            w = w - w.mean(axis=0)
        if np.linalg.norm(np.divide(distance_bounds(objective, w), radii)) <= 1:
            return w
    return None


def distance_bounds(objective: LinearObjective, w: Array) -> tuple[float, float]:
    """Upper bounds on how far the coefficients, and the intercepts, are from the optimum's."""
    loss, alpha = objective.loss, objective.alpha

    def block(terms: Terms) -> Found:
        share = terms.weight / objective.total_weight
        norms = np.maximum(terms.design.sum_squares() - objective.intercept, 0)
        residual, curvature = terms.derivatives(loss, w)
        trace = (loss.diagonal(curvature).sum(axis=0) * share) @ norms
        sums = [terms.design.rmatvec(residual * share), loss.intercept_hessian(curvature, share)]
        return Found([*sums, trace], [norms.max()])

    (gradient, mean, trace), (longest,) = objective.sweep(block)
    gradient += objective.penalty_gradient(w)
    slope = float(np.linalg.norm(gradient[:, : objective.n_features]))
    if not objective.intercept:
        return slope / alpha, 0.0

    # With several classes, the first eigenvalue is that of the common shift.
    least = float(np.linalg.eigvalsh(mean)[int(loss.is_shift_invariant)])
    if not least > 1e-12:
        return math.inf, math.inf
    kappa = math.sqrt((1 + trace / alpha) / least)
    size = slope / math.sqrt(alpha) + kappa * float(np.linalg.norm(gradient[:, -1]))
    if loss.is_quadratic:
        return size / math.sqrt(alpha), size * kappa
    coefficients, intercepts = 2 * size / math.sqrt(alpha), 2 * size * kappa
    move = math.sqrt(2) * (math.sqrt(longest) * coefficients + intercepts)
    # That far away, each row must still have over half of its curvature.
    return (coefficients, intercepts) if move < math.log(2) else (math.inf, math.inf)
