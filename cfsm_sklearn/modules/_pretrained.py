"""Read a Hugging Face model's files, and digest all that decides its features."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch
import xxhash
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._extras import require


class Source:
    """A model's name or folder. It keeps a digest of what is read from it."""

    def __init__(self, name: str) -> None:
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
