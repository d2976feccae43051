import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_digits
from torch import nn
from torchvision.transforms import v2

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn.modules import MLP, Conv4, PreActResNet18
from tests.helpers import make_data, make_model, reloaded

SOLVERS = ["auto", "csvrg-pl", "sgd"]
DIGITS = load_digits()
IMAGES, LABELS = (DIGITS.images * 15).astype(np.uint8), DIGITS.target


def noisy_net():
    layers = [nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3)]
    return nn.Sequential(*layers, nn.Linear(16, 10))


def state_of(module):
    return torch.cat([tensor.flatten().double() for tensor in module.state_dict().values()])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "module", [noisy_net, noisy_net(), Conv4], ids=["factory", "instance", "own"]
)
def test_one_seed_gives_one_model_also_across_pickles(module, solver):
    def stream(seed, between):
        augment = v2.RandomAffine(10, (0.1, 0.1))
        model = CSVRGClassifier(module, solver=solver, augment=augment, random_state=seed)
        model = clone(model)
        model.set_params(n_steps=3, batch_size=16, refresh_fraction=0.4, optimizer=torch.optim.Adam)
        for start in range(0, 35, 7):
            torch.rand(1)
            model = between(model.partial_fit(IMAGES[start : start + 7], LABELS[start : start + 7]))
        return state_of(model.module_)

    assert torch.equal(stream(0, lambda model: model), stream(0, reloaded))
    assert not torch.equal(stream(0, reloaded), stream(1, reloaded))


def test_torchs_global_state_is_left_as_it_was_found():
    before = torch.get_rng_state()
    with torch.no_grad():
        model = CSVRGClassifier(noisy_net, max_epochs=1).fit(IMAGES[:50], LABELS[:50])
    reloaded(model).gradient_norm()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_prediction_does_not_depend_on_the_other_rows():
    model = CSVRGClassifier(noisy_net, max_epochs=1).fit(IMAGES[:200], LABELS[:200])
    alone = np.vstack([model.predict_proba(image[None]) for image in IMAGES[:5]])
    assert_allclose(model.predict_proba(IMAGES[:300])[:5], alone, atol=1e-6)


@pytest.mark.parametrize(("module", "width"), [(Conv4, 16), (PreActResNet18, 4)])
def test_the_image_modules_learn_a_stream_in_class_order(module, width):
    rows = np.concatenate([np.flatnonzero(digit == LABELS)[:40] for digit in (7, 2, 4, 0)])
    model = CSVRGClassifier(module, module__width=width, random_state=0)
    for part in np.split(rows, 4):
        model.partial_fit(IMAGES[part], LABELS[part])
    test = np.setdiff1d(np.flatnonzero(np.isin(LABELS, model.classes_)), rows)
    assert model.score(IMAGES[test], LABELS[test]) > 0.8
    assert model.module_.head.out_features == 4


def test_preactresnet18_has_the_published_size():
    module = PreActResNet18(n_outputs=10)
    assert module(torch.zeros(2, 3, 32, 32)).shape == (2, 10)
    assert sum(p.numel() for p in module.parameters()) == 11_172_170


def test_an_instance_is_copied_with_its_weights_and_frozen_parameters_stay():
    X, y = make_data("binary")
    module = nn.Sequential(nn.Linear(5, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 2))
    before = copy.deepcopy(module)
    model = make_model("binary", module=module, alpha=1, lr=1e-3, n_steps=1).partial_fit(X, y)
    assert torch.equal(state_of(module), state_of(before))
    assert torch.equal(state_of(model.module_[0]), state_of(before[0]))
    assert 0 < (state_of(model.module_[2]) - state_of(before[2])).abs().max() < 2e-3


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_a_batch_of_one_row_does_not_break_batch_norm(solver, batch_size):
    model = CSVRGClassifier(noisy_net, solver=solver, batch_size=batch_size, max_epochs=1, lr=1e-3)
    model.partial_fit(IMAGES[:1], LABELS[:1]).partial_fit(IMAGES[1:2], LABELS[1:2])
    model.fit(IMAGES[:9], LABELS[:9]).partial_unfit(IMAGES[:1], LABELS[:1])
    assert np.isfinite(model.predict_log_proba(IMAGES[:1])).all()


def test_only_steps_move_batch_norms_statistics():
    model = CSVRGClassifier(noisy_net, solver="csvrg-pl", max_epochs=1, n_steps=4)
    model.fit(IMAGES[:300], LABELS[:300]).partial_fit(IMAGES[300:350], LABELS[300:350])
    model.gradient_norm()
    assert model.module_[2].num_batches_tracked == 3 + 4


def test_both_gradients_of_a_step_share_dropout_and_augmentation():
    # The first step is taken at the anchor, so the two cancel and the anchor's gradient is left.
    model = CSVRGClassifier(noisy_net, solver="csvrg-pl", augment=v2.GaussianNoise(), n_steps=1)
    model.set_params(alpha=0, lr=0.1, refresh_fraction=0.9).partial_fit(IMAGES[:50], LABELS[:50])
    anchor = model.partial_fit(IMAGES[50:60], LABELS[50:60])._state.model.anchor
    weights = nn.utils.parameters_to_vector(model.module_.parameters())
    torch.testing.assert_close(weights, anchor.point - 0.1 * anchor.gradient / 60)


