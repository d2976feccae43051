import copy
import math

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.preprocessing import FunctionTransformer
from torch import nn

from cfsm_sklearn import load, make_incremental_pipeline, save
from cfsm_sklearn.modules import MLP, Linear
from tests.helpers import make_data, make_model, reloaded

SIZE = 12


def noisy():
    return nn.Sequential(
        nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 3)
    ).double()


def stream(model, kind, n_calls, secret=None, contents=1, between=lambda model: model):
    """Each call's rows have its number as their id. Call ``secret``'s follow ``contents``."""
    X, y = make_data(kind, n_calls * SIZE)
    weight = np.linspace(0.3, 1.7, len(y))
    for call in range(n_calls):
        rows = [part[call * SIZE :][:SIZE] for part in (X, y, weight)]
        if call == secret:
            rows = [*make_data(kind, SIZE, seed=contents), rows[2] * 3.3**contents]
            if contents == 2 and kind == "multiclass" and getattr(model, "module", None) is MLP:
                rows[1] = rows[1] - 1  # which brings a class
        model = between(
            model.partial_fit(*rows[:2], sample_weight=rows[2], sample_ids=[call] * SIZE)
        )
    return model


def stored(model):
    """The weights, optimizer state, averages and checkpoints, as they are saved."""
    plain = model.__getstate__()["_state"]["model"]
    return {key: value for key, value in plain.items() if key not in ("recipe", "criterion")}


@pytest.mark.parametrize("secret", [0, 3, 6])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("multiclass", {"module": MLP, "class_weight": "balanced", "C": 1}),
        ("multiclass", {"module": noisy, "max_samples": 7 * SIZE}),
        ("multiclass", {"module": noisy, "solver": "csvrg-pl", "optimizer__momentum": 0.5}),
        ("multiclass", {"module": Linear}),
        ("regression", {"module": MLP}),
    ],
)
def test_what_a_removed_batch_held_leaves_no_trace(kind, params, secret):
    ends, before = [], []
    for contents in (1, 2):
        model = make_model(kind, **params, forget="rollback", n_steps=3, max_epochs=2)
        before.append(stream(model, kind, 7, secret, contents).module_.state_dict())
        ends.append(stored(model.partial_unfit(sample_ids=[secret])))
    assert not any(map(torch.equal, *([*one.values()][:1] for one in before)))
    assert ends[0]["checkpoints"]
    assert ends[0]["moments"] or params["module"] is Linear
    np.testing.assert_equal(*ends)


def test_later_calls_have_no_trace_of_it_either():
    X, y = make_data("multiclass", 30, seed=9)
    ends = []
    for contents in (1, 2):
        model = make_model("multiclass", module=MLP, forget="rollback", class_weight="balanced")
        stream(model.set_params(n_steps=3, C=1), "multiclass", 5, 2, contents)
        model.partial_unfit(sample_ids=[2]).partial_fit(X, y, sample_ids=[9] * len(y))
        ends.append(stored(model))
    np.testing.assert_equal(*ends)


