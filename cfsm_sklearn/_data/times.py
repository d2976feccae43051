"""Validate times and spans of time, and count both in ticks.

Dates are held as whole ticks since 1970 in UTC. A tick is a microsecond, which covers any year,
unless the first times need nanoseconds. Times that are numbers are their own ticks.
"""

from __future__ import annotations

import math
import re
from datetime import UTC, date, datetime, timedelta
from fractions import Fraction
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

import numpy as np

from cfsm_sklearn._data.inputs import check_length, check_magnitude, local
from cfsm_sklearn._typing import Array

Unit: TypeAlias = Literal["number", "us", "ns"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_SECOND = 10**9
#: The names of each unit of a span, and its nanoseconds. "m" could be minutes or months.
_UNITS = {
    name: nanoseconds
    for names, nanoseconds in {
        "w week weeks": 7 * 86_400 * _SECOND,
        "d day days": 86_400 * _SECOND,
        "h hr hour hours": 3600 * _SECOND,
        "min minute minutes": 60 * _SECOND,
        "s sec second seconds": _SECOND,
        "ms": 10**6,
        "us": 10**3,
        "ns": 1,
    }.items()
    for name in names.split()
}
_TERM = r"\s*(\d+(?:\.\d+)?)\s*([A-Za-z]+)\s*"


def check_times(
    values: Any, known: Unit | None, n_rows: int, name: str = "timestamps"
) -> tuple[Array, Unit]:
    """One time a row, in ticks of the ``known`` unit, or of one that suits these."""
    array = _as_array(values)
    if array.ndim > 1:
        raise ValueError(f"{name} must have one dimension, got shape {array.shape}.")
    if array.ndim:
        check_length(array, n_rows, name)
    ticks, unit = _ticks(array.reshape(-1), known, name)
    return ticks if array.ndim else np.repeat(ticks, n_rows), unit


def times_as_given(ticks: Array, unit: Unit) -> Array:
    return ticks if unit == "number" else ticks.view(f"datetime64[{unit}]")


def time_as_text(tick: float, unit: Unit) -> str:
    if unit == "number":
        return str(tick)
    return str(np.datetime_as_string(np.datetime64(int(tick), unit), "auto"))


def is_span(value: Any) -> bool:
    """Whether it is a positive span of time, or a positive number."""
    length = value if _is_number(value) else _nanoseconds(value)
    return length is not None and bool(0 < length < math.inf)


def span_in_ticks(span: Any, unit: Unit, name: str) -> float | None:
    """For a ``span`` that is None or passes ``is_span``. A whole number of ticks is an int."""
    if span is None:
        return None
    if _is_number(span) != (unit == "number"):
        raise ValueError(
            f"{name} is {span!r}, but the timestamps are "
            + (
                "numbers. Give it as a number in their unit."
                if unit == "number"
                else "dates. Give it with its unit, such as '90D'."
            )
        )
    if unit == "number":
        return int(span) if span == int(span) else float(span)
    nanoseconds, tick = _nanoseconds(span), _UNITS[unit]
    assert nanoseconds is not None
    return nanoseconds / tick if nanoseconds % tick else nanoseconds // tick


def elapsed(ticks: Array, origin: float) -> Array:
    """``ticks - origin`` as floats. Nanoseconds would overflow int64, and lose digits as floats."""
    if ticks.dtype.kind == "f" or isinstance(origin, float):
        return ticks - float(origin)
    return ((ticks >> 10) - (origin >> 10)) * 1024.0 + ((ticks & 1023) - (origin & 1023))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)


