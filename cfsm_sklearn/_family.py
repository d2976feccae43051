"""An estimator's ``loss``, ``power`` and ``huber_delta``, as one value for any model."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._typing import Array


class Family(NamedTuple):
    """The default stands for a regressor's squares, and for a classifier's cross-entropy."""

    name: str = "squared_error"
    #: The Tweedie power, from 1 (Poisson) to 2 (Gamma). None where the link is not the log.
    power: float | None = None
    #: Where Huber's loss turns linear. None for any other loss.
    delta: float | None = None

    @classmethod
    def of(cls, loss: str, power: float, huber_delta: float) -> Family:
        powers = {"poisson": 1.0, "gamma": 2.0, "tweedie": float(power)}
        return cls(loss, powers.get(loss), float(huber_delta) if loss == "huber" else None)

    def mean(self, scores: Array) -> Array:
        """The linear predictor, in the target's units."""
        return scores if self.power is None else np.exp(scores)

    def check_targets(self, y: Array) -> None:
        if self.power is None:
            return
        outside = y <= 0 if self.power == 2 else y < 0
        if outside.any():
            raise ValueError(
                f"loss={self.name!r} needs y {'>' if self.power == 2 else '>='} 0, and y has "
                f"{y[outside][0]:g}."
                + (" For targets that may be 0, use 'tweedie' with power < 2." * (self.power == 2))
            )


#: A classifier's squared error, on targets of -1 and 1.
INDICATOR_SQUARES = Family("indicator_squares")
#: A network's binary cross-entropy, for each label of a multi-label ``y``.
MULTILABEL = Family("multilabel")


def choose_family(estimator: Any) -> Family:
    if hasattr(estimator, "power"):
        return Family.of(estimator.loss, estimator.power, estimator.huber_delta)
    if getattr(estimator, "loss", None) == "squared_error":
        return INDICATOR_SQUARES
    return Family()
