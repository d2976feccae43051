"""``DaskStorage``."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any, Self

import distributed

from cfsm_sklearn._rows.base import Fields, Rows, Storage
from cfsm_sklearn._rows.sharded.cluster import Cluster
from cfsm_sklearn._rows.sharded.store import ShardedRows


class DaskStorage(Storage):
    """Keeps an estimator's rows on the workers of a Dask cluster. Pass it as ``storage``.

    It holds no rows itself, so estimators and their clones can share one.

    Parameters
    ----------
    client : distributed.Client or str, optional
        A client, or a scheduler's address. None means Dask's current client when the first rows
        come. A pickled copy connects by address.
    replicas : int, default=2
        How many workers keep each row. With 1, losing a worker loses its rows.

    Examples
    --------
    >>> from distributed import Client
    >>> from cfsm_sklearn import CSVRGClassifier
    >>> from cfsm_sklearn.distributed import DaskStorage
    >>> with Client(processes=False, dashboard_address=None) as client:
    ...     model = CSVRGClassifier(storage=DaskStorage(client)).fit([[0], [1]], ["no", "yes"])
    >>> model.predict([[2]]).tolist()
    ['yes']
    """

    _client: Any
    _address: str | None
    _replicas: int

    def __init__(self, client: Any = None, *, replicas: int = 2) -> None:
        if not isinstance(client, distributed.Client | str | None):
            raise ValueError(
                f"client must be a distributed.Client, an address or None, got {client!r}."
            )
        if not isinstance(replicas, Integral) or replicas < 1:
            raise ValueError(f"replicas must be an integer >= 1, got {replicas!r}.")
        self._client, self._replicas = client, int(replicas)
        self._address = _address(client) if isinstance(client, distributed.Client) else client

    def __repr__(self) -> str:
        return f"DaskStorage({self._address!r}, replicas={self._replicas})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DaskStorage) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __deepcopy__(self, memo: Any) -> Self:
        return type(self)(self._client, replicas=self._replicas)

    def __getstate__(self) -> dict[str, Any]:
        return {"address": self._address, "replicas": self._replicas}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._client = self._address = state["address"]
        self._replicas = state["replicas"]

    def _hold(self, blocks: Iterable[Fields], next_serial: int) -> ShardedRows:
        return ShardedRows.copying(self._new_cluster(), blocks, next_serial)

    def _new_cluster(self) -> Cluster:
        return Cluster(self._connect(), self._replicas)

    def _holds(self, rows: Rows) -> bool:
        if not isinstance(rows, ShardedRows) or rows.cluster.n_replicas != self._replicas:
            return False
        return self._client is None or self._connect() is rows.cluster.client

    def _connect(self) -> Any:
        if isinstance(self._client, str):
            self._client = distributed.get_client(self._client)
        try:
            client = self._client or distributed.get_client()
        except ValueError as error:
            raise ValueError(
                "DaskStorage found no Dask client. Start a distributed.Client, or pass one."
            ) from error
        if client.status == "running" and client.asynchronous:
            raise ValueError("DaskStorage needs a client with asynchronous=False.")
        return client


def _address(client: Any) -> str:
    if client.scheduler is None:
        raise ValueError(f"The Dask client is {client.status}.")
    return str(client.scheduler.address)
