"""Data sets, from ``--data DIR`` if it has them, or else downloaded by their usual loaders."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import toeplitz
from sklearn import datasets
from sklearn.feature_extraction.text import HashingVectorizer

CACHE = Path.home() / ".cache" / "cfsm_sklearn"


class Dataset(NamedTuple):
    X: Any
    y: np.ndarray
    classify: bool = True
    alpha: float = 1e-4
    weight: np.ndarray | None = None
    #: The estimators' other parameters that define the objective, such as ``loss``.
    params: Mapping[str, Any] = MappingProxyType({})

    def weight_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.weight is None else self.weight[rows]


def local(folder: Path | None, name: str) -> Path | None:
    return folder / name if folder and (folder / name).exists() else None


def _openml(name: str, version: int) -> tuple[Any, np.ndarray]:
    X, y = datasets.fetch_openml(name, version=version, return_X_y=True, as_frame=False)
    return X, y.astype(np.float64)


def a9a(folder: Path | None) -> Dataset:
    path = local(folder, "a9a_train.svm.gz")
    X, y = datasets.load_svmlight_file(str(path), n_features=123) if path else _openml("a9a", 1)
    X = sparse.csr_array(X)[:32_561]
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return Dataset(X, y[:32_561].astype(int))


def spambase(folder: Path | None) -> Dataset:
    if path := local(folder, "spambase.csv.gz"):
        frame = pd.read_csv(path)
        X, y = frame.drop(columns="spam").to_numpy(float), frame["spam"].to_numpy()
    else:
        X, y = _openml("spambase", 1)
    return Dataset(np.ascontiguousarray(X), y.astype(int))


def cpusmall(folder: Path | None) -> Dataset:
    if path := local(folder, "cpusmall.svm.gz"):
        X, y = datasets.load_svmlight_file(str(path))
        return Dataset(X.toarray(), y, classify=False)
    return Dataset(*_openml("cpu_small", 1), classify=False)


def california(folder: Path | None) -> Dataset:
    if path := local(folder, "california_housing.csv.gz"):
        frame = pd.read_csv(path).drop(columns="ocean_proximity").dropna()
        y = frame.pop("median_house_value").to_numpy(float)
        return Dataset(np.ascontiguousarray(frame.to_numpy(float)), y, classify=False)
    return Dataset(*datasets.fetch_california_housing(return_X_y=True), classify=False)


def digits(folder: Path | None) -> Dataset:
    X, y = datasets.load_digits(return_X_y=True)
    order = np.argsort(y, kind="stable")
    return Dataset(X[order], y[order])


def mnist(folder: Path | None, n_rows: int = 10_000) -> Dataset:
    if path := local(folder, "mnist.npz"):
        with np.load(path) as arrays:
            images, y = arrays["X_train"], arrays["y_train"]
    else:
        from torchvision.datasets import MNIST

        train = MNIST(CACHE, download=True)
        images, y = train.data.numpy(), train.targets.numpy()
    return Dataset(images[:n_rows].reshape(-1, 784) / 255, y[:n_rows], alpha=1e-3)


def ag_news(folder: Path | None) -> Dataset:
    from benchmarks.networks.continual_data import load

    texts, y = load("ag_news", folder, "train")
    return Dataset(HashingVectorizer(n_features=2**18).transform(texts), y)


def correlated(n_rows: int, classify: bool = True, n_features: int = 50) -> Dataset:
    """Gaussian features, each correlated 0.8 with the next."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.cholesky(toeplitz(0.8 ** np.arange(n_features))).T
    X = rng.standard_normal((n_rows, n_features)) @ mixing
    noisy = X @ rng.normal(size=n_features) * 2 / n_features**0.5 + rng.logistic(size=n_rows)
    return Dataset(X, (noisy > 0).astype(int) if classify else noisy, classify)


def one_hot(codes: np.ndarray, sizes: Any) -> sparse.csr_array:
    """Of a table of category codes, whose columns have this many levels."""
    starts = np.cumsum([0, *sizes])
    ends = np.arange(0, codes.size + 1, codes.shape[1], dtype=np.int32)
    columns = (codes + starts[:-1]).ravel().astype(np.int32)
    return sparse.csr_array((np.ones(codes.size), columns, ends), (len(codes), starts[-1]))


def zipf_columns(n_rows: int, sizes: Any, rng: np.random.Generator, power: float = 1.1) -> Any:
    """One-hot columns whose level ``k`` has a probability in proportion to ``k ** -power``."""
    shares = [np.arange(1.0, size + 1) ** -power for size in sizes]
    codes = [rng.choice(len(share), n_rows, p=share / share.sum()) for share in shares]
    return one_hot(np.column_stack(codes), sizes)


def zipf(n_rows: int) -> Dataset:
    """Ten categories, with 5,000 levels in all."""
    rng = np.random.default_rng(0)
    X = zipf_columns(n_rows, [500] * 10, rng)
    return Dataset(X, 1 * (X @ rng.normal(0, 0.5, 5000) + rng.logistic(size=n_rows) > 0))


def insurance(n_rows: int) -> Dataset:
    """Claims a year, weighted by exposure. 69 one-hot columns and 6 numbers, as a dense array."""
    rng = np.random.default_rng(0)
    numbers = rng.standard_normal((n_rows, 6))
    numbers[:, 1:] += 0.5 * numbers[:, :-1]
    X = np.hstack([zipf_columns(n_rows, [22, 12, 11, 10, 6, 6, 2], rng).toarray(), numbers])
    exposure = rng.uniform(0.05, 1, n_rows)
    claims = rng.poisson(exposure * 0.1 * np.exp(X @ rng.normal(0, 0.15, 75)))
    return Dataset(X, claims / exposure, False, weight=exposure, params={"loss": "poisson"})


TABLES = {load.__name__: load for load in (a9a, spambase, cpusmall, california, digits, mnist)}
