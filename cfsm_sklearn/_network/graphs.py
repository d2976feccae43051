"""Replay the training step as a CUDA graph, so that the GPU does not wait for Python.

A graph is bound to the addresses of its tensors. So the batches and step sizes of several steps are
sent together into fixed buffers, and the step itself moves a cursor through them. The host gathers
the next batches while the device works.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._network.capture import Recorder
from cfsm_sklearn._network.step import Inputs, Phase, Step
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules import MLP, Conv4, Linear, PreActResNet18, RandomCropFlip
from cfsm_sklearn.modules._vision import _PreActBlock

DEVICES = ("cuda",)
#: A capture costs about as much as this many plain steps, so a rarer kind of step gets none.
MIN_STEPS = 8
MAX_GRAPHS = 4
#: How far a replayed step may be from a plain one, as a share of its length. Kernels that add in
#: no fixed order make two plain steps differ too.
TOLERANCE = 0.05


def is_known_safe(module: nn.Module, criterion: nn.Module | None, augment: Any) -> bool:
    """A graph freezes Python's branches and random numbers, and these have none."""
    ours = (Linear, MLP, Conv4, PreActResNet18)
    layers = [*module.modules(), *(criterion.modules() if criterion is not None else ())]
    return (
        type(module) in ours
        and (augment is None or type(augment) is RandomCropFlip)
        and all(type(one) in (*ours, _PreActBlock) or _tensors.is_torchs_own(one) for one in layers)
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
    )


class Buffers:
    """The batches and step sizes of some steps. Each tensor's first axis is the step."""

    def __init__(self, step: Step, parts: Sequence[Array], length: int) -> None:
        self._net, device = step.net, step.net.device
        self._dtypes = [None, step.dtype, step.precise, torch.float32]
        self._tensors = [
            torch.zeros((length, *part.shape[1:]), dtype=part.dtype, device=device)
            for part in self._sent([part[:1] for part in parts])
        ]
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)
        #: The step size of each of the optimizer's groups.
        self.lrs = torch.zeros_like(self._tensors[-1][0])

    def fill(self, parts: Sequence[Array]) -> None:
        for tensor, part in zip(self._tensors, self._sent(parts), strict=True):
            tensor[: len(part)].copy_(part)
        self.cursor.zero_()

    def next(self) -> Inputs:
        x, target, weight, lrs = (part.index_select(0, self.cursor)[0] for part in self._tensors)
        self.lrs.copy_(lrs)
        self.cursor.add_(1)
        return Inputs(self._net.to_input(x), target, weight)

    def erase(self) -> None:
        torch._foreach_zero_(self._tensors)

    def _sent(self, parts: Sequence[Array]) -> list[Tensor]:
        pairs = zip(parts, self._dtypes, strict=True)
        return [_tensors.to_device(part, self._net.device, dtype) for part, dtype in pairs]


