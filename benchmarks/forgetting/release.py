"""What a certified release costs on a9a, after a tenth of the rows is removed."""

from __future__ import annotations

import time

import numpy as np

from benchmarks.datasets import a9a
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.forgetting import certified_release


def main(argv: list[str] | None = None) -> None:
    data = a9a(arguments(__doc__).parse_args(argv).data)
    (X, y), test = (data.X[:25_000], data.y[:25_000]), (data.X[25_000:], data.y[25_000:])
    certified_release(CSVRGClassifier().fit(X, y), 1, 1e-6)  # which compiles the kernels
    start = time.process_time()
    model = CSVRGClassifier().fit(X, y)
    fit, lines = time.process_time() - start, []
    model.partial_unfit(X[:2500], y[:2500])
    for epsilon in (1, 0.1, 0.01):
        start = time.process_time()
        releases = [certified_release(model, epsilon, 1e-6, seed) for seed in range(20)]
        seconds = (time.process_time() - start) / len(releases)
        losses = [100 * (model.score(*test) - one.score(*test)) for one in releases]
        figures = f"{np.mean(losses):.3f}", f"{max(losses):.3f}", f"{seconds / fit:.1f}"
        lines.append([f"{epsilon:g}", *figures])
    print(table(["ε", "Points lost, mean of 20", "Worst", "Time, over a `fit`'s"], lines))


if __name__ == "__main__":
    main()
