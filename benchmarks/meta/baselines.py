"""The meta-learner's defaults against the simple baselines, on the same tasks and body.

Each baseline gets the best of its settings, as judged on the test tasks themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler

from benchmarks.meta.tasks import (
    SHOTS,
    WAYS,
    Task,
    draw_shop,
    draw_tasks,
    load_omniglot,
    load_towns,
)
from benchmarks.networks.continual_data import Split
from benchmarks.reporting import arguments, table
from cfsm_sklearn import OnlineMetaClassifier, OnlineMetaRegressor
from cfsm_sklearn.modules import Conv4

N_TEST_TASKS, N_KNOWN_ROWS = 300, 6
ADAM_RATES, RIDGE_ALPHAS, CS = (3e-3, 1e-2), (0.1, 0.3, 1, 3, 10, 100), (0.01, 1)
#: By method, the score under each of its settings.
Scores = dict[str, list[float]]


def score_learner(train: list[Task], test: list[Task], **params: object) -> list[float]:
    meta = OnlineMetaClassifier(**params)
    for support, query in train:
        meta.partial_fit(*support, query=query)
    return [100 * np.mean([meta.adapt(*support).score(*query) for support, query in test])]


def score_prototypes(train: list[Task], test: list[Task], width: int, lr: float) -> float:
    """Train a prototypical network (Snell, Swersky and Zemel, 2017) with Adam."""
    device, module = "cuda" if torch.cuda.is_available() else "cpu", Conv4(width, WAYS)
    module(torch.tensor(train[0].support.X))
    module.to(device).head = torch.nn.Identity()
    optimizer = torch.optim.Adam(module.parameters(), lr)

    def compute_scores(task: Task) -> torch.Tensor:
        images = torch.tensor(np.concatenate([task.support.X, task.query.X]), device=device)
        support, query = module.body(images[:, None] / 255).tensor_split([WAYS * SHOTS])
        return -(query[:, None] - support.view(WAYS, SHOTS, -1).mean(dim=1)).square().sum(dim=2)

    for task in train:
        optimizer.zero_grad()
        y = torch.tensor(task.query.y, device=device)
        torch.nn.functional.cross_entropy(compute_scores(task), y).backward()
        optimizer.step()
    module.eval()
    with torch.no_grad():
        right = [compute_scores(one).argmax(dim=1).cpu().numpy() == one.query.y for one in test]
    return 100 * np.mean(right)


def run_omniglot(
    n_tasks: int, width: int, rates: Sequence[float], data: Path | None, seed: int
) -> Scores:
    """Train on the background alphabets, and test on the others."""
    seen, unseen = load_omniglot(data)
    train, test = draw_tasks(seen, n_tasks, seed), draw_tasks(unseen, N_TEST_TASKS, 100 + seed)
    params = {"module": Conv4, "module__width": width, "random_state": seed}
    torch.manual_seed(seed)
    return {
        "default": score_learner(train, test, **params),
        "prototypical network": [score_prototypes(train, test, width, lr) for lr in rates],
    }


def run_features(data: Path | None, seed: int) -> Scores:
    """Train on 600 tasks from 64 classes, and test on the other 36."""
    from benchmarks.meta.features import load_features

    rng = np.random.default_rng(seed)
    seen, unseen = np.split(rng.permutation(load_features(data)), [64])
    train, test = draw_tasks(seen, 600, seed), draw_tasks(unseen, N_TEST_TASKS, 100 + seed)
    logistic = [[LogisticRegression(C=C).fit(*a).score(*b) for a, b in test] for C in CS]
    return {
        "default": score_learner(train, test, random_state=seed),
        "`LogisticRegression` on each task": list(100 * np.mean(logistic, axis=1)),
    }


def score_groups(train: list[Split], test: list[Split], seed: int) -> Scores:
    """Return the squared error on new groups, of which six rows are known."""
    X, y = map(np.concatenate, zip(*train, strict=True))
    ids = np.repeat(range(len(train)), [len(one.y) for one in train])
    scale, known, later = (
        StandardScaler().fit(X).transform,
        slice(N_KNOWN_ROWS),
        slice(N_KNOWN_ROWS, None),
    )
    centre = y.mean()

    def measure(predict: Callable[[Split, np.ndarray], np.ndarray]) -> float:
        errors = [predict(one.select(known), one.X[later]) - one.y[later] for one in test]
        return float(np.mean([np.mean(one**2) for one in errors]))

    def correct(pooled: MLPRegressor) -> list[float]:
        pooled.fit(scale(X), y - centre)
        errors = []
        for one in test:
            x = scale(one.X)
            left = one.y - centre - pooled.predict(x)
            ridge = Ridge(np.array(RIDGE_ALPHAS))  # one copy of the target for each alpha
            ridge.fit(x[known], np.tile(left[known, None], len(RIDGE_ALPHAS)))
            errors.append(np.mean((ridge.predict(x[later]) - left[later, None]) ** 2, axis=0))
        return list(np.mean(errors, axis=0))

    meta = OnlineMetaRegressor(random_state=seed).fit(X, y, ids)
    return {
        "default": [measure(lambda rows, x: meta.adapt(*rows).predict(x))],
        "pooled MLP and ridge on its residuals": correct(
            MLPRegressor(learning_rate_init=3e-3, random_state=seed)
        ),
        "pooled boosted trees and ridge on their residuals": correct(
            HistGradientBoostingRegressor(random_state=seed)
        ),
    }


def run_shops(n_shops: int, data: Path | None, seed: int) -> Scores:
    rng = np.random.default_rng(seed)
    train = [draw_shop(30, rng) for _ in range(n_shops)]
    return score_groups(train, [draw_shop(100, rng) for _ in range(N_TEST_TASKS)], seed)


def run_towns(data: Path | None, seed: int) -> Scores:
    towns = load_towns(data, np.random.default_rng(seed))
    n_new = len(towns) // 3
    return score_groups(towns[n_new:], towns[:n_new], seed)


#: Each experiment, and what picks the best of a method's scores.
EXPERIMENTS = {
    "omniglot-300": (partial(run_omniglot, 300, 16, ADAM_RATES), max),
    "omniglot-1200": (partial(run_omniglot, 1200, 64, ()), max),
    "cifar100-features": (run_features, max),
    "shops-50": (partial(run_shops, 50), min),
    "shops-500": (partial(run_shops, 500), min),
    "california": (run_towns, min),
}


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("experiments", nargs="*", help=f"of {', '.join(EXPERIMENTS)}; or all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args(argv)
    if unknown := set(options.experiments) - set(EXPERIMENTS):
        parser.error(f"There is no experiment {min(unknown)!r}.")
    for name in options.experiments or EXPERIMENTS:
        run, pick = EXPERIMENTS[name]
        work = (delayed(run)(options.data, seed) for seed in range(options.seeds))
        runs, lines = Parallel(options.jobs)(work), []
        for method in filter(runs[0].get, runs[0]):
            scores = pick(np.transpose([one[method] for one in runs]), key=np.mean)
            lines.append([method, f"{scores.mean():.4g}", ", ".join(f"{s:.4g}" for s in scores)])
        measure = "Accuracy" if pick is max else "Squared error"
        print(table([name, measure, "By seed"], lines), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
