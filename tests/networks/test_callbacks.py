import signal

import pytest
import torch
from skorch import callbacks

from cfsm_sklearn.modules import MLP
from tests.helpers import make_data, make_model, reloaded

X, Y = make_data("multiclass", 64)
SOLVERS = ["auto", "csvrg-pl", "sgd"]
HOOKS = ["train_begin", "epoch_begin", "batch_begin", "grad_computed", "batch_end", "epoch_end"]


def model_with(*given, **params):
    return make_model("multiclass", module=MLP, callbacks=list(given), **params)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_partial_call_is_one_epoch_and_a_step_is_one_batch(solver):
    fired, spy = [], callbacks.Callback()
    for name in [*HOOKS, "train_end"]:
        setattr(spy, f"on_{name}", lambda *_, name=name, **__: fired.append(name))
    model = model_with(spy, solver=solver, n_steps=2, batch_size=8, forget="descend")
    model.partial_fit(X, Y).partial_unfit(X[:3], Y[:3])
    assert fired == 2 * [*HOOKS[:2], *HOOKS[2:5] * 2, "epoch_end", "train_end"]


@pytest.mark.parametrize("use_caching", [True, False])
def test_scoring_on_the_training_rows(use_caching):
    scoring = callbacks.EpochScoring("accuracy", False, on_train=True, use_caching=use_caching)
    model = model_with(scoring, max_epochs=20).fit(X, 10 * Y)
    scores = model.net_.history[:, "accuracy"]
    assert len(scores) == 20
    assert scores[-1] == pytest.approx(model.score(X, 10 * Y), abs=0.04 * use_caching)
    assert len(reloaded(model).partial_fit(X, 10 * Y).net_.history) == 21


@pytest.mark.parametrize("solver", SOLVERS)
def test_early_stopping_commits_the_call(solver):
    stopping = callbacks.EarlyStopping("train_loss", patience=2, threshold=0.9)
    model = model_with(stopping, solver=solver, max_epochs=50).fit(X, Y)
    assert len(model.net_.history) == 3
    assert model.n_grad_evals_ == 64 * (3 + (solver == "csvrg-pl"))


def test_early_stopping_can_restore_the_best_weights():
    seen, spy = [], callbacks.Callback()
    spy.on_epoch_end = lambda net, **_: seen.append(net.module_.head.weight.detach().clone())
    stopping = callbacks.EarlyStopping("train_loss", patience=2, threshold=0.9, load_best=True)
    assert torch.equal(model_with(spy, stopping).fit(X, Y).module_.head.weight, seen[0])


@pytest.mark.parametrize("solver", SOLVERS)
def test_freezer_and_unfreezer(solver):
    given = [callbacks.Freezer("body*", at=2), callbacks.Unfreezer("body*", at=4)]
    model, weights = model_with(*given, solver=solver, n_steps=3), []
    for _ in range(4):
        model = reloaded(model.partial_fit(X, Y))
        weights.append(model.module_.body[0].weight)
    assert [torch.equal(weights[0], later) for later in weights[1:]] == [True, True, False]


def test_clipping_acts_on_the_solvers_gradient():
    clipping = callbacks.GradientNormClipping(1e-3)
    model = model_with(clipping, solver="sgd", lr=1, n_steps=1).partial_fit(X, Y)
    assert 0 < model.module_.head.weight.norm() <= 1e-3


def test_ctrl_c_inside_a_callback_undoes_the_call():
    spy = callbacks.Callback()
    model = model_with(spy).partial_fit(X, Y)
    spy.on_epoch_end = lambda *_, **__: signal.default_int_handler(signal.SIGINT, None)
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X, Y)
    assert (model.n_samples_, len(model.net_.history)) == (64, 1)


@pytest.mark.parametrize(
    "callback",
    [
        callbacks.LRScheduler(),
        callbacks.Checkpoint(),
        callbacks.EarlyStopping(),
        callbacks.EpochScoring("accuracy"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_by_name(callback):
    with pytest.raises(ValueError, match=type(callback).__name__):
        model_with(("named", callback)).fit(X, Y)


def test_a_callback_appended_mid_stream_takes_effect():
    model = model_with(callbacks.EpochTimer()).partial_fit(X, Y)
    model.callbacks.append(callbacks.EpochScoring("accuracy", on_train=True))
    assert "accuracy" in model.partial_fit(X, Y).net_.history[-1]
