"""Build the skorch net, with its module, criterion and optimizer, from the parameters."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._family import MULTILABEL, Family
from cfsm_sklearn._network.losses import FamilyLoss
from cfsm_sklearn._network.net import ClassifierNet, Net, RegressorNet
from cfsm_sklearn.modules import BertClassifier, Linear
from cfsm_sklearn.modules._base import SelfSizing

#: Adam scales every gradient to the same size. Without this floor, that would let the penalty wipe
#: out the weights that the rows don't reach, such as a pretrained model's unused embeddings.
ADAM_EPS = 1e-4


class Tuning(NamedTuple):
    """How the default optimizer treats a module's parameters, by name."""

    #: Their step sizes over the solver's, where that is not 1.
    lr_factors: Mapping[str, float] = {}
    #: The weights whose scale a normalisation undoes, which decay.
    normalised: tuple[str, ...] = ()
    #: The weights that a stream keeps pulling back towards their random start.
    restarting: tuple[str, ...] = ()
    #: The default step size, if it is not the module's own.
    lr: float | None = None
    #: Whether ``restarting`` only reads a large embedding out, and so is soon learnt again.
    is_readout: bool = False


class Recipe(NamedTuple):
    """A class, factory or instance, and its ``name__*`` arguments."""

    maker: Any
    arguments: dict[str, Any]

    @classmethod
    def of(cls, estimator: Any, name: str) -> Recipe:
        prefix, maker = f"{name}__", getattr(estimator, name)
        given = estimator._torch_params.items()
        arguments = {key.removeprefix(prefix): v for key, v in given if key.startswith(prefix)}
        if isinstance(maker, nn.Module) and arguments:
            raise ValueError(
                f"{prefix}{next(iter(arguments))} cannot be set on a {name} instance, which would "
                f"have to be rebuilt and lose its state. Pass the class as {name} instead."
            )
        return cls(maker, arguments)

    def matches(self, other: Recipe) -> bool:
        return self.maker is other.maker and is_same(self.arguments, other.arguments)

    def check_unchanged(self, module: Recipe) -> None:
        if not self.matches(module):
            raise ValueError(
                "module or a module__* parameter has changed since training began, and the weights "
                "cannot carry over. Set it back, or call fit to start afresh."
            )

    def check_arguments(self, name: str, maker: Any) -> None:
        try:
            inspect.signature(maker).bind_partial(**self.arguments)
        except TypeError as error:
            raise ValueError(f"Bad {name}__* parameter for {maker!r}: {error}.") from error
        except ValueError:  # no signature to check against
            pass