def test_the_order_in_which_a_removed_batch_brought_classes_leaves_no_trace():
    X, _ = make_data("multiclass", 80)
    weight, y, ends = np.random.default_rng(0).random(80), np.arange(80) % 10, []
    for secret in (np.arange(10), 9 - np.arange(10) // 2):
        model = make_model("multiclass", module=MLP, forget="rollback", class_weight="balanced")
        model.set_params(n_steps=3, C=1).partial_fit(X[:10], y[:10] % 2, sample_ids=[0] * 10)
        for label in secret:
            model.partial_fit(X[:1], [label], sample_ids=[1])
        model.partial_fit(X, y, sample_weight=weight, sample_ids=[2] * 80)
        model.partial_unfit(sample_ids=[1]).partial_fit(X, y, sample_ids=[9] * len(y))
        ends.append(stored(model))
    np.testing.assert_equal(*ends)


def test_a_saved_folder_keeps_the_checkpoints_and_then_loses_those_that_saw_the_rows(
    tmp_path, storage
):
    def through_a_folder(model):
        save(model, tmp_path / "model")
        return load(tmp_path / "model", storage and storage._client)

    ends = []
    for contents, between in ((1, lambda model: model), (2, through_a_folder)):
        model = make_model("multiclass", module=noisy, forget="rollback", n_steps=3)
        model = stream(model, "multiclass", 4, 2, contents, between).partial_unfit(sample_ids=[2])
        assert model.history_[-1]["n_grad_evals"] <= 2 * 3 * 32
        ends.append(stored(between(model)))
    np.testing.assert_equal(*ends)


def test_a_replaced_batch_leaves_no_trace():
    X, y = make_data("multiclass", SIZE, seed=7)
    models = [make_model("multiclass", module=noisy, forget="rollback", n_steps=3) for _ in "ab"]
    for contents, model in enumerate(models, 1):
        stream(model, "multiclass", 4, 2, contents)
        model.partial_fit(X, y, sample_ids=[2] * SIZE, if_held="replace")
    np.testing.assert_equal(*map(stored, models))


def test_through_a_pipeline():
    ends = []
    for contents in (1, 2):
        last = make_model("multiclass", module=noisy, forget="rollback", n_steps=3)
        model = stream(
            make_incremental_pipeline(FunctionTransformer(np.tanh), last),
            "multiclass",
            5,
            3,
            contents,
        )
        ends.append(stored(model.partial_unfit(sample_ids=[3])[-1]))
    np.testing.assert_equal(*ends)


def test_undoing_the_last_call_is_free_and_gives_the_model_from_before_it():
    model = stream(make_model("multiclass", module=MLP, forget="rollback"), "multiclass", 3)
    X, y = make_data("multiclass", 20, seed=3)
    before = model.predict_proba(X)
    model.partial_fit(X, y + 5, sample_ids=[9] * 20).partial_unfit(X, y + 5)
    assert model.history_[-1]["n_grad_evals"] == 0
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_with_no_checkpoint_from_before_the_rows_it_is_a_fresh_fit():
    X, y = make_data("multiclass", 60)
    model = make_model("multiclass", module=noisy, max_epochs=3).fit(X[:40], y[:40])
    model.partial_fit(X[40:], y[40:]).set_params(forget="rollback").partial_unfit(X[-5:], y[-5:])
    fresh = clone(model).fit(X[:-5], y[:-5])
    np.testing.assert_array_equal(model.predict_proba(X), fresh.predict_proba(X))


def test_checkpoints_are_few_and_a_recent_batch_is_cheap_to_undo_again_and_again():
    model, counts = make_model("multiclass", module=MLP, module__hidden=2, forget="rollback"), []

    def count(model):
        counts.append(len(model._state.model.checkpoints))
        return model

    work = stream(model, "multiclass", 60, between=count).n_grad_evals_
    assert all(count <= 2 + 2 * math.log2(calls) for calls, count in enumerate(counts, 1))
    for twin in (copy.deepcopy(model).partial_unfit(sample_ids=[call]) for call in (50, 53, 56)):
        assert 0 < twin.history_[-1]["n_grad_evals"] <= 0.35 * work
    model.partial_unfit(sample_ids=[1]).partial_unfit(sample_ids=[50])
    assert model.history_[-1]["n_grad_evals"] <= 0.35 * work
    assert not reloaded(model.without_data())._state.model.checkpoints
    assert (
        not model.set_params(forget="scrub").partial_unfit(sample_ids=[2])._state.model.checkpoints
    )


def test_it_can_be_turned_on_just_before_a_doubtful_batch_and_keeps_an_edit_from_before_that():
    X, y = make_data("multiclass", 60)
    model = make_model("multiclass", module=noisy, max_epochs=1).fit(X[:40], y[:40])
    held = model.module_
    held[0].requires_grad_(False).bias.fill_(0.5)
    before = model.predict_proba(X)
    model.set_params(forget="rollback").partial_fit(X[40:], y[40:])
    held.load_state_dict(model.module_.state_dict())  # which must not reach the checkpoint
    np.testing.assert_array_equal(model.partial_unfit(X[40:], y[40:]).predict_proba(X), before)
    assert not model.module_[0].bias.requires_grad


@pytest.mark.parametrize("params", [{"max_samples": 4 * SIZE}, {"half_life": 1}])
def test_the_anchor_is_that_of_the_rows_and_weights_now_held(params):
    X, y = make_data("multiclass", 5 * SIZE)
    model = make_model("multiclass", module=nn.Linear(5, 3).double(), forget="rollback", **params)
    model.set_params(solver="csvrg-pl", refresh_fraction=9, n_steps=2)
    for day, rows in enumerate(np.split(np.arange(len(y)), 5)):
        model.partial_fit(X[rows], y[rows], timestamps=day)
    state = model.partial_unfit(X[-3:], y[-3:])._state
    (point, gradient, *_), held = state.model.anchor, model.held_rows()
    point = point.clone().requires_grad_()
    scores = torch.tensor(held.X) @ point[:15].view(3, 5).T + point[15:]
    losses = nn.functional.cross_entropy(scores, torch.tensor(held.y), reduction="none")
    losses.backward(torch.tensor(state.training.rows.values("weight")))
    torch.testing.assert_close(gradient, point.grad)


class Weighted(nn.CrossEntropyLoss):
    pass


def test_it_does_not_bring_back_an_earlier_criterions_state():
    model = make_model("multiclass", module=noisy, forget="rollback", n_steps=2)
    stream(model.set_params(criterion=Weighted(torch.ones(3))), "multiclass", 2)
    model.set_params(criterion=Weighted(torch.arange(3.0)))
    model.partial_fit(*make_data("multiclass", 9), sample_ids=[9] * 9).partial_unfit(sample_ids=[1])
    assert model.net_.criterion_.weight.tolist() == [0, 1, 2]


def test_a_batch_that_expires_leaves_no_trace():
    ends = []
    for contents in (1, 2):
        model = make_model("multiclass", module=noisy, forget="rollback", n_steps=2, max_epochs=2)
        stream(model.set_params(max_samples=3 * SIZE), "multiclass", 5, 1, contents)
        ends.append(stored(model))
    np.testing.assert_equal(*ends)
