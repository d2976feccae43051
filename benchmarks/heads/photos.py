"""Add CIFAR-100's classes ten at a time on a frozen image model, and remove one owner's rows."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
from sklearn.base import clone
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.neighbors import NearestCentroid
from torch import nn
from torchvision.transforms import Normalize

from benchmarks.networks.continual_data import load
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import FrozenEncoder

N_CLASSES, CLASSES_A_CALL, N_OWNERS = 100, 10, 50
QUICK = "resnet18-at-64"


def make_quick_resnet() -> nn.Module:
    """ResNet-18 at 64 pixels, which is a twelfth of the work at its declared 224."""
    resnet = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0)
    standardise = Normalize(resnet.pretrained_cfg["mean"], resnet.pretrained_cfg["std"])
    return nn.Sequential(nn.Upsample(64, mode="bicubic"), standardise, resnet)


def encode(model: str, folder: Path | None, split: str, count: int, out: Path) -> tuple[Any, Any]:
    """Return the features of the first ``count`` images of each class, which are kept on disk."""
    path = out / f"cifar100-{split}-{count}-{Path(model).name}.npz"
    if not path.exists():
        images, y = load("cifar100", folder, split)
        rows = np.concatenate([np.flatnonzero(y == k)[:count] for k in range(N_CLASSES)])
        network = make_quick_resnet() if model == QUICK else model
        encoder, start = FrozenEncoder(network, normalize=True).fit(), time.process_time()
        X = encoder.transform(images[rows])
        print(f"Encoded {len(X):,} images in {time.process_time() - start:.0f} s.")
        out.mkdir(parents=True, exist_ok=True)
        np.savez(path, X=X, y=y[rows])
    with np.load(path) as saved:
        return saved["X"].astype(np.float64), saved["y"]


def run_method(estimator: Any, train: tuple[Any, Any], test: tuple[Any, Any]) -> list[str]:
    """A peer with no ``partial_fit`` is refitted. One with no ``partial_unfit`` cannot remove."""
    (X, y), model, times = train, clone(estimator), []
    owners = np.random.default_rng(0).integers(N_OWNERS, size=len(y))

    def measure(work: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
        start = time.process_time()
        work(*args, **kwargs)
        times.append(1000 * (time.process_time() - start))
        return f"{times[-1]:,.0f} ms"

    for stop in range(CLASSES_A_CALL, N_CLASSES + 1, CLASSES_A_CALL):
        new = (y < stop) & (y >= stop - CLASSES_A_CALL)
        if isinstance(model, CSVRGClassifier):
            measure(model.partial_fit, X[new], y[new], sample_ids=owners[new])
        elif isinstance(model, SGDClassifier):
            order = np.random.default_rng(0).permutation(np.flatnonzero(new))
            measure(model.partial_fit, X[order], y[order], classes=np.arange(N_CLASSES))
        else:
            measure(model.fit, X[y < stop], y[y < stop])
    added = [f"{model.score(*test):.1%}", f"{times[-1]:,.0f} ms", f"{sum(times):,.0f} ms"]
    if isinstance(model, SGDClassifier):
        return [*added, "cannot", ""]
    if isinstance(model, CSVRGClassifier):
        removal = measure(model.partial_unfit, sample_ids=[0])
    else:
        removal = measure(model.fit, X[owners != 0], y[owners != 0])
    return [*added, removal, f"{model.score(*test):.1%}"]


def compare(train: tuple[Any, Any], test: tuple[Any, Any], widths: list[int]) -> str:
    squares, logistic = CSVRGClassifier(loss="squared_error", C=3), CSVRGClassifier(C=30)
    methods = {
        "`squared_error`": squares,
        "`RidgeClassifier`, refitted": RidgeClassifier(alpha=1 / 3),
        "`log_loss`": logistic,
        "`LogisticRegression`, refitted": LogisticRegression(C=30, max_iter=1000),
        "`NearestCentroid`, refitted": NearestCentroid(),
        "`SGDClassifier.partial_fit`": SGDClassifier("log_loss", random_state=0),
    }
    for model in (squares, logistic):  # so that compiling is not timed
        warm = clone(model).fit(*test, sample_ids=test[1])
        warm.partial_fit(*test, sample_ids=test[1]).partial_unfit(sample_ids=[0])
    lines = [[name, *run_method(model, train, test)] for name, model in methods.items()]
    for width in widths:
        lift = RBFSampler(gamma=0.5, n_components=width, random_state=0).fit(train[0])
        lifted = [(lift.transform(X), y) for X, y in (train, test)]
        lines.append([f"`squared_error`, {width:,} random features", *run_method(squares, *lifted)])
    header = ["Accuracy", "Last ten classes", "All ten calls", "Removal", "Accuracy after"]
    return table([f"{len(train[1]):,} images", *header], lines)


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default=QUICK, help="such as facebook/dinov2-small")
    parser.add_argument("--per-class", type=int, default=50, help="training images of each class")
    parser.add_argument("--random-features", type=int, nargs="*", default=[2048])
    options = parser.parse_args(argv)
    counts = {"train": options.per_class, "test": 10}
    train, test = (encode(options.model, options.data, *one, options.out) for one in counts.items())
    print(compare(train, test, options.random_features))


if __name__ == "__main__":
    main()
