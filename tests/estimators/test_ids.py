"""Named ids, ``if_held`` and ``held_rows``."""

import gc
import pickle
from decimal import Decimal
from types import FunctionType, ModuleType
from uuid import UUID

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import make_incremental_pipeline
from cfsm_sklearn._rows.sharded import store
from cfsm_sklearn.modules import MLP
from tests.helpers import flat_weights, make_data, make_model, true_gap

X, Y = make_data("binary", 60, 3)
ORDERS = np.arange(60)
IDS = {"order": ORDERS, "customer": np.array(list("abc") * 20), "shop": ORDERS % 2}


def ids_of(rows):
    return {name: column[rows] for name, column in IDS.items()}


def dense(x):
    return x.toarray() if sparse.issparse(x) else np.asarray(x)


def counts(model):
    names = "n_added", "n_skipped", "n_removed", "n_replaced", "n_expired"
    return [model.history_[-1][name] for name in names]


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_rows_are_removed_by_any_of_their_ids(frame, storage):
    model = make_model("binary").fit(X[:30], Y[:30], sample_ids=frame(ids_of(slice(30))))
    model.partial_fit(X[30:], Y[30:], sample_ids=dict(reversed(ids_of(slice(30, 60)).items())))
    model.partial_unfit(sample_ids=frame({"customer": ["b"]}))
    model.partial_unfit(sample_ids={"order": [0, 1, 59]}, missing="ignore")
    kept = (ORDERS % 3 != 1) & (ORDERS % 59 > 0)
    assert model.history_[-1]["n_missing"] == 1
    np.testing.assert_equal(model.sample_ids_, ids_of(kept))
    assert true_gap(model, X[kept], Y[kept]) <= 1e-4


@pytest.mark.parametrize(
    ("query", "sixths"),
    [
        ({"customer": ["a", "b"], "shop": [0, 1]}, [0, 1]),
        ({"customer": ["a", "b"], "shop": [1]}, [1, 3]),
        ({"customer": ["a", "b"], "shop": 1}, [1, 3]),
        ({"order": set(range(2, 60, 6)), "customer": ["c"], "shop": 0}, [2]),
        ({"shop": {0, 1}, "customer": ["a", "b"]}, [0, 1, 3, 4]),
    ],
)
def test_with_several_names_a_row_must_match_in_all(query, sixths):
    model, match = make_model("binary").fit(X, Y, sample_ids=IDS), np.isin(ORDERS % 6, sixths)
    assert_array_equal(model.held_rows(query).X, X[match])
    assert_array_equal(model.partial_unfit(sample_ids=query).sample_ids_["order"], ORDERS[~match])


