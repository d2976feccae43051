"""One column of raw rows: into Arrow, from one type to another, and back out as it came.

Arrow holds the values, and does every conversion and promotion. A ``ColumnType`` adds what Arrow
does not record, such as which of pandas' several dtypes for integers the column had.
"""

from __future__ import annotations

import datetime
import decimal
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfsm_sklearn._rows.chunks import PICKLED as PICKLED
from cfsm_sklearn._rows.chunks import TEXT as TEXT
from cfsm_sklearn._rows.chunks import pickle_cells
from cfsm_sklearn._typing import Array

Values: TypeAlias = Any  # an Arrow array, chunked or not
#: What pandas holds a column in. Polars and Arrow columns are "arrow" or "category".
Container = Literal["numpy", "object", "masked", "string", "arrow", "sparse", "category", "other"]
NUMBERS = frozenset(
    pa.from_numpy_dtype(np.dtype(code))
    for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
)
ARROW_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)
_PLAIN_CELLS: list[set[type]] = [
    {str},
    {bool, np.bool_},
    {int, float, np.int64, np.int32, np.float64},
    {datetime.date},
    {decimal.Decimal},
]


class ColumnType(NamedTuple):
    arrow: pa.DataType
    container: Container
    #: The dtype's name in the library that the column came from.
    name: str
    #: How the first missing value was written: "nan", "None", "NA" or "NaT". It is recorded only
    #: where it decides what the transformers are given.
    missing: str | None = None
    #: Whether every value so far was missing, so that the type is a guess.
    blank: bool = False
    #: Those declared, in order. None marks the place of one that left with its last row.
    categories: tuple[Any, ...] = ()
    ordered: bool = False
    #: The value that a sparse column leaves out.
    fill: Any = None
    #: Whether a cell could not be pickled, and is held as missing. Then no step may read it.
    lacks_cells: bool = False

    @property
    def missing_value(self) -> Any:
        """What a transformer finds in place of a null."""
        if self.container == "object" and self.missing in ("NA", "NaT"):
            import pandas

            return getattr(pandas, self.missing)
        if self.container == "string" and self.name != "str":
            return sys.modules["pandas"].NA
        is_none = self.missing == "None" or (self.container == "arrow" and is_text(self.arrow))
        return None if is_none else np.nan


class Column(NamedTuple):
    values: Values
    type: ColumnType

    def cells(self) -> list[Any]:
        """As Python objects, with None for each null."""
        cells = self.values.to_pylist()
        if self.type.arrow != PICKLED:
            return cells
        return [None if cell is None else pickle.loads(cell) for cell in cells]


def is_text(arrow: pa.DataType) -> bool:
    return bool(arrow == TEXT)


def is_number(arrow: pa.DataType) -> bool:
    return arrow in NUMBERS


def identify_missing(cell: Any) -> str | None:
    if cell is None:
        return "None"
    if isinstance(cell, float | np.floating):
        return "nan" if cell != cell else None
    return {"NAType": "NA", "NaTType": "NaT"}.get(type(cell).__name__)


def are_missing(cells: Array) -> Array:
    return np.fromiter(map(identify_missing, cells.flat), object).astype(bool).reshape(cells.shape)


def is_blank(values: Values) -> bool:
    return bool(pc.all(pc.is_null(values, nan_is_null=True), min_count=0).as_py())


def objects(cells: Sequence[Any]) -> Array:
    """A flat array, even if the cells are sequences."""
    return np.fromiter(cells, object, len(cells))


def from_cells(cells: list[Any]) -> Column:
    kinds, missing = set(map(type, cells)), None
    if not kinds <= {str, int, bool, dict, list}:
        marks = list(map(identify_missing, cells))
        if missing := next(filter(None, marks), None):
            cells = [None if mark else cell for cell, mark in zip(cells, marks, strict=True)]
            kinds = set(map(type, cells)) - {type(None)}
    kinds = {str if kind is np.str_ else kind for kind in kinds}
    try:
        plain = any(kinds <= family for family in _PLAIN_CELLS)
        values = pa.array(cells, pa.large_string() if kinds <= {str} else None) if plain else None
    except ARROW_ERRORS:  # an integer beyond 64 bits, or a lone surrogate
        values = None
    try:
        values = pickle_cells(cells) if values is None else values
    except ValueError:
        kind = ColumnType(PICKLED, "object", "object", missing or "None", lacks_cells=True)
        return Column(pickle_cells([*map(_keep_if_picklable, cells)]), kind)
    return Column(values, ColumnType(values.type, "object", "object", missing))


