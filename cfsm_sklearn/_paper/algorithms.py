"""CSVRG-PL as published, and the paper's SGD baseline.

The paper's ``f_u`` is row ``u``'s loss times ``n s_u / sum(s)``, plus the penalty, so that the mean
of the ``f_u`` is ``g``. Its stage counter ``i`` is counted in rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from cfsm_sklearn._paper.objective import Anchor as Anchor
from cfsm_sklearn._paper.objective import Objective
from cfsm_sklearn._paper.schedules import step_count, step_sizes
from cfsm_sklearn._paper.stage import Outcome, Stage
from cfsm_sklearn._rows import Change
from cfsm_sklearn._typing import Array, Vector

N_STEPS = 10
BATCH_SIZE = 100
REFRESH_FRACTION = 0.01


def csvrg_pl(objective: Objective, w: Vector, anchor: Anchor | None, stage: Stage) -> Outcome:
    """One stage of Algorithm 1. The comments give its line numbers."""
    change = stage.change
    if change is None or stage.number == 1:
        w = train(objective, w, stage) if change is None else _descend(objective, w, stage)  # 2
        return Outcome(w, anchor_at(objective, w), anchor_moved=True)  # 3

    fraction = stage.settings.refresh_fraction
    fraction = REFRESH_FRACTION if fraction is None else fraction
    update = anchor is None or anchor.n_changed + change.size >= fraction * objective.size  # 5
    # An anchor that the last stage left at its output needs only this stage's rows added to it.
    if anchor is None or (update and anchor.n_changed):
        anchor = anchor_at(objective, w)  # 6, 7
    else:
        anchor = _follow(objective, anchor, change)  # 10
    w = _frequent_update(objective, w, anchor, stage)  # 12, 13
    if update:
        anchor = anchor_at(objective, w)  # 15, 16
    remembers = anchor.remembers_removed or stage.removes
    return Outcome(w, anchor._replace(remembers_removed=remembers), anchor_moved=update)


def _frequent_update(objective: Objective, w: Vector, anchor: Anchor, stage: Stage) -> Vector:
    """Algorithm 2. Its lines 5 and 7 are ``correct_gradient`` and ``Objective.step``."""
    return objective.descend(w, _draws(objective, stage), _stage_lrs(objective, stage), anchor)


def sgd(objective: Objective, w: Vector, state: None, stage: Stage) -> Outcome:
    """Plain steps on rows drawn from all that are held."""
    if stage.change is None:
        return Outcome(train(objective, w, stage), None)
    w = objective.descend(w, _draws(objective, stage), _stage_lrs(objective, stage))
    return Outcome(w, None)


def train(objective: Objective, w: Vector, stage: Stage) -> Vector:
    """``max_epochs`` shuffled passes of SGD."""
    settings, size = stage.settings, objective.size
    epochs, batch_size = (
        settings.max_epochs or objective.default_epochs,
        settings.batch_size or BATCH_SIZE,
    )
    n_batches = math.ceil(size / batch_size)
    lrs = iter(step_sizes(settings, epochs * n_batches, lambda: objective.default_lr(batch_size)))
    for _ in objective.epochs(epochs):
        draws = np.array_split(stage.rng.permutation(size), n_batches)
        w = objective.descend(w, draws, itertools.islice(lrs, n_batches))
    return w


def _descend(objective: Objective, w: Vector, stage: Stage) -> Vector:
    for lr in _stage_lrs(objective, stage):
        w = objective.step(w, objective.mean_gradient(w), lr)
    return w


def _stage_lrs(objective: Objective, stage: Stage) -> Iterator[float]:
    batch_size = stage.settings.batch_size or BATCH_SIZE
    count = step_count(stage, N_STEPS)
    lrs = step_sizes(stage.settings, count, lambda: objective.default_lr(batch_size))
    return itertools.takewhile(lambda _: not objective.stopped, lrs)


def _draws(objective: Objective, stage: Stage) -> Iterator[Array]:
    """Each inner step's rows, uniform and with replacement."""
    batch_size = stage.settings.batch_size or BATCH_SIZE
    count = step_count(stage, N_STEPS)
    return (stage.rng.integers(objective.size, size=batch_size) for _ in range(count))


def anchor_at(objective: Objective, w: Vector) -> Anchor:
    return Anchor(objective.point(w), objective.full_gradient(w), objective.class_weight)


def _follow(objective: Objective, anchor: Anchor, change: Change) -> Anchor:
    """The same anchor, with its gradient brought up to date."""
    gradient, exact = anchor.gradient, objective.weighs_like(anchor.class_weight)
    for batch, sign in change.signed() if exact else ():
        part = objective.change_gradient(anchor.point, batch)
        gradient = gradient + sign * part
        # Taking out a huge row leaves its rounding error in place of the other rows' sum.
        exact = sign > 0 or objective.norm(gradient) >= 1e-3 * objective.norm(part)
    return anchor._replace(
        gradient=gradient if exact else objective.full_gradient(anchor.point),
        class_weight=objective.class_weight,
        n_changed=anchor.n_changed + change.size,
    )
