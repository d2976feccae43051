"""``leave_one_out``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._left_out import LeftOut
from cfsm_sklearn.inspection._optimum import EXACT, polish, reduce_problem
from cfsm_sklearn.inspection._subject import Subject, inspecting
from cfsm_sklearn.inspection._tables import Table, by_target, counted, new_axes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: An id needs more, because every pair of its rows adds its own noise.
N_PROBES, N_PROBES_BY_ID = 200, 450


def leave_one_out(estimator: Any, *, by: str | bool | None = None) -> LeaveOneOut:
    """Predict every held row with the model that lacks it, without fitting all those models.

    Each answer is one Newton step from the optimum, which is exact for ridge regression. The rows
    for which that step is least certain are refitted. A pipeline's transformers stay as they are,
    so one that learns from ``y`` is refused.

    Parameters
    ----------
    estimator : CSVRGClassifier, CSVRGRegressor or IncrementalPipeline
        A fitted linear model that holds its rows.
    by : str or True, optional
        Leave out all the rows of an id together: the name of an id, or True for plain ids.

    Returns
    -------
    LeaveOneOut

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from cfsm_sklearn import CSVRGClassifier
    >>> from cfsm_sklearn.inspection import leave_one_out
    >>> X, y = load_iris(return_X_y=True)
    >>> y[7] = 2
    >>> int(leave_one_out(CSVRGClassifier(alpha=0.01).fit(X, y)).losses.argmax())
    7
    """
    with inspecting(estimator, "leave_one_out") as subject:
        subject.refuse_supervised_steps("Use model_selection.cross_val_predict, which refits it.")
        groups = subject.groups(by)
        return LeaveOneOut(subject, leave_out(subject, groups), groups)


def leave_out(subject: Subject, groups: Array | None) -> list[LeftOut]:
    """Find every row's scores without its group, for each of the objectives."""
    parts, n_probes = [], N_PROBES if groups is None else N_PROBES_BY_ID
    for objective, w in subject.objectives():
        objective, w = reduce_problem(objective, w)
        if subject.gap > (gap := enough_for_a_step(objective)):
            w = polish(objective, w, gap)
        parts.append(LeftOut(subject, objective, w, groups, n_probes))
        parts[-1].refine()
    return parts


def enough_for_a_step(objective: LinearObjective) -> float:
    """A gap that the Newton step closes too, with an error far below one row's effect."""
    is_smooth = objective.penalty.is_smooth and objective.loss.is_self_concordant
    return min(1e-6, 0.03 / objective.size) if is_smooth and objective.penalty.l2 else EXACT


def mean_loss(losses: Array, weight: Array) -> float:
    is_known = np.isfinite(losses)
    return float(losses[is_known] @ weight[is_known] / weight[is_known].sum())


def row_index(subject: Subject) -> dict[str, Array]:
    return subject.ids() or {"row": np.arange(subject.rows.size)}


def reliability_notes(reliable: Array, n_probes: int | None) -> list[str]:
    notes = [f"Leverages are estimated from {n_probes} random probes."] if n_probes else []
    if count := int(np.count_nonzero(~reliable)):
        notes.append(f"The answer is not reliable for {counted(count, 'row')}: see `reliable`.")
    return notes


class LeaveOneOut(Table):
    """What :func:`leave_one_out` returns. It prints the rows of highest loss.

    Every array has one entry for each held row, in the order of ``held_rows()``.

    Attributes
    ----------
    predictions : ndarray
        From the model that lacks the row: like ``predict_proba`` for a classifier, and like
        ``predict`` for a regressor. NaN where the other rows do not determine it.
    losses : ndarray
        The row's loss under that model, without its weight. It is infinite for the last row of a
        class.
    leverages : ndarray
        How much the row pulls its own prediction, from 0 to 1, or to one less than the number of
        classes.
    errors : ndarray
        An estimate of the error in the row's linear predictor. It is 0 for an exact answer.
    reliable : ndarray of bool
        Whether that error is below 0.25, or for squares and Huber's loss, a quarter of a typical
        residual.
    mean_loss : float
        The weighted mean of the finite ``losses``, which estimates the loss on new rows.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.inspection import leave_one_out
    >>> model = CSVRGRegressor().fit([[0], [1], [2], [3]], [0, 1, 2, 4])
    >>> leave_one_out(model).predictions.round(2).tolist()
    [-0.67, 1.14, 2.57, 3.0]
    """

    def __init__(self, subject: Subject, parts: list[LeftOut], groups: Array | None) -> None:
        scores, is_last = np.vstack([part.scores for part in parts]), parts[0].is_last
        self.predictions = subject.predictions(scores, is_last)
        self.losses = np.sum([part.losses() for part in parts], axis=0)
        self.leverages = np.mean([part.steps.leverages for part in parts], axis=0)
        self.errors = np.max([part.steps.errors for part in parts], axis=0)
        self.reliable = np.all([part.reliable for part in parts], axis=0)
        self.mean_loss = mean_loss(self.losses, subject.weight)
        self._n_probes = parts[0].newton.inverse.n_probes
        self._n_groups = None if groups is None else int(groups.max()) + 1
        predicted = self.predictions
        if subject.labels is not None:
            predicted = subject.labels.classes[predicted.argmax(axis=1)]
            if (is_unknown := np.isnan(self.losses)).any():
                predicted = predicted.astype(object)
                predicted[is_unknown] = None
        self._index = row_index(subject)
        self._columns = {
            **by_target("y", subject.targets.decode(subject.y)),
            **by_target("prediction", predicted),
            "loss": self.losses,
            "leverage": self.leverages,
            "reliable": self.reliable,
        }

    def plot(self) -> Figure:
        """Each row's loss against its leverage. High and to the right, a row does the most harm."""
        axes = new_axes()
        for rows, marker, name in (
            (self.reliable, ".", "reliable"),
            (~self.reliable, "x", "not reliable"),
        ):
            if rows.any():
                points = self.leverages[rows], self.losses[rows]
                axes.plot(*points, marker, alpha=0.6, markersize=5, label=name, rasterized=True)
        axes.set(xlabel="leverage", ylabel="leave-one-out loss")
        if not self.reliable.all():
            axes.legend()
        return axes.figure

    def _summary(self) -> tuple[str, Array, list[str]]:
        way = f"in {counted(self._n_groups, 'group')}" if self._n_groups else "one at a time"
        title = (
            f"{counted(len(self.losses), 'row')} left out {way}. The mean loss is "
            f"{self.mean_loss:.4g}. The highest losses:"
        )
        worst = np.argsort(-self.losses, kind="stable")[:10]
        return title, worst, reliability_notes(self.reliable, self._n_probes)
