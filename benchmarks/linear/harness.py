"""Run methods over one stream, and report their time, work and true gap."""

from __future__ import annotations

import math
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.datasets import Dataset
from benchmarks.linear.methods import Method, Product
from benchmarks.linear.oracle import Oracle
from benchmarks.linear.refits import refit
from benchmarks.linear.streams import Call, Stream
from benchmarks.reporting import plain_ticks, table

SETTINGS = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 1e-7, 1e-8)


@dataclass
class Run:
    name: str
    threads: int
    times: list[float] = field(default_factory=list)
    gaps: dict[int, float] = field(default_factory=dict)
    n_gradients: float = math.nan
    #: "slow" or "inexact" if the run was given up.
    stopped: str | None = None
    #: If only a spread of calls was timed, the estimate for them all.
    estimate: float | None = None

    @property
    def seconds(self) -> float:
        return sum(self.times) if self.estimate is None else self.estimate

    @property
    def worst_gap(self) -> float:
        return max(self.gaps.values())


class Bench:
    """One stream, with the true minimum at the calls that are checked."""

    def __init__(
        self,
        data: Dataset,
        stream: Stream,
        checked: Iterable[int],
        verbose: bool = False,
        precision: float = 1e-8,
    ) -> None:
        """``precision`` is scikit-learn's ``tol`` for the true minimum of a large model."""
        self.data, self.stream, self.checked, self.verbose = data, stream, set(checked), verbose
        self.precision = precision
        self._minima: dict[int, Oracle] = {}

    def run(
        self, method: Method, threads: int, max_seconds: float = math.inf, max_gap: float = math.inf
    ) -> Run:
        run, snapshots = Run(method.name, threads), {}
        with threadpool_limits(threads), warnings.catch_warnings():
            warnings.simplefilter("error" if isinstance(method, Product) else "ignore")
            for number, call in enumerate(self.stream.calls):
                seconds = _timed(method, call)
                if number or not self.stream.preloaded:
                    run.times.append(seconds)
                if max_seconds < math.inf and run.seconds > max_seconds:
                    run.stopped = "slow"
                    break
                if number in self.checked and hasattr(model := method.model, "coef_"):
                    snapshots[number] = _snapshot(model)
                    # Gaps wait for the end, to leave the caches alone, unless they can save time.
                    early = max_gap < math.inf and run.seconds > 0.5
                    if early and self._gap(number, snapshots[number]) > max_gap:
                        break
        return self._closed(run, method, snapshots, max_gap)

    def sample(self, method: Method, threads: int, max_seconds: float, max_gap: float) -> Run:
        """Time a refit on the two calls up to each checked one, and interpolate between them.

        An untimed call before those catches up with the rows skipped.
        """
        run, snapshots, means, calls = Run(method.name, threads), {}, {}, self.stream.calls
        with threadpool_limits(threads), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for number in sorted(one for one in self.checked if one >= 2):
                _, *times = (_timed(method, call) for call in calls[number - 2 : number + 1])
                run.times, means[number] = run.times + times, np.mean(times)
                so_far = np.interp(
                    range(self.stream.preloaded, number + 1), *zip(*means.items(), strict=True)
                )
                run.estimate = float(so_far.sum())
                if hasattr(method.model, "coef_"):
                    snapshots[number] = _snapshot(method.model)
                    if self._gap(number, snapshots[number]) > max_gap:
                        break
                if run.seconds > max_seconds:
                    run.stopped = "slow"
                    break
        return self._closed(run, method, snapshots, max_gap)

    def best(self, make: Callable[[], Method], repeats: int = 1) -> Run:
        """The fastest run at one thread or at all of them."""
        runs = [self.run(make(), threads) for threads in thread_counts() for _ in range(repeats)]
        return min(runs, key=lambda run: run.seconds)

    def refits(
        self, tol: float, solvers: Iterable[str], repeats: int = 1, sampled: bool = False
    ) -> list[Run]:
        """Each solver at the loosest setting that holds ``tol``. A hopeless one is cut short."""
        runs: list[Run] = []
        measure = self.sample if sampled else self.run
        first, *others = thread_counts()[::-1]
        for solver in solvers:
            limit = 1.25 * min((run.seconds for run in runs if not run.stopped), default=math.inf)
            for setting in SETTINGS[0 if solver in ("glum", "liblinear") else 2 :]:
                run = measure(refit(self.data, solver, setting), first, limit, tol)
                if run.stopped != "inexact":
                    break
            for number, threads in enumerate(others + thread_counts() * (repeats - 1)):
                if run.stopped and number >= len(others):
                    break
                seconds = limit if run.stopped else run.seconds
                again = measure(refit(self.data, solver, setting), threads, seconds, tol)
                run = run if again.stopped else again
            runs.append(run)
        return runs

    def _closed(self, run: Run, method: Method, snapshots: dict[int, Any], max_gap: float) -> Run:
        run.gaps = {number: self._gap(number, model) for number, model in snapshots.items()}
        if run.gaps and run.worst_gap > max_gap:
            run.stopped = "inexact"
        run.n_gradients = method.n_gradients
        if self.verbose:
            words = f"{run.name}, {run.threads} threads: {run.seconds:.2f} s {run.stopped or ''}"
            print(words, file=sys.stderr)
        return run

    def _gap(self, number: int, model: Any) -> float:
        if number not in self._minima:
            data, held = self.data, self.stream.calls[number].held
            self._minima[number] = Oracle(
                data.X[held],
                data.y[held],
                classify=data.classify,
                alpha=data.alpha,
                weight=data.weight_of(held),
                near=model,
                precision=self.precision,
                **data.params,
            )
        return self._minima[number].gap(model)


