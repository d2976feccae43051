"""What is particular to rows on a cluster. The contract and gap tests run on both storages."""

import copy
import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline
from cfsm_sklearn._rows.sharded import store
from cfsm_sklearn._rows.sharded.cluster import Cluster
from cfsm_sklearn._rows.sharded.shard import Part
from cfsm_sklearn.distributed import DaskStorage
from cfsm_sklearn.forgetting import audit_removal, certified_release
from cfsm_sklearn.modules import MLP, Conv4, Linear
from tests.helpers import flat_weights, make_data, make_model, true_gap
from tests.sharded.helpers import eventually, keys_of, rows_of, workers_have, workers_keys

pytestmark = pytest.mark.usefixtures("on_dask")
X, Y = make_data("multiclass", 3000)


@pytest.fixture
def fetched(monkeypatch):
    """How many rows came to the client, at each fetch."""
    counts, fetch = [], store.ShardedRows._fetch
    monkeypatch.setattr(
        store.ShardedRows,
        "_fetch",
        lambda rows, ranks, names: counts.append(len(ranks)) or fetch(rows, ranks, names),
    )
    return counts


def test_small_calls_are_merged_and_leave_nothing_behind_on_the_scheduler(client):
    model = make_model("multiclass")
    for start in range(0, 1200, 20):
        model.partial_fit(X[start : start + 20], Y[start : start + 20])
    sizes = [shard.size for shard in rows_of(model).shards]
    assert sum(sizes) == 1200
    assert len(sizes) <= 7
    assert max(sizes) <= 1024
    eventually(lambda: set(client.cluster.scheduler.tasks) == keys_of(model))


def test_neither_a_pass_nor_a_search_brings_the_other_rows_to_the_client(fetched, monkeypatch):
    monkeypatch.setattr(store, "SHARD_BYTES", 1 << 20)
    X, y = make_data("binary", 60_000)
    model = make_model("binary").fit(X, y, sample_ids=[f"row {i}" for i in range(60_000)])
    assert model.optimality_gap() <= 1e-4
    assert max(fetched, default=0) <= 60_000 / 8
    fetched.clear()
    model.partial_unfit(X[:3], y[:3]).partial_unfit(sample_ids=["row 59999"])
    assert fetched == [3, 3, 1, 1]


@pytest.mark.parametrize("module", [None, MLP])
def test_a_calls_inner_steps_share_one_fetch(module, fetched):
    params = {"solver": "csvrg-pl", "max_epochs": 1, "refresh_fraction": 0.5, "lr": 0.1}
    model = make_model("multiclass", module=module, **params).fit(X[:2000], Y[:2000])
    fetched.clear()
    model.partial_fit(X[2000:2010], Y[2000:2010])
    assert len(fetched) == 1


@pytest.mark.parametrize("module", [None, MLP])
def test_the_papers_solver_takes_the_same_steps_as_in_memory(module, monkeypatch):
    monkeypatch.setattr("cfsm_sklearn._rows.sharded.cluster.FAN_IN", 2)
    found = []
    for params in ({}, {"storage": None}):
        model = make_model("multiclass", module=module, solver="csvrg-pl", n_steps=3, **params)
        model.partial_fit(X[:2500], Y[:2500]).partial_fit(X[2500:], Y[2500:])
        model.partial_unfit(X[::100], Y[::100])
        found.append([*model.decision_function(X[:9]).ravel(), model.gradient_norm()])
    assert_allclose(*found, atol=1e-5)


def test_the_linear_module_reaches_the_optimum():
    model = make_model("multiclass", module=Linear, alpha=0.01).fit(X[:1500], Y[:1500])
    assert true_gap(model, X[:1500], Y[:1500]) <= 1e-4


def test_batch_norm_sees_mixed_batches_though_each_shard_has_one_class():
    rng, y = np.random.default_rng(0), np.repeat([0, 1], 256)
    images = (rng.random((512, 1, 16, 16)) * 100 + 100 * y[:, None, None, None]).astype(np.uint8)
    params = {"module__width": 4, "solver": "csvrg-pl", "max_epochs": 2, "lr": 0.05}
    here, there = (
        make_model("binary", module=Conv4, **params, **where).fit(images, y)._state.model.anchor
        for where in ({"storage": None}, {})
    )
    assert_allclose(there.point, here.point, atol=1e-5)
    assert (there.gradient - here.gradient).norm() < 0.3 * here.gradient.norm()


def test_a_network_is_scrubbed_and_audited():
    model = make_model("multiclass", module=MLP, max_epochs=2).fit(X[:1500], Y[:1500])
    model.partial_unfit(X[:100], Y[:100])
    assert audit_removal(model, X[:100], Y[:100], X[1500:], Y[1500:]).mean_gap < 5


def test_a_removed_row_is_on_no_worker_and_in_no_spilled_file(client):
    model = make_model("multiclass").fit(X + 7, Y)
    client.run(lambda dask_worker: [dask_worker.data.evict() for _ in list(dask_worker.data.fast)])
    assert all(client.run(lambda dask_worker: len(dask_worker.data.slow)).values())
    assert workers_have(client, X[5, 0] + 7)
    model.partial_unfit(X[5:6] + 7, Y[5:6])
    assert not workers_have(client, X[5, 0] + 7)
    assert workers_have(client, X[6, 0] + 7)


