"""Single values as hashable built-in ones that any file format can hold, and back.

Anything but a plain scalar becomes a tuple that starts with its kind. So do NaN and its like, which
would not equal themselves.
"""

from __future__ import annotations

import datetime
import decimal
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_SCALARS = (str, int, bool, type(None))
_ISO = (datetime.datetime, datetime.date, datetime.time)


def frozen(values: Iterable[Any]) -> list[Any]:
    return [value if type(value) in _SCALARS else _frozen(value) for value in values]


def thawed(values: Iterable[Any]) -> list[Any]:
    return [_thawed(*value) if type(value) is tuple else value for value in values]


def _frozen(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        return value + 0.0 if value == value else ("nan",)
    if isinstance(value, Mapping):
        keys = sorted(value, key=repr)
        return ("dict", *zip(keys, frozen(value[key] for key in keys), strict=True))
    if isinstance(value, list | tuple):
        return ("list", *frozen(value))
    if pandas := sys.modules.get("pandas"):
        if value is pandas.NA or value is pandas.NaT:
            return ("NA",) if value is pandas.NA else ("NaT",)
        if isinstance(value, pandas.Timestamp | pandas.Timedelta):
            return (type(value).__name__, value.isoformat())
    if type(value) in _ISO:
        return (type(value).__name__, value.isoformat())
    if isinstance(value, datetime.timedelta):
        return ("timedelta", value.days, value.seconds, value.microseconds)
    if isinstance(value, decimal.Decimal):
        return ("Decimal", str(value))
    try:
        hash(value)
    except TypeError as error:
        raise ValueError(f"X holds a {type(value).__name__}, which cannot be compared.") from error
    return value


def _thawed(kind: str, *items: Any) -> Any:
    match kind:
        case "nan":
            return np.nan
        case "dict":
            return {key: thawed([item])[0] for key, item in items}
        case "list":
            return thawed(items)
        case "datetime" | "date" | "time":
            return getattr(datetime, kind).fromisoformat(*items)
        case "timedelta":
            return datetime.timedelta(*items)
        case "Decimal":
            return decimal.Decimal(*items)
    import pandas

    return getattr(pandas, kind)(*items) if items else getattr(pandas, kind)
