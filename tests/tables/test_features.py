import decimal
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from cfsm_sklearn.preprocessing import AdditiveFeatures
from tests.tables.helpers import assert_same_features, make_table

PAIRS = [("signed", "flag"), ("city", "gappy"), ("when.hour", "tail")]


@estimator_checks.parametrize_with_checks([AdditiveFeatures()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "name",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_scikit_learns_checks_of_names(name):
    getattr(estimator_checks, name)("AdditiveFeatures", AdditiveFeatures())


def test_a_ridge_on_the_features_recovers_curves_and_a_surface():
    (table, y), (test, truth) = make_table(2000), make_table(500, seed=1)
    curves, paired = (
        make_pipeline(AdditiveFeatures(pairs=pairs), Ridge()).fit(table, y).score(test, truth)
        for pairs in (None, PAIRS)
    )
    assert curves < 0.7
    assert paired > 0.97


def test_each_feature_is_what_its_name_says():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"a": rng.integers(-300, 300, 5000) / 4, "b": rng.choice(["p", "q", None], 5000)}
    )
    table.loc[::9, "a"] = np.nan
    step = AdditiveFeatures(pairs=[("a", "b")]).fit(table)
    features, names = step.transform(table).toarray(), step.get_feature_names_out()
    assert len(set(names)) == len(names) == features.shape[1]

    def evaluate(factor, suffix):
        if factor.endswith(" is missing"):
            return table[factor[0]].isna().to_numpy()
        if factor[1] == "=":
            return (table["b"] == factor[2:]).to_numpy()
        level = {name.split()[0] for name in names if "≈" in name and name.endswith(suffix)}
        knots = np.sort([float(one[2:]) for one in level])
        x = table["a"] if suffix == " [4]" else table["a"].fillna(0)  # a round median
        return np.nan_to_num(np.interp(x, knots, knots == float(factor[2:])))

    for name, column in zip(names, features.T, strict=True):
        factors, bracket, suffix = name.partition(" [")
        expected = np.prod(
            [evaluate(one, bracket + suffix) for one in factors.split(" × ")], axis=0
        )
        assert column.any()
        np.testing.assert_allclose(column / column.max(), expected / expected.max(), atol=1e-12)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda table: table.convert_dtypes(),
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
        lambda table: table.astype(object),
        lambda table: table.assign(when=table["when"].dt.strftime("%Y-%m-%dT%H:%M:%S")),
        lambda table: table.astype({"count": "Sparse[int]", "when": "period[s]"}),
        lambda table: table.to_numpy(),
        lambda table: table.to_numpy().tolist(),
        lambda table: table.astype({"city": "category", "when": "M8[ns]", "flag": "uint8"}),
        lambda table: table.astype({"when": "M8[s]", "count": "float32"}),
        lambda table: table.assign(count=[decimal.Decimal(one) for one in table["count"]]),
        lambda table: table.assign(when=table["when"].dt.tz_localize("Asia/Tokyo")),
        lambda table: pl.from_pandas(table).cast({"city": pl.Categorical}).fill_null(np.nan),
    ],
)
def test_every_library_and_dtype_gives_the_same_features(convert):
    table, _ = make_table(300)
    table.loc[::7, ["city", "when"]] = None
    step = AdditiveFeatures(pairs=[(1, 3), (5, 6)])
    assert_same_features(step.fit_transform(convert(table)), step.fit_transform(table))


def test_the_order_of_the_rows_does_not_matter():
    table, _ = make_table(700)
    first, second = (AdditiveFeatures(pairs=PAIRS).fit(rows) for rows in (table, table[::-1]))
    assert_same_features(first.transform(table), second.transform(table))


