"""Models with times and named ids, and whatever else formats 2 and 3 added."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn.modules import MLP
from cfsm_sklearn.preprocessing import AdditiveFeatures

#: Rows come in calls of ten. The models are saved after this many, and the tests add the others.
SAVED = 40


def rows(name):
    numbers = np.sin(np.arange(1, 181) ** 2).reshape(60, 3)
    labels = numbers.sum(axis=1) > 0
    if name == "prices":
        return numbers * [1, 100, 0.01], 1e5 + 1e4 * numbers.sum(axis=1)
    if name == "tags":
        tags = np.array(["billing", "bug", "urgent"])
        return rows("texts")[0], [set(tags[line > 0].tolist()) for line in numbers]
    if name in ("claims", "curves"):
        towns = np.array(["Ely", "Rye", "Wem"])[numbers.argmax(axis=1)]
        power = np.where(np.arange(60) % 7, numbers[:, 0], np.nan)
        return pd.DataFrame({"town": towns, "power": power}), np.exp(numbers[:, 0]).round()
    if name == "texts":
        words = np.array(["bad", "poor", "fair", "good", "fine"])[(2.4 * numbers + 2.5).astype(int)]
        return [" ".join(line) for line in words], labels
    return numbers, labels


def models(number):
    numeric = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    table = make_column_transformer((OneHotEncoder(), ["town"]), (numeric, ["power"]))
    poisson = {"loss": "poisson", "alpha": 0.01, "l1_ratio": 0.5, "bounds": (-0.5, 0.5)}
    window = {"max_age": "35D", "half_life": "20D", "tol": 1e-10}
    small = {"module__hidden": 4, "random_state": 0}
    both = {
        "texts": make_incremental_pipeline(TfidfVectorizer(), CSVRGClassifier(C=2, **window)),
        "rollback": CSVRGClassifier(MLP, forget="rollback", **small),
    }
    if number == 2:
        claims = make_incremental_pipeline(table, CSVRGRegressor(**poisson, **window))
        return both | {"claims": claims}
    curves = AdditiveFeatures(pairs=[("town", "power")])
    squares = CSVRGClassifier(loss="squared_error", C=2, **window)
    return both | {
        "curves": make_incremental_pipeline(curves, CSVRGRegressor(C=1, **window)),
        "tags": make_incremental_pipeline(TfidfVectorizer(), squares),
        "prices": CSVRGRegressor(MLP, early_stopping=True, **small),
    }


def added(name, model, start, stop):
    X, y = rows(name)
    days = pd.date_range("2024-03-01", periods=60, tz="Europe/London")
    for first in range(start, stop, 10):
        part, row = slice(first, first + 10), np.arange(first, first + 10)
        ids = {"row": row, "customer": [f"customer-{number // 3}" for number in row]}
        model.partial_fit(X[part], y[part], sample_ids=ids, timestamps=days[part])
    return model


def predictions(name, model):
    method = "decision_function" if name == "tags" else "predict_proba"
    return getattr(model, method, model.predict)(rows(name)[0][-5:]).tolist()
