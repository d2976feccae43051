"""Give each split its model: by a fresh fit, or by adding and removing rows."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn import config_context, get_config
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import get_routing_for_object

from cfsm_sklearn._data.times import check_times, is_span, span_in_ticks
from cfsm_sklearn._pipeline.pipeline import IncrementalPipeline
from cfsm_sklearn._typing import Array
from cfsm_sklearn.model_selection._steps import (
    get_last_step,
    is_order_free,
    list_transformers,
    runs_own_code,
)

#: A fresh fit is quicker than adding and removing this share of the training set.
MAX_CHANGE = 0.6
#: Leaving out ``m`` of ``n`` rows is worth about ``m / 2n`` a weight in the summed objective. Where
#: an earlier model has seen the test rows, the summed gap is held below this times ``m / n``.
SEEN_GAP = 0.05
#: No closer proof is asked for, since rounding would spoil it.
MIN_TOL = 1e-12


class Data(NamedTuple):
    """All the rows, and the arguments of ``fit``."""

    X: Any
    y: Any
    params: Mapping[str, Any]

    @property
    def size(self) -> int:
        return _count(self.X) or 0

    def take(self, rows: Array) -> tuple[Any, Any]:
        return _take(self.X, rows), _take(self.y, rows)

    def take_params(self, params: Mapping[str, Any], rows: Array) -> dict[str, Any]:
        """Select from the arguments that have one value a row, as scikit-learn does."""
        taken = dict(params)
        for name, value in params.items():
            if isinstance(value, Mapping):  # named ids
                taken[name] = self.take_params(value, rows)
            elif _count(value) == self.size:
                taken[name] = _take(value, rows)
        return taken


class Refitter:
    """Fits a clone for each split."""

    def __init__(self, estimator: Any, data: Data) -> None:
        self.estimator, self.data = estimator, data

    def train(self, train: Array, test: Array) -> Any:
        params = self.data.take_params(self.data.params, train)
        return clone(self.estimator).fit(*self.data.take(train), **params)


class Mover:
    """Takes one linear model from each training set to the next.

    The model has ids of this class's own. A row that comes takes the id of one that goes, so that
    one call with ``if_held="replace"`` does both. The windows are applied here, because a row that
    has expired from one training set may belong in the next.
    """

    def __init__(self, estimator: Any, data: Data) -> None:
        last, is_pipeline = get_last_step(estimator), isinstance(estimator, IncrementalPipeline)
        prefix = f"{estimator.steps[-1][0]}__" if is_pipeline else ""
        params = {name.removeprefix(prefix): value for name, value in data.params.items()}
        params.pop("sample_ids", None)
        self._data = data._replace(params=params)
        self._tol, self._max_samples = last.tol, last.max_samples
        self._times, self._max_age = None, None
        if last.max_age is not None:
            self._times, unit = check_times(params["timestamps"], None, data.size)
            self._max_age = span_in_ticks(last.max_age, unit, "max_age")
        self._needs_order = not all(map(is_order_free, list_transformers(estimator)))
        #: Whether the user's code treats each row on its own. None until it has been tried.
        self._is_by_row = None if any(map(runs_own_code, list_transformers(estimator))) else True
        self._model = clone(estimator)
        last = get_last_step(self._model)
        last.max_samples, last.max_age, last.forget = None, None, "auto"
        if is_pipeline:
            self._model.set_params(refit_fraction="auto")
        #: The rows held, in order, and for every row its id and whether the model has ever had it.
        self._held: Array | None = None
        self._ids, self._next_id = np.zeros(data.size, np.int64), 0
        self._is_seen = np.zeros(data.size, bool)

    @staticmethod
    def suits(estimator: Any, params: Mapping[str, Any]) -> bool:
        """Tell whether partial calls are proven to give this estimator's fresh fit."""
        last = get_last_step(estimator)
        if last is not estimator and not isinstance(estimator, IncrementalPipeline):
            return False
        if last.module is not None or last.criterion is not None or last.solver != "auto":
            return False
        if last is not estimator and get_config()["enable_metadata_routing"] and _renames(last):
            return False
        has_times = any(
            name.endswith("timestamps") and value is not None for name, value in params.items()
        )
        # A window that is not valid is left to fit, which says why.
        limit = last.max_samples
        return (limit is None or (isinstance(limit, Integral) and int(limit) > 0)) and (
            last.max_age is None or (is_span(last.max_age) and has_times)
        )

    def train(self, train: Array, test: Array) -> Any:
        rows, held, self._held = self._apply_windows(train), self._held, None
        is_wanted = np.zeros(self._data.size, bool)
        is_wanted[rows] = True
        has_repeats = np.count_nonzero(is_wanted) < len(rows)
        if held is not None and not has_repeats:
            # Whatever stops a partial call, a fresh fit is right, or else raises the true error.
            with suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("error", ConvergenceWarning)
                self._held = self._move(held, rows, is_wanted, test)
        if self._held is None:
            self._fit(rows)
            self._held = None if has_repeats else rows
        self._is_seen |= is_wanted
        return self._model

    def _apply_windows(self, rows: Array) -> Array:
        if self._times is not None and len(rows):
            times = self._times[rows]
            rows = rows[times >= times.max().item() - self._max_age]
        return rows if self._max_samples is None else rows[-self._max_samples :]

    def _fit(self, rows: Array) -> None:
        ids = np.arange(len(rows))
        self._ids[rows], self._next_id, self._is_seen[:] = ids, len(rows), False
        get_last_step(self._model).tol = self._tol
        params = self._data.take_params(self._data.params, rows)
        self._model.fit(*self._data.take(rows), sample_ids=ids, **params)

    def _move(self, held: Array, rows: Array, is_wanted: Array, test: Array) -> Array | None:
        """Add and remove rows, and return those held. Return None where a fresh fit is needed."""
        is_held, stays = np.zeros_like(is_wanted), is_wanted[held]
        is_held[held] = True
        coming, going = rows[~is_held[rows]], held[~stays]
        after = np.concatenate([held[stays], coming])
        n_seen = np.count_nonzero(self._is_seen[test] & ~is_wanted[test])
        if not 0 < len(coming) + len(going) <= MAX_CHANGE * len(rows):
            return None
        if n_seen and not _forgets_exactly(self._model):
            return None
        if self._needs_order and not np.array_equal(after, rows):
            return None
        if self._is_by_row is None:
            self._is_by_row = not _mixes_rows(self._model, _take(self._data.X, held))
        if not self._is_by_row:
            return None
        tol = self._tol
        if n_seen:
            tol = min(tol, max(SEEN_GAP * n_seen / len(rows) ** 2, MIN_TOL))
        get_last_step(self._model).tol = tol
        with config_context(skip_parameter_validation=True):  # the first fit has checked them
            if len(coming):
                self._add(coming, going[: len(coming)])
            if len(going) > len(coming):
                self._model.partial_unfit(sample_ids=self._ids[going[len(coming) :]])
        is_proven = self._model.n_samples_ == len(rows) and self._model.gap_bound_ <= tol
        return after if is_proven and (not n_seen or _forgets_exactly(self._model)) else None

    def _add(self, coming: Array, replaced: Array) -> None:
        new_ids = self._next_id + np.arange(len(coming) - len(replaced))
        self._ids[coming] = ids = np.concatenate([self._ids[replaced], new_ids])
        self._next_id += len(new_ids)
        self._model.partial_fit(
            *self._data.take(coming),
            sample_ids=ids,
            if_held="replace" if len(replaced) else "add",
            **self._data.take_params(self._data.params, coming),
        )


