"""Time one ``fit`` and then 30 calls of 100 rows, on dense tables of everyday shapes.

The fit is set against scikit-learn's quickest cold fit, and the calls against its quickest warm
refits, each at the loosest setting that holds the same gap. All set-up is counted.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.linalg import toeplitz
from scipy.stats import gmean
from sklearn.datasets import load_digits

from benchmarks.datasets import CACHE, Dataset
from benchmarks.linear import streams
from benchmarks.linear.harness import Bench, Run
from benchmarks.linear.methods import Product
from benchmarks.reporting import arguments, table

TOL, N_CALLS, CALL_ROWS = 1e-4, 30, 100
ADDED = N_CALLS * CALL_ROWS


def correlated(n_rows: int, n_features: int, n_classes: int, _: Path | None) -> Dataset:
    """Gaussian features, each correlated 0.8 with the next, and labels from a softmax model."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.cholesky(toeplitz(0.8 ** np.arange(n_features))).T
    X = rng.standard_normal((n_rows + ADDED, n_features)) @ mixing
    scores = X @ rng.normal(size=(n_features, n_classes)) * 2 / n_features**0.5
    return Dataset(X, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1))


def digits(_: Path | None) -> Dataset:
    X, y = load_digits(return_X_y=True)
    return Dataset(X[:1700] / 16, y[:1700])


def embeddings(name: str, folder: Path | None) -> Dataset:
    """What a pretrained ResNet-18 makes of 8,000 CIFAR images, enlarged to 64 pixels."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import resnet18

    from benchmarks.networks.continual_data import load

    images, y = (part[: 5000 + ADDED] for part in load(name, folder, "train"))
    if not (path := CACHE / f"resnet18-{name}.npy").exists():
        net = resnet18().eval()
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        net.load_state_dict(load_file(weights))
        net.fc, pixels = torch.nn.Identity(), (torch.from_numpy(images) / 255 - 0.45) / 0.225
        with torch.no_grad():
            larger = (torch.nn.functional.interpolate(x, 64) for x in pixels.split(100))
            X = torch.cat([net(x) for x in larger]).numpy()
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, X)
    return Dataset(np.load(path).astype(float), y, alpha=1e-3)


SHAPES = [
    *((1000, 20, 2), (1000, 256, 10), (2000, 1024, 2), (5000, 100, 10), (5000, 104, 10)),
    *((5000, 50, 100), (10_000, 768, 2), (20_000, 60, 10), (50_000, 20, 2), (50_000, 256, 2)),
]
GRID: dict[str, Callable[[Path | None], Dataset]] = {
    **{"x".join(map(str, shape)): partial(correlated, *shape) for shape in SHAPES},
    "digits": digits,
    "resnet-cifar100": partial(embeddings, "cifar100"),
}


def make_benches(data: Dataset) -> tuple[Bench, Bench]:
    """One for the fit, and one for the calls that follow it."""
    first = max(len(data.y) - ADDED, 600)
    stream = streams.adding(len(data.y), CALL_ROWS, start=first)._replace(preloaded=True)
    checked = np.linspace(3, len(stream.calls) - 1, 3).round().astype(int).tolist()
    fit = Bench(data, streams.adding(first, first), [0], precision=TOL / 100)
    return fit, Bench(data, stream, checked, precision=TOL / 100)


def time_peers(bench: Bench) -> Run:
    """The quickest. A Newton step with over a thousand weights takes longer than all of lbfgs."""
    data, is_fit = bench.data, len(bench.stream.calls) == 1
    n_classes = len(np.unique(data.y))
    is_small = data.X.shape[1] * (n_classes if n_classes > 2 else 1) <= 1000
    solvers = ("newton-cg", "lbfgs", "newton-cholesky")[: 2 + is_small]
    runs = bench.refits(TOL, solvers, sampled=not is_fit)
    return min((run for run in runs if not run.stopped), key=lambda run: run.seconds)


def time_product(bench: Bench, total_tol: float | None = None) -> Run:
    run = bench.best(partial(Product, bench.data, bench.stream, tol=TOL, total_tol=total_tol))
    assert run.worst_gap <= TOL
    return run


def compile_kernels() -> None:
    for width, n_classes in itertools.product((5, 200), (2, 3)):
        data, stream = correlated(0, width, n_classes, None), streams.adding(1500, 100, start=500)
        product = Product(data, stream)
        for call in stream.calls:
            product.prepare(call)()


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("shapes", nargs="*", default=list(GRID), help=", ".join(GRID))
    options, lines, ratios = parser.parse_args(argv), [], []
    compile_kernels()
    for name in options.shapes:
        fit, calls = make_benches(GRID[name](options.data))
        ours = [time_product(bench).seconds for bench in (fit, calls)]
        default, peers = time_product(calls, 0.1).seconds, [time_peers(fit), time_peers(calls)]
        ratios.append([peer.seconds / seconds for peer, seconds in zip(peers, ours, strict=True)])
        figures = ours[0], ratios[-1][0], ours[1], ratios[-1][1], default / ours[1]
        peer = peers[1].name.removeprefix("refit ").partition(",")[0]
        lines.append([name, *(f"{figure:.3g}" for figure in figures), peer])
    for name, summary in (("Geometric mean", gmean), ("Worst", np.min)):
        of_fit, of_calls = summary(ratios, axis=0)
        lines.append([name, "", f"{of_fit:.3g}", "", f"{of_calls:.3g}", "", ""])
    header = ["Rows, features, classes", "fit, s", "Speed-up", "Calls, s", "Speed-up"]
    print(table([*header, "Time with total_tol", "Fastest refit"], lines))


if __name__ == "__main__":
    main()
