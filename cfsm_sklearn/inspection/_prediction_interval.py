"""``prediction_interval``."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from sklearn import config_context
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array

from cfsm_sklearn._data.inputs import check_length
from cfsm_sklearn._rows import Batch
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._coef_table import check_level
from cfsm_sklearn.inspection._jackknife import Moves, find_moves, find_top
from cfsm_sklearn.inspection._leave_one_out import leave_out
from cfsm_sklearn.inspection._subject import Subject, inspecting
from cfsm_sklearn.inspection._tables import Table, by_target, counted, new_axes
from cfsm_sklearn.model_selection import cross_val_predict
from cfsm_sklearn.model_selection._steps import is_order_free, list_transformers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: For a pipeline with a step that may fit its own rows better than new ones, as PCA does.
N_FOLDS = 10


def prediction_interval(
    estimator: Any,
    X: Any,
    *,
    level: float = 0.9,
    by: str | bool | None = None,
    sample_weight: Any = None,
) -> PredictionInterval:
    """Give each row of ``X`` a range that its target falls in with a chance of ``level``.

    The ranges come from the leave-one-out residuals of the rows held, by the jackknife+. They
    assume that new rows are drawn as the held ones were, and nothing about the distribution. The
    chance is an average over such rows, and need not hold for each kind of row.

    Parameters
    ----------
    estimator : CSVRGRegressor or IncrementalPipeline
        A fitted linear model that holds its rows.
    X : array, sparse matrix or data frame
    level : float, default=0.9
    by : str or True, optional
        For rows of new ids, leave out all the rows of an id together: the name of an id, or True
        for plain ids.
    sample_weight : array-like of shape (n_samples,), optional
        The exposure of each row of ``X``. If it is given, all weights are read as precision, so
        that a heavier row gets a narrower range.

    Returns
    -------
    PredictionInterval

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.inspection import prediction_interval
    >>> X, y = load_diabetes(return_X_y=True)
    >>> result = prediction_interval(CSVRGRegressor().fit(X[:300], y[:300]), X[300:])
    >>> float(((result.lower <= y[300:]) & (y[300:] <= result.upper)).mean().round(2))
    0.91
    """
    check_level(level)
    with inspecting(estimator, "prediction_interval") as subject:
        if subject.labels is not None:
            raise ValueError("prediction_interval is for regressors. Use predict_proba.")
        groups, x = subject.groups(by), subject.check_features(X)
        count, n_targets = x.shape[0], subject.y.shape[1]
        new = Batch(x, np.ones((count, n_targets)), np.ones(count), np.arange(count))
        means = subject.model.scores(x, subject.targets)
        held_precision, precision, mass = _read_weights(subject, estimator, sample_weight, count)
        moves: list[Moves | None] = [None] * n_targets
        if not isinstance(estimator, Pipeline):
            subject.refuse_supervised_steps("Pass the whole pipeline, which can be refitted.")
        if not all(map(is_order_free, list_transformers(estimator))):
            left_out = _predict_by_folds(estimator, groups).reshape(-1, n_targets).T
        else:
            parts = leave_out(subject, groups)
            left_out = subject.model.family.mean(np.vstack([part.scores for part in parts]))
            if groups is None:
                moves = [find_moves(part, new, subject.serials) for part in parts]
        scale, ends = _Scale(subject.model.family.power), []
        for y, predicted, mean, own in zip(subject.y.T, left_out, means.T, moves, strict=True):
            kept = np.flatnonzero((mass > 0) & np.isfinite(predicted))
            held = _Held(y[kept], predicted[kept], held_precision[kept], mass[kept])
            own = own and own._replace(steps=own.steps[kept])
            ends.append(_find_ends(held, mean, precision, own, scale, level))
        arrays = means, *np.transpose(ends, (1, 2, 0))
        return PredictionInterval(level, *map(subject.targets.decode, arrays))


class _Held(NamedTuple):
    y: Array
    #: By the model that lacks the row.
    predicted: Array
    #: The root of the row's weight, or 1 if weights are not read as precision.
    precision: Array
    #: What decay leaves of the row.
    mass: Array


class _Scale(NamedTuple):
    """The scale on which the variance is even: a root or the log for the Tweedie family."""

    power: float | None

    @property
    def exponent(self) -> float:
        return 1 - (self.power or 0) / 2

    def apply(self, y: Array) -> Array:
        return y**self.exponent / self.exponent if self.exponent else np.log(y)

    def invert(self, values: Array) -> Array:
        if self.power is None:
            return values
        if not self.exponent:
            return np.exp(values)
        return np.maximum(values * self.exponent, 0) ** (1 / self.exponent)

    def differentiate(self, mean: Array) -> Array:
        """Return the derivative of ``apply(mean)`` with respect to the model's score."""
        return np.ones_like(mean) if self.power is None else mean**self.exponent


