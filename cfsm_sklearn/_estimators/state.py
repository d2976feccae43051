"""All that an estimator has learnt, as one record that is replaced whole and never changed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from cfsm_sklearn._estimators.inputs import Features
from cfsm_sklearn._estimators.targets import Targets
from cfsm_sklearn._objectives.tally import Tally
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._solvers.base import Stage
from cfsm_sklearn._typing import Array, Table

HISTORY_LENGTH = 1000


class Record(NamedTuple):
    """One line of ``history_``."""

    call: int
    method: str
    n_added: int
    n_removed: int
    n_missing: int
    n_samples: int
    n_grad_evals: int
    anchor_moved: bool


class Problem(NamedTuple):
    """The rows to train on."""

    rows: Rows
    tally: Tally
    targets: Targets
    class_weight: Array | None

    def active_codes(self) -> tuple[int, ...]:
        """The classes of positive weight, in the order of their labels. Regression has one."""
        active = self.tally.weighted_count > 0
        if self.class_weight is not None:
            active &= self.class_weight > 0
        return tuple(code for code in self.targets.order.tolist() if active[code])


class Report(NamedTuple):
    n_evals: int = 0
    anchor_moved: bool = False
    warning: str | None = None


class Model(Protocol):
    """Weights and solver state, and what the estimators need to do with them."""

    @property
    def features(self) -> Features | None: ...

    @property
    def net(self) -> Any:
        """The skorch net, if it runs through one."""

    def restarted(self) -> Self:
        """Untrained, but still knowing the form of ``X``."""

    def check_rows(self, X: Any, owner: str, predicting: bool = False) -> tuple[Self, Table]:
        """``X`` as the store holds it, and this model with what a first ``X`` fixes."""

    def as_given(self, x: Table) -> Any:
        """Rows from the store, in a form that ``check_rows`` takes."""

    def advance(
        self, estimator: Any, problem: Problem, stage: Stage, progress: Callable[[int], Any] | None
    ) -> tuple[Model, Report]:
        """Run one stage under the estimator's parameters."""

    def scores(self, x: Table, targets: Targets) -> Array:
        """One column for each of ``classes_``, or each target."""

    def coefficients(self, targets: Targets) -> tuple[Array, Array]:
        """The coefficients and the intercept of each column of ``scores``, if it is linear."""

    def gradient_norm(self, problem: Problem) -> float: ...

    def without_data(self, targets: Targets) -> Self: ...


@dataclass(frozen=True)
class Training:
    """The part that ``without_data`` leaves out."""

    rows: Rows
    tally: Tally
    #: Whether rows have been subtracted from the tally since it was last counted.
    tally_remembers_removed: bool
    class_weight: Array | None
    id_kind: str | None
    seed: int
    stage: int
    n_grad_evals: int
    history: tuple[Record, ...]


@dataclass(frozen=True)
class Fitted:
    model: Model
    targets: Targets
    training: Training | None

    @property
    def id_kind(self) -> str | None:
        return self.training.id_kind if self.training else None
