"""The linear model's objective, and passes over its rows."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._linear.design import Design, design_of
from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._linear.null_model import NullModel
from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._paper.objective import Objective
from cfsm_sklearn._paper.schedules import safe_lr
from cfsm_sklearn._rows import Batch, MemoryRows
from cfsm_sklearn._rows.statistics import WeightedRows
from cfsm_sklearn._rows.threads import in_order
from cfsm_sklearn._typing import Array

#: Stored entries times outputs from which a pass is worth starting threads for.
THREADED_WORK = 16_000_000
#: What passes keep for each other, in bytes for each row and output, and how much is always fine.
KEPT_BYTES, SMALL_BYTES = 48, 32 << 20


class Found(NamedTuple):
    """What a pass finds in a block of rows, or in them all."""

    #: These are added up over the blocks, in place. Lists are joined.
    sums: Sequence[Any] = ()
    #: Of these, the highest is kept, or NaN.
    peaks: Sequence[float] = ()

    def merged(self, other: Found) -> Found:
        sums = list(map(operator.iadd, self.sums, other.sums))
        return Found(sums, list(map(np.maximum, self.peaks, other.peaks)))


class LinearObjective(Objective):
    """The weighted mean loss plus the penalty, for one call."""

    _keeps_weightless = False

    def __init__(
        self, problem: WeightedRows, loss: Loss, penalty: Penalty, null: NullModel, usage: Array
    ) -> None:
        super().__init__(problem.rows, problem.statistics, problem.class_weight, penalty.l2)
        self.loss, self.penalty, self.null = loss, penalty, null
        #: How many rows of positive weight have each feature.
        self.usage = usage
        self.n_features, self.intercept = penalty.n_features, penalty.intercept
        self.width = self.n_features + self.intercept
        #: Whether the narrow solver keeps sums for each class, so that class weights may change.
        self.sums_by_class = problem.class_weight is not None and not loss.is_quadratic
        #: What is done to a block of the rows as it is read.
        self._views: tuple[Callable[[Terms], Terms], ...] = ()
        #: Rows in memory, once a pass has read them.
        self._blocks: list[Terms] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_blocks": None}

    @property
    def is_local(self) -> bool:
        return self._blocks is not None or isinstance(self.rows, MemoryRows)

    @property
    def n_entries(self) -> int:
        """Of the design matrix, that a pass reads."""
        return int(self.usage.sum()) if self.rows.is_sparse else self.size * self.n_features

    @property
    def keeps_scores(self) -> bool:
        """From one pass to the next. With many outputs, they would outweigh the rows."""
        kept = KEPT_BYTES * self.loss.n_outputs * self.size
        return kept < SMALL_BYTES or kept < 4 * self.n_entries + 100 * self.size

    def terms(self, batch: Batch) -> Terms:
        return self._terms(design_of(batch.x, self.intercept), *batch[1:])

    def split(self, batch: Batch) -> list[Terms]:
        """In blocks, so that the scratch space for a large change stays small."""
        step = 256 if batch.size <= 256 else self.rows.block_rows(80 * self.loss.n_outputs)
        if batch.size <= step:
            return [terms] if (terms := self.terms(batch)).size else []
        spans = (slice(start, start + step) for start in range(0, batch.size, step))
        return [terms for span in spans if (terms := self.terms(batch.select(span))).size]

    def sweep(self, work: Callable[[Terms], Found]) -> Found:
        """A full pass. ``work`` may run in any thread or process, and gets the blocks in order."""
        keeps_scores = self.keeps_scores

        def on_block(terms: Terms) -> Found:
            found = work(terms)
            if not keeps_scores:
                terms.forget()
            return found

        def over(blocks: list[Terms], threaded: bool) -> Found | None:
            total: list[Found | None] = [None]

            def keep(found: Found) -> None:
                total[0] = _merge_pair(total[0], found)

            if threaded:
                in_order(on_block, blocks, keep)
            else:
                for terms in blocks:
                    keep(on_block(terms))
            return total[0]

        if self.is_local:
            blocks = self.blocks()
            threaded = len(blocks) > 1 and self.n_entries * self.loss.n_outputs > THREADED_WORK
            found = over(blocks, threaded)
        else:
            found = self.rows.reduce(lambda part: over(self._blocks_of(part), True), _merge_pair)
        assert found is not None  # some row has weight
        return found

    def peak(self, work: Callable[[Design], float]) -> float:
        """The highest result for any block, or NaN. It may include rows that have no weight."""
        if self._blocks is not None or self._views or not isinstance(self.rows, MemoryRows):
            return self.sweep(lambda terms: Found((), [work(terms.design)])).peaks[0]
        designs = (design_of(x, self.intercept, False) for _, x in self.rows.feature_views())
        return float(np.array([work(design) for design in designs]).max())

    def blocks(self) -> list[Terms]:
        """All the rows, in this process. Those of a cluster are copied here."""
        if self._blocks is None:
            if isinstance(self.rows, MemoryRows):
                self._blocks = self._blocks_of(self.rows)
            else:
                self._blocks = [
                    terms for batch in self.rows.since(0) for terms in self.split(batch)
                ]
        return self._blocks

    def variant(self, **changes: Any) -> Self:
        """With these attributes changed. Its work counts as this one's."""
        variant = evolve(self, on_progress=self.count, **changes)
        vars(variant).pop("_ceiling", None)
        return variant

    def view_through(self, view: Callable[[Terms], Terms], **changes: Any) -> Self:
        """With every block of rows put through ``view``, and these attributes to suit that."""
        blocks = self._blocks and [terms for terms in map(view, self._blocks) if terms.size]
        return self.variant(_views=(*self._views, view), _blocks=blocks, **changes)

    def with_weightless_rows(self) -> Self:
        """Its passes also read the rows that have no weight."""
        twin = self.variant(_keeps_weightless=True, _blocks=None)
        if self.is_local:
            twin.blocks()
        return twin

    def view_rows(self, batch: Batch) -> Terms:
        """All of them, whatever their weight."""
        return self.variant(_keeps_weightless=True).terms(batch)

    def on_columns(self, features: Array) -> Self:
        """With only these features, in the same order."""
        column, count = np.full(self.n_features, -1, np.int32), len(features)
        column[features] = np.arange(count)
        return self.view_through(
            lambda terms: terms.with_design(terms.design.in_columns(column, count)),
            penalty=self.penalty.on_columns(features),
            usage=self.usage[features],
            n_features=count,
            width=count + self.intercept,
        )

    def seen(self, blocks: list[Terms], by: LinearObjective) -> list[Terms]:
        """Blocks from the objective ``by``, of which this is a view, as this one sees them."""
        for view in self._views[len(by._views) :]:
            blocks = list(map(view, blocks))
        return blocks

    def on_rows(self, blocks: list[Terms], total_weight: float) -> Self:
        """With these rows in place of its own."""
        size = sum(terms.size for terms in blocks)
        usage = np.ceil(self.usage * (size / self.size))
        return self.variant(_blocks=blocks, size=size, total_weight=total_weight, usage=usage)

    def value(self, w: Array) -> float:
        total = self.sweep(lambda terms: Found([terms.total_loss(self.loss, w)])).sums[0]
        return float(total / self.total_weight + self.penalty.value(w))

    def baseline(self) -> Array:
        """The weights of the null model, or the nearest that are allowed with its mean score."""
        w = np.zeros((self.loss.n_outputs, self.width))
        if self.intercept:
            w[:, -1] = self.null.scores
        if self.penalty.allows_zero:
            return w
        w = self.penalty.clip_to_bounds(w)
        if self.intercept:
            total = self.sweep(lambda terms: Found([terms.design.matvec(w) @ terms.weight])).sums[0]
            w[:, -1] += self.null.scores - total / self.total_weight
        return w

    def ceiling(self) -> float:
        """The objective at the ``baseline``, which is at least its minimum."""
        if self.penalty.allows_zero and (self.intercept or not self.null.scores.any()):
            return self.null.loss
        if "_ceiling" not in vars(self):
            self._ceiling = self.value(self.baseline())
        return self._ceiling

    def without_unused(self, w: Array) -> Array:
        """With the least penalty on each feature that no row has, which can only be better."""
        if np.count_nonzero(self.usage) == len(self.usage):
            return w
        stray = np.flatnonzero((w[:, : self.n_features] != 0).any(axis=0) & (self.usage == 0))
        if not len(stray):
            return w
        w = w.copy()
        w[:, stray] = 0
        return self.penalty.clip_to_bounds(w)

    def gradient(self, w: Array, batch: Batch) -> Array:
        self.count(batch.size)
        return self._gradient(w, self.terms(batch))

    def full_gradient(self, w: Array) -> Array:
        self.count(self.size)
        return self.sweep(lambda terms: Found([self._gradient(w, terms)])).sums[0]

    def penalty_gradient(self, w: Array) -> Array:
        return self.penalty.ridge * w

    def default_lr(self, batch_size: int) -> float:
        def block(terms: Terms) -> Found:
            scores = np.broadcast_to(self.null.scores[:, None], (self.loss.n_outputs, terms.size))
            each = terms.design.sum_squares() * terms.weight
            each *= self.loss.smoothness(scores, terms.target)
            return Found([each.sum()], [each.max()])

        (total,), (peak,) = self.sweep(block)
        return safe_lr(total, peak, 1 / self.total_weight, self.size / batch_size, self.alpha)

    def norm(self, vector: Array) -> float:
        return float(np.linalg.norm(vector))

    def _gradient(self, w: Array, terms: Terms) -> Array:
        residual = self.loss.derivatives(terms.design.matvec(w), terms.target)[0]
        return terms.design.rmatvec(residual * terms.weight)

    def _terms(
        self, design: Design, y: Array, weight: Array, serial: Array, held: Array | None = None
    ) -> Terms:
        if self.class_weight is not None:
            weight = weight * self.class_weight[y]
        terms, keep = Terms(design, y, self.loss.targets(y), weight, serial), held
        if not self._keeps_weightless:
            keep = weight > 0 if held is None else held & (weight > 0)
        terms = terms if keep is None else terms.where(keep)
        for view in self._views:
            terms = view(terms)
        return terms

    def _blocks_of(self, rows: MemoryRows) -> list[Terms]:
        y, weight, serial = map(rows.field, ("y", "weight", "serial"))
        held, blocks = None if rows.size == rows.n_slots else rows.in_use(), []
        for start, x in rows.feature_views():
            span = slice(start, start + x.shape[0])
            design = design_of(x, self.intercept, may_copy=x.shape[0] == rows.n_slots)
            own = None if held is None else held[span]
            blocks.append(self._terms(design, y[span], weight[span], serial[span], own))
        return [terms for terms in blocks if terms.size]


def _merge_pair(one: Found | None, other: Found | None) -> Found | None:
    return one.merged(other) if one and other else one or other
