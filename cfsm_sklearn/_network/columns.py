"""Let the columns in front of a network come and go, as a pipeline's words and categories do."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.inputs import Features
from cfsm_sklearn._network import plain
from cfsm_sklearn._network.layout import Layout
from cfsm_sklearn._network.state import AnyNetwork
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules import MLP, Linear
from cfsm_sklearn.modules._units import set_units


class Columns(NamedTuple):
    """Column ``j`` is ``scale[j]`` times old column ``source[j]`` plus ``shift[j]``. -1 is new."""

    features: Features
    source: Array
    scale: Array
    shift: Array

    def take(self, tensor: Tensor) -> Tensor:
        """Rearrange the last axis. A new column starts at 0."""
        source = torch.tensor(self.source).to(tensor.device)
        return torch.where(source >= 0, tensor.detach()[..., source], 0)


def change_columns(model: AnyNetwork, columns: Columns) -> AnyNetwork:
    if (layout := model.layout) is None:
        return model
    module = model.serving.module_ if model.serving is not None else None
    if module is None and layout.inputs is None:
        return replace(model, layout=layout._replace(features=columns.features))
    if not model.resizes or not isinstance(module, MLP | Linear):
        return replace(model, layout=_assign_inputs(layout, columns), anchor=None)
    checkpoints = []
    for checkpoint in model.checkpoints:
        then = plain.restore_plain(model, checkpoint.learnt, model.classifies, torch.device("cpu"))
        checkpoints.append(checkpoint._replace(learnt=plain.learnt_by(_resize(then, columns))))
    layout = layout._replace(features=columns.features)
    return replace(_resize(model, columns), layout=layout, checkpoints=tuple(checkpoints))


def _assign_inputs(layout: Layout, columns: Columns) -> Layout:
    """Keep each column on its input of a module of fixed width, and give new ones free inputs."""
    assert layout.features is not None
    (width,) = layout.shape or (layout.features.width,)
    old = np.arange(width) if layout.inputs is None else layout.inputs
    is_new, inputs = columns.source < 0, old[columns.source]
    if len(inputs) > width:
        raise ValueError(
            f"These rows bring a new word or category, which makes {len(inputs)} columns, and the "
            f"module takes {width}. Nothing was changed. Use cfsm_sklearn.modules.MLP, which "
            "grows; or fix the number of columns, as max_features, categories or hashing do; or "
            "set the pipeline's refit_fraction=None, which ignores what is new."
        )
    inputs[is_new] = np.setdiff1d(np.arange(width), inputs[~is_new])[: is_new.sum()]
    return layout._replace(features=columns.features, shape=(width,), inputs=inputs)


@torch.no_grad()
def _resize(model: AnyNetwork, columns: Columns) -> AnyNetwork:
    """Grow and shrink the first layer, and all that the model keeps in its shape."""
    module: Any = _tensors.copy_module(model.serving.module_)
    path, layer = next((k, v) for k, v in module.named_modules() if isinstance(v, nn.Linear))
    name, old_shape = f"{path}.weight", layer.weight.shape
    weight, is_old = columns.take(layer.weight), columns.source >= 0
    scale = torch.from_numpy(np.where(is_old, columns.scale, 1.0)).to(weight)
    shift = torch.from_numpy(np.where(is_old, columns.shift, 0.0)).to(weight)
    offsets = dict(model.offsets)
    if "feature_factor" in module._buffers:
        units = {
            "feature_shift": columns.take(module.feature_shift) * scale + shift,
            "feature_factor": columns.take(module.feature_factor) / scale.abs(),
        }
        set_units(module, units)
        scale, shift = scale.sign(), torch.zeros_like(shift)
    if (scale != 1).any() or shift.any():
        weight, offsets = weight / scale, {}
        if layer.bias is not None:
            layer.bias.sub_(weight @ shift)
    layer.weight = nn.Parameter(weight, layer.weight.requires_grad)
    layer.in_features = columns.features.width
    module._blueprint = {**module._blueprint, "shape": [layer.in_features]}

    def follow(value: Any) -> Any:
        is_like_weight = isinstance(value, Tensor) and value.shape == old_shape
        return columns.take(value) if is_like_weight else value

    def follow_entry(named: dict[str, Any]) -> dict[str, Any]:
        return {k: plain.mapped(v, Tensor, follow) if k == name else v for k, v in named.items()}

    first = model.first
    if first is not None:
        layers = first.layers | {path: first.layers[path] | {"in_features": layer.in_features}}
        weights = follow_entry(first.weights)
        if layer is not module.head:  # whose units could not grow apart from a start of zeros
            with _tensors.seeded(model.seed, torch.device("cpu")):
                drawn = nn.Linear(layer.in_features, layer.out_features).named_parameters(path)
            weights |= {key: value.detach().to(weight) for key, value in drawn}
        first = replace(first, weights=weights, layers=layers)
    return replace(
        model.around(module),
        first=first,
        momentum=model.momentum._replace(state=follow_entry(model.momentum.state)),
        offsets=follow_entry(offsets),
        anchor=None,
        structure=model.structure | {name: model.structure[name] and weight.shape},
        units=model.units._replace(n_changed=None),
    )
