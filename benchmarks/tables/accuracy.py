"""Test loss over that of default boosted trees: log loss, or root mean squared error.

python -m benchmarks.tables.accuracy [--data DIR] [--tables NAME ...] [--splits N] [--no-ebm]
"""

from __future__ import annotations

import time
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy.stats import gmean
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.datasets import Dataset
from benchmarks.reporting import arguments, table
from benchmarks.tables import models
from benchmarks.tables.data import SET_ASIDE, TABLES


def compare(data: Dataset, with_ebm: bool, seed: int = 0) -> dict[str, float]:
    """Return each model's loss over the trees', on one split of 3 to 1."""
    order = np.random.default_rng(seed).permutation(len(data.y))
    train, test = np.split(order, [len(order) * 3 // 4])
    converted, seconds = models.convert_for_rivals(data.X), []

    def measure(model: Any, X: Any) -> float:
        start = time.process_time()
        model.fit(X.iloc[train], data.y[train])
        seconds.append(time.process_time() - start)
        if data.classify:
            return log_loss(data.y[test], model.predict_proba(X.iloc[test]))
        return root_mean_squared_error(data.y[test], model.predict(X.iloc[test]))

    trees, curves = measure(models.make_trees(data), converted), models.make_additive(data)
    losses = {"Plain linear": measure(models.make_plain(data), converted)}
    losses["Curves"] = measure(curves, data.X)
    paired = models.make_additive(data, models.choose_pairs(curves))
    losses["With 20 pairs"] = measure(paired, data.X)
    if with_ebm:
        losses["EBM"] = measure(models.make_ebm(data), converted)
    print("CPU seconds, the trees' first:", np.round(seconds, 2), flush=True)
    return {name: loss / trees for name, loss in losses.items()}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--no-ebm", action="store_true", help="it takes most of the time")
    args = parser.parse_args()
    with_ebm = not args.no_ebm and find_spec("interpret") is not None

    ratios = {}
    for name in args.tables:
        data = TABLES[name](args.data)
        results = [compare(data, with_ebm, seed) for seed in range(args.splits)]
        by_split = np.array([list(result.values()) for result in results])
        ratios[name] = gmean(by_split)
        print(name, by_split.round(3).tolist(), flush=True)
    groups = {"The first three": list(TABLES)[:3], "Those set aside": SET_ASIDE, "All": TABLES}
    for group, names in groups.items():
        if set(names) <= set(ratios):
            ratios[f"{group}, geometric mean"] = gmean([ratios[name] for name in names])
    lines = ([name, *(f"{ratio:.3f}" for ratio in line)] for name, line in ratios.items())
    print(table(["Table", *results[0]], lines))


if __name__ == "__main__":
    main()
