"""The elastic-net penalty and the bounds."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from cfsm_sklearn._typing import Array


class Penalty:
    """``l1 * |w|_1 + l2 / 2 * |w|²`` within ``bounds``. None of these applies to the intercept.

    The L2 term counts as a part of the objective's smooth part, whose gradient the methods take.
    With ``spread``, the two terms are those of ``w * spread``: see ``scaling.py``.
    """

    def __init__(
        self,
        l1: float,
        l2: float,
        bounds: tuple[Array, Array] | None,
        n_features: int,
        intercept: bool,
        spread: Array | None = None,
    ) -> None:
        self.l1, self.l2, self.bounds, self.spread = l1, l2, bounds, spread
        self.n_features, self.intercept = n_features, intercept
        self.is_smooth = not l1 and bounds is None
        #: Whether it grows in every direction, so that the objective surely has a minimum.
        self.is_coercive = bool(l1 or l2)

    def on_columns(self, features: Array) -> Penalty:
        bounds = self.bounds and (self.bounds[0][features], self.bounds[1][features])
        spread = None if self.spread is None else self.spread[features]
        return Penalty(self.l1, self.l2, bounds, len(features), self.intercept, spread)

    def rescale_by(self, factor: float) -> Penalty:
        l1, l2 = factor * self.l1, factor * self.l2
        return Penalty(l1, l2, self.bounds, self.n_features, self.intercept, self.spread)

    @cached_property
    def allows_zero(self) -> bool:
        return self.bounds is None or bool(self.bounds[0].max() <= 0 <= self.bounds[1].min())

    @cached_property
    def ridge(self) -> Array:
        """The L2 term's curvature in each column of the weights."""
        return self._by_column(self.l2 if self.spread is None else self.l2 * self.spread**2, 0)

    @cached_property
    def lasso(self) -> Array:
        return self._by_column(self.l1 if self.spread is None else self.l1 * self.spread, 0)

    @cached_property
    def box(self) -> tuple[Array, Array]:
        lower, upper = self.bounds or (-np.inf, np.inf)
        return self._by_column(lower, -np.inf), self._by_column(upper, np.inf)

    def value(self, w: Array) -> float:
        coef = w[:, : self.n_features]
        if self.spread is not None:
            coef = coef * self.spread
        squares = self.l2 / 2 * np.vecdot(coef, coef).sum()
        return float(squares + self.l1 * np.abs(coef).sum() if self.l1 else squares)

    def slope(self, w: Array, direction: Array) -> float:
        """A derivative of ``value`` along ``direction``."""
        return float(np.vdot(self.ridge * w + self.lasso * np.sign(w), direction))

    def unscale(self, gradient: Array) -> Array:
        """Return ``gradient`` in the units in which every coefficient is penalised alike."""
        return gradient if self.spread is None else gradient / self._by_column(self.spread, 1)

    def measure_slope(self, w: Array, gradient: Array) -> float:
        """Return the length of the least subgradient, in those units."""
        return float(np.linalg.norm(self.unscale(self.least_subgradient(w, gradient))))

    def clip_to_bounds(self, w: Array) -> Array:
        return w if self.bounds is None else w.clip(*self.box)

    def least_subgradient(self, w: Array, gradient: Array) -> Array:
        """The subgradient of the objective that is nearest to 0. It is 0 only at a minimum."""
        if self.is_smooth:
            return gradient
        # The derivatives on the way up and on the way down, of which at most one shows a descent.
        upward = gradient + np.where(w < 0, -self.lasso, self.lasso)
        downward = gradient + np.where(w > 0, self.lasso, -self.lasso)
        if self.bounds is not None:
            upward[w >= self.box[1]] = downward[w <= self.box[0]] = 0
        return np.minimum(upward, 0) + np.maximum(downward, 0)

    def face(self, w: Array, subgradient: Array) -> tuple[Array, Array]:
        """A box around ``w`` within which the penalty is smooth. It includes the way downhill."""
        side = np.where(w != 0, w, -subgradient)
        kinked, (lower, upper) = self.lasso > 0, self.box
        lower = np.where(kinked & (side >= 0), np.maximum(lower, 0), lower)
        return lower, np.where(kinked & (side <= 0), np.minimum(upper, 0), upper)

    def gaps(self, w: Array, gradient: Array, ceiling: float) -> Array:
        """The Fenchel-Young gap of each coefficient: the penalty's part of the duality gap.

        That is the most that the objective could fall if its losses were linear with this gradient.
        ``ceiling`` is at least the minimum of the objective. So no optimal coefficient is beyond
        ``ceiling / l1``, and they can be confined to that, which keeps the gap finite at ``l2=0``.
        """
        count, l1, l2 = self.n_features, self.l1, self.l2
        w, gradient, bounds = w[:, :count], gradient[:, :count], self.bounds
        if (spread := self.spread) is not None:
            w, gradient = w * spread, gradient / spread
            bounds = bounds and (bounds[0] * spread, bounds[1] * spread)
        if self.is_smooth:
            return gradient**2 / (2 * l2) if l2 else np.where(gradient == 0, 0, np.inf)
        pull = l2 * w - gradient
        best = pull - pull.clip(-l1, l1)
        best = best / l2 if l2 else np.where(best == 0, 0, np.copysign(np.inf, best))
        if l1:
            best = best.clip(-ceiling / l1, ceiling / l1)
        if bounds is not None:
            best = best.clip(*bounds)
        move = w - best
        gaps = move * (gradient - l2 / 2 * move) + l1 * (np.abs(w) - np.abs(best))
        return np.where(np.isfinite(best), np.maximum(gaps, 0), np.inf)

    def bound_by_l1(self, w: Array, gradient: Array, ceiling: float) -> float:
        """Return another bound in place of the sum of ``gaps``.

        The L1 term of the optimum is at most ``ceiling``, which confines all coefficients together.
        """
        count = self.n_features
        excess = np.abs(self.unscale(gradient)[:, :count]).max() / self.l1 - 1
        slack = gradient[:, :count] * w[:, :count] + self.lasso[:count] * np.abs(w[:, :count])
        return float(np.abs(slack).sum() + ceiling * np.maximum(excess, 0))

    def small_subgradient(self, gap: float, ceiling: float) -> float:
        """About the length of a subgradient under which ``gaps`` add up to less than ``gap``."""
        n_terms = 1 if self.bounds is None else self.n_features
        by_l1 = gap * self.l1 / (ceiling * math.sqrt(n_terms)) if self.l1 else 0.0
        return max(math.sqrt(2 * self.l2 * gap), by_l1)

    def _by_column(self, features: Array | float, intercept: float) -> Array:
        values = np.empty(self.n_features + self.intercept)
        values[: self.n_features], values[self.n_features :] = features, intercept
        return values
