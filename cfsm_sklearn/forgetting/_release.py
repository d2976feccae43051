"""``certified_release``."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import erfcx, log_ndtr
from sklearn.base import clone, is_classifier
from sklearn.utils import check_random_state

from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels, Values
from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._estimators.params import POSITIVE, RULES, Rule, check_params
from cfsm_sklearn._linear.radius import within
from cfsm_sklearn._linear_model.model import LinearModel
from cfsm_sklearn._linear_model.penalties import Regularisation
from cfsm_sklearn._model import Problem
from cfsm_sklearn._pipeline.pipeline import IncrementalPipeline
from cfsm_sklearn._rows import MemoryRows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._training.calls import current_problem
from cfsm_sklearn._training.rewriting import detach
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._typing import Array

#: How near the exact optimum the coefficients, and the intercepts, are brought before the noise.
RADII = (1e-7, 1e-4)
_RULES = {
    "epsilon": POSITIVE,
    "delta": Rule(lambda v: isinstance(v, Real) and 1e-250 < float(v) < 1, "in (1e-250, 1)"),
    "random_state": RULES["random_state"],
}


def certified_release(
    estimator: Any,
    epsilon: float,
    delta: float,
    random_state: int | np.random.RandomState | None = None,
) -> Any:
    """A copy of a linear model to publish, whose weights provably say nothing of removed rows.

    It is (``epsilon``, ``delta``)-indistinguishable from the release of a model that holds the same
    rows and never saw any others. That protects the removed rows, and not those still held.

    Parameters
    ----------
    estimator : CSVRGClassifier, CSVRGRegressor or IncrementalPipeline
        The linear model, with ``alpha > 0`` and its rows. It is not changed. Of a pipeline, a
        refitted copy is released, with its transformers' statistics of the rows held.
    epsilon : float
        Above 0. Smaller is stronger, and adds more noise.
    delta : float
        In (0, 1).
    random_state : int or RandomState, optional
        For tests only: whoever can guess the seed can subtract the noise. None draws fresh entropy
        from the operating system.

    Returns
    -------
    estimator
        Like ``estimator.without_data()``, with only parameters, classes, feature names and noisy
        weights. Its ``random_state`` is None.

    Raises
    ------
    ValueError
        For a network, a regressor's loss other than squares, ``l1_ratio``, ``bounds``, or where
        rounding keeps the weights from being proven near the optimum.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.forgetting import certified_release
    >>> model = CSVRGRegressor().fit([[0], [1], [2], [3]], [0, 2, 4, 600])
    >>> model = model.partial_unfit([[3]], [600])
    >>> certified_release(model, epsilon=1, delta=1e-6).coef_.round(2)
    array([2.])
    """
    given = SimpleNamespace(epsilon=epsilon, delta=delta, random_state=random_state)
    check_params(given, _RULES, "certified_release")
    if isinstance(estimator, IncrementalPipeline):
        _check(estimator.steps[-1][1])
        refitted = copy.copy(estimator).refit()
        served = refitted._serve()
        refitted._check_ships_no_rows(served, "certified_release", allow_rows=False)
        return refitted._ship(served, certified_release(refitted[-1], epsilon, delta, random_state))

    _check(estimator)
    with estimator._reading() as state:
        return _release(
            estimator._with_state(detach(state)), float(epsilon), float(delta), random_state
        )


def _release(estimator: Any, epsilon: float, delta: float, random_state: Any) -> Any:
    problem = _recount(estimator)
    model = (
        estimator._get_fitted().model.reshape_for(estimator, problem).without_data(problem.targets)
    )
    parts, lines = model.objectives(problem), []
    rng = np.random.default_rng() if random_state is None else check_random_state(random_state)
    for objective, w in parts:  # there are several only for several labels
        unit = _unit(problem)
        # Each part gets its share of the squared radii, so that together they are within them.
        share = unit / math.sqrt(len(parts))
        with np.errstate(all="ignore"):
            near = within(objective, w, (share * RADII[0], share * RADII[1]))
        if near is None:
            raise ValueError(
                "Rounding error keeps the weights from being proven near the exact optimum. Scale "
                "the features to values near 1, centre a regressor's targets, or raise alpha."
            )
        radius = unit * np.where(objective.penalty.ridge > 0, *RADII)
        # Two releases' weights are each within one radius of the same point.
        noise = 2 * radius * noise_scale(epsilon, delta) * rng.standard_normal(near.shape)
        lines.append(near + noise)
    weights = np.vstack(lines) if lines else np.zeros_like(model.weights)
    release = clone(estimator).set_params(random_state=None, storage=None)
    # How the rows came, and what the solver proved on the way, belong to the model's history.
    model = replace(model, weights=weights, gap_bound=math.inf, compresses=False)
    if estimator.C is not None:  # so do the last digits of the total weight that alpha came from
        model = replace(model, regularisation=Regularisation(1 / estimator.C), _penalty=None)
    release._state = _without_history(model, problem)
    return release


def noise_scale(epsilon: float, delta: float) -> float:
    """The least noise for a sensitivity of 1: Balle and Wang's analytic Gaussian mechanism."""

    def excess(log_scale: float) -> float:
        half, shift = 0.5 / math.exp(log_scale), min(epsilon * math.exp(log_scale), 1e150)
        if half < 1e-5:
            # The two terms below would cancel. Their difference is φ(x) (R(x) - R(x + 2 half)),
            # where R is Mills' ratio. That is convex, so its slope at x gives an upper bound.
            x = min(shift - half, 40)
            slope = 1 - x * math.sqrt(math.pi / 2) * erfcx(x / math.sqrt(2))
            return math.log(slope / math.sqrt(2 * math.pi) / delta) - log_scale - x * x / 2
        ours, theirs = log_ndtr(half - shift), epsilon + log_ndtr(-half - shift)
        return float(-math.exp(ours) * math.expm1(min(theirs - ours, 0)) / delta - 1)

    # Upwards, so that the root finder's own error is on the safe side.
    return math.exp(brentq(excess, -60, 700, xtol=1e-12, maxiter=999) + 1e-7)


