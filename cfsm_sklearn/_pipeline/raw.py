"""Raw rows as hashable built-in values, and back into what the transformers were given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from cfsm_sklearn._data.inputs import local
from cfsm_sklearn._pipeline import frames
from cfsm_sklearn._pipeline.values import frozen, thawed
from cfsm_sklearn._typing import Array, Plain


def encode(X: Any, known: Plain | None) -> tuple[Array, Plain]:
    """One object a row, and the form of ``X``: that of ``known``, widened if it must be."""
    X = local(X)
    form = _form(X)
    rows: list[Any]
    if form["kind"] in ("pandas", "polars"):
        columns = frames.columns_of(X)
        rows = list(zip(*(frozen(column.to_list()) for column in columns), strict=True))
    elif form["kind"] == "sparse":
        rows = _sparse_rows(X)
    elif form["kind"] == "images":
        rows = [_packed(row) for row in np.asarray(X)]
    elif form["kind"] == "table":
        rows = [tuple(frozen(row)) for row in np.asarray(X, object).tolist()]
    else:
        rows = frozen(X.tolist() if isinstance(X, np.ndarray) else list(X))
    return np.fromiter(rows, object, len(rows)), form if known is None else _merged(known, form)


def decode(rows: Any, form: Plain) -> Any:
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
        items = thawed(rows)
        if form.get("series"):
            return frames.series(form["name"], items, form["series"])
        return items if form["dtype"] == "O" else np.array(items, form["dtype"])
    columns = [thawed(column) for column in zip(*rows, strict=True)]
    if kind == "table":
        return np.array(columns, form["dtype"]).T.copy()
    described = zip(form["columns"], columns, form["types"], strict=True)
    return frames.frame([frames.series(*one) for one in described])


def as_held(X: Any, form: Plain) -> Any:
    """A frame's column that has only gaps gets the held type, since its own is a guess."""
    if "types" not in form or not hasattr(X, "columns") or list(X.columns) != form["columns"]:
        return X
    for place, (column, held) in enumerate(zip(frames.columns_of(X), form["types"], strict=True)):
        if frames.is_blank(column) and hasattr(X, "iloc") == (form["kind"] == "pandas"):
            X = frames.retyped(X, place, held)
    return X


def without_categories(form: Plain) -> Plain:
    """Those that a pandas column declared may have come from its rows."""
    if "types" not in form:
        return {}
    plain = {"dtype": "object", "blank": False}
    return {**form, "types": [plain if "categories" in one else one for one in form["types"]]}


def _form(X: Any) -> Plain:
    if hasattr(X, "columns"):
        kind = "pandas" if hasattr(X, "iloc") else "polars"
        types = [frames.type_of(column) for column in frames.columns_of(X)]
        return {"kind": kind, "columns": list(X.columns), "types": types}
    if hasattr(X, "to_frame") and hasattr(X, "name"):
        series = {"name": X.name, "series": frames.type_of(X)}
        return {"kind": "items", "shape": (), "dtype": "O", **series}
    if sparse.issparse(X):
        return {"kind": "sparse", "shape": X.shape[1:], "dtype": X.dtype.str}
    if isinstance(X, str | bytes | Mapping) or not hasattr(X, "__len__"):
        raise ValueError(f"X must be a frame, an array or a list of rows, got {type(X).__name__}.")
    if isinstance(X, list | tuple) and X and isinstance(X[0], list | tuple) and _is_ragged(X):
        return {"kind": "items", "shape": (), "dtype": "O"}
    array = np.asarray(
        X, object if isinstance(X, list | tuple) and X and isinstance(X[0], str) else None
    )
    numeric = array.dtype.kind in "biufmM"
    kind = "items" if array.ndim == 1 else "table" if array.ndim == 2 else "images"
    if kind == "images" and not numeric:
        raise ValueError(f"Rows of shape {array.shape[1:]} must hold numbers, got {array.dtype}.")
    return {"kind": kind, "shape": array.shape[1:], "dtype": array.dtype.str if numeric else "O"}


def _is_ragged(rows: Any) -> bool:
    return len(set(map(len, rows))) > 1


def _merged(known: Plain, form: Plain) -> Plain:
    for key in ("kind", "columns", "shape"):
        if form.get(key) != known.get(key):
            if key == "columns" and set(form[key]) == set(known[key]):
                raise ValueError(
                    f"X must have its columns in the order of those held: {known[key]}."
                )
            raise ValueError(
                f"X must have the form of the rows held, whose {key} is {known.get(key)!r}. "
                f"Got {form.get(key)!r}."
            )
    if "types" in form:
        columns = zip(known["columns"], known["types"], form["types"], strict=True)
        return {**known, "types": [frames.merged(*column) for column in columns]}
    dtype = np.promote_types(known["dtype"], form["dtype"])
    return {**known, "dtype": "O" if dtype.kind == "O" else dtype.str}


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
