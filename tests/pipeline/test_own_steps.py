"""A user's own transformers: which of them learn, and when they are fitted again."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from cfsm_sklearn import CSVRGRegressor, make_incremental_pipeline

ALPHA = 0.05


class Power(TransformerMixin, BaseEstimator):
    def __init__(self, exponent=1):
        self.exponent = exponent

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X**self.exponent


@pytest.mark.parametrize("if_held", ["add", "skip"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].set_params(exponent=2),
        lambda model: model[1].set_params(remainder__with_std=False),
        lambda model: model.set_params(power__exponent=2),
    ],
)
def test_a_new_parameter_counts_from_the_next_call_even_if_that_changes_no_row(change, if_held):
    X, y = np.c_[1:7, 7:1:-1] ** [1.0, 2.0], np.arange(6.0) ** 2
    scaled = ColumnTransformer([], remainder=StandardScaler())
    model = make_incremental_pipeline(Power(), scaled, CSVRGRegressor(alpha=ALPHA, tol=1e-10))
    change(model.fit(X, y, sample_ids=range(6)))
    held = model.partial_fit(X, y, sample_ids=range(6), if_held=if_held).held_rows()
    expected = make_pipeline(clone(model[:-1]), Ridge(ALPHA * len(held.y))).fit(held.X, held.y)
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-3)


class LogOfLarge(TransformerMixin, BaseEstimator):
    def __init__(self):
        self.large = []

    def fit(self, X, y=None):
        self.large = np.flatnonzero(X.max(axis=0) > 100).tolist()
        return self

    def transform(self, X):
        return np.where(np.isin(range(X.shape[1]), self.large), np.log(X), X)


def test_a_step_that_has_found_nothing_to_learn_so_far_is_still_watched():
    model = make_incremental_pipeline(LogOfLarge(), CSVRGRegressor())
    model.fit(np.c_[1.0:6], range(5)).partial_fit(np.c_[[500.0]], [5])
    assert model[0].large == [0]


class ShareOfLargest(FunctionTransformer):
    def fit(self, X, y=None):
        self.largest_ = X.max()
        return self

    def transform(self, X):
        return X / self.largest_


def test_a_subclass_of_a_step_that_learns_nothing_may_learn():
    model = make_incremental_pipeline(ShareOfLargest(), CSVRGRegressor())
    model.fit(np.c_[[1.0, 2, 3, 500]], range(4)).partial_unfit(np.c_[[500.0]], [3])
    assert model[0].largest_ == 3
