"""``alpha_path``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.penalty import Penalty
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._leave_one_out import (
    N_PROBES,
    N_PROBES_BY_ID,
    enough_for_a_step,
    mean_loss,
)
from cfsm_sklearn.inspection._left_out import LeftOut
from cfsm_sklearn.inspection._optimum import polish, reduce_problem
from cfsm_sklearn.inspection._subject import Subject, inspecting
from cfsm_sklearn.inspection._tables import Table, new_axes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Enough to find the best part of the range, though their noise raises the mean loss.
FEW_PROBES = 24
#: A mean loss is reliable if rows of at most this share of the weight are not.
MAX_UNRELIABLE = 0.01


def alpha_path(estimator: Any, alphas: Any = None, *, by: str | bool | None = None) -> AlphaPath:
    """The leave-one-out loss at each of several ``alphas``, to choose one by.

    Parameters
    ----------
    estimator : CSVRGClassifier, CSVRGRegressor or IncrementalPipeline
        A fitted linear model that holds its rows. Its own ``alpha`` and ``C`` play no part.
    alphas : array-like of positive numbers, optional
        By default, 19 values from 1e-7 to 100, and then two more, halfway to the best one's
        neighbours. With an L1 penalty, they end at the least value that makes every coefficient 0.
    by : str or True, optional
        Leave out all the rows of an id together: the name of an id, or True for plain ids.

    Returns
    -------
    AlphaPath

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.inspection import alpha_path
    >>> model = CSVRGRegressor().fit(*load_diabetes(return_X_y=True))
    >>> alpha_path(model, [1e-5, 1e-3, 1e-1]).best_alpha
    1e-05
    """
    with inspecting(estimator, "alpha_path") as subject:
        subject.refuse_supervised_steps("Use GridSearchCV, which refits it.")
        groups = subject.groups(by)
        subject.has_C, l1_ratio = False, subject.model.regularisation.l1_ratio
        parts = [reduce_problem(_at(one, 1.0, l1_ratio), w) for one, w in subject.objectives()]
        path = _Path(subject, [objective for objective, _ in parts], l1_ratio, groups)
        if alphas is None:
            alphas = _default_alphas(parts, l1_ratio)
            best = path.search(alphas)
            place = alphas.searchsorted(best)
            between = np.sqrt(best * np.r_[alphas[:place][-1:], alphas[place + 1 :][:1]])
            best, alphas = path.search(between), np.union1d(alphas, between)
        else:
            best = path.search(alphas := _check_alphas(alphas))
        points = [path.points[alpha] for alpha in alphas]
        losses, reliable = zip(*((point.loss, point.is_reliable) for point in points), strict=True)
        return AlphaPath(
            alphas, np.array(losses), np.array(reliable), int(np.argmax(alphas == best))
        )


class _Point(NamedTuple):
    loss: float
    is_reliable: bool
    #: Of each objective.
    optima: list[Array]
    #: Whether more work would change nothing.
    is_final: bool


class _Path:
    def __init__(
        self,
        subject: Subject,
        objectives: list[LinearObjective],
        l1_ratio: float,
        groups: Array | None,
    ) -> None:
        self._subject, self._objectives = subject, objectives
        self._l1_ratio, self._groups = l1_ratio, groups
        self.points: dict[float, _Point] = {}

    def search(self, alphas: Array) -> float:
        """Measure these values too, and return the best of all."""
        points = self.points
        for alpha in np.unique(alphas)[::-1].tolist():
            starts = [objective.baseline() for objective in self._objectives]
            if stronger := [one for one in points if one > alpha]:
                starts = points[min(stronger)].optima
            points[alpha] = self._measure(alpha, starts, refines=False)
        # One step, or few probes, can err either way, and most under a weak penalty. So a value
        # wins only once it and the next one down have many probes and their doubtful rows refitted.
        while True:
            best = min(points, key=lambda one: np.nan_to_num(points[one].loss, nan=np.inf))
            weaker = max((one for one in points if one < best), default=best)
            if points[best].is_final and points[weaker].is_final:
                return best
            alpha = weaker if points[best].is_final else best
            points[alpha] = self._measure(alpha, points[alpha].optima, refines=True)

    def _measure(self, alpha: float, starts: list[Array], refines: bool) -> _Point:
        parts, n_probes = [], FEW_PROBES
        if refines:
            n_probes = N_PROBES if self._groups is None else N_PROBES_BY_ID
        for objective, w in zip(self._objectives, starts, strict=True):
            objective = _at(objective, alpha, self._l1_ratio)
            if not refines:
                w = polish(objective, w, enough_for_a_step(objective))
            parts.append(LeftOut(self._subject, objective, w, self._groups, n_probes))
            if refines:
                parts[-1].refine()
        loss, is_reliable = _score(self._subject, parts)
        has_few_probes = bool(parts[0].newton.inverse.n_probes)
        return _Point(
            loss=loss,
            is_reliable=is_reliable,
            optima=[part.newton.w for part in parts],
            is_final=refines or not (has_few_probes or any(part.is_doubtful for part in parts)),
        )


def _at(objective: LinearObjective, alpha: float, l1_ratio: float) -> LinearObjective:
    old = objective.penalty
    penalty = Penalty(
        alpha * l1_ratio, alpha * (1 - l1_ratio), old.bounds, old.n_features, old.intercept
    )
    return objective.variant(penalty=penalty)


def _score(subject: Subject, parts: list[LeftOut]) -> tuple[float, bool]:
    losses, weight = np.sum([part.losses() for part in parts], axis=0), subject.weight
    doubtful = ~np.all([part.reliable | part.is_last for part in parts], axis=0)
    return mean_loss(losses, weight), weight @ doubtful <= MAX_UNRELIABLE * weight.sum()


def _default_alphas(parts: list[tuple[LinearObjective, Array]], l1_ratio: float) -> Array:
    if not l1_ratio:
        return np.logspace(-7, 2, 19)
    slopes = []
    for objective, _ in parts:
        null = polish(_at(objective, 1e100, l1_ratio), objective.baseline())
        gradient = objective.full_gradient(null)[:, : objective.n_features] / objective.total_weight
        slopes.append(np.abs(gradient).max(initial=1e-12))
    return max(slopes) / l1_ratio * np.logspace(-4.5, 0, 19)


def _check_alphas(alphas: Any) -> Array:
    values = np.array(alphas, float)
    if values.ndim != 1 or not len(values) or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"alphas must be a list of finite numbers above 0. Got {alphas!r}.")
    return values


class AlphaPath(Table):
    """What :func:`alpha_path` returns.

    Attributes
    ----------
    alphas : ndarray
        In the order given.
    losses : ndarray
        The weighted mean leave-one-out loss at each.
    reliable : ndarray of bool
        Whether the rows whose answer is not reliable there have at most 1% of the weight.
    best_alpha : float
        That of the lowest loss.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.inspection import alpha_path
    >>> model = CSVRGRegressor().fit([[0], [1], [2], [3]], [0, 1, 2, 4])
    >>> alpha_path(model, [0.1, 100]).losses.round(2).tolist()
    [0.25, 1.92]
    """

    def __init__(self, alphas: Array, losses: Array, reliable: Array, best: int) -> None:
        self.alphas, self.losses, self.reliable = alphas, losses, reliable
        self.best_alpha, self._best = float(alphas[best]), best
        self._index, self._columns = {"alpha": alphas}, {"loss": losses, "reliable": reliable}

    def plot(self) -> Figure:
        """The loss against ``alpha``."""
        axes, order, doubtful = new_axes(), np.argsort(self.alphas), ~self.reliable
        axes.semilogx(self.alphas[order], self.losses[order], ".-")
        if doubtful.any():
            axes.plot(self.alphas[doubtful], self.losses[doubtful], "x", label="not reliable")
        axes.axvline(self.best_alpha, color="grey", linestyle=":", label="best")
        axes.set(xlabel="alpha", ylabel="mean leave-one-out loss")
        axes.legend()
        return axes.figure

    def _summary(self) -> tuple[str, Array, list[str]]:
        notes = []
        if len(self.alphas) > 1 and self.best_alpha in (self.alphas.min(), self.alphas.max()):
            notes.append("That is at an end of the range, so a value beyond it may be better.")
        if not self.reliable[self._best]:
            notes.append("The lowest loss is a rough one, so check that value on held-out rows.")
        title = f"The leave-one-out loss is lowest at alpha={self.best_alpha:.3g}."
        return title, np.arange(len(self.alphas)), notes
