"""Check ``true gap <= gap_bound_ <= min(tol, total_tol / n)`` on every call of many streams.

Exits with 1 on a miss, or if a call warns.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.datasets import TABLES, Dataset
from benchmarks.linear import streams
from benchmarks.linear.hard import FAMILIES, Case, Rng, checked_calls, is_a_miss
from benchmarks.reporting import arguments, table

#: A line's share of the calls. The oracle is slow for some.
SHARES = dict.fromkeys(FAMILIES, 11) | {"zipf": 5, "separable": 2, "many_weights": 4}
SHARES |= {"a9a": 2, "spambase": 3, "cpusmall": 3, "california": 3, "digits": 1, "mnist": 0.2}


def real(data: Dataset, rng: Rng) -> Case:
    """The set in its own order and units, in calls of 1, 100 or 1,000 rows."""
    size = min(int(rng.choice([1, 100, 1000])), len(data.y) // 12)
    start = int(rng.integers(size, len(data.y) - 10 * size))
    stream = [
        streams.mixing(start + 8 * size, size, start),
        streams.adding(start + 10 * size, size, start, window=start),
        streams.removing(start + 10 * size, size, 10),
    ][rng.integers(3)]
    return Case(data, stream, float(rng.choice([1e-4, 1e-8])))


def line(name: str, make: Callable[[Rng], Case], n_calls: int) -> tuple[list[str], list[int]]:
    """Cells for the table, and the numbers of calls, misses and warnings."""
    counts, of_bound, of_tol = np.zeros(3, int), 0.0, 0.0
    for seed in itertools.count():
        if counts[0] >= n_calls:
            break
        case = make(rng := np.random.default_rng(seed))
        for number, call in enumerate(checked_calls(case, rng)):
            counts += 1, is_a_miss(call), call.warned
            of_tol = max(of_tol, call.gap / call.tol)
            of_bound = max(of_bound, call.gap / call.bound if call.gap > 1e-12 else 0)
            if call.warned or is_a_miss(call):
                print(f"{name}, seed {seed}, call {number}: {call}", file=sys.stderr)
    cells = [name, *(f"{count:,}" for count in counts), f"{of_bound:.2f}", f"{of_tol:.2f}"]
    print(*cells, file=sys.stderr)
    return cells, counts.tolist()


def main(argv: list[str] | None = None) -> int:
    parser = arguments(__doc__)
    parser.add_argument("names", nargs="*", default=list(SHARES), help=", ".join(SHARES))
    parser.add_argument("--calls", type=int, default=10_000, help="at least so many in all")
    options, results = parser.parse_args(argv), []
    total = sum(SHARES[name] for name in options.names)
    for name in options.names:
        make = FAMILIES.get(name) or partial(real, TABLES[name](options.data))
        results.append(line(name, make, int(np.ceil(options.calls * SHARES[name] / total))))
    lines, counts = zip(*results, strict=True)
    n_calls, n_misses, n_warnings = np.sum(counts, axis=0)
    header = ["Streams", "Calls", "Misses", "Warnings", "Worst gap / bound", "Worst gap / tol"]
    print(table(header, [*lines, ["All", f"{n_calls:,}", f"{n_misses}", f"{n_warnings}", "", ""]]))
    return int(n_misses + n_warnings > 0)


if __name__ == "__main__":
    sys.exit(main())
