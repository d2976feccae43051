"""Multi-label targets: validate a 0/1 matrix, and give each distinct set of labels a code.

The store holds one code a row, as it does for classes. So a new label changes no held row.
"""

from __future__ import annotations

import re
from collections.abc import Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress, count, filterfalse
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer

from cfsm_sklearn._data.blocks import list_named_columns
from cfsm_sklearn._data.inputs import MAX_CELLS, local
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array, Plain

#: An integer label that has left is replaced by this less its column.
_REMOVED = -(10**18)


@dataclass(frozen=True, eq=False)
class LabelSets:
    """A multi-label classifier's labels. No label ever changes its column.

    A label that is not declared leaves with its last row, and a placeholder keeps its column until
    a new label takes it. Otherwise new ones come last.
    """

    names: tuple[Any, ...] = ()
    #: The labels that were given as ``classes``.
    declared: tuple[Any, ...] = ()
    #: That of the first ``y``, and so of predictions.
    dtype: str = "<i8"
    #: Whether the rows of each code have each label, shape (n_codes, n_labels).
    table: Array = field(default_factory=lambda: np.zeros((0, 0), bool))
    #: Whether each code is in use. The stage that removes its last row still reads its line.
    is_used: Array = field(default_factory=lambda: np.zeros(0, bool))
    #: Whether the first ``y`` had its labels in sorted order, as sets and ``get_dummies`` do.
    began_sorted: bool = False

    @property
    def n_codes(self) -> int:
        return len(self.table)

    @property
    def n_outputs(self) -> int:
        return len(self.names)

    @property
    def order(self) -> Array:
        return np.flatnonzero(self.is_used)

    @cached_property
    def classes(self) -> Array:
        return np.array(self.names)

    @cached_property
    def vacant(self) -> list[int]:
        """The columns that have a placeholder."""
        return [place for place, name in enumerate(self.names) if _is_placeholder(name)]

    def learn(self, y: Any, classes: Any = None) -> tuple[LabelSets, Array]:
        """Return these labels and sets with any new ones, and the code of each row."""
        labels, marks = self.align(y, classes, is_training=True)
        keys, code_of = _pack_rows(marks), labels._code_of
        new = {key: row for row, key in enumerate(keys) if key not in code_of}
        if new:
            free = chain(np.flatnonzero(~labels.is_used).tolist(), count(labels.n_codes))
            code_of = code_of | dict(zip(new, free, strict=False))
            codes = [code_of[key] for key in new]
            extra = max(codes[-1] + 1 - labels.n_codes, 0)
            table = np.pad(labels.table, [(0, extra), (0, 0)])
            is_used = np.pad(labels.is_used, (0, extra))
            table[codes], is_used[codes] = marks[list(new.values())], True
            labels = replace(labels, table=table, is_used=is_used)
        return labels, np.fromiter(map(code_of.get, keys), np.int32, len(keys))

    def align(
        self, y: Any, classes: Any = None, is_training: bool = False
    ) -> tuple[LabelSets, Array]:
        """Return these labels with any new ones, and ``y`` with a column for each of them.

        A frame goes by its columns' names, and its rows lack any label that it has no column for.
        """
        given, names, dtype = _read_matrix(y)
        declared = () if classes is None else _check_names(classes, "classes")
        if names is None:
            names = declared or self.names or tuple(range(given.shape[1]))
            if len(names) != given.shape[1]:
                raise ValueError(
                    f"y has {given.shape[1]} columns, and there are {len(names)} labels. To bring "
                    "a new label, pass a frame, or name each column of y with classes=."
                )
        marked = [names[place] for place in np.flatnonzero(given.any(axis=0)).tolist()]
        if is_training and (lost := [name for name in marked if _is_placeholder(name)]):
            raise ValueError(
                f"y has a 1 under {lost[0]!r}, whose label left with its last row. Pass a frame, "
                "or name each column of y with classes=."
            )
        labels = self._admit(names, tuple(filterfalse(_is_placeholder, declared)), dtype)
        column = {name: place for place, name in enumerate(labels.names)}
        marks = np.zeros((len(given), labels.n_outputs), bool)
        has_column = [name in column for name in names]
        marks[:, [column[name] for name in compress(names, has_column)]] = given[:, has_column]
        return labels, marks

    def encode(self, y: Any) -> Array:
        """Return the code of each row, or -1 for a set of labels that no row has."""
        marks, width = self.align(y)[1], self.n_outputs
        codes = [self._code_of.get(key, -1) for key in _pack_rows(marks[:, :width])]
        return np.where(marks[:, width:].any(axis=1), -1, codes).astype(np.int32)

    def decode(self, codes: Array) -> Any:
        """Return a frame if the labels have names, so that no column can be taken for another."""
        marks = self.table[codes].astype(self.dtype)
        if self.names == tuple(range(self.n_outputs)):
            return marks
        import pandas

        return pandas.DataFrame(marks, columns=list(self.names))

    def relearn(self, codes: Array) -> tuple[LabelSets, Array]:
        """Return what ``learn`` would give if these rows were the first."""
        return self._erase_names(self.table[codes]).without_data().learn(self.table[codes])

    def prune(self, statistics: TargetStatistics) -> LabelSets:
        """Free the codes that no row has, and blank the lines of those that were free already."""
        is_used = statistics.held > 0
        table = self.table & (is_used | self.is_used)[:, None]
        return replace(self._erase_names(table[is_used]), table=table, is_used=is_used)

    def without_data(self) -> LabelSets:
        """Keep only the labels, since a rare set of them may point to one row."""
        return replace(self, table=np.zeros((0, self.n_outputs), bool), is_used=np.zeros(0, bool))

    def without_history(self) -> tuple[LabelSets, list[int]]:
        """Drop the placeholders, and the order of arrival. Also return each label's old column."""
        columns = [place for place in range(self.n_outputs) if place not in self.vacant]
        if self.began_sorted and not self.declared:
            columns.sort(key=self.names.__getitem__)
        names = tuple(self.names[place] for place in columns)
        return LabelSets(names, self.declared, self.dtype).without_data(), columns

    def split_labels(self, statistics: TargetStatistics) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the columns of the labels that some rows of positive weight have, and all do."""
        sets = self.table[statistics.weighted_count > 0]
        some, every = sets.any(axis=0), sets.all(axis=0)
        varying, universal = np.flatnonzero(some & ~every), np.flatnonzero(some & every)
        return tuple(varying.tolist()), tuple(universal.tolist())

    def class_weights(self, class_weight: Any, statistics: TargetStatistics) -> None:
        if class_weight is not None:
            raise ValueError(
                "class_weight is for one label a row, and y is multi-label. Use sample_weight, or "
                "choose a threshold on each column of decision_function."
            )

    def to_plain(self) -> Plain:
        return {
            "names": list(self.names),
            "declared": list(self.declared),
            "dtype": self.dtype,
            "table": self.table & self.is_used[:, None],
            "is_used": self.is_used,
            "began_sorted": self.began_sorted,
        }

    def _admit(self, names: tuple[Any, ...], declared: tuple[Any, ...], dtype: str) -> LabelSets:
        held, given = set(self.names), dict.fromkeys((*declared, *names))
        new = [name for name in given if name not in held and not _is_placeholder(name)]
        if not (held or new):
            raise ValueError("The first y must have a label. Or declare some with classes=.")
        if not new and set(declared) <= set(self.declared):
            return self
        taken = dict(enumerate(self.names))
        taken.update(zip(chain(self.vacant, count(len(taken))), new, strict=False))
        known = _check_names(taken.values(), "y")
        return replace(
            self,
            names=known,
            began_sorted=self.began_sorted if self.names else new == sorted(new),
            declared=tuple(dict.fromkeys((*self.declared, *declared))),
            dtype=self.dtype if self.names else dtype,
            table=np.pad(self.table, [(0, 0), (0, len(taken) - self.n_outputs)]),
        )

    def _erase_names(self, kept: Array) -> LabelSets:
        """Erase those that have had rows, and are in none of the ``kept`` sets."""
        names = list(self.names)
        for place in np.flatnonzero(
            self.table[self.is_used].any(axis=0) > kept.any(axis=0)
        ).tolist():
            if (name := names[place]) != place and name not in self.declared:
                names[place] = f"(removed {place})" if isinstance(name, str) else _REMOVED - place
        return replace(self, names=tuple(names))

    @cached_property
    def _code_of(self) -> dict[bytes, int]:
        keys = compress(_pack_rows(self.table), self.is_used.tolist())
        return dict(zip(keys, self.order.tolist(), strict=True))


def is_multilabel(y: Any, classes: Any) -> bool:
    """Tell whether a first ``y`` has sets, several columns, or one of several labels' columns."""
    if (columns := list_named_columns(y)) and classes is not None and np.size(classes) > 1:
        return len(columns) > 1 or all(isinstance(k, str) and k in list(classes) for k in columns)
    y = y if hasattr(y, "shape") else np.asarray(y, object)
    return _has_sets(y) or (len(y.shape) == 2 and y.shape[1] > 1)


