"""A bound on how far a step of the weights can move any row's scores, without reading the rows.

For any positive definite ``M``, Cauchy-Schwarz gives ``|x·e| <= |x| |e|``, with the length of ``x``
under the inverse of ``M`` and that of ``e`` under ``M``. A recent Hessian makes that tight.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.design import Design
from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._linear.narrow.basis import Basis
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array

#: Added to the diagonal, relatively. It keeps the inverse exact to far better than ``MARGIN``.
JITTER, MARGIN = 1e-7, 1.01


class Leverage(NamedTuple):
    metric: Array
    inverse: Array
    #: At least the largest ``x @ inverse @ x`` of the rows held.
    largest: float = 0.0

    @classmethod
    def of(cls, objective: LinearObjective, hessian: Array, basis: Basis | None) -> Leverage:
        count = objective.loss.n_outputs
        metric = hessian.reshape(count, -1, count, len(hessian) // count).trace(axis1=0, axis2=2)
        if basis is None:
            metric += np.diag(objective.penalty.ridge * objective.total_weight)
        diagonal = metric.diagonal()
        scale = np.sqrt(np.where(diagonal > 1e-200, diagonal, 1.0))
        # Through its eigenvalues, since rounding in a running sum can leave some below 0.
        values, vectors = np.linalg.eigh(metric / scale / scale[:, None])
        root = np.sqrt(np.maximum(values, 0) + JITTER)
        factor, inverse = vectors * root * scale[:, None], vectors / root / scale[:, None]
        empty = cls(factor @ factor.T, inverse @ inverse.T)
        found = objective.sweep(lambda terms: Found((), [empty.with_rows(terms, basis).largest]))
        objective.count(objective.size)
        return empty._replace(largest=found.peaks[0])

    def with_rows(self, terms: Terms, basis: Basis | None) -> Leverage:
        design = terms.design if basis is None else terms.design.transformed(basis.matrix)
        forms = design.quadratic_forms(self.inverse)
        largest = float(forms[forms.argmax()])  # which is NaN if any is
        return self if largest <= self.largest else self._replace(largest=largest)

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
