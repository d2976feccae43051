"""The wide solver's Newton step under an L1 term or bounds."""

from __future__ import annotations

from dataclasses import dataclass, replace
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

#: Products before coordinate descent joins in, which needs a copy of the working set's columns.
QUICK_PRODUCTS = 25
#: A working set of at most this share of the columns is used from the start.
SMALL_SET = 0.25
MAX_SWEEPS, MAX_ROUNDS = 200, 200


def constrained_step(solver: ConjugateGradients, w: Array, gradient: Array) -> tuple[Array, float]:
    """Weights near the minimum of the expansions plus the penalty, and half the step's ``eᵀHe``."""
    objective, at = solver.hessian
    limit, subgradient = solver.max_products, objective.penalty.least_subgradient(w, gradient)
    wanted = max(solver.forcing * objective.penalty.measure_slope(w, gradient), solver.enough)
    solver.forcing, solver.max_products = max(solver.forcing, 0.1), min(limit, QUICK_PRODUCTS)
    columns, new, slope = _working_set(solver.hessian, w, subgradient), w, gradient
    is_small = len(columns) <= SMALL_SET * objective.width and solver.roots is None
    if not is_small:
        new, slope = _minimised(solver, w, gradient, wanted)
        subgradient = objective.penalty.least_subgradient(new, slope)
        if objective.penalty.measure_slope(new, slope) <= wanted or solver.n_products >= limit:
            return new, float(np.vdot(new - w, slope - gradient)) / 2
        columns = _working_set(solver.hessian, new, subgradient)

    features = columns[: len(columns) - objective.intercept]
    if objective.is_local:
        objective.blocks()  # which the part then starts from
    part = objective.on_columns(features)
    share = part.n_entries / max(objective.n_entries, 1)
    part.on_progress = lambda n_evals: objective.count(int(n_evals * share))
    hessian = Hessian(part, at.take(columns, axis=1))
    found, slope = new.take(columns, axis=1), slope.take(columns, axis=1)
    if is_small:
        mean, inverse = solver.preconditioner[:2]
        diagonal = preconditioner.Preconditioner(mean[features], inverse.take(columns, axis=1))
        quick = replace(solver, hessian=hessian, preconditioner=diagonal)
        found, slope = _minimised(quick, found, slope, wanted)
    if not is_small or part.penalty.measure_slope(found, slope) > wanted:
        diagonal = preconditioner.diagonal(part, preconditioner.moments(*hessian))
        most = int(limit / max(share, 0.1))
        inner = _WithDescent(hessian, diagonal, None, 0.03, solver.enough, most)
        found, slope = _minimised(inner, found, slope, wanted)
    new = new.copy()
    new[:, columns] = found
    step = found - w.take(columns, axis=1)
    return new, float(np.vdot(step, slope - gradient.take(columns, axis=1))) / 2


def _working_set(hessian: Hessian, w: Array, subgradient: Array) -> Array:
    """The columns with a weight here or at the Hessian, and those that most need one."""
    is_set = ((w != 0) | (hessian.w != 0)).any(axis=0)
    is_set[hessian.objective.n_features :] = True
    push = np.abs(hessian.objective.penalty.unscale(subgradient)).max(axis=0)
    return np.flatnonzero(active_set.entering(push, is_set))


def _minimised(
    solver: ConjugateGradients, w: Array, gradient: Array, wanted: float
) -> tuple[Array, Array]:
    penalty = solver.hessian.objective.penalty

    def is_enough(w: Array, gradient: Array) -> bool:
        length = penalty.measure_slope(w, gradient)
        return length <= wanted or solver.n_products >= solver.max_products

    return active_set.minimise(w, gradient, solver, penalty, is_enough, MAX_ROUNDS)


@dataclass
class _WithDescent(ConjugateGradients):
    """For few enough columns to copy, as coordinate descent must."""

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
