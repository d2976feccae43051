import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from cfsm_sklearn import CSVRGClassifier, OnlineMetaClassifier, OnlineMetaRegressor
from cfsm_sklearn._meta import state
from cfsm_sklearn.modules import MLP, Conv4, Linear
from tests.helpers import make_data, reloaded

X, Y = make_data("multiclass", 240)
IMAGES = np.random.default_rng(0).integers(256, size=(240, 8, 8), dtype=np.uint8)


@parametrize_with_checks([OnlineMetaClassifier(n_tasks=4), OnlineMetaRegressor(n_tasks=4)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


BOTH = pytest.mark.parametrize("adaptation", ["head", "gradient"])


def seen(meta, rows=X):
    weights = [part.tolist() for part in meta.module_.state_dict().values()]
    return weights, meta.history_, meta.predict_proba(rows).tolist()


def test_it_learns_what_the_tasks_share():
    rng = np.random.default_rng(0)

    def task():  # only the first of ten features matters, and which side is which varies
        X, side = rng.normal(size=(40, 10)), np.arange(40) % 2
        X[:, 0], y = X[:, 0] / 4 + side - 0.5, side ^ rng.integers(2)
        return (X[:6], y[:6]), (X[6:], y[6:])

    meta = OnlineMetaClassifier(inner_lr=0.5, random_state=0)
    tests, scores = [task() for _ in range(30)], []
    for count in (1, 200):
        for support, query in (task() for _ in range(count)):
            meta.partial_fit(*support, query=query)
        scores.append(np.mean([meta.adapt(*support).score(*query) for support, query in tests]))
    assert scores[0] < 0.8 < 0.9 < scores[1]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_fit_plays_the_tasks_in_order_of_first_appearance(form):
    ids = np.array(["z", "a", "m"] * 80)
    table = OnlineMetaClassifier(window=2, max_epochs=1, random_state=0)
    table.fit(form(X), Y, tasks=pd.Series(ids))
    stream = clone(table)
    for name in "zam":
        stream.partial_fit(form(X[ids == name]), Y[ids == name])
    assert seen(table) == seen(stream)
    assert (table.predict_proba(X) == table.adapt(form(X[2::3]), Y[2::3]).predict_proba(X)).all()


def test_rows_are_split_by_class():
    meta = OnlineMetaClassifier(adaptation="gradient").partial_fit(X[:8], [0, 0, 0, 0, 0, 1, 1, 2])
    support, query, _ = meta._state.window[0]
    assert (sorted(support.y), sorted(query.y)) == ([0, 0, 0, 1, 2], [0, 0, 1])
    assert sorted(np.concatenate([support.x, query.x])[:, 0]) == sorted(X[:8, 0])


def test_without_ids_a_table_of_many_classes_gives_five_way_tasks():
    meta = OnlineMetaClassifier(n_tasks=3).fit(X, np.arange(240) % 24)
    assert [(h["n_support"], h["n_query"]) for h in meta.history_] == [(25, 25)] * 3
    assert meta.predict_proba(X).shape == (240, 24)


@pytest.mark.parametrize(("module", "rows"), [(MLP, X), (Linear, X), (Conv4(3), IMAGES)])
@BOTH
def test_tasks_may_differ_in_labels_classes_and_size(module, rows, adaptation):
    meta = OnlineMetaClassifier(module, adaptation=adaptation, window=3, random_state=0)
    for labels in (
        ["b", "a"] * 4,
        [7, 3, 5] * 2,
        [True] * 3,
        ["alone"],
        [*range(6)] * 2,
        [1, 4] * 2,
    ):
        some = rows[: len(labels)]
        assert meta.partial_fit(some, labels).classes_.tolist() == sorted(set(labels))
        before, model = seen(meta, rows), meta.adapt(some, labels)
        assert seen(meta, rows) == before
        proba = model.predict_proba(rows)
        assert proba.shape == (240, len(set(labels)))
        assert_allclose(model.predict_proba(rows[3:4]), proba[3:4], atol=1e-5)
        assert (reloaded(model).predict_proba(rows) == proba).all()
        assert model.partial_fit(some, labels).n_samples_ == 2 * len(labels)
    assert meta.adapt(rows[:9], list("abcdefghi")).predict_proba(rows).shape == (240, 9)


@pytest.mark.parametrize("module", [MLP, Linear, lambda: nn.Linear(5, 4)])
def test_shared_labels_keep_their_outputs_in_a_task_that_lacks_one(module):
    meta = OnlineMetaClassifier(module, adaptation="gradient", random_state=0, n_tasks=60).fit(X, Y)
    rows = Y > 0
    model = meta.set_params(inner_lr=1e-6).adapt(X[rows][:4], [1, 2, 1, 2])
    assert model.classes_.tolist() == [1, 2]
    assert model.score(X[rows], Y[rows]) > 0.7

    meta.partial_fit(X[rows][:4], Y[rows][:4], classes=[0, 1, 2])
    assert set(meta.adapt(X[:1], Y[:1]).predict(X)) == set(meta.classes_) == {0, 1, 2}
    assert meta.adapt(X[:2], ["no", "yes"]).classes_.tolist() == ["no", "yes"]


@pytest.mark.parametrize(
    ("params", "rows"),
    [
        ({"module__dropout": 0.3}, sparse.csr_array(X)),
        ({"module": Conv4, "module__width": 2}, IMAGES),
    ],
)
@BOTH
def test_a_pickle_goes_on_exactly_and_its_size_is_bounded(params, rows, adaptation, monkeypatch):
    monkeypatch.setattr("cfsm_sklearn._meta.units.N_RECENT", 2)
    params = params | {"adaptation": adaptation}
    monkeypatch.setattr("cfsm_sklearn._meta.outer.HISTORY_LENGTH", 4)
    meta, sizes, generator = OnlineMetaClassifier(window=3, **params), [], torch.get_rng_state()
    for start in range(0, 240, 20):
        twin, task = reloaded(meta), (rows[start : start + 20], np.arange(20) % 3)
        meta.partial_fit(*task)
        assert not start or seen(meta, rows) == seen(twin.partial_fit(*task), rows)
        sizes.append(len(pickle.dumps(meta)))
    assert sizes[0] < sizes[4] == pytest.approx(sizes[-1], abs=200)
    assert [one["round"] for one in meta.history_] == [9, 10, 11, 12]
    assert state.HISTORY_LENGTH > 1200
    assert torch.equal(torch.get_rng_state(), generator)
    assert b"_meta" not in pickle.dumps(meta)


def test_parameters_can_change_mid_stream_and_arrays_after_a_call():
    rows, meta = X.copy(), OnlineMetaClassifier(adaptation="gradient", window=3, random_state=0)
    twin = clone(meta).partial_fit(X[:9], Y[:9], query=(X[9:], Y[9:]))
    meta.partial_fit(rows[:9], Y[:9], query=(rows[9:], Y[9:]))
    rows[:] = 0
    assert seen(meta.partial_fit(X, Y)) == seen(twin.partial_fit(X, Y))
    before = seen(meta)[0]
    assert seen(meta.set_params(eta=1e-300, window=1).partial_fit(X, Y))[0] == before
    assert len(meta._state.window) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.partial_fit(X[:, :4], Y), "4 features"),
        (lambda m: m.partial_fit(X, Y, query=(X[:, :4], Y)), "4 features"),
        (lambda m: m.partial_fit(X, Y, query=X), "pair"),
        (lambda m: m.partial_fit(X, Y, (X, Y)), "query="),
        (lambda m: m.partial_fit(X, Y, query=(X, Y.astype(str))), "Mixed label"),
        (lambda m: m.adapt(X, np.eye(3, dtype=int)[Y]), "one label a row"),
        (lambda m: clone(m.adapt(X, Y)).fit(X, np.eye(3, dtype=int)[Y]), "one label a row"),
        (lambda m: m.partial_fit(X, Y[1:]), "inconsistent"),
        (lambda m: m.partial_fit(X, Y, classes=[0, 1]), "not in classes"),
        (lambda m: m.partial_fit(X, np.arange(240) % 4), "outputs for 3 classes"),
        (lambda m: m.partial_fit(X * 1e30, Y), "diverged"),
        (lambda m: m.adapt(X * np.nan, Y), "NaN"),
        (lambda m: m.fit(X, Y, tasks=[1, 2]), "tasks has 2"),
        (lambda m: m.fit(X, Y, tasks=pd.array([1, None] * 120)), "no id for row 1"),
        (lambda m: m.fit(X, Y, tasks=[1, np.nan] * 120), "no id for row 1"),
        (lambda m: m.set_params(adaptation="head").partial_fit(X, Y), "start afresh"),
        (lambda m: m.set_params(adaptation="head", inner_lr=1).fit(X, Y), "inner_lr applies"),
        (lambda m: CSVRGClassifier(m).fit(X, Y), "without_data"),
        (lambda m: m.adapt(X, Y).set_params(lr=1).partial_fit(X, Y), "lr does not apply"),
        (lambda m: m.set_params(window=0).partial_fit(X, Y), "'window'"),
        (lambda m: m.set_params(module=MLP).partial_fit(X, Y), "start afresh"),
    ],
)
def test_a_bad_call_says_why_and_loses_nothing(call, message):
    meta = OnlineMetaClassifier(nn.Linear(5, 3), adaptation="gradient").partial_fit(X, Y)
    before = seen(meta)
    with pytest.raises(ValueError, match=message):
        call(meta)
    assert seen(meta) == before


