"""After every call, the whole pipeline against scikit-learn's, fitted afresh on the rows held."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import (
    CountVectorizer,
    HashingVectorizer,
    TfidfTransformer,
    TfidfVectorizer,
)
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.linear_model import ElasticNet, Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    StandardScaler,
    TargetEncoder,
)

from cfsm_sklearn import CSVRGRegressor, load, make_incremental_pipeline, save
from cfsm_sklearn._pipeline.following import moments
from tests.helpers import reloaded

ALPHA = 0.05
NUMBERS, WORDS = ["size", "age"], ["town", "floor"]


def drifting(n_rows, seed=0):
    """Levels and words come and go, the numbers drift, and some values are missing."""
    rng, time = np.random.default_rng(seed), np.linspace(0, 1, n_rows)
    town = (8 * time + rng.geometric(0.5, n_rows)).astype(int)
    words = (20 * time[:, None] + rng.geometric(0.25, (n_rows, 5))).astype(int)
    table = pd.DataFrame(
        {
            "size": 100 + 30 * time + rng.normal(size=n_rows) * (1 + 9 * time),
            "age": rng.integers(0, 20, n_rows) + np.round(10 * time),
            "town": [f"t{one}" for one in town],
            "floor": rng.integers(0, 3, n_rows) + (time > 0.7),
            "text": [" ".join(f"w{one}" for one in row) for row in words],
        }
    )
    y = table["size"] / 10 + np.sin(town) + np.cos(words).sum(axis=1) + rng.normal(size=n_rows)
    table.loc[(rng.random(n_rows) < 0.2) & (abs(time - 0.5) < 0.2), "age"] = np.nan
    table.loc[(rng.random(n_rows) < 0.1) & (time > 0.3), "town"] = np.nan
    return table, y.to_numpy()


def columns(numbers=None, words=None, **params):
    numbers = numbers or make_pipeline(SimpleImputer(), StandardScaler())
    words = words or OneHotEncoder(handle_unknown="ignore")
    return ColumnTransformer([("n", numbers, NUMBERS), ("w", words, WORDS)], **params)


def encoder(**params):
    return columns(words=OneHotEncoder(handle_unknown="infrequent_if_exist", **params))


def texts(table):
    return table["text"].tolist()


def dicts(table):
    return table[["size", "town", "floor"]].fillna({"town": "none"}).to_dict("records")


def numbers(table):
    return table[NUMBERS].to_numpy()


def same(table):
    return table


FILL = SimpleImputer(strategy="most_frequent")
ONE_HOT = OneHotEncoder(handle_unknown="ignore")
FOLLOWED = {
    "table": (same, [columns()]),
    "polars": (pl.from_pandas, [columns()]),
    "categories": (lambda table: table.astype({"town": "category"}), [columns()]),
    "objects": (lambda table: table[WORDS].to_numpy(object), [ONE_HOT]),
    "lists": (lambda table: table[WORDS].fillna("").astype(str).values.tolist(), [ONE_HOT]),
    "frames out": (same, [encoder(sparse_output=False).set_output(transform="pandas")]),
    "drop": (same, [encoder(drop="first")]),
    "binary": (same, [encoder(drop="if_binary")]),
    "rare": (same, [encoder(min_frequency=4, drop="first")]),
    "share": (same, [encoder(min_frequency=0.1)]),
    "most": (same, [encoder(max_categories=3)]),
    "mode": (same, [columns(FILL, make_pipeline(FILL, ONE_HOT))]),
    "constant": (same, [columns(SimpleImputer(strategy="constant", add_indicator=True))]),
    "weights": (same, [columns(transformer_weights={"n": 0.1})]),
    "scaled after": (same, [columns(sparse_threshold=1), StandardScaler(with_mean=False)]),
    "indicator": (
        numbers,
        [SimpleImputer(strategy="median", add_indicator=True), StandardScaler()],
    ),
    "powers": (numbers, [StandardScaler(), SimpleImputer(), PolynomialFeatures()]),
    "sparse": (lambda t: sparse.csr_array(numbers(t)), [SimpleImputer(), Normalizer()]),
    "counts": (texts, [CountVectorizer(ngram_range=(1, 2), binary=True)]),
    "pruned": (texts, [CountVectorizer(min_df=2, max_df=0.6, max_features=12)]),
    "tfidf": (texts, [TfidfVectorizer(sublinear_tf=True, min_df=2)]),
    "two steps": (texts, [CountVectorizer(), TfidfTransformer()]),
    "union": (texts, [make_union(CountVectorizer(), TfidfVectorizer(analyzer="char"))]),
    "hashed": (texts, [make_union(HashingVectorizer(n_features=8), CountVectorizer())]),
    "dicts": (dicts, [DictVectorizer(sparse=False), StandardScaler()]),
    "everything": (
        same,
        [
            make_column_transformer(
                (TfidfVectorizer(), "text"),
                (make_pipeline(FunctionTransformer(np.log), StandardScaler()), ["size"]),
                ("drop", ["age"]),
                (ONE_HOT, make_column_selector("town")),
                remainder="passthrough",
            )
        ],
    ),
}


def fresh(steps, X, y):
    peer = Ridge(alpha=ALPHA * len(y), tol=1e-12)
    return make_pipeline(*map(clone, steps), peer).fit(X, y)


def names(model):
    try:
        return model[:-1].get_feature_names_out().tolist()
    except AttributeError:
        return model[-1].n_features_in_


def through_a_folder(model, path):
    save(model, path)
    return load(path)


def streamed(steps, form, table, y, size, tmp_path):
    """Each call's model, and the rows that it should hold. It is saved and loaded on the way."""
    model = make_incremental_pipeline(*steps, CSVRGRegressor(alpha=ALPHA, tol=1e-12))
    held, rng = np.arange(0), np.random.default_rng(0)
    for number, new in enumerate(np.arange(len(y)).reshape(-1, size)):
        model.partial_fit(form(table.iloc[new]), y[new], sample_ids=new)
        yield model, (held := np.append(held, new))
        if number > 1:
            gone = np.union1d(held[: size // 2], rng.choice(held, size // 5))
            if number % 2:
                model.partial_unfit(sample_ids=gone)
            else:
                model.partial_unfit(form(table.iloc[gone]), y[gone])
            yield model, (held := np.setdiff1d(held, gone))
        if number in (0, 3):
            model = through_a_folder(model, tmp_path)
        elif number == 2:
            model = reloaded(model)


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize("case", FOLLOWED)
def test_a_followed_step_equals_a_fresh_fit_after_every_call_with_no_refit(case, tmp_path):
    (form, steps), (table, y) = FOLLOWED[case], drifting(150)
    asked = form(table[::5])
    for model, held in streamed(steps, form, table, y, 25, tmp_path):
        peer = fresh(steps, form(table.iloc[held]), y[held])
        assert names(model) == names(peer)
        assert_allclose(model.predict(asked), peer.predict(asked), atol=1e-3)
    if case != "two steps":
        assert not any("refit" in call["method"] for call in model.history_)


@pytest.mark.filterwarnings("ignore:Skipping features without any observed")
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("strategy", ["mean", "median", "most_frequent", "constant"])
def test_a_column_with_no_values_gets_some_and_loses_them_again(strategy, keep):
    y = drifting(100)[1]
    X = np.column_stack([y % 1, np.where(abs(np.arange(100) - 50) < 10, y, np.nan)])
    steps = [SimpleImputer(strategy=strategy, keep_empty_features=keep)]
    model = make_incremental_pipeline(
        *steps, CSVRGRegressor(alpha=ALPHA, tol=1e-12, max_samples=30)
    )
    for end in range(10, 101, 10):
        model.partial_fit(X[end - 10 : end], y[end - 10 : end])
        peer = fresh(steps, X[:end][-30:], y[:end][-30:])
        assert_allclose(model.predict(X), peer.predict(X), atol=1e-3)


@pytest.mark.parametrize("strategy", ["mean", "median"])
@pytest.mark.parametrize("params", [{}, {"fit_intercept": False}, {"l1_ratio": 0.5}])
def test_on_many_rows_the_model_is_a_fresh_fits_whoever_applies_the_scale(strategy, params):
    table, y = drifting(6000)
    steps = [columns(make_pipeline(SimpleImputer(strategy=strategy), StandardScaler()))]
    last = CSVRGRegressor(alpha=0.1, tol=1e-12, max_samples=4000, **params)
    model = make_incremental_pipeline(*steps, last).fit(table[:3000], y[:3000])
    for end in range(3500, 6001, 500):
        model.partial_fit(table[end - 500 : end], y[end - 500 : end])
        held = slice(max(end - 4000, 0), end)
        peer = ElasticNet(0.1, tol=1e-12, max_iter=99999, **params)
        peer = peer if "l1_ratio" in params else Ridge(0.1 * model.n_samples_, tol=1e-12, **params)
        peer = make_pipeline(clone(steps[0]), peer).fit(table[held], y[held])
        assert_allclose(model[-1].coef_, peer[-1].coef_, atol=1e-4)
        assert_allclose(model.predict(table[held]), peer.predict(table[held]), atol=1e-3)


@pytest.mark.parametrize("strategy", ["mean", "median"])
def test_fill_values_and_scales_are_exact_on_hard_columns(strategy):
    rng, time = np.random.default_rng(0), np.linspace(0, 1, 9000)
    noise = rng.normal(size=9000)
    X = np.column_stack(
        [
            30 * time + noise,  # drifts
            noise * np.where(time < 0.3, 100, 0.01),  # narrows
            np.exp(3 * noise),  # has its mean far outside the middle half
            (noise > 3 - 6 * time) * 5.0,  # has two values, whose median jumps
            time,  # gets an outlier for a while
            1.7e9 + np.round(9 * noise),  # has a large offset, and many ties
            np.where(time < 0.4, noise, 0.1),  # becomes constant
        ]
    )
    X[rng.random(X.shape) < 0.02] = np.nan
    X[3100, 4], last = 1e19, CSVRGRegressor(max_samples=2500)
    steps = SimpleImputer(strategy=strategy), StandardScaler()
    model = make_incremental_pipeline(*steps, last).fit(X[:2400], noise[:2400])
    for end in range(2500, 9001, 100):
        model.partial_fit(X[end - 100 : end], noise[end - 100 : end])
        peer = clone(make_pipeline(*steps)).fit(X[end - 2500 : end])
        assert_allclose(model[0].statistics_, peer[0].statistics_, rtol=1e-11, atol=1e-13)
        assert_allclose(model[1].mean_, peer[1].mean_, rtol=1e-11, atol=1e-13)
        assert_allclose(model[1].scale_, peer[1].scale_, rtol=1e-7)


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler()])
def test_a_scaler_that_moves_touches_no_held_row(scaler):
    X = np.random.default_rng(0).normal(size=(2000, 3))
    X[1990:] *= 5
    model = make_incremental_pipeline(scaler, CSVRGRegressor()).fit(X[:1900], X[:1900, 0])
    for start in range(1900, 2000, 10):
        model.partial_fit(X[start : start + 10], X[start : start + 10, 0])
    assert max(call["n_grad_evals"] for call in model.history_[2:]) < 100
    assert_allclose(model[-1].held_rows().X, clone(scaler).fit_transform(X), atol=1e-12)
    alone = reloaded(model[-1]).partial_unfit(model[-1].held_rows().X[:1], X[:1, 0])
    assert_allclose(alone.predict(model[0].transform(X)), X[:, 0], atol=0.1)


