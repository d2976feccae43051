"""Rows so far out that their curvature drowns the others' in any sum.

The preconditioner is made without them, and then corrected for them exactly, by the Woodbury
identity.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._linear.wide.preconditioner import Preconditioner
from cfsm_sklearn._typing import Array

#: An outlier's weighted squared norm is this many times that of nine rows in ten.
FAR = 1e6
#: The most outliers times outputs, and the most numbers in their roots.
MAX_ROOTS, MAX_ENTRIES = 400, 20_000_000


class Outliers(NamedTuple):
    blocks: list[Terms]
    #: The objective of the other rows.
    rest: LinearObjective

    @classmethod
    def of(cls, objective: LinearObjective) -> Outliers | None:
        def block(terms: Terms) -> Found:
            size = terms.design.sum_squares() * terms.weight
            return Found([[size], [terms.serial]])

        size, serial = map(np.concatenate, objective.sweep(block).sums)
        far, count = serial[size > FAR * np.quantile(size, 0.9)], objective.loss.n_outputs
        if not 0 < len(far) * count <= min(MAX_ROOTS, MAX_ENTRIES / count / objective.width):
            return None
        found = objective.sweep(lambda terms: Found([[terms.copy(np.isin(terms.serial, far))]]))
        rest = objective.view_through(lambda terms: terms.where(~np.isin(terms.serial, far)))
        return cls([terms for terms in found.sums[0] if terms.size], rest)

    def roots(self, w: Array) -> Array:
        """Arrays of the weights' shape, whose outer products add up to the outliers' Hessian."""
        loss, parts = self.rest.loss, []
        for terms in self.blocks:
            roots = loss.hessian_roots(terms.derivatives(loss, w)[1])
            roots = roots * np.sqrt(terms.weight / self.rest.total_weight)
            parts.append(
                np.einsum("rki,ij->irkj", roots, terms.design.dense()).reshape(-1, *w.shape)
            )
        return np.concatenate(parts)


class Corrected:
    """A preconditioner's ``solve``, for its Hessian plus the outer products of ``roots``."""

    def __init__(
        self, base: Preconditioner, roots: Array, sums_to_zero: bool, free: Array | None
    ) -> None:
        self._preconditioner, self._options = base, (sums_to_zero, free)
        roots = roots if free is None else roots * free
        solved, roots = np.array(list(map(self._base, roots))), roots.reshape(len(roots), -1)
        values, vectors = np.linalg.eigh(roots @ solved.T)
        kept = values > max(1e-14 * values[-1], 1e-3)
        mixing = (vectors[:, kept] / np.sqrt(values[kept])).T
        #: Orthonormal under the base, and the base's ``solve`` of each.
        self._stiff, self._solved = mixing @ roots, mixing @ solved
        self._values = values[kept]

    def _base(self, gradient: Array) -> Array:
        return self._preconditioner.solve(gradient, *self._options).ravel()

    def __call__(self, gradient: Array) -> Array:
        along = self._solved @ gradient.ravel()
        step = self._base(gradient - (along @ self._stiff).reshape(gradient.shape))
        # What rounding has left along a stiff direction is larger than what belongs there.
        step += (along / (1 + self._values) - self._stiff @ step) @ self._solved
        return step.reshape(gradient.shape)
