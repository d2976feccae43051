"""The wide solver's loop. It never forms the Hessian, and a pass over all the rows proves the gap.

L-BFGS serves a smooth objective. Newton's method, by conjugate gradients, serves the others, and
takes over where outliers or rounding slow L-BFGS down.
"""

from __future__ import annotations

import math
from typing import NamedTuple, cast

import numpy as np

from cfsm_sklearn._linear.line_search import better_start, line_search
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.progress import Goal, Progress, Solution, Stop
from cfsm_sklearn._linear.wide import preconditioner as preconditioners
from cfsm_sklearn._linear.wide.certificate import Certificate, certify
from cfsm_sklearn._linear.wide.conjugate_gradients import ConjugateGradients
from cfsm_sklearn._linear.wide.constrained import step_constrained
from cfsm_sklearn._linear.wide.hessian import Hessian
from cfsm_sklearn._linear.wide.memory import Memory
from cfsm_sklearn._linear.wide.outliers import Outliers
from cfsm_sklearn._linear.wide.preconditioner import Preconditioner
from cfsm_sklearn._linear.wide.quasi_newton import add_penalty, descend, measure_gradient
from cfsm_sklearn._typing import Array

#: A solve that needs this many products is slow.
SLOW_SOLVE = 40
#: The passes within one call after which the diagonal is measured again.
DIAGONAL_LIFE = 8
MAX_PRODUCTS = 500
#: How far a solve shrinks its residual: far from the minimum, near it, and when nothing else helps.
LOOSE, TIGHT, EXACT = 0.25, 0.03, 1e-10
#: A step that is predicted to gain more than this share of the objective is far from the minimum.
FAR = 0.02


class Outcome(NamedTuple):
    solution: Solution
    memory: Memory


def solve(objective: LinearObjective, w: Array, memory: Memory | None, goal: Goal) -> Outcome:
    """``memory`` has followed the rows, and is for the weights ``w``."""
    if not objective.is_local and objective.size <= objective.rows.max_take:
        objective.blocks()  # one copy costs less than a trip to the cluster for every product
    return _Iteration(objective, memory or Memory(), goal).run(w)


