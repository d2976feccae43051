"""Spare a large import the garbage collector's passes, which would find next to nothing to free."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_collector() -> Iterator[None]:
    """The collector is left as it was. What has been made meanwhile counts as old to it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # or this would thaw what the program has frozen
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
