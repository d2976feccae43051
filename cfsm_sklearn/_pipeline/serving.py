"""The side of ``IncrementalPipeline`` that predicts, takes parameters and is saved."""

from __future__ import annotations

import copy
from typing import Any, Self, TypedDict

from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline
from sklearn.utils.metaestimators import available_if

from cfsm_sklearn._estimators import export, stored
from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._estimators.protocol import default_params
from cfsm_sklearn._pipeline import raw
from cfsm_sklearn._typing import Plain


class Held(TypedDict):
    """Plain data, replaced whole."""

    #: That of the raw rows.
    form: Plain
    #: How many there were at the last fit, or 0 if the steps are not fitted to them.
    n_fitted: int
    #: The estimator that has the rows, if it may not be the last step.
    holder: CSVRGEstimator | None
    #: The fitted steps, if ``set_params`` has since replaced them.
    serving: list[tuple[str, Any]] | None
    #: What keeps the transformers from being fitted.
    why: str | None


def _from_one_state(name: str) -> Any:
    """A prediction method that reads ``steps`` once, so that a refit cannot come in between."""

    def method(self: ServingPipeline, X: Any, **params: Any) -> Any:
        pipeline, form = self._snapshot()
        return getattr(pipeline, name)(raw.as_held(X, form), **params)

    method.__name__, method.__doc__ = name, f"Transform ``X``, and call the last step's ``{name}``."
    return available_if(lambda self: hasattr(self.steps[-1][1], name))(method)


def _of_the_rows(name: str) -> property:
    return property(lambda self: getattr(self._holder, name), doc=f"The last step's ``{name}``.")


class ServingPipeline(Pipeline):
    _held: Held | None = None
    steps: list[tuple[str, Any]]

    predict = _from_one_state("predict")
    predict_proba = _from_one_state("predict_proba")
    predict_log_proba = _from_one_state("predict_log_proba")
    decision_function = _from_one_state("decision_function")
    n_samples_ = _of_the_rows("n_samples_")
    sample_ids_ = _of_the_rows("sample_ids_")
    history_ = _of_the_rows("history_")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> float:
        """Transform ``X``, and call the last step's ``score``."""
        pipeline, form = self._snapshot()
        return pipeline.score(raw.as_held(X, form), y, sample_weight=sample_weight, **params)

    def to_sklearn(self) -> Pipeline:
        """A plain, fitted ``Pipeline`` that predicts the same and needs nothing of this package.

        It has copies of the transformers, and the last step's ``to_sklearn()``. It holds no rows.
        """
        return export.plain_pipeline(self._snapshot()[0].steps)

    def set_params(self, **params: Any) -> Self:
        """A change to any step but the last's parameters brings a refit at the next call."""
        held, (last_name, last) = self._held, self.steps[-1]
        names = {"steps", *(name for name, _ in self.steps)}
        changed = (key for key in params if key.split("__")[0] in names)
        if not held or all(key.startswith(f"{last_name}__") for key in changed):
            return super().set_params(**params)
        # The fitted steps go on predicting until then, and stay whole if a parameter is refused.
        trial = copy.copy(self)
        trial.steps = [*self._clones()[:-1], (last_name, last)]
        Pipeline.set_params(trial, **params)
        serving = held["serving"] or self.steps
        trial._held = {**held, "n_fitted": 0, "holder": self._holder, "serving": serving}
        self.__dict__.update(trial.__dict__)
        return self

    def __getitem__(self, index: Any) -> Any:
        # Part of a pipeline cannot take its raw rows, so a slice is an ordinary one.
        return Pipeline(self.steps, memory=self.memory, verbose=self.verbose)[index]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_format": stored.FORMAT}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = dict(attributes)
        stored.check_format(attributes.pop("_format"))
        super().__setstate__(default_params(type(self)) | attributes)

    @property
    def _holder(self) -> CSVRGEstimator:
        holder: Any = self._held and self._held["holder"]
        return self.steps[-1][1] if holder is None else holder

    def _snapshot(self) -> tuple[Pipeline, Plain]:
        """The steps that predict, and the form of the rows that they were fitted on."""
        attributes = dict(self.__dict__)
        held = attributes.get("_held")
        if held and held["why"]:
            raise NotFittedError(f"The transformers cannot be fitted yet: {held['why']}")
        return Pipeline((held and held["serving"]) or attributes["steps"]), held[
            "form"
        ] if held else {}

    def _clones(self) -> list[tuple[str, Any]]:
        return [(name, clone(step) if is_step(step) else step) for name, step in self.steps]


def is_step(step: Any) -> bool:
    return step is not None and not isinstance(step, str)
