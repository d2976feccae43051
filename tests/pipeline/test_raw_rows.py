"""Raw rows come back as they came, and a value means the same in any type that can hold it."""

import datetime
import decimal
import io
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from cfsm_sklearn import CSVRGRegressor, load, make_incremental_pipeline, save
from cfsm_sklearn._rows import chunks
from tests.helpers import reloaded

Y = np.arange(4.0)
DAYS = pd.date_range("2024-03-29", periods=4, unit="us")
DECIMALS = [decimal.Decimal(one) for one in ("1.50", "0.1", "-2", "3")]


def arrow(values):
    return pd.arrays.ArrowExtensionArray(pa.array(values))


def objects(*values):
    return pd.Series(values, dtype=object)


PANDAS = pd.DataFrame(
    {
        "int8": np.int8([1, 2, 3, 4]),
        "uint64": np.uint64([2**64 - 1, 2**64 - 2, 1, 0]),
        "float32": np.float32([0.1, np.nan, np.inf, -0.0]),
        "bool": [True, False, True, True],
        "Int64": pd.array([1, None, 3, 4], "Int64"),
        "boolean": pd.array([True, None, False, True]),
        "string": pd.array(["a", None, "é", ""], "string"),
        "text": ["a", np.nan, "b", "c"],
        "none": objects("a", None, "b", "c"),
        "mixed": objects("a", 1, 2.5, (1, 2)),
        "lists": objects([1], [], {"a": 1}, {2}),
        "huge": objects(2**70, 1, 2, 3),
        "decimal": objects(*DECIMALS),
        "date": objects(*DAYS.date),
        "category": pd.Categorical(["b", None, "a", "b"], ["b", "z", "a"]),
        "ordered": pd.cut([1, 5, 9, 2], [0, 3, 6, 10]),
        "zoned": DAYS.tz_localize("Europe/London"),
        "dateutil": DAYS.tz_localize("dateutil/Europe/Paris"),
        "span": pd.to_timedelta([1, None, 3, 4], "s"),
        "period": DAYS.to_period("D"),
        "sparse": pd.arrays.SparseArray([0.0, 1, 0, 2], fill_value=0.0),
        "arrow decimal": arrow(DECIMALS),
        "arrow list": arrow([[1], None, [], [2, 3]]),
    }
).set_axis(pd.Index(list("wxyz"), name="key"))
POLARS = pl.DataFrame(
    {
        "int": [1, None, 3, 4],
        "float": [1.0, None, float("nan"), 2],
        "text": ["a", None, "b", ""],
        "bytes": [b"a", None, b"b", b""],
        "enum": pl.Series(["b", None, "a", "b"], dtype=pl.Enum(["b", "z", "a"])),
        "category": pl.Series(["b", None, "a", "b"], dtype=pl.Categorical),
        "decimal": DECIMALS,
        "zoned": pl.Series(DAYS).dt.replace_time_zone("Asia/Tokyo"),
        "time": [datetime.time(hour) for hour in range(4)],
        "list": [["a"], None, [], ["b", "c"]],
        "struct": [{"b": n, "a": "x"} for n in range(4)],
    }
)
NUMBERS = np.array([[0, 1], [2, 0], [0, 0], [3, 4]])
GIVEN = {
    "pandas": PANDAS,
    "numbered columns": pd.DataFrame(NUMBERS, DAYS.rename("day")),
    "two-level index": pd.DataFrame({"a": Y}, pd.MultiIndex.from_product([["x", "y"], [1, 2]])),
    "polars": POLARS,
    "arrow": pa.table({"a": Y, "b": [[1], None, [], [2]]}),
    "series": PANDAS["text"],
    "dicts": [{"a": 1}, {"b": "x", "a": 2.5}, {}, {"c": [1, 2]}],
    "tokens": [["a", "b"], ["c"], [], ["a"]],
    "strings": np.array([["a"], ["bb"], ["c"], ["d"]]),
    "objects": np.array([["a", 1], ["b", 2], [None, 3], ["a", 4]], object),
    "images": np.arange(32, dtype=np.uint8).reshape(4, 2, 4),
    "csr_array": sparse.csr_array(NUMBERS),
    "csc_matrix": sparse.csc_matrix(NUMBERS.astype(np.float32)),
}


def positions(X):
    return np.ones((len(X) if isinstance(X, list) else X.shape[0], 1))


