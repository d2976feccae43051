"""The public methods that the classifier and the regressor share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.utils import Bunch

from cfsm_sklearn._estimators.holder import RowHolder
from cfsm_sklearn._estimators.params import RULES, Rule
from cfsm_sklearn._linear_model.model import LinearModel
from cfsm_sklearn._training import calls, held
from cfsm_sklearn._training.history import History
from cfsm_sklearn._training.trainable import Given
from cfsm_sklearn._typing import Array


class CSVRGEstimator(RowHolder):
    _rules: ClassVar[Mapping[str, Rule]] = RULES

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        classes: Any = None,
        sample_ids: Any = None,
        timestamps: Any = None,
    ) -> Self:
        """Drop all rows and state, and train on these rows. Later calls go on from here.

        The parameters are those of :meth:`partial_fit`.
        """
        return self._add("fit", X, Given(y, sample_weight, sample_ids, timestamps, classes))

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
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
        y : array-like of shape (n_samples,), or (n_samples, n_outputs) for several
        classes : array-like, optional
            Classifier only: labels to keep in ``classes_`` even while no row has them.
        sample_weight : array-like of shape (n_samples,), optional
        sample_ids : array-like of shape (n_samples,), or a frame or dict of them, optional
            Integers, strings or UUIDs to find the rows by. They may repeat, also across calls.
            Each column of a frame or dict is an id of that name, such as "order" and "customer".
        timestamps : array-like of shape (n_samples,), or one time for all, optional
            Dates, datetimes or numbers, in any order, for ``max_age`` and ``half_life``. Either
            every row held has a time, or none has. The same goes for a time zone.
        if_held : {"add", "skip", "replace"}, default="add"
            What to do with a row whose id (of several, the first) is held already. "replace" takes
            out the held rows with that id. It and "skip" make a call safe to repeat.

        Returns
        -------
        self
        """
        given = Given(y, sample_weight, sample_ids, timestamps, classes, if_held)
        return self._add("partial_fit", X, given)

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
            Each ``(x, y)`` removes one equal held row. If equal rows have different ids,
            ``sample_ids`` must say which.
        sample_ids : array-like, or a frame or dict of them, optional
            Alone, removes every row with one of these ids. With ``X`` and ``y``, a row must match
            in both value and id. Named ids are given by name, as in ``{"customer": [7]}``, and a
            row must match in all. Lists pair up line by line, with each other and with ``X``. A
            single id goes with every line, and a set stands for any of its ids.
        before : date, datetime or number, optional
            Removes the rows whose time is earlier. With ``sample_ids``, only those with these ids.
        missing : {"raise", "ignore"}, default="raise"
            What to do about a row or id that is not held.

        Returns
        -------
        self
        """
        return self._remove(X, y, sample_ids, before, missing)

    def refit(self) -> Self:
        """Train afresh on the rows held, under the parameters as they are now.

        Returns
        -------
        self
        """
        return self._refit()

    def held_rows(self, sample_ids: Any = None) -> Bunch:
        """Copies of the rows held, in the order in which they came.

        With ``storage`` they are fetched into this process, so ask by id if there are many.

        Parameters
        ----------
        sample_ids : array-like, or a frame or dict of them, optional
            Only the rows with these ids, which are given as to :meth:`partial_unfit`.

        Returns
        -------
        sklearn.utils.Bunch
            ``X``, ``y``, ``sample_weight`` (with no decay), ``sample_ids`` (a dict for named ids)
            and ``timestamps`` (in UTC if they came with a zone). The last two may be None.
        """
        with self._reading() as state:
            slots = held.slots_with(state, sample_ids)
            x = self._training().rows.select(slots, ["x"])["x"]
            if (scaling := getattr(state.model, "scaling", None)) is not None:
                x = scaling.transform(x)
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
            gap = model.optimality_gap(problem, self.tol)
            return min(gap, self._proven_gap(model, problem))

    def gradient_norm(self) -> float:
        """The norm of the objective's gradient over all the rows held. Nothing is changed."""
        with self._reading() as state:
            model, problem = self._current(state)
            return model.gradient_norm(problem)

    def without_data(self) -> Self:
        """A copy that predicts, and holds no rows, ids, history or solver state.

        This is the one to ship. It can be fitted afresh, but takes no more partial calls. If a
        network has put off a scrub, the copy has it first, and so predicts a little differently.
        """
        state = self._get_fitted()
        if getattr(state.model, "lightly_scrubbed", 0):
            with self._reading() as state:
                state = calls.pay_scrub(self, state)
        return self._strip(state)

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

        return to_sklearn(self, self._get_fitted())

    @property
    def gap_bound_(self) -> float:
        """What the last call proved of the objective's excess over its minimum, as for ``tol``."""
        model = self._get_fitted().model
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
        if self._state is None and self._past:
            return History.from_plain(self._past).to_dicts()
        return self._training(AttributeError).history.to_dicts()

    @property
    def net_(self) -> Any:
        if (net := self._get_fitted().model.net) is None:
            raise AttributeError("Only a network has net_ and module_. Use coef_ and intercept_.")
        return net

    @property
    def module_(self) -> Any:
        return self.net_.module_


def read_only(array: Array) -> Array:
    """A view that says so when written to, since writing would not change the estimator."""
    view = array.view()
    view.flags.writeable = False
    return view
