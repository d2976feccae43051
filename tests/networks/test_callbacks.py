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


def test_ctrl_c_inside_a_callback_undoes_the_call(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    spy = callbacks.Callback()
    model = model_with(spy).partial_fit(X, Y)
    spy.on_epoch_end = lambda *_, **__: signal.raise_signal(signal.SIGINT)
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


def test_a_callback_that_stops_training_from_compiled_code_commits_the_call():
    spy, handler = callbacks.Callback(), signal.getsignal(signal.SIGINT)
    spy.on_epoch_end = lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt)
    assert len(model_with(spy).fit(X, Y).net_.history) == 1
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(("solver", "batch_size"), [("auto", 32), ("sgd", 100)])
def test_a_callback_reads_the_settings_of_the_run(solver, batch_size):
    seen, spy = [], callbacks.Callback()
    spy.on_train_begin = lambda net, **_: seen.append((net.max_epochs, net.batch_size, net.lr))
    model_with(spy, solver=solver, max_epochs=3, lr=0.02).fit(X, Y).partial_fit(X, Y)
    assert seen == [(3, batch_size, 0.02), (1, batch_size, 0.02)]


@pytest.mark.parametrize("hook", ["train_begin", "batch_begin", "grad_computed", "epoch_end"])
@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda net: net.optimizer_.param_groups[-1].update(lr=1e-9), "lr_schedule"),
        (lambda net: net.set_params(lr=1e-9), "lr_schedule"),
        (lambda net: net.set_params(batch_size=3), "batch_size"),
    ],
)
def test_a_setting_that_a_callback_cannot_change_is_refused(hook, change, advice):
    spy = callbacks.Callback()
    setattr(spy, f"on_{hook}", lambda net, **_: change(net))
    with pytest.raises(ValueError, match=advice):
        model_with(spy, max_epochs=1).fit(X, Y)


def test_an_optimizers_option_that_a_callback_sets_lasts_as_in_skorch():
    def change(net, **_):
        if len(net.history) == 1:
            net.set_params(optimizer__momentum=0.7)

    spy = callbacks.Callback()
    spy.on_epoch_begin = change
    model = model_with(spy, solver="sgd", optimizer__momentum=0.1).partial_fit(X, Y)
    for _ in range(2):  # reading net_ makes the next call start from it
        assert model.partial_fit(X, Y).net_.optimizer_.param_groups[0]["momentum"] == 0.7
