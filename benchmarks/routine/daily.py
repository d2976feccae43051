"""The nightly job on raw rows: load, add 50 rows, delete one customer, and save.

It is timed against reading the table from Parquet, refitting a plain pipeline and writing both
back. Exits with 1 if the model that it ends with is not the one that retraining gives.
"""

from __future__ import annotations

import compileall
import io
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import fetch_openml
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import cfsm_sklearn
from benchmarks.datasets import local
from benchmarks.reporting import arguments, table
from benchmarks.routine import jobs
from cfsm_sklearn import CSVRGClassifier, load, make_incremental_pipeline, save

N_ADDED, ROWS_A_CUSTOMER, ALPHA = 50, 3, 1e-4
#: Rows that are never trained on, on which the two models are compared.
N_TEST = 3000


def adult(folder: Path | None) -> tuple[Any, pd.DataFrame]:
    """The transformers, and a table whose last column is the label."""
    if local(folder, "adult_train.csv.gz"):
        paths = [local(folder, f"adult_{part}.csv.gz") for part in ("train", "test")]
        frame = pd.concat([pd.read_csv(path, na_values="?") for path in paths], ignore_index=True)
    else:
        frame = fetch_openml("adult", version=2).frame
    words = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    numbers = (StandardScaler(), make_column_selector(dtype_include="number"))
    return make_column_transformer(numbers, remainder=words), frame


def adult_million(folder: Path | None) -> tuple[Any, pd.DataFrame]:
    """Rows drawn from Adult, with noise in the age and the census weight so that few repeat."""
    front, frame = adult(folder)
    rng, size = np.random.default_rng(0), 1_000_000 + N_TEST
    frame = frame.sample(size, replace=True, random_state=0, ignore_index=True)
    frame["age"] += rng.integers(-2, 3, size)
    frame["fnlwgt"] += rng.integers(-5000, 5001, size)
    return front, frame


def ag_news(folder: Path | None) -> tuple[Any, pd.DataFrame]:
    from benchmarks.networks.continual_data import load

    train = load("ag_news", folder, "train")
    frame = pd.DataFrame({"text": train.X, "topic": train.y}).sample(frac=1, random_state=0)
    return make_column_transformer((TfidfVectorizer(min_df=2), "text")), frame


#: Each with the number of nights that are timed, in this process and then as whole processes.
TABLES = {
    "adult": (adult, 9, 7),
    "adult_million": (adult_million, 3, 1),
    "ag_news": (ag_news, 3, 5),
}


def in_this_process(job: Callable[..., None], *given: Any) -> None:
    job(*given)


def as_a_process(job: Callable[..., None], *given: Any) -> None:
    command = [sys.executable, "-m", jobs.__name__, job.__name__, *map(str, given)]
    subprocess.run(command, check=True)


def files_in(folder: Path) -> set[tuple[str, int, int]]:
    return {(one.name, one.stat().st_mtime_ns, one.stat().st_size) for one in folder.iterdir()}


def megabytes(files: set[tuple[str, int, int]]) -> float:
    return sum(size for *_, size in files) / 1e6


def split(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    return rows.drop(columns=["label", "customer"]), rows["label"]


def routine(
    front: Any, frame: pd.DataFrame, n_inside: int, n_processes: int, scratch: Path
) -> tuple[list[str], bool]:
    # The first night is not timed. It does the imports, and so leaves them out of the next ones.
    nights = [in_this_process] * (1 + n_inside) + [as_a_process] * n_processes
    rng, frame = np.random.default_rng(0), frame.rename(columns={frame.columns[-1]: "label"})
    frame["customer"] = rng.integers(len(frame) // ROWS_A_CUSTOMER, size=len(frame))
    frame = pd.read_parquet(io.BytesIO(frame.to_parquet()))  # so missing values have one form
    test, frame = frame[-N_TEST:], frame[:-N_TEST]
    first, later = frame[: -N_ADDED * len(nights)], frame[-N_ADDED * len(nights) :]
    folders = {jobs.update: scratch / "ours", jobs.refit: scratch / "plain"}

    model = make_incremental_pipeline(front, CSVRGClassifier(alpha=ALPHA, random_state=0))
    save(model.fit(*split(first), sample_ids=first["customer"]), folders[jobs.update])
    del model
    peer = make_pipeline(front, LogisticRegression(C=1 / (ALPHA * len(first)), max_iter=1000))
    folders[jobs.refit].mkdir()
    first.to_parquet(folders[jobs.refit] / "rows.parquet", index=False)
    (folders[jobs.refit] / "model.pkl").write_bytes(pickle.dumps(peer))

    seconds, written = np.zeros((2, 2, len(nights)))
    leavers = rng.choice(first["customer"].unique(), len(nights), replace=False).tolist()
    for night, run in enumerate(nights):
        later[night * N_ADDED :][:N_ADDED].to_parquet(today := scratch / "today", index=False)
        for way, (job, folder) in enumerate(folders.items()):
            before, start = files_in(folder), time.perf_counter()
            run(job, folder, today, leavers[night])
            seconds[way, night] = time.perf_counter() - start
            written[way, night] = megabytes(files_in(folder) - before)

    model, held = load(folders[jobs.update]), pd.read_parquet(folders[jobs.refit] / "rows.parquet")
    assert np.array_equal(model.sample_ids_, held["customer"])
    exact = LogisticRegression(C=1 / (ALPHA * len(held)), solver="newton-cg", tol=1e-7)
    exact, X_test = make_pipeline(clone(front), exact).fit(*split(held)), split(test)[0]
    agreement = np.mean(model.predict(X_test) == exact.predict(X_test))

    inside, whole = (np.median(part, axis=1) for part in np.split(seconds[:, 1:], [n_inside], 1))
    stored = [megabytes(files_in(folder)) for folder in folders.values()]
    return [
        f"{len(held):,}",
        *(f"{a:.2f} / {b:.2f} ({b / a:.1f}×)" for a, b in (inside, whole)),
        *(f"{a:.1f} / {b:.1f}" for a, b in (written[:, 1:].mean(axis=1), stored)),
        f"{100 * agreement:.2f}",
    ], bool(agreement >= 0.995)


def main(argv: list[str] | None = None) -> int:
    parser = arguments(__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    options, lines, passed = parser.parse_args(argv), [], True
    # As pip does at an install, and did for the libraries that the refit imports.
    compileall.compile_dir(cfsm_sklearn.__path__[0], quiet=1)
    for name in options.tables:
        read, *counts = TABLES[name]
        with tempfile.TemporaryDirectory() as scratch:
            line, agrees = routine(*read(options.data), *counts, Path(scratch))
        lines.append([name, *line])
        passed &= agrees
    header = ["Data", "Rows held", "Without imports, s", "Whole process, s", "Written, MB"]
    print("Each pair is this package's figure, and then the refit's.")
    print(table([*header, "Stored, MB", "Same predictions, %"], lines))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