def _keep_if_picklable(cell: Any) -> Any:
    with suppress(ValueError):
        pickle_cells([cell])
        return cell
    return None


def from_arrow(values: Values, name: str) -> Column:
    described: dict[str, Any] = {"container": "arrow"}
    if pa.types.is_dictionary(values.type):
        values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        if values.type.ordered:
            described |= {"ordered": True, "categories": tuple(values.dictionary.to_pylist())}
        values, described["container"] = values.dictionary_decode(), "category"
    if pa.types.is_run_end_encoded(values.type):
        values = pc.run_end_decode(values)
    if values.type in (pa.string(), pa.string_view()):
        values = values.cast(pa.large_string())
    elif values.type in (PICKLED, pa.binary_view()):
        values = _cast_to_binary(values)
    elif pa.types.is_nested(values.type) and (plain := _drop_views(values.type)) != values.type:
        values = pa.array(values.to_pylist(), plain)
    return Column(values, ColumnType(values.type, name=name, **described))


def _cast_to_binary(values: Values) -> Values:
    """Cast in pieces, since one array of that type holds at most 2 GB."""
    if values.nbytes < 2**30 or len(values) == 1:
        whole = pa.concat_arrays(getattr(values, "chunks", None) or [pa.array(values)])
        return pa.chunked_array([whole.cast(pa.binary())])
    halves = values[: len(values) // 2], values[len(values) // 2 :]
    return pa.chunked_array([one for half in halves for one in _cast_to_binary(half).chunks])


def _drop_views(arrow: pa.DataType) -> pa.DataType:
    """Replace, at any depth, the types of which Arrow cannot select rows or leave no trace."""
    kinds = pa.types
    if kinds.is_dictionary(arrow) or kinds.is_run_end_encoded(arrow):
        return _drop_views(arrow.value_type)
    if kinds.is_struct(arrow):
        return pa.struct([field.with_type(_drop_views(field.type)) for field in arrow])
    if kinds.is_map(arrow):
        return pa.map_(_drop_views(arrow.key_type), _drop_views(arrow.item_type))
    if hasattr(arrow, "value_type"):
        inner = _drop_views(arrow.value_type)
        if kinds.is_fixed_size_list(arrow):
            return pa.list_(inner, arrow.list_size)
        if (
            inner != arrow.value_type
            or kinds.is_list_view(arrow)
            or kinds.is_large_list_view(arrow)
        ):
            return pa.large_list(inner)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): PICKLED}.get(arrow, arrow)


def from_numpy(array: Array) -> Column:
    """From numbers, instants or durations."""
    values = pa.array(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))
    return Column(values, ColumnType(values.type, "numpy", _name_of(array.dtype)))


@cache
def _name_of(dtype: np.dtype) -> str:
    """NumPy takes longer over this than Arrow does over a small column."""
    return dtype.name


def from_polars(series: Any) -> Column:
    import polars

    if series.dtype == polars.Object:
        return from_cells(series.to_list())
    return from_arrow(series.to_arrow(), str(series.dtype.base_type()))


def from_pandas(series: Any) -> Column:
    """From a series or an index."""
    import pandas

    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufmM":
        return from_numpy(series.values)
    if isinstance(dtype, np.dtype):
        return from_cells(series.tolist())
    array, name = series.array, dtype.name
    if isinstance(dtype, pandas.CategoricalDtype):
        levels = from_pandas(dtype.categories)
        values = levels.values.take(pa.array(array.codes, mask=array.codes < 0))
        kind = ColumnType(values.type, "category", name, ordered=bool(dtype.ordered))
        return Column(values, kind._replace(categories=tuple(dtype.categories)))
    if isinstance(dtype, pandas.SparseDtype) and dtype.subtype.kind in "biuf":
        values, fill = pa.array(array.to_dense()), np.asarray(dtype.fill_value).item()
        return Column(values, ColumnType(values.type, "sparse", name, fill=fill))
    if isinstance(dtype, pandas.ArrowDtype):
        column = from_arrow(pa.array(array), name)
        return column._replace(type=ColumnType(column.values.type, "arrow", name))
    masked = pandas.arrays.IntegerArray, pandas.arrays.FloatingArray, pandas.arrays.BooleanArray
    container: Container
    if isinstance(dtype, pandas.StringDtype):
        values, container = pa.array(array, pa.large_string()), "string"
    elif isinstance(array, masked):
        values, container = pa.array(array), "masked"
    elif isinstance(dtype, pandas.DatetimeTZDtype):
        values, container = pa.array(array), "numpy"
    else:
        values, container = pickle_cells(array.to_numpy(object, na_value=None)), "other"
    return Column(values, ColumnType(values.type, container, name))