def _nanoseconds(span: Any) -> int | None:
    """None unless it is a span of fixed length, which months and years are not."""
    if isinstance(span, str):
        return _parsed(span)
    if isinstance(span, timedelta):  # pandas' is one, and has nanoseconds
        return int(span // _MICROSECOND) * 1000 + getattr(span, "nanoseconds", 0)
    if isinstance(span, np.timedelta64) and not np.isnat(span):
        unit, count = np.datetime_data(span.dtype)
        unit = {"m": "min", "M": "month"}.get(unit, unit.lower())
        return int(span.astype(np.int64)) * count * _UNITS[unit] if unit in _UNITS else None
    return None


@lru_cache(16)
def _parsed(text: str) -> int | None:
    terms = re.findall(_TERM, text) if re.fullmatch(f"(?:{_TERM})+", text) else []
    # To pandas, "MS" is the start of a month.
    if not terms or any(unit == "MS" or unit.lower() not in _UNITS for _, unit in terms):
        return None
    return int(sum(Fraction(count) * _UNITS[unit.lower()] for count, unit in terms))


def _as_array(values: Any) -> Array:
    values = local(values)
    if np.ma.is_masked(values):
        return np.array(values.tolist(), object)
    if getattr(getattr(values, "dtype", None), "tz", None):  # pandas gives these in UTC
        return np.asarray(values, values.dtype.base)
    if hasattr(values, "__array__"):
        return np.asarray(values)
    # NumPy would bring a list's entries to one type, and may overflow or make text of them.
    return np.array(values, object)


def _ticks(array: Array, known: Unit | None, name: str) -> tuple[Array, Unit]:
    if array.dtype.kind in "OUT":
        entries = array.tolist()
        _check_present([_is_missing(one) for one in entries], name)
        if not all(map(_is_number, entries)):
            parts = np.array([_instant(one, name) for one in entries], np.int64)
            return _dates(parts[:, 0], parts[:, 1], known, name)
        array = np.array(entries, np.int64 if _are_int64(entries) else np.float64)
    if array.dtype.kind == "M":
        _check_present(np.isnat(array), name)
        return _dates(*_split(array, name), known, name)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be dates, datetimes or numbers, got dtype {array.dtype}.")
    if known not in (None, "number"):
        raise ValueError(f"{name} has numbers, but the rows held have dates as their times.")
    if array.dtype.kind != "f" and _are_int64([array.max().item()]):
        return array.astype(np.int64, copy=False), "number"
    array = array.astype(np.float64, copy=False)
    _check_present(np.isnan(array), name)
    check_magnitude(array, name)
    return array, "number"


def _are_int64(numbers: list[Any]) -> bool:
    return all(isinstance(one, Integral) and abs(int(one)) < 2**63 for one in numbers)


def _is_missing(one: Any) -> bool:
    """None, or NaN, NaT or pandas' NA, none of which equals itself."""
    same = one == one
    return one is None or not isinstance(same, bool | np.bool_) or not same


def _check_present(missing: Any, name: str) -> None:
    if np.any(missing):
        raise ValueError(
            f"{name} is missing in {np.count_nonzero(missing):,} of {len(missing):,} rows; the "
            f"first is row {np.argmax(missing)}. Every row needs a time."
        )


def _split(dates: Array, name: str) -> tuple[Array, Array]:
    """The microseconds since 1970, rounded down, and the nanoseconds that are left."""
    coarse = dates.astype("datetime64[us]")
    if np.can_cast(dates.dtype, coarse.dtype):
        if (wrong := coarse.astype(dates.dtype) != dates).any():
            raise ValueError(f"{name} has {dates[wrong][0]}, which is too far off to be meant.")
        return coarse.view(np.int64), np.zeros(len(dates), np.int64)
    return coarse.view(np.int64), (dates - coarse).astype("timedelta64[ns]").view(np.int64)


def _instant(one: Any, name: str) -> tuple[int, int]:
    """``_split`` for one Python object."""
    if isinstance(one, np.datetime64):
        micros, nanos = _split(np.array([one]), name)
        return micros[0], nanos[0]
    if isinstance(one, str):
        try:
            # Without its dashes, a date could be a count of seconds.
            one = datetime.fromisoformat(one if one[4:5] == "-" else "")
        except ValueError:
            raise ValueError(
                f"{name} has the text {one!r}, which is not an ISO 8601 date such as '2024-01-31'. "
                "Parse it first, for example with pandas.to_datetime."
            ) from None
    if not isinstance(one, date):
        raise ValueError(
            f"{name} must be all dates and datetimes, or all numbers, and has {one!r}."
        )
    if not isinstance(one, datetime):
        one = datetime(one.year, one.month, one.day)
    aware = one.replace(tzinfo=UTC) if one.utcoffset() is None else one
    return datetime.__sub__(aware, _EPOCH) // _MICROSECOND, getattr(one, "nanosecond", 0)


def _dates(micros: Array, nanos: Array, known: Unit | None, name: str) -> tuple[Array, Unit]:
    if known == "number":
        raise ValueError(f"{name} has dates, but the rows held have numbers as their times.")
    if known == "us" or (known is None and not nanos.any()):
        return micros, "us"
    if (beyond := np.abs(micros) >= 2**63 // 1000).any():
        raise ValueError(
            f"{name} has {time_as_text(micros[beyond][0], 'us')}, but times that are held to the "
            "nanosecond must lie between the years 1678 and 2261."
        )
    return micros * 1000 + nanos, "ns"
