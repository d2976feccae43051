"""The three training calls, as functions from one state to the next.

None of them changes the state that it is given, so a call that fails has nothing to undo.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from sklearn.utils import check_random_state

from cfsm_sklearn._estimators.contents import Contents, Removal
from cfsm_sklearn._estimators.inputs import check_length, check_magnitude
from cfsm_sklearn._estimators.state import (
    HISTORY_LENGTH,
    Fitted,
    Model,
    Problem,
    Record,
    Report,
    Training,
)
from cfsm_sklearn._objectives.tally import Tally
from cfsm_sklearn._rows import Change, Rows
from cfsm_sklearn._solvers.base import Settings, Stage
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
    n_rows = x.shape[0]
    check_length(new.y, n_rows, "y")
    new = new.last(estimator.max_samples)
    x = x if len(new.y) == n_rows else x[n_rows - len(new.y) :]
    if before is None:
        rows = Rows.of(x, *new[:4])
        change = None if call.method == "fit" else Change(rows.at(slice(0, rows.size)))
    else:
        rows, added = before.rows.add(x, *new[:4])
        excess = rows.size - (estimator.max_samples or rows.size)
        rows, removed = rows.drop(rows.oldest(excess)) if excess > 0 else (rows, None)
        change = Change(added, removed)
    state = Fitted(model, new.targets, before)
    return _run_stage(estimator, state, rows, change, new.id_kind, call)


def remove(estimator: Any, state: Fitted, removal: Removal) -> Result:
    """``partial_unfit``."""
    before, call = state.training, Call("partial_unfit", 0, removal.n_missing)
    assert before is not None
    if not len(removal.slots):
        history = _logged(before, call, before.rows.size, Report())
        return Result(replace(state, training=replace(before, history=history)))
    if len(removal.slots) == before.rows.size:
        return Result(None)
    rows, removed = before.rows.drop(removal.slots)
    if estimator.forget != "retrain":
        return _run_stage(estimator, state, rows, Change(removed=removed), before.id_kind, call)
    return retrain(estimator, state, rows, before, call)


def retrain(
    estimator: Any, state: Fitted, rows: Rows, before: Training | None, call: Call
) -> Result:
    """``restart`` on rows that are held in ``state``'s codes."""
    assert state.training is not None
    held = Contents.of(rows, state.targets, state.training.id_kind).relearnt()
    return restart(estimator, state.model.restarted(), before, call, rows.values("x"), held)


def restart(
    estimator: Any, model: Model, before: Training | None, call: Call, x: Table, held: Contents
) -> Result:
    """Train as ``fit`` does on the rows held, and go on with the history."""
    check_length(held.y, x.shape[0], "y")
    state = Fitted(model, held.targets, before)
    return _run_stage(estimator, state, Rows.of(x, *held[:4]), None, held.id_kind, call)


def adopt(model: Model, x: Table, held: Contents, seed: int, n_evals: int) -> Fitted:
    """The state of an estimator whose ``model`` was trained on these rows by other means."""
    rows = Rows.of(x, *held[:4])
    history = _logged(None, Call("adapt", rows.size), rows.size, Report(n_evals))
    tally = Tally.of(rows, held.targets.n_codes)
    training = Training(rows, tally, False, None, held.id_kind, seed, 1, n_evals, history)
    return Fitted(model, held.targets, training)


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
        tally, remembers, number = Tally.of(rows, n_codes), False, 1
    else:
        tally, number = before.tally.after(change, rows, n_codes), before.stage + 1
        remembers = before.tally_remembers_removed or change.removed is not None
    if before is None or (change is None and isinstance(estimator.random_state, int | np.integer)):
        seed = new_seed(estimator)
    else:
        seed = before.seed
    targets = state.targets.pruned(tally)
    class_weight = targets.class_weights(getattr(estimator, "class_weight", None), tally)
    problem = Problem(rows, tally, targets, class_weight)
    if call.method == "fit" and not problem.active_codes():
        raise ValueError("Every row's weight is zero: at least one must be a non-zero number.")

    settings = Settings(*_settings_of(estimator))
    stage = Stage(number, change, seed, settings)
    with progress_bar(estimator.verbose, call.method) as progress:
        model, report = state.model.advance(estimator, problem, stage, progress)
    if remembers and report.anchor_moved and not stage.removes:
        # A copy saved now keeps this anchor, and must have the same totals to go on the same way.
        tally, remembers = Tally.of(rows, n_codes), False
    n_evals = report.n_evals + (before.n_grad_evals if before else 0)
    training = Training(
        rows,
        tally,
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
    record = Record(number, call.method, *counts, report.anchor_moved)
    return history[1 - HISTORY_LENGTH :] + (record,)  # noqa: RUF005


def progress_bar(
    verbose: int, method: str, unit: str = "gradients"
) -> AbstractContextManager[Callable[[int], Any] | None]:
    return _bar(method, unit, delay=int(verbose == 1)) if verbose else nullcontext()


@contextmanager
def _bar(method: str, unit: str, delay: int) -> Iterator[Callable[[int], Any]]:
    from tqdm.auto import tqdm

    with tqdm(desc=method, unit=f" {unit}", unit_scale=True, delay=delay) as bar:
        yield bar.update
