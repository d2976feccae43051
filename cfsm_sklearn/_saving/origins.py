"""The saves that an estimator descends from. It may replace any of them, in any folder.

Their names are kept on the estimator, so its copies, pickles and saves have them too. A clone
starts afresh.
"""

from __future__ import annotations

from typing import Any

from sklearn.base import BaseEstimator
from xxhash import xxh3_128_hexdigest

from cfsm_sklearn._saving.folder import Folder

ATTRIBUTE = "_origins"
#: The save that it was loaded from is kept under this key, and the others under their folder's.
_LOADED = "loaded"
#: Only the latest are kept, so that saving does not grow the estimator without end.
MAX_FOLDERS, MAX_SAVES = 100, 16


def list_ancestors(estimator: Any) -> set[str]:
    records = (vars(part).get(ATTRIBUTE, {}) for part in _list_parts(estimator))
    return {name for record in records for names in record.values() for name in names if name}


def add_ancestor(
    estimator: Any, folder: Folder, name: str, *, parent: str | None = None, is_loaded: bool = False
) -> None:
    """A ``parent`` that is listed becomes recent again, so failed saves cannot crowd it out."""
    # A hash, since a pickle should not give away a path.
    key = xxh3_128_hexdigest(str(folder).encode(errors="surrogatepass"))
    for part in _list_parts(estimator):
        record = dict(vars(part).get(ATTRIBUTE, {}))  # a shallow copy of the estimator shares it
        loaded, names = record.pop(_LOADED, []), record.pop(key, [])
        names = [*sorted(names, key=lambda one: one == parent), name]
        record = dict([*record.items(), (key, names[-MAX_SAVES:])][-MAX_FOLDERS:])
        vars(part)[ATTRIBUTE] = record | {_LOADED: [name] if is_loaded else loaded}


def _list_parts(estimator: Any) -> list[Any]:
    """It and the estimators that it has fitted. A search's best one is often saved in its place."""
    parts = [estimator]
    for part in parts:
        for name, value in vars(part).items():
            if name.endswith("_") and isinstance(value, BaseEstimator) and value not in parts:
                parts.append(value)
    return parts
