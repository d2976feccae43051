"""Workers that Dask pauses, or moves rows between. These run in this process, which is quicker."""

import threading

import dask
import pytest
from distributed.core import Status

from cfsm_sklearn._rows.sharded import workers
from cfsm_sklearn.distributed import DaskStorage
from tests.conftest import start_cluster
from tests.helpers import make_data, make_model, true_gap
from tests.sharded.helpers import eventually, keys_of, rows_of, workers_keys

X, Y = make_data("binary", 2000)


@pytest.fixture
def own(monkeypatch):
    monkeypatch.setattr("cfsm_sklearn._rows.sharded.store.SHARD_BYTES", 1 << 14)
    monkeypatch.setattr(workers, "POLL", 0.02)
    # So that Dask rebalances data as small as this.
    rebalance = {"measure": "managed", "sender-min": 0}
    settings = {f"distributed.worker.memory.rebalance.{k}": v for k, v in rebalance.items()}
    options = {"processes": False, "protocol": "tcp", "memory_limit": None}
    with dask.config.set(settings), start_cluster(**options) as client:
        yield client


def set_status(client, worker, status):
    client.run(lambda dask_worker: setattr(dask_worker, "status", status), workers=[worker])
    eventually(lambda: client.cluster.scheduler.workers[worker].status == status)


def places(client, model):
    """For each shard, the workers that Dask says have its rows."""
    found = client.who_has()
    shards = rows_of(model).shards
    return [{w for one in shard.replicas for w in found[one.rows.key]} for shard in shards]


@pytest.mark.parametrize("call", ["add", "remove"])
def test_the_call_after_a_rebalance_puts_replicas_on_separate_workers_again(own, call):
    model = make_model("binary", storage=DaskStorage(own)).fit(X, Y)
    first = set(own.nthreads())
    own.cluster.scale(3)
    own.wait_for_workers(3)
    (newcomer,) = set(own.nthreads()) - first
    own.rebalance([one.rows for one in rows_of(model).shards[1].replicas])
    own.rebalance()
    assert {newcomer} in places(own, model)

    (model.partial_fit if call == "add" else model.partial_unfit)(X[:1], Y[:1])
    assert all(len(found) >= 2 for found in places(own, model))
    eventually(lambda: workers_keys(own) == keys_of(model))
    own.cluster.sync(own.cluster.workers[max(own.cluster.workers)].close)
    eventually(lambda: newcomer not in own.nthreads())
    assert (rows_of(model).values("x")[:1999] == (X[:1999] if call == "add" else X[1:])).all()


def test_a_call_waits_for_a_paused_worker_and_says_so_if_it_gives_up(own, monkeypatch):
    monkeypatch.setattr(workers, "PATIENCE", 0.02)
    model = make_model("binary", storage=DaskStorage(own)).fit(X[:1900], Y[:1900])
    worker = min(own.nthreads())
    set_status(own, worker, Status.paused)
    assert model.optimality_gap() <= model.tol  # the other replicas are enough for reading

    with monkeypatch.context() as patch:
        patch.setattr(workers, "PAUSE_PATIENCE", 0.3)
        with pytest.raises(RuntimeError, match=f"{worker} paused") as caught:
            model.partial_fit(X[1900:], Y[1900:])
    assert "lost" not in str(caught.value)
    assert model.n_samples_ == 1900
    del caught

    (timer := threading.Timer(0.6, set_status, (own, worker, Status.running))).start()
    model.partial_fit(X[1900:], Y[1900:])
    timer.join()
    assert true_gap(model, X, Y) <= model.tol
    eventually(lambda: workers_keys(own) == keys_of(model))
