"""Give rows to predict from the form of the rows held, where that changes what they mean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import narwhals.dependencies as libraries
import numpy as np
import pyarrow as pa

from cfsm_sklearn._data.blocks import is_lazy
from cfsm_sklearn._data.inputs import local
from cfsm_sklearn._pipeline.raw import columns, form, promotion, reading
from cfsm_sklearn._pipeline.raw.columns import Column, ColumnType
from cfsm_sklearn._pipeline.raw.form import Form, Raw


class Conformer:
    """``X`` itself, unless it has another library, order, missing value, code, unit or zone."""

    def __init__(self, held: Form | None) -> None:
        self._held = held
        types = [held.types[field] for field in held.fields] if held else []
        self._types = dict(zip(held.names, types, strict=False)) if held else {}
        index = held.types.get(form.INDEX) if held else None
        self._index_zone = index and getattr(index.arrow, "tz", None)

    def __call__(self, X: Any, first_step: Any) -> Any:
        held = self._held
        if held is None:
            return X
        if isinstance(X, np.ndarray):
            return self._array(X, held)
        if held.kind != "frame":
            reading.check_texts(X, first_step)
        if is_lazy(X) and (hasattr(X, "iloc") or hasattr(X, "to_frame")):
            X = local(X)  # Dask's frames and series
        if self._index_zone and getattr(getattr(X, "index", None), "tz", None):
            X = X.tz_convert(self._index_zone)
        is_series = held.kind == "items" and held.names
        if is_series and pa.types.is_temporal(held.types["0"].arrow) and not hasattr(X, "columns"):
            return self._convert(X, held, first_step)
        if held.kind != "frame" or not hasattr(X, "columns"):
            return X
        X = _in_order(X, held.names)
        if held.library == "pandas" and libraries.is_pandas_dataframe(X):
            return self._pandas(X, first_step)
        if held.library == "polars" and libraries.is_polars_dataframe(X):
            pairs = ((self._types.get(name), dtype) for name, dtype in X.schema.items())
            if all(kind is None or _suits_polars(kind, dtype) for kind, dtype in pairs):
                return X
        return self._convert(X, held, first_step)

    def _array(self, X: Any, held: Form) -> Any:
        if X.dtype.kind in "mM" and X.dtype.kind == np.dtype(held.dtype).kind:
            return X.astype(held.dtype, copy=False)
        if X.dtype == object and held.kind == "table" and X.shape[1:] == held.shape:
            marks = columns.are_missing(X)
            if marks.any():
                types = [held.types[field] for field in held.fields]
                kept = np.array([kind.missing is None for kind in types])
                return np.where(marks & ~kept, columns.objects([t.missing_value for t in types]), X)
        return X

    def _pandas(self, X: Any, first_step: Any) -> Any:
        changed: list[int] = []
        unsure: list[int] = []
        for place, (name, dtype) in enumerate(
            zip(X.columns.tolist(), X.dtypes.tolist(), strict=True)
        ):
            if (kind := self._types.get(name)) is not None:
                verdict = _suits_pandas(kind, dtype)
                if not verdict:
                    (unsure if verdict is None else changed).append(place)
        if unsure:
            import pandas

            cells = X.to_numpy(object)[:, unsure] if len(X) < 100 else X.iloc[:, unsure].to_numpy()
            changed += np.array(unsure)[pandas.isna(cells).any(axis=0)].tolist()
        if changed:
            X = X.copy(deep=False)
        for place in changed:
            column = self._like(X.columns[place], columns.from_pandas(X.iloc[:, place]), first_step)
            if not column.type.lacks_cells:
                X.isetitem(place, columns.to_pandas(column))
        return X

    def _convert(self, X: Any, held: Form, first_step: Any) -> Any:
        if (parsed := reading.read_labelled(X)) is None:
            return X
        given, named = parsed
        for place, name in enumerate(given.names if given.kind == "frame" else held.names):
            if name in self._types:
                named[str(place)] = self._like(name, named[str(place)], first_step)
        return Raw.of(given._replace(library=held.library), named).native()

    def _like(self, name: Any, column: Column, first_step: Any) -> Column:
        """In the held type if that has room for the values, and otherwise as it is."""
        assert self._held is not None
        kind, given = self._types[name], column.type
        is_like = given.container == "category" and given.name == kind.name
        if kind.blank or given.lacks_cells or (is_like and _has_same_codes(kind, given.categories)):
            return column
        joined = promotion.conform(kind, column)
        if joined is None and not reading.is_unread(self._held.names.index(name), first_step):
            raise ValueError(reading.describe_mismatch(name, column, kind))
        if joined is None or joined.type.arrow == columns.PICKLED != kind.arrow:
            return column
        if pa.types.is_temporal(kind.arrow):  # the transformers have learnt in this unit
            return Column(joined.values.cast(kind.arrow, safe=False), kind)
        return joined


def _in_order(X: Any, held: tuple[Any, ...]) -> Any:
    """Training puts the columns in the held order, and a step may go by their positions."""
    is_arrow = isinstance(X, pa.Table | pa.RecordBatch)
    names = tuple(X.column_names if is_arrow else X.columns)
    if names == held or set(names) != set(held) or not len(set(held)) == len(held) == len(names):
        return X
    return X.select(held) if is_arrow else X[list(held)]


def _suits_pandas(kind: ColumnType, dtype: Any) -> bool | None:
    """None if it does unless a value is missing."""
    is_numpy = isinstance(dtype, np.dtype)
    if is_numpy and dtype.kind in "biuf" and kind.container == "numpy":
        return True
    if dtype.kind in "mM":
        if str(getattr(dtype, "tz", None)) != str(getattr(kind.arrow, "tz", None)):
            return False
        return getattr(kind.arrow, "unit", None) == getattr(dtype, "unit", "") or (
            dtype.name == kind.name and not hasattr(kind.arrow, "unit")
        )
    name = "object" if is_numpy and dtype.kind == "O" else dtype.name
    if name == kind.name and name != "object":
        return name != "category" or _has_same_codes(kind, dtype.categories.tolist())
    if name in ("object", "str") and (columns.is_text(kind.arrow) or kind.name == "object"):
        return None
    return False


def _suits_polars(kind: ColumnType, dtype: Any) -> bool:
    if dtype.is_numeric() and columns.is_number(kind.arrow):
        return True
    if str(dtype.base_type()) == kind.name == "Enum":
        return _has_same_codes(kind, dtype.categories.to_list())
    same_unit = getattr(dtype, "time_unit", None) in (None, getattr(kind.arrow, "unit", None))
    same_zone = getattr(dtype, "time_zone", None) == getattr(kind.arrow, "tz", None)
    return str(dtype.base_type()) == kind.name and same_unit and same_zone


def _has_same_codes(kind: ColumnType, declared: Sequence[Any]) -> bool:
    """Training gives each category its code in the held type, and a step may read that."""
    pairs, known = zip(kind.categories, declared, strict=False), set(kind.categories)
    return all(theirs not in known if ours is None else ours == theirs for ours, theirs in pairs)
