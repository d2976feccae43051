"""The best model that ignores the features. A regressor's ``tol`` is in units of twice its loss."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.losses import IndicatorSquares, Loss, RegressionLoss
from cfsm_sklearn._rows import Change, MemoryRows, Rows
from cfsm_sklearn._rows.statistics import WeightedRows
from cfsm_sklearn._typing import Array

#: The sums are made again once the unit may be this share too small, or they have mostly cancelled.
SLACK, CANCELLED = 0.05, 1e-6
#: The score of a mean of 0 under the log link, where the best constant is minus infinity.
LOG_ZERO = -100.0


class NullModel(NamedTuple):
    #: Its score for each output, and its mean loss.
    scores: Array
    loss: float
    #: The unit of ``tol``, or a lower bound on it.
    unit: float
    #: What a later call can follow the rows from: see ``_sums``. With the gross sums.
    sums: tuple[Array, Array] | None = None

    @property
    def is_attained(self) -> bool:
        return bool(self.scores[0] != LOG_ZERO) or self.sums is not None


def null_model(
    loss: Loss, problem: WeightedRows, last: NullModel | None = None, change: Change | None = None
) -> NullModel:
    """``last`` is that of the rows before ``change``. A loss other than squares has one output."""
    if not isinstance(loss, RegressionLoss):
        return last or NullModel(np.zeros(loss.n_outputs), math.log(max(loss.n_outputs, 2)), 1.0)
    statistics = problem.statistics
    if isinstance(loss, IndicatorSquares):
        by_class = 1.0 if problem.class_weight is None else problem.class_weight
        mean, variance = loss.measure_targets(statistics.weight * by_class)
        return NullModel(mean, variance / 2, variance)
    if loss.is_quadratic and loss.n_outputs == len(statistics.shift):
        variance = statistics.target_variance
        return NullModel(statistics.target_mean, variance / 2, variance)
    total_weight = float(statistics.weight[0])
    if last is not None and last.sums is not None and change is not None:
        sums, gross = last.sums
        for batch, sign in change.signed():
            part = _sums(loss, last.scores[0], batch.y, batch.weight)
            sums, gross = sums + sign * part, gross + part
        null = _bound_minimum(loss, last.scores, sums, gross, total_weight)
        if (sums >= CANCELLED * gross).all() and null.unit >= 2 * (1 - SLACK) * null.loss:
            return null

    def slope(score: float) -> float:
        above, below = _total(loss, score, problem.rows)[1]
        return float(above - below)

    score = loss.best_constant(float(statistics.target_mean[loss.first]), slope)
    if score == -math.inf:  # every target is 0, so that loss is 0 and cannot be the unit
        scores = np.array([LOG_ZERO])
        return NullModel(scores, float(loss.value(scores[None], np.zeros((1, 1)))[0]), 1.0)
    sums = _total(loss, score, problem.rows)
    return _bound_minimum(loss, np.array([score]), sums, sums, total_weight)


def _sums(loss: RegressionLoss, score: float, y: Array, weight: Array) -> Array:
    """The weighted losses, and then the weighted sizes of the residuals, at one score.

    Each is summed apart over the rows whose residual is positive, and the others.
    """
    if np.count_nonzero(weight) < len(weight):
        y, weight = y[weight > 0], weight[weight > 0]
    target, scores = loss.targets(y), np.full((1, len(y)), score)
    residual = loss.derivatives(scores, target)[0][0]
    above = weight * (residual > 0)
    terms = np.array([loss.value(scores, target), np.abs(residual)])
    return terms.dot(np.array([above, weight - above]).T)


def _total(loss: RegressionLoss, score: float, rows: Rows) -> Array:
    def of_part(part: MemoryRows) -> Array:
        return _sums(loss, score, part.values("y"), part.values("weight"))

    return rows.reduce(of_part, np.add, "labels")


def _bound_minimum(
    loss: RegressionLoss, scores: Array, sums: Array, gross: Array, total_weight: float
) -> NullModel:
    """Shrink the residuals of one sign by a factor θ, until they add up to 0. That is a feasible
    dual point, and by concavity its value is at least θ times those rows' loss, plus the others'.
    """
    losses, residuals = sums.tolist()
    least = min(residuals)
    dual = sum(
        part * (least / size) if size > max(least, 0) else part
        for part, size in zip(losses, residuals, strict=True)
    )
    unit = max(2 * dual / total_weight, loss.resolution(scores[0]), 1e-280)
    return NullModel(scores, sum(losses) / total_weight, unit, (sums, gross))
