"""Dask arrays and frames as input, one block of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Set
from datetime import date
from typing import Any

import numpy as np

from cfsm_sklearn._typing import Array

#: A larger block of a dense array is split.
BLOCK_BYTES = 128 << 20


def is_lazy(values: Any) -> bool:
    return hasattr(type(values), "__dask_graph__")


def has_zone(times: Any) -> bool:
    """Whether the type of this column of pandas, Polars or Arrow names a time zone."""
    kind = getattr(times, "dtype", None) or getattr(times, "type", None)
    return bool(getattr(kind, "tz", None) or getattr(kind, "time_zone", None))


def list_named_columns(values: Any) -> dict[Any, Any] | None:
    """The columns of a dict or of any library's frame, by name. None for anything else."""
    if isinstance(values, Mapping):
        return dict(values)
    if not hasattr(type(values), "columns") or getattr(values, "ndim", 2) == 1:  # Dask's Series
        return None
    names = values.column_names if hasattr(type(values), "column_names") else values.columns
    return {name: values[name] for name in names}


def blocks_of(client: Any, X: Any, **columns: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each block of ``X`` that has rows, with those rows of each of ``columns``, however split."""
    import dask
    import pyarrow

    targets = list(map(str, list_named_columns(columns.get("y")) or ()))
    named = list_named_columns(columns.get("sample_ids")) or {}
    labels = {name: f"sample_ids[{name!r}]" for name in named}
    if named:
        columns = columns | {"sample_ids": None} | {labels[name]: named[name] for name in named}
    readers = {name: _Reader(name, values, client) for name, values in columns.items()}
    for block in _delay(X):
        # Together, since they often come from one task, which may shuffle its rows.
        hungry = [reader for reader in readers.values() if reader.is_hungry]
        x, *parts = dask.compute(block, *(one.waiting.pop() for one in hungry), scheduler=client)
        for reader, part in zip(hungry, parts, strict=True):
            reader.ready = np.asarray(part)
        if x.shape[0]:
            read = {name: reader.read(x.shape[0]) for name, reader in readers.items()}
            if len(targets) > 1:  # their names say whether they are in the order of those held
                read["y"] = pyarrow.table(list(read["y"].T), targets)
            ids = {name: read.pop(label) for name, label in labels.items()}
            yield x, read | {"sample_ids": ids} if ids else read
    for reader in readers.values():
        reader.check_finished()


def compute_together(*columns: Any) -> list[Any]:
    """As arrays, from one computation, lest a step that shuffles give each an order of its own."""
    if not any(map(is_lazy, columns)):
        return list(columns)
    import dask

    (found,) = dask.compute([_delay(one) if is_lazy(one) else [] for one in columns])
    return [
        np.concatenate(parts) if parts else one for one, parts in zip(columns, found, strict=True)
    ]


def n_rows(X: Any) -> int:
    import dask

    known = isinstance(X.shape[0], int)
    return X.shape[0] if known else sum(dask.compute(*(one.shape[0] for one in _delay(X))))


def mapped(work: Callable[[Any, Any], Array], model: Any, X: Any, empty: Array) -> Any:
    """A Dask array of ``work(model, block)``, which is ``empty`` for a block with no rows."""
    import dask.array

    def on_block(model: Any, block: Any) -> Array:
        return work(model, block) if block.shape[0] else empty

    X, sent, task = _by_rows(X), dask.delayed(model, traverse=False), dask.delayed(on_block)
    sizes = X.chunks[0] if hasattr(X, "chunks") else [np.nan] * X.npartitions
    outputs = [
        dask.array.from_delayed(task(sent, block), (size, *empty.shape[1:]), meta=empty)
        for block, size in zip(_delay(X), sizes, strict=True)
    ]
    return dask.array.concatenate(outputs)


class _Reader:
    """Hands out the next rows of one column, which may be lazy, or not given by row."""

    def __init__(self, name: str, values: Any, client: Any) -> None:
        self.name, self.values, self.client = name, values, client
        is_one = np.isscalar(values) or isinstance(values, date) or getattr(values, "ndim", 1) == 0
        self.by_row = is_lazy(values) or not (values is None or is_one or isinstance(values, Set))
        self.waiting = _delay(values)[::-1] if is_lazy(values) else []
        self.ready = np.empty(0)
        if self.by_row and not is_lazy(values):
            if has_zone(values):  # which NumPy's own dates would lose
                values = values.to_pandas() if hasattr(values, "to_pandas") else values
            values = list(values) if isinstance(values, Iterator) else values
            # NumPy would turn a list of numbers and strings into strings without a word.
            self.ready = np.asarray(values, object if isinstance(values, list | tuple) else None)

    @property
    def is_hungry(self) -> bool:
        return bool(self.waiting) and not len(self.ready)

    def read(self, count: int) -> Any:
        if not self.by_row:
            return self.values
        self._fill(count)
        if len(self.ready) < count:
            raise ValueError(f"Inconsistent numbers of samples: {self.name} has fewer rows than X.")
        part, self.ready = self.ready[:count], self.ready[count:]
        return part

    def check_finished(self) -> None:
        self._fill(1)
        if len(self.ready):
            raise ValueError(f"Inconsistent numbers of samples: {self.name} has more rows than X.")

    def _fill(self, count: int) -> None:
        while len(self.ready) < count and self.waiting:
            part = np.asarray(self.waiting.pop().compute(scheduler=self.client))
            self.ready = np.concatenate([self.ready, part]) if len(self.ready) else part


def _by_rows(values: Any) -> Any:
    """An array in blocks of whole rows."""
    if not hasattr(type(values), "ndim") or not values.ndim:
        raise ValueError(
            f"Of Dask's collections, only arrays and frames are taken, got {values!r}."
        )
    if not hasattr(values, "chunks"):
        return values
    chunks: dict[int, Any] = dict.fromkeys(range(1, values.ndim), -1)
    row_bytes = values.dtype.itemsize * np.prod(values.shape[1:])
    if isinstance(values._meta, np.ndarray) and max(values.chunks[0]) * row_bytes > BLOCK_BYTES:
        chunks[0] = max(int(BLOCK_BYTES // row_bytes), 1)
    return values.rechunk(chunks)


def _delay(values: Any) -> list[Any]:
    # Optimised one by one, X and y would each get a copy of the tasks that they share.
    blocks = _by_rows(values).to_delayed(optimize_graph=False)
    return blocks.ravel().tolist() if isinstance(blocks, np.ndarray) else list(blocks)
