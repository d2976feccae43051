"""What the wide solver keeps between calls. It guides the next step, and proves nothing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.columns import take_columns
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
    #: With the features' correlations, and the passes that have been made since it was.
    kept: Preconditioner | None = None
    n_passes: float = 0.0
    #: What the preconditioner was last multiplied by.
    scale: float = 1.0
    #: Those under which ``gradient`` was summed.
    class_weight: Array | None = None
    #: The columns of the weights that these are for, if not all.
    columns: Array | None = None

    def on_columns(self, columns: Array | None, width: int) -> Memory:
        """Move to these of all the ``width`` columns of the weights, or to them all for None."""
        old = self.columns
        if old is columns or np.array_equal(old, columns):  # type: ignore[arg-type]
            return self
        old = np.arange(width) if old is None else old
        source = np.full(width, -1, np.int32)
        source[old] = np.arange(len(old), dtype=np.int32)
        source = source if columns is None else source.take(columns)
        return self.take(source, len(old))._replace(columns=columns)

    def take(self, source: Array, n_features: int) -> Memory:
        """Change the columns. No row has one that comes or goes."""
        gradient, moments = (
            None if sums is None else take_columns(sums, source, n_features)
            for sums in (self.gradient, self.moments)
        )
        kept = None
        if self.kept is not None and len(source) <= 1.1 * n_features:
            kept = self.kept.take(source[: len(source) - (n_features > self.kept.mean.shape[1])])
        return self._replace(gradient=gradient, moments=moments, kept=kept)

    def after(
        self, objective: LinearObjective, w: Array, added: list[Terms], removed: list[Terms]
    ) -> Memory:
        gradient, moments = self.gradient, self.moments
        gradient = gradient if objective.weighs_like(self.class_weight) else None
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
