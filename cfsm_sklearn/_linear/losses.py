"""Losses as functions of a row's scores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, kl_div, log_softmax, xlogy

from cfsm_sklearn._typing import Array


class Loss(ABC):
    """A convex loss. ``target`` is whatever ``targets`` returns, with rows on its last axis.

    ``local`` stands for the rows' Hessians with respect to their scores, in the loss's own terms.
    """

    n_outputs: int
    #: The largest eigenvalue that one row's Hessian can have.
    smoothness: float
    quadratic = False
    #: Whether the outputs interact. If not, they all share one Hessian.
    coupled = False

    @abstractmethod
    def targets(self, y: Array) -> Array: ...

    @abstractmethod
    def value(self, scores: Array, target: Array) -> Array: ...

    @abstractmethod
    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        """The gradient with respect to the scores (the residual), and ``local``."""

    @abstractmethod
    def dual_gap(self, scores: Array, target: Array, residual: Array) -> Array:
        """Each row's Fenchel-Young gap between its scores and a ``feasible`` dual ``residual``."""

    @abstractmethod
    def feasible(self, residual: Array, target: Array) -> Array:
        """A residual near this one in the dual's domain."""

    @abstractmethod
    def imbalance(self, residual: Array, target: Array, share: Array, freedom: Array) -> list[Any]:
        """Sums over some rows. ``share`` is each one's weight in the mean over all the rows.

        ``freedom``, in (0, 1], is how freely it may be adjusted.
        """

    @abstractmethod
    def balanced(
        self, residual: Array, target: Array, freedom: Array, imbalance: Sequence[Any]
    ) -> Array:
        """Still feasible, and with a mean of 0 over the rows whose ``imbalance`` this is."""

    def bend(self, local: Array, delta: Array) -> Array:
        """Each row's Hessian times its column of ``delta``, which may be a stack."""
        return local * delta

    def diagonal(self, local: Array) -> Array:
        """The diagonal of each row's Hessian: one line, unless the loss is ``coupled``."""
        return local

    def reach(self, delta: Array) -> Array:
        """A bound on how far moving the scores by ``delta`` moves the log of a row's curvature."""
        return np.abs(delta[0])

    def unsettled(self, local: Array, delta: Array) -> Array:
        """How much of each row's curvature changes by half or more if its scores move so."""
        return local[0] * (self.reach(delta) > 0.5)


class Squared(Loss):
    smoothness = 1.0
    quadratic = True

    def __init__(self, n_targets: int) -> None:
        self.n_outputs = n_targets

    def targets(self, y: Array) -> Array:
        return y.T

    def value(self, scores: Array, target: Array) -> Array:
        return np.asarray(0.5 * ((scores - target) ** 2).sum(axis=0))

    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        return scores - target, np.ones((1, scores.shape[1]))

    def dual_gap(self, scores: Array, target: Array, residual: Array) -> Array:
        return self.value(scores - target, residual)

    def feasible(self, residual: Array, target: Array) -> Array:
        return residual

    def imbalance(self, residual: Array, target: Array, share: Array, freedom: Array) -> list[Any]:
        return [residual @ share, freedom @ share]

    def balanced(
        self, residual: Array, target: Array, freedom: Array, imbalance: Sequence[Any]
    ) -> Array:
        return residual - np.outer(imbalance[0], freedom / imbalance[1])

    def reach(self, delta: Array) -> Array:
        return np.zeros(delta.shape[1])


