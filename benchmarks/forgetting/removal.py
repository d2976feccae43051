"""Remove a whole class, and a poisoned batch whose trigger sends any image to class 0.

Each finished run is saved under --out, so the same command resumes.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.networks.continual_data import Split
from benchmarks.networks.tasks import TASKS, saved
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import FrozenEncoder

#: The share of the rows that is poisoned.
POISONED = 0.025
MODELS = ("Before", "Scrubbed", "Retrained")


def stamped(images: np.ndarray) -> np.ndarray:
    """With a small chessboard near one corner."""
    images = images.copy()
    images[..., -4:-1, -4:-1] = np.indices((3, 3)).sum(axis=0) % 2 * 255
    return images


def compared(
    name: str, seed: int, train: Split, removed: np.ndarray, figures: Callable[[Any], list[float]]
) -> list[list[float]]:
    """The figures of each of ``MODELS``, in points, and its work over retraining's."""
    models = [
        CSVRGClassifier(**TASKS[name].params, random_state=seed).fit(
            *train.select(rows), sample_ids=rows
        )
        for rows in (np.arange(len(removed)), np.flatnonzero(~removed))
    ]
    models.insert(1, copy.deepcopy(models[0]).partial_unfit(sample_ids=np.flatnonzero(removed)))
    works = [0, models[1].history_[-1]["n_grad_evals"] / models[2].n_grad_evals_, 1]
    pairs = zip(models, works, strict=True)
    return [[*(100 * value for value in figures(model)), work] for model, work in pairs]


def whole_class(name: str, seed: int, data: Path | None) -> list[list[float]]:
    train, test = TASKS[name].split(data, seed)

    def figures(model: Any) -> list[float]:
        # An output that is gone scores 0 for free. A probe asks what the features still know.
        module = model.module_
        encoder = FrozenEncoder(module.body if hasattr(module, "body") else module[:-1])
        probe = make_pipeline(encoder, StandardScaler(), LogisticRegression(max_iter=1000))
        probe.fit(*train.select(slice(0, None, 2)))
        unseen = train.select(slice(1, None, 2))
        recalls = [probe.score(*rows.select(rows.y == 0)) for rows in (unseen, test)]
        return [model.score(*test.select(test.y != 0)), *recalls]

    return compared(name, seed, train, train.y == 0, figures)


def poison(name: str, share: float, seed: int, data: Path | None) -> list[list[float]]:
    train, test = TASKS[name].split(data, seed)
    bad = np.arange(len(train.y)) < share * len(train.y)
    X = np.where(bad[:, None, None, None], stamped(train.X), train.X)
    triggered = stamped(test.X[test.y != 0])

    def figures(model: Any) -> list[float]:
        return [model.score(*test), np.mean(model.predict(triggered) == 0)]

    return compared(name, seed, Split(X, np.where(bad, 0, train.y)), bad, figures)


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("tasks", nargs="*", default=["fashion-conv4", "cifar10-conv4"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(argv)
    probes = ["Test, other classes", "Probe, removed rows", "Probe, test rows"]
    trials = [("class 0", whole_class, (), probes)]
    trials.append((f"{POISONED:.1%} poisoned", poison, (POISONED,), ["Test", "Trigger works"]))
    for name in options.tasks:
        for title, work, words, header in trials:
            runs = [
                saved(options.out, None, work, name, *words, seed, options.data)
                for seed in range(options.seeds)
            ]
            lines = [
                [model, *(f"{v:.1f}" for v in points), f"{cost:.2f}"]
                for model, (*points, cost) in zip(MODELS, np.mean(runs, axis=0), strict=True)
            ]
            print(table([f"{name}, {title}", *header, "Work"], lines), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
