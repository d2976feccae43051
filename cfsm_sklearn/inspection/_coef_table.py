"""``coef_table``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from cfsm_sklearn._estimators.params import BOOLEAN, POSITIVE
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._covariance import Estimates, estimates
from cfsm_sklearn.inspection._subject import Subject, inspecting
from cfsm_sklearn.inspection._tables import Table, counted, new_axes, shown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The most lines to print or plot.
MAX_LINES = 60


def coef_table(
    estimator: Any, *, robust: bool = False, by: str | bool | None = None, level: float = 0.95
) -> CoefTable:
    """Standard errors, confidence intervals and p-values of the coefficients.

    They are those of statsmodels at ``alpha=0``. Under a penalty they show how much the penalised
    coefficients would vary from sample to sample, and leave out the penalty's bias.

    Parameters
    ----------
    estimator : CSVRGClassifier, CSVRGRegressor or IncrementalPipeline
        A fitted linear model that holds its rows.
    robust : bool, default=False
        Use the sandwich estimate (HC0), which does not assume the loss's own variance. Choose it
        with class weights or a half-life.
    by : str or True, optional
        Cluster the sandwich estimate: the name of an id, or True for plain ids.
    level : float, default=0.95
        Of the intervals.

    Returns
    -------
    CoefTable

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.inspection import coef_table
    >>> model = CSVRGRegressor(alpha=0).fit([[0], [1], [2], [3]], [0.1, 0.9, 2.1, 2.9])
    >>> coef_table(model).std_error.round(3).tolist()
    [0.106, 0.057]
    """
    if not POSITIVE.accepts(level) or level >= 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95. Got {level!r}.")
    if not BOOLEAN.accepts(robust):
        raise ValueError(f"robust must be True or False. Got {robust!r}.")
    with inspecting(estimator, "coef_table") as subject:
        groups = subject.groups(by)
        parts = [estimates(subject, *part, robust, groups) for part in subject.objectives()]
        kind = "Clustered" if groups is not None else "Robust" if robust else "Classical"
        return CoefTable(subject, parts, kind, level)


class CoefTable(Table):
    """What :func:`coef_table` returns.

    Each array has one entry for each of ``features``. With more than two classes, or with several
    targets, it has one line for each of those. A coefficient that is collinear, or that L1 or a
    bound holds in place, has NaN for all but ``coef``.

    Attributes
    ----------
    features : list of str
        Their names, after "intercept" if there is one.
    coef : ndarray
        At the exact optimum, so within ``tol`` of the estimator's own.
    std_error, lower, upper : ndarray
    p_value : ndarray
        Two-sided, for a coefficient of 0.
    collinear : list of str
        The features that the rows cannot tell apart from a mixture of the others.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.inspection import coef_table
    >>> model = CSVRGRegressor().fit([[0], [1], [2], [3]], [0, 1, 2, 4])
    >>> coef_table(model).features
    ['intercept', 'x0']
    """

    def __init__(self, subject: Subject, parts: list[Estimates], kind: str, level: float) -> None:
        shift, labels = int(subject.model.has_intercept), subject.labels
        self.features = ["intercept"] * shift + subject.feature_names
        coef, error, is_collinear = (
            np.roll(np.vstack([part[field] for part in parts]), shift, axis=1) for field in range(3)
        )
        freedom = np.vstack([np.full((len(part.coef), 1), part.freedom) for part in parts])
        margin = stats.t.ppf((1 + level) / 2, freedom) * error
        p_value = 2 * stats.t.sf(np.abs(coef / error), freedom)
        arrays = coef, error, coef - margin, coef + margin, p_value
        self.coef, self.std_error, self.lower, self.upper, self.p_value = (
            array[0] if len(array) == 1 else array for array in arrays
        )
        self.collinear = [self.features[j] for j in np.flatnonzero(is_collinear.any(axis=0))]
        names = "coef", "std_error", "lower", "upper", "p_value"
        self._columns = {name: array.ravel() for name, array in zip(names, arrays, strict=True)}
        self._index = {"feature": np.tile(np.array(self.features, object), len(coef))}
        if len(coef) > 1:
            outputs = np.arange(len(coef))
            outputs = labels.decode(np.array(subject.model.active)) if labels else outputs
            self._index = {
                "class" if labels else "target": outputs.repeat(coef.shape[1]),
                **self._index,
            }
        self._n_held = int(np.count_nonzero(np.isnan(error) & ~is_collinear))
        self._alpha, self._level = subject.model.alpha, level
        rows = counted(subject.rows.size, "row")
        self._title = f"{kind} standard errors from {rows}, with {100 * level:g}% intervals."
        if labels and len(coef) == 1:
            second = labels.decode(np.array(subject.model.active[1:])).tolist()[0]
            self._title += f" Coefficients are for the log-odds of class {shown(second)}."

    def plot(self) -> Figure:
        """The intervals. Of very many, those with the lowest p-values."""
        columns = self._columns
        lines = np.sort(np.argsort(columns["p_value"], kind="stable")[:MAX_LINES])
        coef, places = columns["coef"][lines], np.arange(len(lines))
        parts = zip(*(column[lines].tolist() for column in self._index.values()), strict=True)
        names = [": ".join(map(shown, name)) for name in parts]
        axes = new_axes(1.4 + 0.22 * len(lines), 5 + 0.08 * max(map(len, names)))
        known = np.isfinite(margin := columns["upper"][lines] - coef)
        axes.errorbar(coef[known], places[known], xerr=margin[known], fmt="o", markersize=4)
        if not known.all():  # a bare dot would pass for a very narrow interval
            axes.plot(coef[~known], places[~known], "x", color="grey", label="no standard error")
            axes.figure.legend(loc="outside upper right")
        axes.axvline(0, color="grey", linestyle=":")
        axes.set_yticks(places, names, parse_math=False)
        axes.set(xlabel=f"coefficient, with its {100 * self._level:g}% interval")
        axes.set(ylim=(len(lines) - 0.5, -0.5))
        return axes.figure

    def _summary(self) -> tuple[str, Array, list[str]]:
        count, notes = self.coef.size, []
        if count > MAX_LINES:
            notes.append(f"And {count - MAX_LINES:,} more: see to_frame().")
        if self.collinear:
            names = ", ".join(map(shown, self.collinear[:20])) + ", …" * (len(self.collinear) > 20)
            notes.append(
                f"Collinear, so without standard errors: {names}. Drop one column of each such "
                "set, as OneHotEncoder(drop='first') does."
            )
        if self._n_held:
            held = counted(self._n_held, "coefficient")
            notes.append(f"No standard error for {held} that no row uses, or held at 0 or a bound.")
        if self._alpha:
            notes.append(
                f"The intervals leave out the bias of the penalty, alpha={self._alpha:.3g}."
            )
        return self._title, np.arange(min(count, MAX_LINES)), notes