class _CrossEntropy(Loss):
    """In the dual, a row's residual stands for probabilities, less 1 for its own class."""

    def _by_class(self, residual: Array, target: Array) -> tuple[Array, Array]:
        """With one line for each class, and the line of each row's own."""
        return residual, target

    def feasible(self, residual: Array, target: Array) -> Array:
        residual, own = self._by_class(residual, target)
        residual = _summing_to_zero(np.maximum(residual, 0), own)
        residual /= np.maximum(-residual.min(axis=0), 1)
        return residual[-self.n_outputs :]

    def imbalance(self, residual: Array, target: Array, share: Array, freedom: Array) -> list[Any]:
        residual, own = self._by_class(residual, target)
        proba = residual + (np.arange(len(residual))[:, None] == own)
        return [residual @ share, proba @ (share * freedom), share @ freedom, proba @ share]

    def balanced(
        self, residual: Array, target: Array, freedom: Array, imbalance: Sequence[Any]
    ) -> Array:
        """Mixes into the rows the least amount of one distribution that does it."""
        (residual, own), (excess, mass, free, whole) = self._by_class(residual, target), imbalance
        if (excess > mass).any():  # with full freedom, there is always enough
            freedom, mass, free = np.ones(len(own)), whole, 1
        amount = float(np.max(np.maximum(excess, 0) / np.maximum(mass, 1e-300)))
        mixed = np.outer(np.maximum(amount * mass - excess, 0) / free, freedom)
        return _summing_to_zero((1 - amount * freedom) * residual + mixed, own)[-self.n_outputs :]


class Logistic(_CrossEntropy):
    """Two classes and one score. The target is -1 or 1."""

    n_outputs = 1
    smoothness = 0.25

    def __init__(self, column: Array) -> None:
        self._sign = 2.0 * column - 1

    def targets(self, y: Array) -> Array:
        return np.asarray(self._sign[y])

    def value(self, scores: Array, target: Array) -> Array:
        margin = scores[0] * target
        return np.asarray(np.log1p(np.exp(-np.abs(margin))) - np.minimum(margin, 0))

    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        wrong = expit(-target * scores)
        return -target * wrong, wrong * (1 - wrong)

    def dual_gap(self, scores: Array, target: Array, residual: Array) -> Array:
        return _divergence(np.vstack([0 * scores, scores]), *self._by_class(residual, target))

    def _by_class(self, residual: Array, target: Array) -> tuple[Array, Array]:
        return np.vstack([-residual, residual]), (target > 0).astype(np.intp)


class Multinomial(_CrossEntropy):
    """One score a class. The target is the class's column, and ``local`` the probabilities."""

    smoothness = 0.5
    coupled = True

    def __init__(self, column: Array, n_classes: int) -> None:
        self._column = column
        self.n_outputs = n_classes

    def targets(self, y: Array) -> Array:
        return np.asarray(self._column[y])

    def value(self, scores: Array, target: Array) -> Array:
        return np.asarray(-log_softmax(scores, axis=0)[target, np.arange(len(target))])

    def derivatives(self, scores: Array, target: Array) -> tuple[Array, Array]:
        # The floor keeps exp away from subnormal numbers, which are many times slower.
        proba = np.exp(np.maximum(scores - scores.max(axis=0), -300))
        proba /= proba.sum(axis=0)
        return _summing_to_zero(proba.copy(), target), proba

    def dual_gap(self, scores: Array, target: Array, residual: Array) -> Array:
        return _divergence(scores, residual, target)

    def bend(self, local: Array, delta: Array) -> Array:
        pulled = local * delta
        pulled -= local * pulled.sum(axis=-2, keepdims=True)
        return pulled

    def diagonal(self, local: Array) -> Array:
        return local * (1 - local)

    def reach(self, delta: Array) -> Array:
        return np.asarray(delta.max(axis=0) - delta.min(axis=0))

    def unsettled(self, local: Array, delta: Array) -> Array:
        moved = np.abs(delta - (local * delta).sum(axis=0)) > 0.5
        return np.asarray((self.diagonal(local) * moved).sum(axis=0))


def _summing_to_zero(residual: Array, target: Array) -> Array:
    """Set each row's own class to minus the sum of the others: ``p - 1`` would round to 0."""
    own = (target, np.arange(len(target)))
    residual[own] = 0
    residual[own] = -residual.sum(axis=0)
    return residual


def _divergence(scores: Array, residual: Array, target: Array) -> Array:
    """KL from the probabilities that ``residual`` stands for to those of ``scores``."""
    dual = np.maximum(residual + (np.arange(len(residual))[:, None] == target), 0)
    log_proba = log_softmax(scores, axis=0)
    underflowed = xlogy(dual, dual) - dual * (log_proba + 1)
    terms = np.where(log_proba > -700, kl_div(dual, np.exp(log_proba)), underflowed)
    return np.asarray(np.maximum(terms.sum(axis=0), 0))
