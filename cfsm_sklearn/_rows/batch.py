"""Rows in transit between the store and its readers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from cfsm_sklearn._typing import Array, Table


class Batch(NamedTuple):
    """Some rows. They may be views of the store, so a reader that keeps them copies them."""

    x: Table
    #: Class codes, shape (n,), or targets, shape (n, n_targets).
    y: Array
    weight: Array
    #: Each row's number in order of arrival, which names it for as long as it is held.
    serial: Array

    @property
    def size(self) -> int:
        return len(self.weight)

    def select(self, which: Array | slice) -> Batch:
        return Batch(self.x[which], self.y[which], self.weight[which], self.serial[which])

    def joined(self, other: Batch) -> Batch:
        return Batch(*map(stack_batches, zip(self, other, strict=True)))


def stack_batches(parts: Sequence[Table]) -> Table:
    if any(map(sparse.issparse, parts)):
        return sparse.vstack([sparse.csr_array(part) for part in parts], "csr")
    return np.concatenate(parts)


def table_to_plain(values: Table) -> object:
    if sparse.issparse(values):
        names = ("data", "indices", "indptr", "shape")
        return {name: getattr(values, name) for name in names}
    return values.tolist() if values.dtype == object else values


def table_from_plain(plain: object) -> Table:
    if isinstance(plain, dict):
        parts = (plain["data"], plain["indices"], plain["indptr"])
        return sparse.csr_array(parts, shape=tuple(plain["shape"]))
    if isinstance(plain, list):
        return np.fromiter(plain, object, len(plain))
    return np.asarray(plain)


class Change(NamedTuple):
    """What one call did to the rows. Each batch has its oldest row first."""

    added: Batch | None = None
    removed: Batch | None = None
    #: The serials of the removed rows that the user took out or replaced. The rest have expired.
    forgotten: Array | None = None

    @property
    def withdrawn(self) -> Batch | None:
        """The rows of ``forgotten``."""
        if self.removed is None or self.forgotten is None:
            return None
        if len(self.forgotten) == self.removed.size:
            return self.removed
        return self.removed.select(np.searchsorted(self.removed.serial, self.forgotten))

    @property
    def size(self) -> int:
        return sum(batch.size for batch, _ in self.signed())

    def signed(self) -> list[tuple[Batch, int]]:
        """Each batch, with the sign that it takes in a sum over the rows held."""
        signed = [] if self.added is None else [(self.added, 1)]
        return signed if self.removed is None else [*signed, (self.removed, -1)]
