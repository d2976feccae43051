"""``coef_table``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from scipy import stats

from cfsm_sklearn._estimators.params import BOOLEAN, POSITIVE, one_of
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._covariance import COLLINEAR, Estimates, choose_method, estimate_errors
from cfsm_sklearn.inspection._subject import Subject, inspecting
from cfsm_sklearn.inspection._tables import Table, counted, new_axes, shown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The most lines to print or plot.
MAX_LINES = 60


def coef_table(
    estimator: Any,
    *,
    robust: bool | Literal["auto"] = "auto",
    by: str | bool | None = None,
    level: float = 0.95,
) -> CoefTable:
    """Give each coefficient's standard error, confidence interval and p-value.

    They are about the true coefficient, so they come from a fit without the penalty or bounds.
    An interval that cannot be right is withheld, and its line has the reason.

    Parameters
    ----------
    estimator : CSVRGClassifier, CSVRGRegressor or IncrementalPipeline
        A fitted linear model that holds its rows.
    robust : "auto" or bool, default="auto"
        "auto" is the sandwich estimate with a correction for small samples, which assumes only
        independent rows. For logistic regression with no weights, it is the classical estimate.
        False is always the classical one, and True the plain sandwich (HC0), as in statsmodels.
    by : str or True, optional
        Allow for dependence among the rows of an id: the name of an id, or True for plain ids.
    level : float, default=0.95
        Of the intervals.

    Returns
    -------
    CoefTable

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.inspection import coef_table
    >>> model = CSVRGRegressor().fit([[0], [1], [2], [3]], [0.1, 0.9, 2.1, 2.9])
    >>> coef_table(model, robust=False).std_error.round(3).tolist()
    [0.106, 0.057]
    """
    check_level(level)
    if not (BOOLEAN | one_of("auto")).accepts(robust):
        raise ValueError(f"robust must be 'auto', True or False. Got {robust!r}.")
    with inspecting(estimator, "coef_table") as subject:
        groups, objectives = subject.groups(by), subject.objectives()
        parts = [estimate_errors(subject, *part, robust, groups) for part in objectives]
        kind = "Classical" if choose_method(subject, robust, groups) == "classical" else "Robust"
        return CoefTable(subject, parts, kind if groups is None else "Clustered", level)


def check_level(level: Any) -> None:
    if not POSITIVE.accepts(level) or level >= 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95. Got {level!r}.")


class CoefTable(Table):
    """What :func:`coef_table` returns.

    Each array has one entry for each of ``features``. With more than two classes, or with several
    targets, it has one line for each of those. A withheld interval has NaN for all but ``coef``.

    Attributes
    ----------
    features : list of str
        Their names, after "intercept" if there is one.
    coef : ndarray
        At the exact optimum, so within ``tol`` of the estimator's own.
    unbiased : ndarray
        The middle of the interval: the estimate without the penalty or bounds. Under "auto", the
        bias that few rows give logistic regression is taken off too, where it matters.
    std_error, lower, upper : ndarray
    p_value : ndarray
        Two-sided, for a coefficient of 0.
    note : ndarray of str
        Why the interval is withheld, or is not about ``coef``. Otherwise it is empty.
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
        coef, estimate, error, freedom, note = (
            np.roll(np.vstack(field), shift, axis=1) for field in zip(*parts, strict=True)
        )
        margin = stats.t.ppf((1 + level) / 2, freedom) * error
        arrays = {
            "coef": coef,
            "std_error": error,
            "lower": estimate - margin,
            "upper": estimate + margin,
            "p_value": 2 * stats.t.sf(np.abs(estimate / error), freedom),
            "unbiased": estimate,
            "note": note,
        }
        lines = [array[0] if len(array) == 1 else array for array in arrays.values()]
        self.coef, self.std_error, self.lower, self.upper, self.p_value = lines[:5]
        self.unbiased, self.note = lines[5:]
        self.collinear = [self.features[j] for j in np.flatnonzero((note == COLLINEAR).any(axis=0))]
        self._columns = {name: array.ravel() for name, array in arrays.items()}
        self._index = {"feature": np.tile(np.array(self.features, object), len(coef))}
        if len(coef) > 1:
            outputs = np.arange(len(coef))
            outputs = labels.decode(np.array(subject.model.active)) if labels else outputs
            self._index = {
                "class" if labels else "target": outputs.repeat(coef.shape[1]),
                **self._index,
            }
        self._level, self._shares_ids = level, kind != "Clustered" and subject.has_repeated_ids()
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
        middle = columns["unbiased"][lines]
        known = np.isfinite(margin := columns["upper"][lines] - middle)
        axes.errorbar(middle[known], places[known], xerr=margin[known], fmt="o", markersize=4)
        if not known.all():  # a bare dot would pass for a very narrow interval
            axes.plot(coef[~known], places[~known], "x", color="grey", label="no standard error")
            axes.figure.legend(loc="outside upper right")
        axes.axvline(0, color="grey", linestyle=":")
        axes.set_yticks(places, names, parse_math=False)
        axes.set(xlabel=f"unbiased coefficient, with its {100 * self._level:g}% interval")
        axes.set(ylim=(len(lines) - 0.5, -0.5))
        return axes.figure

    def _summary(self) -> tuple[str, Array, list[str]]:
        count, notes = self.coef.size, []
        if count > MAX_LINES:
            notes.append(f"And {count - MAX_LINES:,} more: see to_frame().")
        if self.collinear:
            notes.append("Drop one of each collinear set, as OneHotEncoder(drop='first') does.")
        if self._shares_ids:
            notes.append("Some rows share an id. Unless they are independent, pass by=.")
        return self._title, np.arange(min(count, MAX_LINES)), notes
