"""Standard errors, from the sandwich ``H⁻¹ M H⁻¹``, where ``M`` is the gradient's covariance.

They are those of the fit without the penalty, since a penalty's bias is in no standard error.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from cfsm_sklearn._linear.losses import Huber, Tweedie
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._newton import CHUNK
from cfsm_sklearn.inspection._optimum import MAX_DIRECT, polish
from cfsm_sklearn.inspection._sandwich import Sandwich, correct_gradients, sum_gradients
from cfsm_sklearn.inspection._subject import Subject
from cfsm_sklearn.inspection._unpenalised import (
    Unpenalised,
    factor,
    find_offsets,
    fit_unpenalised,
    get_contrasts,
)

#: "sandwich" is statsmodels' HC0 or clustered estimate, and "corrected" is that of ``_sandwich``.
Method = Literal["classical", "sandwich", "corrected"]
#: With fewer degrees of freedom than this, an interval is withheld.
MIN_FREEDOM = 1.5
#: Rows that all have one target show no noise. A level with one other target has about 1 of these.
MIN_EVENTS = 0.5
#: In standard errors: a shift that costs an interval 1% of coverage, and a bias too large to mend.
NOTABLE, MAX_BIAS = 0.3, 2.0

COLLINEAR = "collinear with other features"
MENDED = "few rows bias coef: see unbiased"
MOVED = "the penalty or a bound moves coef: see unbiased"


class Estimates(NamedTuple):
    """Each array has the weights' shape, and NaN where the interval is withheld."""

    coef: Array
    unbiased: Array
    std_error: Array
    #: Of Student's t. Infinite for the normal distribution.
    freedom: Array
    note: Array


def choose_method(subject: Subject, robust: bool | Literal["auto"], groups: Array | None) -> Method:
    if robust != "auto":
        return "sandwich" if robust or groups is not None else "classical"
    # Only a label's variance is fixed by its mean.
    is_plain = subject.labels is not None and groups is None and subject.has_unit_weights
    return "classical" if is_plain else "corrected"


def estimate_errors(
    subject: Subject,
    objective: LinearObjective,
    w: Array,
    robust: bool | Literal["auto"],
    groups: Array | None,
) -> Estimates:
    method = choose_method(subject, robust, groups)
    is_used = np.append(objective.usage > 0, [True] * objective.intercept).astype(bool)
    if (count := len(w) * np.count_nonzero(is_used)) > MAX_DIRECT:
        raise ValueError(
            f"coef_table takes at most {MAX_DIRECT:,} coefficients in use, and this model has "
            f"{count:,}. Choose fewer features, without looking at y."
        )
    fit = fit_unpenalised(objective, w)
    if method == "classical" and isinstance(objective.loss, Tweedie):
        expected = fit.objective.view_through(
            lambda terms: terms.with_target(np.exp(terms.scores(fit.w)))
        )
        fit = fit._replace(inverse=factor(expected, fit.w))
    contrasts = get_contrasts(objective, fit.inverse)
    meat, freedom, n_events = _estimate_meat(subject, fit, contrasts, method, groups)
    error = np.sqrt(np.maximum(np.vecdot(contrasts @ meat, contrasts), 0))
    bias = 0 * error
    if subject.labels is not None and robust == "auto":
        bias = _estimate_bias(fit, contrasts, meat)
    has_few = ~(freedom >= MIN_FREEDOM) & (method == "corrected")
    is_intercept = np.arange(objective.width) == objective.n_features
    reasons = {
        "bounds fix it": find_offsets(objective),
        "no row has it": ~is_used,
        COLLINEAR: fit.is_collinear,
        "no finite estimate: no events, or the classes are separated": fit.diverges,
        "a step has chosen or made the features by y": subject.supervised_step is not None,
        "class weights shift it": is_intercept & subject.has_class_weights,
        f"too few {'rows' if groups is None else 'ids'} behind it": has_few,
        "no events: the rows behind it all have one target": n_events < MIN_EVENTS,
        "too few rows of a class for so many features": np.abs(bias) > MAX_BIAS * error,
    }
    note = np.full(w.shape, "", object)
    for reason, applies in reversed(reasons.items()):
        note[np.broadcast_to(applies, w.shape)] = reason
    is_given, penalty = note == "", objective.penalty
    estimate = _centre(objective, fit.w)
    if penalty.is_coercive or not penalty.is_smooth:
        coef = polish(objective, w)
        centred = _centre(objective, coef)
        note[is_given & (np.abs(centred - estimate) > NOTABLE * error)] = MOVED
        coef = np.where(penalty.lasso == 0, centred, coef)
    else:
        coef = np.where(is_given, estimate, _centre(objective, w))
    is_biased = is_given & (np.abs(bias) > NOTABLE * error)
    estimate, note[is_biased & (note == "")] = estimate - bias * is_biased, MENDED
    estimate, error = np.where(is_given, [estimate, error], np.nan)
    return Estimates(coef=coef, unbiased=estimate, std_error=error, freedom=freedom, note=note)


