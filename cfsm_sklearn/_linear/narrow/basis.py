"""A change of variables for columns that are too nearly dependent to tell apart in a Hessian.

A Hessian squares the design's condition number, so float64 loses a timestamp beside the intercept,
or two large and nearly equal prices. Such a column is replaced, row by row, by what is left of it
after a regression on the others. If nothing is left, it is dropped.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from cfsm_sklearn._linear.design import Design
from cfsm_sklearn._linear.losses import ROUNDING
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array

#: A column is replaced if the others leave less than this share of its sum of squares.
DEPENDENT = 1e-7
#: Columns that are dependent to this relative error, in every row, count as exactly dependent.
EXACT = 1e-12
#: Under an L2 penalty, what they leave must also be mere rounding error, or this small beside the
#: root of the penalty along it. Dropping it then costs its square times the mean squared residual.
NEGLIGIBLE = 1e-10
MAX_ROUNDS = 4


class Basis(NamedTuple):
    #: A step ``v`` in the new variables moves the weights by ``v @ matrix.T``.
    matrix: Array
    #: One column for each direction of the weights that changes no row's score.
    null_space: Array
    #: Whether only the intercept's meaning changes, so that L1 and bounds stay as they are.
    only_centres: bool = False

    def holds_for(self, objective: LinearObjective, design: Design) -> bool:
        return not self.null_space.size or bool(_are_null(objective, design, self.null_space).all())

    def without_null(self, w: Array, penalty: Penalty) -> Array:
        """The weights of least L2 penalty that give the same scores."""
        if not self.null_space.size:
            return w
        count, spread = penalty.n_features, 1.0 if penalty.spread is None else penalty.spread
        null = self.null_space[:count].T * spread
        lengths = np.linalg.norm(null, axis=1, keepdims=True)
        parts = np.linalg.lstsq((null / lengths).T, (w[:, :count] * spread).T)[0] / lengths
        return w - (self.null_space @ parts).T

    def align(self, penalty: Penalty) -> Basis:
        """Return a basis with the same scores, whose steps keep the least L2 penalty for theirs."""
        return self._replace(matrix=self.without_null(self.matrix.T, penalty).T.copy())


def find_basis(objective: LinearObjective) -> Basis | None:
    """None if the features' own coordinates cannot be improved on."""
    matrix, gram = np.eye(objective.width), _gram(objective, None)
    used, size = np.flatnonzero(gram.diagonal()), np.sqrt(gram.diagonal())
    if not objective.penalty.is_smooth:
        return _make_centring(gram) if objective.intercept else None
    replaced = null = np.zeros(objective.width, bool)
    for number in range(MAX_ROUNDS):
        # The first regression is as inexact as the matrix that it came from, so it is refined.
        columns = used[~null[used]]
        others, dependent, coef = _regressions(gram, columns, replaced & (number == 1))
        if not len(dependent):
            break
        matrix[:, dependent] -= matrix[:, others] @ coef
        replaced = replaced | np.isin(np.arange(objective.width), dependent)
        if number:
            null = null | _snap_to_null(objective, matrix, dependent, size)
        gram = _gram(objective, matrix)
    if not replaced.any():
        return None
    return Basis(matrix[:, ~null], matrix[:, null]).align(objective.penalty)


def _gram(objective: LinearObjective, matrix: Array | None) -> Array:
    def block(terms: Terms) -> Found:
        design = terms.design if matrix is None else terms.design.transformed(matrix)
        return Found([design.grams(terms.weight[None])[0]])

    objective.count(objective.size)
    return objective.sweep(block).sums[0]


def _make_centring(gram: Array) -> Basis | None:
    mean = gram[-1] / gram[-1, -1]
    far = mean * gram[-1] > (1 - DEPENDENT) * gram.diagonal()
    if not far[:-1].any():
        return None
    matrix = np.eye(len(gram))
    matrix[-1, :-1] = -(mean * far)[:-1]
    return Basis(matrix, matrix[:, :0], only_centres=True)


def _regressions(gram: Array, columns: Array, again: Array) -> tuple[Array, Array, Array]:
    """Independent columns, the dependent ones with those of ``again``, and their coefficients."""
    candidates = columns[~again[columns] & (gram.diagonal()[columns] > 0)]
    scale = np.sqrt(gram.diagonal()[candidates])
    scaled = gram[np.ix_(candidates, candidates)] / scale / scale[:, None]
    factor, order, rank, _ = lapack.dpstrf(scaled, tol=DEPENDENT)
    kept = order[:rank] - 1
    others, upper = candidates[kept], factor[:rank, :rank]
    dependent = np.setdiff1d(columns, others)
    cross = gram[np.ix_(others, dependent)] / scale[kept, None]
    coef = solve_triangular(upper, solve_triangular(upper, cross, trans="T"))
    return others, dependent, coef / scale[kept, None]


def _snap_to_null(objective: LinearObjective, matrix: Array, columns: Array, size: Array) -> Array:
    """Which of these columns of ``matrix`` are null vectors. Their stray entries become 0."""
    vectors = matrix[:, columns]
    share = np.abs(vectors) * size[:, None]
    vectors = vectors * (share > 1e-10 * share.max(axis=0))
    found = objective.sweep(lambda terms: Found([1 * ~_are_null(objective, terms.design, vectors)]))
    is_null, null = found.sums[0] == 0, np.zeros(len(matrix), bool)
    matrix[:, columns[is_null]], null[columns[is_null]] = vectors[:, is_null], True
    return null


def _are_null(objective: LinearObjective, design: Design, vectors: Array) -> Array:
    holds, penalty = np.ones(vectors.shape[1], bool), objective.penalty
    most = NEGLIGIBLE * np.sqrt(penalty.ridge @ vectors**2) if penalty.l2 else np.inf
    for rows, _ in design.chunks():
        size = np.abs(rows) @ np.abs(vectors)
        allowed = np.maximum(np.minimum(EXACT * size, most), ROUNDING * size)
        holds &= (np.abs(rows @ vectors) <= allowed).all(axis=0)
    return holds
