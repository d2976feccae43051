"""Work on blocks of rows with as many threads as BLAS is allowed."""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")
Job = TypeVar("Job")

#: BLAS's thread count is global, so only one caller at a time may lower it and put it back.
_LOWERED = threading.Lock()
#: The count that BLAS had, for the caller that has lowered it.
_N_TAKEN = contextvars.ContextVar("n_taken", default=1)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def take_threads() -> Iterator[int]:
    """Leave BLAS one thread, and give the number that it had, for work on blocks.

    NumPy and SciPy each bring a BLAS whose idle threads spin. In a solver that goes back and forth
    between them and its own loops, that costs more than the threads save.
    """
    with ExitStack() as stack:
        # It never waits, since the holder may be waiting for this thread, as for a Dask worker.
        if _LOWERED.acquire(blocking=False) and stack.callback(_LOWERED.release) is not None:
            count = min((pool.num_threads for pool in _blas().lib_controllers), default=1)
            stack.callback(_N_TAKEN.reset, _N_TAKEN.set(count))
            if count > 1:
                stack.enter_context(_blas().limit(limits=1))
        yield _N_TAKEN.get()


def in_order(
    work: Callable[[Job], Result], jobs: Sequence[Job], keep: Callable[[Result], object]
) -> None:
    """Hand ``keep`` each job's result, in order, so that sums round alike on any thread count."""
    with take_threads() if len(jobs) > 1 else nullcontext(1) as count:
        if count == 1:
            for job in jobs:
                keep(work(job))
            return
        with closing(ahead(work, jobs, count, 2 * count)) as results:
            for result in results:
                keep(result)


def ahead(
    work: Callable[[Job], Result], jobs: Iterable[Job], n_threads: int, lead: int
) -> Generator[Result, None, None]:
    """``map``, on threads that stay up to ``lead`` jobs ahead of the reader."""
    waiting: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(n_threads) as pool:
        for job in jobs:
            # The context carries NumPy's error settings.
            waiting.append(pool.submit(contextvars.copy_context().run, work, job))
            if len(waiting) > lead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
