"""The net that is trained, with its optimizer and CUDA graphs. It lasts from call to call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from skorch.history import History
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._family import Family
from cfsm_sklearn._network import graphs, parts
from cfsm_sklearn._network.net import ClassifierNet, Net, copy_state
from cfsm_sklearn._network.parts import Recipe, Tuning
from cfsm_sklearn._network.step import Step
from cfsm_sklearn.modules._base import SelfSizing

#: Options that choose an optimizer's kernel or step size, on which its state does not depend.
_INCIDENTAL = ("lr", "params", "foreach", "fused", "capturable")


class Momentum(NamedTuple):
    """All that an optimizer has kept."""

    #: Its class and options.
    optimizer: str
    #: By parameter name.
    state: dict[str, dict[str, Any]]
    #: For each group of parameters, the entries that training has changed.
    groups: list[dict[str, Any]]


class Setup(NamedTuple):
    """The parameters that a trainer is built for."""

    device: torch.device
    criterion: Recipe
    family: Family
    optimizer: Recipe
    solver: str
    lr: float | None
    batch_size: int
    callbacks: tuple[Any, ...]
    cuda_graphs: bool | str

    def matches(self, other: Setup) -> bool:
        return parts.is_same(self, other)

    @property
    def is_tuned(self) -> bool:
        """Whether the choice of optimizer is left to ``solver="auto"``."""
        return self.solver == "auto" and self.optimizer == (None, {})


class Trainer:
    def __init__(
        self,
        old: Net,
        module: nn.Module,
        criterion: nn.Module,
        setup: Setup,
        tuning: Tuning,
        momentum: Momentum,
    ) -> None:
        """It trains ``module`` and ``criterion`` themselves, and goes on with ``old``'s history."""
        self.setup, self.tuning, device = setup, tuning, setup.device
        #: Whether the user has been handed the last snapshot, and so may have edited it.
        self.is_exposed = False
        self.default_epochs: int = parts.hint(module, "_epochs")
        ours = isinstance(module, SelfSizing)
        if device.type == "cuda" and ours:
            module.to(memory_format=torch.channels_last)
        may_replay = device.type in graphs.DEVICES and setup.cuda_graphs and not setup.callbacks
        arguments = parts.optimizer_arguments(
            setup.optimizer,
            nn.ModuleList([module, criterion]),
            adaptive=setup.solver == "auto",
            lr=setup.lr or tuning.lr,
            for_graphs=bool(may_replay),
        )
        # As in skorch, callbacks are initialised once, and not again at each call.
        callbacks = list(setup.callbacks)
        same = list(map(id, callbacks)) == list(map(id, old.callbacks or ()))
        classify = isinstance(old, ClassifierNet)
        self.net = net = parts.make_net(
            module, classify, device, criterion, callbacks=[] if same else callbacks, **arguments
        )
        if same:
            net.callbacks, net.callbacks_ = callbacks, old.callbacks_
        net.records_, net.ending_, net.history = old.records_, old.ending_, History(old.history)
        net.batch_size = setup.batch_size
        _regroup(net, tuning.lr_factors)
        optimizer = net.optimizer_
        self._groups = [_options(group) for group in optimizer.param_groups]
        self._name = f"{type(optimizer).__name__}({_options(optimizer.defaults)})"
        if momentum.optimizer == self._name:
            self._load(momentum)
        #: Each group's step size, over the solver's.
        self.lr_factors = [group["lr"] / net.lr for group in optimizer.param_groups]
        self.step = Step(net)
        halves = ours and classify and module._mixed_precision and device.type == "cuda"
        self.step.mixed_precision = bool(halves and torch.cuda.is_bf16_supported(False))
        is_fused = optimizer.defaults.get("fused")
        # A graph would freeze alpha, and a callback expects the penalty in the gradient.
        is_plain = device.type not in graphs.DEVICES and not callbacks
        self.step.fuses_penalty = bool(is_plain and is_fused and setup.is_tuned)
        self._graphs = graphs.Graphs(self.step) if may_replay and is_fused else None
        if is_fused and isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["momentum"]:
            for parameter in self.step.parameters:  # its kernel takes all the buffers, or none
                own = optimizer.state[parameter]
                own.setdefault("momentum_buffer", torch.zeros_like(parameter))

    def graphs_for(self, augment: Any) -> graphs.Graphs | None:
        if self._graphs is None or self.setup.cuda_graphs != "auto":
            return self._graphs
        criterion = self.net.criterion_ if self.setup.criterion.maker else None
        return self._graphs if graphs.is_known_safe(self.net.module_, criterion, augment) else None

    def averaged(self) -> dict[str, Tensor]:
        """The weights that are being trained, and the running statistics that go with them."""
        named: dict[str, Tensor] = {
            k: p for k, p in self.net.learnable().items() if p.requires_grad
        }
        counting = {
            layer for layer in _tensors.list_counting_norms(self.net.module_) if layer.training
        }
        for path, layer in self.net.module_.named_modules() if counting else ():
            if layer in counting:
                named |= {f"{path}.{k}": getattr(layer, k) for k in ("running_mean", "running_var")}
        return named

    def has_state_of(self, net: Net) -> bool:
        """Tell whether the last snapshot, ``net``, is still as it was made."""
        return not self.is_exposed or _are_alike(self.net.modules(), net.modules(), set())

    def snapshot(self) -> tuple[Net, Momentum]:
        """The net to predict with and the optimizer's state, which no later call changes."""
        self.step.release()
        self.is_exposed = False
        if self._graphs is not None:
            self._graphs.release()
        net = self.net.snapshot()
        states = net.optimizer_.state
        state = {name: states[p] for name, p in net.learnable().items() if p in states}
        groups = [
            {k: v for k, v in _options(now).items() if not parts.is_same(v, first.get(k, self))}
            for now, first in zip(net.optimizer_.param_groups, self._groups, strict=False)
        ]
        return net, Momentum(self._name, state, list(map(copy_state, groups)))

    def _load(self, momentum: Momentum) -> None:
        """Through ``load_state_dict``, which knows the device for each part of the state."""
        optimizer = self.net.optimizer_
        names = {p: name for name, p in self.net.learnable().items()}
        ordered = [p for group in optimizer.param_groups for p in group["params"]]
        # Some optimizers, such as Adagrad, make their state at once. A new head keeps that.
        fresh = optimizer.state_dict()
        for number, name in enumerate(map(names.get, ordered)):
            if name in momentum.state:
                fresh["state"][number] = copy_state(momentum.state[name])
        if len(momentum.groups) == len(fresh["param_groups"]):
            for group, changed in zip(fresh["param_groups"], momentum.groups, strict=True):
                group |= changed
        optimizer.load_state_dict(fresh)
        for parameter, state in optimizer.state.items():
            for key, value in state.items():  # a fused kernel assumes the parameter's layout
                if isinstance(value, Tensor) and value.ndim > 1 and value.shape == parameter.shape:
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _are_alike(ours: Any, theirs: Any, seen: set[int]) -> bool:
    """Compare parts of two modules. An object of an unknown kind is only like itself."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, Tensor):
        forms = [(t.dtype, t.device, t.layout, t.requires_grad) for t in (ours, theirs)]
        return forms[0] == forms[1] and torch.equal(ours.to_dense(), theirs.to_dense())
    if isinstance(ours, nn.Module):
        is_new = id(ours) not in seen
        seen.add(id(ours))
        return not is_new or _are_alike(vars(ours), vars(theirs), seen)
    if isinstance(ours, dict):
        return _are_alike(list(ours.items()), list(theirs.items()), seen)
    if isinstance(ours, list | tuple):
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(_are_alike(*pair, seen) for pair in pairs)
    return ours is theirs or (isinstance(ours, (*_tensors.SCALARS, set)) and ours == theirs)


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _INCIDENTAL}


def _regroup(net: Net, factors: Mapping[str, float]) -> None:
    """One group of parameters for each step size."""
    if factors:
        by_factor: dict[float, list[nn.Parameter]] = {}
        for name, parameter in net.learnable().items():
            by_factor.setdefault(factors.get(name, 1.0), []).append(parameter)
        (group,) = net.optimizer_.param_groups
        net.optimizer_.param_groups = [
            {**group, "params": parameters, "lr": factor * net.lr}
            for factor, parameters in by_factor.items()
        ]
