"""Work on blocks of rows with as many threads as BLAS is allowed."""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")
Job = TypeVar("Job")

#: BLAS's thread count is global, so only one caller at a time may lower it and put it back.
_LOWERED = threading.Lock()


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def in_order(
    work: Callable[[Job], Result], jobs: Sequence[Job], keep: Callable[[Result], object]
) -> None:
    """Hand ``keep`` each job's result, in order, so that sums round alike on any thread count."""
    count = 1
    if len(jobs) > 1 and not _LOWERED.locked():
        count = min((pool.num_threads for pool in _blas().lib_controllers), default=1)
    if count == 1:
        for job in jobs:
            keep(work(job))
        return
    with _LOWERED, _blas().limit(limits=1), closing(ahead(work, jobs, count, 2 * count)) as results:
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
