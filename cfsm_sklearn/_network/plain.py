"""A network as plain data. The module is built again at loading, and given its state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from skorch.history import History
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._family import Family
from cfsm_sklearn._network import parts
from cfsm_sklearn._network.late_state import loose_tensors
from cfsm_sklearn._network.parts import Tuning
from cfsm_sklearn._network.state import AnyNetwork, Network, Units
from cfsm_sklearn._network.structure import check_structure, structure_of
from cfsm_sklearn._network.trainer import Momentum
from cfsm_sklearn._paper.objective import Anchor
from cfsm_sklearn._typing import Plain
from cfsm_sklearn.modules._base import SelfSizing
from cfsm_sklearn.modules._units import load_units

_AS_IS = (
    *("seed", "resizes", "outputs", "active", "alpha", "solver", "trainable"),
    *("C", "n_averaged", "lightly_scrubbed"),  # not in format 1
    "validation_fraction",  # nor in format 2
)


def learnt_by(model: Network) -> Plain:
    """All but the recipes, the layout and the checkpoints, and what could reveal a removed row."""
    net, anchor = model.serving, model.anchor
    module, loose = net.module_, loose_tensors(net.module_)
    check_structure(module, model.structure)
    safe = model.without_history() if model.remembers_removed else model
    tensors = {
        "weights": dict(module.state_dict()),
        # Any other that a forward pass has left behind may hold rows, and the next makes it again.
        "loose": {name: loose[name] for name in model.loose_tensors if _is_state(loose.get(name))},
        "criterion_weights": dict(net.criterion_.state_dict()),
        "moments": safe.momentum.state,
        "groups": dict(enumerate(safe.momentum.groups)),
        "offsets": safe.offsets,
        "anchor": anchor._asdict() if anchor and not anchor.remembers_removed else None,
    }
    return {
        **{name: getattr(model, name) for name in _AS_IS},
        **mapped(tensors, Tensor, _tensors.to_numpy),
        "optimizer": model.momentum.optimizer,
        "family": list(model.family),
        "units": list(model.units),
        "tuning": list(model.tuning),
        "sizing": {
            name: [part._blueprint, part.n_outputs]
            for name, part in module.named_modules()
            if isinstance(part, SelfSizing) and part._blueprint
        },
        "attributes": {path: _tensors.numbers_of(layer) for path, layer in module.named_modules()},
        "requires_grad": [p.requires_grad for p in module.parameters()],
        "ending": net.ending_,
        "history": [{**epoch, "batches": []} for epoch in net.history],
    }


def restore_plain(
    blank: AnyNetwork, plain: Plain, classify: bool, device: torch.device
) -> AnyNetwork:
    """``blank`` has the recipes and the layout."""
    family = Family(*plain.get("family", ()))
    with _tensors.seeded(plain["seed"], torch.device("cpu")):
        module = parts.make_module(blank.recipe)
        for name, sizes in plain["sizing"].items():
            cast(SelfSizing, module.get_submodule(name))._build(*sizes)
        loose = tuple(loose_tensors(module) | plain.get("loose", {}))
        criterion = parts.make_criterion(blank.criterion, classify, family)
        names = ("weights", "loose", "criterion_weights", "moments", "groups", "offsets")
        saved = {name: mapped(plain.get(name, {}), np.ndarray, torch.tensor) for name in names}
        _load(module, saved, plain, device)
        net = parts.make_net(module, classify, device, _tensors.set_mode(criterion))
        if _shapes(criterion.state_dict()) == _shapes(saved["criterion_weights"]):
            criterion.load_state_dict(saved["criterion_weights"])
        anchor = plain["anchor"] and Anchor(**plain["anchor"])
        if anchor:
            point, gradient = torch.tensor(anchor.point), torch.tensor(anchor.gradient)
            anchor = anchor._replace(point=point, gradient=gradient)
    net.records_, net.ending_ = blank.layout and blank.layout.records, plain["ending"]
    net.history, net.classes = History(plain["history"]), np.arange(max(len(plain["outputs"]), 2))
    return replace(
        blank,
        **{name: plain[name] for name in _AS_IS if name in plain},
        serving=net,
        family=family,
        tuning=Tuning(*plain.get("tuning", ())),
        units=Units(*plain.get("units", ())),
        loose_tensors=loose,
        # A layer that a forward pass makes is not there yet.
        structure=dict.fromkeys(plain.get("attributes", ())) | structure_of(module),
        momentum=Momentum(plain["optimizer"], saved["moments"], list(saved["groups"].values())),
        offsets=saved["offsets"],
        anchor=anchor,
    )


def mapped(value: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert each ``kind`` in some nested dicts."""
    if type(value) is dict:
        return {key: mapped(item, kind, convert) for key, item in value.items()}
    return convert(value) if isinstance(value, kind) else value


def _load(module: nn.Module, saved: dict[str, Any], plain: Plain, device: torch.device) -> None:
    """Leave it in evaluation mode, and just as it was saved in that mode.

    Entering the mode may fold some weights into others, or compute something from them. So it is
    entered once with the right weights, and they are then written over whatever that did.
    """
    load_units(module, saved["weights"])
    layers = dict(module.named_modules())
    for name in saved["weights"].keys() - module.state_dict().keys():
        path, _, attribute = name.rpartition(".")
        if path in layers and not hasattr(layers[path], attribute):  # a forward pass registered it
            layers[path].register_buffer(attribute, None)
    for path, layer in layers.items():  # training may have filled or resized a buffer
        for name, like in layer._buffers.items():
            value = saved["weights"].get(f"{path}.{name}".lstrip("."))
            if value is None or nn.parameter.is_lazy(like):
                continue
            if like is None or like.shape != value.shape:
                layer._buffers[name] = value.to(value if like is None else like.dtype, copy=True)
    for _ in range(2):
        module.train()
        _tensors.set_mode(module).load_state_dict(saved["weights"])
        for path, layer in module.named_modules():
            own, numbers = _tensors.numbers_of(layer), plain.get("attributes", {}).get(path, {})
            vars(layer).update({k: v for k, v in numbers.items() if k in own})
        for name, value in saved["loose"].items():
            path, _, attribute = name.rpartition(".")
            layer = module.get_submodule(path)
            like = getattr(layer, attribute, None)
            setattr(layer, attribute, value.to(like.dtype if isinstance(like, Tensor) else device))
    for parameter, flag in zip(module.parameters(), plain["requires_grad"], strict=True):
        parameter.requires_grad_(flag)


def _is_state(tensor: Tensor | None) -> bool:
    return tensor is not None and not tensor.requires_grad


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}