@pytest.mark.parametrize(
    ("added", "asked"),
    [
        ([UUID(int=1), UUID(int=2)], [UUID(int=2)]),
        ([UUID(int=1), UUID(int=10)], [str(UUID(int=10)).upper()]),
        (np.array([1.0, 2.0**53 - 1]), [2**53 - 1]),
        (np.array([-2, -1]), np.array([-1.0], np.float32)),
        (np.array([0, 2**64 - 1], np.uint64), [2**64 - 1]),
        ([2**70, 2**62], np.array([2**62])),
        (pd.Series([1, 2], dtype="Int64"), [Decimal(2)]),
        (pd.Series(["x", "y"], dtype="category"), pl.Series(["y"])),
    ],
)
@pytest.mark.cluster
def test_an_id_is_the_same_in_any_type_that_holds_it_exactly(added, asked, storage):
    model = make_model("regression").fit([[0], [1]], [0, 1], sample_ids=added)
    assert model.partial_unfit(sample_ids=asked).sample_ids_.tolist() == list(added)[:1]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("partial_fit", {"sample_ids": [1]}, "ids with no name, but the rows held have the ids"),
        ("partial_fit", {"sample_ids": {"order": [1]}}, r"has the ids \['order'\], but"),
        ("partial_fit", {"sample_ids": ids_of([0]) | {"order": [np.nan]}}, "none missing"),
        ("partial_fit", {"sample_ids": ids_of([0]) | {"order": np.array([2.0**53])}}, "digits"),
        ("partial_fit", {"sample_ids": ids_of([0]) | {"shop": [0, 1]}}, r"\['shop'\] has 2"),
        ("partial_fit", {}, "Every row held has an id"),
        ("partial_unfit", {"sample_ids": {"order": [0, 1, 2], "shop": [0, 1]}}, "as a set"),
        ("partial_fit", {"if_held": "update"}, "if_held must be"),
        (
            "partial_fit",
            {"sample_ids": dict(reversed(ids_of([0]).items())), "if_held": "replace"},
            "must begin with that of the rows held: 'order'",
        ),
        ("partial_unfit", {"sample_ids": [1]}, r"such as \{'order'"),
        ("partial_unfit", {"sample_ids": {"client": ["a"]}, "missing": "ignore"}, "'client'"),
        ("partial_unfit", {"sample_ids": {"customer": "a"}}, "not one id"),
        ("partial_unfit", {"sample_ids": {"customer": ["a", "z"]}}, r"\['customer'\]\[1\] = 'z'"),
        ("partial_unfit", {"sample_ids": {"order": [0], "customer": ["b"]}}, "1 of the 1 ids"),
    ],
)
def test_bad_ids_are_named_and_change_nothing(method, arguments, message):
    before = pickle.dumps(model := make_model("binary").fit(X, Y, sample_ids=IDS))
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(*(X[:1], Y[:1]) * (method == "partial_fit"), **arguments)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("if_held", ["skip", "replace"])
@pytest.mark.cluster
def test_a_repeated_call_leaves_the_same_rows(if_held, storage):
    model = make_model("binary").fit(X[:40], Y[:40], sample_ids=ids_of(slice(40)))
    corrected = 30 if if_held == "replace" else 40
    y, seen = np.r_[Y[:corrected], 1 - Y[corrected:]], []
    for _ in range(2):
        model.partial_fit(X[30:], 1 - Y[30:], sample_ids=ids_of(slice(30, 60)), if_held=if_held)
        assert_array_equal(model.held_rows().y, y)
        assert true_gap(model, X, y) <= 1e-4
        seen.append(counts(model))
    assert (
        seen
        == {
            "skip": [[20, 10, 0, 0, 0], [0, 30, 0, 0, 0]],
            "replace": [[30, 0, 10, 10, 0], [30, 0, 30, 30, 0]],
        }[if_held]
    )


@pytest.mark.parametrize(
    ("if_held", "orders", "n_held"),
    [
        ("replace", [0], None),
        ("skip", [0, 60], None),
        ("skip", [0], 60),
        ("replace", [*range(0, 60, 3), 60], 61),
    ],
)
def test_if_held_goes_by_a_shared_id_only_where_the_rows_own_would_agree(if_held, orders, n_held):
    ids = {"customer": IDS["customer"], "order": ORDERS}
    before = pickle.dumps(model := make_model("binary").fit(X, Y, sample_ids=ids))
    new = {"customer": ["a"] * len(orders), "order": orders}
    rows = X[: len(orders)], Y[: len(orders)]
    if n_held:
        assert model.partial_fit(*rows, sample_ids=new, if_held=if_held).n_samples_ == n_held
    else:
        with pytest.raises(ValueError, match="first id, 'customer', but rows that share it differ"):
            model.partial_fit(*rows, sample_ids=new, if_held=if_held)
        assert pickle.dumps(model) == before


@pytest.mark.parametrize("in_pipeline", [False, True])
@pytest.mark.parametrize(
    ("n_asked", "ids", "left"),
    [
        (1, None, None),
        (2, None, None),
        (1, {"shop": [0]}, None),
        (1, {"order": {1, 2}}, None),
        (1, {"order": [2]}, [1, 2, 3]),
        (1, {"order": {2, 3}}, [1, 2, 3]),
        (2, {"order": [2, 1]}, [2, 3]),
        (3, None, [3]),
    ],
)
def test_removal_by_value_never_chooses_among_different_ids(n_asked, ids, left, in_pipeline):
    model = make_model("regression")
    model = make_incremental_pipeline(StandardScaler(), model) if in_pipeline else model
    model.fit([[1], [1], [1], [7]], [5] * 4, sample_ids={"order": [1, 2, 2, 3], "shop": [0] * 4})
    if left is None:
        with pytest.raises(ValueError, match="equals several held rows with different ids"):
            model.partial_unfit([[1]] * n_asked, [5] * n_asked, sample_ids=ids, missing="ignore")
    else:
        model.partial_unfit([[1]] * n_asked, [5] * n_asked, sample_ids=ids)
    assert model.sample_ids_["order"].tolist() == (left or [1, 2, 2, 3])


def test_ids_that_come_with_rows_pair_up_with_them_or_are_refused():
    model = make_model("binary").fit(X, Y, sample_ids=ORDERS)
    with pytest.raises(ValueError, match="X has 2 and sample_ids has 3"):
        model.partial_unfit(X[:2], Y[:2], sample_ids=[1, 0, 2])
    assert model.partial_unfit(X[:2], Y[:2], sample_ids={1, 0, 2}).n_samples_ == 58


