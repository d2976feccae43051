"""The linear model on its tuned CPU path."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from cfsm_sklearn._data.classes import coefficients_of, regrouped
from cfsm_sklearn._data.inputs import Features, check_table
from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._frozen import evolved
from cfsm_sklearn._linear.curved import curved_csvrg, gap_bound
from cfsm_sklearn._linear.curved import stored as curved_stored
from cfsm_sklearn._linear.losses import Logistic, Loss, Multinomial, Squared
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._model import Problem, Report
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.stage import Solver, Stage
from cfsm_sklearn._rows import Batch, Change, Rows
from cfsm_sklearn._typing import Array, Plain, Table

SOLVERS: dict[str, Solver] = {"auto": curved_csvrg, "csvrg-pl": paper.csvrg_pl, "sgd": paper.sgd}
MAX_WEIGHTS = 100_000_000
#: The solver may hold several arrays with one number for each row and output.
MAX_SCORES = 250_000_000


@dataclass(frozen=True)
class LinearModel:
    features: Features | None = None
    #: One line a target or active class, or one line for two active classes. Intercepts come last.
    weights: Array = field(default_factory=lambda: np.empty((0, 0)))
    #: The codes of the active classes, in the order of their labels.
    active: tuple[int, ...] = ()
    alpha: float = 0.0
    solver: str = "auto"
    state: Any = None
    #: How many rows of positive weight have each feature; None until they are counted.
    usage: Array | None = None
    #: What the last stage proved, in the units of ``tol``.
    gap_bound: float = np.inf
    net = None

    def restarted(self) -> Self:
        return type(self)(self.features)

    def without_solver_state(self) -> Self:
        return replace(self, state=None, usage=None)

    def with_columns(
        self,
        features: Features,
        source: Array,
        scale: Array | float = 1.0,
        shift: Array | float = 0.0,
    ) -> Self:
        """For rows whose column ``j`` is now ``scale[j]`` times old column ``source[j]``, plus
        ``shift[j]``. A new column has the source -1. The scores stay as they were, where they can.
        """
        coef = np.where(source >= 0, self.weights[:, source], 0.0) / scale
        intercept = self.weights[:, self._width :] - (coef * shift).sum(axis=1, keepdims=True)
        weights = np.hstack([coef, intercept])
        return replace(self.without_solver_state(), features=features, weights=weights)

    def check_rows(self, X: Any, owner: str, predicting: bool = False) -> tuple[Self, Table]:
        x, features = check_table(X, self.features, owner)
        return self if features is self.features else replace(self, features=features), x

    def as_given(self, x: Table) -> Any:
        return x

    def advance(
        self, estimator: Any, problem: Problem, stage: Stage, progress: Callable[[int], Any] | None
    ) -> tuple[Self, Report]:
        model = self.reshaped(estimator, problem)
        if min(problem.rows.size, problem.rows.max_take) * len(model.weights) > MAX_SCORES:
            raise ValueError(
                f"{problem.rows.size:,} rows times {len(model.weights):,} outputs is more than the "
                f"limit of {MAX_SCORES:,}. Set max_samples, or merge classes."
            )
        usage = model._usage(problem.rows, stage.change)
        objective = model.objective(problem, usage)
        if objective is None:
            return replace(
                model, weights=np.zeros_like(model.weights), state=None, usage=usage
            ), Report()
        objective.on_progress = progress
        with np.errstate(over="ignore", invalid="ignore"):
            outcome = SOLVERS[model.solver](objective, model.weights, model.state, stage)
        if not np.vdot(outcome.weights, outcome.weights) < 1e300:
            raise ValueError("Training diverged, so the call was undone. Lower lr, or scale X.")
        model = evolved(model, weights=outcome.weights, state=outcome.state, usage=usage)
        return model, Report(objective.n_evals, outcome.anchor_moved, outcome.warning)

    def scores(self, x: Table, targets: Targets) -> Array:
        coef, intercept = self.coefficients(targets)
        return np.asarray(x @ coef.T + intercept)

    def coefficients(self, targets: Targets) -> tuple[Array, Array]:
        return coefficients_of(self.weights, self._width, self.active, targets)

    def gradient_norm(self, problem: Problem) -> float:
        objective = self.objective(problem)
        return objective.norm(objective.mean_gradient(self.weights)) if objective else 0.0

    def optimality_gap(self, problem: Problem, tol: float) -> float:
        objective = self.objective(problem)
        with np.errstate(over="ignore", invalid="ignore"):
            return gap_bound(objective, self.weights, tol) if objective else 0.0

    def without_data(self, targets: Targets) -> Self:
        return replace(self, state=None, usage=None)

    def to_plain(self) -> Plain:
        state = None
        if self.state is not None and not self.state.remembers_removed:
            auto = self.solver == "auto"
            state = curved_stored.to_plain(self.state) if auto else self.state._asdict()
        return {
            "kind": "linear",
            "features": self.features and self.features._asdict(),
            "weights": self.weights,
            "active": list(self.active),
            "alpha": self.alpha,
            "solver": self.solver,
            "state": state,
        }

    @classmethod
    def from_plain(cls, plain: Plain, rows: Rows | None) -> Self:
        state, solver = plain["state"], plain["solver"]
        if state is not None and rows is not None:
            auto = solver == "auto"
            state = curved_stored.from_plain(state, rows) if auto else paper.Anchor(**state)
        features, weights = Features(**plain["features"]), np.array(plain["weights"])
        return cls(features, weights, tuple(plain["active"]), plain["alpha"], solver, state)

    @property
    def _width(self) -> int:
        assert self.features is not None
        return self.features.width

    def _with_intercept(self, intercept: bool) -> Array:
        w = self.weights[:, : self._width + intercept]
        return np.pad(w, [(0, 0), (0, 1)]) if w.shape[1] < self._width + intercept else w

    def reshaped(self, estimator: Any, problem: Problem) -> Self:
        """This model under today's parameters and classes. Solver state that they outdate goes."""
        targets, active = problem.targets, problem.active_codes()
        n_outputs = len(problem.statistics.shift) or (len(active) if len(active) > 2 else 1)
        shape = (n_outputs, self._width + bool(estimator.fit_intercept))
        alpha, solver = float(estimator.alpha), estimator.solver
        if (active, shape, alpha, solver) == (
            self.active,
            self.weights.shape,
            self.alpha,
            self.solver,
        ):
            return self
        if max(n_outputs, targets.n_codes) * shape[1] > MAX_WEIGHTS:
            raise ValueError(
                f"{max(n_outputs, targets.n_codes):,} outputs times {self._width:,} features is "
                f"more than the limit of {MAX_WEIGHTS:,} weights."
            )
        w = self._with_intercept(estimator.fit_intercept) if len(self.weights) else np.zeros(shape)
        if isinstance(targets, Labels) and active != self.active:
            w = regrouped(w, self.active, active)
        return replace(self, weights=w, active=active, alpha=alpha, solver=solver, state=None)

    def _usage(self, rows: Rows, change: Change | None = None) -> Array:
        usage = self.usage
        if usage is None:
            return rows.reduce(lambda part: part.sweep(_usage, np.add), np.add)
        for batch, sign in change.signed() if change else ():
            usage = usage + _usage(batch) if sign > 0 else usage - _usage(batch)
        return usage

    def objective(self, problem: Problem, usage: Array | None = None) -> LinearObjective | None:
        """None where there is nothing to learn: no weight, or one class."""
        targets, count = problem.targets, len(self.active)
        loss: Loss
        if count < (2 if isinstance(targets, Labels) else 1):
            return None
        if isinstance(targets, Labels):
            loss = _class_loss(self.active, targets.n_codes)
        else:
            loss = Squared(len(self.weights))
        return LinearObjective(
            problem.rows,
            problem.statistics,
            problem.class_weight,
            self.alpha,
            loss=loss,
            used=(self._usage(problem.rows) if usage is None else usage) > 0,
            intercept=self.weights.shape[1] > self._width,
        )


@lru_cache(16)
def _class_loss(active: tuple[int, ...], n_codes: int) -> Loss:
    # Rows of an inactive class weigh nothing, so any column will do for them.
    column = np.zeros(n_codes, np.intp)
    column[list(active)] = np.arange(len(active))
    return Logistic(column) if len(active) == 2 else Multinomial(column, len(active))


def _usage(batch: Batch) -> Array:
    x = batch.x if batch.weight.all() else batch.x[batch.weight > 0]
    if isinstance(x, np.ndarray):
        return 1 * (x[0] != 0) if len(x) == 1 else (x != 0).sum(axis=0)
    return np.bincount(x.indices, minlength=x.shape[1])
