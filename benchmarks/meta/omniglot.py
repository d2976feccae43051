"""Online meta-learning on Omniglot: 5-way 5-shot tasks with 15 queries, and rotations.

"paper" is the paper's stream beside its two baselines. "transfer" trains with default settings on
the background alphabets, and adapts to tasks from the others.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image
from torchvision.datasets import Omniglot

from benchmarks.datasets import CACHE, local
from benchmarks.networks.continual_data import Split
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier, OnlineMetaClassifier
from cfsm_sklearn.modules import Conv4

WAYS, SHOTS, QUERIES = 5, 5, 15
#: The baselines' Adam has its defaults, as in the paper.
ADAM = {"optimizer": torch.optim.Adam, "lr": 1e-3, "lr_schedule": "constant", "alpha": 0}


class Task(NamedTuple):
    support: Split
    query: Split


def load(folder: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """The background and the other characters, each of shape (n, 20, 28, 28)."""
    if path := local(folder, "omniglot.npz"):
        with np.load(path) as arrays:
            images, background = arrays["images"], arrays["background"]
        return images[background], images[~background]
    parts = (Omniglot(CACHE, background, download=True) for background in (True, False))
    small = ([np.asarray(one.resize((28, 28), Image.LANCZOS)) for one, _ in part] for part in parts)
    return tuple(255 - np.reshape(part, (-1, 20, 28, 28)) for part in small)


def draw(characters: np.ndarray, rng: np.random.Generator) -> Task:
    """Each quarter turn of a character is a class of its own."""
    chosen = [divmod(one, 4) for one in rng.choice(4 * len(characters), WAYS, replace=False)]
    images = np.stack([np.rot90(rng.permutation(characters[c]), k, (1, 2)) for c, k in chosen])
    parts = np.split(images[:, : SHOTS + QUERIES], [SHOTS], axis=1)
    return Task(*(Split(np.concatenate(x), np.repeat(range(WAYS), x.shape[1])) for x in parts))


def baseline(rows: list[Split], query: Split, width: int, epochs: int) -> float:
    model = CSVRGClassifier(Conv4, module__width=width, max_epochs=epochs, random_state=0, **ADAM)
    return model.fit(*map(np.concatenate, zip(*rows, strict=True))).score(*query)


def paper(characters: np.ndarray, n_rounds: int, width: int, out: Path) -> str:
    rng = np.random.default_rng(0)
    tasks = [draw(characters, rng) for _ in range(n_rounds)]
    meta = OnlineMetaClassifier(Conv4, module__width=width, query_statistics=True, random_state=0)
    for support, query in tasks:
        meta.partial_fit(*support, query=query)
    scores = {"online meta-learning": {h["round"]: h["query_score"] for h in meta.history_}}

    def rounds(*shares: float) -> list[int]:
        return sorted({max(round(share * n_rounds), 1) for share in shares})

    scores["train from scratch"] = {
        t: baseline([tasks[t - 1].support], tasks[t - 1].query, width, 50)
        for t in rounds(*np.linspace(1 / 60, 1, 60))
    }
    scores["train on everything"] = {
        t: baseline([*sum(tasks[: t - 1], ()), tasks[t - 1].support], tasks[t - 1].query, width, 1)
        for t in rounds(0.05, 0.15, 0.3, 0.6, 0.85, 0.92, 1)
    }

    figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
    for name, by_round in scores.items():
        style = "-" if len(by_round) == n_rounds else "o-"
        axes.plot(
            list(by_round), 100 * np.array([*by_round.values()]), style, ms=3, lw=1, label=name
        )
    axes.set(xlabel="round", ylabel="query accuracy, %", ylim=(0, 101), title="Omniglot")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "omniglot.png", dpi=90)
    plt.close(figure)

    sixth = max(n_rounds // 6, 1)
    spans = [(1, sixth), (sixth + 1, 2 * sixth), (n_rounds - sixth + 1, n_rounds)]

    def mean(by_round: dict[int, float], first: int, last: int) -> str:
        values = [score for t, score in by_round.items() if first <= t <= last]
        return f"{100 * np.mean(values):.1f} ({len(values)})" if values else ""

    lines = [[name, *(mean(one, *span) for span in spans)] for name, one in scores.items()]
    return table(["Accuracy (rounds scored)", *(f"Rounds {a} to {b}" for a, b in spans)], lines)


def transfer(seen: np.ndarray, unseen: np.ndarray, n_rounds: int, width: int) -> str:
    rng, meta = np.random.default_rng(0), OnlineMetaClassifier(Conv4, module__width=width)
    meta.set_params(random_state=0)
    for _ in range(n_rounds):
        support, query = draw(seen, rng)
        meta.partial_fit(*support, query=query)
    tasks, lines = [draw(unseen, rng) for _ in range(max(n_rounds // 4, 2))], []
    for steps in (1, 5):
        meta.set_params(inner_steps=steps)
        scores = 100 * np.array([meta.adapt(*support).score(*query) for support, query in tasks])
        error = scores.std(ddof=1) / len(scores) ** 0.5
        lines.append([str(steps), str(len(tasks)), f"{scores.mean():.1f} ± {error:.1f}"])
    return table(["`inner_steps` in `adapt`", "Tasks", "Accuracy ± standard error"], lines)


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("experiment", choices=["paper", "transfer"])
    parser.add_argument("--rounds", type=int, help="300 for paper, and 1,200 for transfer")
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args(argv)
    seen, unseen = load(options.data)
    if options.experiment == "paper":
        characters = np.concatenate([seen, unseen])
        print(paper(characters, options.rounds or 300, options.width, options.out))
    else:
        print(transfer(seen, unseen, options.rounds or 1200, options.width))


if __name__ == "__main__":
    main()
