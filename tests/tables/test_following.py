"""After every call, the step, the features held and the model are those of a fresh fit."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.inspection import partial_dependence
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import CSVRGRegressor, load, make_incremental_pipeline, save
from cfsm_sklearn._rows import segments
from cfsm_sklearn.inspection import alpha_path, leave_one_out, row_influence
from cfsm_sklearn.preprocessing import AdditiveFeatures
from cfsm_sklearn.preprocessing._basis import Basis
from tests.tables.helpers import assert_same_features, make_table

PAIRS = [(1, 3), (5, 4), (0, 2)]


def make_model(*steps, **params):
    last = CSVRGRegressor(C=1, tol=1e-9, **params)
    return make_incremental_pipeline(*(steps or [AdditiveFeatures(pairs=PAIRS)]), last)


def assert_fresh(model, X, y, weight=None):
    fresh = clone(model[0]).fit(X)
    features = fresh.transform(X)
    assert model[0].get_feature_names_out().tolist() == fresh.get_feature_names_out().tolist()
    assert_same_features(model[0].transform(X), features)
    assert_same_features(model[-1].held_rows().X, features)
    dense = features.toarray()
    expected = Ridge(solver="cholesky").fit(dense, y, sample_weight=weight).predict(dense)
    np.testing.assert_allclose(model.predict(X), expected, atol=2e-3)
    assert model.gap_bound_ <= 1e-9


@pytest.mark.parametrize("seed", range(3))
def test_a_random_stream_from_one_row_up_and_down_again(seed):
    rng = np.random.default_rng(seed)
    table, y = make_table(800, seed)
    table.loc[:40, ["gappy", "city"]] = None  # so that columns get their first value
    table.loc[500:, "same"] = 8.0
    convert = [lambda rows: rows, pl.from_pandas, pa.Table.from_pandas][seed]
    model, held, start = make_model(), np.arange(0), 0
    for size in [1, 2, 30, 200, -3, 5, 1, -1, 230, 8, -9, 20, 3, -40, 200, 2, -5, -600, -30]:
        if size > 0:
            new, start = np.arange(start, start + size), start + size
            model.partial_fit(convert(table[new[0] : start]), y[new], sample_ids=new)
            held = np.append(held, new)
        else:
            gone = rng.choice(held[1:], -size, replace=False)
            model.partial_unfit(sample_ids=gone)
            held = np.setdiff1d(held, gone)
        assert_fresh(model, convert(table.iloc[held].reset_index(drop=True)), y[held])
    model.partial_unfit(sample_ids=held[held > 40])
    assert_fresh(
        model, convert(table.iloc[held[held <= 40]].reset_index(drop=True)), y[held[held <= 40]]
    )


def test_small_calls_rewrite_few_rows(monkeypatch):
    table, y = make_table(3200)
    table = table[["tail", "gappy", "city"]]
    model = make_model(AdditiveFeatures()).fit(table[:3000], y[:3000], sample_ids=range(3000))
    sizes, evaluate, widths = [], Basis.evaluate, set()

    def count_rows(self, variables):
        sizes.append(len(variables["tail"]))
        return evaluate(self, variables)

    monkeypatch.setattr(Basis, "evaluate", count_rows)
    for start in range(3000, 3200, 20):
        ids = np.arange(start, start + 20)
        model.partial_fit(table.iloc[ids], y[ids], sample_ids=ids).partial_unfit(
            sample_ids=ids - 3000
        )
        widths.add(model[-1].n_features_in_)
    assert len(widths) > 2
    assert np.median(sizes) < 300
    assert sum(size >= 3000 for size in sizes) <= 5
    assert_fresh(model, table[200:], y[200:])


def test_nothing_of_a_removed_row_stays_in_a_pickle_or_a_save(tmp_path):
    table, y = make_table(300)
    table = table.astype({"count": float})
    table.loc[:99, "city"], table.loc[:99, "count"] = "Secretville", 123456.789
    model = make_model().fit(table[:290], y[:290], sample_ids=range(290))
    model.partial_fit(table[290:], y[290:], sample_ids=range(290, 300))
    traces = [b"Secretville", np.float64(123456.789).tobytes()]
    assert all(trace in pickle.dumps(model[0]) for trace in traces)
    model.partial_unfit(sample_ids=range(98))
    assert not any(trace in pickle.dumps(model.without_data()) for trace in traces)
    save(model.partial_unfit(sample_ids=[98, 99]), tmp_path)
    stored = [pickle.dumps(model), *(p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())]
    assert not any(trace in data for trace in traces for data in stored)
    assert_fresh(load(tmp_path).partial_unfit(sample_ids=range(100, 110)), table[110:], y[110:])


def test_a_window_with_decay():
    table, y = make_table(330)
    model, times = make_model(max_samples=250, half_life=100), np.arange(330)
    for rows in np.split(times, [260, 270, 300]):
        model.partial_fit(table.iloc[rows], y[rows], timestamps=rows)
    assert_fresh(model, table[80:], y[80:], 0.5 ** ((329 - times[80:]) / 100))


def test_it_is_followed_on_an_array_and_inside_a_column_transformer():
    table, y = make_table(330)
    X = table[["tail", "signed", "count", "gappy"]].to_numpy()
    parts = make_column_transformer(
        (StandardScaler(), [1]), (AdditiveFeatures(pairs=[(0, 2)]), [0, 2, 3]), sparse_threshold=1
    )
    model = make_model(parts).fit(X[:300], y[:300])
    for start in range(300, 330, 10):
        model.partial_fit(X[start:][:10], y[start:][:10])
    features = clone(parts).fit_transform(X).toarray()
    np.testing.assert_allclose(
        model.predict(X), Ridge().fit(features, y).predict(features), atol=2e-3
    )


def test_bins_periods_and_sparse_columns_are_followed():
    table, y = make_table(150)
    table = table.astype({"count": "Sparse[int]", "when": "period[D]"})
    table["gappy"] = pd.cut(table["gappy"], [-10, 10, 30, 50])
    model = make_model().fit(table[:120], y[:120]).partial_fit(table[120:], y[120:])
    assert "(10, 30]" in model[0].categories_["gappy"][1].replace(".0", "")
    assert_fresh(model, table, y)


@pytest.mark.filterwarnings("ignore:Column 'when' has numbers or dates as text")
def test_text_is_read_as_dates_while_all_of_it_is():
    table, y = make_table(200)
    table["when"] = table["when"].dt.strftime("%Y-%m-%d")
    table.loc[0, "when"] = "unknown"
    model = make_model().fit(table[:150], y[:150], sample_ids=range(150))
    assert "when" not in model.partial_unfit(sample_ids=[1])[0].knots_
    assert "when.weekday" in model.partial_unfit(sample_ids=[0])[0].knots_
    model.partial_fit(table[150:], y[150:], sample_ids=range(150, 200))
    assert_fresh(model, table[2:], y[2:])
    with pytest.raises(ValueError, match="'when' has text, but had dates"):
        model.predict(table[:1])
    with pytest.warns(UserWarning, match="'when' has numbers or dates as text"):
        model.partial_fit(table[:1], y[:1], sample_ids=[0])


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_numbers_as_text_are_pointed_out_when_they_come_a_few_at_a_time(is_reloaded):
    y = np.arange(20) + 0.5
    table = pd.DataFrame({"price": y.astype(str)})
    model = make_model(AdditiveFeatures()).fit(table[:5], y[:5]).partial_fit(table[5:10], y[5:10])
    if is_reloaded:
        model = pickle.loads(pickle.dumps(model))
    with pytest.warns(UserWarning, match="'price' has numbers or dates as text"):
        model.partial_fit(table[10:], y[10:])


@pytest.mark.parametrize("segment_bytes", [20_000, segments.SEGMENT_BYTES])
def test_a_drifting_column_with_gaps(segment_bytes, monkeypatch):
    """Its ends and its median move, and with them the features of its missing values."""
    monkeypatch.setattr(segments, "SEGMENT_BYTES", segment_bytes)
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(900.0), rng.normal(size=900)]
    y = np.sin(X[:, 0] / 50) * X[:, 1]
    X[rng.random(900) < 0.02, 0] = np.nan
    model = make_model(AdditiveFeatures(pairs=[(0, 1)]), max_samples=500).fit(X[:500], y[:500])
    for end in range(540, 901, 40):
        model.partial_fit(X[end - 40 : end], y[end - 40 : end])
        assert_fresh(model, X[end - 500 : end], y[end - 500 : end])


def test_a_refused_call_changes_nothing():
    table, y = make_table(320)
    model = make_model().fit(table[:290], y[:290]).partial_fit(table[290:300], y[290:300])
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(table[300:], y[300:] * np.nan)
    with pytest.raises((ValueError, TypeError), match="tail"):
        model.partial_fit(table[300:].assign(tail="n/a"), y[300:])
    assert_fresh(model.partial_fit(table[300:], y[300:]), table, y)


def test_inspection_and_partial_dependence_work():
    table, y = make_table(400)
    table = table[["tail", "count", "gappy", "when"]]
    model = (
        make_model(AdditiveFeatures()).fit(table[:390], y[:390]).partial_fit(table[390:], y[390:])
    )
    features = model[0].transform(table).toarray()
    left_out = Ridge().fit(features[1:], y[1:]).predict(features[:1])
    assert leave_one_out(model).predictions[0] == pytest.approx(left_out[0], abs=1e-4)
    assert alpha_path(model, [1e-9, 1e-2]).best_alpha == 1e-2
    assert len(row_influence(model, table[:5], y[:5]).to_frame()) == 400
    curve = partial_dependence(
        model, table[:20].astype({"count": float}), ["count"], custom_values={"count": [0.0, 2.0]}
    )
    assert np.diff(curve.average[0]) == pytest.approx(1, abs=0.5)
