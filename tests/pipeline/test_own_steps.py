"""A user's own transformers: which of them learn, and when they are fitted again."""

import pickle
import struct

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler, scale

from cfsm_sklearn import CSVRGRegressor, load, make_incremental_pipeline, save
from cfsm_sklearn._pipeline.edits import Snapshot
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


def test_a_torch_module_that_a_function_reads_is_watched_and_torchs_own_code_is_not():
    module, (X, y) = torch.nn.Linear(3, 2).double(), np.split(np.eye(40, 4).cumsum(0) - 0.5, [3], 1)
    step = FunctionTransformer(lambda x: module(torch.tensor(x)).detach().numpy())
    model = make_incremental_pipeline(step, CSVRGRegressor(alpha=ALPHA, tol=1e-12))
    model.fit(X[:30], y[:30, 0])
    torch.nn.init.constant_(module.weight, 3.0)
    expected = make_pipeline(step, Ridge(ALPHA * 40)).fit(X, y[:, 0]).predict(X)
    assert_allclose(model.partial_fit(X[30:], y[30:, 0]).predict(X), expected, atol=1e-4)
    assert len(Snapshot.take([("step", FunctionTransformer(module))]).code) < 100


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


def check_equals_a_fresh_fit(make_step, X, y, trip=lambda model: model):
    """Rows 0 to 59 are fitted, the others added, and 0 to 9 removed."""
    last = CSVRGRegressor(alpha=ALPHA, tol=1e-12)
    model = make_incremental_pipeline(make_step(), last).fit(X[:60], y[:60])
    calls = [(0, 70, slice(60, 70)), (0, 71, slice(70, 71)), (0, 80, slice(71, 80))]
    for start, stop, rows in [*calls, (10, 80, slice(0, 10))]:
        model = trip(model)
        (model.partial_unfit if start else model.partial_fit)(X[rows], y[rows])
        peer = make_pipeline(make_step(), Ridge(ALPHA * (stop - start)))
        expected = peer.fit(X[start:stop], y[start:stop]).predict(X)
        assert_allclose(model.predict(X), expected, atol=1e-4)
    return model


def make_table(gap=None):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(80, 2)) + np.c_[5:13:0.1], columns=["a", "b"])
    y = (X["a"] - 2 * X["b"]).to_numpy()
    if gap is not None:
        X.iloc[gap] = [np.nan, 9]
    return X, y


class NotesWidth(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.width_ = X.shape[1]
        return self

    def transform(self, X):
        return X - X.mean()


class LearnsLate(Power):
    def transform(self, X):
        return X - vars(self).setdefault("mean", X.mean())


def log_calls(fit):
    return lambda *args: fit(*args)


class DecoratedFit(TransformerMixin, BaseEstimator):
    @log_calls
    def fit(self, X, y=None):
        self.mean_ = X.mean()
        return self

    def transform(self, X):
        return X.clip(upper=self.mean_, axis=1)


@pytest.mark.parametrize(
    ("step", "gap"),
    [
        (FunctionTransformer(lambda X: X - X.mean()), None),
        (FunctionTransformer(pd.DataFrame.rank), None),
        (FunctionTransformer(lambda X: X.clip(upper=X.quantile(0.99), axis=1)), None),
        (FunctionTransformer(lambda X: X.where(X > 3.5, X.mean(), axis=1)), None),
        (FunctionTransformer(lambda X: X.fillna(X.mean())), 33),
        (FunctionTransformer(lambda X: X.fillna(X.mean())), 75),
        (ColumnTransformer([("a", FunctionTransformer(pd.DataFrame.cumsum), ["a"])]), None),
        (make_pipeline(SimpleImputer(), FunctionTransformer(scale)), None),
        (NotesWidth(), None),
        (LearnsLate(), None),
        (DecoratedFit(), None),
    ],
)
def test_a_step_whose_features_depend_on_other_rows_is_run_on_them_all(step, gap):
    model = check_equals_a_fresh_fit(lambda: clone(step), *make_table(gap))
    assert model.history_[-1]["method"] == "partial_unfit and refit"


class Cap(TransformerMixin, BaseEstimator):
    """It overwrites one parameter, and changes the other in place."""

    def __init__(self, cap=None, seen=()):
        self.cap, self.seen = cap, seen

    def fit(self, X, y=None):
        if self.cap is None:
            self.cap = float(X["a"].mean())
        self.seen += X["b"].tolist()
        self.n_features_in_ = X.shape[1]
        return self

    def transform(self, X):
        return X.clip(upper=self.cap)


@pytest.mark.parametrize("trip", [lambda model: model, reloaded, lambda model: model.refit()])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda step: step,
        lambda step: make_union(make_pipeline(step)),
        lambda step: ColumnTransformer([], remainder=make_pipeline(step)),
    ],
)
def test_a_step_that_overwrites_its_parameters_starts_from_those_given(wrap, trip):
    X, y = make_table()
    model = check_equals_a_fresh_fit(lambda: wrap(Cap(seen=[])), X, y, trip)
    assert struct.pack(">d", X["b"][10]) in pickle.dumps(model)
    assert struct.pack(">d", X["b"][9]) not in pickle.dumps(model)


