"""The second paper's comparison, on a stream of 5-way 5-shot tasks from Omniglot."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

from benchmarks.meta.tasks import Task, draw_tasks, load_omniglot
from benchmarks.paper.runs import Run, Work, time_call
from cfsm_sklearn import CSVRGClassifier, OnlineMetaClassifier
from cfsm_sklearn.modules import Conv4

#: The rounds of a stream, and the width of the network.
SIZES = {"paper": (1200, 64), "conv4": (1200, 64), "tenth": (300, 64), "small": (120, 8)}
#: The rounds that a baseline is scored on, in each of the three spans, and its epochs.
BASELINES = {"scratch": (10, 50), "everything": (2, 1)}
#: The baselines' Adam has its defaults, as in the paper.
ADAM = {"optimizer": torch.optim.Adam, "lr": 1e-3, "lr_schedule": "constant", "alpha": 0}


def list_spans(n_rounds: int) -> list[range]:
    """Return the first, second and last sixth of the rounds."""
    sixth = n_rounds // 6
    return [range(sixth), range(sixth, 2 * sixth), range(n_rounds - sixth, n_rounds)]


@cache
def _prepare_tasks(folder: Path | None, n_rounds: int, seed: int) -> tuple[list[Task], str]:
    tasks = draw_tasks(np.concatenate(load_omniglot(folder)), n_rounds, seed)
    return tasks, joblib.hash(tasks, "sha1")


@dataclass(frozen=True, kw_only=True)
class FewShot(Run):
    """Its state is the meta-learner, if there is one, and the score of each round so far."""

    #: "gradient", "head", "scratch" or "everything".
    method: str
    n_rounds: int
    width: int
    inner_lr: float = 0.1

    @property
    def rounds(self) -> list[int]:
        if self.method not in BASELINES:
            return list(range(self.n_rounds))
        count, spans = BASELINES[self.method][0], list_spans(self.n_rounds)
        return [t for span in spans for t in span[:: max(len(span) // count, 1)][:count]]

    @property
    def n_stages(self) -> int:
        return len(self.rounds)

    def hash_data(self) -> str:
        return _prepare_tasks(self.data, self.n_rounds, self.seed)[1]

    def begin(self) -> Any:
        params = {"module": Conv4, "module__width": self.width, "random_state": self.seed}
        if self.method in BASELINES:
            return CSVRGClassifier(max_epochs=BASELINES[self.method][1], **ADAM, **params), {}
        if self.method == "gradient":  # the paper normalises query rows by their own statistics
            params |= {"inner_lr": self.inner_lr, "query_statistics": True}
        return OnlineMetaClassifier(adaptation=self.method, **params), {}

    def advance(self, state: Any, stage: int) -> Any:
        (model, scores), t = state, self.rounds[stage]
        tasks = _prepare_tasks(self.data, self.n_rounds, self.seed)[0]
        support, query = tasks[t]
        if self.method not in BASELINES:
            model.partial_fit(*support, query=query)
            return model, scores | {t: model.history_[-1]["query_score"]}
        parts = [support]
        if self.method == "everything":
            parts += [part for task in tasks[:t] for part in task]
        model.fit(*map(np.concatenate, zip(*parts, strict=True)))
        return model, scores | {t: model.score(*query)}

    def finish(self, state: Any) -> list[float]:
        scores, spans = state[1], list_spans(self.n_rounds)
        return [100 * np.mean([scores[t] for t in span if t in scores]) for span in spans]

    def count_work(self) -> list[Work]:
        if self.method == "everything":
            return [Work(calls=1, steps=t) for t in self.rounds]
        steps = {"scratch": 15, "gradient": 2, "head": 1}[self.method]
        return [Work(calls=1, steps=steps)] * self.n_stages

    def time_work(self) -> Work:
        """A step is a gradient on one task's hundred images."""
        support, query = _prepare_tasks(self.data, self.n_rounds, self.seed)[0][0]
        learner = OnlineMetaClassifier(Conv4, module__width=self.width)
        return Work(steps=time_call(lambda: learner.partial_fit(*support, query=query)))
