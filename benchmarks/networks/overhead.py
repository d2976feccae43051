"""Time a network's calls beside a bare torch loop that computes the same gradients."""

from __future__ import annotations

import copy
import time
from typing import Any

import numpy as np
import torch

from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import MLP, Conv4, PreActResNet18

N_ROWS, BATCH_SIZE = 1000, 32
MODELS: dict[str, tuple[dict[str, Any], int]] = {
    "MLP": ({"module": MLP}, 94),
    "Conv4, width 16": ({"module": Conv4, "module__width": 16}, 94),
    "PreActResNet18, width 16": ({"module": PreActResNet18, "module__width": 16}, 10),
}


def bare_loop(
    module: torch.nn.Module, images: torch.Tensor, y: torch.Tensor, n_steps: int
) -> float:
    optimizer = torch.optim.Adam(module.parameters(), weight_decay=1e-4, eps=1e-4)
    start = time.perf_counter()
    for _ in range(n_steps):
        rows = torch.randint(len(y), (BATCH_SIZE,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(images[rows] / 255), y[rows]).backward()
        optimizer.step()
    return time.perf_counter() - start


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="each side's median counts")
    repeats, rng = parser.parse_args(argv).repeats, np.random.default_rng(0)
    images, y = rng.integers(256, size=(N_ROWS, 3, 32, 32), dtype=np.uint8), np.arange(N_ROWS) % 10
    lines = []
    for name, (params, n_steps) in MODELS.items():
        model = CSVRGClassifier(**params, n_steps=n_steps, device="cpu").partial_fit(images, y)
        times = []
        for _ in range(repeats):
            module = copy.deepcopy(model.module_).train()
            bare = bare_loop(module, torch.tensor(images), torch.tensor(y), n_steps)
            start = time.perf_counter()
            model.partial_fit(images[:100], y[:100])
            times.append((time.perf_counter() - start, bare))
        ours, bare = np.median(times, axis=0)
        lines.append([name, str(n_steps), f"{ours:.2f}", f"{bare:.2f}", f"{ours / bare - 1:+.0%}"])
    print(table(["Module", "Steps a call", "Seconds a call", "Bare loop", "Added"], lines))


if __name__ == "__main__":
    main()
