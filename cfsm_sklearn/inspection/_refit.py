"""Go on from a Newton step that cannot be trusted, to the optimum that lacks the rows."""

from __future__ import annotations

import numpy as np

from cfsm_sklearn._linear.line_search import line_search
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.progress import Goal, Stop
from cfsm_sklearn._linear.stage import MAX_EPOCHS, solve
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._hessian import Factored
from cfsm_sklearn.inspection._newton import Newton

#: Entries of the design matrix times outputs, over all the refits of one call, and their range.
WORK, MIN_REFITS, MAX_REFITS = 4e8, 10, 500
#: About how many times as long the solver takes as L-BFGS does.
SOLVER_COST = 8
MAX_ITERATIONS = 150
#: L-BFGS ends when it predicts less than this share of what it has gained.
SETTLED = 1e-4


def n_affordable(newton: Newton) -> int:
    objective = newton.objective
    cost = (
        max(objective.n_entries, 1) * len(newton.w) * (1 if _takes_lbfgs(newton) else SOLVER_COST)
    )
    return int(np.clip(WORK // cost, MIN_REFITS, MAX_REFITS))


def refit_without(newton: Newton, terms: Terms, duals: Array | None) -> Array | None:
    """The optimum without these rows, or None if there is none. ``duals`` gives the Newton step."""
    objective, w = newton.removal.without(newton.objective, terms), newton.w
    if duals is not None and _takes_lbfgs(newton):
        return _lbfgs(objective, w, newton, newton.inverse.solve(terms.design.rmatvec(duals)))
    goal = Goal(1e-12 * objective.null.unit, objective.n_evals + objective.size * MAX_EPOCHS)
    solution = solve(objective, w, goal).solution
    is_found = solution.stop is not Stop.NO_MINIMUM and solution.gap <= 1e4 * goal.gap
    return solution.w if is_found else None


def _takes_lbfgs(newton: Newton) -> bool:
    loss, penalty = newton.objective.loss, newton.objective.penalty
    is_smooth = penalty.is_smooth and penalty.l2 and loss.is_self_concordant
    return bool(is_smooth and not loss.is_quadratic and isinstance(newton.inverse, Factored))


def _lbfgs(objective: LinearObjective, w: Array, newton: Newton, step: Array) -> Array | None:
    """From the inverse Hessian of all the rows, which spares it any new factorisation."""
    loss, total, start = objective.loss, objective.total_weight, objective.value(w)

    def gradient_at(w: Array) -> Array:
        def block(terms: Terms) -> Found:
            return Found([terms.design.rmatvec(terms.derivatives(loss, w)[0] * terms.weight)])

        return objective.sweep(block).sums[0] + total * objective.penalty_gradient(w)

    gradient, pairs = gradient_at(w), list[tuple[Array, Array, float]]()
    for _ in range(MAX_ITERATIONS):
        length, new = line_search(objective, w, w + step)
        move, change = new - w, gradient_at(new) - gradient
        if (curvature := float(np.vdot(move, change))) > 0:
            pairs.append((move, change, curvature))
        elif not length:
            return None
        w, gradient = new, gradient + change
        step, shares = -gradient, []
        for move, change, curvature in reversed(pairs):
            shares.append(np.vdot(move, step) / curvature)
            step = step - shares[-1] * change
        step = newton.inverse.solve(step)
        for (move, change, curvature), share in zip(pairs, reversed(shares), strict=True):
            step = step + (share - np.vdot(change, step) / curvature) * move
        if -np.vdot(step, gradient) / 2 <= SETTLED * total * (start - objective.value(w)):
            return w + step
    return None
