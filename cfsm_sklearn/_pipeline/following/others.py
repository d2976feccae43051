"""Transformers that learn nothing, and those whose fit can only be done again from the start."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import joblib
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, PolynomialFeatures
from sklearn.utils import get_tags

from cfsm_sklearn._estimators.last_step import ColumnMap
from cfsm_sklearn._pipeline.following.drift import Baseline
from cfsm_sklearn._pipeline.following.flow import (
    Call,
    Flow,
    Lazy,
    by_name,
    joined,
    native,
    same_columns,
)
from cfsm_sklearn._typing import Plain, Table

_ABOUT_THE_COLUMNS = {"n_features_in_", "feature_names_in_"}


def learns_nothing(step: Any) -> bool:
    """Whether this fitted transformer would be the same after a fit on any other rows."""
    if type(step) in (FrozenEstimator, PolynomialFeatures):
        return True
    if type(step) in (OneHotEncoder, OrdinalEncoder):
        groups = step.min_frequency is not None or step.max_categories is not None
        return not (isinstance(step.categories, str) or groups)
    if _is_tagged_stateless(step):
        return not hasattr(step, "steps")  # a pipeline has only its last step's tags
    fitted, blank = (
        {name: value for name, value in vars(one).items() if name not in _ABOUT_THE_COLUMNS}
        for one in (step, clone(step))
    )
    own = (blank[name] for name in blank.keys() - step.get_params(deep=False).keys())
    if any(one is None or (isinstance(one, list | set | dict) and not one) for one in own):
        return False  # its constructor has made a place for what other rows may teach it
    with suppress(Exception):  # what cannot be pickled cannot be compared
        return fitted.keys() == blank.keys() and joblib.hash(fitted) == joblib.hash(blank)
    return False


def _is_tagged_stateless(step: Any) -> bool:
    """A tag that it inherits from scikit-learn says nothing of a ``fit`` of its own."""
    if not hasattr(step, "__sklearn_tags__") or get_tags(step).requires_fit:
        return False
    tag, fit = step.__sklearn_tags__, getattr(step, "fit", step)
    return fit.__module__.startswith("sklearn.") or not tag.__module__.startswith("sklearn.")


@dataclass(frozen=True)
class Passthrough:
    step: Any

    def summaries(self) -> list[Plain | None]:
        return []

    def follow(
        self, flow: Flow, call: Call, previous: Lazy[Table] | None
    ) -> tuple[Passthrough, Flow]:
        return self, flow


@dataclass(frozen=True)
class Stateless:
    step: Any

    def summaries(self) -> list[Plain | None]:
        return [None]

    def follow(
        self, flow: Flow, call: Call, previous: Lazy[Table] | None
    ) -> tuple[Stateless, Flow]:
        if flow.remap is None:
            return self, _unchanged(self.step, flow, previous)
        step, output = _refitted(self.step, flow, call)  # it may have noted the number of columns
        return Stateless(step), output


@dataclass(frozen=True)
class Watched:
    """Fitted again on schedule, and when the changed rows show it to be stale."""

    step: Any
    baseline: Baseline | None

    @classmethod
    def of(cls, step: Any, summary: Plain | None) -> Watched:
        return cls(step, Baseline(**summary) if summary else None)

    def summaries(self) -> list[Plain | None]:
        return [self.baseline and self.baseline._asdict()]

    def follow(self, flow: Flow, call: Call, previous: Lazy[Table] | None) -> tuple[Watched, Flow]:
        is_cheap = type(self.step) is TfidfTransformer and not flow.is_costly
        if not (flow.remap or call.is_due or is_cheap):
            encodes = _encodes(self.step)
            baseline = self.baseline or Baseline.before(flow, call, encodes)
            current = baseline.after(flow, call, encodes)
            if current and not (_is_supervised(self.step) and current.has_turned_over(call)):
                output = _unchanged(self.step, flow, previous)
                with suppress(ValueError):  # a fit on all the rows may take what it now refuses
                    _ = output.added and output.added()
                    return replace(self, baseline=current), output
        baseline = Baseline.of(flow.held(), _encodes(self.step))
        try:
            step, output = _refitted(self.step, flow, call)
        except ValueError as error:
            if flow.remap or isinstance(error, TypeError):
                raise
            call.warnings.append(
                f"The {type(self.step).__name__} cannot be fitted on the {call.n_held} rows now "
                f"held, so it stays as it was, with what it learnt from removed rows: {error}"
            )
            return self, _unchanged(self.step, flow, previous)
        call.refitted.append(step)
        return Watched(step, baseline), output


def _is_supervised(step: Any) -> bool:
    """Whether it may learn from ``y``, whose drift its input does not show."""
    tags = get_tags(step) if hasattr(step, "__sklearn_tags__") else None
    return isinstance(step, SelectorMixin) or bool(tags and tags.target_tags.required)


def _encodes(step: Any) -> bool:
    """Whether it may take each distinct number for a category."""
    inner = step.get_params().values() if hasattr(step, "get_params") else ()
    kinds = [step, *(one for one in inner if hasattr(one, "fit"))]
    return any(hasattr(one, "categories") or hasattr(one, "categories_") for one in kinds)


def _unchanged(step: Any, flow: Flow, previous: Lazy[Table] | None) -> Flow:
    output = flow.through(lambda data: step.transform(native(data)))._replace(is_costly=True)
    if previous is None:
        return output
    return output._replace(held=Lazy(lambda: joined(previous(), output.added)))


def _refitted(old: Any, flow: Flow, call: Call) -> tuple[Any, Flow]:
    step = clone(old)
    features = Pipeline([("step", step), ("end", None)]).fit_transform(
        native(flow.held()), call.y()
    )
    output = flow.through(
        lambda data: step.transform(native(data)), _remap(old, step, flow, features)
    )
    return step, output._replace(held=Lazy(lambda: features), is_costly=True)


def _remap(old: Any, new: Any, flow: Flow, features: Any) -> ColumnMap:
    """A guess, which can only change how soon the solver is done."""
    width = getattr(features, "shape", ())[1:2] or (0,)
    if flow.remap and len(flow.remap.source) == width[0]:
        return ColumnMap.of(flow.remap.source)
    with suppress(AttributeError, ValueError):
        remap = by_name(old.get_feature_names_out(), new.get_feature_names_out())
        if len(remap.source) == width[0]:
            return remap
    return same_columns(width[0])
