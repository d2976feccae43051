"""The side of ``IncrementalPipeline`` that predicts, takes parameters, and is copied and saved."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

from sklearn import get_config
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.metaestimators import available_if

from cfsm_sklearn._data.datasets import unpack_dataset
from cfsm_sklearn._encodings import keep_encodings, name_rows
from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._estimators.export import plain_pipeline
from cfsm_sklearn._estimators.protocol import default_params
from cfsm_sklearn._pipeline import format1, stored
from cfsm_sklearn._pipeline.edits import Snapshot
from cfsm_sklearn._pipeline.front import Front
from cfsm_sklearn._pipeline.raw.held import read_raw
from cfsm_sklearn._pipeline.raw.reading import is_unread
from cfsm_sklearn._pipeline.shipping import check_holds_no_rows
from cfsm_sklearn._pipeline.steps import Steps, clone_steps, is_step, name_features
from cfsm_sklearn._rows.base import RAW, drop_raw
from cfsm_sklearn._rows.chunks import TableColumn
from cfsm_sklearn._training.rewriting import get_memory_rows, replace_rows
from cfsm_sklearn._training.stored import FORMAT, check_format
from cfsm_sklearn._training.turns import lock_of
from cfsm_sklearn._typing import Array


class Inspected(NamedTuple):
    """A fitted pipeline, as its last step and the way to that step's features."""

    last: CSVRGEstimator
    #: None if a transformer gives no names.
    feature_names: Array | None
    transform: Callable[[Any], Any]


class _Served(NamedTuple):
    """The steps that predict, read at one moment, so that no training call can come in between."""

    steps: Steps
    front: Front | None

    def conform(self, X: Any) -> Any:
        X = unpack_dataset(X)[0]
        return X if self.front is None else self.front.conformer(X, self.steps[0][1])

    def transform(self, X: Any) -> Any:
        X = self.conform(X)
        for _, step in self.steps[:-1]:
            X = step.transform(X) if is_step(step) else X
        return X


def _make_method(name: str) -> Any:
    def method(self: ServingPipeline, X: Any, **params: Any) -> Any:
        served = self._serve()
        if served.front is None or params or get_config()["enable_metadata_routing"]:
            return getattr(Pipeline(served.steps), name)(served.conform(X), **params)
        return getattr(served.steps[-1][1], name)(served.transform(X))

    method.__name__, method.__doc__ = name, f"Transform ``X``, and call the last step's ``{name}``."
    return available_if(lambda self: hasattr(self.steps[-1][1], name))(method)


def _make_property(name: str) -> property:
    return property(lambda self: getattr(self._holder, name), doc=f"The last step's ``{name}``.")