def _centre(objective: LinearObjective, w: Array) -> Array:
    return w - w.mean(axis=0) if objective.loss.is_shift_invariant else w


def _estimate_meat(
    subject: Subject, fit: Unpenalised, contrasts: Array, method: Method, groups: Array | None
) -> Sandwich:
    """Return the covariance of the whitened gradient, and what is behind each coefficient."""
    has_weight, rank = subject.weight > 0, contrasts.shape[2]
    n_rows, freedom = np.count_nonzero(has_weight), np.full(fit.w.shape, np.inf)
    many = freedom.copy()
    if (n_left := n_rows - rank) < 1:
        raise ValueError(
            f"There are as many coefficients as the {n_rows} rows, which leaves nothing to "
            "estimate their errors from."
        )
    if method == "classical":
        if fit.objective.loss.is_quadratic:
            freedom[:] = n_left
        return Sandwich(np.eye(rank) * _estimate_dispersion(subject, fit, n_left), freedom, many)
    numbers = np.where(has_weight, np.arange(len(has_weight)) if groups is None else groups, -1)
    if (count := len(np.unique(numbers[has_weight]))) < 2:
        raise ValueError("Clustered errors need at least two ids, and all these rows have one.")
    if not rank:
        return Sandwich(np.eye(0), freedom, many)
    if method == "corrected":
        is_event = has_weight  # a class with no events has no finite estimate
        if subject.labels is None:
            y = fit.objective.loss.targets(subject.y)[0]
            values, counts = np.unique(y[has_weight], return_counts=True)
            is_event = y != values[counts.argmax()]
        lines = contrasts.reshape(-1, rank)
        meat, *behind = correct_gradients(fit, subject.rows, numbers, lines, is_event)
        return Sandwich(meat, *(one.reshape(fit.w.shape) for one in behind))
    meat = sum_gradients(fit, subject.rows, numbers)
    if groups is not None:
        meat *= count / (count - 1) * (n_rows - 1) / n_left
    return Sandwich(meat, freedom, many)


def _estimate_dispersion(subject: Subject, fit: Unpenalised, freedom: float) -> float:
    """Return Pearson's estimate, or 1 in the true weights' units if the distribution fixes it."""
    objective, w, loss = fit.objective, fit.w, fit.objective.loss
    if subject.labels or subject.model.family.name == "poisson":
        return 1 / subject.problem.weight_scale

    def block(terms: Terms) -> Found:
        residual, curvature = (part[0] for part in terms.derivatives(loss, w))
        if isinstance(loss, Tweedie):
            residual = residual * np.exp((loss.power / 2 - 1) * terms.scores(w)[0])
        return Found([residual**2 @ terms.weight, curvature @ terms.weight])

    squares, curvature = objective.sweep(block).sums
    # Under Huber's loss, only the rows within delta have curvature, and all have a residual.
    return float(
        squares / freedom * (objective.total_weight / curvature if isinstance(loss, Huber) else 1)
    )


def _estimate_bias(fit: Unpenalised, contrasts: Array, meat: Array) -> Array:
    """Return logistic regression's bias to first order, as in Cordeiro and McCullagh (1991).

    The estimate's noise gives each row's scores a covariance ``V``. That adds half of
    ``l'''`` times ``V`` to the row's expected gradient, which the estimate moves to cancel.
    """
    w, inverse = fit.w, fit.inverse
    step = max(CHUNK // max(inverse.root[:1].size, 1), 1)

    def block(terms: Terms) -> Found:
        design, pulls = inverse.restrict(terms.design), []
        for span in (slice(start, start + step) for start in range(0, terms.size, step)):
            rows, scores = inverse.whiten(design.select(span)), terms.scores(w)[:, span].T
            if len(w) == 1:
                proba = expit(scores)
                slope = proba * (1 - proba) * (1 - 2 * proba)
                pulls.append(slope * _compute_variances(rows, meat))
            else:
                proba = softmax(scores, axis=1)
                spread = _compute_variances(rows - proba[:, None] @ rows, meat)
                pulls.append(proba * (spread - np.vecdot(proba, spread)[:, None]))
        return Found([terms.design.rmatvec(np.vstack(pulls).T * terms.weight)])

    return contrasts @ inverse.whiten_gradient(fit.objective.sweep(block).sums[0]) / -2


def _compute_variances(rows: Array, meat: Array) -> Array:
    return np.vecdot(np.tensordot(rows, meat, 1), rows)
