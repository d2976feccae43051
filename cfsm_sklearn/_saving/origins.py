"""Which save an estimator descends from, in each folder that it has been loaded from or saved to.

It is kept on the estimator, so that a copy or a pickle of a stale model is as stale as the model.
A clone starts afresh.
"""

from __future__ import annotations

from typing import Any

from sklearn.base import BaseEstimator
from xxhash import xxh3_128_hexdigest

from cfsm_sklearn._saving.folder import Folder

ATTRIBUTE = "_origins"
#: Older folders are forgotten, so that a new folder for each save does not grow the estimator.
MAX_FOLDERS = 100


def of(estimator: Any, folder: Folder) -> list[str | None] | None:
    key = _key(folder)
    return [name for known in records(estimator) for name in known.get(key, ())] or None


def record(estimator: Any, folder: Folder, *saves: str | None) -> None:
    key = _key(folder)
    for part in _parts(estimator):
        others = [pair for pair in vars(part).get(ATTRIBUTE, {}).items() if pair[0] != key]
        vars(part)[ATTRIBUTE] = dict([*others[1 - MAX_FOLDERS :], (key, list(saves))])


def records(estimator: Any) -> list[dict[str, list[str | None]]]:
    return [vars(part)[ATTRIBUTE] for part in _parts(estimator) if ATTRIBUTE in vars(part)]


def _parts(estimator: Any) -> list[Any]:
    """It and the estimators that it has fitted. A search's best one is often saved in its place."""
    parts = [estimator]
    for part in parts:
        for name, value in vars(part).items():
            if name.endswith("_") and isinstance(value, BaseEstimator) and value not in parts:
                parts.append(value)
    return parts


def _key(folder: Folder) -> str:
    """A hash, since a pickle should not give away a path."""
    return xxh3_128_hexdigest(str(folder).encode(errors="surrogatepass"))
