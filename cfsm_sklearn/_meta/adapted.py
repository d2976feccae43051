"""The model of an estimator from ``adapt``, whose ``module`` is the meta-learner itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._estimators.protocol import default_params
from cfsm_sklearn._meta import rounds
from cfsm_sklearn._meta.tasks import Examples, Task, check_one_label
from cfsm_sklearn._model import Problem, Report
from cfsm_sklearn._network import NetworkModel, parts, start
from cfsm_sklearn._network.late_state import loose_tensors
from cfsm_sklearn._network.structure import structure_of
from cfsm_sklearn._paper.objective import row_weights
from cfsm_sklearn._paper.stage import Stage
from cfsm_sklearn._typing import Table

#: The parameters that still have a meaning. The others set a training that never happens.
IN_USE = {
    *("module", "class_weight", "unknown_classes", "max_samples", "max_age", "half_life"),
    *("forget", "device", "storage", "random_state", "verbose"),
}


class AdaptedModel(NetworkModel):
    """Each call adapts the learnt start afresh to the rows held, so a row leaves exactly."""

    def check_rows(self, X: Any, owner: str, predicting: bool = False) -> tuple[Self, Table]:
        learnt = self.recipe.maker._get_fitted().model
        return self, learnt.check_rows(X, owner, predicting)[1]

    def advance(
        self, estimator: Any, problem: Problem, stage: Stage, progress: Callable[[int], Any] | None
    ) -> tuple[NetworkModel, Report]:
        learner = self.recipe.maker
        self._check_params(estimator, problem.targets)
        batch = problem.rows.take(np.arange(problem.rows.size))
        weight = row_weights(batch, problem.class_weight) * problem.weight_scale
        rows, targets = Examples(batch.x, batch.y).select(np.flatnonzero(weight)), problem.targets
        if isinstance(targets, Labels):  # codes follow the order of arrival, which must not count
            labels = targets.decode(rows.y)
            targets, _ = Labels().learn([], targets.classes)
            rows = rows._replace(y=targets.encode(labels))
        task = Task(support=rows, query=rows, targets=targets)
        model = rounds.adapt(learner._get_fitted(), task, weight[weight > 0], learner._adaptation)
        model = model.around(model.serving.module_, start.device_of(estimator))
        module = model.serving.module_
        found = {one.name: getattr(model, one.name) for one in fields(model) if one.init}
        found |= {"recipe": self.recipe, "structure": structure_of(module)}
        found["loose_tensors"] = tuple(loose_tensors(module))
        return replace(self, **found), Report(n_evals=len(rows.y))

    def gradient_norm(self, problem: Problem) -> float:
        raise ValueError(
            "An adapted estimator has no gradient_norm: each call adapts afresh from the learnt "
            "start, and does not minimise the loss of its rows."
        )

    def _check_params(self, estimator: Any, targets: Targets) -> None:
        self.recipe.check_unchanged(parts.module_recipe(estimator))
        learner = self.recipe.maker
        learner._check_start()
        check_one_label(targets)
        values = learner._get_fitted().values
        if is_classifier(estimator) != is_classifier(learner) or (
            values is not None and values.n_outputs != targets.n_outputs
        ):
            raise ValueError("y is not of the kind or width that the meta-learner has learnt.")
        defaults = default_params(type(estimator))
        for name, value in estimator.get_params().items():
            if name not in IN_USE and not parts.is_same(value, defaults.get(name, self)):
                raise ValueError(
                    f"{name} does not apply to an adapted estimator, which adapts as its "
                    "meta-learner does. To train a network on from it, pass its module_ as the "
                    "module of a new estimator."
                )
