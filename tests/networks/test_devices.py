import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn._network.objective import NetworkObjective
from cfsm_sklearn._network.resident import mirror
from cfsm_sklearn._network.scrubbing import ScrubObjective
from cfsm_sklearn._rows import MemoryRows
from cfsm_sklearn.modules import MLP, Conv4
from tests.helpers import make_data, reloaded

SOLVERS = ["auto", "csvrg-pl", "sgd"]
IMAGES = np.random.default_rng(0).integers(0, 256, (60, 3, 8, 8), np.uint8)
LABELS = np.arange(60) % 3
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_tensor_strays_from_the_device_and_no_step_reads_one_back(solver, monkeypatch):
    # A meta tensor has no values. Mixing it with a CPU tensor raises, and so does reading it.
    model = CSVRGClassifier(Conv4, module__width=4, solver=solver, n_steps=2, max_epochs=1)
    model.set_params(refresh_fraction=0.3, class_weight={0: 2}).fit(IMAGES[:40], LABELS[:40])
    reads = []
    monkeypatch.setattr(NetworkObjective, "check_finite", lambda self: reads.append(self.current))
    monkeypatch.setattr(torch.Tensor, "__float__", lambda self: reads.append(self) or 1.0)
    counts = []
    for n_steps, rows in ((2, slice(40, 44)), (9, slice(44, 48)), (9, slice(48, 60))):
        model.set_params(device="meta", n_steps=n_steps).partial_fit(IMAGES[rows], LABELS[rows])
        counts.append(len(reads))
    state = model._state.model
    assert counts == [3, 6, 9]  # a call's loss and its checks for divergence, whatever its steps
    held = [*model.module_.state_dict().values(), state.resident.x, *(state.anchor or ())[:2]]
    assert all(tensor.is_meta for tensor in held)
    # A scrub does read the rows' losses back, once a pass.
    monkeypatch.setattr(ScrubObjective, "misfits", lambda *_: 0.5)
    model.partial_unfit(IMAGES[:2], LABELS[:2]).partial_fit(IMAGES[:1], [3])


def test_the_rows_on_the_device_follow_the_store(monkeypatch):
    class Elsewhere(str):
        type = "elsewhere"

        def __eq__(self, other):
            return True

    device, ones = Elsewhere("cpu"), np.ones(60)
    rows = MemoryRows.of(IMAGES[:40], LABELS[:40], ones[:40], None)
    resident = mirror(rows, device, None)
    rows = rows.add(IMAGES[40:], LABELS[40:], ones[40:], None)[0].without(np.array([3, 50]))
    resident = mirror(rows, device, resident)
    assert (resident.x.numpy() == np.delete(IMAGES, [3, 50], axis=0)).all()
    assert (resident.take(np.array([59, 4])).numpy() == IMAGES[[59, 4]]).all()
    assert resident.take(np.array([2, 3])) is None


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


@cuda
@pytest.mark.parametrize("solver", SOLVERS)
def test_cuda_takes_the_steps_that_the_cpu_does(solver):
    X, y = make_data("multiclass")
    models = [
        CSVRGClassifier(MLP, solver=solver, device=d, random_state=0) for d in ("cpu", "auto")
    ]
    for model in models:
        model.fit(X[:200], y[:200]).partial_fit(X[200:], y[200:]).partial_unfit(X[:9], y[:9])
    assert models[1]._state.model.resident.x.is_cuda
    assert_allclose(*(model.predict_proba(X) for model in models), atol=1e-6)


@cuda
@pytest.mark.parametrize("solver", SOLVERS)
def test_cuda_steps_do_not_wait_for_the_device(solver, recwarn):
    model = CSVRGClassifier(Conv4, solver=solver).partial_fit(IMAGES, LABELS)
    before, counts = torch.cuda.get_rng_state(), []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        for n_steps in (2, 2, 20):
            recwarn.clear()
            model.set_params(n_steps=n_steps).partial_fit(IMAGES, LABELS)
            counts.append(sum("synchroniz" in str(warning.message) for warning in recwarn))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert counts[2] - counts[1] < 9
    assert torch.equal(torch.cuda.get_rng_state(), before)


@cuda
@pytest.mark.parametrize("solver", SOLVERS)
def test_cuda_pickles_go_on_where_there_is_no_gpu(solver, tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)).cuda()
    criterion = nn.CrossEntropyLoss(torch.ones(3).cuda())
    model = CSVRGClassifier(module, criterion=criterion, solver=solver).partial_fit(IMAGES, LABELS)
    (tmp_path / "model").write_bytes(
        pickle.dumps((model, IMAGES, LABELS, model.predict_proba(IMAGES)))
    )
    program = """
import pickle, numpy
model, X, y, expected = pickle.load(open("model", "rb"))
numpy.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-4)
assert model.partial_fit(X, y).n_samples_ == 120
"""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
