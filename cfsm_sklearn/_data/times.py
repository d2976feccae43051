"""Validate times and spans of time, and count both in ticks.

Dates are held as whole ticks since 1970: in UTC if they came with a zone, and otherwise as written.
A tick is a microsecond, which covers any year, unless the first times need nanoseconds. Times that
are numbers are their own ticks.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from cfsm_sklearn._data.blocks import has_zone
from cfsm_sklearn._data.inputs import check_length, check_magnitude, local
from cfsm_sklearn._typing import Array

#: "number", or "us" or "ns" followed by " zoned" or " naive". Formats 1 and 2 did not note which.
Unit: TypeAlias = str

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_NANOSECONDS = {"us": 1000, "ns": 1}
#: What pandas reads as a far shorter or longer span than is meant: "90" as nanoseconds, the months
#: of "P3M" and "3MS" as minutes and milliseconds, "P0.5D" as 5 days and "1,5D" as 15.
_MISREAD = re.compile(r"^[\d\s+]*$|P[^T]*M|MS|P.*\.\d+[WDHM]|\d,\d(?!\d\d)")


def check_times(
    values: Any, known: Unit | None, n_rows: int, name: str = "timestamps"
) -> tuple[Array, Unit]:
    """One time a row, in ticks of the ``known`` unit, or of one that suits these."""
    array = _as_array(values)
    if array.ndim > 1:
        raise ValueError(f"{name} must have one dimension, got shape {array.shape}.")
    if array.ndim:
        check_length(array, n_rows, name)
    ticks, unit = _ticks(array.reshape(-1), has_zone(values), known, name)
    return ticks if array.ndim else np.repeat(ticks, n_rows), unit


def times_as_given(ticks: Array, unit: Unit) -> Any:
    """Times that came with a zone are given in UTC, in a form that says so."""
    if unit == "number":
        return ticks
    dates = ticks.view(f"datetime64[{unit[:2]}]")
    if not unit.endswith("zoned"):
        return dates
    import pandas as pd

    return pd.DatetimeIndex(dates, tz=UTC)


def time_as_text(tick: float, unit: Unit) -> str:
    """Python source that ``check_times`` reads as this time."""
    if unit == "number":
        return str(tick)
    time = np.datetime64(math.ceil(tick), unit[:2])  # type: ignore[call-overload]
    if unit.endswith("zoned"):
        return f"'{str(time).rstrip('0').removesuffix('.')}Z'"
    return f"'{np.datetime_as_string(time, 'auto')}'"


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
    nanoseconds, tick = _nanoseconds(span), _NANOSECONDS[unit[:2]]
    assert nanoseconds is not None
    return nanoseconds / tick if nanoseconds % tick else nanoseconds // tick


def measure_elapsed(ticks: Array, origin: float) -> Array:
    """``ticks - origin`` as floats. Nanoseconds would overflow int64, and lose digits as floats."""
    if ticks.dtype.kind == "f" or isinstance(origin, float):
        return ticks - float(origin)
    return ((ticks >> 10) - (origin >> 10)) * 1024.0 + ((ticks & 1023) - (origin & 1023))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)


def _nanoseconds(span: Any) -> int | None:
    """None unless it is a span of fixed length, which months and years are not."""
    if isinstance(span, np.timedelta64) and np.datetime_data(span.dtype)[0] == "generic":
        return None
    return _read_span(span) if isinstance(span, Hashable) else None


@lru_cache(16, typed=True)
def _read_span(span: Any) -> int | None:
    import pandas as pd

    if isinstance(span, str):
        if _MISREAD.search(span):
            return None
        span = re.sub("(?i)weeks?", "W", span)
    try:
        length = pd.Timedelta(span).to_numpy()
    except (ValueError, TypeError, OverflowError):
        return None
    if np.isnat(length):
        return None
    return int(length.view(np.int64)) * int(np.ones((), length.dtype) // np.timedelta64(1, "ns"))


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


def _ticks(array: Array, is_zoned: bool, known: Unit | None, name: str) -> tuple[Array, Unit]:
    if array.dtype.kind in "OUT":
        entries = array.tolist()
        _check_present([_is_missing(one) for one in entries], name)
        if not all(map(_is_number, entries)):
            parts = np.array([_instant(one, name) for one in entries], np.int64)
            micros, nanos, zoned = parts.T
            if zoned.any() != zoned.all():
                raise ValueError(
                    f"{name} has a time zone in row {zoned.argmax()}, and none in row "
                    f"{zoned.argmin()}. Give every time its zone."
                )
            return _dates(micros, nanos, is_zoned or bool(zoned[0]), known, name)
        array = np.array(entries, np.int64 if _are_int64(entries) else np.float64)
    if array.dtype.kind == "M":
        _check_present(np.isnat(array), name)
        return _dates(*_split(array, name), is_zoned, known, name)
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


def _instant(one: Any, name: str) -> tuple[int, int, bool]:
    """``_split`` for one Python object, and whether it has a zone."""
    if isinstance(one, np.datetime64):
        micros, nanos = _split(np.array([one]), name)
        return micros[0], nanos[0], False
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
    is_zoned = one.utcoffset() is not None
    since = datetime.__sub__(one if is_zoned else one.replace(tzinfo=UTC), _EPOCH)
    return since // _MICROSECOND, getattr(one, "nanosecond", 0), is_zoned


def _dates(
    micros: Array, nanos: Array, is_zoned: bool, known: Unit | None, name: str
) -> tuple[Array, Unit]:
    if known == "number":
        raise ValueError(f"{name} has dates, but the rows held have numbers as their times.")
    tick, _, held_zone = (known or "").partition(" ")
    zone = "zoned" if is_zoned else "naive"
    if held_zone == "zoned" != zone:
        raise ValueError(
            f"{name} has no time zone, but the times held came with one. Give the zone, as in "
            "'2024-01-31T00:00Z' or times.dt.tz_localize('Europe/Berlin')."
        )
    if held_zone == "naive" != zone:
        raise ValueError(
            f"{name} has a time zone, but the times held came without one. Convert it to theirs "
            "and drop it, as in times.dt.tz_convert('Europe/Berlin').dt.tz_localize(None)."
        )
    if tick == "us" or (known is None and not nanos.any()):
        return micros, f"us {zone}"
    if (beyond := np.abs(micros) >= 2**63 // 1000).any():
        raise ValueError(
            f"{name} has {time_as_text(micros[beyond][0], 'us')}, but times that are held to the "
            "nanosecond must lie between the years 1678 and 2261."
        )
    return micros * 1000 + nanos, f"ns {zone}"