def _check(estimator: Any) -> None:
    if not isinstance(estimator, CSVRGEstimator):
        raise ValueError(
            "estimator must be a CSVRGClassifier, a CSVRGRegressor or an IncrementalPipeline that "
            f"ends in one, got {type(estimator).__name__}."
        )
    estimator._check_params()
    state = estimator._state
    if not estimator._is_tuned_linear or (state and not isinstance(state.model, LinearModel)):
        raise ValueError(
            "A network has no unique optimum, so its release cannot be certified. Use "
            "forget='retrain' and without_data(), or a linear model on a FrozenEncoder."
        )
    loss = estimator.loss if is_classifier(estimator) else "squared_error"
    for name, plain in (("loss", loss), ("l1_ratio", 0), ("bounds", None)):
        if (value := getattr(estimator, name)) is not plain and not np.all(value == plain):
            raise ValueError(
                f"certified_release has no proof for {name}={value!r}. It covers squared error and "
                "classifiers, under an L2 penalty with no bounds."
            )
    if not (estimator.alpha if estimator.C is None else 1 / estimator.C):
        raise ValueError("certified_release needs alpha > 0, which makes the optimum unique.")


def _recount(estimator: Any) -> Problem:
    """The rows held under today's parameters, with no running total that a removed row was in."""
    problem = current_problem(estimator, estimator._get_fitted(), estimator._training())
    targets = problem.targets
    statistics = TargetStatistics.of(problem.rows, targets.n_codes)
    class_weight = targets.class_weights(getattr(estimator, "class_weight", None), statistics)
    return problem._replace(statistics=statistics, class_weight=class_weight)


def _unit(problem: Problem) -> float:
    """What the radii are multiples of. Being exact, it is the same for the same rows held."""
    if not isinstance(problem.targets, Values):
        return 1.0

    def extremes(part: MemoryRows) -> Array:
        y = part.values("y")[part.values("weight") > 0]
        return np.stack([y, -y]).max(axis=1, initial=-np.inf)

    highest: Array = problem.rows.reduce(extremes, np.maximum, "labels")
    return float(highest.sum(axis=0).max() or highest.max() or 1)


def _without_history(model: LinearModel, problem: Problem) -> Fitted:
    """Class codes follow the order in which labels came and went, so they are given out anew."""
    labels = problem.targets
    if isinstance(labels, Values):
        return Fitted(model, labels, None)
    if isinstance(labels, LabelSets):
        kept, columns = labels.without_history()
        lines = [model.active.index(old) for old in columns if old in model.active]
        model = replace(
            model,
            weights=model.weights[lines or [0]],
            active=tuple(new for new, old in enumerate(columns) if old in model.active),
            universal=tuple(new for new, old in enumerate(columns) if old in model.universal),
        )
        return Fitted(model, kept, None)
    # So does their type: one removed row labelled 2.0 has made them all floats.
    names = [name if isinstance(name, str) else int(name) for name in labels.classes.tolist()]
    fresh, _ = Labels().learn([], np.array(names, bool if labels.dtype == "|b1" else None))
    active = tuple(fresh.code_of[labels.by_code[code]] for code in model.active)
    return Fitted(replace(model, active=active), fresh, None)
