"""Training calls on Dask collections, whose rows pass through this process one block at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from cfsm_sklearn._data.blocks import blocks_of, is_lazy, n_rows, named_columns
from cfsm_sklearn._estimators import calls, plans
from cfsm_sklearn._estimators.calls import Result, Stages
from cfsm_sklearn._estimators.contents import Contents
from cfsm_sklearn._estimators.plans import Call, Plan
from cfsm_sklearn._estimators.state import Fitted, Training
from cfsm_sklearn._typing import Array, Table

Block = tuple[Any, dict[str, Any]]
#: ``y``, ``sample_weight``, ``sample_ids`` and ``timestamps``.
Columns = tuple[Any, Any, Any, Any]


def computed(X: Any, columns: Columns) -> tuple[Any, Columns]:
    """In one computation, lest a step that shuffles give each an order of its own."""
    import dask

    y, weight, ids, times = columns
    named = ids if isinstance(ids, Mapping) else {}
    X, y, weight, ids, times, *parts = dask.compute(X, *columns, *named.values(), traverse=False)
    return X, (y, weight, dict(zip(named, parts, strict=True)) or ids, times)


def add(
    estimator: Any, state: Fitted, call: Call, X: Any, columns: Columns, classes: Any, if_held: str
) -> Result:
    by_name = dict(zip(("y", "sample_weight", "sample_ids", "timestamps"), columns, strict=True))
    blocks = blocks_of(estimator.storage._connected(), X, **by_name)
    reader = _Reader(estimator, state, call, classes, if_held)
    return (_fit if call.method == "fit" else _partial_fit)(estimator, reader, blocks)


def blocks_to_remove(estimator: Any, X: Any, y: Any, ids: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Ids go with the blocks if there is one for each row. Otherwise, any one of them will do."""
    named = named_columns(ids)
    columns = {None: ids} if named is None else named
    if ids is not None:
        count = n_rows(X)
        columns = {name: _by_row_or_any(column, count) for name, column in columns.items()}
    ids = columns[None] if named is None else columns
    client = calls.storage_of(estimator)._connected()
    for block, read in blocks_of(client, X, y=y, sample_ids=ids):
        yield block, read["y"], read["sample_ids"]


def _by_row_or_any(ids: Any, count: int) -> Any:
    if isinstance(ids, Set | str | bytes) or not (is_lazy(ids) or np.iterable(ids)):
        return ids
    if is_lazy(ids):
        return ids if n_rows(ids) == count else set(np.asarray(ids.compute()).tolist())
    ids = np.asarray(ids).tolist() if hasattr(ids, "__array__") else list(ids)
    return ids if len(ids) == count else set(ids)


def _fit(estimator: Any, reader: _Reader, blocks: Iterable[Block]) -> Result:
    """Hold all the rows, and then train once."""
    for plan, x in reader.plans(blocks):
        assert plan.new is not None
        model, new = reader.state.model, plan.new
        step = calls.changed(estimator, reader.state.training, plan, x, new.targets.n_codes)
        untrained = False, None, new.id_kind, 0, 0, 0, (), plan.timeline, step.weighting
        reader.state = Fitted(model, new.targets, Training(step.rows, step.statistics, *untrained))
    state, held = reader.state, reader.state.training
    if held is None:
        raise ValueError("X has 0 samples, and at least 1 is required.")
    plan = reader.as_one()
    step = calls.recounted(held.rows, held.weighting, plan, state.targets.n_codes)
    return calls.trained(estimator, state.model, state.targets, held.id_kind, None, plan, step)


def _partial_fit(estimator: Any, reader: _Reader, blocks: Iterable[Block]) -> Result:
    """Run one stage for each block."""
    state, stages = reader.state, Stages(reader.state.training)
    for plan, x in reader.plans(blocks):
        # Retraining renumbers the rows, so it waits for the last block.
        result = calls.run(estimator, reader.state, plan._replace(retrains=False), x)
        reader.state = stages.record(result)
    if not reader.n_rows:
        return Result(state if state.training else None)
    plan = reader.as_one()
    if plan.retrains:
        stages.record(calls.retrain(estimator, reader.state, plan, reader.state.training))
    return stages.as_one(plan.call)._replace(notices=plan.warnings)


class _Reader:
    """Plans each block from ``state``, which its user brings up to date in between."""

    def __init__(
        self, estimator: Any, state: Fitted, call: Call, classes: Any, if_held: str
    ) -> None:
        self.estimator, self.state, self.classes, self.if_held = estimator, state, classes, if_held
        self.n_rows = 0
        self._before, self._total = state.training, Plan(call)
        self._times: list[Array] = []

    def plans(self, blocks: Iterable[Block]) -> Iterator[tuple[Plan, Table]]:
        part = plans.Part(self._before.rows.next_serial if self._before else 0)
        for X, columns in blocks:
            try:
                model, x = calls.checked(self.estimator, self.state.model, X)
                new = Contents.checked(self.state, x.shape[0], classes=self.classes, **columns)
                method = self._total.call.method
                plan = plans.adding(self.estimator, self.state, new, method, self.if_held, part)
            except ValueError as error:
                error.add_note(f"This is about the block that begins at row {self.n_rows} of X.")
                raise
            self._count(plan, new)
            self.state = Fitted(model, self.state.targets, self.state.training)
            yield plan, x if plan.entering is None else x[plan.entering]

    def as_one(self) -> Plan:
        """The counts and warnings of all the blocks. A mistyped time shows only among them all."""
        total, before = self._total, self._before
        spans = plans.spans_of(self.estimator, self.state.time_unit)
        if spans is None or not self._times:
            return total
        earlier, times = None, np.concatenate(self._times)
        if before is not None:
            size = before.rows.size - total.call.n_replaced
            earlier = plans.earlier_rows(before, size, min(total.call.n_expired, size))
        found = plans.suspicions(times, np.ones(1), before, earlier, spans)
        return total._replace(warnings=(*found, *total.warnings))

    def _count(self, plan: Plan, new: Contents) -> None:
        total = self._total
        counts = (mine + its for mine, its in zip(total.call[2:], plan.call[2:], strict=True))
        self._total = plan._replace(
            call=Call(total.call.method, total.call.started, *counts),
            warnings=total.warnings + plan.warnings,
            retrains=total.retrains or plan.retrains,
        )
        self.n_rows += len(new.y)
        if new.times is not None and plan.call.n_added:
            self._times.append(new.times)
