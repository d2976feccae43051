"""Shards in a folder: one file each, under a name that is never used for other rows."""

from __future__ import annotations

import functools
import os
import pickle
import re
import uuid
import zlib
from contextlib import suppress
from typing import Any

import fsspec

from cfsm_sklearn._rows.batch import table_from_plain, table_to_plain
from cfsm_sklearn._rows.sharded.cluster import Cluster, Shard
from cfsm_sklearn._rows.sharded.shard import Form, Part
from cfsm_sklearn._rows.sharded.store import ShardedRows
from cfsm_sklearn._typing import Plain

_MAGIC = b"cfsm_sklearn\n"
_HEADER_BYTES = len(_MAGIC) + 4
_OURS = re.compile(r"[0-9a-f]{32}\.(shard|partial)")


class Folder:
    """Each file is a marker, a checksum and a pickle, and appears whole or not at all."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.fs, root = fsspec.core.url_to_fs(os.fspath(path))
        self.root = root.rstrip("/")

    def write(self, name: str, content: bytes) -> int:
        """Returns the size of the file."""
        partial = f"{self.root}/{uuid.uuid4().hex}.partial"
        with self.fs.open(partial, "wb") as file:
            file.write(_header(content))
            file.write(content)
            with suppress(OSError):  # only a local file has a descriptor
                descriptor = file.fileno()
                file.flush()
                os.fsync(descriptor)
        self.fs.mv(partial, f"{self.root}/{name}")
        return _HEADER_BYTES + len(content)

    def read(self, name: str) -> bytes:
        path = f"{self.root}/{name}"
        with self.fs.open(path, "rb") as file:
            header, content = file.read(_HEADER_BYTES), file.read()
        if header != _header(content):
            raise ValueError(f"{path} is damaged, or was not written by save_sharded.")
        return content

    def names(self) -> set[str]:
        return set(self._sizes())

    def _sizes(self) -> dict[str, int]:
        self.fs.invalidate_cache()
        files = self.fs.ls(self.root, detail=True)
        return {file["name"].rpartition("/")[2]: file["size"] for file in files}

    def erase_all_but(self, names: set[str]) -> None:
        for name in filter(_OURS.fullmatch, self.names() - names):
            self.fs.rm_file(f"{self.root}/{name}")

    def save(self, rows: ShardedRows) -> Plain:
        """Write the shards that are not here yet, and return what ``load`` needs."""
        there, write = self._sizes(), self._write_shard
        new = [one for one in rows.shards if there.get(file_of(one.name), -1) != one.file_size]
        if self._is_seen_by(rows.cluster):
            sizes = rows.cluster.map(write, [(shard, shard.name) for shard in new])
        else:
            fetch = functools.partial(rows.cluster.map, lambda part, _: part)
            sizes = [write(fetch([(shard, None)])[0], shard.name) for shard in new]
        for shard, size in zip(new, sizes, strict=True):
            shard.file_size = size
        shards = [[one.size, one.first_serial, one.name, one.file_size] for one in rows.shards]
        kept = {
            name: getattr(rows, name) for name in ("size", "next_serial", "row_bytes", "has_ids")
        }
        return {**kept, "shards": shards, "form": list(rows.form)}

    def load(self, plain: Plain, cluster: Cluster) -> ShardedRows:
        shards = tuple(Shard(*shard) for shard in plain["shards"])
        if absent := sorted({file_of(shard.name) for shard in shards} - self.names()):
            raise FileNotFoundError(f"{self.root} lacks {len(absent)} of its shards: {absent[0]}.")
        if self._is_seen_by(cluster):
            cluster.load(shards, self._read_shard)
        else:
            for shard in shards:
                cluster.put(shard, self._read_shard(shard.name))
        return ShardedRows(cluster, **{**plain, "shards": shards, "form": Form(*plain["form"])})

    def _write_shard(self, part: Part, name: str) -> int:
        plain = {key: table_to_plain(values) for key, values in part.fields.items()}
        return self.write(file_of(name), pickle.dumps(plain, 5))

    def _read_shard(self, name: str) -> Part:
        plain = pickle.loads(self.read(file_of(name)))
        return Part({key: table_from_plain(values) for key, values in plain.items()})

    def _is_seen_by(self, cluster: Cluster) -> bool:
        """Whether the workers see this very folder. If not, the shards go through the client."""
        names = self.names()
        marker = None if any(map(_OURS.fullmatch, names)) else f"{uuid.uuid4().hex}.partial"
        if marker:
            self.write(marker, b"")
        witness = marker or next(filter(_OURS.fullmatch, names))
        return cluster.everywhere(lambda: _exists(self.fs, f"{self.root}/{witness}"))


def file_of(shard_name: str) -> str:
    return f"{shard_name}.shard"


def _exists(fs: Any, path: str) -> bool:
    fs.invalidate_cache()
    with suppress(OSError):
        return bool(fs.exists(path))
    return False


def _header(content: bytes) -> bytes:
    return _MAGIC + zlib.crc32(content).to_bytes(4)
