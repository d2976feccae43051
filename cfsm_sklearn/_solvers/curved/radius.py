"""Weights that are provably near the exact optimum. ``docs/deletion.md`` has the argument."""

from __future__ import annotations

import math

import numpy as np

from cfsm_sklearn._objectives.linear.objective import LinearObjective
from cfsm_sklearn._solvers.curved.anchor import place
from cfsm_sklearn._solvers.curved.newton import newton_step
from cfsm_sklearn._solvers.curved.solve import MAX_EPOCHS, solve
from cfsm_sklearn._solvers.curved.surrogate import Surrogate
from cfsm_sklearn._typing import Array

REFINEMENTS = 20


def within(objective: LinearObjective, w: Array, radii: tuple[float, float]) -> Array | None:
    """Weights inside the ellipsoid around the optimum with these two radii, or None.

    The first is for the coefficients, and the second for the intercepts.
    """
    rng = np.random.default_rng(0)
    max_evals = MAX_EPOCHS * objective.rows.size
    descent, _, geometry = solve(objective, w, None, 1e-6, 1e-12, max_evals, rng)
    w = descent.w
    anchor, geometry = place(objective, w, geometry, rng, np.inf)
    model = Surrogate(objective, anchor, geometry)
    for _ in range(REFINEMENTS):
        if objective.loss.coupled:
            # Adding the same to every class changes no loss, so that part could carry history.
            w = w - w.mean(axis=0)
        if np.linalg.norm(np.divide(distance_bounds(objective, w), radii)) <= 1:
            return w
        point = model.at(w)
        gradient, _ = model.gradient(point)
        solved = geometry.curvature.solve(gradient)
        w = w + newton_step(model, point, gradient, solved, 0, 1, 500, 1e-8).direction
    return None


def distance_bounds(objective: LinearObjective, w: Array) -> tuple[float, float]:
    """Upper bounds on how far the coefficients, and the intercepts, are from the optimum's."""
    terms, loss, alpha = objective.everything, objective.loss, objective.alpha
    share = objective.weights(terms) / objective.total_weight
    residual, local = loss.derivatives(terms.design.scores(w), loss.targets(terms.y))
    gradient = terms.design.pull(residual * share) + objective.penalty_gradient(w)
    slope = float(np.linalg.norm(gradient[:, : objective.n_features]))
    if not objective.intercept:
        return slope / alpha, 0.0

    if loss.coupled:
        mean = np.diag(local @ share) - (local * share) @ local.T
        least = float(np.linalg.eigvalsh(mean)[1])  # the first is that of the common shift
    else:
        least = float(local[0] @ share)
    if not least > 1e-12:
        return math.inf, math.inf
    norms = terms.design.squared_norms()
    trace = float((loss.diagonal(local).sum(axis=0) * share) @ norms)
    kappa = math.sqrt((1 + trace / alpha) / least)
    size = slope / math.sqrt(alpha) + kappa * float(np.linalg.norm(gradient[:, -1]))
    if loss.quadratic:
        return size / math.sqrt(alpha), size * kappa
    coefficients, intercepts = 2 * size / math.sqrt(alpha), 2 * size * kappa
    move = math.sqrt(2) * (math.sqrt(norms[share > 0].max()) * coefficients + intercepts)
    # That far away, each row must still have over half of its curvature.
    return (coefficients, intercepts) if move < math.log(2) else (math.inf, math.inf)
