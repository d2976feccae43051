"""Tasks: validated, split into support and query rows, or drawn from a table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._data.inputs import check_length
from cfsm_sklearn._data.targets import Labels, Targets, Values
from cfsm_sklearn._rows.batch import table_from_plain, table_to_plain
from cfsm_sklearn._typing import Array, Table

#: A drawn task's support and query rows, for each class. A regression task has twice as many.
SHOTS, QUERIES = 5, 15
#: A drawn task has all of a table's classes if there are up to this many, and otherwise ``WAYS``.
MAX_WAYS, WAYS = 20, 5
#: About how many rows of a table with no task ids ``predict`` is adapted to.
MAX_FINAL_ROWS = 1000
#: About the most rows of one task that a round takes, when the head is adapted.
MAX_ROUND_ROWS = 500


class Examples(NamedTuple):
    x: Table
    #: Class codes, or a line of values for each row.
    y: Array

    def select(self, rows: Array) -> Examples:
        return Examples(self.x[rows], self.y[rows])

    def to_plain(self) -> list[Any]:
        return [table_to_plain(self.x), self.y]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> Examples:
        return cls(table_from_plain(plain[0]), plain[1])


class Task(NamedTuple):
    support: Examples
    query: Examples
    #: Its codes count from 0 in the order of its labels.
    targets: Targets


def check_one_label(targets: Targets) -> None:
    if not isinstance(targets, Labels | Values):
        raise ValueError(
            "y should be a 1d array: a meta-learner, and an estimator that it has adapted, take "
            "one label a row. Use one meta-learner for each column of a multi-label y."
        )


def make_task(support: Examples, query: Examples, targets: Targets, declared: Array | None) -> Task:
    """In the labels that it has, or all that are ``declared`` if those include them."""
    if not isinstance(targets, Labels):
        return Task(support, query, targets)
    names = [targets.decode(part.y) for part in (support, query)]
    classes = np.unique(np.concatenate(names))
    covered = declared is not None and set(classes.tolist()) <= set(declared.tolist())
    own, _ = Labels().learn([], declared if covered else classes)
    if not covered:  # so that in an adapted estimator, a label leaves with its last row
        own = Labels(own.by_code, (), own.dtype)
    return Task(
        Examples(support.x, own.encode(names[0])), Examples(query.x, own.encode(names[1])), own
    )


def split(rows: Examples, rng: np.random.Generator) -> tuple[Examples, Examples]:
    """Half of each class for the query. Where no row can be spared, the support is the query."""
    shuffled = [rng.permutation(members) for members in _by_class(rows.y)]
    query = np.concatenate([members[: len(members) // 2] for members in shuffled])
    support = np.concatenate([members[len(members) // 2 :] for members in shuffled])
    return rows.select(support), rows.select(query if len(query) else support)


def split_at_random(
    rows: Examples, rng: np.random.Generator, by_class: bool
) -> tuple[Examples, Examples]:
    """Give the support from one row to half of them, so that the head suits tasks of any size."""
    size = min(len(rows.y), MAX_ROUND_ROWS)
    parts = _by_class(rows.y) if by_class else [np.arange(len(rows.y))]
    fewest = min(len(parts), size / 2)
    share = np.exp(rng.uniform(np.log(fewest), np.log(size / 2))) / size
    pairs = []
    for members in parts:
        some = rng.permutation(members)[: max(len(members) * size // len(rows.y), 2)]
        pairs.append(np.split(some, [max(round(share * len(some)), 1)]))
    support, query = map(np.concatenate, zip(*pairs, strict=True))
    if not len(query):  # scoring the support itself would teach the head to trust any one row
        support, query = query, support
    return rows.select(support), rows.select(query)


def draw_tasks(
    rows: Examples, count: int, rng: np.random.Generator
) -> Iterator[tuple[Array, Array]]:
    """The support and query rows of ``count`` few-shot tasks."""
    classes, scale = _by_class(rows.y), rows.y.ndim
    for _ in range(count):
        chosen = range(len(classes))
        if len(classes) > MAX_WAYS:
            chosen = rng.choice(len(classes), WAYS, replace=False).tolist()
        parts = []
        for members in (classes[number] for number in chosen):
            some = rng.choice(members, min(len(members), scale * (SHOTS + QUERIES)), replace=False)
            parts.append(np.split(some, [min(scale * SHOTS, (len(some) + 1) // 2)]))
        support, query = map(np.concatenate, zip(*parts, strict=True))
        yield support, query if len(query) else support


def draw_sample(rows: Examples, rng: np.random.Generator) -> Examples:
    """A bounded share of each class."""
    share = min(MAX_FINAL_ROWS / len(rows.y), 1)
    kept = [rng.permutation(one)[: max(int(share * len(one)), 1)] for one in _by_class(rows.y)]
    return rows.select(np.sort(np.concatenate(kept)))


def group_rows(tasks: Any, n_rows: int) -> list[Array]:
    """The rows of each task id, in order of first appearance."""
    if isinstance(tasks, str) or not np.iterable(tasks) or len(getattr(tasks, "shape", ())) > 1:
        raise ValueError("tasks must have one id a row. For an id of several columns, use tuples.")
    ids = np.fromiter(tasks.tolist() if hasattr(tasks, "tolist") else tasks, object)
    check_length(ids, n_rows, "tasks")
    rows: dict[Any, list[int]] = {}
    for row, task in enumerate(ids):
        same = task == task  # False for NaN, and neither True nor False for pandas' NA
        if task is None or isinstance(task, list) or not (same is True or same is np.True_):
            raise ValueError(f"tasks has no id for row {row}: {task!r}.")
        rows.setdefault(task, []).append(row)
    return [np.array(members) for members in rows.values()]


def _by_class(y: Array) -> list[Array]:
    if y.ndim == 2:
        return [np.arange(len(y))]
    order = np.argsort(y, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(y[order])) + 1)
