"""All that an estimator has learnt, as one record that is replaced whole and never changed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cfsm_sklearn._data.ids import IdKind
from cfsm_sklearn._data.targets import Targets
from cfsm_sklearn._data.times import Unit
from cfsm_sklearn._estimators.weighting import Weighting
from cfsm_sklearn._model import Model
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array

HISTORY_LENGTH = 1000


class Record(NamedTuple):
    """One line of ``history_``. The defaults are for lines that an earlier version saved."""

    call: int
    method: str
    n_added: int
    n_removed: int
    n_missing: int
    n_samples: int
    n_grad_evals: int
    anchor_moved: bool
    gap_bound: float | None = None
    n_expired: int = 0
    n_replaced: int = 0
    n_skipped: int = 0
    seconds: float | None = None
    new_loss: float | None = None


class History:
    """The latest ``HISTORY_LENGTH`` records. A call copies only the last few."""

    def __init__(self, records: Iterable[Record], older: tuple[Record, ...] = ()) -> None:
        self._older, self._recent = older, tuple(records)

    @property
    def last(self) -> Record:
        return self._recent[-1]

    def __iter__(self) -> Iterator[Record]:
        return iter((self._older + self._recent)[-HISTORY_LENGTH:])

    def with_record(self, record: Record) -> History:
        if len(self._recent) < 32:
            return History((*self._recent, record), self._older)
        return History([record], tuple(self))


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

    @property
    def id_kind(self) -> IdKind:
        return self.training.id_kind if self.training else None

    @property
    def time_unit(self) -> Unit | None:
        timeline = self.training and self.training.timeline
        return timeline.unit if timeline else None
