"""Carry out a plan: change the rows, and train. These are functions from one state to the next.

None of them changes the state that it is given, so a call that fails has nothing to undo.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from sklearn.utils import check_random_state

from cfsm_sklearn._data.ids import IdKind
from cfsm_sklearn._data.inputs import check_length, check_magnitude
from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._feedback import progress_bar
from cfsm_sklearn._linear_model.model import LinearModel
from cfsm_sklearn._model import Model, Problem, Report
from cfsm_sklearn._paper.stage import Settings, Stage
from cfsm_sklearn._rows import MEMORY, Batch, Change, Rows, Storage
from cfsm_sklearn._rows.base import Fields, fields_of
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._training import weighting as weights
from cfsm_sklearn._training.contents import Contents
from cfsm_sklearn._training.history import History, Record, describe_call
from cfsm_sklearn._training.plans import Call, Plan, spans_of
from cfsm_sklearn._training.state import Fitted, Timeline, Training
from cfsm_sklearn._training.weighting import Weighting
from cfsm_sklearn._typing import Array, Table

_settings_of = attrgetter(*Settings._fields)
AnyModel = TypeVar("AnyModel", bound=Model)


class Result(NamedTuple):
    #: None once no row is left.
    state: Fitted | None
    #: Why the solver fell short, if it did.
    warning: str | None = None
    #: The warnings about the rows.
    notices: tuple[str, ...] = ()
    #: The classes of the transformers that were fitted again from the start.
    refitted: tuple[str, ...] = ()


class Step(NamedTuple):
    """The rows after a call, ready to be trained on."""

    rows: Rows
    statistics: TargetStatistics
    weighting: Weighting | None
    #: None to train from the start.
    change: Change | None
    #: Whether the statistics were counted afresh, rather than updated.
    is_recounted: bool = True


def check_features(estimator: Any, model: AnyModel, X: Any) -> tuple[AnyModel, Table]:
    """``X`` fit to train on, and the model with what a first ``X`` fixes."""
    model, x = model.check_rows(X, type(estimator).__name__)
    check_magnitude(x, "X")
    return model, x


def run(estimator: Any, state: Fitted, plan: Plan, x: Table | None) -> Result:
    """Any of the three calls. ``x`` has the features of the rows that enter."""
    before, new = state.training, plan.new
    if plan.empties:
        return Result(None)
    targets, id_kind = (state.targets, state.id_kind) if new is None else (new.targets, new.id_kind)
    if before is not None:
        if (new is None or not len(new.y)) and not (len(plan.leaving) or plan.retrains):
            if not _has_work(estimator, state, targets, plan.call.method):
                return _idle(state, before, plan)
            state = replace(state, model=state.model.without_solver_state())
        if plan.retrains:
            rows = _rows_after(before, plan, x)[0]
            after = replace(before, rows=rows, id_kind=id_kind)
            return retrain(estimator, Fitted(state.model, targets, after), plan, before)
        if len(plan.leaving) and len(plan.leaving) > before.rows.max_take:
            return _in_stages(estimator, state, plan, x)
    step = change_rows(estimator, before, plan, x, targets.n_codes)
    model = state.model
    if before is not None and step.weighting != before.weighting:
        model = model.without_solver_state()
    return train(estimator, model, targets, id_kind, before, plan, step)


def restart(
    estimator: Any, model: Model, before: Training | None, plan: Plan, x: Table, held: Contents
) -> Result:
    """Train as ``fit`` does on all the rows that ``plan`` leaves, and go on with the history."""
    step = _new_store(storage_of(estimator), plan, x, held)._replace(change=None)
    return train(estimator, model, held.targets, held.id_kind, before, plan, step)


def retrain(estimator: Any, state: Fitted, plan: Plan, before: Training | None) -> Result:
    """Train as a ``fit`` on the rows of ``state`` would, and go on with ``before``'s history."""
    assert state.training is not None
    rows, targets, recode = state.training.rows, state.targets, None
    if isinstance(targets, Labels):
        held = np.flatnonzero(TargetStatistics.of(rows, targets.n_codes).held)
        recode = np.zeros(targets.n_codes, np.int32)
        targets, recode[held] = targets.relearn(held)

    def renumber() -> Iterator[Fields]:
        start = 0
        for block in rows.fields():
            y = block["y"] if recode is None else recode[block["y"]]
            yield {**block, "y": y, "serial": np.arange(start, start := start + len(y))}

    fresh = storage_of(estimator)._hold(renumber(), rows.size)
    step = recount(fresh, state.training.weighting, plan, targets.n_codes)
    return train(estimator, state.model.restart(), targets, state.id_kind, before, plan, step)


def pay_scrub(estimator: Any, state: Fitted) -> Fitted:
    """Return the state to ship, whose network has had any deep scrub that was put off."""
    training = state.training
    if training is None or isinstance(state.model, LinearModel):
        return state
    settings = Settings._make(_settings_of(estimator))
    stage = Stage(training.stage + 1, Change(), training.seed, settings)
    model = cast(Any, state.model).pay_scrub(estimator, problem_of(state, training), stage)
    return replace(state, model=model)


