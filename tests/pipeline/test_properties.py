"""Random pipelines under random calls: each is a function of the rows that it holds.

``--pipelines`` sets how many are drawn.
"""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.cluster import KMeans
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction import text
from sklearn.feature_selection import SelectKBest, VarianceThreshold, f_regression
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import Pipeline, make_pipeline, make_union

from cfsm_sklearn import CSVRGRegressor, load, make_incremental_pipeline, save
from cfsm_sklearn.preprocessing import AdditiveFeatures
from tests.helpers import reloaded
from tests.saving.helpers import every_byte

ALPHA, N_ROWS, BATCH = 0.05, 160, 20
#: One row in each batch has values that no other row has.
MARKED = np.arange(7, N_ROWS, BATCH)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--pipelines")))


class Clip(TransformerMixin, BaseEstimator):
    """A user's own step, which often learns the same again."""

    def fit(self, X, y=None):
        self.high_ = np.ceil(np.quantile(X, 0.9, axis=0))
        return self

    def transform(self, X):
        return np.minimum(X, self.high_)


def soften(X):
    return np.arcsinh(X)


IMPUTERS = [
    SimpleImputer(),
    SimpleImputer(strategy="median"),
    SimpleImputer(strategy="median", add_indicator=True),
    SimpleImputer(strategy="most_frequent"),
    KNNImputer(n_neighbors=2),
    make_union(SimpleImputer(), MissingIndicator(features="all")),
]
SCALERS = [
    pre.StandardScaler(),
    pre.StandardScaler(with_std=False),
    pre.MinMaxScaler(),
    pre.MinMaxScaler(clip=True),
    pre.MaxAbsScaler(),
    pre.RobustScaler(),
]
ON_NUMBERS = [
    *SCALERS,
    pre.QuantileTransformer(n_quantiles=8),
    make_pipeline(pre.StandardScaler(), pre.PowerTransformer()),
    pre.KBinsDiscretizer(3, encode="onehot-dense", strategy="uniform"),
    pre.SplineTransformer(n_knots=3),
    make_pipeline(pre.MaxAbsScaler(), pre.PolynomialFeatures(include_bias=False)),
    pre.Normalizer(),
    pre.Binarizer(threshold=10.25),
    make_union(pre.FunctionTransformer(soften), pre.FunctionTransformer(pre.minmax_scale)),
    PCA(2),
    make_pipeline(pre.StandardScaler(), Nystroem(n_components=4, random_state=0)),
    make_pipeline(pre.StandardScaler(), RBFSampler(n_components=4, random_state=0)),
    KMeans(2, n_init=1, random_state=0),
    SelectKBest(f_regression, k=1),
    VarianceThreshold(),
    Clip(),
]
ON_CATEGORIES = [
    pre.OneHotEncoder(handle_unknown="ignore"),
    pre.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=3, sparse_output=False),
    pre.OneHotEncoder(handle_unknown="ignore", drop="first", max_categories=4),
    pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    pre.TargetEncoder(target_type="continuous", cv=KFold(3)),
    make_pipeline(pre.OneHotEncoder(handle_unknown="ignore"), pre.MaxAbsScaler()),
]
ON_TEXT = [
    text.CountVectorizer(),
    text.CountVectorizer(min_df=2, ngram_range=(1, 2)),
    text.TfidfVectorizer(),
    text.HashingVectorizer(n_features=8),
    make_pipeline(text.CountVectorizer(), text.TfidfTransformer()),
    make_pipeline(text.TfidfVectorizer(), TruncatedSVD(2, algorithm="arpack", random_state=0)),
]


