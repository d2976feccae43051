"""A later frame means the same to the steps as the first did, in training and in ``predict``."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from cfsm_sklearn import CSVRGRegressor, make_incremental_pipeline

Y = np.arange(4.0)


def exact(*steps):
    return make_incremental_pipeline(*steps, CSVRGRegressor(alpha=1e-9, tol=1e-10))


@pytest.mark.parametrize("zone", ["UTC", "Europe/London", "-03:00"])
@pytest.mark.parametrize(
    ("form", "hours"),
    [
        (lambda t: t.to_frame(), lambda X: X["t"].dt.hour),
        (lambda t: t, lambda X: X.dt.hour),
        (lambda t: pd.DataFrame({"a": Y}, t), lambda X: X.index.hour),
        (lambda t: pl.from_pandas(t.to_frame()), lambda X: X["t"].dt.hour()),
        (pl.from_pandas, lambda X: X.dt.hour()),
    ],
)
def test_a_step_reads_the_same_hour_in_predict_as_in_training(form, hours, zone):
    times = pd.Series(pd.date_range("2024-01-01 12:00", periods=4, freq="2h", tz=zone), name="t")
    step = FunctionTransformer(lambda X: np.c_[hours(X).to_numpy()].astype(float))
    model = exact(step)
    elsewhere = form(times.dt.tz_convert("Asia/Tokyo"))
    model.fit(form(times), Y).partial_fit(elsewhere, Y)
    assert_allclose(model.predict(elsewhere), Y, atol=1e-3)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_may_come_in_any_order_also_in_predict(frame):
    a, b = Y, np.array([5.0, -1, 2, 0])
    model = exact(FunctionTransformer(np.asarray))
    model.fit(frame({"a": a, "b": b}), Y).partial_fit(frame({"b": b, "a": a}), Y)
    assert_allclose(model.predict(frame({"b": b, "a": a})), Y, atol=1e-3)


@pytest.mark.parametrize("later", ["int16", "uint8", "uint64", "float64", "Int64"])
def test_later_numbers_are_not_squeezed_into_the_first_calls_small_integers(later):
    model = exact(FunctionTransformer(np.square))
    model.fit(pd.DataFrame({"a": np.int8([1, 2])}), [1, 4])
    model.partial_fit(pd.DataFrame({"a": [15]}, dtype=later), [225])
    assert_allclose(model.predict(pd.DataFrame({"a": [10]})), [100], atol=0.01)


def test_a_new_ordered_category_takes_the_place_that_was_declared_for_it():
    def frame(values, order):
        return pd.DataFrame({"a": pd.Categorical(values, order, ordered=True)})

    ranks = FunctionTransformer(lambda X: X["a"].cat.codes.to_frame("a"))
    model = exact(ranks)
    order = ["low", "mid", "high"]
    model.fit(frame(order[::2], order[::2]), [0, 2]).partial_fit(frame(["mid"], order), [1])
    assert_allclose(model.predict(frame(order, order)), [0, 1, 2], atol=1e-3)


@pytest.mark.parametrize(
    ("first", "is_missing"),
    [
        (pl.DataFrame({"a": [1.5, None]}), lambda X: X.select(pl.all().is_null())),
        (pd.DataFrame({"a": [1.5, None]}, dtype="double[pyarrow]"), pd.isna),
    ],
)
def test_a_nan_from_pandas_is_missing_also_beside_rows_that_have_nulls(first, is_missing):
    model, later = exact(FunctionTransformer(is_missing)), pd.DataFrame({"a": [np.nan, 2]})
    model.fit(first, [0, 1]).partial_fit(later, [1, 0])
    assert_allclose(model.predict(later), [1, 0], atol=1e-3)


def pandas_categories(values, declared):
    return pd.DataFrame({"a": pd.Categorical(list(values), list(declared))})


def polars_categories(values, declared):
    return pl.DataFrame({"a": list(values)}, {"a": pl.Enum(list(declared))})


def codes(X):
    return (
        X["a"].cat.codes.to_frame("a") if hasattr(X, "iloc") else X.select(pl.all().to_physical())
    )


@pytest.mark.parametrize("frame", [pandas_categories, polars_categories])
def test_a_category_has_the_same_code_in_predict_as_in_training(frame):
    model = exact(FunctionTransformer(codes), OneHotEncoder())
    model.fit(frame("ac", "ac"), [0, 2]).partial_fit(frame("b", "abc"), [1])
    assert_allclose(model.predict(frame("abc", "abc")), [0, 1, 2], atol=1e-3)
    model.partial_unfit(frame("a", "a"), [0])
    assert_allclose(model.predict(frame("c", "c")), [2], atol=1e-3)


@pytest.mark.parametrize("frame", [pandas_categories, polars_categories])
def test_a_shipped_pipeline_has_the_categories_only_where_a_step_may_read_their_codes(frame):
    X, one = frame(["public", "secret"], ["public", "secret"]), frame(["secret"], ["secret"])
    shipped = exact(FunctionTransformer(codes)).fit(X, [0, 1]).without_data()
    assert_allclose(shipped.predict(one), [1], atol=1e-3)
    X = X.assign(b=[0, 1]) if hasattr(X, "iloc") else X.with_columns(b=pl.Series([0, 1]))
    unread = make_column_transformer((FunctionTransformer(np.exp), ["b"]))
    assert b"secret" not in pickle.dumps(exact(unread).fit(X, [0, 1]).without_data())


def test_a_category_of_booleans_stays_one_when_a_value_leaves():
    X = pd.DataFrame({"a": [True, True, False, False]}, dtype="category")
    model = exact(OneHotEncoder(handle_unknown="ignore")).fit(X, Y).partial_unfit(X[2:], Y[2:])
    assert_allclose(model.predict(X), 0.5, atol=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_predict_names_a_column_that_has_turned_into_text_if_a_step_reads_it(read):
    model = exact(make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["area"])))
    model.fit(read(io.StringIO("note,area\n1,75\n2,13")), [1, 2])
    assert_allclose(model.predict(read(io.StringIO("note,area\nlate,13"))), [2], atol=1e-3)
    with pytest.raises(ValueError, match=r"'area' is text here.*'2A'"):
        model.predict(read(io.StringIO("note,area\n1,75\n2,2A")))
