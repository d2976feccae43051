"""Time a stream beside warm-started refits, and beside online learners that do not hold the gap."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.datasets import Dataset
from benchmarks.linear import streams
from benchmarks.linear.harness import Bench, Run, plot, speed_table
from benchmarks.linear.methods import OnlineSGD, Product, River
from benchmarks.linear.refits import refit
from benchmarks.linear.streams import Stream
from benchmarks.reporting import arguments, table

NARROW = ("newton-cholesky", "newton-cg", "lbfgs", "glum", "liblinear")
#: With thousands of weights, one newton-cholesky step takes longer than the others' whole solve.
#: glum and liblinear have no multinomial loss.
WIDE = ("newton-cg", "lbfgs")


class Work(NamedTuple):
    load: Callable[[Path | None], Dataset]
    solvers: tuple[str, ...]
    stream: Callable[[int], Stream] = partial(streams.adding, size=100)
    #: Above 0, refits are timed at this many places, and the gap is checked there.
    places: int = 0
    repeats: int = 1
    tol: float = 1e-4


def _dense_a9a(folder: Path | None) -> Dataset:
    data = datasets.a9a(folder)
    return data._replace(X=data.X.toarray())


def _mnist(folder: Path | None) -> Dataset:
    data, order = datasets.mnist(folder, 60_000), np.random.default_rng(0).permutation(60_000)
    return data._replace(X=data.X[order], y=data.y[order])


def _million(classify: bool, _: Path | None) -> Dataset:
    return datasets.correlated(1_025_000, classify)


def _house_prices(folder: Path | None) -> Dataset:
    X, y, *_ = datasets.california(folder)
    order = np.random.default_rng(0).permutation(len(y))
    return Dataset(((X - X.mean(0)) / X.std(0))[order], y[order], False, params={"loss": "gamma"})


def _two_topics(folder: Path | None) -> Dataset:
    data = datasets.ag_news(folder)
    return data._replace(y=1 * (data.y >= 2), params={"l1_ratio": 0.5})


def _churning(n_calls: int) -> Callable[[int], Stream]:
    return partial(streams.churning, size=100, n_calls=n_calls)


def _fit(work: Work) -> Work:
    repeats = 5 if work.repeats > 1 else 1
    return work._replace(stream=lambda n: streams.adding(n, n), places=0, repeats=repeats)


WORK = {
    "a9a": Work(datasets.a9a, NARROW, repeats=2),
    "a9a-dense": Work(_dense_a9a, NARROW, places=8, repeats=2),
    "million": Work(
        partial(_million, True), NARROW[2::-1] + NARROW[3:4], _churning(500), 3, 1, 1e-7
    ),
    "million-ridge": Work(partial(_million, False), ("cholesky",), _churning(500), 3, tol=1e-7),
    "mnist": Work(_mnist, WIDE, places=5),
    "ag-news": Work(datasets.ag_news, WIDE, places=6),
    "zipf": Work(
        lambda _: datasets.zipf(210_000), (*WIDE, "liblinear"), _churning(200), 4, 1, 1e-6
    ),
}
WORK |= {f"fit-{name}": _fit(work) for name, work in WORK.items()}
WORK |= {
    "poisson": Work(
        lambda _: datasets.insurance(520_000),
        ("newton-cholesky", "lbfgs", "glum"),
        _churning(400),
        places=3,
        tol=1e-6,
    ),
    "gamma": Work(_house_prices, ("newton-cholesky", "lbfgs", "glum", "skglm"), repeats=2),
    "l1-a9a": Work(
        lambda folder: datasets.a9a(folder)._replace(params={"l1_ratio": 1.0}),
        ("glum", "skglm", "liblinear", "saga"),
        places=8,
        repeats=2,
    ),
    "elastic-net-ag-news": Work(_two_topics, ("skglm", "saga"), places=6),
    "digits": Work(datasets.digits, WIDE, partial(streams.adding, size=900)),
}


def measured(
    name: str, folder: Path | None, total_tol: float | None
) -> tuple[str, list[Run], list[Run]]:
    """A title, the product's run and the refits', and the runs of other methods."""
    work = WORK[name]
    data = work.load(folder)
    stream = work.stream(len(data.y))
    checked, last = stream.spread(24), len(stream.calls) - 1
    if work.places:
        checked = {round(one) for one in np.linspace(max(last / 40, 2), last, work.places)}
    # Here a largest gradient of 1e-6 leaves the minimum within a hundredth of tol.
    bench = Bench(data, stream, checked, verbose=True, precision=work.tol / 100)

    def product(**params: Any) -> Run:
        params["total_tol"] = total_tol
        return bench.best(partial(Product, data, stream, tol=work.tol, **params), work.repeats)

    few = streams.adding(2000, 1000, start=500)
    for method in (Product(data, few), *(refit(data, "skglm", 0.1),) * ("skglm" in work.solvers)):
        for call in few.calls[: 3 if len(data.y) >= 2000 else 0]:  # compiling is not timed
            method.prepare(call)()
    runs = [product(), *bench.refits(work.tol, work.solvers, work.repeats, work.places > 0)]
    others: list[Run] = []
    if runs[0].seconds < 2:  # a short run can fall wholly within one of the machine's slow spells
        runs[0] = min(runs[0], product(), key=lambda run: run.seconds)
    if name in ("a9a", "ag-news", "mnist", "digits"):
        for peer in (OnlineSGD, River)[: 2 if name in ("a9a", "digits") else 1]:
            tries = (bench.run(peer(data), 1) for _ in range(work.repeats))
            others.append(min(tries, key=lambda run: run.seconds))
    if name == "a9a":
        others += [product(solver=solver) for solver in ("csvrg-pl", "sgd")]
    return f"{name}: {len(data.y):,} rows, {last + 1 - stream.preloaded:,} calls", runs, others


def summary(name: str, ours: Run, *refits: Run) -> list[str]:
    best = min((run for run in refits if not run.stopped), key=lambda run: run.seconds)
    slowest = max(ours.times) / (best.seconds / len(ours.times))
    figures = f"{ours.seconds:.3g}", f"{best.seconds / ours.seconds:,.1f}"
    peer = best.name.removeprefix("refit ").partition(",")[0]
    return [name, *figures, peer, f"{slowest:.2f}", f"{ours.worst_gap:.0e}"]


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("work", nargs="*", help=f"of {', '.join(WORK)}; all but digits by default")
    parser.add_argument("--total-tol", type=float, help="by default None, as the refits have none")
    options, lines = parser.parse_args(argv), []
    if unknown := set(options.work) - set(WORK):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(WORK)}")
    for name in options.work or list(WORK)[:-1]:
        title, runs, others = measured(name, options.data, options.total_tol)
        print(title, speed_table(runs + others), "", sep="\n\n", flush=True)
        plot(runs + others, WORK[name].tol, title, options.out / f"speed-{name}.png")
        lines.append(summary(name, *runs))
    header = ["Work", "Seconds", "Speed-up", "Fastest refit", "Slowest call / mean refit", "Gap"]
    print(table(header, lines))


if __name__ == "__main__":
    main()
