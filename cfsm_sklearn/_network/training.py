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
from cfsm_sklearn._data.targets import Labels
from cfsm_sklearn._model import Problem, Report
from cfsm_sklearn._network import parts, replay, scrub, settings, start, tuning
from cfsm_sklearn._network.averaging import SETTLED, Average, Decay
from cfsm_sklearn._network.hooks import Hooks
from cfsm_sklearn._network.net import of_module
from cfsm_sklearn._network.objective import NetworkObjective
from cfsm_sklearn._network.outputs import assigned, mixing
from cfsm_sklearn._network.parts import Recipe, Tuning
from cfsm_sklearn._network.state import AnyNetwork, Network
from cfsm_sklearn._network.step import Step
from cfsm_sklearn._network.structure import check_structure
from cfsm_sklearn._network.trainer import Setup, Trainer
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.stage import Solver, Stage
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


def advance(model: AnyNetwork, call: Call, trains: bool = True) -> tuple[AnyNetwork, Report]:
    """Unless it ``trains``, the stage only suits the network to the classes and parameters."""
    estimator, problem, stage, _ = call
    device, is_new = start.device_of(estimator), model.serving is None
    # Apart from the solver's generator, so that it draws the rows that the linear path would.
    rng = np.random.default_rng([stage.seed, stage.number, 1])
    with _tensors.seeded(int(rng.integers(2**62)), device):
        if is_new:
            criterion, family = Recipe.of(estimator, "criterion"), settings.family_of(estimator)
            model = replace(model, criterion=criterion, family=family)
            model = start.started(model, *start.first_rows(problem), stage.seed, device)
            settings.warn_of_criterion(model.serving.criterion_)
        model, head = _for_classes(settings.warned_of_scale(model, problem), problem)
        setup = settings.setup_of(model, estimator, problem, device)
        scrubs = trains and _scrubs(model, estimator.forget, setup.solver, stage)
        if scrubs:
            model = model.without_history()
        elif stage.removes:  # the average of a window goes on, and a removal ends it
            ends = stage.change and stage.change.withdrawn
            model = replace(model.without_average() if ends else model, remembers_removed=True)
        model, trainer = _with_trainer(model, head, setup, estimator, problem)
        objective = objective_of(model, trainer.step, problem, rng, bool(setup.callbacks))
        added, report = None if is_new or not stage.change else stage.change.added, Report()
        if model.has_nothing_to_learn:
            if scrubs:
                first = start.first_state(model, trainer.net, problem)
                first.reset_weights(trainer.net)
                first.reset_the_rest(trainer.net)
                model = replace(model, lightly_scrubbed=0.0, n_averaged=0)
            model = replace(model, anchor=None)
        elif trains:
            new_loss = objective.mean_loss(added) if added and added.size else None
            model, report = _trained(model, trainer, objective, call, scrubs)
            report = report._replace(new_loss=new_loss)
        if scrubs:  # a climb has put the removed rows' gradients in it
            trainer.net.optimizer_.state.clear()
        serving, momentum = trainer.snapshot()
    model = replace(model, serving=serving, momentum=momentum, spare=[trainer])
    return model.without_history() if scrubs else model, report


def objective_of(
    model: Network, step: Step, problem: Problem, rng: np.random.Generator, with_frozen: bool
) -> NetworkObjective:
    sums = problem.statistics, problem.class_weight, model.alpha
    output_of = model.output_numbers(problem.targets)
    return NetworkObjective(problem.rows, *sums, step, output_of, rng, with_frozen)


def scrubs_under(forget: str, solver: str) -> bool:
    return forget == "scrub" or forget == solver == "auto"


def owes_scrub(model: Network, refresh_fraction: float | None) -> bool:
    return bool(model.lightly_scrubbed) and scrub.is_due(model.lightly_scrubbed, refresh_fraction)


def _scrubs(model: Network, forget: str, solver: str, stage: Stage) -> bool:
    if stage.change is None or not scrubs_under(forget, solver):
        return False
    return stage.change.withdrawn is not None or owes_scrub(model, stage.settings.refresh_fraction)


def _for_classes(model: AnyNetwork, problem: Problem) -> tuple[AnyNetwork, Array | None]:
    """Give each class an output. If one of our heads must change, also the matrix that does it."""
    labels, codes, module = problem.targets, problem.active_codes(), model.serving.module_
    if not isinstance(labels, Labels):
        return replace(model, active=codes), None
    active, head = tuple(labels.by_code[code] for code in codes), None
    if model.resizes:
        outputs = active if model.is_linear else tuple(sorted(labels.code_of))
        old, new = model.outputs, outputs
    else:
        outputs = assigned(model.outputs, labels, can_grow=isinstance(module, SelfSizing))
        old, new = tuple(range(len(model.outputs))), tuple(range(len(outputs)))
    if old != new and isinstance(module, SelfSizing):
        head = mixing(old, new, module.head.out_features, model.is_linear)
        state = {k: v for k, v in model.momentum.state.items() if not k.startswith("head.")}
        momentum = model.momentum._replace(state=state)
        model = replace(model, momentum=momentum, offsets={}, anchor=None)
    if not set(active) <= set(model.active):  # the average knows nothing of a new class
        model = model.without_average()
    return replace(model, outputs=outputs, active=active), head


