"""A proven bound on the gap, by weak duality.

Give each row a residual ``r_i`` in the domain of its loss's conjugate, with a weighted mean of 0 if
there is an intercept. Then, with ``e = alpha w + sum_i s_i r_i x_i / sum(s)``,

    g(w) - min g  <=  sum_i s_i FenchelYoung(scores_i, r_i) / sum(s)  +  |e|^2 / (2 alpha).

That holds whatever the residuals, and is an equality at those of the optimum. So the solver only
makes the bound tight, and no fault of the solver's can make it wrong. The part of ``e`` that is
rounding error is left out, as if the features had moved in their last digits. With no penalty,
nothing else of ``e`` may be left.
"""

from __future__ import annotations

import numpy as np

from cfsm_sklearn._objectives.linear.losses import Balance
from cfsm_sklearn._objectives.linear.objective import LinearObjective
from cfsm_sklearn._solvers.curved.anchor import place
from cfsm_sklearn._solvers.curved.newton import newton_step
from cfsm_sklearn._solvers.curved.solve import MAX_EPOCHS, solve
from cfsm_sklearn._solvers.curved.surrogate import Surrogate
from cfsm_sklearn._typing import Array

REFINEMENTS = 4
#: The relative error allowed for in a sum over the rows.
ROUNDING = 1e-14


def gap_bound(objective: LinearObjective, w: Array, tol: float) -> float:
    """An upper bound on the gap at ``w``, in the objective's unit."""
    design, loss = objective.everything.design, objective.loss
    rng, max_evals = np.random.default_rng(0), MAX_EPOCHS * objective.rows.size
    near, geometry, best = w, None, np.inf
    for factor in (1e-2, 1e-5, 1e-8, 1e-11):
        descent, _, geometry = solve(objective, near, geometry, tol, tol * factor, max_evals, rng)
        near = descent.w
        anchor, geometry = place(objective, near, geometry, rng, np.inf)
        model = Surrogate(objective, anchor, geometry)
        point, balance = model.at(near), _balance(objective, anchor.readings.share)
        residual, refined = point.residual, near
        forcing = 1e-3 if objective.alpha and not geometry.exact else 1e-12
        for _ in range(REFINEMENTS):
            # More Newton steps, taken in the residuals, where rounding cannot undo them.
            gradient = design.pull(residual * model.weight) + objective.ridge * refined
            solved = geometry.curvature.solve(gradient)
            step = newton_step(model, point, gradient, solved, 0, 1, 200, forcing)
            residual, refined = (
                residual + loss.bend(point.local, step.delta),
                refined + step.direction,
            )
            residual = loss.feasible(residual, model.target, balance)
            bound, slack = _bound(objective, w, refined, residual)
            best = min(best, bound)
            if slack <= 0.01 * max(tol * objective.unit, bound - slack) < np.inf:
                return best / objective.unit
    return best / objective.unit


def _balance(objective: LinearObjective, freedom: Array) -> Balance | None:
    """The least change to a giant's residual would swamp ``e``, so the other rows take it all."""
    share = objective.weights(objective.everything) / objective.total_weight
    return Balance(share, freedom) if objective.intercept else None


def _bound(
    objective: LinearObjective, w: Array, near: Array, residual: Array
) -> tuple[float, float]:
    """The bound at ``w``, and about how much of it is due to ``residual`` not being optimal."""
    terms, loss, n_features = objective.everything, objective.loss, objective.n_features
    share, target = objective.weights(terms) / objective.total_weight, loss.targets(terms.y)
    pulled = terms.design.pull(residual * share)[:, :n_features]

    squares = np.maximum(residual**2, 0 if objective.alpha else objective.unit)
    sizes = terms.design.moments(squares * share, np.zeros(n_features))[:, :n_features]

    def at(point: Array) -> float:
        rows = float(loss.dual_gap(terms.design.scores(point), target, residual) @ share)
        excess = np.abs(objective.alpha * point[:, :n_features] + pulled)
        excess = np.maximum(excess - ROUNDING * np.sqrt(sizes), 0)
        if not objective.alpha:
            return np.inf if excess.any() else rows
        return rows + float(np.vdot(excess, excess)) / (2 * objective.alpha)

    return at(w), at(near)
