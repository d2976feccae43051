"""The three training calls, as functions from one state to the next.

None of them changes the state that it is given, so a call that fails has nothing to undo.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from sklearn.utils import check_random_state

from cfsm_sklearn._data.inputs import check_length, check_magnitude
from cfsm_sklearn._data.targets import Labels
from cfsm_sklearn._estimators.contents import Contents
from cfsm_sklearn._estimators.removal import Removal
from cfsm_sklearn._estimators.state import HISTORY_LENGTH, Fitted, Record, Training
from cfsm_sklearn._feedback import progress_bar
from cfsm_sklearn._model import Model, Problem, Report
from cfsm_sklearn._paper.stage import Settings, Stage
from cfsm_sklearn._rows import MEMORY, Batch, Change, MemoryRows, Rows, Storage
from cfsm_sklearn._rows.base import Fields
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Table

_settings_of = attrgetter(*Settings._fields)
AnyModel = TypeVar("AnyModel", bound=Model)


class Result(NamedTuple):
    #: None once no row is left.
    state: Fitted | None
    warning: str | None = None


class Call(NamedTuple):
    """What ``history_`` is told."""

    method: str
    n_added: int = 0
    n_missing: int = 0


def checked(estimator: Any, model: AnyModel, X: Any) -> tuple[AnyModel, Table]:
    """``X`` fit to train on, and the model with what a first ``X`` fixes."""
    model, x = model.check_rows(X, type(estimator).__name__)
    check_magnitude(x, "X")
    return model, x


def add(
    estimator: Any, model: Model, before: Training | None, call: Call, x: Table, new: Contents
) -> Result:
    """``fit`` or ``partial_fit``."""
    rows, change = _grown(estimator, before.rows if before else None, x, new)
    state = Fitted(model, new.targets, before)
    return _run_stage(
        estimator, state, rows, None if call.method == "fit" else change, new.id_kind, call
    )


def add_blocks(
    estimator: Any,
    state: Fitted,
    method: str,
    blocks: Iterable[tuple[Any, dict[str, Any]]],
    classes: Any,
) -> Result:
    """``add``, for rows that come in blocks. ``fit`` trains once, and ``partial_fit`` on each."""
    model, rows, results, n_added = state.model, None, _Stages(state.training), 0
    known: Fitted | Contents = state
    for X, columns in blocks:
        try:
            model, x = checked(estimator, model, X)
            known = new = Contents.checked(known, x.shape[0], classes=classes, **columns)
        except ValueError as error:
            error.add_note(f"This is about the block that begins at row {n_added} of X.")
            raise
        n_added += x.shape[0]
        if method == "fit":
            rows, _ = _grown(estimator, rows, x, new)
        else:
            known = state = results.record(
                add(estimator, model, state.training, Call(method, x.shape[0]), x, new)
            )
            model = state.model
    if method != "fit":
        return results.as_one() if n_added else Result(state if state.training else None)
    if rows is None:
        raise ValueError("X has 0 samples, and at least 1 is required.")
    state = Fitted(model, known.targets, None)
    return _run_stage(estimator, state, rows, None, known.id_kind, Call(method, n_added))


def remove(estimator: Any, state: Fitted, removal: Removal) -> Result:
    """``partial_unfit``."""
    before, slots, call = state.training, removal.slots, Call("partial_unfit", 0, removal.n_missing)
    assert before is not None
    if not len(slots):
        report = Report(gap_bound=before.history[-1].gap_bound)
        history = _logged(before, call, before.rows.size, report)
        return Result(replace(state, training=replace(before, history=history)))
    if len(slots) == before.rows.size:
        return Result(None)
    if estimator.forget == "retrain":
        return retrain(estimator, state, before.rows.without(slots), before, call)
    if len(slots) <= (step := before.rows.max_take):
        change = Change(removed=before.rows.at(slots))
        return _run_stage(
            estimator, state, before.rows.without(slots), change, before.id_kind, call
        )
    # A stage reads the rows that leave. The newest go first, so that the other slots stay valid.
    results = _Stages(before)
    for start in reversed(range(0, len(slots), step)):
        state = results.record(
            remove(estimator, state, removal._replace(slots=slots[start : start + step]))
        )
    return results.as_one()


def retrain(
    estimator: Any, state: Fitted, rows: Rows, before: Training | None, call: Call
) -> Result:
    """Train as a ``fit`` on these rows would, which are held in ``state``'s codes."""
    targets, recode = state.targets, None
    if isinstance(targets, Labels):
        held = np.flatnonzero(TargetStatistics.of(rows, targets.n_codes).held)
        recode = np.zeros(targets.n_codes, np.int32)
        targets, recode[held] = targets.relearn(held)

    def renumbered() -> Iterator[Fields]:
        start = 0
        for block in rows.fields():
            y = block["y"] if recode is None else recode[block["y"]]
            yield {**block, "y": y, "serial": np.arange(start, start := start + len(y))}

    fresh = storage_of(estimator)._hold(renumbered(), rows.size)
    blank = Fitted(state.model.restarted(), targets, before)
    return _run_stage(estimator, blank, fresh, None, state.id_kind, call)


