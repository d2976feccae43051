"""``load``."""

from __future__ import annotations

import io
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from cfsm_sklearn._rows import MemoryRows, Rows
from cfsm_sklearn._rows.base import Fields
from cfsm_sklearn._saving import format1, origins, pieces, tables
from cfsm_sklearn._saving.folder import File, Folder, folder_at
from cfsm_sklearn._saving.manifest import (
    Manifest,
    Piece,
    SavedRows,
    Stored,
    find_orphans,
    latest_number,
    manifest_name,
    number_of,
)


def load(path: str | os.PathLike[str], client: Any = None) -> Any:
    """Open what :func:`save` wrote. Part of it is a pickle, so open only folders that you trust.

    Parameters
    ----------
    path : str or path
        A folder, or an fsspec URL.
    client : distributed.Client or str, optional
        A Dask client, or a scheduler's address, to put the rows on. Without one, rows that were
        saved from a cluster go to Dask's current client if there is one. All others go to memory.
        The estimator's ``storage`` is set to match.

    Returns
    -------
    estimator

    Raises
    ------
    FileNotFoundError
        Only if no model has been saved there, so that it is safe to start afresh.
    ValueError
        If a file of the saved model is missing or damaged. The message names it.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGClassifier, load, save
    >>> save(CSVRGClassifier().fit([[0], [1]], ["no", "yes"]), "memory://answers")
    >>> load("memory://answers").predict([[2]]).tolist()
    ['yes']
    """
    folder, started = folder_at(path), time.perf_counter()
    sizes = folder.sizes()
    while True:
        if not (latest_number(sizes) or find_orphans(sizes) or format1.has_files(folder, sizes)):
            if folder.is_file():
                raise NotADirectoryError(
                    f"{folder} is a file, and load() opens a folder that save() has written. A "
                    "single file is for pickle, joblib or skops to open."
                )
            raise FileNotFoundError(f"{folder} has no saved model.")
        try:
            estimator, name, n_rows = _load_latest(folder, sizes, client)
            break
        except OSError as error:
            # A save that commits meanwhile erases the files of the one that is being read.
            tried, sizes = latest_number(sizes), folder.sizes()
            if latest_number(sizes) != tried:
                continue
            if isinstance(error, FileNotFoundError):
                raise ValueError(
                    f"{folder} has a model, but it cannot be loaded: {error}"
                ) from error
            raise
    origins.add_ancestor(estimator, folder, name, is_loaded=True)
    logging.getLogger("cfsm_sklearn").info(
        "load: number=%d n_samples=%d seconds=%.3f",
        latest_number(sizes),
        n_rows,
        time.perf_counter() - started,
    )
    return estimator


def _load_latest(folder: Folder, sizes: dict[str, int], client: Any) -> tuple[Any, str, int]:
    """The estimator, the name of its save, and the number of its rows."""
    if not (number := latest_number(sizes)):
        return _load_format_1(folder, sizes, client)
    if not (manifest := Manifest.read(folder, number)):
        raise folder.damaged(manifest_name(number))
    if absent := [file.name for file in manifest.files() if file.name not in sizes]:
        raise folder.missing(absent[0])
    if client is not None and manifest.has_pipeline:
        raise ValueError(
            f"{folder} has an IncrementalPipeline, whose rows cannot be on a cluster, since a "
            "refit needs them all in one process. Load it without a client."
        )
    places = _Places(folder, client)
    arrays = list(pieces.ahead(lambda one: bytearray(folder.read(one.file)), manifest.arrays))
    batches = list(
        pieces.ahead(lambda one: tables.from_file(folder.read(one.file)), manifest.tables)
    )
    resolvers: dict[str, Callable[..., Any]] = {
        "rows": lambda n, replicas: places.rows(manifest.rows[n], replicas, pieces.read_piece),
        "batch": lambda n: batches[n],
        "table": lambda n: pa.Table.from_batches([batches[n]]),  # format 2's raw rows
        "storage": places.storage,
        "origins": dict,  # format 2 left them out
    }

    def resolve(kind: str, *details: Any) -> Any:
        return resolvers[kind](*details)

    unpickler = _Unpickler(folder.read(manifest.model), resolve, arrays)
    estimator = unpickler.load()
    for holder in unpickler.load():
        if client is not None and holder.storage is None:
            holder.storage = places.storage(None)
    return estimator, manifest.model.name, manifest.n_rows


def _load_format_1(folder: Folder, sizes: dict[str, int], client: Any) -> tuple[Any, str, int]:
    if format1.MODEL not in sizes and (number := max(map(number_of, sizes), default=0)):
        raise folder.missing(manifest_name(number))
    name, places = format1.name_of_save(folder, sizes), _Places(folder, client)

    def resolve(kind: str, replicas: int, plain: Any) -> Any:
        if kind == "storage":
            return places.storage(replicas)
        shards = [
            Piece(Stored(File(f"{shard}.shard", size, ""), ""), n_rows, first_serial)
            for n_rows, first_serial, shard, size in plain["shards"]
        ]
        return places.rows(SavedRows(shards, plain["next_serial"]), replicas, format1.read_shard)

    estimator = _Unpickler(format1.read(folder, format1.MODEL), resolve, []).load()
    return estimator, name or "", getattr(estimator, "n_samples_", 0)


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, resolve: Callable[..., Any], arrays: list[Any]) -> None:
        super().__init__(io.BytesIO(content), buffers=arrays)
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(*reference)


class _Places:
    """Where rows go. ``replicas`` is what they had on a cluster, or None if they were in memory."""

    def __init__(self, folder: Folder, client: Any) -> None:
        self._folder, self._client = folder, client

    def storage(self, replicas: int | None) -> Any:
        if self._client is None and not (replicas and _has_current_client()):
            return None
        from cfsm_sklearn._rows.sharded.storage import DaskStorage

        return DaskStorage(self._client, **({"replicas": replicas} if replicas else {}))

    def rows(
        self, saved: SavedRows, replicas: int | None, read: Callable[[Folder, File], Fields]
    ) -> Rows:
        if (storage := self.storage(replicas)) is None:
            files = (piece.stored.file for piece in saved.pieces)
            blocks = pieces.ahead(partial(read, self._folder), files)
            return MemoryRows.copying(blocks, saved.next_serial, are_files=True)
        from cfsm_sklearn._saving import shards

        return shards.load_rows(storage._new_cluster(), self._folder, saved, read)


def _has_current_client() -> bool:
    if (distributed := sys.modules.get("distributed")) is None:
        return False
    try:
        return bool(distributed.get_client().status == "running")
    except ValueError:
        return False
