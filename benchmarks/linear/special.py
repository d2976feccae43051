"""Time L1 fits with more features than rows, and a stream under a short half-life."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.linear_model import Lasso, LogisticRegression

from benchmarks.linear import grid, streams
from benchmarks.linear.harness import Bench
from benchmarks.linear.methods import Product
from benchmarks.linear.streams import Call
from benchmarks.reporting import table
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor

#: Rows, features, alpha, and whether there are classes.
L1_CASES = [
    *((200, 1000, 1e-3, False), (200, 3000, 1e-3, False), (200, 3000, 0.1, False)),
    *((500, 3000, 0.01, False), (300, 2000, 0.01, True), (300, 5000, 1e-3, True)),
]
HALF_LIFE = 200


class Decaying(Product):
    """Each row's time is its number. The peers get the weights that those come to."""

    def prepare(self, call: Call) -> Callable[[], object]:
        X, y = self.data.X[call.added], self.data.y[call.added]
        return lambda: self.model.partial_fit(X, y, timestamps=call.added)


def time_best(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def time_l1(n_rows: int, n_features: int, alpha: float, classify: bool) -> list[str]:
    """Lasso's ``tol`` is the same duality gap as ours. liblinear runs at its default."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    y = X[:, :10].sum(axis=1) + rng.normal(size=n_rows)
    kind, peer = CSVRGRegressor, Lasso(alpha, tol=grid.TOL, max_iter=100_000)
    if classify:
        peer = LogisticRegression(C=1 / (alpha * n_rows), l1_ratio=1, solver="liblinear")
        kind, y = CSVRGClassifier, y > 0
    model = kind(alpha=alpha, l1_ratio=1, total_tol=None)
    ours, theirs = (time_best(partial(one.fit, X, y)) for one in (model, peer))
    assert model.gap_bound_ <= grid.TOL
    name = f"{'L1 logistic' if classify else 'Lasso'}, {n_rows} x {n_features}, alpha={alpha:g}"
    return [name, f"{ours:.3g}", f"{theirs / ours:.2g}"]


def time_half_life(n_features: int, n_classes: int) -> list[str]:
    data = grid.correlated(20_000, n_features, n_classes, None)
    data = data._replace(weight=2 ** ((np.arange(len(data.y)) - 20_000) / HALF_LIFE))
    stream = streams.adding(len(data.y), grid.CALL_ROWS, start=20_000)._replace(preloaded=True)
    bench = Bench(data, stream, [3, 16, 30], precision=grid.TOL / 100)
    ours = bench.best(partial(Decaying, data, stream, half_life=HALF_LIFE))
    assert ours.worst_gap <= grid.TOL
    name = f"half_life of {HALF_LIFE} rows, 20,000 x {n_features} x {n_classes}"
    return [name, f"{ours.seconds:.3g}", f"{grid.time_peers(bench).seconds / ours.seconds:.2g}"]


def main() -> None:
    grid.compile_kernels()
    lines = [time_l1(*case) for case in L1_CASES]
    lines += [time_half_life(20, 2), time_half_life(30, 5)]
    print(table(["Work", "Seconds", "Speed-up"], lines))


if __name__ == "__main__":
    main()
