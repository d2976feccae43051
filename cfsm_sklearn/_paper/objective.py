"""What a first-order solver needs from a model."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from cfsm_sklearn._rows import Batch, Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array, Vector


class Weighted(Protocol):
    @property
    def y(self) -> Array: ...

    @property
    def weight(self) -> Array: ...


def row_weights(batch: Weighted, class_weight: Array | None) -> Array:
    """Each row's ``s_i``."""
    return batch.weight if class_weight is None else batch.weight * class_weight[batch.y]


class Anchor(NamedTuple):
    #: The paper's ``x_prev``.
    point: Vector
    #: The gradient there of the sum over the rows held: the paper's estimator times ``sum(s)``.
    gradient: Vector
    class_weight: Array | None
    #: Rows added or removed since it was set: the paper's ``i - prev``.
    n_changed: int = 0
    #: Whether a row that has since been removed could be worked out from it.
    remembers_removed: bool = False


class Objective(ABC):
    """``g(w) = sum_i s_i loss_i(w) / sum_i s_i + penalty(w)`` over the rows held, for one call.

    ``s_i`` is a row's sample weight times its class's weight. The gradients here are those of the
    plain sum ``sum_i s_i loss_i``, because that is what stays valid as rows come and go.
    """

    #: Passes that ``fit`` trains for, where it does not solve to a tolerance.
    default_epochs = 30

    def __init__(
        self, rows: Rows, statistics: TargetStatistics, class_weight: Array | None, alpha: float
    ) -> None:
        self.rows, self.size = rows, rows.size
        self.statistics = statistics
        #: The weight of each class code, or None where all are 1.
        self.class_weight = class_weight
        self.alpha = alpha
        self.total_weight = total_weight(statistics, class_weight)
        #: One-row gradients computed so far.
        self.n_evals = 0
        self.on_progress: Callable[[int], object] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pass sends the objective to where the rows are, and counts its work itself."""
        return {**vars(self), "rows": None, "on_progress": None}

    def count(self, n_evals: int) -> None:
        self.n_evals += n_evals
        if self.on_progress is not None:
            self.on_progress(n_evals)

    def weights(self, batch: Weighted) -> Array:
        return row_weights(batch, self.class_weight)

    def weighs_like(self, class_weight: Array | None) -> bool:
        """Whether sums made under ``class_weight`` still hold."""
        if class_weight is None or self.class_weight is None:
            return class_weight is self.class_weight
        return np.array_equal(class_weight, self.class_weight)

    def mean_gradient(self, w: Vector) -> Vector:
        """The gradient of ``g``."""
        return self.full_gradient(w) / self.total_weight + self.penalty_gradient(w)

    def change_gradient(self, w: Vector, batch: Batch) -> Vector:
        """What rows that come or go add to ``full_gradient``."""
        return self.gradient(w, batch)

    @property
    def stopped(self) -> bool:
        """Whether a callback has asked for training to end here."""
        return False

    def epochs(self, count: int) -> Iterator[None]:
        """Loop over this to mark where each of ``fit``'s passes begins and ends."""
        return itertools.repeat(None, count)

    def point(self, w: Vector) -> Vector:
        """``w`` as a vector that later steps leave as it is."""
        return w

    def descend(
        self, w: Vector, draws: Iterable[Array], lrs: Iterable[float], anchor: Anchor | None = None
    ) -> Vector:
        """One step on each of ``draws``, which are ranks. With an anchor, they are corrected."""
        for lr, batch in zip(lrs, self.rows.take_each(draws), strict=False):
            if self.stopped:
                break
            if anchor is None:
                w = self.step(w, batch_gradient(self, w, batch), lr)
            else:
                w = self.step(w, correct_gradient(self, w, anchor, batch), lr)
        return w

    def gradient_difference(self, w: Vector, anchor: Vector, batch: Batch) -> Vector:
        return self.gradient(w, batch) - self.gradient(anchor, batch)

    def step(self, w: Vector, direction: Vector, lr: float) -> Vector:
        """New weights; ``w`` is left as it is."""
        return w - lr * direction

    @abstractmethod
    def gradient(self, w: Vector, batch: Batch) -> Vector:
        """The gradient of the sum over ``batch``, in a new vector."""

    @abstractmethod
    def full_gradient(self, w: Vector) -> Vector:
        """The gradient of the sum over every row held."""

    @abstractmethod
    def penalty_gradient(self, w: Vector) -> Vector: ...

    @abstractmethod
    def default_lr(self, batch_size: int) -> float:
        """A sound step size for plain steps on batches of this size."""

    @abstractmethod
    def norm(self, vector: Vector) -> float: ...


def total_weight(statistics: TargetStatistics, class_weight: Array | None) -> float:
    """Summed exactly, so that it does not depend on the order in which the classes first came."""
    weight = statistics.weight if class_weight is None else statistics.weight * class_weight
    return math.fsum(weight.tolist())


def batch_gradient(objective: Objective, w: Vector, batch: Batch) -> Vector:
    direction = objective.gradient(w, batch)
    direction *= objective.size / (batch.size * objective.total_weight)
    direction += objective.penalty_gradient(w)
    return direction


def correct_gradient(objective: Objective, w: Vector, anchor: Anchor, batch: Batch) -> Vector:
    """``grad f_u(w) - grad f_u(anchor) + grad g(anchor)``, averaged over ``batch``."""
    direction = objective.gradient_difference(w, anchor.point, batch)
    direction *= objective.size / batch.size
    direction += anchor.gradient
    direction /= objective.total_weight
    direction += objective.penalty_gradient(w)
    return direction