@pytest.mark.parametrize("n_rows", [300, 3000])
@pytest.mark.parametrize(
    "steps",
    [
        [StandardScaler()],
        [FunctionTransformer(np.asarray), StandardScaler()],
        [MinMaxScaler()],
        [StandardScaler(), PCA()],
    ],
    ids=["followed", "after a function", "range", "before a refitted one"],
)
def test_a_bad_value_that_is_removed_leaves_no_trace_in_the_scale(steps, n_rows):
    X = np.random.default_rng(0).normal(size=(n_rows, 2))
    y, bad = X @ [2, 1], np.array([[1e12, 0]])
    model = make_incremental_pipeline(*steps, CSVRGRegressor(alpha=ALPHA, tol=1e-10)).fit(X, y)
    model.partial_fit(bad, [0]).partial_unfit(bad, [0])
    assert_allclose(model.predict(X), fresh(steps, X, y).predict(X), atol=0.01)


def test_a_word_or_category_leaves_every_saved_form_with_its_last_row(tmp_path):
    from tests.saving.helpers import every_byte

    table, y = drifting(50)
    table.loc[[3, 4], ["town", "text"]] = "secrettown", "call 07700900123"
    table = table.astype({"town": "category"})
    steps = FOLLOWED["everything"][1]
    model = make_incremental_pipeline(*steps, CSVRGRegressor()).fit(table, y, sample_ids=range(50))
    for row, is_left in ((3, True), (4, False)):
        save(model.partial_unfit(sample_ids=[row]), tmp_path)
        forms = model, model.without_data(), model.to_sklearn()
        for saved in (every_byte(tmp_path), *map(pickle.dumps, forms)):
            assert [b"secrettown" in saved, b"07700900123" in saved] == [is_left] * 2


