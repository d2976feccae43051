"""The usual augmentation for small images."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomCropFlip:
    """An ``augment`` that shifts each image by a few pixels, and mirrors half of them.

    Unlike a torchvision transform, it draws for each image of a batch on its own. It runs on the
    batch's device, and can be part of a CUDA graph.

    Parameters
    ----------
    padding : int, default=4
        The largest shift along each axis. What it uncovers is 0.
    flip : bool, default=True
        Whether to mirror left and right. Turn it off for digits and text.

    Examples
    --------
    >>> import torch
    >>> from cfsm_sklearn.modules import RandomCropFlip
    >>> RandomCropFlip(padding=2)(torch.ones(5, 3, 8, 8)).shape
    torch.Size([5, 3, 8, 8])
    """

    padding: int = 4
    flip: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.padding, Integral) or int(self.padding) < 0:
            raise ValueError(f"padding must be an integer >= 0, got {self.padding!r}.")

    def __call__(self, images: Tensor) -> Tensor:
        if not isinstance(images, Tensor) or images.ndim not in (3, 4):
            raise ValueError("RandomCropFlip takes images of shape (n, C, H, W) or (n, H, W).")
        count, (height, width), device = len(images), images.shape[-2:], images.device
        padded = torch.nn.functional.pad(images, (self.padding,) * 4)
        top, left = torch.randint(2 * self.padding + 1, (2, count, 1), device=device)
        rows = top + torch.arange(height, device=device)
        columns = left + torch.arange(width, device=device)
        if self.flip:
            mirrored = torch.rand(count, 1, device=device) < 0.5
            columns = torch.where(mirrored, columns.flip(1), columns)
        places = rows[:, :, None] * padded.shape[-1] + columns[:, None, :]
        planes = padded.reshape(count, -1, padded.shape[-2] * padded.shape[-1])
        places = places.view(count, 1, -1).expand(-1, planes.shape[1], -1)
        return planes.gather(2, places).view(images.shape)
