from datetime import UTC, datetime

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from cfsm_sklearn._data import blocks
from cfsm_sklearn._training import calls
from tests.helpers import make_data, make_model, true_gap

X, Y = make_data("multiclass", 900)
X, Y = X[np.argsort(Y)], np.array(list("abc"))[np.sort(Y)]
FRAME = pd.DataFrame(X, columns=list("pqrst")).assign(y=Y, id=[f"row {i}" for i in range(900)])


def lazy(form, rows):
    """``X``, ``y`` and ids, whose blocks don't line up."""
    part = FRAME.iloc[rows]
    if form == "frame":
        # The filter leaves partitions of unknown size, and perhaps empty.
        table = dd.from_pandas(FRAME.assign(kept=FRAME.index.isin(part.index)), 4)
        table = table[table["kept"]]
        return table[list("pqrst")], table["y"], table["id"]
    x = da.from_array(X[rows], (250, 3))
    x = x.rechunk({1: -1}).map_blocks(sparse.csr_matrix) if form == "sparse" else x
    return x, da.from_array(Y[rows], 170), part["id"].tolist()


@pytest.mark.parametrize("form", ["array", "sparse", "frame"])
@pytest.mark.cluster
def test_every_method_takes_them(form, storage):
    model, (x, y, ids) = make_model("multiclass"), lazy(form, slice(600))
    model.fit(x, y, sample_ids=ids)
    x, y, ids = lazy(form, slice(600, None))
    model.partial_fit(x, y, sample_ids=ids)
    x, y, ids = lazy(form, slice(0, None, 3))
    model.partial_unfit(x, y, sample_ids=ids)
    kept = np.arange(900) % 3 > 0
    assert model.sample_ids_.tolist() == FRAME["id"][kept].tolist()
    assert [call["n_samples"] for call in model.history_] == [600, 900, 600]
    assert sum(call["n_grad_evals"] for call in model.history_) == model.n_grad_evals_
    assert true_gap(model, X[kept], Y[kept]) <= 1e-4

    local = x.compute()
    assert_array_equal(model.predict(x).compute(), model.predict(local))
    for method in (model.predict_proba, model.predict_log_proba, model.decision_function):
        assert_allclose(method(x).compute(), method(local))
    assert model.score(x, y) == model.score(local, Y[::3])


@pytest.mark.parametrize("kind", ["regression", "multioutput"])
def test_the_client_has_one_block_at_a_time_and_the_window_holds(kind, on_dask, monkeypatch):
    (X, y), sizes, checked = make_data(kind, 1000), [], calls.check_features
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 300 * 5 * 8)
    monkeypatch.setattr(calls, "check_features", lambda *a: sizes.append(len(a[2])) or checked(*a))
    model = make_model(kind, max_samples=450).fit(da.from_array(X), y, da.arange(1000))
    assert sizes == [300, 300, 300, 100]
    assert true_gap(model, X[550:], y[550:], np.arange(550, 1000)) <= 1e-4
    assert model.predict(da.from_array(X)).shape == y.shape


@pytest.mark.cluster
def test_equal_rows_in_two_blocks_remove_two_rows(storage):
    model = make_model("regression").fit([[1], [1], [2]], [0, 0, 5])
    with pytest.raises(ValueError, match=r"1 of the 3 rows .* row 2 of X"):
        model.partial_unfit(da.ones((3, 1), chunks=1), da.zeros(3))
    assert model.partial_unfit(da.ones((2, 1), chunks=1), [0, 0]).n_samples_ == 1


def test_ids_and_zones_mean_the_same_for_blocks_as_for_an_array(on_dask):
    times = pl.Series([datetime(2024, 1, 1, tzinfo=UTC)] * 3)
    model = make_model("regression")
    model.fit(da.ones((3, 1), chunks=1), [0] * 3, sample_ids=[7, 8, 8], timestamps=times)
    assert model.held_rows().timestamps.tz is not None
    rows = da.ones((2, 1), chunks=1), [0, 0]
    with pytest.raises(ValueError, match="different ids"):
        model.partial_unfit(*rows)
    with pytest.raises(ValueError, match="more rows than X"):
        model.partial_unfit(*rows, sample_ids=[8, 8, 7])
    assert model.partial_unfit(*rows, sample_ids=[8]).sample_ids_.tolist() == [7]


def test_a_fault_in_a_late_block_undoes_the_whole_call(on_dask):
    model, spoilt = make_model("multiclass").fit(X[::9], Y[::9]), X.copy()
    state, spoilt[700, 0] = model._state, np.nan
    for x, y, words in [
        (spoilt, Y, "(?s)NaN.*begins at row 600"),
        (X, Y[:-1], "y has fewer rows"),
        (X[:600], Y, "y has more rows"),
    ]:
        with pytest.raises(ValueError, match=words):
            model.partial_fit(da.from_array(x, 300), da.from_array(y, 400))
    assert model.partial_fit(da.zeros((0, 5)), [])._state is state
    assert model.partial_fit(X[:1], Y[:1]).n_samples_ == 101


def test_a_frame_that_shuffles_itself_keeps_its_rows_and_labels_together(storage):
    table = dd.from_pandas(FRAME.sample(frac=1, random_state=0), 3)
    table = table.map_partitions(lambda part: part.sample(frac=1))
    x, y = table[list("pqrst")], table["y"]
    model = make_model("multiclass").fit(x, y, sample_ids=table["id"])
    assert true_gap(model, X, Y) <= 1e-4
    assert model.score(x, y) == model.score(FRAME[list("pqrst")], Y)
    assert not hasattr(model.partial_unfit(x, y, sample_ids=table["id"]), "n_samples_")


def test_other_collections_are_refused(on_dask):
    with pytest.raises(ValueError, match="only arrays and frames"):
        make_model("multiclass").fit(dask.delayed(X), Y)


def test_named_targets_keep_their_order(on_dask):
    table, model = dd.from_pandas(FRAME, 2), make_model("multioutput")
    model.fit(table[list("pqr")], table[["s", "t"]])
    with pytest.raises(ValueError, match=r"order of the targets held: \['s', 't'\]"):
        model.partial_fit(table[list("pqr")], table[["t", "s"]])
    model.partial_unfit(table[list("pqr")].loc[:9], table[["s", "t"]].loc[:9])
    assert true_gap(model, X[10:, :3], X[10:, 3:]) <= 1e-4
