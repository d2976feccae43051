"""One training step, as operations on tensors alone, so that a CUDA graph can hold it.

Without callbacks it reads nothing back from the device. What differs from step to step comes in
its ``Inputs``, and what differs from call to call is in tensors that keep their addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._network.hooks import Hooks
from cfsm_sklearn._network.losses import row_losses
from cfsm_sklearn._network.net import CRITERION, Groups, Net

Phase = Callable[[], None]


class Inputs(NamedTuple):
    x: Any
    #: Output numbers, or a regressor's targets.
    target: Tensor
    #: The step descends ``weight @ losses``.
    weight: Tensor


class Step:
    def __init__(self, net: Net) -> None:
        self.net, self.hooks = net, Hooks(net, None)
        named = net.learnable()
        self.parameters = list(named.values())
        #: Biases, a normalisation's scales and a criterion's parameters have no penalty.
        self.penalised = [p for k, p in named.items() if p.ndim > 1 and not k.startswith(CRITERION)]
        self.dtype = _tensors.float_dtype(net.module_)
        self.precise = torch.promote_types(self.dtype, torch.float32)
        self.alpha, self.loss_sum = torch.zeros(2, dtype=self.precise, device=net.device)
        self.augment: Callable[[Any], Any] | None = None
        self.mixed_precision = False
        #: Whether Adam's own weight decay adds the penalty, which saves a pass over the weights.
        self.fuses_penalty = False
        self._unpenalised = list(set(self.parameters).difference(self.penalised))
        #: If set, a row of negative weight counts only up to the mean loss of these scores.
        self.blank_scores: Tensor | None = None
        #: For corrected steps, by parameter: the anchor, and the mean loss's gradient there.
        self.anchor: dict[nn.Parameter, tuple[Tensor, Tensor]] = {}
        self.has_run = False
        self._inputs: Inputs | None = None

    def phases(self, source: Callable[[], Inputs], corrected: bool) -> list[Phase]:
        """The step on the batch that ``source`` gives, for ``run``."""

        def load() -> None:
            self._inputs = inputs = self.augmented(source())
            self.clear_gradients()
            if self.hooks.active:
                self.hooks.batch_begin(self.shown(inputs))

        def plain() -> None:
            load()
            self._descend(corrected=False)

        return [load, self._at_anchor, lambda: self._descend(True)] if corrected else [plain]

    def run(self, phases: Sequence[Phase], rng: np.random.Generator) -> None:
        """Both gradients of a corrected step start from one seed, to share their dropout masks."""
        phases[0]()
        if len(phases) > 1:
            seed = int(rng.integers(2**62))
            for phase in phases[1:]:
                _tensors.reseed(seed, self.net.device)
                phase()

    def set_anchor(self, parts: dict[nn.Parameter, tuple[Tensor, Tensor]]) -> None:
        if parts.keys() != self.anchor.keys():
            self.anchor = {p: (torch.empty_like(p), torch.empty_like(p)) for p in parts}
        for parameter, pair in parts.items():
            _tensors.assign(self.anchor[parameter], pair)

    def augmented(self, inputs: Inputs) -> Inputs:
        if self.augment is None:
            return inputs
        if isinstance(x := inputs.x, Groups):
            return inputs._replace(x=x._replace(parts=list(map(self.augment, x.parts))))
        return inputs._replace(x=self.augment(x))

    def losses(self, scores: Tensor, target: Tensor) -> Tensor:
        """Return each row's loss as it is trained on, which is free of the targets' units."""
        factor = self.net.module_._buffers.get("target_loss_factor")
        return row_losses(self.net.criterion_, scores, target, factor)

    def backward(self, inputs: Inputs, mixed: bool = False) -> tuple[Tensor, Tensor]:
        """Add to the parameters' gradients. Returns the weighted sum of the losses, and scores."""
        if mixed:
            with torch.autocast(self.net.device.type, torch.bfloat16, cache_enabled=False):
                scores = self.net.infer(inputs.x).to(self.dtype)
        else:
            scores = self.net.infer(inputs.x)
        losses = self.losses(scores, inputs.target)
        if self.blank_scores is not None:
            blank = self.blank_scores.expand_as(scores)
            ceiling = self.losses(blank, inputs.target).detach().mean()
            losses = torch.where(inputs.weight < 0, losses.clamp(max=ceiling), losses)
        # The weights are the gradient of the sum, which therefore needs no node of its own.
        weight = inputs.weight.to(losses.dtype)
        if losses.requires_grad:  # a callback may have frozen everything
            losses.backward(weight)  # type: ignore[no-untyped-call]
        return losses.detach() @ weight, scores

    def update(self, inputs: Inputs, loss: Tensor, scores: Tensor) -> None:
        """Let the optimizer take the gradients that the parameters have."""
        if self.hooks.active:
            self.hooks.grad_computed(self.shown(inputs))
        if isinstance(self.net.optimizer_, torch.optim.SparseAdam):
            for parameter in self.parameters:
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_sparse(min(parameter.ndim, 1))
        self.net.optimizer_.step()
        self.loss_sum.add_(loss)
        self.has_run = True
        if self.hooks.active:
            self.hooks.batch_end(self.shown(inputs), loss, scores.detach())

    def shown(self, inputs: Inputs) -> tuple[Any, Tensor]:
        """The batch as callbacks get it. Of several widths, they get a list of dicts."""
        return inputs.x.parts if isinstance(inputs.x, Groups) else inputs.x, inputs.target

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def release(self) -> None:
        """Let go of the last batch, and of what was computed from it."""
        self._inputs = None
        self.clear_gradients()

    def _at_anchor(self) -> None:
        """Leaves minus the batch's gradient at the anchor. Never in mixed precision: it cancels."""
        assert self._inputs is not None
        x, target, weight = self._inputs
        point = {parameter: pair[0] for parameter, pair in self.anchor.items()}
        with _tensors.buffers_kept(*self.net.modules()), computing_with(point):
            self.backward(Inputs(_clone(x), target, -weight))

    def _descend(self, corrected: bool) -> None:
        assert self._inputs is not None
        loss, scores = self.backward(self._inputs, self.mixed_precision and not corrected)
        with torch.no_grad():
            self._complete_gradients(corrected)
        with self._penalty_fused() if self.fuses_penalty else nullcontext():
            self.update(self._inputs, loss, scores)

    @contextmanager
    def _penalty_fused(self) -> Iterator[None]:
        """The decay covers every parameter, so it is first taken off those with no penalty."""
        alpha, groups = float(self.alpha), self.net.optimizer_.param_groups
        for parameter in self._unpenalised:
            if parameter.grad is not None:
                parameter.grad.sub_(parameter.detach(), alpha=alpha)
        try:
            for group in groups:
                group["weight_decay"] = alpha
            yield
        finally:  # or it would be saved as part of the optimizer's state
            for group in groups:
                group["weight_decay"] = 0

    def _complete_gradients(self, corrected: bool) -> None:
        """Add the anchor's gradient and the penalty's."""
        is_lazy = isinstance(self.net.optimizer_, torch.optim.SparseAdam) and not corrected
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse and not is_lazy:
                parameter.grad = parameter.grad.to_dense()
        for parameter, (_, gradient) in self.anchor.items() if corrected else ():
            if parameter.grad is not None:
                parameter.grad.add_(gradient)
            elif parameter.requires_grad:
                parameter.grad = gradient.clone()
        for parameter in () if self.fuses_penalty else self.penalised:
            if (own := parameter.grad) is None:  # as in torch, an unused parameter does not decay
                continue
            if own.is_sparse:  # nor, under SparseAdam, does an unused row
                parameter.grad = own + self.alpha * parameter.sparse_mask(own.coalesce())
            else:
                own.addcmul_(parameter, self.alpha)


@contextmanager
def computing_with(values: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    """Let parameters stand for other values, without a copy."""
    own = {parameter: parameter.data for parameter in values}
    try:
        for parameter, value in values.items():
            parameter.data = value
        yield
    finally:
        for parameter, data in own.items():
            parameter.data = data


def _clone(x: Any) -> Any:
    """A module may write to its input, which a corrected step uses twice."""
    if isinstance(x, Groups):
        return x._replace(parts=list(map(_clone, x.parts)))
    if isinstance(x, dict):
        return {name: _clone(values) for name, values in x.items()}
    return x.clone() if isinstance(x, Tensor) else x
