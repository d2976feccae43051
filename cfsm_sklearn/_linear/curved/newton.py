"""Minimise a surrogate by Newton steps, each from preconditioned conjugate gradients."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._linear.curvature import Curvature, Factored
from cfsm_sklearn._linear.curved.surrogate import Point, Surrogate
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._typing import Array

MAX_STEP = 16.0
#: A step is short if it moves no sampled row's scores by this much.
SHORT = 0.1


class Step(NamedTuple):
    direction: Array
    #: The sampled rows' scores under ``direction``.
    delta: Array
    #: Twice the decrease that the quadratic model predicts.
    energy: float
    #: An estimate of the decrease that an exact solve would add to that.
    unsolved: float
    stretch: float
    n_products: int


class Descent(NamedTuple):
    w: Array
    #: Estimates of the gap left by stopping here, and by the sample.
    unsolved: float
    noise: float
    decrease: float
    stretch: float
    #: The most that a sampled row's scores have moved from the anchor's.
    from_anchor: float

    @property
    def error(self) -> float:
        return self.unsolved + self.noise


def descend(
    model: Surrogate, w: Array, goal: float, max_noise: float, stretch: float, max_products: int
) -> Descent:
    """Step from ``w``, once at least, until ``goal`` is met or the sample is the larger error."""
    point = model.at(w)
    gradient, noise = model.gradient(point)
    solved = model.curvature.solve(gradient)
    decrease, metric = 0.0, (model.curvature, model.objective.alpha)
    while True:
        target = goal if noise <= max_noise else max(goal, noise / 2)
        product = partial(model.product, point)
        step = newton_step(product, *metric, gradient, solved, target, stretch, max_products)
        stretch, max_products = step.stretch, max_products - step.n_products
        if not step.energy:
            unsolved = step.unsolved
            break
        blocked = model.is_blocked(point, step.delta)
        reach = float(model.loss.reach(step.delta).max(initial=0))
        unsolved = step.unsolved + reach**2 * step.energy
        if (
            model.has_own_hessian
            and reach < SHORT
            and unsolved <= goal
            and step.energy <= 100 * goal
        ):
            # Neither the curvature nor the sample's error can have changed much over such a step.
            point = point._replace(w=point.w + step.direction, scores=point.scores + step.delta)
            decrease, solved = decrease + step.energy / 2, 0 * solved
            break
        length, point = _advance(model, point, step, reach)
        decrease += step.energy * min(length, 1) / 2
        gradient, noise = model.gradient(point)
        solved = model.curvature.solve(gradient)
        # The gap before the step bounds the gap after it, which rounding in a giant may obscure.
        before = step.energy / 2 + step.unsolved
        unsolved = min(before, _gap(*metric, gradient, float(np.vdot(gradient, solved)), stretch))
        if blocked:
            unsolved = np.inf
        hopeless = noise > max_noise and min(unsolved, decrease) <= noise
        if unsolved <= goal or hopeless or max_products <= 0:
            break
    w, (from_anchor, strayed) = point.w, model.strayed(point)
    if unsolved <= goal and model.has_own_hessian and not strayed:
        w = w - solved  # one more step, which is already computed and too short to need a check
    if strayed and model.is_sampled:
        unsolved = np.inf
    return Descent(w, unsolved, noise, decrease, stretch, from_anchor)


def swept_step(
    objective: LinearObjective,
    curvature: Curvature,
    w: Array,
    gradient: Array,
    max_products: int,
    forcing: float,
) -> Array:
    """A Newton step on ``g`` itself, at a full pass for each product."""

    def product(direction: Array) -> tuple[Array, float]:
        return objective.hessian_product(w, direction), 0.0

    start = gradient, curvature.solve(gradient)
    step = newton_step(product, curvature, objective.alpha, *start, 0, 1, max_products, forcing)
    return step.direction


def newton_step(
    times_hessian: Callable[[Array], tuple[Array, Any]],
    curvature: Curvature,
    alpha: float,
    gradient: Array,
    solved: Array,
    goal: float,
    stretch: float,
    max_products: int,
    forcing: float = 0.1,
) -> Step:
    """Solve to ``goal``, or until the unsolved part is ``forcing`` times the solved one."""
    direction = np.zeros_like(gradient)
    delta: Any = 0.0
    residual, search = gradient.copy(), -solved
    first = size = float(np.vdot(gradient, solved))
    sizes, gains = np.empty(0), np.empty(0)
    unsolved = _gap(curvature, alpha, residual, size, stretch)
    while size > 0 and len(gains) < max(max_products, 1):
        product, scores = times_hessian(search)
        bend = float(np.vdot(search, product))
        if not bend > 0:
            break
        length = size / bend
        direction += length * search
        delta += length * scores
        residual += length * product
        # Each residual so far has turned out to be worth at least its gain.
        sizes, gains = np.append(sizes, size), np.append(gains, 0) + length * size
        stretch = max(stretch, float((gains / sizes).max()))
        solved = curvature.solve(residual)
        previous, size = size, float(np.vdot(residual, solved))
        unsolved = _gap(curvature, alpha, residual, size, stretch)
        # Every call takes effect: the gradient must shrink even if it began within the goal.
        if unsolved <= forcing * gains[0] / 2 or (unsolved <= goal / 2 and size <= first / 10):
            break
        search = (size / previous) * search - solved
    energy = float(gains[0]) if len(gains) else 0.0
    return Step(direction, delta, energy, unsolved, stretch, len(gains))


def _gap(curvature: Curvature, alpha: float, gradient: Array, size: float, stretch: float) -> float:
    """Estimate ``gradient' H^-1 gradient / 2`` from ``size``, the same under the stand-in."""
    if not isinstance(curvature, Factored) or curvature.rotation is not None:
        return max(size, 0) * stretch
    # A diagonal misses correlations by any factor, so only the penalty's bound is safe. The guess
    # takes over where a feature is so large that its gradient is all rounding error.
    if not alpha:
        return 1e6 * size
    return min(1e12 * size, size + curvature.penalised_norm(gradient) / (2 * alpha))


