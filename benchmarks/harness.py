"""Run methods over one stream, and report their time, work and true gap."""

from __future__ import annotations

import argparse
import json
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
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier, SGDRegressor
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.datasets import Dataset
from benchmarks.oracle import Oracle
from benchmarks.streams import Call, Stream
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor

SOLVERS = ("newton-cg", "lbfgs", "newton-cholesky")


class Method:
    """``prepare`` does the untimed work of a call, such as slicing, and returns the timed part."""

    name: str
    model: Any
    n_gradients: float = math.nan

    def prepare(self, call: Call) -> Callable[[], object]:
        raise NotImplementedError


class Product(Method):
    def __init__(self, data: Dataset, stream: Stream, **params: Any) -> None:
        kind = CSVRGClassifier if data.classify else CSVRGRegressor
        params = {"random_state": 0, **params}
        self.data, self.name = data, f"cfsm_sklearn {params.get('solver', 'auto')}"
        self.model = kind(alpha=data.alpha, max_samples=stream.max_samples, **params)

    @property
    def n_gradients(self) -> float:
        return self.model.n_grad_evals_

    def prepare(self, call: Call) -> Callable[[], object]:
        rows = call.added if len(call.added) else call.removed
        method = self.model.partial_fit if len(call.added) else self.model.partial_unfit
        X, y = self.data.X[rows], self.data.y[rows]
        return lambda: method(X, y)


class Refit(Method):
    """scikit-learn on all the rows held, warm-started while the classes stay the same."""

    def __init__(self, data: Dataset, solver: str, tol: float) -> None:
        self.data, self.name = data, f"refit {solver}"
        if data.classify:
            self.name += f", tol={tol:g}"
            self.model = LogisticRegression(solver=solver, tol=tol, max_iter=10_000)
        else:
            self.model = Ridge(solver=solver)

    def prepare(self, call: Call) -> Callable[[], object]:
        X, y, penalty = self.data.X[call.held], self.data.y[call.held], self.data.alpha
        if self.data.classify:
            classes = np.unique(y)
            if len(classes) == 1:
                return lambda: None
            warm = np.array_equal(classes, getattr(self.model, "classes_", []))
            self.model.set_params(C=1 / (penalty * len(y)), warm_start=warm)
        else:
            self.model.set_params(alpha=penalty * len(y))
        return lambda: self.model.fit(X, y)


