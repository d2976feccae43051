"""Validate ``sample_ids``, and put them in the form that the store holds.

Integers are held as int64 where they fit, and otherwise as Python's. UUIDs are held as text.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np

from cfsm_sklearn._data.blocks import list_named_columns
from cfsm_sklearn._data.inputs import check_length, local
from cfsm_sklearn._rows.base import Fields
from cfsm_sklearn._rows.ids import IdQuery, id_field
from cfsm_sklearn._typing import Array

#: "integer", "string" or "UUID"; or that of each named id, in order; or None before any has come.
IdKind: TypeAlias = str | dict[str, str] | None


def kinds_by_name(kind: IdKind) -> Mapping[str | None, str]:
    """Plain ids go by the name None."""
    return {} if kind is None else {None: kind} if isinstance(kind, str) else dict(kind.items())


def fields_of_ids(kind: IdKind) -> list[str]:
    """The first is the one that ``if_held`` goes by."""
    return [id_field(name) for name in kinds_by_name(kind)]


def check_ids(sample_ids: Any, known: IdKind, n_rows: int) -> tuple[Fields, IdKind]:
    """The ids of new rows by field, in the order given, and what kind of ids are then held."""
    columns, held = _columns(sample_ids), kinds_by_name(known)
    if held and columns.keys() != held.keys():
        raise ValueError(f"sample_ids has {_describe(columns)}, but {_held(held)}.")
    fields, kinds = {}, {}
    for name, column in columns.items():
        if isinstance(column, Set):
            raise ValueError(
                f"{_label(name)} is a set, which has no order. Pass one id a row, in a list."
            )
        fields[id_field(name)], kinds[name] = _check_column(column, held.get(name), _label(name))
        check_length(fields[id_field(name)], n_rows, _label(name))
    named = {name: kind for name, kind in kinds.items() if name is not None}
    return fields, known or kinds.get(None) or named


def check_query(sample_ids: Any, known: IdKind, n_rows: int | None = None) -> IdQuery:
    """The ids to search for, with the fields in the order of those held.

    Lists pair up with each other, and with the ``n_rows`` rows of an ``X``. A single id goes with
    every line, and a set stands for any of its ids.
    """
    columns, held = _columns(sample_ids), kinds_by_name(known)
    if None in columns and len(held) == 1:  # there is only one id that it could mean
        columns = dict.fromkeys(held, sample_ids)
    if held and not columns.keys() <= held.keys():
        first = next(iter(held))
        raise ValueError(
            f"sample_ids has {_describe(columns)}, but {_held(held)}. Pass "
            + ("a list of ids." if first is None else f"a dict, such as {{{first!r}: [...]}}.")
        )
    fields, lists, lengths = {}, [], {} if n_rows is None else {"X": n_rows}
    for name in [name for name in held or columns if name in columns]:
        column, field = columns[name], id_field(name)
        if len(columns) > 1 and isinstance(column, str | UUID | Real | Decimal):
            column = [column]
        fields[field] = _check_column(column, held.get(name), _label(name))[0]
        if not isinstance(column, Set):
            lists.append(field)
            if len(fields[field]) != 1:
                lengths[_label(name)] = len(fields[field])
    if len(set(lengths.values())) > 1:
        raise ValueError(
            "Lists of ids pair up line by line, but "
            + " and ".join(f"{label} has {length:,}" for label, length in lengths.items())
            + ". To match any one of some ids, pass them as a set."
        )
    n_lines = max(lengths.values(), default=1)
    fields |= {name: fields[name].repeat(n_lines) for name in lists if len(fields[name]) != n_lines}
    return IdQuery(fields, paired=lists)


def check_order(X: Any, **columns: Any) -> None:
    """Refuse a column with the index of ``X`` in another order. pandas would pair them by label."""
    index: Any = getattr(X, "index", None)
    if not hasattr(index, "is_unique"):
        return
    for name, given in columns.items():
        for column in given.values() if isinstance(given, dict) else [given]:
            own: Any = getattr(column, "index", None)
            if own is index or not hasattr(own, "is_unique") or own.equals(index):
                continue
            if len(own) == len(index) and own.is_unique and own.isin(index).all():
                raise ValueError(
                    f"{name} has the index of X in another order, so they could pair up in two "
                    "ways. Nothing was changed. Pass it with .loc[X.index] to go by label, or with "
                    ".set_axis(X.index) to go by position."
                )


def ids_as_given(fields: Fields, kind: IdKind) -> Array | dict[str, Array] | None:
    """From the store's fields of some rows."""
    if isinstance(kind, dict):
        return {name: _restore(fields[id_field(name)], one) for name, one in kind.items()}
    return None if kind is None else _restore(fields[id_field(None)], kind)


