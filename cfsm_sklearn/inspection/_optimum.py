"""An objective in as few columns as it needs, and its optimum to more digits than ``tol``."""

from __future__ import annotations

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import safe_sparse_dot

from cfsm_sklearn._feedback import warn
from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._linear.design import design_of
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._linear.progress import Goal, Stop
from cfsm_sklearn._linear.stage import MAX_EPOCHS, solve
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._rows.batch import stack_batches
from cfsm_sklearn._typing import Array, Table

#: The most weights whose Hessian is formed.
MAX_DIRECT = 3000
#: Gaps in the units of ``tol``: one that is as good as exact, and the most that passes in silence.
EXACT, TOLERABLE = 1e-13, 1e-6
#: A column is large if its sum of squares is this many times the median.
LARGE = 1e6


def reduce_problem(objective: LinearObjective, w: Array) -> tuple[LinearObjective, Array]:
    """The same problem in the columns in use, or in the span of the rows if that is small."""
    if objective.size <= objective.rows.max_take:
        objective.blocks()  # one copy costs less than many trips to a cluster
    used = (objective.usage > 0) | w[:, : objective.n_features].any(axis=0)
    if 2 * np.count_nonzero(used) <= len(used) or (w.size > MAX_DIRECT and not used.all()):
        objective = objective.on_columns(np.flatnonzero(used))
        w = w[:, np.append(used, [True] * objective.intercept).astype(bool)]
    penalty, is_few = objective.penalty, (objective.size + 1) * len(w) <= MAX_DIRECT
    is_wide = objective.n_features > 2 * objective.size or w.size > MAX_DIRECT
    if is_few and is_wide and penalty.is_smooth and penalty.l2:
        return _in_row_space(objective, w)
    return objective, w


def polish(objective: LinearObjective, w: Array, gap: float = EXACT) -> Array:
    unit, solution = objective.null.unit, None
    if objective.null.is_attained or not objective.intercept:
        goal = Goal(gap * unit, objective.n_evals + objective.size * MAX_EPOCHS)
        solution = solve(evolve(objective), w, goal).solution
    if solution is None or solution.stop is Stop.NO_MINIMUM:
        raise ValueError(
            "The loss has no minimum on these rows, so there is no model to inspect. Either the "
            "features separate some classes or targets of 0 from the rest, which alpha above 0 "
            "mends, or every target is 0."
        )
    if not solution.gap <= max(gap, TOLERABLE) * unit:
        warn(
            f"The optimum was only found to a gap of {solution.gap / unit:.2g}, so these figures "
            "may be inexact. Raise alpha, or scale the features.",
            ConvergenceWarning,
        )
    return solution.w


def features_of(objective: LinearObjective) -> Table:
    """All its rows as one matrix, without the intercept's column."""
    blocks = [terms.design.table() for terms in objective.blocks()]
    return stack_batches(blocks)[:, : objective.n_features]


def _in_row_space(objective: LinearObjective, w: Array) -> tuple[LinearObjective, Array]:
    """Under an L2 penalty the coefficients are a mixture of the rows, with or without any one."""
    rows, intercept = features_of(objective), objective.intercept
    # Products of rows would lose the other columns beside one such as a timestamp, so it is kept.
    squares = (rows * rows).sum(axis=0)
    is_large = squares > LARGE * np.median(squares[squares > 0])
    large, others = np.flatnonzero(is_large), np.flatnonzero(~is_large)
    rows = rows[:, others]
    values, vectors = np.linalg.eigh(safe_sparse_dot(rows, rows.T, dense_output=True))
    kept = values > 1e-13 * values[-1]
    mixing = vectors[:, kept] / np.sqrt(values[kept])

    def rotate(x: Table) -> Array:
        mixed = safe_sparse_dot(x[:, others], rows.T, dense_output=True) @ mixing
        return np.hstack([mixed, x[:, large] @ np.eye(len(large))])

    def view(terms: Terms) -> Terms:
        return terms.with_design(design_of(rotate(terms.design.table()), intercept))

    rank = mixing.shape[1] + len(large)
    smaller = objective.view_through(
        view,
        penalty=Penalty(0.0, objective.penalty.l2, None, rank, intercept),
        usage=np.full(rank, objective.size),
        n_features=rank,
        width=rank + intercept,
    )
    return smaller, np.hstack([rotate(w), w[:, objective.n_features :]])
