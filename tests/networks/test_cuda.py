"""What only a GPU can show. ``make gpu-check`` runs these, with ``--cuda``."""

import os
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from cfsm_sklearn import CSVRGClassifier, OnlineMetaClassifier
from cfsm_sklearn.modules import MLP, Conv4, PreActResNet18, RandomCropFlip
from tests.helpers import make_data, reloaded
from tests.networks.test_graphs import IMAGES, LABELS, SOLVERS, life, state_of

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA, and pytest --cuda"),
    pytest.mark.filterwarnings("error:The training step cannot be replayed"),
]


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return calls


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "params",
    [
        {"module": MLP, "module__dropout": 0.2},
        {"module": Conv4, "module__width": 8, "augment": RandomCropFlip(1)},
        {"module": PreActResNet18, "module__width": 8},
    ],
    ids=["MLP", "Conv4", "PreActResNet18"],
)
def test_graphs_take_the_steps_that_plain_cuda_does(params, solver, replays):
    """Over one short call, since rounding soon parts two runs in bfloat16."""
    model = CSVRGClassifier(**params, solver=solver, n_steps=1, cuda_graphs=False, random_state=0)
    model.partial_fit(IMAGES, LABELS).set_params(n_steps=12, batch_size=16)
    start, twin = state_of(model), reloaded(model).set_params(cuda_graphs="auto")
    plain, replayed = (state_of(one.partial_fit(IMAGES, LABELS)) for one in (model, twin))
    assert len(replays) >= 11
    difference = float((replayed - plain).norm() / (plain - start).norm())
    print(f"{params['module'].__name__}, {solver}: graph against plain steps, {difference:.1e}")
    assert difference < 0.1


def test_a_whole_life_with_scrubs_replays(replays):
    model = life(CSVRGClassifier(Conv4, module__width=8, random_state=0))
    assert len(replays) > 50
    assert model.module_.head.weight.is_cuda


def test_a_module_that_waits_for_the_device_falls_back():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1) if x.max() > 0 else -x.flatten(1))

    model = CSVRGClassifier(Branching(192, 3), cuda_graphs=True, n_steps=20)
    with pytest.warns(UserWarning, match="plain steps"):
        model.partial_fit(IMAGES, LABELS)
    assert model.partial_fit(IMAGES, LABELS).n_samples_ == 120


def test_a_meta_learner_plays_as_on_the_cpu():
    X, y = make_data("multiclass")
    learners = [OnlineMetaClassifier(n_tasks=5, device=d, random_state=0) for d in ("cpu", "cuda")]
    assert_allclose(*(learner.fit(X, y).local_regret_ for learner in learners), rtol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_cuda_takes_the_steps_that_the_cpu_does(solver):
    X, y = make_data("multiclass")
    models = [
        CSVRGClassifier(MLP, solver=solver, device=d, random_state=0) for d in ("cpu", "auto")
    ]
    for model in models:
        model.fit(X[:200], y[:200]).partial_fit(X[200:], y[200:]).partial_unfit(X[:9], y[:9])
    assert models[1].module_.head.weight.is_cuda
    assert_allclose(*(model.predict_proba(X) for model in models), atol=1e-4)


def count_syncs(work):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")  # or each line of source would warn only once
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def test_every_wait_for_the_device_is_counted():
    one = torch.ones(1, device="cuda")
    assert count_syncs(lambda: [one.item() for _ in range(20)]) == 20


@pytest.mark.parametrize("graphs", [False, "auto"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_cuda_steps_do_not_wait_for_the_device(solver, graphs):
    model = CSVRGClassifier(Conv4, solver=solver, max_samples=60, forget="descend")
    model.set_params(cuda_graphs=graphs).partial_fit(IMAGES, LABELS)
    before, counts = torch.cuda.get_rng_state(), []
    for n_steps in (50, 50, 100):
        model.set_params(n_steps=n_steps)
        counts.append(count_syncs(lambda: model.partial_fit(IMAGES, LABELS)))
    assert counts[2] - counts[1] < 9
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_another_thread_predicts_during_captures(replays):
    served = CSVRGClassifier(MLP, n_steps=1).partial_fit(IMAGES, LABELS)
    expected = served.predict_proba(IMAGES)
    with ThreadPoolExecutor(2) as pool:
        fits = [pool.submit(CSVRGClassifier(MLP).fit, IMAGES, LABELS) for _ in range(4)]
        while not all(fit.done() for fit in fits):
            assert_allclose(served.predict_proba(IMAGES), expected, atol=1e-6)
    assert all(fit.result().n_samples_ == 60 for fit in fits)
    assert len(replays) > 100


def test_graphs_outlive_those_of_other_models(replays):
    """More trainers come and go than torch has streams."""
    kept, plain = (CSVRGClassifier(MLP, cuda_graphs=on, random_state=0) for on in (True, False))
    for _ in range(3):
        for model in (kept, plain):
            model.set_params(n_steps=10).partial_fit(IMAGES, LABELS)
        for _ in range(17):
            CSVRGClassifier(MLP, n_steps=10).partial_fit(IMAGES, LABELS)
        torch.cuda.empty_cache()
    assert_allclose(kept.predict_proba(IMAGES), plain.predict_proba(IMAGES), atol=1e-3)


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