def to_objects(column: Column) -> Array:
    values, kind = column
    is_quick = is_text(kind.arrow)
    cells = values.to_numpy(zero_copy_only=False) if is_quick else objects(column.cells())
    if values.null_count:
        cells[values.is_null().to_numpy(zero_copy_only=False)] = kind.missing_value
    return cells


def to_pandas(column: Column) -> Any:
    """An array that pandas takes as a column with no change."""
    import pandas

    values, kind = column
    has_missing = kind.missing is not None
    match kind.container:
        case "numpy" | "sparse" if not (has_missing and pa.types.is_boolean(kind.arrow)):
            if not is_number(kind.arrow):
                return values.to_pandas(date_as_object=False).array
            array = values.to_numpy(zero_copy_only=False)
            array = np.array(array, np.float64 if has_missing else None)
            is_sparse = kind.container == "sparse"
            return pandas.arrays.SparseArray(array, fill_value=kind.fill) if is_sparse else array
        case "masked":
            name = np.dtype(kind.arrow.to_pandas_dtype()).name.capitalize().replace("Ui", "UI")
            dtype = pandas.api.types.pandas_dtype("boolean" if name == "Bool" else name)
            return dtype.__from_arrow__(values)
        case "string":
            dtype = pandas.api.types.pandas_dtype(kind.name)
            if not isinstance(dtype, np.dtype):  # pandas 2 lacks the "str" that pandas 3 may save
                return dtype.__from_arrow__(values)
        case "arrow":
            encoded = kind.name.startswith("dictionary")
            return pandas.arrays.ArrowExtensionArray(
                values.dictionary_encode() if encoded else values
            )
        case "category":
            codes, found = factorize(column)
            categories = list(dict.fromkeys([*_fill_blanks(kind.categories), *found]))
            place = {category: code for code, category in enumerate(categories)}
            codes = np.array([*map(place.get, found), -1])[codes]
            return pandas.Categorical.from_codes(codes, categories, kind.ordered)
        case "other":
            return pandas.array(column.cells(), kind.name)
    # Left to itself, pandas would turn strings and dates into dtypes of their own.
    return pandas.Index(to_objects(column), object, tupleize_cols=False)


def to_polars(name: str, column: Column) -> Any:
    import polars

    values, kind = column
    if kind.arrow == PICKLED:
        return polars.Series(name, column.cells(), polars.Object)
    series = polars.Series(name, values)
    if kind.container != "category":
        return series
    categories = dict.fromkeys([*_fill_blanks(kind.categories), *factorize(column)[1]])
    return series.cast(polars.Enum(list(categories)) if kind.ordered else polars.Categorical)


def factorize(column: Column) -> tuple[Array, list[Any]]:
    """The number of each row's value, or -1 where it is missing, and the distinct values."""
    if not len(column.values):  # pyarrow 17 cannot join a dictionary column that has no chunks
        return np.empty(0, np.int32), []
    values = nan_as_null(column.values)
    encoded = values.dictionary_encode()
    encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
    codes = encoded.indices.fill_null(-1) if values.null_count else encoded.indices
    return codes.to_numpy(), Column(encoded.dictionary, column.type).cells()


def nan_as_null(values: Values) -> Values:
    if not pa.types.is_floating(values.type):
        return values
    return pc.if_else(pc.is_nan(values), pa.scalar(None, values.type), values)


def _fill_blanks(categories: tuple[Any, ...]) -> list[Any]:
    """A category that has left keeps its place, so that the others keep their codes."""
    known = [category for category in categories if category is not None]
    if known and all(isinstance(category, int | float) for category in known):
        return [max(known) + 1 + i if one is None else one for i, one in enumerate(categories)]
    return [f"(removed {i})" if one is None else one for i, one in enumerate(categories)]