def holder(X, y=Y, **params):
    return make_incremental_pipeline(FunctionTransformer(positions), CSVRGRegressor()).fit(
        X, y, **params
    )


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(got, expected, check_freq=False)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(got, expected)
    elif isinstance(expected, pl.DataFrame):
        assert_frame_equal(got, expected)
    elif sparse.issparse(expected):
        assert_array_equal(got.toarray(), expected.toarray(), strict=True)
    elif isinstance(expected, np.ndarray):
        assert_array_equal(got, expected, strict=True)
    else:
        assert got == expected


@pytest.mark.parametrize("name", GIVEN)
def test_rows_come_back_as_they_came_and_are_found_again(name, tmp_path):
    X = GIVEN[name]
    if name == "pandas":  # Arrow knows a zone by its name
        X = X.drop(columns="dateutil")
    save(reloaded(holder(X[:1], Y[:1]).partial_fit(X[1:], Y[1:])), tmp_path)
    model = load(tmp_path)
    assert_same(model.held_rows().X, X)
    with pytest.raises(ValueError, match="not held"):
        model.partial_unfit(X[:1], Y[1:2])
    assert model.partial_unfit(X[1:], Y[1:]).held_rows().y.tolist() == [0]


@pytest.mark.parametrize("column", PANDAS)
def test_rows_that_differ_in_one_column_of_any_type_are_told_apart(column):
    X = PANDAS[[column]]
    model = holder(X[:2], [0, 0], sample_ids=[0, 1]).partial_unfit(X[:1], [0])
    assert model.sample_ids_.tolist() == [1]


def csv(X):
    return pd.read_csv(io.StringIO(X.to_csv(index=False)), float_precision="round_trip")


TRIPS = {
    "csv": csv,
    "parquet": lambda X: pd.read_parquet(io.BytesIO(X.to_parquet())),
    "polars csv": lambda X: pl.read_csv(io.StringIO(X.to_csv(index=False))),
    "polars": pl.from_pandas,
    "nullable": np.errstate(invalid="ignore")(pd.DataFrame.convert_dtypes),  # 2.2 casts infinity
    "objects": lambda X: X.astype(object),
    "reversed": lambda X: X.iloc[:, ::-1],
    "dask": lambda X: dd.from_pandas(X.drop(columns=["decimal", "date"]), 2),
}


@pytest.mark.filterwarnings("ignore:The 'float_precision' argument")
@pytest.mark.parametrize("trip", TRIPS)
def test_rows_are_found_after_a_trip_through_a_file(trip):
    names = ["int8", "float32", "bool", "Int64", "boolean", "text", "none", "decimal", "date"]
    X = PANDAS[[*names, "category", "zoned"]].assign(naive=DAYS, digits=["12", "7", "30", "4"])
    X = X.iloc[np.arange(200) % 4].assign(measured=np.random.default_rng(0).lognormal(0, 6, 200))
    X = X.reset_index(drop=True)
    model = holder(X.drop(columns=["decimal", "date"]) if trip == "dask" else X, np.zeros(200))
    assert model.partial_unfit(TRIPS[trip](X[:150]), np.zeros(150)).n_samples_ == 50
    assert_array_equal(model.held_rows().X["measured"], X["measured"][150:])


@pytest.mark.parametrize(
    ("held", "asked", "is_found"),
    [
        ([1, 0], [True], True),
        ([1, 0], pd.Categorical([1]), True),
        ([1, 0], [1.5], False),
        ([True, False], [2], False),
        ([1.5, 0], objects(DECIMALS[0]), True),
        (objects(*DECIMALS[:2]), objects(decimal.Decimal("1.5")), True),
        ([2**53 + 1, 0], [2**53], False),
        ([1e15, 0], [1e15 + 1], False),
        ([0.1, 0], [np.nextafter(0.1, 1)], False),
        ([1.7e9 + 0.123, 0], [1.7e9 + 0.124], False),
        (DAYS[:2], DAYS[:1].as_unit("ns"), True),
        (DAYS[:2], DAYS[:1].as_unit("ns") + pd.Timedelta(1), False),
        (DAYS[:2].tz_localize("UTC"), DAYS[:1].tz_localize("UTC").tz_convert("Asia/Tokyo"), True),
        (objects(None, "a"), [np.nan], True),
        (objects("None", "nan"), [np.nan], False),
        ([pd.NaT, DAYS[0]], objects(pd.NA), True),
        (objects("a", 1), [1.0], True),
    ],
)
def test_a_value_is_the_same_in_any_type_that_can_hold_it(held, asked, is_found):
    model = holder(pd.DataFrame({"a": held}), [0, 0])
    model.partial_unfit(pd.DataFrame({"a": asked}), [0], missing="ignore")
    assert model.n_samples_ == 2 - is_found


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_an_array_is_found_in_another_dtype(form):
    model = holder(form(NUMBERS))
    model.partial_unfit(form(np.add(NUMBERS[:2], [[0, 0], [0.5, 0]])), Y[:2], missing="ignore")
    assert model.held_rows().y.tolist() == [1, 2, 3]


