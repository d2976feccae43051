"""``solver="auto"`` for torch modules. ``docs/network-method.md`` gives the reasons."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cfsm_sklearn._network.late_classes import has_late_class, solve_last_layer
from cfsm_sklearn._network.objective import NetworkObjective
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.objective import Anchor
from cfsm_sklearn._paper.schedules import step_count, step_sizes
from cfsm_sklearn._paper.stage import Outcome, Settings, Stage
from cfsm_sklearn._typing import Array

BATCH_SIZE = 32
#: A fit on few rows takes at least this many steps for each default epoch.
MIN_STEPS_AN_EPOCH = 6
#: A stream gets this much more work than a fit, since its early steps lack the later rows.
STREAM_WORK = 7 / 6
#: The average looks back over this share of the work that the rows held have had.
AVERAGED_SHARE = 0.05
#: As the rows held double, what the weights had learnt before shrinks by 2 to this power.
PULL_BACK = 0.7
#: While a late class comes, layers that read an embedding out go back much further, for this much
#: more work. They have fitted the old rows so well that their words would learn nothing of it.
LATE_PULL_BACK, LATE_WORK = 15, 1.25
#: The steps in which those layers are learnt again. A shorter call pulls them back far less.
RELEARNING_STEPS = 140
#: With more epochs, the old rows are memorised, and a solved last layer would give every row that
#: is unlike them to the late class.
SOLVED_EPOCHS = 5
CONVEX_PASSES = 1000
CONVEX_REFRESH_FRACTION = 0.05


def fit_epochs(objective: NetworkObjective, settings: Settings) -> int:
    n_batches = math.ceil(objective.size / (settings.batch_size or BATCH_SIZE))
    repeats = math.ceil(MIN_STEPS_AN_EPOCH / n_batches)
    return settings.max_epochs or objective.default_epochs * repeats


def replay(objective: NetworkObjective, w: None, state: None, stage: Stage) -> Outcome:
    """Small shuffled batches of all the rows held, with no control variate.

    By default each changed row buys a little more work than ``fit`` spends on a row, so a whole
    stream costs about one fit.
    """
    settings, size, change = stage.settings, objective.size, stage.change
    batch_size, average = settings.batch_size or BATCH_SIZE, objective.average
    if change is None:
        epochs = fit_epochs(objective, settings)
        if average is not None:
            average.horizon = AVERAGED_SHARE * epochs * size / batch_size
        settings = settings._replace(batch_size=batch_size, max_epochs=epochs)
        return Outcome(paper.train(objective, w, replace(stage, settings=settings)), None)
    # A new row that pushes an old one out is one change, not two.
    n_changed = min(max([1, *(batch.size for batch, _ in change.signed())]), size)
    epochs = settings.max_epochs or objective.default_epochs
    is_late = has_late_class(objective, change.added)
    relearns = is_late and objective.pulls_readout and epochs > SOLVED_EPOCHS
    steps_a_row = STREAM_WORK * (LATE_WORK if relearns else 1) * epochs / batch_size
    n_owed = max(n_changed, objective.spoilt * size)
    count = step_count(stage, max(math.ceil(steps_a_row * n_owed), paper.N_STEPS))
    if average is not None:
        average.horizon = AVERAGED_SHARE * size * min(steps_a_row, count / n_changed)
    if objective.pull_back is not None and n_changed < size:
        # By the share of the rows that are new, or of the work that is left to make up for it.
        growth = 1 + min(n_changed, count / steps_a_row) / size
        power = relearns * LATE_PULL_BACK * min(count / RELEARNING_STEPS, 1) ** 2
        objective.pull_back(1 - growth ** -max(power, PULL_BACK))
    if is_late and objective.solves_late_classes and epochs <= SOLVED_EPOCHS:
        before = objective.n_evals
        solve_last_layer(objective, count * batch_size, stage.rng)
        if settings.n_steps is None:
            count = max(count - (objective.n_evals - before) // batch_size, paper.N_STEPS)
    lrs = step_sizes(settings, count, lambda: objective.default_lr(batch_size))
    # Batch norm's statistics must describe the weights that the call ends with.
    with objective.statistics_within(max(count // 5, 2)):
        w = objective.descend(w, shuffle_batches(size, batch_size, count, stage.rng), lrs)
    return Outcome(w, None)


def shuffle_batches(
    size: int, batch_size: int, count: int, rng: np.random.Generator
) -> Iterator[Array]:
    """The ranks of ``count`` batches. No row comes twice before every row has come once."""
    batch_size = min(batch_size, size)
    while count > 0:
        steps = min(count, size // batch_size)
        yield from rng.choice(size, (steps, batch_size), replace=False)
        count -= steps


def convex_csvrg(
    objective: NetworkObjective, w: None, anchor: Anchor | None, stage: Stage
) -> Outcome:
    """For the linear module: CSVRG whose anchor moves to the optimum itself."""
    change, settings = stage.change, stage.settings
    fraction = settings.refresh_fraction
    limit = objective.size * (CONVEX_REFRESH_FRACTION if fraction is None else fraction)
    if anchor is None or change is None or anchor.n_changed + change.size >= limit:
        objective.minimise(settings.max_epochs or CONVEX_PASSES)
        anchor = paper.anchor_at(objective, w)
        return Outcome(w, anchor._replace(remembers_removed=stage.removes), anchor_moved=True)
    never = replace(stage, settings=settings._replace(refresh_fraction=math.inf))
    return paper.csvrg_pl(objective, w, anchor, never)
