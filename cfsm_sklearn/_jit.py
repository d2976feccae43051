"""Loops compiled by Numba. It is imported at the first call of one, so never to load or predict."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """It runs without the GIL, and cannot call another kernel."""
    compiled: Any = None

    @wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            compiled = _compiled(function)
        return compiled(*arguments)

    return call  # type: ignore[return-value]


def _compiled(function: Callable[..., Any]) -> Any:
    import numba

    # Sums may be reordered, as BLAS reorders them. Infinities and NaN behave as in NumPy.
    jit = partial(numba.njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
    try:
        return jit(function, cache=True)
    except RuntimeError:  # no folder for the cache can be written to, as in a read-only container
        return jit(function)
