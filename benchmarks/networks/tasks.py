"""Small tasks that two cores can train many times over: some rows, and a module for them.

The defaults of ``solver="auto"`` and of the scrub were chosen on ``TUNING``. The docs report on
``REPORTED``, which shares no data set with it.
"""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks import datasets
from benchmarks.networks.continual_data import Split, load
from benchmarks.reporting import remembered
from cfsm_sklearn.modules import MLP, Conv4

ROOT = Path(__file__).parents[2]
N_TEST, N_WORDS, N_TOKENS = 3000, 4096, 32
#: The superclass of each of CIFAR-100's classes.
SUPERCLASS = np.array([
    4, 1, 14, 8, 0, 6, 7, 7, 18, 3, 3, 14, 9, 18, 7, 11, 3, 9, 7, 11, 6, 11, 5, 10, 7, 6, 13, 15, 3,
    15, 0, 11, 1, 10, 12, 14, 16, 9, 11, 5, 5, 19, 8, 8, 15, 13, 14, 17, 18, 10, 16, 4, 17, 4, 2, 0,
    17, 4, 18, 17, 10, 3, 2, 12, 12, 16, 12, 1, 9, 19, 2, 10, 0, 1, 16, 12, 9, 13, 15, 13, 16, 19,
    2, 4, 6, 19, 5, 5, 8, 19, 18, 1, 2, 15, 6, 0, 17, 8, 14, 13,
])  # fmt: skip


def cnn(
    channels: int, side: int, batch_norm: bool, n_classes: int = 10, width: int = 8
) -> nn.Module:
    """Three blocks, each twice as wide as the last. The library knows nothing about it."""
    layers: list[nn.Module] = []
    for out in (width, 2 * width, 4 * width):
        layers.append(nn.Conv2d(channels, out, 3, padding=1, bias=not batch_norm))
        layers += [nn.BatchNorm2d(out)] * batch_norm + [nn.MaxPool2d(2), nn.ReLU()]
        channels, side = out, side // 2
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * side**2, n_classes))
    return module.to(memory_format=torch.channels_last)


def mlp(n_features: int, n_classes: int) -> nn.Module:
    hidden = [nn.Linear(n_features, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, n_classes))


class BagOfWords(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(N_WORDS, 32, padding_idx=0)
        self.out = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.out(self.words(tokens))


def _images(name: str, folder: Path | None) -> Split:
    """At half size."""
    parts = [load(name, folder, part).select(slice(10_000)) for part in ("train", "test")]
    X, y = map(np.concatenate, zip(*parts, strict=True))
    if name == "cifar100":
        y = SUPERCLASS[y]
    halved = nn.functional.avg_pool2d(torch.tensor(X, dtype=torch.float32), 2)
    return Split(halved.round().byte().numpy(), y)


def _table(name: str, folder: Path | None) -> Split:
    X, y, classify, *_ = getattr(datasets, name)(folder)
    if name == "a9a":
        X = X.toarray()
    else:
        X = np.sign(X) * np.log1p(np.abs(X))
        X = (X - X.mean(axis=0)) / X.std(axis=0)
    labels = 1 * (y > 0) if classify else np.digitize(y, np.quantile(y, [0.25, 0.5, 0.75]))
    return Split(X.astype(np.float32), labels)


def _words(name: str, folder: Path | None) -> Split:
    texts, y = load(name, folder, "test")
    tokens = np.zeros((len(y), N_TOKENS), np.int64)
    for row, text in zip(tokens, texts, strict=True):
        words = text.lower().split()[:N_TOKENS]
        row[: len(words)] = [1 + zlib.crc32(word.encode()) % (N_WORDS - 1) for word in words]
    return Split(tokens, y)


@cache
def _rows(read: Callable[[str, Path | None], Split], name: str, folder: Path | None) -> Split:
    return read(name, folder)


class Task(NamedTuple):
    read: Callable[[str, Path | None], Split]
    data: str
    #: The estimator's parameters.
    params: dict[str, Any]
    n_rows: int = 2000

    def split(self, folder: Path | None, seed: int, n_rows: int = 0) -> tuple[Split, Split]:
        """Training and test rows. Each seed draws its own."""
        rows, n_rows = _rows(self.read, self.data, folder), n_rows or self.n_rows
        order = np.random.default_rng(seed).permutation(len(rows.y))
        return rows.select(order[:n_rows]), rows.select(order[n_rows:][:N_TEST])


CONV4 = {"module": Conv4, "module__width": 16}
TUNING = {
    "cifar100-conv4": Task(_images, "cifar100", CONV4),
    "cifar100-cnn-bn": Task(_images, "cifar100", {"module": partial(cnn, 3, 16, True, 20)}),
    "cifar100-cnn": Task(_images, "cifar100", {"module": partial(cnn, 3, 16, False, 20)}),
    "mnist-cnn": Task(_images, "mnist", {"module": partial(cnn, 1, 14, False)}),
    "california-mlp": Task(_table, "california", {"module": partial(mlp, 8, 4)}),
    "cpusmall-mlp": Task(_table, "cpusmall", {"module": MLP}),
}
REPORTED = {
    "fashion-conv4": Task(_images, "fashion", CONV4),
    "cifar10-conv4": Task(_images, "cifar10", CONV4),
    "cifar10-cnn-bn": Task(_images, "cifar10", {"module": partial(cnn, 3, 16, True)}),
    "fashion-cnn": Task(_images, "fashion", {"module": partial(cnn, 1, 14, False)}),
    "adult-mlp": Task(_table, "a9a", {"module": partial(mlp, 123, 2)}),
    "spambase-mlp": Task(_table, "spambase", {"module": MLP}),
    "news-words": Task(_words, "ag_news", {"module": BagOfWords}),
}
TASKS = TUNING | REPORTED


def saved(out: Path, source: Path | None, work: Callable[..., Any], *arguments: Any) -> Any:
    """What ``work`` gives, under the version of the package in the folder ``source`` if not None.

    It is saved under ``out``, by the arguments that are strings or numbers.
    """
    module = Path(sys.modules[work.__module__].__file__).relative_to(ROOT).with_suffix("")
    words = [str(one) for one in arguments if isinstance(one, str | int | float)]
    path = (
        out
        / module.name
        / f"{'_'.join([work.__name__, *words, *['released'] * bool(source)])}.json"
    )
    if source is None:
        return remembered(path, work, *arguments)
    program = (
        f"import json, pickle, sys; from {'.'.join(module.parts)} import {work.__name__} as work; "
        "print(json.dumps(work(*pickle.load(sys.stdin.buffer))))"
    )
    options = {"env": os.environ | {"PYTHONPATH": f"{source.resolve()}{os.pathsep}{ROOT}"}}
    command = [sys.executable, "-P", "-c", program]
    call = partial(subprocess.check_output, command, input=pickle.dumps(arguments), **options)
    return remembered(path, lambda: json.loads(call()))
