"""The few things that saving asks of a file system, local or not."""

from __future__ import annotations

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from xxhash import xxh3_128_hexdigest

Result = TypeVar("Result")

#: These have no directories, and a file appears in them whole or not at all.
OBJECT_STORES = frozenset({"s3", "gs", "abfs", "memory"})
#: How a file system says that it has no such operation.
_UNSUPPORTED = (errno.EINVAL, errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
#: How s3fs gives the replies that say a request had no effect: 400, 405, 409, 412, 501 and 503.
_REJECTED = (*_UNSUPPORTED, errno.EBUSY)
#: Windows' codes for a file that another process has open.
_IN_USE = (5, 32, 33)
#: Seconds to wait before each try, where the obstacle is another job's and should soon pass.
WAITS = (0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 3)


class File(NamedTuple):
    """A file is written once, under a name that is never used again."""

    name: str
    size: int
    #: XXH3-128 of its bytes.
    checksum: str


class Folder:
    """Any fsspec file system. No call expands a pattern, so a path may have any character."""

    #: Held for each request. SFTP, FTP and the like have one connection, which fsspec shares.
    _turn: ClassVar[AbstractContextManager[Any]] = threading.RLock()

    def __init__(self, fs: Any, root: str) -> None:
        self.fs, self.root = fs, root

    def __str__(self) -> str:
        return str(self.fs.unstrip_protocol(self.root))

    def path(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}"

    def create(self) -> None:
        with self._turn:
            self.fs.makedirs(self.root, exist_ok=True)

    def is_file(self) -> bool:
        """Whether its path is that of a file. Some stores mark a folder with an empty one."""
        with self._turn:
            return bool(self.fs.isfile(self.root) and self.fs.size(self.root))

    def sizes(self) -> dict[str, int]:
        """Of the files that are here just now, by name."""
        try:
            with self._turn:
                self.fs.invalidate_cache()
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

    def is_intact(self, file: File) -> bool:
        try:
            return xxh3_128_hexdigest(self._get(file.name)) == file.checksum
        except OSError as error:
            if isinstance(error, FileNotFoundError) or error.errno in (errno.EIO, errno.EBADMSG):
                return False
            raise

    def read_unchecked(self, name: str, length: int | None = None) -> bytes:
        try:
            return self._get(name, length)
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

    def may_still_publish(self, error: BaseException) -> bool:
        """Whether a ``publish`` that raised this could take effect later all the same."""
        return False

    def remove(self, names: Iterable[str]) -> None:
        """Try every file, wait for those that are in use, and then raise the first error left."""
        errors: dict[str, OSError] = {}
        for wait in WAITS:
            time.sleep(wait)
            for name in names:
                errors.pop(name, None)
                try:
                    self._delete(name)
                except OSError as error:
                    if error.errno != errno.ESTALE and not isinstance(error, FileNotFoundError):
                        errors[name] = error  # and otherwise another writer was quicker
            names = [name for name in errors if getattr(errors[name], "winerror", 0) in _IN_USE]
            if not names:
                break
        for first in errors.values():
            raise first

    def flush(self) -> None:
        """Make sure that a power cut would not undo the making or removal of a file."""

    def damaged(self, name: str) -> ValueError:
        return ValueError(f"{self.path(name)} is damaged: its checksum does not match.")

    def missing(self, name: str) -> FileNotFoundError:
        return FileNotFoundError(f"{self.path(name)} is missing, and the saved model needs it.")

    def _get(self, name: str, length: int | None = None) -> bytes:
        with self._turn:
            return self.fs.cat_file(self.path(name), *((0, length) if length else ()))

    def _put(self, name: str, content: Any) -> None:
        with self._turn:
            self.fs.pipe_file(self.path(name), bytes(content))

    def _delete(self, name: str) -> None:
        with self._turn:
            self.fs.rm_file(self.path(name))

    def _move(self, source: str, name: str) -> None:
        with self._turn:
            self._check_free(name)
            self.fs.mv(self.path(source), self.path(name))

    def _check_free(self, name: str) -> None:
        if name in self.sizes():
            raise FileExistsError(self.path(name))


class ObjectFolder(Folder):
    _turn = nullcontext()

    def create(self) -> None:
        """A prefix needs no making, and s3fs would make a bucket whose name was mistyped."""

    def prepare(self, content: bytes, scratch: str) -> None:
        """One request does it all."""

    def publish(self, name: str, content: bytes, scratch: str) -> None:
        for wait in WAITS:
            time.sleep(wait)
            try:
                self.fs.pipe_file(self.path(name), content, mode="create")
            except OSError as error:
                if error.errno == errno.ENOSYS:  # it has no conditional writes
                    self._check_free(name)
                    self._put(name, content)
                elif _is_conflict(error) and wait != WAITS[-1]:  # S3 says to try again
                    self._check_free(name)
                    continue
                else:
                    raise
            return

    def may_still_publish(self, error: BaseException) -> bool:
        """A request that got no answer may still be on its way."""
        if isinstance(error, FileExistsError | FileNotFoundError | PermissionError):
            return False
        return not (
            isinstance(error, OSError) and (error.errno in _REJECTED or _is_conflict(error))
        )


class LocalFolder(Folder):
    """It does without fsspec, whose import a short job would notice."""

    def __init__(self, root: str) -> None:
        super().__init__(None, os.path.realpath(os.path.expanduser(root)))

    def is_file(self) -> bool:
        return os.path.isfile(self.root)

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
        try:
            entries = _repeat_if_stale(lambda: list(os.scandir(self.root)))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        sizes = {}
        for entry in entries:
            try:
                if entry.is_file():
                    sizes[entry.name] = entry.stat().st_size
            except OSError as error:  # another writer may have just removed it
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
        return sizes

    def flush(self) -> None:
        _flush_directory(Path(self.root))

    def _get(self, name: str, length: int | None = None) -> bytes:
        return _repeat_if_stale(Path(self.path(name)).read_bytes)[:length]

    def _put(self, name: str, content: Any) -> None:
        with open(self.path(name), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def _delete(self, name: str) -> None:
        os.remove(self.path(name))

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
    if not isinstance(path, str | os.PathLike) or not str(path):
        raise ValueError(f"path must be a folder or an fsspec URL, got {path!r}.")
    # To os.fspath, a path object for a bucket may give only a temporary local copy.
    text = str(path) if "://" in str(path) else os.fspath(path)
    if "://" not in text:  # only a URL is parsed, since fsspec gives "::" a meaning
        if re.match(r"\w\w+:[/\\]", text):
            raise ValueError(
                f"{text!r} could be a local folder, or a URL that has lost a slash, as in a "
                "pathlib.Path. Pass the URL as a string, with '://', or the folder's absolute path."
            )
        return LocalFolder(text)
    import fsspec

    fs, root = fsspec.core.url_to_fs(text)
    if isinstance(fs, fsspec.get_filesystem_class("file")):
        return LocalFolder(root)
    protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
    kind = ObjectFolder if OBJECT_STORES.intersection(protocols) else Folder
    return kind(fs, root.rstrip("/"))


def _is_conflict(error: OSError) -> bool:
    """S3's 409, for a request that met another for the same name. s3fs has no errno for it."""
    return error.errno == errno.EBUSY or "conflict" in f"{error} {error.__cause__}".lower()


def _repeat_if_stale(work: Callable[[], Result]) -> Result:
    """An NFS handle goes stale when another machine removes its file. A new try looks afresh."""
    for _ in range(3):
        try:
            return work()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return work()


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
