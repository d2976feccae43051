"""A network before any training: its device, and its first weights."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.targets import Labels
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._model import Problem
from cfsm_sklearn._network import parts
from cfsm_sklearn._network.net import Net, ending_of
from cfsm_sklearn._network.parts import Recipe
from cfsm_sklearn._typing import Array, Table
from cfsm_sklearn.modules import Linear
from cfsm_sklearn.modules._base import SelfSizing

if TYPE_CHECKING:
    from cfsm_sklearn._network.model import NetworkModel


def device_of(estimator: Any) -> torch.device:
    device, continuing = estimator.device, estimator.__sklearn_is_fitted__()
    if continuing and str(device).startswith("cuda") and not torch.cuda.is_available():
        message = f"device is {device!r}, but there is no CUDA here: using the CPU."
        warn(message)
        return torch.device("cpu")
    return _tensors.resolve_device(device)


def first_rows(problem: Problem) -> tuple[Table, Array | None]:
    """A few rows to build a module for, and a regressor's mean targets."""
    x, statistics = problem.rows.take(np.arange(min(problem.rows.size, 4))).x, problem.statistics
    if isinstance(problem.targets, Labels):
        return x, None
    return x, statistics.target_mean if statistics.weight[0] else np.zeros_like(statistics.shift)


def started(
    model: NetworkModel,
    x: Table,
    target_mean: Array | None,
    criterion: Recipe,
    seed: int,
    device: torch.device,
) -> NetworkModel:
    """With a new module, tried on ``x``. ``target_mean`` is None for a classifier."""
    classify, cpu = target_mean is None, torch.device("cpu")
    n_targets = 0 if target_mean is None else len(target_mean)
    with _tensors.seeded(seed, cpu):
        module = parts.make_module(model.recipe)
        resizes = isinstance(module, SelfSizing) and module._blueprint is None
        if isinstance(module, SelfSizing) and resizes:
            module._start(_tensors.to_input(model.as_given(x), cpu, None), n_targets or 1)
            if n_targets and not isinstance(module, Linear):
                module.head.bias.data[:] = torch.from_numpy(target_mean)
        if not parts.trainable(module):
            raise ValueError("The module has no parameter to train.")
        _tensors.check_batch_independent(module)
        net = parts.make_net(module.eval(), classify, device, criterion)
        net.records_ = model.layout and model.layout.records
        output = _tried(net, net.to_input(x))
    width = output.shape[1]
    if not classify and width != n_targets:
        raise ValueError(f"The module has {width} outputs, but y has {n_targets} targets a row.")
    if classify:
        net.ending_ = ending_of(output)
    outputs = () if resizes or not classify else (None,) * max(width, 2)
    return replace(model, net=net, seed=seed, resizes=resizes, outputs=outputs)


def first_state(model: NetworkModel, problem: Problem) -> dict[str, torch.Tensor]:
    """The state that retraining would start from, in the shapes that the module has now."""
    now, cpu = model.net.module_.state_dict(), torch.device("cpu")
    try:
        fresh = started(model.restarted(), *first_rows(problem), model.criterion, model.seed, cpu)
    except OSError as error:  # a saved text model works without its files, and so must a deletion
        message = f"The first weights cannot be loaded, so this scrub forgets less: {error}"
        warn(message)
        return {}
    # A head that has changed its outputs since counts as having begun with zeros.
    return {
        name: value if value.shape == now[name].shape else torch.zeros_like(now[name])
        for name, value in fresh.net.module_.state_dict().items()
        if isinstance(value, torch.Tensor)
    }


def _tried(net: Net, x: Any) -> torch.Tensor:
    try:
        return net.output(x)
    except RuntimeError as error:
        if isinstance(x, torch.Tensor):
            hint = "" if x.is_floating_point() else " Integers are passed on unchanged."
            error.add_note(f"The module was given {x.dtype} of shape {tuple(x.shape)}.{hint}")
        raise
