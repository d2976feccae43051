"""Work on blocks of rows with as many threads as BLAS is allowed."""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
    waiting: deque[Future[Result]] = deque()
    with _LOWERED, _blas().limit(limits=1), ThreadPoolExecutor(count) as pool:
        for job in jobs:
            # The context carries NumPy's error settings.
            waiting.append(pool.submit(contextvars.copy_context().run, work, job))
            if len(waiting) > 2 * count:
                keep(waiting.popleft().result())
        while waiting:
            keep(waiting.popleft().result())