class ServingPipeline(Pipeline):
    #: The estimator that the last call left its state in. ``set_params`` may have replaced it.
    _trained: Any = None
    steps: Steps

    predict = _make_method("predict")
    predict_proba = _make_method("predict_proba")
    predict_log_proba = _make_method("predict_log_proba")
    decision_function = _make_method("decision_function")
    n_samples_ = _make_property("n_samples_")
    sample_ids_ = _make_property("sample_ids_")
    history_ = _make_property("history_")

    @property
    def gap_bound_(self) -> float:
        """The last step's ``gap_bound_``."""
        return self._serve().steps[-1][1].gap_bound_

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> float:
        """Transform ``X``, and call the last step's ``score``."""
        served, (X, y) = self._serve(), unpack_dataset(X, y)
        X = served.conform(X)
        return Pipeline(served.steps).score(X, y, sample_weight=sample_weight, **params)

    def set_params(self, **params: Any) -> Self:
        """A change to any step but the last's parameters brings a refit at the next call."""
        with lock_of(self):
            last_name, last = self.steps[-1]
            names = {"steps", *(name for name, _ in self.steps)}
            changed = (key for key in params if key.split("__")[0] in names)
            if self._trained is None or all(key.startswith(f"{last_name}__") for key in changed):
                return super().set_params(**params)
            # The fitted steps predict until then, and stay whole if a parameter is refused.
            trial = self._copy_with(steps=[*clone_steps(self.steps[:-1]), (last_name, last)])
            self.__dict__.update(vars(Pipeline.set_params(trial, **params)))
            return self

    def without_data(self, *, allow_rows: bool = False) -> Self:
        """A copy that predicts, and holds no rows.

        The transformers are copied whole, with the vocabulary, categories and statistics of the
        rows held.

        Parameters
        ----------
        allow_rows : bool, default=False
            Copy even a transformer that stores training rows, as ``KNNImputer`` does.
        """
        with lock_of(self):
            served = self._serve()
            self._check_ships_no_rows(served, "without_data", allow_rows)
            return self._ship(served, served.steps[-1][1].without_data())

    def to_sklearn(self, *, allow_rows: bool = False) -> Pipeline:
        """A plain, fitted ``Pipeline`` that predicts the same and needs nothing of this package.

        It has copies of the transformers, and the last step's ``to_sklearn()``. It holds no rows.

        Parameters
        ----------
        allow_rows : bool, default=False
            As for :meth:`without_data`.
        """
        with lock_of(self):
            served = self._serve()
            self._check_ships_no_rows(served, "to_sklearn", allow_rows)
        return plain_pipeline(served.steps)

    def __getitem__(self, index: Any) -> Any:
        # Part of a pipeline cannot take its raw rows, so a slice is an ordinary one.
        return Pipeline(self.steps, memory=self.memory, verbose=self.verbose)[index]

    def __copy__(self) -> Self:
        """Raw rows and fitted transformers are never changed, so the two share them."""
        with lock_of(self), lock_of(holder := self._holder):
            if (front := self._front) is None:
                return self._copy_with(steps=list(self.steps))
            state, has_raw = replace(holder._state, front=None), read_raw(holder._state)
            if has_raw:
                store = get_memory_rows(state)
                state = replace_rows(state, drop_raw(store))
            twin = copy.copy(holder._with_state(state))
            twin._state = replace(twin._state, front=front)
            if has_raw:
                raw = TableColumn.of(chunk.table for chunk in store.raw.chunks)
                rows = get_memory_rows(twin._state).with_column(RAW, raw)
                twin._state = replace_rows(twin._state, rows)
            steps = [(name, twin if step is holder else step) for name, step in self.steps]
            return self._copy_with(steps=steps, _trained=twin)

    def __getstate__(self) -> dict[str, Any]:
        with lock_of(self), lock_of(self._holder):
            attributes = {**super().__getstate__(), "_format": FORMAT}
            attributes.pop("_trained", None)
            if self._front is None:
                return attributes
            return attributes | stored.to_plain(self.steps, self._holder)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = dict(attributes)
        check_format(number := attributes.pop("_format"))
        if (held := attributes.pop("_held", None)) is not None:
            reader = format1 if number == 1 else stored
            attributes |= reader.from_plain(attributes["steps"], held)
        super().__setstate__(default_params(type(self)) | attributes)

    @property
    def _holder(self) -> Any:
        return self.steps[-1][1] if self._trained is None else self._trained

    @property
    def _front(self) -> Front | None:
        state = self._trained is not None and self._trained._state
        return state.front if state else None

    def _inspected(self) -> Inspected:
        _, front = served = self._serve()
        if front is None:
            raise NotFittedError("This IncrementalPipeline is not fitted yet, or holds no rows.")
        names = name_features(front.steps, front.form.names if front.form else ())
        return Inspected(self._holder, names, served.transform)

    def _serve(self) -> _Served:
        attributes = vars(self).copy()
        steps, holder = attributes["steps"], attributes.get("_trained")
        state = None if holder is None else holder._state
        if holder is None or state is None or state.front is None:
            return _Served(steps, None)
        if state.front.why:
            raise NotFittedError(f"The transformers cannot be fitted yet: {state.front.why}")
        last = steps[-1][0], holder._with_state(state)
        return _Served([*state.front.steps, last], state.front)

    def _ship(self, served: _Served, last: Any) -> Self:
        """Copy the transformers, and put them in front of a last step that holds no rows."""
        steps = copy.deepcopy(served.steps[:-1])
        if (form := served.front.form if served.front else None) is not None:
            # A step that may read a category's code needs the categories, to give it the same one.
            parts = Snapshot.take(steps)
            is_open = parts.code or any(
                isinstance(step, FunctionTransformer) and step.func for step in parts.attributes
            )
            read = [field for field in form.fields if not is_unread(int(field), served.steps[0][1])]
            form = form.drop_categories(kept=read if is_open else ())
        last._state = replace(last._state, front=Front(steps, form))
        return self._copy_with(steps=[*steps, (served.steps[-1][0], last)], _trained=last)

    def _check_ships_no_rows(self, served: _Served, method: str, allow_rows: bool) -> None:
        front = served.front
        if not allow_rows and front and (rows := read_raw(served.steps[-1][1]._state)):
            with keep_encodings(front.encodings), name_rows(rows.serials):
                check_holds_no_rows(front.steps, rows, method)

    def _copy_with(self, **attributes: Any) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = {**vars(self), **attributes}
        return twin
