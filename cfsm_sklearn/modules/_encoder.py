"""Features from a network that is never trained."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import xxhash
from PIL import Image
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from torch import Tensor, nn

from cfsm_sklearn import _encodings, _tensors
from cfsm_sklearn._extras import require
from cfsm_sklearn._feedback import progress_bar
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules._photos import PhotoNetwork, check_images, pool_patches, takes_images
from cfsm_sklearn.modules._pretrained import Source, describe_code, digest_tensors
from cfsm_sklearn.modules._sentences import SentenceNetwork, pool_tokens

_POOLINGS = ("auto", "mean", "cls", "flatten")


class ChangedEncoderError(ValueError, TypeError):
    """Being both, as scikit-learn's error for an invalid parameter is, it blames no row."""


class _Loaded(NamedTuple):
    settings: tuple[Any, ...]
    device: torch.device
    network: Any
    fingerprint: str


class FrozenEncoder(TransformerMixin, BaseEstimator):
    """Turn texts or images into a pretrained network's features, for a linear model on top.

    It learns nothing from the rows, so a removed row leaves nothing in it. It works without
    ``fit``. After ``fit``, it refuses to transform if its files or settings have changed.

    Parameters
    ----------
    model : str, path or torch.nn.Module, default="sentence-transformers/all-MiniLM-L6-v2"
        A Hugging Face model's name or folder, which needs the ``text`` or the ``image`` extra. A
        text model takes strings. An image model takes paths, PIL images, or arrays of integers from
        0 to 255 or floats from 0 to 1. Or a module, which is copied and given the rows as they are,
        except that uint8 images are divided by 255.
    pooling : {"auto", "mean", "cls", "flatten"}, default="auto"
        "auto" gives what the model's own library gives, and refuses a part that it cannot honour.
        "mean" and "cls" take the mean or the first of the last layer's vectors, with no prompt or
        further layer. "flatten", for a module, joins all of its output.
    normalize : bool or "auto", default="auto"
        Whether to scale each row of features to length 1. "auto" does if the model declares it.
    batch_size : int, default=64
    max_length : int, optional
        For a text model, strings are cut to this many tokens. By default, as the model declares.
    device : str or torch.device, default="auto"
        "auto" is CUDA where there is one.
    verbose : int, default=1
        1 shows a progress bar on work that takes over a second, 2 always, and 0 never.

    Notes
    -----
    A row's features can differ in their last bits from batch to batch. So use it in an
    ``IncrementalPipeline``, which finds rows by their raw value and encodes each only once.

    Examples
    --------
    >>> import numpy as np, torch
    >>> from cfsm_sklearn.modules import FrozenEncoder
    >>> FrozenEncoder(torch.nn.Conv2d(1, 2, 3)).transform(np.zeros((5, 1, 4, 4), np.uint8)).shape
    (5, 8)
    """

    _loaded: _Loaded | None = None
    #: The settings and the fingerprint at ``fit``.
    _fitted: tuple[tuple[Any, ...], str | None] | None = None
    #: For a module, the kind of number of the images at ``fit``.
    _pixels: str | None = None

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        pooling: Literal["auto", "mean", "cls", "flatten"] = "auto",
        normalize: bool | Literal["auto"] = "auto",
        batch_size: int = 64,
        max_length: int | None = None,
        device: str | torch.device = "auto",
        verbose: int = 1,
    ) -> None:
        self.model = model
        self.pooling = pooling
        self.normalize = normalize
        self.batch_size = batch_size
        self.max_length = max_length
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Load the network afresh, and note its fingerprint. It learns nothing from the rows."""
        rows = _tensors.as_rows(X) if isinstance(self.model, nn.Module) and X is not None else None
        self._loaded = loaded = self._load()
        self._fitted = loaded.settings, loaded.fingerprint
        self._pixels = _tensors.pixel_kind(rows) if _are_images(rows) else None  # type: ignore[arg-type]
        return self

    def transform(self, X: Any) -> Array:
        """Return the features, of shape (n_samples, n_features)."""
        rows = self._check_rows(X)
        if not _encodings.count_rows(rows):
            raise ValueError("X has no rows.")
        features = _encodings.encode_once(self.fingerprint(), rows, self._encode)
        self._n_features_out = features.shape[1]
        return features

    def fingerprint(self) -> str:
        """Return a digest of all that decides the features: weights, preparation and pooling.

        For a fitted model by name it is the one noted at ``fit``, and needs no files.
        """
        if self._fitted is not None and self._fitted[0] != self._settings:
            raise _report_change("model, pooling, normalize or max_length")
        if self._fitted is None or isinstance(self.model, nn.Module):
            return self._get_loaded().fingerprint
        return self._fitted[1] or self._get_loaded().fingerprint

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

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Share the loaded network, which never changes."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if self._loaded is not None and self._loaded.settings == self._settings:
            twin._loaded = self._loaded._replace(settings=twin._settings)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        model, loaded, fitted = self.model, self._loaded, self._fitted
        if isinstance(model, nn.Module) and loaded and loaded.settings[0] is model:
            model = loaded.network.module  # since the user may have trained theirs on
        model = _tensors.picklable(model)
        if fitted is not None and isinstance(fitted[0][0], nn.Module):
            fitted = (model if fitted[0][0] is self.model else None, *fitted[0][1:]), fitted[1]
        return {**super().__getstate__(), "model": model, "_loaded": None, "_fitted": fitted}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _tensors.reparametrize(state["model"])
        super().__setstate__(state)
        if "pooling" not in state:  # formats 1 and 2, which have no fingerprint until it is loaded
            self.pooling = "flatten" if isinstance(self.model, nn.Module) else "mean"
            self.verbose, self._pixels, self._fitted = 1, "any", (self._settings, None)

    @property
    def _settings(self) -> tuple[Any, ...]:
        model = os.fspath(self.model) if isinstance(self.model, os.PathLike) else self.model
        return model, self.pooling, self.normalize, self.max_length

    def _check_rows(self, X: Any) -> Any:
        if not isinstance(self.model, nn.Module):
            return _list_rows(X)
        rows = _tensors.as_rows(X)
        if _are_images(rows) and self._pixels != "any":
            return _tensors.match_pixels(rows, self._pixels)
        return rows

    def _encode(self, rows: Any) -> Array:
        size, count = self.batch_size, _encodings.count_rows(rows)
        if not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"batch_size must be an integer >= 1, got {size!r}.")
        _, device, network, _ = self._get_loaded()
        order, parts = np.arange(count), []
        if isinstance(network, SentenceNetwork) and isinstance(rows, list):
            order = np.argsort(_measure_texts(rows), kind="stable")  # which spares padding
        elif isinstance(network, PhotoNetwork):
            check_images(rows)
        with (
            torch.no_grad(),
            _tensors.full_precision(device),
            progress_bar(self.verbose, "encoding", "rows", count) as progress,
        ):
            for chosen in np.split(order, range(size, count, size)):
                features = network.encode(_encodings.take_rows(rows, chosen), device)
                parts.append(np.array(_tensors.to_numpy(features)))  # a view would keep all tokens
                if progress:
                    progress(len(chosen))
        return np.concatenate(parts)[np.argsort(order)]

    def _get_loaded(self) -> _Loaded:
        loaded, device = self._loaded, _tensors.resolve_device(self.device)
        if loaded is None or loaded.settings != self._settings:
            loaded = self._load()
        elif loaded.device != device:
            network = _tensors.copy_module(loaded.network).to(device)
            loaded = loaded._replace(device=device, network=network)
        if self._fitted is not None:
            settings, fingerprint = self._fitted
            # A module is stored with the encoder. Its code is the user's to change.
            if fingerprint not in (None, loaded.fingerprint) and isinstance(settings[0], str):
                raise _report_change(f"model {settings[0]!r}")
            self._fitted = settings, fingerprint or loaded.fingerprint
        self._loaded = loaded
        return loaded

    def _load(self) -> _Loaded:
        self._check_params()
        network: _ModuleNetwork | PhotoNetwork | SentenceNetwork
        if isinstance(self.model, nn.Module):
            network = _ModuleNetwork(self.model, self.pooling, self.normalize)
            fingerprint = network.compute_fingerprint()
        else:
            source = Source(os.fspath(self.model))
            config = require("transformers").AutoConfig.from_pretrained(source.name)
            source.read_json("config.json")
            if takes_images(config):
                network = PhotoNetwork(source, config, self.pooling, self.normalize)
            else:
                network = SentenceNetwork(source, config, *self._settings[1:])
            fingerprint = source.digest.hexdigest()
        device = _tensors.resolve_device(self.device)
        return _Loaded(self._settings, device, network.to(device).eval(), fingerprint)

    def _check_params(self) -> None:
        if not isinstance(self.model, str | os.PathLike | nn.Module):
            raise ValueError(f"model must be a name or a torch module, got {self.model!r}.")
        poolings = _POOLINGS if isinstance(self.model, nn.Module) else _POOLINGS[:-1]
        if self.pooling not in poolings:
            raise ValueError(f"pooling must be one of {poolings}, got {self.pooling!r}.")
        if self.normalize not in ("auto", True, False):
            raise ValueError(f"normalize must be True, False or 'auto', got {self.normalize!r}.")
        length = self.max_length
        if length is not None and not (isinstance(length, int | np.integer) and length >= 1):
            raise ValueError(f"max_length must be None or an integer >= 1, got {length!r}.")


class _ModuleNetwork(nn.Module):
    """A copy of a user's module, with its pooling."""

    def __init__(self, module: nn.Module, pooling: str, normalize: Any) -> None:
        super().__init__()
        self.module = _tensors.copy_module(module)
        self.pooling, self.normalizes = pooling, normalize != "auto" and bool(normalize)
        _tensors.check_batch_independent(self.module)

    def encode(self, rows: Any, device: torch.device) -> Tensor:
        x = _tensors.to_input(rows, device, _tensors.float_dtype(self.module))
        output = self.module(**x) if isinstance(x, dict) else self.module(x)
        features = self._pool(output, x.get("attention_mask") if isinstance(x, dict) else None)
        features = features.reshape(len(features), -1)
        return nn.functional.normalize(features) if self.normalizes else features

    def compute_fingerprint(self) -> str:
        layers = list(self.module.eval().modules())
        loose = [one for layer in layers for one in vars(layer).values() if isinstance(one, Tensor)]
        tensors = *self.module.parameters(), *self.module.buffers(), *loose
        weights = digest_tensors(one for one in tensors if not nn.parameter.is_lazy(one))
        numbers = [_tensors.numbers_of(layer) for layer in layers]
        steps = describe_code(layers)
        described = repr([self.pooling, self.normalizes, self.module, numbers, steps, weights])
        return xxhash.xxh3_128_hexdigest(re.sub(r" at 0x\w+", "", described).encode())

    def _pool(self, output: Any, mask: Tensor | None) -> Tensor:
        pooling, states = self.pooling, _tensors.main_output(output)
        if pooling == "auto" and isinstance(output, Mapping) and "last_hidden_state" in output:
            is_text = getattr(self.module, "main_input_name", "") == "input_ids"
            for name in ("image_embeds", "text_embeds", *["pooler_output"] * (not is_text)):
                if output.get(name) is not None:
                    return output[name]
            pooling, states = "mean", output["last_hidden_state"]
        if pooling in ("auto", "flatten") or states.ndim < 3:
            return states
        return pool_patches(states, pooling) if mask is None else pool_tokens(states, mask, pooling)


