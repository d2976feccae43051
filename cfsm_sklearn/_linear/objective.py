"""The linear model's objective."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._linear.design import Design, renumbered
from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._paper.objective import Objective
from cfsm_sklearn._paper.schedules import safe_lr
from cfsm_sklearn._rows import Batch, MemoryRows, Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array, Table


class Terms(NamedTuple):
    """Some terms of the sum, ready to evaluate."""

    design: Design
    y: Array
    #: The sample weight, without the class weight.
    weight: Array
    serial: Array

    def select(self, keep: Array) -> Terms:
        return Terms(self.design.select(keep), self.y[keep], self.weight[keep], self.serial[keep])

    def joined(self, other: Terms) -> Terms:
        rest = (np.concatenate(pair) for pair in zip(self[1:], other[1:], strict=True))
        return Terms(self.design.joined(other.design), *rest)


class Found(NamedTuple):
    """What a pass finds in a block of rows, or in them all."""

    #: These are added up over the blocks, in place.
    sums: Sequence[Any] = ()
    #: Of these, the highest is kept.
    peaks: Sequence[float] = ()

    def merged(self, other: Found) -> Found:
        sums = list(map(operator.iadd, self.sums, other.sums))
        return Found(sums, list(map(max, self.peaks, other.peaks)))


class LinearObjective(Objective):
    def __init__(
        self,
        rows: Rows,
        statistics: TargetStatistics,
        class_weight: Array | None,
        alpha: float,
        *,
        loss: Loss,
        used: Array,
        intercept: bool,
        column: Array | None = None,
    ) -> None:
        super().__init__(rows, statistics, class_weight, alpha)
        self.loss = loss
        #: Whether any row of positive weight has each feature.
        self.used = used
        self.n_features = len(used)
        self.intercept = intercept
        #: The column of the weights for each of the rows' features, if that is not its own number.
        self.column = column
        #: The penalty's curvature in each column of the weights.
        self.ridge = np.zeros(self.n_features + intercept)
        self.ridge[: self.n_features] = alpha
        #: The gap is measured in multiples of this.
        self.unit = statistics.target_variance if loss.quadratic else 1.0

    def design(self, blocks: Iterable[Table], single: bool = False) -> Design:
        if self.column is not None:
            blocks = [renumbered(block, self.column, self.n_features) for block in blocks]
        return Design(blocks, self.n_features, self.intercept, single)

    def like(self, **changes: Any) -> LinearObjective:
        """With some arguments changed. Its work counts as this one's."""
        names = (
            "rows",
            "statistics",
            "class_weight",
            "alpha",
            "loss",
            "used",
            "intercept",
            "column",
        )
        other = LinearObjective(**{name: getattr(self, name) for name in names} | changes)
        other.n_evals, other.on_progress = self.n_evals, self.count
        return other

    def sweep(self, work: Callable[[Terms], Found]) -> Found:
        """A full pass, a few blocks at a time. ``work`` may run in any thread or process."""

        def over(part: MemoryRows) -> Found:
            return part.sweep(lambda batch: work(self.terms(batch)), Found.merged, self._scratch)

        return self.rows.reduce(over, Found.merged)

    def terms(self, batch: Batch) -> Terms:
        return Terms(self.design([batch.x]), *batch[1:])

    def split(self, batch: Batch) -> list[Terms]:
        """In blocks, so that the scratch space for a large change stays small."""
        step = 256 if batch.size <= 256 else self.rows.block_rows(self._scratch)
        if batch.size <= step:
            return [self.terms(batch)] if batch.size else []
        return [self.terms(batch.select(slice(i, i + step))) for i in range(0, batch.size, step)]

    @property
    def _scratch(self) -> int:
        """About how many bytes the work on one row needs."""
        return 8 * (30 + 10 * self.loss.n_outputs)

    def gathered(self, ranks: Array, single: bool) -> Terms:
        """A copy of these rows, in blocks small enough for one to be replaced at little cost."""
        step = self.rows.block_rows()
        draws = (ranks[i : i + step] for i in range(0, len(ranks) or 1, step))
        return self._joined(self.rows.take_each(draws), single)

    def everything(self, single: bool = False) -> Terms:
        """All the rows held. These may be views of the store, and must not outlive the call."""
        return self._joined(self.rows.since(0), single)

    def _joined(self, batches: Iterable[Batch], single: bool) -> Terms:
        rest = []

        def blocks() -> Iterator[Table]:  # one at a time, since each may be converted
            for batch in batches:
                rest.append(batch[1:])
                yield batch.x

        design = self.design(blocks(), single)
        return Terms(design, *map(np.concatenate, zip(*rest, strict=True)))

    def gradient(self, w: Array, batch: Batch) -> Array:
        self.count(batch.size)
        return self._gradient(w, self.terms(batch))

    def full_gradient(self, w: Array) -> Array:
        self.count(self.rows.size)
        return self.sweep(lambda terms: Found([self._gradient(w, terms)])).sums[0]

    def hessian_product(self, w: Array, direction: Array) -> Array:
        """The Hessian of ``g`` at ``w``, times ``direction``."""

        def block(terms: Terms) -> Found:
            bent = self.loss.bend(self.derivatives(w, terms)[1], terms.design.scores(direction))
            return Found([terms.design.pull(bent * self.weights(terms))])

        self.count(self.size)
        return self.sweep(block).sums[0] / self.total_weight + self.ridge * direction

    def derivatives(self, w: Array, terms: Terms) -> tuple[Array, Array]:
        return self.loss.derivatives(terms.design.scores(w), self.loss.targets(terms.y))

    def _gradient(self, w: Array, terms: Terms) -> Array:
        return terms.design.pull(self.derivatives(w, terms)[0] * self.weights(terms))

    def penalty_gradient(self, w: Array) -> Array:
        return self.ridge * w

    def without_unused(self, w: Array) -> Array:
        """``w`` with 0 for each feature that no row has, which can only lower ``g``."""
        if self.used.all():
            return w
        w = w.copy()
        w[:, : self.n_features] *= self.used
        return w + 0.0  # no negative zeros

    def value(self, w: Array) -> float:
        """``g(w)``."""

        def total(terms: Terms) -> Found:
            losses = self.loss.value(terms.design.scores(w), self.loss.targets(terms.y))
            return Found([losses @ self.weights(terms)])

        return float(self.sweep(total).sums[0] / self.total_weight + np.vdot(w, self.ridge * w) / 2)

    def baseline(self) -> tuple[Array, float]:
        """Weights that ignore the features, and ``g`` there."""
        w = np.zeros((self.loss.n_outputs, len(self.ridge)))
        if not self.loss.quadratic:
            return w, float(np.log(max(len(w), 2)))
        mean = self.statistics.target_mean
        if self.intercept:
            w[:, -1] = mean
            return w, self.unit / 2
        return w, float(self.unit + mean @ mean) / 2

    def default_lr(self, batch_size: int) -> float:
        def block(terms: Terms) -> Found:
            each = (terms.design.squared_norms() + self.intercept) * self.weights(terms)
            return Found([each.sum()], [each.max()])

        scale = self.loss.smoothness / self.total_weight
        found = self.sweep(block)
        return safe_lr(found.sums[0], found.peaks[0], scale, self.size / batch_size, self.alpha)

    def norm(self, vector: Array) -> float:
        return float(np.linalg.norm(vector))
