"""The paper's Table 1, measured: gradients to stay within epsilon at every stage, one row a stage.

At each stage a method steps until the true gap is within epsilon, and once at least. So none needs
a step count, and each gets nine settings of what is left.
"""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from benchmarks.paper import published, rivals
from benchmarks.paper.finite_sums import FIRST, Family, Overspent, Ridge, Tracked, Waves
from benchmarks.paper.runs import Run, Work, time_call
from benchmarks.paper.tables import COUNT, Line, Table
from cfsm_sklearn import CSVRGRegressor
from cfsm_sklearn._network import replay
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.stage import Settings, Stage
from cfsm_sklearn._rows import Change, MemoryRows
from cfsm_sklearn._rows.statistics import TargetStatistics

EPSILONS, BATCH_SIZE = (3e-2, 1e-2, 3e-3, 1e-3), 4
N_ROWS = {"paper": 800, "conv4": 800, "tenth": 200, "small": 100}
#: The most steps in a stage, and the most gradients in a run over ``n ** 2``.
MAX_STEPS, MAX_WORK = 20_000, 1.5
#: Step sizes are multiples of the family's own.
ONE_KNOB = [(2.0**-k, None) for k in range(9)]
ANCHORED = list(itertools.product((1, 1 / 4, 1 / 16), (0.3, 0.1, 1.0)))
METHODS: dict[str, tuple[Callable[..., Any], list[Any]]] = {
    "csvrg-pl": (paper.csvrg_pl, ANCHORED),
    "auto": (replay.replay, ONE_KNOB),
    "sgd": (paper.sgd, ONE_KNOB),
    "csvrg-reconstructed": (rivals.earlier_csvrg, ANCHORED),
    "svrg": (rivals.svrg, ANCHORED),
    "katyusha": (rivals.katyusha, ANCHORED),
    "spiderboost": (rivals.spiderboost, ANCHORED),
}


def run(family: Family, name: str, setting: Any, epsilon: float, seed: int, limit: float) -> Any:
    """The gradients used up to each stage, or None past ``limit`` or if a stage falls short."""
    (factor, fraction), solver = setting, METHODS[name][0]
    settings = Settings(0, None, MAX_STEPS, BATCH_SIZE, factor * family.lr, "constant", fraction)
    x, y, ones = family.x, family.y[:, None], np.ones(len(family.x))
    rows, (w, used) = MemoryRows.of(x[:FIRST], y[:FIRST], ones[:FIRST], None), family.first(epsilon)
    state, counts, statistics, adam = (
        None,
        [],
        TargetStatistics.of(rows, 1),
        {} if name == "auto" else None,
    )
    for i in range(FIRST, len(x)):
        rows, added = rows.add(x[i : i + 1], y[i : i + 1], ones[:1], None)
        statistics = statistics.after(Change(added), rows, 1)
        objective = Tracked(family, rows, statistics, epsilon, limit - used, adam)
        try:
            with np.errstate(all="ignore"):
                w, state, *_ = solver(objective, w, state, Stage(i, Change(added), seed, settings))
        except Overspent:
            return None
        if not objective.stopped:
            return None
        counts.append(used := used + objective.n_evals)
    return counts


def run_linear(family: Ridge, epsilon: float) -> list[int]:
    """The linear model's "auto" stops by its own rule, and is not tuned."""
    model = CSVRGRegressor(alpha=family.mu, fit_intercept=False, random_state=0)
    counts = []
    for start, stop in itertools.pairwise([0, *range(FIRST, len(family.x) + 1)]):
        model.set_params(tol=epsilon / family.y[:stop].var())
        model.partial_fit(family.x[start:stop], family.y[start:stop])
        assert family.gap(model.coef_, stop) <= epsilon
        counts.append(model.n_grad_evals_)
    return counts[1:]


def tune(family: Family, name: str, epsilon: float, seed: int) -> list[int] | None:
    """Return the counts of the best setting, under another seed than the one that chose it.

    A setting at the edge of divergence may fail under that seed, and gives way to the next best.
    """
    if name == "auto" and isinstance(family, Ridge):
        return run_linear(family, epsilon)
    most = MAX_WORK * len(family.x) ** 2 + 1e5
    # From the middle outwards, so that an early result cuts the poor settings short.
    settings = sorted(METHODS[name][1], key=lambda one: abs(np.log2(one[0]) + 2))
    while True:
        best, limit = None, most
        for setting in settings:
            if counts := run(family, name, setting, epsilon, 2 * seed, limit):
                best, limit = setting, counts[-1]
        if best is None:
            return None
        if counts := run(family, name, best, epsilon, 2 * seed + 1, most):
            return counts
        settings.remove(best)


@cache
def _make_family(name: str, n_rows: int, folder: Path | None) -> Family:
    return Ridge(n_rows, folder) if name == "ridge" else Waves(n_rows)


@dataclass(frozen=True, kw_only=True)
class Count(Run):
    """One method on one family, with a stage for each epsilon."""

    family: str
    method: str
    n_rows: int
    n_stages = len(EPSILONS)

    def hash_data(self) -> str:
        family = _make_family(self.family, self.n_rows, self.data)
        return joblib.hash([family.x, family.y], "sha1")

    def begin(self) -> list[Any]:
        return []

    def advance(self, state: Any, stage: int) -> list[Any]:
        family = _make_family(self.family, self.n_rows, self.data)
        return [*state, tune(family, self.method, EPSILONS[stage], self.seed)]

    def finish(self, state: Any) -> dict[Any, float]:
        """Return the totals, and the slopes of their logarithm. A failure counts as divergence."""
        if None in state:
            return dict.fromkeys([*EPSILONS, "n", "epsilon"], np.nan)
        totals = [counts[-1] for counts in state]
        sizes = np.geomspace(max(self.n_rows / 8, FIRST + 1), self.n_rows, 4).round().astype(int)
        return {
            **dict(zip(EPSILONS, totals, strict=True)),
            "n": np.polyfit(np.log(sizes), np.log(np.take(state[-1], sizes - FIRST - 1)), 1)[0],
            "epsilon": np.polyfit(-np.log(EPSILONS), np.log(totals), 1)[0],
        }

    def count_work(self) -> list[Work]:
        return [Work(calls=len(METHODS[self.method][1]) + 1)] * self.n_stages

    def time_work(self) -> Work:
        """A call is one setting's run, of which the first stages are timed."""
        family, setting = _make_family(self.family, 2 * FIRST, self.data), ANCHORED[3]
        seconds = time_call(lambda: run(family, self.method, setting, EPSILONS[1], 0, 1e4))
        return Work(calls=seconds * (self.n_rows / FIRST - 1))


def make_count_table(options: Namespace) -> Table:
    """Table 1."""
    shared = {"n_rows": N_ROWS[options.scale], "data": options.data, "out": options.out}
    lines = [
        Line(
            labels=[family, method, published.RATES.get(method, "")],
            runs=[Count(family=family, method=method, seed=s, **shared) for s in options.seeds],
            published=[],
        )
        for family, method in itertools.product(options.datasets, options.methods)
    ]
    measures = {f"ε = {epsilon:g}": (epsilon, COUNT) for epsilon in EPSILONS}
    measures |= {"Slope in n": ("n", ".2f"), "Slope in 1/ε": ("epsilon", ".2f")}
    return Table(["Family", "Method", "In the paper"], measures, lines, [])
