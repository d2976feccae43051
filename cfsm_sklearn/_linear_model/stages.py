"""Run a linear model's stage, under the proving solver or one of the paper's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels
from cfsm_sklearn._family import INDICATOR_SQUARES, Family
from cfsm_sklearn._linear import losses
from cfsm_sklearn._linear.narrow import small
from cfsm_sklearn._linear.null_model import NullModel, null_model
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._linear.progress import Stop
from cfsm_sklearn._linear.stage import MAX_EPOCHS, Changed, State, rewrite_state, run_stage, tighten
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._linear_model.lines import Carry
from cfsm_sklearn._model import Problem, Report
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.stage import Solver, Stage
from cfsm_sklearn._rows import Change
from cfsm_sklearn._typing import Array

PAPER_SOLVERS: dict[str, Solver] = {"csvrg-pl": paper.csvrg_pl, "sgd": paper.sgd}
#: No lower bound is reported, since a user's own computation of the gap is no more exact than this.
MIN_BOUND = 1e-14


class Part(NamedTuple):
    """What the proving solver keeps for some outputs that it solves together."""

    null: NullModel
    state: State | None


class Trained(NamedTuple):
    weights: Array
    #: A tuple of ``Part``, or a paper's solver's own state.
    state: Any
    report: Report


def loss_of(family: Family, problem: Problem, active: tuple[int, ...]) -> losses.Loss | None:
    """None where there is nothing to learn: no weight, one class, or no label that varies."""
    targets, is_squares = problem.targets, family == INDICATOR_SQUARES
    if len(active) < 1 + isinstance(targets, Labels):
        return None
    if isinstance(targets, LabelSets):
        marks = targets.table.T[list(active)]
        if is_squares:
            return losses.IndicatorSquares(len(marks), marks=marks)
        return losses.IndicatorLogistic(marks)
    if isinstance(targets, Labels):
        return _class_loss(active, targets.n_codes, is_squares)
    return _regression_loss(family, len(problem.statistics.shift))


def carry_state(parts: Sequence[Part], carry: Carry) -> tuple[Part] | None:
    """Keep the Gram matrix of a smooth squared error with an intercept, whose outputs change."""
    null, state = parts[0]
    if state is None or state.expansion is None:
        return None
    centre = carry.map_weights(state.expansion.centre, has_intercept=True)
    expansion = state.expansion.with_outputs(centre, carry.map_lines)
    return (Part(null, state._replace(expansion=expansion)),)


def objectives(
    problem: Problem,
    loss: losses.Loss,
    penalty: Penalty,
    usage: Array,
    parts: Sequence[Part] | None = None,
    change: Change | None = None,
) -> list[LinearObjective]:
    """One for all the outputs if they can share a Hessian, and otherwise one for each target."""
    is_shared = loss.n_outputs == 1 or (loss.is_quadratic and penalty.is_smooth)
    each = []
    for k, one in enumerate([loss] if is_shared else loss.separately()):
        null = null_model(one, problem, parts[k].null if parts else None, change)
        each.append(LinearObjective(problem, one, penalty, null, usage))
    return each


def whole(problem: Problem, loss: losses.Loss, each: list[LinearObjective]) -> LinearObjective:
    """The sum of ``objectives``."""
    if len(each) == 1:
        return each[0]
    scores, means, units, _ = zip(*(one.null for one in each), strict=True)
    null = NullModel(np.concatenate(scores), sum(means), sum(units))
    return LinearObjective(problem, loss, each[0].penalty, null, each[0].usage)


def lines_of(weights: Array, each: list[LinearObjective]) -> list[Array]:
    return [weights] if len(each) == 1 else np.split(weights, len(each))


def run_proving_stage(
    each: list[LinearObjective],
    weights: Array,
    parts: Sequence[Part] | None,
    stage: Stage,
    tol: float,
    tightens: bool,
) -> Trained:
    lines, kept, new_losses = [], [], []
    gap = units = 0.0
    n_evals, is_rebuilt, warning = 0, False, None
    for k, (objective, w) in enumerate(zip(each, lines_of(weights, each), strict=True)):
        state = parts[k].state if parts else None
        changed, new_loss = _read_change(objective, w, state, stage, tol)
        new_losses.append(new_loss)
        result = run_stage(objective, w, state, changed, tol, stage.settings.max_epochs, stage.aim)
        if tightens:
            result = tighten(objective, result, tol, stage.settings.max_epochs)
        lines.append(result.solution.w)
        kept.append(Part(objective.null, result.state))
        gap, units = gap + result.solution.gap, units + objective.null.unit
        n_evals, is_rebuilt = n_evals + objective.n_evals, is_rebuilt or result.is_rebuilt
        if result.solution.stop is not Stop.PROVEN:
            warning = _shortfall(objective, result.solution.stop, result.solution.gap, stage, tol)
    new_loss = None if new_losses[0] is None else sum(new_losses)  # type: ignore[arg-type]
    bound = max(float(gap / units), min(MIN_BOUND, tol))
    report = Report(n_evals // len(each), is_rebuilt, warning, bound, new_loss)
    return Trained(lines[0] if len(lines) == 1 else np.vstack(lines), tuple(kept), report)


def rewrite_rows(
    each: list[LinearObjective],
    weights: tuple[Array, Array],
    parts: Sequence[Part],
    change: Change,
    source: Array | None,
) -> tuple[Part, ...]:
    """Follow rows whose features change. ``weights`` are in the old columns, and in the new."""
    pairs = zip(*(lines_of(w, each) for w in weights), strict=True)
    return tuple(
        Part(null, state and rewrite_state(one, pair, state, _split(one, change), source))
        for one, pair, (null, state) in zip(each, pairs, parts, strict=True)
    )


def run_paper_stage(
    objective: LinearObjective, weights: Array, state: Any, stage: Stage, solver: str
) -> Trained:
    if not objective.penalty.is_smooth:
        raise ValueError(
            f"solver={solver!r} needs a smooth objective, so it takes no l1_ratio or bounds. "
            "Use solver='auto'."
        )
    new_loss = None
    if stage.number > 1 and stage.change is not None and stage.change.added is not None:
        new_loss = _mean_loss(objective, weights, objective.split(stage.change.added))
    if isinstance(objective.loss, losses.Tweedie) and not weights.any():
        weights = objective.baseline().clip(-10)  # the default step size suits the curvature here
    outcome = PAPER_SOLVERS[solver](objective, weights, state, stage)
    if not np.vdot(outcome.weights, outcome.weights) < 1e300:
        raise ValueError("Training diverged, so the call was undone. Lower lr, or scale X.")
    report = Report(objective.n_evals, outcome.anchor_moved, outcome.warning, None, new_loss)
    return Trained(outcome.weights, outcome.state, report)


def _read_change(
    objective: LinearObjective, w: Array, state: State | None, stage: Stage, tol: float
) -> tuple[Changed | small.Update | None, float | None]:
    """Return the change as the solver takes it, and the added rows' mean loss at ``w``."""
    if stage.change is None or stage.number == 1:
        return None, None
    if state is not None and state.expansion is not None:
        goal = stage.aim * tol * objective.null.unit
        if update := small.update(objective, w, state.expansion, stage.change, goal):
            return update, update.new_loss
    changed = _split(objective, stage.change)
    return changed, _mean_loss(objective, w, changed.added)