def storage_of(estimator: Any) -> Storage:
    return estimator.storage or MEMORY


def new_seed(estimator: Any) -> int:
    return int(check_random_state(estimator.random_state).randint(2**31 - 1))


def problem_of(state: Fitted, training: Training) -> Problem:
    """That of the last call."""
    scale = _scale(training.weighting, training.timeline)
    return Problem(training.rows, training.statistics, state.targets, training.class_weight, scale)


def current_problem(estimator: Any, state: Fitted, training: Training) -> Problem:
    """The rows held, under today's ``class_weight`` and ``half_life``."""
    rows, statistics, weighting = training.rows, training.statistics, training.weighting
    spans, timeline = spans_of(estimator, state.time_unit), training.timeline
    if (half_life := spans and spans.half_life) != training.half_life:
        weighting = weights.choose_weighting(rows, weighting, half_life, timeline and timeline.now)
        rows = weights.reweigh(rows, training.weighting, weighting)
        statistics = TargetStatistics.of(rows, state.targets.n_codes)
    class_weight = _class_weights(estimator, state.targets, statistics)
    return Problem(rows, statistics, state.targets, class_weight, _scale(weighting, timeline))


def change_rows(
    estimator: Any, before: Training | None, plan: Plan, x: Table | None, n_codes: int
) -> Step:
    if before is None:
        assert plan.new is not None
        step = _new_store(storage_of(estimator), plan, x, plan.new)
        return step._replace(change=None) if plan.call.method == "fit" else step
    (rows, added), removed, forgotten = _rows_after(before, plan, x), None, None
    if len(plan.leaving):
        removed = before.rows.at(plan.leaving)
        if len(plan.withdrawn) == removed.size:
            forgotten = removed.serial
        elif len(plan.withdrawn):
            forgotten = removed.serial[np.searchsorted(plan.leaving, plan.withdrawn)]
    change, old = Change(added, removed, forgotten), before.weighting
    # After a rollback, not even the rounding error of a running total may come from those rows.
    rolls_back = forgotten is not None and estimator.forget == "rollback"
    if plan.half_life == (old and old.half_life) and not rolls_back:
        statistics = before.statistics.after(change, rows, n_codes)
        total = sum(statistics.weight.tolist())
        is_in_range = weights.MIN_TOTAL <= total <= weights.MAX_TOTAL
        if is_in_range or (old is None and not statistics.weighted_count.any()):
            return Step(rows, statistics, old, change, is_recounted=False)
    step = recount(rows, old, plan, n_codes)
    if added is not None and plan.new is not None:
        added = added._replace(weight=plan.new.for_store(step.weighting)[0])
    if removed is not None:
        weight = weights.weights_at(before.rows, plan.leaving, old, step.weighting)
        removed = removed._replace(weight=weight)
    return step._replace(change=Change(added, removed, forgotten))


def recount(rows: Rows, old: Weighting | None, plan: Plan, n_codes: int) -> Step:
    """These rows, which are held under ``old``, as a ``fit`` would weigh and count them."""
    weighting = weights.choose_weighting(
        rows, old, plan.half_life, plan.timeline and plan.timeline.now
    )
    rows = weights.reweigh(rows, old, weighting)
    return Step(rows, TargetStatistics.of(rows, n_codes), weighting, None)


def train(
    estimator: Any,
    model: Model,
    targets: Targets,
    id_kind: IdKind,
    before: Training | None,
    plan: Plan,
    step: Step,
) -> Result:
    """Run one stage."""
    rows, statistics, weighting, change, is_recounted = step
    number = 1 if before is None or change is None else before.stage + 1
    if before is None or (change is None and isinstance(estimator.random_state, int | np.integer)):
        seed = new_seed(estimator)
    else:
        seed = before.seed
    targets = targets.prune(statistics)
    class_weight = getattr(estimator, "class_weight", None)
    if class_weight is not None:
        class_weight = targets.class_weights(class_weight, statistics)
    scale = _scale(weighting, plan.timeline) if weighting else 1.0
    problem = Problem(rows, statistics, targets, class_weight, scale)
    if plan.call.method == "fit" and not problem.active_codes():
        raise ValueError("Every row's weight is zero: at least one must be a non-zero number.")

    stage = Stage(number, change, seed, Settings._make(_settings_of(estimator)))
    if estimator.verbose:
        with progress_bar(estimator.verbose, plan.call.method) as progress:
            model, report = model.advance(estimator, problem, stage, progress)
    else:
        model, report = model.advance(estimator, problem, stage, None)
    remembers, removes = False, len(plan.leaving) > 0
    if before is not None and not is_recounted:
        remembers = before.statistics_remember_removed or removes
    if remembers and report.anchor_moved and not removes:
        # A copy saved now keeps this anchor, and must have the same totals to go on the same way.
        statistics, remembers = TargetStatistics.of(rows, targets.n_codes), False
    n_evals = report.n_evals + (before.n_grad_evals if before else 0)
    history = before.history if before else History()
    if before and (change is None or len(plan.withdrawn)):
        history = history.forget_losses()  # the weights behind every one had learnt from the rows
    elif change and change.removed:
        history = history.forget_losses(int(change.removed.serial[-1]))
    training = Training(
        rows=rows,
        statistics=statistics,
        statistics_remember_removed=remembers,
        class_weight=class_weight,
        id_kind=id_kind,
        seed=seed,
        stage=number,
        n_grad_evals=n_evals,
        history=history.append(describe_call(before, plan.call, rows.size, report)),
        timeline=plan.timeline,
        weighting=weighting,
    )
    return Result(Fitted(model, targets, training), report.warning, plan.warnings)