def is_same(ours: Any, theirs: Any) -> bool:
    """Arrays go by value, since joblib loads two references to one as two arrays."""
    if ours is theirs:
        return True
    if isinstance(ours, Recipe) and isinstance(theirs, Recipe):
        return ours.matches(theirs)
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        return np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == theirs.dtype.kind == "f")
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(is_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    same = ours == theirs
    return isinstance(same, bool | np.bool_) and bool(same)


def module_recipe(estimator: Any) -> Recipe:
    recipe = Recipe.of(estimator, "module")
    if recipe.maker is None or (recipe.maker is Linear and not estimator.fit_intercept):
        return Recipe(Linear, {"bias": bool(estimator.fit_intercept), **recipe.arguments})
    return recipe


def takes_text(recipe: Recipe) -> bool:
    maker = getattr(recipe.maker, "func", recipe.maker)
    return issubclass(maker if isinstance(maker, type) else type(maker), BertClassifier)


def make_module(recipe: Recipe) -> nn.Module:
    module = recipe.maker
    if not isinstance(module, nn.Module):
        recipe.check_arguments("module", module)
        module = module(**recipe.arguments)
    if not isinstance(module, nn.Module):
        raise ValueError(f"module must give a torch.nn.Module, got {type(module).__name__}.")
    scripted = (part for part in module.modules() if isinstance(part, torch.jit.ScriptModule))
    if any(parameter.requires_grad for part in scripted for parameter in part.parameters()):
        raise ValueError(
            "A TorchScript module cannot be trained, since a copy of it does not own its weights. "
            "Pass the module that it was made from, or set requires_grad=False on its parameters."
        )
    # A factory may hand out a module, or parts of one, that its owner still uses.
    return _tensors.copy_module(module)


def hint(module: nn.Module, name: str) -> Any:
    """A module's default step size or epochs. Others get a text model's if they contain one."""
    if isinstance(module, SelfSizing):
        return getattr(module, name)
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if any(isinstance(part, pretrained) for part in module.modules()):
        return getattr(BertClassifier, name)
    return {"_adam_lr": 1e-3, "_sgd_lr": 0.01, "_epochs": SelfSizing._epochs}[name]


def make_criterion(recipe: Recipe, classify: bool, family: Family) -> nn.Module:
    if recipe.arguments.get("reduction", "none") != "none":
        raise ValueError("criterion__reduction must be 'none': the objective is a sum over rows.")
    for_classes = nn.BCEWithLogitsLoss if family == MULTILABEL else nn.CrossEntropyLoss
    maker = recipe.maker or (for_classes if classify else lambda: FamilyLoss(family))
    if not isinstance(maker, nn.Module):
        recipe.check_arguments("criterion", maker)
        maker = maker(**recipe.arguments)
    if not isinstance(maker, nn.Module):
        raise ValueError(f"criterion must give a torch loss, got {type(maker).__name__}.")
    if family == MULTILABEL and isinstance(maker, nn.BCELoss):  # a net's scores are always logits
        maker = nn.BCEWithLogitsLoss(maker.weight)
    takes_labels = isinstance(maker, nn.BCEWithLogitsLoss | nn.MultiLabelSoftMarginLoss)
    if family == MULTILABEL and _tensors.is_torchs_own(maker) and not takes_labels:
        raise ValueError(
            f"{type(maker).__name__} is no criterion for a multi-label y. Use BCEWithLogitsLoss, "
            "or your own loss of logits and targets of 0 and 1."
        )
    criterion = _tensors.copy_module(maker)
    criterion.reduction = "none"  # type: ignore[assignment]
    return criterion


def make_net(
    module: nn.Module, classify: bool, device: torch.device, criterion: nn.Module, **training: Any
) -> Net:
    """An initialised net around these two themselves. ``training`` has more of skorch's."""
    kind, criterion = ClassifierNet if classify else RegressorNet, criterion.to(device)
    criterion.to(_tensors.float_dtype(module))
    net = kind(module, criterion=criterion, device=device, train_split=None, verbose=0, **training)
    return net.initialize()


def optimizer_arguments(
    recipe: Recipe, trained: nn.ModuleList, adaptive: bool, lr: float | None, for_graphs: bool
) -> dict[str, Any]:
    """skorch's ``optimizer``, ``optimizer__*`` and ``lr``, for a module and its criterion."""
    maker, arguments = recipe.maker, dict(recipe.arguments)
    if maker is None:
        maker = torch.optim.Adam if adaptive else torch.optim.SGD
        if adaptive:
            arguments = {"eps": ADAM_EPS, **arguments}
    if maker is torch.optim.LBFGS:
        raise ValueError("The optimizer LBFGS is not supported: it is handed one gradient a step.")
    named = {key: value for key, value in arguments.items() if key != "param_groups"}
    Recipe(maker, named).check_arguments("optimizer", maker)
    fuses = maker in (torch.optim.Adam, torch.optim.AdamW) or (
        maker is torch.optim.SGD and for_graphs and not arguments.get("dampening")
    )
    is_chosen = {"foreach", "fused", "differentiable"} & arguments.keys()
    if fuses and not is_chosen and all(map(_suits_fusing, trained.parameters())):
        arguments["fused"] = True
    own_lr = arguments.pop("lr", None)
    if lr is not None and own_lr is not None:
        raise ValueError("Set lr or optimizer__lr, not both.")
    lr = lr or own_lr or _default_lr(maker, trained[0])
    return {"optimizer": maker, "lr": lr, **{f"optimizer__{k}": v for k, v in arguments.items()}}


def _suits_fusing(parameter: nn.Parameter) -> bool:
    is_dense = parameter.is_contiguous() or (
        parameter.ndim == 4 and parameter.is_contiguous(memory_format=torch.channels_last)
    )
    return is_dense and parameter.is_floating_point()


def _default_lr(optimizer: Any, module: nn.Module) -> float:
    """The module's own for SGD and for Adam's kin, whose steps are about ``lr`` long."""
    kind, options = getattr(optimizer, "func", optimizer), inspect.signature(optimizer).parameters
    is_a = partial(issubclass, kind if isinstance(kind, type) else object)
    default = getattr(options.get("lr"), "default", None)
    if is_a(torch.optim.RMSprop) or "betas" in options:
        return hint(module, "_adam_lr")
    if is_a((torch.optim.SGD, torch.optim.ASGD)) or "nesterov" in options:
        return hint(module, "_sgd_lr")
    return default if isinstance(default, float) else hint(module, "_adam_lr")
