"""The rows held, as a list of shards. A slot is the same as a rank."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NoReturn, TypeVar

import numpy as np

from cfsm_sklearn._rows.base import (
    LABEL_FIELDS,
    NO_SLOTS,
    Fields,
    Result,
    Rows,
    fields_of,
    group_places,
)
from cfsm_sklearn._rows.batch import Batch, stack_batches
from cfsm_sklearn._rows.ids import IdQuery
from cfsm_sklearn._rows.memory import BLOCK_BYTES, MemoryRows, rows_within
from cfsm_sklearn._rows.search import among
from cfsm_sklearn._rows.sharded import shard as parts
from cfsm_sklearn._rows.sharded.cluster import Cluster, Shard
from cfsm_sklearn._rows.sharded.shard import Form, Part
from cfsm_sklearn._typing import Array, Table

Item = TypeVar("Item")
SHARD_BYTES = 32 << 20
#: The most rows that this process fetches at once, in bytes.
TAKE_BYTES = 64 << 20
#: Shards whose rows are mixed for a pass that needs it.
COHORT = 8


@dataclass(eq=False)
class ShardedRows(Rows):
    cluster: Cluster
    shards: tuple[Shard, ...]
    size: int
    next_serial: int
    form: Form
    #: What a row takes, going by the first ones.
    row_bytes: float
    #: Whether rows have left, and the workers have not yet been seen to free them.
    erasing: bool = False

    @classmethod
    def copying(cls, cluster: Cluster, blocks: Iterable[Fields], next_serial: int) -> ShardedRows:
        first = next(blocks := iter(blocks))
        empty = cls(cluster, (), 0, 0, Form.of(first["x"]), _row_bytes(first))
        return empty._extend(itertools.chain([first], blocks), next_serial)

    @classmethod
    def around(cls, cluster: Cluster, shards: Sequence[Shard], next_serial: int) -> ShardedRows:
        """From shards that are on the workers already."""

        def described(part: Part, _: None) -> tuple[Fields, float]:
            return parts.selected(part.fields, NO_SLOTS), _row_bytes(part.fields)

        found = cluster.map(described, [(shard, None) for shard in shards])
        empty, size = parts.joined([one for one, _ in found]), sum(one.size for one in shards)
        form, row_bytes = Form.of(empty["x"]), found[0][1]
        return cls(cluster, tuple(shards), size, next_serial, form, row_bytes)

    @property
    def is_sparse(self) -> bool:
        return self.form.is_sparse

    @property
    def max_take(self) -> int:
        return rows_within(TAKE_BYTES, self.row_bytes)

    def block_rows(self, scratch: int = 0) -> int:
        return rows_within(BLOCK_BYTES, max(self.row_bytes, scratch))

    def add(
        self, x: Table, y: Array, weight: Array, extras: Fields | None
    ) -> tuple[ShardedRows, Batch]:
        self.cluster.check(self.shards)
        new = fields_of(x, y, weight, extras, serial=self.next_serial)
        rows = self._extend([new], self.next_serial + len(y))
        return rows._rewritten({}), Batch(x, y, weight, new["serial"])

    def without(self, slots: Array) -> ShardedRows:
        leaving = {shard: places for shard, _, places in self._locate(slots)}
        return replace(self._rewritten(leaving), size=self.size - len(slots), erasing=True)

    def with_fields(self, work: Callable[[Fields], Fields], names: Sequence[str]) -> ShardedRows:
        return self._remade(self.cluster, partial(parts.edit_shard, work=work, names=names))

    def erase_dropped(self) -> None:
        self.cluster.release_all_but(self.shards, wait=self.erasing)
        self.erasing = False

    def give_way_to(self, rows: Rows | None) -> None:
        if not isinstance(rows, ShardedRows) or rows.cluster is not self.cluster:
            self.cluster.release_all_but((), wait=True)

    def oldest(self, count: int) -> Array:
        return np.arange(count)

    def older_than(self, time: float) -> Array:
        return self._ranks(parts.older_than, time)

    def latest(self, ignoring: Array) -> float:
        ignored = {shard: places for shard, _, places in self._locate(ignoring)}
        jobs = [(shard, ignored.get(shard, NO_SLOTS)) for shard in self.shards]
        return max(self.cluster.map(parts.latest, jobs, "summary"))

    def find_ids(self, field: str, ids: Array, names: Sequence[str] = ()) -> tuple[Array, Fields]:
        ranks = self._find_keys(field, parts.keys_of(ids))
        candidates = self.select(ranks, [field, *names])
        match = among(candidates[field], ids)
        return ranks[match], parts.selected(candidates, match)

    def find_values(
        self,
        x: Table,
        y: Array,
        ids: IdQuery | None,
        taken: Array = NO_SLOTS,
    ) -> tuple[Array, list[int]]:
        ranks = np.setdiff1d(self.find_alike(x, y), taken)
        # The few rows whose keys match are searched as rows in memory are.
        candidates = _local(self.select(ranks, ["x", "y", "serial", *(ids.columns if ids else ())]))
        slots, missing = candidates.find_values(x, y, ids)
        return ranks[slots], missing

    def find_alike(self, x: Table, y: Array) -> Array:
        return self._find_keys("x", parts.keys_of(x, y))

    def select(self, slots: Array | None, names: Sequence[str]) -> Fields:
        if slots is None:
            of = "summary" if set(names) <= set(LABEL_FIELDS) else "rows"
            work = partial(parts.taken, names=(*names, "serial"))
            found = self.cluster.map(work, [(shard, slice(None)) for shard in self.shards], of)
            fields = self.form.widen_fields(parts.joined([part.fields for part in found]))
        else:
            fields = self._fetch(slots, names)
        count = parts.n_rows(fields)
        return {name: fields[name] if name in fields else np.full(count, None) for name in names}

    def slots_of(self, serials: Array) -> Array:
        return self.ranks_of(serials)

    def at(self, slots: Array) -> Batch:
        return Batch(**self._fetch(slots, Batch._fields))

    def take(self, ranks: Array) -> Batch:
        return self.at(ranks)

    def take_each(self, draws: Iterable[Array]) -> Iterator[Batch]:
        for group in _batch(draws, len, self.max_take):
            ranks, places = np.unique(np.concatenate(group), return_inverse=True)
            fetched, ends = self.take(ranks), np.cumsum([len(draw) for draw in group])
            yield from map(fetched.select, np.split(places, ends[:-1]))

    def ranks_of(self, serials: Array) -> Array:
        numbers = np.searchsorted([one.first_serial for one in self.shards], serials, "right") - 1
        groups, ranks = group_places(numbers), self._starts[numbers]
        jobs = [(self.shards[number], serials[where]) for number, where in groups]
        found = self.cluster.map(parts.places_of, jobs, "summary")
        for (_, where), places in zip(groups, found, strict=True):
            ranks[where] += places
        return ranks

    def since(self, serial: int) -> Iterator[Batch]:
        first = self.ranks_of(np.array([serial]))[0] if serial > self.shards[0].first_serial else 0
        step = self.max_take
        return (
            self.take(np.arange(i, min(i + step, self.size))) for i in range(first, self.size, step)
        )

    def fields(self) -> Iterator[Fields]:
        for start, stop in itertools.pairwise(self._starts):
            yield self._fetch(np.arange(start, stop), None)

    def values(self, name: str) -> Table:
        return self.select(None, [name])[name]

    def reduce(
        self,
        work: Callable[[MemoryRows], Result],
        merge: Callable[[Result, Result], Result],
        needs: Literal["labels", "rows", "mixed rows"] = "rows",
    ) -> Result:
        form, count = self.form, len(self.shards)
        count = -(-count // COHORT) if needs == "mixed rows" else count
        names = LABEL_FIELDS if needs == "labels" else Batch._fields

        def on_worker(some: list[Part]) -> Result:
            blocks = [{k: p.fields[k] for k in names if k in p.fields} for p in some]
            return work(
                _local(form.widen_fields(parts.joined(blocks) if blocks[1:] else blocks[0]))
            )

        cohorts = [self.shards[start::count] for start in range(count)]
        return self.cluster.reduce(
            on_worker, merge, cohorts, "summary" if needs == "labels" else "rows"
        )

    def to_plain(self) -> ShardedRows:
        """``save`` picks this out of the pickle, and any other pickler refuses it."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "This estimator's rows are on a Dask cluster, so it cannot be pickled. Save it with "
            "cfsm_sklearn.save, or pickle its without_data() copy."
        )

    def __deepcopy__(self, memo: Any) -> ShardedRows:
        return self._remade(Cluster(self.cluster.client, self.cluster.n_replicas), parts.rewritten)

    def _remade(self, cluster: Cluster, work: Callable[..., Part]) -> ShardedRows:
        """With a new shard in place of each, made by the workers that have it."""
        plans = [(Shard(one.size, one.first_serial), [one], NO_SLOTS) for one in self.shards]
        cluster.rewrite(plans, work)
        return replace(self, cluster=cluster, shards=tuple(shard for shard, _, _ in plans))

    @property
    def _length(self) -> int:
        """Rows in a full shard."""
        return rows_within(SHARD_BYTES, self.row_bytes)

    @cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(shard.size for shard in self.shards)])

    def _extend(self, blocks: Iterable[Fields], next_serial: int) -> ShardedRows:
        shards, form = list(self.shards), self.form
        for fields in parts.recut(blocks, self._length):
            shard = Shard(parts.n_rows(fields), int(fields["serial"][0]))
            # Beside the last one, if the two may yet be merged.
            near = shards[-1] if shards and shards[-1].size + shard.size <= self._length else None
            shards.append(self.cluster.put(shard, Part(fields), near))
            form = Form.of(fields["x"], form)
        size = sum(shard.size for shard in shards)
        return replace(self, shards=tuple(shards), size=size, next_serial=next_serial, form=form)

    def _rewritten(self, leaving: dict[Shard, Array]) -> ShardedRows:
        """Without these rows, and with small neighbours merged.

        A shard takes in a later one of half its size or more, so a row is copied only a few times.
        """
        runs: list[tuple[int, list[Shard]]] = []
        for shard in self.shards:
            size, run = shard.size - len(leaving.get(shard, ())), [shard]
            while runs and runs[-1][0] <= min(2 * size, self._length - size):
                earlier, sources = runs.pop()
                size, run = earlier + size, sources + run
            runs += [(size, run)] if size else []
        shards, plans = [], []
        for size, run in runs:
            if size == run[0].size and not run[1:]:
                shards.append(run[0])
                continue
            starts = np.cumsum([0, *(one.size for one in run)])
            places = [leaving.get(one, NO_SLOTS) + i for one, i in zip(run, starts, strict=False)]
            shards.append(Shard(size, run[0].first_serial))
            plans.append((shards[-1], run, np.concatenate(places)))
        if plans:
            self.cluster.rewrite(plans)
        return replace(self, shards=tuple(shards))

    def _locate(self, ranks: Array) -> list[tuple[Shard, Array, Array]]:
        """Each shard that has some of ``ranks``, their places in ``ranks``, and in it."""
        groups = group_places(np.searchsorted(self._starts, ranks, "right") - 1)
        return [(self.shards[n], where, ranks[where] - self._starts[n]) for n, where in groups]

    def _fetch(self, ranks: Array, names: Sequence[str] | None) -> Fields:
        located = self._locate(ranks) or [(self.shards[0], NO_SLOTS, NO_SLOTS)]
        work = partial(parts.taken, names=None if names is None else (*names, "serial"))
        found = self.cluster.map(work, [(shard, _compact(places)) for shard, _, places in located])
        fields, order = (
            parts.joined([p.fields for p in found]),
            stack_batches([w for _, w, _ in located]),
        )
        in_order = (np.diff(order) > 0).all()
        return self.form.widen_fields(
            fields if in_order else parts.selected(fields, np.argsort(order))
        )

    def _find_keys(self, kind: str, keys: Array) -> Array:
        """The ranks of the rows that have one of these keys."""
        return self._ranks(partial(parts.find_keys, wanted=np.unique(keys)), kind)

    def _ranks(self, find: Callable[[Part, Any], Array], argument: Any) -> Array:
        """Of the places that ``find(summary, argument)`` gives in each shard."""
        found = self.cluster.map(find, [(shard, argument) for shard in self.shards], "summary")
        return stack_batches([places + i for places, i in zip(found, self._starts, strict=False)])


def _row_bytes(fields: Fields) -> float:
    sample = parts.selected({name: fields[name] for name in Batch._fields}, slice(1024))
    return parts.n_bytes(sample) / parts.n_rows(sample)


def _local(fields: Fields) -> MemoryRows:
    return MemoryRows.around({"x": np.empty((parts.n_rows(fields), 0)), **fields}, 0)


def _compact(places: Array) -> Array | slice:
    unbroken = len(places) > 1 and (np.diff(places) == 1).all()
    return slice(int(places[0]), int(places[-1]) + 1) if unbroken else places


def _batch(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    group: list[Item] = []
    total = 0
    for item in items:
        if group and total + size(item) > limit:
            yield group
            group, total = [], 0
        group.append(item)
        total += size(item)
    if group:
        yield group
