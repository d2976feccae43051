import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, OneHotEncoder, StandardScaler

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn.modules import MLP
from tests.helpers import make_data, reloaded, true_gap

X, Y = make_data("multiclass", 200)
TABLE = {
    "size": np.where(np.arange(200) % 7 == 3, np.nan, X[:, 0]),
    "count": np.round(X[:, 1]).astype(int),
    "town": [None if i % 11 == 5 else "abc"[int(v) % 3] for i, v in enumerate(2 * X[:, 2])],
}
TEXTS = [" ".join(f"w{j}x{int(v)}" for j, v in enumerate(row)) for row in X]


def for_table():
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    return ColumnTransformer([("n", numbers, ["size", "count"]), ("c", OneHotEncoder(), ["town"])])


def flatten(images):
    return images.reshape(len(images), -1) / 255


CASES = {
    "pandas": (pd.DataFrame(TABLE), for_table()),
    "categories": (pd.DataFrame(TABLE).astype({"town": "category", "count": "Int64"}), for_table()),
    "polars": (pl.DataFrame(TABLE), for_table()),
    "texts": (TEXTS, TfidfVectorizer()),
    "series": (pd.Series(TEXTS), TfidfVectorizer()),
    "dicts": ([{"a": row[0], "b": str(row[1] > 0)} for row in X], DictVectorizer()),
    "array": (X, PCA(3)),
    "supervised": (X.tolist(), SelectKBest(k=2)),
    "sparse": (sparse.csr_array(np.round(X)), MaxAbsScaler()),
    "images": (
        (X[:, :4] * 40).astype(int).astype(np.uint8).reshape(-1, 2, 2),
        FunctionTransformer(flatten),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_at_the_optimum_between_refits_and_a_plain_pipeline_after_one(case):
    rows, front = CASES[case]
    model = make_incremental_pipeline(front, CSVRGClassifier(alpha=0.01), refit_fraction=None)
    model.partial_fit(rows[:120], Y[:120], sample_ids=range(120))
    model = reloaded(model.partial_fit(rows[120:], Y[120:], sample_ids=range(120, 200)))
    model.partial_unfit(rows[180:], Y[180:], sample_ids=range(180, 200)).partial_unfit(
        sample_ids=range(30)
    )
    kept, labels = rows[30:180], Y[30:180]
    assert model.n_samples_ == 150
    assert true_gap(model[-1], model[:-1].transform(kept), labels) <= 1e-4
    peer = LogisticRegression(C=1 / 1.5, solver="newton-cholesky", tol=1e-12)
    expected = make_pipeline(clone(front), peer).fit(kept, labels).predict_proba(rows)
    assert_allclose(model.refit().predict_proba(rows), expected, atol=1e-7)
    assert [call["method"] for call in model.history_[-2:]] == ["partial_unfit", "refit"]
    assert model.partial_unfit(rows[30:40], Y[30:40], sample_ids=range(30, 40)).n_samples_ == 140


@pytest.mark.parametrize("forget", ["auto", "retrain"])
def test_on_a_schedule_only_a_refit_takes_a_removed_row_out_of_the_transformers(forget):
    last = CSVRGClassifier(forget=forget)
    model = make_incremental_pipeline(TfidfVectorizer(), last, refit_fraction=1)
    model.fit([*TEXTS, "top secretword"], [*Y, 0]).partial_unfit(["top secretword"], [0])
    assert b"top secretword" not in pickle.dumps(model)
    assert (b"secretword" in pickle.dumps(model.without_data())) == (forget == "auto")
    assert b"secretword" not in pickle.dumps(model.refit())


@pytest.mark.parametrize(
    ("fraction", "window", "expected"),
    [
        (1, None, [10, 20, 40, 80, 160]),
        (3, None, [10, 40, 160]),
        (None, None, [10]),
        (1, 50, [10, 20, 40, 80, 130, 180]),
    ],
)
def test_refits_come_at_each_doubling_or_turnover(fraction, window, expected):
    last = CSVRGRegressor(max_samples=window)
    model, scalers = make_incremental_pipeline(StandardScaler(), last, refit_fraction=fraction), {}
    for end in range(10, 201, 10):
        scalers.setdefault(model.partial_fit(X[end - 10 : end], Y[end - 10 : end])[0], end)
    assert list(scalers.values()) == expected
    assert model.n_samples_ == (window or 200)
    assert_allclose(model[0].mean_, X[: expected[-1]][-(window or 200) :].mean(axis=0))


def test_words_come_and_go_in_front_of_a_network_which_trains_on():
    last = CSVRGClassifier(MLP, random_state=0)
    model = make_incremental_pipeline(TfidfVectorizer(), last).fit(TEXTS, Y, sample_ids=range(200))
    model.partial_fit(["top secretword"], [0], sample_ids=[200])
    assert "secretword" in model[0].vocabulary_
    model.partial_unfit(sample_ids=[200])
    assert b"secretword" not in pickle.dumps(model) + pickle.dumps(model.without_data())
    assert not any("refit" in call["method"] for call in model.history_)
    assert model.score(TEXTS, Y) > clone(model).fit(TEXTS, Y).score(TEXTS, Y) - 0.1


def test_a_network_is_trained_afresh_when_its_features_change_their_meaning():
    last = CSVRGClassifier(MLP, max_epochs=2, random_state=0)
    model = (
        make_incremental_pipeline(PCA(3), last).fit(X[:100], Y[:100]).partial_fit(X[100:], Y[100:])
    )
    assert_allclose(model.predict_proba(X), clone(model).fit(X, Y).predict_proba(X), atol=1e-5)


def test_fixed_transformers_are_never_refitted_unasked():
    model = make_incremental_pipeline(StandardScaler(), CSVRGClassifier(), refit_fraction=None)
    scaler = model.partial_fit(X[:10], Y[:10])[0]
    assert model.partial_fit(X[10:], Y[10:])[0] is scaler
    with pytest.raises(ValueError, match=r"refit\(\)"):
        model.set_params(standardscaler__with_mean=False).partial_fit(X, Y)
    assert model.refit()[0].n_samples_seen_ == 200


def test_rows_too_few_for_the_transformers_wait_for_more():
    model = make_incremental_pipeline(PCA(4), CSVRGClassifier())
    with pytest.warns(UserWarning, match="n_components"):
        model.partial_fit(X[:3], Y[:3], classes=[0, 1, 2, 3], sample_ids=[0, 1, 2])
    with pytest.warns(UserWarning, match="n_components"):
        model = reloaded(model).partial_unfit(sample_ids=[0])
    with pytest.raises(NotFittedError, match="cannot be fitted yet"):
        model.predict(X)
    model.partial_fit(X[3:], Y[3:], sample_ids=range(3, 200))
    fresh = clone(model).fit(X[1:], Y[1:], classes=[0, 1, 2, 3])
    assert_allclose(model.predict_proba(X), fresh.predict_proba(X), atol=1e-9)


def test_a_late_category_and_a_late_gap_do_not_stop_the_stream():
    model = make_incremental_pipeline(for_table(), CSVRGClassifier()).fit(pd.DataFrame(TABLE), Y)
    late = pd.DataFrame({"size": [1.0], "count": [np.nan], "town": ["new"]})
    assert "c__town_new" in model.partial_fit(late, [0])[0].get_feature_names_out()
    assert model.partial_unfit(late, [0]).refit().n_samples_ == 200


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[["count", "size"]], r"lacks \['town'\]"),
        (lambda t: t.to_numpy(), "kind is 'pandas'"),
        (lambda t: t.assign(size=np.inf), "infinity"),
        (lambda t: t.assign(size="big"), "Column 'size' is"),
        (lambda t: t[:1], "inconsistent numbers"),
    ],
)
@pytest.mark.parametrize("size", [2, 200])
def test_bad_rows_change_nothing(change, message, size):
    table = pd.DataFrame(TABLE)
    model = make_incremental_pipeline(for_table(), CSVRGClassifier()).fit(table, Y)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(change(table[:size]), Y[:size])
    assert pickle.dumps(model) == before


