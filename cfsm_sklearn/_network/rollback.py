"""``forget="rollback"``: go back to before the removed rows came, and train forward without them.

The result is a function of a checkpoint that never saw them, the rows now held, the seed and the
calls' numbers. Nothing else may reach it: not even a running total that they were subtracted from.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np

from cfsm_sklearn._model import Problem, Report
from cfsm_sklearn._network import start, training
from cfsm_sklearn._network.net import of_module
from cfsm_sklearn._network.parts import Recipe
from cfsm_sklearn._network.plain import learnt_by, mapped, restore_plain
from cfsm_sklearn._network.state import AnyNetwork, Checkpoint
from cfsm_sklearn._network.training import Call
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.schedules import step_count
from cfsm_sklearn._paper.stage import Stage
from cfsm_sklearn._rows import Batch, Change
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules._base import SelfSizing

#: Going back passes over at most this many times the rows that came after the removed one.
SPACING = 1.75


def advance(model: AnyNetwork, call: Call) -> tuple[AnyNetwork, Report]:
    change, rows = call.stage.change, call.problem.rows
    if change and change.added and change.added.size and model.serving is not None:
        model = _with_checkpoint(model, int(change.added.serial[0]), call.stage.number - 1)
    if not model.criterion.matches(Recipe.of(call.estimator, "criterion")):
        model = replace(model, checkpoints=tuple(map(_without_criterion, model.checkpoints)))
    if change and change.withdrawn:
        model, report = _roll_back(model, call, change.withdrawn.serial.min())
    else:
        model, report = training.advance(model, call)
    if call.stage.removes:
        # Of the checkpoints from before every row held, only the last can ever be gone back to.
        oldest = rows.take(np.arange(1)).serial[0]
        n_before = sum(one.serial <= oldest for one in model.checkpoints)
        model = replace(model, checkpoints=model.checkpoints[max(n_before - 1, 0) :])
    return model, report


def _roll_back(old: AnyNetwork, call: Call, earliest: int) -> tuple[AnyNetwork, Report]:
    """``earliest`` is the lowest serial number of the removed rows."""
    end = call.problem.rows.next_serial
    clean = tuple(one for one in old.checkpoints if one.serial <= earliest)
    # Each checkpoint that has seen a removed row is made again, so that later removals are cheap.
    marks = [one[:2] for one in old.checkpoints[len(clean) :] if one.serial < end]
    done, number = clean[-1][:2] if clean else (0, 0)
    model = replace(old.restart(), criterion=old.criterion)
    if clean:
        model = restore_plain(
            model, clean[-1].learnt, old.classifies, start.device_of(call.estimator)
        )
        model.serving.callbacks, model.serving.callbacks_ = None, []
        model = _resize_first_head(model)
    model = replace(model, checkpoints=clean)
    serials, n_evals = call.problem.rows.values("serial"), 0
    for stop, last in [*marks, (end, call.stage.number)]:
        first_rank, n_rows = np.searchsorted(serials, [done, stop]).tolist()
        if first_rank < n_rows or stop == end:
            part = _call_on(call, serials, first_rank, n_rows, last - number, last)
            if model.serving is None:
                part = part._replace(stage=replace(call.stage, number=1, change=None))
            model, report = training.advance(model, part, trains=first_rank < n_rows)
            n_evals += report.n_evals
            if stop < end:
                model = _with_checkpoint(model, stop, last)
        done, number = stop, last
    return model, Report(n_evals)


def _resize_first_head(model: AnyNetwork) -> AnyNetwork:
    """The outputs that a head has gained or lost since the checkpoint all began with zeros."""
    first, module = model.first, model.serving.module_
    if first is None or not isinstance(module, SelfSizing) or "head.weight" not in first.weights:
        return model
    mixing = np.eye(module.head.out_features, len(first.weights["head.weight"]))
    return replace(model, first=first.mix_head(mixing))


def _call_on(
    call: Call, serials: Array, first_rank: int, n_rows: int, n_calls: int, number: int
) -> Call:
    """One stage for ``n_calls``, on the first ``n_rows``, which are new from ``first_rank``."""
    estimator, (rows, _, targets, _, scale), stage, *_ = call
    if n_rows < rows.size:
        rows = rows.without(rows.slots_of(serials[n_rows:]))
    statistics = TargetStatistics.of(rows, targets.n_codes)
    targets = targets.prune(statistics)
    class_weight = targets.class_weights(getattr(estimator, "class_weight", None), statistics)
    added = reduce(Batch.joined, rows.since(serials[first_rank])) if first_rank < n_rows else None
    stage = Stage(number, Change(added), stage.seed, stage.settings)
    if stage.settings.n_steps is not None or estimator.solver != "auto":
        n_steps = n_calls * step_count(stage, paper.N_STEPS)
        stage = replace(stage, settings=stage.settings._replace(n_steps=n_steps))
    return call._replace(
        problem=Problem(rows, statistics, targets, class_weight, scale), stage=stage
    )


def _with_checkpoint(model: AnyNetwork, serial: int, stage: int) -> AnyNetwork:
    """And without those that the spacing can spare, so that their number grows as a logarithm."""
    # An anchor is a sum over rows that may expire or be weighed anew before anyone comes back. And
    # the arrays are views of a module that the user may hold.
    learnt = mapped(learnt_by(replace(model, anchor=None)), np.ndarray, np.copy)
    kept = [Checkpoint(serial, stage, learnt)]
    older = [one for one in model.checkpoints if one.serial < serial]
    for place in reversed(range(len(older))):
        before = older[place - 1].serial if place else 0
        if serial - before > SPACING * (serial - kept[-1].serial):
            kept.append(older[place])
    return replace(model, checkpoints=tuple(reversed(kept)))


def _without_criterion(checkpoint: Checkpoint) -> Checkpoint:
    """What one criterion has learnt, or was given, must not be loaded into another."""
    learnt = checkpoint.learnt
    kept = {name: of_module(learnt[name]) for name in ("moments", "offsets")}
    return checkpoint._replace(learnt={**learnt, **kept, "criterion_weights": {}})