def test_under_batch_norm_the_anchor_gradient_of_sorted_rows_is_that_of_mixed_batches():
    order = np.argsort(LABELS[:1000], kind="stable")
    X, y = IMAGES[order], LABELS[order]
    module = nn.Sequential(*noisy_net()[:4], nn.Linear(16, 10))
    model = CSVRGClassifier(module, solver="csvrg-pl", max_epochs=1, refresh_fraction=0.9, lr=1e-9)
    model.set_params(random_state=0).fit(X[:800], y[:800]).partial_fit(X[800:], y[800:])
    loss = nn.functional.cross_entropy(
        module(torch.tensor(X) / 255), torch.tensor(y), reduction="sum"
    )
    exact = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(module.parameters()))])
    assert (model._state.model.anchor.gradient - exact).norm() < 0.3 * exact.norm()


def test_gradient_norm_matches_autograd():
    X, y = make_data("multiclass")
    weight = torch.linspace(0, 1, 300).double()
    model = make_model("multiclass", module=MLP, alpha=0.1, max_epochs=1).fit(X, y, weight)
    module = model.module_
    losses = nn.functional.cross_entropy(module(torch.tensor(X)), torch.tensor(y), reduction="none")
    penalty = sum(p.square().sum() for p in module.parameters() if p.ndim > 1) * 0.05
    gradients = torch.autograd.grad(losses @ weight / weight.sum() + penalty, module.parameters())
    assert model.gradient_norm() == pytest.approx(float(nn.utils.get_total_norm(gradients)))
    with pytest.raises(ValueError, match="gradient_norm"):
        model.optimality_gap()


@pytest.mark.parametrize("solver", ["csvrg-pl", "sgd"])
def test_divergence_is_undone_and_says_what_to_lower(solver):
    X, y = make_data("regression")
    model = CSVRGRegressor(MLP, solver=solver, optimizer__momentum=0.5).partial_fit(X, y)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match="Lower lr"):
        model.set_params(lr=1e3).partial_fit(X, y)
    assert pickle.dumps(model.set_params(lr=None)) == before


def test_ctrl_c_in_mid_training_is_not_swallowed_and_changes_nothing():
    calls = []

    def augment(x):
        calls.append(None)
        if len(calls) == 15:
            raise KeyboardInterrupt
        return x

    models = [CSVRGClassifier(noisy_net, n_steps=10, random_state=0) for _ in range(2)]
    models[0].set_params(augment=augment)
    for model in models:
        model.partial_fit(IMAGES[:50], LABELS[:50])
    with pytest.raises(KeyboardInterrupt):
        models[0].partial_fit(IMAGES[50:99], LABELS[50:99])
    for model in models:
        model.partial_fit(IMAGES[100:120], LABELS[100:120])
    assert torch.equal(*(state_of(model.module_) for model in models))


def test_forget_retrain_and_without_data_work_for_networks():
    params = {"forget": "retrain", "max_epochs": 2, "random_state": 0}
    model = CSVRGClassifier(noisy_net, **params).partial_fit(IMAGES[:60], LABELS[:60])
    shipped = reloaded(model.partial_unfit(IMAGES[:5], LABELS[:5]).without_data())
    fresh = CSVRGClassifier(noisy_net, **params).fit(IMAGES[5:60], LABELS[5:60])
    assert_array_equal(shipped.predict_proba(IMAGES), fresh.predict_proba(IMAGES))
    assert IMAGES[9].tobytes() in pickle.dumps(model)
    assert IMAGES[9].tobytes() not in pickle.dumps(shipped)
    assert IMAGES[0].tobytes() not in pickle.dumps(model)


def test_a_stream_spends_in_proportion_to_max_epochs():
    model = CSVRGClassifier(torch.nn.Linear(64, 10), max_epochs=6)
    for rows in np.split(np.arange(640), 4):
        model.partial_fit(DIGITS.data[rows] / 16, LABELS[rows])
    assert model.n_grad_evals_ == pytest.approx(7 * 640, rel=0.05)


@pytest.mark.parametrize("ending", [torch.nn.Identity(), torch.nn.Softmax(dim=1)])
def test_a_late_class_is_learnt_in_the_few_steps_of_fine_tuning(ending):
    rows, y = DIGITS.data[LABELS < 4] / 16, LABELS[LABELS < 4]
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(64, 4), ending)
    model = CSVRGClassifier(module, max_epochs=3, random_state=0)
    model.partial_fit(rows[:320][y[:320] < 3], y[:320][y[:320] < 3])
    model.partial_fit(rows[:320][y[:320] == 3], y[:320][y[:320] == 3])
    assert model.score(rows[320:][y[320:] == 3], y[320:][y[320:] == 3]) > 0.8
    assert model.score(rows[320:], y[320:]) > 0.8


def test_words_in_class_order_are_learnt_nearly_as_well_as_by_one_fit():
    rng = np.random.default_rng(0)
    y = np.concatenate([np.repeat(range(4), 100), rng.integers(4, size=1000)])
    topical = 40 * y[:, None] + rng.integers(40, size=(1400, 20))
    words = np.where(rng.random((1400, 20)) < 0.3, topical, rng.integers(1000, size=(1400, 20)))
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)
    module = torch.nn.Sequential(torch.nn.EmbeddingBag(1000, 32), *layers)
    fitted, streamed = (CSVRGClassifier(module, random_state=0) for _ in range(2))
    for rows in np.split(np.arange(400), 8):
        streamed.partial_fit(words[rows], y[rows])
    expected = fitted.fit(words[:400], y[:400]).score(words[400:], y[400:])
    assert streamed.score(words[400:], y[400:]) > expected - 0.05
    assert streamed.n_grad_evals_ < 1.5 * fitted.n_grad_evals_  # 7/6, and a quarter more
