"""The paper's continual-learning experiment: classes arrive in order, a batch of rows a stage.

Step sizes and schedules are chosen on a 5% validation split. "auto" keeps its defaults. Each
finished run is saved under --out, so the same command resumes where it stopped.
"""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch

from benchmarks.networks.continual_data import Split, load
from benchmarks.reporting import arguments, remembered, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn._network.replay import BATCH_SIZE as AUTO_BATCH
from cfsm_sklearn.modules import BertClassifier, Conv4, PreActResNet18, RandomCropFlip

PAPER_RATES = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5)
SCHEDULES = ("constant", "linear")
MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"


class Experiment(NamedTuple):
    data: str
    model: dict[str, Any]
    #: None is all of them.
    n_train: int | None = None
    n_test: int | None = None
    seeds: int = 3
    #: With one pair of step size and schedule, nothing is tuned.
    grid: tuple[tuple[float, str], ...] = tuple(itertools.product(PAPER_RATES, SCHEDULES))
    rows_a_stage: int = 100
    batch_size: int = 100
    n_steps: int = 10


CNN = {"module": Conv4, "module__width": 16}
RESNET, TEXT = {"module": PreActResNet18}, {"module": BertClassifier, "module__max_length": 24}
SMALL_GRID = (*itertools.product((0.03, 0.1, 0.3), SCHEDULES), (1.0, "linear"))
IMAGE_CHOICE, TEXT_CHOICE = ((0.1, "linear"),), ((0.01, "constant"),)
SCALES = {
    "paper": {
        **{name: Experiment(name, RESNET) for name in ("mnist", "fashion", "cifar10", "cifar100")},
        "ag_news": Experiment("ag_news", {"module": BertClassifier}),
    },
    "reduced": {
        "fashion": Experiment("fashion", CNN, 2000, 1000, grid=SMALL_GRID),
        "cifar10": Experiment("cifar10", CNN, 2000, 1000, grid=SMALL_GRID),
        "mnist": Experiment("mnist", CNN, 2000, 1000, grid=IMAGE_CHOICE),
        "cifar100": Experiment("cifar100", CNN, 2000, 1000, grid=IMAGE_CHOICE),
        "cifar10-resnet": Experiment(
            "cifar10", {**RESNET, "module__width": 8}, 1000, 500, 1, IMAGE_CHOICE
        ),
        "ag_news-minilm": Experiment(
            "ag_news", {**TEXT, "module__name": MINILM}, 96, 100, 1, TEXT_CHOICE, 24, 8, 8
        ),
        "ag_news-bert": Experiment(
            "ag_news", {**TEXT, "module__name": BERT}, 16, 40, 1, TEXT_CHOICE, 4, 4, 2
        ),
    },
}


