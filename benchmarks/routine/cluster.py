"""Rows on a Dask cluster: more than the workers' memory holds, and how a full pass scales."""

from __future__ import annotations

import resource
import time
import timeit
from collections.abc import Iterator
from typing import Any

import numpy as np
from distributed import Client
from scipy.special import expit

from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.distributed import DaskStorage

N_FEATURES, N_CALLS = 50, 100


def cluster(n_workers: int, memory_limit: str) -> Client:
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    return Client(n_workers=n_workers, memory_limit=memory_limit, **options)


def calls(n_rows: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Correlated features, labels and ids. They are made as they are needed."""
    rng, size = np.random.default_rng(0), n_rows // N_CALLS
    coef = rng.normal(size=N_FEATURES) / N_FEATURES**0.5
    for start in range(0, n_rows, size):
        X = rng.standard_normal((size, N_FEATURES))
        X[:, 1:] += 0.8 * X[:, :-1]
        yield X, (X @ coef + rng.logistic(size=size) > 0) * 1, np.arange(start, start + size)


def newton_decrement(model: Any, n_rows: int, removed: np.ndarray) -> float:
    """The gap to second order, from the rows made afresh and with no code from the library."""
    w, ridge = np.append(model.coef_, model.intercept_), np.append([model.alpha] * N_FEATURES, 0)
    gradient, hessian = ridge * w, np.diag(ridge)
    for X, y, ids in calls(n_rows):
        share = ~np.isin(ids, removed) / (n_rows - len(removed))
        X = np.column_stack([X, np.ones(len(X))])
        proba = expit(X @ w)
        gradient += (share * (proba - y)) @ X
        hessian += (X.T * (share * proba * (1 - proba))) @ X
    return gradient @ np.linalg.solve(hessian, gradient) / 2


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3 * 1.024


def beyond_memory(n_rows: int) -> str:
    with cluster(2, "1GB") as client:
        workers, model = (
            set(client.nthreads()),
            CSVRGClassifier(storage=DaskStorage(), random_state=0),
        )
        removed = np.random.default_rng(1).choice(n_rows, n_rows // 100, replace=False)
        seconds: dict[str, list[float]] = {}

        def timed(name: str, call: Any, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = call(*args, **kwargs)
            seconds.setdefault(name, []).append(time.perf_counter() - start)
            return result

        for X, y, ids in calls(n_rows):
            timed(f"Add {len(y):,} rows", model.partial_fit, X, y, sample_ids=ids)
        for row in range(20):
            one = X[row : row + 1] + 1, y[row : row + 1]
            timed("Add one row", model.partial_fit, *one, sample_ids=[n_rows])
            timed("Remove one row, by value", model.partial_unfit, *one)
        timed("Remove a random 1%, by id", model.partial_unfit, sample_ids=removed)
        timed("A full pass", model.gradient_norm)
        bound = timed("`optimality_gap()`", model.optimality_gap)
        peaks = " and ".join(f"{one:.0f}" for one in client.run(peak_megabytes).values())
        n_lost = len(workers - set(client.nthreads()))
        lines = (
            [name, str(len(one)), *(f"{f(one):.3g}" for f in (np.median, max, sum))]
            for name, one in seconds.items()
        )
        return (
            f"{table(['Step', 'Calls', 'Median, s', 'Slowest, s', 'Total, s'], lines)}\n\n"
            f"{n_rows * N_FEATURES * 8 / 1e9:.1f} GB added, {model.n_samples_:,} rows held, "
            f"{n_lost} workers lost. Peak MB: client and scheduler {peak_megabytes():.0f}, "
            f"workers {peaks}. Gap bound {bound:.1e}, and by Newton's decrement "
            f"{newton_decrement(model, n_rows, removed):.1e}."
        )


def scaling(n_rows: int) -> str:
    lines = []
    for size, width, n_classes in ((n_rows // 5, 50, 2), (n_rows // 50, 500, 100)):
        rng, seconds = np.random.default_rng(0), []
        X, y = rng.standard_normal((size, width)), rng.integers(n_classes, size=size)
        model = CSVRGClassifier(solver="sgd", lr=0.01, n_steps=1).partial_fit(X, y)
        for n_workers in (1, 2):
            with cluster(n_workers, "4GB") as client:
                model.set_params(storage=DaskStorage(client)).partial_fit(X[:1], y[:1])
                seconds.append(min(timeit.repeat(model.gradient_norm, number=1, repeat=9)))
                model.set_params(storage=None).partial_unfit(X[:1], y[:1])
        figures = *(f"{one:.2f}" for one in seconds), f"{seconds[0] / seconds[1]:.2f}"
        lines.append([f"{size:,} × {width}, {n_classes} classes", *figures])
    return table(["A full pass", "One worker, s", "Two, s", "Ratio"], lines)


def main(argv: list[str] | None = None) -> None:
    parts = {part.__name__: part for part in (beyond_memory, scaling)}
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)}")
    parser.add_argument("--rows", type=int, default=3_000_000)
    options = parser.parse_args(argv)
    for name in options.parts:
        print(parts[name](options.rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