@pytest.mark.parametrize("way", ["retrain", "every row", "fit", "move"])
def test_a_store_that_is_replaced_is_erased_though_something_still_refers_to_it(way, client):
    model = make_model("multiclass").fit(X[:200] + 5, Y[:200], sample_ids=range(200))
    old = rows_of(model)
    assert workers_have(client, X[0, 0] + 5)
    model.set_params(**{"retrain": {"forget": way}, "move": {"storage": None}}.get(way, {}))
    if way == "fit":
        model.fit(X[200:300], Y[200:300])
    else:
        model.partial_unfit(sample_ids=range(200 if way == "every row" else 1))
    assert not workers_have(client, X[0, 0] + 5), old


def test_a_failed_call_changes_nothing_and_its_rows_are_released(client, monkeypatch):
    model = make_model("multiclass").fit(X[:2000], Y[:2000], sample_ids=range(2000))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError) as kept_alive:  # noqa: PT012
        patch.setattr(Cluster, "reduce", lambda *_: 1 / 0)
        model.partial_fit(X[2000:] + 9, Y[2000:] + 1, sample_ids=range(2000, len(Y)))
    assert workers_have(client, X[2000, 0] + 9)
    assert model.partial_unfit(sample_ids=[0]).sample_ids_.tolist() == list(range(1, 2000))
    assert not workers_have(client, X[2000, 0] + 9), kept_alive


def test_a_large_removal_is_read_a_part_at_a_time_and_is_one_call(fetched, monkeypatch):
    monkeypatch.setattr(store, "TAKE_BYTES", 1 << 15)
    model = make_model("regression").fit(X, X[:, 0] + Y, sample_ids=Y)
    model.partial_unfit(sample_ids=[0, 9], missing="ignore")
    call = model.history_[-1]
    assert (call["call"], call["n_removed"], call["n_missing"]) == (2, (Y == 0).sum(), 1)
    assert 512 in fetched
    assert true_gap(model, X[Y > 0], (X[:, 0] + Y)[Y > 0]) <= 1e-4


def test_copies_share_no_rows_and_a_dropped_estimator_frees_its_own(client):
    model = make_model("multiclass").fit(X, Y)
    twins = [clone(model).fit(X, Y), copy.deepcopy(model), copy.copy(model)]
    for twin in twins:
        assert not keys_of(twin) & keys_of(model)
        twin.partial_unfit(X[:9], Y[:9])
    del twins, twin
    eventually(lambda: workers_keys(client) == keys_of(model))
    assert model.partial_unfit(X[:9], Y[:9]).n_samples_ == 2991


def test_an_error_on_a_worker_reaches_the_caller_and_pins_no_rows(client):
    model = make_model("multiclass").fit(X[:200], Y[:200])
    with pytest.raises(ZeroDivisionError):
        rows_of(model).reduce(lambda part: 1 / 0, max)
    del model
    eventually(lambda: not workers_keys(client))


def test_a_search_runs_on_the_workers_that_hold_its_rows(client):
    grid = {"alpha": [1e-3, 10]}
    with client.as_current(), joblib.parallel_config("dask", client=client):
        search = GridSearchCV(make_model("multiclass"), grid, cv=2, n_jobs=-1, error_score="raise")
        search.fit(X[:600], Y[:600])
    local = GridSearchCV(CSVRGClassifier(), grid, cv=2).fit(X[:600], Y[:600])
    assert_allclose(*(one.cv_results_["mean_test_score"] for one in (search, local)))
    assert search.best_estimator_.partial_fit(X[600:700], Y[600:700]).n_samples_ == 700


def test_what_is_shipped_is_an_ordinary_local_model(client):
    model = make_model("multiclass").fit(X, Y)
    with pytest.raises(TypeError, match=r"cfsm_sklearn\.save"):
        pickle.dumps(model)
    for shipped in (model.without_data(), certified_release(model, 1, 1e-6)):
        content = pickle.dumps(shipped)
        assert b"distributed" not in content
        assert_allclose(flat_weights(pickle.loads(content)), flat_weights(model), atol=0.02)
    storage = pickle.loads(pickle.dumps(model.storage))
    assert storage == clone(model).storage == DaskStorage(client.scheduler.address)


def test_a_new_storage_moves_the_rows_at_the_next_call(on_dask, client):
    model = make_model("multiclass", storage=None).fit(X[:2000], Y[:2000], sample_ids=range(2000))
    model.set_params(storage=on_dask).partial_fit(
        X[2000:], Y[2000:], sample_ids=range(2000, len(Y))
    )
    assert keys_of(model) <= workers_keys(client)
    model.set_params(storage=None).partial_unfit(sample_ids=range(10))
    eventually(lambda: not workers_keys(client))
    assert true_gap(pickle.loads(pickle.dumps(model)), X[10:], Y[10:]) <= 1e-4


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_rows_that_arrive_at_an_odd_offset_are_aligned_for_blas(form):
    buffers = []
    header = pickle.dumps(Part({"x": form(X)}), 5, buffer_callback=buffers.append)
    odd = [memoryview(b"." + bytes(buffer))[1:] for buffer in buffers]
    x = pickle.loads(header, buffers=odd).fields["x"]
    assert (x.data if sparse.issparse(x) else x).flags.aligned
    assert (sparse.csr_array(x).toarray() == X).all()


def test_mistakes_get_clear_errors(client):
    with pytest.raises(ValueError, match="a DaskStorage"):
        CSVRGClassifier(storage=client).fit(X, Y)
    with pytest.raises(ValueError, match="replicas must"):
        DaskStorage(client, replicas=0)
    with pytest.raises(ValueError, match="client must"):
        DaskStorage(client.cluster)
    with pytest.raises(ValueError, match="no Dask client"):
        CSVRGClassifier(storage=DaskStorage()).fit(X, Y)
    with pytest.raises(ValueError, match="cannot have a storage"):
        make_incremental_pipeline(StandardScaler(), make_model("binary")).fit(X, Y)
