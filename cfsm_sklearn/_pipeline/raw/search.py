"""Find the held rows that equal some raw rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from cfsm_sklearn._estimators.last_step import Matches
from cfsm_sklearn._pipeline.raw.form import Raw, sought
from cfsm_sklearn._pipeline.raw.keys import keys_of
from cfsm_sklearn._pipeline.raw.store import RawRows
from cfsm_sklearn._rows.search import among
from cfsm_sklearn._typing import Array

#: pandas' CSV reader keeps 17 digits of a fraction, leading zeros included, and rounds on the way.
CSV_ERROR = 1e-12


def matches(rows: RawRows, X: Any) -> Matches:
    """A row that is not held exactly may match one that differs only as a CSV file makes it."""
    asked, could_be_held = sought(rows.form, X)
    coarse = keys_of(asked, is_exact=False)
    serials, places = rows.matches(distinct := np.unique(coarse[could_be_held]))
    near = rows.at(serials)
    held_keys, keys = keys_of(near), keys_of(asked)
    inexact = np.flatnonzero(~among(keys, held_keys))
    if len(inexact := inexact[among(coarse[inexact], distinct[places])]):
        ours, theirs = _floats(near), _floats(asked)
        for position in inexact:
            candidates = np.flatnonzero(distinct[places] == coarse[position])
            is_close = np.isclose(ours[candidates], theirs[position], CSV_ERROR, 0, equal_nan=True)
            for candidate in candidates[is_close.all(axis=1)][-1:]:
                keys[position] = held_keys[candidate]
    groups = np.unique(np.concatenate([keys, held_keys]), return_inverse=True)[1]
    return Matches(np.where(could_be_held, groups[: len(keys)], -1), serials, groups[len(keys) :])


def _floats(raw: Raw) -> Array:
    parts = [one.values.to_numpy() for one in raw.columns() if one.type.arrow == pa.float64()]
    return np.array(parts).reshape(len(parts), raw.size).T