def _find_ends(
    held: _Held, mean: Array, precision: Array, moves: Moves | None, scale: _Scale, level: float
) -> tuple[Array, Array]:
    tail, total = (1 - level) / 2, held.mass.sum()
    if tail * (total + 1) < 1 - 1e-9:
        raise ValueError(
            f"level={level:g} needs {math.ceil(1 / tail - 1 - 1e-9):,} rows that the others can "
            f"predict, and those held count as {total:.0f}. Lower it, or add rows."
        )
    residuals = (scale.apply(held.y) - scale.apply(held.predicted)) * held.precision
    if moves is not None:
        moves = moves._replace(rows=moves.rows * (scale.differentiate(mean) * precision)[:, None])
    below = -find_top(-residuals, held.mass, tail, moves and moves._replace(rows=-moves.rows))
    if scale.power is not None:
        # Where 0 is a likely target it must be in the range. The top gets the misses that saves.
        zero = _find_likely_zero(held, scale, tail)
        below = np.minimum(below, zero)
        tail = max(tail, 2 * tail - held.mass[residuals < zero].sum() / total)
    above = find_top(residuals, held.mass, tail, moves)
    lower, upper = (scale.invert(scale.apply(mean) + end / precision) for end in (below, above))
    if scale.power is not None:
        lower = np.maximum(lower, mean * np.min(held.y / held.predicted))
    return np.minimum(lower, mean), np.maximum(upper, mean)


def _find_likely_zero(held: _Held, scale: _Scale, tail: float) -> float:
    """Return the residual of a 0 at the highest prediction where its chance is above ``tail``."""
    residuals = -scale.apply(held.predicted) * held.precision
    order = np.argsort(residuals)
    chance = isotonic_regression(1.0 * (held.y[order] == 0), weights=held.mass[order]).x
    return float(residuals[order][chance > tail].min(initial=np.inf))


def _read_weights(
    subject: Subject, estimator: Any, sample_weight: Any, count: int
) -> tuple[Array, Array, Array]:
    """Return the precision of the held rows and the new ones, and the held rows' mass."""
    held, new, mass = np.ones(subject.rows.size), np.ones(count), 1.0 * (subject.weight > 0)
    if sample_weight is None and not subject.has_decay:
        return held, new, mass
    given = estimator.held_rows().sample_weight
    if subject.has_decay:
        np.divide(subject.weight, given, out=mass, where=given > 0)
        mass /= mass.max()
    if sample_weight is not None:
        new = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
        if new.ndim != 1 or (new <= 0).any():
            raise ValueError("sample_weight must have one number above 0 for each row of X.")
        check_length(new, count, "sample_weight")
        held = given
    return np.sqrt(held), np.sqrt(new), mass


def _predict_by_folds(pipeline: Any, groups: Array | None) -> Array:
    """Predict the held rows with every step refitted, so that they are as new to it as any."""
    held = pipeline.held_rows()
    groups = np.arange(len(held.y)) if groups is None else groups
    folds = GroupKFold(min(N_FOLDS, groups.max() + 1), shuffle=True, random_state=0)
    params = {"timestamps": held.timestamps}
    if (held.sample_weight != 1).any():
        params["sample_weight"] = held.sample_weight
    with config_context(enable_metadata_routing=False):
        cv = folds.split(groups, groups=groups)
        return cross_val_predict(pipeline, held.X, held.y, cv=cv, params=params)


class PredictionInterval(Table):
    """What :func:`prediction_interval` returns. Each array has the shape of ``predict``'s.

    Attributes
    ----------
    prediction, lower, upper : ndarray
        Under a log link, ``lower`` is above 0 unless some held target is 0.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.inspection import prediction_interval
    >>> model = CSVRGRegressor().fit([[0], [1], [2], [3]], [0, 1, 2, 4])
    >>> prediction_interval(model, [[1]], level=0.5).to_frame().columns.tolist()
    ['prediction', 'lower', 'upper']
    """

    def __init__(self, level: float, prediction: Array, lower: Array, upper: Array) -> None:
        self.prediction, self.lower, self.upper, self._level = prediction, lower, upper, level
        self._index = {"row": np.arange(len(prediction))}
        self._columns = {
            **by_target("prediction", prediction),
            **by_target("lower", lower),
            **by_target("upper", upper),
        }

    def plot(self) -> Figure:
        """Draw each prediction and its range, in the order of the rows."""
        axes, rows = new_axes(), self._index["row"]
        arrays = (one.reshape(len(rows), -1).T for one in (self.prediction, self.lower, self.upper))
        for prediction, lower, upper in zip(*arrays, strict=True):
            (line,) = axes.plot(rows, prediction, ".", markersize=4)
            axes.vlines(rows, lower, upper, color=line.get_color(), alpha=0.3)
        axes.set(xlabel="row", ylabel=f"prediction, with its {100 * self._level:g}% interval")
        return axes.figure

    def _summary(self) -> tuple[str, Array, list[str]]:
        count = len(self.prediction)
        title = f"{100 * self._level:g}% prediction intervals for {counted(count, 'row')}."
        notes = [f"And {count - 10:,} more: see to_frame()."] * (count > 10)
        return title, np.arange(min(count, 10)), notes
