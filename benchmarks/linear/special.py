"""Time L1 fits with more features than rows, and a short half-life. Look for cliffs in size."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.linear_model import Lasso, LogisticRegression

from benchmarks.linear import grid, streams
from benchmarks.linear.harness import Bench
from benchmarks.linear.methods import Product
from benchmarks.linear.streams import Call
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor

#: Rows, features, alpha, and whether there are classes.
L1_CASES = [
    *((200, 1000, 1e-3, False), (200, 3000, 1e-3, False), (200, 3000, 0.1, False)),
    *((500, 3000, 0.01, False), (300, 2000, 0.01, True), (300, 5000, 1e-3, True)),
]
HALF_LIFE = 200
#: Rows, features and classes, of which one goes over a range; the share of entries that are not 0;
#: and the estimator's parameters. One class stands for a regressor.
SWEEPS = {
    "2 classes": (2000, (16, 3500), 2, 1.0, {}),
    "10 classes": (2000, (8, 400), 10, 1.0, {}),
    "Ridge": (2000, (16, 3500), 1, 1.0, {}),
    "L1, 2 classes": (300, (16, 6000), 2, 1.0, {"l1_ratio": 1, "alpha": 0.01}),
    "Sparse, 2 classes": (8000, (200, 8000), 2, 0.01, {}),
    "Rows, 2 classes": ((500, 60_000), 60, 2, 1.0, {}),
    "Rows, 5 classes": ((500, 40_000), 30, 5, 1.0, {}),
}
GROWTH = 1.15


class Decaying(Product):
    """Each row's time is its number. The peers get the weights that those come to."""

    def prepare(self, call: Call) -> Callable[[], object]:
        X, y = self.data.X[call.added], self.data.y[call.added]
        return lambda: self.model.partial_fit(X, y, timestamps=call.added)


def time_best(works: list[Callable[[], object]]) -> np.ndarray:
    """In turns, so that a change in the machine's speed reaches all alike."""
    return np.min([[timeit.timeit(work, number=1) for work in works] for _ in range(5)], axis=0)


def time_l1(n_rows: int, n_features: int, alpha: float, classify: bool) -> list[str]:
    """Lasso's ``tol`` is the same duality gap as ours. liblinear runs at its default."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    y = X[:, :10].sum(axis=1) + rng.normal(size=n_rows)
    kind, peer = CSVRGRegressor, Lasso(alpha, tol=grid.TOL, max_iter=100_000)
    if classify:
        peer = LogisticRegression(C=1 / (alpha * n_rows), l1_ratio=1, solver="liblinear")
        kind, y = CSVRGClassifier, y > 0
    model, strict = kind(alpha=alpha, l1_ratio=1, total_tol=None), kind(alpha=alpha, l1_ratio=1)
    ours, default, theirs = time_best([partial(one.fit, X, y) for one in (model, strict, peer)])
    assert model.gap_bound_ <= grid.TOL
    name = f"{'L1 logistic' if classify else 'Lasso'}, {n_rows} x {n_features}, alpha={alpha:g}"
    return [name, f"{ours:.3g}", f"{theirs / ours:.2g}", f"{default / ours:.2g}"]


def time_half_life(n_features: int, n_classes: int) -> list[str]:
    data = grid.correlated(20_000, n_features, n_classes, None)
    data = data._replace(weight=2 ** ((np.arange(len(data.y)) - 20_000) / HALF_LIFE))
    stream = streams.adding(len(data.y), grid.CALL_ROWS, start=20_000)._replace(preloaded=True)
    bench = Bench(data, stream, [3, 16, 30], precision=grid.TOL / 100)
    make = partial(Decaying, data, stream, half_life=HALF_LIFE)
    ours, default = bench.best(make), bench.best(partial(make, total_tol=0.1))
    assert ours.worst_gap <= grid.TOL
    name = f"half_life of {HALF_LIFE} rows, 20,000 x {n_features} x {n_classes}"
    others = grid.time_peers(bench), default
    return [name, f"{ours.seconds:.3g}", *(f"{run.seconds / ours.seconds:.2g}" for run in others)]


def time_shape(
    n_rows: int, n_features: int, n_classes: int, density: float, params: dict[str, float]
) -> np.ndarray:
    """Return the seconds of one fit, and of five calls of 20 rows."""
    rng = np.random.default_rng(0)
    if density < 1:
        X = sparse.random_array((n_rows + 100, n_features), density=density, format="csr", rng=rng)
    else:
        X = rng.standard_normal((n_features, n_rows + 100)).T.copy()
        X[:, 1:] += 0.8 * X[:, :-1]
    scores = X @ rng.normal(size=(n_features, n_classes))
    scores = 2 * scores / scores.std() + rng.gumbel(size=scores.shape)
    y = scores.argmax(axis=1) if n_classes > 1 else scores[:, 0]
    model = (CSVRGClassifier if n_classes > 1 else CSVRGRegressor)(**{"alpha": 1e-3} | params)
    model.fit(X[:n_rows], y[:n_rows])
    for start in range(n_rows, n_rows + 100, 20):
        model.partial_fit(X[start : start + 20], y[start : start + 20])
    first, *calls = (call["seconds"] for call in model.history_)
    return np.array([first, sum(calls)])


def find_cliffs(name: str) -> list[str]:
    """Return the most that one step up in size speeds up a fit, and the calls, with its place."""
    sweep = SWEEPS[name]
    axis = 0 if isinstance(sweep[0], tuple) else 1
    sizes = np.exp(np.arange(*np.log(sweep[axis]), np.log(GROWTH))).round().astype(int).tolist()

    def measure(size: int) -> np.ndarray:
        return time_shape(*sweep[:axis], size, *sweep[axis + 1 :])

    times = np.array([measure(size) for size in sizes])
    for _ in range(3):  # a slow spell of the machine, or compiling, also looks like a cliff
        for at in np.flatnonzero((times[:-1] > 1.3 * times[1:]).any(axis=1)):
            times[at : at + 2] = np.minimum(times[at : at + 2], [*map(measure, sizes[at : at + 2])])
    gains = (times[:-1] / times[1:]).T
    return [name, *(f"{gain.max():.2f} after {sizes[gain.argmax()]:,}" for gain in gains)]


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="*", default=["l1", "half-life", "cliffs"])
    parts, lines = parser.parse_args(argv).parts, []
    grid.compile_kernels()
    if "l1" in parts:
        lines += [time_l1(*case) for case in L1_CASES]
    if "half-life" in parts:
        lines += [time_half_life(20, 2), time_half_life(30, 5)]
    if lines:
        print(table(["Work", "Seconds", "Speed-up", "Time with total_tol"], lines), end="\n\n")
    if "cliffs" in parts:
        print(table(["Sweep", "Largest speed-up of a fit", "Of calls"], map(find_cliffs, SWEEPS)))


if __name__ == "__main__":
    main()
