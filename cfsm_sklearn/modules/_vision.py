"""Modules for images of shape (n, C, H, W) or (n, H, W). They compute in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cfsm_sklearn.modules._base import SelfSizing


class _ForImages(SelfSizing):
    _head_lr_factor = 6.0
    _mixed_precision = True
    _channels_last_on_cpu = True
    body: nn.Sequential

    def __init__(self, width: int, n_outputs: int | None) -> None:
        super().__init__(n_outputs)
        self.width = width

    def _describe(self, x: Any) -> dict[str, Any]:
        shape = list(getattr(x, "shape", []))
        channels_last = len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] > 4
        if len(shape) not in (3, 4) or (channels_last and shape[2] > 4):
            hint = " Move the channels with X.transpose(0, 3, 1, 2)." if channels_last else ""
            raise ValueError(
                f"{type(self).__name__} takes images of shape (n, C, H, W) or (n, H, W), got "
                f"{f'rows of shape {tuple(shape[1:])}' if shape else 'strings or a dict'}.{hint}"
            )
        return {"shape": shape[1:] if len(shape) == 4 else [1, *shape[1:]], "dtype": "float32"}

    def _list_normalised_weights(self) -> list[str]:
        return [name for name, weight in self.body.named_parameters("body") if weight.ndim == 4]

    def _features(self, x: Tensor) -> Tensor:
        images = self._floats(x[:, None] if x.ndim == 3 else x)
        fast = images.is_cuda or self._channels_last_on_cpu
        layout = torch.channels_last if fast else torch.contiguous_format
        return self.body(torch.empty_like(images, memory_format=layout).copy_(images))


class Conv4(_ForImages):
    """Four blocks of a 3×3 convolution, batch norm, max pooling and ReLU.

    Parameters
    ----------
    width : int, default=64
        Channels in each block.
    n_outputs : int, optional
        Only for use outside the estimators, which set it themselves.

    Examples
    --------
    >>> import numpy as np
    >>> from cfsm_sklearn import CSVRGClassifier
    >>> from cfsm_sklearn.modules import Conv4
    >>> images = np.arange(4 * 8 * 8, dtype=np.uint8).reshape(4, 8, 8)
    >>> model = CSVRGClassifier(Conv4, module__width=4).partial_fit(images, list("aabc"))
    >>> model.predict_proba(images).shape
    (4, 3)
    """

    def __init__(self, width: int = 64, n_outputs: int | None = None) -> None:
        super().__init__(width, n_outputs)

    def _make_body(self, blueprint: dict[str, Any]) -> int:
        channels, height, breadth = blueprint["shape"]
        self.body = nn.Sequential()
        for _ in range(4):
            window = (min(height, 2), min(breadth, 2))
            layers = [_convolution(channels, self.width), nn.BatchNorm2d(self.width)]
            self.body.extend([*layers, nn.MaxPool2d(window), nn.ReLU()])
            channels, height, breadth = self.width, height // window[0], breadth // window[1]
        self.body.append(nn.Flatten())
        return self.width * height * breadth


class PreActResNet18(_ForImages):
    """The 18-layer pre-activation residual network of He et al. (2016), for small images.

    Parameters
    ----------
    width : int, default=64
        Channels in the first of the four groups of blocks. Each later group doubles them.
    n_outputs : int, optional
        Only for use outside the estimators, which set it themselves.

    Examples
    --------
    >>> import torch
    >>> from cfsm_sklearn.modules import PreActResNet18
    >>> PreActResNet18(width=4, n_outputs=10)(torch.zeros(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    _adam_lr = 2e-3
    # In that faster layout, a narrow one's backward pass corrupts memory (torch 2.14, x86).
    _channels_last_on_cpu = False

    def __init__(self, width: int = 64, n_outputs: int | None = None) -> None:
        super().__init__(width, n_outputs)

    def _make_body(self, blueprint: dict[str, Any]) -> int:
        channels = self.width
        self.body = nn.Sequential(_convolution(blueprint["shape"][0], channels))
        for stride in (1, 1, 2, 1, 2, 1, 2, 1):
            self.body.append(_PreActBlock(channels, stride))
            channels *= stride
        pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.body.extend([nn.BatchNorm2d(channels), nn.ReLU(), *pooling])
        return channels


class _PreActBlock(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        out = channels * stride
        self.first_norm, self.first = nn.BatchNorm2d(channels), _convolution(channels, out, stride)
        self.second_norm, self.second = nn.BatchNorm2d(out), _convolution(out, out)
        self.shortcut = nn.Conv2d(channels, out, 1, stride, bias=False) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        active = functional.relu(self.first_norm(x))
        residual = self.second(functional.relu(self.second_norm(self.first(active))))
        return residual + (x if self.shortcut is None else self.shortcut(active))


def _convolution(channels: int, out: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, out, 3, stride, padding=1, bias=False)
