"""The wide solver's Newton step under an L1 term or bounds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from cfsm_sklearn._linear import active_set, coordinate_descent
from cfsm_sklearn._linear.objective import Found
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._linear.wide import preconditioner
from cfsm_sklearn._linear.wide.conjugate_gradients import ConjugateGradients
from cfsm_sklearn._linear.wide.hessian import Hessian
from cfsm_sklearn._rows.batch import stacked
from cfsm_sklearn._typing import Array

#: Products on all the columns, before the step goes on in a working set of them.
QUICK_PRODUCTS = 25
MAX_SWEEPS, MAX_ROUNDS = 200, 200


def constrained_step(solver: ConjugateGradients, w: Array, gradient: Array) -> tuple[Array, Array]:
    """Weights near the minimum of the expansions plus the penalty, and their gradient there."""
    objective, at = solver.hessian
    penalty, limit = objective.penalty, solver.max_products
    subgradient = penalty.least_subgradient(w, gradient)
    wanted = max(solver.forcing * float(np.linalg.norm(subgradient)), solver.enough)
    solver.forcing, solver.max_products = max(solver.forcing, 0.1), min(limit, QUICK_PRODUCTS)
    w, gradient = _minimised(solver, w, gradient, wanted)
    subgradient = penalty.least_subgradient(w, gradient)
    if np.linalg.norm(subgradient) <= wanted or solver.n_products >= limit:
        return w, gradient

    is_set = ((w != 0) | (at != 0)).any(axis=0)
    is_set[objective.n_features :] = True
    columns = np.flatnonzero(active_set.entering(np.abs(subgradient).max(axis=0), is_set))
    part = objective.on_columns(columns[: len(columns) - objective.intercept])
    share = part.n_entries / max(objective.n_entries, 1)
    part.on_progress = lambda n_evals: objective.count(int(n_evals * share))
    hessian = Hessian(part, at.take(columns, axis=1))
    diagonal = preconditioner.diagonal(part, preconditioner.moments(*hessian))
    inner = _WorkingSet(hessian, diagonal, None, 0.03, solver.enough, int(limit / max(share, 0.1)))
    step = np.zeros(w.shape)
    found = _minimised(inner, w.take(columns, axis=1), gradient.take(columns, axis=1), wanted)[0]
    step[:, columns] = found - w[:, columns]
    w = w.copy()
    w[:, columns] = found
    return w, gradient + solver.hessian.product(step)


def _minimised(
    solver: ConjugateGradients, w: Array, gradient: Array, wanted: float
) -> tuple[Array, Array]:
    penalty = solver.hessian.objective.penalty

    def is_enough(w: Array, gradient: Array) -> bool:
        length = float(np.linalg.norm(penalty.least_subgradient(w, gradient)))
        return length <= wanted or solver.n_products >= solver.max_products

    return active_set.minimise(w, gradient, solver, penalty, is_enough, MAX_ROUNDS)


@dataclass
class _WorkingSet(ConjugateGradients):
    """Few enough columns to copy, for coordinate descent."""

    def descended(self, w: Array, gradient: Array) -> Array:
        (objective, _), w = self.hessian, w.copy()
        penalty, is_softmax = objective.penalty, objective.loss.is_shift_invariant
        terms = penalty.ridge, penalty.lasso, *penalty.box
        coordinate_descent.on_columns(*self._rows, is_softmax, w, gradient, *terms, MAX_SWEEPS)
        return w

    @cached_property
    def _rows(self) -> tuple[Array, Array, Array, Array, Array]:
        objective, w = self.hessian

        def block(terms: Terms) -> Found:
            curvature = terms.derivatives(objective.loss, w)[1]
            return Found([[terms.design.table()], [terms.weight], [curvature]])

        tables, weights, curvatures = objective.sweep(block).sums
        x, weight = sparse.csc_array(stacked(tables)), np.concatenate(weights)
        return x.data, x.indices, x.indptr, weight / objective.total_weight, np.hstack(curvatures)
