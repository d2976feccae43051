"""One call on a network: copy the module, fit it to today's classes and parameters, train it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from skorch.dataset import Dataset
from skorch.history import History
from torch import nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.targets import Labels
from cfsm_sklearn._model import Problem, Report
from cfsm_sklearn._network import parts, replay, start
from cfsm_sklearn._network.hooks import Hooks, check_callbacks
from cfsm_sklearn._network.net import Net
from cfsm_sklearn._network.objective import NetworkObjective
from cfsm_sklearn._network.outputs import assigned, mixing
from cfsm_sklearn._network.parts import Recipe
from cfsm_sklearn._network.resident import mirror
from cfsm_sklearn._network.scrub import scrub
from cfsm_sklearn._network.scrubbing import ScrubObjective
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.objective import row_weights
from cfsm_sklearn._paper.schedules import safe_lr
from cfsm_sklearn._paper.stage import Solver, Stage
from cfsm_sklearn._rows import Batch
from cfsm_sklearn._rows.base import evenly
from cfsm_sklearn.modules._base import SelfSizing

if TYPE_CHECKING:
    from cfsm_sklearn._network.model import NetworkModel

#: "convex" is what "auto" means for the linear module with nothing else set.
SOLVERS: dict[str, Solver] = {
    "auto": replay.replay,
    "convex": replay.convex_csvrg,
    "csvrg-pl": paper.csvrg_pl,
    "sgd": paper.sgd,
}


def advance(
    model: NetworkModel,
    estimator: Any,
    problem: Problem,
    stage: Stage,
    progress: Callable[[int], Any] | None,
) -> tuple[NetworkModel, Report]:
    _check(model, estimator, stage)
    device = start.device_of(estimator)
    # Apart from the solver's generator, so that it draws the rows that the linear path would.
    rng = np.random.default_rng([stage.seed, stage.number, 1])
    with _tensors.seeded(int(rng.integers(2**62)), device), torch.enable_grad():
        if model.net is None:
            criterion = Recipe.of(estimator, "criterion")
            model = start.started(model, *start.first_rows(problem), criterion, stage.seed, device)
        module = _tensors.copy_module(model.net.module_).eval()
        model = _for_classes(model, module, problem)
        model = _for_parameters(model, module, estimator, problem, device)
        first = None
        if _scrubs(model, estimator, stage):
            model = replace(model, moments={}, moments_remember_removed=False, anchor=None)
            first = start.first_state(model, problem)
        elif stage.removes:
            model = replace(model, moments_remember_removed=True)
        if model.has_nothing_to_learn:
            module.load_state_dict(first or {}, strict=False)
            return replace(model, anchor=None), Report()
        return _trained(model, estimator, problem, stage, rng, progress, first)


def _scrubs(model: NetworkModel, estimator: Any, stage: Stage) -> bool:
    by_default = estimator.forget == "auto" and model.solver == "auto"
    unfits = stage.change is not None and stage.change.added is None
    return unfits and (by_default or estimator.forget == "scrub")


def _check(model: NetworkModel, estimator: Any, stage: Stage) -> None:
    model.recipe.check_unchanged(parts.module_recipe(estimator))
    check_callbacks(estimator.callbacks or [])
    added = stage.change and stage.change.added
    if added and model.layout and model.layout.pixels == "bytes" and added.x.dtype != np.uint8:
        raise ValueError(f"The images held are uint8, and these are {added.x.dtype}.")


def _for_classes(model: NetworkModel, module: nn.Module, problem: Problem) -> NetworkModel:
    """Give each class an output, changing the head of ``module`` if it is one of ours."""
    labels, codes = problem.targets, problem.active_codes()
    if not isinstance(labels, Labels):
        return replace(model, active=codes)
    active = tuple(labels.by_code[code] for code in codes)
    if model.resizes:
        outputs = active if model.is_linear else tuple(sorted(labels.code_of))
        old, new = model.outputs, outputs
    else:
        outputs = assigned(model.outputs, labels, can_grow=isinstance(module, SelfSizing))
        old, new = tuple(range(len(model.outputs))), tuple(range(len(outputs)))
    if old != new and isinstance(module, SelfSizing):
        lines = mixing(old, new, module.head.out_features, model.is_linear)
        module._mix_outputs(torch.from_numpy(lines))
        moments = {k: v for k, v in model.moments.items() if not k.startswith("head.")}
        model = replace(model, moments=moments, anchor=None)
    return replace(model, outputs=outputs, active=active)


def _for_parameters(
    model: NetworkModel, module: nn.Module, estimator: Any, problem: Problem, device: torch.device
) -> NetworkModel:
    """With a net to train around ``module``. State that a new parameter outdates is dropped."""
    criterion, optimizer = Recipe.of(estimator, "criterion"), Recipe.of(estimator, "optimizer")
    solver, lr, alpha = estimator.solver, estimator.lr, float(estimator.alpha)
    batch_size = estimator.batch_size or paper.BATCH_SIZE
    if model.is_linear and optimizer.maker is None and "lr" not in optimizer.arguments:
        if solver == "auto" and not (
            estimator.callbacks or estimator.augment or optimizer.arguments
        ):
            solver = "convex"
        if solver != "auto" and lr is None and model.active:
            smoothness = 2 if criterion.maker else {1: 1, 2: 0.25}.get(len(model.active), 0.5)
            lr = _linear_lr(module, problem, smoothness, batch_size, alpha)
    if solver == "auto" and optimizer == (None, {}) and model.resizes:
        assert isinstance(module, SelfSizing)
        size = estimator.batch_size or replay.BATCH_SIZE
        optimizer = parts.tuned_adam(module, lr, size, problem.rows.size)
    arguments = parts.optimizer_arguments(optimizer, module, solver == "auto", lr)

    old, anchor = model.net, model.anchor
    if (
        anchor
        and (model.alpha, model.solver) == (alpha, solver)
        and model.criterion.matches(criterion)
    ):
        anchor = anchor._replace(point=anchor.point.to(device), gradient=anchor.gradient.to(device))
    else:
        anchor = None
    # As in skorch, callbacks are initialised once, and not again at each call.
    callbacks = list(estimator.callbacks or ())
    same = list(map(id, callbacks)) == list(map(id, old.callbacks or ()))
    model = replace(model, criterion=criterion).around(
        module,
        device,
        batch_size=max(batch_size, 2),
        callbacks=[] if same else callbacks,
        **arguments,
    )
    if same:
        model.net.callbacks, model.net.callbacks_ = callbacks, old.callbacks_
    model.net.history = History(dict(epoch) for epoch in old.history)
    # What an optimizer keeps depends on its options, though not on its step size.
    options = {k: v for k, v in model.net.optimizer_.defaults.items() if k != "lr"}
    name = f"{type(model.net.optimizer_).__name__}({options})"
    return replace(
        model,
        alpha=alpha,
        solver=solver,
        optimizer=name,
        moments=model.moments if name == model.optimizer else {},
        anchor=anchor,
        resident=mirror(problem.rows, device, model.resident),
    )


def _trained(
    model: NetworkModel,
    estimator: Any,
    problem: Problem,
    stage: Stage,
    rng: np.random.Generator,
    progress: Callable[[int], Any] | None,
    first: dict[str, torch.Tensor] | None,
) -> tuple[NetworkModel, Report]:
    """Given the module's ``first`` state, the stage is a scrub."""
    net, module, dataset = model.net, model.net.module_.train(), None
    if estimator.callbacks:
        rows, numbers = problem.rows, model.output_numbers(problem.targets)
        x, y, *_ = rows.take(evenly(range(rows.size), rows.max_take))
        dataset = Dataset(x, y if numbers is None else numbers[y], len(y))
    hooks = Hooks(net, dataset)
    _load_moments(net, model.moments)
    half = model.classifies and isinstance(module, SelfSizing) and module._mixed_precision
    half = half and net.device.type == "cuda" and torch.cuda.is_bf16_supported(False)
    objective = model.objective(
        problem,
        rng,
        NetworkObjective if first is None else partial(ScrubObjective, first=first),
        hooks=hooks,
        augment=estimator.augment,
        resident=model.resident,
        mixed_precision=half,
    )
    objective.on_progress, objective.default_epochs = progress, parts.hint(module, "_epochs")
    hooks.train_hook("on_train_begin")
    moved, anchor = False, None
    # A partial call is one epoch. It begins here, so that a callback can freeze parameters before
    # the anchor is trusted. ``fit`` runs its own epochs.
    for _ in objective.epochs(1) if stage.change else [None]:
        anchor = model.anchor if model.trainable == parts.trainable(module) else None
        if anchor and len(anchor.point) != len(objective.current):
            anchor = None
        solver = SOLVERS[model.solver] if first is None else scrub
        outcome = solver(objective, objective.current, anchor, stage)
        moved, anchor = outcome.anchor_moved, outcome.state
    objective.check_finite()
    hooks.train_hook("on_train_end")
    module.eval().zero_grad()
    state = net.optimizer_.state
    if first is not None:
        state.clear()  # the climb has put the removed rows' gradients in it
    moments = {name: state[p] for name, p in module.named_parameters() if p in state}
    model = replace(model, moments=moments, anchor=anchor, trainable=parts.trainable(module))
    return model, Report(objective.n_evals, moved)


