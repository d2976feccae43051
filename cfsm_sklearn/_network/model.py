"""A torch module as the estimators' model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch import nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.classes import INACTIVE, coefficients_of
from cfsm_sklearn._data.inputs import Features
from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._model import Problem, Report
from cfsm_sklearn._network import forgetting, parts, rollback, settings, training
from cfsm_sklearn._network.columns import Columns, change_columns
from cfsm_sklearn._network.layout import check_rows
from cfsm_sklearn._network.outputs import free_outputs, output_of
from cfsm_sklearn._network.parts import Recipe
from cfsm_sklearn._network.state import Network
from cfsm_sklearn._network.step import Step
from cfsm_sklearn._paper.stage import Stage
from cfsm_sklearn._typing import Array, Table


class NetworkModel(Network):
    @classmethod
    def new(cls, estimator: Any) -> NetworkModel:
        return cls.create(parts.module_recipe(estimator))

    @classmethod
    def create(cls, recipe: Recipe) -> NetworkModel:
        """Return an untrained model. A meta-learner that serves as the module brings its own."""
        model: NetworkModel = getattr(recipe.maker, "_create_model", cls)(recipe)
        return model

    @property
    def features(self) -> Features | None:
        return self.layout and self.layout.features

    @property
    def net(self) -> Any:
        """For the user, who may change it. If so, the next call starts from the change."""
        for trainer in self.spare:
            trainer.is_exposed = True
        return self.serving

    def without_solver_state(self) -> Self:
        return replace(self, anchor=None)

    def owes_work(self, estimator: Any) -> bool:
        """Say whether a ``partial_unfit`` that removes no row must scrub for earlier ones."""
        is_due = forgetting.is_due(self.lightly_scrubbed, estimator.refresh_fraction)
        return is_due and estimator.forget != "descend"

    def pay_scrub(self, estimator: Any, problem: Problem, stage: Stage) -> NetworkModel:
        """Return this model after any deep scrub that it has put off. ``stage`` changes no row."""
        if not self.lightly_scrubbed or estimator.forget == "descend":
            return self
        stage = replace(stage, settings=stage.settings._replace(refresh_fraction=0))
        return self.advance(estimator, problem, stage, None)[0]

    def with_columns(
        self,
        features: Features,
        source: Array,
        scale: Array | float = 1.0,
        shift: Array | float = 0.0,
    ) -> Self:
        """Return the model for rows whose column ``j`` is now ``scale[j]`` times old column
        ``source[j]``, plus ``shift[j]``. A new column has the source -1.

        Our modules grow and shrink. Any other keeps its width, and refuses more columns than that.
        """
        return change_columns(self, Columns(features, *np.broadcast_arrays(source, scale, shift)))

    def check_rows(self, X: Any, owner: str, predicting: bool = False) -> tuple[Self, Table]:
        text = partial(parts.make_module, self.recipe) if parts.takes_text(self.recipe) else None
        x, layout = check_rows(X, self.layout, owner, text, predicting)
        return self if self.layout else replace(self, layout=layout), x

    def advance(
        self, estimator: Any, problem: Problem, stage: Stage, progress: Callable[[int], Any] | None
    ) -> tuple[NetworkModel, Report]:
        settings.check(self, estimator, problem, stage)
        call = training.Call(estimator, problem, stage, progress)
        if estimator.forget == "rollback":
            return rollback.advance(self, call)
        return training.advance(replace(self, checkpoints=()), call)

    def scores(self, x: Table, targets: Targets) -> Array:
        scores = self.serving.scores(x).astype(np.float64)
        if isinstance(targets, LabelSets):
            scores[:, targets.vacant] = INACTIVE
            return scores[:, : targets.n_outputs]
        if not isinstance(targets, Labels):
            return self.family.mean(scores)
        scores = scores[:, output_of(self.outputs, targets)[targets.order]]
        if active := set(self.active):
            inactive = np.array([label not in active for label in targets.classes.tolist()])
            scores[:, inactive] = scores[:, ~inactive].min(axis=1, keepdims=True) + INACTIVE
        return scores

    def coefficients(self, targets: Targets) -> tuple[Array, Array]:
        if not self.is_linear:
            raise AttributeError("Only a linear model has coef_ and intercept_. Use module_.")
        lines = [_tensors.to_numpy(part) for part in self.serving.module_.head.parameters()]
        if isinstance(targets, LabelSets):
            lines = [part[: targets.n_outputs] for part in lines]
            return lines[0], lines[1] if len(lines) > 1 else np.zeros(len(lines[0]))
        code_of = targets.code_of if isinstance(targets, Labels) else {0: 0}
        active = tuple(code_of[label] for label in self.active)
        return coefficients_of(np.column_stack(lines), lines[0].shape[1], active, targets)

    def gradient_norm(self, problem: Problem) -> float:
        if not self.active or (self.is_linear and self.has_nothing_to_learn):
            return 0.0
        with _tensors.seeded(0, self.serving.device):
            net = self.serving.snapshot()
            for layer in _tensors.set_mode(net.module_).modules():
                if isinstance(layer, nn.RNNBase):  # cuDNN's have no backward pass in that mode
                    layer.train().dropout = 0
            objective = training.objective_of(
                self, Step(net), problem, np.random.default_rng(0), False
            )
            return objective.norm(objective.mean_gradient(None))

    def without_data(self, targets: Targets) -> Self:
        model = self.around(_tensors.copy_module(self.serving.module_)).without_history()
        outputs = free_outputs(self.outputs, targets)
        return replace(model, outputs=outputs, checkpoints=(), lightly_scrubbed=0.0, first=None)
