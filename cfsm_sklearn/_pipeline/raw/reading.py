"""Read ``X`` into Arrow, in the form of the rows held."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import narwhals.dependencies as libraries
import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils._indexing import _get_column_indices

from cfsm_sklearn._data.inputs import local
from cfsm_sklearn._pipeline.raw import columns, promotion
from cfsm_sklearn._pipeline.raw.columns import Column, ColumnType
from cfsm_sklearn._pipeline.raw.form import INDEX, METADATA, Form, Kind, Raw
from cfsm_sklearn._typing import Array


def encode(X: Any, metadata: Mapping[str, Array] | None = None, y: Any = None) -> Raw:
    """The first rows, whose form later ones must fit."""
    form, named = _parse(X, None, metadata)
    if form.has_columns:
        named = {field: promotion.first(column) for field, column in named.items()}
    if libraries.is_pandas_series(y) or libraries.is_polars_series(y):
        form = form._replace(target=(type(y).__module__.partition(".")[0], y.name))
    elif libraries.is_pandas_dataframe(y) or libraries.is_polars_dataframe(y):
        form = form._replace(target=(type(y).__module__.partition(".")[0], list(y.columns)))
    return Raw.of(form, named)


def conform(held: Form, X: Any, metadata: Mapping[str, Array], first_step: Any) -> Raw:
    """More rows in the held form, widened where it must be. An unread column may hold anything."""
    if sorted(metadata) != held.metadata:
        raise ValueError(
            f"The rows held have the metadata {held.metadata} for the transformers, and these have "
            f"{sorted(metadata)}. Every call must give the same, since a refit needs them all."
        )
    form, named = _parse(X, held, metadata)
    if not held.has_columns:
        return Raw.of(held._replace(dtype=form.dtype), named)
    if INDEX in held.types:
        numbers = columns.from_numpy(np.arange(len(named["0"].values)))
        named.setdefault(INDEX, numbers)
        held = held._replace(
            has_labels=held.has_labels or form.has_labels,
            is_renumbered=held.is_renumbered or not form.has_labels,
        )
    joined = {}
    for field, kind in held.types.items():
        given = named[field]
        column = promotion.conform(kind, given)
        if column is None and (not field.isdigit() or is_unread(int(field), first_step)):
            column = promotion.mixed(kind, given)
        if column is None:
            name = held.names[int(field)] if held.names else int(field)
            raise ValueError(describe_mismatch(name, given, kind))
        joined[field] = column
    if INDEX in held.types and len(form.index_names) != len(held.index_names):
        held = held._replace(index_names=(None,))
    return Raw.of(held, joined)


def is_unread(column: int, first_step: Any, X: Any = None) -> bool:
    """A step that is not fitted may read any column, unless its input ``X`` is given."""
    while isinstance(first_step, Pipeline):
        first_step = first_step.steps[0][1]
    if isinstance(first_step, FeatureUnion):
        return all(is_unread(column, part, X) for _, part in first_step.transformer_list)
    if not isinstance(first_step, ColumnTransformer):
        return False
    if X is None:
        parts = getattr(first_step, "transformers_", None)
        read = (name for name, step, _ in parts or () if step != "drop")
        places = (first_step._transformer_to_input_indices[name] for name in read)
        return bool(parts) and not any(column in own for own in places)
    readers = [
        step
        for _, step, key in first_step.transformers
        if column in _get_column_indices(X, key(X) if callable(key) else key)
    ]
    return all(step == "drop" for step in readers or [first_step.remainder])


def check_texts(X: Any, first_step: Any) -> None:
    """Refuse a table that would reach a vectorizer, which takes its columns' names for texts."""
    if (hasattr(X, "columns") or isinstance(X, Mapping)) and _vectorizes_whole(first_step):
        raise ValueError(
            "X is a table, and a text vectorizer would read its columns' names as the texts. Pass "
            "one column, as in X['text']. In a ColumnTransformer, write 'text' and not ['text']."
        )


def _vectorizes_whole(step: Any) -> bool:
    if isinstance(step, Pipeline):
        return _vectorizes_whole(step.steps[0][1])
    if isinstance(step, FeatureUnion):
        return any(_vectorizes_whole(part) for _, part in step.transformer_list)
    if isinstance(step, ColumnTransformer):
        parts = step.transformers
        return any(_vectorizes_whole(one) for _, one, key in parts if isinstance(key, list) and key)
    return isinstance(step, CountVectorizer | HashingVectorizer)


def check_lacks_nothing(form: Form, first_step: Any, read_all: Callable[[], Raw] | None) -> None:
    """Refuse a column that lacks a cell, if a step reads it. Unfitted steps need ``read_all``."""
    for field in (field for field, kind in form.types.items() if kind.lacks_cells):
        X = read_all().to_input() if read_all else None
        if not (field.isdigit() and is_unread(int(field), first_step, X)):
            name = form.names[int(field)] if form.names and field.isdigit() else field
            raise ValueError(
                f"X has a value that cannot be copied and held, in column {name!r}. A column "
                "that a step reads must have values that can be pickled."
            )


