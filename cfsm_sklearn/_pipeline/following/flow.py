"""What passes from one follower to the next during a call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import methodcaller
from typing import Any, NamedTuple, Protocol

import numpy as np

from cfsm_sklearn._pipeline.following.data import Data
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._training.rewriting import ColumnMap, Scaling
from cfsm_sklearn._typing import Array, Table


class Selection:
    """Some of the rows, in the order in which they came. They are read only if they are needed."""

    #: Whether they all were held before the call, so that the row store has their features.
    is_stored = False

    def __init__(
        self, size: int, list_serials: Callable[[], Array], read: Callable[[], Raw]
    ) -> None:
        self.size, self._list_serials, self.read = size, list_serials, read

    @cached_property
    def serials(self) -> Array:
        return self._list_serials()


#: Reads a follower's output from before the call out of the row store, for those rows that stay.
Stored = Callable[[Selection], Table] | None


class Reader(dict[Selection, Data]):
    """``reader[rows]`` is one step's input or output for those rows. It is computed once."""

    __slots__ = ("_compute",)

    def __init__(self, compute: Callable[[Selection], Data]) -> None:
        self._compute = compute

    def __missing__(self, rows: Selection) -> Data:
        data = self[rows] = self._compute(rows)
        return data


class _Applied(Reader):
    """A function of another reader's data. A call makes many, so it has no constructor to run."""

    __slots__ = ("function", "source")
    __init__ = dict.__init__
    function: Callable[[Data], Data]
    source: Reader

    def __missing__(self, rows: Selection) -> Data:
        data = self[rows] = self.function(self.source[rows])
        return data


class Flow(NamedTuple):
    """One step's input or output."""

    #: As it was before the call. It cannot be read if ``edited`` is None.
    before: Reader
    after: Reader
    #: The serials of the rows that stay and have other values now, or None if any may have.
    edited: Array | None = NO_SLOTS
    #: Where each column came from. None if they are the same columns, in the same units.
    columns: ColumnMap | None = None
    #: A last change of units, which is not in ``after`` since the model applies it.
    scaling: Scaling | None = None

    @property
    def is_new(self) -> bool:
        """Whether a summary of the earlier values is of no use."""
        return self.edited is None or self.columns is not None

    @property
    def is_edited(self) -> bool:
        """Whether any row that stays has other values now."""
        return self.edited is None or self.columns is not None or len(self.edited) > 0

    def apply(self, old: Callable[[Data], Data], new: Callable[[Data], Data] | None = None) -> Flow:
        """Pass it through a step that treats each row on its own, before and after the call."""
        before, after = _Applied(), _Applied()
        before.function, before.source = old, self.before
        after.function, after.source = new or old, self.after
        return Flow(before, after, self.edited, self.columns)

    def list_changes(self, call: Call) -> list[tuple[Data, int]]:
        """List the changed rows' values, each with the sign that it takes in a sum."""
        changes = [(self.after[call.added], 1)] if call.added else []
        if self.edited is not None and len(self.edited):
            rows = call.select(self.edited)
            changes += [(self.after[rows], 1), (self.before[rows], -1)]
        if call.removed:
            changes.append((self.before[call.removed], -1))
        return changes


@dataclass
class Call:
    """What every follower may need to know of a call."""

    #: All the rows held after it: those that stay, and then those added.
    held: Selection
    #: None where there are no such rows.
    added: Selection | None = None
    removed: Selection | None = None
    #: Reads rows that stay, by their serials.
    read_at: Callable[[Array], Raw] | None = None
    #: Gives the targets of ``held``, as a plain ``Pipeline`` would be given them.
    read_y: Callable[[], Any] = lambda: None
    #: Raises if a step refuses an added row. Call it before a transformer sees all the rows.
    check_added: Callable[[], object] = lambda: None
    #: Receives each step that is fitted again from the start and turns out different.
    refitted: list[Any] = field(default_factory=list)
    _selections: dict[bytes, Selection] = field(default_factory=dict)

    def __post_init__(self) -> None:
        #: Whether the rows are only being transformed, so that every step stays as it is.
        self.is_still = self.added is None and self.removed is None

    @cached_property
    def sample(self) -> Selection:
        """A few rows that are cheap to transform, to learn the form of a step's output from."""
        if self.is_still:
            return self.held
        return self.added or self._make_selection(self.held.serials[:1])

    def select(self, serials: Array) -> Selection:
        """Select rows that stay. The same ones give the same object, so they are read once."""
        if (key := serials.tobytes()) not in self._selections:
            self._selections[key] = self._make_selection(serials)
            self._selections[key].is_stored = True
        return self._selections[key]

    def _make_selection(self, serials: Array) -> Selection:
        assert self.read_at is not None
        return Selection(len(serials), lambda: serials, partial(self.read_at, serials))

    def locate(self, rows: Selection) -> Array:
        """Find the positions of these rows among those held after the call."""
        if rows is self.added:
            return np.arange(self.held.size - rows.size, self.held.size)
        return np.searchsorted(self.held.serials, rows.serials)

    def unite(self, first: Array | None, second: Array | None) -> Array | None:
        """Join two sets of edited rows. Past a quarter of the rows, it is quicker to redo all."""
        if first is None or second is None:
            return None
        if len(first) and len(second):
            first = np.union1d(first, second)
        elif len(second):
            first = second
        return first if 4 * len(first) <= self.held.size else None


class Follower(Protocol):
    @property
    def step(self) -> Any:
        """The fitted transformer. It is never changed, so another thread may predict with it."""

    def follow(self, flow: Flow, call: Call) -> tuple[Follower, Flow]:
        """Return this follower as it is after the call, and its output."""


def start_flow() -> Flow:
    """Make the first step's input, which is the raw rows."""
    raw = Reader(methodcaller("read"))
    return Flow(raw, raw)
