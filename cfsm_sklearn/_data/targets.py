"""Validate ``y``, and translate between users' labels and the codes that the store holds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array, column_or_1d

from cfsm_sklearn._data.blocks import list_named_columns
from cfsm_sklearn._data.inputs import check_magnitude, is_plain, local
from cfsm_sklearn._data.label_sets import LabelSets, is_multilabel
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array

MAX_CLASSES = 10_000
#: More undeclared classes than this in one call, at about one row each, are taken for a mistake.
MAX_SINGLETONS = 2000
#: Up to this many labels are looked up one by one.
_FEW = 1000


@dataclass(frozen=True)
class Values:
    """A regressor's targets."""

    #: The shape of one row's target in the first ``y``; None until then.
    shape: tuple[int, ...] | None = None
    #: Its columns' names, if it was a frame.
    names: tuple[str, ...] = ()
    n_codes = 1
    order = np.zeros(1, np.intp)

    @cached_property
    def n_outputs(self) -> int:
        return math.prod(self.shape or ())

    def learn(self, y: Any, classes: Any = None) -> tuple[Values, Array]:
        if classes is not None:
            raise ValueError("A regressor takes no classes. Pass sample_weight by keyword.")
        values, names = self._check_values(y), tuple(map(str, list_named_columns(y) or ()))
        if names != self.names and sorted(names) == sorted(self.names):
            raise ValueError(
                f"y has the columns {list(names)}. Put them in the order of the targets held: "
                f"{list(self.names)}."
            )
        known = self if self.shape is not None else Values(values.shape[1:], names)
        return known, values.reshape(len(values), -1)

    def encode(self, y: Any) -> Array:
        return self.learn(y)[1]

    def decode(self, encoded: Array) -> Array:
        return encoded.reshape(len(encoded), *(self.shape or ()))

    def relearn(self, encoded: Array) -> tuple[Values, Array]:
        return self, encoded

    def prune(self, statistics: TargetStatistics) -> Values:
        return self

    def without_data(self) -> Values:
        return self

    def class_weights(self, class_weight: None, statistics: TargetStatistics) -> None:
        return None

    def _check_values(self, y: Any) -> Array:
        y = local(y)
        if not (is_plain(y) and y.ndim in (1, 2)):
            y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
            check_magnitude(y, "y")
        if self.shape is not None and math.prod(y.shape[1:]) != math.prod(self.shape):
            raise ValueError(
                f"y has {math.prod(y.shape[1:])} targets a row, but the rows held have "
                f"{math.prod(self.shape)}."
            )
        return np.ascontiguousarray(y)


