"""A network before any training: its device, its first weights, and what its output stands for."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.targets import Values
from cfsm_sklearn._family import MULTILABEL
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._model import Problem
from cfsm_sklearn._network import parts, tuning
from cfsm_sklearn._network.first import First, is_unbuilt
from cfsm_sklearn._network.late_state import find_constants, find_unborn, loose_tensors
from cfsm_sklearn._network.losses import apply_link
from cfsm_sklearn._network.net import Net, learnable
from cfsm_sklearn._network.state import AnyNetwork, Network
from cfsm_sklearn._network.structure import structure_of
from cfsm_sklearn._typing import Array, Table
from cfsm_sklearn.modules._base import SelfSizing

_CPU = torch.device("cpu")
#: The sizes of the noise, added to every weight, under which a probability must stay one.
_SHAKES = (0.1, 1, 10)


def device_of(estimator: Any) -> torch.device:
    device, continuing = estimator.device, estimator.__sklearn_is_fitted__()
    if continuing and str(device).startswith("cuda") and not torch.cuda.is_available():
        warn(f"device is {device!r}, but there is no CUDA here: using the CPU.")
        return _CPU
    return _tensors.resolve_device(device)


def first_rows(problem: Problem) -> tuple[Table, Array | None]:
    """A few rows to build a module for, and a regressor's mean targets."""
    x, statistics = problem.rows.take(np.arange(min(problem.rows.size, 4))).x, problem.statistics
    if not isinstance(problem.targets, Values):
        return x, None
    return x, statistics.target_mean if statistics.weight[0] else np.zeros_like(statistics.shift)


def start_model(
    model: AnyNetwork, x: Table, target_mean: Array | None, seed: int, device: torch.device
) -> AnyNetwork:
    """With a new module, tried on ``x``. ``target_mean`` is None for a classifier."""
    classify = target_mean is None
    with _tensors.seeded(seed, device):
        module, criterion, resizes = _built(model, x, target_mean)
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise ValueError("The module has no parameter to train.")
        _tensors.check_batch_independent(module)
        _undo_later_changes(model, module, seed)
        first = _record(First(), module, criterion)
        loose = tuple(loose_tensors(module))
        unborn = find_unborn(module)
        net = parts.make_net(_tensors.set_mode(module), classify, device, criterion)
        net.records_ = model.layout and model.layout.records
        output = _try_module(net, x)
        _check_own_parameters(net, output)
        run_twin = partial(_run_twin, model, x, target_mean, seed, device)
        constants, twin = find_constants(net, x, loose, run_twin)
        if twin is not None and constants:  # which a scrub must keep, and not have drawn again
            made = First().add_layers(twin).layers
            paths = {name.rpartition(".")[0] for name in constants}
            first = replace(first, layers=first.layers | {path: made[path] for path in paths})
            loose += tuple(constants)
        first = _record(first, *net.modules())  # and now the lazy layers
        if classify:
            net.ending_ = _identify_ending(net, x)
        if not isinstance(module, SelfSizing):
            found = tuning.of_users(module, lambda: net.output(net.to_input(x)))
            model = replace(model, tuning=found)
    width = output.shape[1]
    if target_mean is not None and width != len(target_mean):
        raise ValueError(
            f"The module has {width} outputs, but y has {len(target_mean)} targets a row."
        )
    if model.family == MULTILABEL and not resizes and (width < 2 or net.ending_ == "softmax"):
        raise ValueError(
            "A multi-label y needs a logit or a sigmoid for each label, and the module ends in "
            f"{'one output' if width < 2 else 'a softmax'}."
        )
    outputs = () if resizes or not classify else (None,) * max(width, 2)
    fixed: dict[str, Any] = {"resizes": resizes, "outputs": outputs, "loose_tensors": loose}
    fixed |= {"structure": structure_of(module) | unborn(), "first": first}
    return replace(model, serving=net, seed=seed, n_averaged=0, spare=[], **fixed)


def recover_first(model: AnyNetwork, now: Net, problem: Problem) -> AnyNetwork:
    """Formats 1 and 2 lack the first weights, so build the module again to get them."""
    if model.first is not None:
        return model
    x, target_mean = first_rows(problem)
    try:
        with _tensors.seeded(model.seed, _CPU):
            module, criterion, _ = _built(model, x, target_mean)
            if any(map(is_unbuilt, module.modules())):
                net = parts.make_net(_tensors.set_mode(module), model.classifies, _CPU, criterion)
                net.records_ = now.records_
                net.output(net.to_input(x))
    except OSError as error:
        raise ValueError(
            "The rows cannot be forgotten, so nothing was changed. This model was saved without "
            f"its first weights, and they cannot be loaded: {error} Put those files back, or set "
            "forget='descend' to erase the rows and leave what the weights learnt from them."
        ) from error
    if target_mean is not None and model.resizes and not model.is_linear:
        module.get_parameter("head.bias").data[:] = torch.tensor(
            apply_link(target_mean, model.family)
        )
    first = _record(First(), module, criterion)
    # A head that has changed its outputs since counts as having begun with zeros.
    resized = {
        name: torch.zeros_like(like)
        for name, like in now.learnable().items()
        if name in first.weights and first.weights[name].shape != like.shape
    }
    return replace(model, first=replace(first, weights=first.weights | resized))


