"""What passes from one follower to the next during a call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.utils import _safe_indexing, check_array

from cfsm_sklearn._estimators.last_step import ColumnMap
from cfsm_sklearn._pipeline.raw import columns, form
from cfsm_sklearn._pipeline.raw.columns import Column
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._typing import Array, Plain, Table

#: Raw rows that are still in Arrow, or whatever a transformer gave.
Data: TypeAlias = Any
Value = TypeVar("Value")
#: Up to this many rows, writing the features again costs little, so every statistic is exact.
EXACT_ROWS = 2000
#: And so it is with less slack than this, which the rounding itself would use up.
MIN_SLACK = 0.015


class Lazy(Generic[Value]):
    """A value that is computed when it is first asked for."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._made: list[Value] = []

    def __call__(self) -> Value:
        if not self._made:
            self._made.append(self._make())
        return self._made[0]


class Flow(NamedTuple):
    """One step's input."""

    #: None where there are no such rows.
    added: Lazy[Data] | None
    removed: Lazy[Data] | None
    #: All the rows held after the call: those that stay, and then those added.
    held: Lazy[Data]
    #: Set if the rows that stay have new values here. Then ``removed`` has no meaning.
    remap: ColumnMap | None = None
    #: Whether ``held`` runs a transformer whose cost is unknown, such as a text encoder.
    is_costly: bool = False

    @property
    def is_still(self) -> bool:
        """Whether the rows are only being transformed, and none has changed."""
        return self.added is None and self.removed is None

    def through(self, transform: Callable[[Data], Data], remap: ColumnMap | None = None) -> Flow:
        def mapped(data: Lazy[Data]) -> Lazy[Data]:
            return Lazy(lambda: transform(data()))

        added, removed = (data and mapped(data) for data in (self.added, self.removed))
        return Flow(added, removed, mapped(self.held), remap, self.is_costly)

    def signed(self) -> Iterator[tuple[Data, int]]:
        """The changed rows, with the sign that they take in a sum over the rows held."""
        for data, sign in ((self.added, 1), (self.removed, -1)):
            if data is not None:
                yield data(), sign


@dataclass(frozen=True)
class Call:
    """What every follower may need to know of a call."""

    n_held: int
    n_added: int
    #: For each row that was held before the call, whether it stays.
    stays: Lazy[Array]
    #: The targets of all the rows held after it.
    y: Lazy[Array]
    #: By what share a feature's penalty may be off, through its scale.
    slack: float = 0.0
    #: Whether the schedule asks for the transformers that cannot be followed to be fitted again.
    is_due: bool = False
    #: Receives each of those that is.
    refitted: list[Any] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: Receives the share that each scaler has used.
    lags: list[float] = field(default_factory=list)

    @property
    def may_round(self) -> bool:
        return self.slack >= MIN_SLACK


class Follower(Protocol):
    @property
    def step(self) -> Any:
        """The fitted transformer. It is never changed, so another thread may predict with it."""

    def follow(self, flow: Flow, call: Call, previous: Lazy[Table] | None) -> tuple[Follower, Flow]:
        """This follower after the call, and its output.

        ``previous`` is its output before the call for the rows that stay, if that is still at hand.
        """

    def summaries(self) -> list[Plain | None]:
        """What is to be saved, for each transformer in order. None is counted again when needed."""


def native(data: Data) -> Any:
    """As scikit-learn would have passed it on."""
    return data.native() if isinstance(data, Raw) else data


def columns_of(data: Data) -> list[Column]:
    if isinstance(data, Raw) and data.form.has_columns and data.form.library != "list":
        return data.columns()
    data = native(data)
    if isinstance(data, list) and all(isinstance(row, list | tuple) for row in data):
        data = np.array(data, object)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biuf" and data.ndim == 2:
        return [columns.from_numpy(column) for column in data.T]
    return form.encode(data).columns() if not sparse.issparse(data) else []


def plain_numbers(data: Data) -> Array | None:
    """Raw columns of numbers as the float array that scikit-learn makes of them, else None."""
    if not (isinstance(data, Raw) and data.form.kind in ("frame", "table")):
        return None
    parts = data.columns()
    if not all(_is_plain_number(part) for part in parts):
        return None
    arrays = [part.values.to_numpy() for part in parts]
    is_single = np.result_type(*arrays) == np.float32 and data.form.kind == "frame"
    return np.array(arrays, np.float32 if is_single else np.float64).T


def _is_plain_number(column: Column) -> bool:
    has_nulls = column.values.null_count and str(column.type.arrow) == "bool"
    return columns.is_number(column.type.arrow) and not has_nulls


def numbers(data: Data) -> Table:
    """A float array or CSR matrix, which may have NaN and may be the input itself."""
    X = plain_numbers(data)
    X = native(data) if X is None else X
    is_ready = isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype in (np.float64, np.float32)
    if is_ready and not np.isinf(X).any():
        return X
    dtype = [np.float64, np.float32]
    return check_array(X, "csr", dtype=dtype, ensure_all_finite="allow-nan", input_name="X")


def rows_of(data: Data, positions: Array) -> Data:
    if isinstance(data, Raw):
        return data.take(positions)
    return _safe_indexing(data.tocsr() if sparse.issparse(data) else data, positions)


def joined(first: Table, second: Lazy[Data] | None) -> Table:
    """Features of the rows that stay, and then of those added, in the form of the latter."""
    if second is None:
        return first
    added = native(second())
    if sparse.issparse(added):
        return sparse.vstack([sparse.csr_array(first), sparse.csr_array(added)], "csr")
    return np.vstack([dense(first), np.asarray(added, np.result_type(first.dtype, np.float32))])


def dense(X: Any) -> Any:
    return X.toarray() if sparse.issparse(X) else X


def gives_frames(step: Any) -> bool:
    """Whether ``set_output`` is in force, so that only the step itself can make its output."""
    own = getattr(step, "_sklearn_output_config", {}).get("transform")
    return (own or get_config()["transform_output"]) != "default"


def same_columns(width: int) -> ColumnMap:
    return ColumnMap.of(np.arange(width))


def by_name(old: Sequence[Any] | Array, new: Sequence[Any] | Array) -> ColumnMap:
    place = {name: position for position, name in enumerate(old)}
    return ColumnMap.of(np.array([place.get(name, -1) for name in new], np.intp))
