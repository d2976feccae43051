"""Folders in format 1, which are read and superseded but no longer written.

Each file is a marker, a CRC-32 and a pickle. ``model.cfsm`` lists the shards that lie beside it.
"""

from __future__ import annotations

import pickle
import re
import zlib
from collections.abc import Collection
from contextlib import suppress

from xxhash import xxh3_128_hexdigest

from cfsm_sklearn._rows.base import Fields
from cfsm_sklearn._rows.batch import table_from_plain
from cfsm_sklearn._saving.folder import File, Folder

MODEL = "model.cfsm"
_MARKER = b"cfsm_sklearn\n"
_DATA = re.compile(r"[0-9a-f]{32}\.(shard|partial)")


def read(folder: Folder, name: str) -> bytes:
    whole = folder.read_unchecked(name)
    header, content = whole[: len(_MARKER) + 4], whole[len(_MARKER) + 4 :]
    if header != _MARKER + zlib.crc32(content).to_bytes(4):
        raise folder.damaged(name)
    return content


def read_shard(folder: Folder, file: File) -> Fields:
    plain = pickle.loads(read(folder, file.name))
    return {field: table_from_plain(values) for field, values in plain.items()}


def name_of_save(folder: Folder, names: Collection[str]) -> str | None:
    """What tells the format-1 save among these files from all others, if there is one."""
    with suppress(FileNotFoundError):
        if MODEL in names and (whole := folder.read_unchecked(MODEL)).startswith(_MARKER):
            return xxh3_128_hexdigest(whole)
    return None


def files_among(folder: Folder, names: Collection[str]) -> list[str]:
    """Others might choose such names too, so only files that begin with the marker count."""
    return [name for name in names if _could_be_ours(name) and _is_marked(folder, name)]


def has_files(folder: Folder, names: Collection[str]) -> bool:
    return MODEL in names or bool(files_among(folder, names))


def _could_be_ours(name: str) -> bool:
    return name == MODEL or bool(_DATA.fullmatch(name))


def _is_marked(folder: Folder, name: str) -> bool:
    with suppress(FileNotFoundError):
        return folder.read_unchecked(name, len(_MARKER)) == _MARKER
    return False