def draw_steps(rng, seed):
    """The seed goes through every list in turn, so that a few seeds cover them all."""

    def pick(options, number=None):
        return clone(
            options[rng.integers(len(options)) if number is None else number % len(options)]
        )

    numbers = [pick(IMPUTERS, seed), pick(ON_NUMBERS, seed)]
    if rng.random() < 0.4:
        numbers.append(pick(SCALERS))
    branches = [
        ("numbers", make_pipeline(*numbers), ["size", "age"]),
        ("towns", pick(ON_CATEGORIES, seed + 1), ["town", "floor"]),
        ("words", pick(ON_TEXT, seed // 2) if seed % 2 else "drop", "note"),
        ("sizes", pick(SCALERS) if rng.random() < 0.7 else "passthrough", ["size"]),
    ]
    if seed % 4 == 1:
        branches.append(("ages", pick(IMPUTERS[:3]), ["age"]))
    if seed % 3 == 0:
        additive = AdditiveFeatures(pairs=[("size", "town")], categorical_features=["floor"])
        branches.append(("curves", additive, ["size", "age", "town", "floor", "note"]))
    weights = {"sizes": 0.5} if rng.random() < 0.2 else None
    threshold = rng.choice([0, 0.3, 1])
    steps = [ColumnTransformer(branches, transformer_weights=weights, sparse_threshold=threshold)]
    return steps + [pre.MaxAbsScaler()] * int(rng.random() < 0.25)


def make_rows(rng):
    time = np.linspace(0, 1, N_ROWS)
    towns = (4 * time + rng.geometric(0.5, N_ROWS)).astype(int)
    words = (10 * time[:, None] + rng.geometric(0.3, (N_ROWS, 4))).astype(int)
    table = pd.DataFrame(
        {
            "size": 10 + 3 * time + rng.normal(size=N_ROWS),
            "age": np.where(rng.random(N_ROWS) < 0.15, np.nan, rng.integers(0, 20, N_ROWS)),
            "town": [f"town{one}" for one in towns],
            "floor": rng.integers(0, 3, N_ROWS) + (time > 0.6),
            "note": [" ".join(f"w{one}" for one in row) for row in words],
        }
    )
    y = table["size"].to_numpy() / 3 + np.sin(towns) + np.cos(words[:, 0]) + rng.normal(size=N_ROWS)
    table.loc[MARKED, "size"] = 20 + rng.random(len(MARKED))
    table.loc[MARKED, "town"] = [f"secrettown{row:03}" for row in MARKED]
    table.loc[MARKED, "note"] += [f" secretword{row:03}" for row in MARKED]
    return table, y


def choose_form(rng, table):
    """Each frame declares the towns that have been seen so far, as a user's own would."""
    kind = rng.integers(5)

    def put(rows):
        frame = table.iloc[rows].reset_index(drop=True)
        towns = list(dict.fromkeys(table["town"][: BATCH * (max(rows) // BATCH + 1)]))
        if kind in (1, 2):
            return frame.astype({"town": pd.CategoricalDtype(towns, ordered=kind == 2)})
        if kind == 3:
            return pl.from_pandas(frame).with_columns(pl.col("town").cast(pl.Enum(towns)))
        return frame

    return put


def list_learnt(step, path=""):
    """Every public fitted attribute, at any depth."""
    if isinstance(step, Pipeline) or hasattr(step, "transformer_list"):
        parts = getattr(step, "steps", None) or step.transformer_list
    else:
        parts = getattr(step, "transformers_", ())
    for name, part, *_ in parts:
        yield from list_learnt(part, f"{path}/{name}")
    for name, value in getattr(step, "__dict__", {}).items():
        if name.endswith("_") and name[0] != "_" and name != "transformers_":
            yield f"{path}/{name}", value
    for name in ("idf_", "knots_", "categories_"):  # these may be properties
        if hasattr(step, name):
            yield f"{path}/{name}", getattr(step, name)


def assert_alike(ours, theirs, path):
    if sparse.issparse(theirs):
        ours, theirs = ours.toarray(), theirs.toarray()
    if isinstance(theirs, list) or getattr(theirs, "dtype", None) == np.dtype(object):
        assert len(ours) == len(theirs), path
        for one, other in zip(ours, theirs, strict=True):
            assert_alike(one, other, path)
    elif hasattr(theirs, "__dict__"):
        assert_alike(*(dict(list_learnt(one)) for one in (ours, theirs)), path)
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), path
        for key, value in theirs.items():
            assert_alike(ours[key], value, f"{path}{key}")
    elif np.asarray(theirs).dtype.kind == "f":
        assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6, err_msg=path)
    else:
        assert np.array_equal(ours, theirs), path


def test_a_pipeline_is_a_fresh_fit_and_keeps_nothing_of_removed_rows(seed, tmp_path):
    rng = np.random.default_rng(seed)
    (table, y), steps = make_rows(rng), draw_steps(rng, seed)
    put, window = choose_form(rng, table), rng.choice([None, 70])
    last = CSVRGRegressor(alpha=ALPHA, tol=1e-12, max_samples=window)
    model = make_incremental_pipeline(*steps, last).fit(
        put(range(40)), y[:40], sample_ids=range(40)
    )
    held, n_seen = list(range(40)), 40
    for action in rng.permutation(["add", "add", "add", "by id", "by value", "replace", "save"]):
        some = sorted({*rng.choice(held, 5).tolist(), *np.intersect1d(held, MARKED)[:1].tolist()})
        if action == "add":
            new = list(range(n_seen, n_seen := n_seen + BATCH))
            model.partial_fit(put(new), y[new], sample_ids=new)
            held = (held + new)[-(window or N_ROWS) :]
        elif action == "replace":
            y[some] += 1
            model.partial_fit(put(some), y[some], sample_ids=some, if_held="replace")
            held = [row for row in held if row not in some] + some
        elif action == "save":
            save(model, tmp_path)
            model = load(tmp_path) if seed % 2 else reloaded(model)
        else:
            rows = (put(some), y[some]) if action == "by value" else ()
            model.partial_unfit(*rows, sample_ids=some)
            held = [row for row in held if row not in some]

        peer = make_pipeline(*map(clone, steps), Ridge(ALPHA * len(held), tol=1e-12))
        peer.fit(put(held), y[held])
        assert_alike(dict(list_learnt(model[:-1])), dict(list_learnt(peer[:-1])), action)
        asked = put(held[::4])
        assert_allclose(model.predict(asked), peer.predict(asked), atol=1e-3, err_msg=action)

    shipped = model.without_data(allow_rows=True)
    assert_allclose(shipped.predict(asked), model.predict(asked), atol=1e-9)
    save(model, tmp_path)
    stored = [every_byte(tmp_path), pickle.dumps(model), pickle.dumps(shipped)]
    for row in MARKED[n_seen > MARKED]:
        marks = b"secrettown%03d" % row, b"secretword%03d" % row, table["size"][row].tobytes()
        if row in held:
            assert all(mark in content for mark in marks for content in stored[:2])
        else:
            assert not any(mark in content for mark in marks for content in stored)
