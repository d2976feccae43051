import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from cfsm_sklearn._rows import MEMORY, MemoryRows, memory, search, segments
from cfsm_sklearn._rows.base import fields_of
from tests.helpers import DEFAULTS

pytestmark = pytest.mark.usefixtures("storage")

ROW = st.tuples(st.sampled_from([0.0, 1.0, 0.1]), st.sampled_from([0.0, 2.0]), st.integers(0, 1))
STEP = st.one_of(
    st.tuples(st.sampled_from(["add", "abandon"]), st.lists(st.tuples(ROW, st.integers(0, 5)))),
    st.tuples(st.just("values"), st.lists(ROW, min_size=1, max_size=3)),
    st.tuples(st.just("ids"), st.lists(st.integers(0, 9), min_size=1, max_size=1)),
    st.tuples(st.just("oldest"), st.integers(1, 3)),
    st.tuples(st.just("reload"), st.none()),
)


def hold(x, y, weight, ids):
    return DEFAULTS.get("storage", MEMORY)._hold([fields_of(x, y, weight, ids)], len(y))


def arrays(rows, form=np.asarray):
    table = np.array(rows, float)
    return form(table[:, :2]), table[:, 2].astype(np.int32)


def listed(rows):
    x = np.vstack([sparse.csr_array(block["x"]).toarray() for block in rows.fields()])
    values = np.column_stack([x, rows.values("y")])
    return list(zip(map(tuple, values.tolist()), rows.values("id"), strict=True))


@pytest.fixture(scope="module", autouse=True, params=[segments.SEGMENT_BYTES, 512])
def segment_bytes(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "SEGMENT_BYTES", request.param)
        yield


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.cluster
def test_rows_come_in_the_order_asked_for_and_widen_together(form):
    X = np.random.default_rng(0).normal(size=(70, 3))
    X[:50] = X[:50].astype(np.float32)
    rows = hold(X[:50].astype(np.float32), np.zeros(50, int), np.ones(50), None)
    assert rows.values("x").dtype == np.float32
    rows, ranks = rows.add(form(X[50:]), np.zeros(20, int), np.ones(20), None)[0], [69, 0, 33, 0, 9]
    assert (sparse.csr_array(rows.take(np.array(ranks)).x).toarray() == X[ranks]).all()
    later = next(rows.without(np.array([3, 60])).since(45))
    assert later.serial.tolist() == [*range(45, 60), *range(61, 70)]
    assert (sparse.csr_array(later.x).toarray() == X[later.serial]).all()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.cluster
def test_the_store_behaves_as_a_list_does(form, storage):
    steps = given(st.just(form), st.lists(STEP, min_size=10, max_size=30))
    settings(max_examples=6 if storage else 40)(steps(compare_with_a_list))()


def compare_with_a_list(form, steps):
    held = [((float(i % 2), 2.0, 0), 100 + i) for i in range(95)]
    rows = hold(*arrays([row for row, _ in held]), np.ones(95), {"id": np.arange(100, 195)})
    for action, argument in steps:
        if action in ("add", "abandon") and argument:
            values, ids = zip(*argument, strict=True)
            grown, _ = rows.add(*arrays(values, form), np.ones(len(ids)), {"id": np.array(ids)})
            if action == "add":
                rows, held = grown, held + argument
            else:
                grown.without(grown.oldest(2))
        elif action == "values":
            slots, missing = rows.find_values(*arrays(argument, form), None)
            expected = []
            for position, row in enumerate(argument):
                matches = [i for i, (value, _) in enumerate(held) if value == row]
                held.pop(matches[-1]) if matches else expected.append(position)
            assert missing == expected
            rows = rows.without(slots)
        elif action == "ids":
            slots, found = rows.find_ids("id", np.array(argument))
            assert found["id"].tolist() == [one for _, one in held if one == argument[0]]
            rows, held = rows.without(slots), [row for row in held if row[1] != argument[0]]
        elif action == "oldest":
            rows, held = rows.without(rows.oldest(argument)), held[argument:]
        elif action == "reload":
            in_memory = isinstance(rows, MemoryRows)
            rows = MemoryRows.from_plain(rows.to_plain()) if in_memory else copy.deepcopy(rows)
        rows.erase_dropped()
        assert listed(rows) == held


@pytest.mark.cluster
def test_unequal_rows_that_share_a_key_are_told_apart(monkeypatch):
    for module in (memory, search):
        monkeypatch.setattr(module, "hash_pairs", lambda x, y: np.zeros(len(y), np.uint64))
    x, y = np.arange(6.0)[:, None], np.zeros(6, np.int32)
    rows = hold(x, y, np.ones(6), None)
    slots, missing = rows.find_values(np.array([[1.0], [9.0], [4.0], [1.0]]), y[:4], None)
    assert (slots.tolist(), missing) == ([1, 4], [1, 3])


@pytest.mark.cluster
def test_float32_stays_float32_until_float64_arrives():
    x, y, weight = np.full((1, 1), 0.1), np.zeros(1, np.int32), np.ones(1)
    rows, _ = hold(x.astype("f4"), y, weight, None).add(x.astype("f4"), y, weight, None)
    assert rows.values("x").dtype == np.float32
    assert rows.add(x, y, weight, None)[0].values("x")[:, 0].tolist() == [np.float32(0.1)] * 2 + [
        0.1
    ]
