"""Training calls on Dask collections, whose rows pass through this process one block at a time.

Which rows a window in time or ``if_held`` lets in depends on all of a call's rows. So such a call
first parks its features on the cluster, and is planned whole. Any other goes block by block.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping, Set
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from cfsm_sklearn._data.blocks import blocks_of, is_lazy, list_named_columns, n_rows
from cfsm_sklearn._rows.base import NO_SLOTS, Fields, fields_of
from cfsm_sklearn._training import calls, plans
from cfsm_sklearn._training.calls import Result, Stages
from cfsm_sklearn._training.contents import Contents
from cfsm_sklearn._training.history import History
from cfsm_sklearn._training.plans import Call, Plan
from cfsm_sklearn._training.state import Fitted, Training
from cfsm_sklearn._typing import Table

Block = tuple[Any, dict[str, Any]]
#: ``y``, ``sample_weight``, ``sample_ids`` and ``timestamps``.
Columns = tuple[Any, Any, Any, Any]
#: Each stage's plan, and the features of the rows that enter.
Steps = Generator[tuple[Plan, Table], None, None]


def compute_together(X: Any, columns: Columns) -> tuple[Any, Columns]:
    """In one computation, lest a step that shuffles give each an order of its own."""
    import dask

    y, weight, ids, times = columns
    named = ids if isinstance(ids, Mapping) else {}
    X, y, weight, ids, times, *parts = dask.compute(X, *columns, *named.values(), traverse=False)
    return X, (y, weight, dict(zip(named, parts, strict=True)) or ids, times)


def add(
    estimator: Any, state: Fitted, call: Call, X: Any, columns: Columns, classes: Any, if_held: str
) -> Result | None:
    by_name = dict(zip(("y", "sample_weight", "sample_ids", "timestamps"), columns, strict=True))
    blocks = blocks_of(estimator.storage._connect(), X, **by_name)
    reader = _Reader(estimator, state, call, classes)
    is_plain = if_held == "add" and by_name["timestamps"] is None
    with closing(reader.each(blocks) if is_plain else reader.whole(blocks, if_held)) as steps:
        return (_fit if call.method == "fit" else _partial_fit)(estimator, reader, steps)


def blocks_to_remove(estimator: Any, X: Any, y: Any, ids: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Lists of ids go with the rows of the blocks. A set, or a single id, goes with every block."""
    named = list_named_columns(ids)
    columns = {None: ids} if named is None else named
    columns = {name: _set_of_single(column) for name, column in columns.items()}
    ids = columns[None] if named is None else columns
    client = calls.storage_of(estimator)._connect()
    for block, read in blocks_of(client, X, y=y, sample_ids=ids):
        yield block, read["y"], read["sample_ids"]


def _set_of_single(ids: Any) -> Any:
    if is_lazy(ids):
        return set(np.asarray(ids.compute()).tolist()) if n_rows(ids) == 1 else ids
    if isinstance(ids, Set | str | bytes) or not np.iterable(ids):
        return ids
    ids = np.asarray(ids).tolist() if hasattr(ids, "__array__") else list(ids)
    return set(ids) if len(ids) == 1 else ids


def _fit(estimator: Any, reader: _Reader, steps: Steps) -> Result:
    """Hold all the rows, and then train once."""
    for plan, x in steps:
        assert plan.new is not None
        model, new = reader.state.model, plan.new
        step = calls.change_rows(estimator, reader.state.training, plan, x, new.targets.n_codes)
        untrained = False, None, new.id_kind, 0, 0, 0, History(), plan.timeline, step.weighting
        reader.state = Fitted(model, new.targets, Training(step.rows, step.statistics, *untrained))
    state, held = reader.state, reader.state.training
    if held is None:
        raise ValueError("X has 0 samples, and at least 1 is required.")
    plan = reader.total
    step = calls.recount(held.rows, held.weighting, plan, state.targets.n_codes)
    return calls.train(estimator, state.model, state.targets, held.id_kind, None, plan, step)


def _partial_fit(estimator: Any, reader: _Reader, steps: Steps) -> Result | None:
    """Run one stage for each block. Give None if there is no block."""
    state, stages = reader.state, Stages(reader.state.training)
    for plan, x in steps:
        # Retraining renumbers the rows, so it waits for the last block.
        result = calls.run(estimator, reader.state, plan._replace(retrains=False), x)
        reader.state = stages.record(result)
    if reader.state is state:
        return None
    plan = reader.total
    if plan.retrains:
        stages.record(calls.retrain(estimator, reader.state, plan, reader.state.training))
    return stages.as_one(plan.call)._replace(notices=plan.warnings)


class _Reader:
    """Plans the stages of one call. Its user brings ``state`` up to date after each."""

    def __init__(self, estimator: Any, state: Fitted, call: Call, classes: Any) -> None:
        self.estimator, self.state, self.classes = estimator, state, classes
        #: The counts and warnings of the whole call.
        self.total = Plan(call)
        self._n_read = 0

    def each(self, blocks: Iterable[Block]) -> Steps:
        for block in blocks:
            x, new = self._check_block(block, self.state)
            plan, total = plans.plan_addition(self.estimator, self.state, new), self.total
            call = total.call._replace(
                n_added=self._n_read, n_expired=total.call.n_expired + plan.call.n_expired
            )
            self.total = Plan(call, warnings=total.warnings + plan.warnings)
            yield plan, x if plan.entering is None else x[plan.entering]

    def whole(self, blocks: Iterable[Block], if_held: str) -> Steps:
        parts: list[Contents] = []

        def park(block: Block) -> Fields:
            x, new = self._check_block(block, parts[-1] if parts else self.state)
            parts.append(new)
            return fields_of(x, new.y, new.weight, None, self._n_read - len(new.y))

        fields = map(park, blocks)
        if (first := next(fields, None)) is None:
            return
        features = self.estimator.storage._hold(chain([first], fields), 0)
        try:
            method, started, *_ = self.total.call
            new, parts = Contents.joined(parts), []
            plan = plans.plan_addition(self.estimator, self.state, new, method, if_held, started)
            assert plan.new is not None
            self.total, new = plan, plan.new
            entering = np.arange(features.size) if plan.entering is None else plan.entering
            for start in range(0, max(len(entering), 1), features.max_take):
                some = slice(start, start + features.max_take)
                x = features.select(entering[some], ["x"])["x"]
                yield plan._replace(new=new.select(some)), x
                plan = plan._replace(leaving=NO_SLOTS, withdrawn=NO_SLOTS)
        finally:
            features.give_way_to(None)

    def _check_block(self, block: Block, known: Fitted | Contents) -> tuple[Table, Contents]:
        try:
            model, x = calls.check_features(self.estimator, self.state.model, block[0])
            new = Contents.checked(known, x.shape[0], classes=self.classes, **block[1])
        except ValueError as error:
            error.add_note(f"This is about the block that begins at row {self._n_read} of X.")
            raise
        self.state = replace(self.state, model=model)
        self._n_read += len(new.y)
        return x, new
