"""``OneHotEncoder``: a count of the rows in each category."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import repeat
from numbers import Integral
from operator import is_
from typing import Any

import numpy as np
from sklearn.base import clone

from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._pipeline.following.data import (
    Data,
    get_sparse_class,
    gives_frames,
    split_columns,
    take_rows,
    to_native,
)
from cfsm_sklearn._pipeline.following.flow import Call, Flow
from cfsm_sklearn._pipeline.raw import columns
from cfsm_sklearn._training.rewriting import ColumnMap
from cfsm_sklearn._typing import Array

#: Up to this many rows of text are looked up one by one, which is quicker than Arrow is to start.
_FEW = 128
#: A step's input, and the number of each row's category in each feature unless one is unknown.
Coded = tuple[Data, Array | None]


def _key(category: Any) -> Any:
    """NaN does not equal itself, so a missing value goes by its kind."""
    kind = columns.identify_missing(category)
    return (kind,) if kind else category


@lru_cache(16)
def _make_blank(kind: type, shape: tuple[int, int]) -> Any:
    """SciPy's checks of a new matrix take longer than encoding a hundred rows."""
    return evolve(kind(shape), indptr=None)


class Layout:
    """A fitted encoder's categories, and the output column of each."""

    def __init__(self, step: Any) -> None:
        self.step = step
        self.numbers = [
            {_key(category): number for number, category in enumerate(categories.tolist())}
            for categories in step.categories_
        ]
        #: Where each feature's categories begin, in a list of them all.
        self.starts = np.cumsum([0, *map(len, self.numbers)])
        outputs = []
        #: For each output column, its feature and its first category.
        self.names: list[tuple[int, Any]] = []
        for feature, (numbers, rare) in enumerate(zip(self.numbers, self.rare, strict=True)):
            group = np.where(rare, np.count_nonzero(~rare), np.cumsum(~rare) - 1)
            dropped = None if step.drop_idx_ is None else step.drop_idx_[feature]
            if dropped is not None:
                group = np.where(group == group[dropped], -1, group - (group > group[dropped]))
            outputs.append(np.where(group < 0, -1, group + len(self.names)))
            keys, (found, firsts) = list(numbers), np.unique(group, return_index=True)
            self.names += [(feature, keys[first]) for first in firsts[found >= 0]]
        #: For each category in that list; -1 if it is dropped.
        self.outputs = np.concatenate(outputs).astype(np.int32)

    @cached_property
    def rare(self) -> list[Array]:
        """Which categories share the column for infrequent ones."""
        masks = [np.zeros(len(numbers), bool) for numbers in self.numbers]
        for feature, rare in enumerate(getattr(self.step, "infrequent_categories_", ())):
            keys = () if rare is None else map(_key, rare.tolist())
            masks[feature][[self.numbers[feature][key] for key in keys]] = True
        return masks

    def code(self, data: Data) -> Coded:
        parts = split_columns(data)
        coded = np.empty((len(parts), len(parts[0].values)), np.int32)
        for line, numbers, column in zip(coded, self.numbers, parts, strict=True):
            if len(line) <= _FEW and column.type.arrow == columns.TEXT:
                codes, found = np.arange(len(line)), column.values.to_pylist()
            else:
                codes, found = columns.factorize(column)
                found.append(None)
            known = np.fromiter(map(numbers.get, found, repeat(-1)), np.int32, len(found))
            line[:] = known[codes]
            if line.min() < 0:
                is_missing = np.fromiter(map(is_, found, repeat(None)), bool, len(found))
                line[is_missing[codes]] = numbers.get(_key(column.type.missing_value), -1)
        return data, coded if coded.min() >= 0 else None

    def encode(self, pair: Coded) -> Data:
        step, (data, coded) = self.step, pair
        if coded is None or gives_frames(step):
            return step.transform(to_native(data))
        places = self.outputs[coded.T + self.starts[:-1]]
        is_set = places >= 0
        indices, shape = places[is_set], (len(places), len(self.names))
        if not step.sparse_output:
            X = np.zeros(shape, step.dtype)
            X[is_set.nonzero()[0], indices] = 1
            return X
        ends = np.zeros(len(places) + 1, np.int32)
        np.cumsum(is_set.sum(axis=1), out=ends[1:])
        blank = _make_blank(get_sparse_class(), shape)
        return evolve(blank, data=np.ones(len(indices), step.dtype), indices=indices, indptr=ends)

    def count(self, coded: Array) -> Array:
        return np.bincount((coded.T + self.starts[:-1]).ravel("K"), minlength=self.starts[-1])


@dataclass(frozen=True)
class OneHot:
    layout: Layout
    #: The rows in each category, of one feature after another.
    counts: Array | None = None

    @property
    def step(self) -> Any:
        return self.layout.step

    def follow(self, flow: Flow, call: Call) -> tuple[OneHot, Flow]:
        old = self.layout
        if call.is_still:
            return self, flow.apply(old.code).apply(old.encode)
        if flow.columns is None:
            coded = flow.apply(old.code)
            counts = self._count(coded, call)
            if counts is not None and self._is_current(counts):
                return OneHot(old, counts), coded.apply(old.encode)
        layout = Layout(self._fit_again(flow.after[call.held]))
        coded = flow.apply(layout.code)
        moved = ColumnMap.match_names(old.names, layout.names)
        output = coded.apply(layout.encode)._replace(edited=None, columns=moved)
        return OneHot(layout, OneHot(layout)._count(coded, call)), output

    def _count(self, coded: Flow, call: Call) -> Array | None:
        """Give None if a row has an unknown category."""
        if self.counts is None or coded.is_new:
            counts, changes = np.zeros(self.layout.starts[-1], int), [(coded.after[call.held], 1)]
        else:
            counts, changes = self.counts, coded.list_changes(call)
        for (_, codes), sign in changes:
            if codes is None:
                return None
            counts = counts + sign * self.layout.count(codes)
        return counts

    def _is_current(self, counts: Array) -> bool:
        if not counts.all():
            return False
        if self.step.min_frequency is None and self.step.max_categories is None:
            return True
        pairs = zip(np.split(counts, self.layout.starts[1:-1]), self.layout.rare, strict=True)
        return all((self._find_rare(one) == rare).all() for one, rare in pairs)

    def _find_rare(self, counts: Array) -> Array:
        """Find the categories that ``min_frequency`` and ``max_categories`` would now group."""
        least, most = self.step.min_frequency or 0, self.step.max_categories
        rare = counts < (least if isinstance(least, Integral) else least * counts.sum())
        if most is not None and np.count_nonzero(~rare) >= most:
            rare[np.argsort(counts, kind="stable")[: len(counts) - (most - 1)]] = True
        return rare

    def _fit_again(self, held: Data) -> Any:
        """Unless the encoder counts rows, one row of each category is enough."""
        if self.step.min_frequency is None and self.step.max_categories is None:
            firsts = []
            for column in split_columns(held):
                codes, found = columns.factorize(column)
                firsts.append(np.zeros(len(found) + 1, np.intp))
                firsts[-1][codes] = np.arange(len(codes))
            held = take_rows(held, np.unique(np.concatenate(firsts)))
        return clone(self.step).fit(to_native(held))
