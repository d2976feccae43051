"""Read a pipeline that was saved in format 1, whose last step held each raw row as an object.

A value that is not a plain scalar was a tuple that starts with its kind.
"""

from __future__ import annotations

import datetime
import decimal
import io
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from cfsm_sklearn._pipeline.front import Front
from cfsm_sklearn._pipeline.raw.reading import encode
from cfsm_sklearn._pipeline.steps import Steps
from cfsm_sklearn._pipeline.stored import attach
from cfsm_sklearn._rows.base import RAW
from cfsm_sklearn._training.rewriting import get_memory_rows, replace_rows
from cfsm_sklearn._typing import Array, Plain


def from_plain(steps: Steps, old: Plain) -> Plain:
    holder = steps[-1][1] if old["holder"] is None else old["holder"]
    state, is_current = holder._state, bool(old["n_fitted"]) and not old["serving"]
    front = Front((old["serving"] or steps)[:-1], None, is_verified=False, why=old["why"])
    if state.training is None:  # it came from without_data()
        form = encode(_decode(np.empty(0), old["form"])).form if old["form"] else None
        types = form and {key: kind._replace(blank=False) for key, kind in form.types.items()}
        front = replace(front, form=form and form._replace(types=types or {}))
        return attach(steps, holder, front, is_current)
    store = get_memory_rows(state)
    objects = store.select(None, ["raw"])["raw"]
    store = store.with_fields(lambda _: {"raw": None}, [])
    holder._state = replace_rows(state, store)
    if old["form"]["kind"] != "items" and any(row is None for row in objects):
        return attach(steps, holder, front, is_current)  # the last step was trained directly
    raw = encode(_decode(objects, old["form"]))
    holder._state = replace_rows(state, store.with_column(RAW, raw.table))
    front = replace(
        front,
        form=raw.form,
        n_fitted=old["n_fitted"],
        n_added=store.next_serial - old["n_fitted"],
        n_removed=store.next_serial - store.size,
    )
    return attach(steps, holder, front, is_current)


def _decode(rows: Array, form: Plain) -> Any:
    kind = form["kind"]
    if kind == "sparse":
        indices = [np.frombuffer(row[0], "i8") for row in rows]
        data = np.concatenate([np.frombuffer(row[1]) for row in rows]).astype(form["dtype"])
        csr = data, np.concatenate(indices), np.cumsum([0, *map(len, indices)])
        return sparse.csr_matrix(csr, shape=(len(rows), *form["shape"]))
    if kind == "images":
        images = [np.frombuffer(row[1:], np.uint8 if row[:1] == b"B" else float) for row in rows]
        return np.array(images, form["dtype"]).reshape(len(rows), *form["shape"])
    if kind == "items":
        items = _thaw(rows)
        if form.get("series"):
            return _series(form["name"], items, form["series"])
        return items if form["dtype"] == "O" else np.array(items, form["dtype"])
    if kind == "table":
        return np.array(list(map(_thaw, rows)), form["dtype"])
    described = enumerate(zip(form["columns"], form["types"], strict=True))
    parts = [_series(name, _thaw(row[j] for row in rows), one) for j, (name, one) in described]
    if kind == "polars":
        import polars

        return polars.DataFrame(parts)
    import pandas

    return pandas.concat(parts, axis=1)


def _series(name: Any, values: list[Any], described: Plain) -> Any:
    if "schema" in described:
        import polars

        return polars.Series(
            name, values, polars.read_ipc(io.BytesIO(described["schema"])).dtypes[0]
        )
    import pandas

    dtype = described["dtype"]
    if "categories" in described:
        later = pandas.Series(values, dtype=object).dropna().unique()
        categories = list(dict.fromkeys([*_thaw(described["categories"]), *later]))
        dtype = pandas.CategoricalDtype(categories, described["ordered"])
    elif dtype != "object":  # each batch may have had its own kind of missing value
        values = [None if value is pandas.NA or value != value else value for value in values]
    return pandas.Series(values, name=name, dtype=dtype)


def _thaw(values: Iterable[Any]) -> list[Any]:
    return [_value(*value) if type(value) is tuple else value for value in values]


def _value(kind: str, *items: Any) -> Any:
    match kind:
        case "nan":
            return np.nan
        case "dict":
            return {key: _thaw([item])[0] for key, item in items}
        case "list":
            return _thaw(items)
        case "datetime" | "date" | "time":
            return getattr(datetime, kind).fromisoformat(*items)
        case "timedelta":
            return datetime.timedelta(*items)
        case "Decimal":
            return decimal.Decimal(*items)
    import pandas

    return getattr(pandas, kind)(*items) if items else getattr(pandas, kind)
