"""``cross_validate``."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from traceback import format_exc
from typing import Any, NamedTuple

import numpy as np
from sklearn import model_selection
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring

from cfsm_sklearn._feedback import warn
from cfsm_sklearn._typing import Array
from cfsm_sklearn.model_selection._features import skip_transformers
from cfsm_sklearn.model_selection._folds import Data
from cfsm_sklearn.model_selection._scorers import find_quick_scorer
from cfsm_sklearn.model_selection._splits import is_ours, prepare_task, run_splits


def cross_validate(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: Mapping[str, Any] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    return_train_score: bool = False,
    return_estimator: bool = False,
    return_indices: bool = False,
    error_score: float | str = np.nan,
) -> dict[str, Any]:
    """Score a model on each split, as ``sklearn.model_selection.cross_validate`` does.

    One linear model, or ``IncrementalPipeline``, goes from each training set to the next by adding
    and removing rows. So the scores are those of fresh fits, to within ``tol``. A network is
    refitted, and an estimator from another package is handed to scikit-learn's function.

    Parameters
    ----------
    estimator : estimator or pipeline
        It is cloned, and not changed.
    X, y, groups, scoring, cv, pre_dispatch, return_train_score, return_indices, error_score
        As in scikit-learn.
    n_jobs : int, optional
        Each job takes a run of consecutive splits, and starts with a fit.
    verbose : int, default=0
        Above 0, a progress bar counts the splits.
    params : dict, optional
        Arguments of ``fit`` for all the rows, such as ``sample_weight`` and ``timestamps``.
    return_estimator : bool, default=False
        If True, every split is fitted afresh, since each needs a model of its own.

    Returns
    -------
    dict
        ``test_score``, ``fit_time`` and scikit-learn's other arrays, with one entry a split.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.model_selection import TimeSeriesSplit
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.model_selection import cross_validate
    >>> X, y = load_diabetes(return_X_y=True)
    >>> cv = TimeSeriesSplit(3, test_size=50)
    >>> cross_validate(CSVRGRegressor(), X, y, cv=cv)["test_score"].round(2).tolist()
    [0.45, 0.4, 0.68]
    """
    if not is_ours(estimator):
        return model_selection.cross_validate(**locals())
    if not isinstance(error_score, Real) and error_score != "raise":
        raise ValueError(f"error_score must be 'raise' or a number. Got {error_score!r}.")
    scorer = check_scoring(estimator, scoring, raise_exc=error_score == "raise")
    data = Data(X=X, y=y, params=params or {})
    task = prepare_task("cross_validate", estimator, data, groups, cv, scorer)
    if not task.score_params:
        scorer = find_quick_scorer(estimator, y, scoring) or scorer
    if return_indices:
        task = task._replace(splits=list(task.splits))
    evaluation = _Evaluation(
        data=task.data,
        scorer=scorer,
        score_params=task.score_params,
        has_several=isinstance(scoring, list | tuple | set | dict),
        only_predicts=not (callable(scoring) or isinstance(scoring, dict)),
        error_score=error_score,
        scores_train=return_train_score,
        keeps_model=return_estimator,
    )
    folds = run_splits(
        evaluation.run,
        estimator,
        task,
        n_jobs=n_jobs,
        pre_dispatch=pre_dispatch,
        verbose=verbose,
        keeps_models=return_estimator,
    )
    _report_failures(folds, error_score)
    result: dict[str, Any] = {
        "fit_time": np.array([fold.fit_time for fold in folds]),
        "score_time": np.array([fold.score_time for fold in folds]),
    }
    if return_estimator:
        result["estimator"] = [fold.model for fold in folds]
    if return_indices:
        result["indices"] = dict(
            zip(("train", "test"), zip(*task.splits, strict=True), strict=True)
        )
    names = dict.fromkeys(name for fold in folds for name in fold.scores["test"])
    for name in names or ["score"]:
        for side in ("test", "train")[: 1 + return_train_score]:
            scores = [fold.scores[side].get(name, error_score) for fold in folds]
            result[f"{side}_{name}"] = np.array(scores)
    return result


class _Fold(NamedTuple):
    #: For "test" and "train", by the scorer's name. One that failed may be missing.
    scores: dict[str, dict[str, Any]]
    fit_time: float
    score_time: float = 0.0
    model: Any = None
    #: The traceback, if training failed.
    failure: str | None = None


@dataclass(frozen=True)
class _Evaluation:
    data: Data
    scorer: Any
    score_params: Mapping[str, Any]
    #: Several scorers catch their own failures, and raise only if they do not suit the model.
    has_several: bool
    #: Whether the scorers are named ones, which read neither the raw rows nor the steps.
    only_predicts: bool
    error_score: float | str
    scores_train: bool
    keeps_model: bool

    def run(self, train_model: Callable[[Array, Array], Any], train: Array, test: Array) -> _Fold:
        start, scores = time.perf_counter(), {"test": dict[str, Any](), "train": {}}
        try:
            model = train_model(train, test)
        except Exception:
            if self.error_score == "raise":
                raise
            return _Fold(scores, fit_time=time.perf_counter() - start, failure=format_exc())
        trained = time.perf_counter()
        scores["test"] = self._score(model, test)
        scored = time.perf_counter()
        if self.scores_train:
            scores["train"] = self._score(model, train)
        return _Fold(
            scores,
            fit_time=trained - start,
            score_time=scored - trained,
            model=model if self.keeps_model else None,
        )

    def _score(self, model: Any, rows: Array) -> dict[str, Any]:
        params = self.data.take_params(self.score_params, rows)
        try:
            X, y = self.data.take(rows)
            if self.only_predicts:
                model, X = skip_transformers(model, X)
            found = self.scorer(model, X, y, **params)
        except Exception:
            if self.error_score == "raise" or self.has_several:
                raise
            self._report(format_exc())
            return {}
        scores = dict(found) if isinstance(found, dict) else {"score": found}
        for name, score in scores.items():
            if isinstance(score, str) and self.error_score != "raise":
                self._report(score)  # this is how one of several scorers tells of its failure
                scores[name] = self.error_score
            elif np.size(score) == 1 and np.asarray(score).dtype.kind in "biuf":
                scores[name] = np.asarray(score).item()
            else:
                raise ValueError(f"scoring must return a number, and {name} is {score!r}.")
        return scores

    def _report(self, traceback: str) -> None:
        warn(f"Scoring failed, so this split's score is {self.error_score}:\n{traceback}")


def _report_failures(folds: list[_Fold], error_score: float | str) -> None:
    if not folds:
        raise ValueError("cv gave no splits. A generator can be used only once.")
    failures = Counter(fold.failure for fold in folds if fold.failure)
    details = "\n".join(f"{count} failed with:\n{text}" for text, count in failures.items())
    if failures.total() == len(folds):
        raise ValueError(f"All the {len(folds)} fits failed.\n{details}")
    if failures:
        message = f"{failures.total()} fits failed out of {len(folds)}, and score {error_score}."
        warn(f"{message}\n{details}", FitFailedWarning)
