"""Bad values, bounds that cannot hold, and copies that would give rows away."""

import pickle
from threading import Lock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, KernelPCA
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    QuantileTransformer,
    SplineTransformer,
    StandardScaler,
)

from cfsm_sklearn import CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn.forgetting import certified_release

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.uniform(1, 2, (300, 2)), columns=["a", "b"]).assign(
    band=RNG.integers(1, 4, 300), note=RNG.choice(["good film", "dull film"], 300)
)
Y = TABLE["a"] - TABLE["b"] - (TABLE["band"] == 3) - (TABLE["note"] == "dull film")


class Counted(TransformerMixin, BaseEstimator):
    n_rows = 0

    def fit(self, X, y=None):
        self.mean_ = np.mean(X)
        return self

    def transform(self, X):
        Counted.n_rows += len(X)
        return X - self.mean_


BAD = {
    "missing, for the model": (StandardScaler(), ["b"], np.nan),
    "missing, for a step": (PCA(1), ["b"], np.nan),
    "infinite": (make_pipeline(SimpleImputer(), MinMaxScaler()), ["b"], np.inf),
    "negative": (PowerTransformer("box-cox"), ["b"], -1.0),
    "for a function": (FunctionTransformer(np.log), ["b"], 0.0),
    "no text": (CountVectorizer(), "note", np.nan),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("case", BAD)
def test_a_bad_value_is_refused_by_its_row_in_the_call(case, is_first, monkeypatch):
    step, columns, value = BAD[case]
    front = make_column_transformer((Counted(), ["a"]), (step, columns))
    model, batch = make_incremental_pipeline(front, CSVRGRegressor()), TABLE[290:].copy()
    batch.loc[296, columns] = value
    if not is_first:
        model.fit(TABLE[:290], Y[:290])
    monkeypatch.setattr(Counted, "n_rows", 0)
    with pytest.raises(ValueError, match=r"Row 6 of X|the rows 5 to 9 of X"):
        model.partial_fit(batch, Y[290:])
    assert Counted.n_rows < 100
    assert getattr(model, "n_samples_", 0) == (0 if is_first else 290)


@pytest.mark.parametrize(
    "step",
    [OrdinalEncoder(), OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)],
)
def test_a_value_that_a_step_has_only_not_seen_is_not_bad(step):
    front = make_column_transformer((step, ["band"]), (PCA(2), ["a", "b"]))
    model = make_incremental_pipeline(front, CSVRGRegressor()).fit(TABLE, Y)
    model.partial_fit(TABLE[:1].assign(band=9), [0])
    assert model[0].transformers_[0][1].categories_[0].tolist() == [1, 2, 3, 9]


@pytest.mark.parametrize(
    "column",
    [
        pa.table(pl.DataFrame({"a": [["x"], [], ["y", "z"]] * 100}))["a"],
        pa.table(pl.DataFrame({"a": [{"name": "x", "tags": [b"y"]}] * 300}))["a"],
        pa.array([b"file"] * 300, pa.large_binary()),
        pa.compute.run_end_encode(pa.array([1] * 300)),
    ],
)
def test_a_column_that_no_step_reads_never_blocks_a_call(column):
    X = pa.table({"other": column, "a": TABLE["a"].to_numpy()})
    front = make_pipeline(make_column_transformer((StandardScaler(), ["a"])))
    model = make_incremental_pipeline(front, CSVRGRegressor()).fit(X[:200], Y[:200])
    model.partial_fit(X[200:], Y[200:]).partial_unfit(X[:1], Y[:1])
    assert model.held_rows().X["other"].to_pylist() == column.to_pylist()[1:]


def bounded(bounds, scaler=None, **params):
    front = make_column_transformer(
        (scaler or StandardScaler(), ["a"]),
        ("passthrough", ["b"]),
        (OneHotEncoder(**params), ["band"]),
        (CountVectorizer(), "note"),
        verbose_feature_names_out=bool(scaler),
    )
    return make_incremental_pipeline(front, CSVRGRegressor(bounds=bounds))


def get_coefficient(model, wanted):
    names = model[:-1].get_feature_names_out()
    (place,) = [place for place, name in enumerate(names) if name in (wanted, f"{wanted}.0")]
    return model[-1].coef_[place]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (bounded({"a": (0, None)}, StandardScaler()), "standardscaler__a"),
        (bounded({"countvectorizer__Good": (0, None)}, StandardScaler()), "no such column"),
        (bounded({"band_1": (0, None)}, MinMaxScaler(), drop="first"), "no such column"),
        (bounded({"onehotencoder__band_1": (0, 1)}, MinMaxScaler(), drop="first"), "no such"),
        (bounded({"a": (1, 1)}), "bound on 'a' is not 0"),
        (bounded({"quantiletransformer__a": (0, 1)}, QuantileTransformer(n_quantiles=9)), "not 0"),
        (bounded((-1, 1)), "not 0"),
    ],
)
def test_a_bound_that_cannot_hold_as_meant_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(TABLE, Y)


