"""An estimator that holds rows: its part of the call path, and what reads its state."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import starmap
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from cfsm_sklearn._data.blocks import is_lazy, mapped
from cfsm_sklearn._data.datasets import unpack_dataset
from cfsm_sklearn._data.targets import Targets
from cfsm_sklearn._estimators.params import check_linear_params
from cfsm_sklearn._estimators.protocol import Estimator
from cfsm_sklearn._linear_model.model import LinearModel
from cfsm_sklearn._model import Model, Problem
from cfsm_sklearn._rows import MEMORY, Rows, Storage
from cfsm_sklearn._training import calls, held, lazy, plans, stored
from cfsm_sklearn._training.commits import Assignment
from cfsm_sklearn._training.removal import Removal, Request, find
from cfsm_sklearn._training.rewriting import detach
from cfsm_sklearn._training.state import Fitted, Training
from cfsm_sklearn._training.trainable import Trainable
from cfsm_sklearn._training.turns import lock_of, lock_to_train
from cfsm_sklearn._typing import Array, Plain, Table


class RowHolder(Trainable, Estimator[Fitted]):
    """An estimator that holds rows. The pipeline, inspection and audits build on these methods."""

    # Those of the subclasses' parameters that are read by name.
    module: Any
    criterion: Any
    loss: str
    C: float | None
    half_life: Any
    tol: float
    device: Any
    storage: Storage | None

    _no_targets: ClassVar[Targets]
    #: The history in its stored form, once the last row has left.
    _past: Plain | None = None
    _take_turn = lock_to_train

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

    def _check_new_params(self) -> None:
        super()._check_new_params()
        check_linear_params(self)

    def _to_plain(self, state: Fitted) -> Plain:
        if state.training is not None:
            state.training.rows.recover()
        return stored.to_plain(state if state.front is None else detach(state))

    def _from_plain(self, plain: Plain) -> Fitted:
        return stored.from_plain(plain, self.device)

    def _new_model(self) -> Model:
        if self._is_tuned_linear:
            return LinearModel()
        from cfsm_sklearn._network import NetworkModel

        return NetworkModel.new(self)

    def _make_blank(self) -> Fitted:
        return Fitted(self._new_model(), self._no_targets, None)

    def _with_state(self, state: Fitted) -> Self:
        """Return a twin with the very same parameters, which is far quicker than ``clone``."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), _state=state)
        return twin

    @property
    def _holder(self) -> Self:
        return self

    def _begin(self, method: str) -> tuple[Self, Fitted | None]:
        self._check_params()
        if method == "fit" or self._state is None:
            return self, None
        if self._state.front is not None and self._state.training is not None:
            raise ValueError(
                f"This {type(self).__name__} is the last step of an IncrementalPipeline, whose "
                f"transformers must follow its rows. Call the pipeline's {method}, or that of a "
                "copy.deepcopy of this step."
            )
        return self, self._settle(may_change_kind=method == "refit")

    def _read(self, state: Fitted, X: Any, y: Any, metadata: Any) -> tuple[Fitted, Table]:
        model, x = calls.check_features(self, state.model, X)
        return state if model is state.model else replace(state, model=model), x

    def _find(self, state: Fitted, X: Any, y: Any, ids: Any, missing: str) -> Removal:
        def read(X: Any, y: Any, ids: Any) -> Request:
            return Request(state.model.check_rows(X, type(self).__name__)[1], y, ids)

        if is_lazy(X):
            return find(state, starmap(read, lazy.blocks_to_remove(self, X, y, ids)), missing)
        return find(state, [read(X, y, ids)], missing)

    def _update(self, state: Fitted, plan: plans.Plan, rows: Table | None) -> calls.Result:
        if plan.call.method == "refit":
            return self._start_again(state, plan)
        if rows is not None and plan.entering is not None:
            rows = rows[plan.entering]
        return calls.run(self, state, plan, rows)

    def _assign(self, method: str, attributes: dict[str, Any]) -> list[Assignment]:
        return [(self, attributes)]

    def _start_again(self, state: Fitted, plan: plans.Plan) -> calls.Result:
        """Train afresh on the rows of ``state``, which another kind of model reads anew."""
        old: Any = state.model
        new: Any = self._new_model()
        if type(old) is type(new) and (self._is_tuned_linear or new.recipe.matches(old.recipe)):
            return calls.run(self, state, plan._replace(retrains=True), None)
        if getattr(getattr(old, "layout", None), "records", None):
            raise ValueError(
                "The rows are held as the old module takes them, so a new one cannot be trained "
                "on them. Call fit with the original rows."
            )
        assert state.training is not None
        x = state.training.rows.without(plan.leaving).values("x")
        new, x = calls.check_features(self, new, held.features_as_given(state, x))
        return calls.restart(self, new, state.training, plan, x, plan.remaining(state).relearnt())

    def _rows_held(self) -> tuple[Any, Array]:
        """``X`` and ``y`` of the rows that have weight."""
        with self._reading() as state:
            state = detach(state)
            assert state.training is not None
            rows = state.training.rows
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
            return len(self._find(detach(state), X, y, sample_ids, "ignore").slots)

    def _retrain(self, **params: Any) -> Self:
        """Fit a clone with these parameters on the rows held."""
        self._check_params()
        with self._reading() as state:
            self._settle()
            twin: Self = clone(self).set_params(**params)
            timeline, spans = self._training().timeline, plans.spans_of(twin, state.time_unit)
            call = plans.Call("fit", time.perf_counter())
            plan = plans.Plan(call, timeline=timeline, half_life=spans and spans.half_life)
            return twin._commit(call, calls.retrain(twin, detach(self._get_fitted()), plan, None))

    @contextmanager
    def _reading(self) -> Iterator[Fitted]:
        """The state, with its rows held still."""
        with lock_of(self):
            self._training().rows.recover()
            yield self._get_fitted()

    def _settle(self, may_change_kind: bool = False) -> Fitted:
        """Return the state to train on, with nothing left in its buffers by earlier calls."""
        state = self._state or self._get_fitted()
        training, storage = state.training or self._training(), self.storage or MEMORY
        training.rows.erase_dropped()
        if not may_change_kind and isinstance(state.model, LinearModel) != self._is_tuned_linear:
            raise ValueError(
                "module or criterion has been set or unset since training began, and the "
                "weights cannot carry over. Set it back, or call refit to start afresh."
            )
        if storage._holds(training.rows):
            return state
        moved = storage._hold(training.rows.fields(), training.rows.next_serial)
        return replace(state, training=replace(training, rows=moved))

    def _training(self, error: type[Exception] = ValueError) -> Training:
        training = self._get_fitted().training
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
        model, problem = model.apply_scaling(problem)
        return model.reshape_for(self, problem), problem

    def _proven_gap(self, model: Model, problem: Problem) -> float:
        """The last call's bound, if what ``_current`` gave is the objective that it was for."""
        then = self._training().class_weight
        is_same = np.array_equal(problem.class_weight, then)  # type: ignore[arg-type]
        own = self._get_fitted().model
        if isinstance(own, LinearModel) and own.scaling is not None:  # ``model`` is a copy of it
            problem = calls.current_problem(self, self._get_fitted(), self._training())
            is_same &= problem.rows is self._training().rows
            model = own.reshape_for(self, problem)
        return (
            own.gap_bound if is_same and model is own and isinstance(own, LinearModel) else np.inf
        )

    def _predict_from(self, X: Any, finish: Callable[[Array, Any], Array]) -> Array:
        """From the scores and targets of one state, even if another thread commits meanwhile."""
        state, X = self._get_fitted(), unpack_dataset(X)[0]
        if is_lazy(X):
            empty = finish(np.empty((0, state.targets.n_outputs)), state.targets)
            return mapped(
                lambda model, x: model._predict_from(x, finish), self._strip(state), X, empty
            )
        _, x = state.model.check_rows(X, type(self).__name__, predicting=True)
        return np.asarray(finish(state.model.scores(x, state.targets), state.targets))

    def _coefficients(self) -> tuple[Array, Array, Any]:
        state = self._get_fitted()
        return *state.model.coefficients(state.targets), state.targets
