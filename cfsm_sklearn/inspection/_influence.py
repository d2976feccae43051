"""``row_influence``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cfsm_sklearn._linear.objective import Found
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._hessian import Factored, weigh_roots
from cfsm_sklearn.inspection._leave_one_out import reliability_notes, row_index
from cfsm_sklearn.inspection._left_out import LeftOut
from cfsm_sklearn.inspection._optimum import polish, reduce_problem
from cfsm_sklearn.inspection._subject import Subject, inspecting
from cfsm_sklearn.inspection._tables import Table, by_target, counted, new_axes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Here the probes only correct for a row's leverage.
N_PROBES = 100


def row_influence(estimator: Any, X: Any, y: Any) -> RowInfluence:
    """For every held row, how the mean loss on ``(X, y)`` would change without it.

    Parameters
    ----------
    estimator : CSVRGClassifier, CSVRGRegressor or IncrementalPipeline
        A fitted linear model that holds its rows.
    X, y
        Rows whose labels you trust, such as a validation set, or one prediction that went wrong.

    Returns
    -------
    RowInfluence

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.inspection import row_influence
    >>> model = CSVRGRegressor().fit([[0], [1], [2], [3], [4]], [0, 1, 9, 3, 4])
    >>> int(row_influence(model, [[1.5], [2.5]], [1.5, 2.5]).changes.argmin())
    2
    """
    with inspecting(estimator, "row_influence") as subject:
        subject.refuse_supervised_steps("Wrap it in FrozenEstimator, fitted on other rows.")
        objectives, batch = subject.objectives(), subject.other_rows(X, y)
        parts, changes = [], np.zeros(subject.rows.size)
        for objective, w in objectives:
            objective, w = reduce_problem(objective, w)
            parts.append(LeftOut(subject, objective, polish(objective, w), None, N_PROBES))
            test = objective.view_rows(batch).with_weight(batch.weight / batch.size)
            changes += _changes(parts[-1], test, subject.serials)
        return RowInfluence(subject, parts, changes)


def _changes(left_out: LeftOut, test: Terms, serials: Array) -> Array:
    """To second order in each row's step, or to first order where the Hessian is not formed."""
    newton, duals = left_out.newton, left_out.steps.duals
    objective, w, inverse = newton.objective, newton.w, newton.inverse
    loss, curvature = objective.loss, None
    direction = inverse.solve(test.design.rmatvec(test.derivatives(loss, w)[0] * test.weight))
    slopes = np.array([np.vdot(direction, gradient) for gradient in newton.gradients])
    if isinstance(inverse, Factored):
        curvature = np.zeros(inverse.root.shape[2:] * 2)
        for terms, design in newton.chunks(test):
            rows = weigh_roots(loss, terms, w).transpose(2, 0, 1) @ inverse.whiten(design)
            curvature += np.tensordot(rows, rows, ([0, 1], [0, 1]))

    def block(terms: Terms) -> Found:
        own = duals[:, serials.searchsorted(terms.serial)]
        shares = newton.removal.factors(objective, terms, terms.size).coefficients()[:, 1:]
        change = (terms.design.matvec(direction) * own).sum(axis=0) - shares @ slopes[1:]
        if curvature is not None:
            steps = newton.whiten_steps(terms, own)
            change += np.concatenate([np.vecdot(step @ curvature, step) for step in steps]) / 2
        return Found([[change]])

    changes = np.concatenate(left_out.every_row.sweep(block).sums[0])
    changes[np.isinf(left_out.steps.errors)] = np.nan
    before = test.total_loss(loss, w)
    left_out.refine(lambda rows, refit: changes.put(rows, test.total_loss(loss, refit) - before))
    return changes


class RowInfluence(Table):
    """What :func:`row_influence` returns. It prints the rows that do the most harm.

    Attributes
    ----------
    changes : ndarray
        For each held row, in the order of ``held_rows()``: the mean loss on the given rows without
        it, less that with it. Negative means that the row does harm. NaN for the last row of a
        class, or where the other rows do not determine the model.
    reliable : ndarray of bool
        As in :class:`LeaveOneOut`, but a long step may also be off by a quarter of its length.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.inspection import row_influence
    >>> model = CSVRGRegressor().fit([[0], [1], [2], [3]], [0, 1, 2, 4])
    >>> row_influence(model, [[1]], [1]).to_frame().columns.tolist()
    ['y', 'change', 'reliable']
    """

    def __init__(self, subject: Subject, parts: list[LeftOut], changes: Array) -> None:
        self.changes = np.where(subject.weight > 0, changes, 0.0)
        self.reliable = np.all([part.reliable | part.is_in_proportion for part in parts], axis=0)
        self._n_probes, self._index = parts[0].newton.inverse.n_probes, row_index(subject)
        y = by_target("y", subject.targets.decode(subject.y))
        self._columns = {**y, "change": self.changes, "reliable": self.reliable}

    def plot(self) -> Figure:
        """A histogram of the changes, with a logarithmic count that shows the few large ones."""
        axes = new_axes()
        axes.hist(self.changes[np.isfinite(self.changes)], bins=60, log=True)
        axes.axvline(0, color="grey", linestyle=":")
        axes.set(xlabel="change in the mean loss without the row (negative: it does harm)")
        axes.set(ylabel="rows")
        axes.ticklabel_format(axis="x", scilimits=(-2, 3))
        return axes.figure

    def _summary(self) -> tuple[str, Array, list[str]]:
        title = (
            f"Of {counted(len(self.changes), 'row')}, {np.count_nonzero(self.changes < 0):,} raise "
            "the loss on the given rows. The most harmful:"
        )
        worst = np.argsort(self.changes, kind="stable")[:10]
        return title, worst, reliability_notes(self.reliable, self._n_probes)
