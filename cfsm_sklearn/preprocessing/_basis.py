"""The features: a list of terms, each of them one axis or the product of two, times a scale."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from cfsm_sklearn._typing import Array, Plain, Table
from cfsm_sklearn.preprocessing._axes import Axis, multiply, restore_axis
from cfsm_sklearn.preprocessing._reading import Categories, Values

#: A variable and a resolution.
Key: TypeAlias = tuple[str, int]
#: Rows are transformed in blocks, so that the scratch arrays stay in the cache.
BLOCK_ROWS = 2000


class Term(NamedTuple):
    keys: tuple[Key, ...]
    scale: float


class Basis:
    """It is never changed once it is made."""

    def __init__(self, axes: dict[Key, Axis], terms: list[Term]) -> None:
        self.axes, self.terms = axes, terms
        sizes = (math.prod(axes[key].size for key in term.keys) for term in terms)
        self._starts = list(accumulate(sizes, initial=0))
        #: Rows that give no term still have one column, of zeros, since a model needs one.
        self.width = max(self._starts[-1], 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Basis) and (self.terms, self.axes) == (other.terms, other.axes)

    def evaluate(self, variables: Mapping[str, Values]) -> Table:
        """Return the rows' features as a CSR array in canonical form."""
        first = next(iter(variables.values()))
        n_rows = len(first.codes if isinstance(first, Categories) else first)
        if not self.terms:
            return sparse.csr_array((n_rows, self.width))
        spans = [slice(start, start + BLOCK_ROWS) for start in range(0, n_rows, BLOCK_ROWS)]
        if len(spans) == 1:
            return self._evaluate_block(variables).copy()  # without the slack of its buffers
        return sparse.vstack([self._evaluate_block(_cut(variables, span)) for span in spans], "csr")

    def _evaluate_block(self, variables: Mapping[str, Any]) -> Table:
        entries = {key: axis.evaluate(variables[key[0]]) for key, axis in self.axes.items()}
        parts = []
        for term in self.terms:
            part = entries[term.keys[0]]
            for key in term.keys[1:]:
                part = multiply(part, entries[key], self.axes[key].size)
            parts.append(part)
        indices, values = zip(*parts, strict=True)
        heights = list(map(len, indices))
        index, value = np.concatenate(indices), np.concatenate(values)
        index += np.repeat(np.array(self._starts[:-1], np.int32), heights)[:, None]
        value *= np.repeat([term.scale for term in self.terms], heights)[:, None]
        ends = np.arange(0, value.size + 1, len(value), dtype=np.int32)
        arrays = value.T.ravel(), index.T.ravel(), ends
        features = sparse.csr_array(arrays, shape=(len(ends) - 1, self.width))
        features.eliminate_zeros()
        return features

    def name_features(self, labels: Mapping[str, str], dates: set[str]) -> list[str]:
        """``labels`` has what to call each variable, and ``dates`` those that count days."""
        by_axis = {
            key: axis.name_functions(labels[key[0]], key[0] in dates)
            for key, axis in self.axes.items()
        }
        features: list[str] = []
        for term in self.terms:
            names = by_axis[term.keys[0]]
            for key in term.keys[1:]:
                names = [f"{first} × {second}" for first in names for second in by_axis[key]]
            resolution = max(resolution for _, resolution in term.keys)
            suffix = f" [{resolution}]" if resolution > 0 else ""
            features += [name + suffix for name in names]
        return features or ["no feature"]

    def find_sources(self, old: Basis) -> Array:
        """Return each column's position in ``old``, or -1."""
        by_axis: dict[Key, Array] = {}
        for key, axis in self.axes.items():
            known: Any = old.axes.get(key)
            if axis == known:
                by_axis[key] = np.arange(axis.size)
            elif known is not None:  # a resolution is of one kind of axis
                by_axis[key] = axis.find_sources(known)
        old_starts = dict(zip(old.terms, old._starts, strict=False))
        sources = np.full(self.width, -1)
        for term, start in zip(self.terms, self._starts, strict=False):
            if term not in old_starts or not all(key in by_axis for key in term.keys):
                continue
            places = by_axis[term.keys[0]]
            for key in term.keys[1:]:
                first, second = places[:, None], by_axis[key]
                both = first * old.axes[key].size + second
                places = np.where((first < 0) | (second < 0), -1, both).ravel()
            sources[start : start + len(places)] = np.where(
                places < 0, -1, places + old_starts[term]
            )
        return sources

    def to_plain(self) -> Plain:
        axes = [(key, axis.to_plain()) for key, axis in self.axes.items()]
        return {"axes": axes, "terms": list(map(tuple, self.terms))}


def restore_basis(plain: Plain) -> Basis:
    axes = {key: restore_axis(axis) for key, axis in plain["axes"]}
    return Basis(axes, [Term(keys=keys, scale=scale) for keys, scale in plain["terms"]])


def _cut(variables: Mapping[str, Values], span: slice) -> dict[str, Values]:
    block: dict[str, Values] = {}
    for name, values in variables.items():
        if isinstance(values, Categories):
            used, codes = np.unique(values.codes[span], return_inverse=True)
            block[name] = Categories(codes, [values.levels[code] for code in used.tolist()])
        else:
            block[name] = values[span]
    return block
