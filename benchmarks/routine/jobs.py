"""One night's job, two ways. Each imports only what it needs, so that it can be timed as a process.

``python -m benchmarks.routine.jobs {update,refit} FOLDER TODAY.parquet CUSTOMER``
"""

from __future__ import annotations

import pickle
import sys
from pathlib import Path

import pandas as pd


def update(folder: Path, today: Path, leaver: int) -> None:
    """Load, add the day's rows, delete one customer, and save."""
    from cfsm_sklearn import load, save

    model, rows = load(folder), pd.read_parquet(today)
    y, customers = rows.pop("label"), rows.pop("customer")
    model.partial_fit(rows, y, sample_ids=customers)
    model.partial_unfit(sample_ids=[leaver])
    save(model, folder)


def refit(folder: Path, today: Path, leaver: int) -> None:
    """Read the table, make the same changes, fit a plain pipeline, and write both back."""
    from sklearn.base import clone

    rows = pd.concat(map(pd.read_parquet, (folder / "rows.parquet", today)), ignore_index=True)
    rows = rows[rows["customer"] != leaver]
    model = clone(pickle.loads((folder / "model.pkl").read_bytes()))
    model.fit(rows.drop(columns=["label", "customer"]), rows["label"])
    rows.to_parquet(folder / "rows.parquet", index=False)
    (folder / "model.pkl").write_bytes(pickle.dumps(model))


if __name__ == "__main__":
    job = {"update": update, "refit": refit}[sys.argv[1]]
    job(Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
