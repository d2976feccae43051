"""How many inner steps a stage takes, and how long each is."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real

from cfsm_sklearn._paper.stage import Settings, Stage


def step_count(stage: Stage, default: int) -> int:
    n_steps = stage.settings.n_steps
    if not callable(n_steps):
        return default if n_steps is None else n_steps
    count = n_steps(stage.number)
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"n_steps({stage.number}) must return a positive integer, got {count!r}.")
    return int(count)


def step_sizes(settings: Settings, count: int, default_lr: Callable[[], float]) -> list[float]:
    schedule = settings.lr_schedule
    if callable(schedule):
        return [_check_size(schedule(step), step) for step in range(count)]
    lr = default_lr() if settings.lr is None else settings.lr
    if schedule == "constant":
        return [lr] * count
    return [lr * (1 - 0.9 * step / max(count - 1, 1)) for step in range(count)]


def safe_lr(total: float, peak: float, scale: float, n_batches: float, alpha: float) -> float:
    """The inverse of a bound on a batch's expected smoothness, for a linear model.

    ``total`` and ``peak`` are the sum and the largest of the rows' weighted squared norms.
    """
    bound = scale * (total + n_batches * peak) + alpha
    return 1 / float(bound) if bound else 1.0


def _check_size(lr: object, step: int) -> float:
    if not isinstance(lr, Real) or not 0 <= float(lr) < math.inf:
        raise ValueError(f"lr_schedule({step}) must return a finite number >= 0, got {lr!r}.")
    return float(lr)
