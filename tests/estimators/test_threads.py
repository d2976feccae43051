"""Calls from several threads take turns."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cfsm_sklearn import load, save
from tests.helpers import make_data, make_model, true_gap

X, Y = make_data("regression", 2000, 3)
IDS = np.arange(2000)


def add(model, start, count=5):
    rows = slice(start, start + count)
    return model.partial_fit(X[rows], Y[rows], sample_ids=IDS[rows])


def check_whole(model, size):
    held = model.held_rows()
    assert len(set(held.sample_ids)) == size
    assert_array_equal(held.X, X[held.sample_ids])
    assert true_gap(model, held.X, held.y) <= 1e-4


def saved(model):
    save(model, "memory://threads", overwrite=True)
    return load("memory://threads")


@pytest.fixture
def often_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("often_switching")
def test_writers_take_turns_and_lose_no_row():
    model = add(make_model("regression"), 0, 1000)
    with ThreadPoolExecutor(4) as pool:
        calls = [
            pool.submit(call, start)
            for start in range(0, 200, 5)
            for call in (
                lambda start: add(model, 1000 + start),
                lambda start: model.partial_unfit(sample_ids=IDS[start : start + 5]),
            )
        ]
    assert all(call.result() is model for call in calls)
    assert sorted(model.sample_ids_) == list(range(200, 1200))
    check_whole(model, 1000)


@pytest.mark.parametrize(
    "snapshot", [lambda one: pickle.loads(pickle.dumps(one)), copy.copy, copy.deepcopy, saved]
)
def test_a_copy_asked_for_while_rows_are_being_erased_is_whole(snapshot, monkeypatch):
    model, copies = add(make_model("regression", max_samples=300), 0, 300), []
    kind = type(model._state.training.rows)
    erase = kind.prepare
    with ThreadPoolExecutor(1) as other, monkeypatch.context() as patch:

        def erase_and_pause(rows):
            erase(rows)
            copies.append(other.submit(snapshot, model))
            wait(copies, timeout=0.1)

        patch.setattr(kind, "prepare", erase_and_pause)
        add(model, 300)
    add(model, 305, 200)
    check_whole(copies[0].result(), 300)
    check_whole(add(copies[0].result(), 900), 300)
    check_whole(model, 300)


def test_a_call_from_inside_a_call_is_refused():
    model = make_model("regression", solver="sgd", n_steps=lambda _: add(model, 0))
    with pytest.raises(RuntimeError, match="in the middle of a call"):
        add(model, 0)
