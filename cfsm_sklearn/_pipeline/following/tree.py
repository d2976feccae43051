"""Followers for ``Pipeline``, ``ColumnTransformer`` and ``FeatureUnion``, and for their parts."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal

import numpy as np
from scipy import sparse
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.utils import _safe_indexing, check_array

from cfsm_sklearn._estimators.last_step import ColumnMap
from cfsm_sklearn._pipeline.following.flow import (
    Call,
    Data,
    Flow,
    Follower,
    Lazy,
    dense,
    gives_frames,
    native,
    plain_numbers,
    same_columns,
)
from cfsm_sklearn._pipeline.following.imputer import NumberImputer, ValueImputer
from cfsm_sklearn._pipeline.following.one_hot import OneHot, sparse_class
from cfsm_sklearn._pipeline.following.others import Passthrough, Stateless, Watched, learns_nothing
from cfsm_sklearn._pipeline.following.scaler import Scaler
from cfsm_sklearn._pipeline.following.vocabulary import Vocabulary
from cfsm_sklearn._pipeline.raw.columns import missing_kind
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._typing import Plain, Table

#: What lies between a step and the model: nothing, only scalers, steps that are followed exactly,
#: or one that is not. That one would be fitted again at every move of a statistic before it.
Ahead = Literal["nothing", "scalers", "followed", "watched"]
Summaries = Iterator[Plain | None]


@dataclass(frozen=True)
class Chain:
    step: Any
    parts: tuple[Follower, ...]

    def summaries(self) -> list[Plain | None]:
        return [summary for part in self.parts for summary in part.summaries()]

    def follow(self, flow: Flow, call: Call, previous: Lazy[Table] | None) -> tuple[Chain, Flow]:
        parts = []
        for number, part in enumerate(self.parts, 1):
            part, flow = part.follow(flow, call, previous if number == len(self.parts) else None)
            parts.append(part)
        step = copy.copy(self.step)
        step.steps = [(name, part.step) for (name, _), part in zip(step.steps, parts, strict=True)]
        return Chain(step, tuple(parts)), flow


@dataclass(frozen=True)
class Branches:
    """A ``ColumnTransformer``, or a ``FeatureUnion``, which gives every branch all the columns."""

    step: Any
    #: By name, those that have any output.
    parts: dict[str, Follower]
    #: The number of columns in each one's output. A union's are not known until it has changed.
    widths: dict[str, int] | None

    def summaries(self) -> list[Plain | None]:
        return [summary for part in self.parts.values() for summary in part.summaries()]

    def follow(self, flow: Flow, call: Call, previous: Lazy[Table] | None) -> tuple[Branches, Flow]:
        if flow.remap and not self._is_union:
            if not flow.remap.keeps_places(self.step.n_features_in_):
                raise ValueError("The columns that a ColumnTransformer selects from have changed.")
            flow = flow._replace(remap=ColumnMap.of(flow.remap.source))
        parts, outputs, start = {}, {}, 0
        for name, part in self.parts.items():
            span = slice(start, start := start + (self.widths or {}).get(name, 0))
            own = self._previous(name, previous, span)
            parts[name], outputs[name] = part.follow(self._input(name, flow), call, own)

        step, widths, remap = self._with(parts), self.widths, None
        if any(output.remap for output in outputs.values()):
            held = {name: _matrix(output.held()) for name, output in outputs.items()}
            widths = {name: X.shape[1] for name, X in held.items()}
            remap = self._remap(outputs, widths)
            for name, X in held.items():
                outputs[name] = outputs[name]._replace(held=Lazy(lambda X=X: X))  # type: ignore[misc]
            if not self._is_union:
                _note_outputs(step, held)
        new = Branches(step, parts, widths)
        is_costly = any(output.is_costly for output in outputs.values())
        if gives_frames(step):
            output = flow.through(lambda data: step.transform(native(data)), remap)
            if remap is not None:
                output = output._replace(held=Lazy(lambda: new._framed(outputs, flow)))
            return new, output._replace(is_costly=True)

        def stacked(which: Literal["added", "removed", "held"]) -> Lazy[Data]:
            return Lazy(lambda: new._stacked({k: getattr(v, which)() for k, v in outputs.items()}))

        added, removed = flow.added and stacked("added"), flow.removed and stacked("removed")
        return new, Flow(added, removed, stacked("held"), remap, is_costly)

    @property
    def _is_union(self) -> bool:
        return isinstance(self.step, FeatureUnion)

    def _weight(self, name: str) -> Any:
        return (self.step.transformer_weights or {}).get(name)

    def _input(self, name: str, flow: Flow) -> Flow:
        if self._is_union:
            return flow
        positions = self.step._transformer_to_input_indices[name]
        key = next(key for label, _, key in self.step.transformers_ if label == name)

        def selected(data: Data) -> Data:
            if isinstance(data, Raw) and data.form.kind in ("frame", "table"):
                return data.select(positions, np.isscalar(key))
            X = native(data)
            return _safe_indexing(np.array(X, object) if isinstance(X, list) else X, key, axis=1)

        return flow.through(selected, flow.remap and same_columns(len(positions)))

    def _previous(self, name: str, previous: Lazy[Table] | None, span: slice) -> Lazy[Table] | None:
        if previous is None or self.widths is None or self._weight(name) is not None:
            return None
        return Lazy(lambda: previous()[:, span])

    def _with(self, parts: dict[str, Follower]) -> Any:
        step = copy.copy(self.step)
        field = "transformer_list" if self._is_union else "transformers_"
        fitted = [
            (name, parts[name].step if name in parts else old, *rest)
            for name, old, *rest in getattr(step, field)
        ]
        setattr(step, field, fitted)
        return step

    def _remap(self, outputs: dict[str, Flow], widths: dict[str, int]) -> ColumnMap:
        if self.widths is None:
            return ColumnMap.of(np.full(sum(widths.values()), -1))
        maps, start = [], 0
        for name, output in outputs.items():
            source, scale, shift = output.remap or same_columns(widths[name])
            is_known = (source >= 0) & (source < self.widths[name])
            weight = self._weight(name) or 1
            maps.append((np.where(is_known, source + start, -1), scale, shift * weight))
            start += self.widths[name]
        return ColumnMap(*map(np.concatenate, zip(*maps, strict=True)))

    def _weighted(self, outputs: dict[str, Data]) -> list[Any]:
        pairs = ((_matrix(data), self._weight(name)) for name, data in outputs.items())
        return [X if weight is None else X * weight for X, weight in pairs]

    def _stacked(self, outputs: dict[str, Data]) -> Table:
        blocks = self._weighted(outputs)
        if not (any(map(sparse.issparse, blocks)) if self._is_union else self.step.sparse_output_):
            return np.hstack([dense(X) for X in blocks])
        return sparse.hstack([sparse_class()(_numeric(X)) for X in blocks], "csr")

    def _framed(self, outputs: dict[str, Flow], flow: Flow) -> Any:
        """With the branches' own output, since ``transform`` may differ from ``fit_transform``."""
        frame = self.step.transform(native(flow.held()))
        start = 0
        for name, output in outputs.items():
            block = self._weighted({name: output.held()})[0]
            if isinstance(self.parts[name], Watched | Chain | Branches) and hasattr(
                block, "columns"
            ):
                for own, label in zip(block.columns, frame.columns[start:], strict=False):
                    if hasattr(frame, "iloc"):
                        frame[label] = block[own].array
                    else:
                        frame = frame.with_columns(block[own].alias(label))
            start += block.shape[1]
        return frame


