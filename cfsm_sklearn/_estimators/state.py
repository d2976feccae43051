"""All that an estimator has learnt, as one record that is replaced whole and never changed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cfsm_sklearn._data.targets import Targets
from cfsm_sklearn._model import Model
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array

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
    gap_bound: float | None = None


@dataclass(frozen=True)
class Training:
    """The part that ``without_data`` leaves out."""

    rows: Rows
    statistics: TargetStatistics
    #: Whether rows have been subtracted from the statistics since it was last counted.
    statistics_remember_removed: bool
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
