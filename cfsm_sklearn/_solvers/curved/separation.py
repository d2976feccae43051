"""Tell when an unpenalised classifier's loss only approaches its lowest value."""

from __future__ import annotations

import numpy as np

from cfsm_sklearn._objectives.linear.curvature import Hessian, has_small_hessian, hessian_sum
from cfsm_sklearn._objectives.linear.objective import LinearObjective
from cfsm_sklearn._typing import Array


def has_no_minimum(objective: LinearObjective, w: Array) -> bool:
    """``w`` is nearly optimal."""
    if objective.alpha or objective.loss.quadratic:
        return False
    terms, loss = objective.everything, objective.loss
    design, target, weight = terms.design, loss.targets(terms.y), objective.weights(terms)
    scores = design.scores(w)
    if (loss.value(scores, target)[weight > 0] < np.log(2)).all():
        return True  # every row is on its own side
    if not has_small_hessian(loss, w.shape[1]):
        return False
    # Near a minimum, Newton's steps shrink at once. Along a separating direction, they never do.
    centre = np.zeros(design.n_features)
    if design.intercept:
        centre = design.pull(weight[None])[0, :-1] / weight.sum()
    for _ in range(5):
        residual, local = loss.derivatives(scores, target)
        hessian = Hessian(
            hessian_sum(design, loss, local, weight, centre), centre, objective.ridge, 1
        )
        delta = design.scores(hessian.solve(design.pull(residual * weight)))
        objective.count(2 * design.size)
        if not loss.reach(delta)[weight > 0].max() > 0.1:
            return False
        scores = scores - delta
    return True
