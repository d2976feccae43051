"""Run tasks on chosen Dask workers, and start again if one of them leaves meanwhile."""

from __future__ import annotations

import asyncio
import copy
import pickle
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from typing import Any

import cloudpickle
import distributed

from cfsm_sklearn._rows.base import Result

ATTEMPTS = 5
#: Seconds between looks at which workers are left, and the most to wait for one to be ready.
POLL, PATIENCE = 0.5, 120
#: A function up to this many bytes travels with each task, which saves a round trip.
INLINE_BYTES = 1 << 15
UNDONE = "The model is unchanged, and still predicts."
RELOAD = "To go on training, call load_sharded on a saved copy, or fit."


class _WorkerLeft(Exception):
    pass


class Workers:
    """Apart from ``run`` and ``wait_until_freed``, its methods are for use within an attempt."""

    def __init__(self, client: Any) -> None:
        self.client = client
        #: As of the start of the attempt.
        self.addresses: list[str] = []

    def run(self, attempt: Callable[[], Awaitable[Result]], wait_for_one: bool) -> Result:
        async def retried() -> Result:
            for _ in range(ATTEMPTS):
                self.addresses = sorted(await self.client.nthreads())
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
        options = {"broadcast": len(workers) > 1, "hash": False, "timeout": PATIENCE}
        try:
            return (await self.client.scatter([value], workers, **options))[0]
        except (OSError, KeyError) as error:
            raise _WorkerLeft from error

    def submit(self, worker: str, work: Callable[..., Any], *arguments: Any) -> Any:
        return self.client.submit(work, *arguments, workers=[worker], pure=False)

    async def map(
        self, work: Callable[..., Any], inputs: Sequence[tuple[Any, ...]], scatter: bool = False
    ) -> list[Any]:
        """A future for each of ``inputs``, which is a worker and then the arguments."""
        job = cloudpickle.dumps(work)  # as bytes, so that each task has a copy of its own
        workers = sorted({one[0] for one in inputs})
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

    async def _unless_one_leaves(self, work: Awaitable[Result]) -> Result:
        """A task that is pinned to a worker that has left would wait for ever."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=POLL))[0]:
                if not set(await self.client.nthreads()).issuperset(self.addresses):
                    raise _WorkerLeft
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
