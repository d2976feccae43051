"""Time a stream of additions beside warm-started refits and online SGD."""

from __future__ import annotations

from functools import partial

from benchmarks import streams
from benchmarks.datasets import TABLES
from benchmarks.harness import SOLVERS, Bench, OnlineSGD, Product, arguments, plot, speed_table


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("dataset", choices=TABLES)
    parser.add_argument("--rows-a-call", type=int, default=100)
    parser.add_argument("--tol", type=float, default=1e-4)
    parser.add_argument("--checks", type=int, default=24, help="calls at which the gap is measured")
    parser.add_argument("--repeats", type=int, default=1, help="each method's best run counts")
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=SOLVERS, help="to refit")
    options = parser.parse_args(argv)

    data = TABLES[options.dataset](options.data)
    stream = streams.adding(len(data.y), options.rows_a_call)
    bench = Bench(data, stream, stream.spread(options.checks), verbose=True)
    runs = [bench.best(partial(Product, data, stream, tol=options.tol), options.repeats)]
    runs += bench.refits(options.tol, options.repeats, options.solvers)
    runs += [bench.best(partial(Product, data, stream, solver=s)) for s in ("csvrg-pl", "sgd")]
    runs.append(bench.best(partial(OnlineSGD, data), options.repeats))
    title = f"{options.dataset}, {len(data.y):,} rows in calls of {options.rows_a_call}"
    print(title, speed_table(runs), sep="\n\n")
    plot(runs, options.tol, title, options.out / f"speed-{options.dataset}.png")


if __name__ == "__main__":
    main()