@pytest.mark.parametrize(("unit", "origin"), [(1e-200, 0), (3e200, 0), (1, 1.7e9), (-0.37, 1)])
def test_a_curve_is_as_good_in_any_unit(unit, origin):
    x = np.random.default_rng(0).normal(size=(4000, 1))
    X, y = origin + unit * x, np.sin(3 * x[:, 0]) + (x[:, 0] > 0.3)
    model = make_pipeline(AdditiveFeatures(), Ridge()).fit(X[:3000], y[:3000])
    assert model.score(X[3000:], y[3000:]) > 0.98


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.floats(), st.integers(1, 40)), min_size=1, max_size=30))
def test_any_floats_give_finite_features_that_sum_to_a_constant(counted):
    x = np.repeat(*map(np.array, zip(*counted, strict=True)))[:, None]
    step = AdditiveFeatures().fit(x)
    features = step.transform(np.vstack([x[~np.isnan(x[:, 0])], [[-np.inf], [0.1], [np.inf]]]))
    assert features.has_canonical_format
    assert (features.data > 0).all()
    assert np.ptp(np.asarray(features.sum(axis=1))) < 1e-9
    assert len(set(step.get_feature_names_out())) == features.shape[1]


def test_a_rare_flag_and_the_tail_beyond_a_spike_are_resolved():
    rng = np.random.default_rng(0)
    gain = np.where(rng.random(20_000) < 0.05, rng.lognormal(8, 1, 20_000), 0)
    knots = AdditiveFeatures().fit(np.c_[np.arange(20_000) < 3, gain]).knots_
    assert knots["x0"].tolist() == [0, 1]
    assert len(knots["x1"]) > 20


def test_ids_and_free_text_leave_nothing_and_unseen_levels_get_no_effect():
    ids = np.random.default_rng(0).integers(10**11, 10**12, 500)
    table = pd.DataFrame({"id": ids, "note": [f"secret {one}" for one in ids]})
    table["kind"] = ["a", "b"] * 249 + ["secret kind"] * 2
    step = AdditiveFeatures().fit(table)
    assert b"secret" not in pickle.dumps(step)
    assert not np.isin(ids, step.knots_["id"]).any()
    assert step.categories_ == {"kind": ["a", "b"]}
    assert not step.transform(table.assign(kind="new"))[:, -2:].nnz


@pytest.mark.parametrize("named", [["code"], [0], [True, False]])
def test_codes_are_the_same_levels_as_integers_or_floats(named):
    table = pd.DataFrame({"code": [10, 2, 33] * 4, "x": range(12)})
    step = AdditiveFeatures(categorical_features=named).fit(table)
    assert step.categories_ == {"code": [2, 10, 33]}
    assert_same_features(step.transform(table.astype(float)), step.transform(table))


def test_dates_are_read_on_the_training_zones_clock():
    times = pd.DataFrame({"when": pd.date_range("2024-03-01", periods=900, freq="h", tz="CET")})
    step = AdditiveFeatures().fit(times)
    elsewhere = times.assign(when=times["when"].dt.tz_convert("America/Lima"))
    assert_same_features(step.transform(elsewhere), step.transform(times))
    assert step.get_feature_names_out()[0].startswith("when≈2024-03-0")
    with pytest.raises(ValueError, match="'when' has a time zone"):
        step.transform(times.assign(when=times["when"].dt.tz_localize(None)))


def test_durations_and_times_of_day_are_numbers():
    spans = pd.to_timedelta(np.arange(96) * 900, "s")
    table = pd.DataFrame({"span": spans, "time": (pd.Timestamp(0) + spans).time})
    numbers = np.arange(96)[:, None] * [900, 0.25]
    assert_same_features(*(AdditiveFeatures().fit_transform(X) for X in (table, numbers)))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"pairs": ("tail", "flag")}, "list of pairs"),
        ({"pairs": [("tail", "nope")]}, "'nope', which is not a column"),
        ({"pairs": [("tail", 0)]}, "repeats"),
        ({"pairs": [(0, 1), (1, 0)]}, "repeats"),
        ({"categorical_features": "count"}, "list of columns"),
        ({"categorical_features": [True]}, "needs 8 values"),
        ({"categorical_features": ["when"]}, "'when', which has dates"),
    ],
)
def test_bad_parameters_are_refused(params, message):
    with pytest.raises(ValueError, match=message):
        AdditiveFeatures(**params).fit(make_table(20)[0])


