"""A proven bound on the gap, by weak duality.

Give each row a residual ``r_i`` in the domain of its loss's conjugate, with a weighted mean of 0 if
there is an intercept. Then, with ``e = alpha w + sum_i s_i r_i x_i / sum(s)``,

    g(w) - min g  <=  sum_i s_i FenchelYoung(scores_i, r_i) / sum(s)  +  |e|^2 / (2 alpha).

That holds whatever the residuals, and is an equality at those of the optimum. So the solver only
makes the bound tight, and no fault of the solver's can make it wrong.
"""

from __future__ import annotations

import numpy as np

from cfsm_sklearn._objectives.linear.losses import Balance
from cfsm_sklearn._objectives.linear.objective import LinearObjective
from cfsm_sklearn._solvers.curved.anchor import place
from cfsm_sklearn._solvers.curved.newton import newton_step
from cfsm_sklearn._solvers.curved.stage import MAX_EPOCHS, solve
from cfsm_sklearn._solvers.curved.surrogate import Surrogate
from cfsm_sklearn._typing import Array


def gap_bound(objective: LinearObjective, w: Array, tol: float) -> float:
    """An upper bound on the gap at ``w``, in the objective's unit."""
    design, loss = objective.everything.design, objective.loss
    rng, max_evals = np.random.default_rng(0), MAX_EPOCHS * objective.rows.size
    near, geometry, best = w, None, np.inf
    for factor in (1e-2, 1e-5, 1e-8, 1e-11):
        descent, _, geometry = solve(objective, near, geometry, tol, tol * factor, max_evals, rng)
        near = descent.w
        # One more Newton step, taken in the residuals, where rounding cannot undo it.
        anchor, geometry = place(objective, near, design.scores(near), geometry, rng, np.inf)
        model = Surrogate(objective, anchor, geometry)
        point = model.at(near)
        gradient, _ = model.gradient(point)
        solved = geometry.curvature.solve(gradient)
        forcing = 1e-3 if objective.alpha and not geometry.exact else 1e-16
        step = newton_step(model, point, gradient, solved, 0, 1, 100, forcing)
        residual = point.residual + loss.bend(point.local, step.delta)
        # The least change to a giant's residual would swamp e.
        residual = loss.feasible(residual, model.target, _balance(objective, anchor.readings.share))

        bound, slack = _bound(objective, w, near + step.direction, residual)
        best = min(best, bound)
        if slack <= 0.01 * max(tol * objective.unit, bound - slack) < np.inf:
            break
    return best / objective.unit


def _balance(objective: LinearObjective, freedom: Array) -> Balance | None:
    share = objective.weights(objective.everything) / objective.total_weight
    return Balance(share, freedom) if objective.intercept else None


def _bound(
    objective: LinearObjective, w: Array, near: Array, residual: Array
) -> tuple[float, float]:
    """The bound at ``w``, and about how much of it is due to ``residual`` not being optimal."""
    terms, loss, n_features = objective.everything, objective.loss, objective.n_features
    share, target = objective.weights(terms) / objective.total_weight, loss.targets(terms.y)
    pulled = terms.design.pull(residual * share)[:, :n_features]

    def at(point: Array) -> float:
        rows = float(loss.dual_gap(terms.design.scores(point), target, residual) @ share)
        if not objective.alpha:
            return rows
        excess = objective.alpha * point[:, :n_features] + pulled
        return rows + float(np.vdot(excess, excess)) / (2 * objective.alpha)

    if not objective.alpha:
        # With no penalty the bound needs e = 0, which floating point can meet only to rounding.
        features = terms.design.moments(share[None], np.zeros(n_features))[:, :n_features]
        largest = max(float(np.max(residual**2 @ share)), objective.unit)
        if (pulled**2 > 1e-26 * largest * features).any():
            return np.inf, np.inf
    return at(w), at(near)
