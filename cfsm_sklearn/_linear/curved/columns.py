"""Solve in the columns that the rows use. Of hashed features, that is often a small part."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.curvature import MAX_ROTATION
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._typing import Array

#: Room for features yet to come, so that they join without a change to the solver's state.
ROOM = 1.2


class Columns(NamedTuple):
    #: The feature in each column, or -1 where it is free. The last is always free.
    feature: Array
    #: The column of each feature. Those that no row of any weight has share the last.
    column: Array

    @classmethod
    def of(cls, feature: Array, n_features: int) -> Columns:
        column, taken = (
            np.full(n_features, len(feature) - 1, np.int32),
            np.flatnonzero(feature >= 0),
        )
        column[feature[taken]] = taken
        return cls(feature, column)

    def narrow(self, w: Array) -> Array:
        narrow = w[:, np.append(self.feature, np.arange(len(self.column), w.shape[1]))]
        narrow[:, np.flatnonzero(self.feature < 0)] = 0
        return np.ascontiguousarray(narrow)

    def widen(self, narrow: Array) -> Array:
        taken, count = np.flatnonzero(self.feature >= 0), len(self.feature)
        w = np.zeros((len(narrow), len(self.column) + narrow.shape[1] - count))
        w[:, self.feature[taken]], w[:, len(self.column) :] = narrow[:, taken], narrow[:, count:]
        return w

    def in_use(self, used: Array) -> Array:
        return (self.feature >= 0) & used[self.feature]

    def released(self, used: Array) -> Columns:
        """Without the features whose last row has left."""
        return self.of(np.where(self.in_use(used), self.feature, -1), len(used))


def columns_for(objective: LinearObjective, old: Columns | None) -> tuple[Columns | None, bool]:
    """None where narrowing would not pay; and whether state from under ``old`` still holds."""
    used, width = objective.used, objective.n_features
    if width <= MAX_ROTATION or not objective.rows.is_sparse or 2 * used.sum() > width:
        return None, old is None
    if old is not None:
        new = np.flatnonzero(used & (old.column == len(old.feature) - 1))
        free = np.flatnonzero(old.feature[:-1] < 0)
        if len(new) <= len(free) <= 0.75 * len(old.feature):
            feature = old.feature.copy()
            feature[free[: len(new)]] = new
            return Columns.of(feature, width), True
    taken = np.flatnonzero(used)
    return Columns.of(np.append(taken, [-1] * (int((ROOM - 1) * len(taken)) + 2)), width), False
