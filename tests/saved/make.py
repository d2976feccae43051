"""Save small models in today's format: ``python -m tests.saved.make``. Run it once a format."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import OneHotEncoder

from cfsm_sklearn import (
    CSVRGClassifier,
    CSVRGRegressor,
    OnlineMetaClassifier,
    make_incremental_pipeline,
    save,
)
from cfsm_sklearn._training.stored import FORMAT
from cfsm_sklearn.modules import MLP, Conv4, PreActResNet18
from cfsm_sklearn.theory import pl_parameters
from tests.saved import dated

HERE = Path(__file__).parent
#: The models are trained on this many of the rows, and the tests add the others.
SAVED = 40


def rows(name):
    """From a formula, since a random generator's stream may change."""
    X = np.sin(np.arange(1, 181) ** 2).reshape(60, 3)
    labels = np.array(["high", "low", "mid"])[(X + 0.5 * X[::-1]).argmax(axis=1)]
    if name == "sparse-regressor":
        columns = np.arange(180) % 3 * 1000 + np.arange(180) % 7
        return sparse.csr_array((X.ravel(), columns, np.arange(61) * 3), (60, 2100)), X.sum(axis=1)
    if name == "pipeline":
        towns = np.array(["Ely", "Rye", "Wem"])[X.argmax(axis=1)]
        return pd.DataFrame({"town": towns, "floors": np.arange(60) % 4}), labels
    if name == "image-network":
        return np.tile(X * 127 + 128, 3).astype(np.uint8).reshape(60, 3, 3), labels
    return X, labels


def models():
    paper = {"solver": "csvrg-pl", "optimizer__momentum": 0.5, "module__hidden": 4}
    linear = CSVRGClassifier(class_weight="balanced", random_state=0)
    pretrained = CSVRGClassifier(PreActResNet18, module__width=1, max_epochs=1, random_state=0)
    pretrained = pretrained.fit(*rows("image-network")).module_
    return {
        "linear-classifier": linear,
        "sparse-regressor": CSVRGRegressor(alpha=0.01, random_state=0),
        "network": CSVRGClassifier(MLP, random_state=0, **paper),
        "image-network": CSVRGClassifier(pretrained, max_epochs=1, random_state=0),
        "theory": CSVRGClassifier(alpha=1, max_epochs=1, random_state=0, **pl_parameters(*[1] * 5)),
        "pipeline": make_incremental_pipeline(OneHotEncoder(), CSVRGClassifier(random_state=0)),
        "meta-learner": OnlineMetaClassifier(module__hidden=4, window=2, random_state=0),
    }


def trained(name, model):
    X, y = rows(name)
    for part in (slice(30), slice(30, SAVED)):
        ids = {} if name == "meta-learner" else {"sample_ids": range(SAVED)[part]}
        (model.partial_fit if part.start else model.fit)(X[part], y[part], **ids)
    return model


def go_on(name, model):
    """Add the rows that were not saved."""
    X, y = rows(name)
    ids = {} if name == "meta-learner" else {"sample_ids": range(SAVED, 60)}
    return model.partial_fit(X[SAVED:], y[SAVED:], **ids)


def predictions(name, model):
    return getattr(model, "predict_proba", model.predict)(rows(name)[0][-5:]).tolist()


def main():
    from distributed import Client

    from cfsm_sklearn.distributed import DaskStorage

    (folder := HERE / f"format-{FORMAT}").mkdir()
    expected = {}
    for name, model in models().items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(trained(name, model), 5))
        expected[name] = predictions(name, model)
    for name, model in dated.models(FORMAT).items():
        save(dated.added(name, model, 0, dated.SAVED), folder / name)
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(model, 5))
        expected[name] = dated.predictions(name, model)
    small = CSVRGClassifier(Conv4, module__width=2, max_epochs=1, random_state=0)
    shipped = trained("image-network", small).without_data()
    (folder / "shipped.pkl").write_bytes(pickle.dumps(shipped, 5))
    expected["shipped"] = predictions("image-network", shipped)
    with Client(processes=False, dashboard_address=None):
        model = trained("sharded", CSVRGClassifier(storage=DaskStorage(), random_state=0))
        save(model, folder / "sharded")
        expected["sharded"] = predictions("sharded", model)
    (folder / "predictions.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
