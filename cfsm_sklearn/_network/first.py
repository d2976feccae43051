"""A network's state before it saw any row, which a scrub goes back towards.

The model keeps its own copy, since the instance or the files that it was built from may change.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from cfsm_sklearn import _tensors
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules._base import SelfSizing

_PLAIN = (type(None), bool, int, float)


@dataclass(frozen=True)
class First:
    """Modules are read and written in training mode, since ``eval`` may fold weights together."""

    #: By name, each parameter that has ever been free to train, as it was until then.
    weights: dict[str, Tensor] = field(default_factory=dict)
    #: By path, each layer's buffers and other tensors, numbers and flags.
    layers: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add_weights(self, named: Mapping[str, nn.Parameter], with_frozen: bool = False) -> First:
        """Record those of these parameters that may now train for the first time."""
        new = {
            name: parameter.detach().clone()
            for name, parameter in named.items()
            if name not in self.weights
            and (parameter.requires_grad or with_frozen)
            and not nn.parameter.is_lazy(parameter)
        }
        return replace(self, weights=self.weights | new) if new else self

    def add_layers(self, module: nn.Module) -> First:
        """Record the layers that have been built since the last record."""
        new = {
            path: _read_layer(layer)
            for path, layer in module.named_modules()
            if path not in self.layers and not is_unbuilt(layer)
        }
        return replace(self, layers=self.layers | new)

    def add_self_updating(self, module: nn.Module, names: Iterable[str]) -> First:
        """Record frozen parameters that ``forward`` writes to. They are reset as buffers are."""
        layers = dict(self.layers)
        for name in names:
            path, _, attribute = name.rpartition(".")
            value = module.get_parameter(name).detach().clone()
            layers[path] = {attribute: value} | layers.get(path, {})
        return replace(self, layers=layers)

    def measure_unrecorded(self, module: nn.Module) -> dict[str, float]:
        """Return the length of each parameter with no first value, which shows if it changes."""
        named = {
            name: parameter.detach()
            for name, parameter in module.named_parameters()
            for path, _, attribute in [name.rpartition(".")]
            if name not in self.weights and attribute not in self.layers.get(path, ())
            if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter)
        }
        lengths = torch.stack(torch._foreach_norm([*named.values()])).tolist() if named else []
        return dict(zip(named, lengths, strict=True))

    def mix_head(self, mixing: Array) -> First:
        """Follow one of our heads, whose outputs become ``mixing`` times what they were."""
        head = {k: v for k, v in self.weights.items() if k.startswith("head.")}
        mixed = {name: torch.from_numpy(mixing).to(old) @ old for name, old in head.items()}
        return replace(self, weights=self.weights | mixed)

    def select_weights(self, named: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        """Return the first values of these parameters, where they still have the same shape."""
        return {
            name: self.weights[name].to(parameter)
            for name, parameter in named.items()
            if name in self.weights
            and not nn.parameter.is_lazy(parameter)
            and self.weights[name].shape == parameter.shape
        }

    @torch.no_grad()
    def reset_weights(self, named: Mapping[str, nn.Parameter]) -> None:
        for name, value in self.select_weights(named).items():
            named[name].copy_(value)

    def reset_layers(self, module: nn.Module, device: torch.device) -> None:
        """Reset all that layers keep beside their parameters, since it may describe the rows."""
        for path, layer in module.named_modules():
            if path in self.layers and not is_unbuilt(layer):
                _reset_layer(layer, self.layers[path], device)


def is_unbuilt(layer: nn.Module) -> bool:
    """Say whether it waits for its first rows, as a lazy layer does, or one of ours in a user's."""
    tensors = (*layer.parameters(False), *layer.buffers(False))
    return any(map(nn.parameter.is_lazy, tensors)) or (
        isinstance(layer, SelfSizing) and layer._blueprint is None
    )


def _read_layer(layer: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in (*layer._buffers.items(), *vars(layer).items()):
        if isinstance(value, Tensor) and value.layout == torch.strided:
            found[name] = value.detach().clone()
        elif type(value) in _PLAIN and name != "training":
            found[name] = value
    return found


@torch.no_grad()
def _reset_layer(layer: nn.Module, first: dict[str, Any], device: torch.device) -> None:
    """Reset its tensors, and the numbers and flags that may say whether they are filled."""
    has_tensors = False
    groups: list[Any] = [layer._parameters, layer._buffers, vars(layer)]
    for own in groups:
        for name in first.keys() & set(own.keys()):
            now, value = own[name], first[name]
            if not isinstance(now, Tensor):
                continue
            has_tensors = True
            if not isinstance(value, Tensor):
                own[name] = value
            elif own is not vars(layer) and value.shape == now.shape:
                now.copy_(value)  # a CUDA graph knows its address
            else:
                own[name] = value.to(device, now.dtype, copy=True)
    if has_tensors and not isinstance(layer, _NormBase | SelfSizing):
        for name in _tensors.numbers_of(layer).keys() & first.keys():
            vars(layer)[name] = first[name]
