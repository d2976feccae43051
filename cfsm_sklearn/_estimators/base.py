"""What the classifier and the regressor share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning

from cfsm_sklearn._data.blocks import blocks_of, is_lazy, mapped, n_rows
from cfsm_sklearn._data.inputs import check_ids, has_no_rows
from cfsm_sklearn._data.targets import Targets
from cfsm_sklearn._estimators import calls, stored
from cfsm_sklearn._estimators.contents import Contents
from cfsm_sklearn._estimators.linear import LinearModel
from cfsm_sklearn._estimators.params import RULES, Rule, check_linear_params
from cfsm_sklearn._estimators.protocol import Estimator
from cfsm_sklearn._estimators.removal import Request, asks_for_nothing, find
from cfsm_sklearn._estimators.state import Fitted, Training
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
        forget: Literal["auto", "descend", "scrub", "retrain"] = "auto",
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
    ) -> Self:
        """Drop all rows and state, and train on these rows. Later calls go on from here.

        The parameters are those of :meth:`partial_fit`.
        """
        self._check_params()
        return self._add("fit", self._blank(), X, y, classes, sample_weight, sample_ids)

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        sample_ids: Any = None,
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
        sample_ids : array-like of shape (n_samples,), optional
            Integers or strings to remove the rows by. They may repeat, also across calls.

        Returns
        -------
        self
        """
        self._check_params()
        state = self._settled() or self._blank()
        if has_no_rows(X) and has_no_rows(y):
            return self
        return self._add("partial_fit", state, X, y, classes, sample_weight, sample_ids)

    def partial_unfit(
        self,
        X: Any = None,
        y: Any = None,
        *,
        sample_ids: Any = None,
        missing: Literal["raise", "ignore"] = "raise",
    ) -> Self:
        """Remove rows, and move to the optimum of those that remain.

        With every row removed, the estimator is unfitted again.

        Parameters
        ----------
        X, y : optional
            Each ``(x, y)`` removes one equal held row, the newest first.
        sample_ids : array-like, optional
            Alone, removes every row with one of these ids. With ``X`` and ``y``, a row must match
            in both value and id: its own id if there is one for each row, otherwise any of them.
        missing : {"raise", "ignore"}, default="raise"
            What to do about a row or id that is not held.

        Returns
        -------
        self
        """
        self._check_params()
        state = self._settled()
        if asks_for_nothing(X, y, sample_ids, missing) or (state is None and missing == "ignore"):
            return self
        state = state or self._fitted()
        removal = find(state, self._requests(state, X, y, sample_ids), missing, self.max_samples)
        return self._commit(calls.remove(self, state, removal))

    def optimality_gap(self) -> float:
        """A proven upper bound on how far the linear model's objective is above its minimum.

        It is in the units of ``tol``, and costs about as much as a ``fit``. Nothing is changed.

        Returns
        -------
        float
            The bound, or ``inf`` where none can be proven, which needs ``alpha=0``.
        """
        state = self._fitted()
        if not isinstance(state.model, LinearModel):
            raise ValueError("Only the linear model has a provable gap. Use gradient_norm().")
        return state.model.optimality_gap(self._problem(state), self.tol)

    def gradient_norm(self) -> float:
        """The norm of the objective's gradient over all the rows held. Nothing is changed."""
        state = self._fitted()
        return state.model.gradient_norm(self._problem(state))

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
        model = self._fitted().model
        if not isinstance(model, LinearModel) or model.solver != "auto":
            raise AttributeError("Only the linear model under solver='auto' has gap_bound_.")
        return model.gap_bound

    @property
    def n_samples_(self) -> int:
        return self._training(AttributeError).rows.size

    @property
    def sample_ids_(self) -> Array:
        rows = self._training(AttributeError).rows
        ids = rows.values("id") if rows.has_ids else np.full(rows.size, None)
        if all(type(one) is int and -(2**63) <= one < 2**63 for one in ids):
            ids = ids.astype(np.int64)
        return read_only(ids)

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
        attributes, twin = self.__getstate__(), object.__new__(type(self))
        training = attributes["_state"] and attributes["_state"]["training"]
        if training and isinstance(training["rows"], Rows):  # on a cluster, and not yet copied
            training["rows"] = copy.deepcopy(training["rows"])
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

    def _add(
        self, method: str, state: Fitted, X: Any, y: Any, classes: Any, weight: Any, ids: Any
    ) -> Self:
        if is_lazy(X) and self.storage is not None:
            parts = blocks_of(
                self.storage._connected(), X, y=y, sample_weight=weight, sample_ids=ids
            )
            return self._commit(calls.add_blocks(self, state, method, parts, classes))
        if is_lazy(X):
            import dask

            X, y, weight, ids = dask.compute(X, y, weight, ids, traverse=False)
        model, x = calls.checked(self, state.model, X)
        new = Contents.checked(state, x.shape[0], y, classes, weight, ids)
        return self._commit(
            calls.add(self, model, state.training, calls.Call(method, x.shape[0]), x, new)
        )

    def _requests(self, state: Fitted, X: Any, y: Any, ids: Any) -> Iterator[Request]:
        parts: Iterable[tuple[Any, dict[str, Any]]] = [(X, {"y": y, "sample_ids": ids})]
        if is_lazy(X):
            if ids is not None and not isinstance(ids, Set):
                ids = ids if is_lazy(ids) else check_ids(ids, state.id_kind)[0]
                ids = ids if n_rows(ids) == n_rows(X) else set(check_ids(ids, state.id_kind)[0])
            parts = blocks_of(calls.storage_of(self)._connected(), X, y=y, sample_ids=ids)
        for block, columns in parts:
            x = None if block is None else state.model.check_rows(block, type(self).__name__)[1]
            yield Request(x, **columns)

    def _rows_held(self) -> tuple[Any, Array]:
        """``X`` and ``y`` of the rows that have weight."""
        state, rows = self._fitted(), self._training().rows
        held = rows.take(np.flatnonzero(rows.values("weight")))
        return state.model.as_given(held.x), state.targets.decode(held.y)

    def _count_held(self, X: Any, y: Any) -> int:
        state = self._fitted()
        self._training().rows.erase_dropped()
        return len(find(state, self._requests(state, X, y, None), "ignore", None).slots)

    def _retrained(self, **params: Any) -> Self:
        """A clone with these parameters, fitted on the rows held."""
        self._check_params()
        state, training = self._settled() or self._fitted(), self._training()
        twin: Self = clone(self).set_params(**params)
        return twin._commit(calls.retrain(twin, state, training.rows, None, calls.Call("fit")))

    def _commit(self, result: calls.Result) -> Self:
        if result.warning:  # first, so that a warning turned into an error undoes the call
            warn(result.warning, ConvergenceWarning)
        old = self._state and self._state.training
        self._state = result.state
        rows = self._training().rows if result.state else None
        if rows is not None:
            rows.erase_dropped()
        if old:
            old.rows.give_way_to(rows)
        return self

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
        training = state.training or self._training()
        return Problem(training.rows, training.statistics, state.targets, training.class_weight)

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


def read_only(array: Array) -> Array:
    """A view that says so when written to, since writing would not change the estimator."""
    view = array.view()
    view.flags.writeable = False
    return view
