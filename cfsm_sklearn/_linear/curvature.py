"""The Hessian of the linear objective, or a stand-in for it where it would be too large.

Both work on centred features: a feature such as a timestamp is otherwise too near the intercept
for float64 to tell them apart. Their methods take and return uncentred weights and gradients.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy.linalg.blas import dtrsv

from cfsm_sklearn._linear.design import Design
from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._typing import Array

#: The most rows that a Hessian may have, and the most features that a rotation may have.
MAX_HESSIAN = 1024
MAX_ROTATION = 2048


def has_small_hessian(loss: Loss, width: int) -> bool:
    if loss.quadratic:
        return width <= MAX_ROTATION + 1
    return width * loss.n_outputs <= MAX_HESSIAN + 1


def _centre_gradient(gradient: Array, centre: Array) -> Array:
    if gradient.shape[-1] == len(centre):
        return gradient
    centred = gradient.copy()
    centred[..., :-1] -= gradient[..., -1:] * centre
    return centred


def _uncentre_weights(w: Array, centre: Array) -> Array:
    if w.shape[-1] > len(centre):
        w[..., -1] -= w[..., :-1] @ centre
    return w


def _inverse_or_zero(diagonal: Array, centre: Array, mass: float) -> Array:
    """``1 / diagonal``, and 0 for a feature that is constant to rounding and has no penalty."""
    noise = np.full(diagonal.shape[-1], 1e-290)
    noise[: len(centre)] += mass * (1e-13 * centre) ** 2
    return np.asarray(np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > noise))


def hessian_sum(design: Design, loss: Loss, local: Array, weight: Array, centre: Array) -> Array:
    """The sum of the rows' weighted Hessians, on centred features."""
    if not loss.coupled:
        return design.gram(np.sqrt(local[0] * weight), centre)
    width, count = design.n_features + design.intercept, loss.n_outputs
    factors, total = local * np.sqrt(weight), np.zeros((count * width, count * width))
    for rows, span in design.centred(centre, count):
        rows = (factors[:, span].T[:, :, None] * rows[:, None, :]).reshape(len(rows), -1)
        total += rows.T @ rows
    # Each row of blocks sums to 0, which gives the diagonal blocks without cancellation.
    blocks, own = total.reshape(count, width, count, width), np.arange(count)
    blocks[own, :, own] = 0
    diagonal = blocks.sum(axis=2)
    total *= -1
    blocks[own, :, own] = (diagonal + diagonal.transpose(0, 2, 1)) / 2
    return total


class Hessian:
    """The exact Hessian of ``g``: a sum that follows the rows, and its Cholesky factor."""

    def __init__(self, sums: Array, centre: Array, ridge: Array, total_weight: float) -> None:
        self.sums, self.centre = sums, centre
        self.ridge, self.total_weight = ridge, total_weight

    @property
    def accurate(self) -> bool:
        return self._factored[2]

    @cached_property
    def _factored(self) -> tuple[Array, Array, bool]:
        """Each weight's scale, the factor of the scaled matrix, and whether it can be trusted."""
        sums, centre, ridge, total_weight = self.sums, self.centre, self.ridge, self.total_weight
        width = len(ridge)
        count = len(sums) // width
        diagonal = sums.diagonal().reshape(count, width) / total_weight + ridge
        mass = diagonal[:, -1].max() if width > len(centre) else 0.0
        # One scale a feature for all classes, so that the gauge direction stays what it is.
        scale = np.sqrt(_inverse_or_zero(diagonal.mean(axis=0), centre, mass))
        scales = np.tile(scale, count) if count > 1 else scale
        matrix = sums * scales
        matrix *= (scales / total_weight)[:, None]
        matrix.flat[:: len(matrix) + 1] = (diagonal * scale**2 + (scale == 0)).ravel()
        if count > 1:
            # Adding the same to every class's weights changes no loss. Make that direction stiff.
            columns = np.arange(width)
            matrix.reshape(count, width, count, width)[:, columns, :, columns] += 1 / count
        return scales, *_cholesky(matrix)

    def solve(self, gradient: Array) -> Array:
        """The inverse Hessian times each gradient in the last two axes."""
        scale, factor, _ = self._factored
        flat = _centre_gradient(gradient, self.centre).reshape(-1, len(self.sums)) * scale
        for row in flat:
            row[:] = dtrsv(factor, row, trans=1)
        return self._from_white(flat, gradient.shape)

    def draw(self, white: Array) -> Array:
        """Turn standard normal draws into weights whose covariance is the inverse Hessian."""
        return self._from_white(white.reshape(-1, len(self.sums)).copy(), white.shape)

    def product(self, w: Array) -> Array:
        """The summed Hessian, without the penalty, times ``w``."""
        centred = _uncentre_weights(w.copy(), -self.centre)
        product = (centred.reshape(-1, len(self.sums)) @ self.sums).reshape(w.shape)
        return _centre_gradient(product, -self.centre)

    def _from_white(self, flat: Array, shape: tuple[int, ...]) -> Array:
        scale, factor, _ = self._factored
        # One vector at a time, because SciPy's BLAS would start threads that fight NumPy's.
        for row in flat:
            row[:] = dtrsv(factor, row)
        flat *= scale
        return _uncentre_weights(flat.reshape(shape), self.centre)