def _advance(model: Surrogate, point: Point, step: Step, reach: float) -> tuple[float, Point]:
    """Search along the step. The scores are linear in its length, so no row is read."""
    pulled = model.weight * step.delta
    # The slope is linear in the length, apart from the sampled losses.
    linear = step.energy - float(np.vdot(pulled, model.loss.bend(point.local, step.delta)))
    moved = point

    def slope(length: float) -> float:
        nonlocal moved
        moved = model.at(point.w + length * step.direction, point.scores + length * step.delta)
        losses = float(np.vdot(pulled, moved.residual - point.residual))
        return length * linear + losses - step.energy

    if reach < SHORT:  # curvature is nearly constant along the step
        return 1.0, model.at(point.w + step.direction, point.scores + step.delta)
    return line_search(slope, -step.energy, reach), moved


def line_search(slope: Callable[[float], float], initial: float, reach: float) -> float:
    """A length at which a convex function has fallen and nearly levelled; ``slope``'s last."""
    low, high, low_slope, high_slope = 0.0, np.inf, initial, 0.0
    length = 1.0
    for attempt in range(200):
        now = slope(length)
        # Past the minimum, a fall is certain only if the curvature has stayed about the same.
        if 0.2 * initial <= now <= (-0.2 * initial if length * reach <= 1 else 0):
            return length
        if now < 0:
            if length >= MAX_STEP:
                return length
            low, low_slope = length, now
        else:
            high, high_slope = length, now
        if high == np.inf:
            length *= 2
        elif attempt % 2 or not np.isfinite(high_slope):
            length = (low + high) / 2 if low else high / 8
        else:
            length = low + (high - low) * (0.05 * initial - low_slope) / (high_slope - low_slope)
        if not low < length < high and high < np.inf:
            length = (low + high) / 2
            if not low < length < high:
                break
    slope(low)
    return low