REFITTED = {
    "ordinal": columns(
        words=OrdinalEncoder(
            handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
        )
    ),
    "components": make_pipeline(columns(sparse_threshold=0), PCA(4)),
    "selected again": make_pipeline(
        columns(sparse_threshold=0),
        ColumnTransformer([("first", MinMaxScaler(), [0, 1])], remainder="passthrough"),
    ),
    "frames out": columns(words=TargetEncoder(cv=KFold(2))).set_output(transform="pandas"),
}


@pytest.mark.parametrize("case", REFITTED)
def test_any_other_step_is_fitted_again(case, tmp_path):
    steps, (table, y) = [REFITTED[case]], drifting(250)
    for model, held in streamed(steps, same, table, y, 50, tmp_path):
        rows = table.iloc[held]
        assert_allclose(model.predict(rows), fresh(steps, rows, y[held]).predict(rows), atol=1e-3)


def test_the_history_names_the_calls_in_which_a_step_was_fitted_anew():
    X, y = np.c_[["a", "b"] * 20 + ["c"] * 10], np.arange(50.0)
    model = make_incremental_pipeline(OrdinalEncoder(), CSVRGRegressor())
    for start in range(0, 50, 10):
        model.partial_fit(X[start : start + 10], y[start : start + 10])
    assert [call["n_samples"] for call in model.history_ if "refit" in call["method"]] == [50]


