"""All that a pipeline asks of its last step. The pipeline knows rows only by their serial numbers.

A call first plans an ``Edit``, which needs no features. The pipeline then makes the features, and
trains in one of three ways: on those of the added rows, on new ones for all the rows from the
present weights, or on new ones from the start.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.utils import Bunch

from cfsm_sklearn._data.blocks import is_lazy
from cfsm_sklearn._data.ids import fields_of_ids
from cfsm_sklearn._estimators import calls, held, lazy, plans
from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._estimators.commits import Assignment
from cfsm_sklearn._estimators.contents import Contents
from cfsm_sklearn._estimators.linear import LinearModel
from cfsm_sklearn._estimators.removal import Removal, Request, find
from cfsm_sklearn._estimators.state import Fitted, Record, Training
from cfsm_sklearn._estimators.turns import lock_of
from cfsm_sklearn._model import Model
from cfsm_sklearn._rows import MemoryRows
from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._rows.segments import Segments
from cfsm_sklearn._typing import Array, Table


class ColumnMap(NamedTuple):
    """New column ``j`` is ``scale[j]`` times old column ``source[j]``, plus ``shift[j]``.

    It carries the weights over, so a wrong one costs only time. A new column has the source -1.
    """

    source: Array
    scale: Array
    shift: Array

    @classmethod
    def of(cls, source: Array) -> ColumnMap:
        return cls(source, np.ones(len(source)), np.zeros(len(source)))

    def keeps_places(self, width: int) -> bool:
        return bool(np.array_equal(self.source, np.arange(width)))


class Given(NamedTuple):
    """The arguments that come with some rows."""

    y: Any
    sample_weight: Any = None
    sample_ids: Any = None
    timestamps: Any = None
    classes: Any = None
    if_held: str = "add"

    def computed(self, X: Any) -> tuple[Any, Given]:
        """With Dask's collections read into memory."""
        if not is_lazy(X):
            return X, self
        X, columns = lazy.computed(X, self[:4])
        return X, Given(*columns, self.classes, self.if_held)


class Matches(NamedTuple):
    """The held rows that equal one of some raw rows. Equal rows share a group number."""

    #: For each row asked for; -1 where none is equal.
    asked: Array
    #: The serials of the held rows, ascending, and the group of each.
    serials: Array
    groups: Array


class Mark(NamedTuple):
    """Tells whether an estimator has been trained since."""

    last_call: Record
    next_serial: int

    @classmethod
    def of(cls, training: Training) -> Mark:
        return cls(training.history.last, training.rows.next_serial)


class Pending(NamedTuple):
    """A call that has been carried out, and has not taken effect."""

    estimator: CSVRGEstimator
    result: calls.Result

    @property
    def mark(self) -> Mark:
        assert self.result.state is not None
        assert self.result.state.training is not None
        return Mark.of(self.result.state.training)

    def previewed(self) -> CSVRGEstimator:
        """The estimator with its new state. Only for a new one, which nobody else can see yet."""
        self.estimator._state = self.result.state
        return self.estimator

    def commit(self, *others: Assignment) -> None:
        self.estimator._commit(self.result, *others)


