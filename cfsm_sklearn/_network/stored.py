"""The stored form of a network, and of an estimator's parameters that are modules or tensors."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cfsm_sklearn import _records, _tensors
from cfsm_sklearn._network import parts
from cfsm_sklearn._network.first import First
from cfsm_sklearn._network.layout import Layout
from cfsm_sklearn._network.model import NetworkModel
from cfsm_sklearn._network.parts import Recipe
from cfsm_sklearn._network.plain import learnt_by, mapped, restore_plain
from cfsm_sklearn._network.state import Checkpoint
from cfsm_sklearn._typing import Plain


def to_plain(model: NetworkModel) -> Plain:
    assert model.layout is not None
    return {
        "kind": "network",
        **learnt_by(model),
        "recipe": list(model.recipe),
        "criterion": list(model.criterion),
        "layout": _records.to_plain(model.layout),
        "first": model.first and mapped(vars(model.first), torch.Tensor, _tensors.to_numpy),
        "checkpoints": list(map(list, model.checkpoints)),
    }


def from_plain(plain: Plain, classify: bool, device: Any) -> NetworkModel:
    recipe, layout = Recipe(*plain["recipe"]), _records.from_plain(Layout, plain["layout"])
    if layout.records and parts.takes_text(recipe):  # which format 1 does not say
        layout = layout._replace(records=layout.records._replace(ignores_padding=True))
    try:
        device = _tensors.resolve_device(device)
    except ValueError:  # saved on a GPU, and there is none here
        device = torch.device("cpu")
    # Format 1 names the optimizer's kernel too, on which its state does not depend.
    name = re.sub(r", '(foreach|fused|capturable)': \w+", "", plain["optimizer"])
    plain = {**plain, "optimizer": name}
    first = mapped(plain.get("first"), np.ndarray, lambda array: torch.tensor(array, device=device))
    blank = replace(
        NetworkModel.create(recipe),
        layout=layout,
        criterion=Recipe(*plain["criterion"]),
        first=first and First(**first),
    )
    checkpoints = tuple(Checkpoint(*one) for one in plain.get("checkpoints", ()))
    return replace(restore_plain(blank, plain, classify, device), checkpoints=checkpoints)


def picklable(attributes: Plain) -> Plain:
    """An estimator's pickled state, with modules and tensors that any machine can load."""
    moved: dict[int, Any] = {}  # what was one object stays one

    def move(value: Any) -> Any:
        if id(value) not in moved:
            moved[id(value)] = _tensors.picklable(value)
        return moved[id(value)]

    state = attributes["_state"]
    result = mapped({**attributes, "_state": None}, (torch.nn.Module, torch.Tensor), move)
    if state is not None and state["model"]["kind"] == "network":
        for name in ("recipe", "criterion"):
            maker, arguments = state["model"][name]
            state["model"][name] = [move(maker), {k: move(v) for k, v in arguments.items()}]
    return {**result, "_state": state}


def restore_attributes(attributes: Plain) -> None:
    """Undo ``picklable``, in place."""
    mapped({**attributes, "_state": None}, torch.nn.Module, _tensors.reparametrize)
    if (state := attributes["_state"]) is not None and state["model"]["kind"] == "network":
        maker, arguments = state["model"]["recipe"]
        for value in (maker, *arguments.values()):
            _tensors.reparametrize(value)
