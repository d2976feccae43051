"""Write any record of state as built-in types and arrays, and read it back.

A record is a dataclass or a named tuple, and its annotations say which fields are records too. A
field whose name starts with an underscore is not stored, and one that a file lacks gets its
default. A class that must leave out more has its own ``to_plain`` and ``from_plain``.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from cfsm_sklearn._typing import Plain

Record = TypeVar("Record")


def to_plain(record: Any) -> Plain:
    kind: Any = type(record)
    hints = _list_fields(kind).items()
    return {name: _convert(hint, getattr(record, name), _write) for name, hint in hints}


def from_plain(kind: type[Record], plain: Plain | Sequence[Any]) -> Record:
    """``plain`` has the fields by name, perhaps among other entries, or else in their order."""
    hints = _list_fields(cast(Any, kind))
    named = plain if isinstance(plain, dict) else dict(zip(hints, plain, strict=False))
    return kind(**{k: _convert(hint, named[k], _read) for k, hint in hints.items() if k in named})


def _write(kind: Any, value: Any) -> Any:
    return value.to_plain() if hasattr(kind, "to_plain") else to_plain(value)


def _read(kind: Any, plain: Any) -> Any:
    return kind.from_plain(plain) if hasattr(kind, "from_plain") else from_plain(kind, plain)


def _convert(hint: Any, value: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """Convert each record that ``hint`` declares. Users' own values, under ``Any``, stay."""
    origin, inner = get_origin(hint), [one for one in get_args(hint) if one is not NoneType]
    if value is None:
        return None
    if origin in (Union, UnionType):
        return _convert(inner[0], value, convert) if len(inner) == 1 else value
    if origin is tuple:
        hints = inner[:1] * len(value) if inner[-1] is ... else inner
        return tuple(_convert(*pair, convert) for pair in zip(hints, value, strict=True))
    is_record = dataclasses.is_dataclass(hint) or hasattr(hint, "_fields")
    return convert(hint, value) if is_record or hasattr(hint, "to_plain") else value


@cache
def _list_fields(kind: Any) -> dict[str, Any]:
    names = getattr(kind, "_fields", None) or [one.name for one in dataclasses.fields(kind)]
    hints = get_type_hints(kind)
    return {name: hints[name] for name in names if not name.startswith("_")}
