"""What both functions share: route the arguments, and run through the splits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from joblib import effective_n_jobs
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils import indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.parallel import Parallel, delayed

from cfsm_sklearn._data.blocks import is_lazy
from cfsm_sklearn._data.label_sets import spread_sets
from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._typing import Array
from cfsm_sklearn.model_selection._encodings import has_encoder, share_encoders
from cfsm_sklearn.model_selection._folds import Data, Mover, Refitter
from cfsm_sklearn.model_selection._steps import get_last_step

#: The most splits that one job is sent at once, which bounds the memory for their indices.
MAX_RUN = 200

Result = TypeVar("Result")
Split = tuple[Array, Array]
#: It gets a function from a split to its model, and the split.
Work = Callable[[Callable[[Array, Array], Any], Array, Array], Result]


class Task(NamedTuple):
    data: Data
    splits: Iterable[Split]
    count_splits: Callable[[], int]
    score_params: Mapping[str, Any]


def is_ours(estimator: Any) -> bool:
    return isinstance(get_last_step(estimator), CSVRGEstimator)


def prepare_task(
    caller: str, estimator: Any, data: Data, groups: Any, cv: Any, scorer: Any = None
) -> Task:
    """Share out ``groups`` and ``data.params`` as scikit-learn does, with or without routing."""
    if data.y is None:
        raise ValueError(f"{caller} needs y.")
    if is_lazy(data.X):
        raise TypeError(f"{caller} needs the rows in this process. Pass X.compute().")
    X, y = indexable(data.X, spread_sets(data.y))
    cv = check_cv(cv, y, classifier=is_classifier(estimator))
    fit_params, split_params, score_params = data.params, {"groups": groups}, {}
    if get_config()["enable_metadata_routing"]:
        if groups is not None:
            raise ValueError("Under metadata routing, pass groups in params={'groups': ...}.")
        router = MetadataRouter(owner=caller)
        for callee, consumer in {"fit": estimator, "split": cv, "score": scorer}.items():
            mapping = MethodMapping().add(caller="fit", callee=callee)
            router.add(method_mapping=mapping, **{f"to_{callee}": consumer})
        routed = process_routing(router, "fit", **data.params)
        fit_params, split_params = routed.to_fit.fit, routed.to_split.split
        score_params = routed.to_score.score
    data = Data(X=X, y=y, params=fit_params)
    rows = np.arange(data.size)  # a splitter may give masks, or count from the end
    return Task(
        data=data,
        splits=((rows[train], rows[test]) for train, test in cv.split(X, y, **split_params)),
        count_splits=lambda: cv.get_n_splits(X, y, **split_params),
        score_params=score_params,
    )


def run_splits(
    work: Work[Result],
    estimator: Any,
    task: Task,
    *,
    n_jobs: int | None,
    pre_dispatch: int | str | None,
    verbose: int,
    keeps_models: bool = False,
) -> list[Result]:
    """Do ``work`` on every split. Each job takes a run of consecutive splits."""
    moves = not keeps_models and Mover.suits(estimator, task.data.params)
    if has_encoder(estimator) and not keeps_models:
        estimator, n_jobs = share_encoders(estimator), 1
    kind = Mover if moves else Refitter
    if (n_workers := effective_n_jobs(n_jobs)) == 1:
        results = _iterate(work, kind(estimator, task.data), task.splits)
    else:
        length, splits = min(-(-task.count_splits() // n_workers), MAX_RUN), iter(task.splits)
        runs = iter(lambda: list(islice(splits, length)), [])
        parallel = Parallel(n_jobs, pre_dispatch=pre_dispatch or "all", return_as="generator")
        parts = parallel(delayed(_run)(work, kind, estimator, task.data, run) for run in runs)
        results = (result for part in parts for result in part)
    if not verbose:
        return list(results)
    from tqdm.auto import tqdm

    return list(tqdm(results, desc="cross-validation", total=task.count_splits(), unit=" splits"))


def _iterate(
    work: Work[Result], trainer: Mover | Refitter, splits: Iterable[Split]
) -> Iterator[Result]:
    return (work(trainer.train, train, test) for train, test in splits)


def _run(
    work: Work[Result], kind: Any, estimator: Any, data: Data, splits: list[Split]
) -> list[Result]:
    return list(_iterate(work, kind(estimator, data), splits))
