"""Numba's cache of compiled loops, made so that no state of its files can fail a call.

Numba has no public way to do that, so this is the one file that uses its private names.
"""

from __future__ import annotations

import pickle
from contextlib import suppress
from typing import Any

from numba.core import caching, serialize
from numba.core.runtime import rtsys
from xxhash import xxh3_128_digest


def attach_cache(dispatcher: Any) -> None:
    """Give a compiled function a cache, unless no folder for one can be written to."""
    dispatcher._compilation_chain_init_hook = lambda: None  # a compilation finds plug-ins anyway
    with suppress(RuntimeError, OSError):
        dispatcher._cache = _Cache(dispatcher.py_func)


class _Cache(caching.FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # Numba would first import all that it can compile, which machine code does not need.
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except Exception:  # a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()  # so that the new code can take its place
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


class _CheckedFiles:
    """Stores each entry with its key and a checksum, since damaged machine code would still run."""

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def save(self, key: Any, data: Any) -> None:
        content = serialize.dumps((key, data))
        self._files.save(key, (xxh3_128_digest(content), content))

    def load(self, key: Any) -> Any:
        if (entry := self._files.load(key)) is None:
            return None
        checksum, content = entry
        if xxh3_128_digest(content) != checksum:
            return None
        # The index is written first, so on a full disk it may point to another entry's file.
        own_key, data = pickle.loads(content)
        return data if own_key == key else None