class OnlineSGD(Method):
    """``partial_fit`` on the new rows alone. It cannot remove any."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.n_gradients = data, 0
        if data.classify:
            self.model = SGDClassifier(loss="log_loss", alpha=data.alpha, random_state=0)
            self.extra = {"classes": np.unique(data.y)}
        else:
            self.model, self.extra = SGDRegressor(alpha=data.alpha, random_state=0), {}
        self.name = f"{type(self.model).__name__}.partial_fit"

    def prepare(self, call: Call) -> Callable[[], object]:
        X, y = self.data.X[call.added], self.data.y[call.added]
        self.n_gradients += len(y)
        return lambda: len(y) and self.model.partial_fit(X, y, **self.extra)


@dataclass
class Run:
    name: str
    threads: int
    times: list[float] = field(default_factory=list)
    gaps: dict[int, float] = field(default_factory=dict)
    n_gradients: float = math.nan
    #: "slow" or "inexact" if the run was given up.
    stopped: str | None = None

    @property
    def seconds(self) -> float:
        return sum(self.times)

    @property
    def worst_gap(self) -> float:
        return max(self.gaps.values())


class Bench:
    """One stream, with the true minimum at the calls that are checked."""

    def __init__(
        self, data: Dataset, stream: Stream, checked: Iterable[int], verbose: bool = False
    ) -> None:
        self.data, self.stream, self.checked, self.verbose = data, stream, set(checked), verbose
        self._minima: dict[int, Oracle] = {}

    def run(
        self,
        method: Method,
        threads: int,
        max_seconds: float = math.inf,
        max_gap: float = math.inf,
    ) -> Run:
        run, snapshots = Run(method.name, threads), {}
        with threadpool_limits(threads), warnings.catch_warnings():
            warnings.simplefilter("error" if isinstance(method, Product) else "ignore")
            for number, call in enumerate(self.stream.calls):
                work = method.prepare(call)
                start = time.perf_counter()
                work()
                run.times.append(time.perf_counter() - start)
                if run.seconds > max_seconds:
                    run.stopped = "slow"
                    break
                if number in self.checked and hasattr(method.model, "coef_"):
                    snapshots[number] = _snapshot(method.model)
                    # Gaps wait for the end, to leave the caches alone, unless they can save time.
                    if run.seconds > 2 and self._gap(number, snapshots[number]) > max_gap:
                        break
        run.gaps = {number: self._gap(number, model) for number, model in snapshots.items()}
        if run.gaps and run.worst_gap > max_gap:
            run.stopped = "inexact"
        run.n_gradients = method.n_gradients
        if self.verbose:
            print(
                f"{run.name}, {threads=}: {run.seconds:.2f} s", run.stopped or "", file=sys.stderr
            )
        return run

    def best(self, make: Callable[[], Method], repeats: int = 1) -> Run:
        """The fastest run at one thread or at all of them."""
        runs = [self.run(make(), threads) for threads in thread_counts() for _ in range(repeats)]
        return min(runs, key=lambda run: run.seconds)

    def refits(self, tol: float, repeats: int = 1, solvers: Iterable[str] = SOLVERS) -> list[Run]:
        """Each solver at the loosest setting that holds ``tol``. A hopeless one is cut short."""
        runs: list[Run] = []
        for solver in solvers if self.data.classify else ["auto"]:
            limit = 1.5 * min((run.seconds for run in runs if not run.stopped), default=math.inf)
            for setting in (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10):
                run = self.run(Refit(self.data, solver, setting), 1, limit, tol)
                if run.stopped != "inexact":
                    break
            for threads in [] if run.stopped else (thread_counts() * repeats)[1:]:
                again = self.run(Refit(self.data, solver, setting), threads, run.seconds, tol)
                run = run if again.stopped else again
            runs.append(run)
        return runs

    def _gap(self, number: int, model: Any) -> float:
        if number not in self._minima:
            data, held = self.data, self.stream.calls[number].held
            last = next(reversed(self._minima.values()), None)
            self._minima[number] = Oracle(
                data.X[held], data.y[held], classify=data.classify, alpha=data.alpha, near=last
            )
        return self._minima[number].gap(model)


def _snapshot(model: Any) -> SimpleNamespace:
    names = ("coef_", "intercept_", "classes_")
    return SimpleNamespace(**{name: np.copy(getattr(model, name, 0)) for name in names})


def thread_counts() -> list[int]:
    return sorted({1, max(pool["num_threads"] for pool in threadpool_info())})


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a folder of data sets; see docs/benchmarks.md")
    parser.add_argument("--out", type=Path, default=Path("results"), help="where plots go")
    return parser


def remembered(path: Path, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of ``work``, saved as JSON so that a long benchmark can resume."""
    if not path.exists():
        result = json.dumps(work(*args, **kwargs))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(result)
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_text())


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    """A Markdown table."""
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def speed_table(runs: list[Run]) -> str:
    """Times are also given as multiples of the first run's."""

    def line(run: Run) -> list[str]:
        ratio, name = f"{run.seconds / runs[0].seconds:.1f}", [run.name, str(run.threads)]
        if run.stopped:
            why = f"given up: {run.stopped}"
            return [*name, f"over {run.seconds:.1f}", f"over {ratio}", "", "", why]
        calls = f"{1e3 * np.median(run.times):.1f} / {1e3 * max(run.times):.0f}"
        count = "" if math.isnan(run.n_gradients) else f"{run.n_gradients:,}"
        return [*name, f"{run.seconds:.2f}", ratio, calls, count, f"{run.worst_gap:.1e}"]

    header = ["Method", "Threads", "Seconds", "Ratio", "Median / slowest call, ms", "Gradients"]
    return table([*header, "Worst gap"], map(line, runs))


def plot(runs: list[Run], tol: float, title: str, path: Path) -> None:
    figure, (by_call, by_time) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for run in (run for run in runs if not run.stopped):
        by_call.plot(list(run.gaps), np.maximum(list(run.gaps.values()), 1e-10), label=run.name)
        by_time.plot(run.seconds, max(run.worst_gap, 1e-10), "o")
    by_call.set(xlabel="call", ylabel="gap", yscale="log")
    by_time.set(xlabel="seconds for the stream", ylabel="worst gap", xscale="log", yscale="log")
    by_call.axhline(tol, color="grey", linestyle=":", label="tol")
    by_time.axhline(tol, color="grey", linestyle=":")
    figure.suptitle(title)
    figure.legend(loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    plt.close(figure)
