"""Rows in memory, to and from files of neighbouring rows.

A save cuts the rows where the save before it did, so a file whose rows have not changed comes out
the same, and is kept. That is told from the contents, so no change to a row can go unnoticed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from cfsm_sklearn._rows import MemoryRows, threads
from cfsm_sklearn._rows.base import Fields
from cfsm_sklearn._rows.memory import rows_within
from cfsm_sklearn._rows.sharded.shard import n_bytes
from cfsm_sklearn._saving import tables
from cfsm_sklearn._saving.folder import File, Folder
from cfsm_sklearn._saving.manifest import Piece, SavedRows
from cfsm_sklearn._saving.transaction import Transaction
from cfsm_sklearn._typing import Array

Job = TypeVar("Job")
Result = TypeVar("Result")

#: A removal rewrites a whole file, and a load pays for each file. So aim at this many of them,
N_FILES = 64
#: within these sizes before compression.
MIN_BYTES, MAX_BYTES = 1 << 20, 32 << 20
#: Files in hand at once. Neither Arrow nor a file system holds the GIL.
N_THREADS = 4


def save_rows(rows: MemoryRows, before: SavedRows | None, transaction: Transaction) -> SavedRows:
    serials = rows.values("serial")

    def save_piece(ranks: tuple[int, int]) -> Piece:
        first, last = int(serials[ranks[0]]), int(serials[ranks[1] - 1])
        batch = tables.to_arrow(rows.between(first, last + 1))
        file = transaction.store("arrow", tables.digest(batch), partial(tables.to_file, batch))
        return Piece(file, batch.num_rows, first)

    cuts = _cuts(serials, before, _full_length(rows, serials))
    return SavedRows(list(ahead(save_piece, itertools.pairwise(cuts))), rows.next_serial)


def read_piece(folder: Folder, file: File) -> Fields:
    return tables.from_arrow(tables.from_file(folder.read(file)))


def ahead(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    return threads.ahead(work, jobs, N_THREADS, N_THREADS)


def _full_length(rows: MemoryRows, serials: Array) -> int:
    count = min(rows.size, 256)
    row_bytes = n_bytes(rows.between(0, int(serials[count - 1]) + 1)) / count
    return rows_within(
        int(np.clip(row_bytes * rows.size / N_FILES, MIN_BYTES, MAX_BYTES)), row_bytes
    )


def _cuts(serials: Array, before: SavedRows | None, length: int) -> list[int]:
    """The rank at which each file begins, and then the number of rows.

    A file takes in the next one if that is half its size or more and there is room, as in a binary
    counter. So a row is rewritten only a few times, and few files are less than half full.
    """
    pieces, next_serial = before or ([], 0)
    old_cuts = np.searchsorted(
        serials, [*(piece.first_serial for piece in pieces[1:]), next_serial]
    )
    counts = np.diff([0, *old_cuts, len(serials)]).tolist()
    sizes: list[int] = []
    for count, piece in itertools.zip_longest(counts, pieces):
        # A file that may be unchanged is left whole, even if it is too long.
        step = count if piece and piece.n_rows == count else length
        for size in (min(step, count - start) for start in range(0, count, step)):
            while sizes and sizes[-1] <= min(2 * size, length - size):
                size += sizes.pop()
            sizes.append(size)
    return [0, *itertools.accumulate(sizes)]
