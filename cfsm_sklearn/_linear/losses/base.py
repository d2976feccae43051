"""What the solvers ask of a loss, and the lemma that their proofs rest on.

Expand a row's loss ``l`` to second order at the scores ``z``, with pointwise Hessian ``H``. At
``s = z + δ`` the expansion has the gradient ``u = l'(z) + H δ``. Used as the row's dual variable,
it leaves the Fenchel-Young gap ``F = l(s) + l*(u) - u s``. If ``|l'''| <= l''``, and ``r = |δ|`` is
below 1, then

    F <= δᵀHδ ψ(r) / r²,   ψ(r) = exp(-r) + (1 - r) log(1 - r) - (1 - r)²,  about r⁴ / 8.

For softmax the same holds with the range of ``δ`` as ``r``. We call ``r`` the row's *deviation*.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np

from cfsm_sklearn._linear.design import Design
from cfsm_sklearn._typing import Array

#: The lemma needs a deviation below 1. This leaves room for rounding.
MAX_DEVIATION = 0.9
#: The relative error allowed for in a sum or a product.
ROUNDING = 2e-15
#: Added to the diagonal of the intercepts' Hessian, relatively. It is of the size of rounding
#: error, which otherwise makes that singular where a class has next to no curvature.
JITTER = 1e-14


def gap_factor(deviation: float) -> float:
    """An upper bound on ``ψ(r) / r⁴`` for ``r`` up to this. Infinite where the lemma fails."""
    if not deviation <= MAX_DEVIATION:
        return math.inf
    r = max(deviation, 0.05)  # it rises with r, and below this the formula cancels
    return (math.exp(-r) + (1 - r) * math.log1p(-r) - (1 - r) ** 2) / r**4


class Remainder(NamedTuple):
    """What the second-order expansions of some rows leave out."""

    #: An upper bound on the weighted sum of their Fenchel-Young gaps.
    gap: float
    #: Their dual variables are feasible once they are divided by 1 plus this.
    overshoot: float
    #: Each row's ``r``, and its weight times ``δᵀHδ``.
    deviation: Array
    second_order: Array


class Loss(ABC):
    """A convex loss whose infimum is 0. ``target`` is what ``targets`` returns, with rows last.

    ``curvature`` stands for the rows' pointwise Hessians, in the loss's own terms.
    """

    n_outputs = 1
    #: Whether the expansions are exact.
    is_quadratic = False
    #: Whether the lemma holds. A loss for which it does not has a ``remainder`` of its own.
    is_self_concordant = True
    #: Whether adding one number to all of a row's scores changes nothing. If so, the outputs
    #: interact. Otherwise, they all have the same Hessian.
    is_shift_invariant = False

    @abstractmethod
    def targets(self, y: Array) -> Array: ...

    @abstractmethod
    def value(self, scores: Array, target: Array) -> Array: ...

    @abstractmethod
    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        """The gradient with respect to the scores (the residual), and the curvature."""

    @abstractmethod
    def smoothness(self, scores: Array, target: Array) -> Array | float:
        """For plain gradient steps: a bound on the curvature, or a guide to it if there is none."""

    def hessian_product(self, curvature: Array, delta: Array) -> Array:
        """Each row's Hessian times its column of ``delta``."""
        return curvature * delta

    def diagonal(self, curvature: Array) -> Array:
        """The diagonal of each row's Hessian: one line, unless the outputs interact."""
        return curvature

    def hessian_roots(self, curvature: Array) -> Array:
        """Arrays of the scores' shape, whose outer products add up to each row's Hessian."""
        return np.eye(self.n_outputs)[:, :, None] * np.sqrt(curvature)

    def hessian_sum(self, design: Design, curvature: Array, weight: Array) -> Array:
        """The Hessian of the rows' weighted sum, with respect to the weights."""
        return design.grams(curvature * weight)[0]

    def intercept_hessian(self, curvature: Array, weight: Array) -> Array:
        """``hessian_sum`` for a column of ones."""
        return curvature.dot(weight)[None]

    def deviation(self, points: Array, scores: Array) -> Array:
        return np.abs(scores[0] - points[0])

    def largest_deviation(self, gram: Array) -> float:
        """Of the ``δ = E x`` with ``|x| <= 1``, from ``E Eᵀ``."""
        return math.sqrt(max(gram[0, 0], 0))

    def remainder(
        self, points: Array, curvature: Array, scores: Array, target: Array, weight: Array
    ) -> Remainder:
        """At ``scores``, of the expansions at ``points``, where the rows have this curvature."""
        delta, deviation = scores - points, self.deviation(points, scores)
        second_order = self.hessian_product(curvature, delta)
        second_order *= delta
        second_order = (second_order[0] if len(delta) == 1 else second_order.sum(axis=0)) * weight
        factor = gap_factor(deviation.max(initial=0))
        gap = factor * abs((second_order * deviation).dot(deviation)) if factor < 1 else math.inf
        return Remainder(gap, 0.0, deviation, second_order)

    def separately(self) -> list[Self]:
        """A loss for each output, or this one if the outputs interact."""
        return [self]

    def after_step(self, length: float) -> Self:
        """The loss to expand next, after a line search has taken this share of a Newton step."""
        return self
