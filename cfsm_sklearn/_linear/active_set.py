"""Minimise a quadratic plus the L1 term, within the bounds, by projected Newton steps.

Each round fixes a *face*: the sign of every coefficient, and which ones rest at 0 or at a bound.
The objective is quadratic there, so one linear solve gives its minimum. The step is projected back
on the face, which puts coefficients exactly at 0 or at their bounds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._typing import Array


class Quadratic(Protocol):
    """The Hessian of the objective's smooth part."""

    #: Whether ``solve`` is cheap enough to repeat for a better face.
    is_direct: bool

    def product(self, direction: Array) -> Array: ...

    def solve(self, gradient: Array, free: Array) -> Array:
        """The inverse of its ``free`` rows and columns, times ``gradient``. 0 elsewhere."""


def minimise(
    w: Array,
    gradient: Array,
    quadratic: Quadratic,
    penalty: Penalty,
    is_enough: Callable[[Array, Array], bool],
    max_rounds: int,
) -> tuple[Array, Array]:
    """New weights, and the quadratic's gradient there. ``is_enough`` judges such a pair."""
    for _ in range(max_rounds):
        slope = penalty.least_subgradient(w, gradient)
        lower, upper = penalty.face(w, slope)
        free = (slope != 0) | ((lower < w) & (w < upper))
        if not slope.any():
            break
        direction = -quadratic.solve(slope, free)
        while quadratic.is_direct:
            blocked = ((w <= lower) & (direction < 0)) | ((w >= upper) & (direction > 0))
            if not blocked.any():
                break
            free &= ~blocked
            direction = -quadratic.solve(slope, free)
        found = _projected_search(w, slope, direction, (lower, upper), quadratic)
        if found is None:
            break
        w, gradient = found[0], gradient + found[1]
        if is_enough(w, gradient):
            break
    return w, gradient


def _projected_search(
    w: Array, slope: Array, direction: Array, face: tuple[Array, Array], quadratic: Quadratic
) -> tuple[Array, Array] | None:
    """Lower weights on the face, and the change of the gradient. None if rounding hides the way."""
    length, first_edge = 1.0, None
    while True:
        trial = (w + length * direction).clip(*face) + 0.0  # no negative zeros
        step = trial - w
        change = quadratic.product(step)
        descent = np.vdot(slope, step)
        if descent < 0 and np.vdot(step, change) / 2 <= -0.999 * descent:
            return trial, change
        if first_edge is None:  # up to there, nothing that moves is projected
            room = np.where(direction < 0, face[0], face[1]) - w
            moving = (direction != 0) & (room != 0)
            first_edge = (room[moving] / direction[moving]).min(initial=1) * (1 + 1e-12)
        if not length > first_edge / 1000:
            return None
        shorter = length * min(max(length, 1e-4), 0.5)
        length = max(shorter, first_edge) if length > first_edge else length / 4