def _with_trainer(
    model: AnyNetwork, head: Array | None, setup: Setup, estimator: Any, problem: Problem
) -> tuple[AnyNetwork, Trainer]:
    """The spare one if it still suits. State that a new parameter outdates is dropped."""
    old, alpha = model.serving, settings.alpha_of(estimator, problem)
    trainer = model.spare.pop() if model.spare else None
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
    if trainer is None or head is not None or not trainer.setup.matches(setup):
        check_structure(old.module_, model.structure, only_shapes=True)
        module = _tensors.copy_module(old.module_).eval()
        if head is not None and isinstance(module, SelfSizing):
            module._mix_outputs(torch.from_numpy(head))
        criterion = criterion or _tensors.copy_module(old.criterion_)
        trainer = Trainer(old, module, criterion, setup, _tuning(model, setup), model.momentum)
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


def _tuning(model: Network, setup: Setup) -> Tuning:
    if setup.is_tuned and model.resizes:
        return tuning.of_ours(model.serving.module_, setup.batch_size)
    return model.tuning if setup.is_tuned and setup.lr is None else Tuning()


def _trained(
    model: AnyNetwork, trainer: Trainer, objective: NetworkObjective, call: Call, scrubs: bool
) -> tuple[AnyNetwork, Report]:
    net, setup, stage = trainer.net, trainer.setup, call.stage
    hooks = _equip(trainer, objective, call)
    if scrubs:  # its few steps would lose more to the decay than they could make up
        objective.decay = None
    for part in net.modules():
        part.train()
    if setup.is_tuned and not setup.callbacks and not scrubs:
        objective.average = Average(trainer.averaged(), model.offsets, model.n_averaged)
    if trainer.tuning.restarting and setup.lr is None and not scrubs:
        objective.pull_back = partial(_pull_back, model, trainer, call.problem)
    moved, anchor = False, None
    with hooks.watching_signals():
        # A partial call is one epoch. It begins here, so that a callback can freeze parameters
        # before the anchor is trusted. ``fit`` runs its own epochs.
        for _ in objective.epochs(1) if stage.change else [None]:
            if scrubs:
                model, moved = _scrubbed(model, trainer, objective, call)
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
    average = objective.average
    offsets, n_averaged = (average.finish(), average.n_steps) if average else ({}, SETTLED)
    for part in net.modules():
        part.eval()
    trainer.step.hooks = Hooks(net, None)  # which lets go of the rows
    model = replace(model, offsets=offsets, n_averaged=n_averaged, anchor=anchor)
    return replace(model, trainable=_trainable(trainer)), Report(objective.n_evals, moved)


def _equip(trainer: Trainer, objective: NetworkObjective, call: Call) -> Hooks:
    net, rows, numbers, dataset = trainer.net, objective.rows, objective.output_of, None
    if trainer.setup.callbacks:
        x, y, *_ = rows.take(evenly(range(rows.size), rows.max_take))
        dataset = Dataset(x, y if numbers is None else numbers[y], len(y))
    trainer.step.hooks, trainer.step.augment = Hooks(net, dataset), call.estimator.augment
    objective.on_progress, objective.default_epochs = call.progress, trainer.default_epochs
    objective.graphs = trainer.graphs_for(call.estimator.augment)
    objective.lr_factors = trainer.lr_factors
    if names := trainer.tuning.normalised:
        rate = tuning.decay_rate(trainer.tuning.lr or net.lr, rows.size, net.batch_size)
        named = net.learnable()
        objective.decay = Decay([named[name] for name in names if name in named], rate)
    return trainer.step.hooks


@torch.no_grad()
def _pull_back(model: Network, trainer: Trainer, problem: Problem, share: float) -> None:
    """Move the weights that began at random this share of the way back there."""
    if not model.first:
        first = start.first_state(model, trainer.net, problem).weights
        model.first.update({k: first[k] for k in trainer.tuning.restarting if k in first})
    for name, parameter in trainer.net.learnable().items():
        if name in model.first and parameter.requires_grad:
            model.first[name] = model.first[name].to(parameter)
            parameter.lerp_(model.first[name], share)


def _scrubbed(
    model: AnyNetwork, trainer: Trainer, objective: NetworkObjective, call: Call
) -> tuple[AnyNetwork, bool]:
    """Also whether the scrub was deep. Rows that came in the same call are trained on next."""
    stage, change = call.stage, call.stage.change
    assert change is not None
    removed, first = change.withdrawn, start.first_state(model, trainer.net, call.problem)
    share = model.lightly_scrubbed + scrub.removed_share(objective, removed)
    is_due = scrub.is_due(share, stage.settings.refresh_fraction)
    if removed is None or is_due or scrub.ends_a_class(objective, removed):
        is_set = stage.settings.lr is not None or callable(stage.settings.lr_schedule)
        has_default_steps = trainer.setup.is_tuned and not is_set
        scrub.deep(objective, stage, removed, first, has_default_steps, trainer.tuning.normalised)
        share, is_deep = 0.0, True
    else:
        scrub.quick(objective, stage, removed, first.weights, model.family)
        is_deep = False
    if change.added is not None and change.added.size:
        learn = replay.replay if model.solver == "auto" else paper.sgd
        learn(objective, None, None, replace(stage, change=change._replace(removed=None)))
    return replace(model, lightly_scrubbed=share), is_deep


def _trainable(trainer: Trainer) -> tuple[str, ...]:
    return tuple(name for name, p in trainer.net.learnable().items() if p.requires_grad)
