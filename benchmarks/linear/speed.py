"""Time a stream beside warm-started refits, and beside online learners that do not hold the gap."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.datasets import Dataset
from benchmarks.linear import streams
from benchmarks.linear.harness import SOLVERS, Bench, plot, speed_table
from benchmarks.linear.methods import OnlineSGD, Product, River
from benchmarks.linear.streams import Stream
from benchmarks.reporting import arguments

#: With thousands of weights, one newton-cholesky step takes longer than the others' whole solve.
WIDE = ("newton-cg", "lbfgs")


class Work(NamedTuple):
    load: Callable[[Path | None], Dataset]
    stream: Callable[[int], Stream] = partial(streams.adding, size=100)
    #: Above 0, refits are timed at this many places, and the gap is checked there.
    places: int = 0
    solvers: tuple[str, ...] = SOLVERS
    repeats: int = 1
    tol: float = 1e-4


def _mnist(folder: Path | None, by_class: bool = False) -> Dataset:
    data = datasets.mnist(folder, 60_000)
    order = np.random.default_rng(0).permutation(60_000)
    order = order[np.argsort(data.y[order], kind="stable")] if by_class else order
    return data._replace(X=data.X[order], y=data.y[order])


def _million(classify: bool, _: Path | None) -> Dataset:
    return datasets.correlated(1_025_000, classify)


def _once(n_rows: int) -> Stream:
    return streams.adding(n_rows, n_rows)


_CHURN = partial(streams.churning, size=100, n_calls=500)
WORK = {
    "a9a": Work(datasets.a9a, solvers=SOLVERS[::-1], repeats=3),
    "mnist-10k": Work(datasets.mnist, places=6, solvers=WIDE),
    "mnist": Work(_mnist, places=5, solvers=WIDE),
    "mnist-by-class": Work(partial(_mnist, by_class=True), places=5, solvers=WIDE),
    "ag-news": Work(datasets.ag_news, places=6, solvers=WIDE),
    "million": Work(partial(_million, True), _CHURN, 4, ("lbfgs", *SOLVERS[::2]), tol=1e-7),
    "million-ridge": Work(partial(_million, False), _CHURN, 4, tol=1e-7),
    "fit-a9a": Work(datasets.a9a, _once, solvers=SOLVERS[::-1], repeats=5),
    "fit-mnist": Work(_mnist, _once, solvers=WIDE),
    "digits": Work(datasets.digits, partial(streams.adding, size=900)),
}


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("work", nargs="*", help=f"of {', '.join(WORK)}; all but digits by default")
    options = parser.parse_args(argv)
    if unknown := set(options.work) - set(WORK):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(WORK)}")
    for name in options.work or list(WORK)[:-1]:
        work = WORK[name]
        data = work.load(options.data)
        stream = work.stream(len(data.y))
        checked, last = stream.spread(24), len(stream.calls) - 1
        if work.places:
            checked = {round(one) for one in np.linspace(max(last / 40, 2), last, work.places)}
        # Here a largest gradient of 1e-6 leaves the minimum within a hundredth of tol.
        bench = Bench(data, stream, checked, verbose=True, precision=work.tol / 100)
        runs = [bench.best(partial(Product, data, stream, tol=work.tol), work.repeats)]
        runs += bench.refits(work.tol, work.repeats, work.solvers, sampled=work.places > 0)
        if name == "a9a":
            runs += [
                bench.best(partial(Product, data, stream, solver=s)) for s in ("csvrg-pl", "sgd")
            ]
        if last and not stream.preloaded:  # the online learners cannot remove rows
            for peer in (OnlineSGD, River):
                tries = (bench.run(peer(data), 1) for _ in range(work.repeats))
                runs.append(min(tries, key=lambda run: run.seconds))
        title = f"{name}: {len(data.y):,} rows, {last + 1 - stream.preloaded:,} calls"
        print(title, speed_table(runs), "", sep="\n\n", flush=True)
        plot(runs, work.tol, title, options.out / f"speed-{name}.png")


if __name__ == "__main__":
    main()
