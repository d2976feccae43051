"""Find a pipeline's step that learns from ``y``, and so has seen every row that is left out."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from sklearn import config_context
from sklearn.base import clone
from sklearn.feature_selection import SelectorMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags

from cfsm_sklearn.model_selection._steps import is_from_library, is_order_free, list_transformers

#: A user's own step is tried on this many rows first.
N_TRIAL_ROWS = 300


class _Read(BaseException):
    """It is no ``Exception``, so that a step's own handlers let it through."""


class _Unreadable:
    """Stands in for ``y``, and stops the fit that reads it."""

    def _stop(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _Read

    __getattr__ = __getitem__ = __iter__ = __len__ = __array__ = __reduce_ex__ = _stop
    __eq__ = __ne__ = __bool__ = _stop


def find_supervised_step(front: list[tuple[str, Any]], read_rows: Callable[[], Any]) -> str | None:
    """Return the name of such a step's class, if there is one.

    scikit-learn's steps declare it. Any other is fitted again, with a ``y`` that cannot be read.
    """
    pipeline = Pipeline([*front, ("end", None)])
    steps = [step for step in list_transformers(pipeline) if not is_order_free(step)]
    for step in filter(is_from_library, steps):
        y = inspect.signature(step.fit).parameters.get("y")
        needs_y = get_tags(step).target_tags.required or (y is not None and y.default is y.empty)
        if needs_y or isinstance(step, SelectorMixin) or hasattr(step, "param_grid"):
            return type(step).__name__
    names = [type(step).__name__ for step in steps if not is_from_library(step)]
    if names and _reads_y(pipeline, read_rows()):
        return " or ".join(dict.fromkeys(names))
    return None


def _reads_y(pipeline: Pipeline, rows: Any) -> bool:
    """Tell whether the transformers read ``y``. If they cannot be fitted without it, they do."""
    for X in _safe_indexing(rows, slice(N_TRIAL_ROWS)), rows:
        try:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                with config_context(enable_metadata_routing=False):
                    clone(pipeline).fit(X, _Unreadable())
                return False
        except _Read:
            break
    return True
