"""From ``alpha``, ``C``, ``l1_ratio`` and ``bounds`` to the linear model's penalty."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._data.inputs import Features
from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._model import Problem
from cfsm_sklearn._paper.objective import total_weight
from cfsm_sklearn._typing import Array


class Regularisation(NamedTuple):
    #: With ``C``, what that came to for the rows held.
    alpha: float = 0.0
    l1_ratio: float = 0.0
    #: Two lines, with each feature's lower and upper bound.
    bounds: Array | None = None

    @classmethod
    def of(cls, estimator: Any, problem: Problem, features: Features) -> Regularisation:
        alpha, bounds = estimator.alpha, estimator.bounds
        if estimator.C is not None:
            total = total_weight(problem.statistics, problem.class_weight) * problem.weight_scale
            # Past this, the coefficients are 0 to every digit.
            alpha = min(1 / estimator.C / max(total, 1e-200), 1e100)
        bounds = None if bounds is None else _by_feature(bounds, features)
        return cls(float(alpha), float(estimator.l1_ratio), bounds)

    def has_form_of(self, other: Regularisation) -> bool:
        """Whether the two differ at most in how strong they are."""
        if self.l1_ratio != other.l1_ratio or bool(self.alpha) != bool(other.alpha):
            return False
        if self.bounds is None or other.bounds is None:
            return self.bounds is other.bounds
        return np.array_equal(self.bounds, other.bounds)

    def penalty(self, n_features: int, intercept: bool) -> Penalty:
        l1, l2 = self.alpha * self.l1_ratio, self.alpha * (1 - self.l1_ratio)
        bounds = None if self.bounds is None else (self.bounds[0], self.bounds[1])
        return Penalty(l1, l2, bounds, n_features, intercept)


def _by_feature(bounds: Any, features: Features) -> Array | None:
    table = np.array([[-np.inf], [np.inf]]).repeat(features.width, axis=1)
    names = features.names if features.labels is None else features.labels
    if not isinstance(bounds, Mapping):
        _check_by_position(bounds, features.width, names)
        table[:] = _pair(bounds, features.width, "bounds")
        return table if np.isfinite(table).any() else None
    if names is None:
        raise ValueError(
            "bounds is a dict, and the features have no names. Pass X as a data frame, or bounds "
            "as (lower, upper) with one number a feature."
        )
    place = {name: column for column, name in enumerate(names.tolist())}
    unknown = [name for name in bounds if name not in place]
    if unknown and features.labels is None:  # a pipeline checks whether it may yet make them
        raise ValueError(
            f"bounds names {unknown!r}, which the features lack. They begin {list(place)[:5]}."
        )
    for name, pair in bounds.items():
        checked = _pair(pair, 1, f"bounds[{name!r}]")
        if name in place:
            table[:, place[name]] = checked[:, 0]
    return table if np.isfinite(table).any() else None


def _check_by_position(bounds: Any, count: int, names: Array | None) -> None:
    """Refuse what has the shape of ``(lower, upper)``, and may well mean something else."""
    if count == 2 and isinstance(bounds, list) and all(isinstance(side, tuple) for side in bounds):
        raise ValueError(
            f"bounds={bounds!r} looks like a pair for each feature. Pass a tuple of all the lower "
            "bounds and all the upper ones, or a dict from feature names to pairs."
        )
    for side in bounds:
        keys = list(side.keys()) if hasattr(side, "keys") else []
        if names is not None and any(isinstance(key, str) for key in keys) and keys != list(names):
            raise ValueError(
                f"bounds is labelled {keys[:5]}, and the features begin {names[:5].tolist()}. "
                "Put it in their order, or pass a dict from feature names to pairs."
            )


def _pair(pair: Any, count: int, name: str) -> Array:
    """As two lines of ``count`` numbers."""
    try:
        sides = [np.asarray(side) for side in pair]
        lower, upper = (
            np.broadcast_to(np.where(np.equal(side, None), fill, side).astype(float), count)  # type: ignore[call-overload]
            for side, fill in zip(sides, (-np.inf, np.inf), strict=True)
        )
    except (TypeError, ValueError):
        each = f", or one number for each of the {count} features" if name == "bounds" else ""
        raise ValueError(
            f"{name} must be a pair (lower, upper), each None or a number{each}. Got {pair!r}."
        ) from None
    if not (valid := (lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all():
        at = int(valid.argmin())
        where = f" for feature {at}" if count > 1 else ""
        raise ValueError(f"{name} leaves no value{where}: from {lower[at]:g} to {upper[at]:g}.")
    return np.stack([lower, upper])