def _timed(method: Method, call: Call) -> float:
    work = method.prepare(call)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _snapshot(model: Any) -> SimpleNamespace:
    names = ("coef_", "intercept_", "classes_")
    return SimpleNamespace(**{name: np.copy(getattr(model, name, 0)) for name in names})


def thread_counts() -> list[int]:
    return sorted({1, max(pool["num_threads"] for pool in threadpool_info())})


def speed_table(runs: list[Run]) -> str:
    """Times are also given as multiples of the first run's."""

    def line(run: Run) -> list[str]:
        ratio, name = f"{run.seconds / runs[0].seconds:,.1f}", [run.name, str(run.threads)]
        name[0] += "" if run.estimate is None else " (sampled)"
        if run.stopped:
            why = f"given up: {run.stopped}"
            return [*name, f"over {run.seconds:.1f}", f"over {ratio}", "", "", why]
        calls = f"{1e3 * np.median(run.times):,.2f} / {1e3 * max(run.times):,.0f}"
        count = "" if math.isnan(run.n_gradients) else f"{run.n_gradients:,}"
        gaps = f"{run.worst_gap:.1e} / {run.gaps[max(run.gaps)]:.1e}"
        return [*name, f"{run.seconds:.3g}", ratio, calls, count, gaps]

    header = ["Method", "Threads", "Seconds", "Ratio", "Median / slowest call, ms", "Gradients"]
    return table([*header, "Worst / last gap"], map(line, runs))


def plot(runs: list[Run], tol: float, title: str, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for run in (run for run in runs if not run.stopped):
        marker = "*" if run is runs[0] else "s" if run.name.startswith("refit") else "o"
        size = 16 if run is runs[0] else 7
        gaps = [max(gap, 1e-10) for gap in (run.worst_gap, run.gaps[max(run.gaps)])]
        axes.loglog(
            [run.seconds] * 2, gaps, f"{marker}-", ms=size, markevery=[0], lw=1, label=run.name
        )
    axes.axhline(tol, color="grey", linestyle=":", label="tol")
    axes.set(
        xlabel="seconds for the whole stream", ylabel="gap: worst, and down to last", title=title
    )
    plain_ticks(axes)
    figure.legend(loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    plt.close(figure)