def test_bounds_hold_as_columns_come_and_change_their_spelling():
    bounds = {"a": (None, 0), "b": (2, 2), "band_3": (0, None), "band_7": (1, 1), "new": (3, 3)}
    model = bounded(bounds).fit(TABLE, Y)
    model.partial_fit(TABLE[:2].assign(band=[7, None], note="new film"), [0, 0])
    found = [get_coefficient(model, name) for name in bounds]
    assert found == pytest.approx([0, 2, found[2], 1, 3])
    assert found[2] >= 0


def test_bounds_by_position_are_refused_when_the_columns_move():
    last = CSVRGRegressor(bounds=([0, None], None), max_samples=2)
    model = make_incremental_pipeline(OneHotEncoder(), last).fit([["a"], ["b"]], [0, 1])
    with pytest.raises(ValueError, match="goes by position"):
        model.partial_fit([["c"]], [2])


class Recorder(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.seen_ = {"offsets": (X - X.mean()).to_numpy().tolist()}
        return self

    def transform(self, X):
        return X


SHIPPERS = [
    lambda model, **params: model.without_data(**params),
    lambda model, **params: model.to_sklearn(**params),
]


@pytest.mark.parametrize("ship", SHIPPERS)
@pytest.mark.parametrize("step", [KNNImputer(), Nystroem(n_components=5), KernelPCA(2), Recorder()])
def test_a_step_that_stores_rows_is_shipped_only_when_allowed(step, ship):
    inner = make_pipeline(StandardScaler().set_output(transform="pandas"), step)
    front = make_column_transformer((inner, ["a", "b"]), (OneHotEncoder(), ["band"]))
    model = make_incremental_pipeline(front, CSVRGRegressor()).fit(TABLE, Y)
    with pytest.raises(ValueError, match=f"{type(step).__name__}.*allow_rows=True"):
        ship(model)
    with pytest.raises(ValueError, match=type(step).__name__):
        certified_release(model, 1, 1e-6)
    assert ship(model, allow_rows=True).predict(TABLE) == pytest.approx(model.predict(TABLE))


@pytest.mark.parametrize("ship", SHIPPERS)
@pytest.mark.parametrize("step", [PCA(), SplineTransformer(), PowerTransformer(), Counted()])
def test_a_step_that_keeps_only_statistics_is_shipped(step, ship):
    model = make_incremental_pipeline(step, CSVRGRegressor()).fit(TABLE[["a", "b"]], Y)
    assert TABLE["a"][5].tobytes() not in pickle.dumps(ship(model))


@pytest.mark.parametrize("n_plain", [0, 4])
def test_a_cell_that_cannot_be_pickled_is_refused_only_where_a_step_reads_it(n_plain):
    X = pd.DataFrame({"size": np.arange(8.0), "handle": ["a"] * n_plain + [Lock()] * (8 - n_plain)})
    X = X.astype({"handle": object})
    unread = make_column_transformer((StandardScaler(), ["size"]))
    model = make_incremental_pipeline(unread, CSVRGRegressor()).fit(X[:4], X["size"][:4])
    model.partial_fit(X[4:], X["size"][4:]).partial_unfit(X[6:7], [6.0])
    assert pickle.loads(pickle.dumps(model)).predict(X) == pytest.approx(X["size"], abs=0.01)

    read = clone(unread).set_params(remainder=FunctionTransformer(pd.isna))
    with pytest.raises(ValueError, match="cannot be copied and held, in column 'handle'"):
        model.set_params(columntransformer=read).refit()
    with pytest.raises(ValueError, match="cannot be copied and held, in column 'handle'"):
        clone(model).fit(X[:4], X["size"][:4]).partial_fit(X[4:], X["size"][4:])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_a_vectorizer_never_predicts_from_the_name_of_a_column(make):
    model = make_incremental_pipeline(CountVectorizer(), CSVRGRegressor())
    model.fit(["good", "dull"], [1, 0])
    for one in (model, model.without_data()):
        assert one.predict(pd.Series(["good"])) == pytest.approx([1], abs=0.01)
        with pytest.raises(ValueError, match="columns' names as the texts"):
            one.predict(make({"note": ["good"]}))


@pytest.mark.parametrize(
    "step",
    [
        HashingVectorizer(n_features=8),
        make_pipeline(CountVectorizer(), "passthrough"),
        make_column_transformer((HashingVectorizer(n_features=8), ["note"])),
    ],
)
def test_a_vectorizer_never_learns_from_the_name_of_a_column(step):
    with pytest.raises(ValueError, match="columns' names as the texts"):
        make_incremental_pipeline(step, CSVRGRegressor()).partial_fit(TABLE[["note"]][:1], Y[:1])
