"""Read a step's input, which is raw rows that are still in Arrow or what a transformer gave."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.utils import _safe_indexing, check_array

from cfsm_sklearn._pipeline.raw import columns, reading
from cfsm_sklearn._pipeline.raw.columns import Column
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._typing import Array, Table

Data: TypeAlias = Any
_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))


def to_native(data: Data) -> Any:
    """Copy it into the object that scikit-learn would pass on, which a step may overwrite."""
    if isinstance(data, Raw):
        return data.to_input()
    return data.copy() if hasattr(data, "copy") else data


def split_columns(data: Data) -> list[Column]:
    if isinstance(data, Raw):
        if data.form.has_columns and data.form.library != "list":
            return data.columns()
        data = data.to_input()
    if isinstance(data, list) and all(isinstance(row, list | tuple) for row in data):
        data = np.array(data, object)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf" and data.ndim == 2:
        return [columns.from_numpy(column) for column in data.T]
    return [] if sparse.issparse(data) else reading.encode(data).columns()


def to_matrix(data: Data) -> Any:
    """Turn raw columns of numbers into the array that scikit-learn would. Others stay."""
    if not isinstance(data, Raw):
        return data
    numbers = data.to_numbers()
    return data.to_input() if numbers is None else numbers


def to_numbers(data: Data) -> Table:
    """Give a float array or CSR matrix, which may have NaN and may be the input itself."""
    X = to_matrix(data)
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype in _FLOATS and not np.isinf(X).any():
        return X
    return check_array(X, "csr", dtype=list(_FLOATS), ensure_all_finite="allow-nan", input_name="X")


def take_rows(data: Data, positions: Array) -> Data:
    if isinstance(data, Raw):
        return data.take(positions)
    return _safe_indexing(data.tocsr() if sparse.issparse(data) else data, positions)


def to_dense(X: Any) -> Any:
    return X.toarray() if sparse.issparse(X) else X


def get_sparse_class() -> Any:
    """Get the one that scikit-learn's transformers give."""
    is_array = get_config().get("sparse_interface") == "sparray"
    return sparse.csr_array if is_array else sparse.csr_matrix


def gives_frames(step: Any) -> bool:
    """Whether ``set_output`` is in force, so that only the step itself can make its output."""
    own = getattr(step, "_sklearn_output_config", {}).get("transform")
    return (own or get_config()["transform_output"]) != "default"
