"""Read a Hugging Face model's files, and digest all that decides its features."""

from __future__ import annotations

import dis
import inspect
import json
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NoReturn

import torch
import xxhash
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._extras import require

#: The code of these packages is taken to keep its meaning from one version to the next.
_LIBRARIES = ("builtins", "cfsm_sklearn", "numpy", "timm", "torch", "torchvision", "transformers")


class Source:
    """A model's name or folder. It keeps a digest of what is read from it."""

    def __init__(self, name: str) -> None:
        if (name.startswith(".") or Path(name).is_absolute()) and not Path(name).is_dir():
            raise FileNotFoundError(f"The model's folder {name!r} does not exist.")
        self.name = name
        #: Only of the files' contents, so that a new version of a library does not change it.
        self.digest = xxhash.xxh3_128()

    def find_file(self, path: str) -> str | None:
        """Return None if the model lacks the file or, with no connection, if the cache does."""
        if Path(self.name).is_dir():
            return str(file) if (file := Path(self.name, path)).is_file() else None
        hub = require("huggingface_hub")
        try:
            return str(hub.hf_hub_download(self.name, path))
        except hub.errors.EntryNotFoundError as error:
            response = getattr(error.__cause__, "response", None)
            if response is not None and response.status_code != 404:  # it may well be there
                raise
            return None

    def read_json(self, path: str) -> Any:
        file = self.find_file(path)
        value = json.loads(Path(file).read_bytes()) if file else {}
        self.note(value)
        return value

    def note(self, value: Any) -> None:
        self.digest.update(json.dumps(value, sort_keys=True).encode())

    def load_network(self, loader: Any) -> tuple[Any, list[str]]:
        """Return the network, and the names of its weights that the files lack."""
        with _tensors.seeded(0, torch.device("cpu")):
            network, report = loader.from_pretrained(
                self.name, dtype=torch.float32, output_loading_info=True
            )
        return network, sorted(report["missing_keys"])

    def note_weights(self, network: nn.Module) -> None:
        """Leave out their names and order, which libraries change."""
        weights = (one for one in network.state_dict().values() if one.is_floating_point())
        self.note(sorted(digest_tensors(weights)))

    def refuse(self, part: str) -> NoReturn:
        raise ValueError(
            f"The model {self.name!r} has {part}, which FrozenEncoder cannot honour. Compute its "
            "features with its own library, or set pooling='mean' or 'cls' to pool the bare "
            "network's last layer."
        )


def digest_tensors(tensors: Iterable[Tensor]) -> list[str]:
    plain = (one.int_repr() if one.is_quantized else one for one in tensors)
    return [xxhash.xxh3_128_hexdigest(_tensors.to_numpy(one).tobytes()) for one in plain]


def describe_code(layers: list[nn.Module]) -> list[Any]:
    """Describe the layers' own methods, and the functions and constants that those name.

    The result is the same in every process, wherever in its file the code stands.
    """
    kinds = dict.fromkeys(kind for layer in layers for kind in type(layer).__mro__ if _is_own(kind))
    found = [one for owner in (*kinds, *layers) for one in vars(owner).values() if callable(one)]
    described, seen = [], set()
    for value in found:  # the list grows
        value = inspect.unwrap(value) if inspect.isroutine(value) else value
        if not isinstance(value, FunctionType):
            if (constant := _describe_constant(value)) is not None:
                described.append(constant)
        elif _is_own(value) and value not in seen:
            seen.add(value)
            described.append(_describe_constant((value.__code__, value.__defaults__)))
            found += map(value.__globals__.get, _list_globals_read(value.__code__))
    return described


def _is_own(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _list_globals_read(code: CodeType) -> list[str]:
    """One that the code itself sets, such as a counter, is its own state and not an edit."""
    written = {one.argval for one in dis.get_instructions(code) if one.opname == "STORE_GLOBAL"}
    inner = [_list_globals_read(one) for one in code.co_consts if isinstance(one, CodeType)]
    return sorted(set(code.co_names).union(*inner) - written)


def _describe_constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _describe_constant(value.co_consts)
    if isinstance(value, tuple):
        return list(map(_describe_constant, value))
    if isinstance(value, Tensor):
        return digest_tensors([value])
    return value if isinstance(value, int | float | str) else None
