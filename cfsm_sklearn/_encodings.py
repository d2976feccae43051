"""Keep what a ``FrozenEncoder`` gave for each held row, wherever in a pipeline the encoder is.

Features go by the row's serial number, so two rows with one path may have different pictures, and a
row outlives its file. They serve only while the encoder and its input for that row are the same.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from xxhash import xxh3_128

from cfsm_sklearn._typing import Array, Plain

#: By a row's serial number, and then by a digest of an encoder and its input. None is ever changed.
Encodings: TypeAlias = Mapping[int, Mapping[bytes, Array]]
#: About the most in one stored table. ``save`` gives a file of its own to a quarter of this.
TABLE_BYTES = 4 << 20
_LEDGER: ContextVar[Ledger | None] = ContextVar("ledger", default=None)
_SERIALS: ContextVar[Callable[[], Array] | None] = ContextVar("serials", default=None)


class Ledger:
    """The encodings from before a call, and those that the call has used or made."""

    def __init__(self, known: Encodings) -> None:
        self.known = known
        self.used: dict[int, dict[bytes, Array]] = {}

    def collect_without(self, gone: Array) -> Encodings:
        """Return the encodings of the rows that stay."""
        kept = dict(self.known)
        kept.update((serial, {**kept.get(serial, {}), **own}) for serial, own in self.used.items())
        for serial in gone.tolist():
            kept.pop(serial, None)
        return kept

    def collect_renumbered(self, serials: Array) -> Encodings:
        """After a fit on these rows, give them serials from 0, and drop what it has outdated."""
        latest = {**self.known, **self.used}
        return {new: latest[old] for new, old in enumerate(serials.tolist()) if old in latest}

    def encode(self, serials: list[int], keys: list[bytes], rows: Any, encode: Any) -> Array:
        def find(serial: int, key: bytes) -> Array | None:
            return self.used.get(serial, {}).get(key, self.known.get(serial, {}).get(key))

        found: list[Any] = list(map(find, serials, keys))
        if missing := [place for place, vector in enumerate(found) if vector is None]:
            new = encode(rows if len(missing) == len(found) else take_rows(rows, np.array(missing)))
            for place, vector in zip(missing, new, strict=True):
                found[place] = vector.copy()  # a view would keep its neighbours after they leave
        for serial, key, vector in zip(serials, keys, found, strict=True):
            self.used.setdefault(serial, {})[key] = vector
        return np.stack(found)


@contextmanager
def keep_encodings(known: Encodings) -> Iterator[Ledger]:
    token = _LEDGER.set(ledger := Ledger(known))
    try:
        yield ledger
    finally:
        _LEDGER.reset(token)


@contextmanager
def name_rows(read_serials: Callable[[], Array] | None) -> Iterator[None]:
    """Say which rows the transformers are about to be given. None is for rows that are not held."""
    token = _SERIALS.set(read_serials)
    try:
        yield
    finally:
        _SERIALS.reset(token)


def encode_once(fingerprint: str, rows: Any, encode: Callable[[Any], Array]) -> Array:
    ledger, read_serials = _LEDGER.get(), _SERIALS.get()
    if ledger is None or read_serials is None or len(serials := read_serials()) != count_rows(rows):
        return encode(rows)
    keys = [_digest(fingerprint, rows, place) for place in range(len(serials))]
    return ledger.encode(serials.tolist(), keys, rows, encode)


def count_rows(rows: Any) -> int:
    """Count those of a list, an array, a sparse array, or a dict of arrays."""
    if isinstance(rows, dict):
        rows = next(iter(rows.values()))
    return len(rows) if isinstance(rows, list) else int(rows.shape[0])


def take_rows(rows: Any, places: Array) -> Any:
    if isinstance(rows, dict):
        return {name: values[places] for name, values in rows.items()}
    return [rows[place] for place in places] if isinstance(rows, list) else rows[places]


def to_plain(encodings: Encodings) -> list[Plain]:
    """Return a table for each run of serials and kind of vector, so a save can keep most."""
    groups: dict[Any, list[tuple[int, bytes, Array]]] = {}
    for serial, own in encodings.items():
        for key, vector in own.items():
            group = vector.shape, vector.dtype, serial * vector.nbytes // TABLE_BYTES
            groups.setdefault(group, []).append((serial, key, vector))
    tables = (zip(*lines, strict=True) for lines in groups.values())
    return [
        {"serials": np.array(serials), "keys": list(keys), "vectors": np.stack(vectors)}
        for serials, keys, vectors in tables
    ]


def from_plain(tables: list[Plain]) -> Encodings:
    encodings: dict[int, dict[bytes, Array]] = {}
    for table in tables:
        lines = zip(table["serials"].tolist(), table["keys"], table["vectors"], strict=True)
        for serial, key, vector in lines:
            encodings.setdefault(serial, {})[key] = np.array(vector)
    return encodings


def _digest(fingerprint: str, rows: Any, place: int) -> bytes:
    digest = xxh3_128(fingerprint.encode())
    for name, column in rows.items() if isinstance(rows, dict) else [("", rows)]:
        row = column[[place]].toarray() if sparse.issparse(column) else column[place]
        if isinstance(row, str | os.PathLike):
            kind, content = "text", str(row).encode(errors="surrogatepass")
        elif hasattr(row, "getexif"):  # a PIL image, which is turned upright by that tag
            kind = str([row.mode, row.size, row.getpalette(), row.getexif().get(0x0112)])
            content = row.tobytes()
        else:
            row = np.asarray(row)
            kind, content = str([row.dtype.str, row.shape]), row.tobytes()
        digest.update(f"{name} {kind} {len(content)} ".encode())
        digest.update(content)
    return digest.digest()
