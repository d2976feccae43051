"""The papers' tables. Each lists its runs, and then lays out those that have finished."""

from __future__ import annotations

import itertools
import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.paper import published
from benchmarks.paper.few_shot import SIZES, FewShot, list_spans
from benchmarks.paper.protocols import Continual, Training, Unlearning, prepare_data
from benchmarks.paper.runs import Run

PERCENT, COUNT = ".1f", ",.0f"
IMAGES = ("mnist", "fashion", "cifar10", "cifar100")
#: The training rows of each whole data set.
FULL_SIZES = {"mnist": 60_000, "fashion": 60_000, "ag_news": 120_000}
FULL_SIZES |= {"cifar10": 50_000, "cifar100": 50_000}


class Line(NamedTuple):
    labels: list[str]
    #: One for each seed.
    runs: list[Run]
    #: The paper's figure for each of the table's measures, as text.
    published: list[str]


class Table(NamedTuple):
    header: list[str]
    #: The title of each measure, its key in a run's result, and its format.
    measures: dict[str, tuple[Any, str]]
    lines: list[Line]
    #: Runs that are not shown, but on which the lines depend.
    tuning: list[Run]

    def list_runs(self) -> list[Run]:
        shown = [run for line in self.lines for run in line.runs]
        needs = [need for run in shown for need in run.list_needs()]
        return list(dict.fromkeys([*self.tuning, *needs, *shown]))

    def lay_out(self) -> tuple[list[str], list[list[str]]]:
        cells = []
        for labels, runs, theirs in self.lines:
            results = [result for run in runs if (result := run.read_result()) is not None]
            ours = [
                summarise([one[k] for one in results], form) for k, form in self.measures.values()
            ]
            pairs = itertools.zip_longest(ours, theirs, fillvalue="")
            both = [f"{own} [{other}]" if other else own for own, other in pairs]
            cells.append([*labels, f"{len(results)} of {len(runs)}", *both])
        return [*self.header, "Seeds", *self.measures], cells


def summarise(values: list[float], form: str) -> str:
    if not values:
        return "not run yet"
    if np.isnan(values).any():
        return "diverged"
    if len(values) == 1 or form == COUNT:
        return f"{np.mean(values):{form}}"
    return f"{np.mean(values):{form}} ± {np.std(values, ddof=1):{form}}"


def describe_data(options: Namespace) -> Iterator[str]:
    for name in options.datasets:
        size = len(prepare_data(name, options.data, options.size, False).train.y)
        yield f"{name}: {size:,} training rows, of the paper's {FULL_SIZES.get(name, size):,}."


def make_continual_table(options: Namespace) -> Table:
    """Table 2. Given several step sizes, each method gets its best on the validation rows."""
    lines, tuning = [], []
    for dataset, method in itertools.product(options.datasets, options.methods):
        solver = method.removesuffix("-equal-work")
        steps = options.steps[0]
        if solver != method:
            rival = _vary_seed(Continual, options, dataset, method="csvrg-pl", n_steps=steps)[0]
            steps = math.ceil(np.mean([w.steps + w.pass_batches for w in rival.count_work()]))
        grid = [
            _vary_seed(Continual, options, dataset, method=solver, n_steps=steps, **step)
            for step in _list_steps(options, dataset, solver)
        ]
        best = grid[0]
        if len(grid) > 1:
            trials = [[replace(run, tuning=True) for run in runs] for runs in grid]
            tuning += itertools.chain(*trials)
            if not all(run.path.exists() for runs in trials for run in runs):
                lines.append(Line([dataset, method, "not tuned yet"], [], []))
                continue
            scores = [[run.read_result()["accuracy"] for run in runs] for runs in trials]
            best = grid[np.nan_to_num(scores).mean(axis=1).argmax()]
        theirs = _show(published.FINAL_ACCURACY.get((dataset, method)))
        lines.append(Line([dataset, method, _name_step(best[0])], best, [theirs]))
    measures = {"Test accuracy": ("accuracy", PERCENT), "Gradients": ("gradients", COUNT)}
    return Table(["Data", "Method", "Step size"], measures, lines, tuning)


