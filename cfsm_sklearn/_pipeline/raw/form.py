"""``X`` as an Arrow table, and back into the kind of object that it came as."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

import narwhals.dependencies as libraries
import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils._indexing import _get_column_indices

from cfsm_sklearn._data.inputs import local
from cfsm_sklearn._pipeline.raw import columns, promotion
from cfsm_sklearn._pipeline.raw.columns import Column, ColumnType
from cfsm_sklearn._typing import Array

#: "table" is a 2-D array of objects, and "items" a series or list, such as of texts or dicts.
Kind = Literal["frame", "table", "items", "array", "sparse"]
INDEX = "index"
METADATA = "metadata:"


class Form(NamedTuple):
    """What the rows held have in common."""

    kind: Kind
    #: Whose object they came in: "pandas", "polars", "arrow", "numpy", "list", or a SciPy class.
    library: str
    #: By field of the table: the columns "0", "1" and so on, pandas' index, and routed metadata.
    types: dict[str, ColumnType]
    #: A frame's column labels, or a series' name.
    names: tuple[Any, ...] = ()
    index_names: tuple[Any, ...] = ()
    #: The shape of one row, and the dtype of an array or a sparse matrix.
    shape: tuple[int, ...] = ()
    dtype: str = "O"
    #: Whether a later batch had pandas' default index, whose labels then mean nothing.
    is_renumbered: bool = False
    #: Whether any batch had another index. If none had, the steps get the default one too.
    has_labels: bool = False
    #: The library of the series or frame that ``y`` came in, and its name or its columns.
    target: tuple[str, Any] | None = None

    @property
    def fields(self) -> list[str]:
        """Those that make up a row's value."""
        return [*filter(str.isdigit, self.types)]

    @property
    def has_columns(self) -> bool:
        return self.kind not in ("array", "sparse")

    @property
    def has_categories(self) -> bool:
        return any(kind.categories for kind in self.types.values())

    @property
    def metadata(self) -> list[str]:
        return [field.removeprefix(METADATA) for field in self.types if field.startswith(METADATA)]

    @property
    def dtypes(self) -> list[Any]:
        """Equal where the transformers get the same types. A missing value turns ints to floats."""
        types = (self.types[field] for field in self.fields)
        described = (
            (t.arrow, t.container, t.container == "numpy" and t.missing, t.ordered and t.categories)
            for t in types
        )
        return [self.dtype, *described]

    def drop_categories(self, kept: Container[str]) -> Form:
        """Forget the categories of all but these fields, since they may be the rows' own values."""
        types = dict(self.types)
        for field, kind in self.types.items():
            if kind.categories and field not in kept:
                types[field] = ColumnType(kind.arrow, "object", kind.name, "nan")
        return self._replace(types=types)

    def check_time_units(self, fitted: Form) -> None:
        """Transformers that read a time as a number have learnt it in one unit."""
        pairs = [(kind.arrow, self.types[field].arrow) for field, kind in fitted.types.items()]
        changed = [(old, new) for old, new in pairs if pa.types.is_temporal(old) and old != new]
        if np.dtype(fitted.dtype).kind in "mM" and self.dtype != fitted.dtype:
            changed.append((np.dtype(fitted.dtype), np.dtype(self.dtype)))
        if changed:
            raise ValueError(
                f"The transformers were fitted on times of type {changed[0][0]}, and X has some "
                f"that need {changed[0][1]}. Round them to the unit of the rows held."
            )


