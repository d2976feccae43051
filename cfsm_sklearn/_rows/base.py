"""What the rest of the package asks of the rows held, wherever they are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar

import numpy as np

from cfsm_sklearn._rows.batch import Batch
from cfsm_sklearn._rows.ids import IdQuery
from cfsm_sklearn._typing import Array, Table

if TYPE_CHECKING:
    from cfsm_sklearn._rows.memory import MemoryRows

Result = TypeVar("Result")
AnyRows = TypeVar("AnyRows", bound="Rows")
#: Some rows by field: those of ``Batch``, and any extras, such as "time" or those that hold ids.
Fields: TypeAlias = dict[str, Table]
NO_SLOTS = np.empty(0, np.intp)
#: The field of a pipeline's raw rows, whose values are an Arrow table.
RAW = "input"
#: The fields of one number a row, which a pass over the "labels" can read.
LABEL_FIELDS = ("y", "weight", "serial", "time", "given_weight")


def fields_of(x: Table, y: Array, weight: Array, extras: Fields | None, serial: int = 0) -> Fields:
    serials = np.arange(serial, serial + len(y))
    return {"x": x, "y": y, "weight": weight, "serial": serials, **(extras or {})}


class Storage(ABC):
    """A place for rows. Users pass one, and never call it."""

    @abstractmethod
    def _hold(self, blocks: Iterable[Fields], next_serial: int) -> Rows:
        """A new store with a copy of these rows."""

    @abstractmethod
    def _holds(self, rows: Rows) -> bool: ...

    def _connect(self) -> Any:
        """The Dask client that has the rows, if one does."""
        return None


class Rows(ABC):
    """The rows held at one moment, oldest first.

    ``add`` and ``without`` return a new snapshot and leave this one valid, so a call that fails has
    nothing to undo. ``erase_dropped``, on the snapshot that is kept, ends all the others and
    *settles* it. Only a settled snapshot can be searched.

    A *rank* is a row's place among the rows held. A *slot* is the store's own name for it, good for
    one snapshot, and a newer row has a higher one. A *serial* names it for as long as it is held.
    """

    size: int
    next_serial: int

    @property
    @abstractmethod
    def is_sparse(self) -> bool: ...

    @property
    @abstractmethod
    def max_take(self) -> int:
        """How many rows this process should have a copy of at once."""

    @abstractmethod
    def block_rows(self, scratch: int = 0) -> int:
        """Rows in a block of a few megabytes, if the work on each needs ``scratch`` bytes."""

    @abstractmethod
    def add(self, x: Table, y: Array, weight: Array, extras: Fields | None) -> tuple[Self, Batch]:
        """A row that lacks one of the store's extra fields gets None there."""

    @abstractmethod
    def without(self, slots: Array) -> Self: ...

    @abstractmethod
    def with_fields(self, work: Callable[[Fields], Fields], names: Sequence[str]) -> Self:
        """With the fields that ``work`` makes from those of ``names``, row by row.

        It drops a field by giving None for it. Slots stay the same, and so must the fields that
        rows are searched by. ``work`` may also be given erased rows, whose fields are zero.
        """

    @abstractmethod
    def erase_dropped(self) -> None:
        """Erase the rows that only other snapshots have, and tidy up. Slots may change.

        Safe to interrupt and repeat.
        """

    def prepare(self) -> None:
        """Before a commit: do all the erasure that ``recover`` on another snapshot can undo."""
        return None

    def recover(self) -> None:
        """Undo the ``prepare`` of any other snapshot."""
        return None

    def confirm(self) -> None:
        """After a commit: end the erasure, for good."""
        self.erase_dropped()

    def give_way_to(self, rows: Rows | None) -> None:
        """Erase all of this store, unless ``rows`` is one of its snapshots."""
        return None  # memory is freed along with the last reference to it

    @abstractmethod
    def oldest(self, count: int) -> Array:
        """The slots of the rows that came first."""

    @abstractmethod
    def older_than(self, time: float) -> Array:
        """The slots of the rows whose "time" is less, in order."""

    @abstractmethod
    def latest(self, ignoring: Array) -> float:
        """The greatest "time" outside these slots, which must leave a row."""

    @abstractmethod
    def find_ids(self, field: str, ids: Array, names: Sequence[str] = ()) -> tuple[Array, Fields]:
        """The slots of all rows with one of ``ids`` there, and that field and ``names`` of them."""

    @abstractmethod
    def find_values(
        self,
        x: Table,
        y: Array,
        ids: IdQuery | None,
        taken: Array = NO_SLOTS,
    ) -> tuple[Array, list[int]]:
        """One slot for each ``(x, y)``, the newest first, and the positions of rows that have none.

        ``ids`` must accept a match, and its paired columns have a line for each row. No slot is one
        of ``taken``.
        """

    @abstractmethod
    def find_alike(self, x: Table, y: Array) -> Array:
        """The slots, in order, of all rows with the hash of an ``(x, y)``. Equal rows have it."""

    @abstractmethod
    def select(self, slots: Array | None, names: Sequence[str]) -> Fields:
        """A copy of these fields of some rows, or of all. A field that a row lacks is None."""

    @abstractmethod
    def slots_of(self, serials: Array) -> Array:
        """Of rows that are held."""

    @abstractmethod
    def at(self, slots: Array) -> Batch: ...

    @abstractmethod
    def take(self, ranks: Array) -> Batch: ...

    def take_each(self, draws: Iterable[Array]) -> Iterator[Batch]:
        """``take`` for each of ``draws``, which may be read ahead."""
        return map(self.take, draws)

    @abstractmethod
    def ranks_of(self, serials: Array) -> Array: ...

    @abstractmethod
    def since(self, serial: int) -> Iterator[Batch]:
        """The rows held from this serial number on, in batches of bounded size."""

    @abstractmethod
    def fields(self) -> Iterator[Fields]:
        """All that is held of every row, in order, in blocks of bounded size."""

    @abstractmethod
    def values(self, name: str) -> Table:
        """A copy of one field of all the rows held."""

    @abstractmethod
    def reduce(
        self,
        work: Callable[[MemoryRows], Result],
        merge: Callable[[Result, Result], Result],
        needs: Literal["labels", "rows", "mixed rows"] = "rows",
    ) -> Result:
        """Run ``work`` where the rows are, on each part of them, and ``merge`` results in order.

        ``merge`` may change its first argument. With "labels", a part may lack its features. With
        "mixed rows", each part has old and new rows alike.
        """

    @abstractmethod
    def to_plain(self) -> object: ...


def drop_raw(rows: AnyRows) -> AnyRows:
    return rows.with_fields(lambda _: {RAW: None}, [])


def group_places(numbers: Array) -> list[tuple[int, Array]]:
    """Each distinct number, and where it is."""
    order = np.argsort(numbers, kind="stable")
    ends = (np.flatnonzero(np.diff(numbers[order])) + 1).tolist()
    runs = (order[a:b] for a, b in zip([0, *ends], [*ends, len(order)], strict=True) if a < b)
    return [(int(numbers[run[0]]), run) for run in runs]


def evenly(values: Sequence[int] | Array, count: int) -> Array:
    """At most ``count`` of ``values``, evenly spaced."""
    return np.asarray(values[:: len(values) // (count + 1) + 1], np.intp)
