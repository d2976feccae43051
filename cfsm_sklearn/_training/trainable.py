"""The one path of a training call: validate, plan, update, commit.

An estimator and a pipeline differ only in how they read ``X`` and turn it into features.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from cfsm_sklearn._data.blocks import is_lazy
from cfsm_sklearn._data.datasets import unpack_dataset
from cfsm_sklearn._data.ids import check_order
from cfsm_sklearn._data.inputs import has_no_rows
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._training import lazy, plans
from cfsm_sklearn._training.calls import Result
from cfsm_sklearn._training.commits import Assignment, commit
from cfsm_sklearn._training.contents import Contents
from cfsm_sklearn._training.history import History, Record, describe_call
from cfsm_sklearn._training.plans import Call, Plan
from cfsm_sklearn._training.removal import Removal, Request, asks_for_nothing, find
from cfsm_sklearn._training.state import Fitted

_LOGGER = logging.getLogger("cfsm_sklearn")


class Given(NamedTuple):
    """The arguments that come with some rows."""

    y: Any
    sample_weight: Any = None
    sample_ids: Any = None
    timestamps: Any = None
    classes: Any = None
    if_held: str = "add"
    #: What a pipeline's transformers have requested.
    metadata: Mapping[str, Any] = {}


class Trainable:
    """A subclass supplies the methods at the end."""

    #: The estimator whose ``_state`` has the rows.
    _holder: Any
    #: Gives what a call holds until it has ended, so that threads take turns.
    _take_turn: Callable[..., AbstractContextManager[Any]]

    def _add(self, method: str, X: Any, given: Given) -> Self:
        with self._take_turn():
            call = Call(method, time.perf_counter())
            estimator, state = self._begin(method)
            if given.if_held != "add":
                plans.check_if_held(given.if_held)
            known = state or estimator._make_blank()
            if type(X) is not np.ndarray or not X.size:
                if estimator.storage is not None and is_lazy(X):
                    result = lazy.add(estimator, known, call, X, given[:4], *given[4:6])
                    return self._commit(call, result)
                X, given = _gather(X, given)
                check_order(X, sample_ids=given.sample_ids, timestamps=given.timestamps)
                if method != "fit" and has_no_rows(X) and has_no_rows(given.y):
                    return self._commit(call, None)
            known, rows = self._read(known, X, given.y, given.metadata)
            new = Contents.checked(known, rows.shape[0], given.y, given.classes, *given[1:4])
            plan = plans.plan_addition(estimator, known, new, method, given.if_held, call.started)
            return self._commit(plan.call, self._update(known, plan, rows))

    def _remove(self, X: Any, y: Any, ids: Any, before: Any, missing: str) -> Self:
        with self._take_turn():
            call = Call("partial_unfit", time.perf_counter())
            estimator, state = self._begin(call.method)
            X, y = unpack_dataset(X, y)
            is_void = asks_for_nothing(X, y, ids, missing, before)
            if is_void or (state is None and (missing == "ignore" or (X is None and ids is None))):
                return self._commit(call, None)
            state = state or self._holder._get_fitted()
            if X is None:
                removal = find(state, [Request(None, None, ids, before)], missing)
            else:
                removal = self._find(state, X, y, ids, missing)
            plan = plans.plan_removal(estimator, state, removal, call.method, call.started)
            return self._commit(plan.call, self._update(state, plan, None))

    def _refit(self) -> Self:
        with self._take_turn():
            started = time.perf_counter()
            estimator, state = self._begin("refit")
            state = state or self._holder._get_fitted()
            plan = plans.plan_removal(estimator, state, Removal(NO_SLOTS, 0), "refit", started)
            return self._commit(plan.call, self._update(state, plan, None))

    def _commit(self, call: Call, result: Result | None) -> Self:
        """Make the call take effect, all or nothing. None stands for a call with nothing to do."""
        if result is None:
            _LOGGER.info("%s on %s: no rows were given", call.method, type(self).__name__)
            return self
        for notice in result.notices:  # first, so that a warning turned into an error undoes it
            warn(notice)
        if result.warning:
            warn(result.warning, ConvergenceWarning)
        holder, state, past = self._holder, result.state, None
        old = holder._state and holder._state.training
        if state is None:
            history = old.history.forget_losses()
            history = history.append(describe_call(old, call, n_samples=0))
            past = history.to_plain()
        else:
            assert state.training is not None
            history = state.training.history
            if holder._past and call.method != "fit":
                history = History.from_plain(holder._past).extend(history)
                state = evolve(state, training=evolve(state.training, history=history))
        new = state.training if state else None
        attributes = {"_state": state, "_past": past}
        assignments, reports = self._assign(call.method, attributes), []
        if _LOGGER.isEnabledFor(logging.INFO):
            reports.append(partial(self._log, history.last, result.refitted))
        commit(old and old.rows, new.rows if new else None, assignments, reports)
        return self

    def _log(self, record: Record, refitted: tuple[str, ...]) -> None:
        counts = {name: value for name, value in record._asdict().items() if name[:2] == "n_"}
        _LOGGER.info(
            "%s on %s: %s, gap_bound=%s, seconds=%.3g, refitted=[%s]",
            record.method,
            type(self).__name__,
            ", ".join(f"{name}={count}" for name, count in counts.items()),
            None if record.gap_bound is None else format(record.gap_bound, ".2g"),
            record.seconds,
            ", ".join(refitted),
        )

    def _begin(self, method: str) -> tuple[Any, Fitted | None]:
        """Check the parameters. Return the estimator that has them, and the state to go on from."""
        raise NotImplementedError

    def _read(
        self, state: Fitted, X: Any, y: Any, metadata: Mapping[str, Any]
    ) -> tuple[Fitted, Any]:
        """Return ``state`` with what a first ``X`` fixes, and ``X`` in the form that is held."""
        raise NotImplementedError

    def _find(self, state: Fitted, X: Any, y: Any, ids: Any, missing: str) -> Removal:
        """Find held rows by value."""
        raise NotImplementedError

    def _update(self, state: Fitted, plan: Plan, rows: Any) -> Result:
        """Carry out the plan, and change nothing. ``rows`` are from ``_read``."""
        raise NotImplementedError

    def _assign(self, method: str, attributes: dict[str, Any]) -> list[Assignment]:
        """List what the commit sets, given the new attributes of the holder."""
        raise NotImplementedError


def _gather(X: Any, given: Given) -> tuple[Any, Given]:
    """Read a Dask collection or a torch ``Dataset`` into memory."""
    if is_lazy(X):
        X, columns = lazy.compute_together(X, given[:4])
        return X, Given(*columns, *given[4:])
    X, y = unpack_dataset(X, given.y)
    return X, given if y is given.y else given._replace(y=y)
