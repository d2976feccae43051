"""Rows on a Dask cluster, to and from files of one shard each. Only this part imports Dask."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from cfsm_sklearn._rows.base import Fields
from cfsm_sklearn._rows.sharded.cluster import Cluster, Shard
from cfsm_sklearn._rows.sharded.shard import Part
from cfsm_sklearn._rows.sharded.store import ShardedRows
from cfsm_sklearn._saving import tables
from cfsm_sklearn._saving.folder import File, Folder
from cfsm_sklearn._saving.manifest import Piece, SavedRows, Stored
from cfsm_sklearn._saving.transaction import Transaction


def save_rows(rows: ShardedRows, transaction: Transaction) -> SavedRows:
    """The workers write the files if they see the folder. If not, they pass through the client."""
    cluster, folder, known = rows.cluster, transaction.folder, dict(transaction.reusable)
    unhashed = [(shard, None) for shard in rows.shards if not shard.digest]
    for (shard, _), digest in zip(unhashed, cluster.map(_digest, unhashed), strict=True):
        shard.digest = digest
    is_seen = _sees(cluster, folder, folder.write(transaction.new_name("partial"), b"").name)
    kept = [(one, known[one.digest].file) for one in rows.shards if one.digest in known]
    if is_seen:
        verdicts = cluster.map(lambda _, file: folder.is_intact(file), kept, "summary")
    else:
        verdicts = [folder.is_intact(file) for _, file in kept]
    whole = {one.digest for (one, _), is_intact in zip(kept, verdicts, strict=True) if is_intact}
    jobs = [(one, transaction.new_name("arrow")) for one in rows.shards if one.digest not in whole]
    if is_seen:
        files = cluster.map(lambda part, name: folder.write(name, _file(part)), jobs)
    else:
        files = [folder.write(name, cluster.map(_file, [(one, None)])[0]) for one, name in jobs]
    for (shard, _), file in zip(jobs, files, strict=True):
        known[shard.digest] = Stored(file, shard.digest)
    pieces = [Piece(known[one.digest], one.size, one.first_serial) for one in rows.shards]
    return SavedRows(pieces, rows.next_serial)


def load_rows(
    cluster: Cluster, folder: Folder, saved: SavedRows, read: Callable[[Folder, File], Fields]
) -> ShardedRows:
    shards = [Shard(n, first, stored.digest) for stored, n, first in saved.pieces]
    files = [piece.stored.file for piece in saved.pieces]
    if _sees(cluster, folder, files[0].name):
        cluster.load(dict(zip(shards, files, strict=True)), partial(_part, read, folder))
    else:
        for shard, file in zip(shards, files, strict=True):
            cluster.put(shard, _part(read, folder, file))
    return ShardedRows.around(cluster, shards, saved.next_serial)


def _digest(part: Part, _: None) -> str:
    return tables.digest(tables.to_arrow(part.fields))


def _file(part: Part, _: None = None) -> bytes:
    return bytes(tables.to_file(tables.to_arrow(part.fields)))


def _part(read: Callable[[Folder, File], Fields], folder: Folder, file: File) -> Part:
    return Part(read(folder, file))


def _sees(cluster: Cluster, folder: Folder, witness: str) -> bool:
    """Whether every worker finds this file, whose name no other folder has."""

    def finds() -> bool:
        with suppress(Exception):  # each store has its own error for a lack of access
            return witness in folder.sizes()
        return False

    return cluster.everywhere(finds)
