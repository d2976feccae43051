import pytest

from tests import helpers


def start_cluster(**options):
    from distributed import Client

    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "3GB", **options}
    return Client(
        host="127.0.0.1", dashboard_address="127.0.0.1:0", set_as_default=False, **options
    )


@pytest.fixture(scope="session")
def client():
    with start_cluster() as client:
        yield client


@pytest.fixture
def on_dask(client, monkeypatch):
    """A storage whose shards are small enough for a test to have several."""
    from cfsm_sklearn.distributed import DaskStorage

    monkeypatch.setattr("cfsm_sklearn._rows.sharded.store.SHARD_BYTES", 1 << 16)
    monkeypatch.setitem(helpers.DEFAULTS, "storage", DaskStorage(client))
    return helpers.DEFAULTS["storage"]


@pytest.fixture(params=["memory", "dask"])
def storage(request):
    """Where ``make_model`` puts its rows."""
    return request.getfixturevalue("on_dask") if request.param == "dask" else None


def pytest_configure(config):
    config.addinivalue_line("markers", "cluster: its first case also runs on Dask by default")


def pytest_collection_modifyitems(config, items):
    """A call on a cluster is slow, so only tests marked ``cluster`` run there, in one case each."""
    if config.getoption("--every-dask-case"):
        return
    left_out, chosen = set(), set()
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("storage") == "dask":
            if item.get_closest_marker("cluster") and item.function not in chosen:
                chosen.add(item.function)
            else:
                left_out.add(item)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
