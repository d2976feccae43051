"""Transformers that learn nothing, and those whose fit can only be done again from the start."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import joblib
from sklearn.base import TransformerMixin, clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, PolynomialFeatures
from sklearn.utils import get_tags

from cfsm_sklearn._encodings import name_rows
from cfsm_sklearn._estimators.rewriting import ColumnMap
from cfsm_sklearn._pipeline.following.data import Data, take_rows, to_native
from cfsm_sklearn._pipeline.following.flow import Call, Flow, Reader, Selection


def learns_nothing(step: Any) -> bool:
    """Whether this transformer would be the same after a fit on any other rows."""
    kind = type(step)
    if kind in (FrozenEstimator, PolynomialFeatures):
        return True
    if kind is CountVectorizer:
        return step.vocabulary is not None
    if kind in (OneHotEncoder, OrdinalEncoder):
        groups = step.min_frequency is not None or step.max_categories is not None
        return not (isinstance(step.categories, str) or groups)
    if hasattr(step, "steps"):  # a pipeline has only its last step's tags
        return False
    code = getattr(getattr(step, "fit", None), "__code__", None)
    if code is not None and not code.co_names and not _has_own_fit_transform(step):
        return True  # its fit names nothing, so it can set nothing
    if not hasattr(step, "__sklearn_tags__") or get_tags(step).requires_fit:
        return False
    # A tag that it inherits from scikit-learn says nothing of a ``fit`` of its own.
    tag, fit = step.__sklearn_tags__, getattr(step, "fit", step)
    return fit.__module__.startswith("sklearn.") or not tag.__module__.startswith("sklearn.")


@dataclass(frozen=True)
class Passthrough:
    step: Any

    def follow(self, flow: Flow, call: Call) -> tuple[Passthrough, Flow]:
        return self, flow


@dataclass(frozen=True)
class Stateless:
    step: Any

    def follow(self, flow: Flow, call: Call) -> tuple[Stateless, Flow]:
        if flow.columns is None:
            return self, transform_flow(self.step, self.step, flow, call)
        step, output = _fit_again(self.step, flow, call)  # it may have noted the number of columns
        return Stateless(step), output


@dataclass(frozen=True)
class Identity:
    """What a ``ColumnTransformer`` makes of "passthrough"."""

    step: Any

    def follow(self, flow: Flow, call: Call) -> tuple[Identity, Flow]:
        if flow.columns is None:
            return self, flow
        return Identity(clone(self.step).fit(to_native(flow.after[call.sample]))), flow


@dataclass(frozen=True)
class Refitted:
    """Fitted again in every call. Its features are made again if that changes it."""

    step: Any

    def follow(self, flow: Flow, call: Call) -> tuple[Refitted, Flow]:
        if call.is_still:
            return self, transform_flow(self.step, self.step, flow, call)
        step, output = _fit_again(self.step, flow, call)
        if output.edited is None:
            call.refitted.append(step)
        return Refitted(step), output


def _has_own_fit_transform(step: Any) -> bool:
    """Whether it may give other features to its training rows, as ``TargetEncoder`` does."""
    owners = (kind for kind in type(step).__mro__ if "fit_transform" in vars(kind))
    return next(owners, TransformerMixin) is not TransformerMixin


def transform_flow(old: Any, new: Any, flow: Flow, call: Call) -> Flow:
    """Pass it through a step's own ``transform``, as that is before and after the call."""

    def read(step: Any, reader: Reader, rows: Selection) -> Data:
        if rows is call.held:
            call.check_added()
        X = to_native(reader[rows])
        with name_rows(lambda: rows.serials):
            return step.transform(X)

    before, after = partial(read, old, flow.before), partial(read, new, flow.after)
    return Flow(Reader(before), Reader(after), flow.edited)


def _fit_again(old: Any, flow: Flow, call: Call) -> tuple[Any, Flow]:
    call.check_added()
    step, held = clone(old), flow.after[call.held]
    with name_rows(lambda: call.held.serials):
        if _has_own_fit_transform(step):
            features = step.fit_transform(to_native(held), call.read_y())
        else:
            step.fit(to_native(held), call.read_y())
            if not flow.is_new and _are_alike(old, step):
                return old, transform_flow(old, old, flow, call)
            features = step.transform(to_native(held))

    def read(rows: Selection) -> Data:
        return features if rows is call.held else take_rows(features, call.locate(rows))

    return step, Flow(flow.before, Reader(read), None, _map_columns(old, step, flow, features))


def _are_alike(old: Any, new: Any) -> bool:
    with suppress(Exception):  # what cannot be pickled cannot be compared
        return bool(joblib.hash(old) == joblib.hash(new))
    return False


def _map_columns(old: Any, new: Any, flow: Flow, features: Any) -> ColumnMap:
    """Say which weights to start from. It can only change how soon the solver is done."""
    (width,) = getattr(features, "shape", ())[1:2] or (0,)
    if flow.columns and len(flow.columns.source) == width:
        return ColumnMap.of(flow.columns.source)
    with suppress(AttributeError, ValueError):
        columns = ColumnMap.match_names(old.get_feature_names_out(), new.get_feature_names_out())
        if len(columns.source) == width:
            return columns
    return ColumnMap.keep(width)