class Runner:
    def __init__(self, name: str, experiment: Experiment, data: Path | None, out: Path) -> None:
        self.name, self.experiment, self.out = name, experiment, out
        train, test = (load(experiment.data, data, part) for part in ("train", "test"))
        self.classes = np.unique(train.y)
        shuffled = np.random.default_rng(0).permutation(len(train.y))
        held_out, rest = np.split(shuffled, [len(shuffled) // 20])
        # At full scale the final runs train on every row; the grid never sees the 5%.
        self.train = self._in_class_order(train, rest if experiment.n_train else shuffled)
        self.tuning = self._in_class_order(train, rest)
        self.validation = train.select(held_out[: experiment.n_test])
        self.test = test.select(np.arange(len(test.y))[: experiment.n_test])

    def results(self) -> dict[str, list[dict[str, Any]]]:
        """Every seed's run of every method."""
        experiment = self.experiment
        steps = {"n_steps": experiment.n_steps, "batch_size": experiment.batch_size}
        runs = {"csvrg-pl": self._seeds(solver="csvrg-pl", **steps)}
        runs["sgd, equal steps"] = self._seeds(solver="sgd", **steps)
        runs["auto, equal steps"] = self._seeds(**steps)
        # Rounded against "auto": it never gets more gradients than the others.
        budget = runs["csvrg-pl"][0]["n_gradients"] / len(runs["csvrg-pl"][0]["accuracy"])
        steps["n_steps"] = int(np.ceil(budget / experiment.batch_size))
        runs["sgd, equal gradients"] = self._seeds(solver="sgd", **steps)
        size = min(AUTO_BATCH, experiment.batch_size)
        smaller = {"batch_size": size} if size < AUTO_BATCH else {}
        runs["auto, equal gradients"] = self._seeds(n_steps=int(budget // size), **smaller)
        return runs

    def _seeds(self, **params: Any) -> list[dict[str, Any]]:
        if "solver" in params:
            grid = [{"lr": lr, "lr_schedule": schedule} for lr, schedule in self.experiment.grid]
            params |= (
                grid[0] if len(grid) == 1 else max(grid, key=lambda one: self._tune(params | one))
            )
        return [self._run(params, seed, False) for seed in range(self.experiment.seeds)]

    def _tune(self, params: dict[str, Any]) -> float:
        seeds = range(1 if self.experiment.n_train else self.experiment.seeds)
        return float(np.mean([self._run(params, seed, True)["accuracy"] for seed in seeds]))

    def _run(self, params: dict[str, Any], seed: int, tuning: bool) -> dict[str, Any]:
        words = [self.name, "tuning" if tuning else "test", *map(str, params.values()), str(seed)]
        return remembered(self.out / f"{'_'.join(words)}.json", self._stream, params, seed, tuning)

    def _stream(self, params: dict[str, Any], seed: int, tuning: bool) -> dict[str, Any]:
        train, test = (self.tuning, self.validation) if tuning else (self.train, self.test)
        model = CSVRGClassifier(**self.experiment.model, **params, random_state=seed)
        size, accuracy, seconds = self.experiment.rows_a_stage, [], 0.0
        for start in range(0, len(train.y), size):
            rows, began = train.select(slice(start, start + size)), time.perf_counter()
            try:
                model.partial_fit(*rows, classes=self.classes)
            except ValueError as error:
                if not tuning or "diverged" not in str(error):
                    raise
                accuracy = [0.0]
                break
            seconds += time.perf_counter() - began
            accuracy.append(model.score(*test.select(test.y <= rows.y.max())))
        count = getattr(model, "n_grad_evals_", 0)
        return {"params": params, "accuracy": accuracy, "n_gradients": count, "seconds": seconds}

    def _in_class_order(self, split: Split, rows: np.ndarray) -> Split:
        each = self.experiment.n_train and self.experiment.n_train // len(self.classes)
        return split.select(np.concatenate([rows[split.y[rows] == c][:each] for c in self.classes]))


def report(results: dict[str, list[dict[str, Any]]]) -> str:
    def spread(values: np.ndarray) -> str:
        return f"{values.mean():.1f}" + (f" ± {values.std(ddof=1):.1f}" if len(values) > 1 else "")

    lines = []
    for method, runs in results.items():
        accuracy, params = 100 * np.array([run["accuracy"] for run in runs]), runs[0]["params"]
        step = f"{params['lr']:g} {params['lr_schedule']}" if "lr" in params else "default"
        cost = [f"{runs[0]['n_gradients']:,}", f"{np.mean([run['seconds'] for run in runs]):.0f}"]
        lines.append([method, step, *cost, spread(accuracy.mean(axis=1)), spread(accuracy[:, -1])])
    return table(["Method", "Step size", "Gradients", "Seconds", "Mean accuracy", "Final"], lines)


def plot(everything: dict[str, dict[str, list[dict[str, Any]]]], path: Path) -> None:
    columns = min(len(everything), 4)
    rows = -(-len(everything) // columns)
    figure = plt.figure(figsize=(max(3.6 * columns, 6), 3 * rows + 0.6), layout="constrained")
    for place, (name, results) in enumerate(everything.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=name, xlabel="stage")
        axes.set_ylabel("accuracy on the classes seen, %")
        axes.xaxis.get_major_locator().set_params(integer=True)
        for method, runs in results.items():
            accuracy = 100 * np.mean([run["accuracy"] for run in runs], axis=0)
            colour = {"c": "C0", "s": "C1", "a": "C2"}[method[0]]
            style = ":" if "steps" in method else "-"
            axes.plot(range(1, len(accuracy) + 1), accuracy, style, color=colour, label=method)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=80)
    plt.close(figure)


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("experiments", nargs="*", help="all of the scale's by default")
    parser.add_argument("--scale", choices=SCALES, default="reduced")
    parser.add_argument("--augment", action="store_true", help="with RandomCropFlip, for images")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args(argv)
    torch.set_num_threads(options.threads)
    experiments = SCALES[options.scale]
    out = options.out / f"continual-{options.scale}{'-augmented' * options.augment}"
    if unknown := set(options.experiments) - set(experiments):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(experiments)}")
    everything = {}
    for name in options.experiments or experiments:
        experiment = experiments[name]
        if options.augment and experiment.model["module"] is not BertClassifier:
            augment = RandomCropFlip(flip=experiment.data != "mnist")
            experiment = experiment._replace(model=experiment.model | {"augment": augment})
        everything[name] = Runner(name, experiment, options.data, out).results()
        print(
            f"{name}, {options.scale} scale", report(everything[name]), "", sep="\n\n", flush=True
        )
    plot(everything, out.with_suffix(".png"))


if __name__ == "__main__":
    main()
