"""``audit_removal``."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.base import is_classifier
from sklearn.metrics import roc_auc_score

from cfsm_sklearn._data.datasets import unpack_dataset
from cfsm_sklearn._data.inputs import check_length, has_no_rows
from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._pipeline.pipeline import IncrementalPipeline
from cfsm_sklearn._typing import Array
from cfsm_sklearn.forgetting._report import REFERENCE, SECOND_SEED, Allowed, Line, RemovalAudit

#: A gap of this many points passes, however well the two retrained models agree.
MIN_TOLERANCE = 1.0
#: ``forgot`` allows this many standard errors in each of its three figures.
N_ERRORS = 3
#: The attack ignores a smaller difference in confidence, such as a solver's ``tol`` leaves.
RESOLUTION = 0.1


class RowResults(NamedTuple):
    """One model on some rows. Each field has one entry a row."""

    predicted: Array
    #: Their mean is the accuracy, or R².
    score: Array
    loss: Array
    #: The log-odds of the row's label, or minus its error in tenths of a standard deviation.
    confidence: Array
    #: The centred log-probabilities of the kept rows' classes, with NaN for the row's own.
    rivals: Array


def audit_removal(
    estimator: Any,
    X_removed: Any,
    y_removed: Any,
    X_test: Any,
    y_test: Any,
    *,
    sample_ids: Any = None,
    before: Any = None,
) -> RemovalAudit:
    """Compare a model, after a removal, with one that is retrained on the rows it holds.

    It retrains twice: with the estimator's own ``random_state``, and with another seed to show what
    chance alone does. A network is judged by its ``module_``, with any output that ``predict``
    hides. Nothing is changed. The verdict is evidence and not proof, and with only a few removed
    rows it is weak evidence.

    Parameters
    ----------
    estimator : CSVRGClassifier, CSVRGRegressor or IncrementalPipeline
        After ``partial_unfit``, and with its rows.
    X_removed, y_removed
        The rows that were removed.
    X_test, y_test
        Rows from the same source that it never trained on.
    sample_ids : array-like, or a frame or dict of them, optional
        The removed rows' ids, as for ``partial_unfit``. Without them, a held row that equals a
        removed one counts as that row.
    before : estimator, optional
        The model before the removal, such as a ``without_data()`` copy.

    Returns
    -------
    RemovalAudit

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from cfsm_sklearn import CSVRGClassifier
    >>> from cfsm_sklearn.forgetting import audit_removal
    >>> X, y = load_digits(return_X_y=True)
    >>> model = CSVRGClassifier().fit(X[:300], y[:300]).partial_unfit(X[:100], y[:100])
    >>> audit_removal(model, X[:100], y[:100], X[300:], y[300:]).forgot
    True
    """
    if not isinstance(estimator, CSVRGEstimator | IncrementalPipeline):
        raise ValueError(
            "estimator must be a CSVRGClassifier, a CSVRGRegressor or an IncrementalPipeline, got "
            f"{type(estimator).__name__}."
        )
    holder = estimator._holder if isinstance(estimator, IncrementalPipeline) else estimator
    seed, targets = holder._training().seed, holder._get_fitted().targets
    if isinstance(targets, LabelSets):
        raise ValueError("The audit takes one label a row, and this model is multi-label.")
    if before is not None and not (
        hasattr(before, "predict") and is_classifier(before) == is_classifier(estimator)
    ):
        raise ValueError(f"before must be a fitted estimator of the same kind, got {before!r}.")
    X_removed, y_removed = unpack_dataset(X_removed, y_removed)
    X_test, y_test = unpack_dataset(X_test, y_test)
    sets = {
        "removed": (X_removed, _check_targets(targets, y_removed, "y_removed")),
        "kept": estimator._rows_held(),
        "test": (X_test, _check_targets(targets, y_test, "y_test")),
    }
    # These come first, so that bad input is refused before the retraining.
    given = {"estimator": estimator} | ({} if before is None else {"before": before})
    outputs = getattr(holder._get_fitted().model, "outputs", ())
    if isinstance(targets, Labels):
        outputs = (*outputs, *np.unique(sets["removed"][1]).tolist())
    outcomes = {name: _outcomes(model, sets, outputs) for name, model in given.items()}
    n_held = estimator._count_held(X_removed, y_removed, sample_ids)
    # Without ids, a few may have twins among the kept rows.
    are_held = n_held > (len(sets["removed"][1]) / 2 if sample_ids is None else 0)
    if are_held:
        advice = " If those are other people's equal rows, pass sample_ids." * (sample_ids is None)
        warn(f"{n_held} of the removed rows are still held, so the audit cannot pass.{advice}")
    outcomes[REFERENCE] = _outcomes(estimator._retrain(), sets, outputs)
    outcomes[SECOND_SEED] = _outcomes(estimator._retrain(random_state=seed + 1), sets, outputs)

    classify, reference = isinstance(targets, Labels), outcomes[REFERENCE]
    y_removed, y_kept, y_test = (y for _, y in sets.values())
    weight = _match_weights(y_removed, y_test) if classify else np.ones(len(y_test))
    lines = {}
    for name, (removed, kept, test) in outcomes.items():
        values = [one.score.mean() for one in (removed, kept, test)]
        values.append(_membership(removed.loss, test.loss, weight))
        for ours, theirs in ((removed, reference[0]), (test, reference[2])):
            values.append(_row_scores(theirs.predicted, ours.predicted, y_kept, classify).mean())
        others = [outcomes[other] for other in (REFERENCE, SECOND_SEED) if other != name]
        values.append(_attack(outcomes[name], others, weight))
        lines[name] = Line(*(100 * float(value) for value in values))
    allowed = _estimate_chance(reference, outcomes[SECOND_SEED], weight)
    return RemovalAudit(lines, "accuracy" if classify else "R²", allowed, are_held)


def _check_targets(targets: Targets, y: Any, name: str) -> Array:
    if y is None or has_no_rows(y):
        raise ValueError(f"{name} has no rows, and an audit needs some.")
    known, encoded = targets.learn(y)
    return known.decode(encoded)


def _outcomes(
    model: Any, sets: dict[str, tuple[Any, Array]], outputs: tuple[Any, ...]
) -> list[RowResults]:
    outcomes, classify, y_kept = [], is_classifier(model), sets["kept"][1]
    for name, (X, y) in sets.items():
        with warnings.catch_warnings():
            if name == "kept":  # the store holds a frame's values without their names
                warnings.filterwarnings("ignore", "X does not have valid feature names")
            if classify:
                output, classes = _score_classes(model, X, outputs)
            else:
                output = model.predict(X)
        check_length(y, len(output), f"y_{name}")
        if classify:
            predicted = classes[output.argmax(axis=1)]
            own = np.where(y[:, None] == classes, output, -np.inf).max(axis=1)
            loss = np.minimum(-own, 1e300)  # a label that the model lacks has the highest loss
            rest = logsumexp(np.where(y[:, None] == classes, -1e300, output), axis=1)
            confidence = np.clip(own - np.maximum(rest, -1e300), -100, 100)
            rivals = _rivals(output, classes, y, np.unique(y_kept))
        else:
            predicted = output.reshape(y.shape)
            loss = ((predicted - y) ** 2).reshape(len(y), -1).sum(axis=1)
            confidence = -10 * np.sqrt(loss / (y_kept.var(axis=0).sum() or 1))
            rivals = np.zeros((len(y), 1))
        score = _row_scores(y, predicted, y_kept, classify)
        outcomes.append(RowResults(predicted, score, loss, confidence, rivals))
    return outcomes


def _score_classes(model: Any, X: Any, outputs: tuple[Any, ...]) -> tuple[Array, Array]:
    """Return log-probabilities, and the sorted labels of their columns.

    ``predict`` hides a class that has no rows left, but whoever gets the module can still read it.
    So a label in ``outputs`` that the module lacks is read from the free output that it would take.
    """
    last = model[-1] if isinstance(model, IncrementalPipeline) else model
    network: Any = last._get_fitted().model if isinstance(last, CSVRGEstimator) else None
    if hasattr(network, "outputs"):
        if model is not last and len(model) > 1:
            X = model[:-1].transform(X)
        _, x = network.check_rows(X, type(last).__name__, predicting=True)
        place = {label: at for at, label in enumerate(network.outputs) if label is not None}
        free = [at for at, label in enumerate(network.outputs) if label is None]
        lacking = [label for label in dict.fromkeys(outputs) if label not in (None, *place)]
        place |= {label: int(label) for label in lacking if label in free}
        free = [at for at in free if at not in place.values()]
        place.update(zip([one for one in lacking if one not in place], free, strict=False))
        labels = sorted(place)
        scores = network.serving.scores(x).astype(np.float64)[:, [place[label] for label in labels]]
        return log_softmax(scores, axis=1), np.array(labels)
    if hasattr(model, "predict_log_proba"):
        return model.predict_log_proba(X), model.classes_
    scores = model.decision_function(X)
    if scores.ndim == 1:
        scores = np.column_stack([-scores, scores])
    return log_softmax(scores, axis=1), model.classes_


def _rivals(log_proba: Array, classes: Array, y: Array, wanted: Array) -> Array:
    columns = log_proba.take(np.searchsorted(classes, wanted), axis=1, mode="clip").clip(-100)
    wrong = y[:, None] != wanted
    mean = (columns * wrong).sum(axis=1) / wrong.sum(axis=1).clip(1)
    return np.where(wrong, columns - mean[:, None], np.nan)


def _row_scores(y: Array, predicted: Array, y_kept: Array, classify: bool) -> Array:
    if classify:
        return np.asarray(predicted == y, float)
    # R² means little for one row or nearly one value, so those borrow the kept rows' variance.
    kept, own = np.where(np.ptp(y_kept, axis=0) > 0, y_kept.var(axis=0), 1), y.var(axis=0)
    variance = np.where(own > kept / 10, own, kept)
    return 1 - ((predicted - y) ** 2 / variance).reshape(len(y), -1).mean(axis=1)


def _match_weights(y_removed: Array, y_test: Array) -> Array:
    """Weights that give the test rows the removed rows' classes, lest the class give it away."""
    _, codes = np.unique(np.concatenate([y_removed, y_test]), return_inverse=True)
    removed, test = codes[: len(y_removed)], codes[len(y_removed) :]
    weight = np.bincount(removed, minlength=codes.max() + 1)[test] / np.bincount(test)[test]
    return weight if weight.any() else np.ones(len(test))


