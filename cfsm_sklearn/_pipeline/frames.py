"""The column types of pandas and Polars frames, as plain data that follows a stream of batches."""

from __future__ import annotations

import io
from typing import Any

from cfsm_sklearn._pipeline.values import frozen, thawed
from cfsm_sklearn._typing import Plain


def columns_of(X: Any) -> list[Any]:
    return [X.iloc[:, j] for j in range(X.shape[1])] if hasattr(X, "iloc") else X.get_columns()


def is_blank(column: Any) -> bool:
    return bool(column.count() == 0)


def retyped(X: Any, place: int, described: Plain) -> Any:
    """With a blank column in this type, if that is one for text."""
    old = columns_of(X)[place]
    if described.get("dtype") == "bool" or _is_numeric(series(old.name, [], described)):
        return X
    new = series(old.name, old.to_list(), described)
    if not hasattr(X, "iloc"):
        return X.with_columns(new)
    X = X.copy()
    X.isetitem(place, new.set_axis(X.index))
    return X


def type_of(column: Any) -> Plain:
    """``blank`` says that the column had only gaps, so that its type was a guess."""
    if not hasattr(column, "iloc"):
        schema = column.clear().to_frame("values").write_ipc(None).getvalue()
        return {"schema": schema, "blank": is_blank(column)}
    described = {"dtype": str(column.dtype), "blank": is_blank(column)}
    if described["dtype"] == "category":
        described["categories"] = frozen(column.cat.categories.tolist())
        described["ordered"] = bool(column.cat.ordered)
    return described


def merged(name: Any, old: Plain, new: Plain) -> Plain:
    """A type for the values of both. Numbers and text don't mix, unless one side had only gaps."""
    if old == new:
        return old
    if old["blank"]:
        old, new = new, old
    parts = [series(name, [], one) for one in (old, new)]
    if not new["blank"] and len(set(map(_is_numeric, parts))) > 1 and "categories" not in old:
        raise ValueError(
            f"Column {name!r} is {parts[1].dtype} here, but {parts[0].dtype} in the rows held."
        )
    if "schema" in old:
        import polars

        frames = [part.to_frame("values") for part in parts[: 2 - new["blank"]]]
        return {
            **type_of(polars.concat(frames, how="vertical_relaxed")["values"]),
            "blank": old["blank"],
        }
    import pandas

    if "categories" in old:
        return old
    if new["blank"]:  # reindexing makes room for a gap
        return {**type_of(parts[0].reindex([0])), "blank": old["blank"]}
    if pandas.api.types.is_string_dtype(parts[0].dtype):
        return old
    return {**type_of(pandas.concat(parts)), "blank": False}


def series(name: Any, values: list[Any], described: Plain) -> Any:
    if "schema" in described:
        import polars

        dtype = polars.read_ipc(io.BytesIO(described["schema"])).dtypes[0]
        return polars.Series(name, values, dtype)
    import pandas

    dtype = described["dtype"]
    if "categories" in described:
        known = thawed(described["categories"])
        later = pandas.Series(values, dtype=object).dropna().unique()
        dtype = pandas.CategoricalDtype(list(dict.fromkeys([*known, *later])), described["ordered"])
    elif dtype != "object":  # each batch may have had its own kind of gap
        values = [None if value is pandas.NA or value != value else value for value in values]
    return pandas.Series(values, name=name, dtype=dtype)


def frame(columns: list[Any]) -> Any:
    if hasattr(columns[0], "iloc"):
        import pandas

        return pandas.concat(columns, axis=1)
    import polars

    return polars.DataFrame(columns)


def _is_numeric(column: Any) -> bool:
    if hasattr(column, "iloc"):
        return getattr(column.dtype, "kind", "O") in "iuf"
    return bool(column.dtype.is_numeric())