def make_tuning_table(options: Namespace) -> Table:
    """Table 4."""
    lines = []
    for dataset, method in itertools.product(options.datasets, options.methods):
        for step in _list_steps(options, dataset, method):
            fields = {"method": method, "n_steps": options.steps[0], "tuning": True, **step}
            runs = _vary_seed(Continual, options, dataset, **fields)
            key = dataset, method, step["schedule"], step["lr"]
            theirs = _show(published.VALIDATION_ACCURACY.get(key))
            lines.append(Line([dataset, method, _name_step(runs[0])], runs, [theirs]))
    return Table(
        ["Data", "Method", "Step size"], {"Validation accuracy": ("accuracy", PERCENT)}, lines, []
    )


def make_unlearning_table(options: Namespace) -> Table:
    """Tables 3 and 5."""
    lines, n_removed = [], options.size.n_removals * options.size.stage_rows
    for dataset in options.datasets:
        before = _vary_seed(Training, options, dataset)
        if (size := len(before[0].rows.train.y)) <= n_removed:
            raise ValueError(
                f"This scale removes {n_removed:,} rows, and {dataset} has only {size:,} here. "
                "Use the whole data set, or a smaller scale."
            )
        lines.append(Line([dataset, "before any removal", "", ""], before, []))
        for method in options.methods:
            if method == "retrained":
                runs = _vary_seed(Training, options, dataset, first_row=n_removed)
                lines.append(Line([dataset, method, "", ""], runs, []))
                continue
            counts = options.steps[:1] if method == "auto" else options.steps
            for steps, step in itertools.product(counts, _list_steps(options, dataset, method)):
                runs = _vary_seed(
                    Unlearning, options, dataset, method=method, n_steps=steps, **step
                )
                theirs = published.REMEMBER_FORGET.get((dataset, method, steps), ())
                labels = [dataset, method, "" if method == "auto" else str(steps)]
                lines.append(Line([*labels, _name_step(runs[0])], runs, list(map(_show, theirs))))
    keys = {"Remember": "remember", "Forget": "forget", "Forget, test rows": "unseen"}
    measures = {title: (key, PERCENT) for title, key in keys.items()}
    measures["Gradients"] = ("gradients", COUNT)
    return Table(["Data", "Method", "Steps", "Step size"], measures, lines, [])


def make_meta_table(options: Namespace) -> Table:
    """Figure 1 of the second paper."""
    (n_rounds, width), lines = SIZES[options.scale], []
    shared = {"n_rounds": n_rounds, "width": width, "data": options.data, "out": options.out}
    for method in options.methods:
        for lr in options.lrs if options.lrs and method == "gradient" else [0.1]:
            runs = [FewShot(method=method, inner_lr=lr, seed=s, **shared) for s in options.seeds]
            name = f"{method}, step {lr:g}" if method == "gradient" else method
            lines.append(Line([name, published.META_FINDINGS.get(method, "")], runs, []))
    spans = enumerate(list_spans(n_rounds))
    measures = {
        f"Rounds {span.start + 1} to {span.stop}": (place, PERCENT) for place, span in spans
    }
    return Table(["Method", "In the paper"], measures, lines, [])


def _vary_seed(kind: type[Any], options: Namespace, dataset: str, **fields: Any) -> list[Any]:
    shared = {"dataset": dataset, "scale": options.size, "data": options.data, "out": options.out}
    return [kind(seed=seed, **shared, **fields) for seed in options.seeds]


def _list_steps(options: Namespace, dataset: str, method: str) -> list[dict[str, Any]]:
    """Return the step sizes and schedules asked for, and otherwise the paper's choice."""
    if method == "auto":
        return [{"lr": None, "schedule": None}]
    lr, schedule = published.choose_step(dataset, method)
    grid = itertools.product(options.schedules or [schedule], options.lrs or [lr])
    return [{"lr": lr, "schedule": schedule} for schedule, lr in grid]


def _name_step(run: Any) -> str:
    return "default" if run.lr is None else f"{run.lr:g} {run.schedule}"


def _show(figure: float | None) -> str:
    return "" if figure is None else f"{figure:.2f}"
