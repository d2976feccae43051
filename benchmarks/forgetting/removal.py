"""The usual tests of forgetting, on an overfitted small CNN: each mode beside retraining.

The tasks remove a random tenth (at once, and in a hundred requests), a whole class, and a poisoned
batch whose trigger sends any image to class 0.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.networks.continual_data import Split, load
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.forgetting import audit_removal
from cfsm_sklearn.modules import Conv4, FrozenEncoder

TASKS = ("random", "class", "poison")
POISONED = 0.025


def stamped(images: np.ndarray) -> np.ndarray:
    """With a small chessboard near one corner."""
    images = images.copy()
    images[..., -5:-1, -5:-1] = np.indices((4, 4)).sum(axis=0) % 2 * 255
    return images


class Trial:
    def __init__(self, name: str, data: Path | None, n_rows: int, params: dict[str, Any]) -> None:
        train, test = (load(name, data, part) for part in ("train", "test"))
        self.rng, self.params = np.random.default_rng(params["random_state"]), params
        self.train = train.select(self.rng.permutation(len(train.y))[:n_rows])
        self.test = test.select(self.rng.permutation(len(test.y))[:2000])
        self.trained = self._fit(self.train)

    def random(self) -> str:
        rows = np.arange(len(self.train.y) // 10)
        models = dict(self._removals(self.trained, rows))
        gradual = copy.deepcopy(self.trained)
        for request in np.array_split(rows, min(100, len(rows))):
            gradual.partial_unfit(sample_ids=request)
        # All of these hold the same rows, so the audits can share their two retrained models.
        scrubbed, retrained = models.pop("scrub"), {}
        retrain = scrubbed._retrained

        def once(**params: Any) -> Any:
            if str(params) not in retrained:
                retrained[str(params)] = retrain(**params)
            return retrained[str(params)]

        scrubbed._retrained, lines = once, []
        others = {**models, "scrub, 100 requests": gradual}
        for name, model in others.items():
            audit = audit_removal(scrubbed, *self.train.select(rows), *self.test, before=model)
            lines.append((name, audit.to_frame().loc["before"], self._work(model, self.trained)))
        frame, full = audit.to_frame(), once().n_grad_evals_
        lines.insert(2, ("scrub", frame.loc["estimator"], self._work(scrubbed, self.trained)))
        lines += [(name, frame.loc[name], full) for name in frame.index[-2:]]
        header = ["Removed", "Kept", "Test", "Membership AUC", "Agreement on removed", "`mean_gap`"]
        cells = (
            [
                name,
                *(f"{v:.1f}" for v in line.iloc[:5]),
                f"{line.mean_gap:.2f}",
                f"{work / full:.2f}",
            ]
            for name, line, work in lines
        )
        return table(["A random tenth", *header, "Work"], cells)

    def whole_class(self) -> str:
        def figures(model: Any) -> list[float]:
            # An output that is gone scores 0 for free. A probe asks what the features still know.
            encoder = FrozenEncoder(model.module_.body)
            probe = make_pipeline(encoder, StandardScaler(), LogisticRegression(max_iter=1000))
            probe.fit(*self.train.select(slice(0, None, 2)))
            unseen = self.train.select(slice(1, None, 2))
            recalls = [probe.score(*rows.select(rows.y == 0)) for rows in (unseen, self.test)]
            return [model.score(*self.test.select(self.test.y != 0)), *recalls]

        header = ["Class 0", "Test, other classes", "Probe, removed rows", "Probe, test rows"]
        return self._table(header, self.trained, self.train, self.train.y == 0, figures)

    def poison(self) -> str:
        bad = np.arange(len(self.train.y)) < POISONED * len(self.train.y)
        X = np.where(bad[:, None, None, None], stamped(self.train.X), self.train.X)
        train = Split(X, np.where(bad, 0, self.train.y))
        triggered = stamped(self.test.X[self.test.y != 0])

        def figures(model: Any) -> list[float]:
            return [model.score(*self.test), np.mean(model.predict(triggered) == 0)]

        header = ["A poisoned batch", "Test", "Trigger's success"]
        return self._table(header, self._fit(train), train, bad, figures)

    def _table(
        self, header: list[str], model: Any, train: Split, removed: np.ndarray, figures: Any
    ) -> str:
        retrained = self._fit(train.select(~removed))
        lines = [
            (k, v, self._work(v, model)) for k, v in self._removals(model, removed.nonzero()[0])
        ]
        lines.append(("retrained", retrained, full := retrained.n_grad_evals_))
        cells = (
            [name, *(f"{100 * v:.1f}" for v in figures(one)), f"{work / full:.2f}"]
            for name, one, work in lines
        )
        return table([*header, "Work"], cells)

    def _fit(self, rows: Split) -> Any:
        return CSVRGClassifier(Conv4, **self.params).fit(*rows, sample_ids=range(len(rows.y)))

    @staticmethod
    def _removals(model: Any, rows: np.ndarray) -> Iterator[tuple[str, Any]]:
        yield "nothing done", model
        for forget in ("descend", "scrub"):
            yield (
                forget,
                copy.deepcopy(model).set_params(forget=forget).partial_unfit(sample_ids=rows),
            )

    @staticmethod
    def _work(model: Any, before: Any) -> int:
        return model.n_grad_evals_ - before.n_grad_evals_


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("datasets", nargs="*", default=["fashion", "cifar10"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(argv)
    params = {"module__width": options.width, "max_epochs": options.epochs}
    for name in options.datasets:
        trial = Trial(name, options.data, options.rows, params | {"random_state": options.seed})
        runs = dict(zip(TASKS, (trial.random, trial.whole_class, trial.poison), strict=True))
        for task in options.tasks:
            print(name, runs[task](), "", sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
