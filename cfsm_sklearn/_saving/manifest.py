"""The manifest: a JSON file that lists the files of one save. The highest numbered one counts."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Collection, Iterable
from typing import Any, Literal, NamedTuple

from xxhash import xxh3_128_hexdigest

from cfsm_sklearn._saving.folder import File, Folder
from cfsm_sklearn._training.stored import FORMAT, check_format

_MANIFEST = re.compile(r"cfsm-([0-9]{8,})\.json")
_DATA = re.compile(r"cfsm-([0-9]{8,})-[0-9a-f]{32}\.(pickle|arrow|array|partial)")


class Stored(NamedTuple):
    """A file that a later save keeps, if it has the same contents to write."""

    file: File
    #: A hash of the contents, which unlike the checksum is known without compressing them.
    digest: str


class Piece(NamedTuple):
    """Rows that are neighbours in order of arrival."""

    stored: Stored
    n_rows: int
    first_serial: int


class SavedRows(NamedTuple):
    """One estimator's rows."""

    pieces: list[Piece]
    next_serial: int


class Manifest(NamedTuple):
    #: The pickle. Its name tells this save from all others.
    model: File
    #: The names of the last few saves before it, the latest first.
    earlier: list[str]
    #: The pickle's large arrays, in the order in which it asks for them.
    arrays: list[Stored]
    #: Its Arrow tables, such as a pipeline's raw rows.
    tables: list[Stored]
    rows: list[SavedRows]
    #: A pipeline's rows cannot be loaded onto a cluster.
    has_pipeline: bool

    @property
    def n_rows(self) -> int:
        return sum(piece.n_rows for rows in self.rows for piece in rows.pieces)

    def reusable(self) -> list[Stored]:
        pieces = (piece.stored for rows in self.rows for piece in rows.pieces)
        return [*self.arrays, *self.tables, *pieces]

    def files(self) -> list[File]:
        return [self.model, *(one.file for one in self.reusable())]

    def to_bytes(self) -> bytes:
        def entry(stored: Stored, **more: int) -> dict[str, Any]:
            return {**stored.file._asdict(), "digest": stored.digest, **more}

        rows = [
            {
                "files": [entry(one, n_rows=n, first_serial=first) for one, n, first in pieces],
                "next_serial": next_serial,
            }
            for pieces, next_serial in self.rows
        ]
        plain = {"format": FORMAT, "model": self.model._asdict(), "earlier": self.earlier}
        plain |= {"arrays": [*map(entry, self.arrays)], "tables": [*map(entry, self.tables)]}
        return _sign({**plain, "rows": rows, "has_pipeline": self.has_pipeline})

    @classmethod
    def read(cls, folder: Folder, number: int) -> Manifest | None:
        """None if it is damaged."""
        try:
            plain = json.loads(folder.read_unchecked(manifest_name(number)))
        except ValueError:
            return None
        if not isinstance(plain, dict) or plain.pop("checksum", None) != _checksum(plain):
            return None
        check_format(plain["format"])

        def stored(entry: dict[str, Any]) -> Stored:
            return Stored(File(entry["name"], entry["size"], entry["checksum"]), entry["digest"])

        rows = [
            SavedRows(
                [Piece(stored(one), one["n_rows"], one["first_serial"]) for one in held["files"]],
                held["next_serial"],
            )
            for held in plain["rows"]
        ]
        arrays, tables = ([*map(stored, plain[kind])] for kind in ("arrays", "tables"))
        return cls(
            File(**plain["model"]), plain["earlier"], arrays, tables, rows, plain["has_pipeline"]
        )


def manifest_name(number: int) -> str:
    return f"cfsm-{number:08}.json"


def new_name(number: int, kind: Literal["pickle", "arrow", "array", "partial"]) -> str:
    return f"cfsm-{number:08}-{uuid.uuid4().hex}.{kind}"


def is_ours(name: str) -> bool:
    return bool(_MANIFEST.fullmatch(name) or _DATA.fullmatch(name))


def latest_number(names: Iterable[str]) -> int:
    """Of the manifests among these files, or 0 if there is none."""
    return max((int(found[1]) for found in map(_MANIFEST.fullmatch, names) if found), default=0)


def number_of(name: str) -> int:
    """Of the save that wrote this data file, or 0 if it is not one."""
    return int(found[1]) if (found := _DATA.fullmatch(name)) else 0


def find_orphans(names: Collection[str]) -> list[str]:
    """Of a folder with no manifest: the data files, unless its first save has yet to commit.

    That save begins by writing a ".partial" file, which stays until it has committed.
    """
    data = [name for name in names if number_of(name)]
    is_unfinished = any(name.endswith(".partial") for name in data)
    return [] if is_unfinished and max(map(number_of, data)) == 1 else data


def _checksum(plain: dict[str, Any]) -> str:
    return xxh3_128_hexdigest(json.dumps(plain, sort_keys=True).encode())


def _sign(plain: dict[str, Any]) -> bytes:
    return json.dumps({**plain, "checksum": _checksum(plain)}).encode()