def _run_twin(
    model: Network, x: Table, mean: Array | None, seed: int, device: torch.device, blank: Any
) -> nn.Module:
    """Build the module as ``start_model`` does, and call it once on ``blank``."""
    with _tensors.seeded(seed, device):
        module, criterion, _ = _built(model, x, mean)
        _undo_later_changes(model, module, seed)
        parts.make_net(_tensors.set_mode(module), mean is None, device, criterion).output(blank)
    return module


def _record(first: First, module: nn.Module, criterion: nn.Module) -> First:
    module.train()
    first = first.add_weights(learnable(module, criterion)).add_layers(module)
    module.eval()
    return first


def _undo_later_changes(model: Network, module: nn.Module, seed: int) -> None:
    """Retraining starts where training did, though the instance or files may have changed since.

    Users save trained weights over them, and those have seen the removed rows.
    """
    is_given = isinstance(model.recipe.maker, nn.Module)
    is_random = isinstance(module, SelfSizing) and not parts.takes_text(model.recipe)
    if model.first is not None and (is_given or (seed == model.seed and not is_random)):
        module.train()
        model.first.reset_weights(dict(module.named_parameters()))
        model.first.reset_layers(module, _CPU)


def _built(model: Network, x: Table, mean: Array | None) -> tuple[nn.Module, nn.Module, bool]:
    """The module, its criterion, and whether the module was sized for these rows."""
    module = parts.make_module(model.recipe)
    resizes = isinstance(module, SelfSizing) and module._blueprint is None
    if isinstance(module, SelfSizing) and resizes:
        n_outputs = 1 if mean is None else len(mean)
        module._start(_tensors.to_input(model.as_given(x), _CPU, None), n_outputs)
    return module, parts.make_criterion(model.criterion, mean is None, model.family), resizes


def _try_module(net: Net, rows: Table) -> Tensor:
    x = net.to_input(rows)
    try:
        return net.output(x)
    except (RuntimeError, AttributeError, TypeError) as error:
        loose = loose_tensors(net.module_).items()
        if strays := [k.lstrip(".") for k, v in loose if v.device.type != net.device.type]:
            raise ValueError(
                f"The module's tensor {strays[0]!r} is neither a parameter nor a buffer, so it "
                f"was not moved to {net.device}. Use register_buffer for it, or set device='cpu'."
            ) from error
        if isinstance(x, list):
            error.add_note("The module was given a list of strings. An embedding needs integers.")
        elif isinstance(x, Tensor):
            hint = "For an embedding, pass only integers, or a dict of arrays."
            if x.ndim > 2:
                hint = "Conv2d takes images as (n, C, H, W): X[:, None] gives grey ones a channel."
            hint = hint if x.is_floating_point() else "Integers stay integers."
            error.add_note(f"The module was given {x.dtype} of shape {tuple(x.shape)}. {hint}")
        raise


def _check_own_parameters(net: Net, output: Tensor) -> None:
    """A copy of a module shares its functions, and so whatever they refer to."""
    own, queue, seen = set(net.module_.parameters()), [output.grad_fn], set()
    while queue:
        if (node := queue.pop()) is None or node in seen:
            continue
        seen.add(node)
        queue += [later for later, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and leaf not in own:
            raise ValueError(
                "The module's output depends on a parameter that is not one of its own, which "
                "would never be trained. Keep layers in attributes or an nn.ModuleList, and call "
                "them from methods: a lambda goes on using the module that it was made in."
            )


@torch.no_grad()
def shake_outputs(net: Net, rows: Table, size: float) -> Tensor:
    """Return the finite outputs under a few draws of noise of this size, added to every weight."""
    if not size:
        values = net.output(net.to_input(rows))
        return values[values.isfinite().all(dim=1)]
    weights, outputs = [p for p in net.module_.parameters() if p.is_floating_point()], []
    own = [p.clone() for p in weights]
    for _ in range(2):
        noise = [size * torch.randn(p.shape).to(p) for p in weights]
        for sign in (1, -1):
            _tensors.assign(weights, torch._foreach_add(own, noise, alpha=sign))
            outputs.append(shake_outputs(net, rows, 0))
    _tensors.assign(weights, own)
    return torch.cat(outputs)


def _identify_ending(net: Net, rows: Table) -> str:
    """Whether a classifier's output is "logits", "softmax" or "sigmoid".

    Probabilities stay between 0 and 1 whatever the weights are, and logits soon leave that range.
    Log-probabilities serve as logits.
    """

    def is_bounded(values: Tensor) -> bool:
        return bool(((values >= 0) & (values <= 1)).all())

    module = net.module_
    if isinstance(module, SelfSizing) and type(module).forward is SelfSizing.forward:
        return "logits"
    values = shake_outputs(net, rows, 0)
    for size in _SHAKES:
        if is_bounded(values):
            values = torch.cat([values, shake_outputs(net, rows, size)])
    # A gate that opens in training, such as a warm-up, gives zeros whatever the weights are.
    if not is_bounded(values) or not values.any():
        return "logits"
    sums_to_one = values.shape[1] > 1 and bool(((values.sum(dim=1) - 1).abs() < 0.02).all())
    return "softmax" if sums_to_one else "sigmoid"