class Stages:
    """Several stages that make up one call, and one line of the history."""

    def __init__(self, before: Training | None) -> None:
        self._before = before
        self._records: list[Record] = []
        self._notices: dict[str, None] = {}

    def record(self, result: Result) -> Fitted:
        assert result.state is not None
        assert result.state.training is not None
        self._last = result.state, result.state.training, result.warning
        self._records.append(result.state.training.history.last)
        self._notices |= dict.fromkeys(result.notices)
        return result.state

    def as_one(self, call: Call) -> Result:
        (state, training, warning), records = self._last, self._records
        scored = [(one.new_loss, one.n_added) for one in records if one.new_loss is not None]
        losses, counts = zip(*scored, strict=True) if scored else ((), ())
        report = Report(
            sum(one.n_grad_evals for one in records),
            any(one.anchor_moved for one in records),
            gap_bound=records[-1].gap_bound,
            new_loss=float(np.average(losses, weights=counts)) if scored else None,
        )
        before, history = self._before, History()
        if before is not None:  # the stages have numbered themselves as calls
            marks = training.history
            history = replace(
                before.history,
                last_forgotten_call=min(marks.last_forgotten_call, before.history.last.call),
                last_forgotten_serial=marks.last_forgotten_serial,
            )
        history = history.append(describe_call(before, call, training.rows.size, report))
        training = replace(training, history=history)
        return Result(replace(state, training=training), warning, tuple(self._notices))


def _in_stages(estimator: Any, state: Fitted, plan: Plan, x: Table | None) -> Result:
    """A stage reads the rows that leave. The newest go first, so the other slots stay valid."""
    assert state.training is not None
    stages, step, part = Stages(state.training), state.training.rows.max_take, plan
    for start in reversed(range(0, len(plan.leaving), step)):
        leaving = plan.leaving[start : start + step]
        part = part._replace(leaving=leaving, withdrawn=np.intersect1d(leaving, plan.withdrawn))
        state = stages.record(run(estimator, state, part, x))
        part = part._replace(new=None)
    return stages.as_one(plan.call)


def _new_store(storage: Storage, plan: Plan, x: Table, held: Contents) -> Step:
    check_length(held.y, x.shape[0], "y")
    given = {"weight": held.weight, "time": held.times}
    weighting = weights.choose_weighting(
        given, None, plan.half_life, plan.timeline and plan.timeline.now
    )
    fields = fields_of(x, held.y, *held.for_store(weighting))
    rows = storage._hold([fields], len(held.y))
    added = Batch(*(fields[name] for name in Batch._fields))
    return Step(rows, TargetStatistics.of(rows, held.targets.n_codes), weighting, Change(added))


def _rows_after(before: Training, plan: Plan, x: Table | None) -> tuple[Rows, Batch | None]:
    """Under the weighting of ``before``, and with the batch that was added."""
    rows, added, new = before.rows, None, plan.new
    if new is not None and len(new.y):
        rows, added = rows.add(x, new.y, *new.for_store(before.weighting))
    return rows.without(plan.leaving) if len(plan.leaving) else rows, added


def _has_work(estimator: Any, state: Fitted, targets: Targets, method: str) -> bool:
    """Whether a call that changes no row must train all the same, for new classes or parameters."""
    model, training, known = state.model, state.training, state.targets
    assert training is not None
    if getattr(targets, "declared", ()) != getattr(known, "declared", ()):
        return True
    if not isinstance(model, LinearModel):
        return method == "partial_unfit" and bool(cast(Any, model).owes_work(estimator))
    if estimator.solver != "auto":
        return False
    spans = spans_of(estimator, state.time_unit)
    if (spans and spans.half_life) != training.half_life:
        return True
    problem = current_problem(estimator, state, training)
    if model.gap_bound > model.tolerance(estimator, problem):
        return True
    same_weights = np.array_equal(problem.class_weight, training.class_weight)  # type: ignore[arg-type]
    return not same_weights or model.reshape_for(estimator, problem) is not model


def _idle(state: Fitted, before: Training, plan: Plan) -> Result:
    report = Report(gap_bound=before.history.last.gap_bound)
    history = before.history.append(describe_call(before, plan.call, before.rows.size, report))
    training = replace(before, history=history, timeline=plan.timeline)
    return Result(replace(state, training=training), None, plan.warnings)


def _class_weights(estimator: Any, targets: Targets, statistics: TargetStatistics) -> Array | None:
    return targets.class_weights(getattr(estimator, "class_weight", None), statistics)


def _scale(weighting: Weighting | None, timeline: Timeline | None) -> float:
    return 1.0 if weighting is None else weighting.scale(timeline and timeline.now)