def test_equal_support_rows_do_not_blow_up_batch_norm():
    def module():
        return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))

    meta = OnlineMetaRegressor(module, adaptation="gradient", n_tasks=30, random_state=0)
    meta.fit(X, X[:, 0])
    assert meta.adapt(X[[0, 0]], X[[0, 0], 0]).score(X, X[:, 0]) > -3
    regret = meta.local_regret_
    assert (
        meta.partial_fit(X[[0, 0]], X[[0, 0], 0], query=(X, X[:, 0])).local_regret_ < regret + 100
    )


def test_a_task_on_a_far_larger_scale_gets_a_warning():
    meta = OnlineMetaRegressor(adaptation="gradient", n_tasks=5, random_state=0).fit(X, X[:, 0])
    with pytest.warns(ConvergenceWarning, match="Task 6 .* scale"):
        meta.partial_fit(X, 1e4 * X[:, 0])


@pytest.mark.parametrize(
    ("module", "rows", "message"),
    [
        (nn.Sequential(*[nn.BatchNorm1d(5)] * 2), X, "twice"),
        (nn.EmbeddingBag(256, 3), IMAGES[:, 0].astype(int), "first_order=True"),
    ],
)
def test_a_module_that_cannot_work_is_told_why(module, rows, message):
    with pytest.raises(ValueError, match=message):
        OnlineMetaClassifier(module, adaptation="gradient").partial_fit(rows, Y)


