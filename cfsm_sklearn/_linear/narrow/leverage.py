"""A bound on how far a step of the weights can move any row's scores, without reading the rows.

For any positive definite ``M``, Cauchy-Schwarz gives ``|x·e| <= |x| |e|``, with the length of ``x``
under the inverse of ``M`` and that of ``e`` under ``M``. A recent Hessian makes that tight,
once it is stiffened along the few rows that would otherwise set the bound.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from cfsm_sklearn._linear.design import Design, design_of
from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._linear.narrow.basis import Basis
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._rows.batch import stack_batches
from cfsm_sklearn._typing import Array

#: Added to the diagonal, relatively. It keeps the inverse exact to far better than ``MARGIN``.
JITTER, MARGIN = 1e-7, 1.01
#: The rows of highest leverage that the metric is fitted to: this share, and this many a column.
HEAVY_SHARE, HEAVY_PER_COLUMN = 0.2, 40
#: Rank-one updates of the inverse, and the most that one may lower a leverage by. Beyond these,
#: rounding could pass the margin.
MAX_UPDATES, MAX_FALL = 200, 1e3


class Leverage(NamedTuple):
    metric: Array
    inverse: Array
    #: At least the largest ``x @ inverse @ x`` of the rows held.
    largest: float = 0.0
    n_updates: int = 0

    @classmethod
    def of(cls, objective: LinearObjective, hessian: Array, basis: Basis | None) -> Leverage | None:
        """None if rounding has spoilt the Hessian."""
        count = objective.loss.n_outputs
        metric = hessian.reshape(count, -1, count, len(hessian) // count).trace(axis1=0, axis2=2)
        if basis is None:
            metric += np.diag(objective.penalty.ridge * objective.total_weight)
        if (plain := cls._invert(metric)) is None:
            return None
        share = min(HEAVY_SHARE, HEAVY_PER_COLUMN * len(metric) / objective.size)

        def block(terms: Terms) -> Found:
            design = terms.design if basis is None else terms.design.transformed(basis.matrix)
            forms = design.quadratic_forms(plain.inverse)
            light = np.partition(forms, place := int((1 - share) * (terms.size - 1)))[place]
            return Found(
                [[design.select(np.flatnonzero(forms > light)).table()]], [light, forms.max()]
            )

        objective.count(objective.size)
        (heavy,), (light, largest) = objective.sweep(block)
        fitted = None
        if largest > 4 * light > 0 and objective.size > 20 * len(metric):
            fitted = plain._fit_to(design_of(stack_batches(heavy), False), light)
        return fitted or plain._replace(largest=largest)

    @classmethod
    def _invert(cls, metric: Array) -> Leverage | None:
        diagonal = metric.diagonal()
        metric = metric + np.diag(np.where(diagonal > 1e-200, JITTER * diagonal, 1.0))
        factor, failed = lapack.dpotrf(metric, 1)
        if failed or not (factor.diagonal() ** 2 > JITTER / 2 * diagonal).all():
            return None
        root = lapack.dtrtri(factor, 1)[0]
        return cls(metric, root.T @ root)

    def _fit_to(self, heavy: Design, light: float) -> Leverage | None:
        """Add the heavy rows to the metric, with weights that bring their leverage near ``light``.

        That only lowers the other rows'. These are two multiplicative steps towards the least
        ellipsoid around the rows.
        """
        forms, fitted = heavy.quadratic_forms(self.inverse), None
        weight = np.full(heavy.size, 0.2 * heavy.width / heavy.size / light)
        for _ in range(2):
            weight = np.minimum(weight * (forms / light) ** 1.5, 1 / light)
            if (fitted := self._invert(self.metric + heavy.grams(weight[None])[0])) is None:
                return None
            forms = heavy.quadratic_forms(fitted.inverse)
        return fitted and fitted._replace(largest=1.3 * np.maximum(forms.max(), light))

    def with_rows(self, design: Design, basis: Basis | None) -> Leverage:
        design = design if basis is None else design.transformed(basis.matrix)
        forms, (metric, inverse, largest, n_updates) = design.quadratic_forms(self.inverse), self
        top = float(forms[forms.argmax()])  # which is NaN if any is
        if top <= largest:
            return self
        heavy = np.flatnonzero(forms > largest)
        n_updates += len(heavy)
        if (
            not 1.2 * largest < top < MAX_FALL * largest
            or len(heavy) > 10
            or n_updates > MAX_UPDATES
        ):
            return self._replace(largest=top)
        for row in design.select(heavy).dense():  # by the Sherman-Morrison formula
            solved = inverse.dot(row)
            if (form := solved.dot(row)) > largest:
                weight = 2 / largest - 1 / form
                metric = metric + np.outer(weight * row, row)
                inverse = inverse - np.outer(weight / (1 + weight * form) * solved, solved)
        return Leverage(metric, inverse, largest, n_updates)

    def deviation(self, loss: Loss, step: Array) -> float:
        """The most that ``step`` adds to any row's deviation."""
        gram = step.dot(self.metric).dot(step.T)
        return MARGIN * math.sqrt(self.largest) * loss.largest_deviation(gram)


class Probe(NamedTuple):
    """A step whose effect on every row was measured, by one product with the design matrix.

    That is several times less than the leverages allow, and leaves them only the rest of a later
    step to bound.
    """

    #: In the coordinates of the sums, and as a change of the weights.
    step: Array
    change: Array
    #: At least what it adds to the deviation of any row held.
    deviation: float = 0.0

    @classmethod
    def of(cls, objective: LinearObjective, step: Array, basis: Basis | None) -> Probe:
        probe, loss = cls(step, step if basis is None else step @ basis.matrix.T), objective.loss
        objective.count(objective.size)
        return probe._replace(deviation=objective.peak(lambda rows: probe._largest(loss, rows)))

    def with_rows(self, loss: Loss, design: Design) -> Probe:
        largest = self._largest(loss, design)
        return self if largest <= self.deviation else Probe(self.step, self.change, largest)

    def _largest(self, loss: Loss, design: Design) -> float:
        moves = design.matvec(self.change)
        moves = np.ptp(moves, axis=0) if loss.is_shift_invariant else np.abs(moves[0], moves[0])
        return MARGIN * float(moves[moves.argmax()])
