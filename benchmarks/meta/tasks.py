"""Few-shot tasks: Omniglot's characters, features of CIFAR-100, made-up shops and real towns."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from torchvision.datasets import Omniglot

from benchmarks.datasets import CACHE, california, local
from benchmarks.networks.continual_data import Split

WAYS, SHOTS, QUERIES = 5, 5, 15


class Task(NamedTuple):
    support: Split
    query: Split


def load_omniglot(folder: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the background and the other characters, each of shape (n, 20, 28, 28).

    Each quarter turn of a character is a class of its own.
    """
    if path := local(folder, "omniglot.npz"):
        with np.load(path) as arrays:
            images, background = arrays["images"], arrays["background"]
        parts = [images[background], images[~background]]
    else:
        parts = []
        for background in (True, False):
            drawings = Omniglot(CACHE, background, download=True)
            small = [np.asarray(one.resize((28, 28), Image.LANCZOS)) for one, _ in drawings]
            parts.append(255 - np.reshape(small, (-1, 20, 28, 28)))
    seen, unseen = (np.concatenate([np.rot90(one, k, (2, 3)) for k in range(4)]) for one in parts)
    return seen, unseen


def draw_tasks(classes: np.ndarray, count: int, seed: int) -> list[Task]:
    """Draw 5-way 5-shot tasks with 15 queries a class, from rows that are grouped by class."""
    rng, tasks = np.random.default_rng(seed), []
    for _ in range(count):
        chosen = rng.choice(len(classes), WAYS, replace=False)
        rows = np.stack([rng.permutation(classes[one])[: SHOTS + QUERIES] for one in chosen])
        parts = np.split(rows, [SHOTS], axis=1)
        splits = (Split(np.concatenate(x), np.repeat(range(WAYS), x.shape[1])) for x in parts)
        tasks.append(Task(*splits))
    return tasks


def draw_shop(n_days: int, rng: np.random.Generator) -> Split:
    """Make up sales as ``examples/one_task_a_group.py`` does."""
    X = rng.normal(size=(n_days, 3))
    own = rng.normal(0, 0.7) - rng.uniform(0, 1) * X[:, 0]
    return Split(X, np.tanh(2 * X[:, 2]) - 0.5 * abs(X[:, 1]) + own + rng.normal(0, 0.1, n_days))


def load_towns(folder: Path | None, rng: np.random.Generator) -> list[Split]:
    """Group California's census blocks by squares of a tenth of a degree, which are then hidden.

    The features keep their raw units, and the target is the log of the house value.
    """
    X, y, *_ = california(folder)
    place = [0, 1] if local(folder, "california_housing.csv.gz") else [6, 7]
    squares = np.unique(np.floor(10 * X[:, place]), axis=0, return_inverse=True)[1]
    table = Split(np.delete(X, place, axis=1), np.log(y))
    groups = [np.flatnonzero(squares == one) for one in rng.permutation(squares.max() + 1)]
    return [table.select(rng.permutation(rows)[:100]) for rows in groups if len(rows) >= 16]
