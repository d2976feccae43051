"""Streams in calls of 100, with default settings, beside one ``fit`` on the rows they end with.

Each finished run is saved under --out, so the same command resumes.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

from benchmarks.networks.tasks import REPORTED, TASKS, saved
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier

CALL, WINDOW, TURNOVERS = 100, 500, 5
#: How rows come: the column's title, and the ``fit`` that it is compared with.
STREAMS = {
    "shuffled": ("Shuffled", "fit"),
    "classes": ("In class order", "fit"),
    "window": ("Window", "window-fit"),
}


def run(name: str, way: str, seed: int, data: Path | None) -> list[float]:
    """The test accuracy in points, and the gradients for each row that came."""
    task, windowed = TASKS[name], way.startswith("window")
    train, test = task.split(data, seed, WINDOW * (1 + TURNOVERS) * windowed)
    model = CSVRGClassifier(**task.params, random_state=seed, device="cpu")
    if way.endswith("fit"):
        train = train.select(slice(-WINDOW * windowed, None))
        model.fit(*train)
    else:
        train = train.select(np.argsort(train.y, kind="stable")) if way == "classes" else train
        model.set_params(max_samples=WINDOW if windowed else None)
        for start in range(0, len(train.y), CALL):
            model.partial_fit(*train.select(slice(start, start + CALL)))
    return [100 * model.score(*test), model.n_grad_evals_ / len(train.y)]


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("tasks", nargs="*", default=list(REPORTED))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(argv)
    seeds, data = range(options.seeds), options.data
    lines = []
    for name in options.tasks:

        def mean(way: str, name: str = name) -> np.ndarray:
            runs = (saved(options.out, None, run, name, way, seed, data) for seed in seeds)
            return np.mean(list(runs), axis=0)

        means, cells = {way: mean(way) for way in ("fit", "window-fit", *STREAMS)}, [name]
        for fit in ("fit", "window-fit"):
            ways = [fit, *(way for way, (_, peer) in STREAMS.items() if peer == fit)]
            cells += [f"{means[way][0]:.1f}" for way in ways]
        work = max(means[way][1] / means[fit][1] for way, (_, fit) in STREAMS.items())
        lines.append([*cells, f"{work:.2f}"])
        print(lines[-1], file=sys.stderr, flush=True)
    titles = [title for title, _ in STREAMS.values()]
    print(table(["Task", "`fit`", *titles[:2], "`fit`", titles[2], "Most work"], lines))


if __name__ == "__main__":
    main()
