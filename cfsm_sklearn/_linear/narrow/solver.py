"""The narrow solver's loop: minimise the expansions, prove the gap, and refresh what is stale."""

from __future__ import annotations

import math
from typing import NamedTuple

from cfsm_sklearn._linear.line_search import better_start, line_search
from cfsm_sklearn._linear.losses import MAX_DEVIATION
from cfsm_sklearn._linear.narrow.basis import find_basis
from cfsm_sklearn._linear.narrow.expansion import Check, Expansion
from cfsm_sklearn._linear.narrow.newton import Step, newton_step
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.progress import Goal, Progress, Solution, Stop
from cfsm_sklearn._typing import Array

#: A step that leaves every row's deviation below this surely lowers the objective.
SAFE_DEVIATION = 0.5
#: About the share of its bound from the leverages that a step moves a row by, at most.
LIKELY_MOVE = 0.3
#: Steps in a row with a Hessian that rounding has made singular, before the wide solver takes over.
MAX_IRREGULAR = 6


class Outcome(NamedTuple):
    solution: Solution
    #: For the next call. None if the solver did not end well.
    expansion: Expansion | None
    #: Whether the sums were made afresh from all the rows.
    is_rebuilt: bool


def solve(
    objective: LinearObjective,
    w: Array,
    expansion: Expansion | None,
    goal: Goal,
    step: Step | None = None,
) -> Outcome:
    """From ``expansion``, which has followed the rows and may have this step, or from ``w``."""
    if expansion is not None and (step := step or newton_step(objective, expansion, goal.gap)):
        gap = bound_without_pass(objective, expansion, step)
        if not gap <= goal.gap and _may_probe(objective, expansion, step, goal.gap):
            expansion = expansion.add_probes(objective, step.step)
            gap = bound_without_pass(objective, expansion, step)
        if gap <= goal.gap:
            return Outcome(Solution(step.w, gap, Stop.PROVEN), expansion, False)
        return _Iteration(objective, goal, expansion, False).run(step)
    fresh = Expansion.at(objective, better_start(objective, w))
    return _Iteration(objective, goal, fresh, True).run(None)


def polish(objective: LinearObjective, solution: Solution, expansion: Expansion) -> Solution:
    """One more step, if that is provably no worse. It uses the rows that a check has refreshed."""
    if solution.w is expansion.centre and (step := newton_step(objective, expansion, solution.gap)):
        gap = bound_without_pass(objective, expansion, step)
        return Solution(step.w, gap, solution.stop) if gap <= solution.gap else solution
    return solution


def bound_without_pass(objective: LinearObjective, expansion: Expansion, step: Step) -> float:
    moved = expansion.largest_move(objective.loss, step.step)
    return step.total_gap(expansion.gap_without_pass(objective, moved, step.stiffness))


def _may_probe(objective: LinearObjective, expansion: Expansion, step: Step, goal: float) -> bool:
    """Whether measuring the step's largest effect on a row is likely to be enough for a proof."""
    if (leverage := expansion.leverage) is None:
        return False
    probe, moved = expansion.probe, leverage.deviation(objective.loss, step.step)
    if probe is None:
        moved *= LIKELY_MOVE
    else:
        moved *= probe.deviation / (leverage.deviation(objective.loss, probe.step) or 1)
    return step.total_gap(expansion.gap_without_pass(objective, moved, step.stiffness)) <= goal


class _Iteration:
    def __init__(
        self, objective: LinearObjective, goal: Goal, expansion: Expansion, is_fresh: bool
    ) -> None:
        self.objective, self.goal, self.expansion = objective, goal, expansion
        self.progress = Progress(objective, goal)
        #: Whether the sums are straight from the rows, and whether they have been in this call.
        self.is_fresh = self.is_rebuilt = is_fresh
        self.has_sought_basis, self.n_irregular = False, 0

    def run(self, step: Step | None) -> Outcome:
        stop = None
        while stop is None:
            step = step or self._step()
            stop = self._take(step) if step else Stop.STALLED
            step = None
        solution = self.progress.solution(self.expansion.centre, stop)
        return Outcome(
            solution, None if stop is Stop.NO_MINIMUM else self.expansion, self.is_rebuilt
        )

    def _step(self) -> Step | None:
        step = newton_step(self.objective, self.expansion, self.goal.gap)
        if step is None and not self.is_fresh:
            self._rebuild(better_start(self.objective, self.expansion.centre))
            return self._step()
        return step

    def _take(self, step: Step) -> Stop | None:
        objective, expansion, goal = self.objective, self.expansion, self.goal.gap
        if not step.is_regular and not self.has_sought_basis and self._change_basis():
            return None
        self.n_irregular = 0 if math.isfinite(step.error) else self.n_irregular + 1
        if self.n_irregular > MAX_IRREGULAR and objective.penalty.is_coercive:
            return Stop.STALLED
        gap = bound_without_pass(objective, expansion, step)
        if gap <= goal or objective.loss.is_quadratic:
            stop = self.progress.record(step.w, gap, step.decrease, is_far=False)
            if stop is None:  # only rounding is left, and a shorter step has less of it
                self._rebuild(better_start(objective, step.w))
            return stop
        check = expansion.check(objective, step.w)
        is_far = not check.spread.largest < MAX_DEVIATION
        stop = self.progress.record(step.w, step.total_gap(check.gap), step.decrease, is_far)
        if stop is Stop.PROVEN or (stop is None and check.spread.largest <= SAFE_DEVIATION):
            self._recentre(step, check, stop is None)
        elif stop is None or stop is Stop.OUT_OF_BUDGET:
            return self._search(step, check) or stop
        return stop

    def _search(self, step: Step, check: Check) -> Stop | None:
        objective, centre = self.objective, self.expansion.centre
        length, w = line_search(objective, centre, step.w)
        if length == 1:
            self._recentre(step, check, goes_on=True)
            return None
        loss = objective.loss.after_step(length)
        if not length and self.is_fresh and loss is objective.loss:
            return self.progress.stalled()
        objective.loss = loss
        self._rebuild(w if self.is_fresh else better_start(objective, w))
        return None

    def _recentre(self, step: Step, check: Check, goes_on: bool) -> None:
        """Move the centre to the weights that were checked."""
        objective, moved = self.objective, None
        loss = objective.loss.after_step(1) if goes_on else objective.loss
        # A check that found nothing to refresh has failed by rounding, which new sums may mend.
        is_stuck = goes_on and not step.error < self.goal.gap / 64
        can_move = objective.is_local and math.isfinite(check.spread.quadratic)
        if can_move and loss is objective.loss and not is_stuck:
            moved = self.expansion.recentre(
                objective, step.w, step.step, check.spread, self.goal.gap
            )
        objective.loss = loss
        if moved is None:
            self._rebuild(step.w)
        else:
            self.expansion, self.is_fresh = moved, False

    def _rebuild(self, w: Array) -> None:
        self.expansion = self.expansion.rebuilt(self.objective, w)
        self.is_fresh = self.is_rebuilt = True

    def _change_basis(self) -> bool:
        self.has_sought_basis, objective = True, self.objective
        basis, w = find_basis(objective), self.expansion.centre
        if basis is None and self.expansion.basis is None:
            return False
        w = w if self.is_fresh else better_start(objective, w)
        w = w if basis is None else basis.without_null(w, objective.penalty)
        self.expansion = Expansion.at(objective, w, basis)
        self.is_fresh = self.is_rebuilt = True
        return True
