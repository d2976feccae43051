"""The few things that saving asks of a file system, local or not."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem
from xxhash import xxh3_128_hexdigest

#: These have no directories, and a file appears in them whole or not at all.
OBJECT_STORES = frozenset({"s3", "gs", "abfs", "memory"})
#: How a file system says that it has no such operation.
_UNSUPPORTED = (errno.EINVAL, errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


class File(NamedTuple):
    """A file is written once, under a name that is never used again."""

    name: str
    size: int
    #: XXH3-128 of its bytes.
    checksum: str


class Folder:
    """Any fsspec file system. No call expands a pattern, so a path may have any character."""

    def __init__(self, fs: Any, root: str) -> None:
        self.fs, self.root = fs, root

    def __str__(self) -> str:
        return str(self.fs.unstrip_protocol(self.root))

    def path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}"

    def create(self) -> None:
        self.fs.makedirs(self.root, exist_ok=True)

    def sizes(self) -> dict[str, int]:
        """Of the files that are here just now, by name."""
        self.fs.invalidate_cache()
        try:
            entries = self.fs.ls(self.root, detail=True)
        except FileNotFoundError:
            return {}
        files = (one for one in entries if one["type"] != "directory")
        return {one["name"].rpartition("/")[2]: one["size"] for one in files}

    def write(self, name: str, content: Any) -> File:
        self._put(name, content)
        return File(name, len(content), xxh3_128_hexdigest(content))

    def read(self, file: File) -> bytes:
        content = self.read_unchecked(file.name)
        if xxh3_128_hexdigest(content) != file.checksum:
            raise self.damaged(file.name)
        return content

    def read_unchecked(self, name: str) -> bytes:
        try:
            return self._get(name)
        except FileNotFoundError:
            raise self.missing(name) from None

    def prepare(self, content: bytes, scratch: str) -> None:
        """The part of ``publish`` that needs room on the disk, and that no reader can see."""
        self._put(scratch, content)

    def publish(self, name: str, content: bytes, scratch: str) -> None:
        """Make a prepared file appear whole, or raise ``FileExistsError`` if the name is taken.

        Here the look and the move are two steps. The subclasses make them one.
        """
        self._move(scratch, name)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                self.fs.rm_file(self.path(name))
            except FileNotFoundError:  # another writer was quicker
                continue

    def flush(self) -> None:
        """Make sure that a power cut would not undo the making or removal of a file."""

    def damaged(self, name: str) -> ValueError:
        return ValueError(f"{self.path(name)} is damaged: its checksum does not match.")

    def missing(self, name: str) -> FileNotFoundError:
        return FileNotFoundError(f"{self.path(name)} is missing, and the saved model needs it.")

    def _get(self, name: str) -> bytes:
        return self.fs.cat_file(self.path(name))

    def _put(self, name: str, content: Any) -> None:
        self.fs.pipe_file(self.path(name), bytes(content))

    def _move(self, source: str, name: str) -> None:
        if name in self.sizes():
            raise FileExistsError(self.path(name))
        self.fs.mv(self.path(source), self.path(name))


class ObjectFolder(Folder):
    def create(self) -> None:
        """A prefix needs no making, and s3fs would make a bucket whose name was mistyped."""

    def prepare(self, content: bytes, scratch: str) -> None:
        """One request does it all."""

    def publish(self, name: str, content: bytes, scratch: str) -> None:
        self.fs.pipe_file(self.path(name), content, mode="create")


class LocalFolder(Folder):
    def __str__(self) -> str:
        return self.root

    def create(self) -> None:
        root = Path(self.root)
        if root.is_file():
            raise NotADirectoryError(f"{root} is a file, and a model is saved to a folder.")
        new = [one for one in (root, *root.parents) if not one.exists()]
        root.mkdir(parents=True, exist_ok=True)
        for directory in new:
            _flush_directory(directory.parent)

    def sizes(self) -> dict[str, int]:
        if not os.path.isdir(self.root):
            return {}
        sizes = {}
        for entry in list(os.scandir(self.root)):
            try:
                if entry.is_file():
                    sizes[entry.name] = entry.stat().st_size
            except FileNotFoundError:  # another writer has just removed it
                continue
        return sizes

    def flush(self) -> None:
        _flush_directory(Path(self.root))

    def _get(self, name: str) -> bytes:
        return Path(self.path(name)).read_bytes()

    def _put(self, name: str, content: Any) -> None:
        with open(self.path(name), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def _move(self, source: str, name: str) -> None:
        # A link, unlike a rename, fails if the name is taken, on POSIX and on Windows alike.
        try:
            os.link(self.path(source), self.path(name))
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            if os.path.exists(self.path(name)):  # FAT and some network mounts have no links
                raise FileExistsError(self.path(name)) from None
            os.rename(self.path(source), self.path(name))


def folder_at(path: str | os.PathLike[str]) -> Folder:
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)):
        raise ValueError(f"path must be a folder or an fsspec URL, got {path!r}.")
    # Only a URL is parsed, since fsspec gives "::" a meaning.
    fs, root = fsspec.core.url_to_fs(text) if "://" in text else (LocalFileSystem(), text)
    if isinstance(fs, LocalFileSystem):
        return LocalFolder(fs, os.path.realpath(os.path.expanduser(root)))
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    kind = ObjectFolder if OBJECT_STORES.intersection(protocols) else Folder
    return kind(fs, root.rstrip("/"))


def _flush_directory(path: Path) -> None:
    if os.name == "nt":  # it cannot open a directory, and journals their changes itself
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