class Raw(NamedTuple):
    """Some raw rows."""

    form: Form
    table: pa.Table

    @classmethod
    def of(cls, form: Form, named: Mapping[str, Column]) -> Raw:
        form = form._replace(types={field: column.type for field, column in named.items()})
        return cls(form, pa.table([column.values for column in named.values()], list(named)))

    @property
    def size(self) -> int:
        return int(self.table.num_rows)

    @property
    def shape(self) -> tuple[int]:
        return (self.table.num_rows,)

    def column(self, field: str) -> Column:
        return Column(self.table.column(field), self.form.types[field])

    def columns(self) -> list[Column]:
        types = self.form.types
        return [Column(self.table.column(field), types[field]) for field in self.form.fields]

    def take(self, positions: Array) -> Raw:
        return Raw(self.form, self.table.take(positions))

    def select(self, positions: Sequence[int], as_series: bool) -> Raw:
        """Some columns of a frame or a table."""
        form, fields = self.form, self.form.fields
        chosen = [*map(fields.__getitem__, positions)] + [INDEX] * (INDEX in form.types)
        renamed = [*map(str, range(len(positions))), INDEX][: len(chosen)]
        narrow = form._replace(
            kind="items" if as_series else form.kind,
            types=dict(zip(renamed, map(form.types.__getitem__, chosen), strict=True)),
            names=tuple(map(form.names.__getitem__, positions)) if form.names else (),
            shape=() if as_series else (len(positions),),
        )
        return Raw(narrow, self.table.select(chosen).rename_columns(renamed))

    def metadata(self) -> dict[str, Array]:
        return {key: np.array(self.table[METADATA + key]) for key in self.form.metadata}

    def to_numbers(self) -> Array | None:
        """Give the float array that scikit-learn makes of these columns, if all are numbers."""
        if self.form.kind not in ("frame", "table"):
            return None
        arrays = []
        for values in self.table.columns[: self.form.shape[0]]:
            if values.type not in columns.NUMBERS or (
                values.null_count and values.type == pa.bool_()
            ):
                return None
            arrays.append(values.to_numpy())
        is_single = np.result_type(*arrays) == np.float32 and self.form.kind == "frame"
        return np.array(arrays, np.float32 if is_single else np.float64).T

    def to_input(self) -> Any:
        """Give ``native()``, with the default index if the user has only ever given that."""
        form = self.form
        if INDEX in form.types and not form.has_labels:
            types = {field: kind for field, kind in form.types.items() if field != INDEX}
            return Raw(form._replace(types=types), self.table).native()
        return self.native()

    def to_target(self, y: Any) -> Any:
        """Put these rows' targets in the kind of object that they came in, indexed as they are."""
        if libraries.is_pandas_dataframe(y):  # of labels, whose names come and go
            return y.set_axis(self._make_index()) if self.form.has_labels else y
        if self.form.target is None:
            return y
        library, names = self.form.target
        if y.ndim == 2 and (not isinstance(names, list) or len(names) != y.shape[1]):
            return y
        if library == "polars":
            import polars

            return (
                polars.Series(names, y)
                if y.ndim == 1
                else polars.from_numpy(y, names, orient="row")
            )
        import pandas

        index = self._make_index() if self.form.has_labels else None
        if y.ndim == 1:
            return pandas.Series(y, index, name=names[0] if isinstance(names, list) else names)
        return pandas.DataFrame(y, index, names)

    def native(self) -> Any:
        """A new object like the one that the rows came in."""
        form = self.form
        if form.kind == "array":
            flat = self.table["0"].combine_chunks().flatten().to_numpy()
            return flat.view(form.dtype).reshape(self.size, *form.shape).copy()
        if form.kind == "sparse":
            indices, data = (self.table[field].combine_chunks() for field in "01")
            flat = np.array(data.flatten()).view(form.dtype)
            ends = indices.offsets.to_numpy()
            matrix = sparse.csr_array((self.size, *form.shape), dtype=form.dtype)
            index = sparse.get_index_dtype(maxval=max(len(flat), *form.shape))
            matrix.data, matrix.indices = flat, np.array(indices.flatten(), index)
            matrix.indptr = (ends - ends[0]).astype(index)
            return getattr(sparse, form.library)(matrix)
        parts = self.columns()
        if form.library == "pandas":
            return self._pandas(parts)
        if form.library == "polars":
            import polars

            series = list(map(columns.to_polars, form.names, parts))
            return polars.DataFrame(series) if form.kind == "frame" else series[0]
        if form.library == "arrow":
            values = [part.values for part in parts]
            return pa.table(values, list(form.names)) if form.kind == "frame" else values[0]
        cells = [columns.to_objects(part) for part in parts]
        array = np.stack(cells, axis=1) if form.kind == "table" else cells[0]
        if form.library == "list":
            return array.tolist()
        is_text = all(columns.is_text(kind.arrow) and not kind.missing for _, kind in parts)
        return array.astype(str) if form.dtype == "U" and is_text else array

    def _make_index(self) -> Any:
        import pandas

        form, index = self.form, pandas.RangeIndex(self.size)
        if INDEX in form.types:
            labels = columns.to_pandas(self.column(INDEX))
            if len(form.index_names) > 1 and self.size:
                index = pandas.MultiIndex.from_tuples(labels, names=form.index_names)
            elif (
                own := pandas.Index(labels, name=form.index_names[0])
            ).is_unique or not form.is_renumbered:
                index = own
        return index

    def _pandas(self, parts: list[Column]) -> Any:
        import pandas

        form, index = self.form, self._make_index()
        arrays = list(map(columns.to_pandas, parts))
        if form.kind == "items":
            return pandas.Series(arrays[0], index, arrays[0].dtype, form.names[0])
        frame = pandas.DataFrame(dict(enumerate(arrays)), index)
        frame.columns = pandas.Index(list(form.names))
        return frame


def encode(X: Any, metadata: Mapping[str, Array] | None = None, y: Any = None) -> Raw:
    """The first rows, whose form later ones must fit."""
    form, named = _parsed(X, None, metadata)
    if form.has_columns:
        named = {field: promotion.first(column) for field, column in named.items()}
    if libraries.is_pandas_series(y) or libraries.is_polars_series(y):
        form = form._replace(target=(type(y).__module__.partition(".")[0], y.name))
    elif libraries.is_pandas_dataframe(y) or libraries.is_polars_dataframe(y):
        form = form._replace(target=(type(y).__module__.partition(".")[0], list(y.columns)))
    return Raw.of(form, named)


