"""A network as plain data. The module is built again at loading, and given its weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from skorch.history import History

from cfsm_sklearn import _tensors
from cfsm_sklearn._network import parts
from cfsm_sklearn._network.layout import Layout
from cfsm_sklearn._network.model import NetworkModel
from cfsm_sklearn._network.parts import Recipe
from cfsm_sklearn._paper.algorithms import Anchor
from cfsm_sklearn._typing import Plain
from cfsm_sklearn.modules._base import SelfSizing

_AS_IS = ("seed", "resizes", "outputs", "active", "alpha", "optimizer", "solver", "trainable")
_CPU = torch.device("cpu")


def to_plain(model: NetworkModel) -> Plain:
    assert model.net is not None
    assert model.layout is not None
    module, anchor = model.net.module_, model.anchor
    sizing = {
        name: [part._blueprint, part.n_outputs]
        for name, part in module.named_modules()
        if isinstance(part, SelfSizing) and part._blueprint
    }
    tensors = {
        "weights": dict(module.state_dict()),
        "moments": {} if model.moments_remember_removed else model.moments,
        "anchor": anchor._asdict() if anchor and not anchor.remembers_removed else None,
    }
    return {
        "kind": "network",
        **{name: getattr(model, name) for name in _AS_IS},
        **_mapped(tensors, torch.Tensor, _tensors.to_numpy),
        "recipe": list(model.recipe),
        "criterion": list(model.criterion),
        "layout": model.layout.to_plain(),
        "sizing": sizing,
        "requires_grad": [p.requires_grad for p in module.parameters()],
        "ending": model.net.ending_,
        "history": [{**epoch, "batches": []} for epoch in model.net.history],
    }


def from_plain(plain: Plain, classify: bool, device: Any) -> NetworkModel:
    recipe, criterion = Recipe(*plain["recipe"]), Recipe(*plain["criterion"])
    layout = Layout.from_plain(plain["layout"])
    with _tensors.seeded(plain["seed"], _CPU):
        module = parts.make_module(recipe)
        for name, sizes in plain["sizing"].items():
            cast(SelfSizing, module.get_submodule(name))._build(*sizes)
    module.load_state_dict(_mapped(plain["weights"], np.ndarray, torch.tensor))
    for parameter, flag in zip(module.parameters(), plain["requires_grad"], strict=True):
        parameter.requires_grad_(flag)
    try:
        device = _tensors.resolve_device(device)
    except ValueError:  # saved on a GPU, and there is none here
        device = _CPU
    net = parts.make_net(module.eval(), classify, device, criterion)
    net.records_, net.ending_ = layout.records, plain["ending"]
    net.history, net.classes = History(plain["history"]), np.arange(max(len(plain["outputs"]), 2))
    model = NetworkModel(recipe, layout, net, **{name: plain[name] for name in _AS_IS})
    anchor = plain["anchor"] and Anchor(**plain["anchor"])
    return replace(
        model,
        criterion=criterion,
        moments=_mapped(plain["moments"], np.ndarray, torch.tensor),
        anchor=anchor
        and anchor._replace(
            point=torch.tensor(anchor.point), gradient=torch.tensor(anchor.gradient)
        ),
    )


def without_gpu_tensors(attributes: Plain) -> Plain:
    """An estimator's pickled state with no module or tensor left on a GPU."""
    moved: dict[int, Any] = {}  # what was one object stays one

    def move(value: Any) -> Any:
        if id(value) not in moved:
            moved[id(value)] = _tensors.on_cpu(value)
        return moved[id(value)]

    state = attributes["_state"]
    result = _mapped({**attributes, "_state": None}, (torch.nn.Module, torch.Tensor), move)
    if state is not None and state["model"]["kind"] == "network":
        for name in ("recipe", "criterion"):
            maker, arguments = state["model"][name]
            state["model"][name] = [move(maker), {k: move(v) for k, v in arguments.items()}]
    return {**result, "_state": state}


def _mapped(value: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert each ``kind`` in some nested dicts."""
    if type(value) is dict:
        return {key: _mapped(item, kind, convert) for key, item in value.items()}
    return convert(value) if isinstance(value, kind) else value
