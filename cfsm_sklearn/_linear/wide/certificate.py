"""The duality gap, from exact sums over all the rows.

The dual point is the gradient of the rows' expansions at ``w``, after the Newton step on the
intercepts alone. It adds up to 0, as the dual asks of it when the intercepts have no penalty.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.losses import JITTER, ROUNDING, gap_factor
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array


class Certificate(NamedTuple):
    w: Array
    gap: float
    #: Of the expansions plus the L2 term, at these weights. The intercepts' is 0.
    gradient: Array
    #: The same without the L2 term, as a sum over the rows.
    losses_gradient: Array
    #: How much the step on the intercepts is predicted to have gained.
    decrease: float


def certify(objective: LinearObjective, w: Array, step: Array | None = None) -> Certificate:
    """For ``w``, with its intercepts improved.

    With ``step``, it is for ``w + step`` and allows for rounding, which takes three more products.
    That dual point is not rounded to what the weights can hold, which extreme features need.
    """
    loss, penalty, total = objective.loss, objective.penalty, objective.total_weight
    name = object()  # an ``id`` of the step could be an earlier step's too

    def moved(terms: Terms) -> Array | float:
        return 0.0 if step is None else terms.kept(w, name, lambda: terms.design.matvec(step))

    def dual(terms: Terms, delta: Array | float) -> Array:
        residual, curvature = terms.derivatives(loss, w)
        if np.ndim(delta):
            residual = residual + loss.hessian_product(curvature, delta)  # type: ignore[arg-type]
        return residual * terms.weight

    def on_intercepts(terms: Terms) -> Found:
        hessian = loss.intercept_hessian(terms.derivatives(loss, w)[1], terms.weight)
        return Found([dual(terms, moved(terms)).sum(axis=1), hessian])

    shift, second_order, offset = np.zeros((len(w), 1)), 0.0, 0.0
    if objective.intercept:
        slope, hessian = objective.sweep(on_intercepts).sums
        shift[:, 0] = _intercept_step(slope, hessian)
        second_order = abs(slope @ shift[:, 0])
        # An intercept that cancels a large feature leaves its rounding error in every row's score.
        offset = ROUNDING * math.sqrt((hessian.diagonal() * w[:, -1] ** 2).sum() / total)
    # If every row moves alike, the lemma's sum is known already.
    is_uniform = step is None and loss.is_self_concordant and not loss.is_quadratic

    def block(terms: Terms) -> Found:
        scores, curvature = terms.scores(w), terms.derivatives(loss, w)[1]
        delta = moved(terms) + shift
        gap = overshoot = 0.0
        if not is_uniform and not loss.is_quadratic:
            rest = curvature, scores + delta, terms.target, terms.weight
            gap, overshoot = loss.remainder(scores, *rest)[:2]
        factors = dual(terms, delta)
        sums = [gap, terms.design.rmatvec(factors)]
        if step is not None:
            sums.append(terms.design.rmatvec(np.abs(factors), 1))
            sums.append(terms.design.rmatvec(loss.diagonal(curvature) * terms.weight, 2))
        return Found(sums, [overshoot])

    objective.count(objective.size)
    (gap, losses_gradient, *gross), (overshoot,) = objective.sweep(block)
    if is_uniform:
        deviation = loss.deviation(np.zeros(shift.shape), shift)[0]
        gap = gap_factor(deviation) * deviation**2 * second_order
    new = w.copy() if step is None else penalty.clip_to_bounds(w + step)
    new[:, objective.n_features :] += shift
    gradient = losses_gradient / total + penalty.ridge * new
    gradient[:, objective.n_features :] = 0
    ceiling = objective.ceiling()
    gaps = penalty.gaps(new, gradient, ceiling)
    if gross:
        # What rounding hides in a gradient is the exact gradient for features that differ in their
        # last digits. That changes the objective by at most this noise times the coefficient.
        noise = ROUNDING * gross[0] / total
        nearer = gradient - penalty.least_subgradient(new, gradient).clip(-noise, noise)
        price = 2 * (noise * np.abs(new))[:, : objective.n_features]
        gaps = np.minimum(gaps, penalty.gaps(new, nearer, ceiling) + price)
        # Large features, which bring a proof here, may also cancel each other in a score.
        sizes = (np.sqrt(gross[1] / total) * np.abs(new)).sum(axis=1)
        offset = ROUNDING * float(np.linalg.norm(sizes))
    by_l1 = math.inf
    if penalty.l1:
        by_l1 = penalty.bound_by_l1(new, gradient, np.fmin(objective.value(w), ceiling))
    gap = gap / total + overshoot * ceiling + np.fmin(gaps.sum(), by_l1)
    gap = np.square(math.sqrt(gap) + offset) if gap >= 0 and offset >= 0 else math.inf
    return Certificate(new, float(gap), gradient, losses_gradient, second_order / total / 2)


def _intercept_step(gradient: Array, hessian: Array) -> Array:
    if len(hessian) == 1:
        return -gradient / hessian[0]
    # The class with the most curvature stays put, which fixes the shift that changes no loss.
    free, step = np.arange(len(hessian)) != hessian.diagonal().argmax(), np.zeros(len(hessian))
    hessian = hessian + np.diag(np.maximum(JITTER * hessian.diagonal(), 1e-300))
    step[free] = -np.linalg.solve(hessian[free][:, free], gradient[free])
    return step - step.mean()
