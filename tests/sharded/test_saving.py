import pytest
from sklearn.model_selection import GridSearchCV

from cfsm_sklearn._rows.sharded.files import Folder
from cfsm_sklearn.distributed import load_sharded, save_sharded
from cfsm_sklearn.modules import MLP
from tests.conftest import start_cluster
from tests.helpers import flat_weights, make_data, make_model, true_gap
from tests.sharded.helpers import eventually, files_have, keys_of

pytestmark = pytest.mark.usefixtures("on_dask")
X, Y = make_data("multiclass", 3000)


def fitted(**params):
    return make_model("multiclass", **params).fit(X[:2500], Y[:2500], sample_ids=range(2500))


def test_another_cluster_goes_on_exactly(tmp_path):
    model = fitted()
    with start_cluster(n_workers=1) as other:
        # The workers see the first, and not the second.
        for path in (tmp_path / "new" / "folder", f"memory://{tmp_path.name}"):
            save_sharded(model, path)
            loaded = load_sharded(path, other)
            for one in (model, loaded):
                one.partial_fit(X[2500:], Y[2500:])
            assert (flat_weights(loaded) == flat_weights(model)).all()
            loaded.partial_unfit(sample_ids=range(0, 2500, 7))
            eventually(lambda: set(other.cluster.scheduler.tasks) == keys_of(loaded))  # noqa: B023


def test_a_network_and_a_search_are_saved_too(tmp_path, client):
    search = GridSearchCV(make_model("binary", module=MLP), {"max_epochs": [1]}, cv=2)
    save_sharded(search.fit(X[:200], Y[:200]), tmp_path)
    loaded = load_sharded(tmp_path, client)
    assert (loaded.predict_proba(X) == search.predict_proba(X)).all()
    assert loaded.best_estimator_.partial_unfit(X[:5], Y[:5]).n_samples_ == 195


def test_a_save_writes_only_what_changed_and_erases_what_it_supersedes(tmp_path, client):
    (tmp_path / "notes.txt").write_text("mine")
    save_sharded(fitted(), tmp_path)
    before = {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert files_have(tmp_path, X[0, 0])
    save_sharded(load_sharded(tmp_path, client).partial_unfit(sample_ids=[0]), tmp_path)
    after = {path.name: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert not files_have(tmp_path, X[0, 0])
    assert (len(after), len(after.items() & before.items())) == (5, 3)
    assert true_gap(load_sharded(tmp_path, client), X[1:2500], Y[1:2500]) <= 1e-4


@pytest.mark.parametrize("fault", ["unpicklable", "no room"])
def test_a_failed_save_leaves_the_one_before(fault, tmp_path, client, monkeypatch):
    save_sharded(model := fitted(), tmp_path)
    model.partial_unfit(sample_ids=range(0, 2500, 2))
    with monkeypatch.context() as patch:
        if fault == "unpicklable":
            patch.setattr(model, "hook", lambda: None, raising=False)
        else:
            patch.setattr(Folder, "write", lambda *_: 1 / 0)
        with pytest.raises(Exception, match=r"lambda|division"):
            save_sharded(model, tmp_path)
    assert load_sharded(tmp_path, client).n_samples_ == 2500
    save_sharded(model, tmp_path)
    assert not files_have(tmp_path, X[0, 0])


@pytest.mark.parametrize("pattern", ["*.shard", "*.cfsm"])
def test_a_damaged_or_missing_file_is_named(pattern, tmp_path, client):
    save_sharded(model := fitted(), tmp_path)
    path = next(tmp_path.glob(pattern))
    whole = path.read_bytes()
    for content in (b"", whole[:-1], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            load_sharded(tmp_path, client)
    path.write_bytes(whole[:-1])
    save_sharded(model, tmp_path)
    assert load_sharded(tmp_path, client).n_samples_ == 2500
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        load_sharded(tmp_path, client)
