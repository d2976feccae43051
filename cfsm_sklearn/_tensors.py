"""Getting rows into a torch module and results out of it. Importing this imports torch."""

from __future__ import annotations

import copy
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils import parametrize

from cfsm_sklearn._data.datasets import unpack_dataset
from cfsm_sklearn._typing import Array

SCALARS = (bool, int, float, str, type(None))
AnyModule = TypeVar("AnyModule", bound=nn.Module)
#: torch has one generator for all threads, so they take turns with it. A pass that a call sends to
#: Dask may run in this process while the call waits, and so has a lock of its own.
_TURNS: dict[bool, threading.RLock] = {}


def _make_locks() -> None:
    _TURNS.update({False: threading.RLock(), True: threading.RLock()})


_make_locks()
if hasattr(os, "register_at_fork"):  # a thread that holds one is not in the child
    os.register_at_fork(after_in_child=_make_locks)


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be 'auto' or a torch device, got {device!r}.") from error
    if resolved.type not in ("cpu", "cuda", "meta"):
        raise ValueError(
            f"device={device!r} is not supported: training needs a seeded generator and float64 "
            "sums, which are provided for 'cpu' and 'cuda'. Use device='auto'."
        )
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
def seeded(seed: int, device: torch.device, in_worker: bool = False) -> Iterator[None]:
    """Seed torch's generators and turn gradients on, whatever modes the caller has set.

    All is put back afterwards as it was found. Other threads wait here until then.
    """
    with (
        _TURNS[in_worker],
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        full_precision(device),
    ):
        reseed(seed, device)
        yield


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Suspends the caller's autocast."""
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False)


def set_mode(module: AnyModule, training: bool = False) -> AnyModule:
    """Switch the mode and return the module, which an override of ``train`` need not do."""
    if training:
        module.train()
    else:
        module.eval()
    return module


def float_dtype(module: nn.Module) -> torch.dtype:
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


def list_counting_norms(module: nn.Module) -> list[_NormBase]:
    """The layers that keep running statistics of the rows: batch norm, and some instance norms."""
    norms = (layer for layer in module.modules() if isinstance(layer, _NormBase))
    return [layer for layer in norms if layer.track_running_stats]


def is_torchs_own(layer: nn.Module) -> bool:
    return getattr(nn, type(layer).__name__, None) is type(layer)


def check_batch_independent(module: nn.Module) -> None:
    if not all(layer.track_running_stats for layer in batch_norms(module)):
        raise ValueError(
            "The module has batch norm with track_running_stats=False, so a prediction would "
            "depend on the other rows in the call. Let it track them, or use GroupNorm."
        )


def numbers_of(layer: nn.Module) -> dict[str, Any]:
    """Its numbers and flags, such as a count of steps or a dropout rate."""
    return {k: v for k, v in vars(layer).items() if type(v) in (bool, int, float)}