def test_changing_a_frame_after_passing_it_changes_nothing():
    table = pd.DataFrame(TABLE)
    model = make_incremental_pipeline(for_table(), CSVRGClassifier()).fit(table, Y)
    expected = model.predict_proba(table)
    table.loc[:, "size"] = 0.0
    assert_allclose(model.refit().predict_proba(pd.DataFrame(TABLE)), expected, atol=1e-9)


@pytest.mark.parametrize(
    "params",
    [
        {"pca__n_components": 2},
        {"pca": "passthrough"},
        {"csvrgclassifier": CSVRGClassifier(alpha=1)},
        {"csvrgclassifier__alpha": 1},
    ],
)
def test_a_changed_step_takes_effect_at_the_next_call(params):
    model = make_incremental_pipeline(PCA(3), CSVRGClassifier()).fit(X[:199], Y[:199])
    model = reloaded(model.set_params(**params)).partial_fit(X[199:], Y[199:])
    assert_allclose(model.predict_proba(X), clone(model).fit(X, Y).predict_proba(X), atol=0.01)


def test_with_every_row_removed_no_step_remembers_any():
    model = make_incremental_pipeline(TfidfVectorizer(), CSVRGClassifier()).fit(TEXTS, Y)
    assert not hasattr(model.partial_unfit(TEXTS, Y)[0], "vocabulary_")
    assert model.partial_fit(["one", "two"], ["a", "b"]).predict(["two"]).tolist() == ["b"]


def test_without_data_predicts_and_holds_no_rows():
    model = make_incremental_pipeline(TfidfVectorizer(), CSVRGClassifier()).fit(TEXTS, Y)
    shipped = reloaded(model.without_data())
    assert (shipped.predict(TEXTS) == model.predict(TEXTS)).all()
    assert TEXTS[0].encode() in pickle.dumps(model)
    assert TEXTS[0].encode() not in pickle.dumps(shipped)
    for call in (shipped.refit, lambda: shipped.partial_fit(TEXTS, Y)):
        with pytest.raises(ValueError, match="without_data"):
            call()