def _forgets_exactly(estimator: Any) -> bool:
    """Tell whether the model has one optimum, and goes there by steps with the whole Hessian.

    A small gap is not enough. Where the objective is nearly flat, as along a direction that only
    the test rows had, any other method leaves the weights as those rows set them.
    """
    model = get_last_step(estimator)._get_fitted().model
    if not (model.state and model.penalty().l2 and model.penalty().is_smooth):
        return False
    expansions = (state and state.expansion for _, state in model.state)
    return all(one and one.basis is None for one in expansions)  # a basis is for a singular one


def _mixes_rows(model: Any, X: Any) -> bool:
    """Tell whether a row's features depend on the rows that come with it, as a lag's do."""
    score = getattr(model, "decision_function", model.predict)
    with suppress(Exception):
        together, apart = score(X)[1::2], score(_take(X, np.arange(1, _count(X) or 0, 2)))
        return not np.allclose(together, apart, 0, 1e-6 * np.ptp(together))
    return True


def _renames(last: Any) -> bool:
    """Tell whether routing may give the step's ``fit`` or ``partial_fit`` other arguments."""
    routing = get_routing_for_object(last)
    requests = [*routing.fit.requests.values(), *routing.partial_fit.requests.values()]
    return any(one is False or isinstance(one, str) for one in requests)


def _count(value: Any) -> int | None:
    """Return the number of rows, or None for a single value."""
    if hasattr(value, "shape"):
        return value.shape[0] if len(value.shape) else None
    return len(value) if isinstance(value, list | tuple | range) else None


def _take(values: Any, rows: Array) -> Any:
    if type(values) is np.ndarray:
        return values.take(rows, axis=0)
    is_run = len(rows) and (np.diff(rows) == 1).all()  # which a slice takes more quickly
    if is_run and hasattr(values, "iloc"):
        return values.iloc[rows[0] : rows[-1] + 1].copy()
    if not sparse.issparse(values):
        return _safe_indexing(values, rows)
    return values[rows[0] : rows[-1] + 1] if is_run else values[rows]