def _cholesky(matrix: Array) -> tuple[Array, bool]:
    """The upper factor in Fortran order, and whether rounding has left it trustworthy."""
    diagonal, jitter = matrix.diagonal().copy(), 0.0
    while True:
        try:
            lower = np.linalg.cholesky(matrix)
            if jitter or (lower.diagonal() ** 2 > 1e-12 * diagonal).all():
                return lower.T, not jitter
        except np.linalg.LinAlgError:
            if jitter > 1:
                raise
        jitter = max(100 * jitter, 1e-12)
        matrix.flat[:: len(matrix) + 1] = diagonal + jitter


@dataclass(frozen=True)
class Factored:
    """The Hessian's diagonal, in the eigenbasis of the features' covariance if that is affordable.

    With the rotation this is a Kronecker factorisation whose eigenvalues are measured on the rows.
    The rotation leaves out directions where the penalty outweighs the rows, to be cheaper.
    """

    centre: Array
    rotation: Array | None
    inverse: Array
    #: The inverse curvature in the directions that the rotation leaves out.
    rest: float
    coupled: bool

    @classmethod
    def diagonal(cls, moments: Array, loss: Loss, centre: Array, ridge: Array) -> Factored:
        mass = moments[:, -1].sum() if len(ridge) > len(centre) else 0.0
        return cls(centre, None, _inverse_or_zero(moments + ridge, centre, mass), 0.0, loss.coupled)

    @classmethod
    def rotated(
        cls, design: Design, loss: Loss, weights: Array, centre: Array, ridge: Array
    ) -> Factored:
        """``weights`` is the diagonal of each row's Hessian times the row's share of ``g``."""
        n_features, rest = design.n_features, 0.0
        root = np.sqrt(weights.sum(axis=0))
        covariance = np.zeros((n_features, n_features))
        for rows, span in design.centred(centre):
            scaled = rows[:, :n_features] * root[span, None]
            covariance += scaled.T @ scaled
        # Eigenvalues far below the largest are lost to rounding, so huge features are shrunk.
        alpha, variance = ridge[0], covariance.diagonal()
        shrink = np.sqrt(_inverse_or_zero(variance, centre, weights.sum()))
        if alpha:
            shrink = np.sqrt(1e6 * alpha / np.maximum(variance, 1e6 * alpha))
        rotation = np.linalg.eigh(covariance * shrink * shrink[:, None])[1] * shrink[:, None]
        ridge = ridge * np.append((rotation**2).sum(axis=0), [1.0] * design.intercept)
        diagonal = np.zeros((len(weights), len(ridge)))
        for rows, span in design.centred(centre):
            rows[:, :n_features] = rows[:, :n_features] @ rotation
            diagonal += weights[:, span] @ rows**2
        features = diagonal[:, :n_features]
        # Directions that no row has are left with rounding noise, which must not be inverted.
        features += 1e-14 * features.max()
        if alpha and (shrink == 1).all():
            keep = np.ones(len(ridge), bool)
            keep[:n_features] = features.mean(axis=0) > alpha / 4
            rotation, rest = np.ascontiguousarray(rotation[:, keep[:n_features]]), 1 / alpha
            diagonal, ridge = diagonal[:, keep], ridge[keep]
        inverse = _inverse_or_zero(diagonal + ridge, centre[:0], 0)
        return cls(centre, rotation, inverse, float(rest), loss.coupled)

    def solve(self, gradient: Array) -> Array:
        return self._scaled(_centre_gradient(gradient, self.centre), self.inverse, self.rest)

    def draw(self, white: Array) -> Array:
        return self._scaled(white, np.sqrt(self.inverse), np.sqrt(self.rest))

    def penalised_norm(self, gradient: Array) -> float:
        """The squared norm of the part of a gradient that the penalty acts on."""
        features = _centre_gradient(gradient, self.centre)[:, : len(self.centre)]
        return float(np.einsum("ij,ij->", features, features))

    def _scaled(self, vectors: Array, scale: Array, rest: float) -> Array:
        rotated = vectors if self.rotation is None else _rotated(vectors, self.rotation)
        w = rotated * scale
        if self.coupled:
            # Keep the classes' weights summing to 0, at the least cost in this metric.
            total = np.maximum(self.inverse.sum(axis=0), 1e-300)
            w -= self.inverse * (w.sum(axis=-2, keepdims=True) / total)
        if self.rotation is not None:
            n_features, rank = self.rotation.shape
            w[..., :rank] -= rest * rotated[..., :rank]
            w = _rotated(w, self.rotation.T)
            w[..., :n_features] += rest * vectors[..., :n_features]
        return _uncentre_weights(w, self.centre)


def _rotated(w: Array, rotation: Array) -> Array:
    flat = w.reshape(-1, w.shape[-1])
    rotated = np.hstack([flat[:, : len(rotation)] @ rotation, flat[:, len(rotation) :]])
    return rotated.reshape(*w.shape[:-1], -1)


Curvature: TypeAlias = Hessian | Factored
