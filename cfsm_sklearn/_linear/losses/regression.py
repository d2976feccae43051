"""Squares, the Tweedie family under the log link, and Huber's loss."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import brentq

from cfsm_sklearn._linear.losses.base import ROUNDING, Loss, Remainder
from cfsm_sklearn._typing import Array

#: The range of ``Huber.damping``.
MIN_DAMPING, MAX_DAMPING = 1e-9, 1.0


@dataclass(frozen=True)
class RegressionLoss(Loss):
    """The sum of one loss for each of ``n_outputs`` targets, from column ``first`` of ``y`` on."""

    n_outputs: int = 1
    first: int = 0

    @property
    def columns(self) -> slice:
        return slice(self.first, self.first + self.n_outputs)

    def separately(self) -> list[Self]:
        return [replace(self, n_outputs=1, first=self.first + k) for k in range(self.n_outputs)]

    def targets(self, y: Array) -> Array:
        return y.T[self.columns]

    def smoothness(self, scores: Array, target: Array) -> Array | float:
        return 1.0

    @abstractmethod
    def best_constant(self, mean: float, slope: Callable[[float], float]) -> float:
        """For one target, the score of least loss. ``slope`` is the total loss's derivative."""

    def resolution(self, constant: float) -> float:
        """A loss that is too small to tell from rounding, for targets near this score."""
        return 1e-20 * constant**2


@dataclass(frozen=True)
class Squared(RegressionLoss):
    is_quadratic = True

    def value(self, scores: Array, target: Array) -> Array:
        error = scores - target
        return 0.5 * np.square(error, out=error).sum(axis=0)

    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        return scores - target, np.ones((1, scores.shape[1]))

    def remainder(
        self, points: Array, curvature: Array, scores: Array, target: Array, weight: Array
    ) -> Remainder:
        nothing = np.zeros(len(weight))
        return Remainder(0.0, 0.0, nothing, nothing)

    def best_constant(self, mean: float, slope: Callable[[float], float]) -> float:
        return mean


@dataclass(frozen=True)
class Tweedie(RegressionLoss):
    """Half the deviance. Up to a constant it is ``exp(a s) / a + y exp(-b s) / b``, where
    ``a = 2 - power`` and ``b = power - 1`` are in [0, 1]. So ``|l'''| <= l''``."""

    power: float = 1.0

    def value(self, scores: Array, target: Array) -> Array:
        a, b, positive = 2 - self.power, self.power - 1, target > 0
        log_target = np.log(np.where(positive, target, 1))
        excess = scores - log_target  # in this form, a near fit loses no digits
        loss = _integral(a, excess) - _integral(-b, excess)
        if a:
            loss = np.where(positive, np.exp(a * log_target) * loss, _exp(a * scores) / a)
        return loss.sum(axis=0)

    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        a, b = 2 - self.power, self.power - 1
        rising = _exp(a * scores) if a else 1.0
        falling = target * _exp(-b * scores) if b else target
        return rising - falling, a * rising + b * falling

    def smoothness(self, scores: Array, target: Array) -> Array:
        # The curvature has no bound. Take it here, and where each row is fitted exactly.
        here = self.derivatives(scores, target)[1]
        return np.maximum(here, target ** (2 - self.power)).max(axis=0)

    def best_constant(self, mean: float, slope: Callable[[float], float]) -> float:
        return math.log(mean) if mean > 0 else -math.inf

    def resolution(self, constant: float) -> float:
        return 1e-20 * math.exp((2 - self.power) * constant)


@dataclass(frozen=True)
class Huber(RegressionLoss):
    """Half the squared error up to ``delta``, and linear from there on.

    Beyond ``delta`` a row has no curvature, so the true Hessian is often singular. Such a row is
    given ``damping`` times the curvature of iteratively reweighted least squares, ``delta / |e|``.
    The remainder is computed exactly, so any damping gives a valid proof.
    """

    delta: float = 1.0
    damping: float = MIN_DAMPING
    is_self_concordant = False

    def value(self, scores: Array, target: Array) -> Array:
        error = np.abs(scores - target)
        within = np.minimum(error, self.delta)
        return (within * (error - within / 2)).sum(axis=0)

    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        error = scores - target
        size = np.maximum(np.abs(error), self.delta)
        curvature = np.where(size > self.delta, self.damping * self.delta / size, 1.0)
        return error.clip(-self.delta, self.delta), curvature

    def remainder(
        self, points: Array, curvature: Array, scores: Array, target: Array, weight: Array
    ) -> Remainder:
        """The conjugate is ``u y + u² / 2`` for ``|u| <= delta``. It is taken as that for every
        ``u``, and the overshoot accounts for the rest. A row that has crossed a kink deviates."""
        before, error, delta = (points - target)[0], (scores - target)[0], self.delta
        dual = before.clip(-delta, delta) + curvature[0] * (error - before)
        residual = error.clip(-delta, delta)
        gaps = np.maximum((residual - dual) * (error - (residual + dual) / 2), 0)
        crossed = np.sign(error - residual) != np.sign(before - before.clip(-delta, delta))
        reach = np.abs(dual) + ROUNDING * curvature[0] * np.abs(scores[0])
        overshoot = max(reach.max(initial=0) / delta - 1, 0)
        return Remainder(gaps.dot(weight), overshoot, 1.0 * crossed, np.zeros(len(weight)))

    def after_step(self, length: float) -> Self:
        factor = 0.01 if length >= 1 else 1.0 if length > 0.2 else 0.2 / max(length, 1e-9)
        damping = min(max(self.damping * factor, MIN_DAMPING), MAX_DAMPING)
        return self if damping == self.damping else replace(self, damping=damping)

    def best_constant(self, mean: float, slope: Callable[[float], float]) -> float:
        reach = max(self.delta, 1e-9 * abs(mean))
        while slope(mean - reach) > 0 or slope(mean + reach) < 0:
            reach *= 16
        return float(brentq(slope, mean - reach, mean + reach, xtol=1e-6 * self.delta, maxiter=999))


def _exp(exponent: Array) -> Array:
    """Finite and above 0, so that a target of 0 times it is 0."""
    return np.exp(np.minimum(np.maximum(exponent, -300), 700))


def _integral(rate: float, t: Array) -> Array:
    """Of ``exp(rate * x)`` from 0 to ``t``."""
    return np.expm1(rate * t) / rate if rate else t
