"""One stage on a network: suit the trainer to today's classes and parameters, train, copy out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from skorch.dataset import Dataset
from torch import nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels, Values
from cfsm_sklearn._model import Problem, Report
from cfsm_sklearn._network import forgetting, parts, replay, scrub, settings, start, tuning, units
from cfsm_sklearn._network.averaging import SETTLED, Average, Decay
from cfsm_sklearn._network.hooks import Hooks
from cfsm_sklearn._network.net import of_module
from cfsm_sklearn._network.objective import NetworkObjective
from cfsm_sklearn._network.outputs import assign_columns, assign_outputs, free_outputs, make_mixing
from cfsm_sklearn._network.parts import Recipe, Tuning
from cfsm_sklearn._network.state import AnyNetwork, Network
from cfsm_sklearn._network.step import Step
from cfsm_sklearn._network.structure import check_structure
from cfsm_sklearn._network.trainer import Setup, Trainer
from cfsm_sklearn._network.validation import HeldOut, Validation, is_held_out, set_aside
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.stage import Solver, Stage
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.base import evenly
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules._base import SelfSizing

SOLVERS: dict[str, Solver] = {
    "auto": replay.replay,
    "convex": replay.convex_csvrg,
    "csvrg-pl": paper.csvrg_pl,
    "sgd": paper.sgd,
}


class Call(NamedTuple):
    estimator: Any
    problem: Problem
    stage: Stage
    progress: Callable[[int], Any] | None
    #: The validation rows, which ``advance`` takes out of the problem.
    held_out: HeldOut | None = None
    #: The share of the rows that must be learnt again, as after a change of units.
    spoilt: float = 0.0


def advance(model: AnyNetwork, call: Call, trains: bool = True) -> tuple[AnyNetwork, Report]:
    """Unless it ``trains``, the stage only suits the network to the classes and parameters."""
    estimator, problem, stage, *_ = call
    if fraction := settings.validation_fraction_of(model, estimator):
        problem, stage, held_out = set_aside(problem, stage, fraction)
        call = call._replace(problem=problem, stage=stage, held_out=held_out)
    removed = stage.change and stage.change.removed
    if fraction != model.validation_fraction or (
        fraction and removed and is_held_out(removed.serial, fraction).any()
    ):  # the anchor's sum has no validation row in it
        model = replace(model, validation_fraction=fraction, anchor=None)
    device, is_new = start.device_of(estimator), model.serving is None
    was_idle = not is_new and model.has_nothing_to_learn  # so the rows held have had no steps
    # Apart from the solver's generator, so that it draws the rows that the linear path would.
    rng = np.random.default_rng([stage.seed, stage.number, 1])
    with _tensors.seeded(int(rng.integers(2**62)), device):
        if is_new:
            family = settings.family_of(estimator, problem)
            model = replace(model, criterion=Recipe.of(estimator, "criterion"), family=family)
            model = start.start_model(model, *start.first_rows(problem), stage.seed, device)
            model = replace(model, units=units.choose_units(model))
            settings.warn_of_criterion(model.serving.criterion_)
        model, head = _for_classes(model, problem)
        setup = settings.setup_of(model, estimator, problem, device)
        depth = None
        if trains and stage.change and forgetting.uses_scrub(model, estimator.forget, setup.solver):
            unscrubbed = model.lightly_scrubbed + forgetting.measure_share(
                problem, stage.change.removed
            )
            model = replace(model, lightly_scrubbed=unscrubbed)
            depth = forgetting.choose_depth(unscrubbed, problem, stage)
            depth = None if (depth, setup.solver) == ("quick", "convex") else depth
        if depth:
            model = model.without_history()
        elif stage.removes:  # the average of a window goes on, and a removal ends it
            ends = stage.change and stage.change.withdrawn
            model = replace(model.without_average() if ends else model, remembers_removed=True)
        has_new_loss = not model.criterion.matches(setup.criterion) or model.family != setup.family
        model, trainer = _with_trainer(model, head, setup, estimator, problem)
        objective = objective_of(model, trainer.step, problem, rng, bool(setup.callbacks))
        added, report = None if is_new or not stage.change else stage.change.added, Report()
        learns = trains and not model.has_nothing_to_learn
        new_loss = objective.mean_loss(added) if learns and added and added.size else None
        withdraws = setup.solver == "auto" and stage.change and stage.change.withdrawn
        is_forced = bool(depth or withdraws or has_new_loss)
        model, spoilt = units.follow_rows(model, trainer.net, problem.rows, stage.change, is_forced)
        call = call._replace(spoilt=max(spoilt, was_idle))
        if depth:
            model, report = _forget(model, trainer, call, rng, depth)
        elif learns:
            model, report = _train(model, trainer, objective, call)
        if model.has_nothing_to_learn:
            model = replace(model, anchor=None)
        serving, momentum = trainer.snapshot()
    model = replace(model, serving=serving, momentum=momentum, spare=[trainer])
    return model.without_history() if depth else model, report._replace(new_loss=new_loss)


def _forget(
    model: AnyNetwork, trainer: Trainer, call: Call, rng: np.random.Generator, depth: str
) -> tuple[AnyNetwork, Report]:
    """Scrub, or train again from the first weights where a deep scrub would cost as much."""
    problem, stage, net, report = call.problem, call.stage, trainer.net, Report()
    model = start.recover_first(model, net, problem)
    first = model.first
    assert first is not None
    with forgetting.reaching_frozen(net, first):
        objective = objective_of(model, trainer.step, problem, rng, bool(trainer.setup.callbacks))
        objective.default_epochs, objective.spoilt = trainer.default_epochs, call.spoilt
        is_cheap = depth == "deep" and (
            model.solver == "convex"
            or scrub.is_retraining_as_cheap(objective, stage, model.lightly_scrubbed)
        )
        if model.has_nothing_to_learn or is_cheap:
            first.reset_weights(net.learnable())
            first.reset_layers(net.module_, net.device)
            model, depth = model.without_average(), "deep"
            if not model.has_nothing_to_learn:
                afresh = call._replace(stage=replace(stage, number=1, change=None))
                model, report = _train(model, trainer, objective, afresh)
        else:
            run = partial(forgetting.run_scrub, model, trainer, objective, stage, first, depth)
            model, report = _train(model, trainer, objective, call, run)
    net.optimizer_.state.clear()  # a climb has put the removed rows' gradients in it
    if depth == "deep":
        outputs = free_outputs(model.outputs, problem.targets)
        model = replace(model, lightly_scrubbed=0.0, outputs=outputs)
        report = report._replace(anchor_moved=True)
    return model, report


def objective_of(
    model: Network, step: Step, problem: Problem, rng: np.random.Generator, with_frozen: bool
) -> NetworkObjective:
    sums = problem.statistics, problem.class_weight, model.alpha
    output_of = model.output_numbers(problem.targets)
    return NetworkObjective(problem.rows, *sums, step, output_of, rng, with_frozen)


def _for_classes(model: AnyNetwork, problem: Problem) -> tuple[AnyNetwork, Array | None]:
    """Give each class an output. If one of our heads must change, also the matrix that does it."""
    labels, codes, module = problem.targets, problem.active_codes(), model.serving.module_
    if isinstance(labels, Values):
        return replace(model, active=codes), None
    head = None
    if isinstance(labels, LabelSets):
        outputs = assign_columns(model.outputs, labels, can_grow=isinstance(module, SelfSizing))
        old, new = tuple(range(len(model.outputs))), tuple(range(len(outputs)))
        active = outputs[: max(labels.n_outputs, 2)] if codes else ()  # one label is two classes
    elif model.resizes:
        active = tuple(labels.by_code[code] for code in codes)
        outputs = active if model.is_linear else tuple(sorted(labels.code_of))
        old, new = model.outputs, outputs
    else:
        active = tuple(labels.by_code[code] for code in codes)
        outputs = assign_outputs(model.outputs, labels, can_grow=isinstance(module, SelfSizing))
        old, new = tuple(range(len(model.outputs))), tuple(range(len(outputs)))
    if old != new and isinstance(module, SelfSizing):
        is_regrouped = model.is_linear and isinstance(labels, Labels)
        head = make_mixing(old, new, module.head.out_features, is_regrouped)
        state = {k: v for k, v in model.momentum.state.items() if not k.startswith("head.")}
        momentum = model.momentum._replace(state=state)
        first = model.first and model.first.mix_head(head)
        model = replace(model, momentum=momentum, offsets={}, anchor=None, first=first)
    if not set(active) <= set(model.active):  # the average knows nothing of a new class
        model = model.without_average()
    return replace(model, outputs=outputs, active=active), head


def _with_trainer(
    model: AnyNetwork, head: Array | None, setup: Setup, estimator: Any, problem: Problem
) -> tuple[AnyNetwork, Trainer]:
    """The spare one if it still suits. State that a new parameter outdates is dropped."""
    old, alpha = model.serving, settings.alpha_of(estimator, problem)
    trainer = model.spare.pop() if model.spare else None
    if trainer is not None and not trainer.has_state_of(old):
        trainer = None
    same_loss = model.criterion.matches(setup.criterion) and model.family == setup.family
    # torch's own criteria keep no state, and one may have been changed in place.
    renews = not same_loss or (
        setup.criterion != (None, {}) and _tensors.is_torchs_own(old.criterion_)
    )
    criterion = renews and parts.make_criterion(setup.criterion, model.classifies, setup.family)
    if criterion and not same_loss:
        settings.warn_of_criterion(criterion)
        momentum = model.momentum._replace(state=of_module(model.momentum.state))
        model = replace(model, momentum=momentum, offsets=of_module(model.offsets))
        if first := model.first:
            model = replace(model, first=replace(first, weights=of_module(first.weights)))
    if trainer is None or head is not None or not trainer.setup.matches(setup):
        check_structure(old.module_, model.structure, only_shapes=True)
        module = _tensors.set_mode(_tensors.copy_module(old.module_))
        if head is not None and isinstance(module, SelfSizing):
            module._mix_outputs(torch.from_numpy(head))
        criterion = criterion or _tensors.copy_module(old.criterion_)
        trainer = Trainer(
            old, module, criterion, setup, _choose_tuning(model, setup), model.momentum
        )
    elif criterion:
        trainer.net.__dict__["criterion_"] = criterion.to(setup.device, trainer.step.dtype)
    if model.is_linear and isinstance(problem.targets, Labels):
        _select_class_weights(trainer.net.criterion_, problem.targets, model.outputs)
    trainer.net.classes = np.arange(max(len(model.outputs), 2))
    anchor = model.anchor
    same_penalty = estimator.C == model.C and (model.C is not None or alpha == model.alpha)
    if anchor and same_loss and same_penalty and model.solver == setup.solver:
        point, gradient = anchor.point.to(setup.device), anchor.gradient.to(setup.device)
        anchor = anchor._replace(point=point, gradient=gradient)
    else:
        anchor = None
    loss: dict[str, Any] = {"criterion": setup.criterion, "family": setup.family, "alpha": alpha}
    return replace(model, **loss, C=estimator.C, solver=setup.solver, anchor=anchor), trainer


def _select_class_weights(criterion: nn.Module, labels: Labels, outputs: tuple[Any, ...]) -> None:
    """There is a weight for each of ``classes_``, and the linear head lacks the empty ones."""
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss | nn.MultiMarginLoss):
        weight, classes = criterion.weight, sorted(labels.code_of)
        if weight is not None and len(weight) == len(classes) > len(outputs) > 1:
            criterion.weight = weight[[classes.index(label) for label in outputs]]


def _choose_tuning(model: Network, setup: Setup) -> Tuning:
    if setup.is_tuned and model.resizes:
        return tuning.of_ours(model.serving.module_, setup.batch_size)
    return model.tuning if setup.is_tuned and setup.lr is None else Tuning()


def _train(
    model: AnyNetwork,
    trainer: Trainer,
    objective: NetworkObjective,
    call: Call,
    run_scrub: Callable[[], None] | None = None,
) -> tuple[AnyNetwork, Report]:
    """Run the solver, or ``run_scrub`` in its place."""
    net, setup, stage, scrubs = trainer.net, trainer.setup, call.stage, run_scrub is not None
    hooks = _equip(trainer, objective, call)
    if scrubs:  # its few steps would lose more to the decay than they could make up
        objective.decay = None
    for part in net.modules():
        part.train()
    if first := model.first:  # a callback may unfreeze any weight at any time
        model = replace(model, first=first.add_weights(net.learnable(), bool(setup.callbacks)))
    if setup.is_tuned and not setup.callbacks and not scrubs:
        objective.average = Average(trainer.averaged(), model.offsets, model.n_averaged)
    if trainer.tuning.restarting and setup.lr is None and not scrubs:
        model = start.recover_first(model, net, call.problem)
        objective.pull_back = partial(_pull_back, model, trainer)
        objective.pulls_readout = trainer.tuning.is_readout
    objective.solves_late_classes = setup.is_tuned and not scrubs
    if call.held_out is not None:
        objective.validation = Validation(objective, call.held_out, selects=not scrubs)
        if stage.change and not scrubs:
            objective.validation.period = -(-objective.size // setup.batch_size)
            if model.n_averaged and not stage.change.withdrawn:  # the call may change nothing
                objective.validation.check()
    moved, anchor = False, None
    frozen = first.measure_unrecorded(net.module_) if (first := model.first) else {}
    with hooks.watching_signals():
        # A partial call is one epoch. It begins here, so that a callback can freeze parameters
        # before the anchor is trusted. ``fit`` runs its own epochs.
        for _ in objective.epochs(1) if stage.change else [None]:
            if run_scrub is not None:
                run_scrub()
                continue
            anchor, size = model.anchor, sum(p.numel() for p in objective.parameters)
            if anchor and (model.trainable != _trainable(trainer) or len(anchor.point) != size):
                anchor = None
            _, anchor, moved, _ = SOLVERS[model.solver](objective, None, anchor, stage)
        if objective.decay is not None:
            objective.decay.finish()
        if not stage.change:
            objective.check_finite()
        hooks.train_hook("on_train_end")
    if first and (written := first.measure_unrecorded(net.module_).items() - frozen.items()):
        before = _tensors.set_mode(_tensors.copy_module(model.serving.module_), training=True)
        model = replace(model, first=first.add_self_updating(before, frozen.keys() & dict(written)))
    average = objective.average
    offsets, n_averaged = (average.finish(), average.n_steps) if average else ({}, SETTLED)
    if objective.validation is not None and objective.validation.restore_best():
        offsets = {}
    for part in net.modules():
        part.eval()
    trainer.step.hooks = Hooks(net, None)  # which lets go of the rows
    model = replace(model, offsets=offsets, n_averaged=n_averaged, anchor=anchor)
    return replace(model, trainable=_trainable(trainer)), Report(objective.n_evals, moved)


def _equip(trainer: Trainer, objective: NetworkObjective, call: Call) -> Hooks:
    net, rows, datasets = trainer.net, objective.rows, list[Dataset | None]([None])
    if trainer.setup.callbacks:
        datasets = [_read_dataset(rows, range(rows.size), objective.output_of)]
        if call.held_out is not None:
            datasets.append(_read_dataset(*call.held_out, objective.output_of))
    trainer.step.hooks, trainer.step.augment = Hooks(net, *datasets), call.estimator.augment
    objective.spoilt = call.spoilt
    objective.on_progress, objective.default_epochs = call.progress, trainer.default_epochs
    objective.graphs = trainer.graphs_for(call.estimator.augment)
    objective.lr_factors = trainer.lr_factors
    if names := trainer.tuning.normalised:
        rate = tuning.decay_rate(trainer.tuning.lr or net.lr, rows.size, net.batch_size)
        named = net.learnable()
        objective.decay = Decay([named[name] for name in names if name in named], rate)
    return trainer.step.hooks


def _read_dataset(rows: Rows, ranks: range | Array, output_of: Array | None) -> Dataset:
    x, y, *_ = rows.take(evenly(ranks, rows.max_take))
    return Dataset(x, y if output_of is None else output_of[y], len(y))


@torch.no_grad()
def _pull_back(model: Network, trainer: Trainer, share: float) -> None:
    """Move the weights that began at random this share of the way back there."""
    assert model.first is not None
    named = trainer.net.learnable()
    restarting = {name: named[name] for name in trainer.tuning.restarting if name in named}
    for name, value in model.first.select_weights(restarting).items():
        if named[name].requires_grad:
            named[name].lerp_(value, share)


def _trainable(trainer: Trainer) -> tuple[str, ...]:
    return tuple(name for name, p in trainer.net.learnable().items() if p.requires_grad)
