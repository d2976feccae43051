"""Keep shards alive on the workers, and run functions where they are.

Each replica has a Dask key of its own, since Dask's memory manager drops spare copies of one key.
Every task is pinned to a worker, so rows stay where they were put. Every replica descends from
scattered data, which Dask forgets once it is released, so the scheduler has no recipe from which a
removed row could be computed again.
"""

from __future__ import annotations

import asyncio
import copy
import functools
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distributed.comm import get_address_host

from cfsm_sklearn._rows.base import Result
from cfsm_sklearn._rows.sharded.shard import Part, rewritten, summary, taken
from cfsm_sklearn._rows.sharded.workers import RELOAD, UNDONE, Workers
from cfsm_sklearn._typing import Array

#: Results that one task merges.
FAN_IN = 16
#: A look at a summary costs far less than a task does.
SUMMARIES_A_TASK = 16


class Replica(NamedTuple):
    worker: str
    rows: Any
    summary: Any


@dataclass(eq=False)
class Shard:
    """Rows that are neighbours in order of arrival. Only where they are kept ever changes."""

    size: int
    #: None of its serial numbers is lower, and all of the shard before it are.
    first_serial: int
    #: A hash of its contents, once a save has needed it.
    digest: str = ""
    replicas: list[Replica] = field(default_factory=list)


