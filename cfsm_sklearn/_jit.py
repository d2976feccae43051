"""Loops compiled by Numba. It is imported at the first call of one, so never to load or predict."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from cfsm_sklearn._collector import pause_collector

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """It runs without the GIL, and cannot call another kernel."""
    compiled: Any = None

    @wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            import_numba()
            compiled = _compile(function)
        return compiled(*arguments)

    return call  # type: ignore[return-value]


@cache
def import_numba() -> None:
    with pause_collector():
        import cfsm_sklearn._jit_cache  # noqa: F401


def _compile(function: Callable[..., Any]) -> Any:
    import numba

    from cfsm_sklearn._jit_cache import attach_cache

    # Sums may be reordered, as BLAS reorders them. Infinities and NaN behave as in NumPy.
    jit = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
    compiled = jit(function)
    if compiled is not function:  # as it is under NUMBA_DISABLE_JIT
        attach_cache(compiled)
    return compiled
