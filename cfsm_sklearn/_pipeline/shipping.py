"""Refuse to ship a transformer that has training rows in it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from cfsm_sklearn._pipeline.cloning import are_alike
from cfsm_sklearn._pipeline.following.choice import choose_chain
from cfsm_sklearn._pipeline.following.others import Refitted, Stateless, get_caches
from cfsm_sklearn._pipeline.following.tree import list_leaves
from cfsm_sklearn._pipeline.raw.held import RawRows
from cfsm_sklearn._pipeline.steps import Steps
from cfsm_sklearn._pipeline.walk import walk
from cfsm_sklearn._rows.equality import hash_rows
from cfsm_sklearn._typing import Array

#: A list with one item a row is taken for the rows only from this length on.
_MIN_ROWS = 10


def check_holds_no_rows(front: Steps, rows: RawRows, method: str) -> None:
    """A step has rows if it keeps one of its input's, or anything with one item for each."""
    leaves = list_leaves(choose_chain(Pipeline(front), defers=False))
    suspects = {
        id(leaf.step)
        for leaf in leaves
        if type(leaf) is Refitted
        or (type(leaf) is Stateless and hasattr(leaf.step, "estimator"))
        or get_caches(leaf.step)
    }

    def visit(step: Any, X: Any) -> Any:
        if id(step) in suspects and _has_rows(step, X, rows.size):
            raise ValueError(
                f"The {type(step).__name__} in this pipeline keeps training rows, so the copy from "
                f"{method}() would give them away. Use a step that keeps none"
                + ("." if method == "certified_release" else ", or pass allow_rows=True.")
            )
        unseen.discard(id(step))
        return step.transform(X) if unseen else None

    unseen = set(suspects)
    if suspects:
        walk(Pipeline(front), rows.all().to_input(), visit)


def _has_rows(step: Any, X: Any, n_rows: int) -> bool:
    if (caches := get_caches(step)) and not are_alike(caches, get_caches(clone(step))):
        return True
    keys, width = _hash_table(X), getattr(step, "n_features_in_", None)
    for value in _list_contents(step, set()):
        length = value.shape[0] if getattr(value, "shape", ()) else len(value)
        if length == n_rows >= _MIN_ROWS and length != width:
            return True
        is_alike = getattr(value, "shape", ())[1:] == getattr(X, "shape", (0, 0))[1:] != ()
        if is_alike and np.isin(_hash_table(value), keys).any():
            return True
    return False


def _hash_table(X: Any) -> Array:
    """Rows of zeros are left out, as are any that are not numbers."""
    try:
        X = sparse.csr_array(X) if sparse.issparse(X) else np.nan_to_num(np.asarray(X, float))
    except (ValueError, TypeError):
        return np.empty(0, np.uint64)
    keys = hash_rows(X.astype(np.float32))
    return keys[keys != 0]


def _list_contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """List every array, frame and list that can be reached from ``value``."""
    if id(value) in seen or isinstance(value, str | bytes | type | FunctionType | ModuleType):
        return
    seen.add(id(value))
    if getattr(value, "shape", ()):
        yield value
        return
    inner: Any = getattr(value, "__dict__", {}).values()
    if isinstance(value, Mapping):
        inner = value.values()
    elif isinstance(value, list | tuple):
        yield (inner := value)
    for one in inner:
        yield from _list_contents(one, seen)
