"""A user's own transformers: which of them learn, and when they are fitted again."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from cfsm_sklearn import CSVRGRegressor, load, make_incremental_pipeline, save
from tests.helpers import reloaded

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


def test_a_step_that_has_found_nothing_to_learn_so_far_is_still_fitted_again():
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


UNIT, RATES = 1.0, {"hour": 1.0}


def convert(X):
    return np.minimum(X, 50) * UNIT * RATES["hour"]


def convert_large(X):
    return X * UNIT * RATES["hour"]


@pytest.mark.parametrize("trip", ["none", "pickle", "folder"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda patch: patch.setitem(globals(), "UNIT", 60.0),
        lambda patch: patch.setitem(RATES, "hour", 60.0),
        lambda patch: patch.setattr(convert, "__code__", convert_large.__code__),  # in one row
    ],
)
def test_features_from_two_versions_of_a_function_are_never_mixed(
    edit, trip, monkeypatch, tmp_path
):
    X = np.r_[99.0, 1:40][:, None]
    last = CSVRGRegressor(alpha=ALPHA, tol=1e-12)
    models = [
        make_incremental_pipeline(FunctionTransformer(convert), last, refit_fraction=fraction)
        for fraction in ("auto", None)
    ]
    for number, model in enumerate(models):
        save(
            model.fit(X[:20], X[:20, 0]).partial_fit(X[20:30], X[20:30, 0]), tmp_path / str(number)
        )
    pickles = list(map(pickle.dumps, models))
    edit(monkeypatch)
    if trip != "none":
        folders = map(load, (tmp_path / "0", tmp_path / "1"))
        models = list(map(pickle.loads, pickles) if trip == "pickle" else folders)
    expected = Ridge(ALPHA * 40).fit(convert(X), X[:, 0]).predict(convert(X))
    assert_allclose(models[0].partial_fit(X[30:], X[30:, 0]).predict(X), expected, atol=1e-3)
    with pytest.raises(ValueError, match=r"refit\(\)"):
        models[1].partial_fit(X[30:], X[30:, 0])


def test_a_loaded_pipeline_whose_function_is_the_same_trains_on():
    X = np.c_[1.0:40]
    model = make_incremental_pipeline(FunctionTransformer(convert), CSVRGRegressor()).fit(
        X, X[:, 0]
    )
    assert reloaded(model).partial_fit(X, X[:, 0]).history_[-1]["method"] == "partial_fit"


class GroupMean(TransformerMixin, BaseEstimator):
    """It aligns ``y`` with ``X``, and joins a frame of its own on, as pandas code does."""

    def fit(self, X, y):
        self.means_ = y.groupby(X["group"]).mean()
        self.index_ = X.index.tolist()
        return self

    def transform(self, X):
        return X["group"].map(self.means_).to_frame()


@pytest.mark.parametrize("labels", [None, list("abcdef")])
def test_steps_get_the_index_that_the_user_would_give_them(labels):
    X = pd.DataFrame({"group": [1, 1, 2, 2, 3, 3]}, labels)
    y = pd.Series(np.arange(6.0), labels)
    model = make_incremental_pipeline(GroupMean(), CSVRGRegressor()).fit(X, y, sample_ids=range(6))
    model.partial_unfit(sample_ids=[2])
    assert model[0].means_.tolist() == [0.5, 3, 4.5]
    assert model[0].index_ == (list("abdef") if labels else [0, 1, 2, 3, 4])
