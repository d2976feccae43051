"""The daily routine on raw rows: tune and save, then load, add, remove and save, 30 times over.

Each round runs in a new process. Exits with 1 if the result is not what retraining gives.
"""

from __future__ import annotations

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import fetch_openml
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.datasets import local
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline

ROUNDS = 30


def adult(folder: Path | None) -> tuple[Any, ...]:
    if local(folder, "adult_train.csv.gz"):
        paths = [local(folder, f"adult_{part}.csv.gz") for part in ("train", "test")]
        frame = pd.concat([pd.read_csv(path, na_values="?") for path in paths], ignore_index=True)
    else:
        frame = fetch_openml("adult", version=2).frame
    y = frame.pop(frame.columns[-1]).to_numpy(str)
    words = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    numbers = (StandardScaler(), make_column_selector(dtype_include="number"))
    front = make_column_transformer(numbers, remainder=words)
    return front, frame[:32_561], y[:32_561], frame[32_561:], y[32_561:]


def ag_news(folder: Path | None) -> tuple[Any, ...]:
    from benchmarks.networks.continual_data import load

    train, test = (load("ag_news", folder, part) for part in ("train", "test"))
    return TfidfVectorizer(min_df=2), pd.Series(train.X), train.y, test.X, test.y


def one_round(path: Path, added: tuple[Any, ...], by_value: tuple[Any, ...], by_id: Any) -> None:
    model, (X, y, ids) = joblib.load(path), added
    model.partial_fit(X, y, sample_ids=ids)
    model.partial_unfit(by_value[0], by_value[1], sample_ids=by_value[2])
    joblib.dump(model.partial_unfit(sample_ids=by_id), path)


def routine(name: str, folder: Path | None, path: Path) -> tuple[list[str], bool]:
    front, X, y, X_test, y_test = {"adult": adult, "ag_news": ag_news}[name](folder)
    rng, held = np.random.default_rng(0), np.arange(len(y) // 5)
    model = make_incremental_pipeline(front, CSVRGClassifier(random_state=0))
    search = GridSearchCV(model, {"csvrgclassifier__alpha": [1e-5, 1e-4, 1e-3]}, cv=2)
    joblib.dump(search.fit(X.iloc[held], y[held], sample_ids=held).best_estimator_, path)
    # Each child is forked from a server that has imported the code and never seen the model.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.harness"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for new in np.array_split(np.arange(len(held), len(y)), ROUNDS):
            held = np.append(held, new)
            gone = rng.choice(held, 40, replace=False)
            held, rows = np.setdiff1d(held, gone), gone[:20]
            calls = (X.iloc[new], y[new], new), (X.iloc[rows], y[rows], rows), gone[20:]
            pool.submit(one_round, path, *calls).result()

    model = joblib.load(path)
    assert np.array_equal(model.sample_ids_, held)
    peer = LogisticRegression(C=1 / (model[-1].alpha * len(held)), solver="newton-cg", tol=1e-9)
    plain = make_pipeline(clone(front), peer).fit(X.iloc[held], y[held])
    before, target = model.score(X_test, y_test), plain.score(X_test, y_test)
    after = model.refit().score(X_test, y_test)
    agreement = np.mean(model.predict(X_test) == plain.predict(X_test))
    scores = [f"{100 * value:.2f}" for value in (before, after, target, agreement)]
    line = [name, f"{len(held):,}", *scores, f"{path.stat().st_size / 1e6:.1f}"]
    return line, agreement >= 0.999 and (name != "adult" or abs(before - target) <= 0.005)


def main(argv: list[str] | None = None) -> int:
    folder = arguments(__doc__).parse_args(argv).data
    with tempfile.TemporaryDirectory() as scratch:
        results = [routine(name, folder, Path(scratch) / name) for name in ("adult", "ag_news")]
    header = ["Data", "Rows held", "Accuracy before `refit()`", "After", "scikit-learn"]
    print(table([*header, "Same predictions, %", "File, MB"], [line for line, _ in results]))
    return int(not all(passed for _, passed in results))


if __name__ == "__main__":
    sys.exit(main())
