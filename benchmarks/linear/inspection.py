"""Inspection against real refits, cleanlab and cross-validation."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax
from scipy.stats import spearmanr
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import RepeatedKFold, cross_val_predict, train_test_split
from sklearn.preprocessing import StandardScaler

from benchmarks import datasets
from benchmarks.datasets import Dataset
from benchmarks.linear.oracle import Oracle
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn.inspection import alpha_path, leave_one_out, row_influence


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return result, min(times)


def scaled(X: np.ndarray) -> np.ndarray:
    return StandardScaler().fit_transform(X)


def first(data: Dataset, count: int, **params: Any) -> Dataset:
    return data._replace(X=data.X[:count], y=data.y[:count], params=params)


def _sets(folder: Path | None) -> dict[str, Callable[[], Dataset]]:
    def houses(**params: Any) -> Dataset:
        X, y, *_ = datasets.california(folder)
        return Dataset(scaled(X)[::8], y[::8] / 1e5, False, params=params)

    (cancer, is_benign), (pixels, digit) = (
        load_breast_cancer(return_X_y=True),
        load_digits(return_X_y=True),
    )
    return {
        "a9a": lambda: datasets.a9a(folder),
        "a9a, 5,000 rows, L1": lambda: first(datasets.a9a(folder), 5000, l1_ratio=1.0)._replace(
            alpha=1e-3
        ),
        "spambase, unscaled": lambda: datasets.spambase(folder),
        "Breast cancer": lambda: Dataset(scaled(cancer), is_benign, alpha=1e-3),
        "digits, five classes": lambda: Dataset(
            pixels[digit > 4] / 16, digit[digit > 4], alpha=1e-3
        ),
        "Insurance, Poisson": lambda: datasets.insurance(5000),
        "California, Gamma": lambda: houses(loss="gamma"),
        "California, Huber": lambda: houses(loss="huber", huber_delta=0.5),
        "AG News, hashed": lambda: datasets.ag_news(folder),
    }


def _against_refits(data: Dataset, count: int, size: int) -> list[str]:
    """Leave out ``count`` ids of ``size`` rows: half of the highest leverage, and half random."""
    rng = np.random.default_rng(0)
    rows, test = train_test_split(np.arange(len(data.y)), test_size=0.2, random_state=0)
    kind, ids = CSVRGClassifier if data.classify else CSVRGRegressor, np.arange(len(rows)) // size
    model = kind(alpha=data.alpha, tol=1e-11, **data.params)
    model.fit(data.X[rows], data.y[rows], data.weight_of(rows), sample_ids=ids)
    result, seconds = timed(lambda: leave_one_out(model, by=size > 1))
    order = np.argsort(-np.bincount(ids, result.leverages))
    chosen = np.r_[order[: count // 2], rng.choice(order[count // 2 :], count // 2, replace=False)]

    # A column that no row has changes no optimum, and most hashed ones are such.
    X = data.X[:, np.flatnonzero(abs(data.X).sum(axis=0))]

    def oracle(some: np.ndarray, near: Any) -> Oracle:
        options = {"alpha": data.alpha, "weight": data.weight_of(some), **data.params}
        return Oracle(X[some], data.y[some], classify=data.classify, near=near, **options)

    def predicted(fit: Any, some: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = X[some] @ np.atleast_2d(fit.coef_).T + fit.intercept_
        losses = whole.losses(scores, data.y[some])
        if not data.classify:
            return (scores if whole.power is None else np.exp(scores))[:, 0], losses
        return softmax(
            np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores, 1
        ), losses

    whole, error, change, losses, influence = oracle(rows, None), 0.0, 0.0, [], []
    for one in chosen:
        refit, own = oracle(rows[ids != one], whole.model).model, rows[ids == one]
        wanted, loss = predicted(refit, own)
        error += np.abs(result.predictions[ids == one] - wanted).sum()
        change += np.abs(predicted(whole.model, own)[0] - wanted).sum()
        losses.append(loss)
        influence.append(predicted(refit, test)[1].mean())
    is_chosen = np.isin(ids, chosen)
    ratio = result.losses[is_chosen].mean() / np.concatenate(losses).mean()
    cells = [f"{seconds:.2f}", f"{ratio - 1:+.1%}", f"{1 - error / change:.1%}"]
    if size > 1:
        return cells[1:]
    changes = row_influence(model, data.X[test], data.y[test]).changes[chosen]
    return [*cells, f"{np.mean(~result.reliable):.1%}", f"{spearmanr(changes, influence)[0]:.3f}"]


def accuracy(folder: Path | None) -> str:
    lines = []
    sets = _sets(folder)
    sets = {"a9a, 10,000 rows": partial(first, sets.pop("a9a")(), 10_000), **sets}
    for name, load in sets.items():
        data, count = load(), 40 if "AG News" in name else 200
        lines.append(
            [name, *_against_refits(data, count, 1), *_against_refits(data, count // 5, 5)]
        )
        print(*lines[-1], sep=" | ", flush=True)
    header = ["Data", "Seconds", "Mean loss", "Change recovered", "Not reliable", "Influence"]
    return table([*header, "By id: mean loss", "By id: recovered"], lines)


def flips(folder: Path | None) -> str:
    """Means over three seeds."""
    from cleanlab.rank import get_label_quality_scores

    def by_cleanlab(X: np.ndarray, y: np.ndarray, alpha: float) -> np.ndarray:
        peer = LogisticRegression(C=1 / alpha / (0.8 * len(y)), max_iter=1000)
        return -get_label_quality_scores(y, cross_val_predict(peer, X, y, method="predict_proba"))

    def by_us(X: np.ndarray, y: np.ndarray, alpha: float) -> np.ndarray:
        return leave_one_out(CSVRGClassifier(alpha=alpha).fit(X, y)).losses

    (pixels, digit), spam, lines = load_digits(return_X_y=True), datasets.spambase(folder), []
    for name, X, y in (
        ("digits", pixels / 16, digit),
        ("spambase", scaled(np.log1p(spam.X)), spam.y),
    ):
        for method, rank in (
            ("`fit` and `leave_one_out`", by_us),
            ("cleanlab, five folds", by_cleanlab),
        ):
            figures = []
            for seed in range(3):
                train, test, clean, truth = train_test_split(X, y, random_state=seed)
                rng, count, noisy = np.random.default_rng(seed), len(clean) // 20, clean.copy()
                flipped = rng.choice(len(clean), count, replace=False)
                noisy[flipped] = (clean[flipped] + rng.integers(1, y.max() + 1, count)) % (
                    y.max() + 1
                )
                scores, seconds = timed(partial(rank, train, noisy, 1e-3), 2)
                top = np.argsort(-scores)[:count]
                model = CSVRGClassifier(alpha=1e-3).fit(train, noisy, sample_ids=range(len(noisy)))
                before = model.score(test, truth)
                after = model.partial_unfit(sample_ids=top).score(test, truth)
                figures.append([np.isin(top, flipped).mean(), before, after, seconds])
            *shares, seconds = np.mean(figures, axis=0)
            lines.append([name, method, *(f"{share:.1%}" for share in shares), f"{seconds:.2f}"])
    header = ["Data", "Method", "Flips in the top 5%", "Accuracy before", "After", "Seconds"]
    return table(header, lines)


def _against_search(data: Dataset, rows: np.ndarray, tested: np.ndarray) -> list[float]:
    """The test loss at each one's pick, and each one's seconds."""
    rows = np.random.default_rng(0).permutation(rows)
    X, test, y, truth = data.X[rows], data.X[tested], data.y[rows], data.y[tested]
    model, alphas = (CSVRGClassifier if data.classify else CSVRGRegressor)(), np.logspace(0, -6, 20)
    found, seconds = timed(partial(alpha_path, model.fit(X, y), alphas))
    model.set_params(alpha=found.best_alpha, tol=1e-9).fit(X, y)
    peer = RidgeCV(alphas * len(y))
    if data.classify:
        options = {"scoring": "neg_log_loss", "l1_ratios": (0,), "use_legacy_attributes": False}
        solver = "newton-cholesky" if len(set(y)) == 2 else "lbfgs"
        peer = LogisticRegressionCV(Cs=1 / alphas / len(y), cv=10, solver=solver, **options)
    peer_seconds = timed(partial(peer.fit, X, y))[1]

    def loss(fit: Any) -> float:
        if data.classify:
            return log_loss(truth, fit.predict_proba(test))
        return mean_squared_error(truth, fit.predict(test))

    return [loss(model), loss(peer), seconds, peer_seconds]


def path(folder: Path | None) -> str:
    """Every row is tested equally often, since a few hard rows have much of the loss."""
    loaders, lines = _sets(folder), []
    sets = {name: loaders[name]() for name in ("a9a", "Breast cancer", "digits, five classes")}
    sets["California, ridge"] = loaders["California, Gamma"]()._replace(params={})
    for name, data in sets.items():
        folds = RepeatedKFold(n_splits=5, n_repeats=1 if name == "a9a" else 3, random_state=0)
        runs = [_against_search(data, *split) for split in folds.split(data.y)]
        ours, theirs, seconds, peer_seconds = np.mean(runs, axis=0)
        figures = f"{ours / theirs - 1:+.2%}", f"{seconds:.2f}", f"{peer_seconds / seconds:.1f}"
        lines.append([name, *figures])
    return table(["Data", "Test loss, over the search's", "Seconds", "Speed-up"], lines)


def cost(folder: Path | None) -> str:
    X, y, *_ = datasets.a9a(folder)
    model, fit = timed(lambda: CSVRGClassifier().fit(X, y), 9)
    seconds = timed(lambda: leave_one_out(model), 9)[1]
    cells = ["a9a", f"{1e3 * fit:.0f}", f"{1e3 * seconds:.0f}", f"{seconds / fit:.2f}"]
    return table(["Data", "`fit`, ms", "`leave_one_out`, ms", "Ratio"], [cells])


def main(argv: list[str] | None = None) -> None:
    parts = {part.__name__: part for part in (cost, path, flips, accuracy)}
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)}")
    options = parser.parse_args(argv)
    warnings.filterwarnings("ignore", module="sklearn")
    for name in options.parts:
        print(parts[name](options.data), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
