"""Times, ids, retries, threads, faults, saves and scikit-learn's hooks, through a pipeline."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    PowerTransformer,
    SplineTransformer,
    StandardScaler,
)

from cfsm_sklearn import CSVRGRegressor, load, make_incremental_pipeline, save
from tests.estimators.test_faults import run_with_hook
from tests.helpers import reloaded
from tests.pipeline.test_following import ALPHA, columns, drifting, names
from tests.saving.helpers import sizes

TABLE, Y = drifting(120)
IDS = pd.DataFrame({"order": range(120), "customer": [f"c{i % 30}" for i in range(120)]})
DAYS = pd.Series(pd.date_range("2024-01-01", periods=120))


def pipeline(refit_fraction="auto", **params):
    last = CSVRGRegressor(alpha=ALPHA, tol=1e-12, **params)
    return make_incremental_pipeline(columns(), last, refit_fraction=refit_fraction)


def add(model, rows, table=TABLE, **params):
    given = {"sample_ids": IDS.iloc[rows], "timestamps": DAYS.iloc[rows]}
    return model.partial_fit(table.iloc[rows], Y[rows], **given, **params)


def assert_holds(model, rows, table=TABLE, weight=None):
    held, rows = model.held_rows(), list(rows)
    pd.testing.assert_frame_equal(held.X, table.iloc[rows])
    assert held.sample_ids["order"].tolist() == rows
    assert (held.timestamps == DAYS.iloc[rows]).all()
    weight = np.ones(len(rows)) if weight is None else weight
    peer = make_pipeline(columns(), Ridge(ALPHA * weight.sum(), tol=1e-12))
    peer.fit(table.iloc[rows], Y[rows], ridge__sample_weight=weight)
    assert names(model) == names(peer)
    assert_allclose(model.predict(TABLE), peer.predict(TABLE), atol=1e-3)


def test_a_window_and_a_half_life_reach_the_transformers_and_the_model():
    model = pipeline(max_age="45D", half_life="20D")
    for end in range(20, 121, 20):
        late = [0] * (end > 60)  # too old to get in
        add(model, [*range(end - 20, end), *late])
        rows = np.arange(max(end - 46, 0), end)
        assert_holds(model, rows, weight=0.5 ** ((end - 1 - rows) / 20))
    rows = np.arange(100, 120)
    model.partial_unfit(before=DAYS[100])
    assert_holds(model, rows, weight=0.5 ** ((119 - rows) / 20))


@pytest.mark.parametrize("params", [{}, {"forget": "retrain"}, {"refit_fraction": 0.01}])
def test_a_call_is_safe_to_repeat_and_a_replaced_row_is_erased(params):
    wrong = TABLE.copy()
    wrong.loc[55, "town"] = "mistyped"
    model = add(pipeline(**params), range(60), wrong)
    for _ in range(2):
        assert_holds(add(model, range(50, 70), if_held="skip"), range(70), wrong)
    for _ in range(2):
        assert_holds(add(model, range(50, 80), if_held="replace"), range(80))
    assert b"mistyped" not in pickle.dumps(model)
    assert [call["n_replaced"] for call in model.history_] == [0, 0, 0, 20, 30]
    assert model.held_rows({"customer": ["c1"]}).X.index.tolist() == [1, 31, 61]
    assert len(model.held_rows({"customer": ["nobody"]}).X) == 0
    model.partial_unfit(sample_ids={"customer": ["c1"]})
    assert_holds(model, [row for row in range(80) if row % 30 != 1])


def test_threads_take_turns_and_every_checkpoint_is_whole(tmp_path):
    model = add(pipeline(), range(20))

    def checkpoint(number):
        if number % 3 == 2:
            save(model, tmp_path / str(number))
            return load(tmp_path / str(number))
        return (reloaded, copy.copy)[number % 3](model)

    with ThreadPoolExecutor(4) as pool:
        jobs = [
            (pool.submit(add, model, range(start, start + 10)), pool.submit(checkpoint, number))
            for number, start in enumerate(range(20, 120, 10))
        ]
    for one in [model, *(job.result() for _, job in jobs)]:
        assert_holds(one, one.sample_ids_["order"].tolist())
    assert model.n_samples_ == 120


def test_a_fault_anywhere_in_a_followed_call_changes_nothing():
    model, places = add(pipeline(), range(60)), []

    def call(model):
        return add(model, range(50, 90), if_held="replace")

    def until_the_commit(place):
        places.append(place)
        if place[0].endswith("commits.py"):
            raise MemoryError

    before = pickle.dumps(model)
    for _ in range(3):  # the first calls fill caches
        places.clear()
        with pytest.raises(MemoryError):
            run_with_hook(call, model, until_the_commit)
    for stop in range(0, len(places), len(places) // 25):
        counter = itertools.count()

        def hook(_, counter=counter, stop=stop):
            if next(counter) == stop:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            run_with_hook(call, model, hook)
        assert pickle.dumps(model) == before
    assert_holds(call(model), range(90))


def test_another_thread_never_predicts_with_new_columns_and_old_weights():
    model, predictions, visited = add(pipeline(), range(60)), [], set()

    def hook(place):
        if place not in visited and place[0].endswith(("update.py", "commits.py", "base.py")):
            visited.add(place)
            predictions.append(other.submit(model.predict, TABLE[:3]).result().tolist())

    with ThreadPoolExecutor(1) as other:
        run_with_hook(lambda model: add(model, range(60, 120)), model, hook)
    assert len(list(itertools.groupby(predictions))) == 2


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(copied):
    model = add(pipeline(refit_fraction=None), range(60))
    twin = copied(model).partial_unfit(sample_ids={"order": range(10)})
    assert_holds(model, range(60))
    assert_holds(twin.refit(), range(10, 60))


def test_rows_cannot_leave_the_last_step_behind_the_transformers_back():
    model = add(pipeline(), range(60))
    with pytest.raises(ValueError, match="Call the pipeline's partial_unfit"):
        model[-1].partial_unfit(sample_ids={"order": range(10)})
    alone = copy.deepcopy(model[-1]).partial_unfit(sample_ids={"order": range(10)})
    assert TABLE["text"][20].encode() not in pickle.dumps(alone)
    assert_holds(add(model, [60]), range(61))
    model[-1].fit(model[:-1].transform(TABLE[:51]), Y[:51])
    with pytest.raises(ValueError, match="trained directly"):
        add(model, [61])


@pytest.mark.parametrize("front", [columns(), CountVectorizer()], ids=["table", "text"])
def test_a_save_writes_only_the_rows_that_changed_though_every_feature_has(front, tmp_path):
    table, y = drifting(30_000)
    X = table if hasattr(front, "transformers") else table["text"]
    model = make_incremental_pipeline(front, CSVRGRegressor()).fit(X[:29_000], y[:29_000])
    save(model, tmp_path)
    before, model = sizes(tmp_path), load(tmp_path)
    new = X[-1:].assign(town="a") if X is table else pd.Series(["aa"], [0], name="text")
    save(model.partial_fit(new, [0]), tmp_path)
    written = sum(size for name, size in sizes(tmp_path).items() if name not in before)
    assert written < sum(before.values()) / 10
    assert load(tmp_path)[-1].optimality_gap() <= 1e-4


def test_a_folder_whose_transformers_no_longer_run_keeps_its_rows(tmp_path, monkeypatch):
    def as_another_version(scaler, state):
        vars(scaler).update({name: value for name, value in state.items() if name != "mean_"})

    save(add(pipeline(), range(60)), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(StandardScaler, "__setstate__", as_another_version)
        with pytest.warns(UserWarning, match=r"refit\(\) will replace"):
            model = load(tmp_path)
    assert_holds(reloaded(model).refit(), range(60))


def test_refit_applies_todays_window():
    model = add(pipeline(), range(60)).set_params(csvrgregressor__max_samples=20)
    assert_holds(model.refit(), range(40, 60))


def test_inspection_gets_the_last_step_and_the_way_to_its_features():
    model = add(pipeline(), range(60))
    inspected = model._inspected()
    assert inspected.feature_names.tolist() == names(model)
    assert_allclose(inspected.last.predict(inspected.transform(TABLE)), model.predict(TABLE))
    assert model.gap_bound_ == inspected.last.gap_bound_


class Shift(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None, group=None):
        self.shift_ = X[group == "a"].mean()
        return self

    def transform(self, X):
        return X - self.shift_


@pytest.mark.parametrize(
    ("scaler", "last", "key"),
    [
        (True, True, "sample_weight"),
        (True, False, "sample_weight"),
        ("w", "w", "w"),
        (False, "w", "w"),
    ],
)
def test_metadata_go_to_the_steps_that_request_them_in_every_call(scaler, last, key):
    X = TABLE[["size"]].to_numpy()
    given = {key: 1 + 9.0 * (X[:, 0] > 110), "group": np.array(list("ab") * 60)}
    with sklearn.config_context(enable_metadata_routing=True):
        steps = (
            Shift().set_fit_request(group=True),
            StandardScaler().set_fit_request(sample_weight=scaler),
            CSVRGRegressor(alpha=1, tol=1e-12).set_fit_request(sample_weight=last),
        )
        model = make_incremental_pipeline(*steps).fit(
            X[:60], Y[:60], **{k: v[:60] for k, v in given.items()}
        )
        model = reloaded(model).partial_fit(X[60:], Y[60:], **{k: v[60:] for k, v in given.items()})
        model.partial_unfit(X[:10], Y[:10])
        peer = make_pipeline(*map(clone, steps)).fit(
            X[10:], Y[10:], **{k: v[10:] for k, v in given.items()}
        )
        assert_allclose(model[1].mean_, peer[1].mean_)
        assert_allclose(model.predict(X), peer.predict(X), atol=1e-4)
        with pytest.raises(ValueError, match="Every call must give the same"):
            model.partial_fit(X, Y)


class Tasks:
    def __init__(self):
        self.names = []

    def setup(self, estimator, context): ...

    def teardown(self, estimator, context): ...

    def on_fit_task_begin(self, estimator, context):
        self.names.append(context.task_name)

    def on_fit_task_end(self, estimator, context):
        if context.task_name == "fit":
            self.names.append(estimator.predict(TABLE[:1]).round(2).item())


def test_scikit_learns_callbacks_see_a_fit_as_in_a_plain_pipeline():
    ours, theirs = Tasks(), Tasks()
    pipeline().set_callbacks(ours).fit(TABLE, Y)
    make_pipeline(*pipeline().named_steps.values()).set_callbacks(theirs).fit(TABLE, Y)
    assert ours.names == theirs.names != []


@pytest.mark.parametrize(
    ("last", "advice"),
    [
        (TransformedTargetRegressor(CSVRGRegressor()), "Transform y before each call"),
        (
            MultiOutputRegressor(CSVRGRegressor()),
            r"MultiOutputRegressor\(make_incremental_pipeline",
        ),
        (make_pipeline(CSVRGRegressor()), "inner pipeline's steps"),
        (Ridge(), "use scikit-learn's Pipeline"),
    ],
)
def test_another_last_step_is_refused_with_advice(last, advice):
    with pytest.raises(ValueError, match=advice):
        make_incremental_pipeline(columns(), last).fit(TABLE, Y)


def test_transform_input_is_refused():
    with pytest.raises(ValueError, match="transform_input must be None"):
        pipeline().set_params(transform_input=["X_val"]).fit(TABLE, Y)


@pytest.mark.parametrize(
    ("step", "X"),
    [
        (VarianceThreshold(), [[1.0]]),
        (SplineTransformer(), [[1.0]]),
        (CountVectorizer(max_df=0.5), ["a column of NaN"]),
    ],
)
def test_first_rows_wait_where_more_could_help(step, X):
    with pytest.warns(UserWarning, match="cannot be fitted"):
        assert make_incremental_pipeline(step, CSVRGRegressor()).partial_fit(X, [0]).n_samples_ == 1


@pytest.mark.parametrize(
    ("step", "X", "message"),
    [
        (PowerTransformer(), [[np.inf]], "infinity"),
        (SimpleImputer(), [["text"]], "non-numeric"),
        (StandardScaler(with_mean="no"), [[1.0]], "with_mean"),
        (columns(), TABLE[["size"]][:1], "column"),
        (FunctionTransformer(), [[np.nan]], "NaN"),
    ],
)
def test_first_rows_that_are_at_fault_are_refused(step, X, message):
    model = make_incremental_pipeline(step, CSVRGRegressor())
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X, [0])
    assert not hasattr(model, "n_samples_")
