"""Which save an estimator descends from, in each folder that it has been loaded from or saved to.

It is kept on the estimator, so that a copy or a pickle of a stale model is as stale as the model.
A clone starts afresh.
"""

from __future__ import annotations

from typing import Any

from xxhash import xxh3_128_hexdigest

from cfsm_sklearn._saving.folder import Folder

ATTRIBUTE = "_origins"
#: Older folders are forgotten, so that a new folder for each save does not grow the estimator.
MAX_FOLDERS = 100


def of(estimator: Any, folder: Folder) -> list[str | None] | None:
    return vars(estimator).get(ATTRIBUTE, {}).get(_key(folder))


def record(estimator: Any, folder: Folder, *saves: str | None) -> None:
    key, known = _key(folder), vars(estimator).get(ATTRIBUTE, {})
    others = [pair for pair in known.items() if pair[0] != key][1 - MAX_FOLDERS :]
    vars(estimator)[ATTRIBUTE] = dict([*others, (key, list(saves))])


def _key(folder: Folder) -> str:
    """A hash, since a pickle should not give away a path."""
    return xxh3_128_hexdigest(str(folder).encode(errors="surrogatepass"))
