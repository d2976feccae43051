"""The Hessian through its products."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array


class Hessian(NamedTuple):
    """Of the objective's smooth part, at ``w``."""

    objective: LinearObjective
    w: Array

    def product(self, direction: Array) -> Array:
        objective, w = self
        loss = objective.loss

        def block(terms: Terms) -> Found:
            curvature, design = terms.derivatives(loss, w)[1], terms.design
            if not loss.is_shift_invariant:
                return Found([design.gram_product(curvature[0] * terms.weight, direction)])
            product = loss.hessian_product(curvature, design.matvec(direction))
            return Found([design.rmatvec(np.multiply(product, terms.weight, out=product))])

        objective.count(objective.size)
        product: Array = objective.sweep(block).sums[0]
        product /= objective.total_weight
        return np.add(product, objective.penalty.ridge * direction, out=product)
