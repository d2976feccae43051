"""Read a table's columns through Arrow, so that every library and dtype gives the same values."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.utils import check_array

from cfsm_sklearn._feedback import warn
from cfsm_sklearn._typing import Array
from cfsm_sklearn.preprocessing._knots import MIN_ROWS

#: Infinities are read as this, so that the distance between any two numbers is finite.
LARGEST = 1e300
SECONDS_A_DAY = 86_400
#: The parts of a date, and the days after which each comes round.
PERIODS = {"yearday": 365, "weekday": 7, "hour": 1}
#: Text that is a time of day or a number, with any sign, currency or short unit.
_NUMBER = re.compile(
    r"[-+\u2212($€£¥\s]*[\d.,:]+([\s']\d{3}[\d.,]*)*([eE][-+]?\d+)?(\s°?[^\W\d]{1,3})?[-)%$€£¥\s]*$"
)
#: Text that starts with a date, in digits or with the month's name.
_DATE = re.compile(r"\s*(\d{4}([-/.]\d\d?){2}|(\d\d?[-/.]){2}\d{4}|(\d\d?/){2}\d\d)(?!\d)")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WORDED_DATE = re.compile(rf"\s*(\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]\d\d", re.IGNORECASE)
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_KINDS = {
    "numbers": (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_boolean,
        pa.types.is_decimal,
    ),
    "text": (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
    "dates": (pa.types.is_timestamp, pa.types.is_date),
    "durations": (pa.types.is_duration,),
    "times of day": (pa.types.is_time,),
}


class Categories(NamedTuple):
    """Each row's position in a list of levels, in which None stands for a missing value."""

    codes: Array
    levels: list[Any]


#: One variable's values in some rows. Numbers are floats, with NaN where they are missing.
Values: TypeAlias = Array | Categories


class Column(NamedTuple):
    """How to read a column. It is settled by the table that is fitted."""

    name: str
    #: A key of ``_KINDS``, or "missing values" if it has nothing else.
    kind: str
    is_categorical: bool
    #: The time zone whose clock gives a date's hour and weekday.
    zone: str | None

    @property
    def has_values(self) -> bool:
        return self.kind != "missing values"


def split_columns(X: Any) -> list[Any]:
    """Return the columns of a frame, or of anything that scikit-learn takes as a dense matrix."""
    if nw.dependencies.is_pandas_dataframe(X):
        columns = [_simplify(column) for _, column in X.items()]
    elif nw.dependencies.is_into_dataframe(X):
        columns = nw.from_native(X, eager_only=True).to_arrow().columns
    else:
        if isinstance(X, list | tuple):  # NumPy would turn the numbers beside text into text
            X = np.array(X, object)
        columns = list(check_array(X, dtype=None, ensure_all_finite=False, input_name="X").T)
    if not columns or not len(columns[0]):
        raise ValueError("X is empty, and at least 1 sample and 1 column are required.")
    return columns


def _simplify(series: Any) -> Any:
    """Convert the pandas columns that Arrow has no plain type for."""
    import pandas as pd

    if isinstance(series.dtype, pd.SparseDtype):
        return series.sparse.to_dense()
    if isinstance(series.dtype, pd.PeriodDtype):
        return series.dt.to_timestamp()
    if isinstance(getattr(series.dtype, "categories", None), pd.IntervalIndex | pd.PeriodIndex):
        return series.cat.rename_categories(str)
    return series


def convert_column(values: Any, name: str) -> Any:
    """Return a column as an Arrow array, which may be chunked."""
    if isinstance(values, pa.ChunkedArray):
        return values
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise TypeError(
            f"Column {name!r} has values of several types, or of one that has no features. Each "
            "column of the argument must be all strings, all numbers or all dates: convert it or "
            "drop it."
        ) from error


def describe_column(array: Any, name: str, is_named_categorical: bool) -> Column:
    """Choose how to read a column from its type."""
    is_dictionary = pa.types.is_dictionary(array.type)
    array = _decode(array)
    kind = _find_kind(array, name)
    if kind == "text" and not is_named_categorical and (dates := _parse_dates(array)) is not None:
        array, kind = dates, "dates"
    if is_named_categorical and kind not in ("numbers", "text", "missing values"):
        raise ValueError(f"categorical_features names {name!r}, which has {kind} and not codes.")
    is_categorical = kind == "text" or (
        kind == "numbers" and (is_dictionary or is_named_categorical)
    )
    zone = getattr(array.type, "tz", None) if kind == "dates" else None
    return Column(name=name, kind=kind, is_categorical=is_categorical, zone=zone)


def warn_of_unparsed_values(name: str, counts: Mapping[Any, int]) -> None:
    """Warn if most rows that are not blank spell a date, or a number too rare to be a level."""
    texts = [level for level in counts if isinstance(level, str) and level.strip()]
    n_spelt = sum(
        counts[text]
        for text in texts
        if _DATE.match(text)
        or _WORDED_DATE.match(text)
        or (counts[text] < MIN_ROWS and _NUMBER.match(text))
    )
    if 2 * n_spelt > max(sum(counts[text] for text in texts), 20):
        levels = pa.array([level for level in counts if level is not None], pa.large_string())
        warn(
            f"Column {name!r} has numbers or dates as text, so it gets no curve."
            f"{_quote_stray(levels)} Convert it, or name it in categorical_features if it holds "
            "codes or ids."
        )


