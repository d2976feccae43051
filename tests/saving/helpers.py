import json
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy import sparse

from cfsm_sklearn._rows.base import RAW
from tests.helpers import flat_weights


def manifest(folder):
    (path,) = Path(folder).glob("cfsm-*.json")
    return json.loads(path.read_text())


def listed(folder):
    """The names of the files that the save needs."""
    plain = manifest(folder)
    rows = [file for held in plain["rows"] for file in held["files"]]
    files = [plain["model"], *plain["arrays"], *plain["tables"], *rows]
    return {file["name"] for file in files} | {next(Path(folder).glob("cfsm-*.json")).name}


def sizes(folder):
    return {path.name: path.stat().st_size for path in Path(folder).iterdir()}


def every_byte(folder):
    """Of every file, and of every buffer of an Arrow file once it is decompressed."""
    parts = []
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        parts.append(path.read_bytes())
        if path.suffix == ".arrow":
            for column in pa.ipc.open_file(parts[-1]).get_batch(0).columns:
                arrays = [column, *([column.dictionary] if hasattr(column, "dictionary") else [])]
                parts += [part.to_pybytes() for one in arrays for part in one.buffers() if part]
    return b"".join(parts)


def contents(model):
    """The weights and all that is held of the rows, in a form that compares with ``==``."""
    rows = model._state.training.rows
    fields = {name: rows.values(name) for name in next(iter(rows.fields())) if name != RAW}
    dense = {k: v.toarray() if sparse.issparse(v) else np.asarray(v) for k, v in fields.items()}
    plain = {name: (values.dtype.str, values.tolist()) for name, values in dense.items()}
    return flat_weights(model).tolist(), plain, rows.next_serial, len(model.history_)
