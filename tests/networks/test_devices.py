import numpy as np
import pytest
import torch
from torch import nn

from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn._network.objective import NetworkObjective
from cfsm_sklearn.modules import MLP, Conv4, RandomCropFlip
from tests.helpers import reloaded
from tests.networks.test_graphs import IMAGES, LABELS, SOLVERS


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_tensor_strays_from_the_device_and_no_step_reads_one_back(solver, monkeypatch):
    # A meta tensor has no values. Mixing it with a CPU tensor raises, and so does reading it.
    model = CSVRGClassifier(Conv4, module__width=4, solver=solver, n_steps=2, max_epochs=1)
    model.set_params(refresh_fraction=0.3, class_weight={0: 2}, augment=RandomCropFlip())
    model.set_params(optimizer__foreach=True, forget="scrub").fit(IMAGES[:40], LABELS[:40])
    reads = []
    for name in ("check_finite", "mean_loss", "norm"):
        monkeypatch.setattr(NetworkObjective, name, lambda *_, name=name: reads.append(name) or 1.0)
    for n_steps, rows in ((2, slice(40, 44)), (9, slice(44, 48)), (9, slice(48, 60))):
        model.set_params(device="meta", n_steps=n_steps).partial_fit(IMAGES[rows], LABELS[rows])
    assert reads == ["mean_loss", "check_finite"] * 3
    held = [*model.module_.state_dict().values(), *(model._state.model.anchor or ())[:2]]
    assert all(tensor.is_meta for tensor in held)
    for rows in (slice(2), slice(2, 30)):  # a quick scrub and a deep one
        model.partial_unfit(IMAGES[rows], LABELS[rows])
    model.partial_fit(IMAGES[:1], [3])


def test_a_tensor_that_is_not_a_buffer_is_named():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x * self.scale)

    module = Scaled(3, 2)
    module.scale = torch.ones(3)
    with pytest.raises(ValueError, match=r"'scale' is neither.*device='cpu'"):
        CSVRGClassifier(module, device="meta").fit(np.eye(3), [0, 1, 0])


def test_a_device_that_cannot_be_seeded_is_refused():
    with pytest.raises(ValueError, match="'mps' is not supported"):
        CSVRGClassifier(MLP, device="mps").fit(IMAGES, LABELS)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_model_set_to_cuda_loads_and_goes_on_without_it():
    model = CSVRGClassifier(MLP).partial_fit(IMAGES, LABELS)
    loaded = reloaded(model.set_params(device="cuda"))
    with pytest.warns(UserWarning, match="using the CPU"):
        assert loaded.partial_fit(IMAGES, LABELS).n_samples_ == 120
    with pytest.warns(UserWarning, match="using the CPU"):
        loaded.set_params(forget="retrain", max_epochs=1).partial_unfit(IMAGES, LABELS)
    with pytest.raises(ValueError, match="CUDA is not available"):
        CSVRGClassifier(MLP, device="cuda").fit(IMAGES, LABELS)