def restart(
    estimator: Any, model: Model, before: Training | None, call: Call, x: Table, held: Contents
) -> Result:
    """Train as ``fit`` does on the rows held, and go on with the history."""
    check_length(held.y, x.shape[0], "y")
    state = Fitted(model, held.targets, before)
    return _run_stage(
        estimator,
        state,
        MemoryRows.copying([held.beside(x)], len(held.y)),
        None,
        held.id_kind,
        call,
    )


def adopt(model: Model, x: Table, held: Contents, seed: int, n_evals: int) -> Fitted:
    """The state of an estimator whose ``model`` was trained on these rows by other means."""
    rows = MemoryRows.copying([held.beside(x)], len(held.y))
    history = _logged(None, Call("adapt", rows.size), rows.size, Report(n_evals))
    statistics = TargetStatistics.of(rows, held.targets.n_codes)
    training = Training(rows, statistics, False, None, held.id_kind, seed, 1, n_evals, history)
    return Fitted(model, held.targets, training)


def storage_of(estimator: Any) -> Storage:
    return estimator.storage or MEMORY


def _grown(estimator: Any, before: Rows | None, x: Table, new: Contents) -> tuple[Rows, Change]:
    """With these rows, and without any that they push out of the window."""
    n_rows = x.shape[0]
    check_length(new.y, n_rows, "y")
    new = new.last(estimator.max_samples)
    x = x if len(new.y) == n_rows else x[n_rows - len(new.y) :]
    if before is None:
        fields = new.beside(x)
        added = Batch(x, new.y, new.weight, fields["serial"])
        return storage_of(estimator)._hold([fields], added.size), Change(added)
    rows, added = before.add(x, new.y, new.weight, new.ids, new.raw)
    excess = rows.size - (estimator.max_samples or rows.size)
    if excess <= 0:
        return rows, Change(added)
    slots = rows.oldest(excess)
    return rows.without(slots), Change(added, rows.at(slots))


class _Stages:
    """Several stages that make up one call, and one line of the history."""

    def __init__(self, before: Training | None) -> None:
        self._before = before
        self._records: list[Record] = []

    def record(self, result: Result) -> Fitted:
        assert result.state is not None
        assert result.state.training is not None
        self._last = result.state, result.state.training, result.warning
        self._records.append(result.state.training.history[-1])
        return result.state

    def as_one(self) -> Result:
        (state, training, warning), records = self._last, self._records
        call = Call(records[0].method, sum(one.n_added for one in records), records[0].n_missing)
        report = Report(
            sum(one.n_grad_evals for one in records),
            any(one.anchor_moved for one in records),
            gap_bound=records[-1].gap_bound,
        )
        history = _logged(self._before, call, training.rows.size, report)
        return Result(replace(state, training=replace(training, history=history)), warning)


def _run_stage(
    estimator: Any,
    state: Fitted,
    rows: Rows,
    change: Change | None,
    id_kind: str | None,
    call: Call,
) -> Result:
    """Train on ``rows``: from the start if ``change`` is None, else for one stage."""
    before, n_codes = state.training, state.targets.n_codes
    if before is None or change is None:
        statistics, remembers, number = TargetStatistics.of(rows, n_codes), False, 1
    else:
        statistics, number = before.statistics.after(change, rows, n_codes), before.stage + 1
        remembers = before.statistics_remember_removed or change.removed is not None
    if before is None or (change is None and isinstance(estimator.random_state, int | np.integer)):
        seed = new_seed(estimator)
    else:
        seed = before.seed
    targets = state.targets.pruned(statistics)
    class_weight = targets.class_weights(getattr(estimator, "class_weight", None), statistics)
    problem = Problem(rows, statistics, targets, class_weight)
    if call.method == "fit" and not problem.active_codes():
        raise ValueError("Every row's weight is zero: at least one must be a non-zero number.")

    settings = Settings(*_settings_of(estimator))
    stage = Stage(number, change, seed, settings)
    with progress_bar(estimator.verbose, call.method) as progress:
        model, report = state.model.advance(estimator, problem, stage, progress)
    if remembers and report.anchor_moved and not stage.removes:
        # A copy saved now keeps this anchor, and must have the same totals to go on the same way.
        statistics, remembers = TargetStatistics.of(rows, n_codes), False
    n_evals = report.n_evals + (before.n_grad_evals if before else 0)
    training = Training(
        rows,
        statistics,
        remembers,
        class_weight,
        id_kind,
        seed,
        number,
        n_evals,
        _logged(before, call, rows.size, report),
    )
    return Result(Fitted(model, targets, training), report.warning)


def new_seed(estimator: Any) -> int:
    return int(check_random_state(estimator.random_state).randint(2**31 - 1))


def _logged(
    before: Training | None, call: Call, n_samples: int, report: Report
) -> tuple[Record, ...]:
    history, held = (before.history, before.rows.size) if before else ((), 0)
    number, n_removed = history[-1].call + 1 if history else 1, held + call.n_added - n_samples
    counts = call.n_added, n_removed, call.n_missing, n_samples, report.n_evals
    record = Record(number, call.method, *counts, report.anchor_moved, report.gap_bound)
    return history[1 - HISTORY_LENGTH :] + (record,)  # noqa: RUF005
