"""Getting rows into a torch module and results out of it. Importing this imports torch."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from cfsm_sklearn._typing import Array


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be 'auto' or a torch device, got {device!r}.") from error
    if resolved.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but CUDA is not available. Use device='auto'.")
    if resolved.type == "cuda" and resolved.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return resolved


def reseed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators, and put them back afterwards as they were found."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(seed, device)
        yield


def float_dtype(module: nn.Module) -> torch.dtype:
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


def check_batch_independent(module: nn.Module) -> None:
    if not all(layer.track_running_stats for layer in batch_norms(module)):
        raise ValueError(
            "The module has batch norm with track_running_stats=False, so a prediction would "
            "depend on the other rows in the call. Let it track them, or use GroupNorm."
        )


def copy_module(module: nn.Module) -> nn.Module:
    """A deep copy, also of a module that is lazy or keeps a tensor from its last forward pass."""
    replacements: dict[int, Any] = {}
    queue: list[Any] = [vars(layer) for layer in module.modules()]
    while queue:
        value = queue.pop()
        if isinstance(value, nn.UninitializedBuffer):
            replacements[id(value)] = nn.UninitializedBuffer().to(value.device, value.dtype)
        elif isinstance(value, Tensor) and not value.is_leaf:
            replacements[id(value)] = value.detach().clone()
        elif isinstance(value, dict | list | tuple):
            queue += value.values() if isinstance(value, dict) else value
    return copy.deepcopy(module, replacements)


def on_cpu(value: Any) -> Any:
    """``value``, or a copy on the CPU if it is a tensor or module elsewhere, for pickling."""
    if isinstance(value, Tensor):
        return value.cpu()
    if isinstance(value, nn.Module):
        tensors = itertools.chain(value.parameters(), value.buffers())
        if any(tensor.device.type != "cpu" for tensor in tensors):
            return copy_module(value).cpu()
    return value


def to_numpy(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu().to_dense()
    return (tensor.float() if tensor.dtype in (torch.bfloat16, torch.half) else tensor).numpy()


def as_rows(X: Any) -> Any:
    """A CSR or NumPy array, or a dict of NumPy arrays. Strings become a flat array of objects."""
    if sparse.issparse(X):  # first, since a DOK array is a dict too
        return sparse.csr_array(X)
    if isinstance(X, Mapping):
        try:
            return {key: as_rows(value) for key, value in X.items()}
        except ValueError as error:
            raise ValueError("Each value in X must be an array, padded to one length.") from error
    if isinstance(X, str):
        raise ValueError("X must be a list of strings, not one string.")
    if isinstance(X, Tensor):
        return to_numpy(X)
    # Without dtype=object, NumPy would pad every string to the longest.
    rows = np.asarray(X, object if isinstance(X, list | tuple) and is_text(X) else None)
    if rows.dtype.kind not in "OUT":
        return rows
    texts = rows.ravel().astype(object)
    if rows.shape[1:] not in ((), (1,)) or not is_text(texts):
        return rows
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"X holds strings, but row {row} is {text!r}.")
    return np.array([str.__str__(text) for text in texts], object)


def is_text(rows: Any) -> bool:
    return any(isinstance(row, str) for row in rows)


def chunks(rows: Any, size: int) -> Iterator[Any]:
    columns = rows if isinstance(rows, dict) else {None: rows}
    for start in range(0, next(iter(columns.values())).shape[0], size):
        chunk = {key: value[start : start + size] for key, value in columns.items()}
        yield chunk if isinstance(rows, dict) else chunk[None]


def to_device(array: Array, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy that a module may write to. On CUDA it is sent without waiting for the device."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    if dtype and tensor.is_floating_point():  # here, since not every device has float64
        tensor = tensor.to(dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def to_input(rows: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """What a module is called with: floats in ``dtype``, byte images in [0, 1], the rest as is."""
    if isinstance(rows, dict):
        return {key: to_input(value, device, dtype) for key, value in rows.items()}
    if not isinstance(rows, Tensor):
        if rows.dtype == object and rows.ndim == 1:
            return rows.tolist()
        rows = rows.astype(float) if rows.dtype == object else rows
        rows = to_device(rows.toarray() if sparse.issparse(rows) else rows, device, dtype)
    if rows.dtype == torch.uint8 and rows.ndim > 2:
        return rows.to(dtype or torch.float32) / 255
    return rows.to(dtype) if dtype and rows.is_floating_point() else rows


def main_output(output: Any) -> Tensor:
    """The tensor in a module's output: itself, its ``logits``, or its first element."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise ValueError(f"The module must return a tensor, got {type(output).__name__}.")
    return output