def test_equal_rows_under_different_ids_go_only_by_their_own():
    X = pd.DataFrame({"a": ["x"] * 4})
    model = holder(X, np.zeros(4), sample_ids={"order": [1, 2, 3, 4], "customer": [7, 8, 7, 8]})
    with pytest.raises(ValueError, match="different ids"):
        model.partial_unfit(X[:1], [0])
    model.partial_unfit(X[:2], [0, 0], sample_ids={"customer": [8]})
    assert model.sample_ids_["order"].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([True, False], [2, 3]),
        ([1, 0], objects(2, 3)),
        ([1, 0], pd.Categorical([2, 3])),
        (np.int8([1, 0]), [2.0, 3000.5]),
        ([np.nan, np.nan], [2, 3]),
        ([1.0, 0.0], objects(*DECIMALS[2:])),
        (pd.array([1, None], "Int64"), [2.5, np.nan]),
    ],
)
def test_numbers_may_change_their_type_from_batch_to_batch(first, second):
    batches = [pd.DataFrame({"a": one, "b": [1, 2]}) for one in (first, second)]
    steps = SimpleImputer(keep_empty_features=True), StandardScaler(), CSVRGRegressor(tol=1e-12)
    model = make_incremental_pipeline(*steps).fit(batches[0], Y[:2]).partial_fit(batches[1], Y[2:])
    floats = pd.concat([batch.astype(float) for batch in batches])
    expected = make_pipeline(*steps).fit(floats, Y).predict(floats)
    assert_allclose(np.concatenate([model.predict(one) for one in batches]), expected, atol=1e-4)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
@pytest.mark.parametrize("held", [None, np.nan])
def test_every_kind_of_missing_value_is_one_category_also_in_predict(held, missing):
    first, second = (pd.DataFrame({"a": objects("x", one)}) for one in (held, missing))
    model = make_incremental_pipeline(OneHotEncoder(), CSVRGRegressor()).fit(first, [0, 1])
    assert model.partial_fit(second, [0, 1])[-1].n_features_in_ == 2
    for one in (model, model.without_data()):
        for asked in (second, second.to_numpy().tolist(), pl.DataFrame({"a": ["x", None]})):
            asked = pd.DataFrame(asked, columns=["a"]) if isinstance(asked, list) else asked
            assert_allclose(one.predict(asked), [0, 1], atol=0.01)


def as_numbers(X):
    return np.asarray(X).astype(np.int64)


@pytest.mark.parametrize("fraction", ["auto", None])
@pytest.mark.parametrize(
    "form", [pd.DataFrame, pl.DataFrame, lambda c: np.asarray(c["t"])[:, None]]
)
def test_an_instant_means_the_same_in_any_unit(form, fraction):
    steps = FunctionTransformer(as_numbers), StandardScaler(), CSVRGRegressor(tol=1e-10)
    model = make_incremental_pipeline(*steps, refit_fraction=fraction)
    us, ns = (form({"t": DAYS.as_unit(unit).to_numpy()}) for unit in ("us", "ns"))
    model.fit(us[:2], Y[:2]).partial_fit(ns[2:], Y[2:]).partial_unfit(ns[:1], Y[:1])
    for asked in (us, ns):
        assert_allclose(model.predict(asked), Y, atol=0.01)
    finer = form({"t": (DAYS.as_unit("ns") + pd.Timedelta(1)).to_numpy()})
    if fraction is None:
        with pytest.raises(ValueError, match="Round them"):
            model.partial_fit(finer, Y)
    else:
        assert_allclose(model.partial_fit(finer, Y).predict(us), Y, atol=0.01)


