"""All that an estimator has learnt, as one record that is replaced whole and never changed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cfsm_sklearn._data.ids import IdKind
from cfsm_sklearn._data.targets import Targets
from cfsm_sklearn._data.times import Unit
from cfsm_sklearn._model import Model
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._training.history import History
from cfsm_sklearn._training.weighting import Weighting
from cfsm_sklearn._typing import Array


class Timeline(NamedTuple):
    """A store under one has the field "time", in ticks of ``unit``."""

    unit: Unit
    #: The latest time held.
    now: float
    #: That of the last call.
    max_age: float | None


@dataclass(frozen=True)
class Training:
    """The part that ``without_data`` leaves out."""

    rows: Rows
    statistics: TargetStatistics
    #: Whether rows have been subtracted from the statistics since they were last counted.
    statistics_remember_removed: bool
    class_weight: Array | None
    id_kind: IdKind
    seed: int
    stage: int
    n_grad_evals: int
    history: History
    timeline: Timeline | None = None
    weighting: Weighting | None = None

    @property
    def half_life(self) -> float | None:
        """That of the weights held."""
        return self.weighting.half_life if self.weighting else None


@dataclass(frozen=True)
class Fitted:
    model: Model
    targets: Targets
    training: Training | None
    #: In a pipeline's last step, the transformers and the raw rows. Only the pipeline reads it.
    front: Any = None

    @property
    def id_kind(self) -> IdKind:
        return self.training.id_kind if self.training else None

    @property
    def time_unit(self) -> Unit | None:
        timeline = self.training and self.training.timeline
        return timeline.unit if timeline else None
