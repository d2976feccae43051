"""``solver="auto"`` for torch modules. ``docs/method.md`` gives the reasons for its choices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.objective import Objective
from cfsm_sklearn._paper.schedules import step_count, step_sizes
from cfsm_sklearn._paper.stage import Outcome, Stage
from cfsm_sklearn._typing import Array, Vector

BATCH_SIZE = 32
#: A fit on few rows takes at least this many steps for each default epoch.
MIN_STEPS_AN_EPOCH = 6
CONVEX_PASSES = 1000
CONVEX_REFRESH_FRACTION = 0.05


def replay(objective: Objective, w: Vector, state: None, stage: Stage) -> Outcome:
    """Small shuffled batches of all the rows held, with no control variate.

    By default each changed row buys as much work as ``fit`` spends on a row, so a whole stream
    costs about one fit.
    """
    settings, size, epochs = stage.settings, objective.size, objective.default_epochs
    batch_size = settings.batch_size or BATCH_SIZE
    if stage.change is None:
        repeats = math.ceil(MIN_STEPS_AN_EPOCH / math.ceil(size / batch_size))
        settings = settings._replace(
            batch_size=batch_size, max_epochs=settings.max_epochs or epochs * repeats
        )
        return Outcome(paper.train(objective, w, replace(stage, settings=settings)), None)
    work = epochs * min(stage.change.size, size)
    count = step_count(stage, max(math.ceil(work / batch_size), paper.N_STEPS))
    lrs = step_sizes(settings, count, lambda: objective.default_lr(batch_size))
    # Batch norm's statistics must describe the weights that the call ends with.
    with objective.statistics_within(max(count // 5, 2)):
        batches = objective.rows.take_each(_batches(size, batch_size, count, stage.rng))
        for lr, batch in zip(lrs, batches, strict=True):
            if objective.stopped:
                break
            w = objective.step(w, paper.batch_gradient(objective, w, batch), lr)
    return Outcome(w, None)


def _batches(size: int, batch_size: int, count: int, rng: np.random.Generator) -> Iterator[Array]:
    """No row comes twice before every row has come once."""
    batch_size = min(batch_size, size)
    while count > 0:
        steps = min(count, size // batch_size)
        yield from rng.choice(size, (steps, batch_size), replace=False)
        count -= steps


def convex_csvrg(objective: Any, w: Vector, anchor: paper.Anchor | None, stage: Stage) -> Outcome:
    """For the linear module: CSVRG whose anchor moves to the optimum itself."""
    change, settings = stage.change, stage.settings
    fraction = settings.refresh_fraction
    limit = objective.size * (CONVEX_REFRESH_FRACTION if fraction is None else fraction)
    if anchor is None or change is None or anchor.n_changed + change.size >= limit:
        w = objective.minimise(settings.max_epochs or CONVEX_PASSES)
        anchor = paper.anchor_at(objective, w)
        return Outcome(w, anchor._replace(remembers_removed=stage.removes), anchor_moved=True)
    never = replace(stage, settings=settings._replace(refresh_fraction=math.inf))
    return paper.csvrg_pl(objective, w, anchor, never)
