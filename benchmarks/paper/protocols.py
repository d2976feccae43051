"""The first paper's protocols: classes arrive in order, or leave in order, a batch a stage."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np

from benchmarks.networks.continual_data import Split, load
from benchmarks.paper.runs import Run, Work, time_call
from cfsm_sklearn import CSVRGClassifier, modules

#: The paper's α.
REFRESH_FRACTION = 0.01
MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"


class Scale(NamedTuple):
    network: str = "PreActResNet18"
    width: int = 64
    text_model: str = BERT
    #: The most training rows, and the most test rows.
    n_rows: int | None = None
    n_test: int | None = None
    #: The rows that come or go in a stage, and the rows of a step.
    stage_rows: int = 100
    batch_size: int = 100
    n_removals: int = 100
    epochs: int = 30
    augment: bool = False


SCALES = {
    "paper": Scale(),
    "conv4": Scale(network="Conv4", text_model=MINILM),
    "tenth": Scale(text_model=MINILM, n_rows=5000, stage_rows=10),
    "small": Scale(
        network="Conv4",
        width=8,
        text_model=MINILM,
        n_rows=2000,
        n_test=1000,
        stage_rows=40,
        batch_size=20,
        n_removals=10,
        epochs=10,
    ),
}


class Data(NamedTuple):
    #: In the order of the classes.
    train: Split
    test: Split
    classes: np.ndarray
    digest: str


@cache
def prepare_data(name: str, folder: Path | None, scale: Scale, tuning: bool) -> Data:
    """Tuning sets 5% of the training rows aside to score on, or 75% of AG News, as in the paper."""
    rng, train = np.random.default_rng(0), load(name, folder, "train")
    train = train.select(rng.permutation(len(train.y))[: scale.n_rows])
    if tuning:
        cut = round(len(train.y) * (0.25 if name == "ag_news" else 0.95))
        train, test = train.select(slice(cut)), train.select(slice(cut, None))
    else:
        test = load(name, folder, "test")
    test = test.select(rng.permutation(len(test.y))[: scale.n_test])
    train = train.select(np.argsort(train.y, kind="stable"))
    return Data(train, test, np.unique(train.y), joblib.hash([train, test], "sha1"))


def make_model(dataset: str, scale: Scale, **params: Any) -> CSVRGClassifier:
    if dataset == "ag_news":
        return CSVRGClassifier(modules.BertClassifier, module__name=scale.text_model, **params)
    augment = modules.RandomCropFlip(flip=dataset != "mnist") if scale.augment else None
    network = getattr(modules, scale.network)
    return CSVRGClassifier(network, module__width=scale.width, augment=augment, **params)


def score_outputs(model: CSVRGClassifier, rows: Split) -> float:
    """Score by all the module's outputs. ``predict`` would hide those of classes with no rows."""
    if not len(rows.y):
        return math.nan
    return float(100 * np.mean(model.classes_[model.net_.predict(rows.X)] == rows.y))


@cache
def _time_network(dataset: str, folder: Path | None, scale: Scale) -> Work:
    train, size = prepare_data(dataset, folder, scale, False).train, scale.batch_size
    rows = train.select(np.linspace(0, len(train.y) - 1, 4 * size).astype(int))
    model = make_model(dataset, scale, solver="sgd", batch_size=size, n_steps=2).partial_fit(*rows)
    short = time_call(lambda: model.partial_fit(*rows.select(slice(1))))
    long = time_call(lambda: model.set_params(n_steps=10).partial_fit(*rows.select(slice(1))))
    step = max(long - short, long / 20) / 8
    return Work(max(short - 2 * step, 0), step, time_call(model.gradient_norm) / 4)


@dataclass(frozen=True, kw_only=True)
class NetworkRun(Run):
    dataset: str
    scale: Scale
    tuning: bool = False

    @property
    def rows(self) -> Data:
        return prepare_data(self.dataset, self.data, self.scale, self.tuning)

    def hash_data(self) -> str:
        return self.rows.digest

    def time_work(self) -> Work:
        return _time_network(self.dataset, self.data, self.scale)

    def pack(self, state: Any) -> Any:
        """A pickle leaves out an anchor that removed rows went into. A resumed run needs it."""
        if not hasattr(state, "classes_"):
            return state, None
        return state, state._state.model.anchor

    def unpack(self, packed: Any) -> Any:
        model, anchor = packed
        if anchor is not None:
            model._state = replace(model._state, model=replace(model._state.model, anchor=anchor))
        return model


