"""Copy a step with the parameters that the user gave it, even if its ``fit`` overwrites them.

``clone`` would take what such a step has learnt for a parameter, and pass it on to every later fit.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import joblib
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline

#: On a fitted step: for each parameter that it overwrote, the value given and the value learnt.
_OVERWRITTEN = "_overwritten_params"


def clone_as_given(step: Any) -> Any:
    twin = clone(step)
    for old, new in _pair_parts(step, twin):
        for name in getattr(old, _OVERWRITTEN, ()):
            setattr(new, name, clone(_get_given(old, name), safe=False))
    return twin


def note_overwritten(source: Any, fitted: Any) -> None:
    """``fitted`` is ``clone_as_given(source)``, after its fit."""
    for old, new in _pair_parts(source, fitted):
        overwritten = {}
        for name, learnt in new.get_params(deep=False).items():
            if learnt is not (given := _get_given(old, name)):
                given = clone(given, safe=False)
                if not are_alike(given, clone(learnt, safe=False)):
                    overwritten[name] = given, learnt
        if overwritten:
            setattr(new, _OVERWRITTEN, overwritten)


def are_alike(first: Any, second: Any) -> bool:
    with suppress(Exception):  # what cannot be pickled cannot be compared
        return first is second or bool(joblib.hash(first) == joblib.hash(second))
    return False


def _get_given(step: Any, name: str) -> Any:
    value = step.get_params(deep=False)[name]
    given, learnt = getattr(step, _OVERWRITTEN, {}).get(name, (value, value))
    return given if are_alike(value, learnt) else value  # the user may have set it since


def _pair_parts(step: Any, twin: Any) -> Iterator[tuple[Any, Any]]:
    """Pair each innermost step with its copy."""
    if isinstance(step, Pipeline | FeatureUnion):
        field = "steps" if isinstance(step, Pipeline) else "transformer_list"
        for (_, old), (_, new) in zip(getattr(step, field), getattr(twin, field), strict=True):
            yield from _pair_parts(old, new)
    elif isinstance(step, ColumnTransformer):  # it fits copies, and so keeps what it was given
        given = {name: part for name, part, _ in step.transformers}
        for name, new, _ in getattr(twin, "transformers_", ()):
            yield from _pair_parts(given.get(name, step.remainder), new)
    elif twin is not step and hasattr(step, "get_params") and not _is_ours(step):
        yield step, twin


def _is_ours(step: Any) -> bool:
    return type(step).__module__.startswith("cfsm_sklearn.")
