"""The adaptation to one task, and the gradient of its query loss through that adaptation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, func, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from cfsm_sklearn import _tensors
from cfsm_sklearn._meta.state import Adaptation
from cfsm_sklearn._meta.tasks import Examples
from cfsm_sklearn._network.losses import row_losses
from cfsm_sklearn._network.net import Net, evaluating
from cfsm_sklearn._typing import Array

Weights = dict[str, Tensor]
#: Batch norm uses the batch's own statistics, does that and notes them, or uses those noted.
Mode = Literal["own", "note", "noted"]


class Tensors(NamedTuple):
    x: Any
    y: Tensor
    #: The rows' weights, scaled to a mean of 1.
    weight: Tensor | float


class _Normalising(TorchFunctionMode):
    """Puts a function in the place of one layer's call to ``batch_norm``."""

    def __init__(self, layer: _BatchNorm, normalise: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.layer, self.normalise, self.was_called = layer, normalise, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm and args[1] is self.layer.running_mean:
            self.was_called = True
            return self.normalise(args[0])
        return func(*args, **(kwargs or {}))


def _forward_around(
    layer: _BatchNorm, normalise: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """A subclass's own ``forward``, which may do more, such as apply an activation."""
    with (mode := _Normalising(layer, normalise)):
        output = type(layer).forward(layer, *args, **kwargs)
    if not mode.was_called:
        raise ValueError(
            f"{type(layer).__name__} does not normalise through torch's batch_norm, so it cannot "
            "be given a task's statistics. Use one of torch's layers, or GroupNorm."
        )
    return output


class Learner(nn.Module):
    """A net as a function of its weights. Batch norm's statistics are those of the support rows."""

    def __init__(self, net: Net, adaptation: Adaptation) -> None:
        super().__init__()
        self.net, self.module, self.adaptation = net, net.module_, adaptation
        self.weights = {name: p for name, p in self.named_parameters() if p.requires_grad}
        #: The mean and variance of each batch norm layer's input, on the latest support rows.
        self.noted: dict[Any, tuple[Tensor, Tensor]] = {}

    def tensors(self, rows: Examples, weight: Array | None = None) -> Tensors:
        y = rows.y if rows.y.ndim == 2 else rows.y.astype("int64")
        dtype = _tensors.float_dtype(self.module)
        x, device = self.net.to_input(rows.x), self.net.device
        shares = (
            1.0 if weight is None else _tensors.to_device(weight / weight.mean(), device, dtype)
        )
        return Tensors(x=x, y=_tensors.to_device(y, device, dtype), weight=shares)

    def forward(self, x: Any, outputs: list[int] | None, mode: Mode) -> Tensor:
        with self._normalising(mode):
            scores = self.net.infer(x)
        return scores if outputs is None else scores[:, outputs]

    def adapt(self, support: Tensors, outputs: list[int] | None, detach: bool) -> Weights:
        """The paper's ``U``. With ``detach``, no gradient flows through the steps' directions."""

        def loss(weights: Weights) -> Tensor:
            scores = func.functional_call(self, weights, (support.x, outputs, "own"))
            return (row_losses(self.net.criterion_, scores, support.y) * support.weight).mean()

        weights: Weights = dict(self.weights)
        for _ in range(self.adaptation.n_steps):
            with torch.set_grad_enabled(not detach), self._twice_differentiable():
                gradient = func.grad(loss)(weights)
            weights = {k: w - self.adaptation.lr * gradient[k] for k, w in weights.items()}
        return weights

    def note_statistics(self, weights: Weights, support: Tensors) -> None:
        self.noted = {}
        if _tensors.batch_norms(self.module):
            func.functional_call(self, weights, (support.x, None, "note"))

    def meta_gradient(
        self,
        support: Examples,
        query: Examples,
        outputs: list[int] | None,
        first_order: bool,
        query_statistics: bool,
    ) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """The gradient of the paper's ``l_t``, its value, and the query rows' scores."""
        inner, outer = self.tensors(support), self.tensors(query)
        weights = self.adapt(inner, outputs, first_order)
        if not query_statistics:
            self.note_statistics(weights, inner)
        mode = "note" if query_statistics else "noted"
        scores = func.functional_call(self, weights, (outer.x, outputs, mode))
        loss = row_losses(self.net.criterion_, scores, outer.y).mean()
        gradient = torch.autograd.grad(loss, list(self.weights.values()), materialize_grads=True)
        return gradient, loss.detach(), scores.detach()

    @torch.no_grad()
    def keep_statistics(self, share: float) -> None:
        """Move the running statistics this share of the way to those noted."""
        for layer, (mean, variance) in self.noted.items():
            layer.running_mean.lerp_(mean, share)
            layer.running_var.lerp_(variance, share)

    @contextmanager
    def _normalising(self, mode: Mode) -> Iterator[None]:
        layers = _tensors.batch_norms(self.module)
        seen: set[Any] = set()
        for layer in layers:
            forward = partial(self._normalise, layer, mode, seen)
            if type(layer).forward is not _BatchNorm.forward:
                forward = partial(_forward_around, layer, forward)
            layer.forward = forward  # type: ignore[method-assign]
        try:
            with evaluating(layers):
                yield
        finally:
            for layer in layers:
                del layer.forward

    def _normalise(self, layer: Any, mode: Mode, seen: set[Any], x: Tensor) -> Tensor:
        if layer in seen:
            raise ValueError(
                "The module calls one batch norm layer twice, so a task has no one set of "
                "statistics for it. Give each use its own layer, or use GroupNorm."
            )
        seen.add(layer)
        mean, variance = layer.running_mean, layer.running_var
        count = x.numel() // x.shape[1]
        if mode == "noted":
            mean, variance = self.noted.get(layer, (mean, variance))
        elif count > 1:  # one value has no statistics of its own
            axes = [0, *range(2, x.ndim)]
            centre = x.mean(axes, keepdim=True)
            # A few rows can be nearly equal by chance, which would blow up every other row.
            variance = (x - centre).square().mean(axes).maximum(variance / count)
            mean = centre.flatten()
            if mode == "note":
                self.noted[layer] = mean, variance
        scale = torch.rsqrt(variance + layer.eps) * (1 if layer.weight is None else layer.weight)
        shift = (0 if layer.bias is None else layer.bias) - mean * scale
        shape = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.view(shape), x, scale.view(shape))

    @contextmanager
    def _twice_differentiable(self) -> Iterator[None]:
        """The fused kernels for attention and for cuDNN's recurrent layers are not."""
        cudnn, recurrent = (
            torch.backends.cudnn,
            any(isinstance(m, nn.RNNBase) for m in self.modules()),
        )
        enabled, cudnn.enabled = cudnn.enabled, cudnn.enabled and not recurrent
        try:
            with sdpa_kernel(SDPBackend.MATH):
                yield
        finally:
            cudnn.enabled = enabled
