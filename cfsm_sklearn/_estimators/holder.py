"""What lies under the public methods: each call's way from its arguments to its commit."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from cfsm_sklearn._data.blocks import is_lazy, mapped
from cfsm_sklearn._data.inputs import has_no_rows
from cfsm_sklearn._data.targets import Targets
from cfsm_sklearn._estimators import calls, lazy, plans, stored
from cfsm_sklearn._estimators.commits import Assignment, commit
from cfsm_sklearn._estimators.contents import Contents
from cfsm_sklearn._estimators.linear import LinearModel
from cfsm_sklearn._estimators.params import check_linear_params
from cfsm_sklearn._estimators.protocol import Estimator
from cfsm_sklearn._estimators.removal import Request, asks_for_nothing, find
from cfsm_sklearn._estimators.state import Fitted, Training
from cfsm_sklearn._estimators.turns import lock_of
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._model import Model, Problem
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._typing import Array, Plain


class RowHolder(Estimator[Fitted]):
    """An estimator that holds rows. The pipeline, inspection and audits build on these methods."""

    _no_targets: ClassVar[Targets]

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        with lock_of(self):
            attributes = self.__getstate__()
            training = attributes["_state"] and attributes["_state"]["training"]
            if training and isinstance(training["rows"], Rows):  # on a cluster, and not yet copied
                training["rows"] = copy.deepcopy(training["rows"])
        twin.__setstate__(attributes)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        with lock_of(self):  # rows on a cluster are copied only after __getstate__ has returned
            attributes = copy.deepcopy(self.__getstate__(), memo)
        twin.__setstate__(attributes)
        return twin

    @property
    def _is_tuned_linear(self) -> bool:
        return self.module is None and self.criterion is None

    def _check_params(self) -> None:
        super()._check_params()
        check_linear_params(self)

    def _to_plain(self, state: Fitted) -> Plain:
        if state.training is not None:
            state.training.rows.recover()
        return stored.to_plain(state)

    def _from_plain(self, plain: Plain) -> Fitted:
        return stored.from_plain(plain, self.device)

    def _new_model(self) -> Model:
        if self._is_tuned_linear:
            return LinearModel()
        from cfsm_sklearn._network import NetworkModel

        return NetworkModel.new(self)

    def _blank(self) -> Fitted:
        return Fitted(self._new_model(), self._no_targets, None)

    def _added(
        self, method: str, X: Any, columns: lazy.Columns, classes: Any, if_held: str
    ) -> calls.Result:
        started = time.perf_counter()
        self._check_params()
        plans.check_if_held(if_held)
        state = (method != "fit" and self._settled()) or self._blank()
        if type(X) is not np.ndarray and is_lazy(X):
            if self.storage is not None:
                call = plans.Call(method, started)
                return lazy.add(self, state, call, X, columns, classes, if_held)
            X, columns = lazy.computed(X, columns)
        y, weight, ids, times = columns
        if method != "fit" and has_no_rows(X) and has_no_rows(y):
            return calls.Result(self._state)
        model, x = calls.checked(self, state.model, X)
        new = Contents.checked(state, x.shape[0], y, classes, weight, ids, times)
        plan = plans.adding(self, state, new, method, if_held, started=started)
        if model is not state.model:
            state = replace(state, model=model)
        return calls.run(self, state, plan, x if plan.entering is None else x[plan.entering])

    def _removed(self, X: Any, y: Any, ids: Any, before: Any, missing: str) -> calls.Result:
        started = time.perf_counter()
        self._check_params()
        state = self._settled()
        if asks_for_nothing(X, y, ids, missing, before) or (state is None and missing == "ignore"):
            return calls.Result(self._state)
        state = state or self._fitted()
        requests = (
            [Request(None, None, ids, before)] if X is None else self._requests(state, X, y, ids)
        )
        plan = plans.removing(self, state, find(state, requests, missing), started=started)
        return calls.run(self, state, plan, None)

    def _requests(self, state: Fitted, X: Any, y: Any, ids: Any) -> Iterator[Request]:
        parts = lazy.blocks_to_remove(self, X, y, ids) if is_lazy(X) else [(X, y, ids)]
        for block, *columns in parts:
            yield Request(state.model.check_rows(block, type(self).__name__)[1], *columns)

    def _rows_held(self) -> tuple[Any, Array]:
        """``X`` and ``y`` of the rows that have weight."""
        with self._reading() as state:
            rows = self._training().rows
            batch = rows.take(np.flatnonzero(rows.values("weight")))
        return state.model.as_given(batch.x), state.targets.decode(batch.y)

    def _strip(self, state: Fitted) -> Self:
        """Return a copy that predicts as ``state`` does, and holds no rows."""
        stripped: Self = clone(self).set_params(storage=None)
        model = state.model.without_data(state.targets)
        stripped._state = Fitted(model, state.targets.without_data(), None)
        return stripped

    def _count_held(self, X: Any, y: Any, sample_ids: Any = None) -> int:
        with self._reading() as state:
            return len(find(state, self._requests(state, X, y, sample_ids), "ignore").slots)

    def _retrained(self, **params: Any) -> Self:
        """A clone with these parameters, fitted on the rows held."""
        self._check_params()
        with self._reading() as state:
            self._settled()
            twin: Self = clone(self).set_params(**params)
            timeline, spans = self._training().timeline, plans.spans_of(twin, state.time_unit)
            call = plans.Call("fit", time.perf_counter())
            plan = plans.Plan(call, timeline=timeline, half_life=spans and spans.half_life)
            return twin._commit(calls.retrain(twin, state, plan, None))

    def _commit(self, result: calls.Result, *others: Assignment) -> Self:
        """Take on the new state, and make these other assignments with it: all, or none."""
        state, warning, notices = result
        if state is self._state and not others:
            return self
        for notice in notices:  # first, so that a warning turned into an error undoes the call
            warn(notice)
        if warning:
            warn(warning, ConvergenceWarning)
        commit(_rows_of(self._state), _rows_of(state), [(self, {"_state": state}), *others])
        return self

    @contextmanager
    def _reading(self) -> Iterator[Fitted]:
        """The state, with its rows held still."""
        with lock_of(self):
            self._training().rows.recover()
            yield self._fitted()

    def _settled(self, same_kind: bool = True) -> Fitted | None:
        """The state to train on, with nothing left in its buffers by earlier calls."""
        state = self._state
        if state is None:
            return None
        training, storage = self._training(), calls.storage_of(self)
        training.rows.erase_dropped()
        if same_kind and isinstance(state.model, LinearModel) != self._is_tuned_linear:
            raise ValueError(
                "module or criterion has been set or unset since training began, and the "
                "weights cannot carry over. Set it back, or call fit to start afresh."
            )
        if storage._holds(training.rows):
            return state
        moved = storage._hold(training.rows.fields(), training.rows.next_serial)
        return replace(state, training=replace(training, rows=moved))

    def _training(self, error: type[Exception] = ValueError) -> Training:
        training = self._fitted().training
        if training is None:
            raise error(
                "This estimator came from without_data(), so it holds no rows and only predicts. "
                "Use the original, or call fit to start afresh."
            )
        return training

    def _problem(self, state: Fitted) -> Problem:
        return calls.problem_of(state, state.training or self._training())

    def _current(self, state: Fitted) -> tuple[Model, Problem]:
        """A linear model and its problem under today's parameters. A network's are as trained."""
        if not isinstance(state.model, LinearModel):
            return state.model, self._problem(state)
        self._check_params()
        problem = calls.current_problem(self, state, self._training())
        model = state.model
        if problem.rows is not self._training().rows:
            model = model.without_solver_state()
        return model.reshaped(self, problem), problem

    def _proven_gap(self, model: Model, problem: Problem) -> float:
        """The last call's bound, if what ``_current`` gave is the objective that it was for."""
        then = self._training().class_weight
        is_same = np.array_equal(problem.class_weight, then)  # type: ignore[arg-type]
        is_same &= model is self._fitted().model
        return model.gap_bound if is_same and isinstance(model, LinearModel) else np.inf

    def _predicted(self, X: Any, finish: Callable[[Array, Any], Array]) -> Array:
        """From the scores and targets of one state, even if another thread commits meanwhile."""
        state = self._fitted()
        if is_lazy(X):
            empty = finish(np.empty((0, state.targets.n_outputs)), state.targets)
            return mapped(
                lambda model, x: model._predicted(x, finish), self._strip(state), X, empty
            )
        _, x = state.model.check_rows(X, type(self).__name__, predicting=True)
        return np.asarray(finish(state.model.scores(x, state.targets), state.targets))

    def _coefficients(self) -> tuple[Array, Array, Any]:
        state = self._fitted()
        return *state.model.coefficients(state.targets), state.targets


def _rows_of(state: Fitted | None) -> Rows | None:
    return state.training.rows if state is not None and state.training is not None else None