def describe_mismatch(name: Any, given: Column, held: ColumnType) -> str:
    return (
        f"Column {name!r} is {_describe(given.type)} here, but {_describe(held)} in the rows "
        f"held.{_quote_example(given)} Read every batch with the same column types."
    )


def cast_sought(held: Form, X: Any) -> tuple[Raw, Array]:
    """Rows to look for, in the held types, and which of them those types could hold."""
    form, named = _parse(X, held, None)
    if not held.has_columns:
        raw = Raw.of(form, named)
        if form.dtype == held.dtype:
            return raw, np.ones(raw.size, bool)
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = raw.native().astype(held.dtype)
        return Raw.of(*_read_numbers(narrow)), _equal_rows(raw.native(), narrow.astype(form.dtype))
    pairs = {
        field: promotion.cast_sought(named[field], held.types[field].arrow) for field in held.fields
    }
    cast = {field: Column(values, held.types[field]) for field, (values, _) in pairs.items()}
    return Raw.of(held, cast), np.all([valid for _, valid in pairs.values()], axis=0)


def convert(raw: Raw, to: Form) -> Raw:
    """Held rows in a form that ``conform`` has widened theirs to."""
    named = {field: raw.column(field) for field in raw.form.types}
    if not to.has_columns:
        named |= _read_numbers(raw.native().astype(to.dtype))[1]
    values = [promotion.convert(named[field], kind) for field, kind in to.types.items()]
    return Raw(to, pa.table(values, list(to.types)))


def _equal_rows(left: Any, right: Any) -> Array:
    if sparse.issparse(left):
        return (left != right).sum(axis=1) == 0
    same = (left == right) | ((left != left) & (right != right))
    return same.reshape(len(same), -1).all(axis=1)


def _describe(kind: ColumnType) -> str:
    return "text" if columns.is_text(kind.arrow) else f"{kind.name} ({kind.arrow})"


def _quote_example(column: Column) -> str:
    """One cell that is not a number is enough to make a CSV reader take the column for text."""
    for cell in column.cells() if columns.is_text(column.type.arrow) else ():
        try:
            float(cell or 0)
        except ValueError:
            return f" It has the value {cell[:80]!r}."
    return ""


def _parse(
    X: Any, held: Form | None, metadata: Mapping[str, Array] | None
) -> tuple[Form, dict[str, Column]]:
    """The columns of ``X`` in their own types, and in the order of those held."""
    X = local(X)
    form, named = read_labelled(X) or _read_unlabelled(
        list(X) if isinstance(X, Iterator) else X, held
    )
    if held is not None:
        if form.kind == held.kind == "frame" and form.names != held.names:
            named |= _reorder(form.names, held.names, named)
        elif (form.kind, form.shape) != (held.kind, held.shape):
            raise ValueError(
                f"X must have the form of the rows held, whose kind is {held.library!r} "
                f"({held.kind}, with rows of shape {held.shape}). Got {form.library!r} "
                f"({form.kind}, {form.shape})."
            )
    if "0" not in named:
        raise ValueError("X has 0 features, and at least 1 is required.")
    for key, values in (metadata or {}).items():
        if values.shape != (len(named["0"].values),):
            raise ValueError(
                f"{key} must have one value a row, to be held beside X. Got shape {values.shape}."
            )
        named[METADATA + key] = columns.from_arrow(pa.array(values), str(values.dtype))
    return form, named


def _reorder(
    names: tuple[Any, ...], held: tuple[Any, ...], named: dict[str, Column]
) -> dict[str, Column]:
    if not len(set(held)) == len(held) == len(names) or set(names) != set(held):
        lacks, extra = [n for n in held if n not in names], [n for n in names if n not in held]
        raise ValueError(
            "X must have the columns of the rows held."
            + (f" It lacks {lacks}." if lacks else "")
            + (f" It has {extra} besides." if extra else "")
        )
    place = {name: str(position) for position, name in enumerate(names)}
    return {str(position): named[place[name]] for position, name in enumerate(held)}


def _number(parts: Sequence[Column]) -> dict[str, Column]:
    return {str(position): part for position, part in enumerate(parts)}


def read_labelled(X: Any) -> tuple[Form, dict[str, Column]] | None:
    """A frame or a series."""
    is_frame = hasattr(X, "columns")
    index: dict[str, Column] = {}
    if libraries.is_pandas_dataframe(X) or libraries.is_pandas_series(X):
        library, pairs = "pandas", list(X.items()) if is_frame else [(X.name, X)]
        names, parts = [name for name, _ in pairs], [columns.from_pandas(one) for _, one in pairs]
        index[INDEX] = columns.from_pandas(X.index.to_flat_index())
    elif libraries.is_polars_dataframe(X) or libraries.is_polars_series(X):
        library, given = "polars", cast(Any, X)
        series = given.get_columns() if is_frame else [given]
        names, parts = [one.name for one in series], list(map(columns.from_polars, series))
    elif isinstance(X, pa.Table | pa.RecordBatch):
        library, names = "arrow", X.column_names
        parts = [columns.from_arrow(one, str(one.type)) for one in X.columns]
    else:
        return None
    kind: Kind = "frame" if is_frame else "items"
    index_names = tuple(X.index.names) if index else ()
    form = Form(kind, library, {}, tuple(names), index_names, (len(names),) * is_frame)
    if index:
        labels = X.index
        is_default = labels.dtype.kind == "i" and (labels == np.arange(len(labels))).all()
        form = form._replace(has_labels=not is_default or labels.name is not None)
    return form, _number(parts) | index