def test_task_ids_may_be_tuples_and_inference_mode_is_no_obstacle():
    with torch.inference_mode():
        meta = OnlineMetaClassifier(max_epochs=2)
        meta.fit(X, Y, tasks=[("a", 1), ("a", 2), ("b", 1)] * 80)
    assert len(meta.partial_fit(X, Y).history_) == 7


@BOTH
def test_an_interrupted_fit_loses_nothing(adaptation):
    class Interrupting(nn.Linear):
        def forward(self, x):
            if len(x) in (7, 14, 247):
                raise KeyboardInterrupt
            return super().forward(x)

    meta = OnlineMetaClassifier(Interrupting(5, 3), adaptation=adaptation, window=2)
    meta.partial_fit(X, Y)
    before = seen(meta)
    with pytest.raises(KeyboardInterrupt):
        meta.partial_fit(X, Y, query=(X[:7], Y[:7]))
    with pytest.raises(KeyboardInterrupt):
        meta.fit(X[:34], [0, 1] * 10 + [0] * 14, tasks=[0] * 20 + [1] * 14)
    assert seen(meta) == before
    with pytest.raises(NotFittedError):
        clone(meta).adapt(X, Y)


def test_its_module_starts_a_classifier():
    meta = OnlineMetaClassifier(n_tasks=10, random_state=0).fit(X, Y)
    model = CSVRGClassifier(meta.module_, lr=1e-12, max_epochs=1).fit(X, Y)
    assert_allclose(model.decision_function(X), meta.module_(torch.tensor(X)).detach(), atol=1e-6)
    assert model.partial_fit(X[:2], [3, 4]).classes_.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(5, 5, batch_first=True), nn.TransformerEncoderLayer(5, 1, 4, batch_first=True)],
)
def test_layers_with_fused_kernels_give_second_derivatives(layer):
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            output = self.layer(x)
            return (output[0] if isinstance(output, tuple) else output).mean(dim=1)

    meta = OnlineMetaClassifier(Wrapped).partial_fit(X.reshape(60, 4, 5), Y[:60])
    assert meta.local_regret_ > 0
    assert meta.predict(X.reshape(60, 4, 5)).shape == (60,)


@pytest.mark.parametrize("kind", [OnlineMetaClassifier, OnlineMetaRegressor])
@BOTH
def test_without_data_adapts_the_same_and_holds_no_row(kind, adaptation):
    X = np.random.default_rng(0).normal(size=(40, 3))
    y = (X[:, 0] > 0) * 1
    learner = kind(adaptation=adaptation, window=2, max_epochs=1, random_state=0)
    learner.fit(X, y, tasks=np.arange(1, 41) // 20)
    shipped = pickle.dumps(learner.without_data())
    assert X[-1].tobytes() in pickle.dumps(learner)
    assert not any(row.tobytes() in shipped for row in X)
    shipped = pickle.loads(shipped)
    scores = "predict_proba" if kind is OnlineMetaClassifier else "predict"
    np.testing.assert_equal(*(getattr(one.adapt(X, y), scores)(X) for one in (learner, shipped)))
    with pytest.raises(ValueError, match="without_data"):
        shipped.predict(X)
    assert len(shipped.partial_fit(X, y).predict(X)) == 40


def test_a_subclass_of_batch_norm_keeps_what_its_forward_adds():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    class ByHand(nn.BatchNorm1d):
        def forward(self, x):
            return x - self.running_mean

    def regret(*middle):
        X = np.random.default_rng(0).normal(size=(60, 4)).astype("f4")
        learner = OnlineMetaClassifier(
            lambda: nn.Sequential(nn.Linear(4, 8), *middle, nn.Linear(8, 2)),
            adaptation="gradient",
            n_tasks=3,
            random_state=0,
        )
        return learner.fit(X, X[:, 0] > 0).local_regret_

    assert regret(WithActivation(8)) == pytest.approx(regret(nn.BatchNorm1d(8), nn.ReLU()))
    with pytest.raises(ValueError, match="ByHand"):
        regret(ByHand(8))
