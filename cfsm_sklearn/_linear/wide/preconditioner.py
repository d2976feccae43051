"""Cheap stand-ins for the inverse Hessian. A poor one costs time, and never accuracy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._linear import cost
from cfsm_sklearn._linear.columns import take_columns
from cfsm_sklearn._linear.design import design_of
from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._rows.batch import stack_batches
from cfsm_sklearn._typing import Array

#: The most features whose covariance is inverted. Beyond the first, it must not outweigh the rows.
SMALL_COVARIANCE, MAX_COVARIANCE = 1024, 3072
#: The most entries of the rows that are copied to measure it.
MAX_GATHERED = 5_000_000
#: A first covariance is measured on this many rows a feature, and a later one on this many times
#: the rows of the last.
ROWS_PER_FEATURE, GROWTH = 4, 4
#: The passes that a first covariance is sure to save, and how many times its price is spent on
#: passes before one from all the rows is renewed.
SURE_SAVING, PATIENCE = 5, 8
#: Up to this diagonal entry of the inverse, single precision is enough, and twice as quick.
WELL_CONDITIONED = 1e4


class Preconditioner(NamedTuple):
    """The inverse of a Hessian in which no two outputs interact, and each has centred features.

    It is diagonal, or all outputs share one matrix of correlations. That is a Kronecker product,
    but for the means. Rows that are hard for a class lie to one side, so those differ by class.
    """

    #: The features' means, weighted by curvature, and the inverse of the diagonal. Each has a line
    #: for each output, or one for them all. The means are 0 without an intercept.
    mean: Array
    inverse: Array
    inverse_correlations: Array | None = None
    #: The rows that the correlations were measured on, had all of them had the same curvature.
    n_sampled: float = 0.0

    def solve(self, gradient: Array, sums_to_zero: bool, free: Array | None = None) -> Array:
        """``sums_to_zero`` keeps the classes' weights so, which changes no loss.

        With ``free``, which has no correlations, the other weights stay put.
        """
        if sums_to_zero:  # on both sides, to keep it symmetric
            gradient = gradient - gradient.sum(axis=0) / len(gradient)
        step, count, matrix = self.centre(gradient), self.mean.shape[1], self.inverse_correlations
        if matrix is None:
            step *= self.inverse if free is None else self.inverse * free
        else:
            root = np.sqrt(self.inverse[:, :count])
            step[:, :count] = _multiply(step[:, :count] * root, matrix) * root
            step[:, count:] *= self.inverse[:, count:]
        if step.shape[1] > count:
            step[:, -1] -= np.vecdot(step[:, :count], self.mean)
        if sums_to_zero:
            step -= step.sum(axis=0) / len(step)
        return step

    def centre(self, gradient: Array) -> Array:
        """Return a copy, for the variables in which the features have a mean of 0."""
        centred = gradient.copy()
        if gradient.shape[1] > self.mean.shape[1]:
            centred[:, :-1] -= gradient[:, -1:] * self.mean
        return centred

    def mend(self, steps: Array, changes: Array) -> Preconditioner:
        """Fold one output's steps, and its gradient's changes, into the correlations as BFGS would.

        So what a call has learnt of the Hessian, as after a change of columns, serves the next.
        """
        matrix, count = self.inverse_correlations, self.mean.shape[1]
        assert matrix is not None
        root = np.sqrt(self.inverse[:, :count])
        steps, changes = steps[:, :count] / root, self.centre(changes)[:, :count] * root
        inner, images = steps @ changes.T, _multiply(changes, matrix)
        first = np.linalg.solve(np.triu(inner), steps)
        second = (np.diag(inner.diagonal()) + changes @ images.T) @ first / 2 - images
        mended = np.vstack([first, second], dtype=matrix.dtype).T @ np.vstack(
            [second, first], dtype=matrix.dtype
        )
        mended += matrix
        return self._replace(inverse_correlations=mended)

    def take(self, source: Array) -> Preconditioner:
        """Change the columns. A new one is taken to be typical, and unrelated to the others."""
        count, new = self.mean.shape[1], np.flatnonzero(source < 0)
        inverse, matrix = take_columns(self.inverse, source, count), self.inverse_correlations
        inverse[:, new] = np.median(self.inverse[:, :count], axis=1, keepdims=True)
        if matrix is not None:
            old, matrix = matrix, np.empty((len(source), len(source)), matrix.dtype)
            _take_square(old, source.clip(0).astype(np.uint32), matrix)
            matrix[new] = matrix[:, new] = 0
            matrix[new, new] = 1
        return Preconditioner(
            take_columns(self.mean, source, count), inverse, matrix, self.n_sampled
        )


def moments_of(loss: Loss, terms: Terms, w: Array) -> Array:
    """The sums of each feature and of its square, weighted by curvature."""
    curvature = loss.diagonal(terms.derivatives(loss, w)[1]) * terms.weight
    return np.stack([terms.design.rmatvec(curvature), terms.design.rmatvec(curvature, 2)])


def moments(objective: LinearObjective, w: Array) -> Array:
    objective.count(objective.size)
    return objective.sweep(lambda terms: Found([moments_of(objective.loss, terms, w)])).sums[0]


def diagonal(objective: LinearObjective, moments: Array) -> Preconditioner:
    first, second = moments / objective.total_weight
    mean, spread = _divide_means(objective, first), second.copy()
    spread[:, : objective.n_features] -= mean * first[:, : objective.n_features]
    return Preconditioner(
        mean, _invert(np.maximum(spread, 1e-14 * second) + objective.penalty.ridge)
    )


def can_correlate(objective: LinearObjective) -> bool:
    """Whether the features' covariance fits in memory, and is of use."""
    count = objective.n_features
    fits = count <= SMALL_COVARIANCE or count <= min(MAX_COVARIANCE, 2 * objective.n_entries**0.5)
    return fits and objective.penalty.is_smooth


