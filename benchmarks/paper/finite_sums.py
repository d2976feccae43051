"""Two families of functions with a known minimum at every stage, as the solvers' objective."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.preprocessing import scale

from benchmarks.datasets import cpusmall
from cfsm_sklearn._paper.objective import Objective
from cfsm_sklearn._rows import Batch, MemoryRows
from cfsm_sklearn._rows.statistics import TargetStatistics

#: The functions in the first stage.
FIRST = 20


class Family:
    x: np.ndarray
    y: np.ndarray
    start: np.ndarray
    #: A step size near the largest that works, and the convexity or PL constant.
    lr: float
    mu: float

    def gradient(self, w: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Of the sum of these rows' functions."""
        raise NotImplementedError

    def gap(self, w: np.ndarray, n: int) -> float:
        """Of the mean of the first ``n`` functions."""
        raise NotImplementedError

    def first(self, epsilon: float) -> tuple[np.ndarray, int]:
        """Gradient descent on the first stage, for every method: its output and its cost."""
        w, used = self.start, 0
        while self.gap(w, FIRST) > epsilon:
            gradient = self.gradient(w, self.x[:FIRST], self.y[:FIRST]) / FIRST
            w, used = w - self.lr * gradient, used + FIRST
        return w, used


class Ridge(Family):
    """Standardised cpusmall, in a random order."""

    lr, mu = 0.05, 0.1

    def __init__(self, n: int, folder: Path | None) -> None:
        data = cpusmall(folder)
        rows = np.random.default_rng(0).permutation(len(data.y))[:n]
        self.x, self.y, self.start = scale(data.X)[rows], scale(data.y)[rows], np.zeros(12)
        counts = np.arange(1, n + 1)[:, None, None]
        outer = np.cumsum(self.x[:, :, None] * self.x[:, None], axis=0)
        self.hessian = outer / counts + self.mu * np.eye(12)
        pulled = np.cumsum(self.x * self.y[:, None], axis=0)[:, :, None] / counts
        self.best = np.linalg.solve(self.hessian, pulled)[:, :, 0]

    def gradient(self, w: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x @ w - y) @ x + len(x) * self.mu * w

    def gap(self, w: np.ndarray, n: int) -> float:
        return (off := w - self.best[n - 1]) @ self.hessian[n - 1] @ off / 2


class Waves(Family):
    """``t ** 2 + 3 sin(t) ** 2`` summed over ``t = w - x``, for centres ``x`` that drift."""

    lr, mu = 0.1, 1 / 32

    def __init__(self, n: int) -> None:
        self.x = np.random.default_rng(0).normal(np.linspace(0, 1, n)[:, None], 0.4, (n, 4))
        self.y, self.start, counts = np.zeros(n), np.full(4, 4.0), np.arange(1, n + 1)[:, None]
        self.mean = np.cumsum(self.x, axis=0) / counts
        self.phase = np.cumsum(np.exp(-2j * self.x), axis=0) / counts
        best = self.mean
        for _ in range(300):
            best = best - (2 * (best - self.mean) + 3 * (np.exp(2j * best) * self.phase).imag) / 8
        self.least = [self._value(w, n) for n, w in enumerate(best, 1)]

    def gradient(self, w: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        twice = 2 * (w - x)
        return (twice + 3 * np.sin(twice)).sum(axis=0)

    def gap(self, w: np.ndarray, n: int) -> float:
        return self._value(w, n) - self.least[n - 1]

    def _value(self, w: np.ndarray, n: int) -> float:
        """Up to a constant."""
        return (off := w - self.mean[n - 1]) @ off - 1.5 * (np.exp(2j * w) @ self.phase[n - 1]).real


class Overspent(Exception):
    """The run has used too many gradients, or diverged."""


class Tracked(Objective):
    """One stage. It is ``stopped`` once a step has ended within ``epsilon``."""

    stopped = False
    #: The networks' solver runs with no average of the weights, pull to their start or batch norm.
    average = pull_back = output_of = None
    spoilt = 0.0
    statistics_within = nullcontext

    def __init__(
        self,
        family: Family,
        rows: MemoryRows,
        statistics: TargetStatistics,
        epsilon: float,
        limit: float,
        adam: Any,
    ) -> None:
        """``adam`` is a dict for Adam's state, or None for plain steps."""
        super().__init__(rows, statistics, None, 0)
        self.family, self.epsilon, self.limit, self.adam = family, epsilon, limit, adam

    def gradient(self, w: np.ndarray, batch: Batch) -> np.ndarray:
        self.count(batch.size)
        return self.family.gradient(w, batch.x, batch.y[:, 0])

    def full_gradient(self, w: np.ndarray) -> np.ndarray:
        return sum(self.gradient(w, block) for block in self.rows.blocks())

    def step(self, w: np.ndarray, direction: np.ndarray, lr: float) -> np.ndarray:
        if (state := self.adam) is not None:
            count = state["count"] = state.get("count", 0) + 1
            mean = state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * direction
            square = state["square"] = 0.999 * state.get("square", 0) + 0.001 * direction**2
            direction = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-4)
        return self.output(w - lr * direction)

    def output(self, w: np.ndarray) -> np.ndarray:
        gap = self.family.gap(w, self.rows.size)
        if self.n_evals > self.limit or not gap < 1e12:
            raise Overspent
        self.stopped = gap <= self.epsilon
        return w

    def penalty_gradient(self, w: np.ndarray) -> Any:
        return 0.0

    def default_lr(self, batch_size: int) -> float:
        return self.family.lr

    def norm(self, vector: np.ndarray) -> float:
        return float(np.linalg.norm(vector))
