"""Tensors that a module makes in its first forward pass, which a new module would lack."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from cfsm_sklearn._network.net import Net
from cfsm_sklearn._typing import Table
from cfsm_sklearn.modules._base import SelfSizing


def loose_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Find those that ``state_dict`` leaves out: attributes, and buffers that don't persist."""
    found: dict[str, Tensor] = {}
    for path, layer in module.named_modules():
        own = vars(layer) | {
            name: layer._buffers[name] for name in layer._non_persistent_buffers_set
        }
        found |= {f"{path}.{k}": v for k, v in own.items() if isinstance(v, Tensor)}
    return found


def find_unborn(module: nn.Module) -> Callable[[], dict[str, str]]:
    """Return what marks the parameters that are added from now on as absent from a new module."""
    known = dict(module.named_parameters()).keys()
    ours = tuple(f"{k}." for k, layer in module.named_modules() if isinstance(layer, SelfSizing))
    return lambda: {
        name: "absent"
        for name, _ in module.named_parameters()
        if name not in known and not name.startswith(ours)
    }


@torch.no_grad()
def find_constants(
    net: Net, x: Table, known: Collection[str], run_twin: Callable[[Any], nn.Module]
) -> tuple[list[str], nn.Module | None]:
    """Name the tensors that ``forward`` has made once and not from the rows, so they can be saved.

    ``run_twin`` builds the module again under the same seed, and calls it on the given input. That
    twin, which has seen only zeros, is returned too. A tensor that differs in it may hold rows, so
    it is never saved, and is refused if predictions depend on it.
    """
    made = {k: v for k, v in loose_tensors(net.module_).items() if k not in known}
    if not made:
        return [], None

    def predict() -> Tensor:
        with torch.random.fork_rng([net.device] if net.device.type == "cuda" else []):
            return net.output(net.to_input(x))

    expected, now = predict(), loose_tensors(net.module_)
    if not (lasting := {k: v for k, v in made.items() if now.get(k) is v}):
        return [], None
    twin = run_twin(_make_blank(net.to_input(x)))
    theirs = loose_tensors(twin)
    constants = [k for k, v in lasting.items() if k in theirs and torch.equal(v, theirs[k])]
    for name in lasting.keys() - constants:
        path, _, attribute = name.rpartition(".")
        layer = net.module_.get_submodule(path)
        setattr(layer, attribute, torch.zeros_like(lasting[name]))
        is_used = not torch.equal(predict(), expected)
        setattr(layer, attribute, lasting[name])
        if is_used:
            raise ValueError(
                f"The module makes {name.lstrip('.')!r} in its first forward pass, from the rows "
                "or from random numbers other than torch's, so it could be neither saved nor "
                f"forgotten. Declare it in __init__, with register_buffer({attribute!r}, None)."
            )
    return constants, twin


def _make_blank(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.zeros_like(x)
    if isinstance(x, dict):
        return {k: v if k == "attention_mask" else _make_blank(v) for k, v in x.items()}
    return ["a"] * len(x) if isinstance(x, list) else _make_blank(x.parts[0])