def _split(objective: LinearObjective, change: Change) -> Changed:
    added, removed, _ = change
    return Changed(
        [] if added is None else objective.split(added),
        [] if removed is None else objective.split(removed),
    )


def _mean_loss(objective: LinearObjective, w: Array, blocks: list[Terms]) -> float | None:
    total = weight = 0.0
    for terms in blocks:
        total += objective.loss.value(terms.design.matvec(w), terms.target).dot(terms.weight)
        weight += terms.weight.sum()
    return float(total / weight) if blocks else None


def _shortfall(objective: LinearObjective, stop: Stop, gap: float, stage: Stage, tol: float) -> str:
    if stop is Stop.NO_MINIMUM:
        return _no_minimum(objective)
    gap, settings = gap / objective.null.unit, stage.settings
    name, wanted = "tol", f"tol={tol:g}"
    if gap <= settings.tol:
        name, wanted = "total_tol", f"the {tol:.2g} that total_tol asks for"
    elif tol < settings.tol:
        wanted = f"tol={settings.tol:g}"
    found = f"The gap is only proven to be below {gap:.2g}, and not {wanted}"
    if not objective.penalty.is_coercive and (stop is Stop.STALLED or not math.isfinite(gap)):
        return (
            f"{found}. With no penalty, a proof needs at most 2,049 weights, on features that "
            "rounding does not confound. Set alpha above 0."
        )
    if stop is Stop.OUT_OF_BUDGET:
        return (
            f"{found}, after max_epochs={settings.max_epochs or MAX_EPOCHS} passes. "
            f"Raise max_epochs, {name} or alpha, or scale the features."
        )
    return (
        f"{found}, because of rounding error. Raise {name} or alpha, or scale the features and "
        "remove extreme values."
    )


def _no_minimum(objective: LinearObjective) -> str:
    if not objective.null.is_attained:
        return (
            "Every target is 0, so the loss has no minimum: it falls for as long as the intercept "
            "does. The model predicts nearly 0 until a row with a positive target comes."
        )
    cause = "A hyperplane separates some rows of a class from the others"
    if isinstance(objective.loss, losses.Tweedie):
        cause = "The features single out rows whose targets are all 0"
    return (
        f"{cause}, so with alpha=0 the loss has no minimum and the weights are arbitrary. "
        "Set alpha above 0."
    )


@lru_cache(16)
def _class_loss(active: tuple[int, ...], n_codes: int, is_squares: bool) -> losses.Loss:
    if is_squares:
        codes = np.array(active[1:] if len(active) == 2 else active)
        return losses.IndicatorSquares(len(codes), marks=codes[:, None] == np.arange(n_codes))
    # Rows of an inactive class weigh nothing, so any column will do for them.
    column = np.zeros(n_codes, np.intp)
    column[list(active)] = np.arange(len(active))
    return losses.Logistic(column) if len(active) == 2 else losses.Multinomial(column, len(active))


@lru_cache(16)
def _regression_loss(family: Family, n_targets: int) -> losses.Loss:
    if family.power is not None:
        return losses.Tweedie(n_targets, power=family.power)
    if family.delta is not None:
        return losses.Huber(n_targets, delta=family.delta)
    return losses.Squared(n_targets)
