"""An image model's features, from paths, PIL images or arrays, prepared as the model declares."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._extras import require
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules._pretrained import Source

#: Two towers, of which the one for images is used, with its projection.
_TOWERS = ("clip", "siglip", "chinese_clip", "altclip", "metaclip_2")
#: These pool their first token, through a layer that is not in a classifier's files.
_FIRST_TOKEN = ("vit", "deit")


class UnreadableImageError(ValueError, TypeError):
    """Being both, it keeps a pipeline from encoding the other rows again to find the bad one."""


def takes_images(config: Any) -> bool:
    return any(
        hasattr(config, name) for name in ("num_channels", "vision_config", "pretrained_cfg")
    )


class PhotoNetwork(nn.Module):
    def __init__(self, source: Source, config: Any, pooling: str, normalize: Any) -> None:
        super().__init__()
        transformers, kind = require("transformers"), config.model_type
        if kind == "timm_wrapper":  # its preparation is in config.json
            require("timm")
        else:
            source.read_json("preprocessor_config.json") or source.read_json(
                "processor_config.json"
            )
        self.processor = transformers.AutoImageProcessor.from_pretrained(source.name)
        self.network, missing = source.load_network(transformers.AutoModel)
        self.pooling, self.normalizes = pooling, normalize != "auto" and bool(normalize)
        self.has_towers = kind in _TOWERS
        lacks_pooler = any(name.startswith("pooler.") for name in missing)
        if lacks_pooler and (kind in _FIRST_TOKEN or pooling != "auto"):
            self.network.pooler, self.pooling = None, pooling.replace("auto", "cls")
            missing = [name for name in missing if not name.startswith("pooler.")]
        if missing:
            source.refuse(f"no weights for {missing[0]}")
        if getattr(config, "mask_ratio", 0):
            raise ValueError(f"The model {source.name!r} hides random patches, by its mask_ratio.")
        if not self.has_towers and self.network.main_input_name != "pixel_values":
            source.refuse(f"the input {self.network.main_input_name}")
        self.name = source.name
        source.note([self.pooling, self.normalizes])
        source.note_weights(self)

    def encode(self, rows: list[Any], device: torch.device) -> Tensor:
        """Prepare the images one by one, since a batch of photos at full size may not fit."""
        each = [self.processor(read_image(row), return_tensors="pt").pixel_values for row in rows]
        if len({pixels.shape for pixels in each}) == 1:
            each = [torch.cat(each)]
        features = torch.cat([self._pool(pixels.to(device, torch.float32)) for pixels in each])
        return nn.functional.normalize(features) if self.normalizes else features

    def _pool(self, pixels: Tensor) -> Tensor:
        run = self.network.get_image_features if self.has_towers else self.network
        output = run(pixel_values=pixels)
        if self.pooling == "auto":
            if getattr(output, "pooler_output", None) is None:
                Source(self.name).refuse("no pooled output")
            return output.pooler_output.flatten(1)
        return pool_patches(output.last_hidden_state, self.pooling)


def pool_patches(states: Tensor, mode: str) -> Tensor:
    """Pool tokens of shape (n, tokens, width), or maps of shape (n, width, height, breadth)."""
    if mode == "mean":
        return states.mean(dim=1) if states.ndim == 3 else states.flatten(2).mean(dim=2)
    if states.ndim != 3:
        raise ValueError("pooling='cls' needs tokens, and this model gives maps. Use 'mean'.")
    return states[:, 0]


def check_images(rows: Any) -> None:
    """Read each file's header, so that a missing or foreign one is found before the long work."""
    if isinstance(rows, dict):
        raise ValueError("An image model takes paths, PIL images or arrays, and not a dict.")
    if isinstance(rows, np.ndarray) and rows.ndim == 3 and min(rows.shape[1:]) <= 4:
        raise ValueError(f"X has the shape of one image, {rows.shape}. Put it in a list.")
    for row in rows:
        if isinstance(row, str | os.PathLike):
            with _open_image(row):
                pass


@contextmanager
def _open_image(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        message = f"The image {os.fspath(path)!r} cannot be read: {error}"
        raise UnreadableImageError(message) from error


def read_image(row: Any) -> Image.Image:
    """Return it upright and in RGB."""
    if isinstance(row, str | os.PathLike):
        with _open_image(row) as image:
            return _to_rgb(image)
    if isinstance(row, Image.Image):
        return _to_rgb(row)
    return _from_pixels(_tensors.to_numpy(row) if isinstance(row, Tensor) else np.asarray(row))


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    # Pillow would clip the deeper modes at 255, which leaves a white picture.
    if image.mode.startswith("I;16"):
        return _from_pixels(np.asarray(image) / 65535)
    if image.mode in ("I", "F"):
        return _from_pixels(np.asarray(image))
    if image.mode == "La" or "transparency" in image.info:
        image = image.convert("LA" if image.mode == "La" else "RGBA")
    return image.convert("RGB")


def _from_pixels(pixels: Array) -> Image.Image:
    shape = pixels.shape
    if pixels.ndim == 3 and shape[2] > 4 >= shape[0]:
        pixels = pixels.transpose(1, 2, 0)
    has_form = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
    if not (has_form and pixels.size and pixels.dtype.kind in "biuf"):
        raise ValueError(
            "An image must be a path, a PIL image, or an array of shape (H, W), (H, W, C) or "
            f"(C, H, W). Got {pixels.dtype} of shape {shape}."
        )
    top = 255 if pixels.dtype.kind in "iu" else 1
    if not 0 <= pixels.min() <= pixels.max() <= top + 1e-3:
        raise ValueError(
            f"An image of {pixels.dtype} has values from {pixels.min():g} to {pixels.max():g}. "
            "Give integers from 0 to 255, or floats from 0 to 1. The encoder standardises them."
        )
    pixels = np.rint(pixels.astype(np.float32) * (255 // top)).astype(np.uint8)
    is_grey = pixels.shape[2:] == (1,)
    return Image.fromarray(pixels[..., 0] if is_grey else pixels).convert("RGB")