@dataclass(frozen=True)
class Edit:
    """The rows that a call adds and those that leave."""

    #: None before the first rows.
    _before: Fitted | None
    _plan: plans.Plan

    @property
    def method(self) -> str:
        return self._plan.call.method

    @property
    def entering(self) -> Array | None:
        """The positions of the call's rows that get in, or None for all."""
        return self._plan.entering

    @cached_property
    def added(self) -> Array:
        first = self._held.rows.next_serial if self._held else 0
        return np.arange(first, first + self._plan.n_entering)

    @cached_property
    def removed(self) -> Array:
        if self._held is None or not len(self._plan.leaving):
            return NO_SLOTS
        return self._held.rows.select(self._plan.leaving, ["serial"])["serial"]

    @property
    def is_idle(self) -> bool:
        return self._plan.is_idle

    @property
    def empties(self) -> bool:
        return self._plan.empties

    @property
    def retrains(self) -> bool:
        """Whether ``forget="retrain"`` applies."""
        return self._plan.retrains

    def y(self) -> Array:
        """Of all the rows held after the call."""
        return self._remaining.targets.decode(self._remaining.y)

    def sample_weight(self) -> Array:
        return self._remaining.weight

    def with_refit(self) -> Edit:
        """The same, with a line in the history that says so."""
        if self._held is None or self.method == "refit":
            return self
        call = self._plan.call._replace(method=f"{self.method} and refit")
        return replace(self, _plan=self._plan._replace(call=call))

    def with_warnings(self, *messages: str) -> Edit:
        return replace(self, _plan=self._plan._replace(warnings=(*self._plan.warnings, *messages)))

    @property
    def _held(self) -> Training | None:
        return self._before.training if self._before else None

    @cached_property
    def _remaining(self) -> Contents:
        return self._plan.remaining(self._before)


