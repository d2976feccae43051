"""Validation rows are never trained on, and decide which weights a call ends with."""

import numpy as np
import pytest
from sklearn.metrics import log_loss
from skorch import callbacks

from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import MLP
from tests.helpers import reloaded

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2400, 30))
Y = (X[:, 0] + RNG.normal(size=2400) > 0).astype(int)


def classifier(**params):
    return CSVRGClassifier(MLP, **{"early_stopping": True, "random_state": 0} | params)


@pytest.mark.parametrize("size", [400, 100])
def test_it_keeps_a_fit_and_a_stream_from_overfitting(size):
    losses = []
    for stops in (True, False):
        model = classifier(early_stopping=stops, validation_fraction=0.2).fit(X[:size], Y[:size])
        for start in range(size, 400, size):
            model.partial_fit(X[start : start + size], Y[start : start + size])
        losses.append(log_loss(Y[400:], model.predict_proba(X[400:])))
    assert losses[0] < min(0.62, 0.8 * losses[1])


@pytest.mark.parametrize("params", [{}, {"solver": "csvrg-pl"}, {"forget": "rollback"}])
def test_the_same_rows_stay_aside_as_rows_come_and_go(params):
    seen, rows = set(), np.column_stack([np.arange(100), X[:100, 0]])

    def spy(x):
        seen.update(x[:, 0].int().tolist())
        return x

    model = classifier(max_epochs=3, **params).fit(rows[:50], Y[:50], sample_ids=range(50))
    model = reloaded(model).set_params(augment=spy)
    model.partial_fit(rows[50:], Y[50:100], sample_ids=range(50, 100))
    aside = set(range(100)) - seen
    assert 9 <= len(aside) <= 11
    model.partial_unfit(sample_ids=[0, min(aside), 99])
    assert not aside & seen
    assert model.n_samples_ == 97


def test_callbacks_see_the_validation_loss_and_the_best_epoch_is_kept():
    scoring, stopper = callbacks.EpochScoring("accuracy"), callbacks.EarlyStopping(patience=3)
    model = classifier(callbacks=[scoring, stopper]).fit(X[:400], Y[:400])
    history, aside = model.net_.history, np.flatnonzero(np.arange(400) * (5**0.5 - 1) / 2 % 1 > 0.9)
    best = np.argmin(history[:, "valid_loss"])
    assert len(history) == best + 4 < 30
    assert log_loss(Y[aside], model.predict_proba(X[aside])) == pytest.approx(
        history[int(best), "valid_loss"]
    )
    assert model.score(X[aside], Y[aside]) == history[int(best), "accuracy"]


def test_rows_that_were_trained_on_cannot_be_set_aside():
    model = classifier(early_stopping=False, max_epochs=1).fit(X[:40], Y[:40])
    with pytest.raises(ValueError, match="have been trained on"):
        model.set_params(early_stopping=True).partial_fit(X[40:50], Y[40:50])
    with pytest.raises(ValueError, match="early_stopping applies only to a torch module"):
        CSVRGClassifier(early_stopping=True).fit(X, Y)
