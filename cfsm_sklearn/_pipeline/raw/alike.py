"""Read a pandas frame whose columns have just the types that are held, as most batches' have."""

from __future__ import annotations

from typing import Any

import narwhals.dependencies as libraries
import numpy as np
import pyarrow as pa

from cfsm_sklearn._pipeline.raw import columns, promotion
from cfsm_sklearn._pipeline.raw.form import Form, Raw

_WHOLE = np.dtype(np.int64)


def read_alike(held: Form, X: Any) -> Raw | None:
    """Give None unless the held form takes ``X`` as it is."""
    if held.library != "pandas" or not libraries.is_pandas_dataframe(X):
        return None
    if tuple(X.columns.tolist()) != held.names or len(held.types) != len(held.names) + 1:
        return None
    labels = X.index
    if labels.dtype != _WHOLE or (labels.name,) != held.index_names:
        return None
    numbers = labels.to_numpy()
    is_default = labels.name is None and (numbers == np.arange(len(numbers))).all()
    if not (held.is_renumbered if is_default else held.has_labels):
        return None
    arrays: list[pa.Array] = []
    # pandas takes several times as long to make each column a Series.
    for kind, values in zip(held.types.values(), [*X._iter_column_arrays(), numbers], strict=True):
        dtype = values.dtype
        if kind.blank:
            return None
        if kind.container == "numpy" and type(values) is np.ndarray and dtype.kind in "biuf":
            array = pa.array(values) if dtype.isnative else None
        elif kind.container == "string" and dtype.name == kind.name:
            array = pa.array(values, columns.TEXT)
        elif len(arrays) < len(held.names):
            column = promotion.conform(kind, columns.from_pandas(X.iloc[:, len(arrays)]))
            array = column.values if column and column.type is kind else None
        else:
            return None
        if array is None or array.type != kind.arrow:
            return None
        arrays.append(array)
    return Raw(held, pa.Table.from_arrays(arrays, list(held.types)))
