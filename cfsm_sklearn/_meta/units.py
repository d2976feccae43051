"""The centre and spread of each column over a stream of tasks, of which a few may be far off."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from cfsm_sklearn._typing import Array, Table

#: The quantiles are over this many of the latest tasks.
N_RECENT = 32
#: A spread is this quantile of the tasks' own. One that is too small does more harm than too large.
QUANTILE = 0.75


class Units(NamedTuple):
    centre: Array
    #: It is 0 for a column that has never varied.
    spread: Array
    #: The latest tasks' own centres, and their rows' distances from the common one.
    recent_centres: Array
    recent_spreads: Array

    @classmethod
    def create(cls, n_columns: int) -> Units:
        line, lines = np.zeros(n_columns), np.zeros((0, n_columns))
        return cls(centre=line, spread=line, recent_centres=lines, recent_spreads=lines)

    def update(self, values: Table, n_rounds: int) -> Units:
        """Take in one more task. The result is a running mean of quantiles, so it settles."""
        dense: Any = values.toarray() if sparse.issparse(values) else values
        dense = dense.astype(np.float64)
        share = 1 / max(n_rounds + 1 - N_RECENT, 1)
        own = dense[0] + (dense - dense[0]).mean(axis=0)  # which is exact for a constant column
        centres = np.vstack([self.recent_centres, own])[-N_RECENT:]
        centre = self.centre * (share < 1)
        centre = centre + share * (np.median(centres, axis=0) - centre)
        distance = np.sqrt(np.square(dense - centre).mean(axis=0))
        distance[distance <= 1e-14 * np.abs(centre)] = 0
        spreads = np.vstack([self.recent_spreads, distance])[-N_RECENT:]
        typical = _take_positive_quantile(spreads)
        shares = np.where(self.spread > 0, share, 1) * (typical > 0)
        return Units(
            centre=centre,
            spread=(1 - shares) * self.spread + shares * typical,
            recent_centres=centres,
            recent_spreads=spreads,
        )

    def drop_tasks(self) -> Units:
        """Keep nothing of any one task."""
        return self.create(len(self.centre))._replace(centre=self.centre, spread=self.spread)


def _take_positive_quantile(lines: Array) -> Array:
    """Leave out the zeros, so that a rare category gets the spread of the tasks that have it."""
    n_zeros = (lines == 0).sum(axis=0)
    place = (n_zeros + QUANTILE * (len(lines) - 1 - n_zeros)).astype(int)
    return np.asarray(np.sort(lines, axis=0)[place, np.arange(lines.shape[1])])