class Cluster:
    """One store's shards on one client. Dask frees a shard once nothing refers to it."""

    def __init__(self, client: Any, n_replicas: int) -> None:
        self.client, self.n_replicas = client, n_replicas
        self._made: weakref.WeakSet[Shard] = weakref.WeakSet()
        self._workers = Workers(client)

    def put(self, shard: Shard, part: Part, near: Shard | None = None) -> Shard:
        async def attempt() -> None:
            places = [one.worker for one in near.replicas] if near else self._places([])
            rows = await asyncio.gather(
                *(self._workers.scatter(part, [worker]) for worker in places)
            )
            await self._adopt([(shard, *pair) for pair in zip(places, rows, strict=True)])

        self._retry([near] if near else [], attempt)
        return shard

    def load(self, sources: Mapping[Shard, Any], read: Callable[[Any], Part]) -> None:
        """Have the workers ``read`` each shard from its source."""

        async def attempt() -> None:
            load, places = self._load(), []
            for shard in sources:
                for worker in self._places([], load):
                    load[worker] += shard.size
                    places.append((shard, worker))
            inputs = [(worker, sources[shard]) for shard, worker in places]
            rows = await self._workers.map(read, inputs, scatter=True)
            await self._adopt([(*place, one) for place, one in zip(places, rows, strict=True)])

        self._retry([], attempt)

    def rewrite(
        self,
        plans: Sequence[tuple[Shard, Sequence[Shard], Array]],
        work: Callable[[Sequence[Part], Array], Part] = rewritten,
    ) -> None:
        """Make each shard from some others, without the rows at the given places among them."""

        async def attempt() -> None:
            made = []
            for shard, sources, leaving in plans:
                for worker, *_ in sources[0].replicas:
                    parts = [_nearest(source, worker).rows for source in sources]
                    made.append((shard, worker, self._workers.submit(worker, work, parts, leaving)))
            await self._adopt(made)

        self._retry([source for _, sources, _ in plans for source in sources], attempt)

    def map(
        self, work: Callable[..., Result], jobs: Sequence[tuple[Shard, Any]], of: str = "rows"
    ) -> list[Result]:
        """``work(part, argument)`` for each job, on the shard's "rows" or its "summary"."""

        def several(some: list[tuple[int, Part, Any]]) -> list[tuple[int, Result]]:
            return [(number, work(part, argument)) for number, part, argument in some]

        async def attempt() -> list[Result]:
            by_worker = defaultdict(list)
            for number, replica in enumerate(self._balance(shard for shard, _ in jobs)):
                by_worker[replica.worker].append((number, getattr(replica, of), jobs[number][1]))
            step = SUMMARIES_A_TASK if of == "summary" else 1
            inputs = [
                (worker, own[i : i + step])
                for worker, own in by_worker.items()
                for i in range(0, len(own), step)
            ]
            found = await self._workers.gather(await self._workers.map(several, inputs))
            by_number = dict(itertools.chain(*found))
            return [by_number[number] for number in range(len(jobs))]

        return self._retry([shard for shard, _ in jobs], attempt)

    def reduce(
        self,
        work: Callable[[list[Part]], Result],
        merge: Callable[[Result, Result], Result],
        cohorts: Sequence[Sequence[Shard]],
        of: str = "rows",
    ) -> Result:
        """The rows of a cohort of several shards are dealt out afresh before the ``work``."""

        async def attempt() -> list[Result]:
            replicas, inputs = iter(self._balance(one for some in cohorts for one in some)), []
            for cohort in cohorts:
                inputs += self._dealt(cohort, [next(replicas) for _ in cohort], of)
            results = await self._workers.map(work, inputs)
            while len(results) > FAN_IN:
                groups = [results[i : i + FAN_IN] for i in range(0, len(results), FAN_IN)]
                results = self.client.map(_merge_results, groups, merge=merge, pure=False)
            return await self._workers.gather(results)

        return functools.reduce(merge, self._retry([s for some in cohorts for s in some], attempt))

    def everywhere(self, check: Callable[[], bool]) -> bool:
        return self._retry([], lambda: self._workers.all_pass(check))

    def check(self, shards: Sequence[Shard]) -> None:
        """Replace any replica that is lost, and raise if a shard has none left."""
        self._retry(shards, lambda: asyncio.sleep(0))

    def release_all_but(self, shards: Collection[Shard], wait: bool) -> None:
        keys, holders = [], set()
        for shard in set(self._made).difference(shards):
            for replica in shard.replicas:
                holders.add(replica.worker)
                for future in replica[1:]:
                    keys.append(future.key)
                    future.release()
            self._made.discard(shard)
        if keys and wait:
            self._workers.wait_until_freed(keys, holders)

    def _retry(self, shards: Sequence[Shard], attempt: Callable[[], Awaitable[Result]]) -> Result:
        async def on_sound_shards() -> Result:
            await self._repair(shards)
            return await attempt()

        return self._workers.run(on_sound_shards, wait_for_one=not shards)

    async def _repair(self, shards: Sequence[Shard]) -> None:
        alive = set(self._workers.addresses)
        wanted = min(self.n_replicas, len(alive))
        futures = [one for shard in shards for replica in shard.replicas for one in replica[1:]]
        finished = [future for future in futures if future.status == "finished"]
        holders = await self.client.who_has(finished) if finished else {}

        def holders_of(future: Any) -> set[str]:
            return alive.intersection(holders.get(future.key, ()))

        n_lost, made, load, kept = 0, [], None, {}
        for shard in dict.fromkeys(shards):
            sound = [
                replica
                for replica in shard.replicas
                if all(replica.worker in holders_of(future) for future in replica[1:])
            ]
            if len(sound) == len(shard.replicas) >= max(wanted, 1):
                continue
            # A rebalance moves rows, and so does a worker that retires. Both replicas of a shard
            # may land on one worker, so a replica that has moved is only a source for new ones.
            sources = [(one.worker, one.rows) for one in sound] or [
                (worker, one.rows) for one in shard.replicas for worker in holders_of(one.rows)
            ]
            if not sources:
                n_lost += shard.size
                continue
            load, kept[shard] = load or self._load(), sound
            # Through a copy, lest the memory manager keep the source on its new worker alone.
            passing = self._workers.submit(sources[0][0], copy.copy, sources[0][1])
            for worker in self._places([one.worker for one in sound], load):
                load[worker] += shard.size
                made.append((shard, worker, self._workers.submit(worker, copy.copy, passing)))
        if n_lost:
            raise RuntimeError(
                f"At least {n_lost:,} rows were lost with the Dask workers that had them. "
                f"{UNDONE} {RELOAD}"
            )
        for shard, replica in await self._summarised(made):
            kept[shard].append(replica)
        for shard, replicas in kept.items():
            shard.replicas = replicas

    async def _adopt(self, made: Sequence[tuple[Shard, str, Any]]) -> None:
        """Take on new shards, given each one's rows on each of its workers."""
        for shard, replica in await self._summarised(made):
            shard.replicas.append(replica)
            self._made.add(shard)

    async def _summarised(
        self, made: Sequence[tuple[Shard, str, Any]]
    ) -> list[tuple[Shard, Replica]]:
        summaries = await self._workers.map(summary, [one[1:] for one in made])
        await self._workers.finish(summaries)
        return [
            (one[0], Replica(*one[1:], found)) for one, found in zip(made, summaries, strict=True)
        ]

    def _load(self) -> Counter[str]:
        load: Counter[str] = Counter()
        for shard in list(self._made):
            load.update({replica.worker: shard.size for replica in shard.replicas})
        return load

    def _places(self, taken: list[str], load: Counter[str] | None = None) -> list[str]:
        """Workers for a shard's other replicas: running, on other machines, and the emptiest."""
        load, places = self._load() if load is None else load, list(taken)
        while len(places) < min(self.n_replicas, len(self._workers.addresses)):
            hosts = set(map(get_address_host, places))
            free = (worker for worker in self._workers.addresses if worker not in places)
            ranked = (
                (one in self._workers.paused, get_address_host(one) in hosts, load[one], one)
                for one in free
            )
            places.append(min(ranked)[-1])
        return places[len(taken) :]

    def _balance(self, shards: Iterable[Shard]) -> list[Replica]:
        """One replica of each shard, so that the running workers have about as many rows each."""
        load: Counter[str] = Counter()
        chosen, paused = [], self._workers.paused
        for shard in shards:
            best = min(shard.replicas, key=lambda one: (one.worker in paused, load[one.worker]))
            chosen.append(best)
            load[best.worker] += shard.size
        return chosen

    def _dealt(self, cohort: Sequence[Shard], replicas: list[Replica], of: str) -> list[Any]:
        parts, largest = [getattr(one, of) for one in replicas], max(one.size for one in cohort)
        count = min(-(-sum(one.size for one in cohort) // largest), largest)
        if count == 1:
            return [(replicas[0].worker, parts)]
        hands = (slice(start, None, count) for start in range(count))
        return [
            (
                holder.worker,
                [self._workers.submit(one.worker, taken, one.rows, hand) for one in replicas],
            )
            for holder, hand in zip(replicas, hands, strict=False)
        ]


def _merge_results(results: list[Result], merge: Callable[[Result, Result], Result]) -> Result:
    return functools.reduce(merge, results[1:], copy.deepcopy(results[0]))


def _nearest(shard: Shard, worker: str) -> Replica:
    return min(shard.replicas, key=lambda replica: replica.worker != worker)
