"""Check the true gap on real data, as rows are added, removed, mixed, and pushed out of a window.

Exits with 1 if any checked call is above ``tol``.
"""

from __future__ import annotations

import sys

from benchmarks.datasets import TABLES
from benchmarks.linear import streams
from benchmarks.linear.harness import Bench
from benchmarks.linear.methods import Product
from benchmarks.linear.streams import Stream
from benchmarks.reporting import arguments, table

SIZES = (1, 100, 5000)
#: On these, a spread of calls is checked. On the others, every call.
LARGE = {"a9a": 40, "mnist": 24}


def scenarios(n_rows: int, size: int, singles: int) -> dict[str, Stream]:
    if size > 1:
        size = min(size, n_rows // 2)
        return {
            "add": streams.adding(n_rows, size),
            "remove": streams.removing(n_rows, size, n_rows),
            "mix": streams.mixing(n_rows, size),
            "window": streams.adding(n_rows, size, window=max(n_rows // 3, size + size // 2)),
        }
    start = n_rows - singles
    return {
        "add, from none": streams.adding(singles, 1),
        "add": streams.adding(n_rows, 1, start),
        "remove": streams.removing(n_rows, 1, singles),
        "mix": streams.mixing(n_rows, 1, start + singles // 3),
        "window": streams.adding(n_rows, 1, start, window=start),
    }


def main(argv: list[str] | None = None) -> int:
    parser = arguments(__doc__)
    parser.add_argument("datasets", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="rows a call")
    parser.add_argument("--singles", type=int, default=60, help="calls in a stream of one row each")
    parser.add_argument("--tols", type=float, nargs="+", default=(1e-4, 1e-8))
    options = parser.parse_args(argv)

    lines, missed = [], False
    for name in options.datasets:
        data = TABLES[name](options.data)
        worst, n_checked = dict.fromkeys(options.tols, 0.0), 0
        for size in options.sizes:
            for kind, stream in scenarios(len(data.y), size, options.singles).items():
                checked = stream.spread(LARGE[name]) if name in LARGE else range(len(stream.calls))
                bench = Bench(data, stream, checked)
                n_checked += len(checked)
                for tol in options.tols:
                    gap = bench.run(Product(data, stream, tol=tol), threads=1).worst_gap / tol
                    worst[tol], missed = max(worst[tol], gap), missed or not gap <= 1
                    print(f"{name}, {kind}, {size} a call, {tol=:g}: {gap:.2g}", file=sys.stderr)
        lines.append([name, f"{n_checked:,}", *(f"{gap:.2g}" for gap in worst.values())])
    print(table(["Data", "Calls checked", *(f"Worst gap / {t:g}" for t in options.tols)], lines))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
