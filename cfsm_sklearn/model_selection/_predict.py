"""``cross_val_predict``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn import model_selection

from cfsm_sklearn._feedback import warn
from cfsm_sklearn._typing import Array
from cfsm_sklearn.model_selection._features import skip_transformers
from cfsm_sklearn.model_selection._folds import Data
from cfsm_sklearn.model_selection._splits import Split, is_ours, prepare_task, run_splits

_METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")


def cross_val_predict(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: Mapping[str, Any] | None = None,
    pre_dispatch: int | str | None = "2*n_jobs",
    method: str = "predict",
) -> Any:
    """Predict each row with the model of the split that tests it.

    This is ``sklearn.model_selection.cross_val_predict``, by the method of :func:`cross_validate`.
    It also takes splitters that leave rows untested, such as ``TimeSeriesSplit``.

    Parameters
    ----------
    estimator, X, y, groups, n_jobs, verbose, params, pre_dispatch
        As in :func:`cross_validate`.
    cv : int, splitter or iterable, optional
        It must test no row twice.
    method : {"predict", "predict_proba", "predict_log_proba", "decision_function"}

    Returns
    -------
    ndarray
        One entry for each row of ``X``. If some are untested they have NaN, so numeric labels
        come as floats, and text as objects.

    Examples
    --------
    >>> from sklearn.model_selection import TimeSeriesSplit
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.model_selection import cross_val_predict
    >>> X, y = [[0], [1], [2], [3]], [0, 2, 4, 9]
    >>> cross_val_predict(CSVRGRegressor(), X, y, cv=TimeSeriesSplit(2)).round(1).tolist()
    [nan, nan, 4.0, 6.0]
    """
    if not is_ours(estimator):
        return model_selection.cross_val_predict(**locals())
    if method not in _METHODS or not hasattr(estimator, method):
        known = [name for name in _METHODS if hasattr(estimator, name)]
        raise ValueError(f"method must be one of {known} for this estimator. Got {method!r}.")
    data = Data(X=X, y=y, params=params or {})
    task = prepare_task("cross_val_predict", estimator, data, groups, cv)
    task = task._replace(splits=_refuse_overlaps(task.splits, task.data.size))
    work = partial(_predict_fold, task.data, method)
    folds = run_splits(
        work, estimator, task, n_jobs=n_jobs, pre_dispatch=pre_dispatch, verbose=verbose
    )
    if not folds:
        raise ValueError("cv gave no splits. A generator can be used only once.")
    parts = [fold.values for fold in folds]
    if method != "predict" and np.prod(np.shape(task.data.y)[1:]) == 1:
        classes = np.unique(np.concatenate([np.unique(y), *(fold.classes for fold in folds)]))
        parts = [_fill_classes(fold, classes, method) for fold in folds]
    values, rows = np.concatenate(parts), np.concatenate([fold.rows for fold in folds])
    if len(rows) == task.data.size:
        return values[np.argsort(rows)]
    dtype = float if values.dtype.kind in "biuf" else object
    predictions = np.full((task.data.size, *values.shape[1:]), np.nan, dtype)
    predictions[rows] = values
    return predictions


class _Fold(NamedTuple):
    rows: Array
    values: Array
    classes: Any


def _refuse_overlaps(splits: Iterable[Split], size: int) -> Iterator[Split]:
    is_tested = np.zeros(size, bool)
    for train, test in splits:
        if is_tested[test].any() or len(np.unique(test)) < len(test):
            raise ValueError(
                "cross_val_predict gives each row one prediction, and this cv tests a row twice. "
                "Use cross_validate."
            )
        is_tested[test] = True
        yield train, test


def _predict_fold(
    data: Data, method: str, train_model: Callable[[Array, Array], Any], train: Array, test: Array
) -> _Fold:
    model, X = skip_transformers(train_model(train, test), data.take(test)[0])
    values = getattr(model, method)(X)
    return _Fold(rows=test, values=values, classes=getattr(model, "classes_", None))


def _fill_classes(fold: _Fold, classes: Array, method: str) -> Array:
    """Give a class that the training set lacks the value that scikit-learn does."""
    if len(fold.classes) == len(classes):
        return fold.values
    message = f"A training set has only {len(fold.classes)} of the {len(classes)} classes"
    if method == "decision_function" and len(fold.classes) <= 2:
        raise ValueError(f"{message}, so its scores do not match the others'. Use predict_proba.")
    warn(f"{message}, so the others get a probability of 0.", RuntimeWarning)
    lowest = 0 if method == "predict_proba" else np.finfo(fold.values.dtype).min
    values = np.full((len(fold.values), len(classes)), lowest, fold.values.dtype)
    values[:, classes.searchsorted(fold.classes)] = fold.values
    return values