def plan_sample(
    objective: LinearObjective, last: Preconditioner | None, n_passes: float, n_ahead: float
) -> float:
    """Return the rows to measure a covariance on, once the passes since ``last`` have cost as much.

    Until then, return 0. For the first, the ``n_ahead`` that this call may yet need count too.
    """
    one_pass, most = cost.price_pass(objective), GROWTH * objective.size

    def price(n_rows: float) -> float:
        gram = cost.price_gram(objective, min(n_rows, objective.size))
        return gram + 1.5 * cost.price_factor(objective.n_features) + one_pass

    n_rows: float
    if last is None:
        n_rows, n_passes = ROWS_PER_FEATURE * objective.width, n_passes + SURE_SAVING
    else:
        n_rows, n_ahead = GROWTH * last.n_sampled, 0
        n_passes /= PATIENCE if last.n_sampled >= objective.size else 2
    if price(n_rows) > (n_passes + n_ahead) * one_pass:
        return 0
    while n_rows < most and price(2 * n_rows) <= n_passes * one_pass:
        n_rows *= 2
    return min(n_rows, most)


def measure_correlations(
    objective: LinearObjective, w: Array, n_rows: float = np.inf
) -> Preconditioner:
    """Invert the features' covariance, measured on about ``n_rows`` that are drawn by curvature."""
    loss, count, share = objective.loss, objective.n_features, min(n_rows / objective.size, GROWTH)

    # A sample that is not much larger than its Gram matrix is multiplied in one piece.
    is_gathered = min(share, 1) * objective.n_entries <= min(4.5 * objective.width**2, MAX_GATHERED)

    def block(terms: Terms) -> Found:
        curvature = loss.diagonal(terms.derivatives(loss, w)[1]) * terms.weight
        size, first = curvature.sum(axis=0), terms.design.rmatvec(curvature)
        chance = np.fmin(share * (0.25 + 0.75 * size / size.mean()), 1)
        rows = np.flatnonzero(np.diff(np.ceil(chance.cumsum()), prepend=0))
        sample, curvature = terms.design.select(rows), curvature[:, rows] / chance[rows]
        weight = curvature.sum(axis=0)
        rest = ([sample.table()], [weight]) if is_gathered else (sample.grams(weight[None])[0],)
        return Found([first, sample.rmatvec(curvature), *rest])

    objective.count(objective.size)
    first, sampled, gram, *weights = objective.sweep(block).sums
    if is_gathered:
        gram = design_of(stack_batches(gram), False).grams(np.concatenate(weights[0])[None])[0]
    total, ridge = len(first) * objective.total_weight, objective.penalty.ridge[:count]
    floor = 1e-13 * gram.diagonal()[:count] / total
    covariance = gram[:count, :count]
    covariance -= np.dot(_divide_means(objective, sampled).T, sampled[:, :count])
    variance = np.maximum(covariance.diagonal() / total, 0) + floor + ridge
    inverse = _invert(variance)
    covariance *= (root := np.sqrt(inverse / total))
    covariance *= root[:, None]
    used = np.flatnonzero(objective.usage)
    if len(used) in (0, count):
        matrix = _invert_correlations(covariance)
    else:
        part = _invert_correlations(covariance.take(used, 0).take(used, 1))
        matrix = np.eye(count, dtype=part.dtype)
        matrix[np.ix_(used, used)] = part
    inverse = np.tile(inverse, (len(first), 1))
    if objective.intercept:
        # A class's curvature scales the part of its Hessian that does not come from the penalty.
        curvature, by_penalty = first[:, -1:], np.mean(matrix.diagonal() * ridge * inverse[0])
        inverse /= max(1 - by_penalty, 0) * curvature / curvature.mean() + by_penalty + 1e-12
        inverse = np.hstack([inverse, _invert(curvature / objective.total_weight)])
    return Preconditioner(_divide_means(objective, first), inverse, matrix, share * objective.size)


