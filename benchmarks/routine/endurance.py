"""Run many one-row calls through a window, and watch time, memory and the true gap."""

from __future__ import annotations

import resource
import sys
import time

import numpy as np
from sklearn.linear_model import SGDClassifier

from benchmarks.linear.oracle import Oracle
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier

WINDOW, N_PARTS, CHECK_EVERY = 5000, 5, 250


def main(argv: list[str] | None = None) -> int:
    parser = arguments(__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    n_rows, rng = WINDOW + parser.parse_args(argv).calls, np.random.default_rng(0)
    X, angle = rng.normal(size=(n_rows, 10)), np.arange(n_rows) / 10_000  # the truth drifts
    y = 2 * (X[:, 0] * np.cos(angle) + X[:, 1] * np.sin(angle)) + rng.logistic(size=n_rows) > 0
    model = CSVRGClassifier(max_samples=WINDOW, random_state=0)
    model.fit(X[:WINDOW], y[:WINDOW], sample_ids=range(WINDOW))
    lines, worst, peer = [], 0.0, SGDClassifier(loss="log_loss")
    for part in np.array_split(np.arange(WINDOW, n_rows), N_PARTS):
        seconds, peer_seconds, gaps = 0.0, [], []
        for row in part.tolist():
            start = time.process_time()
            model.partial_fit(X[row : row + 1], y[row : row + 1], sample_ids=[row])
            seconds += time.process_time() - start
            if row % 50 == 0:  # a yardstick for how fast the machine is just now
                start = time.process_time()
                peer.partial_fit(X[row : row + 1], y[row : row + 1], classes=[False, True])
                peer_seconds.append(time.process_time() - start)
            if (part[-1] - row) % CHECK_EVERY == 0:
                held = slice(row + 1 - WINDOW, row + 1)
                gaps.append(Oracle(X[held], y[held], classify=True).gap(model))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            1024 if sys.platform == "linux" else 2**20
        )
        worst = max(worst, *gaps)
        calls = f"{part[-1] + 1 - WINDOW:,}"
        ratio = seconds / len(part) / np.mean(peer_seconds)
        lines.append([calls, f"{ratio:.2f}", f"{peak:.1f}", f"{max(gaps):.1e}"])
    header = ["Calls so far", "Time a call, over `SGDClassifier`'s", "Peak process MB", "Worst gap"]
    print(table(header, lines))
    return int(worst > model.tol)


if __name__ == "__main__":
    sys.exit(main())
