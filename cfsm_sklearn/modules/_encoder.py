"""Features from a network that is never trained."""

from __future__ import annotations

import os
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from torch import nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules._text import BertClassifier


class FrozenEncoder(TransformerMixin, BaseEstimator):
    """Turn rows into a pretrained network's features, so that a linear model can sit on top.

    It learns nothing from the rows, so it needs no ``fit``, and a removed row leaves nothing in it.

    Parameters
    ----------
    model : str or torch.nn.Module, default="sentence-transformers/all-MiniLM-L6-v2"
        A Hugging Face text model's name or folder, whose token vectors are averaged; this needs the
        ``text`` extra. Or a module, which is copied, and whose output is flattened.
    normalize : bool, default=False
        Scale each row of features to length 1.
    batch_size : int, default=64
    max_length : int, default=128
        For a text model, strings are cut to this many tokens.
    device : str or torch.device, default="auto"
        "auto" is CUDA where there is one.

    Notes
    -----
    A row's features can differ in their last bits from batch to batch. So use it in an
    ``IncrementalPipeline``, which finds rows by their raw value, or remove rows by id.

    Examples
    --------
    >>> import numpy as np, torch
    >>> from cfsm_sklearn.modules import FrozenEncoder
    >>> FrozenEncoder(torch.nn.Conv2d(1, 2, 3)).transform(np.zeros((5, 1, 4, 4), np.uint8)).shape
    (5, 8)
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        normalize: bool = False,
        batch_size: int = 64,
        max_length: int = 128,
        device: str | torch.device = "auto",
    ) -> None:
        self.model = model
        self.normalize = normalize
        self.batch_size = batch_size
        self.max_length = max_length
        self.device = device

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Load the network. The rows are not looked at."""
        self._loaded: tuple[Any, nn.Module] | None = None
        self._network()
        return self

    def transform(self, X: Any) -> Array:
        """The features, of shape (n_samples, n_features)."""
        if not isinstance(self.batch_size, int | np.integer) or self.batch_size < 1:
            raise ValueError(f"batch_size must be an integer >= 1, got {self.batch_size!r}.")
        network, rows = self._network(), _tensors.as_rows(X)
        device, dtype = _tensors.resolve_device(self.device), _tensors.float_dtype(network)
        parts = []
        with torch.no_grad(), _tensors.full_precision(device):
            for chunk in _tensors.chunks(rows, self.batch_size):
                x = _tensors.to_input(chunk, device, dtype)
                if isinstance(network, BertClassifier) and not isinstance(self.model, nn.Module):
                    output = network._features(x)
                else:
                    output = _tensors.main_output(
                        network(**x) if isinstance(x, dict) else network(x)
                    )
                output = output.reshape(len(output), -1)
                parts.append(nn.functional.normalize(output) if self.normalize else output)
        if not parts:
            raise ValueError("X has no rows.")
        self._n_features_out = parts[0].shape[1]
        return _tensors.to_numpy(torch.cat(parts))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """``frozenencoder0`` and so on. Their number is known once a row has been transformed."""
        if not hasattr(self, "_n_features_out"):
            raise NotFittedError(
                "Call transform first: the number of features depends on the rows."
            )
        return np.array([f"frozenencoder{i}" for i in range(self._n_features_out)], object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_loaded": None}
        return {**state, "model": _tensors.picklable(self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _tensors.reparametrize(state["model"])
        super().__setstate__(state)

    def _network(self) -> nn.Module:
        key, loaded = (self.model, self.max_length, self.device), getattr(self, "_loaded", None)
        if loaded is None or loaded[0] != key:
            if isinstance(self.model, nn.Module):
                network = _tensors.copy_module(self.model)
                _tensors.check_batch_independent(network)
            elif isinstance(self.model, str | os.PathLike):
                network = BertClassifier(os.fspath(self.model), self.max_length)
                with _tensors.seeded(0, torch.device("cpu")):
                    network._start(None, 1)
            else:
                raise ValueError(f"model must be a name or a torch module, got {self.model!r}.")
            network.to(_tensors.resolve_device(self.device)).eval()
            self._loaded = loaded = (key, network)
        return loaded[1]