def _divide_means(objective: LinearObjective, sums: Array) -> Array:
    if not objective.intercept:
        return np.zeros(sums.shape)
    return sums[:, :-1] * _invert(sums[:, -1:])


def _invert_correlations(matrix: Array) -> Array:
    """Its diagonal is taken as 1, or as much more as rounding makes necessary."""
    for jitter in (0, 1e-10, 1e-7, 1e-4, 0.1):
        np.fill_diagonal(matrix, 1 + jitter)
        copy = matrix.astype(np.float64 if jitter else np.float32).T
        potrf, potri = lapack.get_lapack_funcs(("potrf", "potri"), (copy,))
        factor, failed = potrf(copy, 1, 1, 1)
        if not failed:
            half = potri(factor, 1, 1)[0]
            if half.diagonal().max() < (np.inf if jitter else WELL_CONDITIONED):
                np.fill_diagonal(half, half.diagonal() / 2)
                return half + half.T
    return np.eye(len(matrix))


def _multiply(lines: Array, matrix: Array) -> Array:
    """Multiply in the matrix's precision, whatever the lines' size."""
    scale = np.abs(lines).max() or 1.0
    lines = (lines / scale).astype(matrix.dtype)
    if len(lines) == 1:  # it then reads only half of the matrix
        product = blas.get_blas_funcs("symv", (matrix,))(1, matrix.T, lines[0])[None]
    else:
        product = lines @ matrix
    return np.multiply(product, scale, dtype=np.float64)


@kernel
def _take_square(matrix: Array, places: Array, out: Array) -> None:
    for i in range(len(places)):
        line = matrix[places[i]]
        for j in range(len(places)):
            out[i, j] = line[places[j]]


def _invert(diagonal: Array) -> Array:
    return 1 / np.where(diagonal > 1e-250, diagonal, 1.0)
