"""Standard errors, from the sandwich ``H⁻¹ M H⁻¹``, where ``M`` is the gradient's covariance."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from cfsm_sklearn._linear.losses import Huber, Tweedie
from cfsm_sklearn._linear.narrow.basis import find_basis
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._hessian import Factored, free_weights
from cfsm_sklearn.inspection._optimum import MAX_DIRECT, polished
from cfsm_sklearn.inspection._subject import Subject


class Estimates(NamedTuple):
    """Of the weights' shape."""

    coef: Array
    std_error: Array
    is_collinear: Array
    #: Of Student's t. Infinite for the normal distribution.
    freedom: float


def estimates(
    subject: Subject, objective: LinearObjective, w: Array, robust: bool, groups: Array | None
) -> Estimates:
    loss, n_rows = objective.loss, np.count_nonzero(subject.weight)
    _check_size(objective, w)
    w, is_classical = polished(objective, w), not robust and groups is None
    free, curved = free_weights(objective, w), objective
    free[:, : objective.n_features] &= objective.usage > 0
    if is_classical and isinstance(loss, Tweedie):  # the expected Hessian, and not the observed
        curved = objective.viewed(lambda terms: terms.with_target(np.exp(terms.scores(w))))
    inverse = Factored(curved, w, free)
    information = np.eye(inverse.root.shape[2]) - inverse.whitened_penalty()
    freedom = n_rows - information.trace()
    if freedom < 0.5:
        raise ValueError(
            f"There are as many coefficients as the {n_rows} rows, which leaves nothing to "
            "estimate their errors from."
        )
    if is_classical:
        meat = information * _dispersion(subject, objective, w, freedom)
    else:
        meat = _scatter(objective, w, inverse, subject.serials, groups)
    if groups is not None:
        if (count := len(np.unique(groups[subject.weight > 0]))) < 2:
            raise ValueError("Clustered errors need at least two ids, and all these rows have one.")
        meat *= count / (count - 1) * (n_rows - 1) / freedom
    root, std_error = inverse.root, np.full(w.shape, np.nan)
    if loss.is_shift_invariant:  # the coefficients of the classes are given less their mean
        is_whole = np.count_nonzero(free, axis=0) == len(w)
        w = w - w.mean(axis=0) * (is_whole & (objective.penalty.lasso == 0))
        root = root - root.mean(axis=1, keepdims=True) * is_whole[inverse.columns, None, None]
    std_error[:, inverse.columns] = np.sqrt(np.maximum(np.vecdot(root @ meat, root), 0)).T
    is_collinear = free & _collinear(objective, inverse.columns)
    std_error[is_collinear | ~free] = np.nan
    return Estimates(
        w, std_error, is_collinear, freedom if is_classical and loss.is_quadratic else np.inf
    )


def _check_size(objective: LinearObjective, w: Array) -> None:
    used = np.append(objective.usage > 0, [True] * objective.intercept).astype(bool)
    if (count := np.count_nonzero(free_weights(objective, w) & used)) > MAX_DIRECT:
        raise ValueError(
            f"coef_table takes at most {MAX_DIRECT:,} free coefficients, and this model has "
            f"{count:,}. Select features first, or set l1_ratio."
        )


def _dispersion(subject: Subject, objective: LinearObjective, w: Array, freedom: float) -> float:
    """Pearson's estimate, or 1 in the units of the true weights if the distribution fixes it."""
    loss = objective.loss
    if subject.labels or subject.model.family.name == "poisson":
        return 1 / subject.problem.weight_scale

    def block(terms: Terms) -> Found:
        residual, curvature = (part[0] for part in terms.derivatives(loss, w))
        if isinstance(loss, Tweedie):
            residual = residual * np.exp((loss.power / 2 - 1) * terms.scores(w)[0])
        return Found([residual**2 @ terms.weight, curvature @ terms.weight])

    squares, curvature = objective.sweep(block).sums
    # Under Huber's loss, only the rows within delta have curvature, and all have a residual.
    return float(
        squares / freedom * (objective.total_weight / curvature if isinstance(loss, Huber) else 1)
    )


def _scatter(
    objective: LinearObjective, w: Array, inverse: Factored, serials: Array, groups: Array | None
) -> Array:
    """The sum of the outer products of the whitened gradients of the rows, or of the groups."""
    loss, rank = objective.loss, inverse.root.shape[2]
    # Under a penalty the gradients' mean is not 0, and a large group's would pass for variance.
    mean = inverse.whiten(objective.full_gradient(w)) / objective.total_weight

    def block(terms: Terms) -> Found:
        residual, design = terms.derivatives(loss, w)[0], inverse.restricted(terms.design)
        total, numbers, sums = np.zeros((rank, rank)), [], []
        step = max((1 << 20) // max(len(w) * rank, 1), 1)
        for span in (slice(start, start + step) for start in range(0, terms.size, step)):
            rows = inverse.whitened(design.select(span))
            slopes = np.einsum("ikp,ki->ip", rows, residual[:, span]) - mean
            slopes *= terms.weight[span, None]
            if groups is None:
                total += slopes.T @ slopes
            else:
                own, summed = _by_group(groups[serials.searchsorted(terms.serial[span])], slopes)
                numbers.append(own)
                sums.append(summed)
        return Found([total, numbers, sums])

    total, numbers, sums = objective.sweep(block).sums
    if groups is None:
        return total
    slopes = _by_group(np.concatenate(numbers), np.concatenate(sums))[1]
    return slopes.T @ slopes


def _by_group(groups: Array, values: Array) -> tuple[Array, Array]:
    numbers, places = np.unique(groups, return_inverse=True)
    members = sparse.csr_array((np.ones(len(groups)), (places, np.arange(len(groups)))))
    return numbers, members @ values


def _collinear(objective: LinearObjective, columns: Array) -> Array:
    """Whether each column of the weights has a part in a direction that changes no score."""
    part = objective.on_columns(columns[: len(columns) - objective.intercept])
    is_collinear = np.zeros(objective.width, bool)
    unpenalised = Penalty(0.0, 0.0, None, part.n_features, part.intercept)
    if len(columns) and (basis := find_basis(part.variant(penalty=unpenalised))) is not None:
        is_collinear[columns] = basis.null_space.any(axis=1)
    return is_collinear
