import gc
import pickle
import time
from pathlib import Path

import numpy as np


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        gc.collect()
        time.sleep(0.05)


def rows_of(model):
    return model._state.training.rows


def keys_of(model):
    replicas = (replica for shard in rows_of(model).shards for replica in shard.replicas)
    return {future.key for replica in replicas for future in replica[1:]}


def workers_keys(client):
    return {key for keys in client.has_what().values() for key in keys}


def is_in(value, content):
    return np.float64(value).tobytes() in content


def files_have(folder, value):
    return any(
        is_in(value, path.read_bytes()) for path in Path(folder).rglob("*") if path.is_file()
    )


def workers_have(client, value):
    """In memory, or in a file that they have spilled to."""

    def look(dask_worker):
        found = pickle.dumps(list(dask_worker.data.fast.values()))
        return is_in(value, found) or files_have(dask_worker.local_directory, value)

    return any(client.run(look).values())
