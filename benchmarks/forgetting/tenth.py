"""Remove a random tenth of the rows: the default scrub and three rivals, beside retraining.

The rivals get the scrub's work, and each the best of three step sizes on the first seed, by the
very figures that are reported. Models and finished runs are saved under --out, so it resumes.
"""

from __future__ import annotations

import copy
import pickle
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.forgetting.networks import Attention, make_dense_cnn
from benchmarks.forgetting.rivals import RIVALS, Job, Rows
from benchmarks.networks.continual_data import Split
from benchmarks.networks.tasks import TASKS, saved
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import MLP, PreActResNet18, RandomCropFlip

N_ROWS, N_REQUESTS, RIVALS_WORK, RATES = 4000, 4, 0.24, (0.001, 0.003, 0.01)
#: A task's name may end in one of these.
VARIANTS = {
    "": {},
    "wide": {"module__width": 32},
    "augmented": {"max_epochs": 90, "augment": RandomCropFlip(2)},
    "pretrained": {},
    "dense": {"module": make_dense_cnn},
    "resnet": {"module": PreActResNet18, "module__width": 8},
    "dropout": {"module": MLP, "module__hidden": (256, 128), "module__dropout": 0.2},
    "attention": {"module": Attention},
}
REPORTED = [
    *("cifar10-conv4+wide", "cifar10-cnn-bn", "cifar10-cnn-bn+augmented"),
    *("cifar10-cnn-bn+pretrained", "fashion-cnn", "adult-mlp", "news-words"),
    *("cifar10-cnn-bn+dense", "fashion-cnn+dropout"),
    # No setting of the scrub was chosen on these three networks.
    *("cifar10-cnn-bn+resnet", "spambase-mlp", "news-words+attention"),
]


@cache
def pretrained(data: Path | None) -> torch.nn.Module:
    """The CNN with batch norm, trained on CIFAR-100's superclasses, under a new last layer."""
    task = TASKS["cifar100-cnn-bn"]
    rows = task.split(data, 0, 6000)[0]
    module = CSVRGClassifier(**task.params, random_state=0).fit(*rows).module_.cpu()
    torch.manual_seed(0)
    module[-1] = torch.nn.Linear(module[-1].in_features, 10)
    return module


class Trial:
    def __init__(self, name: str, seed: int, data: Path | None, out: Path) -> None:
        task, _, variant = name.partition("+")
        self.train, self.test = TASKS[task].split(
            data, seed, 5000 if variant == "dense" else N_ROWS
        )
        self.removed = np.arange(len(self.train.y) // 10)
        path = out / "tenth" / f"{name}_{seed}.pickle"
        if not path.exists():
            params = TASKS[task].params | VARIANTS[variant] | {"random_state": seed}
            params |= {"module": pretrained(data)} if variant == "pretrained" else {}
            ids = np.arange(len(self.train.y))
            models = [
                CSVRGClassifier(**params).fit(*self.train.select(rows), sample_ids=rows)
                for rows in (ids, ids[len(self.removed) :])
            ]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(models))
        self.model, self.retrained = pickle.loads(path.read_bytes())

    def tensors(self, rows: Split) -> Rows:
        x, y = (torch.tensor(part, device=self.model.net_.device) for part in rows)
        return Rows(x / 255 if x.dtype == torch.uint8 else x, y)

    @torch.no_grad()
    def figures(self, module: torch.nn.Module) -> np.ndarray:
        """Accuracy on the removed rows, membership AUC, and accuracy on test and kept rows."""
        kept = self.train.select(slice(len(self.removed), None))
        right, losses = [], []
        for rows in (self.train.select(self.removed), self.test, kept):
            x, y = self.tensors(rows)
            scores = torch.cat([module(part) for part in x.split(250)]).double()
            right.append(float((scores.argmax(1) == y).double().mean()))
            losses.append(torch.nn.functional.cross_entropy(scores, y, reduction="none").cpu())
        member = np.repeat([1, 0], [len(losses[0]), len(losses[1])])
        auc = roc_auc_score(member, -torch.cat(losses[:2]).nan_to_num(1e9))
        return 100 * np.array([right[0], auc, *right[1:]])

    def gaps(self, module: torch.nn.Module, work: float) -> list[float]:
        gaps = self.figures(module) - self.figures(self.retrained.module_)
        return [*gaps, np.abs(gaps).mean(), work / self.retrained.n_grad_evals_]


def reference(name: str, seed: int, data: Path | None, out: Path) -> list[list[float]]:
    trial = Trial(name, seed, data, out)
    return [[*trial.figures(trial.retrained.module_), 0, 1], trial.gaps(trial.model.module_, 0)]


def scrub(name: str, n_requests: int, seed: int, data: Path | None, out: Path) -> list[float]:
    trial = Trial(name, seed, data, out)
    model, start = trial.model, trial.model.n_grad_evals_
    for request in np.array_split(trial.removed, n_requests):
        model.partial_unfit(sample_ids=request)
    return trial.gaps(model.module_, model.n_grad_evals_ - start)


def rival(
    name: str, method: str, lr: float, seed: int, data: Path | None, out: Path
) -> list[float]:
    trial = Trial(name, seed, data, out)
    module, work = copy.deepcopy(trial.model.module_), RIVALS_WORK * trial.retrained.n_grad_evals_
    parts = (slice(len(trial.removed), None), trial.removed)
    kept, removed = (trial.tensors(trial.train.select(part)) for part in parts)
    torch.manual_seed(seed)
    RIVALS[method](Job(module, kept, removed, int(work), lr, trial.model.augment or (lambda x: x)))
    return trial.gaps(module, work)


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("tasks", nargs="*", default=REPORTED)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--parts", nargs="*", choices=["requests", "rivals"], default=None)
    options = parser.parse_args(argv)
    parts = ["requests", "rivals"] if options.parts is None else options.parts

    def mean(work: Any, *words: Any, seeds: int = options.seeds) -> np.ndarray:
        where = options.data, options.out
        runs = [saved(options.out, None, work, *words, seed, *where) for seed in range(seeds)]
        return np.mean(runs, axis=0)

    for name in options.tasks:
        lines = dict(zip(["Retrained", "Nothing done"], mean(reference, name), strict=True))
        lines["Scrub"] = mean(scrub, name, 1)
        if "requests" in parts:
            lines[f"In {N_REQUESTS} requests"] = mean(scrub, name, N_REQUESTS)
        for method in RIVALS if "rivals" in parts else ():
            best = min((mean(rival, name, method, lr, seeds=1)[4], lr) for lr in RATES)[1]
            lines[method] = mean(rival, name, method, best)
        cells = (
            [title, *(f"{v:{'+' * (title != 'Retrained')}.1f}" for v in line[:4])]
            + [f"{v:.2f}" for v in line[4:]]
            for title, line in lines.items()
        )
        header = [name, "Removed", "Membership AUC", "Test", "Kept", "`mean_gap`", "Work"]
        print(table(header, cells), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
