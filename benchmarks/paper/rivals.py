"""The other methods of the paper's Table 1, as solvers for one stage.

Three start afresh from the last output. For them, ``refresh_fraction`` is the rows that an epoch
draws, as a share of the rows held.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.paper.finite_sums import Tracked
from cfsm_sklearn._paper.stage import Outcome, Stage
from cfsm_sklearn._rows import Batch


def _draw(objective: Tracked, stage: Stage, among: int) -> Batch:
    return objective.rows.take(stage.rng.integers(among, size=stage.settings.batch_size))


def _length(objective: Tracked, stage: Stage) -> int:
    settings = stage.settings
    return max(int(settings.refresh_fraction * objective.rows.size / settings.batch_size), 1)


def _epoch(objective: Tracked, stage: Stage) -> Iterator[Batch]:
    for _ in range(_length(objective, stage)):
        if not objective.stopped:
            yield _draw(objective, stage, objective.rows.size)


def _difference(objective: Tracked, w: np.ndarray, other: np.ndarray, batch: Batch) -> np.ndarray:
    return objective.gradient_difference(w, other, batch) / batch.size


def svrg(objective: Tracked, w: np.ndarray, _: None, stage: Stage) -> Outcome:
    """Johnson and Zhang (2013)."""
    while not objective.stopped:
        anchor, mean = w, objective.mean_gradient(w)
        for batch in _epoch(objective, stage):
            w = objective.step(
                w, _difference(objective, w, anchor, batch) + mean, stage.settings.lr
            )
    return Outcome(w, None)


def spiderboost(objective: Tracked, w: np.ndarray, _: None, stage: Stage) -> Outcome:
    """Wang, Ji, Zhou, Liang and Tarokh (2019)."""
    while not objective.stopped:
        last, estimate = w, objective.mean_gradient(w)
        w = objective.step(w, estimate, stage.settings.lr)
        for batch in _epoch(objective, stage):
            last, estimate = w, estimate + _difference(objective, w, last, batch)
            w = objective.step(w, estimate, stage.settings.lr)
    return Outcome(w, None)


def katyusha(objective: Tracked, w: np.ndarray, _: None, stage: Stage) -> Outcome:
    """Allen-Zhu (2017), with ``1 / (3 L)`` as the step size."""
    lr, mu = stage.settings.lr, objective.family.mu
    share = min(np.sqrt(_length(objective, stage) * mu * lr), 0.5)
    anchor = ahead = w
    while not objective.stopped:
        mean, visited = objective.mean_gradient(anchor), []
        for batch in _epoch(objective, stage):
            point = share * ahead + anchor / 2 + (0.5 - share) * w
            estimate = _difference(objective, point, anchor, batch) + mean
            ahead, w = ahead - lr / share * estimate, objective.step(point, estimate, lr)
            visited.append(w)
        anchor = np.average(visited, 0, (1 + lr / share * mu) ** np.arange(len(visited)))
    return Outcome(w, None)


def earlier_csvrg(objective: Tracked, w: np.ndarray, state: Any, stage: Stage) -> Outcome:
    """A reconstruction of Mavrothalassitis and others (2024), whose estimator the paper omits.

    A step takes three gradients, and the output is a mean over time that favours later steps.
    """
    size, new, settings = objective.rows.size, stage.change.added, stage.settings
    moves = state is None or size - state[2] >= settings.refresh_fraction * size
    anchor, total, since = state or (None, None, None)
    if moves:
        anchor, total = w, objective.gradient(w, objective.rows.take(np.arange(size - 1)))
    mean = w
    for step in itertools.count(1):
        old = _difference(objective, w, anchor, _draw(objective, stage, size - 1))
        w = w - settings.lr * ((size - 1) * old + total + objective.gradient(w, new)) / size
        mean = objective.output(mean + (w - mean) * 2 / (step + 1))
        if objective.stopped:
            break
    if moves:
        return Outcome(mean, (mean, objective.full_gradient(mean), size))
    return Outcome(mean, (anchor, total + objective.gradient(anchor, new), since))