def test_only_a_column_that_no_step_reads_may_mix_numbers_and_text():
    first, second = pd.DataFrame({"a": Y, "note": Y}), pd.DataFrame({"a": Y, "note": "late"})
    front = make_column_transformer((StandardScaler(), ["a"]))
    model = make_incremental_pipeline(front, CSVRGRegressor()).fit(first, Y).partial_fit(second, Y)
    assert model.partial_unfit(first, Y).held_rows().X["note"].tolist() == ["late"] * 4
    with pytest.raises(ValueError, match="Column 'a' is text here"):
        model.partial_fit(second.assign(a="late"), Y)


def test_a_categorys_code_stays_when_another_leaves():
    X = pd.DataFrame({"a": pd.Categorical(["secret", "u", "v", "w"])})
    codes = FunctionTransformer(lambda X: X["a"].cat.codes.to_frame())
    model = make_incremental_pipeline(codes, CSVRGRegressor(tol=1e-10)).fit(X, Y)
    assert_allclose(model.partial_unfit(X[:1], Y[:1]).refit().predict(X), Y, atol=0.01)
    assert "secret" not in model.held_rows().X["a"].cat.categories


def test_batches_that_are_each_numbered_from_0_get_one_numbering():
    model = holder(pd.DataFrame({"a": Y}, [5, 5, 6, 7]))
    assert model.held_rows().X.index.tolist() == [5, 5, 6, 7]
    model = holder(pd.DataFrame({"a": Y})).partial_fit(pd.DataFrame({"a": Y}), Y)
    assert model.held_rows().X.index.tolist() == list(range(8))


def test_a_dask_frame_is_trained_on_and_predicted_from():
    X = pd.DataFrame({"a": np.arange(40.0), "y": np.arange(40.0)})
    lazy = dd.from_pandas(X, 4).shuffle("a")
    model = make_incremental_pipeline(StandardScaler(), CSVRGRegressor())
    model.partial_fit(lazy[["a"]], lazy["y"])
    assert_allclose(model.predict(dd.from_pandas(X[["a"]], 2)), X["y"], atol=0.1)


def test_skops_vets_the_objects_in_raw_rows():
    rows = [{"a": 1, "b": "x"}, {"a": 2}, {"b": "y"}, {"a": 3}]
    model = make_incremental_pipeline(DictVectorizer(), CSVRGRegressor()).fit(rows, Y)
    saved = skops.io.dumps(model)
    back = skops.io.loads(saved, trusted=skops.io.get_untrusted_types(data=saved))
    assert rows[1:] == back.partial_unfit(rows[:1], Y[:1]).held_rows().X
    saved = skops.io.dumps(holder([{"a": datetime.UTC}] * 4))
    assert "datetime.timezone" in skops.io.get_untrusted_types(data=saved)


def test_many_small_calls_keep_few_chunks_and_the_right_rows(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 32)
    rng, model, held = np.random.default_rng(0), holder(pd.DataFrame({"a": [0]}), [0]), [0]
    for start in range(1, 400, 5):
        new = list(range(start, start + 5))
        gone = rng.choice(held := held + new, 3, replace=False).tolist()
        model.partial_fit(pd.DataFrame({"a": new}), new)
        model.partial_unfit(pd.DataFrame({"a": gone}), gone)
        held = [one for one in held if one not in gone]
    rows = model.held_rows()
    assert rows.X["a"].tolist() == rows.y.tolist() == held
    assert len(model[-1]._state.training.rows.raw.chunks) < 25


def test_raw_rows_take_less_than_twice_the_bytes_of_an_arrow_table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=20_000), "b": rng.integers(99, size=20_000)})
    X["town"] = rng.choice(["Ely", "Rye", "Stoke"], len(X))
    y = np.zeros(len(X))
    bare = CSVRGRegressor().fit(positions(X), y)
    raw_bytes = len(pickle.dumps(holder(X, y))) - len(pickle.dumps(bare))
    assert raw_bytes < 2 * pa.Table.from_pandas(X).nbytes


@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, lambda c: c["t"][:, None]])
def test_an_estimator_alone_refuses_times_in_another_unit(form):
    us, ns = (form({"t": DAYS.as_unit(unit).to_numpy()}) for unit in ("us", "ns"))
    model = reloaded(CSVRGRegressor().fit(us, Y))
    assert_allclose(model.predict(us), Y, atol=0.05)
    for call in (model.score, model.partial_fit, model.partial_unfit):
        with pytest.raises(ValueError, match=r"units \['ns'\]"):
            call(ns, Y)
