"""``save_sharded`` and ``load_sharded``: a pickle whose rows lie beside it, in shards."""

from __future__ import annotations

import io
import os
import pickle
from contextlib import suppress
from typing import Any

from sklearn.base import BaseEstimator

from cfsm_sklearn._rows.sharded.cluster import Cluster
from cfsm_sklearn._rows.sharded.files import Folder, file_of
from cfsm_sklearn._rows.sharded.storage import DaskStorage
from cfsm_sklearn._rows.sharded.store import ShardedRows

#: Replacing this file commits a save.
MODEL = "model.cfsm"


def save_sharded(estimator: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator and its rows to a folder, all or nothing.

    Shards that the folder already has are not written again. Those that this save supersedes are
    then erased, so no removed row stays behind. A folder holds one model, and has one writer.

    Parameters
    ----------
    estimator : estimator
        A ``CSVRGClassifier`` or ``CSVRGRegressor``, or a fitted search that holds one.
    path : str or path
        A folder, or an fsspec URL such as ``"s3://bucket/model"``. The workers write the shards if
        they can all see it. Otherwise the shards pass through this process one at a time.

    Examples
    --------
    >>> from distributed import Client
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.distributed import DaskStorage, save_sharded
    >>> with Client(processes=False, dashboard_address=None):
    ...     save_sharded(CSVRGRegressor(storage=DaskStorage()).fit([[0]], [1]), "memory://model")
    """
    if not isinstance(estimator, BaseEstimator):
        raise ValueError(f"estimator must be a scikit-learn estimator, got {estimator!r}.")
    folder, content = Folder(path), io.BytesIO()
    folder.fs.makedirs(folder.root, exist_ok=True)
    before = folder.names()
    needed: set[str] = set()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, ShardedRows):
                needed.update(file_of(shard.name) for shard in value.shards)
                return "rows", value.cluster.n_replicas, folder.save(value)
            return ("storage", value._replicas, None) if isinstance(value, DaskStorage) else None

    try:
        Pickler(content, 5).dump(estimator)
    except BaseException:
        with suppress(OSError):
            folder.erase_all_but(before)
        raise
    folder.write(MODEL, content.getvalue())
    folder.erase_all_but(needed)


def load_sharded(path: str | os.PathLike[str], client: Any = None) -> Any:
    """Open what :func:`save_sharded` wrote, with its rows on this cluster.

    The files are pickles, so open only those that you trust.

    Parameters
    ----------
    path : str or path
        A folder, or an fsspec URL.
    client : distributed.Client or str, optional
        As for :class:`DaskStorage`. It need not be the cluster that the model was saved from.

    Returns
    -------
    estimator

    Examples
    --------
    >>> from distributed import Client
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.distributed import DaskStorage, load_sharded, save_sharded
    >>> with Client(processes=False, dashboard_address=None):
    ...     model = CSVRGRegressor(storage=DaskStorage()).fit([[0], [1]], [0, 2])
    ...     save_sharded(model, "memory://saved")
    >>> with Client(processes=False, dashboard_address=None) as other:
    ...     load_sharded("memory://saved", other).partial_fit([[2]], [4]).n_samples_
    3
    """
    folder = Folder(path)
    if not folder.fs.exists(f"{folder.root}/{MODEL}"):
        raise FileNotFoundError(
            f"{folder.root} has no {MODEL}, so save_sharded has not written it."
        )

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: Any) -> Any:
            kind, replicas, plain = saved
            storage = DaskStorage(client, replicas=replicas)
            if kind == "storage":
                return storage
            return folder.load(plain, Cluster(storage._connected(), replicas))

    return Unpickler(io.BytesIO(folder.read(MODEL))).load()
