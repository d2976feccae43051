import zlib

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


def pytest_collection_modifyitems(config, items):
    """A call on a cluster is slow, so by default one case of a third of the tests runs there."""

    def is_on_dask(item):
        return hasattr(item, "callspec") and item.callspec.params.get("storage") == "dask"

    if not config.getoption("--every-dask-case"):
        cases = sorted(filter(is_on_dask, items), key=lambda item: zlib.crc32(item.name.encode()))
        chosen = {item.originalname: item for item in reversed(cases)}.values()
        chosen = [item for item in chosen if zlib.crc32(item.originalname.encode()) % 3 == 0]
        left_out = set(cases) - {item for item in chosen if not item.get_closest_marker("long")}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