def test_rows_without_ids_join_only_others_without():
    model = make_model("binary").fit(X[:9], Y[:9])
    with pytest.raises(ValueError, match="needs sample_ids"):
        model.partial_fit(X[:1], Y[:1], if_held="skip")
    model.partial_fit(X[9:20], Y[9:20], sample_ids=ORDERS[9:20]).partial_fit(X[20:30], Y[20:30])
    model.partial_unfit(X[:9], Y[:9]).partial_fit(X[30:], Y[30:]).partial_unfit(X[20:], Y[20:])
    with pytest.raises(ValueError, match="Every row held has an id"):
        model.partial_fit(X[:1], Y[:1])


def test_replacing_under_retrain_gives_the_weights_of_a_fresh_fit():
    model = make_model("binary", forget="retrain").fit(X, 1 - Y, sample_ids=ORDERS)
    model.partial_fit(X[9:], Y[9:], sample_ids=ORDERS[9:], if_held="replace")
    fresh = clone(model).fit(X, np.r_[1 - Y[:9], Y[9:]])
    assert_array_equal(flat_weights(model), flat_weights(fresh))


@pytest.mark.parametrize("if_held", ["add", "skip", "replace"])
def test_a_dask_collection_leaves_the_rows_that_an_array_does(if_held, on_dask, monkeypatch):
    monkeypatch.setattr(store, "TAKE_BYTES", 1)
    (X, y), rng = make_data("multiclass", 500, 3), np.random.default_rng(0)
    ids, times = (
        np.r_[0:200, rng.integers(400, size=300)],
        np.arange(500) - rng.integers(200, size=500),
    )
    windows = {"max_samples": 170, "max_age": 260, "half_life": 90}
    lazy, eager = (make_model("multiclass", **windows, storage=one) for one in (on_dask, None))
    for model, form in [(eager, np.asarray), (lazy, lambda x: da.from_array(x, 110))]:
        model.fit(form(X[:200]), y[:200], sample_ids=ids[:200], timestamps=form(times[:200]))
        columns = {"sample_ids": form(ids[200:]), "timestamps": times[200:]}
        for _ in range(2):
            model.partial_fit(form(X[200:]), y[200:], if_held=if_held, **columns)
    held = eager.held_rows()
    np.testing.assert_equal(lazy.held_rows(), held)
    assert counts(lazy) == counts(eager)
    assert true_gap(lazy, held.X, held.y, 2 ** (held.timestamps / 90)) <= 1e-4


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.float32),
        sparse.csr_array,
        lambda x: pd.DataFrame(x, columns=list("abc")),
        lambda x: pl.DataFrame(x, schema=list("abc")),
    ],
)
@pytest.mark.cluster
def test_held_rows_are_copies_that_fit_takes_back(form, storage):
    labels, days = np.array(["no", "yes"])[Y], np.datetime64("2024-01-01") + ORDERS[::-1]
    model = make_model("binary", half_life="9D", class_weight={"no": 2})
    model.fit(form(X), labels, 1 + ORDERS, sample_ids=IDS, timestamps=days)
    model.partial_unfit(sample_ids={"order": range(5)})
    for _ in range(2):
        held = model.held_rows()
        assert type(held.X) is type(form(X))
        assert_array_equal(dense(held.X), dense(form(X[5:])), strict=True)
        np.testing.assert_equal(
            [held.y, held.sample_weight, held.sample_ids, held.timestamps],
            [labels[5:], 1 + ORDERS[5:], ids_of(slice(5, 60)), days[5:]],
        )
        twin = clone(model).fit(**held)
        held.sample_weight[:] = held.sample_ids["order"][:] = held.timestamps.view(int)[:] = 0
    assert np.allclose(twin.predict_proba(form(X)), model.predict_proba(form(X)), atol=0.03)
    assert model.held_rows({"customer": ["z"]}).X.shape == (0, 3)


def in_memory(model):
    """The bytes of every array and string that it refers to, with the unused parts of buffers."""
    parts, seen, waiting = [], {}, [model]
    while waiting:
        one = waiting.pop()
        if id(one) in seen or isinstance(one, type | ModuleType | FunctionType):
            continue
        seen[id(one)] = one
        waiting += gc.get_referents(one)
        if isinstance(one, np.ndarray):
            waiting += [one.base, *(one.flat if one.dtype == object else [one.tobytes()])]
        elif isinstance(one, pa.Table):
            buffers = (b for column in one.columns for c in column.chunks for b in c.buffers())
            parts += [buffer.to_pybytes() for buffer in buffers if buffer]
        elif type(one) is int and abs(one) < 2**63:
            parts.append(np.int64(one).tobytes())
        elif isinstance(one, str | bytes):
            parts.append(one.encode() if isinstance(one, str) else one)
    return b"|".join(parts)


