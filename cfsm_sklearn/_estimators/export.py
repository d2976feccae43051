"""A linear model as the fitted scikit-learn estimator that predicts as it does.

Its parameters describe the same objective where scikit-learn has it, so that a clone fitted on the
rows held finds the same model. Bounds are left out, as is an L1 penalty on a loss that has none
there. Predictions depend on neither.
"""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import get_tags

from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._family import INDICATOR_SQUARES
from cfsm_sklearn._linear_model.model import LinearModel
from cfsm_sklearn._paper.objective import total_weight
from cfsm_sklearn._training.calls import problem_of
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._typing import Array


def to_sklearn(estimator: Any, state: Fitted) -> BaseEstimator:
    if not isinstance(state.model, LinearModel):
        raise ValueError(
            "to_sklearn() is for the linear model, and this estimator has a module or a criterion. "
            "Ship its without_data() copy, or export its module_ with torch."
        )
    model, total = state.model, _total_weight(state)
    coef, intercept = np.array(estimator.coef_), np.array(estimator.intercept_)
    is_multilabel = isinstance(state.targets, LabelSets)
    if is_classifier(estimator):
        blank = _classifier(estimator, model, total, is_multilabel)
    else:
        blank = _regressor(model, total)
    if is_multilabel and model.family != INDICATOR_SQUARES:
        plain = _one_vs_rest(blank, coef, intercept)
    elif is_classifier(blank) or coef.ndim == 1 or get_tags(blank).target_tags.multi_output:
        plain = _with_weights(blank, coef, intercept)
    else:
        plain = MultiOutputRegressor(clone(blank))
        plain.estimators_ = list(map(partial(_with_weights, blank), coef, intercept))
        plain.n_features_in_ = coef.shape[1]
    if is_multilabel:  # scikit-learn's own would only number the columns
        plain.classes_ = estimator.classes_
    if hasattr(estimator, "feature_names_in_"):
        for one in (plain, *getattr(plain, "estimators_", ())):
            one.feature_names_in_ = estimator.feature_names_in_
    return plain


def plain_pipeline(steps: list[tuple[str, Any]]) -> Pipeline:
    """Copies of these fitted steps, with the last one exported."""
    *front, (name, last) = steps
    plain = Pipeline([*front, (name, last.to_sklearn())])
    for key, value in plain.get_params().items():
        if type(value).__module__.partition(".")[0] == "cfsm_sklearn":
            raise ValueError(
                f"The step {key!r} is a {type(value).__name__}, which needs this package. Ship the "
                "pipeline's without_data() copy, or export its last step: model[-1].to_sklearn()."
            )
    return copy.deepcopy(plain)


def _total_weight(state: Fitted) -> float:
    """What turns a penalty on the mean loss into one on the sum. It is unknown without the rows."""
    if (training := state.training) is None:
        return 1.0
    problem = problem_of(state, training)
    return total_weight(problem.statistics, problem.class_weight) * problem.weight_scale or 1.0


def _classifier(estimator: Any, model: LinearModel, total: float, is_multilabel: bool) -> Any:
    if len(estimator.classes_) < 2:
        raise ValueError(
            f"This classifier has only the class {estimator.classes_.tolist()[0]!r}, and "
            "scikit-learn needs two. Add rows of another, or declare it with classes=."
        )
    penalty, l1_ratio = model.alpha * total, model.regularisation.l1_ratio
    shared = {
        "class_weight": copy.copy(estimator.class_weight),
        "fit_intercept": model.has_intercept,
    }
    if model.family == INDICATOR_SQUARES:
        # It keeps its labels in a private attribute, which only fit should set.
        y = np.eye(len(estimator.classes_), dtype=int) if is_multilabel else estimator.classes_
        ridge = linear_model.RidgeClassifier().fit(np.zeros((len(y), 1)), y)
        return ridge.set_params(alpha=penalty, **shared)
    plain = linear_model.LogisticRegression(
        C=1 / penalty if penalty else np.inf,
        l1_ratio=l1_ratio,
        solver="saga" if l1_ratio else "lbfgs",
        **shared,
    )
    plain.classes_ = np.arange(2) if is_multilabel else estimator.classes_
    return plain


def _one_vs_rest(blank: Any, coef: Array, intercept: Array) -> Any:
    plain = OneVsRestClassifier(clone(blank))
    plain.estimators_ = list(map(partial(_with_weights, blank), coef[:, None], intercept[:, None]))
    plain.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(np.eye(len(coef), dtype=int))
    plain.n_features_in_ = coef.shape[1]
    return plain


def _regressor(model: LinearModel, total: float) -> Any:
    (alpha, l1_ratio, _), family = model.regularisation, model.family
    shared = {"fit_intercept": model.has_intercept}
    if family.power is not None:
        blank = {
            "poisson": linear_model.PoissonRegressor(),
            "gamma": linear_model.GammaRegressor(),
            "tweedie": linear_model.TweedieRegressor(power=family.power, link="log"),
        }[family.name]
        # These keep their link in a private attribute, which only fit should set.
        return blank.set_params(alpha=alpha, **shared).fit([[0.0]], [1.0])
    if family.delta is not None:
        return linear_model.HuberRegressor(alpha=alpha * total, **shared)
    if l1_ratio:
        return linear_model.ElasticNet(alpha=alpha, l1_ratio=l1_ratio, **shared)
    return linear_model.Ridge(alpha=alpha * total, **shared)


def _with_weights(blank: Any, coef: Array, intercept: Array) -> Any:
    plain = copy.copy(blank)
    plain.coef_, plain.intercept_, plain.n_features_in_ = coef, intercept[()], coef.shape[-1]
    return plain
