"""What the estimator's parameters mean for one call on a network, and which of them it refuses."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn

from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Values
from cfsm_sklearn._family import INDICATOR_SQUARES, MULTILABEL, Family, choose_family
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._model import Problem
from cfsm_sklearn._network import parts, replay
from cfsm_sklearn._network.hooks import check_callbacks
from cfsm_sklearn._network.parts import Recipe
from cfsm_sklearn._network.state import Network
from cfsm_sklearn._network.trainer import Setup
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.objective import row_weights, total_weight
from cfsm_sklearn._paper.schedules import safe_lr
from cfsm_sklearn._paper.stage import Stage
from cfsm_sklearn._rows import Batch


def family_of(estimator: Any, problem: Problem) -> Family:
    if (family := choose_family(estimator)) == INDICATOR_SQUARES:
        raise ValueError(
            "A classifier's loss='squared_error' is for the linear model. Leave module and "
            "criterion at None, or leave loss at 'log_loss'."
        )
    return MULTILABEL if isinstance(problem.targets, LabelSets) else family


def check(model: Network, estimator: Any, problem: Problem, stage: Stage) -> None:
    model.recipe.check_unchanged(parts.module_recipe(estimator))
    check_callbacks(estimator.callbacks or [], estimator.early_stopping)
    for name, is_set in (
        ("l1_ratio", estimator.l1_ratio),
        ("bounds", estimator.bounds is not None),
    ):
        if is_set:
            raise ValueError(
                f"{name} applies only to the linear model. Leave it unset, or leave module and "
                "criterion at None."
            )
    family, is_new = family_of(estimator, problem), model.serving is None
    if estimator.criterion is not None and family not in (Family(), MULTILABEL):
        raise ValueError(f"Set loss={family.name!r} or criterion, not both.")
    if not is_new and (family.power is None) != (model.family.power is None):
        raise ValueError(
            f"loss={family.name!r} and loss={model.family.name!r} read the module's output on "
            "different scales, so the weights cannot carry over. Set it back, or call fit."
        )
    added = stage.change and stage.change.added
    if family.power is not None and (is_new or family != model.family):
        family.check_targets(problem.rows.values("y"))
    elif added:
        family.check_targets(added.y)
    if added and model.layout and model.layout.pixels == "bytes" and added.x.dtype != np.uint8:
        raise ValueError(f"The images held are uint8, and these are {added.x.dtype}.")


def warn_of_criterion(criterion: nn.Module) -> None:
    if isinstance(criterion, nn.PoissonNLLLoss) and criterion.log_input:
        warn(
            "Under criterion=PoissonNLLLoss, predict gives the module's output, which is the log "
            'of the mean. For predictions in the units of y, set loss="poisson" instead.'
        )


def validation_fraction_of(model: Network, estimator: Any) -> float:
    fraction = float(estimator.validation_fraction) if estimator.early_stopping else 0.0
    if model.serving is not None and fraction > model.validation_fraction:
        raise ValueError(
            "early_stopping was turned on, or validation_fraction raised, after training began, "
            "and the rows to set aside have been trained on. Set it back, or call refit or fit."
        )
    return fraction


def alpha_of(estimator: Any, problem: Problem) -> float:
    if estimator.C is None:
        return float(estimator.alpha)
    total = total_weight(problem.statistics, problem.class_weight) * problem.weight_scale
    return 1 / (float(estimator.C) * total) if total else 0.0


def setup_of(model: Network, estimator: Any, problem: Problem, device: torch.device) -> Setup:
    """The solver "convex" is what "auto" means for the linear module with nothing else set."""
    criterion, optimizer = Recipe.of(estimator, "criterion"), Recipe.of(estimator, "optimizer")
    solver, lr, family = estimator.solver, estimator.lr, family_of(estimator, problem)
    is_plain = model.is_linear and optimizer.maker is None and "lr" not in optimizer.arguments
    has_extras = estimator.callbacks or estimator.augment or optimizer.arguments
    has_extras = has_extras or estimator.early_stopping
    if is_plain and solver == "auto" and not has_extras:
        solver = "convex"
    size = estimator.batch_size or (replay.BATCH_SIZE if solver == "auto" else paper.BATCH_SIZE)
    if is_plain and solver != "auto" and lr is None and model.active:
        smoothness = 2 if criterion.maker else _smoothness(problem, family, len(model.active))
        lr = _linear_lr(
            model.serving.module_, problem, smoothness, size, alpha_of(estimator, problem)
        )
    callbacks, graphs = tuple(estimator.callbacks or ()), estimator.cuda_graphs
    return Setup(device, criterion, family, optimizer, solver, lr, size, callbacks, graphs)


def _smoothness(problem: Problem, family: Family, n_classes: int) -> float:
    """A bound on the loss's second derivative. The log link has none, so it gets a high value."""
    if not isinstance(problem.targets, Values):
        return 0.25 if n_classes == 2 or family == MULTILABEL else 0.5
    if family.power is None:
        return 1
    statistics = problem.statistics
    high = float(statistics.target_mean.max()) + 3 * statistics.target_variance**0.5
    return float(4 * max(high, 1) ** (2 - family.power))


def _linear_lr(
    module: Any, problem: Problem, smoothness: float, batch_size: int, alpha: float
) -> float:
    """The step size that the tuned linear path would choose."""
    width, bias, class_weight = module.head.in_features, module.bias, problem.class_weight

    def block(rows: Batch) -> tuple[float, float, float]:
        scale = 255**2 if rows.x.dtype == np.uint8 and rows.x.ndim > 2 else 1
        x = rows.x.reshape(rows.size, width).astype(np.float64)
        weight = row_weights(rows, class_weight)
        norms = ((x * x).sum(axis=1) / scale + bias) * weight
        return norms.sum(), norms.max(), weight.sum()

    def merge(a: Any, b: Any) -> tuple[float, float, float]:
        return a[0] + b[0], max(a[1], b[1]), a[2] + b[2]

    total, peak, weight = problem.rows.reduce(lambda part: part.sweep(block, merge), merge)
    return safe_lr(total, peak, smoothness / weight, problem.rows.size / batch_size, alpha)
