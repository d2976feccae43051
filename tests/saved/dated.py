"""Models with what format 2 added: times, named ids, new losses, counts and checkpoints."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn.modules import MLP

#: Rows come in calls of ten. The models are saved after this many, and the tests add the others.
SAVED = 40


def rows(name):
    numbers = np.sin(np.arange(1, 181) ** 2).reshape(60, 3)
    labels = numbers.sum(axis=1) > 0
    if name == "claims":
        towns = np.array(["Ely", "Rye", "Wem"])[numbers.argmax(axis=1)]
        power = np.where(np.arange(60) % 7, numbers[:, 0], np.nan)
        return pd.DataFrame({"town": towns, "power": power}), np.exp(numbers[:, 0]).round()
    if name == "texts":
        words = np.array(["bad", "poor", "fair", "good", "fine"])[(2.4 * numbers + 2.5).astype(int)]
        return [" ".join(line) for line in words], labels
    return numbers, labels


def models():
    numeric = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    table = make_column_transformer((OneHotEncoder(), ["town"]), (numeric, ["power"]))
    poisson = {"loss": "poisson", "alpha": 0.01, "l1_ratio": 0.5, "bounds": (-0.5, 0.5)}
    window = {"max_age": "35D", "half_life": "20D", "tol": 1e-10}
    return {
        "claims": make_incremental_pipeline(table, CSVRGRegressor(**poisson, **window)),
        "texts": make_incremental_pipeline(TfidfVectorizer(), CSVRGClassifier(C=2, **window)),
        "rollback": CSVRGClassifier(MLP, module__hidden=4, forget="rollback", random_state=0),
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
    return getattr(model, "predict_proba", model.predict)(rows(name)[0][-5:]).tolist()
