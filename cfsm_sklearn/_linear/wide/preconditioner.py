"""Cheap stand-ins for the inverse Hessian. A poor one costs time, and never accuracy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._linear.wide.hessian import systematic_sample
from cfsm_sklearn._typing import Array

#: The most features for a rotation, whose eigenvectors cost their cube.
MAX_ROTATED = 2048
#: The rows that a rotation is measured on: this many a feature, and at least the second number.
ROWS_PER_FEATURE, MIN_ROWS = 5, 2000
#: Up to this ratio of curvatures, single precision is enough for a rotation, and twice as quick.
WELL_CONDITIONED = 1e6


class Preconditioner(NamedTuple):
    """The inverse of the Hessian's diagonal, for centred features.

    With a rotation, the diagonal is taken in the eigenvectors of the features' covariance. That is
    a Kronecker factorisation with measured eigenvalues (EKFAC: George and others, 2018).
    """

    #: The features' means, weighted by curvature. 0 without an intercept.
    mean: Array
    #: One line for each output, or one for them all.
    inverse: Array
    rotation: Array | None = None
    #: The rows that were held when it was made.
    n_rows: int = 0

    def solve(self, gradient: Array, sums_to_zero: bool, free: Array | None = None) -> Array:
        """``sums_to_zero`` keeps the classes' weights so, at the least cost in this metric.

        With ``free``, which has no rotation, the other weights stay put.
        """
        step = self.centred(gradient)
        count, rotation = len(self.mean), self.rotation
        if rotation is not None:
            step[:, :count] = _turned(step[:, :count], rotation)
        step *= self.inverse if free is None else self.inverse * free
        if sums_to_zero:
            step -= self.inverse * (step.sum(axis=0) / self.inverse.sum(axis=0))
        if rotation is not None:
            step[:, :count] = _turned(step[:, :count], rotation.T)
        if step.shape[1] > count:
            step[:, -1] -= step[:, :count] @ self.mean
        return step

    def centred(self, gradient: Array) -> Array:
        """A copy, for the variables in which the features have a mean of 0."""
        centred = gradient.copy()
        if gradient.shape[1] > len(self.mean):
            centred[:, :-1] -= gradient[:, -1:] * self.mean
        return centred


def can_rotate(objective: LinearObjective) -> bool:
    """Whether a rotation is affordable, and costs no more to apply than a product with the rows."""
    count = objective.n_features
    is_cheap = count <= MAX_ROTATED and 4 * objective.n_entries > count**2
    return is_cheap and objective.penalty.is_smooth


def moments_of(loss: Loss, terms: Terms, w: Array) -> Array:
    """The sums of each feature and of its square, weighted by curvature."""
    curvature = loss.diagonal(terms.derivatives(loss, w)[1]) * terms.weight
    return np.stack([terms.design.rmatvec(curvature), terms.design.rmatvec(curvature, 2)])


def moments(objective: LinearObjective, w: Array) -> Array:
    objective.count(objective.size)
    return objective.sweep(lambda terms: Found([moments_of(objective.loss, terms, w)])).sums[0]


def diagonal(objective: LinearObjective, moments: Array) -> Preconditioner:
    (first, second), count = moments / objective.total_weight, objective.n_features
    mean, spread = np.zeros(count), second
    if objective.intercept:
        mean, spread = first[:, :-1].sum(axis=0) / first[:, -1].sum(), second.copy()
        spread[:, :-1] += mean * (mean * first[:, -1:] - 2 * first[:, :-1])
    return Preconditioner(
        mean, _inverse(np.maximum(spread, 1e-14 * second) + objective.penalty.ridge)
    )


def rotated(objective: LinearObjective, w: Array) -> Preconditioner:
    loss, count, l2 = objective.loss, objective.n_features, objective.penalty.l2
    stride = max(objective.size // max(ROWS_PER_FEATURE * count, MIN_ROWS), 1)

    def sample(terms: Terms) -> Found:
        """Every few rows, and those that weigh much more than the rest."""
        curvature = loss.diagonal(terms.derivatives(loss, w)[1]) * terms.weight
        size = curvature.sum(axis=0)
        chance = (
            np.minimum((1 + size / size.mean()) / (2 * stride), 1) if stride > 1 else size * 0 + 1
        )
        rows = systematic_sample(chance)
        return Found([[terms.design.select(rows).dense()], [curvature[:, rows] / chance[rows]]])

    blocks, weights = objective.sweep(sample).sums
    rows, curvature = np.concatenate(blocks)[:, :count], np.hstack(weights) / objective.total_weight
    share = curvature.sum(axis=0)
    mean = share @ rows / share.sum() if objective.intercept else np.zeros(count)
    rows -= mean
    unit = objective.penalty.unscale(np.ones(objective.width))[:count]
    rows *= unit
    scaled = rows * np.sqrt(share)[:, None]
    covariance = scaled.T @ scaled
    # Eigenvalues far below the largest are lost to rounding, so large features are shrunk first.
    variance = covariance.diagonal()
    shrink = np.sqrt(1e6 * l2 / np.maximum(variance, 1e6 * l2) if l2 else _inverse(variance))
    rotation = np.linalg.eigh(covariance * shrink * shrink[:, None])[1] * shrink[:, None]
    spread = curvature @ np.square(rows @ rotation, out=scaled)
    spread += 1e-14 * spread.max() + l2 * np.square(rotation).sum(axis=0)
    rotation, shrink = rotation * unit[:, None], shrink * unit
    if (
        shrink.min() > 1e-6
        and shrink.max() < 1e6
        and spread.max() < WELL_CONDITIONED * spread.min()
    ):
        rotation = rotation.astype(np.float32)
    if objective.intercept:
        spread = np.column_stack([spread, curvature.sum(axis=1)])
    objective.count(len(rows))
    return Preconditioner(mean, _inverse(spread), rotation, objective.size)


def _turned(lines: Array, rotation: Array) -> Array:
    """``lines @ rotation``, in the rotation's precision and whatever the lines' size."""
    if rotation.dtype == lines.dtype:
        return lines @ rotation
    scale = np.abs(lines).max() or 1.0
    return np.multiply((lines / scale).astype(rotation.dtype) @ rotation, scale, dtype=np.float64)


def _inverse(diagonal: Array) -> Array:
    return 1 / np.where(diagonal > 1e-250, diagonal, 1.0)
