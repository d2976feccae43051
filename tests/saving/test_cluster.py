import numpy as np
import pytest
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import CSVRGClassifier, load, make_incremental_pipeline, save
from cfsm_sklearn._saving.folder import folder_at
from cfsm_sklearn.distributed import DaskStorage
from cfsm_sklearn.modules import MLP
from tests.conftest import start_cluster
from tests.helpers import make_data, make_model, true_gap
from tests.saving.helpers import contents, every_byte, listed, sizes
from tests.sharded.helpers import eventually, keys_of, rows_of

pytestmark = pytest.mark.usefixtures("on_dask")
X, Y = make_data("multiclass", 3000)


def fitted(**params):
    return make_model("multiclass", **params).fit(X[:2500], Y[:2500], sample_ids=range(2500))


def test_another_cluster_has_the_same_rows_and_goes_on(tmp_path):
    model = fitted()
    with start_cluster(n_workers=1) as other:
        # The workers see the first, and not the second.
        for path in (tmp_path / "new" / "folder", f"memory://{tmp_path.name}"):
            save(model, path)
            loaded = load(path, other)
            assert contents(loaded) == contents(model)
            loaded.partial_fit(X[2500:], Y[2500:], sample_ids=range(2500, 3000))
            loaded.partial_unfit(sample_ids=range(500))
            assert true_gap(loaded, X[500:], Y[500:]) <= 1e-4
            eventually(lambda: set(other.cluster.scheduler.tasks) == keys_of(loaded))  # noqa: B023


def test_rows_go_from_memory_to_a_cluster_and_back(tmp_path, client, small_files):
    """The later shards are sparse, unlike the earlier ones."""
    model = fitted(storage=None)
    save(model, tmp_path)
    there = load(tmp_path, client)
    assert there.storage == DaskStorage(client)
    assert len(rows_of(there).shards) > 1
    assert contents(there) == contents(model)

    save(
        there.partial_fit(sparse.csr_array(X[2500:]), Y[2500:], sample_ids=range(1, 501)), tmp_path
    )
    here = load(tmp_path)
    assert here.storage is None
    assert contents(here) == contents(there) == contents(load(tmp_path, client))
    assert true_gap(here.partial_unfit(sample_ids=[0]), X[1:], Y[1:]) <= 1e-4


def test_a_window_with_decay_goes_on_wherever_each_night_loads_it(tmp_path, client, small_files):
    """The half-life is so short that the stored weights are rescaled on the way."""
    days, twin = np.arange(1000), make_model("multiclass", max_age=500, half_life=5, tol=1e-8)
    twin.set_params(storage=None, alpha=0.1)

    def add(model, new):
        ids = {"order": days[new], "customer": [f"c{day // 4}" for day in days[new]]}
        model.partial_fit(X[new], Y[new], sample_ids=ids, timestamps=days[new], if_held="replace")
        return model.partial_unfit(sample_ids={"customer": [f"c{new.stop // 4 - 2}"]})

    save(add(twin, slice(0, 400)), tmp_path)
    for stop, where in ((600, client), (800, None), (1000, client)):
        new = slice(stop - 202, stop)
        save(add(load(tmp_path, where), new), tmp_path)
        add(twin, new)
    model = load(tmp_path)
    assert contents(model)[1:] == contents(twin)[1:]
    assert model.predict_proba(X) == pytest.approx(twin.predict_proba(X), abs=2e-3)
    assert not any(X[row, 0].tobytes() in every_byte(tmp_path) for row in (0, 498, 593, 993))


def test_rows_from_a_cluster_go_to_the_current_client(tmp_path, client):
    save(fitted(storage=DaskStorage(client, replicas=1)), tmp_path / "cluster")
    save(fitted(storage=None), tmp_path / "memory")
    with client.as_current():
        loaded = load(tmp_path / "cluster")
        assert load(tmp_path / "memory").storage is None
    assert loaded.storage == DaskStorage(replicas=1)
    assert rows_of(loaded).cluster.client is client


def test_a_pipeline_refuses_a_client(tmp_path, client):
    save(make_incremental_pipeline(StandardScaler(), CSVRGClassifier()).fit(X, Y), tmp_path)
    with pytest.raises(ValueError, match=r"IncrementalPipeline.*without a client"):
        load(tmp_path, client)
    assert load(tmp_path).partial_unfit(X[:1], Y[:1]).n_samples_ == 2999


def test_a_network_and_a_search_are_saved_too(tmp_path, client):
    search = GridSearchCV(make_model("binary", module=MLP), {"max_epochs": [1]}, cv=2)
    save(search.fit(X[:200], Y[:200]), tmp_path)
    loaded = load(tmp_path, client)
    assert (loaded.predict_proba(X) == search.predict_proba(X)).all()
    assert loaded.best_estimator_.partial_unfit(X[:5], Y[:5]).n_samples_ == 195


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_shards_file_that_has_gone_bad_is_written_again(is_seen, tmp_path):
    save(model := fitted(), path := tmp_path if is_seen else f"memory://{tmp_path.name}")
    folder = folder_at(path)
    name, size = next(pair for pair in folder.sizes().items() if pair[0].endswith(".arrow"))
    folder.write(name, bytes(size))
    save(model, path)
    assert contents(load(path)) == contents(model)


def test_a_save_writes_only_the_shard_that_changed_and_erases_the_old_one(tmp_path, client):
    save(fitted(), tmp_path)
    before, trace = set(sizes(tmp_path)), np.float64(X[0, 0]).tobytes()
    assert trace in every_byte(tmp_path)
    save(load(tmp_path, client).partial_unfit(sample_ids=[0]), tmp_path)
    assert trace not in every_byte(tmp_path)
    assert set(sizes(tmp_path)) == listed(tmp_path)
    assert sorted(name.rpartition(".")[2] for name in listed(tmp_path) - before) == [
        "arrow",
        "json",
        "pickle",
    ]
    assert len(listed(tmp_path) & before) >= 2
    assert true_gap(load(tmp_path, client), X[1:2500], Y[1:2500]) <= 1e-4


def test_a_worker_names_a_damaged_file(tmp_path, client):
    save(fitted(), tmp_path)
    path = next(tmp_path.glob("*.arrow"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        load(tmp_path, client)
