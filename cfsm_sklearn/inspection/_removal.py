"""How the objective changes when some rows leave, apart from losing their losses.

Under ``alpha`` the penalty weighs against the mean loss, so against the sum it gets lighter. Under
``class_weight="balanced"``, the other rows of their class get heavier.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array


class Factors(NamedTuple):
    """For each group of rows, what multiplies the penalty, and each class code's losses."""

    penalty: Array
    by_class: Array | None

    def coefficients(self) -> Array:
        """Of ``Removal.gradients``, in the gradient of the objective that the rows leave."""
        by_class = [] if self.by_class is None else [self.by_class - 1]
        return np.column_stack([np.ones(len(self.penalty)), self.penalty - 1, *by_class])

    def of_rows(self, y: Array) -> Array:
        """Of shape (groups, rows in each)."""
        count = len(self.penalty)
        if self.by_class is None:
            return np.ones((count, len(y) // count))
        return np.take_along_axis(self.by_class, y.reshape(count, -1), axis=1)


class Removal(NamedTuple):
    has_C: bool
    is_balanced: bool

    def factors(self, objective: LinearObjective, terms: Terms, count: int) -> Factors:
        """For ``count`` groups of one size, which follow one another in ``terms``."""
        weight, total, class_weight = terms.weight, objective.total_weight, objective.class_weight
        if not self.is_balanced or class_weight is None:
            share = weight.reshape(count, -1).sum(axis=1) / total
            return Factors(np.ones(count) if self.has_C else 1 - share, None)
        leaving = np.zeros((count, len(class_weight)))
        np.add.at(leaving, (np.arange(count).repeat(terms.size // count), terms.y), weight)
        staying = 1 - leaving / np.maximum(objective.statistics.weight * class_weight, 1e-300)
        share = (leaving / class_weight).sum(axis=1) / total
        by_class = np.divide(1, staying, out=np.ones(staying.shape), where=staying > 1e-9)
        return Factors(1 / (1 - share) if self.has_C else np.ones(count), by_class)

    def gradients(self, objective: LinearObjective, w: Array) -> list[Array]:
        """As sums: of the objective, which is nearly 0, of the penalty, and of each class."""
        loss, penalty = objective.loss, objective.penalty
        codes = range(len(objective.statistics.weight)) if self.is_balanced else [None]

        def block(terms: Terms) -> Found:
            residual = terms.derivatives(loss, w)[0] * terms.weight
            parts = (residual if code is None else residual * (terms.y == code) for code in codes)
            return Found(list(map(terms.design.rmatvec, parts)))

        by_class = objective.sweep(block).sums
        pull = objective.total_weight * (penalty.ridge * w + penalty.lasso * np.sign(w))
        return [sum(by_class, pull), pull, *(by_class if self.is_balanced else [])]

    def without(self, objective: LinearObjective, terms: Terms) -> LinearObjective:
        """The objective that lacks these rows, up to a constant factor."""
        penalty, by_class = self.factors(objective, terms, 1)
        serials, most = terms.serial, 1.0 if by_class is None else by_class.max()

        def view(block: Terms) -> Terms:
            block = block.where(~np.isin(block.serial, serials))
            return (
                block
                if by_class is None
                else block.with_weight(block.weight * by_class[0, block.y])
            )

        usage = np.asarray((terms.where(terms.weight > 0).design.table() != 0).sum(axis=0))
        return objective.view_through(
            view,
            penalty=objective.penalty.rescale_by(penalty[0]),
            null=objective.null._replace(loss=objective.null.loss * most),
            usage=np.maximum(objective.usage - usage[: objective.n_features], 0),
        )