def _quote_stray(text: Any) -> str:
    """Name the first value that keeps text from being all numbers, or all ISO 8601 dates."""
    text = text.drop_null()

    def is_spoilt(place: int) -> bool:
        with suppress(pa.ArrowInvalid):
            text[: place + 1].cast(pa.float64())
            return False
        return _parse_dates(text[: place + 1]) is None

    place = bisect_left(range(len(text)), True, key=is_spoilt)
    if place == len(text):
        return ""
    return f" The first value that cannot be read is {text[place].as_py()[:60]!r}."


def spell_dates(levels: Collection[Any]) -> bool:
    """Whether a column of text with these levels would be read as dates."""
    if not all(level is None or _DATE.match(level) for level in levels):
        return False
    return _parse_dates(pa.array(list(levels), pa.string())) is not None


def _parse_dates(text: Any) -> Any:
    """Return timestamps if all of the text is in ISO 8601, which has one meaning, or else None."""
    if _DATE.match(text[pc.index(text.is_valid(), True).as_py()].as_py()):  # a cast fails slowly
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return text.cast(pa.timestamp("us", zone))
    return None


def list_variables(column: Column) -> list[str]:
    """Name a column's variables. A date also has its places in the year, the week and the day."""
    if column.kind == "dates":
        return [column.name, *(f"{column.name}.{part}" for part in PERIODS)]
    return [column.name]


def read_variables(array: Any, column: Column) -> Iterator[Values]:
    """Yield the values of each of ``list_variables(column)``."""
    array = _decode(array)
    kind = _find_kind(array, column.name)
    if (kind, column.kind) == ("text", "dates") and (dates := _parse_dates(array)) is not None:
        array, kind = dates, "dates"
    if "missing values" in (kind, column.kind):
        if column.is_categorical:
            yield Categories(np.zeros(len(array), np.intp), [None])
        else:
            yield from (np.full(len(array), np.nan) for _ in list_variables(column))
    elif kind != column.kind:
        stray = _quote_stray(array) if kind == "text" else ""
        raise ValueError(
            f"Column {column.name!r} has {kind}, but had {column.kind} in training.{stray} "
            "Convert it."
        )
    elif column.is_categorical:
        yield _read_categories(array)
    elif kind == "dates":
        yield from _read_dates(array, column)
    elif kind == "durations":
        yield _read_seconds(array)
    elif kind == "times of day":
        yield _read_seconds(array.cast(pa.time64("ns"))) / 3600
    else:
        yield _read_numbers(array).clip(-LARGEST, LARGEST) + 0.0  # the sum turns -0.0 into 0.0


def _decode(array: Any) -> Any:
    """Return plain values in one piece."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = _decode(array.dictionary).take(array.indices)
    if pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    return array


def is_blank(array: Any) -> bool:
    """Whether every value is missing, so that the column's type says nothing."""
    array = _decode(array)
    if pa.types.is_floating(array.type):
        return bool(np.isnan(_read_numbers(array)).all())
    return bool(array.null_count == len(array))


def _find_kind(array: Any, name: str) -> str:
    if is_blank(array):
        return "missing values"
    for kind, tests in _KINDS.items():
        if any(test(array.type) for test in tests):
            return kind
    raise TypeError(
        f"Column {name!r} has the type {array.type}, which is not a number, text or a time. "
        "Convert it or drop it."
    )


def _read_numbers(array: Any) -> Array:
    if not (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
        array = array.cast(pa.float64())
    return array.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)


def _read_categories(array: Any) -> Categories:
    encoded = pc.dictionary_encode(array, null_encoding="encode")
    levels = [_normalise_level(level) for level in encoded.dictionary.to_pylist()]
    return Categories(encoded.indices.to_numpy(), levels)


def _normalise_level(level: Any) -> Any:
    """A code is the same level whether its column holds integers or, with gaps, floats."""
    if level is None or isinstance(level, str):
        return level
    if level != level:
        return None
    return int(level) if level % 1 == 0 else float(level)


def _read_seconds(array: Any) -> Array:
    """Divide as integers first, so that a time is the same float in every unit."""
    per_second = _PER_SECOND[array.type.unit]
    whole, rest = np.divmod(array.cast(pa.int64()).fill_null(0).to_numpy(), per_second)
    return np.where(
        array.is_null().to_numpy(zero_copy_only=False), np.nan, whole + rest / per_second
    )


def _read_dates(array: Any, column: Column) -> Iterator[Array]:
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    if (array.type.tz is None) != (column.zone is None):
        raise ValueError(
            f"Column {column.name!r} has a time zone either now or in training, but not in both. "
            "Give the zone in both, or in neither."
        )
    if column.zone is not None:
        array = pc.local_timestamp(array.cast(pa.timestamp(array.type.unit, column.zone)))
    seconds = _read_seconds(array)
    yield seconds / SECONDS_A_DAY
    yield _read_numbers(pc.day_of_year(array))
    yield _read_numbers(pc.day_of_week(array))
    yield seconds % SECONDS_A_DAY / 3600
