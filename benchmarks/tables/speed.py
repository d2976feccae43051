"""A call of 100 rows and a fit, against refitting default boosted trees.

python -m benchmarks.tables.speed [--data DIR] [--cases NAME ...] [--calls N] [--memory]
"""

from __future__ import annotations

import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.datasets import Dataset
from benchmarks.reporting import arguments, table
from benchmarks.tables import models
from benchmarks.tables.data import load_adult, load_california, simulate

CALL_ROWS = 100
#: Each case's table, and whether it has pairs.
CASES: dict[str, tuple[Callable[[Any], Dataset], bool]] = {
    "adult": (load_adult, False),
    "adult-pairs": (load_adult, True),
    "california-pairs": (load_california, True),
    "500000": (lambda folder: simulate(510_000), False),
}


def time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def measure_speed(data: Dataset, with_pairs: bool, n_calls: int) -> list[str]:
    """Calls add new rows and remove the oldest in turn. Every call counts towards the mean."""
    order = np.random.default_rng(0).permutation(len(data.y))
    X, y = data.X.iloc[order], data.y[order]
    held = len(y) - CALL_ROWS * ((n_calls + 1) // 2)
    first, pairs = (X[:held], y[:held]), None
    if with_pairs:
        pairs = models.choose_pairs(models.make_additive(data).fit(*first))
    run_calls(models.make_additive(data, pairs), X[:600], y[:600], 400, 4)  # loads compiled code

    converted = models.convert_for_rivals(X)[:held]
    model, rival = models.make_additive(data, pairs), models.make_trees(data)
    before = time_call(rival.fit, converted, y[:held])
    fit, *calls = run_calls(model, X, y, held, n_calls)
    trees = min(before, time_call(rival.fit, converted, y[:held]))
    mean, median = np.mean(calls), np.median(calls)
    sizes = [f"{held:,}", f"{model[-1].n_features_in_:,}", f"{trees:.2f} s", f"{fit / trees:.1f}"]
    return [*sizes, f"{1000 * mean:.0f} ms", f"{trees / mean:.1f}", f"{trees / median:.1f}"]


def run_calls(model: Any, X: Any, y: Any, held: int, n_calls: int) -> list[float]:
    """Return the seconds that the fit took, and then each call."""
    ids = np.arange(len(y))
    seconds = [time_call(model.fit, X[:held], y[:held], sample_ids=ids[:held])]
    for call in range(n_calls):
        start = call // 2 * CALL_ROWS
        if call % 2:
            seconds.append(time_call(model.partial_unfit, sample_ids=ids[start:][:CALL_ROWS]))
        else:
            new = slice(held + start, held + start + CALL_ROWS)
            seconds.append(time_call(model.partial_fit, X[new], y[new], sample_ids=ids[new]))
    return seconds


def measure_memory(n_rows: int) -> list[str]:
    """Count what Python, NumPy and Arrow allocate, through a fit and ten calls."""
    data = simulate(n_rows + 5 * CALL_ROWS)
    run_calls(models.make_additive(data), data.X[:600], data.y[:600], 400, 4)
    model, before = models.make_additive(data), pa.total_allocated_bytes()
    tracemalloc.start()
    run_calls(model, data.X, data.y, n_rows, 10)
    sizes = np.add(tracemalloc.get_traced_memory(), pa.total_allocated_bytes() - before)
    tracemalloc.stop()
    return [f"{n_rows:,}", *(f"{size / 1e6:,.0f} MB" for size in sizes)]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--calls", type=int, default=60)
    parser.add_argument("--memory", action="store_true", help="measure that, and not speed")
    args = parser.parse_args()
    if args.memory:
        print(table(["Rows", "Held", "Peak"], map(measure_memory, (50_000, 500_000))))
        return
    lines = []
    for name in args.cases:
        load, with_pairs = CASES[name]
        lines.append([name, *measure_speed(load(args.data), with_pairs, args.calls)])
        print(*lines[-1], flush=True)
    header = ["Case", "Rows", "Features", "Trees", "Our fit over theirs", "Mean call"]
    print(table([*header, "Times as fast", "For the median call"], lines))


if __name__ == "__main__":
    main()