@dataclass(frozen=True)
class LastStep:
    #: Has the parameters.
    estimator: CSVRGEstimator
    #: Has the rows. It is another while the pipeline waits for a refit.
    holder: CSVRGEstimator

    @classmethod
    def checked(cls, estimator: Any, holder: CSVRGEstimator) -> LastStep:
        if not isinstance(estimator, CSVRGEstimator):
            raise ValueError(
                "The last step must be a CSVRGClassifier or CSVRGRegressor, got "
                f"{type(estimator).__name__}. {_advice(estimator)}"
            )
        estimator._check_params()
        if estimator.storage is not None:
            raise ValueError(
                "A refit needs every raw row in one process, so the last step cannot have a "
                "storage. Fit the transformers once, and give the estimator their output."
            )
        return cls(estimator, holder)

    @property
    def lock(self) -> threading.RLock:
        return lock_of(self.holder)

    @property
    def is_linear(self) -> bool:
        return self.estimator._is_tuned_linear

    def penalty_slack(self, pending: Pending | None = None) -> float:
        """By what share each feature's penalty may be off, with these weights or the pending ones.

        That is all that a wrong scale does, and an intercept takes up a wrong mean. A share ``s``
        moves the scores by at most ``s * sqrt(alpha) * |w| / 2`` in the Hessian's norm, to first
        order. This keeps that within ``sqrt(tol) / 2`` of the target's deviation.
        """
        estimator, state = self.estimator, pending.result.state if pending else self.holder._state
        if not estimator.fit_intercept or estimator.bounds is not None:
            return 0.0
        assert state is not None
        assert state.training is not None
        model = state.model
        assert isinstance(model, LinearModel)
        for_any_weights = 2 * math.sqrt(estimator.tol)
        if estimator.l1_ratio or getattr(estimator, "loss", "squared_error") != "squared_error":
            return for_any_weights
        statistics, coef = state.training.statistics, model.weights[:, :-1]
        is_regression = len(statistics.shift) and statistics.weighted_count[0]
        unit = statistics.target_variance if is_regression else 1.0
        penalty = max(model.alpha * float(np.vdot(coef, coef)) / unit, 1e-30)
        return max(math.sqrt(estimator.tol / penalty), for_any_weights)

    @property
    def needs_names(self) -> bool:
        return isinstance(self.estimator.bounds, Mapping)

    def adding(self, n_rows: int, given: Given, method: str, same_kind: bool) -> Edit:
        """``same_kind`` refuses a change between the linear model and a network."""
        started = time.perf_counter()
        state = None if method == "fit" else self.holder._settled(same_kind)
        y, weight, ids, times, classes, if_held = given
        known = state or self.estimator._blank()
        new = Contents.checked(known, n_rows, y, classes, weight, ids, times)
        plan = plans.adding(self.estimator, state, new, method, if_held, started=started)
        return Edit(state, plan)

    def removing(
        self, matches: Matches | None, y: Any, ids: Any, before: Any, missing: str, same_kind: bool
    ) -> Edit:
        started, state = time.perf_counter(), self._settled(same_kind)
        if matches is None:
            removal = find(state, [Request(None, None, ids, before)], missing)
        else:
            removal = _found(state, matches, y, ids, missing)
        return Edit(state, plans.removing(self.estimator, state, removal, started=started))

    def refitting(self) -> Edit:
        """Today's windows apply."""
        state = self._settled(same_kind=False)
        return Edit(state, plans.removing(self.estimator, state, Removal(NO_SLOTS, 0), "refit"))

    def advanced(self, edit: Edit, added: Any, names: Array | None) -> Pending:
        """Trained on, with the features of the added rows. Those held stay as they are."""
        assert edit._before is not None
        model, x = edit._before.model, None
        if added is not None:
            model, x = calls.checked(self.holder, model, added)
            _check_count(x, len(edit.added))
        state = replace(edit._before, model=_named(model, names))
        return Pending(self.holder, calls.run(self.holder, state, edit._plan, x))

    def remapped(self, edit: Edit, X: Any, columns: ColumnMap, names: Array | None) -> Pending:
        """A new linear estimator that starts from these weights, on new features for every row."""
        assert edit._before is not None
        old, twin = edit._before.model, _unfitted(self.estimator)
        new, x = calls.checked(twin, LinearModel(), X)
        assert isinstance(old, LinearModel)
        assert old.features is not None
        assert new.features is not None
        source, scale, shift = columns
        if len(source) != new.features.width:
            source, scale, shift = ColumnMap.of(np.full(new.features.width, -1))
        source = np.where(source < old.features.width, source, -1)
        model = _named(old.with_columns(new.features, source, scale, shift), names)
        state = replace(edit._before, model=model)
        return Pending(twin, calls.run_with_new_features(twin, state, edit._plan, x))

    def restarted(self, edit: Edit, X: Any, names: Array | None) -> Pending:
        """A clone, trained as by ``fit``. The rows' serials start again from 0."""
        return _restarted(clone(self.estimator), edit, X, names)

    def waiting(self, edit: Edit) -> Pending:
        """A stand-in that holds the rows while they have no features."""
        X = np.zeros((len(edit.sample_weight()), 1))
        return _restarted(type(self.estimator)(), edit, X, None)

    def features(self, edit: Edit) -> Table:
        """A copy of those of the held rows that stay."""
        assert edit._before is not None
        assert edit._held is not None
        rows = edit._held.rows.without(edit._plan.leaving)
        return edit._before.model.as_given(rows.values("x"))

    def held_rows(self, sample_ids: Any) -> tuple[Array | None, Bunch]:
        """Their serials, or None for all, and all but ``X``."""
        with self.holder._reading() as state:
            slots = held.slots_with(state, sample_ids)
            serials = None if slots is None else self._rows.select(slots, ["serial"])["serial"]
            return serials, held.as_bunch(state, slots, None)

    def count(self, matches: Matches, y: Any, sample_ids: Any) -> int:
        with self.holder._reading() as state:
            return len(_found(state, matches, y, sample_ids, "ignore").slots)

    def mark(self) -> Mark:
        return Mark.of(self.holder._training())

    def is_at(self, mark: Mark) -> bool:
        training = self.holder._state.training if self.holder._state else None
        return training is not None and training.history.last is mark.last_call

    def serials_since(self, mark: Mark) -> Array | None:
        """Those held, if all that the estimator has done since is to remove rows."""
        training = self.holder._state.training if self.holder._state else None
        if training is None or training.rows.next_serial != mark.next_serial:
            return None
        later = [line for line in training.history if line.call > mark.last_call.call]
        if not later or any(line.n_added for line in later):
            return None
        return self.serials()

    def serials(self) -> Array:
        return self.field("serial")

    def field(self, name: str) -> Array:
        with self.holder._reading():
            return self._rows.select(None, [name])[name]

    def drop_field(self, name: str) -> None:
        """For an estimator that is being loaded."""
        rows = self._rows.with_fields(lambda _: {name: None}, [])
        self.holder._state = _with_rows(self.holder._fitted(), rows)

    def without_features(self) -> CSVRGEstimator:
        """A view of the estimator whose rows have no columns, to be saved and for nothing else."""
        with self.holder._reading() as state:
            rows = self._rows.with_fields(lambda row: {"x": np.empty((len(row["y"]), 0))}, ["y"])
            twin = _unfitted(self.holder)
            twin._state = _with_rows(state, rows)
            return twin

    def restore_features(self, blocks: Iterable[Any]) -> None:
        """For one that was saved ``without_features``. The blocks cover the rows, in order."""
        state, rows = self.holder._fitted(), self._rows
        column, size = None, 0
        for X in blocks:
            x = calls.checked(self.holder, state.model, X)[1]
            column = (column or Segments.like(x)).extended(size, x)
            size += x.shape[0]
        assert column is not None
        assert size == rows.size == rows.n_slots
        self.holder._state = _with_rows(state, replace(rows, columns={**rows.columns, "x": column}))

    @property
    def _rows(self) -> MemoryRows:
        rows = self.holder._training().rows
        assert isinstance(rows, MemoryRows)
        return rows

    def _settled(self, same_kind: bool) -> Fitted:
        return self.holder._settled(same_kind) or self.holder._fitted()


