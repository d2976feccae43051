"""Three published ways to unlearn, in plain torch, each stopped after a given amount of work.

Work is counted in rows that go through the trained module, so SCRUB's teacher is free. All use Adam
in batches of 32, with a step size that falls linearly to a tenth, as ``fit`` does.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

BATCH_SIZE = 32
#: SCRUB's temperature, the weights of its two terms on the kept rows, and the share of its epochs
#: that also push away from the teacher.
TEMPERATURE, DISTILLED, SUPERVISED, PUSHING = 4, 0.001, 0.99, 2 / 3


class Rows(NamedTuple):
    x: Tensor
    y: Tensor


class Job(NamedTuple):
    module: nn.Module
    kept: Rows
    removed: Rows
    work: int
    lr: float
    augment: Callable[[Tensor], Tensor]

    def epoch(self, rows: Rows) -> Iterator[Rows]:
        for some in torch.randperm(len(rows.y)).tensor_split(len(rows.y) // BATCH_SIZE or 1):
            yield Rows(self.augment(rows.x[some]), rows.y[some])

    def descend(
        self, losses: Iterator[tuple[Tensor, int]], masks: list[Tensor] | None = None
    ) -> None:
        """``losses`` gives each step's loss and its number of rows."""
        weights, done = list(self.module.train().parameters()), 0
        optimizer = torch.optim.Adam(weights, eps=1e-4, fused=True)
        for loss, n_rows in losses:
            optimizer.param_groups[0]["lr"] = self.lr * (1 - 0.9 * done / self.work)
            optimizer.zero_grad()
            loss.backward()
            for weight, mask in zip(weights, masks or (), strict=False):
                weight.grad.mul_(mask)
            optimizer.step()
            if (done := done + n_rows) >= self.work:
                break
        self.module.eval()

    def supervised(self, rows: Rows) -> Iterator[tuple[Tensor, int]]:
        return ((cross_entropy(self.module(x), y), len(y)) for x, y in self.epoch(rows))


def fine_tuning(job: Job) -> None:
    job.descend(step for _ in itertools.count() for step in job.supervised(job.kept))


def salun(job: Job) -> None:
    """Fan and others, 2024: random labels for the removed rows, beside the kept ones.

    Only the half of the weights with the largest gradient on the removed rows may change.
    """
    scores = job.module.eval()(job.removed.x)
    gradients = torch.autograd.grad(cross_entropy(scores, job.removed.y), job.module.parameters())
    median = torch.cat([one.abs().flatten() for one in gradients]).median()
    x = torch.cat([job.kept.x, job.removed.x])

    def steps() -> Iterator[tuple[Tensor, int]]:
        while True:
            random = torch.randint_like(job.removed.y, scores.shape[1])
            yield from job.supervised(Rows(x, torch.cat([job.kept.y, random])))

    rest = job._replace(work=job.work - len(scores))
    rest.descend(steps(), [one.abs() >= median for one in gradients])


def scrub(job: Job) -> None:
    """Kurmanji and others, 2023: away from the old model on removed rows, near it on kept."""
    teacher = copy.deepcopy(job.module).eval().requires_grad_(False)

    def divergence(x: Tensor, scores: Tensor) -> Tensor:
        ours, theirs = ((one / TEMPERATURE).log_softmax(1) for one in (scores, teacher(x)))
        return TEMPERATURE**2 * kl_div(ours, theirs, reduction="batchmean", log_target=True)

    def steps() -> Iterator[tuple[Tensor, int]]:
        for epoch in itertools.count():
            if epoch < PUSHING * job.work / (len(job.kept.y) + len(job.removed.y)):
                for x, y in job.epoch(job.removed):
                    yield -divergence(x, job.module(x)), len(y)
            for x, y in job.epoch(job.kept):
                scores = job.module(x)
                loss = DISTILLED * divergence(x, scores) + SUPERVISED * cross_entropy(scores, y)
                yield loss, len(y)

    job.descend(steps())


RIVALS = {"fine-tuning": fine_tuning, "SalUn": salun, "SCRUB": scrub}
