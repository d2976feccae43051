"""The wide solver's Newton step under an L1 term or bounds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from cfsm_sklearn._linear import active_set, choice, coordinate_descent, cost
from cfsm_sklearn._linear.narrow.expansion import Expansion
from cfsm_sklearn._linear.narrow.newton import System
from cfsm_sklearn._linear.objective import Found
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._linear.wide import preconditioner
from cfsm_sklearn._linear.wide.conjugate_gradients import ConjugateGradients
from cfsm_sklearn._linear.wide.hessian import Hessian
from cfsm_sklearn._rows.batch import stack_batches
from cfsm_sklearn._typing import Array

#: Products before coordinate descent joins in, which needs a copy of the working set's columns.
QUICK_PRODUCTS = 25
#: A working set of at most this share of the columns, or this many weights, is used at once.
SMALL_SET, FEW_WEIGHTS = 0.25, 400
#: About what a round of coordinate descent costs, in products.
DESCENT_PRODUCTS = 100
#: A column is centred if its mean is this many times its spread.
FAR_MEAN = 3
#: So many columns can join a working set at once, and half as many as are in it.
MIN_ENTERING = 60
MAX_SWEEPS, MAX_ROUNDS = 200, 200


def step_constrained(solver: ConjugateGradients, w: Array, gradient: Array) -> tuple[Array, float]:
    """Weights near the minimum of the expansions plus the penalty, and how much lower that is.

    Stopping one coefficient at 0 or a bound would move every score by its column's mean. So columns
    that lie far from 0 are centred first.
    """
    (objective, at), (mean, inverse, *_) = solver.hessian, solver.preconditioner
    by_spread = mean**2 * inverse[:, : objective.n_features] / inverse[:, -1:]
    if not (is_far := (by_spread > FAR_MEAN**2).any(axis=0)).any():
        return _step_in_columns(solver, w, gradient)
    means = np.append(is_far * np.median(mean, axis=0), 0)

    def move_intercepts(w: Array, sign: float) -> Array:
        return np.column_stack([w[:, :-1], w[:, -1] + sign * w.dot(means)])

    centred = objective.view_through(lambda terms: terms.with_design(terms.design.shift(-means)))
    solver.hessian = Hessian(centred, move_intercepts(at, 1))
    solver.preconditioner = solver.preconditioner._replace(mean=mean - means[:-1])
    solver.roots = None if solver.roots is None else solver.roots - solver.roots[..., -1:] * means
    gradient = gradient - gradient[:, -1:] * means
    new, decrease = _step_in_columns(solver, move_intercepts(w, 1), gradient)
    return move_intercepts(new, -1), decrease


def _step_in_columns(solver: ConjugateGradients, w: Array, gradient: Array) -> tuple[Array, float]:
    new, slope = _minimise_in_columns(solver, w, gradient)
    by_l1 = (np.abs(new) - np.abs(w)).dot(solver.hessian.objective.penalty.lasso).sum()
    return new, -float(np.vdot(new - w, slope + gradient) / 2 + by_l1)


def _minimise_in_columns(
    solver: ConjugateGradients, w: Array, gradient: Array
) -> tuple[Array, Array]:
    """Return the weights, and the quadratic's gradient in the columns that have moved."""
    objective, at = solver.hessian
    limit = solver.max_products
    wanted = max(solver.forcing * objective.penalty.measure_slope(w, gradient), solver.enough)
    solver.forcing, solver.max_products = max(solver.forcing, 0.1), min(limit, QUICK_PRODUCTS)
    columns, new, slope = _choose_working_set(solver.hessian, w, gradient), w, gradient
    is_small = len(columns) <= SMALL_SET * objective.width and solver.roots is None
    is_small |= len(columns) * cost.count_classes(objective) <= FEW_WEIGHTS and solver.roots is None
    if not is_small:
        new, slope = _minimise(solver, w, gradient, wanted)
        if objective.penalty.measure_slope(new, slope) <= wanted or solver.n_products >= limit:
            return new, slope
        columns = _choose_working_set(solver.hessian, new, slope)

    features = columns[: len(columns) - objective.intercept]
    if objective.is_local:
        objective.blocks()  # which the part then starts from
    part = objective.on_columns(features)
    share = part.n_entries / max(objective.n_entries, 1)
    part.on_progress = lambda n_evals: objective.count(int(n_evals * share))
    hessian = Hessian(part, at.take(columns, axis=1))
    found, slope = new.take(columns, axis=1), slope.take(columns, axis=1)
    # Products are tried for as long as they have cost less than the Hessian would.
    most = int(limit / max(share, 0.1))
    n_products = np.inf
    if solver.roots is None and choice.fits_hessian(part):
        price = cost.price_factor(found.size) + cost.price_hessian(part, part.size)
        n_products = 3 * price / cost.price_pass(part)
    # With nearly as many weights as rows, the Hessian is too ill-conditioned for them.
    is_crowded = 2 * np.count_nonzero(found) > part.size * len(found) and n_products < np.inf
    is_done, is_direct = False, n_products <= QUICK_PRODUCTS or is_crowded
    if is_small and not is_direct:
        mean, inverse = solver.preconditioner[:2]
        diagonal = preconditioner.Preconditioner(mean[:, features], inverse.take(columns, axis=1))
        quick = replace(solver, hessian=hessian, preconditioner=diagonal)
        found, slope = _minimise(quick, found, slope, wanted)
        is_done = part.penalty.measure_slope(found, slope) <= wanted
    if not is_done and not is_direct and n_products > DESCENT_PRODUCTS:
        diagonal = preconditioner.diagonal(part, preconditioner.moments(*hessian))
        inner = _WithDescent(
            hessian, diagonal, None, 0.03, solver.enough, int(min(most, n_products))
        )
        found, slope = _minimise(inner, found, slope, wanted)
        is_done = n_products > most or part.penalty.measure_slope(found, slope) <= wanted
    if not is_done:
        found, slope = _minimise_directly(hessian, found, slope)
    new, gradient = new.copy(), gradient.copy()
    new[:, columns], gradient[:, columns] = found, slope
    return new, gradient


def _choose_working_set(hessian: Hessian, w: Array, gradient: Array) -> Array:
    """The columns with a weight here or at the Hessian, and those that most need one."""
    is_set = ((w != 0) | (hessian.w != 0)).any(axis=0)
    is_set[hessian.objective.n_features :] = True
    penalty = hessian.objective.penalty
    if penalty.bounds is not None:  # under L1 alone, one that nearly needs a weight soon may
        gradient = penalty.least_subgradient(w, gradient)
    push = np.abs(penalty.unscale(gradient)).max(axis=0)
    return np.flatnonzero(active_set.choose_entering(push, is_set, MIN_ENTERING))


def _minimise_directly(hessian: Hessian, w: Array, gradient: Array) -> tuple[Array, Array]:
    objective, total = hessian.objective, hessian.objective.total_weight
    expansion = Expansion.at(objective, hessian.w)
    system = System(objective, expansion, expansion.sums.weighted(objective.class_weight))
    new, change = system.minimise(w, total * gradient)
    return new, gradient + change / total


def _minimise(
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

    def descend(self, w: Array, gradient: Array) -> Array:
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
        x, weight = sparse.csc_array(stack_batches(tables)), np.concatenate(weights)
        return x.data, x.indices, x.indptr, weight / objective.total_weight, np.hstack(curvatures)
