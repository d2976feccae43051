"""``refit`` on an estimator is a ``fit`` on the rows held, under today's parameters."""

import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import MLP
from tests.helpers import make_data

X, Y = make_data("multiclass", 120)
NETWORK = {"module": MLP, "max_epochs": 2}


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({}, {"alpha": 1.0}),
        ({}, {"max_samples": 50}),
        ({}, NETWORK),
        (NETWORK, {"lr": 0.1}),
        (NETWORK, {"module__hidden": 3}),
        (NETWORK, {"module": None, "max_epochs": None}),
    ],
)
def test_it_equals_a_fresh_fit(first, then):
    model = CSVRGClassifier(random_state=0, **first).fit(X, Y, sample_ids=range(120))
    model.partial_unfit(sample_ids=range(20)).set_params(**then).refit()
    fresh = clone(model).fit(X[20:], Y[20:])
    assert_allclose(model.predict_proba(X), fresh.predict_proba(X), atol=1e-6)
    assert [call["method"] for call in model.history_] == ["fit", "partial_unfit", "refit"]
    assert model.partial_unfit(X[-1:], Y[-1:]).sample_ids_[-1] == 118


def test_it_needs_the_rows():
    with pytest.raises(NotFittedError):
        CSVRGClassifier().refit()
    with pytest.raises(ValueError, match="without_data"):
        CSVRGClassifier().fit(X, Y).without_data().refit()