def _restore(ids: Array, kind: str) -> Array:
    if kind == "UUID":
        return np.fromiter((one and UUID(one) for one in ids), object, len(ids))
    return _narrow_integers(ids.tolist()) if kind == "integer" and ids.dtype == object else ids


def _columns(sample_ids: Any) -> dict[str | None, Any]:
    columns = list_named_columns(sample_ids)
    if columns is None:
        return {None: sample_ids}
    if not columns or not all(isinstance(name, str) for name in columns):
        raise ValueError(f"The ids in sample_ids must be named by strings, got {list(columns)}.")
    return {str(name): column for name, column in columns.items()}


def _label(name: str | None) -> str:
    return "sample_ids" if name is None else f"sample_ids[{name!r}]"


def _describe(columns: Mapping[str | None, Any]) -> str:
    return "ids with no name" if None in columns else f"the ids {list(columns)}"


def _held(held: Mapping[str | None, str]) -> str:
    return f"the rows held have {_describe(held)}"


def _check_column(column: Any, known: str | None, label: str) -> tuple[Array, str]:
    """One column of ids, and their kind."""
    column = local(column)
    if isinstance(column, str | bytes) or not np.iterable(column):
        raise ValueError(
            f"{label} must be a list or array of ids, such as [{column!r}], not one id."
        )
    if len(shape := getattr(column, "shape", ())) > 1:
        raise ValueError(
            f"{label} must have one dimension, got shape {shape}. For several ids a row, pass a "
            "frame or a dict of columns."
        )
    if isinstance(column, np.ma.MaskedArray):
        column = column.tolist()  # which has None for a masked id
    array = np.asarray(column) if hasattr(column, "__array__") else np.fromiter(column, object)
    if not len(array):
        return np.empty(0, np.int64), known or "integer"
    if array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64):
        ids, kind = array.astype(np.int64, copy=False), "integer"
    elif array.dtype.kind == "f" and _are_exact(array):
        ids, kind = array.astype(np.int64), "integer"
    else:  # tolist would turn dates into integers, and hide a float's precision
        ids, kind = _from_objects(
            list(array) if array.dtype.kind in "fmM" else array.tolist(), label
        )
    if (known, kind) == ("UUID", "string"):  # as a trip through CSV or JSON leaves them
        try:
            return np.array([str(UUID(one)) for one in ids], object), "UUID"
        except ValueError:
            pass
    if known not in (None, kind):
        raise ValueError(f"{label} has {kind} ids, but the rows held have {known} ids.")
    return ids, kind


def _from_objects(ids: list[Any], label: str) -> tuple[Array, str]:
    kinds = set()
    for type_ in set(map(type, ids)):
        if issubclass(type_, str | UUID):
            kinds.add("string" if issubclass(type_, str) else "UUID")
            continue
        kinds.add("integer")
        if issubclass(type_, bool | np.timedelta64) or not issubclass(type_, Integral):
            for row, one in enumerate(ids):
                if type(one) is type_:
                    _check_whole(one, f"row {row} of {label}")
    if len(kinds) > 1:
        first, second, *_ = sorted(kinds, key=str.lower)
        raise ValueError(f"{label} mixes {first}s and {second}s. Use one or the other.")
    if kinds == {"integer"}:
        return _narrow_integers(list(map(int, ids))), "integer"
    return np.fromiter(map(str, ids), object, len(ids)), kinds.pop()


def _are_exact(floats: Array) -> bool:
    """Whether all are whole, and so small that the next whole number is another float."""
    limit = 2.0 ** min(np.finfo(floats.dtype).nmant + 1, 63)
    return bool(((np.abs(floats) < limit) & (floats == np.floor(floats))).all())


def _check_whole(one: Any, place: str) -> None:
    is_number = isinstance(one, Real | Decimal) and not isinstance(one, bool | np.timedelta64)
    if not (is_number and np.isfinite(float(one)) and one == int(one)):
        raise ValueError(
            f"Ids must be integers or strings, or UUIDs, with none missing, but {place} is {one!r}."
        )
    if isinstance(one, float | np.floating) and np.spacing(np.abs(one)) > 1:
        raise ValueError(
            f"An id has lost digits: {place} is {one!r}, which is too large for a float to hold "
            "exactly. Read that column as integers or as strings."
        )


def _narrow_integers(integers: list[int | None]) -> Array:
    try:
        return np.array(integers, np.int64)
    except (OverflowError, TypeError):  # beyond 64 bits, or None for a row without an id
        return np.array(integers, object)
