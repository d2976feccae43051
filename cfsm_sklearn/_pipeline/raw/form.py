"""Raw rows as an Arrow table, and the kind of object that they came in and go back to."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import narwhals.dependencies as libraries
import numpy as np
import pyarrow as pa
from scipy import sparse

from cfsm_sklearn._pipeline.raw import columns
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
