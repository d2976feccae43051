"""A proven bound on the gap, by weak duality.

Give each row a residual ``r_i`` in the domain of its loss's conjugate, with a weighted mean of 0 if
there is an intercept. Then, with ``e = alpha w + sum_i s_i r_i x_i / sum(s)``,

    g(w) - min g  <=  sum_i s_i FenchelYoung(scores_i, r_i) / sum(s)  +  |e|^2 / (2 alpha).

That holds whatever the residuals, and is an equality at those of the optimum. So the solver only
makes the bound tight, and no fault of the solver's can make it wrong. The part of ``e`` that is
rounding error is left out, as if the features had moved in their last digits. With no penalty,
nothing else of ``e`` may be left.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cfsm_sklearn._linear.curved.geometry import Geometry
from cfsm_sklearn._linear.curved.newton import swept_step
from cfsm_sklearn._linear.curved.solve import polished
from cfsm_sklearn._linear.objective import Found, LinearObjective, Terms
from cfsm_sklearn._typing import Array

REFINEMENTS = 4
#: The relative error allowed for in a sum over the rows.
ROUNDING = 1e-14


def gap_bound(objective: LinearObjective, w: Array, tol: float) -> float:
    """An upper bound on the gap at ``w``, in the objective's unit."""
    rng, near, geometry, best = np.random.default_rng(0), w, None, np.inf
    for factor in (1e-2, 1e-5, 1e-8, 1e-11):
        near, geometry = polished(objective, near, geometry, tol, tol * factor, rng)
        dual = _Dual(objective, geometry, near)
        gradient, refined = objective.mean_gradient(near), near
        forcing = 1e-3 if objective.alpha and not geometry.exact else 1e-12
        for _ in range(REFINEMENTS):
            step = swept_step(objective, geometry.curvature, near, gradient, 200, forcing)
            dual, refined = dual.after(step), refined + step
            bound, slack, gradient = dual.bounds(w, refined)
            best = min(best, bound)
            if slack <= 0.01 * max(tol * objective.unit, bound - slack) < np.inf:
                return best / objective.unit
    return best / objective.unit


@dataclass(frozen=True)
class _Dual:
    """The residuals at ``near``, after Newton steps taken in them, where rounding cannot undo any.

    Each pass works them out again, so that nothing is kept for each row.
    """

    objective: LinearObjective
    geometry: Geometry
    near: Array
    #: Each step, and the imbalance that it left.
    steps: tuple[tuple[Array, Sequence[Any]], ...] = ()

    def after(self, step: Array) -> _Dual:
        objective, moved = self.objective, replace(self, steps=(*self.steps, (step, ())))
        if not objective.intercept:
            return moved

        def block(terms: Terms) -> Found:
            share = objective.weights(terms) / objective.total_weight
            residual, target, freedom = moved._read(terms)
            return Found(objective.loss.imbalance(residual, target, share, freedom))

        return replace(self, steps=(*self.steps, (step, objective.sweep(block).sums)))

    def bounds(self, w: Array, refined: Array) -> tuple[float, float, Array]:
        """The bound at ``w``; how much of it is about the residuals' fault; and their gradient."""
        objective, n_features = self.objective, self.objective.n_features

        def block(terms: Terms) -> Found:
            design, share = terms.design, objective.weights(terms) / objective.total_weight
            residual, target, _ = self._read(terms)
            squares = np.maximum(residual**2, 0 if objective.alpha else objective.unit)
            sizes = design.moments(squares * share, np.zeros(n_features))[:, :n_features]
            gaps = (
                objective.loss.dual_gap(design.scores(v), target, residual) for v in (w, refined)
            )
            return Found([design.pull(residual * share), sizes, *(gap @ share for gap in gaps)])

        def at(point: Array, rows: float) -> float:
            excess = np.abs(objective.alpha * point + pulled)[:, :n_features]
            excess = np.maximum(excess - ROUNDING * np.sqrt(sizes), 0)
            if not objective.alpha:
                return np.inf if excess.any() else float(rows)
            return float(rows + np.vdot(excess, excess) / (2 * objective.alpha))

        pulled, sizes, *rows = objective.sweep(block).sums
        return at(w, rows[0]), at(refined, rows[1]), pulled + objective.ridge * refined

    def _read(self, terms: Terms) -> tuple[Array, Array, Array]:
        """The rows' residuals and targets, and how freely each may be adjusted."""
        loss, design = self.objective.loss, terms.design
        (residual, local), target = (
            self.objective.derivatives(self.near, terms),
            loss.targets(terms.y),
        )
        # The least change to a giant's residual would swamp ``e``, so the other rows take it all.
        freedom = self.geometry.held_share(design)
        for step, imbalance in self.steps:
            residual = loss.feasible(residual + loss.bend(local, design.scores(step)), target)
            residual = (
                loss.balanced(residual, target, freedom, imbalance) if imbalance else residual
            )
        return residual, target, freedom
