"""Minimise a quadratic plus the L1 term, within the bounds, by projected Newton steps.

Each round fixes a *face*: the sign of every coefficient, and which ones rest at 0 or at a bound.
The objective is quadratic there, so one linear solve gives its minimum. The step is projected back
on the face, which puts coefficients exactly at 0 or at their bounds. Where such steps
fall short, as they do with more features than rows, coordinate descent finds a better face.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._typing import Array

#: So many weights can leave the edge of a face in a round, and half as many as are inside it.
MIN_ENTERING = 10
#: Rounds before each begins with coordinate descent.
EASY_ROUNDS = 1


class Quadratic(Protocol):
    """The Hessian of the objective's smooth part."""

    #: Whether ``solve`` is cheap enough to repeat for a better face.
    is_direct: bool

    def product(self, direction: Array) -> Array: ...

    def solve(self, gradient: Array, free: Array) -> Array:
        """The inverse of its ``free`` rows and columns, times ``gradient``. 0 elsewhere."""

    def descend(self, w: Array, gradient: Array) -> Array | None:
        """The weights after some coordinate descent, if it has a way to run that."""


def minimise(
    w: Array,
    gradient: Array,
    quadratic: Quadratic,
    penalty: Penalty,
    is_enough: Callable[[Array, Array], bool],
    max_rounds: int,
) -> tuple[Array, Array]:
    """New weights, and the quadratic's gradient there. ``is_enough`` judges such a pair."""
    is_hard = False
    for number in range(max_rounds):
        last = w
        lower_w = quadratic.descend(w, gradient) if is_hard or number >= EASY_ROUNDS else None
        if lower_w is not None:
            w, gradient = lower_w, gradient + quadratic.product(lower_w - w)
        found = _newton_on_face(w, gradient, quadratic, penalty)
        if found is not None:
            w, gradient = found[0], gradient + found[1]
        if is_enough(w, gradient) or (found is None and is_hard and _is_same(lower_w, last)):
            break
        is_hard |= found is None
    return w, gradient


def _is_same(new: Array | None, old: Array) -> bool:
    return new is None or np.allclose(new, old, 1e-15, 0)


def choose_entering(push: Array, is_in: Array, at_least: int = MIN_ENTERING) -> Array:
    """Those that are in, and those of the rest with the most push. Too many at once would make
    the Hessian singular, where there are more features than rows."""
    push, most = np.where(is_in, 0, push), np.count_nonzero(is_in) // 2 + at_least
    if np.count_nonzero(push > 0) <= most:
        return is_in | (push > 0)
    return is_in | (push >= np.partition(push[push > 0], -most)[-most])


def _newton_on_face(
    w: Array, gradient: Array, quadratic: Quadratic, penalty: Penalty
) -> tuple[Array, Array] | None:
    slope = penalty.least_subgradient(w, gradient)
    if not slope.any():
        return None
    lower, upper = penalty.face(w, slope)
    free = choose_entering(np.abs(penalty.unscale(slope)), (lower < w) & (w < upper))
    direction = -quadratic.solve(slope, free)
    while quadratic.is_direct:
        blocked = ((w <= lower) & (direction < 0)) | ((w >= upper) & (direction > 0))
        if not blocked.any():
            break
        free &= ~blocked
        direction = -quadratic.solve(slope, free)
    return _search_projected(w, slope, direction, (lower, upper), quadratic)


def _search_projected(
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