@pytest.mark.parametrize("way", ["replace", "customer", "before", "max_age"])
@pytest.mark.parametrize("kind", ["linear", "network", "pipeline"])
def test_a_row_that_leaves_takes_its_time_and_every_id_out_of_memory(kind, way):
    row = 59 if way in ("replace", "customer") else 0  # the latest time, or the earliest
    times = np.datetime64("2031-03-01T10:11:12.131415") + ORDERS * np.timedelta64(1, "D")
    ids = {"order": ORDERS, "customer": [f"<{i}>" for i in ORDERS], "card": 7**22 + 977 * ORDERS}
    traces = [X[row, 1].tobytes(), times[row].tobytes(), b"<%d>" % row, ids["card"][row].tobytes()]
    params = {"module": MLP, "max_epochs": 1} if kind == "network" else {}
    model = last = make_model("binary", max_age="59D", half_life="7D", **params)
    model = make_incremental_pipeline(StandardScaler(), last) if kind == "pipeline" else last
    model.fit(X, Y, sample_ids=ids, timestamps=times)
    model.partial_unfit(sample_ids={"card": [1]}, before=times[0], missing="ignore")  # an index
    assert all(trace in in_memory(model) for trace in traces)
    if way == "customer":
        model.partial_unfit(sample_ids={"customer": ["<59>"]})
    elif way == "before":
        model.partial_unfit(before=times[1])
    else:
        new = {"order": [60], "customer": ["new"], "card": [2]}
        time = times[58] if way == "replace" else times[59] + np.timedelta64(1, "h")
        if way == "replace":  # a replacement has the same ids, so they stay
            new, traces = {name: column[59:] for name, column in ids.items()}, traces[:2]
        model.partial_fit(X[1:2], Y[1:2], sample_ids=new, timestamps=time, if_held="replace")
    for left in (in_memory(model), pickle.dumps(model)):
        assert not [trace for trace in traces if trace in left]


def test_a_few_rows_do_not_replace_all_of_a_customers():
    model, rows = make_model("binary").fit(X, Y, sample_ids=IDS["customer"]), slice(0, 60, 3)
    with pytest.raises(ValueError, match="put 1 in place of the 20 rows with the id 'a'"):
        model.partial_fit(X[:1], Y[:1], sample_ids=["a"], if_held="replace")
    model.partial_fit(X[rows], 1 - Y[rows], sample_ids=["a"] * 20, if_held="replace")
    assert_array_equal(model.held_rows(["a"]).y, 1 - Y[rows])
    assert model.n_samples_ == 60


@pytest.mark.parametrize("front", [(), (StandardScaler(),)])
def test_deletions_that_cannot_be_what_was_meant_are_refused(front):
    model = (
        make_incremental_pipeline(*front, make_model("binary")) if front else make_model("binary")
    )
    for by_value in ((), (X[:1], Y[:1])):
        with pytest.raises(ValueError, match="No row was added with sample_ids"):
            model.fit(X, Y).partial_unfit(*by_value, sample_ids=[7], missing="ignore")
    model.fit(X, Y, sample_ids=ORDERS)
    with pytest.raises(ValueError, match="row 1 of sample_ids is None"):
        model.partial_unfit(sample_ids=np.ma.array([1, 2], mask=[False, True]))
    assert model.n_samples_ == 60


def test_ids_and_times_whose_index_is_in_another_order_are_refused():
    frame, ids = pd.DataFrame(X).sort_values(0), pd.DataFrame(IDS)
    for given in ({"sample_ids": ids}, {"sample_ids": dict(ids)}, {"timestamps": ids["order"]}):
        with pytest.raises(ValueError, match="index of X in another order"):
            make_model("binary").fit(frame, Y, **given)
    for fitting, row in [(ids.loc[frame.index], X[0]), (ids.set_axis(frame.index), frame.iloc[0])]:
        model = make_model("binary").fit(frame, Y, sample_ids=fitting)
        assert_array_equal(model.held_rows({"order": [0]}).X, [row])
    assert model.fit(frame[:30], Y[:30], sample_ids=ids[:30]).n_samples_ == 30
