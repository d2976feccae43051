"""Buffers through which a module takes features, and gives predictions, in the user's units."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

#: ``MLP`` starts from ``(x - feature_shift) * feature_factor``.
FEATURE_BUFFERS = ("feature_shift", "feature_factor")
#: A regressor's output is ``target_shift + target_scale * output``. In training, each target's loss
#: is multiplied by its ``target_loss_factor``.
TARGET_BUFFERS = ("target_shift", "target_scale", "target_loss_factor")


def set_units(module: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Write these buffers in place, or add them if the module has none of that shape yet."""
    like = next(p for p in module.parameters() if p.is_floating_point())
    dtype = torch.promote_types(like.dtype, torch.float32)
    for name, value in values.items():
        if name == "target_scale" and name not in module._buffers:
            module.register_forward_hook(_rescale_output)
        if (own := module._buffers.get(name)) is not None and own.shape == value.shape:
            own.copy_(value)
        else:
            module.register_buffer(name, value.to(like.device, dtype, copy=True))


def load_units(module: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> None:
    """Give a new module the buffers that are in the ``state_dict`` of a trained one."""
    names = (name for name in (*FEATURE_BUFFERS, *TARGET_BUFFERS) if prefix + name in state)
    if values := {name: state[prefix + name] for name in names}:
        set_units(module, values)


def _rescale_output(module: Any, inputs: Any, output: Any) -> Any:
    """Convert the tensor that predicts: the output itself, its ``logits``, or its first part."""
    if isinstance(output, Tensor):
        shift, scale = module._buffers["target_shift"], module._buffers["target_scale"]
        if output.shape[-1:] == scale.shape:
            return torch.addcmul(shift, output, scale)
        return torch.addcmul(shift, output.reshape(-1, len(scale)), scale).reshape(output.shape)
    if isinstance(output, tuple | list):
        parts = [_rescale_output(module, inputs, output[0]), *output[1:]]
        return getattr(output, "_make", type(output))(parts)
    key = "logits" if "logits" in output else next(iter(output))
    output[key] = _rescale_output(module, inputs, output[key])
    return output
