"""Weights that are provably near the exact optimum. ``docs/deletion.md`` has the argument."""

from __future__ import annotations

import math

import numpy as np

from cfsm_sklearn._linear.curved.newton import swept_step
from cfsm_sklearn._linear.curved.solve import polished
from cfsm_sklearn._linear.objective import Found, LinearObjective, Terms
from cfsm_sklearn._typing import Array

REFINEMENTS = 20


def within(objective: LinearObjective, w: Array, radii: tuple[float, float]) -> Array | None:
    """Weights inside the ellipsoid around the optimum with these two radii, or None.

    The first is for the coefficients, and the second for the intercepts.
    """
    w, geometry = polished(objective, w, None, 1e-6, 1e-12, np.random.default_rng(0))
    for _ in range(REFINEMENTS):
        if objective.loss.coupled:
            # Adding the same to every class changes no loss, so that part could carry history.
            w = w - w.mean(axis=0)
        if np.linalg.norm(np.divide(distance_bounds(objective, w), radii)) <= 1:
            return w
        w = w + swept_step(objective, geometry.curvature, w, objective.mean_gradient(w), 500, 1e-8)
    return None


def distance_bounds(objective: LinearObjective, w: Array) -> tuple[float, float]:
    """Upper bounds on how far the coefficients, and the intercepts, are from the optimum's."""
    loss, alpha = objective.loss, objective.alpha

    def block(terms: Terms) -> Found:
        share, norms = (
            objective.weights(terms) / objective.total_weight,
            terms.design.squared_norms(),
        )
        residual, local = objective.derivatives(w, terms)
        mean = np.diag(local @ share) - loss.coupled * (local * share) @ local.T
        trace = (loss.diagonal(local).sum(axis=0) * share) @ norms
        sums = [terms.design.pull(residual * share), mean, trace]
        return Found(sums, [norms[share > 0].max(initial=0)])

    (gradient, mean, trace), (longest,) = objective.sweep(block)
    gradient += objective.penalty_gradient(w)
    slope = float(np.linalg.norm(gradient[:, : objective.n_features]))
    if not objective.intercept:
        return slope / alpha, 0.0

    # With several classes, the first eigenvalue is that of the common shift.
    least = float(np.linalg.eigvalsh(mean)[int(loss.coupled)])
    if not least > 1e-12:
        return math.inf, math.inf
    kappa = math.sqrt((1 + trace / alpha) / least)
    size = slope / math.sqrt(alpha) + kappa * float(np.linalg.norm(gradient[:, -1]))
    if loss.quadratic:
        return size / math.sqrt(alpha), size * kappa
    coefficients, intercepts = 2 * size / math.sqrt(alpha), 2 * size * kappa
    move = math.sqrt(2) * (math.sqrt(longest) * coefficients + intercepts)
    # That far away, each row must still have over half of its curvature.
    return (coefficients, intercepts) if move < math.log(2) else (math.inf, math.inf)
