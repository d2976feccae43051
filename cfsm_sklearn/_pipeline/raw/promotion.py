"""The type of a column as batches arrive. A value means the same in any type that can hold it."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfsm_sklearn._pipeline.raw.columns import (
    ARROW_ERRORS,
    PICKLED,
    Column,
    ColumnType,
    Values,
    factorize,
    is_blank,
    is_number,
    is_text,
    nan_as_null,
)
from cfsm_sklearn._rows.chunks import pickle_cells
from cfsm_sklearn._typing import Array


def first(column: Column) -> Column:
    """A first batch's column, with the type that is to be held."""
    blank = is_blank(column.values) and not column.type.lacks_cells
    return column._replace(type=column.type._replace(blank=blank))


def conform(held: ColumnType, column: Column) -> Column | None:
    """The column in the held type, which is widened if it must be. None if no type has both."""
    given = column.type
    if given.container == "numpy" != held.container:  # to Arrow and Polars, NaN is not missing
        column = column._replace(values=nan_as_null(column.values))
    if given.arrow == held.arrow and not held.blank:
        return _note(held, given, column.values)
    if is_blank(column.values):
        return _note(held, given, pa.nulls(len(column.values), held.arrow))
    if held.blank:
        return Column(column.values, _with_missing(given, given.missing))
    if _is_narrow(held) and is_number(given.arrow) and given.container != "category":
        # The values may fit, but a step's arithmetic on them would overflow.
        whole = pa.int64() if pa.types.is_floating(given.arrow) else given.arrow
        held = held._replace(arrow=_promote(held.arrow, whole))
    if (values := same_values(column, held.arrow)) is not None:
        return _note(held, given, values)
    wider = _promote(held.arrow, given.arrow)
    if wider is not None and (values := same_values(column, wider)) is not None:
        missing = held.missing if held.container == "object" else None
        return _note(held._replace(arrow=wider, missing=missing), given, values)
    return mixed(held, column) if held.container == given.container == "object" else None


def mixed(held: ColumnType, column: Column) -> Column:
    """In a type that holds unlike values, such as numbers and text, side by side as objects."""
    kind = ColumnType(PICKLED, "object", "object", held.missing or column.type.missing or "nan")
    kind = kind._replace(lacks_cells=held.lacks_cells or column.type.lacks_cells)
    return Column(pickle_cells(column.cells()), kind)


def convert(column: Column, to: ColumnType) -> Values:
    """Held values in a type that ``conform`` has widened theirs to."""
    if column.type.arrow == to.arrow:
        return column.values
    if column.type.blank:
        return pa.nulls(len(column.values), to.arrow)
    return pickle_cells(column.cells()) if to.arrow == PICKLED else _cast(column.values, to.arrow)


def same_values(column: Column, to: pa.DataType) -> Values | None:
    """The values in another type, if it holds each of them exactly."""
    values, source = column.values, column.type.arrow
    if source == to:
        return values
    if to == PICKLED:
        return pickle_cells(column.cells())
    with suppress(*ARROW_ERRORS):
        if source == PICKLED:
            cells = column.cells()
            values = pa.array(cells)
            if values.type == PICKLED or values.to_pylist() != cells:
                return None
            return same_values(Column(values, column.type._replace(arrow=values.type)), to)
        if is_text(source) and pa.types.is_temporal(to):  # ISO 8601, as a CSV file has it
            return values.cast(to)
        if _family(source) == _family(to):
            cast = _cast(values, to)
            back = pc.equal(_cast(cast, source), nan_as_null(values)) if _is_flat(to) else None
            return cast if back is None or pc.all(back, min_count=0).as_py() else None
    return None