def _advice(estimator: Any) -> str:
    if isinstance(estimator, TransformedTargetRegressor):
        return (
            "End the pipeline with the CSVRGRegressor itself. Transform y before each call, and "
            "the predictions back. For positive targets, loss='gamma' or 'poisson' has a log link."
        )
    if hasattr(estimator, "steps"):
        return "List the inner pipeline's steps in this one."
    if hasattr(estimator, "estimator"):
        return (
            "A wrapper hides the rows that its estimator holds. Put it around the pipeline, as in "
            f"{type(estimator).__name__}(make_incremental_pipeline(...))."
        )
    return "Only they can add and remove rows. For another estimator, use scikit-learn's Pipeline."


def _found(state: Fitted, matches: Matches, y: Any, ids: Any, missing: str) -> Removal:
    """Labels and ids are matched as the estimator does, in a store of just the equal rows."""
    assert state.training is not None
    rows, groups = state.training.rows, matches.groups.astype(float)[:, None]
    slots = rows.slots_of(matches.serials)
    fields = rows.select(slots, ["y", *fields_of_ids(state.id_kind)])
    equal = MemoryRows.of(groups, fields.pop("y"), np.ones(len(slots)), fields)
    request = Request(matches.asked.astype(float)[:, None], y, ids)
    removal = find(_with_rows(state, equal), [request], missing)
    return removal._replace(slots=slots[removal.slots])


def _restarted(estimator: CSVRGEstimator, edit: Edit, X: Any, names: Array | None) -> Pending:
    model, x = calls.checked(estimator, estimator._new_model(), X)
    rows = edit._remaining.relearnt()
    result = calls.restart(estimator, _named(model, names), edit._held, edit._plan, x, rows)
    return Pending(estimator, result)


def _with_rows(state: Fitted, rows: MemoryRows) -> Fitted:
    assert state.training is not None
    return replace(state, training=replace(state.training, rows=rows))


def _unfitted(estimator: CSVRGEstimator) -> CSVRGEstimator:
    """With the very same parameters, which is far quicker than ``clone``."""
    twin = object.__new__(type(estimator))
    twin.__dict__ = {**vars(estimator), "_state": None}
    return twin


def _named(model: Model, names: Array | None) -> Model:
    if names is None or not isinstance(model, LinearModel) or model.features is None:
        return model
    return replace(model, features=model.features._replace(labels=names))


def _check_count(x: Table, n_rows: int) -> None:
    if x.shape[0] != n_rows:
        raise ValueError(f"The transformers made {x.shape[0]} rows of features from {n_rows} rows.")
