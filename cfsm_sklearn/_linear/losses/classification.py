"""Cross-entropy, for two classes and for more."""

from __future__ import annotations

import math

import numpy as np

from cfsm_sklearn._linear.design import Design
from cfsm_sklearn._linear.losses.base import MAX_DEVIATION, Loss
from cfsm_sklearn._typing import Array

#: Log-odds beyond this count as this: the probability is below 1e-130 either way. That keeps
#: ``exp`` from subnormal numbers, which are slow, and lets an outlier's huge score move freely.
SATURATION = 300.0


class Logistic(Loss):
    """Two classes and one score. The target is -1 or 1."""

    def __init__(self, column: Array) -> None:
        self._sign = 2.0 * column - 1

    def targets(self, y: Array) -> Array:
        return self._sign.take(y)

    def value(self, scores: Array, target: Array) -> Array:
        margin = scores[0] * target
        return np.log1p(np.exp(np.maximum(-np.abs(margin), -SATURATION))) - np.minimum(margin, 0)

    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        odds = np.exp(_saturate(scores * target))
        wrong = 1 / (1 + odds)
        odds *= wrong
        odds *= wrong
        wrong *= -target
        return wrong, odds

    def smoothness(self, scores: Array, target: Array) -> float:
        return 0.25

    def deviation(self, points: Array, scores: Array) -> Array:
        deviation = super().deviation(points, scores)
        if deviation.max(initial=0) <= MAX_DEVIATION:
            return deviation
        return super().deviation(_saturate(points), _saturate(scores))


class Multinomial(Loss):
    """One score a class. The target is the class's column, and the curvature the probabilities."""

    is_shift_invariant = True

    def __init__(self, column: Array, n_classes: int) -> None:
        self._column = column
        self.n_outputs = n_classes

    def targets(self, y: Array) -> Array:
        return self._column.take(y)

    def value(self, scores: Array, target: Array) -> Array:
        top = scores.max(axis=0)
        total = np.exp(np.maximum(scores - top, -SATURATION)).sum(axis=0)
        return np.log(total) + (top - scores.take(_own(target)))

    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        proba = np.exp(_below_top(scores))
        proba /= proba.sum(axis=0)
        # The row's own class gets minus the sum of the others, since p - 1 would round to 0.
        residual, own = proba.copy(), _own(target)
        residual.put(own, 0)
        residual.put(own, -residual.sum(axis=0))
        return residual, proba

    def smoothness(self, scores: Array, target: Array) -> float:
        return 0.5

    def hessian_product(self, curvature: Array, delta: Array) -> Array:
        product = delta - (curvature * delta).sum(axis=0)
        product *= curvature
        # In exact arithmetic this is 0. It restores what rounding took from a likely class.
        product -= curvature * product.sum(axis=0)
        return product

    def diagonal(self, curvature: Array) -> Array:
        return curvature * np.maximum(1 - curvature, 1e-16)

    def hessian_roots(self, curvature: Array) -> Array:
        return (np.eye(self.n_outputs)[:, :, None] - curvature) * np.sqrt(curvature)[:, None]

    def hessian_sum(self, design: Design, curvature: Array, weight: Array) -> Array:
        count, width = self.n_outputs, design.width
        blocks, weighted = np.zeros((count, width, count, width)), curvature * weight
        for k in range(1, count):
            grams = -design.grams(curvature[:k] * weighted[k])
            blocks[:k, :, k], blocks[k, :, :k] = grams, grams.transpose(1, 0, 2)
        # Each line of blocks sums to 0, which gives the diagonal blocks without cancellation.
        own = np.arange(count)
        blocks[own, :, own] = -blocks.sum(axis=2)
        return blocks.reshape(count * width, -1)

    def intercept_hessian(self, curvature: Array, weight: Array) -> Array:
        pairs = (curvature * weight) @ curvature.T
        np.fill_diagonal(pairs, 0)
        return np.diag(pairs.sum(axis=1)) - pairs

    def deviation(self, points: Array, scores: Array) -> Array:
        deviation = np.ptp(scores - points, axis=0)
        if deviation.max(initial=0) <= MAX_DEVIATION:
            return deviation
        return np.ptp(_below_top(scores) - _below_top(points), axis=0)

    def largest_deviation(self, gram: Array) -> float:
        lengths = gram.diagonal()
        return math.sqrt(max((lengths + lengths[:, None] - 2 * gram).max(), 0))


def _saturate(scores: Array) -> Array:
    return np.minimum(np.maximum(scores, -SATURATION), SATURATION)


def _below_top(scores: Array) -> Array:
    below = scores - scores.max(axis=0)
    return np.maximum(below, -SATURATION, out=below)


def _own(target: Array) -> Array:
    """Where each row's own class is, in a flattened array of scores."""
    return target * len(target) + np.arange(len(target))
