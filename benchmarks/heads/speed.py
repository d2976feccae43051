"""Time a call of 100 rows beside a refit: with many classes, and on texts with many tags."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline

from benchmarks.networks.continual_data import load
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline

BATCH, N_TAGS = 100, 20


def measure(work: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.process_time()
    work(*args, **kwargs)
    return time.process_time() - start


def time_calls(model: Any, batches: list[tuple[Any, Any]]) -> tuple[float, float]:
    """Add each batch, and then remove each. The first of either warms up, and is left out."""
    added = [
        measure(model.partial_fit, X, y, sample_ids=[number] * BATCH)
        for number, (X, y) in enumerate(batches, 1)
    ]
    removed = [measure(model.partial_unfit, sample_ids=[n + 1]) for n in range(len(batches))]
    return float(np.median(added[1:])), float(np.median(removed[1:]))


def describe(name: str, refit: float, calls: tuple[float, float], difference: float) -> list[str]:
    times = [f"{1000 * one:.1f} ms, {refit / one:.1f}×" for one in calls]
    return [name, f"{1000 * refit:,.0f} ms", *times, f"{difference:.0e}"]


def time_classes(
    n_rows: int, width: int, n_classes: int, are_new: bool, class_weight: str | None = None
) -> list[str]:
    """Gaussian classes. The peer's time is its best of three."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(n_classes + 8, width)) / 4

    def draw(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return centres[y] + rng.normal(size=(len(y), width)), y

    X, y = draw(np.arange(n_rows) % n_classes)
    batches = [
        draw(np.full(BATCH, n_classes + k) if are_new else rng.integers(n_classes, size=BATCH))
        for k in range(8)
    ]
    model = CSVRGClassifier(loss="squared_error", C=1, class_weight=class_weight)
    calls = time_calls(model.fit(X, y, sample_ids=[0] * n_rows), batches)
    peer = RidgeClassifier(class_weight=class_weight)
    refit = min(measure(peer.fit, X, y) for _ in range(3))
    name = f"{width} features, {n_classes:,} classes" + ", one class a call" * are_new
    name += f", {class_weight}" if class_weight else ""
    return describe(name, refit, calls, np.abs(model.coef_ - peer.coef_).max())


def load_tagged(folder: Path | None, n_rows: int) -> tuple[list[str], np.ndarray]:
    """AG News has one topic a text. The other tags say which common words its first half has,
    and the model reads the second half."""
    splits = [load("ag_news", folder, part) for part in ("train", "test")]
    texts, topics = (np.concatenate(parts)[:n_rows] for parts in zip(*splits, strict=True))
    heads, tails = [one[: len(one) // 2] for one in texts], [one[len(one) // 2 :] for one in texts]
    words = CountVectorizer(max_features=N_TAGS - 4, stop_words="english", binary=True)
    return tails, np.hstack([np.eye(4, dtype=int)[topics], words.fit_transform(heads).toarray()])


def time_tags(texts: list[str], Y: np.ndarray, loss: str) -> list[str]:
    """The peer is the quicker of two solvers, and its refit includes the vectoriser's."""
    n_rows = len(texts) - 4 * BATCH
    spans = [slice(start, start + BATCH) for start in range(n_rows, len(texts), BATCH)]
    model = make_incremental_pipeline(TfidfVectorizer(), CSVRGClassifier(loss=loss, C=1))
    model.fit(texts[:n_rows], Y[:n_rows], sample_ids=[0] * n_rows)
    calls = time_calls(model, [(texts[span], Y[span]) for span in spans])
    makers = [partial(RidgeClassifier, solver=name) for name in ("sparse_cg", "lsqr")]
    if loss == "log_loss":
        makers = [partial(LogisticRegression, solver=name) for name in ("lbfgs", "newton-cg")]
    peers = [make_pipeline(TfidfVectorizer(), OneVsRestClassifier(make())) for make in makers]
    refit = min(measure(peer.fit, texts[:n_rows], Y[:n_rows]) for peer in peers)
    unseen = texts[n_rows:]
    difference = (model.predict(unseen) != peers[1].predict(unseen)).mean()
    return describe(f"TF-IDF, {N_TAGS} tags, {loss}", refit, calls, difference)


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("part", choices=["classes", "tags"])
    parser.add_argument("--rows", type=int, default=20_000)
    options = parser.parse_args(argv)
    if options.part == "classes":
        shapes = [(512, 100, False), (512, 100, True), (768, 1000, True)]
        lines, last = [time_classes(options.rows, *shape) for shape in shapes], "coefficient"
        lines.append(time_classes(options.rows, 512, 100, False, "balanced"))
    else:
        texts, Y = load_tagged(options.data, options.rows + 4 * BATCH)
        lines, last = [time_tags(texts, Y, loss) for loss in ("log_loss", "squared_error")], "tags"
    print(table([f"{options.rows:,} rows", "Refit", "Add", "Remove", f"Difference: {last}"], lines))


if __name__ == "__main__":
    main()
