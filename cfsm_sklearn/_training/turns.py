"""One lock for each estimator, so that calls from several threads take turns.

The locks are kept here rather than in the estimators, so no pickle, copy or clone has one.
"""

from __future__ import annotations

import os
import threading
from typing import Any
from weakref import WeakKeyDictionary

_LOCKS: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # the threads that hold them are not in the child
    os.register_at_fork(after_in_child=_LOCKS.clear)


def lock_of(owner: object) -> threading.RLock:
    """Held while ``owner`` trains, and while its rows are read. Predicting needs no lock."""
    return _LOCKS.get(owner) or _LOCKS.setdefault(owner, threading.RLock())


def lock_to_train(owner: object) -> threading.RLock:
    """``lock_of``, unless this thread has it already."""
    lock = _LOCKS.get(owner) or lock_of(owner)
    if lock._is_owned():  # type: ignore[attr-defined]
        raise RuntimeError(
            f"This {type(owner).__name__} is in the middle of a call, so a callback or signal "
            "handler cannot train it. Wait for that call to return."
        )
    return lock
