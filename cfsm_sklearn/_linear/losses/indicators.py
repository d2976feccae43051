"""Losses with one independent output for each class or label, whose target is -1 or 1."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from cfsm_sklearn._linear.losses.classification import Logistic
from cfsm_sklearn._linear.losses.regression import Squared
from cfsm_sklearn._typing import Array


@dataclass(frozen=True)
class IndicatorSquares(Squared):
    """``RidgeClassifier``'s loss. All the outputs share one Gram matrix."""

    #: Whether the rows of each code have the target 1, shape (n_outputs, n_codes).
    marks: Array = field(default_factory=lambda: np.zeros((1, 0), bool), compare=False)

    def targets(self, y: Array) -> Array:
        return np.where(self.marks[self.columns].take(y, axis=1), 1.0, -1.0)

    def measure_targets(self, weight: Array) -> tuple[Array, float]:
        """Return the targets' means and total variance, from the weight of each code."""
        # Whole numbers add up exactly, so the order in which the codes came makes no difference.
        share = np.ceil(weight / math.fsum(weight) * 2.0**52)
        positive = self.marks[self.columns] @ share / share.sum()
        return 2 * positive - 1, max(float(4 * positive @ (1 - positive)), 1e-20)


class IndicatorLogistic(Logistic):
    """A logistic loss for each label. The proving solver takes them ``separately``."""

    def __init__(self, marks: Array) -> None:
        super().__init__(marks)
        self._marks, self.n_outputs = marks, len(marks)

    def targets(self, y: Array) -> Array:
        return self._sign.take(y, axis=1)

    def value(self, scores: Array, target: Array) -> Array:
        return super().value(scores[None], target).sum(axis=0)

    def separately(self) -> list[Self]:
        return [Logistic(line) for line in self._marks]  # type: ignore[misc]
