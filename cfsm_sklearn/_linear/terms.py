"""Blocks of rows as terms of the objective's sum."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cfsm_sklearn._linear.design import Design, design_of
from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._typing import Array

Result = TypeVar("Result")


class Terms:
    """Some rows, all of positive weight. They last for one call, and may be views of the store.

    What was computed for the latest weights is kept. Weights are told apart by identity, so an
    array of them is never changed once it has been used here.
    """

    def __init__(
        self, design: Design, y: Array, target: Array, weight: Array, serial: Array
    ) -> None:
        self.design, self.y, self.target, self.serial = design, y, target, serial
        #: The sample weight times the class's weight.
        self.weight = weight
        self.size = design.size
        self._kept: list[tuple[Array, dict[Any, Any]]] = []

    def select(self, which: Array | slice) -> Terms:
        rest = self.y[which], self.target[..., which], self.weight[which], self.serial[which]
        return Terms(self.design.select(which), *rest)

    def where(self, keep: Array) -> Terms:
        return self if np.count_nonzero(keep) == self.size else self.select(np.flatnonzero(keep))

    def copy(self, keep: Array) -> Terms:
        """With no view of the store, so that they can be sent from a worker."""
        some = self.select(np.flatnonzero(keep))
        return some.with_design(design_of(some.design.table(), False))

    def with_design(self, design: Design) -> Terms:
        return Terms(design, self.y, self.target, self.weight, self.serial)

    def with_weight(self, weight: Array) -> Terms:
        return Terms(self.design, self.y, self.target, weight, self.serial)

    def with_target(self, target: Array) -> Terms:
        return Terms(self.design, self.y, target, self.weight, self.serial)

    def scores(self, w: Array) -> Array:
        return self.kept(w, "scores", lambda: self.design.matvec(w))

    def total_loss(self, loss: Loss, w: Array) -> float:
        return self.kept(
            w, "loss", lambda: loss.value(self.scores(w), self.target).dot(self.weight)
        )

    def derivatives(self, loss: Loss, w: Array) -> tuple[Array, Array]:
        return self.kept(w, loss, lambda: loss.derivatives(self.scores(w), self.target))

    def forget(self) -> None:
        self._kept = []

    def kept(self, w: Array, name: Any, compute: Callable[[], Result]) -> Result:
        """``compute()``, unless it has run under this name for one of the last two weights."""
        for place, (known, _) in enumerate(self._kept):
            if known is w:
                self._kept.insert(0, self._kept.pop(place))
                break
        else:
            self._kept = [(w, {}), *self._kept[:1]]
        found = self._kept[0][1]
        if name not in found:
            found[name] = compute()
        return found[name]  # type: ignore[no-any-return,unused-ignore]
