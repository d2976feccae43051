"""A module's layers and parameters, which its recipe must be able to build again."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from cfsm_sklearn.modules._base import SelfSizing

#: By name, each layer's class and each parameter's shape. None where it is free to change.
Structure = dict[str, Any]


def structure_of(module: nn.Module) -> Structure:
    found: Structure = {}
    for path, layer in module.named_modules():
        kind = parametrize.type_before_parametrizations(layer)
        kind = getattr(kind, "cls_to_become", None) or kind
        found[path] = f"{kind.__module__}.{kind.__qualname__}"  # torch.fx gives each copy its own
    for name, parameter in module.named_parameters():
        grows = isinstance(module, SelfSizing) and name.startswith("head.")
        found[name] = None if grows or nn.parameter.is_lazy(parameter) else parameter.shape
    return found


def check_structure(module: nn.Module, built: Structure, only_shapes: bool = False) -> None:
    """Loading needs all of it to be as it was built. The optimizer's state needs the shapes."""
    now = structure_of(module)
    for name in built | now:
        before, after = built.get(name, "absent"), now.get(name, "absent")
        are_shapes = isinstance(before, tuple) and isinstance(after, tuple)
        if before is not None and before != after and (are_shapes or not only_shapes):
            raise ValueError(
                f"{name!r} in module_ has been added, removed or replaced, so the module could "
                "not be built again from the module parameter. Pass the edited module as module "
                "to a new estimator: it is copied with its weights."
            )
