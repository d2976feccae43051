"""The wide solver's loop: a Newton step by conjugate gradients, and then the exact duality gap."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.line_search import better_start, line_search
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.progress import Goal, Progress, Solution, Stop
from cfsm_sklearn._linear.wide import preconditioner as preconditioners
from cfsm_sklearn._linear.wide.certificate import Certificate, certify
from cfsm_sklearn._linear.wide.conjugate_gradients import ConjugateGradients
from cfsm_sklearn._linear.wide.constrained import constrained_step
from cfsm_sklearn._linear.wide.hessian import Hessian
from cfsm_sklearn._linear.wide.memory import Memory
from cfsm_sklearn._linear.wide.outliers import Outliers
from cfsm_sklearn._linear.wide.preconditioner import Preconditioner
from cfsm_sklearn._typing import Array

#: A rotation is made again once the rows have grown or shrunk by this factor, or a solve has
#: needed this many products.
ROTATION_LIFE, SLOW_SOLVE = 2.2, 40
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
        self.progress, self.rotates = (
            Progress(objective, goal),
            preconditioners.can_rotate(objective),
        )
        growth = objective.size / memory.rotation.n_rows if memory.rotation else 0
        if not (self.rotates and 1 / ROTATION_LIFE < growth < ROTATION_LIFE):
            self.memory = memory._replace(rotation=None)
        #: Whether a sample of the rows may stand for the Hessian.
        self.samples = self.rotates
        self.outliers: Outliers | None = None
        self.has_sought_outliers = False

    def run(self, w: Array) -> Outcome:
        objective, goal, certificate = self.objective, self.goal.gap, None
        if self.memory.gradient is not None:
            w, certificate = self._from_memory(w, self.memory.gradient)
        if certificate is not None and certificate.gap <= goal:
            return self._outcome(Solution(certificate.w, certificate.gap, Stop.PROVEN), certificate)
        if (start := better_start(objective, w)) is not w or certificate is None:
            w, certificate = start, certify(objective, start)
        stop, decrease = None, math.inf
        is_far = not w[:, : objective.n_features].any()
        while stop is None:
            is_stuck = decrease < max(goal / 1000, 1e-15 * objective.null.unit)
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
            self.samples &= length > 0.3 or decrease > FAR * objective.value(w)
            self.memory = self.memory._replace(moments=None) if is_far else self.memory
            certificate, decrease = certify(objective, w), decrease * min(length, 1)
            # The intercept of a class with next to no weight has far to go, and gains nothing.
            is_adrift = objective.penalty.is_coercive and math.isinf(certificate.gap)
            stop = self.progress.record(certificate.w, certificate.gap, decrease, is_adrift)
        if stop is None or stop is Stop.NO_MINIMUM:  # with no penalty, there is no proof either way
            stop = Stop.STALLED
        return self._outcome(self.progress.solution(w, stop), certificate)

    def _from_memory(self, w: Array, losses_gradient: Array) -> tuple[Array, Certificate | None]:
        """One step with no pass before it, and no line search unless it proves too little."""
        objective = self.objective
        gradient = losses_gradient / objective.total_weight + objective.penalty.ridge * w
        if not np.isfinite(gradient).all():
            return w, None
        _, target, decrease = self._step(w, w, gradient, TIGHT, SLOW_SOLVE)
        if not decrease < FAR * objective.ceiling():
            self.memory = Memory(columns=self.memory.columns)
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
        hessian = Hessian.sampled(objective, w) if self.samples else Hessian(objective, w)
        roots = self.outliers and self.outliers.roots(w)
        solver = ConjugateGradients(hessian, self._preconditioner(w), roots, forcing, enough, limit)
        if penalty.is_smooth:
            step = solver.solve(-gradient)
            target, decrease = start + step, -float(np.vdot(step, gradient)) / 2
        else:
            target, decrease = constrained_step(solver, start, gradient)
            step = target - start
        if solver.n_products > SLOW_SOLVE:
            self.memory = Memory(columns=self.memory.columns)
            self._take_care()
        return step, target, decrease

    def _preconditioner(self, w: Array) -> Preconditioner:
        objective, memory = self.outliers.rest if self.outliers else self.objective, self.memory
        if self.rotates:
            rotation = memory.rotation or preconditioners.rotated(objective, w)
            self.memory = memory._replace(rotation=rotation)
            return rotation
        moments = memory.moments
        if moments is None:
            moments = preconditioners.moments(objective, w)
            self.memory = memory._replace(moments=moments, n_changed=0)
        return preconditioners.diagonal(objective, moments)

    def _take_care(self) -> None:
        """Progress is slow, so use every row's curvature, and treat outliers apart."""
        self.samples = False
        if not self.has_sought_outliers:
            self.outliers, self.has_sought_outliers = Outliers.of(self.objective), True
            if self.outliers:
                self.memory = Memory(columns=self.memory.columns)
                self.progress.renew()

    def _outcome(self, solution: Solution, last: Certificate) -> Outcome:
        objective, memory = self.objective, self.memory._replace(gradient=None)
        if self.outliers:
            return Outcome(solution, Memory(columns=memory.columns))
        if solution.w is last.w:
            memory = memory._replace(gradient=last.losses_gradient)
        return Outcome(
            solution, memory if objective.class_weight is None else memory._replace(gradient=None)
        )