def _read_unlabelled(X: Any, held: Form | None) -> tuple[Form, dict[str, Column]]:
    """An array, a sparse matrix or a list, as the kind that is held if it can be one."""
    wanted = held and held.kind
    if isinstance(X, str | bytes | Mapping) or not (hasattr(X, "__len__") or sparse.issparse(X)):
        raise ValueError(f"X must be a frame, an array or a list of rows, got {type(X).__name__}.")
    is_list = isinstance(X, list | tuple)
    if wanted == "items" and (is_list or np.ndim(X) == 2):
        X = columns.objects(X if is_list else np.asarray(X).tolist())
    elif not sparse.issparse(X):
        X = _as_array(X, wanted) if is_list else np.asarray(X)
    if held is not None and not held.has_columns:
        if X.dtype == object and X.shape[1:] == held.shape:
            X = np.where(columns.are_missing(X), np.nan, X).astype(float)
        is_time = X.dtype.kind in "mM" and X.dtype.kind == np.dtype(held.dtype).kind
        if is_time and np.array_equal(X.astype(held.dtype), X, equal_nan=True):
            X = X.astype(held.dtype)
        if X.ndim > 2 and (X.dtype == np.uint8) != (np.dtype(held.dtype) == np.uint8):
            from cfsm_sklearn._tensors import match_pixels, pixel_kind

            # A step may scale bytes, and no other type, so promoting them would change the image.
            X = match_pixels(X, pixel_kind(np.empty(0, held.dtype)))
        if X.dtype.kind in "biufmM":
            X = X.astype(np.promote_types(held.dtype, X.dtype), copy=False)
            if wanted == "sparse" or sparse.issparse(X):
                X = sparse.csr_array(X) if wanted == "sparse" else X.toarray()
    if sparse.issparse(X) or (X.dtype.kind in "biufmM" and wanted not in ("table", "items")):
        return _read_numbers(X)
    if X.ndim > 2:
        raise ValueError(f"Rows of shape {X.shape[1:]} must hold numbers, got {X.dtype}.")
    parts = [columns.from_cells(one.tolist()) for one in (X.T if X.ndim == 2 else [X])]
    kind: Kind = "table" if X.ndim == 2 else "items"
    library = "list" if is_list and kind == "items" else "numpy"
    dtype = "U" if X.dtype.kind == "U" else "O"
    return Form(kind, library, {}, shape=X.shape[1:], dtype=dtype), _number(parts)


def _as_array(rows: Sequence[Any], wanted: Kind | None) -> Array:
    """Rows of one length make a table, unless they are all words, whose number may vary."""
    if not all(isinstance(row, list | tuple | np.ndarray) for row in rows):
        is_numeric = all(isinstance(row, int | float | np.number) for row in rows)
        return np.asarray(rows) if is_numeric else columns.objects(rows)
    are_words = wanted is None and all(isinstance(cell, str) for row in rows for cell in row)
    sizes = {row.shape if isinstance(row, np.ndarray) else (len(row),) for row in rows}
    if are_words or len(sizes) > 1:
        return columns.objects(rows)
    array = np.asarray(rows)
    return array if array.dtype.kind in "biufmM" else np.asarray(rows, object)


def _read_numbers(X: Any) -> tuple[Form, dict[str, Column]]:
    """Numbers are held as a list a row, which costs the same for any width."""
    dtype = X.dtype.newbyteorder("=")
    stored = {"b": np.uint8, "m": np.int64, "M": np.int64}.get(dtype.kind, dtype)
    if sparse.issparse(X):
        form = Form("sparse", type(X).__name__, {}, shape=X.shape[1:], dtype=dtype.str)
        X = sparse.csr_array(X, copy=True)
        X.sum_duplicates()
        flats = X.indices.astype(sparse.get_index_dtype(maxval=X.shape[1])), X.data.view(stored)
        lists = [pa.LargeListArray.from_arrays(X.indptr, flat) for flat in flats]
    else:
        form = Form("array", "numpy", {}, shape=X.shape[1:], dtype=dtype.str)
        flat, width = np.ascontiguousarray(X, dtype).reshape(-1).view(stored), math.prod(form.shape)
        lists = [pa.FixedSizeListArray.from_arrays(flat, width)] if width else []
    return form, _number([Column(one, ColumnType(one.type, "arrow", "")) for one in lists])