def test_a_step_that_learns_from_the_targets_follows_their_drift():
    X = np.tile(np.random.default_rng(0).normal(size=(100, 2)), (3, 1))
    y = np.append(X[:200, 0], 9 * X[200:, 1])
    model = make_incremental_pipeline(SelectKBest(f_regression, k=1), CSVRGRegressor())
    model.fit(X[:200], y[:200] + X[:200, 1] / 9).partial_fit(X[200:], y[200:])
    assert model[0].get_support().tolist() == [False, True]


class Squares(TransformerMixin, BaseEstimator):
    n_rows = 0

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        Squares.n_rows += len(X)
        return np.square(X)


@pytest.mark.parametrize("fraction", ["auto", None])
@pytest.mark.parametrize("after", [[], [StandardScaler()]])
def test_a_step_that_learns_nothing_sees_each_row_once(after, fraction, monkeypatch):
    monkeypatch.setattr(Squares, "n_rows", 0)
    X = np.random.default_rng(0).normal(size=(200, 2))
    model = make_incremental_pipeline(Squares(), *after, CSVRGRegressor(), refit_fraction=fraction)
    # The first call after a fit tries the step, and may make the features again unscaled.
    model.fit(X[:80], X[:80, 0] ** 2).partial_fit(X[80:120], X[80:120, 0] ** 2)
    Squares.n_rows = 0
    for start in range(120, 200, 20):
        model.partial_fit(X[start : start + 20], X[start : start + 20, 0] ** 2)
    assert Squares.n_rows == 80
    assert model.score(X, X[:, 0] ** 2) > 0.999


