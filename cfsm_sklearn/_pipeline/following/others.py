"""Transformers that learn nothing, and those whose fit can only be done again from the start."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin, clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, PolynomialFeatures
from sklearn.utils import get_tags

from cfsm_sklearn._encodings import name_rows
from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._pipeline.cloning import are_alike, clone_as_given, note_overwritten
from cfsm_sklearn._pipeline.following.data import Data, take_rows, to_native
from cfsm_sklearn._pipeline.following.flow import Call, Flow, Reader, Selection
from cfsm_sklearn._pipeline.following.mixing import find_gaps, may_mix_rows, mixes_rows
from cfsm_sklearn._training.rewriting import ColumnMap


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
    if _has_blank_fit(step):
        return True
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
    """A user's step is tried for mixing rows as they double, and when a column first has a gap."""

    step: Any
    #: The number of rows, and the columns with missing values, when it was last tried.
    n_tried: int = 0
    gaps: frozenset[int] = frozenset()

    def follow(self, flow: Flow, call: Call) -> tuple[Stateless | Refitted, Flow]:
        new, is_doubted = self, not call.is_still and may_mix_rows(self.step)
        if flow.columns or (is_doubted and call.held.size == 1):
            step, output = _fit_again(self.step, flow, call)  # it may note the number of columns
            return Stateless(step), output
        if is_doubted and self._needs_trial(flow, call):
            call.check_added()
            twin = clone(self.step) if _has_blank_fit(self.step) else self.step
            if mixes_rows(self.step, twin, flow, call):  # a clone shows what ``transform`` learns
                return Refitted(self.step, mixes=True).follow(flow, call)
            new = Stateless(self.step, call.held.size, find_gaps(flow, call.held, call))
        if call.removed and get_caches(self.step):
            new = evolve(new, step=clone(self.step))
        return new, transform_flow(self.step, new.step, flow, call)

    def _needs_trial(self, flow: Flow, call: Call) -> bool:
        if call.held.size >= 2 * self.n_tried:
            return True
        return call.added is not None and not find_gaps(flow, call.added, call) <= self.gaps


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
    #: Whether a row's features are known to depend on the other rows.
    mixes: bool = False

    def follow(self, flow: Flow, call: Call) -> tuple[Refitted, Flow]:
        if call.is_still:
            return self, transform_flow(self.step, self.step, flow, call)
        step, output = _fit_again(self.step, flow, call, may_keep=not self.mixes)
        if output.edited is None:
            call.refitted.append(step)
        return Refitted(step, self.mixes), output


def _has_blank_fit(step: Any) -> bool:
    """Whether its ``fit`` names nothing, so that it can set nothing."""
    code = getattr(getattr(step, "fit", None), "__code__", None)
    return not (code is None or code.co_names or code.co_freevars or _has_own_fit_transform(step))


def get_caches(step: Any) -> dict[str, Any]:
    """Get the attributes in which a step that learns nothing may keep what it has transformed."""
    if not (may_mix_rows(step) and _has_blank_fit(step)):
        return {}
    params, kinds = step.get_params(deep=False), dict | list | set | np.ndarray
    return {
        k: one
        for k, one in vars(step).items()
        if k not in params and k[:8] != "_sklearn" and isinstance(one, kinds)
    }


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


def _fit_again(old: Any, flow: Flow, call: Call, may_keep: bool = False) -> tuple[Any, Flow]:
    call.check_added()
    step, held = clone_as_given(old), flow.after[call.held]
    with name_rows(lambda: call.held.serials):
        if _has_own_fit_transform(step):
            features = step.fit_transform(to_native(held), call.read_y())
            note_overwritten(old, step)
        else:
            step.fit(to_native(held), call.read_y())
            note_overwritten(old, step)
            is_same = may_keep and not flow.is_new and are_alike(old, step)
            if is_same and not (may_mix_rows(old) and mixes_rows(old, old, flow, call)):
                return old, transform_flow(old, old, flow, call)
            features = step.transform(to_native(held))

    def read(rows: Selection) -> Data:
        return features if rows is call.held else take_rows(features, call.locate(rows))

    return step, Flow(flow.before, Reader(read), None, _map_columns(old, step, flow, features))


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
