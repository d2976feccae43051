"""The models that are compared, each fitted on a raw table."""

from __future__ import annotations

from typing import Any

import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.datasets import Dataset
from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn.inspection import rank_pairs
from cfsm_sklearn.preprocessing import AdditiveFeatures

N_PAIRS = 20


def convert_for_rivals(X: pd.DataFrame) -> pd.DataFrame:
    """Turn text into categories and dates into numbers, which the other models need."""
    dates = {name: X[name].astype("int64") for name in X.select_dtypes("datetime")}
    X = X.assign(**dates)
    return X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))


def make_trees(data: Dataset) -> Any:
    model = HistGradientBoostingClassifier if data.classify else HistGradientBoostingRegressor
    return model(random_state=0)


def make_plain(data: Dataset) -> Any:
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        remainder=numbers,
        sparse_threshold=0,
    )
    last = LogisticRegression(solver="newton-cholesky") if data.classify else Ridge()
    return make_pipeline(columns, last)


def make_ebm(data: Dataset) -> Any:
    """Make an Explainable Boosting Machine with one bag, which takes a fourteenth of the time."""
    from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor

    model = ExplainableBoostingClassifier if data.classify else ExplainableBoostingRegressor
    return model(interactions=N_PAIRS, outer_bags=1, n_jobs=1, random_state=0)


def make_additive(data: Dataset, pairs: Any = None) -> Any:
    last = CSVRGClassifier(C=1) if data.classify else CSVRGRegressor(C=1)
    return make_incremental_pipeline(AdditiveFeatures(pairs=pairs), last)


def choose_pairs(curves: Any) -> list[tuple[str, str]]:
    return rank_pairs(curves).pairs[:N_PAIRS]
