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
import pickle
import uuid
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import distributed
from distributed.comm import get_address_host

from cfsm_sklearn._rows.base import Result
from cfsm_sklearn._rows.sharded.shard import Part, rewritten, summary, taken
from cfsm_sklearn._typing import Array

ATTEMPTS = 5
#: Seconds between looks at which workers are left, and the most to wait for one to be ready.
POLL, PATIENCE = 0.5, 120
#: A function up to this many bytes travels with each task, which saves a round trip.
INLINE_BYTES = 1 << 15
#: Results that one task merges.
FAN_IN = 16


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
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    replicas: list[Replica] = field(default_factory=list)


class _WorkerLeft(Exception):
    pass


class Cluster:
    """One store's shards on one client. Dask frees a shard once nothing refers to it."""

    def __init__(self, client: Any, n_replicas: int) -> None:
        self.client, self.n_replicas = client, n_replicas
        self._made: weakref.WeakSet[Shard] = weakref.WeakSet()
        self._workers: list[str] = []

    def put(self, shard: Shard, part: Part, near: Shard | None = None) -> Shard:
        async def attempt() -> None:
            places = [one.worker for one in near.replicas] if near else self._places([])
            rows = await asyncio.gather(*(self._scatter(part, [worker]) for worker in places))
            await self._adopt([(shard, *pair) for pair in zip(places, rows, strict=True)])

        self._retry([near] if near else [], attempt)
        return shard

    def load(self, shards: Sequence[Shard], read: Callable[[str], Part]) -> None:
        """Have the workers ``read`` each shard by its name."""

        async def attempt() -> None:
            job, load, made = await self._job(read, inline=False), self._load(), []
            for shard in shards:
                for worker in self._places([], load):
                    load[worker] += shard.size
                    made.append((shard, worker, self._submit(worker, _call, job, shard.name)))
            await self._adopt(made)

        self._retry([], attempt)

    def rewrite(self, plans: Sequence[tuple[Shard, Sequence[Shard], Array]]) -> None:
        """Make each shard from some others, without the rows at the given places among them."""

        async def attempt() -> None:
            made = []
            for shard, sources, leaving in plans:
                for worker, *_ in sources[0].replicas:
                    parts = [_nearest(source, worker).rows for source in sources]
                    made.append((shard, worker, self._submit(worker, rewritten, parts, leaving)))
            await self._adopt(made)

        self._retry([source for _, sources, _ in plans for source in sources], attempt)

    def map(
        self, work: Callable[..., Result], jobs: Sequence[tuple[Shard, Any]], of: str = "rows"
    ) -> list[Result]:
        """``work(part, argument)`` for each job, on the shard's "rows" or its "summary"."""

        async def attempt() -> list[Result]:
            replicas = _balanced(shard for shard, _ in jobs)
            inputs = [
                (r.worker, getattr(r, of), job[1]) for r, job in zip(replicas, jobs, strict=True)
            ]
            return await self.client.gather(self._map(await self._job(work), inputs))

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
            replicas, inputs = iter(_balanced(one for some in cohorts for one in some)), []
            for cohort in cohorts:
                inputs += self._dealt(cohort, [next(replicas) for _ in cohort], of)
            results = self._map(await self._job(work), inputs)
            while len(results) > FAN_IN:
                groups = [results[i : i + FAN_IN] for i in range(0, len(results), FAN_IN)]
                results = self.client.map(_merged, groups, merge=merge, pure=False)
            return await self.client.gather(results)

        return functools.reduce(merge, self._retry([s for some in cohorts for s in some], attempt))

    def everywhere(self, check: Callable[[], bool]) -> bool:
        return all(self._retry([], lambda: self.client.run(check)).values())

    def check(self, shards: Sequence[Shard]) -> None:
        """Replace any replica that is lost, and raise if a shard has none left."""
        self._retry(shards, lambda: asyncio.sleep(0))

    def release_all_but(self, shards: Collection[Shard], wait: bool) -> None:
        keys = []
        for shard in set(self._made).difference(shards):
            for replica in shard.replicas:
                for future in replica[1:]:
                    keys.append(future.key)
                    future.release()
            self._made.discard(shard)
        # The call has been committed by now, so trouble with the cluster is left for the next.
        if keys and wait and self.client.status == "running":
            with suppress(OSError):
                self.client.run(_until_freed, keys, on_error="ignore")

    def _retry(self, shards: Sequence[Shard], attempt: Callable[[], Awaitable[Result]]) -> Result:
        async def watched() -> Result:
            for _ in range(ATTEMPTS):
                await self._find_workers(wait=not shards)
                with suppress(_WorkerLeft, CancelledError):
                    await self._unless_one_leaves(self._repair(shards))
                    return await self._unless_one_leaves(attempt())
                await asyncio.sleep(POLL)
            raise RuntimeError(f"Dask workers were lost in each of {ATTEMPTS} attempts. {_UNDONE}")

        if self.client.status != "running":
            raise RuntimeError(f"The Dask client is {self.client.status}. {_UNDONE} {_RELOAD}")
        with _off_the_task_pool():
            return self.client.sync(watched)

    async def _find_workers(self, wait: bool) -> None:
        self._workers = sorted(await self.client.nthreads())
        if wait and not self._workers:
            await self.client.wait_for_workers(1, timeout=PATIENCE)
            await self._find_workers(wait)

    async def _unless_one_leaves(self, work: Awaitable[Result]) -> Result:
        """A task that is pinned to a worker that has left would wait for ever."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=POLL))[0]:
                if not set(await self.client.nthreads()).issuperset(self._workers):
                    raise _WorkerLeft
            if task.cancelled():
                raise _WorkerLeft
            return task.result()
        finally:
            task.cancel()

    async def _repair(self, shards: Sequence[Shard]) -> None:
        alive, wanted = set(self._workers), min(self.n_replicas, len(self._workers))
        doubtful = {
            replica.rows.key: replica.rows
            for shard in shards
            for replica in shard.replicas
            if replica.worker not in alive or replica.rows.status != "finished"
        }
        moved = [future for future in doubtful.values() if future.status == "finished"]
        found = await self.client.who_has(moved) if moved else {}
        n_lost, made, load = 0, [], None
        for shard in dict.fromkeys(shards):
            sound = [one for one in shard.replicas if one.rows.key not in doubtful]
            # A worker that retires hands its rows to another.
            sources = sound or [
                one._replace(worker=worker)
                for one in shard.replicas
                for worker in alive.intersection(found.get(one.rows.key, ()))
            ]
            n_lost += 0 if sources else shard.size
            if not sources or len(sound) == len(shard.replicas) >= wanted:
                continue
            load = load or self._load()
            # Through a copy, lest the memory manager keep the source on its new worker alone.
            passing = self._submit(sources[0].worker, copy.copy, sources[0].rows)
            for worker in self._places([one.worker for one in sound], load):
                load[worker] += shard.size
                made.append((shard, worker, self._submit(worker, copy.copy, passing)))
            shard.replicas = sound or sources[:1]
        if n_lost:
            raise RuntimeError(
                f"At least {n_lost:,} rows were lost with the Dask workers that had them. "
                f"{_UNDONE} {_RELOAD}"
            )
        await self._adopt(made, keep=lambda replica: replica.rows.key not in doubtful)

    async def _adopt(
        self,
        made: Sequence[tuple[Shard, str, Any]],
        keep: Callable[[Replica], bool] = lambda _: False,
    ) -> None:
        """Give each shard its new replicas, once all of them are there."""
        if not made:
            return
        summaries = self._map(pickle.dumps(summary), [(worker, rows) for _, worker, rows in made])
        for one in summaries:
            await one.exception()  # waits for it, and leaves it where it is
        await self.client.gather([one for one in summaries if one.status != "finished"])
        for shard, _, _ in made:
            shard.replicas = list(filter(keep, shard.replicas))
        for (shard, worker, rows), summarised in zip(made, summaries, strict=True):
            shard.replicas.append(Replica(worker, rows, summarised))
            self._made.add(shard)

    def _load(self) -> Counter[str]:
        load: Counter[str] = Counter()
        for shard in list(self._made):
            load.update({replica.worker: shard.size for replica in shard.replicas})
        return load

    def _places(self, taken: list[str], load: Counter[str] | None = None) -> list[str]:
        """Workers for a shard's other replicas: on other machines, and then the emptiest."""
        load, places = self._load() if load is None else load, list(taken)
        while len(places) < min(self.n_replicas, len(self._workers)):
            hosts = set(map(get_address_host, places))
            free = (worker for worker in self._workers if worker not in places)
            places.append(min(free, key=lambda one: (get_address_host(one) in hosts, load[one])))
        return places[len(taken) :]

    def _dealt(self, cohort: Sequence[Shard], replicas: list[Replica], of: str) -> list[Any]:
        parts, largest = [getattr(one, of) for one in replicas], max(one.size for one in cohort)
        count = min(-(-sum(one.size for one in cohort) // largest), largest)
        if count == 1:
            return [(replicas[0].worker, parts)]
        hands = (slice(start, None, count) for start in range(count))
        return [
            (holder.worker, [self._submit(one.worker, taken, one.rows, hand) for one in replicas])
            for holder, hand in zip(replicas, hands, strict=False)
        ]

    async def _scatter(self, value: Any, workers: list[str]) -> Any:
        options = {"broadcast": len(workers) > 1, "hash": False, "timeout": PATIENCE}
        try:
            return (await self.client.scatter([value], workers, **options))[0]
        except (OSError, KeyError) as error:
            raise _WorkerLeft from error

    async def _job(self, work: Callable[..., Any], inline: bool = True) -> Any:
        """As bytes, so that each task has a copy of its own."""
        job = cloudpickle.dumps(work)
        return (
            job if inline and len(job) <= INLINE_BYTES else await self._scatter(job, self._workers)
        )

    def _submit(self, worker: str, work: Callable[..., Any], *arguments: Any) -> Any:
        return self.client.submit(work, *arguments, workers=[worker], pure=False)

    def _map(self, job: Any, inputs: Sequence[tuple[Any, ...]]) -> list[Any]:
        """One task for each worker and arguments, sent in one message a worker."""
        futures: dict[int, Any] = {}
        for worker in {one[0] for one in inputs}:
            numbers = [number for number, one in enumerate(inputs) if one[0] == worker]
            columns = map(
                list, zip(*((job, *inputs[number][1:]) for number in numbers), strict=True)
            )
            found = self.client.map(_call, *columns, workers=[worker], pure=False)
            futures |= dict(zip(numbers, found, strict=True))
        return [futures[number] for number in range(len(inputs))]


_UNDONE = "The model is unchanged, and still predicts."
_RELOAD = "To go on training, call load_sharded on a saved copy, or fit."


def _call(job: bytes, *arguments: Any) -> Any:
    return pickle.loads(job)(*arguments)


def _merged(results: list[Result], merge: Callable[[Result, Result], Result]) -> Result:
    return functools.reduce(merge, results[1:], copy.deepcopy(results[0]))


async def _until_freed(keys: list[str], dask_worker: Any) -> None:
    for _ in range(2000):
        if not any(key in dask_worker.data for key in keys):
            return
        await asyncio.sleep(0.005)


def _nearest(shard: Shard, worker: str) -> Replica:
    return min(shard.replicas, key=lambda replica: replica.worker != worker)


def _balanced(shards: Iterable[Shard]) -> list[Replica]:
    """One replica of each shard, so that the workers have about as many rows each."""
    load: Counter[str] = Counter()
    chosen = []
    for shard in shards:
        chosen.append(min(shard.replicas, key=lambda replica: load[replica.worker]))
        load[chosen[-1].worker] += shard.size
    return chosen


def _off_the_task_pool() -> AbstractContextManager[Any]:
    """A fit that is itself a task, as in a search, must not hold the thread that it waits for."""
    in_task = hasattr(distributed.worker.thread_state, "key")
    return distributed.worker_client() if in_task else nullcontext()
