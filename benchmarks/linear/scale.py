"""How the linear model scales: one-row calls, longer streams, memory, and a full pass."""

from __future__ import annotations

import time
import timeit
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from river.linear_model import LogisticRegression as RiverLogistic
from scipy import sparse
from sklearn.linear_model import SGDClassifier
from threadpoolctl import threadpool_limits

from benchmarks import datasets
from benchmarks.datasets import Dataset
from benchmarks.linear import streams
from benchmarks.linear.harness import Bench, thread_counts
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


def growth(folder: Path | None) -> str:
    sets = {"a9a": datasets.a9a(folder), "Synthetic, 50 features": datasets.correlated(500_000)}
    lines = []
    for name, data in sets.items():
        runs, sizes = [], (len(data.y) // 10, len(data.y))
        for stream in (streams.adding(size, 100) for size in sizes):
            bench = Bench(data, stream, [len(stream.calls) - 1])
            runs.append(bench.best(partial(Product, data, stream)))
        seconds = " / ".join(f"{run.seconds:.2f}" for run in runs)
        calls = f"{1e3 * np.median(runs[1].times):.2f} / {1e3 * max(runs[1].times):.0f}"
        figures = f"{runs[1].seconds / runs[0].seconds:.1f}", calls, f"{runs[1].worst_gap:.1e}"
        lines.append([name, "{:,} / {:,}".format(*sizes), seconds, *figures])
    return table(
        ["Calls of 100", "Rows", "Seconds", "Ratio", "Median / slowest call, ms", "Gap"], lines
    )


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
                f"{model.optimality_gap():.0e}",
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


def full_pass(folder: Path | None) -> str:
    def seconds(work: Callable[[], Any], threads: int) -> float:
        with threadpool_limits(threads):
            return min(timeit.repeat(work, number=1, repeat=7))

    most, square, lines = thread_counts()[-1], np.ones((2000, 2000)), []
    rate = 2 * len(square) ** 3 / seconds(lambda: square @ square, most)
    sets = {
        "1,000,000 × 50": datasets.correlated(1_000_000),
        "MNIST": datasets.mnist(folder, 60_000),
    }
    for name, (X, y, _, alpha, *_) in sets.items():
        model = CSVRGClassifier(alpha=alpha, tol=0.1).fit(X, y)
        with ThreadPoolExecutor(most) as pool:
            parts = np.array_split(X.ravel(), most)
            read = seconds(lambda parts=parts: list(pool.map(np.dot, parts, parts)), 1)
        one, every = (seconds(model.gradient_norm, threads) for threads in (1, most))
        flops = 4 * len(X) * model.coef_.size / every
        shares = (
            f"{read / every:.0%} of {X.nbytes / read / 1e9:.0f} GB/s",
            f"{flops / rate:.0%} of {rate / 1e9:.0f} GFLOP/s",
        )
        lines.append([name, f"{1e3 * one:.0f}", f"{1e3 * every:.0f}", *shares])
    header = [
        "A full gradient",
        "One thread, ms",
        f"{most} threads, ms",
        "Of memory's read rate",
        "Of matrix multiplication's",
    ]
    return table(header, lines)


def main(argv: list[str] | None = None) -> None:
    parts = {part.__name__: part for part in (one_row, growth, memory, full_pass)}
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)}")
    options = parser.parse_args(argv)
    for name in options.parts:
        print(parts[name](options.data), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