class Graphs:
    """One step's graphs, for each shape of batch and each set of the settings that they freeze."""

    def __init__(self, step: Step) -> None:
        self._step, self._recorder = step, Recorder(step.net.device)
        #: Each keeps its ``augment`` alive, since the key has only its id.
        self._graphs: dict[Hashable, tuple[Buffers, list[Phase], object]] = self._recorder.captured
        self._seen: Counter[Hashable] = Counter()
        self.has_failed = False

    def prepare(self, parts: Sequence[Array], length: int, corrected: bool) -> list[Phase] | None:
        """The phases that take the next of these steps each time they run. None to take plain ones.

        ``parts`` are the rows, targets, weights and step sizes of at most ``length`` steps. The
        optimizer must have its state already.
        """
        if self.has_failed:
            return None
        self._recorder.acquire()
        key = parts[0].shape[1:], parts[0].dtype, length, corrected, self._frozen()
        if key not in self._graphs:
            self._seen[key] += len(parts[0])
            if self._seen[key] < MIN_STEPS:
                return None
            self._seen.clear()
            if len(self._graphs) == MAX_GRAPHS:
                self._recorder.drop_all()
            buffers = Buffers(self._step, parts, length)
            buffers.fill(parts)
            try:
                replays = self._capture_and_check(buffers, corrected)
            except RuntimeError as error:
                self.has_failed = True
                warn(
                    f"The training step cannot be replayed as a CUDA graph, so it takes plain "
                    f"steps. cuda_graphs=False silences this. The reason: {error}"
                )
                return None
            self._graphs[key] = buffers, replays, self._step.augment
        buffers, replays, _ = self._graphs[key]
        buffers.fill(parts)
        return replays

    def release(self) -> None:
        """End a call, and leave none of its rows on the device."""
        self._recorder.release()
        for buffers, *_ in self._graphs.values():
            buffers.erase()

    def _capture_and_check(self, buffers: Buffers, corrected: bool) -> list[Phase]:
        """All the steps taken here start from one state, and are undone."""
        step = self._step
        phases, before = step.phases(buffers.next, corrected), self._frozen()

        def trial(phases: list[Phase]) -> list[Tensor]:
            with self._undone(buffers) as changes:
                step.run(phases, np.random.default_rng(0))
                if self._frozen() != before:
                    raise RuntimeError("the module changes its own attributes in a step.")
            return changes

        with _lrs_from(step.net.optimizer_, buffers.lrs):
            self._recorder.warm_up(lambda: trial(phases))
            with self._undone(buffers):
                replays = self._recorder.capture(phases, step.net.optimizer_)
            for replayed, plain in zip(trial(replays), trial(phases), strict=True):
                if not (replayed - plain).norm() <= TOLERANCE * plain.norm():
                    raise RuntimeError("a replayed step differed from a plain one.")
        return replays

    def _state(self) -> list[list[Tensor]]:
        """All that a step writes to: weights, buffers, and the optimizer's state."""
        step = self._step
        states = (one for state in step.net.optimizer_.state.values() for one in state.values())
        buffers = [buffer for part in step.net.modules() for buffer in part.buffers()]
        return [[*step.parameters], buffers, [one for one in states if isinstance(one, Tensor)]]

    def _frozen(self) -> Hashable:
        step = self._step
        tensors = [tensor for group in self._state() for tensor in group]
        tensors += [tensor for pair in step.anchor.values() for tensor in pair]
        tensors += [] if step.blank_scores is None else [step.blank_scores]
        addresses = tuple((tensor.data_ptr(), tensor.requires_grad) for tensor in tensors)
        attributes = tuple(tuple(own.items()) for _, own in self._attributes())
        return addresses, attributes, id(step.augment), step.mixed_precision

    def _attributes(self) -> list[tuple[nn.Module, dict[str, Any]]]:
        return [
            (layer, {k: v for k, v in vars(layer).items() if type(v) in _tensors.SCALARS})
            for part in self._step.net.modules()
            for layer in part.modules()
        ]

    @contextmanager
    def _undone(self, buffers: Buffers) -> Iterator[list[Tensor]]:
        """Gives a list, which afterwards has the change undone in each part of the state."""
        step, changes = self._step, list[Tensor]()
        groups, attributes = self._state(), self._attributes()
        tensors = [
            tensor for group in (*groups, [step.loss_sum, buffers.cursor]) for tensor in group
        ]
        values = [tensor.detach().clone() for tensor in tensors]
        before = [_flat(group) for group in groups if group]
        with _tensors.seeded(0, step.net.device), _tensors.buffers_kept(*step.net.modules()):
            try:
                yield changes
                changes += map(torch.sub, (_flat(group) for group in groups if group), before)
            finally:
                _tensors.assign(tensors, values)
                for layer, own in attributes:
                    vars(layer).update(own)


def _flat(tensors: list[Tensor]) -> Tensor:
    """Without counters, whose steps of 1 would hide the rest."""
    parts = [one.detach().flatten() for one in tensors if one.ndim and one.is_floating_point()]
    return torch.cat([*parts, tensors[0].new_zeros(1, dtype=torch.float32)]).nan_to_num()


@contextmanager
def _lrs_from(optimizer: torch.optim.Optimizer, lrs: Tensor) -> Iterator[None]:
    """With step sizes that are read from a tensor."""
    own = [group["lr"] for group in optimizer.param_groups]
    try:
        for group, lr in zip(optimizer.param_groups, lrs, strict=True):
            group["lr"] = lr
        yield
    finally:
        for group, lr in zip(optimizer.param_groups, own, strict=True):
            group["lr"] = lr