def _load_moments(net: Net, moments: dict[str, dict[str, Any]]) -> None:
    """Through ``load_state_dict``, which knows on what device each part of the state belongs."""
    optimizer = net.optimizer_
    names = {p: name for name, p in net.module_.named_parameters()}
    ordered = (names.get(p) for group in optimizer.param_groups for p in group["params"])
    state = {number: moments[name] for number, name in enumerate(ordered) if name in moments}
    if state:
        optimizer.load_state_dict({**optimizer.state_dict(), "state": copy.deepcopy(state)})


def _linear_lr(
    module: Any, problem: Problem, smoothness: float, batch_size: int, alpha: float
) -> float:
    """The step size that the tuned linear path would choose."""
    width, bias, class_weight = module.head.in_features, module.bias, problem.class_weight

    def block(rows: Batch) -> tuple[float, float, float]:
        scale = 255**2 if rows.x.dtype == np.uint8 and rows.x.ndim > 2 else 1
        x = rows.x.reshape(rows.size, width).astype(np.float64)
        weight = row_weights(rows, class_weight)
        norms = ((x * x).sum(axis=1) / scale + bias) * weight
        return norms.sum(), norms.max(), weight.sum()

    def merge(a: Any, b: Any) -> tuple[float, float, float]:
        return a[0] + b[0], max(a[1], b[1]), a[2] + b[2]

    total, peak, weight = problem.rows.reduce(lambda part: part.sweep(block, merge), merge)
    return safe_lr(total, peak, smoothness / weight, problem.rows.size / batch_size, alpha)
