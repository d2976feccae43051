"""The optimum without the penalty, and the coefficients that have none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import qr

from cfsm_sklearn._linear.line_search import line_search
from cfsm_sklearn._linear.losses import Huber
from cfsm_sklearn._linear.narrow.basis import find_basis
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._hessian import Factored, free_weights
from cfsm_sklearn.inspection._optimum import polish

#: The last Newton step is one that gains less than this share of a typical row's loss.
SETTLED = 1e-8
MAX_STEPS = 100


class Unpenalised(NamedTuple):
    objective: LinearObjective
    w: Array
    inverse: Factored
    #: For each weight, whether the loss falls for as long as it moves, so that it has no estimate.
    diverges: Array
    #: For each column of the weights.
    is_collinear: Array


def fit_unpenalised(objective: LinearObjective, start: Array) -> Unpenalised:
    """Minimise the loss alone, by Newton's method.

    Where a level has no events, or a hyperplane separates some rows, the other coefficients still
    converge. Those that do not are known by their variance: each step multiplies it by about e,
    however little the step gains, until the factorisation drops their direction as flat.
    """
    if not objective.null.is_attained:
        raise ValueError("Every target is 0, so no coefficient can be estimated.")
    bounds = None
    if (is_offset := find_offsets(objective)[: objective.n_features]).any():
        values = objective.penalty.box[0][: objective.n_features]
        bounds = np.where(is_offset, values, -np.inf), np.where(is_offset, values, np.inf)
    penalty = Penalty(0.0, 0.0, bounds, objective.n_features, objective.intercept)
    whole, diverges = objective.variant(penalty=penalty), np.zeros(start.shape, bool)
    is_collinear, usage = _find_collinear(whole)
    objective = whole.variant(usage=usage)
    if isinstance(objective.loss, Huber):  # far from the optimum, few rows have any curvature
        w = polish(whole, start)
        objective = _smooth_curvature(objective, objective.loss, w)
        return Unpenalised(objective, w, factor(objective, w), diverges, is_collinear)
    w = objective.baseline()
    inverse = factor(objective, w)
    settled = SETTLED * objective.null.unit * objective.total_weight / objective.size
    for _ in range(MAX_STEPS):
        gradient = objective.full_gradient(w)
        step = inverse.solve(gradient)
        is_last = np.vdot(gradient, step) <= settled
        w = w - step if is_last else line_search(objective, w, w - step)[1]
        if not objective.loss.is_quadratic:
            before, inverse = inverse, factor(objective, w)
            growth = _get_variances(objective, inverse) / _get_variances(objective, before)
            if inverse.root.shape[2] < before.root.shape[2]:
                diverges |= growth < 1e-3
            if is_last:
                diverges |= growth > 1.2
        if is_last:
            return Unpenalised(objective, w, inverse, diverges, is_collinear)
    # Rounding has kept the steps from settling. The last one shows whether that matters.
    diverges |= step**2 > 1e-4 * _get_variances(objective, inverse) * settled / SETTLED
    return Unpenalised(objective, w, inverse, diverges, is_collinear)


@dataclass(frozen=True)
class _SmoothedHuber(Huber):
    """Huber's gradient for ``inner``, with its curvature spread out to ``delta``, both rescaled."""

    inner: float = 1.0

    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        error, curvature = super().derivatives(scores, target)
        return error.clip(-self.inner, self.inner) * (self.delta / self.inner), curvature


def _smooth_curvature(objective: LinearObjective, loss: Huber, w: Array) -> LinearObjective:
    """Measure the curvature on enough rows, where few are within ``delta``.

    The fit pulls one row for each weight to 0, so those few overstate it. This is Powell's estimate
    for the median, with about Hall and Sheather's bandwidth.
    """
    found = objective.sweep(lambda terms: Found([[(terms.scores(w) - terms.target)[0]]]))
    sizes = np.abs(np.concatenate(found.sums[0]))
    reach = np.quantile(sizes, min(2 / np.cbrt(len(sizes)) + w.size / len(sizes), 0.75))
    if reach <= loss.delta:
        return objective
    fields: dict[str, Any] = vars(loss) | {"delta": float(reach), "inner": loss.delta}
    return objective.variant(loss=_SmoothedHuber(**fields))


def find_offsets(objective: LinearObjective) -> Array:
    """Tell for each column of the weights if equal bounds fix it. It then stays fixed."""
    return np.equal(*objective.penalty.box)


def factor(objective: LinearObjective, w: Array) -> Factored:
    return Factored(objective, w, free_weights(objective, w))


def get_contrasts(objective: LinearObjective, inverse: Factored) -> Array:
    """Return the whitened form of each reported coefficient, of shape (outputs, columns, rank).

    The coefficients of several classes are reported less their mean.
    """
    root = np.zeros((objective.loss.n_outputs, objective.width, inverse.root.shape[2]))
    root[:, inverse.columns] = inverse.root.transpose(1, 0, 2)
    return root - root.mean(axis=0) if objective.loss.is_shift_invariant else root


def _find_collinear(objective: LinearObjective) -> tuple[Array, Array]:
    """Mark the columns of the weights that have a part in a move that changes no score.

    Also return the ``usage`` without one feature for each such move, which leaves none.
    """
    usage, is_collinear = objective.usage.copy(), np.zeros(objective.width, bool)
    features = np.flatnonzero((usage > 0) & ~find_offsets(objective)[: objective.n_features])
    columns = np.append(features, np.arange(objective.n_features, objective.width))
    penalty = Penalty(0.0, 0.0, None, len(features), objective.intercept)
    part = objective.on_columns(features).variant(penalty=penalty)
    if len(columns) and (basis := find_basis(part)) is not None and basis.null_space.size:
        is_collinear[columns] = basis.null_space.any(axis=1)
        order = qr(basis.null_space[: len(features)].T, mode="r", pivoting=True)[1]
        usage[features[order[: basis.null_space.shape[1]]]] = 0
    return is_collinear, usage


def _get_variances(objective: LinearObjective, inverse: Factored) -> Array:
    return np.square(get_contrasts(objective, inverse)).sum(axis=2)
