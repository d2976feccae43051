import zlib

import pytest

from tests import helpers

#: A call on a cluster is slow, so one case in this many of each test runs there by default.
THINNING = 12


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
    def is_thinned(item):
        params = getattr(item, "callspec", None) and item.callspec.params
        return bool(params) and params.get("storage") == "dask"

    if not config.getoption("--every-dask-case"):
        cases = {}
        for item in sorted(filter(is_thinned, items), key=lambda i: zlib.crc32(i.name.encode())):
            cases.setdefault(item.originalname, []).append(item)
        left_out = {item for all in cases.values() for item in set(all) - set(all[::THINNING])}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