@dataclass(frozen=True, kw_only=True)
class Stream(NetworkRun):
    #: "sgd", "csvrg-pl", or "auto", which keeps the package's defaults.
    method: str
    n_steps: int = 10
    lr: float | None = None
    schedule: str | None = None

    def list_params(self) -> dict[str, Any]:
        if self.method == "auto":
            return {"solver": "auto", "lr": None, "batch_size": None, "max_epochs": None}
        return {
            "solver": self.method,
            "n_steps": self.n_steps,
            "batch_size": self.scale.batch_size,
            "lr": self.lr,
            "lr_schedule": self.schedule,
            "refresh_fraction": REFRESH_FRACTION,
            "forget": "descend",
        }

    def count_held(self, stage: int) -> int:
        raise NotImplementedError

    def change_rows(self, model: CSVRGClassifier, stage: int) -> None:
        raise NotImplementedError

    def advance(self, state: Any, stage: int) -> Any:
        """The state is None once training has diverged."""
        try:
            if state is not None:
                self.change_rows(state, stage)
        except ValueError as error:
            if "diverged" not in str(error):
                raise
            return None
        return state

    def count_work(self) -> list[Work]:
        works, n_changed, size = [], 0, self.scale.batch_size
        for stage in range(self.n_stages):
            if self.method != "csvrg-pl":
                works.append(Work(calls=1, steps=self.n_steps))
                continue
            n_changed, held = n_changed + self.scale.stage_rows, self.count_held(stage)
            batches = self.scale.stage_rows / size
            if n_changed >= REFRESH_FRACTION * held:
                batches += (1 + (n_changed > self.scale.stage_rows)) * held / size
                n_changed = 0
            works.append(Work(calls=1, steps=2 * self.n_steps, pass_batches=batches))
        return works


@dataclass(frozen=True, kw_only=True)
class Continual(Stream):
    """Section 4.2."""

    @property
    def n_stages(self) -> int:
        return math.ceil(len(self.rows.train.y) / self.scale.stage_rows)

    def count_held(self, stage: int) -> int:
        return (stage + 1) * self.scale.stage_rows

    def begin(self) -> Any:
        return make_model(self.dataset, self.scale, **self.list_params(), random_state=self.seed)

    def change_rows(self, model: CSVRGClassifier, stage: int) -> None:
        batch = self.rows.train.select(slice(self.count_held(stage - 1), self.count_held(stage)))
        model.partial_fit(*batch, classes=self.rows.classes)

    def finish(self, state: Any) -> dict[str, float]:
        if state is None:
            return {"accuracy": math.nan, "gradients": math.nan}
        return {"accuracy": score_outputs(state, self.rows.test), "gradients": state.n_grad_evals_}


@dataclass(frozen=True, kw_only=True)
class Training(NetworkRun):
    """The epochs of SGD before any removal, or on the rows that the last removal leaves."""

    first_row: int = 0
    n_stages = 1

    def begin(self) -> Any:
        params = {"lr": 0.1, "batch_size": self.scale.batch_size, "max_epochs": self.scale.epochs}
        return make_model(self.dataset, self.scale, solver="sgd", random_state=self.seed, **params)

    def advance(self, state: Any, stage: int) -> Any:
        ids = np.arange(self.first_row, len(self.rows.train.y))
        # Declared classes keep their outputs when their last rows leave.
        return state.fit(*self.rows.train.select(ids), classes=self.rows.classes, sample_ids=ids)

    def finish(self, state: Any) -> dict[str, Any]:
        scores = score_removal(state, self.rows, self.scale)
        return scores | {
            "gradients": state.n_grad_evals_,
            "model": None if self.first_row else state,
        }

    def count_work(self) -> list[Work]:
        n_rows = len(self.rows.train.y) - self.first_row
        return [Work(calls=1, steps=self.scale.epochs * n_rows / self.scale.batch_size)]


@dataclass(frozen=True, kw_only=True)
class Unlearning(Stream):
    """Section 4.3."""

    @property
    def n_stages(self) -> int:
        return self.scale.n_removals

    def count_held(self, stage: int) -> int:
        return len(self.rows.train.y) - (stage + 1) * self.scale.stage_rows

    def list_needs(self) -> list[Run]:
        where = {"data": self.data, "out": self.out}
        return [Training(dataset=self.dataset, scale=self.scale, seed=self.seed, **where)]

    def begin(self) -> Any:
        return self.list_needs()[0].read_result()["model"].set_params(**self.list_params())

    def change_rows(self, model: CSVRGClassifier, stage: int) -> None:
        model.partial_unfit(
            sample_ids=stage * self.scale.stage_rows + np.arange(self.scale.stage_rows)
        )

    def finish(self, state: Any) -> dict[str, float]:
        if state is None:
            return dict.fromkeys(("remember", "forget", "unseen", "gradients"), math.nan)
        work = state.n_grad_evals_ - self.list_needs()[0].read_result()["gradients"]
        return score_removal(state, self.rows, self.scale) | {"gradients": work}


def score_removal(model: CSVRGClassifier, rows: Data, scale: Scale) -> dict[str, float]:
    """Score the test rows of the classes that stay, the removed rows, and their classes' tests."""
    n_removed = scale.n_removals * scale.stage_rows
    removed, kept = rows.train.select(slice(n_removed)), rows.train.y[n_removed:]
    return {
        "remember": score_outputs(model, rows.test.select(np.isin(rows.test.y, kept))),
        "forget": score_outputs(model, removed),
        "unseen": score_outputs(model, rows.test.select(np.isin(rows.test.y, removed.y))),
    }