def test_the_last_step_must_be_ours():
    with pytest.raises(ValueError, match="last step must be"):
        make_incremental_pipeline(StandardScaler(), LogisticRegression()).fit(X, Y)


DAYS = [datetime.datetime(2024, month, 1, 0, 0, 0, 5000) for month in (1, 7)]
TYPED = {
    "pandas": pd.DataFrame(
        {
            "ordered": pd.Categorical(["mid", None], ["low", "mid", "high"], ordered=True),
            "when": pd.DatetimeIndex(DAYS, tz="Europe/London").as_unit("ms"),
            "gap": [pd.NaT, pd.Timedelta(5)],
            "nullable": pd.array([1, None], "Int64"),
            "small": np.float32([0.1, np.nan]),
            "day": [day.date() for day in DAYS],
        }
    ),
    "polars": pl.DataFrame(
        {
            "enum": pl.Series(["mid", None], dtype=pl.Enum(["low", "mid"])),
            "when": pl.Series(DAYS, dtype=pl.Datetime("ms")),
            "span": pl.Series([datetime.timedelta(1), None], dtype=pl.Duration("ms")),
            "pair": [{"b": 1, "a": "x"}, {"b": 2, "a": "y"}],
        }
    ),
    "series": pd.Series(["some", "text"], name="body"),
    "dates": np.array(DAYS, "datetime64[ns]")[:, None],
}
SEEN = []


def record(rows):
    SEEN.append(rows)
    return np.arange(len(rows))[:, None]


@pytest.mark.parametrize("name", TYPED)
def test_a_refit_sees_the_very_types_that_were_given_also_after_skops(name):
    rows = TYPED[name]
    model = make_incremental_pipeline(FunctionTransformer(record), CSVRGClassifier())
    saved = skops.io.dumps(model.fit(rows, [0, 1]))
    model = skops.io.loads(saved, trusted=skops.io.get_untrusted_types(data=saved)).refit()
    if name == "dates":
        np.testing.assert_array_equal(SEEN[-1], rows, strict=True)
    else:
        assert SEEN[-1].equals(rows)
        assert str(getattr(SEEN[-1], "dtypes", "")) == str(getattr(rows, "dtypes", ""))
    assert model.partial_unfit(rows[1:], [1]).n_samples_ == 1


def test_column_types_may_vary_from_batch_to_batch_but_numbers_stay_numbers():
    table = pd.DataFrame(TABLE)
    model = make_incremental_pipeline(for_table(), CSVRGClassifier()).fit(table, Y)
    model.partial_fit(table[:1].assign(town=np.nan, count=pd.array([None], "Int64")), [0])
    model.partial_fit(table[:2].assign(count=pd.array([1.5, None], "Float64")), [0, 1])
    with pytest.raises(ValueError, match=r"Column 'count' is text .* the value '1,200'"):
        model.partial_fit(table[:3].assign(count=["7", None, "1,200"]), [0, 1, 0])
    scaler = model.refit()[0].named_transformers_["n"][1]
    assert scaler.mean_[1] == pytest.approx(np.mean([*TABLE["count"], 1.5]))


def test_set_params_leaves_the_fitted_steps_alone_until_the_next_call():
    model = make_incremental_pipeline(StandardScaler(), CSVRGClassifier()).fit(X + 5, Y)
    expected = model.predict_proba(X)
    with pytest.raises(ValueError, match="nope"):
        model.set_params(csvrgclassifier=CSVRGClassifier(), standardscaler__nope=1)
    assert (model.set_params(standardscaler__with_mean=False).predict_proba(X) == expected).all()
    assert model.partial_fit(X[:1], Y[:1]).history_[-1]["method"] == "partial_fit and refit"
    assert (model.n_samples_, model[0].with_mean) == (201, False)


def test_a_first_batch_waits_for_features_but_not_with_a_bad_value():
    with pytest.raises(ValueError, match="NaN"):
        make_incremental_pipeline(PCA(1), CSVRGClassifier()).partial_fit([[np.nan], [1]], [0, 1])
    model = make_incremental_pipeline(OneHotEncoder(drop="first"), CSVRGClassifier())
    with pytest.warns(UserWarning, match="no features"):
        model.partial_fit([["a"]], [0])
    assert model.partial_fit([["b"]], [1]).predict([["a"], ["b"]]).tolist() == [0, 1]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_text_column_with_only_gaps_can_be_predicted_from(frame):
    gap = np.nan if frame is pd.DataFrame else None
    X = frame({"town": pd.Series(["Ely", gap, "Rye"]) if gap else ["Ely", gap, "Rye"]})
    model = make_incremental_pipeline(OneHotEncoder(), CSVRGClassifier()).fit(X, [0, 1, 0])
    for one in (model, model.without_data()):
        assert one.predict(frame({"town": [gap]})).tolist() == [1]
