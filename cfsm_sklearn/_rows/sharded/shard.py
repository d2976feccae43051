"""A shard's contents, and what a worker does with them. None of it is ever changed in place."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from cfsm_sklearn._rows.base import LABEL_FIELDS, NO_SLOTS, Fields
from cfsm_sklearn._rows.batch import Batch, stack_batches
from cfsm_sklearn._rows.equality import hash_ids, hash_pairs
from cfsm_sklearn._rows.ids import is_id_field
from cfsm_sklearn._typing import Array, Table


class Part:
    """Arrays by name, which tell Dask their true size so that it spills them in time."""

    def __init__(self, fields: Fields) -> None:
        self.fields, self.n_bytes = fields, n_bytes(fields)

    def __sizeof__(self) -> int:
        return self.n_bytes

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Arrays arrive as views of a message, at any offset. BLAS cannot use one that is unaligned.
        self.fields, self.n_bytes = _align(state["fields"]), state["n_bytes"]
        for values in filter(sparse.issparse, self.fields.values()):
            vars(values).update(_align(vars(values)))


def _align(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: np.require(value, requirements="A") if isinstance(value, np.ndarray) else value
        for name, value in values.items()
    }


class Form(NamedTuple):
    """The widest form of the features. A shard keeps its own, and is widened when it is read."""

    is_sparse: bool
    dtype: str

    @classmethod
    def of(cls, x: Table, other: Form | None = None) -> Form:
        is_sparse, dtype = other or (False, x.dtype)
        return cls(is_sparse or sparse.issparse(x), np.promote_types(x.dtype, dtype).str)

    def widen_fields(self, fields: Fields) -> Fields:
        if "x" not in fields:
            return fields
        x = sparse.csr_array(fields["x"]) if self.is_sparse else fields["x"]
        return {**fields, "x": x.astype(self.dtype, copy=False)}


def n_bytes(fields: Fields) -> int:
    total = 0
    for values in fields.values():
        if sparse.issparse(values):
            total += values.data.nbytes + values.indices.nbytes + values.indptr.nbytes
        else:
            has_objects = isinstance(values, np.ndarray) and values.dtype == object
            total += values.nbytes + (sum(map(sys.getsizeof, values)) if has_objects else 0)
    return total


def n_rows(fields: Fields) -> int:
    return len(fields["serial"])


def selected(fields: Fields, which: Array | slice) -> Fields:
    return {name: values[which] for name, values in fields.items()}


def joined(blocks: Sequence[Fields]) -> Fields:
    """A copy. Rows that came without ids get None."""
    return {
        name: stack_batches(
            [one[name] if name in one else np.full(n_rows(one), None) for one in blocks]
        )
        for name in dict.fromkeys(name for one in blocks for name in one)
    }


def recut(blocks: Iterable[Fields], length: int) -> Iterator[Fields]:
    """Copies of ``length`` rows each, and then the rest."""
    waiting: list[Fields] = []
    room = length
    for block in blocks:
        while n_rows(block) >= room:
            yield joined([*waiting, selected(block, slice(room))])
            block, waiting, room = selected(block, slice(room, None)), [], length
        waiting, room = [*waiting, block], room - n_rows(block)
    if room < length:
        yield joined(waiting)


def rewritten(parts: Sequence[Part], leaving: Array) -> Part:
    fields = (
        parts[0].fields if len(parts) == 1 and len(leaving) else joined([p.fields for p in parts])
    )
    if len(leaving):
        fields = selected(fields, np.delete(np.arange(n_rows(fields)), leaving))
    return Part(fields)


def edit_shard(
    parts: Sequence[Part], _: Array, work: Callable[[Fields], Fields], names: Sequence[str]
) -> Part:
    """One shard after ``Rows.with_fields``."""
    fields = parts[0].fields
    fields = fields | work({name: fields[name] for name in names})
    return Part({name: values for name, values in fields.items() if values is not None})


def taken(part: Part, which: Array | slice, names: Iterable[str] | None = Batch._fields) -> Part:
    """``names`` is None for every field."""
    fields = part.fields
    named = fields if names is None else {name: fields[name] for name in names if name in fields}
    return Part(selected(named, which))


def summary(part: Part) -> Part:
    """Labels, times and sorted keys. Being apart, they can be read while the rows stay on disk."""
    fields = part.fields
    found = {name: fields[name].copy() for name in LABEL_FIELDS if name in fields}
    if "time" in fields:
        found["time range"] = np.array([fields["time"].min(), fields["time"].max()])
    keyed = {name: keys_of(fields[name]) for name in filter(is_id_field, fields)}
    for kind, keys in {"x": keys_of(fields["x"], fields["y"]), **keyed}.items():
        order = np.argsort(keys).astype(np.int32)
        found |= {f"keys of {kind}": keys[order], f"order of {kind}": order}
    return Part(found)


def keys_of(values: Table, y: Array | None = None) -> Array:
    """Hashes that every process agrees on, which Python's own of strings are not."""
    return hash_ids(values, _digest) if y is None else hash_pairs(values, y, _digest)


def _digest(value: Any) -> int:
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return int.from_bytes(blake2b(value, digest_size=8).digest(), signed=True)
    return hash(value or 0)


def find_keys(summary: Part, kind: str, wanted: Array) -> Array:
    """The places of the rows whose key is one of ``wanted``, which are distinct."""
    keys = summary.fields.get(f"keys of {kind}")
    if keys is None:
        return NO_SLOTS
    starts = np.searchsorted(keys, wanted)
    counts = np.searchsorted(keys, wanted, "right") - starts
    runs = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
    return np.sort(summary.fields[f"order of {kind}"][runs])


def older_than(summary: Part, time: float) -> Array:
    fields = summary.fields
    return np.flatnonzero(fields["time"] < time) if fields["time range"][0] < time else NO_SLOTS


def latest(summary: Part, ignoring: Array) -> float:
    fields = summary.fields
    times = np.delete(fields["time"], ignoring) if len(ignoring) else fields["time range"]
    return times.max().item() if len(times) else -np.inf


def places_of(summary: Part, serials: Array) -> Array:
    return np.searchsorted(summary.fields["serial"], serials)
