"""The Hessian through its products, from all the rows or from a sample of them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array

#: A sample has about this many rows a feature, and at least the second number.
ROWS_PER_FEATURE, MIN_ROWS = 6, 4000


class Hessian(NamedTuple):
    """Of the objective's smooth part, at ``w``."""

    objective: LinearObjective
    w: Array

    @classmethod
    def sampled(cls, objective: LinearObjective, w: Array) -> Hessian:
        """Rows are drawn in proportion to their curvature. A poor sample costs only time."""
        loss, wanted = objective.loss, max(ROWS_PER_FEATURE * objective.n_features, MIN_ROWS)
        if objective.size < 1.2 * wanted or not objective.is_local:
            return cls(objective, w)

        def block(terms: Terms) -> Found:
            return Found(
                [[loss.diagonal(terms.derivatives(loss, w)[1]).sum(axis=0) * terms.weight]]
            )

        sizes, blocks = objective.sweep(block).sums[0], []
        scale = wanted / sum(size.sum() for size in sizes)
        for terms, size in zip(objective.blocks(), sizes, strict=True):
            chance = np.minimum(scale * size, 1)
            if len(rows := systematic_sample(chance)):
                blocks.append(part := terms.select(rows).with_weight((terms.weight / chance)[rows]))
                if objective.keeps_scores:
                    part.kept(w, "scores", terms.scores(w).take(rows, axis=1).view)
        return cls(objective.on_rows(blocks, objective.total_weight) if blocks else objective, w)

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


def systematic_sample(chance: Array) -> Array:
    """Rows drawn with these inclusion probabilities, at even steps along their running total."""
    return np.flatnonzero(np.diff(np.floor(chance.cumsum() + 0.5), prepend=0))
