"""A torch module as the estimators' model. A call trains a copy, and the copy is committed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.classes import INACTIVE, coefficients_of
from cfsm_sklearn._data.inputs import Features
from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._model import Problem, Report
from cfsm_sklearn._network import parts, training
from cfsm_sklearn._network.layout import Layout, check_rows
from cfsm_sklearn._network.net import ClassifierNet, Net
from cfsm_sklearn._network.objective import NetworkObjective
from cfsm_sklearn._network.outputs import Outputs, output_of
from cfsm_sklearn._network.parts import Recipe
from cfsm_sklearn._network.resident import Resident
from cfsm_sklearn._paper.algorithms import Anchor
from cfsm_sklearn._paper.stage import Stage
from cfsm_sklearn._typing import Array, Table
from cfsm_sklearn.modules import Linear


@dataclass(frozen=True)
class NetworkModel:
    recipe: Recipe
    layout: Layout | None = None
    #: A ``Net`` in evaluation mode. None until the first call.
    net: Any = None
    #: What the module was first built under, so that it can be built again the same.
    seed: int = 0
    #: Whether the module's outputs follow the classes, rather than each label keeping its own.
    resizes: bool = False
    outputs: Outputs = ()
    #: The labels of positive weight. For a regressor, ``(0,)`` if any row has weight.
    active: tuple[Any, ...] = ()
    alpha: float = 0.0
    criterion: Recipe = field(default_factory=lambda: Recipe(None, {}))
    #: The optimizer's class and options, and its state by parameter name.
    optimizer: str = ""
    moments: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Whether gradients of rows that have since been removed went into ``moments``.
    moments_remember_removed: bool = False
    solver: str = ""
    #: The names of the parameters that ``anchor`` was computed for.
    trainable: tuple[str, ...] = ()
    anchor: Anchor | None = None
    resident: Resident | None = None

    @classmethod
    def new(cls, estimator: Any) -> Self:
        return cls(parts.module_recipe(estimator))

    @property
    def features(self) -> Features | None:
        return self.layout and self.layout.features

    @property
    def classifies(self) -> bool:
        return isinstance(self.net, ClassifierNet)

    @property
    def is_linear(self) -> bool:
        return self.resizes and isinstance(self.net.module_, Linear)

    @property
    def has_nothing_to_learn(self) -> bool:
        """No weight, or one class. The paper's solvers still train a network on one class."""
        one_class = self.classifies and len(self.active) == 1
        return not self.active or (one_class and (self.is_linear or self.solver == "auto"))

    def restarted(self) -> Self:
        return type(self)(self.recipe, self.layout)

    def without_solver_state(self) -> Self:
        return replace(self, anchor=None, resident=None)

    def check_rows(self, X: Any, owner: str, predicting: bool = False) -> tuple[Self, Table]:
        x, layout = check_rows(X, self.layout, owner, parts.takes_text(self.recipe), predicting)
        return self if self.layout else replace(self, layout=layout), x

    def as_given(self, x: Table) -> Any:
        return self.layout.records.decode(x) if self.layout and self.layout.records else x

    def advance(
        self, estimator: Any, problem: Problem, stage: Stage, progress: Callable[[int], Any] | None
    ) -> tuple[NetworkModel, Report]:
        return training.advance(self, estimator, problem, stage, progress)

    def scores(self, x: Table, targets: Targets) -> Array:
        scores = self.net.scores(x).astype(np.float64)
        if not isinstance(targets, Labels):
            return scores
        scores = scores[:, output_of(self.outputs, targets)[targets.order]]
        if active := set(self.active):
            inactive = np.array([label not in active for label in targets.classes.tolist()])
            scores[:, inactive] = scores[:, ~inactive].min(axis=1, keepdims=True) + INACTIVE
        return scores

    def coefficients(self, targets: Targets) -> tuple[Array, Array]:
        if not self.is_linear:
            raise AttributeError("Only a linear model has coef_ and intercept_. Use module_.")
        lines = [_tensors.to_numpy(part) for part in self.net.module_.head.parameters()]
        code_of = targets.code_of if isinstance(targets, Labels) else {0: 0}
        active = tuple(code_of[label] for label in self.active)
        return coefficients_of(np.column_stack(lines), lines[0].shape[1], active, targets)

    def gradient_norm(self, problem: Problem) -> float:
        if not self.active or (self.is_linear and self.has_nothing_to_learn):
            return 0.0
        model = self.around(_tensors.copy_module(self.net.module_).eval())
        for layer in model.net.module_.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN's have no backward pass in evaluation mode
                layer.train().dropout = 0
        with _tensors.seeded(0, self.net.device), torch.enable_grad():
            objective = model.objective(problem, np.random.default_rng(0))
            return objective.norm(objective.mean_gradient(objective.current))

    def without_data(self, targets: Targets) -> Self:
        model = self.around(_tensors.copy_module(self.net.module_))
        outputs = self.outputs
        if isinstance(targets, Labels):  # a label that has left keeps its output only for training
            outputs = tuple(label if label in targets.code_of else None for label in outputs)
        return replace(model, outputs=outputs, moments={}, anchor=None, resident=None)

    def around(self, module: nn.Module, device: Any = None, **arguments: Any) -> Self:
        """This model with a new net around ``module``. ``arguments`` are skorch's."""
        device = device or self.net.device
        net = parts.make_net(module, self.classifies, device, self.criterion, **arguments)
        net.records_, net.ending_ = self.net.records_, self.net.ending_
        net.classes = np.arange(max(len(self.outputs), 2))
        return replace(self, net=net)

    def output_numbers(self, targets: Targets) -> Array | None:
        return output_of(self.outputs, targets) if isinstance(targets, Labels) else None

    def objective(
        self,
        problem: Problem,
        rng: np.random.Generator,
        kind: Callable[..., NetworkObjective] = NetworkObjective,
        **extra: Any,
    ) -> NetworkObjective:
        rows, statistics, targets, class_weight, _ = problem
        extra |= {"net": self.net, "output_of": self.output_numbers(targets), "rng": rng}
        return kind(rows, statistics, class_weight, self.alpha, **extra)


def linear_net(coef: Array, intercept: Array, classify: bool) -> Net:
    """A net with the tuned linear path's weights."""
    module, cpu = Linear(), torch.device("cpu")
    with _tensors.seeded(0, cpu):
        module._build({"shape": [coef.shape[1]], "dtype": "float64"}, len(coef))
    module.head.load_state_dict({"weight": torch.tensor(coef), "bias": torch.tensor(intercept)})
    return parts.make_net(module.eval(), classify, cpu, Recipe(None, {}))
