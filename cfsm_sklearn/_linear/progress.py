"""What a solver must reach, and when it gives up."""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import NamedTuple

from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._typing import Array


class Stop(Enum):
    PROVEN = auto()
    OUT_OF_BUDGET = auto()
    #: Rounding error, or no penalty to build a proof on, keeps the bound from falling.
    STALLED = auto()
    NO_MINIMUM = auto()


class Goal(NamedTuple):
    #: The duality gap to reach, in the objective's own units.
    gap: float
    #: The ``n_evals`` of the objective at which to give up.
    budget: float


class Solution(NamedTuple):
    w: Array
    #: A proven upper bound on the objective at ``w``, less its minimum.
    gap: float
    stop: Stop


class Progress:
    """Follows a solver's iterations. Only a proven gap ends them well."""

    #: Iterations in a row that may gain nothing, near the expansion points and far from them.
    PATIENCE, FAR_PATIENCE = 3, 60
    #: Where there may be no minimum, a predicted decrease below this many units counts as nothing.
    NEGLIGIBLE = 1e-10

    def __init__(self, objective: LinearObjective, goal: Goal) -> None:
        self._objective, self._goal = objective, goal
        self._best: Solution | None = None
        self._idle = self._far = 0
        #: The lowest gap since the last step that gained: with outliers, such a step may raise it.
        self._gap_to_beat = math.inf
        #: A step that gains less brings the goal no nearer. An L1 term's gap goes as a gain's root.
        self.least_gain = goal.gap / 1000
        if objective.penalty.l1:
            self.least_gain *= min(goal.gap / objective.null.unit, 1)
        self._may_diverge = objective.loss.is_self_concordant and not (
            objective.penalty.is_coercive or objective.loss.is_quadratic
        )

    def note(self, w: Array, gap: float) -> Stop | None:
        """``w`` has this proven gap."""
        if gap < (self._best.gap if self._best else math.inf):
            self._best = Solution(w, gap, Stop.PROVEN)
        return Stop.PROVEN if gap <= self._goal.gap else None

    def record(self, w: Array, gap: float, decrease: float, is_far: bool) -> Stop | None:
        """``w`` has this proven gap, after a step that was predicted to gain ``decrease``.

        ``is_far`` says that the step moved some row's scores out of its expansion's range. Near a
        minimum, Newton's steps shrink at once. Where the loss only tends to its infimum, they gain
        less and less, and never shrink.
        """
        objective = self._objective
        if stop := self.note(w, gap):
            return stop
        negligible = objective.null.unit * (self.NEGLIGIBLE if self._may_diverge else 1e-16)
        has_gained = decrease > max(negligible, self.least_gain)
        is_idle = not (has_gained or gap < self._gap_to_beat / 2)
        self._gap_to_beat = gap if has_gained else min(self._gap_to_beat, gap)
        is_idle &= not (self._may_diverge and is_far and decrease > negligible)
        self._idle = self._idle + 1 if is_idle and not is_far else 0
        self._far = self._far + 1 if is_idle and is_far else 0
        if self._far >= (self.PATIENCE if self._may_diverge else self.FAR_PATIENCE):
            return self.stalled()
        if self._idle >= self.PATIENCE:
            return self.stalled()
        return Stop.OUT_OF_BUDGET if objective.n_evals >= self._goal.budget else None

    def renew(self) -> None:
        """The solver has changed its method, so its idle iterations no longer count."""
        self._idle = self._far = 0

    def stalled(self) -> Stop:
        return Stop.NO_MINIMUM if self._may_diverge and self._best is None else Stop.STALLED

    def solution(self, w: Array, stop: Stop) -> Solution:
        """The weights of the lowest proven gap, or the latest, ``w``, if they are lower still."""
        best, objective = self._best, self._objective
        if best is not None and stop is Stop.PROVEN:
            return best
        value = objective.value(w)
        # A fall by more than the proven gap can only be rounding error in the two values.
        if best is not None and not 0 < objective.value(best.w) - value <= best.gap:
            return best._replace(stop=stop)
        # No loss or penalty is below 0, so the objective's value is itself a bound on the gap.
        return Solution(w, min(best.gap if best else math.inf, value), stop)
