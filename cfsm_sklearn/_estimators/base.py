"""What the classifier and the regressor share."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Bunch

from cfsm_sklearn._data.blocks import is_lazy, mapped
from cfsm_sklearn._data.inputs import has_no_rows
from cfsm_sklearn._data.targets import Targets
from cfsm_sklearn._estimators import calls, held, lazy, plans, stored
from cfsm_sklearn._estimators.commits import Assignment, commit
from cfsm_sklearn._estimators.contents import Contents
from cfsm_sklearn._estimators.linear import LinearModel
from cfsm_sklearn._estimators.params import RULES, Rule, check_linear_params
from cfsm_sklearn._estimators.protocol import Estimator
from cfsm_sklearn._estimators.removal import Request, asks_for_nothing, find
from cfsm_sklearn._estimators.state import Fitted, Training
from cfsm_sklearn._estimators.turns import lock_of, lock_to_train
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._model import Model, Problem
from cfsm_sklearn._rows import Rows, Storage
from cfsm_sklearn._typing import Array, Plain


class CSVRGEstimator(Estimator[Fitted]):
    _rules: ClassVar[Mapping[str, Rule]] = RULES
    _no_targets: ClassVar[Targets]

    def __init__(
        self,
        module: Any = None,
        *,
        criterion: Any = None,
        optimizer: Any = None,
        alpha: float = 1e-4,
        C: float | None = None,
        l1_ratio: float = 0.0,
        bounds: Any = None,
        fit_intercept: bool = True,
        max_samples: int | None = None,
        max_age: Any = None,
        half_life: Any = None,
        solver: Literal["auto", "csvrg-pl", "sgd"] = "auto",
        tol: float = 1e-4,
        max_epochs: int | None = None,
        n_steps: int | Callable[[int], int] | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        lr_schedule: Literal["linear", "constant"] | Callable[[int], float] = "linear",
        refresh_fraction: float | None = None,
        forget: Literal["auto", "descend", "scrub", "rollback", "retrain"] = "auto",
        augment: Callable[[Any], Any] | None = None,
        device: Any = "auto",
        cuda_graphs: bool | Literal["auto"] = "auto",
        callbacks: list[Any] | None = None,
        storage: Storage | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        **torch_params: Any,
    ) -> None:
        self.module = module
        self.criterion = criterion
        self.optimizer = optimizer
        self.alpha = alpha
        self.C = C
        self.l1_ratio = l1_ratio
        self.bounds = bounds
        self.fit_intercept = fit_intercept
        self.max_samples = max_samples
        self.max_age = max_age
        self.half_life = half_life
        self.solver = solver
        self.tol = tol
        self.max_epochs = max_epochs
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.lr = lr
        self.lr_schedule = lr_schedule
        self.refresh_fraction = refresh_fraction
        self.forget = forget
        self.augment = augment
        self.device = device
        self.cuda_graphs = cuda_graphs
        self.callbacks = callbacks
        self.storage = storage
        self.random_state = random_state
        self.verbose = verbose
        self._torch_params = torch_params

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        classes: Any = None,
        sample_ids: Any = None,
        timestamps: Any = None,
    ) -> Self:
        """Drop all rows and state, and train on these rows. Later calls go on from here.

        The parameters are those of :meth:`partial_fit`.
        """
        with lock_to_train(self):
            columns = y, sample_weight, sample_ids, timestamps
            return self._commit(self._added("fit", X, columns, classes, "add"))

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        sample_ids: Any = None,
        timestamps: Any = None,
        if_held: Literal["add", "skip", "replace"] = "add",
    ) -> Self:
        """Add rows, and move to the optimum of all the rows now held.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            The estimator keeps a copy. With ``storage``, Dask's are read one block at a time.
        y : array-like of shape (n_samples,), or (n_samples, n_targets) for the regressor
        classes : array-like, optional
            Classifier only: labels to keep in ``classes_`` even while no row has them.
        sample_weight : array-like of shape (n_samples,), optional
        sample_ids : array-like of shape (n_samples,), or a frame or dict of them, optional
            Integers, strings or UUIDs to find the rows by. They may repeat, also across calls.
            Each column of a frame or dict is an id of that name, such as "order" and "customer".
        timestamps : array-like of shape (n_samples,), or one time for all, optional
            Dates, datetimes or numbers, in any order, for ``max_age`` and ``half_life``. A datetime
            with no zone is in UTC. Either every row held has a time, or none has.
        if_held : {"add", "skip", "replace"}, default="add"
            What to do with a row whose id (of several, the first) is held already. "replace" takes
            out the held rows with that id. It and "skip" make a call safe to repeat.

        Returns
        -------
        self
        """
        with lock_to_train(self):
            columns = y, sample_weight, sample_ids, timestamps
            return self._commit(self._added("partial_fit", X, columns, classes, if_held))

    def partial_unfit(
        self,
        X: Any = None,
        y: Any = None,
        *,
        sample_ids: Any = None,
        before: Any = None,
        missing: Literal["raise", "ignore"] = "raise",
    ) -> Self:
        """Remove rows, and move to the optimum of those that remain.

        With every row removed, the estimator is unfitted again.

        Parameters
        ----------
        X, y : optional
            Each ``(x, y)`` removes one equal held row, the newest first.
        sample_ids : array-like, or a frame or dict of them, optional
            Alone, removes every row with one of these ids. With ``X`` and ``y``, a row must match
            in both value and id: its own id if there is one for each row, otherwise any of them.
            Named ids are given by name, as in ``{"customer": [7]}``. With several names, a row must
            match in all: line by line if the columns are of one length, and otherwise, or if one
            is a set, anywhere in each.
        before : date, datetime or number, optional
            Removes the rows whose time is earlier. With ``sample_ids``, only those with these ids.
        missing : {"raise", "ignore"}, default="raise"
            What to do about a row or id that is not held.

        Returns
        -------
        self
        """
        with lock_to_train(self):
            return self._commit(self._removed(X, y, sample_ids, before, missing))

    def held_rows(self, sample_ids: Any = None) -> Bunch:
        """Copies of the rows held, in the order in which they came.

        Parameters
        ----------
        sample_ids : array-like, or a frame or dict of them, optional
            Only the rows with these ids, which are given as to :meth:`partial_unfit`.

        Returns
        -------
        sklearn.utils.Bunch
            ``X``, ``y``, ``sample_weight`` (with no decay), ``sample_ids`` (a dict for named ids)
            and ``timestamps`` (dates as ``datetime64`` in UTC). The last two may be None.
        """
        with self._reading() as state:
            slots = held.slots_with(state, sample_ids)
            x = self._training().rows.select(slots, ["x"])["x"]
            return held.as_bunch(state, slots, held.features_as_given(state, x))

    def optimality_gap(self) -> float:
        """A proven upper bound on how far the linear model's objective is above its minimum.

        The objective is that of the parameters as they are now, even if they were set after the
        last call. The bound is in the units of ``tol``, and costs about as much as a ``fit``.
        Nothing is changed.

        Returns
        -------
        float
            The bound, or ``inf`` where none can be proven: at ``alpha=0``, or when a new parameter
            rules out the present weights, as ``fit_intercept=False`` does an intercept.
        """
        with self._reading() as state:
            if not isinstance(state.model, LinearModel):
                raise ValueError("Only the linear model has a provable gap. Use gradient_norm().")
            model, problem = self._current(state)
            assert isinstance(model, LinearModel)
            served, proven = (one.coefficients(state.targets) for one in (state.model, model))
            if not all(map(np.array_equal, served, proven)):
                return np.inf
            return model.optimality_gap(problem, self.tol)

    def gradient_norm(self) -> float:
        """The norm of the objective's gradient over all the rows held. Nothing is changed."""
        with self._reading() as state:
            model, problem = self._current(state)
            return model.gradient_norm(problem)

    def without_data(self) -> Self:
        """A copy that predicts, and holds no rows, ids, history or solver state.

        This is the one to ship. It can be fitted afresh, but takes no more partial calls.
        """
        state = self._fitted()
        stripped: Self = clone(self).set_params(storage=None)
        stripped._state = Fitted(state.model.without_data(state.targets), state.targets, None)
        return stripped

    def to_sklearn(self) -> Any:
        """The linear model as a fitted scikit-learn estimator that predicts the same.

        It holds no rows, needs nothing of this package, and converts with skl2onnx.

        Returns
        -------
        estimator
            A ``LogisticRegression``, or by ``loss`` a ``Ridge``, ``ElasticNet``,
            ``HuberRegressor``, ``PoissonRegressor``, ``GammaRegressor`` or ``TweedieRegressor``.
        """
        from cfsm_sklearn._estimators.export import to_sklearn

        return to_sklearn(self, self._fitted())

    @property
    def gap_bound_(self) -> float:
        """What the last call proved of the objective's excess over its minimum, as for ``tol``."""
        model = self._fitted().model
        if not isinstance(model, LinearModel) or model.solver != "auto":
            raise AttributeError("Only the linear model under solver='auto' has gap_bound_.")
        return model.gap_bound

    @property
    def n_samples_(self) -> int:
        return self._training(AttributeError).rows.size

    @property
    def sample_ids_(self) -> Array | dict[str, Array]:
        self._training(AttributeError)
        with self._reading() as state:
            rows = self._training().rows
            ids = held.ids_of(state, rows)
        if isinstance(ids, dict):
            return {name: read_only(column) for name, column in ids.items()}
        return read_only(np.full(rows.size, None) if ids is None else ids)

    @property
    def n_grad_evals_(self) -> int:
        return self._training(AttributeError).n_grad_evals

    @property
    def history_(self) -> list[dict[str, Any]]:
        return [record._asdict() for record in self._training(AttributeError).history]

    @property
    def net_(self) -> Any:
        if (net := self._fitted().model.net) is not None:
            return net
        from cfsm_sklearn._network import linear_net

        coef, intercept = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        return linear_net(coef, intercept, is_classifier(self))

    @property
    def module_(self) -> Any:
        return self.net_.module_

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

    def __dir__(self) -> list[str]:
        # A notebook's display reads all that is listed, and a linear model's net imports torch.
        hidden = () if self._state and self._state.model.net else ("net_", "module_")
        return [name for name in object.__dir__(self) if name not in hidden and hasattr(self, name)]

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

    def _count_held(self, X: Any, y: Any) -> int:
        with self._reading() as state:
            return len(find(state, self._requests(state, X, y, None), "ignore").slots)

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

    def _predicted(self, X: Any, finish: Callable[[Array, Any], Array]) -> Array:
        """From the scores and targets of one state, even if another thread commits meanwhile."""
        state = self._fitted()
        if is_lazy(X):
            empty = finish(np.empty((0, state.targets.n_outputs)), state.targets)
            return mapped(
                lambda model, x: model._predicted(x, finish), self.without_data(), X, empty
            )
        _, x = state.model.check_rows(X, type(self).__name__, predicting=True)
        return np.asarray(finish(state.model.scores(x, state.targets), state.targets))

    def _coefficients(self) -> tuple[Array, Array, Any]:
        state = self._fitted()
        return *state.model.coefficients(state.targets), state.targets


def _rows_of(state: Fitted | None) -> Rows | None:
    return state.training.rows if state is not None and state.training is not None else None


def read_only(array: Array) -> Array:
    """A view that says so when written to, since writing would not change the estimator."""
    view = array.view()
    view.flags.writeable = False
    return view
