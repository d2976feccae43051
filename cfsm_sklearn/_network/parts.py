"""Build the skorch net, with its module, criterion and optimizer, from the parameters."""

from __future__ import annotations

import copy
import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._network import replay
from cfsm_sklearn._network.losses import HalfSquaredError
from cfsm_sklearn._network.net import ClassifierNet, Net, RegressorNet
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn.modules import BertClassifier, Linear
from cfsm_sklearn.modules._base import SelfSizing

#: Adam scales every gradient to the same size. Without this floor, that would let the penalty wipe
#: out the weights that the rows don't reach, such as a pretrained model's unused embeddings.
ADAM_EPS = 1e-4
#: Weights in front of a normalisation are shrunk by a factor of e over about this many passes, or
#: steps if that is longer. It changes no prediction, and keeps a long-trained network learning.
SHRINK_PASSES, SHRINK_STEPS = 3, 150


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
        return self.maker is other.maker and _is_same(self.arguments, other.arguments)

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


def _is_same(ours: Any, theirs: Any) -> bool:
    """Arrays go by value, since joblib loads two references to one as two arrays."""
    if ours is theirs:
        return True
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        return np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == theirs.dtype.kind == "f")
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_is_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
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
    if isinstance(recipe.maker, nn.Module):
        return _tensors.copy_module(recipe.maker)
    recipe.check_arguments("module", recipe.maker)
    module = recipe.maker(**recipe.arguments)
    if not isinstance(module, nn.Module):
        raise ValueError(f"module must give a torch.nn.Module, got {type(module).__name__}.")
    # A factory may hand out a module, or parts of one, that its owner still uses.
    return _tensors.copy_module(module)


def trainable(module: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, p in module.named_parameters() if p.requires_grad)


def hint(module: nn.Module, name: str) -> Any:
    """A module's default step size or epochs. Others get a text model's if they contain one."""
    if isinstance(module, SelfSizing):
        return getattr(module, name)
    if any(type(part).__module__.startswith("transformers.") for part in module.modules()):
        return getattr(BertClassifier, name)
    return {"_adam_lr": 1e-3, "_sgd_lr": 0.01, "_epochs": SelfSizing._epochs}[name]


def make_net(
    module: nn.Module,
    classify: bool,
    device: torch.device,
    criterion: Recipe,
    **training: Any,
) -> Net:
    """An initialised net around ``module`` itself. ``training`` has more of skorch's arguments."""
    maker = criterion.maker or (nn.CrossEntropyLoss if classify else HalfSquaredError)
    if criterion.arguments.get("reduction", "none") != "none":
        raise ValueError("criterion__reduction must be 'none': the objective is a sum over rows.")
    if isinstance(maker, nn.Module):
        maker = copy.deepcopy(maker)
    else:
        criterion.check_arguments("criterion", maker)
    arguments = {f"criterion__{key}": value for key, value in criterion.arguments.items()}
    net: Net = (ClassifierNet if classify else RegressorNet)(
        module,
        criterion=maker,
        device=device,
        train_split=None,
        verbose=0,
        **{"batch_size": paper.BATCH_SIZE, **arguments, **training},
    ).initialize()
    if not isinstance(net.criterion_, nn.Module):
        raise ValueError(f"criterion must give a torch loss, got {type(net.criterion_).__name__}.")
    net.criterion_.to(_tensors.float_dtype(module)).reduction = "none"  # type: ignore[assignment]
    return net


def optimizer_arguments(
    recipe: Recipe, module: nn.Module, adaptive: bool, lr: float | None
) -> dict[str, Any]:
    """skorch's ``optimizer``, ``optimizer__*`` and ``lr``."""
    maker, arguments = recipe.maker, dict(recipe.arguments)
    if maker is None:
        maker = torch.optim.Adam if adaptive else torch.optim.SGD
        if adaptive:
            arguments = {"eps": ADAM_EPS, "foreach": True, **arguments}
    if maker is torch.optim.LBFGS:
        raise ValueError("The optimizer LBFGS is not supported: it is handed one gradient a step.")
    named = {key: value for key, value in arguments.items() if key != "param_groups"}
    Recipe(maker, named).check_arguments("optimizer", maker)
    own_lr = arguments.pop("lr", None)
    if lr is not None and own_lr is not None:
        raise ValueError("Set lr or optimizer__lr, not both.")
    lr = lr or own_lr or _default_lr(maker, module)
    return {"optimizer": maker, "lr": lr, **{f"optimizer__{k}": v for k, v in arguments.items()}}


def tuned_adam(module: SelfSizing, lr: float | None, batch_size: int, n_rows: int) -> Recipe:
    """The default optimizer under "auto", for one of our modules that did not come trained."""
    normalised, default = module._normalised_weights(), module._adam_lr
    if normalised:  # such a network can take the longer steps that larger batches allow
        default *= min(max(batch_size / replay.BATCH_SIZE, 1), 4)
    steps = max(SHRINK_PASSES * n_rows / batch_size, SHRINK_STEPS)
    decay = {"weight_decay": 1 / (default * steps), "decoupled_weight_decay": True}
    head = {"lr": (lr or default) * module._head_lr_factor}
    groups = [*((name, decay) for name in normalised), ("head.*", head)]
    return Recipe(None, {"param_groups": groups} | ({} if lr else {"lr": default}))


def _default_lr(optimizer: Any, module: nn.Module) -> float:
    name = getattr(getattr(optimizer, "func", optimizer), "__name__", "")
    if "SGD" in name:
        return hint(module, "_sgd_lr")
    default = getattr(inspect.signature(optimizer).parameters.get("lr"), "default", None)
    if isinstance(default, float) and "Adam" not in name and name != "RMSprop":
        return default
    return hint(module, "_adam_lr")
