"""A pipeline on drifting streams, against fitting scikit-learn's pipeline again after each call.

Every row is added in calls of 100, and then the older half is removed by value in calls of 100.
``agreement`` compares the two at 40 calls, and exits with 1 if they differ. ``speed`` times them.
``memory`` compares the raw rows that are held with an Arrow table of them.
"""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import fetch_openml
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

from benchmarks.datasets import local
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn._rows.base import RAW

BATCH = 100
ALPHA = 1e-4
LIMIT = 0.02


class Stream(NamedTuple):
    front: Any
    X: Any
    y: np.ndarray
    #: The rows to compare predictions on.
    asked: Any
    classify: bool = True

    def model(self, **params: Any) -> Any:
        last = CSVRGClassifier if self.classify else CSVRGRegressor
        return make_incremental_pipeline(self.front, last(alpha=ALPHA, random_state=0, **params))

    def plain(self, held: slice, exact: bool) -> Any:
        """Of the same objective. Unless ``exact``, it has scikit-learn's solver and tolerance."""
        X, y = self.X.iloc[held], self.y[held]
        if self.classify:
            last = LogisticRegression(C=1 / (ALPHA * len(y)), max_iter=1000)
            last.set_params(**({"solver": "newton-cg", "tol": 1e-7} if exact else {}))
        else:
            last = Ridge(alpha=ALPHA * len(y), tol=1e-10 if exact else 1e-4)
        return make_pipeline(clone(self.front), last).fit(X, y)

    def calls(self, model: Any) -> Iterator[tuple[slice, float]]:
        """The rows held after each call, and its time. scikit-learn cannot fit just one class."""
        n_rows = len(self.y)
        adding = [(start, slice(0, start + BATCH)) for start in range(0, n_rows, BATCH)]
        removing = [(start, slice(start + BATCH, n_rows)) for start in range(0, n_rows // 2, BATCH)]
        for start, held in adding + removing:
            rows = self.X.iloc[start : start + BATCH], self.y[start : start + BATCH]
            seconds = timed(model.partial_unfit if held.start else model.partial_fit, *rows)
            if len(set(self.y[held].tolist())) > 1:
                yield held, seconds

    def checkpoints(self, count: int) -> set[int]:
        """Evenly spaced, so that their mean time stands for that of all the calls."""
        n_calls = sum(1 for _ in self.calls(_Idle))
        return set(((np.arange(count) + 0.5) * n_calls / count).astype(int).tolist())


class _Idle:
    partial_fit = partial_unfit = staticmethod(lambda X, y: None)


def timed(work: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def for_tables(*steps: Any) -> Any:
    numbers = make_pipeline(SimpleImputer(strategy="median"), *steps or [StandardScaler()])
    return make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )


def adult(folder: Path | None) -> Stream:
    if local(folder, "adult_train.csv.gz"):
        paths = [local(folder, f"adult_{part}.csv.gz") for part in ("train", "test")]
        frame = pd.concat([pd.read_csv(path, na_values="?") for path in paths], ignore_index=True)
    else:
        frame = fetch_openml("adult", version=2).frame
    frame = frame.rename(columns=lambda name: name.replace("-", "_"))
    train = frame[:32_561].sort_values(["native_country", "occupation"], kind="stable")
    return Stream(
        for_tables(), train.iloc[:, :-1], train.iloc[:, -1].to_numpy(str), frame.iloc[32_561:, :-1]
    )


def california(folder: Path | None, *steps: Any) -> Stream:
    path = local(folder, "california_housing.csv.gz")
    frame = pd.read_csv(path) if path else fetch_openml("california_housing", version=1).frame
    y = frame.pop("median_house_value").to_numpy(float)
    return Stream(for_tables(*steps), frame, y, frame, classify=False)


def ag_news(folder: Path | None, front: Any) -> Stream:
    from benchmarks.networks.continual_data import load

    train, test = (load("ag_news", folder, part) for part in ("train", "test"))
    order = np.argsort(train.y[:20_000], kind="stable")
    return Stream(front, pd.Series(train.X[order]), train.y[order], pd.Series(test.X))


STREAMS: dict[str, Callable[[Path | None], Stream]] = {
    "adult": adult,
    "california": california,
    "minmax": lambda folder: california(folder, MinMaxScaler()),
    "pca": lambda folder: california(folder, StandardScaler(), PCA(6)),
    "counts": lambda folder: ag_news(folder, CountVectorizer()),
    "tfidf": lambda folder: ag_news(folder, TfidfVectorizer()),
}


def agreement(stream: Stream, count: int = 40) -> tuple[list[str], bool]:
    model, checkpoints, lines = stream.model(), stream.checkpoints(count), []
    for number, (held, _) in enumerate(stream.calls(model)):
        if number in checkpoints:
            pair = model, stream.plain(held, exact=True)
            method = "predict_proba" if stream.classify else "predict"
            ours, theirs = (getattr(one, method)(stream.asked) for one in pair)
            errors = abs(ours - theirs) / (1 if stream.classify else stream.y[held].std())
            names = [one[:-1].get_feature_names_out().tolist() for one in pair]
            lines.append((names[0] == names[1], np.mean(errors <= LIMIT), *_quantiles(errors)))
    same, within, typical, worst = np.array(lines).T
    line = [f"{int(same.sum())} of {len(same)}", f"{100 * within.min():.2f}"]
    return [
        *line,
        f"{typical.max():.4f}",
        f"{worst.max():.4f}",
    ], same.all() and within.min() >= 0.99


def _quantiles(errors: np.ndarray) -> np.ndarray:
    return np.quantile(errors, [0.99, 1])


def speed(stream: Stream, count: int = 10) -> tuple[list[str], bool]:
    # Loading the compiled loops, and collecting what that leaves, is paid once in a process.
    part = stream._replace(X=stream.X.iloc[::16], y=stream.y[::16])
    list(part.calls(part.model()))
    part.plain(slice(None), False)
    gc.collect()
    # The two models and the refits take turns, so that a change in the machine's speed hits all.
    runs = [stream.calls(model) for model in (stream.model(total_tol=None), stream.model())]
    checkpoints, ours, theirs = stream.checkpoints(count), [], []
    for number, ((held, loose), (_, default)) in enumerate(zip(*runs, strict=True)):
        ours.append((loose, default))
        if number in checkpoints:
            theirs.append(timed(stream.plain, held, False))
    refit, line = np.mean(theirs), [str(len(ours)), f"{1000 * np.mean(theirs):.1f}"]
    for seconds in np.mean(ours, axis=0):
        line += [f"{1000 * seconds:.1f}", f"{refit / seconds:.1f}"]
    return line, True


def memory(stream: Stream) -> tuple[list[str], bool]:
    """Once every row has been added, and one has been sought by value, which builds the index."""
    model = stream.model().fit(stream.X, stream.y).partial_unfit(stream.X.iloc[:1], stream.y[:1])
    model.partial_unfit(stream.X.iloc[:1], stream.y[:1], missing="ignore")
    rows = model[-1]._state.training.rows
    ours = sum(one.table.get_total_buffer_size() + one.slots.nbytes for one in rows.raw.chunks)
    ours += sum(part.nbytes for part in rows._shared.indexes[RAW]._table)
    theirs = pa.Table.from_pandas(pd.DataFrame(stream.X), preserve_index=False).nbytes
    return [f"{ours / 1e6:.1f}", f"{theirs / 1e6:.1f}", f"{ours / theirs:.2f}"], True


HEADERS = {
    memory: ["Raw rows, MB", "Arrow table, MB", "Ratio"],
    agreement: ["Same feature names", "Within 0.02, %", "99th percentile", "Largest difference"],
    speed: ["Calls", "Refit, ms", "Call, ms", "Ratio", "With `total_tol`, ms", "Ratio"],
}


def main(argv: list[str] | None = None) -> int:
    parser, measures = arguments(__doc__), {measure.__name__: measure for measure in HEADERS}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=list(STREAMS))
    options = parser.parse_args(argv)
    measure = measures[options.measure]
    results = {name: measure(STREAMS[name](options.data)) for name in options.streams}
    lines = [[name, *line] for name, (line, _) in results.items()]
    print(table(["Stream", *HEADERS[measure]], lines))
    return int(not all(passed for _, passed in results.values()))


if __name__ == "__main__":
    sys.exit(main())
