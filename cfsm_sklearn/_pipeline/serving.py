"""The side of ``IncrementalPipeline`` that predicts, takes parameters, and is copied and saved."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

from sklearn import get_config
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.metaestimators import available_if

from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._estimators.export import plain_pipeline
from cfsm_sklearn._estimators.last_step import LastStep
from cfsm_sklearn._estimators.protocol import default_params
from cfsm_sklearn._estimators.stored import FORMAT, check_format
from cfsm_sklearn._estimators.turns import lock_of
from cfsm_sklearn._pipeline import format1, stored
from cfsm_sklearn._pipeline.fitting import clones
from cfsm_sklearn._pipeline.held import Held, Steps, is_step
from cfsm_sklearn._pipeline.update import feature_names
from cfsm_sklearn._typing import Array


class Inspected(NamedTuple):
    """A fitted pipeline, as its last step and the way to that step's features."""

    last: CSVRGEstimator
    #: None if a transformer gives no names.
    feature_names: Array | None
    transform: Callable[[Any], Any]


class _Snapshot(NamedTuple):
    """The steps that predict, read at one moment, so that no training call can come in between."""

    steps: Steps
    held: Held | None

    def conformed(self, X: Any) -> Any:
        return X if self.held is None else self.held.conformer(X, self.steps[0][1])

    def transform(self, X: Any) -> Any:
        X = self.conformed(X)
        for _, step in self.steps[:-1]:
            X = step.transform(X) if is_step(step) else X
        return X


def _predicting(name: str) -> Any:
    def method(self: ServingPipeline, X: Any, **params: Any) -> Any:
        snapshot = self._snapshot()
        if snapshot.held is None or params or get_config()["enable_metadata_routing"]:
            return getattr(Pipeline(snapshot.steps), name)(snapshot.conformed(X), **params)
        return getattr(snapshot.steps[-1][1], name)(snapshot.transform(X))

    method.__name__, method.__doc__ = name, f"Transform ``X``, and call the last step's ``{name}``."
    return available_if(lambda self: hasattr(self.steps[-1][1], name))(method)


def _of_the_rows(name: str) -> property:
    return property(lambda self: getattr(self._holder, name), doc=f"The last step's ``{name}``.")


class ServingPipeline(Pipeline):
    _held: Held | None = None
    steps: Steps

    predict = _predicting("predict")
    predict_proba = _predicting("predict_proba")
    predict_log_proba = _predicting("predict_log_proba")
    decision_function = _predicting("decision_function")
    n_samples_ = _of_the_rows("n_samples_")
    sample_ids_ = _of_the_rows("sample_ids_")
    history_ = _of_the_rows("history_")

    @property
    def gap_bound_(self) -> float:
        """The last step's ``gap_bound_``."""
        return self._snapshot().steps[-1][1].gap_bound_

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> float:
        """Transform ``X``, and call the last step's ``score``."""
        snapshot = self._snapshot()
        X = snapshot.conformed(X)
        return Pipeline(snapshot.steps).score(X, y, sample_weight=sample_weight, **params)

    def set_params(self, **params: Any) -> Self:
        """A change to any step but the last's parameters brings a refit at the next call."""
        with lock_of(self):
            held, (last_name, last) = self._held, self.steps[-1]
            names = {"steps", *(name for name, _ in self.steps)}
            changed = (key for key in params if key.split("__")[0] in names)
            if not held or all(key.startswith(f"{last_name}__") for key in changed):
                return super().set_params(**params)
            # The fitted steps predict until then, and stay whole if a parameter is refused.
            trial = self._with(steps=[*clones(self.steps[:-1]), (last_name, last)])
            Pipeline.set_params(trial, **params)
            serving, holder = held.serving or self.steps, self._holder
            trial._held = replace(held, n_fitted=0, followers=None, holder=holder, serving=serving)
            self.__dict__.update(vars(trial))
            return self

    def without_data(self) -> Self:
        """A copy that predicts, and holds no rows.

        The transformers are copied whole, with the vocabulary, categories and statistics of the
        rows held. One that is not followed row by row also has what it learnt from removed rows,
        until :meth:`refit`.
        """
        (*front, (name, last)), held = self._snapshot()
        steps = [*copy.deepcopy(front), (name, last.without_data())]
        form = held.form.without_categories() if held and held.form else None
        return self._with(steps=steps, _held=Held(form, None, None, 1))

    def to_sklearn(self) -> Pipeline:
        """A plain, fitted ``Pipeline`` that predicts the same and needs nothing of this package.

        It has copies of the transformers, and the last step's ``to_sklearn()``. It holds no rows.
        """
        return plain_pipeline(self._snapshot().steps)

    def __getitem__(self, index: Any) -> Any:
        # Part of a pipeline cannot take its raw rows, so a slice is an ordinary one.
        return Pipeline(self.steps, memory=self.memory, verbose=self.verbose)[index]

    def __copy__(self) -> Self:
        """Raw rows and fitted transformers are never changed, so the two share them."""
        with lock_of(self):
            if self._held is None:
                return self._with(steps=list(self.steps))
            holder = self._holder
            held, twin = self._in_step(self._held), copy.copy(holder)

            def own(steps: Steps) -> Steps:
                return [(name, twin if step is holder else step) for name, step in steps]

            held = replace(
                held,
                mark=held.mark and LastStep(twin, twin).mark(),
                holder=None if held.holder is None else twin,
                serving=held.serving and own(held.serving),
            )
            return self._with(steps=own(self.steps), _held=held)

    def __getstate__(self) -> dict[str, Any]:
        with lock_of(self):
            attributes = {**super().__getstate__(), "_format": FORMAT}
            if self._held is None:
                return attributes
            with lock_of(self._holder):
                return attributes | stored.to_plain(self.steps, self._in_step(self._held))

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = dict(attributes)
        check_format(number := attributes.pop("_format"))
        if attributes.get("_held") is not None:
            reader = format1 if number == 1 else stored
            attributes |= reader.from_plain(attributes["steps"], attributes["_held"])
        super().__setstate__(default_params(type(self)) | attributes)

    @property
    def _holder(self) -> CSVRGEstimator:
        attributes = vars(self).copy()
        holder = attributes.get("_held") and attributes["_held"].holder
        return attributes["steps"][-1][1] if holder is None else holder

    def _in_step(self, held: Held) -> Held:
        return held.in_step_with(LastStep(self.steps[-1][1], self._holder))

    def _inspected(self) -> Inspected:
        steps, held = snapshot = self._snapshot()
        if held is None:
            raise NotFittedError("This IncrementalPipeline is not fitted yet, or holds no rows.")
        names = feature_names(steps[:-1], held.form.names if held.form else ())
        return Inspected(steps[-1][1], names, snapshot.transform)

    def _snapshot(self) -> _Snapshot:
        attributes = vars(self).copy()
        held = attributes.get("_held")
        if held and held.why:
            raise NotFittedError(f"The transformers cannot be fitted yet: {held.why}")
        return _Snapshot((held and held.serving) or attributes["steps"], held)

    def _with(self, **attributes: Any) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = {**vars(self), **attributes}
        return twin
