"""CUDA graphs, on the CPU. A stand-in records the operations of a step, and runs them again.

Like a real graph, it runs no Python, keeps every number that was not in a tensor, is bound to the
memory that it was recorded on, and refuses a step that reads a value back. Like torch's, it shares
a workspace with the graphs of its stream, and leaves the thread on that stream if a capture fails.
"""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn._network import capture, graphs
from cfsm_sklearn.modules import MLP, Conv4, PreActResNet18, RandomCropFlip

SOLVERS = ["auto", "csvrg-pl", "sgd"]
IMAGES = np.random.default_rng(0).integers(0, 256, (60, 3, 8, 8), np.uint8)
LABELS = np.arange(60) % 3

pytestmark = pytest.mark.filterwarnings("error:The training step cannot be replayed")


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.n_replays = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a value was read back.")
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "aten" and not operation.is_view:
            memory = tree_map_only(torch.Tensor, self.memory_of, (args, kwargs or {}, result))
            self.operations.append((operation, *memory))
        return result

    @staticmethod
    def memory_of(tensor):
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage(), *layout)

    @torch.no_grad()
    def replay(self):
        self.n_replays += 1
        for operation, args, kwargs, result in self.operations:
            new = operation(*args, **kwargs)
            for old, value in zip(tree_leaves(result), tree_leaves(new), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != value.data_ptr():
                    old.copy_(value)


class Stream:
    def __init__(self, device=None):
        self.device, self.cuda_stream, self.workspace = device, id(self), object()

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class Graph:
    stream = None

    def replay(self):
        assert self.workspace is self.stream.workspace, "a replay used a freed workspace"
        self.recording.replay()

    def __del__(self):
        if self.stream is not None:
            self.stream.workspace = object()


@pytest.fixture
def cuda(monkeypatch):
    """Takes the place of ``torch.cuda``. Its pool has one stream, so all trainers share it."""
    cuda = SimpleNamespace(current=Stream(), pool={}, recordings=[], fails=False)

    @contextmanager
    def on_stream(stream):
        before, cuda.current = cuda.current, stream
        try:
            yield
        finally:
            cuda.current = before

    @contextmanager
    def recording_into(graph, pool, stream, capture_error_mode):
        assert stream is cuda.current, "warm-up and capture must share a stream"
        graph.stream, graph.workspace, graph.recording = stream, stream.workspace, Recording()
        cuda.current = Stream()
        with graph.recording:
            yield
        if cuda.fails:
            raise RuntimeError("the capture was invalidated.")
        cuda.current = stream
        cuda.recordings.append(graph.recording)

    stand_ins = {
        "Stream": lambda device: cuda.pool.setdefault(device, Stream(device)),
        "current_stream": lambda: cuda.current,
        "stream": on_stream,
        "device": nullcontext,
        "graph": recording_into,
        "CUDAGraph": Graph,
        "graph_pool_handle": object,
    }
    stand_in = SimpleNamespace(**{**vars(torch), "cuda": SimpleNamespace(**stand_ins)})
    monkeypatch.setattr(capture, "torch", stand_in)
    monkeypatch.setattr(capture, "_WORKSPACES", {})
    monkeypatch.setattr(graphs, "DEVICES", ("cpu",))
    return cuda


@pytest.fixture
def recordings(cuda):
    return cuda.recordings


def state_of(model):
    tensors = model._state.model.serving.module_.state_dict().values()
    return torch.cat([tensor.flatten().double().cpu() for tensor in tensors])


def life(model, y=LABELS):
    model.set_params(batch_size=10, max_epochs=2, n_steps=11, forget="scrub", refresh_fraction=0.2)
    model.fit(IMAGES[:40], y[:40], np.linspace(1, 2, 40))
    for rows in (slice(40, 45), slice(45, 60)):
        model.partial_fit(IMAGES[rows], y[rows])
    model.set_params(max_epochs=60).partial_unfit(IMAGES[:9], y[:9])  # a quick scrub
    return model.set_params(max_epochs=2).partial_unfit(IMAGES[9:20], y[9:20])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "params",
    [
        {"module": MLP, "module__dropout": 0.3, "C": 0.1, "class_weight": "balanced"},
        {"module": Conv4, "module__width": 2, "augment": RandomCropFlip(1)},
    ],
    ids=["MLP", "Conv4"],
)
def test_replayed_steps_are_the_plain_ones(params, solver, recordings):
    # Powers of two, since a graph holds its step sizes in float32.
    params = {**params, "solver": solver, "lr_schedule": lambda step: 2.0 ** -(8 + step % 3)}
    plain = life(CSVRGClassifier(**params, cuda_graphs=False, random_state=0))
    assert not recordings
    replayed = life(CSVRGClassifier(**params, random_state=0))
    assert sum(one.n_replays for one in recordings) > 45
    torch.testing.assert_close(state_of(replayed), state_of(plain), rtol=0, atol=2e-4)
    assert replayed.n_grad_evals_ == plain.n_grad_evals_
    losses = [model.net_.history[:, "train_loss"] for model in (plain, replayed)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_a_regressor_under_sgd_with_momentum_replays(recordings):
    params = {"loss": "poisson", "solver": "sgd", "lr": 1e-3, "optimizer__momentum": 0.9}
    models = [CSVRGRegressor(MLP, **params, cuda_graphs=on, random_state=0) for on in (False, True)]
    torch.testing.assert_close(*(state_of(life(model)) for model in models), rtol=0, atol=1e-5)
    assert recordings


@pytest.mark.parametrize("solver", SOLVERS)
def test_one_capture_serves_call_after_call(solver, recordings):
    model = CSVRGClassifier(PreActResNet18, module__width=1, solver=solver, batch_size=4, n_steps=9)
    model.set_params(max_epochs=1).fit(IMAGES[:8], LABELS[:8])
    for start in range(8, 20, 4):
        model.partial_fit(IMAGES[start : start + 4], LABELS[start : start + 4]).predict(IMAGES[:2])
    assert [one.n_replays for one in recordings] == [1 + 27] * (3 if solver == "csvrg-pl" else 1)
    (buffers, *_), *_ = model._state.model.spare[0]._graphs._graphs.values()
    assert not any(tensor.any() for tensor in buffers._tensors)  # no row stays on the device


def small(**params):
    return CSVRGClassifier(Conv4, module__width=1, batch_size=4, random_state=0, **params)


def test_calls_of_any_length_and_reads_of_the_module_share_their_captures(recordings):
    model = small().partial_fit(IMAGES[:8], LABELS[:8])
    for n_steps in (10, 15, 21, 33, 55):
        model.set_params(n_steps=n_steps).partial_fit(IMAGES[:2], LABELS[:2])
        assert model.module_.head.weight.any()
    assert len(recordings) == 2  # under 50 steps, and from there on


def test_no_graph_is_replayed_after_another_of_its_stream_has_died(recordings):
    def train(model, **params):
        return model.set_params(**params).partial_fit(IMAGES[:9], LABELS[:9])

    kept, other, gone = (train(small(n_steps=10)) for _ in range(3))
    del gone
    gc.collect()
    for model in (kept, other) * 2:
        train(model)
    assert len(recordings) == 5  # each captures again, but only once
    for _ in range(graphs.MAX_GRAPHS + 1):  # nor does making room for another
        train(kept, augment=RandomCropFlip(1))
    train(other)


def test_a_graph_cannot_die_in_the_middle_of_anothers_call(recordings):
    victims = [small(n_steps=10).partial_fit(IMAGES, LABELS)]
    model = small(n_steps=10).partial_fit(IMAGES, LABELS)
    replay = recordings[1].replay
    recordings[1].replay = lambda: (victims.clear(), gc.collect(0), replay())
    model.partial_fit(IMAGES, LABELS)
    assert not victims


def test_a_failed_capture_leaves_the_thread_on_its_stream(cuda):
    own, cuda.fails = cuda.current, True
    with pytest.warns(UserWarning, match="invalidated"):
        small(n_steps=10).partial_fit(IMAGES, LABELS)
    assert cuda.current is own


def test_each_device_captures_on_a_stream_of_its_own(cuda):
    for index in (0, 1):
        recorder, seen = capture.Recorder(device := torch.device("cuda", index)), []
        recorder.warm_up(lambda seen=seen: seen.append(cuda.current))
        (replay,) = recorder.capture([lambda: None], SimpleNamespace(param_groups=[]))
        assert {stream.device for stream in (*seen, replay.__self__.stream)} == {device}


@pytest.mark.parametrize("read", [float, torch.nonzero, lambda x: x[x > 0], lambda x: x.to("meta")])
def test_a_warm_up_refuses_reads_in_its_own_thread_only(read, cuda):
    recorder, one = capture.Recorder(torch.device("cpu")), torch.ones(1)
    with ThreadPoolExecutor(1) as pool:
        recorder.warm_up(lambda: pool.submit(read, one).result())
    with pytest.raises(RuntimeError, match="read back"):
        recorder.warm_up(lambda: read(one))
    read(one)


class Flat(nn.Linear):
    def __init__(self, change=lambda self, x: x):
        super().__init__(192, 3)
        self.change, self.n_calls = change, 0

    def forward(self, x):
        return super().forward(self.change(self, x.flatten(1)))


def counting(module, x):
    module.n_calls += module.training
    return x * (1 + module.n_calls / 1e6)


def hooked():
    module = MLP(n_outputs=3)
    module(torch.zeros(1, 192))
    module.head.register_forward_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    "params",
    [
        {"module": Flat},
        {"module": hooked},
        {"module": MLP, "augment": lambda x: x},
        {"module": MLP, "optimizer": torch.optim.RMSprop, "cuda_graphs": True},
    ],
)
def test_what_is_not_known_to_be_safe_takes_plain_steps(params, recordings):
    CSVRGClassifier(**params, n_steps=20).partial_fit(IMAGES, LABELS)
    assert not recordings


def test_a_users_module_is_captured_on_request(recordings):
    CSVRGClassifier(Flat, n_steps=20, cuda_graphs=True).partial_fit(IMAGES, LABELS)
    assert [one.n_replays for one in recordings] == [1 + 19]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda _, x: x if x.max() > 0 else -x, "read back"),
        (counting, "its own attributes"),
    ],
)
def test_a_step_that_a_graph_would_freeze_falls_back_unharmed(change, reason, recordings):
    module = Flat(change)
    models = [CSVRGClassifier(module, cuda_graphs=on, random_state=0) for on in (True, False)]
    with pytest.warns(UserWarning, match=reason):
        models[0].partial_fit(IMAGES, LABELS)
    models[1].partial_fit(IMAGES, LABELS)
    assert torch.equal(*(state_of(model.partial_fit(IMAGES, LABELS)) for model in models))


def test_pythons_random_numbers_fail_the_comparison(recordings):
    generator = random.Random(0)
    module = Flat(lambda _, x: x.roll(generator.randrange(192), 1))
    with pytest.warns(UserWarning, match="differed from a plain one"):
        CSVRGClassifier(module, cuda_graphs=True, random_state=0).partial_fit(IMAGES, LABELS)
