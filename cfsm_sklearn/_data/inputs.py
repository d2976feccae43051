"""Validate features, weights and ids, and put them in the form that the store holds."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sized
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from cfsm_sklearn._data.blocks import is_lazy
from cfsm_sklearn._typing import Array, Table

_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
_CSR = (sparse.csr_array, sparse.csr_matrix)
_FRAMES = ("pandas", "polars", "pyarrow")
#: Squares of larger values, summed and multiplied by each other, would overflow float64.
MAX_MAGNITUDE = 1e60
#: The most rows times targets or labels in one ``y``.
MAX_CELLS = 250_000_000


class Features(NamedTuple):
    """What the first rows fixed about ``X``."""

    width: int
    names: Array | None
    #: Names for the columns that a pipeline supplies, which ``X`` is never checked against.
    labels: Array | None = None
    #: The library whose frame had the ``names``, to give rows back in.
    library: Literal["pandas", "polars", "pyarrow"] | None = None
    #: The unit of each column of times, which became numbers in that unit.
    time_units: tuple[str, ...] = ()


def check_table(
    X: Any, known: Features | None, owner: str, dtype: Any = _FLOATS
) -> tuple[Table, Features]:
    """``X`` as a C-ordered array or a canonical CSR array. It may share memory with ``X``."""
    if dtype is _FLOATS and type(X) in _CSR and X.dtype.kind in "iu":  # such as word counts
        X = copy.copy(X)
        X.data = X.data.astype(np.float64)
    if _is_ready(X, known):
        known = known or Features(X.shape[1], None)
    else:
        X, known = _validate(X, known, owner, dtype)
    if isinstance(X, np.ndarray):
        return np.ascontiguousarray(X), known
    if not _is_canonical(X):
        X = sparse.csr_array((X.data, X.indices, X.indptr), shape=X.shape, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
    return X if type(X) is sparse.csr_array else sparse.csr_array(X), known


def _is_canonical(X: Any) -> bool:
    """SciPy caches its own answer, which goes stale if the indices are changed."""
    if len(X.indices) != X.indptr[-1]:
        return False
    rising = np.ones(len(X.indices) + 1, bool)
    np.greater(X.indices[1:], X.indices[:-1], out=rising[1:-1])
    rising[X.indptr] = True
    return bool(rising.all() and X.data.all())


def _is_ready(X: Any, known: Features | None) -> bool:
    """Whether scikit-learn's validation, which costs as much as a small call, has nothing to do."""
    if type(X) not in (np.ndarray, *_CSR) or X.dtype not in _FLOATS:
        return False
    if (
        X.ndim != 2
        or 0 in X.shape
        or (known and (known.width != X.shape[1] or known.names is not None))
    ):
        return False
    return is_moderate(X if isinstance(X, np.ndarray) else X.data)


def _validate(X: Any, known: Features | None, owner: str, dtype: Any) -> tuple[Table, Features]:
    # scikit-learn records what it sees on the estimator, so it gets a stand-in of the same name.
    witness, library = _witness(owner), type(X).__module__.partition(".")[0]
    if known is not None:
        witness.n_features_in_ = known.width
        if known.names is not None:
            witness.feature_names_in_ = known.names
    units = _time_units(X)
    if known is not None and known.time_units and units not in ((), known.time_units):
        raise ValueError(
            f"X has times in the units {list(units)}, and {owner} has learnt them as numbers of "
            f"{list(known.time_units)}. Convert them, as with X.astype('datetime64[us]')."
        )
    try:
        X = validate_data(witness, X, reset=known is None, accept_sparse="csr", dtype=dtype)
    except ValueError as error:
        if "convert string" in str(error):
            error.add_note("For strings, put an encoder in front with make_incremental_pipeline.")
        raise
    names = getattr(witness, "feature_names_in_", None)
    frames: Any = library if names is not None and library in _FRAMES else None
    return X, known or Features(X.shape[1], names, library=frames, time_units=units)


def _time_units(X: Any) -> tuple[str, ...]:
    units: list[Any] = []
    for dtype in getattr(X, "dtypes", ()) if hasattr(X, "columns") else [getattr(X, "dtype", None)]:
        if isinstance(dtype, np.dtype):
            units.append(dtype.kind in "mM" and np.datetime_data(dtype)[0])
        else:
            units.append(getattr(dtype, "unit", None) or getattr(dtype, "time_unit", None))
    return tuple(filter(None, units))


_WITNESSES: dict[str, type] = {}


def _witness(name: str) -> Any:
    if name not in _WITNESSES:
        _WITNESSES[name] = type(name, (BaseEstimator,), {})
    return _WITNESSES[name]()


def local(values: Any) -> Any:
    """A torch tensor as an array, from any device, and a Dask collection computed."""
    if is_lazy(values):
        return values.compute()
    if not hasattr(type(values), "detach"):
        return values
    from cfsm_sklearn._tensors import to_numpy

    return to_numpy(values)


def is_moderate(floats: Array) -> bool:
    """True only if all are finite and within ``MAX_MAGNITUDE``. It takes one pass, in BLAS."""
    flat = floats.ravel("K")
    return float(np.vdot(flat, flat)) < MAX_MAGNITUDE**2


def is_plain(values: Any) -> bool:
    """Whether it is an array of float64 in which there is no value to refuse."""
    is_array = type(values) is np.ndarray and values.dtype == np.float64
    return is_array and values.size > 0 and is_moderate(values)


def check_magnitude(values: Table, name: str) -> None:
    data = values if isinstance(values, np.ndarray) else values.data
    if data.dtype != np.float64 or is_moderate(data):
        return
    if max(data.max(), -data.min()) > MAX_MAGNITUDE:
        raise ValueError(f"{name} has values beyond {MAX_MAGNITUDE:g}, too large to train on.")


def has_no_rows(X: Any) -> bool:
    if is_lazy(X):  # finding out would compute it
        return False
    shape = getattr(X, "shape", None)
    if shape is None and isinstance(X, Mapping):
        return all(map(has_no_rows, X.values()))
    return shape[:1] == (0,) if shape is not None else isinstance(X, list | tuple) and not X


def check_cells(values: Any, name: str) -> None:
    """Refuse a matrix that is too large by its shape alone, before anything copies it."""
    shape = getattr(values, "shape", None)
    if shape is None and isinstance(values, Sized):
        first = values[0] if isinstance(values, list | tuple) and values else None
        shape = len(values), *np.asarray(first, object).shape
    if shape and not is_lazy(values) and math.prod(shape) > MAX_CELLS:
        raise ValueError(
            f"{name} has the shape {tuple(shape)}, and the limit is {MAX_CELLS:,} values in one "
            "call. Does it have one line for each row, and one column for each target?"
        )


def check_length(values: Array, n_rows: int, name: str) -> None:
    if len(values) != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows} rows, "
            f"and {name} has {len(values)}."
        )


def check_weights(sample_weight: Any, n_rows: int) -> Array:
    if sample_weight is None:
        return np.ones(n_rows)
    sample_weight = local(sample_weight)
    if is_plain(sample_weight) and sample_weight.shape == (n_rows,) and sample_weight.min() >= 0:
        return np.ascontiguousarray(sample_weight)
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weight: Array = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, order="C", input_name="sample_weight"
    )
    if weight.ndim != 1:
        raise ValueError(f"sample_weight must have one dimension, got shape {weight.shape}.")
    check_length(weight, n_rows, "sample_weight")
    if (weight < 0).any():
        row = int(np.argmax(weight < 0))
        raise ValueError(f"Negative values in sample_weight: row {row} has {weight[row]}.")
    check_magnitude(weight, "sample_weight")
    return weight