@dataclass(frozen=True)
class Labels:
    """A classifier's labels. A label keeps its code for as long as it is declared or held."""

    #: The label of each code, or None where the code is free.
    by_code: tuple[Any, ...] = ()
    declared: tuple[Any, ...] = ()
    #: The dtype of ``classes``. For text it is "U", and the width follows the labels.
    dtype: str | None = None

    @cached_property
    def n_codes(self) -> int:
        return len(self.by_code)

    @cached_property
    def n_outputs(self) -> int:
        return len(self.code_of)

    @cached_property
    def code_of(self) -> dict[Any, int]:
        return {label: code for code, label in enumerate(self.by_code) if label is not None}

    @cached_property
    def order(self) -> Array:
        """The code of each of ``classes``."""
        return np.array([self.code_of[label] for label in sorted(self.code_of)], np.intp)

    @cached_property
    def classes(self) -> Array:
        return np.array(sorted(self.code_of), self.dtype)

    def learn(self, y: Any, classes: Any = None) -> tuple[Labels, Array]:
        """These labels with any new ones, and the code of each row."""
        labels = self
        if classes is None and (found := self._look_up(y)) is not None:
            return self, found
        if classes is not None:
            names, _, dtype = self._check_values(classes, "classes")
            declared = tuple(sorted({*self.declared, *names}))
            labels = replace(self._with(names, dtype), declared=declared)
        names, places, dtype = labels._check_values(y, "y")
        known = len(labels.code_of)
        labels = labels._with(names, dtype)
        codes = labels._codes(names, places)
        if len(labels.code_of) - known > max(MAX_SINGLETONS, 0.9 * len(codes)):
            raise ValueError(
                f"Nearly all of these {len(codes):,} rows bring a class of their own. Is y a "
                "column of ids, or a regression target? If not, declare them with classes=."
            )
        return labels, codes

    def encode(self, y: Any) -> Array:
        """The code of each row, or -1 for a label that is not known."""
        found = self._look_up(y)
        return self._codes(*self._check_values(y, "y")[:2]) if found is None else found

    def decode(self, codes: Array) -> Array:
        position = np.zeros(self.n_codes, np.intp)
        position[self.order] = np.arange(len(self.order))
        return self.classes[position[codes]]

    def relearn(self, codes: Array) -> tuple[Labels, Array]:
        """What ``learn`` would give if these rows were the first."""
        y = self.decode(codes)
        held = (
            Labels()
            ._with(list(self.declared), self.dtype or "")
            ._with(y.tolist(), self.dtype or "")
        )
        return held.learn(y, np.array(self.declared, self.dtype) if self.declared else None)

    def prune(self, statistics: TargetStatistics) -> Labels:
        """Without the labels that are neither declared nor held."""
        if 0 not in statistics.held.tolist():
            return self
        pairs = zip(self.by_code, statistics.held, strict=True)
        by_code = tuple(label if held or label in self.declared else None for label, held in pairs)
        return self if by_code == self.by_code else replace(self, by_code=by_code)

    def without_data(self) -> Labels:
        return self

    def class_weights(
        self, class_weight: Mapping[Any, float] | str | None, statistics: TargetStatistics
    ) -> Array | None:
        """The weight of each code."""
        if class_weight is None:
            return None
        if isinstance(class_weight, str):
            present = statistics.weighted_count > 0
            mean = math.fsum(statistics.weight[present]) / max(present.sum(), 1)
            if (slight := present & (statistics.weight < mean * 2.0**-1000)).any():
                raise ValueError(
                    f"The rows of class {self.by_code[slight.argmax()]!r} weigh too little beside "
                    "the others for class_weight='balanced' to make up the difference."
                )
            return np.asarray(
                np.divide(mean, statistics.weight, np.ones(len(present)), where=present)
            )
        # A key may name a class that is yet to come, but not one that never could.
        for key in class_weight:
            if isinstance(key, str) != self._is_text:
                raise ValueError(
                    f"class_weight has the key {key!r}, but the labels are "
                    f"{'strings' if self._is_text else 'numbers'}."
                )
        return np.array([class_weight.get(label, 1.0) for label in self.by_code], np.float64)

    @cached_property
    def _is_text(self) -> bool:
        return isinstance(next(iter(self.code_of), None), str)

    def _look_up(self, y: Any) -> Array | None:
        """Return the codes of a few labels that are all known, and so need no check."""
        if type(y) is not np.ndarray or y.ndim != 1 or len(y) > _FEW or y.dtype.kind not in "biuU":
            return None
        found = [*map(self.code_of.get, y.tolist())]
        return None if None in found else np.array(found, np.int32)

    def _codes(self, names: list[Any], places: Array | None) -> Array:
        codes = np.fromiter(map(self.code_of.get, names, repeat(-1)), np.int32, len(names))
        return codes if places is None else codes[places]

    def _with(self, names: list[Any], dtype: str) -> Labels:
        new = sorted(set(names).difference(self.code_of))
        if not new:
            return self
        if len(self.code_of) + len(new) > MAX_CLASSES:
            raise ValueError(
                f"This would make {len(self.code_of) + len(new):,} classes, and the limit is "
                f"{MAX_CLASSES:,}. Is y a column of ids, or a regression target?"
            )
        arriving = iter(new)
        by_code = [next(arriving, None) if label is None else label for label in self.by_code]
        if self.dtype not in (None, dtype):
            dtype = np.promote_types(self.dtype, dtype).str
        return replace(self, by_code=(*by_code, *arriving), dtype=dtype)

    def _check_values(self, y: Any, name: str) -> tuple[list[Any], Array | None, str]:
        """The labels as Python objects, each row's place among them, and their dtype.

        The places are None if every row is listed.
        """
        y = local(y)
        if sparse.issparse(y):
            raise ValueError(f"{name} is sparse. Pass one label a row, in a dense array.")
        if isinstance(y, set | frozenset) and name == "classes":
            y = list(y)
        if type(y) is not np.ndarray or y.ndim != 1:
            # NumPy would turn a list of numbers and strings into strings without a word.
            if isinstance(y, list | tuple) and np.asarray(y).dtype.kind == "U":
                _check_objects(np.asarray(y, object).ravel().tolist(), name)
            if len(shape := (array := np.asarray(y)).shape) == 2 and shape[1] > 1:
                raise ValueError(
                    f"{name} should be a 1d array: it has {shape[1]} columns, and this classifier "
                    "has one label a row. CSVRGClassifier is multi-label if its first y is."
                )
            dtype = getattr(y, "dtype", None)  # scikit-learn's check is slow to do nothing
            is_ready = len(shape) == 1 and (isinstance(dtype, np.dtype) or str(dtype) == "str")
            y = array if is_ready else column_or_1d(y, warn=True)
        if y.dtype.kind in "OT":
            names = _check_objects(y.tolist(), name)
            y = np.array(names, object if names and isinstance(names[0], str) else None)
        if y.dtype.kind == "f":
            _check_whole(y, name)
        elif y.dtype.kind not in "biuUO":
            raise ValueError(
                f"Unknown label type: {name} has dtype {y.dtype}. Use integers or strings."
            )
        if self.code_of and len(y) and (y.dtype.kind in "UO") != self._is_text:
            raise ValueError(
                f"Mixed label types: {name} has {y[:1].tolist()[0]!r}, but the classes so far are "
                f"{'strings' if self._is_text else 'numbers'}."
            )
        places = None
        if len(y) > _FEW and y.dtype.kind in "biuf":
            y, places = (distinct := np.unique(y)), distinct.searchsorted(y)
        return y.tolist(), places, "U" if y.dtype.kind == "U" else y.dtype.str


