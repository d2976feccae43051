"""``alpha_path``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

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
from cfsm_sklearn.inspection._optimum import polished, reduced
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
        By default, 19 values from 1e-7 to 100. With an L1 penalty, 19 that end at the least value
        that makes every coefficient 0.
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
        many_probes = N_PROBES if groups is None else N_PROBES_BY_ID
        subject.has_C, l1_ratio = False, subject.model.regularisation.l1_ratio
        parts = [reduced(_at(one, 1.0, l1_ratio), w) for one, w in subject.objectives()]
        alphas = _default_alphas(parts, l1_ratio) if alphas is None else _checked(alphas)
        losses, reliable = np.empty(len(alphas)), np.empty(len(alphas), bool)
        optima, (is_final, has_few_probes) = {}, np.zeros((2, len(alphas)), bool)

        def measure(place: int, starts: list[Array], refines: bool) -> list[Array]:
            left_out = []
            for (objective, _), w in zip(parts, starts, strict=True):
                objective = _at(objective, alphas[place], l1_ratio)
                w = w if refines else polished(objective, w, enough_for_a_step(objective))
                n_probes = many_probes if refines else FEW_PROBES
                left_out.append(LeftOut(subject, objective, w, groups, n_probes))
                if refines:
                    left_out[-1].refine()
            losses[place], reliable[place] = _scored(subject, left_out)
            has_few_probes[place] = not refines and left_out[0].newton.inverse.n_probes
            is_rough = has_few_probes[place] or any(part.is_doubtful for part in left_out)
            is_final[place] = refines or not is_rough
            return [part.newton.w for part in left_out]

        starts = [objective.baseline() for objective, _ in parts]
        for place in (order := np.argsort(-alphas).tolist()):
            starts = optima[place] = measure(place, starts, refines=False)
        # One step flatters a weak penalty, so a value wins only with its doubtful rows refitted.
        # Few probes do the opposite, so it must also beat the next value down with many.
        while True:
            best = int(np.nan_to_num(losses, nan=np.inf).argmin())
            weaker = order[min(order.index(best) + 1, len(order) - 1)]
            if is_final[best] and not has_few_probes[weaker]:
                return AlphaPath(alphas, losses, reliable, best)
            place = weaker if is_final[best] else best
            measure(place, optima[place], refines=True)


def _at(objective: LinearObjective, alpha: float, l1_ratio: float) -> LinearObjective:
    old = objective.penalty
    penalty = Penalty(
        alpha * l1_ratio, alpha * (1 - l1_ratio), old.bounds, old.n_features, old.intercept
    )
    return objective.variant(penalty=penalty)


def _scored(subject: Subject, parts: list[LeftOut]) -> tuple[float, bool]:
    losses, weight = np.sum([part.losses() for part in parts], axis=0), subject.weight
    doubtful = ~np.all([part.reliable | part.is_last for part in parts], axis=0)
    return mean_loss(losses, weight), weight @ doubtful <= MAX_UNRELIABLE * weight.sum()


def _default_alphas(parts: list[tuple[LinearObjective, Array]], l1_ratio: float) -> Array:
    if not l1_ratio:
        return np.logspace(-7, 2, 19)
    slopes = []
    for objective, _ in parts:
        null = polished(_at(objective, 1e100, l1_ratio), objective.baseline())
        gradient = objective.full_gradient(null)[:, : objective.n_features] / objective.total_weight
        slopes.append(np.abs(gradient).max(initial=1e-12))
    return max(slopes) / l1_ratio * np.logspace(-4.5, 0, 19)


def _checked(alphas: Any) -> Array:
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
