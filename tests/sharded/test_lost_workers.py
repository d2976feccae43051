"""Each test ends worker processes of a cluster of its own. Dask then starts others."""

import os
import signal

import pytest

from cfsm_sklearn._rows.sharded.workers import Workers
from cfsm_sklearn.distributed import DaskStorage
from tests.conftest import start_cluster
from tests.helpers import make_data, make_model, true_gap
from tests.sharded.helpers import eventually, keys_of, rows_of, workers_keys

X, Y = make_data("multiclass", 4000)


@pytest.fixture
def own(monkeypatch):
    monkeypatch.setattr("cfsm_sklearn._rows.sharded.store.SHARD_BYTES", 1 << 15)
    with start_cluster() as client:
        yield client


def kill(client, worker=None):
    pids = client.run(os.getpid)
    os.kill(pids[worker or min(pids)], signal.SIGKILL)


def test_a_stream_outlives_both_of_its_workers_in_turn(own):
    model, first = make_model("multiclass", storage=DaskStorage(own)), sorted(own.nthreads())
    for start in range(0, 4000, 500):
        rows = slice(start, start + 500)
        model.partial_fit(X[rows], Y[rows], sample_ids=range(4000)[rows])
        own.amm.run_once()  # which drops spare copies of a key
        if start in (1000, 2500):
            kill(own, first[0])
        model.partial_unfit(sample_ids=[start])
        if start in (1000, 2500):
            eventually(lambda: len(set(own.nthreads()) - {first[0]}) == 2)
            first.pop(0)
    kept = [row for row in range(4000) if row % 500]
    assert model.sample_ids_.tolist() == kept
    assert (rows_of(model).values("x") == X[kept]).all()
    assert true_gap(model, X[kept], Y[kept]) <= 1e-4
    eventually(lambda: workers_keys(own) == keys_of(model))


def test_a_worker_that_dies_in_the_middle_of_a_rewrite_or_a_pass_costs_no_row(own, monkeypatch):
    model = make_model("multiclass", storage=DaskStorage(own)).fit(X, Y)
    pids, submit = [], Workers.map

    def submit_and_kill(self, work, inputs):
        if pids and len(inputs) > 4:
            os.kill(pids.pop(), signal.SIGKILL)
        return submit(self, work, inputs)

    monkeypatch.setattr(Workers, "map", submit_and_kill)
    rows, (pid, _) = rows_of(model), own.run(os.getpid).values()
    pids.append(pid)
    fewer = rows.without(rows.oldest(4000)[::2])
    assert (fewer.values("x") == X[1::2]).all()
    eventually(lambda: len(own.nthreads()) == 2)
    norm = model.gradient_norm()
    pids.append(min(own.run(os.getpid).values()))
    assert model.gradient_norm() == norm
    assert not pids


def test_a_retiring_worker_hands_over_its_rows_and_a_lost_one_stops_training(own):
    model = make_model("multiclass", storage=DaskStorage(own, replicas=1)).fit(X, Y)
    own.retire_workers([min(own.nthreads())])
    assert model.partial_unfit(X[:1], Y[:1]).n_samples_ == 3999
    state, predicted = model._state, model.predict(X)
    kill(own)
    for call in (lambda: model.partial_fit(X[:1], Y[:1]), model.optimality_gap):
        with pytest.raises(RuntimeError, match="rows were lost"):
            call()
    own.close()
    with pytest.raises(RuntimeError, match="client is closed"):
        model.partial_unfit(X[1:2], Y[1:2])
    assert model._state is state
    assert (model.predict(X) == predicted).all()
