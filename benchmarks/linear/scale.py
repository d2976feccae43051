"""How the linear model scales: one-row calls, ``C``, a new process, prediction and memory."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from river.linear_model import LogisticRegression as RiverLogistic
from scipy import sparse
from sklearn.linear_model import SGDClassifier

from benchmarks import datasets
from benchmarks.datasets import Dataset
from benchmarks.linear import streams
from benchmarks.linear.harness import Bench
from benchmarks.linear.methods import Product
from benchmarks.linear.oracle import Oracle
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier


def one_row(_: Path | None) -> str:
    n, (X, y, *_) = 100_000, datasets.correlated(101_000)
    leaving = np.random.default_rng(0).permutation(n)[:1000]
    model, sgd = CSVRGClassifier(random_state=0).fit(X[:n], y[:n]), SGDClassifier(loss="log_loss")
    sgd.partial_fit(X[:n], y[:n], classes=[0, 1])
    river, times = RiverLogistic(), {}

    def time_on(rows: Any, name: str, call: Callable[..., Any], form: Any = None) -> None:
        for row in rows:
            given = form(row) if form else (X[row : row + 1], y[row : row + 1])
            start = time.perf_counter()
            call(*given)
            times.setdefault(name, []).append(time.perf_counter() - start)

    # In turns of 100 calls, so that a change in the machine's speed reaches all alike.
    for added, removed in zip(
        np.arange(n, len(y)).reshape(10, -1), leaving.reshape(10, -1), strict=True
    ):
        time_on(added, "`SGDClassifier.partial_fit`", sgd.partial_fit)
        time_on(added, "`partial_fit`", model.partial_fit)
        time_on(removed, "`partial_unfit`, by value", model.partial_unfit)
        time_on(
            added,
            "River `learn_one`",
            river.learn_one,
            lambda i: (dict(enumerate(X[i].tolist())), bool(y[i])),
        )
    gap = Oracle(np.delete(X, leaving, 0), np.delete(y, leaving), classify=True).gap(model)
    gaps = [Oracle(X, y, classify=True).gap(sgd), gap, gap]
    medians = [np.median(one) for one in times.values()]
    lines = (
        [name, f"{1e3 * median:.3f}", f"{1e3 * max(one):.0f}", f"{median / medians[0]:.2f}", gap]
        for (name, one), median, gap in zip(
            times.items(), medians, [*(f"{g:.1e}" for g in gaps), ""], strict=True
        )
    )
    return table(["One row", "Median, ms", "Slowest, ms", "Over SGD's", "Gap at the end"], lines)


def fixed_C(folder: Path | None) -> str:
    data = datasets.a9a(folder)
    stream = streams.adding(len(data.y), 100)
    bench, times = Bench(data, stream, []), {"alpha": [], "C": []}
    for _ in range(4):
        for name, params in (("alpha", {}), ("C", {"C": 1.0})):
            times[name].append(bench.run(Product(data, stream, **params), 1).seconds)
    by_alpha, by_C = map(min, times.values())
    cells = ["a9a", f"{by_alpha:.3f}", f"{by_C:.3f}", f"{by_C / by_alpha:.2f}"]
    return table(["Calls of 100", "`alpha=1e-4`, s", "`C=1`, s", "Ratio"], [cells])


FIRST_CALL = """
import sys, time, numpy, scipy.sparse
from cfsm_sklearn import CSVRGClassifier
X = numpy.random.default_rng(0).normal(size=(1000, 20))
y, X = X[:, 0] + X[:, 1] ** 3 > 0, scipy.sparse.csr_array(X) if sys.argv[1] == "sparse" else X
start = time.perf_counter()
CSVRGClassifier().partial_fit(X, y)
print(time.perf_counter() - start)
"""


def first_call(_: Path | None) -> str:
    lines = []
    for form in ("dense", "sparse"):
        with tempfile.TemporaryDirectory() as cache:
            command, env = [sys.executable, "-c", FIRST_CALL, form], {"NUMBA_CACHE_DIR": cache}
            runs = (subprocess.check_output(command, env=os.environ | env) for _ in range(2))
            lines.append([form, *(f"{float(seconds):.2f}" for seconds in runs)])
    return table(["First call of a process", "No cache, s", "With the cache, s"], lines)


def predict(_: Path | None) -> str:
    rng = np.random.default_rng(0)
    X = sparse.random_array((2000, 2**20), density=3e-5, format="csr", rng=rng)
    model = CSVRGClassifier().fit(X, rng.integers(4, size=2000))
    row, peer = X[:1], model.to_sklearn()
    ours, theirs = (
        min(timeit.repeat(partial(one.predict, row), number=10, repeat=5)) * 100
        for one in (model, peer)
    )
    header = ["Predict one row", "ms", "`LogisticRegression`, ms"]
    return table(header, [["2^20 features, 4 classes", f"{ours:.2f}", f"{theirs:.2f}"]])


def _shapes() -> dict[str, Callable[[], Dataset]]:
    rng = np.random.default_rng(0)

    def labelled(X: Any, n_classes: int) -> Dataset:
        scores = X @ rng.normal(size=(X.shape[1], n_classes))
        return Dataset(
            X,
            (2 * scores / scores.std() + rng.gumbel(size=scores.shape)).argmax(axis=1),
            alpha=1e-3,
        )

    def dense(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)

    return {
        "500,000 × 50, float64": lambda: datasets.correlated(500_000),
        "500,000 × 50, float32": lambda: labelled(dense(500_000, 50), 2),
        "1,000,000 × 4, float64": lambda: datasets.correlated(1_000_000, n_features=4),
        "50,000 × 100,000, sparse": lambda: labelled(
            sparse.random_array((50_000, 100_000), density=1e-3, format="csr", rng=rng) / 5, 2
        ),
        "8,000 × 5,000, float32": lambda: labelled(dense(8000, 5000), 2),
        "100,000 × 100, 100 classes": lambda: labelled(dense(100_000, 100).astype(float), 100),
    }


def memory(_: Path | None) -> str:
    lines = []
    for name, make in _shapes().items():
        X, y, _, alpha, *_ = make()
        size = X.data.nbytes + X.indices.nbytes if sparse.issparse(X) else X.nbytes
        parts = [
            slice(*ends) for ends in len(y) * np.array([[0, 5], [5, 8], [8, 9], [9, 10]]) // 10
        ]
        calls = [(X[part], y[part]) for part in (*parts, *(slice(i, None, 50) for i in range(9)))]
        model = CSVRGClassifier(alpha=alpha, random_state=0)
        few = slice(0, 2000)  # so that the compiler's memory is not counted
        CSVRGClassifier().fit(X[few], y[few]).partial_unfit(X[:1], y[:1]).partial_fit(X[:9], y[:9])
        tracemalloc.start()
        for call in calls[:4]:
            model.partial_fit(*call)
        for call in calls[4:]:
            model.partial_unfit(*call)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        over = (peak - 100 * len(y) - model.coef_.nbytes) / size
        lines.append(
            [
                name,
                f"{size / 1e6:.0f}",
                f"{peak / 1e6:.0f}",
                f"{over:.2f}",
                f"{model.gap_bound_:.0e}",
            ]
        )
    header = [
        "Rows",
        "Their MB",
        "Peak MB",
        "Less the model and 100 bytes a row, over the rows'",
        "Gap bound",
    ]
    return table(header, lines)


def main(argv: list[str] | None = None) -> None:
    parts = {part.__name__: part for part in (one_row, fixed_C, first_call, predict, memory)}
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)}")
    options = parser.parse_args(argv)
    for name in options.parts:
        print(parts[name](options.data), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