def spread_sets(y: Any) -> Any:
    """Turn sets of labels into a 0/1 table, so that all parts of it have the same columns."""
    if not _has_sets(y if hasattr(y, "shape") else np.asarray(y, object)):
        return y
    labels, codes = LabelSets().learn(y)
    return labels.decode(codes)


def _is_placeholder(name: Any) -> bool:
    return bool(
        re.fullmatch(r"\(removed \d+\)", name) if isinstance(name, str) else name <= _REMOVED
    )


def _has_sets(y: Any) -> bool:
    """Lists are refused, since those of one length cannot be told from the rows of a matrix."""
    if len(y.shape) != 1 or sparse.issparse(y):
        return False
    if not isinstance(next(iter(y), None), list | tuple | Set | np.ndarray):
        return False
    for row, labels in enumerate(y):
        if not isinstance(labels, Set):
            raise ValueError(
                f"Row {row:,} of y is {labels!r}. For several labels a row, give each row a set, "
                "which may be empty, or pass a 0/1 matrix."
            )
    return True


def _pack_rows(marks: Array) -> list[bytes]:
    bits = np.ascontiguousarray(np.packbits(marks, axis=1))
    return list(bits.view(f"V{bits.shape[1]}").ravel().tolist())


def _read_matrix(y: Any) -> tuple[Array, tuple[Any, ...] | None, str]:
    """Return ``y`` as booleans, its columns' names if it has any, and its dtype."""
    y, names = local(y), None
    if (columns := list_named_columns(y)) is not None:
        listed = getattr(y, "column_names", None) or getattr(y, "columns", columns)
        names, parts = _check_names(listed, "y"), list(map(np.asarray, columns.values()))
        y = np.column_stack(parts) if parts else np.zeros((len(y), 0), int)
    elif _has_sets(y if hasattr(y, "shape") else np.asarray(y, object)):
        names = tuple(sorted(_check_names(list(set().union(*y)), "y")))
        y = MultiLabelBinarizer(classes=names, sparse_output=True).fit_transform(y)
    y = sparse.csr_array(y) if sparse.issparse(y) else np.asarray(y)
    if y.ndim != 2:
        raise ValueError(
            "The rows held are multi-label, so y must be a 0/1 matrix, or have a set of labels for "
            f"each row. It has shape {y.shape}."
        )
    if y.shape[0] * y.shape[1] > MAX_CELLS:
        raise ValueError(
            f"{y.shape[0]:,} rows times {y.shape[1]:,} labels is more than the limit of "
            f"{MAX_CELLS:,}. Merge labels, or drop the rare ones."
        )
    values = (y.data if sparse.issparse(y) else y).ravel()
    if values.dtype.kind in "biuf":
        values = values[(values != 0) & (values != 1)][:1]
    if strays := set(values.tolist()) - {0, 1}:
        raise ValueError(
            f"Unknown label type: y has several columns, and the value {strays.pop()!r}. A "
            "multi-label y has only 0 and 1, or a set of labels for each row. For several targets "
            "with classes of their own, use one classifier for each."
        )
    marks = y.astype(bool)
    dtype = y.dtype.str if y.dtype.kind in "biuf" else "<i8"
    return marks.toarray() if sparse.issparse(marks) else marks, names, dtype


def _check_names(given: Any, argument: str) -> tuple[Any, ...]:
    names = list(given)
    if all(isinstance(name, str) for name in names):
        names = list(map(str.__str__, names))
    elif all(isinstance(name, Integral) for name in names):
        names = list(map(int, names))
    else:
        raise ValueError(
            f"With {argument}, the labels would be {names[:3]} to {names[-3:]}. They must be all "
            "strings or all integers, and the columns of a plain matrix count as 0, 1 and so on."
        )
    if len(set(names)) < len(names) or isinstance(given, set | frozenset):
        raise ValueError(f"{argument} must name each label once, in the order of the columns.")
    return tuple(names)
