"""Raw rows as hashable built-in values, and back into what the transformers were given."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from cfsm_sklearn._estimators.inputs import untensored
from cfsm_sklearn._typing import Array, Plain

# A value that is not a scalar becomes a tuple that starts with its kind. So do NaN and its like,
# which would not equal themselves.
_NAN, _NA, _NAT = ("nan",), ("NA",), ("NaT",)
_SCALARS = (str, int, bool, type(None))


def encode(X: Any, known: Plain | None) -> tuple[Array, Plain]:
    """One object a row, and the form of ``X``: that of ``known``, widened if it must be."""
    X = untensored(X)
    form = _form(X)
    rows: list[Any]
    if form["kind"] in ("pandas", "polars"):
        columns = [X.iloc[:, j] for j in range(X.shape[1])] if form["kind"] == "pandas" else X
        rows = list(zip(*(_frozen_all(column.to_list()) for column in columns), strict=True))
    elif form["kind"] == "sparse":
        rows = _sparse_rows(X)
    elif form["kind"] == "images":
        rows = [_packed(row) for row in np.asarray(X)]
    elif form["kind"] == "table":
        rows = [tuple(_frozen_all(row)) for row in np.asarray(X, object).tolist()]
    else:
        rows = _frozen_all(X.tolist() if isinstance(X, np.ndarray) else list(X))
    return np.fromiter(rows, object, len(rows)), form if known is None else _merged(known, form)


def decode(rows: Array, form: Plain) -> Any:
    kind = form["kind"]
    if kind == "sparse":
        indices, data = (
            [np.frombuffer(row[i], t) for row in rows] for i, t in enumerate(("i8", "f8"))
        )
        indptr = np.cumsum([0, *map(len, indices)])
        parts = (np.concatenate(data).astype(form["dtype"]), np.concatenate(indices), indptr)
        return sparse.csr_matrix(parts, shape=(len(rows), *form["shape"]))
    if kind == "images":
        images = [np.frombuffer(row[1:], np.uint8 if row[:1] == b"B" else float) for row in rows]
        return np.array(images, form["dtype"]).reshape(len(rows), *form["shape"])
    if kind == "items":
        items = _thawed_all(rows)
        return items if form["dtype"] == "O" else np.array(items, form["dtype"])
    columns = [_thawed_all(column) for column in zip(*rows, strict=True)]
    if kind == "table":
        return np.array(columns, form["dtype"]).T.copy()
    described = zip(form["columns"], columns, form["dtypes"], strict=True)
    if kind == "polars":
        import polars

        return polars.DataFrame(
            [
                polars.Series(name, values, getattr(polars, dtype, None), strict=False)
                for name, values, dtype in described
            ]
        )
    import pandas

    series = [
        pandas.Series(values, name=name, dtype=dtype or None) for name, values, dtype in described
    ]
    return pandas.concat(series, axis=1)


def _form(X: Any) -> Plain:
    if hasattr(X, "columns"):
        kind = "pandas" if hasattr(X, "iloc") else "polars"
        return {"kind": kind, "columns": list(X.columns), "dtypes": [str(t) for t in X.dtypes]}
    if sparse.issparse(X):
        return {"kind": "sparse", "shape": X.shape[1:], "dtype": X.dtype.str}
    if isinstance(X, str | bytes | Mapping) or not hasattr(X, "__len__"):
        raise ValueError(f"X must be a frame, an array or a list of rows, got {type(X).__name__}.")
    if isinstance(X, list | tuple) and X and isinstance(X[0], list | tuple) and _is_ragged(X):
        return {"kind": "items", "shape": (), "dtype": "O"}
    array = np.asarray(
        X, object if isinstance(X, list | tuple) and X and isinstance(X[0], str) else None
    )
    numeric = array.dtype.kind in "biuf"
    kind = "items" if array.ndim == 1 else "table" if array.ndim == 2 else "images"
    if kind == "images" and not numeric:
        raise ValueError(f"Rows of shape {array.shape[1:]} must hold numbers, got {array.dtype}.")
    return {"kind": kind, "shape": array.shape[1:], "dtype": array.dtype.str if numeric else "O"}


def _is_ragged(rows: Any) -> bool:
    return len(set(map(len, rows))) > 1


def _merged(known: Plain, form: Plain) -> Plain:
    for key in ("kind", "columns", "shape"):
        if form.get(key) != known.get(key):
            raise ValueError(
                f"X must have the form of the rows held, whose {key} is {known.get(key)!r}. "
                f"Got {form.get(key)!r}."
            )
    if "dtype" in form:
        return {
            **known,
            "dtype": np.promote_types(known["dtype"], form["dtype"]).str.replace("|O", "O"),
        }
    # Where a column's type has varied, as when integers gain a gap, its values decide.
    pairs = zip(known["dtypes"], form["dtypes"], strict=True)
    return {
        **known,
        "dtypes": [old if old in (new, "category", "object") else "" for old, new in pairs],
    }


def _sparse_rows(X: Any) -> list[Any]:
    X = sparse.csr_array(X, dtype=np.float64, copy=True)
    X.sum_duplicates()
    X.eliminate_zeros()
    indices, data = (np.split(part, X.indptr[1:-1]) for part in (X.indices.astype("i8"), X.data))
    return [(i.tobytes(), d.tobytes()) for i, d in zip(indices, data, strict=True)][: X.shape[0]]


def _packed(row: Array) -> bytes:
    """The same bytes for the same numbers, and one a number where that is enough."""
    with np.errstate(invalid="ignore"):
        small = row.astype(np.uint8)
    return (
        b"B" + small.tobytes()
        if (small == row).all()
        else b"d" + (row.astype(float) + 0.0).tobytes()
    )


def _frozen_all(values: list[Any]) -> list[Any]:
    return [value if type(value) in _SCALARS else _frozen(value) for value in values]


def _frozen(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        return value + 0.0 if value == value else _NAN
    if isinstance(value, Mapping):
        return ("dict", *((key, _frozen(value[key])) for key in sorted(value, key=repr)))
    if isinstance(value, list | tuple):
        return ("list", *map(_frozen, value))
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return _NA if value is pandas.NA else _NAT
    try:
        hash(value)
    except TypeError as error:
        raise ValueError(
            f"X holds a {type(value).__name__}, which rows cannot be found by."
        ) from error
    return value


def _thawed_all(values: Any) -> list[Any]:
    return [_thawed(value) if type(value) is tuple else value for value in values]


def _thawed(value: tuple[Any, ...]) -> Any:
    kind, *items = value
    if kind == "dict":
        return {key: _thawed_all([item])[0] for key, item in items}
    if kind == "list":
        return _thawed_all(items)
    if kind == "nan":
        return np.nan
    import pandas

    return getattr(pandas, kind)
