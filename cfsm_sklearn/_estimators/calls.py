"""The three training calls, as functions from one state to the next.

None of them changes the state that it is given, so a call that fails has nothing to undo.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from cfsm_sklearn._estimators.inputs import check_ids, check_length, check_magnitude, check_weights
from cfsm_sklearn._estimators.state import HISTORY_LENGTH, Fitted, Problem, Record, Training
from cfsm_sklearn._objectives.tally import Tally
from cfsm_sklearn._rows import Change, Rows
from cfsm_sklearn._rows.search import find_ids, find_values
from cfsm_sklearn._solvers.base import Settings, Stage
from cfsm_sklearn._typing import Array, Table


class Result(NamedTuple):
    #: None once no row is left.
    state: Fitted | None
    warning: str | None = None


def add(
    estimator: Any,
    state: Fitted,
    method: str,
    X: Any,
    y: Any,
    classes: Any,
    sample_weight: Any,
    sample_ids: Any,
) -> Result:
    """``fit`` or ``partial_fit``. ``state`` has no training part at the start."""
    owner, before = type(estimator).__name__, state.training
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
    model, x = state.model.check_rows(X, owner)
    check_magnitude(x, "X")
    targets, codes = state.targets.learn(y, classes)
    n_rows = x.shape[0]
    check_length(codes, n_rows, "y")
    weight = check_weights(sample_weight, n_rows)
    ids, id_kind = None, before.id_kind if before else None
    if isinstance(sample_ids, Set):
        raise ValueError("sample_ids is a set, which has no order. Pass one id a row, in a list.")
    if sample_ids is not None:
        ids, id_kind = check_ids(sample_ids, id_kind)
        check_length(ids, n_rows, "sample_ids")

    new: tuple[Table, Array, Array, Array | None] = (x, codes, weight, ids)
    if estimator.max_samples and n_rows > estimator.max_samples:
        last = slice(n_rows - estimator.max_samples, n_rows)
        new = (x[last], codes[last], weight[last], None if ids is None else ids[last])
    if before is None:
        rows = Rows.of(*new)
        change = None if method == "fit" else Change(rows.at(slice(0, rows.size)))
    else:
        rows, added = before.rows.add(*new)
        excess = rows.size - (estimator.max_samples or rows.size)
        rows, removed = rows.drop(rows.oldest(excess)) if excess > 0 else (rows, None)
        change = Change(added, removed)
    state = Fitted(model, targets, before)
    return _run_stage(estimator, state, rows, change, id_kind, method, n_rows, 0)


def remove(estimator: Any, state: Fitted, X: Any, y: Any, sample_ids: Any, missing: str) -> Result:
    """``partial_unfit``."""
    before = state.training
    assert before is not None
    slots, n_missing = _find(type(estimator).__name__, state, X, y, sample_ids, missing)
    if not len(slots):
        record = _record(before, "partial_unfit", 0, n_missing, before.rows.size, 0, False)
        return Result(replace(state, training=replace(before, history=_logged(before, record))))
    if len(slots) == before.rows.size:
        return Result(None)
    excess = before.rows.size - len(slots) - (estimator.max_samples or before.rows.size)
    if excess > 0:  # max_samples was lowered since the last call
        slots = np.union1d(
            slots, np.setdiff1d(before.rows.oldest(excess + len(slots)), slots)[:excess]
        )
    rows, removed = before.rows.drop(slots)
    change = Change(removed=removed)
    if estimator.forget != "retrain":
        return _run_stage(
            estimator, state, rows, change, before.id_kind, "partial_unfit", 0, n_missing
        )
    targets, codes = state.targets.relearn(rows.values("y"))
    rows = Rows.of(rows.values("x"), codes, rows.values("weight"), rows.ids())
    state = Fitted(state.model.restarted(), targets, before)
    return _run_stage(estimator, state, rows, None, before.id_kind, "partial_unfit", 0, n_missing)


def _find(
    owner: str, state: Fitted, X: Any, y: Any, sample_ids: Any, missing: str
) -> tuple[Array, int]:
    """The slots to drop, and how many requests matched nothing."""
    assert state.training is not None
    rows, ids = state.training.rows, None
    if sample_ids is not None:
        ids, _ = check_ids(sample_ids, state.training.id_kind)
    if X is None:
        assert ids is not None
        slots, absent = find_ids(rows, ids)
        asked = f"{len(set(ids))} ids"
        first = f"sample_ids[{absent[0]}] = {ids[absent[0]]!r}" if absent else ""
    else:
        _, x = state.model.check_rows(X, owner)
        codes = state.targets.encode(y)
        check_length(codes, x.shape[0], "y")
        slots, absent = find_values(rows, x, codes, ids, not isinstance(sample_ids, Set))
        asked, first = f"{len(codes)} rows", f"row {absent[0]} of X" if absent else ""
    if absent and missing == "raise":
        hint = ""
        if ids is not None and state.training.id_kind is None:
            hint = " No row was added with sample_ids."
        elif X is not None:
            hint = " A row must equal a held one exactly, label included."
        raise ValueError(
            f"{len(absent)} of the {asked} to remove {'is' if len(absent) == 1 else 'are'} not "
            f"held; the first is {first}.{hint} Nothing was removed. Pass missing='ignore' to "
            "skip what is not held."
        )
    return slots, len(absent)


def _run_stage(
    estimator: Any,
    state: Fitted,
    rows: Rows,
    change: Change | None,
    id_kind: str | None,
    method: str,
    n_added: int,
    n_missing: int,
) -> Result:
    """Train on ``rows``: from the start if ``change`` is None, else for one stage."""
    before, n_codes = state.training, state.targets.n_codes
    if before is None or change is None:
        tally, remembers, number = Tally.of(rows, n_codes), False, 1
    else:
        tally, number = before.tally.after(change, rows, n_codes), before.stage + 1
        remembers = before.tally_remembers_removed or change.removed is not None
    if before is None or (change is None and isinstance(estimator.random_state, int | np.integer)):
        seed = int(check_random_state(estimator.random_state).randint(2**31 - 1))
    else:
        seed = before.seed
    targets = state.targets.pruned(tally)
    class_weight = targets.class_weights(getattr(estimator, "class_weight", None), tally)
    problem = Problem(rows, tally, targets, class_weight)
    if method == "fit" and not problem.active_codes():
        raise ValueError("Every row's weight is zero: at least one must be a non-zero number.")

    settings = Settings(*(getattr(estimator, name) for name in Settings._fields))
    stage = Stage(number, change, seed, settings)
    with _progress(estimator.verbose, method) as progress:
        model, report = state.model.advance(estimator, problem, stage, progress)
    if remembers and report.anchor_moved and not stage.removes:
        # A copy saved now keeps this anchor, and must have the same totals to go on the same way.
        tally, remembers = Tally.of(rows, n_codes), False
    record = _record(
        before, method, n_added, n_missing, rows.size, report.n_evals, report.anchor_moved
    )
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
        _logged(before, record),
    )
    return Result(Fitted(model, targets, training), report.warning)


def _record(
    before: Training | None,
    method: str,
    n_added: int,
    n_missing: int,
    n_samples: int,
    n_evals: int,
    anchor_moved: bool,
) -> Record:
    call, held = (before.history[-1].call + 1, before.rows.size) if before else (1, 0)
    n_removed = held + n_added - n_samples
    return Record(call, method, n_added, n_removed, n_missing, n_samples, n_evals, anchor_moved)


def _logged(before: Training | None, record: Record) -> tuple[Record, ...]:
    return (before.history[1 - HISTORY_LENGTH :] if before else ()) + (record,)


@contextmanager
def _progress(verbose: int, method: str) -> Iterator[Callable[[int], Any] | None]:
    if not verbose:
        yield None
        return
    from tqdm.auto import tqdm

    delay = 1 if verbose == 1 else 0
    with tqdm(desc=method, unit=" gradients", unit_scale=True, delay=delay) as bar:
        yield bar.update