def _matrix(data: Data) -> Any:
    X = plain_numbers(data)
    return native(data) if X is None else X


def _numeric(X: Any) -> Any:
    is_ready = sparse.issparse(X) or (isinstance(X, np.ndarray) and X.dtype.kind == "f")
    return X if is_ready else check_array(X, ensure_all_finite=False, ensure_min_features=0)


def _note_outputs(step: Any, held: dict[str, Any]) -> None:
    """What a ``ColumnTransformer``'s fit records of its branches' output."""
    ends = np.cumsum([0, *(X.shape[1] for X in held.values())]).tolist()
    spans = {name: slice(*ends[number : number + 2]) for number, name in enumerate(held)}
    step.output_indices_ = step.output_indices_ | spans
    cells = [X.shape[0] * X.shape[1] for X in held.values()]
    stored = [X.nnz if sparse.issparse(X) else n for X, n in zip(held.values(), cells, strict=True)]
    is_mostly_zero = sum(stored) < step.sparse_threshold * sum(cells)
    step.sparse_output_ = is_mostly_zero and any(map(sparse.issparse, held.values()))


def followers_of(steps: Sequence[tuple[str, Any]], summaries: list[Plain | None] | None) -> Chain:
    """For fitted transformers, with the summaries that were saved beside them."""
    saved = repeat(None) if summaries is None else iter(summaries)
    chain = _follower(Pipeline(list(steps)), "nothing", saved)
    assert isinstance(chain, Chain)
    return chain


