"""Print a table of the first paper, or the second paper's comparison, beside the published figures.

Runs are saved under --out as they go, so the same command goes on where the last one stopped.
"""

from __future__ import annotations

import math
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from joblib import Parallel, delayed

from benchmarks.paper import complexity, published, tables
from benchmarks.paper.protocols import SCALES
from benchmarks.paper.runs import Run
from benchmarks.reporting import arguments, table

SOLVERS = ("sgd", "csvrg-pl")
_REMOVAL = {"methods": (*SOLVERS, "retrained"), "datasets": tables.IMAGES}
#: What makes each table, the other methods that it takes, and its defaults.
TABLES: dict[str, tuple[Callable[[Namespace], tables.Table], tuple[str, ...], dict[str, Any]]] = {
    "1": (
        complexity.make_count_table,
        (),
        {
            "methods": tuple(complexity.METHODS),
            "datasets": ("ridge", "waves"),
        },
    ),
    "2": (
        tables.make_continual_table,
        ("sgd-equal-work", "auto"),
        {"methods": SOLVERS, "datasets": tables.IMAGES, "steps": (10,)},
    ),
    "3": (tables.make_unlearning_table, ("auto",), {**_REMOVAL, "steps": (200,)}),
    "4": (
        tables.make_tuning_table,
        ("auto",),
        {
            "methods": SOLVERS,
            "datasets": ("mnist", "fashion", "cifar10", "ag_news"),
            "steps": (10,),
            "lrs": published.LRS,
            "schedules": published.SCHEDULES,
        },
    ),
    "5": (tables.make_unlearning_table, ("auto",), {**_REMOVAL, "steps": published.STEPS}),
    "meta": (
        tables.make_meta_table,
        (),
        {"methods": ("gradient", "head", "scratch", "everything"), "datasets": ()},
    ),
}


def parse_options(argv: list[str] | None) -> Namespace:
    parser = arguments(__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--scale", choices=SCALES, default="small")
    parser.add_argument("--datasets", nargs="+")
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--lrs", nargs="+", type=float, help="step sizes; else the paper's best")
    parser.add_argument("--schedules", nargs="+", choices=published.SCHEDULES)
    parser.add_argument("--steps", nargs="+", type=int, help="inner steps a stage")
    parser.add_argument("--augment", action="store_true", help="with RandomCropFlip")
    parser.add_argument("--minutes", type=float, default=math.inf, help="0 only estimates the time")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args(argv)
    _, others, defaults = TABLES[options.table]
    if unknown := set(options.methods or ()).difference(defaults["methods"], others):
        parser.error(
            f"For {min(unknown)!r}, choose from {', '.join(defaults['methods'] + others)}."
        )
    known = defaults["datasets"]
    if "steps" in defaults:
        known = (*tables.FULL_SIZES, "noise")
    if unknown := set(options.datasets or ()).difference(known):
        parser.error(f"This table has no data set {min(unknown)!r}.")
    if options.table in ("2", "4") and len(options.steps or ()) > 1:
        parser.error("This table takes one number of steps.")
    if options.table == "1" and (options.lrs or options.schedules or options.steps):
        parser.error("Table 1 tunes each method's step size, and steps until it is within epsilon.")
    if options.table == "meta" and (options.schedules or options.steps):
        parser.error("This comparison has one inner step and no schedule. --lrs sets its size.")
    if options.augment and ("steps" not in defaults or "ag_news" in (options.datasets or ())):
        parser.error("--augment is for the images of Tables 2 to 5.")
    vars(options).update({k: v for k, v in defaults.items() if getattr(options, k) is None})
    options.seeds = list(dict.fromkeys(options.seeds))
    options.size = SCALES[options.scale]._replace(augment=options.augment)
    options.out /= "reproduce"
    return options


def list_unfinished(made: tables.Table) -> list[Run]:
    return [run for run in made.list_runs() if not run.path.exists()]


def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    deadline, make = time.time() + 60 * options.minutes, TABLES[options.table][0]
    made = make(options)
    print(f"Table {options.table}, at the scale {options.scale!r}.")
    if options.steps:
        print(options.size, *tables.describe_data(options), sep="\n")
    # A run may wait for another's model, or for the choice of its step size.
    while runs := list_unfinished(made):
        minutes = sum(run.estimate_seconds() for run in runs) / 60
        print(
            f"{len(runs)} runs are left: about {minutes:,.1f} minutes in one process.", flush=True
        )
        if time.time() > deadline:
            print("Give the same command to go on.")
            break
        ready = [run for run in runs if all(need.path.exists() for need in run.list_needs())]
        Parallel(options.jobs)(delayed(run.execute)(deadline) for run in ready)
        made = make(options)
    print("\nMeans ± standard deviations over the seeds. The paper's figures are in brackets.\n")
    print(table(*made.lay_out()))


if __name__ == "__main__":
    main()
