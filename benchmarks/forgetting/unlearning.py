"""The paper's removal protocol: train for 30 epochs, then remove a batch a stage, class by class.

Accuracy is on the forget set (the rows removed so far), and on the remember set (the test rows of
the classes still held). Each finished run is saved under --out, so the same command resumes.
"""

from __future__ import annotations

import copy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.networks.continual_data import load
from benchmarks.reporting import arguments, remembered, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import Conv4, PreActResNet18, RandomCropFlip

STEPS = (10, 50, 100, 200)
#: The paper's choice for its image experiments.
PAPER = {"lr": 0.1, "lr_schedule": "linear", "max_epochs": 30}


class Protocol(NamedTuple):
    model: dict[str, Any]
    datasets: tuple[str, ...]
    #: None is all of them.
    n_train: int | None
    n_stages: int
    #: Rows removed a stage, and rows a step.
    batch_size: int
    seeds: int
    augment: bool = False


SETS = ("mnist", "fashion", "cifar10", "cifar100")
SCALES = {
    "reduced": Protocol({"module": Conv4, "module__width": 8}, SETS, 1000, 8, 20, 1),
    "paper": Protocol({"module": PreActResNet18}, SETS, None, 100, 100, 3),
}


class Runner:
    def __init__(self, name: str, protocol: Protocol, data: Path | None, seed: int) -> None:
        self.protocol, self.seed = protocol, seed
        self.augment = RandomCropFlip(flip=name != "mnist") if protocol.augment else None
        self.train = load(name, data, "train").select(slice(protocol.n_train))
        self.test = load(name, data, "test").select(slice(protocol.n_train))
        self.order, self.classes = np.argsort(self.train.y, kind="stable"), np.unique(self.train.y)

    def run(self, **params: Any) -> dict[str, Any]:
        model, size = copy.deepcopy(self._trained).set_params(**params), self.protocol.batch_size
        forget = []
        for stop in range(size, size * self.protocol.n_stages + 1, size):
            model.partial_unfit(sample_ids=self.order[stop - size : stop])
            forget.append(model.score(*self.train.select(self.order[:stop])))
        return self._result(model, forget, model.n_grad_evals_ - self._trained.n_grad_evals_)

    def retrained(self) -> dict[str, Any]:
        """Once, after the last stage."""
        removed, kept = np.split(self.order, [self.protocol.batch_size * self.protocol.n_stages])
        model = self._fit(np.sort(kept))
        return self._result(model, [model.score(*self.train.select(removed))], model.n_grad_evals_)

    @cached_property
    def _trained(self) -> Any:
        return self._fit(np.arange(len(self.order)))

    def _fit(self, rows: np.ndarray) -> Any:
        params = {**self.protocol.model, **PAPER, "batch_size": self.protocol.batch_size}
        model = CSVRGClassifier(
            **params, solver="sgd", augment=self.augment, random_state=self.seed
        )
        # Declared classes keep their outputs, as in the paper.
        return model.fit(*self.train.select(rows), classes=self.classes, sample_ids=rows)

    def _result(self, model: Any, forget: list[float], work: int) -> dict[str, Any]:
        remember = self.test.select(np.isin(self.test.y, self.train.y[model.sample_ids_]))
        return {"forget": forget, "remember": model.score(*remember), "n_gradients": work}


def results(name: str, protocol: Protocol, data: Path | None, out: Path) -> dict[str, list[Any]]:
    methods: dict[str, dict[str, Any]] = {
        f"{solver}, T={steps}": {"solver": solver, "n_steps": steps}
        for solver in ("sgd", "csvrg-pl")
        for steps in STEPS
    }
    methods |= {"scrub": {"forget": "scrub"}, "retrained": {}}
    runs: dict[str, list[Any]] = {method: [] for method in methods}
    for seed in range(protocol.seeds):
        runner = Runner(name, protocol, data, seed)
        for method, params in methods.items():
            work = runner.run if params else runner.retrained
            runs[method].append(remembered(out / f"{name}_{method}_{seed}.json", work, **params))
    return runs


def plot(everything: dict[str, dict[str, list[Any]]], path: Path) -> None:
    figure = plt.figure(figsize=(max(3.2 * len(everything), 7), 3.4), layout="constrained")
    for place, (name, runs) in enumerate(everything.items(), 1):
        axes = figure.add_subplot(1, len(everything), place, title=name, xlabel="stage")
        axes.set(ylabel="accuracy on the forget set, %", ylim=(-3, 103))
        for method in (f"sgd, T={STEPS[-1]}", f"csvrg-pl, T={STEPS[-1]}", "scrub", "retrained"):
            forget = 100 * np.mean([run["forget"] for run in runs[method]], axis=0)
            last = len(runs["scrub"][0]["forget"])
            style = "k*" if method == "retrained" else "-"
            axes.plot(range(last - len(forget) + 1, last + 1), forget, style, label=method)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=80)
    plt.close(figure)


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("datasets", nargs="*", help="all of the scale's by default")
    parser.add_argument("--scale", choices=SCALES, default="reduced")
    parser.add_argument("--augment", action="store_true", help="with RandomCropFlip")
    options = parser.parse_args(argv)
    protocol = SCALES[options.scale]._replace(augment=options.augment)
    out = options.out / f"unlearning-{options.scale}{'-augmented' * options.augment}"
    names = options.datasets or protocol.datasets
    everything = {name: results(name, protocol, options.data, out) for name in names}

    def cell(runs: list[Any]) -> str:
        figures = 100 * np.mean([[run["remember"], run["forget"][-1]] for run in runs], axis=0)
        return " / ".join(f"{figure:.1f}" for figure in figures)

    lines = (
        [method, f"{runs[0]['n_gradients']:,}", *(cell(one[method]) for one in everything.values())]
        for method, runs in everything[names[0]].items()
    )
    print(table(["Remember / forget", "Gradients", *names], lines))
    plot(everything, out.with_suffix(".png"))


if __name__ == "__main__":
    main()