def _are_images(rows: Any) -> bool:
    return isinstance(rows, np.ndarray) and rows.ndim > 2 and rows.dtype.kind in "iuf"


def _list_rows(X: Any) -> Any:
    """Return a list of texts or images, or numbers as an array or a dict of arrays."""
    if isinstance(X, str | os.PathLike | Image.Image):
        raise ValueError("X must be a list of texts or images, and not one by itself.")
    if isinstance(X, torch.utils.data.Dataset):
        items = X if isinstance(X, Iterable) else map(X.__getitem__, range(len(X)))  # type: ignore[arg-type]
        X = [item[0] if isinstance(item, tuple) else item for item in items]
    if isinstance(X, list | tuple):
        if not (len(X) and isinstance(X[0], list | tuple)):
            return list(X)
    elif isinstance(X, Mapping | Tensor):
        return _tensors.as_rows(X)
    rows = np.asarray(X)
    if rows.dtype.kind in "biuf" and rows.ndim > 1:
        return rows
    if rows.shape[1:] not in ((), (1,)):
        raise ValueError(f"X must be one column of texts or images, and has shape {rows.shape}.")
    return rows.ravel().tolist()


def _measure_texts(rows: list[Any]) -> list[int]:
    for place, row in enumerate(rows):
        if not isinstance(row, str):
            raise ValueError(f"A text model takes strings, and row {place} of X is {row!r}.")
    return list(map(len, rows))


def _report_change(what: str) -> Exception:
    return ChangedEncoderError(
        f"The FrozenEncoder's {what} has changed since it was fitted, so its features would not "
        "suit what was trained on them. Restore it, or call the pipeline's refit() or fit."
    )