def joining(held: Form, X: Any, metadata: Mapping[str, Array], first_step: Any) -> Raw:
    """More rows in the held form, widened where it must be. An unread column may hold anything."""
    if sorted(metadata) != held.metadata:
        raise ValueError(
            f"The rows held have the metadata {held.metadata} for the transformers, and these have "
            f"{sorted(metadata)}. Every call must give the same, since a refit needs them all."
        )
    form, named = _parsed(X, held, metadata)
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
        column = promotion.joining(kind, given)
        if column is None and (not field.isdigit() or is_unread(int(field), first_step)):
            column = promotion.mixed(kind, given)
        if column is None:
            name = held.names[int(field)] if held.names else int(field)
            raise ValueError(mismatch(name, given, kind))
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


def mismatch(name: Any, given: Column, held: ColumnType) -> str:
    return (
        f"Column {name!r} is {_described(given.type)} here, but {_described(held)} in the rows "
        f"held.{_example(given)} Read every batch with the same column types."
    )


def sought(held: Form, X: Any) -> tuple[Raw, Array]:
    """Rows to look for, in the held types, and which of them those types could hold."""
    form, named = _parsed(X, held, None)
    if not held.has_columns:
        raw = Raw.of(form, named)
        if form.dtype == held.dtype:
            return raw, np.ones(raw.size, bool)
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = raw.native().astype(held.dtype)
        return Raw.of(*_numbers(narrow)), _equal_rows(raw.native(), narrow.astype(form.dtype))
    pairs = {
        field: promotion.sought(named[field], held.types[field].arrow) for field in held.fields
    }
    cast = {field: Column(values, held.types[field]) for field, (values, _) in pairs.items()}
    return Raw.of(held, cast), np.all([valid for _, valid in pairs.values()], axis=0)


def converted(raw: Raw, to: Form) -> Raw:
    """Held rows in a form that ``joining`` has widened theirs to."""
    named = {field: raw.column(field) for field in raw.form.types}
    if not to.has_columns:
        named |= _numbers(raw.native().astype(to.dtype))[1]
    values = [promotion.converted(named[field], kind) for field, kind in to.types.items()]
    return Raw(to, pa.table(values, list(to.types)))


def _equal_rows(left: Any, right: Any) -> Array:
    if sparse.issparse(left):
        return (left != right).sum(axis=1) == 0
    same = (left == right) | ((left != left) & (right != right))
    return same.reshape(len(same), -1).all(axis=1)


def _described(kind: ColumnType) -> str:
    return "text" if columns.is_text(kind.arrow) else f"{kind.name} ({kind.arrow})"


def _example(column: Column) -> str:
    """One cell that is not a number is enough to make a CSV reader take the column for text."""
    for cell in column.cells() if columns.is_text(column.type.arrow) else ():
        try:
            float(cell or 0)
        except ValueError:
            return f" It has the value {cell[:80]!r}."
    return ""


def _parsed(
    X: Any, held: Form | None, metadata: Mapping[str, Array] | None
) -> tuple[Form, dict[str, Column]]:
    """The columns of ``X`` in their own types, and in the order of those held."""
    X = local(X)
    form, named = labelled(X) or _unlabelled(list(X) if isinstance(X, Iterator) else X, held)
    if held is not None:
        if form.kind == held.kind == "frame" and form.names != held.names:
            named |= _reordered(form.names, held.names, named)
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


def _reordered(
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


def _numbered(parts: Sequence[Column]) -> dict[str, Column]:
    return {str(position): part for position, part in enumerate(parts)}


def labelled(X: Any) -> tuple[Form, dict[str, Column]] | None:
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
    return form, _numbered(parts) | index


def _unlabelled(X: Any, held: Form | None) -> tuple[Form, dict[str, Column]]:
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
        return _numbers(X)
    if X.ndim > 2:
        raise ValueError(f"Rows of shape {X.shape[1:]} must hold numbers, got {X.dtype}.")
    parts = [columns.from_cells(one.tolist()) for one in (X.T if X.ndim == 2 else [X])]
    kind: Kind = "table" if X.ndim == 2 else "items"
    library = "list" if is_list and kind == "items" else "numpy"
    dtype = "U" if X.dtype.kind == "U" else "O"
    return Form(kind, library, {}, shape=X.shape[1:], dtype=dtype), _numbered(parts)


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


def _numbers(X: Any) -> tuple[Form, dict[str, Column]]:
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
    return form, _numbered([Column(one, ColumnType(one.type, "arrow", "")) for one in lists])
