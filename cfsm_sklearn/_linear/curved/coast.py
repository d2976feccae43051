"""A call that changes little takes one Newton step on the changed rows alone, and reads no others.

The weights were at the optimum, so the gradient now is just what the change adds to it. Such steps
go on for as long as the Hessian that they use is near enough. Then the sample is consulted again.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.curvature import Hessian
from cfsm_sklearn._linear.curved.anchor import Anchor
from cfsm_sklearn._linear.curved.geometry import Geometry
from cfsm_sklearn._linear.objective import LinearObjective, Terms
from cfsm_sklearn._typing import Array

#: How far one step may move a changed row's scores, and all the steps any row's.
MAX_REACH, MAX_TOTAL_REACH = 0.6, 3.0
#: How far a sampled row's scores may have moved from where the Hessian was computed.
MAX_FROM_ANCHOR = 1.5
#: By how much the changed rows may have altered the curvature in any direction. A Hessian that has
#: lost some errs more than one that has only gained.
MAX_STALE, MAX_GAINED = 0.3, 0.5
#: In multiples of ``tol``: the gap that the steps should leave, and the most they may close.
LEFT, MAX_CLOSED = 0.1, 4.0


class Coast(NamedTuple):
    """The first five fields are from when the sample was last consulted."""

    start: Array
    tol: float
    class_weight: Array | None
    hessian: Hessian
    #: What share of the gap that they closed earlier steps turned out to have left.
    miss: float
    #: The highest leverage of any row.
    leverage: float
    #: The sum of the gradients that the steps have followed, and the gap that they have closed.
    pushed: Array
    closed: float
    #: The changed rows' Hessians, between each two of the anchor's probes. Removals add to it too:
    #: a row that comes at one point and leaves at another does not cancel out of the steps.
    stale: Array
    has_lost: bool = False

    @classmethod
    def at(
        cls,
        objective: LinearObjective,
        w: Array,
        anchor: Anchor,
        geometry: Geometry,
        tol: float,
        miss: float,
        from_anchor: float,
    ) -> Coast | None:
        """None without the exact Hessian, or with a giant, which the least step can upset."""
        hessian, readings = geometry.curvature, anchor.readings
        if not geometry.exact or not isinstance(hessian, Hessian) or (readings.share < 1).any():
            return None
        if from_anchor > MAX_FROM_ANCHOR:
            return None
        then = w, tol * objective.unit, objective.class_weight, hessian, miss
        leverage, stale = (
            float(readings.leverage.max(initial=0)),
            np.zeros([len(anchor.probes)] * 2),
        )
        return cls(*then, leverage, 0 * w, 0.0, stale)

    def miss_after(self, left: float) -> float:
        return max(left / self.closed if self.closed > self.tol / 4 else self.miss, self.miss / 2)


class Coasted(NamedTuple):
    w: Array
    coast: Coast
    #: If not, ``w`` is only a start for a descent on the sample.
    enough: bool


def coast(
    objective: LinearObjective,
    w: Array,
    before: Coast,
    probes: Array,
    changes: list[tuple[Terms, int]],
    tol: float,
) -> Coasted | None:
    """None where such a step cannot be trusted at all."""
    loss, hessian, tol = objective.loss, before.hessian, tol * objective.unit
    if tol < before.tol / 2 or not objective.weighs_like(before.class_weight):
        return None
    count, lines = len(probes), np.concatenate([w, probes.reshape(-1, w.shape[1])])
    gradient, stale, leverage, seen = np.zeros(w.shape), before.stale, before.leverage, []
    for terms, sign in changes:
        weight, scores = objective.weights(terms) / hessian.total_weight, terms.design.scores(lines)
        residual, local = loss.derivatives(scores[: len(w)], loss.targets(terms.y))
        signed, probed = sign * weight, scores[len(w) :].reshape(count, -1, len(weight))
        gradient += terms.design.pull(residual * signed) + signed.sum() * objective.ridge * w
        bent = (loss.bend(local, probed) * weight).reshape(count, -1)
        stale = stale + bent @ probed.reshape(count, -1).T
        if sign > 0 and not loss.quadratic:
            flat = scores[len(w) :]
            leverage = max(leverage, float(np.vecdot(flat.T, flat.T).max()) / len(flat))
        seen.append((terms.design, local, weight))
        objective.count(len(weight))

    step, reach, along = hessian.solve(gradient), 0.0, 0.0
    for design, local, weight in seen:
        delta = design.scores(step)
        reach = max(reach, float(loss.reach(delta).max()))
        along += float(np.vdot(loss.bend(local, delta) * weight, delta))
    # The probes estimate how stale the Hessian is. Along this step, it is known exactly.
    energy, has_lost = float(np.vdot(gradient, step)), before.has_lost or changes[-1][1] < 0
    if not (reach <= 2 * MAX_REACH and along <= 2 * MAX_STALE * energy):
        return None
    after, pushed = w - step, before.pushed + gradient
    grown = objective.total_weight / hessian.total_weight
    closed = abs(float(np.vdot(pushed, before.start - after))) / (2 * grown)
    enough = (
        closed * max(before.miss, LEFT / MAX_CLOSED) <= LEFT * tol
        and max(_norm(stale), abs(grown - 1)) <= (MAX_STALE if has_lost else MAX_GAINED)
        and along <= MAX_STALE * energy
        and reach <= MAX_REACH
        and 2 * closed * leverage <= MAX_TOTAL_REACH**2
    )
    return Coasted(
        after, Coast(*before[:5], leverage, pushed, closed, stale, has_lost), bool(enough)
    )


def _norm(stale: Array) -> float:
    """Between two random probes, a matrix's mean square is its squared Frobenius norm."""
    count, total, own = len(stale), float(np.vdot(stale, stale)), stale.diagonal()
    if count < 4:  # too few pairs. A probe with itself gives the trace, which is larger.
        return float(total**0.5)
    return float((max(total - own @ own, 0) / (count * (count - 1))) ** 0.5)