def test_bad_columns_are_refused_by_name():
    table, _ = make_table(20)
    step = AdditiveFeatures().fit(table)
    with pytest.raises(ValueError, match="'count' has text, but had numbers"):
        step.transform(table.astype({"count": str}))
    with pytest.raises(TypeError, match="'tail' has values of several types"):
        step.fit(table.assign(tail=[1.5, "n/a"] * 10))
    with pytest.raises(TypeError, match="'tail' has the type list"):
        step.fit(table.assign(tail=[[1]] * 20))
    with pytest.raises(ValueError, match="names two columns"):
        step.fit(table.assign(**{"when.hour": 1}))


@pytest.mark.parametrize(
    "text",
    [
        *("{}.5", "-{}e3", "${}.50", "{}%", "1 0{:02},50 €", "({}.5)", "\u2212{}.5", "{} km"),
        *("{:04}-01-31", "1/2/19{:02}", "2 Jan 19{:02}", "March 2, 19{:02}", "02-Mar-{:02}"),
    ],
)
def test_numbers_and_dates_left_as_text_are_pointed_out(text, recwarn):
    column = [text.format(number) for number in range(90)] + ["?"] * 10
    AdditiveFeatures().fit(pd.DataFrame({"zip": ["10115"] * 100, "id": "user" + pd.Series(column)}))
    assert not recwarn
    with pytest.warns(UserWarning, match="'price' has numbers or dates as text"):
        AdditiveFeatures().fit(pd.DataFrame({"price": column}))


@pytest.mark.parametrize("gap", [None, ""])
@pytest.mark.parametrize("text", ["{}.5", "19{:02}-01-31"])
def test_the_value_that_spoils_a_column_is_named_however_many_are_missing(text, gap):
    column = [text.format(number) for number in range(40)] + [gap] * 100
    column[7] = "#REF!"
    with pytest.warns(UserWarning, match="cannot be read is '#REF!'"):
        AdditiveFeatures().fit(pd.DataFrame({"price": column}))


def test_a_date_that_cannot_be_read_is_named():
    table = pd.DataFrame({"day": ["2024-02-27", None, "2024-02-28", "2024-02-30", "2024-03-01"]})
    with pytest.raises(ValueError, match="cannot be read is '2024-02-30'"):
        AdditiveFeatures().fit(table[:3]).transform(table)


def test_repeated_dates_in_no_standard_format_are_pointed_out_unless_they_are_codes(recwarn):
    table = pd.DataFrame({"day": ["01/02/2024", "02/02/2024"] * 20})
    assert AdditiveFeatures(categorical_features=["day"]).fit(table).categories_
    assert not recwarn
    with pytest.warns(UserWarning, match="'day' has numbers or dates as text"):
        AdditiveFeatures().fit(table)


def test_a_missing_value_that_training_never_saw_is_a_typical_one():
    rng = np.random.default_rng(0)
    gain = np.where(rng.random(2000) < 0.1, rng.lognormal(8, 1, 2000), 0)
    X = np.c_[gain, rng.lognormal(3, 1, 2000)]
    model = make_pipeline(AdditiveFeatures(pairs=[(0, 1)]), Ridge()).fit(X, X @ [1, 100])
    assert model.predict([[np.nan, np.nan]])[0] == pytest.approx(100 * np.exp(3), rel=0.3)


@pytest.mark.parametrize(
    ("start", "end"), [("2024-03-01", "2025-01-01"), ("2024-03-05", "2024-03-11")]
)
def test_a_trend_is_not_lost_when_the_first_year_or_week_turns(start, end):
    table = pd.DataFrame({"when": pd.date_range(start, end, periods=1001)})
    model = make_pipeline(AdditiveFeatures(), Ridge()).fit(table[:1000], np.arange(1000))
    assert model.predict(table[1000:])[0] == pytest.approx(1000, abs=30)


def test_the_value_of_a_row_or_two_is_never_a_knot():
    x = np.r_[np.zeros(500), 1234.56, 1234.56][:, None]
    assert not AdditiveFeatures().fit(x).knots_
    assert AdditiveFeatures().fit(np.r_[x, [[999.9]]]).knots_["x0"].tolist() == [0, 1024]


def test_a_pickle_names_no_private_class():
    table, _ = make_table(200)
    step = AdditiveFeatures(pairs=PAIRS).fit(table)
    assert b"preprocessing._" not in pickle.dumps(step)
    assert_same_features(pickle.loads(pickle.dumps(step)).transform(table), step.transform(table))
