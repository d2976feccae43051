"""``cross_validate`` against scikit-learn's, and ``prediction_interval`` against MAPIE."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import model_selection
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import fetch_openml, load_diabetes, load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, TimeSeriesSplit, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks import datasets
from benchmarks.reporting import arguments, table
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn.inspection import prediction_interval
from cfsm_sklearn.model_selection import cross_validate

ROLLING = TimeSeriesSplit(60, test_size=100, max_train_size=20_000)


class Case(NamedTuple):
    X: Any
    y: np.ndarray
    cv: Any
    classify: bool = True
    front: Any = None

    def run(self, last: Any, cv: Any = None) -> np.ndarray:
        """Cross-validate with the package that ``last`` is from."""
        is_ours = isinstance(last, CSVRGClassifier | CSVRGRegressor)
        if self.front is not None:
            last = (make_incremental_pipeline if is_ours else make_pipeline)(self.front, last)
        validate = cross_validate if is_ours else model_selection.cross_validate
        return validate(last, self.X, self.y, cv=cv or self.cv, error_score="raise")["test_score"]

    def list_peers(self) -> dict[str, Any]:
        if self.classify:
            solvers: tuple[str, ...] = ("newton-cholesky", "newton-cg", "lbfgs", "liblinear")
            if len(np.unique(self.y)) > 2:  # liblinear refuses, and the Hessian may not fit
                solvers = solvers[self.X.shape[1] > 1000 : -1]
            return {name: LogisticRegression(solver=name, max_iter=1000) for name in solvers}
        solvers = ("auto", "lsqr")  # Cholesky for dense rows, and conjugate gradients for sparse
        return {name: Ridge(solver=name) for name in solvers}


def measure(work: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """Return the result, and the least processor time."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return result, min(times)


def _load_adult(folder: Path | None) -> Case:
    if path := datasets.local(folder, "adult_train.csv.gz"):
        frame = pd.read_csv(path)
    else:
        frame = fetch_openml("adult", version=2).frame[:32_561]
    front = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    return Case(frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy() == ">50K", ROLLING, front=front)


def _list_cases(folder: Path | None) -> dict[str, Case]:
    (X, y, *_), adult = datasets.a9a(folder), _load_adult(folder)
    houses, prices, *_ = datasets.california(folder)
    news = datasets.ag_news(folder)
    houses = StandardScaler().fit_transform(houses)
    return {
        "a9a, 10 folds": Case(X, y, KFold(10)),
        "a9a, 60 rolling steps": Case(X, y, ROLLING),
        "Adult's raw table, 60 rolling steps": adult,
        "a9a, 2 folds": Case(X, y, KFold(2)),
        "Adult's raw table, 2 folds": adult._replace(cv=KFold(2)),
        "Adult's raw table, 5 folds": adult._replace(cv=KFold(5)),
        "digits, 10 folds": Case(*load_digits(return_X_y=True), KFold(10)),
        "AG News, 5,000 hashed rows, 5 folds": Case(news.X[:5000], news.y[:5000], KFold(5)),
        "Diabetes, ridge, 5 folds": Case(*load_diabetes(return_X_y=True), KFold(5), classify=False),
        "a9a, ridge, 2 folds": Case(X, y, KFold(2), classify=False),
        "California, ridge, 2 folds": Case(houses, prices, KFold(2), classify=False),
        "California, ridge, 5 folds": Case(houses, prices, KFold(5), classify=False),
        "California, ridge, 10 folds": Case(houses, prices, KFold(10), classify=False),
    }


def speed(folder: Path | None) -> str:
    """The quickest of scikit-learn's solvers is chosen on the first two splits."""
    lines = []
    for name, case in _list_cases(folder).items():
        first, peers = list(case.cv.split(case.X))[:2], case.list_peers()
        best = min(peers, key=lambda one: measure(partial(case.run, peers[one], first))[1])
        ours = (CSVRGClassifier if case.classify else CSVRGRegressor)(C=1)
        scores, seconds = measure(partial(case.run, ours), 3 if case.front else 7)
        repeats = 1 if case.cv.n_splits > 2 and case.classify else 5
        wanted, peer_seconds = measure(partial(case.run, peers[best]), repeats)
        difference = f"{scores.mean() - wanted.mean():+.4f}"
        lines.append([name, f"{seconds:.3f}", best, f"{peer_seconds / seconds:.1f}", difference])
        print(*lines[-1], sep=" | ", flush=True)
    return table(["Case", "Seconds", "Peer", "Speed-up", "Mean score, less the peer's"], lines)


