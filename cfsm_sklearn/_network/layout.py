"""Validate what a module is given: arrays, images, tensors, strings, or dicts of arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.datasets import unpack_dataset
from cfsm_sklearn._data.inputs import Features, check_table, has_no_rows
from cfsm_sklearn._network.records import Records
from cfsm_sklearn._typing import Array, Table


class Layout(NamedTuple):
    """What the first rows fixed about ``X``."""

    kind: str
    features: Features | None = None
    #: That of an image, or of the module's input where ``inputs`` is set.
    shape: tuple[int, ...] = ()
    #: "integers" or "floats", or for images "bytes", which are scaled to [0, 1] for the module.
    pixels: str = ""
    records: Records | None = None
    #: For a module of fixed width whose columns have changed, the input that each column goes to.
    inputs: Array | None = None

    def place_columns(self, x: Table) -> Table:
        """Return a table as the module takes it, with 0 at the inputs that are free."""
        if self.inputs is None:
            return x
        if isinstance(x, np.ndarray):
            placed = np.zeros((len(x), *self.shape), x.dtype)
            placed[:, self.inputs] = x
            return placed
        parts = x.data, self.inputs[x.indices].astype(x.indices.dtype), x.indptr
        return sparse.csr_array(parts, shape=(x.shape[0], *self.shape)).sorted_indices()

    def as_given(self, x: Table) -> Any:
        if self.records:
            return self.records.decode(x)
        return x if self.inputs is None else x[:, self.inputs]


def check_rows(
    X: Any, known: Layout | None, owner: str, text_module: Any, predicting: bool
) -> tuple[Table, Layout]:
    """``text_module`` is None, or gives the ``BertClassifier`` that the rows are for."""
    takes_text, X = text_module is not None, unpack_dataset(X)[0]
    if takes_text and has_no_rows(X):
        raise ValueError("X has 0 samples, and at least 1 is required.")
    is_frame = hasattr(X, "columns") and X.shape[1] > 1
    rows = X if is_frame or sparse.issparse(X) else _tensors.as_rows(X)
    if takes_text and isinstance(rows, np.ndarray) and rows.dtype.kind in "iu" and rows.ndim == 2:
        rows = {"input_ids": rows}
    kind = _kind(rows)
    if takes_text and kind not in ("strings", "a dict"):
        raise ValueError("A text module takes a list of strings, token ids or a tokenizer's dict.")
    if known is not None and kind != known.kind:
        if takes_text and predicting:  # it predicts from either form
            return rows, known
        if (known.kind, kind) != ("a table", "images"):  # which scikit-learn has words for
            raise ValueError(f"X is {kind}, but the rows held are {known.kind}.")
        kind = known.kind

    if kind == "strings":
        return rows, Layout(kind)
    if kind == "a dict":
        _check_columns(rows)
        records = known and known.records
        records = records or Records.of(rows, text_module()._pad_id() if takes_text else None)
        columns = records.cast(rows)
        return columns if predicting else records.encode(columns), Layout(kind, records=records)
    if kind == "images":
        return _check_images(rows, known)
    table = X if hasattr(X, "columns") else rows
    for name, kind_of_value in _kinds_of_categories(X).items():
        if kind_of_value not in "biuf":
            raise ValueError(
                f"The categories of the column {name!r} are not numbers. For an embedding, give "
                "each a fixed integer id, as a fitted OrdinalEncoder(dtype=int) does."
            )
    x, features = check_table(table, known and known.features, owner, dtype="numeric")
    if known is not None:
        return known.place_columns(_as_first_given(x, known.pixels)), known
    if x.dtype.kind in "iu" or (hasattr(X, "iloc") and X.ndim == 2 and _has_integer_columns(X)):
        numbers = "integers"
    else:
        numbers = "floats" if x.dtype.kind == "f" else ""
    return _as_first_given(x, numbers), Layout(kind, features, pixels=numbers)


def _kinds_of_categories(X: Any) -> dict[Any, str]:
    columns = X.dtypes.items() if hasattr(X, "iloc") and X.ndim == 2 else ()
    return {k: one.categories.dtype.kind for k, one in columns if hasattr(one, "categories")}


def _has_integer_columns(frame: Any) -> bool:
    """pandas' nullable and categorical integers, which scikit-learn turns into floats."""
    kinds = (getattr(getattr(one, "categories", None), "dtype", one) for one in frame.dtypes)
    return all(getattr(dtype, "kind", "") in ("i", "u") for dtype in kinds)


def _as_first_given(x: Table, numbers: str) -> Table:
    """The same values, as the kind of number that the module has been taking."""
    if numbers == "floats" and x.dtype.kind != "f":
        return x.astype(np.float64)
    if numbers == "integers" and x.dtype.kind not in "iu" and isinstance(x, np.ndarray):
        with np.errstate(invalid="ignore"):
            whole = x.astype(np.int64)
        return whole if (whole == x).all() else x
    return x


def _kind(rows: Any) -> str:
    if type(rows) is dict:
        return "a dict"
    if isinstance(rows, np.ndarray) and rows.ndim == 1 and rows.dtype == object:
        return "strings" if _tensors.is_text(rows[:1]) else "a table"
    return "images" if len(rows.shape) > 2 else "a table"


def _check_images(images: Array, known: Layout | None) -> tuple[Array, Layout]:
    """Any rows with more than one dimension each."""
    images = check_array(images, allow_nd=True, input_name="X")
    if known is None:
        pixels = _tensors.pixel_kind(images)
        return images, Layout("images", Features(images.shape[1], None), images.shape[1:], pixels)
    if images.shape[1:] != known.shape:
        raise ValueError(f"X has rows of shape {images.shape[1:]}, but {known.shape} was expected.")
    return _tensors.match_pixels(images, known.pixels), known


def _check_columns(columns: dict[str, Any]) -> None:
    for name, values in columns.items():
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf" or not values.ndim:
            raise ValueError(f"X[{name!r}] must be an array of numbers, padded to one length.")
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise ValueError(f"X[{name!r}] contains NaN or infinity.")
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise ValueError(f"The arrays in X must have one number of rows, above 0. Got {lengths}.")
