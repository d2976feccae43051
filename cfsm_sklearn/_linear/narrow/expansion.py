"""The narrow solver's state: each row's loss, expanded to second order at a point of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._linear import cost
from cfsm_sklearn._linear.columns import take_columns
from cfsm_sklearn._linear.losses import Loss, Remainder, gap_factor
from cfsm_sklearn._linear.narrow.basis import Basis
from cfsm_sklearn._linear.narrow.leverage import Leverage, Probe
from cfsm_sklearn._linear.narrow.sums import ClassSums, Expanded
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array

#: A row that deviates by more is always expanded again.
STALE = 0.15
#: With more than this share of the rows to expand again, it is quicker to make the sums afresh.
MAX_REFRESHED = 0.4
#: Passes after which the leverages are measured again, under a newer Hessian.
LEVERAGE_LIFE = 128
#: The checks that the leverages are sure to spare.
SURE_CHECKS = 20


class Spread(NamedTuple):
    """How far the rows' expansion points are from their scores at the centre, or upper bounds.

    With ``v`` for a row's weight times ``δᵀHδ`` and ``r`` for its deviation, these are ``Σ v r²``,
    ``Σ v`` and ``max r``. Rows that leave can only lower them.
    """

    quartic: float = 0.0
    quadratic: float = 0.0
    largest: float = 0.0


class Check(NamedTuple):
    """What a pass found at some weights."""

    #: The losses' part of the duality gap.
    gap: float
    spread: Spread


@dataclass(frozen=True)
class Expansion:
    """Adding or removing a row adds or subtracts its own terms. Nothing is changed in place."""

    #: The weights of the last check. A row that is not in ``serials`` is expanded at these.
    centre: Array
    sums: ClassSums
    basis: Basis | None
    #: The rows that were held at the last check, and their expansion points. Every other row came
    #: later. On a cluster there are none, since a check there makes the sums afresh.
    serials: Array = field(default_factory=lambda: np.empty(0, np.int64))
    points: Array = field(default_factory=lambda: np.empty((0, 0)))
    spread: Spread = Spread()  # noqa: RUF009
    #: Those under which ``spread`` was summed, and so were the sums unless they go by class.
    class_weight: Array | None = None
    leverage: Leverage | None = None
    #: Passes since the leverages were measured.
    n_checks: int = 0
    probe: Probe | None = None

    @classmethod
    def at(cls, objective: LinearObjective, w: Array, basis: Basis | None = None) -> Expansion:
        def block(terms: Terms) -> Found:
            return Found([ClassSums().plus(objective, Expanded(terms, terms.scores(w)), basis)])

        objective.count(objective.size)
        return cls(w, objective.sweep(block).sums[0], basis, class_weight=objective.class_weight)

    def rebuilt(self, objective: LinearObjective, w: Array) -> Expansion:
        fresh = self.at(objective, w, self.basis)
        return evolve(fresh, leverage=self.leverage, n_checks=self.n_checks + 1)

    def add_terms(self, objective: LinearObjective, terms: Terms) -> Expansion | None:
        """None if the new rows tell apart some columns that were dependent."""
        if self.basis is not None and not self.basis.holds_for(objective, terms.design):
            return None
        rows = Expanded(terms, terms.design.matvec(self.centre))
        return evolve(
            self,
            sums=self.sums.plus(objective, rows, self.basis),
            leverage=self.leverage and self.leverage.with_rows(terms.design, self.basis),
            probe=self.probe and self.probe.with_rows(objective.loss, terms.design),
        )

    def remove_terms(self, objective: LinearObjective, terms: Terms) -> Expansion:
        scores = terms.design.matvec(self.centre)
        points = self._points(terms, scores)
        rows = Expanded(terms, points, None if points is scores else scores - points)
        return evolve(self, sums=self.sums.plus(objective, rows, self.basis, -1.0))

    def expand_again(self, objective: LinearObjective, terms: Terms) -> Expansion | None:
        """Add rows that were just removed, and so may be among ``serials``."""
        places = self.serials.searchsorted(terms.serial)
        known, points = places < len(self.serials), self.points.copy()
        if known.any():
            points[:, places[known]] = terms.design.matvec(self.centre)[:, known]
        return evolve(self, points=points).add_terms(objective, terms)

    def take(self, source: Array, n_features: int) -> Expansion:
        """Change the columns. No row has one that comes or goes, and there is no basis."""
        sums = ClassSums({code: one.take(source, n_features) for code, one in self.sums.items()})
        centre = take_columns(self.centre, source, n_features)
        # Columns that have changed are likely to again, and then no check is sure to be spared.
        spent = {"leverage": None, "probe": None, "n_checks": -SURE_CHECKS}
        return evolve(self, centre=centre, sums=sums, **spent)

    def align(self, penalty: Penalty) -> Expansion:
        """Share dependent columns' weights as this penalty prefers, which changes no score."""
        if (basis := self.basis) is None or not basis.null_space.size:
            return self
        centre = basis.without_null(self.centre, penalty)
        return evolve(self, centre=centre, basis=basis.align(penalty))

    def with_outputs(self, centre: Array, carry: Callable[[Array], Array]) -> Expansion:
        """Change the outputs of a quadratic loss, and keep its Hessian.

        ``carry`` maps lines to the new outputs. One that it leaves 0 must fit every row exactly.
        """
        sums = {
            code: part._replace(
                gradient=carry(part.gradient), gross_gradient=np.abs(carry(part.gross_gradient))
            )
            for code, part in self.sums.items()
        }
        return evolve(self, centre=centre, sums=ClassSums(sums))

    def with_leverage(self, objective: LinearObjective) -> Expansion:
        loss = objective.loss
        if loss.is_quadratic or not loss.is_self_concordant:
            return self
        if self.leverage is not None and self.n_checks < LEVERAGE_LIFE:
            return self
        # The leverages can only spare passes, so they wait until those have cost as much.
        price = 2.5 * (
            cost.price_gram(objective, objective.size) + cost.price_factor(objective.width)
        )
        if price > (self.n_checks + SURE_CHECKS) * cost.price_pass(objective) / 2:
            return self
        hessian = self.sums.weighted(objective.class_weight).hessian
        return evolve(self, leverage=Leverage.of(objective, hessian, self.basis), n_checks=0)

    def add_probes(self, objective: LinearObjective, step: Array) -> Expansion:
        return evolve(self, probe=Probe.of(objective, step, self.basis), n_checks=self.n_checks + 1)

    def largest_move(self, loss: Loss, step: Array) -> float:
        """At least what ``step`` adds to any row's deviation. It reads no row."""
        if self.leverage is None:
            return math.inf
        moved = self.leverage.deviation(loss, step)
        if (probe := self.probe) is None:
            return moved
        return min(moved, probe.deviation + self.leverage.deviation(loss, step - probe.step))

    def gap_without_pass(self, objective: LinearObjective, moved: float, stiffness: float) -> float:
        """An upper bound on ``check(...).gap`` after a step whose ``eᵀHe`` is ``stiffness``.

        If it adds at most ``m = moved`` to a row's deviation, Minkowski's inequality bounds the
        root of the new ``Σ v r²`` by ``√(Σ v r²) + m √(Σ v) + (max r + m) √(eᵀHe)``. With one
        output, the fourth root of that sum is itself a norm, and the step's is at most that of
        ``m² eᵀHe``. This bound is never the higher of the two.
        """
        if objective.loss.is_quadratic:
            return 0.0
        (quartic, quadratic, largest), growth = self.spread, 1.0
        if (then := self.class_weight) is not None and objective.class_weight is not None:
            codes = np.flatnonzero(then)  # a class that has come since has no weight
            growth = (objective.class_weight[codes] / then[codes]).max()
        held, length = math.sqrt(growth * quartic), math.sqrt(max(stiffness, 0))
        if objective.loss.is_shift_invariant:
            root = held + moved * math.sqrt(growth * quadratic) + (largest + moved) * length
        else:
            root = (math.sqrt(held) + math.sqrt(moved * length)) ** 2
        factor = gap_factor(largest + moved)
        return factor * root * root / objective.total_weight if factor < 1 else math.inf

    def check(self, objective: LinearObjective, w: Array) -> Check:
        """One product with the design matrix."""

        def block(terms: Terms) -> Found:
            gap, overshoot, deviation, second_order = self._remainder(objective.loss, terms, w)[1]
            quartic = (second_order * deviation).dot(deviation)
            return Found([gap, quartic, second_order.sum()], [overshoot, deviation.max()])

        objective.count(objective.size)
        (gap, quartic, quadratic), (overshoot, largest) = objective.sweep(block)
        gap /= objective.total_weight
        if overshoot:  # shrinking the dual point costs at most this share of the minimum
            gap += overshoot * objective.ceiling()
        return Check(gap, Spread(abs(quartic), abs(quadratic), largest))

    def recentre(
        self, objective: LinearObjective, w: Array, step: Array, spread: Spread, goal: float
    ) -> Expansion | None:
        """About ``w``, which is ``step`` away and has this spread, with its stale rows expanded
        there. The others then add at most ``goal / 8`` to the gap. None if too many are stale."""
        loss, class_weight, basis = objective.loss, objective.class_weight, self.basis
        allowed, threshold = goal * objective.total_weight, STALE
        if spread.quartic > allowed:
            threshold = min(math.sqrt(allowed / spread.quadratic), STALE)
        blocks = objective.blocks()
        found = objective.sweep(lambda terms: Found([[self._remainder(loss, terms, w)]])).sums[0]
        stale = [np.flatnonzero(remainder.deviation > threshold) for _, remainder in found]
        if sum(map(len, stale)) > MAX_REFRESHED * objective.size:
            return None
        sums, quartic, quadratic, largest = self.sums.moved(step), 0.0, 0.0, 0.0
        all_points = np.concatenate([points for points, _ in found], axis=1)
        start = 0
        for terms, (points, remainder), rows in zip(blocks, found, stale, strict=True):
            deviation, second_order = remainder.deviation, remainder.second_order
            if len(rows):
                part, old, new = terms.select(rows), points[:, rows], terms.scores(w)[:, rows]
                sums = sums.plus(objective, Expanded(part, new), basis)
                sums = sums.plus(objective, Expanded(part, old, new - old), basis, -1.0)
                all_points[:, start + rows] = new
                deviation, second_order = deviation.copy(), second_order.copy()
                deviation[rows] = second_order[rows] = 0
                objective.count(len(rows))
                if not objective.keeps_scores:
                    terms.forget()
            quartic += abs((second_order * deviation).dot(deviation))
            quadratic, largest = quadratic + abs(second_order.sum()), max(largest, deviation.max())
            start += terms.size
        serials = np.concatenate([terms.serial for terms in blocks])
        spread = Spread(quartic, quadratic, largest)
        rest = class_weight, self.leverage, self.n_checks + 1
        return Expansion(w, sums, basis, serials, all_points, spread, *rest)

    def _remainder(self, loss: Loss, terms: Terms, w: Array) -> tuple[Array, Remainder]:
        """With the rows' expansion points."""

        def compute() -> tuple[Array, Remainder]:
            points = self._points(terms)
            curvature, scores = loss.derivatives(points, terms.target)[1], terms.scores(w)
            return points, loss.remainder(points, curvature, scores, terms.target, terms.weight)

        return terms.kept(w, "remainder", compute)

    def _points(self, terms: Terms, at_centre: Array | None = None) -> Array:
        serial, serials = terms.serial, self.serials
        count = int(serial.searchsorted(serials[-1], "right")) if len(serials) else 0
        if not count:
            return terms.scores(self.centre) if at_centre is None else at_centre
        first, last = serials.searchsorted((serial[0], serial[count - 1]))
        if last - first == count - 1:
            points = self.points[:, first : last + 1]
        elif last - first == serial[count - 1] - serial[0]:  # no serial between them is missing
            points = self.points.take(serial[:count] + (first - serial[0]), axis=1)
        else:
            points = self.points[:, first + serials[first : last + 1].searchsorted(serial[:count])]
        if count == terms.size:
            return points
        newer = terms.design.select(slice(count, None)).matvec(self.centre)
        return np.concatenate([points, newer], axis=1)