def _list_tables(folder: Path | None) -> dict[str, tuple[Any, Any, str]]:
    from statsmodels import datasets as collection

    houses, cpu = datasets.california(folder), datasets.cpusmall(folder)
    visits, affairs = collection.randhie.load_pandas(), collection.fair.load_pandas()
    return {
        "Diabetes": (*load_diabetes(return_X_y=True), "squared_error"),
        "California": (houses.X, houses.y, "squared_error"),
        "California, gamma": (houses.X, houses.y, "gamma"),
        "cpusmall, Huber": (cpu.X, cpu.y, "huber"),
        "RAND doctor visits, Poisson": (visits.exog, visits.endog, "poisson"),
        "Fair's affairs, Tweedie": (affairs.exog, affairs.endog, "tweedie"),
    }


def coverage(folder: Path | None) -> str:
    """Means over ten random splits, each of which tests 30% of the rows."""
    lines = []
    for name, (X, y, loss) in _list_tables(folder).items():
        shares = []
        for seed in range(10):
            train, test, known, truth = train_test_split(X, y, test_size=0.3, random_state=seed)
            model = make_incremental_pipeline(StandardScaler(), CSVRGRegressor(loss=loss))
            result = prediction_interval(model.fit(train, known), test)
            shares.append([np.mean(truth < result.lower), np.mean(truth > result.upper)])
        below, above = np.mean(shares, axis=0)
        lines.append([name, *(f"{share:.1%}" for share in (1 - below - above, below, above))])
    return table(["Table", "Covered", "Below", "Above"], lines)


def mapie(folder: Path | None) -> str:
    """Ridge on at most 1,000 rows, since MAPIE's jackknife+ fits once for each."""
    from mapie.regression import CrossConformalRegressor

    def ask_mapie(train: Any, known: Any, test: Any) -> np.ndarray:
        peer = CrossConformalRegressor(Ridge(), method="plus", cv=model_selection.LeaveOneOut())
        return peer.fit_conformalize(train, known).predict_interval(test)[1][..., 0].T

    def ask_us(train: Any, known: Any, test: Any) -> np.ndarray:
        result = prediction_interval(CSVRGRegressor(C=1).fit(train, known), test)
        return np.array([result.lower, result.upper])

    lines, tables = [], _list_tables(folder)
    for name in ("Diabetes", "California", "cpusmall, Huber"):
        X, y, _ = tables[name]
        count = min(1000, int(0.7 * len(y)))
        train, test, known, truth = train_test_split(
            StandardScaler().fit_transform(X), y, train_size=count, random_state=0
        )
        test, truth = test[:2000], truth[:2000]
        ours, seconds = measure(partial(ask_us, train, known, test), 3)
        theirs, peer_seconds = measure(partial(ask_mapie, train, known, test))
        covered = [f"{np.mean((low <= truth) & (truth <= top)):.1%}" for low, top in (ours, theirs)]
        width = np.ptp(ours, axis=0).mean() / np.ptp(theirs, axis=0).mean()
        lines.append(
            [name.split(",")[0], *covered, f"{width:.2f}", f"{peer_seconds / seconds:.0f}"]
        )
    return table(["Table", "Covered", "By MAPIE", "Width, over MAPIE's", "Speed-up"], lines)


def main(argv: list[str] | None = None) -> None:
    parts = {part.__name__: part for part in (speed, coverage, mapie)}
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)}")
    options = parser.parse_args(argv)
    warnings.filterwarnings("ignore", module="sklearn")
    for name in options.parts:
        print(parts[name](options.data), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
