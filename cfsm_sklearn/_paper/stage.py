"""What every solver is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from cfsm_sklearn._rows import Change
from cfsm_sklearn._typing import Vector


class Settings(NamedTuple):
    """The estimator's parameters of the same names. None leaves the choice to the solver."""

    tol: float
    max_epochs: int | None
    n_steps: int | Callable[[int], int] | None
    batch_size: int | None
    lr: float | None
    lr_schedule: str | Callable[[int], float]
    refresh_fraction: float | None


@dataclass(frozen=True)
class Stage:
    """One call."""

    #: Counts from 1.
    number: int
    #: None for ``fit``, which trains on all the rows from the start.
    change: Change | None
    seed: int
    settings: Settings
    #: The share of ``tol`` that the proving solver aims for. It warns only if it misses ``tol``.
    aim: float = 1.0

    @cached_property
    def rng(self) -> np.random.Generator:
        """Follows from the seed and the stage alone, so it has no state to save or roll back."""
        return np.random.default_rng([self.seed, self.number])

    @property
    def removes(self) -> bool:
        return self.change is not None and self.change.removed is not None


class Outcome(NamedTuple):
    weights: Vector
    #: The solver's record for the next stage. It is never changed afterwards.
    state: Any
    anchor_moved: bool = False
    #: Why the stage fell short of ``tol``, if it did.
    warning: str | None = None


class Solver(Protocol):
    """Runs one stage. ``state`` is None at the start, and wherever it had to be dropped."""

    def __call__(self, objective: Any, w: Vector, state: Any, stage: Stage, /) -> Outcome: ...
