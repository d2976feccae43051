"""The paper's Table 1, measured: gradients to stay within epsilon at every stage, one row a stage.

At each stage a method steps until the true gap is within epsilon, and once at least. So none needs
a step count, and each gets nine settings of what is left.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.paper import rivals
from benchmarks.paper.finite_sums import FIRST, Family, Overspent, Ridge, Tracked, Waves
from benchmarks.reporting import arguments, plain_ticks, remembered, table
from cfsm_sklearn import CSVRGRegressor
from cfsm_sklearn._network import replay
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.stage import Settings, Stage
from cfsm_sklearn._rows import Change, MemoryRows
from cfsm_sklearn._rows.statistics import TargetStatistics

EPSILONS, BATCH_SIZE = (3e-2, 1e-2, 3e-3, 1e-3), 4
#: The most steps in a stage, and the most gradients in a run over ``n ** 2``.
MAX_STEPS, MAX_WORK = 20_000, 1.5
#: Step sizes are multiples of the family's own.
ONE_KNOB = [(2.0**-k, None) for k in range(9)]
ANCHORED = list(itertools.product((1, 1 / 4, 1 / 16), (0.3, 0.1, 1.0)))
METHODS: dict[str, tuple[Callable[..., Any], list[Any]]] = {
    "CSVRG-PL": (paper.csvrg_pl, ANCHORED),
    "auto": (replay.replay, ONE_KNOB),
    "SGD": (paper.sgd, ONE_KNOB),
    "CSVRG, reconstructed": (rivals.earlier_csvrg, ANCHORED),
    "SVRG": (rivals.svrg, ANCHORED),
    "Katyusha": (rivals.katyusha, ANCHORED),
    "SpiderBoost": (rivals.spiderboost, ANCHORED),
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


def with_curvature(family: Ridge, epsilon: float) -> list[int]:
    """The linear model's "auto" stops by its own rule, and is not tuned."""
    model = CSVRGRegressor(alpha=family.mu, fit_intercept=False, random_state=0)
    counts = []
    for start, stop in itertools.pairwise([0, *range(FIRST, len(family.x) + 1)]):
        model.set_params(tol=epsilon / family.y[:stop].var())
        model.partial_fit(family.x[start:stop], family.y[start:stop])
        assert family.gap(model.coef_, stop) <= epsilon
        counts.append(model.n_grad_evals_)
    return counts[1:]


def tuned(family: Family, name: str, epsilon: float) -> list[float] | None:
    """The mean counts of the best setting, over those of three new seeds that hold epsilon."""
    if name == "auto" and isinstance(family, Ridge):
        return with_curvature(family, epsilon)
    best, most = None, MAX_WORK * len(family.x) ** 2 + 1e5
    limit = most
    # From the middle outwards, so that an early result cuts the poor settings short.
    for setting in sorted(METHODS[name][1], key=lambda one: abs(np.log2(one[0]) + 2)):
        if counts := run(family, name, setting, epsilon, 0, limit):
            best, limit = setting, counts[-1]
    runs = [run(family, name, best, epsilon, seed, most) for seed in (1, 2, 3)] if best else []
    return np.mean([one for one in runs if one], axis=0).tolist() if any(runs) else None


def slope(x: Any, y: Any) -> str:
    return f"{np.polyfit(np.log(x), np.log(y), 1)[0]:.2f}" if len(x) > 1 else ""


def report(family: Family, out: Path, by_n: Any, by_epsilon: Any) -> str:
    n, title, lines = len(family.x), type(family).__name__, []
    sizes = np.arange(FIRST + 1, n + 1)
    marks = np.searchsorted(sizes, np.geomspace(max(n / 8, FIRST + 1), n, 4).round())
    for colour, name in enumerate(METHODS):
        paths = {e: out / f"{title}_{n}_{name}_{e}.json" for e in EPSILONS}
        found = {e: remembered(path, tuned, family, name, e) for e, path in paths.items()}
        totals = {1 / e: counts[-1] for e, counts in found.items() if counts}
        by_epsilon.loglog(list(totals), list(totals.values()), f"C{colour}o-", label=name)
        last, cells = (
            found[EPSILONS[-1]],
            [f"{c[-1]:,.0f}" if c else "failed" for c in found.values()],
        )
        if last:
            by_n.loglog(sizes, last, f"C{colour}")
        against_n = slope(sizes[marks], np.take(last, marks)) if last else ""
        lines.append([name, *cells, against_n, slope(list(totals), list(totals.values()))])
    by_n.set(title=f"{title}, ε = {EPSILONS[-1]:g}", xlabel="n", ylabel="gradients")
    by_epsilon.set(title=f"{title}, n = {n:,}", xlabel="1 / ε")
    return table([title, *(f"ε = {e:g}" for e in EPSILONS), "Slope in n", "Slope in 1/ε"], lines)


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("families", nargs="*", default=["ridge", "waves"])
    parser.add_argument("--rows", type=int, default=800)
    options = parser.parse_args(argv)
    names, out = options.families, options.out / "complexity"
    figure, panels = plt.subplots(
        len(names), 2, figsize=(9, 3 * len(names)), squeeze=False, layout="constrained"
    )
    for name, axes in zip(names, panels, strict=True):
        family = Ridge(options.rows, options.data) if name == "ridge" else Waves(options.rows)
        print(report(family, out, *axes), end="\n\n", flush=True)
        plain_ticks(axes[0])
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(out.with_suffix(".png"), dpi=80)
    plt.close(figure)


if __name__ == "__main__":
    main()