def test_a_parameter_that_the_user_sets_stays_though_the_step_had_overwritten_it():
    X, y = make_table()
    model = make_incremental_pipeline(Cap(seen=[]), CSVRGRegressor()).fit(X, y)
    model[0].set_params(cap=7.0)
    assert model.partial_fit(X, y).partial_fit(X, y)[0].cap == 7


class Lengths(TransformerMixin, BaseEstimator):
    def __init__(self):
        self.cache = {}

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return np.array([[self.cache.setdefault(text, len(text))] for text in X])


def test_a_steps_own_cache_keeps_no_removed_row():
    model = make_incremental_pipeline(Lengths(), CSVRGRegressor())
    model.fit(["a", "bb", "ccc", "secret"], range(4)).partial_unfit(["secret"], [3])
    assert b"secret" not in pickle.dumps(model)
    with pytest.raises(ValueError, match="Lengths in this pipeline keeps training rows"):
        model.partial_fit(["dddd"], [4]).without_data()


class Settings:
    power = 1.0

    def __init__(self):
        self.offset = 0.0


WEIGHTS, LIMITS, TABLE, SETTINGS = np.ones(2), [99.0], pd.DataFrame({"rate": [1.0]}), Settings()
SEEN = []


def weigh(X, factors):
    SEEN.append(len(X))
    X = np.minimum(X * WEIGHTS * TABLE["rate"][0], LIMITS[0])
    return (X * factors[0]) ** SETTINGS.power + X**2 * SETTINGS.offset


@pytest.mark.parametrize(
    "edit",
    [
        lambda model, patch: WEIGHTS.fill(2),
        lambda model, patch: LIMITS.insert(0, 9.0),
        lambda model, patch: TABLE.__setitem__("rate", 3.0),
        lambda model, patch: patch.setattr(SETTINGS, "offset", 1.0),
        lambda model, patch: patch.setattr(Settings, "power", 2.0),
        lambda model, patch: model[0].kw_args["factors"].insert(0, 4.0),
    ],
)
def test_a_value_that_a_function_reads_may_be_changed_in_place(edit, monkeypatch):
    for name in ("WEIGHTS", "LIMITS", "TABLE"):
        monkeypatch.setitem(globals(), name, globals()[name].copy())
    X, y = make_table()
    step = FunctionTransformer(weigh, kw_args={"factors": [1.0]})
    model = make_incremental_pipeline(step, CSVRGRegressor(alpha=ALPHA, tol=1e-12))
    model.fit(X[:60], y[:60]).partial_fit(X[60:65], y[60:65]).predict(X)
    SEEN.clear()  # the function's own log is no edit
    model.partial_fit(X[65:70], y[65:70])
    assert SEEN == [5]
    edit(model, monkeypatch)
    model.partial_fit(X[70:], y[70:])
    expected = make_pipeline(clone(model[0]), Ridge(ALPHA * 80)).fit(X, y).predict(X)
    assert_allclose(model.predict(X), expected, atol=1e-4)