def test_a_removal_is_never_refused_for_what_it_leaves():
    rows = ["aa bb", "aa cc", "dd"]
    model = make_incremental_pipeline(CountVectorizer(min_df=2), CSVRGRegressor())
    with pytest.warns(UserWarning, match="cannot be fitted on 2"):
        model.fit(rows, [0, 1, 2]).partial_unfit(rows[:1], [0])
    assert not hasattr(model[0], "vocabulary_")
    assert list(model.partial_fit(["dd"], [2])[0].vocabulary_) == ["dd"]

    X = np.random.default_rng(0).normal(size=(6, 4))
    model = make_incremental_pipeline(PCA(4), CSVRGRegressor()).fit(X, X[:, 0])
    with pytest.warns(UserWarning, match="cannot be fitted on 2"):
        assert not hasattr(model.partial_unfit(X[:4], X[:4, 0])[0], "mean_")
    assert len(model.partial_fit(X[:2], X[:2, 0]).predict(X)) == 6


@pytest.mark.parametrize("trip", [same, reloaded])
@pytest.mark.parametrize(
    "meddle",
    [
        lambda model, table: model[0].set_params(tfidfvectorizer__ngram_range=(1, 2)),
        lambda model, table: model[0].named_transformers_["pipeline"][1].fit(table[["size"]]),
        lambda model, table: model[:-1].fit_transform(table[:9]),
    ],
)
def test_a_step_that_is_set_or_fitted_directly_is_fitted_again(meddle, trip):
    table, y = drifting(100)
    last = CSVRGRegressor(alpha=ALPHA, tol=1e-12)
    model = make_incremental_pipeline(*FOLLOWED["everything"][1], last)
    meddle(model.fit(table[:50], y[:50]).partial_fit(table[50:99], y[50:99]), table)
    model = trip(model).partial_fit(table[99:], y[99:])
    assert model.history_[-1]["method"] == "partial_fit and refit"
    assert_allclose(model.predict(table), fresh([model[0]], table, y).predict(table), atol=1e-3)


def test_going_back_to_auto_catches_up_with_the_rows():
    table, y = drifting(100)
    model = make_incremental_pipeline(columns(), CSVRGRegressor(), refit_fraction=None)
    model.fit(table[:20], y[:20]).partial_fit(table[20:99], y[20:99])
    model.set_params(refit_fraction="auto").partial_fit(table[99:], y[99:])
    assert names(model) == names(fresh([columns()], table, y))


@pytest.mark.parametrize("strategy", ["most_frequent", "median"])
def test_the_last_gap_leaves_as_the_value_that_it_was_filled_with(strategy):
    model = make_incremental_pipeline(SimpleImputer(strategy=strategy), ONE_HOT, CSVRGRegressor())
    model.fit(np.c_[[1.0, 1, 1, 2, 2]], range(5), sample_ids=range(5))
    model.partial_fit(np.c_[[1, np.nan]], [5, 6], sample_ids=[5, 6])
    # One call fills the gap, and moves the fill value from 1 to 2.
    model.partial_fit(np.full((4, 1), 2.0), range(4), sample_ids=range(6, 10), if_held="replace")
    model.partial_unfit(sample_ids=[0, 1, 2, 5])
    assert model[1].categories_[0].tolist() == [2]


@pytest.mark.parametrize("reach", [1, 4, 1024])
def test_running_medians_are_right_or_say_that_they_are_lost(reach, monkeypatch):
    monkeypatch.setattr(moments, "_REACH", reach)
    rng, n_exact = np.random.default_rng(reach), 0
    X = np.c_[rng.normal(size=600), rng.integers(0, 4, 600), rng.integers(0, 60, 600), np.ones(600)]
    X[rng.random(X.shape) < 0.2] = np.nan
    start, stop, summary = 0, 50, moments.Medians.measure(X[:50])
    for n_added, n_removed in rng.integers(0, [5, 3], (200, 2)):
        summary = summary.update(X[stop : (stop := stop + n_added)], 1)
        summary = summary.update(X[start : (start := start + n_removed)], -1)
        n_exact += summary.is_exact
        summary = summary if summary.is_exact else moments.Medians.measure(X[start:stop])
        assert summary.values.tolist() == np.nanmedian(X[start:stop], axis=0).tolist()
    assert n_exact > 50
