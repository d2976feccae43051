"""Tune on a table with categories and missing values, then each day load, add, delete and save."""

import tempfile

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from cfsm_sklearn import CSVRGClassifier, load, make_incremental_pipeline, save

rng = np.random.default_rng(0)


def orders(n_rows: int, plans: list[str]) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
    """Made-up rows: features, whether the customer left, and who it was."""
    table = pd.DataFrame({"plan": rng.choice(plans, n_rows), "visits": rng.poisson(5.0, n_rows)})
    left = 4 - table["visits"] + 2 * (table["plan"] == "free") + rng.logistic(size=n_rows) > 0
    table["visits"] = table["visits"].mask(rng.random(n_rows) < 0.1)
    return table, left.to_numpy(), [f"customer-{i}" for i in rng.integers(500, size=n_rows)]


features = make_column_transformer(
    (OneHotEncoder(), ["plan"]), (make_pipeline(SimpleImputer(), StandardScaler()), ["visits"])
)
pipeline = make_incremental_pipeline(features, CSVRGClassifier(random_state=0))
X, y, customers = orders(600, ["free", "paid"])
search = GridSearchCV(pipeline, {"csvrgclassifier__alpha": [1e-4, 1e-2]}, cv=3)
search.fit(X, y, sample_ids=customers)

with tempfile.TemporaryDirectory() as folder:  # or a URL, such as "s3://bucket/churn"
    save(search.best_estimator_, folder)
    for day in range(1, 6):
        model = load(folder)
        X, y, customers = orders(100, ["free", "paid"] + ["team"] * (day > 2))  # a new category
        model.partial_fit(X, y, sample_ids=customers)
        model.partial_unfit(sample_ids=[f"customer-{day}"], missing="ignore")
        save(model, folder)  # all or nothing, and it erases the deleted rows
        print(f"day {day}: {model.n_samples_} rows, {model.history_[-1]['n_removed']} deleted")

shipped = model.to_sklearn()  # a plain Pipeline, with no rows
accuracy = shipped.score(*orders(1000, ["free", "paid", "team"])[:2])
print(f"accuracy on new rows: {accuracy:.1%}")