class _Iteration:
    def __init__(self, objective: LinearObjective, memory: Memory, goal: Goal) -> None:
        self.objective, self.memory, self.goal = objective, memory, goal
        self.progress, self.outliers = Progress(objective, goal), cast("Outliers | None", None)
        self.has_sought_outliers, self.diagonal = False, cast("Preconditioner | None", None)
        #: The objective's ``n_evals`` that are in the memory's passes, and at the last diagonal.
        self.n_counted = self.n_at_diagonal = objective.n_evals

    def run(self, w: Array) -> Outcome:
        objective, goal, certificate = self.objective, self.goal.gap, None
        penalty, start = objective.penalty, None
        if self.memory.gradient is not None and np.isfinite(self.memory.gradient).all():
            start = add_penalty(objective, w, self.memory.gradient)
        if penalty.is_smooth and penalty.l2 and objective.loss.is_self_concordant:
            start = start or measure_gradient(objective, better_start(objective, w))
            last, scale, mended = descend(
                objective, start, self.memory.scale, self._precondition, self.goal
            )
            w, self.memory = (
                last.w,
                self.memory._replace(scale=scale, kept=mended or self.memory.kept),
            )
            if last.gap <= goal:
                certificate = last
            else:
                self._start_afresh()
        elif start is not None:
            w, certificate = self._from_memory(w, start.gradient)
        if certificate is not None and certificate.gap <= goal:
            return self._outcome(Solution(certificate.w, certificate.gap, Stop.PROVEN), certificate)
        if (better := better_start(objective, w)) is not w or certificate is None:
            w, certificate = better, certify(objective, better)
        stop, decrease = None, math.inf
        is_far = not w[:, : objective.n_features].any()
        while stop is None:
            is_stuck = decrease < max(self.progress.least_gain, 1e-15 * objective.null.unit)
            if is_stuck:
                self._take_care()
            forcing = (
                EXACT
                if is_stuck
                else LOOSE
                if is_far and not objective.loss.is_quadratic
                else TIGHT
            )
            step, target, decrease = self._step(w, certificate.w, certificate.gradient, forcing)
            decrease += certificate.decrease
            if is_stuck:
                exact = certify(objective, w, certificate.w - w + step)
                if stop := self.progress.note(exact.w, exact.gap):
                    break
            length, w = line_search(objective, w, target)
            objective.loss = objective.loss.after_step(length)
            is_far = length != 1 or decrease > FAR * objective.value(w)
            if is_far and not objective.loss.is_quadratic:
                self.memory = self.memory._replace(moments=None)
            certificate, decrease = certify(objective, w), decrease * min(length, 1)
            # The intercept of a class with next to no weight has far to go, and gains nothing.
            is_adrift = objective.penalty.is_coercive and math.isinf(certificate.gap)
            stop = self.progress.record(certificate.w, certificate.gap, decrease, is_adrift)
        if stop is None or stop is Stop.NO_MINIMUM:  # with no penalty, there is no proof either way
            stop = Stop.STALLED
        return self._outcome(self.progress.solution(w, stop), certificate)

    def _from_memory(self, w: Array, gradient: Array) -> tuple[Array, Certificate | None]:
        """One step with no pass before it, and no line search unless it proves too little."""
        objective = self.objective
        _, target, decrease = self._step(w, w, gradient, TIGHT, SLOW_SOLVE)
        if not decrease < FAR * objective.ceiling():
            self._forget()
            return w, None
        certificate = certify(objective, target)
        if certificate.gap <= self.goal.gap or objective.value(target) <= objective.value(w):
            return target, certificate
        return w, None

    def _step(
        self, w: Array, start: Array, gradient: Array, forcing: float, limit: int = MAX_PRODUCTS
    ) -> tuple[Array, Array, float]:
        """From ``start`` to the minimum of the expansions at ``w`` plus the penalty, roughly.

        Also the weights there, which have lost the step's last digits, and how much lower that is.
        """
        objective, penalty = self.objective, self.objective.penalty
        enough = penalty.small_subgradient(self.goal.gap / 2, objective.ceiling())
        enough *= forcing > EXACT or not penalty.is_smooth
        limit = int(min(limit, (self.goal.budget - objective.n_evals) // objective.size))
        hessian = Hessian(objective, w)
        roots = self.outliers and self.outliers.roots(w)
        solver = ConjugateGradients(hessian, self._precondition(w), roots, forcing, enough, limit)
        if penalty.is_smooth:
            step = solver.solve(-gradient)
            target, decrease = start + step, -float(np.vdot(step, gradient)) / 2
        else:
            target, decrease = step_constrained(solver, start, gradient)
            step = target - start
        if solver.n_products > SLOW_SOLVE:
            self._start_afresh()
        return step, target, decrease

    def _precondition(self, w: Array, n_ahead: float = 0) -> Preconditioner:
        """Return the kept preconditioner or the diagonal, after renewing what has earned it."""
        objective, memory = self.outliers.rest if self.outliers else self.objective, self.memory
        n_evals, kept = self.objective.n_evals, memory.kept
        n_passes = memory.n_passes + (n_evals - self.n_counted) / objective.size
        if not preconditioners.can_correlate(objective):
            kept = None
        elif n_rows := preconditioners.plan_sample(objective, kept, n_passes, n_ahead):
            kept, n_passes = preconditioners.measure_correlations(objective, w, n_rows), 0.0
        moments = None if kept else memory.moments
        is_old = n_evals - self.n_at_diagonal > DIAGONAL_LIFE * objective.size
        is_old &= not objective.loss.is_quadratic
        if not kept and (moments is None or is_old):
            moments, memory = preconditioners.moments(objective, w), memory._replace(n_changed=0)
            self.diagonal, self.n_at_diagonal = None, self.objective.n_evals
        self.memory = memory._replace(kept=kept, n_passes=n_passes, moments=moments)
        self.n_counted = self.objective.n_evals
        if not kept and self.diagonal is None:
            self.diagonal = preconditioners.diagonal(objective, cast(Array, moments))
        return cast(Preconditioner, kept or self.diagonal)

    def _start_afresh(self) -> None:
        """Progress is slow, so measure the curvature again, and treat outliers apart."""
        self._forget()
        self._take_care()

    def _forget(self) -> None:
        self.memory = Memory(columns=self.memory.columns, n_passes=self.memory.n_passes)

    def _take_care(self) -> None:
        if not self.has_sought_outliers:
            self.outliers, self.has_sought_outliers = Outliers.of(self.objective), True
            if self.outliers:
                self._forget()
                self.progress.renew()

    def _outcome(self, solution: Solution, last: Certificate) -> Outcome:
        objective, memory = self.objective, self.memory._replace(gradient=None)
        if self.outliers:
            return Outcome(solution, Memory(columns=memory.columns))
        if solution.w is last.w:
            gradient, class_weight = last.losses_gradient, objective.class_weight
            memory = memory._replace(gradient=gradient, class_weight=class_weight)
        return Outcome(solution, memory)
