"""Tell when an unpenalised classifier's loss only approaches its lowest value."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cfsm_sklearn._linear.curvature import Hessian, has_small_hessian, hessian_sum
from cfsm_sklearn._linear.objective import Found, LinearObjective, Terms
from cfsm_sklearn._typing import Array


def has_no_minimum(objective: LinearObjective, w: Array) -> bool:
    """``w`` is nearly optimal."""
    if objective.alpha or objective.loss.quadratic:
        return False
    loss = objective.loss

    def worst(measure: Callable[[Terms], Array]) -> float:
        def block(terms: Terms) -> Found:
            return Found((), [measure(terms)[objective.weights(terms) > 0].max(initial=0)])

        return objective.sweep(block).peaks[0]

    if worst(lambda terms: loss.value(terms.design.scores(w), loss.targets(terms.y))) < np.log(2):
        return True  # every row is on its own side
    if not has_small_hessian(loss, w.shape[1]):
        return False
    centre = np.zeros(objective.n_features)
    if objective.intercept:
        found = objective.sweep(
            lambda terms: Found([terms.design.pull(objective.weights(terms)[None])])
        )
        centre = found.sums[0][0, :-1] / objective.total_weight

    def newton_step(w: Array) -> tuple[Array, float]:
        """The step, and the most that it moves a row's scores."""

        def block(terms: Terms) -> Found:
            (residual, local), weight = objective.derivatives(w, terms), objective.weights(terms)
            hessian = hessian_sum(terms.design, loss, local, weight, centre)
            return Found([terms.design.pull(residual * weight), hessian])

        gradient, hessian = objective.sweep(block).sums
        step = Hessian(hessian, centre, objective.ridge, 1).solve(gradient)
        objective.count(2 * objective.size)
        return step, worst(lambda terms: loss.reach(terms.design.scores(step)))

    # Near a minimum, Newton's steps shrink at once. Along a separating direction, they never do.
    for _ in range(5):
        step, reach = newton_step(w)
        if not reach > 0.1:
            return False
        w = w - step
    return True