def _membership(removed: Array, test: Array, test_weight: Array) -> float:
    """The chance that a removed row has a lower loss than a test row."""
    member = np.arange(len(removed) + len(test)) < len(removed)
    weight = np.concatenate([np.ones(len(removed)), test_weight])
    return float(roc_auc_score(member, -np.concatenate([removed, test]), sample_weight=weight))


def _attack(model: list[RowResults], references: list[list[RowResults]], weight: Array) -> float:
    """The AUC of telling removed rows from test rows, each by how it differs from ``references``.

    Those never saw either kind, so they show how hard each row is in itself. The attacker takes the
    best of four signs: more confidence than theirs, less, a larger difference either way, or less
    belief in the wrong classes that they favour. Training on a row pushes those down the most, and
    lowering its own class's score does not bring them back.
    """

    def shifts(rows: int) -> Array:
        own, theirs = model[rows], [one[rows] for one in references]
        rivals = np.mean([one.rivals for one in theirs], axis=0)
        favoured = softmax(np.nan_to_num(rivals, nan=-1e300), axis=1)
        found = [
            own.confidence - np.mean([one.confidence for one in theirs], axis=0),
            np.nansum(favoured * (own.rivals - rivals), axis=1),
        ]
        return np.where(np.abs(found) < RESOLUTION, 0, found)

    removed, test = shifts(0), shifts(2)
    lower, pushed = (_membership(removed[sign], test[sign], weight) for sign in (0, 1))
    return max(lower, 1 - lower, 1 - _membership(abs(removed[0]), abs(test[0]), weight), pushed)


def _estimate_chance(first: list[RowResults], second: list[RowResults], weight: Array) -> Allowed:
    """What chance explains in each figure, from how two seeds differ row by row."""
    n_removed, n_test = len(first[0].score), weight.sum() ** 2 / (weight @ weight)

    def placements(model: list[RowResults]) -> Array:
        """For each removed row, the share of test rows with a lower loss. Their mean is 1 - AUC."""
        order = np.argsort(model[2].loss)
        shares = np.r_[0, np.cumsum(weight[order])] / weight.sum()
        return shares[np.searchsorted(model[2].loss[order], model[0].loss)]

    # Two seeds may happen to agree on each of a few removed rows. The test rows show that too.
    removed, _, test = (
        (one.score - other.score) ** 2 for one, other in zip(first, second, strict=True)
    )
    errors = (
        np.sqrt(max(removed.mean(), np.average(test, weights=weight)) / n_removed),
        np.sqrt(
            np.mean((placements(first) - placements(second)) ** 2) * (1 / n_removed + 1 / n_test)
        ),
        np.sqrt((1 / n_removed + 1 / n_test) / 12),  # of an AUC between rows that are alike
    )
    return Allowed(*(max(100 * N_ERRORS * float(error), MIN_TOLERANCE) for error in errors))