def leaves(follower: Follower) -> Iterator[Follower]:
    if isinstance(follower, Chain | Branches):
        parts = follower.parts
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from leaves(part)
    else:
        yield follower


def is_quick(chain: Chain) -> bool:
    """Whether the features follow from the raw rows at a known, low cost."""
    return not any(type(leaf) in (Stateless, Watched) for leaf in leaves(chain))


def _follower(step: Any, ahead: Ahead, saved: Summaries) -> Follower:
    """By exact class, since a subclass may fit in another way."""
    kind = type(step)
    if step is None or isinstance(step, str):
        return Passthrough(step)
    if kind is Pipeline:
        return _chain(step, ahead, saved)
    if kind is FeatureUnion:
        parts = {name: one for name, one in step.transformer_list if one != "drop"}
        return Branches(step, {k: _follower(v, ahead, saved) for k, v in parts.items()}, None)
    if kind is ColumnTransformer and not any(_selects_by_value(k) for *_, k in step.transformers):
        read = step._transformer_to_input_indices
        parts = {name: one for name, one, _ in step.transformers_ if one != "drop" and read[name]}
        widths = {name: len(range(2**62)[step.output_indices_[name]]) for name in parts}
        return Branches(step, {k: _follower(v, ahead, saved) for k, v in parts.items()}, widths)

    summary = next(saved)
    if kind is FunctionTransformer and step.func is None and not gives_frames(step):
        return _Identity(step)
    if learns_nothing(step) or (kind is CountVectorizer and step.vocabulary is not None):
        return Stateless(step)
    if kind is OneHotEncoder and isinstance(step.categories, str):
        return OneHot.of(step, summary)
    is_text = kind in (CountVectorizer, TfidfVectorizer) and step.vocabulary is None
    if is_text or (kind is DictVectorizer and step.sort):
        return Vocabulary(step)
    if kind is SimpleImputer and step.strategy in ("most_frequent", "constant"):
        return ValueImputer.of(step, summary)
    is_numeric = kind is SimpleImputer and step.strategy in ("mean", "median")
    if is_numeric and ahead != "watched" and missing_kind(step.missing_values) in ("nan", "NA"):
        return NumberImputer.of(step, ahead != "followed", summary)
    if kind is StandardScaler and ahead != "watched":
        return Scaler.of(step, ahead == "nothing", summary)
    return Watched.of(step, summary)


class _Identity(Stateless):
    """What a ``ColumnTransformer`` makes of "passthrough"."""

    def follow(
        self, flow: Flow, call: Call, previous: Lazy[Table] | None
    ) -> tuple[Stateless, Flow]:
        if flow.remap is None:
            return self, flow
        new, output = super().follow(flow, call, previous)
        return _Identity(new.step), output


def _chain(pipeline: Pipeline, ahead: Ahead, saved: Summaries) -> Chain:
    steps = [step for _, step in pipeline.steps]
    kinds = [{type(one) for one in leaves(_follower(s, "nothing", repeat(None)))} for s in steps]
    parts = []
    for number, step in enumerate(steps, 1):
        later = set().union(*kinds[number:]) - {Passthrough}
        own = ahead
        if Watched in later or Watched in set().union(*kinds[: number - 1]):
            own = "watched"
        elif later and ahead != "watched":
            own = "scalers" if later == {Scaler} and ahead != "followed" else "followed"
        parts.append(_follower(step, own, saved))
    return Chain(pipeline, tuple(parts))


def _selects_by_value(key: Any) -> bool:
    return callable(key) and not isinstance(key, make_column_selector)
