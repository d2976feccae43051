"""What the estimators ask of a model, linear or not, and what they hand it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from cfsm_sklearn._data.inputs import Features
from cfsm_sklearn._data.targets import Targets
from cfsm_sklearn._family import Family
from cfsm_sklearn._paper.stage import Stage
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array, Table


class Problem(NamedTuple):
    """The rows to train on."""

    rows: Rows
    statistics: TargetStatistics
    targets: Targets
    class_weight: Array | None
    #: A row's true weight is its weight in ``rows`` times this. Only ``C`` depends on it.
    weight_scale: float = 1.0

    def active_codes(self) -> tuple[int, ...]:
        """The classes of positive weight, in the order of their labels. Regression has one."""
        active = self.statistics.weighted_count > 0
        if self.class_weight is not None:
            active &= self.class_weight > 0
        return tuple(self.targets.order[active[self.targets.order]].tolist())


class Report(NamedTuple):
    n_evals: int = 0
    anchor_moved: bool = False
    warning: str | None = None
    #: What the stage proved, in the units of ``tol``. None from a solver that proves nothing.
    gap_bound: float | None = None
    #: The weighted mean loss on the added rows before the stage. None if there is none to give.
    new_loss: float | None = None


class Model(Protocol):
    """Weights and solver state, and what the estimators need to do with them."""

    @property
    def features(self) -> Features | None: ...

    @property
    def family(self) -> Family:
        """The loss that a regressor was trained under."""

    @property
    def net(self) -> Any:
        """The skorch net, if it runs through one."""

    def restart(self) -> Self:
        """Untrained, but still knowing the form of ``X``."""

    def without_solver_state(self) -> Self:
        """The same weights, without any sum over the rows. The next stage makes those again.

        For when held rows have changed other than by a stage's ``Change``, as in their weights.
        """

    def check_rows(self, X: Any, owner: str, predicting: bool = False) -> tuple[Self, Table]:
        """``X`` as the store holds it, and this model with what a first ``X`` fixes."""

    def as_given(self, x: Table) -> Any:
        """Rows from the store, in a form that ``check_rows`` takes."""

    def advance(
        self, estimator: Any, problem: Problem, stage: Stage, progress: Callable[[int], Any] | None
    ) -> tuple[Model, Report]:
        """Run one stage under the estimator's parameters."""

    def scores(self, x: Table, targets: Targets) -> Array:
        """One column for each of ``classes_``, or each target in its own units."""

    def coefficients(self, targets: Targets) -> tuple[Array, Array]:
        """The coefficients and the intercept of each column of ``scores``, if it is linear."""

    def gradient_norm(self, problem: Problem) -> float: ...

    def without_data(self, targets: Targets) -> Self: ...
