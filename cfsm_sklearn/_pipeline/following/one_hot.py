"""``OneHotEncoder``: a count of the rows in each category."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import clone

from cfsm_sklearn._pipeline.following.flow import (
    Call,
    Data,
    Flow,
    Lazy,
    by_name,
    columns_of,
    gives_frames,
    native,
    rows_of,
)
from cfsm_sklearn._pipeline.raw import columns
from cfsm_sklearn._pipeline.raw.columns import Column
from cfsm_sklearn._typing import Array, Plain, Table


def _key(category: Any) -> Any:
    """NaN does not equal itself, so a missing value goes by its kind."""
    kind = columns.missing_kind(category)
    return (kind,) if kind else category


class Layout:
    """A fitted encoder's categories, and the output column of each."""

    def __init__(self, step: Any) -> None:
        self.step = step
        self.numbers = [
            {_key(category): number for number, category in enumerate(categories.tolist())}
            for categories in step.categories_
        ]
        #: For each category of each feature; -1 if it is dropped.
        self.outputs: list[Array] = []
        #: For each output column, its feature and its first category.
        self.names: list[tuple[int, Any]] = []
        for feature, (numbers, rare) in enumerate(zip(self.numbers, self.rare, strict=True)):
            group = np.where(rare, np.count_nonzero(~rare), np.cumsum(~rare) - 1)
            dropped = None if step.drop_idx_ is None else step.drop_idx_[feature]
            if dropped is not None:
                group = np.where(group == group[dropped], -1, group - (group > group[dropped]))
            self.outputs.append(np.where(group < 0, -1, group + len(self.names)))
            keys, (found, firsts) = list(numbers), np.unique(group, return_index=True)
            self.names += [(feature, keys[first]) for first in firsts[found >= 0]]

    @cached_property
    def rare(self) -> list[Array]:
        """Which categories share the column for infrequent ones."""
        masks = [np.zeros(len(numbers), bool) for numbers in self.numbers]
        for feature, rare in enumerate(getattr(self.step, "infrequent_categories_", ())):
            keys = () if rare is None else map(_key, rare.tolist())
            masks[feature][[self.numbers[feature][key] for key in keys]] = True
        return masks

    def coded(self, parts: list[Column]) -> list[Array] | None:
        """The number of each row's category in each feature, or None if one is not known."""
        coded = []
        for numbers, column in zip(self.numbers, parts, strict=True):
            codes, found = columns.factorized(column)
            known = [numbers.get(one, -1) for one in (*found, _key(column.type.missing_value))]
            coded.append(np.array(known, np.int32)[codes])
            if coded[-1].min() < 0:
                return None
        return coded

    def encoded(self, data: Data, coded: list[Array] | None) -> Data:
        step = self.step
        if coded is None or gives_frames(step):
            return step.transform(native(data))
        places = np.array([own[codes] for own, codes in zip(self.outputs, coded, strict=True)]).T
        is_set = places >= 0
        indices = places[is_set].astype(np.int32)
        ends = np.append(0, np.cumsum(is_set.sum(axis=1))).astype(np.int32)
        kind = sparse_class()
        X = kind((np.ones(len(indices), step.dtype), indices, ends), (len(places), len(self.names)))
        return X if step.sparse_output else X.toarray()


def sparse_class() -> Any:
    """The one that scikit-learn's transformers give."""
    is_array = get_config().get("sparse_interface") == "sparray"
    return sparse.csr_array if is_array else sparse.csr_matrix


@dataclass(frozen=True)
class OneHot:
    layout: Layout
    counts: list[Array] | None

    @classmethod
    def of(cls, step: Any, summary: Plain | None) -> OneHot:
        return cls(Layout(step), summary["counts"] if summary else None)

    @property
    def step(self) -> Any:
        return self.layout.step

    def summaries(self) -> list[Plain | None]:
        return [self.counts and {"counts": self.counts}]  # type: ignore[list-item]

    def follow(self, flow: Flow, call: Call, previous: Lazy[Table] | None) -> tuple[OneHot, Flow]:
        layout, remap = self.layout, None
        coded = flow.through(lambda data: (data, self.layout.coded(columns_of(data))))
        if flow.is_still:
            return self, coded.through(lambda pair: layout.encoded(*pair))
        counts = None if flow.remap else self._counts(coded)
        if counts is None or not self._is_current(counts):
            layout = Layout(self._learnt(flow.held()))
            coded = flow.through(lambda data: (data, layout.coded(columns_of(data))))
            counts = OneHot(layout, None)._counts(coded)
            remap = by_name(self.layout.names, layout.names)
        return OneHot(layout, counts), coded.through(lambda pair: layout.encoded(*pair), remap)

    def _counts(self, coded: Flow) -> list[Array] | None:
        counts = self.counts or [np.zeros(len(one), np.int64) for one in self.layout.numbers]
        for (_, codes), sign in coded.signed() if self.counts else [(coded.held(), 1)]:
            if codes is None:
                return None
            pairs = zip(counts, codes, strict=True)
            counts = [total + sign * np.bincount(one, minlength=len(total)) for total, one in pairs]
        return counts

    def _is_current(self, counts: list[Array]) -> bool:
        pairs = zip(counts, self.layout.rare, strict=True)
        return all(one.min() > 0 and (self._rare(one) == rare).all() for one, rare in pairs)

    def _rare(self, counts: Array) -> Array:
        """The categories that ``min_frequency`` and ``max_categories`` would now group."""
        least, most = self.step.min_frequency or 0, self.step.max_categories
        rare = counts < (least if isinstance(least, Integral) else least * counts.sum())
        if most is not None and np.count_nonzero(~rare) >= most:
            rare[np.argsort(counts, kind="stable")[: len(counts) - (most - 1)]] = True
        return rare

    def _learnt(self, held: Data) -> Any:
        """scikit-learn's own fit. Unless it counts rows, one row of each category is enough."""
        if self.step.min_frequency is None and self.step.max_categories is None:
            firsts = []
            for column in columns_of(held):
                codes, found = columns.factorized(column)
                firsts.append(np.zeros(len(found) + 1, np.intp))
                firsts[-1][codes] = np.arange(len(codes))
            held = rows_of(held, np.unique(np.concatenate(firsts)))
        return clone(self.step).fit(native(held))
