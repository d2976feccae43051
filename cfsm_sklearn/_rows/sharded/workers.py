"""Run tasks on chosen Dask workers, and start again if one of them leaves meanwhile."""

from __future__ import annotations

import asyncio
import copy
import pickle
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from typing import Any

import cloudpickle
import distributed

from cfsm_sklearn._rows.base import Result

ATTEMPTS = 5
#: Seconds between looks at which workers are left, and the most to wait for a first one.
POLL, PATIENCE = 0.5, 120
#: The most seconds to wait for a worker that Dask has paused.
PAUSE_PATIENCE = 600
#: A function up to this many bytes travels with each task, which saves a round trip.
INLINE_BYTES = 1 << 15
UNDONE = "The model is unchanged, and still predicts."
RELOAD = "To go on training, load a saved copy, or fit."


class _WorkerLeft(Exception):
    pass


class Workers:
    """Apart from ``run`` and ``wait_until_freed``, its methods are for use within an attempt."""

    def __init__(self, client: Any) -> None:
        self.client = client
        #: As of the start of the attempt.
        self.addresses: list[str] = []
        #: Those that still have their rows but take no work, as when they are short of memory.
        self.paused: set[str] = set()
        self._needed: set[str] = set()

    def run(self, attempt: Callable[[], Awaitable[Result]], wait_for_one: bool) -> Result:
        async def retried() -> Result:
            for _ in range(ATTEMPTS):
                alive, self.paused = await self._look()
                self.addresses, self._needed = sorted(alive), set()
                if wait_for_one and not self.addresses:
                    await self.client.wait_for_workers(1, timeout=PATIENCE)
                    continue
                with suppress(_WorkerLeft, CancelledError):
                    return await self._unless_one_leaves(attempt())
                await asyncio.sleep(POLL)
            raise RuntimeError(f"Dask workers were lost in each of {ATTEMPTS} attempts. {UNDONE}")

        # A fit that is itself a task, as in a search, must not hold the thread that it waits for.
        in_task = hasattr(distributed.worker.thread_state, "key")
        try:
            if self.client.status == "running":
                with distributed.worker_client() if in_task else nullcontext():
                    return self.client.sync(retried)
        except Exception:
            if self.client.status == "running":
                raise
        raise RuntimeError(f"The Dask client is {self.client.status}. {UNDONE} {RELOAD}")

    def wait_until_freed(self, keys: list[str], holders: set[str]) -> None:
        # The call has been committed by now, so trouble with the cluster is left for the next.
        if self.client.status == "running":
            with suppress(OSError):
                alive = list(holders.intersection(self.client.nthreads()))
                self.client.run(_until_freed, keys, workers=alive, on_error="ignore")

    async def all_pass(self, check: Callable[[], bool]) -> bool:
        try:
            return all((await self.client.run(check)).values())
        except OSError as error:
            raise _WorkerLeft from error

    async def scatter(self, value: Any, workers: list[str]) -> Any:
        self._needed.update(workers)
        options = {"broadcast": len(workers) > 1, "hash": False, "timeout": POLL}
        while True:
            try:
                return (await self.client.scatter([value], workers, **options))[0]
            except (OSError, KeyError) as error:
                alive, paused = await self._look()
                if not (isinstance(error, TimeoutError) and alive.issuperset(workers)):
                    raise _WorkerLeft from error
            # Here, since a request that waited on the scheduler could outlive this attempt.
            while paused.issuperset(workers):
                await asyncio.sleep(POLL)
                _, paused = await self._look()

    def submit(self, worker: str, work: Callable[..., Any], *arguments: Any) -> Any:
        self._needed.add(worker)
        return self.client.submit(work, *arguments, workers=[worker], pure=False)

    async def map(
        self, work: Callable[..., Any], inputs: Sequence[tuple[Any, ...]], scatter: bool = False
    ) -> list[Any]:
        """A future for each of ``inputs``, which is a worker and then the arguments."""
        job = cloudpickle.dumps(work)  # as bytes, so that each task has a copy of its own
        workers = sorted({one[0] for one in inputs})
        self._needed.update(workers)
        if scatter or len(job) > INLINE_BYTES:
            job = await self.scatter(job, workers)
        futures: dict[int, Any] = {}
        for worker in workers:
            calls = {n: (job, *one[1:]) for n, one in enumerate(inputs) if one[0] == worker}
            columns = map(list, zip(*calls.values(), strict=True))
            found = self.client.map(_call, *columns, workers=[worker], pure=False)
            futures |= dict(zip(calls, found, strict=True))
        return [futures[number] for number in range(len(inputs))]

    async def gather(self, futures: list[Any]) -> list[Any]:
        try:
            return await self.client.gather(futures)
        except Exception as error:
            # The client keeps this error for as long as its future lives. With a traceback that
            # leads back to the future, that would be for ever, and so would the shards.
            twin = copy.copy(error).with_traceback(error.__traceback__)
            error.__traceback__ = None
            raise twin from None

    async def finish(self, futures: Sequence[Any]) -> None:
        """Wait for them, and raise their errors, but leave their results where they are."""
        for future in futures:
            await future.exception()
        await self.gather([future for future in futures if future.status != "finished"])

    async def _look(self) -> tuple[set[str], set[str]]:
        """The workers that are there, and those of them that are paused."""
        alive, running = await asyncio.gather(
            self.client.nthreads(), self.client.scheduler.ncores_running()
        )
        return set(alive), set(alive) - set(running)

    async def _unless_one_leaves(self, work: Awaitable[Result]) -> Result:
        """A task that is pinned to a worker that has left would wait for ever."""
        task, unhindered = asyncio.ensure_future(work), time.monotonic()
        try:
            while not (await asyncio.wait([task], timeout=POLL))[0]:
                alive, paused = await self._look()
                if not alive.issuperset(self.addresses):
                    raise _WorkerLeft
                if not (awaited := paused & self._needed):
                    unhindered = time.monotonic()
                elif time.monotonic() - unhindered > PAUSE_PATIENCE:
                    raise RuntimeError(
                        f"Dask has kept the worker {min(awaited)} paused for {PAUSE_PATIENCE} s, "
                        f"as it does when one is short of memory. It still has its rows. {UNDONE} "
                        "Free some memory or add workers, and repeat the call."
                    )
            if task.cancelled():
                raise _WorkerLeft
            return task.result()
        finally:
            task.cancel()


def _call(job: bytes, *arguments: Any) -> Any:
    return pickle.loads(job)(*arguments)


async def _until_freed(keys: list[str], dask_worker: Any) -> None:
    for _ in range(2000):
        if not any(key in dask_worker.data for key in keys):
            return
        await asyncio.sleep(0.005)
