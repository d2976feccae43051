"""For every group of rows, one Newton step on the objective that lacks it.

With ``J`` for the group's rows, ``A`` for their weighted pointwise Hessians, ``r`` for their
weighted residuals and ``b`` for what else changes in the gradient, the step ``e`` solves
``(H - JᵀAJ) e = Jᵀr - b``. With ``Q = J H⁻¹ Jᵀ`` and ``c = -J H⁻¹ b``, that is

    u = (I - AQ)⁻¹ (r + Ac),    e = H⁻¹ (Jᵀu - b),    and the scores change by    δ = Qu + c.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.design import Design
from cfsm_sklearn._linear.losses import Huber
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._hessian import Factored, InverseHessian, Probed
from cfsm_sklearn.inspection._removal import Factors, Removal

#: Numbers in the whitened rows that are worked on at once, and the most for one group.
CHUNK, MAX_GROUP = 1 << 20, 1 << 25


class Steps(NamedTuple):
    """By row, on the last axis."""

    #: Of the model that has all the rows.
    scores: Array
    changes: Array
    #: The ``u`` above.
    duals: Array
    leverages: Array
    #: An estimate of how far ``changes`` is from a refit's. Infinite where the step means nothing.
    errors: Array

    @classmethod
    def joined(cls, parts: list[Steps]) -> Steps:
        return cls(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))


class Newton:
    def __init__(
        self, objective: LinearObjective, w: Array, inverse: InverseHessian, removal: Removal
    ) -> None:
        self.objective, self.w, self.inverse, self.removal = objective, w, inverse, removal
        self.gradients, self._penalty_shares = removal.gradients(objective, w), None
        self._has_matrices = False
        if isinstance(inverse, Factored) and objective.loss.is_quadratic:
            # In the penalty's eigenvectors its change only rescales the axes, so squares are exact.
            self._penalty_shares, vectors = np.linalg.eigh(inverse.whiten_penalty())
            inverse.root = inverse.root @ vectors
            self._whitened = np.array(list(map(inverse.whiten_gradient, self.gradients)))
        elif isinstance(inverse, Factored) and inverse.is_well_conditioned and len(w) == 1:
            self._matrix, self._has_matrices = inverse.root[:, 0] @ inverse.root[:, 0].T, True
            self._ridge_matrix = (self._matrix * inverse.ridge) @ self._matrix
        self.solved = list(map(inverse.solve, self.gradients))

    def chunks(self, terms: Terms, size: int = 1) -> Iterator[tuple[Terms, Design]]:
        """Whole groups of ``size`` rows, and their design in the free columns."""
        design, each = self.inverse.restrict(terms.design), size * self.inverse.root[:1].size
        step = size * max(CHUNK // max(each, 1), 1)
        for start in range(0, terms.size, step):
            span = slice(start, start + step)
            yield terms.select(span), design.select(span)

    def steps(self, terms: Terms, size: int = 1) -> Steps:
        """For groups of ``size`` rows that follow one another."""
        if size == 1 and self._has_matrices:
            return self._of_single_scores(terms)
        if size * self.inverse.root[:1].size > MAX_GROUP:
            scores, unknown = terms.scores(self.w), np.full(terms.size, np.inf)
            return Steps(scores, 0 * scores, 0 * scores, unknown * np.nan, unknown)
        return Steps.joined([self._of_groups(*chunk, size) for chunk in self.chunks(terms, size)])

    def whiten_steps(self, terms: Terms, duals: Array) -> Iterator[Array]:
        """Yield each single row's step ``e`` in whitened form, in chunks of shape (rows, rank)."""
        assert isinstance(self.inverse, Factored)
        gradients, start = np.array(list(map(self.inverse.whiten_gradient, self.gradients[1:]))), 0
        for part, design in self.chunks(terms):
            own = duals[:, start : (start := start + part.size)]
            factors = self.removal.factors(self.objective, part, part.size)
            steps = np.einsum("ikp,ki->ip", self.inverse.whiten(design), own)
            steps -= factors.coefficients()[:, 1:] @ gradients
            if self._penalty_shares is not None:
                steps /= 1 - (1 - factors.penalty[:, None]) * self._penalty_shares
            yield steps

    def _of_single_scores(self, terms: Terms) -> Steps:
        """``_of_groups`` where every matrix is a number."""
        factors, design = self.removal.factors(self.objective, terms, terms.size), terms.design
        residual, curvature = terms.derivatives(self.objective.loss, self.w)
        restricted = self.inverse.restrict(design)
        forms = restricted.quadratic_forms(self._matrix)
        stiffness, offsets = curvature[0] * terms.weight, self._offsets(design, factors, 1)
        leverages = stiffness * forms
        residual = residual * terms.weight * factors.of_rows(terms.y).T
        duals = (residual + stiffness * offsets) / (1 - leverages)
        changes = forms * duals + offsets
        errors = self._errors(changes, factors, terms)
        if self.objective.penalty.is_smooth and factors.by_class is None:
            # The penalty's share of the curvature along the step does not change on the way.
            rows = np.flatnonzero(errors > 1e-3)
            penalised = (
                restricted.select(rows).quadratic_forms(self._ridge_matrix) if len(rows) else 0
            )
            errors[rows] *= np.clip(1 - penalised / (forms * (1 - leverages))[rows], 0, 1)
        errors = np.where(leverages < 1 - self.inverse.margin, errors, np.inf)
        return Steps(terms.scores(self.w), changes, duals, leverages, errors)

    def _of_groups(self, terms: Terms, design: Design, size: int) -> Steps:
        loss, count, outputs = self.objective.loss, terms.size // size, len(self.w)
        factors = self.removal.factors(self.objective, terms, count)
        residual, curvature = terms.derivatives(loss, self.w)
        units = np.eye(outputs)[:, :, None] * terms.weight
        hessians = np.stack([loss.hessian_product(curvature, unit).T for unit in units], axis=2)
        rows = self.inverse.whiten(design)
        rows = rows.reshape(count, size * outputs, rows.shape[2])
        if isinstance(self.inverse, Probed):
            rows = self.inverse.rescaled(rows, terms)
        shape = rows.shape
        stiff_rows = (hessians @ rows.reshape(terms.size, outputs, shape[2])).reshape(shape)
        leverages = np.vecdot(rows, stiff_rows).reshape(-1, outputs).sum(axis=1)
        if self._penalty_shares is None:
            offsets = self._offsets(terms.design, factors, size).T.reshape(count, -1, 1)
        else:
            scale = (1 - (1 - factors.penalty[:, None]) * self._penalty_shares)[:, None] ** -0.5
            rows, stiff_rows = rows * scale, stiff_rows * scale
            offsets = -rows @ (scale * (factors.coefficients() @ self._whitened)[:, None]).mT

        def stiffen(changes: Array) -> Array:
            return (hessians @ changes.reshape(terms.size, outputs, 1)).reshape(count, -1, 1)

        residual = residual * terms.weight * factors.of_rows(terms.y).ravel()
        residual = residual.T.reshape(count, -1, 1) + stiffen(offsets)
        pull = rows.mT @ residual
        # Solve in whichever space is smaller. The little extra keeps a singular group from raising.
        if shape[1] <= shape[2]:
            matrix = (1 + 1e-15) * np.eye(shape[1]) - stiff_rows @ rows.mT
            step = rows.mT @ np.linalg.solve(np.nan_to_num(matrix), residual)
        else:
            matrix = (1 + 1e-15) * np.eye(shape[2]) - rows.mT @ stiff_rows
            step = np.linalg.solve(np.nan_to_num(matrix), pull)
        moves = rows @ step
        changes, duals = (
            a.reshape(-1, outputs).T for a in (moves + offsets, residual + stiffen(moves))
        )
        errors = self._errors(changes, factors, terms)
        largest = _largest_leverage(matrix, leverages.reshape(count, size).sum(axis=1))
        if n_probes := self.inverse.n_probes:
            spread = np.linalg.norm(rows.reshape(count, size, outputs, -1), axis=3).max(axis=2)
            noise = spread * (np.linalg.norm(step, axis=(1, 2)) / (1 - largest))[:, None]
            errors = errors + math.sqrt(2 / n_probes) * noise.ravel()
        errors = np.where((largest < 1 - self.inverse.margin).repeat(size), errors, np.inf)
        return Steps(terms.scores(self.w), changes, duals, leverages, errors)

    def _offsets(self, design: Design, factors: Factors, size: int) -> Array:
        pairs = zip(factors.coefficients().repeat(size, axis=0).T, self.solved, strict=True)
        return -sum(share * design.matvec(step) for share, step in pairs)  # type: ignore[return-value]

    def _errors(self, changes: Array, factors: Factors, terms: Terms) -> Array:
        """The step holds the other rows' curvature, and the free weights, as they are. Those rows
        seldom move further than the group's own, and their curvature changes in proportion."""
        loss, count = self.objective.loss, len(factors.penalty)
        own = magnitudes(changes)
        largest = np.where(terms.weight > 0, own, 0).reshape(count, -1).max(axis=1, keepdims=True)
        share = 0 * largest if loss.is_quadratic else largest / 2
        if isinstance(loss, Huber):
            share = np.minimum(share / loss.delta, 1)
        share = (
            share + (factors.of_rows(terms.y) - 1) + 0.25 * (not self.objective.penalty.is_smooth)
        )
        return np.nan_to_num(own * share.ravel(), nan=np.inf, posinf=np.inf)


def magnitudes(changes: Array) -> Array:
    """Of each row's change in its scores. With several classes, only their differences count."""
    return np.ptp(changes, axis=0) if len(changes) > 1 else np.abs(changes[0])


def _largest_leverage(matrix: Array, total: Array) -> Array:
    """The largest eigenvalue of ``I - matrix``, or their ``total`` where that is small."""
    largest, high = total.copy(), np.flatnonzero(total > 0.3)
    largest[high] = 1 - np.linalg.eigvals(np.nan_to_num(matrix[high])).real.min(axis=1, initial=1)
    return largest
