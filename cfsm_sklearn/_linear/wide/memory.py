"""What the wide solver keeps between calls. It guides the next step, and proves nothing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._linear.wide.preconditioner import Preconditioner, moments_of
from cfsm_sklearn._typing import Array

#: The moments are summed afresh once this share of the rows has changed.
MOMENTS_LIFE = 0.1


class Memory(NamedTuple):
    #: Of the rows' weighted losses, at the weights.
    gradient: Array | None = None
    #: For the diagonal preconditioner. Rows that leave stay in them.
    moments: Array | None = None
    n_changed: int = 0
    rotation: Preconditioner | None = None
    #: The columns of the weights that these are for, if not all.
    columns: Array | None = None

    def on_columns(self, columns: Array | None, width: int) -> Memory:
        old = self.columns
        if old is None or columns is None:
            return self if old is columns else Memory(columns=columns)
        if np.array_equal(old, columns):
            return self
        source = np.full(width, len(old), np.int32)
        source[old] = np.arange(len(old), dtype=np.int32)
        source = source.take(columns).astype(np.intp)
        is_new = np.flatnonzero(source == len(old))

        def moved(sums: Array | None) -> Array | None:
            if sums is not None:
                sums = sums.take(source, axis=-1, mode="clip")
                sums[..., is_new] = 0
            return sums

        return Memory(moved(self.gradient), moved(self.moments), self.n_changed, None, columns)

    def after(
        self, objective: LinearObjective, w: Array, added: list[Terms], removed: list[Terms]
    ) -> Memory:
        gradient, moments = self.gradient, self.moments
        n_changed = self.n_changed + sum(terms.size for terms in (*added, *removed))
        if n_changed > MOMENTS_LIFE * objective.size:
            moments, n_changed = None, 0
        for blocks, sign in ((added, 1), (removed, -1)):
            for terms in blocks if gradient is not None else ():
                residual = terms.derivatives(objective.loss, w)[0]
                gradient = gradient + terms.design.rmatvec(residual * (sign * terms.weight))
        for terms in added if moments is not None else ():
            moments = moments + moments_of(objective.loss, terms, w)
        return self._replace(gradient=gradient, moments=moments, n_changed=n_changed)
