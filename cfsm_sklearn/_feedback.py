"""What a call says to the user while it runs: progress bars and warnings."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning that points at the user's own call."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals["__name__"].startswith("cfsm_sklearn."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def progress_bar(
    verbose: int, method: str, unit: str = "gradients", total: int | None = None
) -> AbstractContextManager[Callable[[int], Any] | None]:
    return _bar(method, unit, total, delay=int(verbose == 1)) if verbose else nullcontext()


@contextmanager
def _bar(method: str, unit: str, total: int | None, delay: int) -> Iterator[Callable[[int], Any]]:
    from tqdm.auto import tqdm

    with tqdm(desc=method, unit=f" {unit}", total=total, unit_scale=True, delay=delay) as bar:
        yield bar.update
