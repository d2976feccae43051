"""What lets a module size its own input and grow its own output."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from cfsm_sklearn.modules._units import load_units


class SelfSizing(nn.Module):
    """A body that is built for the first rows it sees, and a linear ``head`` that starts at 0."""

    #: What the estimators use where ``lr`` and ``max_epochs`` are None: for Adam, for plain SGD.
    _adam_lr = 3e-3
    _sgd_lr = 0.05
    _epochs = 30
    #: Under the default Adam, how much faster the head learns, since it starts from 0.
    _head_lr_factor = 1.0
    #: Whether bfloat16 is precise enough for an ordinary step on CUDA.
    _mixed_precision = False

    head: nn.Linear

    def __init__(self, n_outputs: int | None) -> None:
        super().__init__()
        self.n_outputs = n_outputs
        #: All that the body was built from, in built-in types. None until it is built.
        self._blueprint: dict[str, Any] | None = None

    def _describe(self, x: Any) -> dict[str, Any]:
        """The blueprint for rows like ``x``."""
        if not isinstance(x, Tensor):
            raise ValueError(f"{type(self).__name__} takes numbers, not strings or a dict.")
        dtype = "float64" if x.dtype == torch.float64 else "float32"
        return {"shape": list(x.shape[1:]), "dtype": dtype}

    def _make_body(self, blueprint: dict[str, Any]) -> int:
        """Create the layers before the head, and return how many features they give."""
        raise NotImplementedError

    def _features(self, x: Any) -> Tensor:
        raise NotImplementedError

    def _start(self, x: Any, n_outputs: int) -> None:
        """Build the layers, with their initial weights, for rows like ``x``."""
        self._build(self._describe(x), n_outputs)

    def _build(self, blueprint: dict[str, Any], n_outputs: int) -> None:
        n_features = self.head.in_features if self._blueprint else self._make_body(blueprint)
        self.head = _zero_head(n_features, n_outputs, self._has_bias())
        self.to(getattr(torch, blueprint["dtype"]))
        self._blueprint, self.n_outputs = blueprint, n_outputs

    def _list_normalised_weights(self) -> list[str]:
        """The names of the weights whose scale a normalisation undoes."""
        return []

    def _list_restarting_weights(self) -> list[str]:
        """The names of the weights that a stream should pull back towards their random start."""
        return []

    def _mix_outputs(self, mixing: Tensor) -> None:
        """Replace the outputs by ``mixing`` times them. A line of zeros adds a new output."""
        for name, old in list(self.head.named_parameters()):
            mixed = mixing.to(old) @ old.detach()
            setattr(self.head, name, nn.Parameter(mixed, old.requires_grad))
        self.n_outputs = self.head.out_features = len(mixing)

    def forward(self, x: Any) -> Tensor:
        if self._blueprint is None:
            if self.n_outputs is None:
                raise ValueError(f"Outside an estimator, {type(self).__name__} needs n_outputs.")
            self._start(x, self.n_outputs)
            self.to(getattr(x, "device", None))
        return self.head(self._features(x))

    def _load_from_state_dict(self, *given: Any, **named: Any) -> None:
        if self._blueprint is not None:
            load_units(self, *given[:2])
        super()._load_from_state_dict(*given, **named)

    def _has_bias(self) -> bool:
        return True

    def _floats(self, x: Tensor) -> Tensor:
        """Images of bytes are scaled to [0, 1]. Other numbers keep their value."""
        floats = x.to(self.head.weight.dtype)
        return floats / 255 if x.dtype == torch.uint8 and x.ndim > 2 else floats


def _zero_head(n_features: int, n_outputs: int, bias: bool) -> nn.Linear:
    head = nn.Linear(n_features, n_outputs, bias)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head
