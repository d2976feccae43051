"""``forget="scrub"``: rewind the weights, climb the removed rows' loss, and repair the rest.

``docs/deletion.md`` gives the reasons for its choices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cfsm_sklearn._network.replay import BATCH_SIZE
from cfsm_sklearn._paper.schedules import step_sizes
from cfsm_sklearn._paper.stage import Outcome, Stage
from cfsm_sklearn._rows import Batch
from cfsm_sklearn._typing import Array, Vector

MIN_STEPS = 20
#: The batches, and the rows in each, that say which weights the kept or the removed rows use.
PROBES = (16, 8)
#: A weight keeps the kept rows' share in it, to this power, of its way from where it began.
POWER = 3
#: Rows of a class that has left cannot be climbed, so the rewind and the steps make up for it.
DEPARTED = 2
#: The share of the steps that climb, and the most that the climb weighs against the descent.
CLIMBING, MAX_ASCENT = 0.35, 0.5
#: A scrub of this many steps would use the whole step size. A short one has no time to recover.
LONG = 1200
#: Without batch norm, a step changes far less. So steps are this much longer, up to a limit.
UNNORMALISED, MAX_SCALE = 4, 1.5
#: The shares of the steps over which the step size rises from 0, and falls back to it.
WARM_UP, COOL_DOWN = 0.05, 0.2
#: Rows that batch norm's statistics are counted afresh from.
STATISTICS_ROWS = 512
#: A row that is fitted is drawn about this often, as a share of one that is not.
EASY = 0.1


def scrub(objective: Any, w: Vector, state: object, stage: Stage) -> Outcome:
    """Removing a tenth of the rows costs a tenth of retraining, and so on down to ``MIN_STEPS``."""
    assert stage.change is not None
    assert stage.change.removed is not None
    settings, size, removed = stage.settings, objective.size, stage.change.removed
    weight = float(objective.weights(removed).sum())
    share = weight / (weight + objective.total_weight)
    batch_size = settings.batch_size or BATCH_SIZE
    can_climb = objective.can_climb(removed)
    counted = removed._replace(weight=removed.weight * np.where(can_climb, 1, DEPARTED))
    w, climbed = _rewound(objective, counted, stage.rng), removed.select(np.flatnonzero(can_climb))
    n_climbed = max(batch_size // 4, 1) if climbed.size else 0
    n_statistics = min(STATISTICS_ROWS, size) if objective.has_statistics else 0
    work = share * size * (settings.max_epochs or objective.default_epochs)
    work -= objective.n_evals + n_statistics
    ascent = min(2 * math.sqrt(share), MAX_ASCENT) * (1 - share)
    partners = _partners(objective, climbed, ascent, stage.rng)
    n_extra = n_climbed * (1 if partners is None else 2)
    count = max(int(work / (batch_size + CLIMBING * n_extra)), MIN_STEPS)
    scale = min(math.sqrt(count / LONG), (1 + share) / 2)
    scale = min(DEPARTED * scale, 1) if share and not climbed.size else scale
    scale = scale if objective.has_statistics else min(UNNORMALISED * scale, MAX_SCALE)
    ascent /= objective.weights(climbed).mean() * n_climbed if climbed.size else 1

    lrs = step_sizes(settings, count, lambda: objective.default_lr(batch_size))
    batches = _neediest(objective, min(batch_size, size), count, stage.rng)
    for step, (lr, batch) in enumerate(zip(lrs, batches, strict=False)):
        if objective.stopped:
            break
        if climbed.size and step < int(CLIMBING * count):
            some = climbed.select(stage.rng.integers(climbed.size, size=n_climbed))
            some = some._replace(weight=ascent * some.weight)
            batch = batch.joined(some._replace(weight=-some.weight))
            batch = batch if partners is None else batch.joined(partners(some))
        gradient = objective.gradient(w, batch)
        gradient += objective.penalty_gradient(w)
        ramp = min((step + 1) / (WARM_UP * count), (count - step) / (COOL_DOWN * count), 1)
        w = objective.step(w, gradient, lr * scale * ramp)
    objective.recount_statistics(stage.rng.choice(size, n_statistics, replace=False))
    return Outcome(w, None)


def _rewound(objective: Any, removed: Batch, rng: np.random.Generator) -> Vector:
    """Each weight goes back by about the removed rows' share in it: all the way, for a backdoor."""
    rows = objective.rows
    gone = objective.sensitivity(map(removed.select, rng.integers(removed.size, size=PROBES)))
    held = objective.sensitivity(rows.take_each(rng.integers(rows.size, size=PROBES)))
    # A weight that no probed row uses, such as a rare word's, may still serve others.
    held += gone / math.prod(PROBES)
    return objective.rewind((held / (held + gone * (removed.size / rows.size))) ** POWER)


def _partners(
    objective: Any, climbed: Batch, ascent: float, rng: np.random.Generator
) -> Callable[[Batch], Batch] | None:
    """Where the climb outweighs a class's kept rows, it would take the whole class with it.

    So each climbed row is paired with a kept row of its class, weighted to cancel the excess.
    """
    if climbed.y.ndim == 2 or not climbed.size:
        return None
    held = objective.statistics.weight
    pushed = np.bincount(climbed.y, climbed.weight, len(held)) * ascent / climbed.weight.sum()
    excess = np.maximum(1 - held / (held.sum() * np.maximum(pushed, 1e-300)), 0) * (pushed > 0)
    if not excess.any():
        return None
    y, weighs = objective.rows.values("y"), objective.rows.values("weight") > 0
    members = {code: np.flatnonzero((y == code) & weighs) for code in set(climbed.y.tolist())}

    def paired(some: Batch) -> Batch:
        kept = objective.rows.take(np.array([rng.choice(members[code]) for code in some.y]))
        return kept._replace(weight=some.weight * excess[some.y])

    return paired


def _neediest(
    objective: Any, batch_size: int, count: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Every row once, and then mostly those that need repair. A batch's weights sum to about 1."""
    size = objective.size
    need, ranks, chance = np.ones(size), rng.permutation(size), np.full(size, 1 / size)
    while True:
        ranks = ranks[: min(len(ranks) // batch_size, count) * batch_size]
        draws = ranks.reshape(-1, batch_size)
        count -= len(draws)
        for some, batch in zip(draws, objective.rows.take_each(draws), strict=True):
            # Undoing only part of the sampling's bias repairs the hard rows sooner.
            factor = np.sqrt(size / chance[some]) / (batch_size * objective.total_weight)
            yield batch._replace(weight=factor * batch.weight)
        need[ranks] = objective.misfits(batch_size)
        chance = (need + EASY) / (need + EASY).sum()
        ranks = _spread(chance, max(size // 2, batch_size), rng)


def _spread(chance: Array, count: int, rng: np.random.Generator) -> Array:
    """Systematic sampling: each row comes as nearly as it can ``count * chance`` times."""
    order = rng.permutation(len(chance))
    marks = (np.arange(count) + rng.random()) / count
    places = np.searchsorted(np.cumsum(chance[order]), marks)
    return rng.permutation(order[np.minimum(places, len(order) - 1)])
