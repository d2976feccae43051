"""Time a network's calls beside a bare torch loop with a fused optimizer, on the same module.

On CUDA the bare loop is also timed as a graph, and the estimator with and without its own.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import MLP, Conv4, PreActResNet18

BATCH_SIZE, N_STEPS, N_ADDED = 32, 94, 100
SMALL = {
    "MLP": {"module": MLP},
    "Conv4, width 16": {"module": Conv4, "module__width": 16},
    "PreActResNet18, width 8": {"module": PreActResNet18, "module__width": 8},
}
FULL = {kind.__name__: {"module": kind} for kind in (MLP, Conv4, PreActResNet18)}


def bare_step(module: Any, images: np.ndarray, y: np.ndarray, graph: bool) -> Callable[[], None]:
    module = copy.deepcopy(module).train()
    device = module.head.weight.device
    x, target = torch.tensor(images, device=device), torch.tensor(y, device=device)
    options = {"weight_decay": 1e-4, "eps": 1e-4, "fused": True, "capturable": graph}
    optimizer = torch.optim.Adam(module.parameters(), **options)
    halves = device.type == "cuda" and module._mixed_precision

    def step() -> None:
        rows = torch.randint(len(y), (BATCH_SIZE,), device=device)
        optimizer.zero_grad()
        if halves:
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                scores = module(x[rows] / 255).float()
        else:
            scores = module(x[rows] / 255)
        torch.nn.functional.cross_entropy(scores, target[rows]).backward()
        optimizer.step()

    if not graph:
        return step
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        step()
    return lambda _alive=step: captured.replay()


def timings(params: dict[str, Any], n_rows: int, device: str, repeats: int) -> dict[str, float]:
    """Milliseconds, each the median of ``repeats``. The sides take turns."""
    images = np.random.default_rng(0).integers(256, size=(n_rows, 3, 32, 32), dtype=np.uint8)
    y, on_cuda = np.arange(n_rows) % 10, device == "cuda"

    def trained(count: int, **more: Any) -> Any:
        model = CSVRGClassifier(**params, n_steps=10, device=device, random_state=0, **more)
        return model.partial_fit(images[:count], y[:count])

    def calls(count: int, n_steps: int, **more: Any) -> Callable[[], object]:
        model = trained(count, **more).set_params(n_steps=n_steps)
        return lambda: model.partial_fit(images[:N_ADDED], y[:N_ADDED])

    def loop(graph: bool) -> Callable[[], object]:
        step = bare_step(trained(1000).module_, images, y, graph)
        return lambda: [step() for _ in range(N_STEPS)]

    sides = {"bare": loop(False), "call": calls(n_rows, N_STEPS)}
    sides |= {"one, few": calls(1000, 1), "one": calls(n_rows, 1)}
    if on_cuda:
        sides |= {"bare graph": loop(True), "plain": calls(n_rows, N_STEPS, cuda_graphs=False)}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats + 1):
        for name, work in sides.items():
            for _ in range(5 if name.startswith("one") else 1):
                start = time.perf_counter()
                work()
                if on_cuda:
                    torch.cuda.synchronize()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: float(np.median(own[1:])) for name, own in times.items()}


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options, lines = parser.parse_args(argv), []
    on_cuda = options.device == "cuda"
    for name, params in (FULL if on_cuda else SMALL).items():
        ms = timings(params, options.rows, options.device, options.repeats)
        bare = ms["bare"] / N_STEPS
        cells = [bare, ms["call"] / N_STEPS, ms["call"] / ms["bare"]]
        cells += [ms["one, few"], ms["one"], 3 * bare + 2]
        if on_cuda:
            cells += [
                ms["plain"] / N_STEPS,
                ms["bare graph"] / N_STEPS,
                ms["call"] / ms["bare graph"],
            ]
        lines.append([name, *(f"{cell:.2f}" for cell in cells)])
    header = ["Milliseconds", "Bare step", f"A step, in a call of {N_STEPS}", "Ratio"]
    header += ["A call of one step, 1,000 held", f"{options.rows:,} held", "3 bare steps + 2"]
    header += ["A step, cuda_graphs=False", "Bare graph", "Ratio to it"] * on_cuda
    print(table(header, lines))


if __name__ == "__main__":
    main()
