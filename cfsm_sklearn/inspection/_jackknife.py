"""Quantiles of leave-one-out residuals: the jackknife, and the jackknife+ of Barber and others.

The jackknife+ adds to row ``i``'s residual how far the new row's prediction moves without ``i``.
That move is the product of two whitened vectors, the new row and ``i``'s Newton step. Their lengths
bound it, so only the residuals near the quantile need it worked out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.objective import Found
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._rows import Batch
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._hessian import Factored
from cfsm_sklearn.inspection._left_out import LeftOut
from cfsm_sklearn.inspection._newton import CHUNK

#: The most numbers in all the held rows' steps. With more, each is too short to matter.
MAX_STEP_ENTRIES = 1 << 24


class Moves(NamedTuple):
    """Without held row ``i``, the score of new row ``j`` moves by ``rows[j] @ steps[i]``."""

    rows: Array
    steps: Array


def find_moves(left_out: LeftOut, new: Batch, serials: Array) -> Moves | None:
    """Return None where the Hessian is not formed, or the steps are too many to keep."""
    newton, duals = left_out.newton, left_out.steps.duals
    inverse = newton.inverse
    if (
        not isinstance(inverse, Factored)
        or len(serials) * inverse.root[0:1].size > MAX_STEP_ENTRIES
    ):
        return None

    def block(terms: Terms) -> Found:
        return Found(
            [list(newton.whiten_steps(terms, duals[:, serials.searchsorted(terms.serial)]))]
        )

    steps = np.concatenate(left_out.every_row.sweep(block).sums[0])
    rows = inverse.whiten(inverse.restrict(newton.objective.view_rows(new).design))[:, 0]
    return Moves(rows=rows, steps=steps)


def find_top(residuals: Array, mass: Array, tail: float, moves: Moves | None) -> Array:
    """Return for each new row the value that its residual exceeds with a chance of ``tail``.

    A held row counts by its ``mass``, which is at most 1. The new row counts as 1, above them all.
    """
    allowed = tail * (mass.sum() + 1) - 1 + 1e-9
    if moves is None:
        return _select(residuals[None], mass, allowed)
    tops, lengths = np.empty(len(moves.rows)), np.linalg.norm(moves.steps, axis=1)
    powers = np.frexp(np.linalg.norm(moves.rows, axis=1))[1]
    for power in np.unique(powers):
        ends = residuals + np.ldexp(lengths, power) * [[-1], [1]]
        least, most = _select(ends, mass, allowed)
        is_above = ends[0] > most
        near = np.flatnonzero(~is_above & (ends[1] >= least))
        left, which = allowed - mass[is_above].sum(), np.flatnonzero(powers == power)
        for some in np.array_split(which, -(-len(which) * len(near) // CHUNK)):
            values = residuals[near] + moves.rows[some] @ moves.steps[near].T
            tops[some] = _select(values, mass[near], left)
    return tops


def _select(values: Array, mass: Array, allowed: float) -> Array:
    """Return each line's least value above which lies no more than the ``allowed`` mass."""
    if (mass == 1).all():
        place = len(mass) - 1 - int(allowed)
        return np.partition(values, place, axis=1)[:, place]
    order = np.argsort(-values, axis=1)
    places = np.count_nonzero(mass[order].cumsum(axis=1) <= allowed, axis=1)
    lines = np.arange(len(values))
    return values[lines, order[lines, places.clip(max=len(mass) - 1)]]