def copy_module(module: nn.Module, copies: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, also of a module that is lazy or keeps a tensor from its last forward pass.

    ``copies`` receives the copy of each part, by the part's id.
    """
    copies = {} if copies is None else copies
    layers = list(module.modules())
    has_script = any(isinstance(layer, torch.jit.ScriptModule) for layer in layers)
    queue: list[Any] = list(map(vars, layers))
    seen = set()
    while queue:
        value = queue.pop()
        if type(value) in SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        # The first two cases are only quicker than deepcopy. Every layer has a dozen of them.
        if type(value) in (OrderedDict, set) and not value:
            copies[id(value)] = type(value)()
        elif type(value) is Tensor and not value.requires_grad and value._base is None:
            copies[id(value)] = value.clone()
        elif isinstance(value, dict | list | tuple):
            queue += value.values() if isinstance(value, dict) else value
        elif isinstance(value, nn.UninitializedBuffer):
            copies[id(value)] = nn.UninitializedBuffer().to(value.device, value.dtype)
        elif isinstance(value, Tensor) and not value.is_leaf:
            copies[id(value)] = value.detach().clone()
    twin = copy.deepcopy(module, copies)
    if has_script:  # which copies its parameters itself
        copies.update(zip(map(id, module.parameters()), twin.parameters(), strict=True))
    return twin


@contextmanager
def buffers_kept(*modules: nn.Module) -> Iterator[None]:
    """Undo what forward passes do to buffers, such as batch norm's running statistics."""
    layers = [layer for module in modules for layer in module.modules() if layer._buffers]
    named = [(layer, dict(layer._buffers.items())) for layer in layers]
    buffers = [one for _, own in named for one in own.values() if one is not None]
    values = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for layer, own in named:
            for name, buffer in own.items():
                layer._buffers[name] = buffer
        assign(buffers, values)


@torch.no_grad()
def assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    if tensors:
        torch._foreach_copy_(list(tensors), list(values))


def picklable(value: Any) -> Any:
    """``value``, or a copy if it is a tensor or module that is on a GPU or has parametrizations.

    torch makes a class for each parametrized layer, and refuses to pickle it. The copy has the
    layer's own class again, and ``reparametrize`` undoes that.
    """
    if isinstance(value, Tensor):
        return value.cpu()
    if not isinstance(value, nn.Module):
        return value
    on_cpu = all(tensor.is_cpu for tensor in (*value.parameters(), *value.buffers()))
    if on_cpu and not any(map(parametrize.is_parametrized, value.modules())):
        return value
    module = copy_module(value).cpu()
    for layer in filter(parametrize.is_parametrized, module.modules()):
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        # weight_norm adds a local function, which only renames the keys of old checkpoints.
        layer._load_state_dict_pre_hooks.clear()
        vars(layer)["_lacks_its_class"] = True
    return module


def reparametrize(value: Any) -> None:
    for layer in value.modules() if isinstance(value, nn.Module) else ():
        if vars(layer).pop("_lacks_its_class", False):
            parametrize._inject_new_class(layer)
            for name in cast(nn.ModuleDict, layer.parametrizations):
                parametrize._inject_property(layer, name)


def to_numpy(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu().to_dense()
    return (tensor.float() if tensor.dtype in (torch.bfloat16, torch.half) else tensor).numpy()


def as_rows(X: Any) -> Any:
    """A CSR or NumPy array, or a dict of NumPy arrays. Strings become a flat array of objects."""
    X = unpack_dataset(X)[0]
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
    if not is_text(texts):  # a frame of nullable or categorical numbers gives objects
        return np.array(rows.tolist()) if hasattr(X, "columns") else rows
    if rows.shape[1:] not in ((), (1,)):
        return rows
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"X holds strings, but row {row} is {text!r}.")
    return np.array([str.__str__(text) for text in texts], object)


def is_text(rows: Any) -> bool:
    return any(isinstance(row, str) for row in rows)


def pixel_kind(images: Array) -> str:
    """Name the kind of number. Only "bytes" are divided by 255 for a module."""
    if images.dtype == np.uint8:
        return "bytes"
    return "floats" if images.dtype.kind == "f" else "integers"


def match_pixels(images: Array, kind: str | None) -> Array:
    """Return the same pixels in the ``kind`` of the first images, or refuse if that is a guess.

    With no first images, refuse those that look like bytes and would not be scaled as such.
    """
    given = pixel_kind(images)
    if given == kind:
        return images
    with np.errstate(invalid="ignore"):
        fits_bytes = bool((images.astype(np.uint8) == images).all())
    if kind is None:
        if given != "bytes" and fits_bytes and images.max(initial=0) > 1:
            raise ValueError(
                f"These images are {images.dtype} with whole values up to {images.max():g}, and "
                "only uint8 images are divided by 255. Convert them with X.astype('uint8'), or "
                "scale them as the network expects."
            )
        return images
    if kind == "bytes" and not (given == "integers" and fits_bytes):
        raise ValueError(
            f"The first images were uint8, which are divided by 255, and these are {images.dtype}. "
            "Give them as uint8 too: X.astype('uint8') for values from 0 to 255, or "
            "(X * 255).round().astype('uint8') for values from 0 to 1."
        )
    if kind == "floats" and given == "bytes":
        raise ValueError(
            "The first images were floats, which are not scaled, and these are uint8. Give them "
            "as floats on the same scale, such as X / 255 or X.astype('float32')."
        )
    if kind == "integers" and given == "floats" and (images % 1).any():
        raise ValueError(
            "The first images were integers, which are not scaled, and these have fractions. "
            "Give them as integers on the same scale."
        )
    return images.astype({"bytes": np.uint8, "integers": np.int64, "floats": np.float64}[kind])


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
    """What a module is called with: floats in ``dtype``, and byte images in [0, 1].

    Narrow integers, which an embedding refuses, become int64.
    """
    if isinstance(rows, dict):
        return {key: to_input(value, device, dtype) for key, value in rows.items()}
    if not isinstance(rows, Tensor):
        if rows.dtype == object and rows.ndim == 1:
            return rows.tolist()
        rows = rows.astype(float) if rows.dtype == object else rows
        rows = to_device(rows.toarray() if sparse.issparse(rows) else rows, device, dtype)
    if rows.dtype == torch.uint8 and rows.ndim > 2:
        return rows.to(dtype or torch.float32).div_(255)
    if rows.is_floating_point():
        return rows.to(dtype or rows.dtype)
    return rows if rows.dtype in (torch.bool, torch.int32) else rows.long()


def main_output(output: Any) -> Tensor:
    """The tensor in a module's output: itself, its ``logits``, or its first element."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        raise ValueError(f"The module must return a tensor, got {type(output).__name__}.")
    return output