class FirstLabels(Labels):
    """A classifier's labels before its first ``y``, whose shape says whether it is multi-label."""

    def learn(self, y: Any, classes: Any = None) -> tuple[Labels | LabelSets, Array]:  # type: ignore[override]
        y = local(y)
        if is_multilabel(y, classes):
            return LabelSets().learn(y, classes)
        return Labels().learn(y, classes)


def _check_objects(labels: list[Any], name: str) -> list[Any]:
    kinds = set(map(type, labels))
    if all(issubclass(kind, str) for kind in kinds):
        return [str.__str__(label) for label in labels]
    for row, label in enumerate(labels):
        if not isinstance(label, str | Real | np.bool_) or label != label:
            raise ValueError(
                f"Unknown label type: row {row} of {name} is {label!r}. Labels must be integers "
                "or strings, with none missing or NaN."
            )
    if any(issubclass(kind, str) for kind in kinds):
        raise ValueError(f"Mixed label types: {name} has both strings and numbers.")
    return labels


def _check_whole(y: Array, name: str) -> None:
    if not np.isfinite(y).all():
        raise ValueError(f"Input {name} contains {'NaN' if np.isnan(y).any() else 'infinity'}.")
    if (y != np.floor(y)).any():
        raise ValueError(
            f"Unknown label type: continuous. {name} has {y[y != np.floor(y)][0]}, which is not a "
            "class label. For a continuous target, use CSVRGRegressor."
        )


Targets: TypeAlias = Labels | LabelSets | Values
