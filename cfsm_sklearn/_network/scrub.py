"""``forget="scrub"``: move the weights back towards their start, and repair them on the kept rows.

A deep scrub goes most or all of the way back, and so forgets every row that has left. A quick one,
which the user may ask for between deep ones, undoes what it can find of some rows.
``docs/network-method.md`` gives the reasons.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from cfsm_sklearn import _tensors
from cfsm_sklearn._family import Family
from cfsm_sklearn._model import Problem
from cfsm_sklearn._network.first import First
from cfsm_sklearn._network.losses import apply_link
from cfsm_sklearn._network.net import evaluating
from cfsm_sklearn._network.objective import NetworkObjective, split
from cfsm_sklearn._network.replay import BATCH_SIZE, fit_epochs, shuffle_batches
from cfsm_sklearn._network.step import computing_with
from cfsm_sklearn._network.tuning import began_at_random
from cfsm_sklearn._paper.objective import row_weights
from cfsm_sklearn._paper.schedules import step_sizes
from cfsm_sklearn._paper.stage import Stage
from cfsm_sklearn._rows import Batch
from cfsm_sklearn._typing import Array

#: A deep scrub's work, as a share of retraining's.
DEEP_WORK = 0.245
#: The most of its way from the start that a weight keeps, and the most under ``augment``,
#: whose rows are memorised less and relearnt more slowly.
DEEP_KEEP, AUGMENTED_KEEP = 0.3, 0.6
#: Under this misfit, on this many rows, a network has learnt its rows by heart. Its dense layers
#: then keep less, down to nothing, and its filters down to this share.
FITTED, MISFIT_ROWS, FITTED_FILTERS = 0.08, 128, 0.5
#: Its longest step over the usual one, where the optimizer and its step size are the defaults.
DEEP_LR = 1.8
#: The fewest steps of a deep scrub and of a quick one.
MIN_DEEP_STEPS, MIN_QUICK_STEPS = 400, 4
#: Rows that leave together may share a pattern, such as a backdoor. So up to this many, each buys a
#: quick scrub two steps, and its steps are longer.
MANY_ROWS = 32
#: The most batches, and the rows in each, that say which weights the kept or the removed rows use.
PROBES, PROBE_ROWS = 16, 8
#: A weight keeps the kept rows' share in it, to this power, of its way from where it began.
POWER = 3
#: The share of a quick scrub's steps that climb, and the most that the climb weighs.
CLIMBING, MAX_ASCENT = 0.35, 0.5
#: A quick scrub of this many steps would use the whole step size. Fewer have no time to recover.
LONG = 1200
#: Without batch norm, a step changes far less. So a quick scrub's steps are this much longer.
UNNORMALISED = 2
#: The rows that running statistics are counted afresh from, after a deep scrub and a quick one.
DEEP_STATISTICS, QUICK_STATISTICS, STATISTICS_BATCH = 512, 128, 128


def measure_removed_share(objective: NetworkObjective, removed: Batch | None) -> float:
    """By number or by weight, whichever is more."""
    if removed is None:
        return 0.0
    weights = objective.weights(removed)
    weight, count = float(weights.sum()), np.count_nonzero(weights)
    return max(weight / (weight + objective.total_weight), count / (count + objective.size))


def ends_a_class(problem: Problem, removed: Batch) -> bool:
    """Such rows have no output left to be wrong about, so a quick scrub cannot climb them."""
    if removed.y.ndim == 2:
        return False
    gone = problem.statistics.weighted_count[removed.y] == 0
    return bool((gone & (row_weights(removed, problem.class_weight) > 0)).any())


def is_retraining_as_cheap(objective: NetworkObjective, stage: Stage, unscrubbed: float) -> bool:
    return _plan_work(objective, stage, unscrubbed) >= _make_retraining(objective, stage)


def _plan_work(objective: NetworkObjective, stage: Stage, unscrubbed: float) -> float:
    """Count the rows that a deep scrub passes through the module: each at least once."""
    added = stage.change and stage.change.added  # which add their own work
    share = max(DEEP_WORK, unscrubbed, objective.spoilt)
    share += (added.size if added else 0) / objective.size
    batch_size = min(stage.settings.batch_size or BATCH_SIZE, BATCH_SIZE)
    return max(
        share * _make_retraining(objective, stage), MIN_DEEP_STEPS * batch_size, objective.size
    )


def scrub_deeply(
    objective: NetworkObjective,
    stage: Stage,
    first: First,
    *,
    unscrubbed: float,
    removed: Batch | None,
    has_default_steps: bool,
    normalised: Collection[str],
) -> None:
    """Rewind and repair. A normalisation undoes the scale of the ``normalised`` weights.

    ``removed`` has all the rows to forget, or is None if some are no longer at hand.
    """
    size, batch_size = objective.size, stage.settings.batch_size or BATCH_SIZE
    n_statistics, net = _statistics_rows(objective, DEEP_STATISTICS), objective.net
    named, weights = net.learnable(), first.select_weights(net.learnable())
    work = _plan_work(objective, stage, unscrubbed)
    kept = _choose_kept(objective, weights, removed, work, stage.rng)
    with torch.no_grad():
        for name, value in weights.items():
            weight = named[name]
            if name not in kept:
                weight.copy_(value)
                continue
            # A repair has no decay, and leaves weights so long that they outweigh their start.
            if name in normalised and weight.norm() > value.norm():
                weight.mul_(value.norm() / weight.norm())
            weight.lerp_(value, 1 - kept[name])
    first.reset_layers(net.module_, net.device)
    count = max(int((work - objective.n_evals - n_statistics) / batch_size), 1)
    lrs = _step_sizes(objective, stage, count, DEEP_LR if has_default_steps else 1)
    objective.descend(None, shuffle_batches(size, batch_size, count, stage.rng), lrs)
    _recount(objective, stage.rng.choice(size, n_statistics, replace=False))


def _choose_kept(
    objective: NetworkObjective,
    first: dict[str, Tensor],
    removed: Batch | None,
    work: float,
    rng: np.random.Generator,
) -> Mapping[str, Tensor | float]:
    """Return the share of its way from the start that each weight keeps, if it keeps any."""
    module, named = objective.net.module_, objective.net.learnable()
    if not began_at_random(module, first):  # pretrained weights relearn at once
        return {}
    limit = DEEP_KEEP if objective.stepper.augment is None else AUGMENTED_KEEP
    looseness = min(_measure_misfit(objective, first, rng) / FITTED, 1) ** 2
    filters = dict.fromkeys(_find_filters(module), limit * max(looseness, FITTED_FILTERS))
    if removed is None:  # so nothing shows which dense weights hold a backdoor
        return filters
    dense = limit * looseness
    # A weight that the removed rows use more than as many kept rows would keeps less still.
    usual = (objective.size / (objective.size + removed.size)) ** POWER
    shares = objective.shaped(_kept_shares(objective, removed, work, rng, is_deep=True))
    most = {name: filters.get(name, dense) for name in first if named[name] in shares}
    return {k: (shares[named[k]] * min(v / usual, 1)).clamp(max=v) for k, v in most.items()}


def _measure_misfit(
    objective: NetworkObjective, first: dict[str, Tensor], rng: np.random.Generator
) -> float:
    """Return the share of some kept rows' first loss that is left, or that it gets wrong if less.

    Smoothed labels or a strong penalty keep the loss up, however well the rows are memorised.
    """
    rows = objective.rows.take(rng.permutation(objective.size)[:MISFIT_ROWS])
    named = objective.net.learnable()
    with computing_with({named[name]: value for name, value in first.items()}):
        at_first = objective.mean_loss(rows)
    now = objective.mean_loss(rows)
    objective.count(2 * rows.size)
    misfit = max(now / at_first, 0) if now and at_first else 0
    if objective.output_of is None or objective.output_of.ndim > 1:
        return misfit
    x, target, _ = objective.inputs_of(rows)
    objective.count(rows.size)
    with torch.no_grad():
        return min(misfit, float((objective.net.infer(x).argmax(1) != target).float().mean()))


def _find_filters(module: nn.Module) -> set[str]:
    """Name the convolutions' weights, except in the last layer.

    A filter serves every place of every row, so it is slow to learn and holds little of any one.
    """
    weighted = [(k, v) for k, v in module.named_modules() if isinstance(v, nn.Linear | _ConvNd)]
    convolutions = [(path, layer) for path, layer in weighted[:-1] if isinstance(layer, _ConvNd)]
    return {name for path, layer in convolutions for name, _ in layer.named_parameters(path)}


def scrub_quickly(
    objective: NetworkObjective,
    stage: Stage,
    removed: Batch,
    first: dict[str, Tensor],
    family: Family,
) -> None:
    """For about the removed rows' share of retraining's work."""
    size, rng, share = objective.size, stage.rng, measure_removed_share(objective, removed)
    batch_size = min(stage.settings.batch_size or BATCH_SIZE, size)
    n_statistics = _statistics_rows(objective, QUICK_STATISTICS)
    work, climbed = share * _make_retraining(objective, stage), _make_weighing(objective, removed)
    if climbed.size:
        _rewind(objective, first, _kept_shares(objective, climbed, work, rng, is_deep=False))
    n_climbed = max(batch_size // 4, 1)
    count = int((work - objective.n_evals - n_statistics) / (batch_size + CLIMBING * n_climbed))
    n_together = min(max(climbed.size, MIN_QUICK_STEPS), MANY_ROWS)
    scale = math.sqrt(max(count, n_together) / LONG * n_together / MIN_QUICK_STEPS)
    count = max(count, 2 * n_together - MIN_QUICK_STEPS)
    scale = min(scale * (1 if n_statistics else UNNORMALISED), 1)
    lrs = _step_sizes(objective, stage, count, scale)
    n_climbing = math.ceil(CLIMBING * count) if climbed.size else 0
    draws = list(shuffle_batches(size, batch_size, count, rng))
    if n_climbing:
        ascent = min(2 * math.sqrt(share), MAX_ASCENT)
        batches = _with_climbers(objective, draws[:n_climbing], climbed, n_climbed, ascent, rng)
        _climb(objective, batches, lrs[:n_climbing], family)
    objective.descend(None, draws[n_climbing:], lrs[n_climbing:])
    _recount(objective, rng.choice(size, n_statistics, replace=False))


def _make_retraining(objective: NetworkObjective, stage: Stage) -> int:
    return objective.size * fit_epochs(objective, stage.settings)


def _make_weighing(objective: NetworkObjective, rows: Batch) -> Batch:
    return rows.select(np.flatnonzero(objective.weights(rows)))


def _step_sizes(objective: NetworkObjective, stage: Stage, count: int, peak: float) -> list[float]:
    """They rise over the first twentieth of the steps, and fall to 0 over the second half."""
    settings = stage.settings
    if not callable(settings.lr_schedule):
        settings = settings._replace(lr_schedule="constant")
    lrs, steps = step_sizes(settings, count, lambda: objective.default_lr(0)), np.arange(count)
    ramp = np.minimum(np.minimum(20 * (steps + 1), 2 * (count - steps)) / count, 1)
    return list((peak * ramp * lrs).tolist())


def _kept_shares(
    objective: NetworkObjective,
    removed: Batch,
    work: float,
    rng: np.random.Generator,
    is_deep: bool,
) -> Tensor:
    """For each weight, about the kept rows' share in it: none, for a backdoor's."""
    rows, count = objective.rows, min(max(int(work / (8 * PROBE_ROWS)), 2), PROBES)
    draws = rng.integers(removed.size, size=(count, PROBE_ROWS))
    gone = _sensitivity(objective, map(removed.select, draws))
    held = _sensitivity(objective, rows.take_each(rng.integers(rows.size, size=draws.shape)))
    # A weight that no probed row uses, such as a rare word's, may still serve others, and a quick
    # scrub could not teach it again. But if it serves none, no repair would ever overwrite it.
    if not is_deep:
        held += gone / draws.size
    shares = (held / (held + gone * (removed.size / rows.size))) ** POWER
    return shares.nan_to_num(0 if is_deep else 1)


def _sensitivity(objective: NetworkObjective, batches: Iterable[Batch]) -> Tensor:
    """For each weight, the rows' weighted sum of squared derivatives of the scores.

    Each row's scores get random factors, so that on average the rows' cross terms cancel. The
    factors come from the host, so that every device gets the same.
    """
    net, step = objective.net, objective.stepper
    total = torch.zeros_like(objective.point(None))
    # In evaluation mode, a normalisation lets no row depend on another.
    with evaluating(objective.norms), _tensors.buffers_kept(net.module_):
        for batch in batches:
            x, _, weight = step.augmented(objective.inputs_of(batch))
            scores = net.infer(x)
            noise = objective.rng.standard_normal(tuple(scores.shape))
            factors = _tensors.to_device(noise, net.device, step.precise) * weight.sqrt()[:, None]
            if scores.requires_grad:
                scores.backward(factors.to(scores.dtype))  # type: ignore[no-untyped-call]
            total += objective.flat_gradient().square_()
            objective.count(batch.size)
    return total


@torch.no_grad()
def _rewind(objective: NetworkObjective, first: dict[str, Tensor], kept: Tensor) -> None:
    """Move each weight back, until this share is left of its way from where it began."""
    shares = objective.shaped(kept)
    for name, parameter in objective.net.learnable().items():
        if name in first and parameter.requires_grad:
            parameter.lerp_(first[name].to(parameter), 1 - shares[parameter])


def _with_climbers(
    objective: NetworkObjective,
    draws: list[Array],
    climbed: Batch,
    n_climbed: int,
    ascent: float,
    rng: np.random.Generator,
) -> Iterator[Batch]:
    """Kept rows whose weights sum to about 1, and removed ones whose sum is minus ``ascent``."""
    partners = _partners(objective, climbed, ascent, rng)
    ascent /= objective.weights(climbed).mean() * n_climbed
    for batch in objective.rows.take_each(draws):
        scale = objective.size / (batch.size * objective.total_weight)
        some = climbed.select(rng.integers(climbed.size, size=n_climbed))
        some = some._replace(weight=ascent * some.weight)
        batch = batch._replace(weight=scale * batch.weight)
        batch = batch.joined(some._replace(weight=-some.weight))
        yield batch if partners is None else batch.joined(partners(some))


def _climb(
    objective: NetworkObjective, batches: Iterable[Batch], lrs: list[float], family: Family
) -> None:
    """A removed row is climbed only up to the loss of a model that knows nothing."""
    step, mean = objective.stepper, np.zeros(1)
    if objective.output_of is None:
        mean = apply_link(objective.statistics.target_mean, family)
    step.blank_scores = _tensors.to_device(mean, step.net.device, step.dtype)
    run: list[Batch] = []
    for done, batch in enumerate(batches, 1):
        run.append(batch)
        if len(run) == objective.steps_a_fetch(batch.size) or done == len(lrs):
            joined = reduce(Batch.joined, run)
            objective.take_steps(joined, objective.weights(joined), lrs[done - len(run) : done])
            run = []
    step.blank_scores = None


def _partners(
    objective: NetworkObjective, climbed: Batch, ascent: float, rng: np.random.Generator
) -> Callable[[Batch], Batch] | None:
    """Where the climb outweighs a class's kept rows, it would take the whole class with it.

    So each climbed row is paired with a kept row of its class, weighted to cancel the excess.
    """
    if climbed.y.ndim == 2:
        return None
    held = objective.statistics.weight
    pushed = np.bincount(climbed.y, climbed.weight, len(held)) * ascent / climbed.weight.sum()
    excess = np.maximum(1 - held / (held.sum() * np.maximum(pushed, 1e-300)), 0) * (pushed > 0)
    if not excess.any():
        return None
    y, weighs = objective.rows.values("y"), objective.rows.values("weight") > 0
    members = {code: np.flatnonzero((y == code) & weighs) for code in set(climbed.y.tolist())}

    def pair(some: Batch) -> Batch:
        kept = objective.rows.take(np.array([rng.choice(members[code]) for code in some.y]))
        return kept._replace(weight=some.weight * excess[some.y])

    return pair


def _statistics_rows(objective: NetworkObjective, most: int) -> int:
    return min(most, objective.size) if any(layer.training for layer in objective.norms) else 0


@torch.no_grad()
def _recount(objective: NetworkObjective, ranks: Array) -> None:
    """Replace the normalisations' running statistics by those of these rows."""
    # A layer that its module keeps in evaluation mode has never counted any row.
    own = [(layer, layer.momentum) for layer in objective.norms if layer.training]
    if not own:
        return
    net, counting = objective.net, {layer for layer, _ in own}
    for layer in counting:
        layer.reset_running_stats()
    net.module_.eval()  # as in predictions, with no dropout
    for number, batch in enumerate(objective.rows.take_each(split(ranks, STATISTICS_BATCH)), 1):
        for layer in counting:
            layer.training, layer.momentum = True, 1 / number
        net.infer(objective.inputs_of(batch).x)
    net.module_.train()
    objective.count(len(ranks))
    for layer, momentum in own:
        layer.momentum = momentum
