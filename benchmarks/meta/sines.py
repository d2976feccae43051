"""Online meta-learning on sine waves: adaptation, local regret, and the choice of eta and b1."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGRegressor, OnlineMetaRegressor
from cfsm_sklearn.modules import MLP

NETWORK = {"module": MLP, "module__hidden": (40, 40), "random_state": 0}
#: Finn, Abbeel and Levine's step for these waves is 0.01, on a loss that is twice ours.
INNER_LR = 0.02
WINDOWS, ETAS, B1S = (1, 4, 16), (0.01, 0.1, 1, 10), (0.1, 1, 10, 100)
#: With so large a b1, AdaGrad-Norm is plain online gradient descent with a step of eta / b1.
HUGE = 1e30

Rows = tuple[np.ndarray, np.ndarray]


def waves(count: int, seed: int) -> list[tuple[Rows, Rows]]:
    """Ten support and ten query points of each."""
    rng, tasks = np.random.default_rng(seed), []
    for _ in range(count):
        x = rng.uniform(-5, 5, (2, 10, 1)).astype(np.float32)
        y = rng.uniform(0.1, 5) * np.sin(x[..., 0] + rng.uniform(0, np.pi))
        tasks.append(tuple(zip(x, y, strict=True)))
    return tasks


def trained(n_rounds: int, **params: Any) -> OnlineMetaRegressor:
    meta = OnlineMetaRegressor(**NETWORK, adaptation="gradient", inner_lr=INNER_LR, **params)
    for support, query in waves(n_rounds, 0):
        meta.partial_fit(*support, query=query)
    return meta


def error(learn: Any, count: int = 100) -> float:
    """The mean squared error on new waves, of the model that ``learn`` makes from ten points."""
    errors = [(learn(*support).predict(x) - y) ** 2 for support, (x, y) in waves(count, 1)]
    return float(np.mean(errors))


def adaptation(n_rounds: int) -> str:
    meta, scratch = trained(n_rounds), CSVRGRegressor(**NETWORK, max_epochs=100)
    pooled = [part for task in waves(n_rounds, 0) for part in task]
    everything = CSVRGRegressor(**NETWORK, max_epochs=1)
    everything.fit(*map(np.concatenate, zip(*pooled, strict=True)))
    errors = {
        "meta-learner, 1 step": error(meta.adapt),
        "meta-learner, 10 steps": error(meta.set_params(inner_steps=10).adapt),
        "train from scratch, 100 Adam steps": error(scratch.fit),
        "one model for all past waves": error(lambda *_: everything),
    }
    return table(
        ["Ten points of a new wave", "Squared error"], ([k, f"{v:.2f}"] for k, v in errors.items())
    )


def regret(n_rounds: int, out: Path) -> str:
    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    lines = []
    for window in WINDOWS:
        total = np.array([one["local_regret"] for one in trained(n_rounds, window=window).history_])
        axes.loglog(range(1, n_rounds + 1), total, label=f"window={window}")
        slope = np.log2(total[-1] / total[n_rounds // 2 - 1])
        lines.append([str(window), f"{total[-1]:,.0f}", f"{slope:.2f}"])
    axes.set(xlabel="round", ylabel="local regret", title="Sine waves")
    axes.legend()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "regret.png", dpi=90)
    plt.close(figure)
    return table(["`window`", f"Local regret at round {n_rounds:,}", "Slope, second half"], lines)


def grid(n_rounds: int) -> str:
    def cell(eta: float, b1: float) -> str:
        try:
            return f"{error(trained(n_rounds, eta=eta, b1=b1).adapt):.3g}"
        except ValueError as failure:
            if "diverged" not in str(failure):
                raise
            return "diverged"

    lines = [[f"AdaGrad-Norm, `b1={b1:g}`", *(cell(eta, b1) for eta in ETAS)] for b1 in B1S]
    for factor in (0.01, 1):
        steps = (cell(eta * factor * HUGE, HUGE) for eta in ETAS)
        lines.append([f"Gradient descent, step `{factor:g} * eta`", *steps])
    return table(["Squared error", *(f"`eta={eta:g}`" for eta in ETAS)], lines)


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=1000, help="adaptation gets ten times these")
    options = parser.parse_args(argv)
    n_rounds = options.rounds
    print(adaptation(10 * n_rounds), regret(n_rounds, options.out), grid(n_rounds), sep="\n\n")


if __name__ == "__main__":
    main()