def cast_sought(column: Column, to: pa.DataType) -> tuple[Values, Array]:
    """The values as a column of this type would hold them, and which of them it could hold."""
    values = _as_written(column, to)
    if values is not None:
        return values, np.ones(len(values), bool)
    size = len(column.values)
    if size == 1:
        return pa.nulls(1, to), np.zeros(1, bool)
    halves = (column.values[: size // 2], column.values[size // 2 :])
    parts, valid = zip(
        *(cast_sought(Column(half, column.type), to) for half in halves), strict=True
    )
    chunks = [chunk for part in parts for chunk in getattr(part, "chunks", [part])]
    return pa.chunked_array(chunks, to), np.concatenate(valid)


def _as_written(column: Column, to: pa.DataType) -> Values | None:
    """Also takes what a text file makes of a value: 12 for "12", or 0.1 for a float32's 0.1."""
    if column.type.arrow != to and is_blank(column.values):
        return pa.nulls(len(column.values), to)
    values, source = same_values(column, to), column.type.arrow
    if values is not None or source == PICKLED:
        return values
    with suppress(*ARROW_ERRORS):
        values = nan_as_null(column.values)
        if is_text(source) or is_text(to):
            return values.cast(to)
        if to == pa.float32() and source == pa.float64():
            narrow = values.cast(to)
            if pc.all(pc.equal(narrow.cast(pa.string()).cast(source), values)).as_py():
                return narrow
    return None


def _note(held: ColumnType, given: ColumnType, values: Values) -> Column:
    """With what these values add to the type: a first missing value, or a category."""
    if given.lacks_cells and not held.lacks_cells:
        held = held._replace(lacks_cells=True, blank=False)
    if values.null_count and held.missing is None:
        held = _with_missing(held, given.missing)
    if held.ordered and given.ordered and given.arrow == held.arrow:
        held = _merge_orders(held, given, values)
    if held.container == "category" and (held.categories or held.ordered):
        found = set(factorize(Column(values, held))[1])
        if not found.issubset(held.categories):
            categories = held.categories
            if len(given.categories) == len(categories):  # one may be back, in its old place
                pairs = zip(categories, given.categories, strict=True)
                categories = tuple(b if a is None and b in found else a for a, b in pairs)
            new = found.difference(categories)
            later = [one for one in factorize(Column(values, held))[1] if one in new]
            held = held._replace(categories=(*categories, *later))
    return Column(values, held)


def _merge_orders(held: ColumnType, given: ColumnType, values: Values) -> ColumnType:
    """Take the order that a batch declares, in which a new category may lie between others."""
    known = [one for one in held.categories if one is not None]
    names = set(known)
    if [one for one in given.categories if one in names] != known:
        return held
    if len(known) == len(held.categories):
        return held._replace(categories=given.categories)
    if len(given.categories) < len(held.categories):
        return held
    # The batch's type may still name a category that has left. Only a row brings that back.
    names.update(factorize(Column(values, held))[1])
    return held._replace(
        categories=tuple(one if one in names else None for one in given.categories)
    )


def _is_narrow(kind: ColumnType) -> bool:
    is_quantity = pa.types.is_integer(kind.arrow) and kind.container != "category"
    return bool(is_quantity and kind.arrow.bit_width < 64)


def _with_missing(kind: ColumnType, marker: str | None) -> ColumnType:
    if kind.container == "object":
        return kind._replace(missing=marker or "nan")
    has_no_nan = is_number(kind.arrow) and not pa.types.is_floating(kind.arrow)
    needs_room = has_no_nan and kind.container in ("numpy", "sparse")
    return kind._replace(missing="nan") if needs_room else kind


def _family(arrow: pa.DataType) -> str:
    """Arrow casts between more types than these, but not without a change of meaning."""
    if is_number(arrow) or pa.types.is_decimal(arrow):
        return "number"
    if pa.types.is_timestamp(arrow) or pa.types.is_date(arrow):
        return "instant" if getattr(arrow, "tz", None) else "local time"
    if pa.types.is_nested(arrow):
        return "nested"
    return "object" if arrow == PICKLED else str(arrow).partition("[")[0].rstrip("0123456789")


def _is_flat(arrow: pa.DataType) -> bool:
    return not pa.types.is_nested(arrow)


def _cast(values: Values, to: pa.DataType) -> Values:
    values = nan_as_null(values)
    if pa.types.is_decimal(values.type) and not pa.types.is_decimal(to):
        # By its digits, since Arrow's own cast may miss the nearest float.
        values = values.cast(pa.string()).cast(pa.float64()) if pa.types.is_floating(to) else values
        values = values.cast(pa.int64()) if pa.types.is_boolean(to) else values
    elif pa.types.is_decimal(to) and not pa.types.is_decimal(values.type):
        values = values.cast(pa.int8()) if pa.types.is_boolean(values.type) else values
        values = values.cast(pa.string())
    return values.cast(to, safe=not pa.types.is_floating(to))


def _promote(held: pa.DataType, given: pa.DataType) -> pa.DataType | None:
    if _family(held) != _family(given):
        return None

    def comparable(arrow: pa.DataType) -> pa.DataType:
        if pa.types.is_timestamp(arrow) or pa.types.is_date(arrow):
            return pa.timestamp(getattr(arrow, "unit", "s"), getattr(held, "tz", None))
        if pa.types.is_decimal(arrow) and not pa.types.is_decimal(held):
            return pa.float64()
        return pa.int8() if pa.types.is_boolean(arrow) else arrow

    schemas = [pa.schema({"values": comparable(arrow)}) for arrow in (held, given)]
    with suppress(*ARROW_ERRORS):
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return None
