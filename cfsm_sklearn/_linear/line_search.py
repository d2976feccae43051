"""Where to start, and how far to go along a Newton step."""

from __future__ import annotations

import math

import numpy as np

from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array

#: The most that a step is lengthened. On an exponential tail, Newton's steps are far too short.
MAX_LENGTH = 4.0
MAX_TRIALS = 120


def better_start(objective: LinearObjective, w: Array) -> Array:
    """``w``, unless the null model is better, as it is once a gross outlier has come."""
    ceiling = objective.ceiling()
    return w if objective.value(w) <= ceiling * (1 + 1e-9) else objective.baseline()


def line_search(objective: LinearObjective, w: Array, target: Array) -> tuple[float, Array]:
    """How much of the way to ``target`` to go, and the weights there. 0 if that way is uphill.

    The objective is convex, so wherever its slope is still negative, it has fallen. An outlier can
    put the minimum in a very narrow bend, which the next Hessian sees only from inside. So a
    shortened step goes on until the slope has at least halved.
    """
    loss, penalty, direction = objective.loss, objective.penalty, target - w

    def slope(length: float) -> float:
        def block(terms: Terms) -> Found:
            start = terms.scores(w)
            delta = terms.kept(target, ("from", id(w)), lambda: terms.scores(target) - start)
            if length in (0, 1):
                residual = terms.derivatives(loss, target if length else w)[0]
            else:
                residual = loss.derivatives(start + length * delta, terms.target)[0]
            return Found([np.vecdot(residual * terms.weight, delta).sum()])

        losses = objective.sweep(block).sums[0] / objective.total_weight
        return float(losses + penalty.slope(w + max(length, 1e-200) * direction, direction))

    before = objective.value(w)
    after = objective.value(target)
    if after <= before * (1 + 1e-14):
        length = 1.0
        may_extend = penalty.is_smooth and not loss.is_quadratic
        if may_extend and before - after > 1e-13 * before and slope(1) < 0.25 * slope(0) < 0:
            while length < MAX_LENGTH and slope(2 * length) < 0:
                length *= 2
        return length, target if length == 1 else w + length * direction
    first = slope(0)
    if not -math.inf < first < 0:
        return 0.0, w
    low, high = 0.0, 1.0
    for _ in range(MAX_TRIALS):
        # Down by ever larger factors until a slope is negative, and then by bisection.
        length = math.sqrt(low * high) if low else high * min(max(high, 1e-8), 0.5)
        found = slope(length)
        low, high = (length, high) if found <= 0 else (low, length)
        if first / 2 <= found <= 0 or high - low <= 1e-15 * high:
            break
    return low, penalty.clip_to_bounds(w + low * direction)
