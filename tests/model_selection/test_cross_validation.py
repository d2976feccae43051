import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import model_selection as peer
from sklearn.compose import make_column_transformer
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from torch import nn

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor, make_incremental_pipeline
from cfsm_sklearn.model_selection import cross_val_predict, cross_validate
from cfsm_sklearn.modules import MLP, FrozenEncoder
from tests.helpers import make_data

X, Y = make_data("multiclass", 203)
_, TARGET = make_data("regression", 203)
RNG = np.random.default_rng(0)
WEIGHT, GROUPS, TIMES = RNG.uniform(0.2, 3, 203), RNG.zipf(1.3, 203) % 23, RNG.permutation(203)
ROWS = np.arange(203)
SPLITTERS = {
    "stratified": 8,
    "shuffled": peer.KFold(9, shuffle=True, random_state=0),
    "two": 2,
    "groups": peer.LeaveOneGroupOut(),
    "overlapping": peer.ShuffleSplit(4, test_size=0.1, random_state=0),
    "growing": peer.TimeSeriesSplit(6, test_size=10),
    "rolling": peer.TimeSeriesSplit(6, test_size=10, max_train_size=100, gap=3),
    "shrinking": [(ROWS[:k], ROWS[k:]) for k in (190, 180, 180, 170)],
    "masks": [(k != ROWS % 9, k == ROWS % 9) for k in range(3)],
    "repeats": [(np.r_[ROWS[:150], ROWS[:k]], ROWS[150:]) for k in (0, 9, 5, 0)],
}


def count_calls(model, X, y):
    return len(model.history_)


def score_loss(model, X, y):
    return -np.mean(model.predict_log_proba(X)[np.arange(len(y)), y])


def assert_same(ours, theirs, atol=1e-5):
    assert list(ours) == list(theirs)
    for name in theirs:
        if name.startswith(("test", "train")):
            assert_allclose(ours[name], theirs[name], atol=atol)


@pytest.mark.parametrize("name", SPLITTERS)
def test_every_splitter_gives_scikit_learns_scores(name):
    options = {"cv": SPLITTERS[name], "params": {"sample_weight": WEIGHT}}
    options |= {"scoring": {"loss": score_loss, "right": "accuracy"}, "return_train_score": True}
    options |= {"groups": GROUPS if name == "groups" else None}
    ours = cross_validate(CSVRGClassifier(C=1, tol=1e-13), sparse.coo_array(X), Y, **options)
    theirs = peer.cross_validate(LogisticRegression(solver="newton-cg", tol=1e-9), X, Y, **options)
    assert_same(ours, theirs)


@pytest.mark.parametrize("name", ["growing", "rolling"])
def test_a_backtest_is_one_fit_and_then_one_call_a_step(name):
    for model in CSVRGClassifier(), make_incremental_pipeline(StandardScaler(), CSVRGClassifier()):
        calls = cross_validate(model, X, Y, cv=SPLITTERS[name], scoring=count_calls)
        assert calls["test_score"].tolist() == [1, 2, 3, 4, 5, 6]
        assert not model.__sklearn_is_fitted__()


@pytest.mark.parametrize("name", ["shuffled", "growing"])
@pytest.mark.parametrize(
    "window",
    [{"max_samples": 90}, {"max_age": 120}, {"max_age": 150, "max_samples": 99, "half_life": 40}],
)
def test_windows_and_decay_are_those_of_a_fresh_fit(window, name):
    model = CSVRGRegressor(C=1, tol=1e-12, **window)
    options = {"cv": SPLITTERS[name], "params": {"timestamps": TIMES, "sample_ids": GROUPS}}
    theirs = peer.cross_validate(model, X, TARGET, **options)
    assert_same(cross_validate(model, X, TARGET, **options), theirs)


def test_a_rows_own_label_does_not_reach_its_prediction_at_the_default_tol():
    rng = np.random.default_rng(0)
    x = sparse.random_array((1500, 4000), density=0.004, rng=rng, format="csr")
    y, rows = rng.integers(2, size=1500), np.arange(1500)
    cv = [(np.delete(rows, k), [k]) for k in range(12)]
    ours = cross_validate(CSVRGClassifier(C=0.1), x, y, cv=cv, scoring=score_loss)["test_score"]
    exact = LogisticRegression(C=0.1, solver="newton-cg", tol=1e-9)
    theirs = peer.cross_validate(exact, x, y, cv=cv, scoring=score_loss)["test_score"]
    optimism = theirs.mean() - score_loss(exact.fit(x, y), x[:12], y[:12])
    assert abs(ours - theirs)[1:].mean() < 0.05 * optimism


@pytest.mark.parametrize("loss", ["log_loss", "squared_error"])
@pytest.mark.parametrize("labels", ["text", "series", "sets", "sparse"])
def test_every_kind_of_label_gives_scikit_learns_result(labels, loss):
    sets = np.c_[Y == 0, Y < 2, TARGET > 0].astype(int)
    y = {"text": np.array(["a", "bb", "c"])[Y], "series": pd.Series(Y, ROWS[::-1]), "sets": sets}
    y, model = y.get(labels, sparse.csr_array(sets)), CSVRGClassifier(loss=loss, tol=1e-12)
    dense = sets if labels == "sparse" else y
    assert_same(cross_validate(model, X, y, cv=6), peer.cross_validate(model, X, dense, cv=6))
    for method in "predict", "decision_function":
        wanted = peer.cross_val_predict(model, X, dense, cv=6, method=method)
        found = cross_val_predict(model, X, y, cv=6, method=method)
        assert found.tolist() == wanted.tolist() or np.allclose(found, wanted, atol=1e-3)


@pytest.mark.parametrize(("alpha", "width"), [(0, 90), (1e-9, 900), (1e-4, 2500)])
def test_a_model_that_fits_every_row_exactly_still_forgets_the_test_rows(alpha, width):
    """Removing a row then changes the objective by far less than the default tol."""
    x, y = make_data("regression", 40, width)
    theirs = peer.cross_val_predict(CSVRGRegressor(alpha=alpha), x, y, cv=10)
    ours = cross_val_predict(CSVRGRegressor(alpha=alpha), x, y, cv=10)
    assert_allclose(ours, theirs, atol=0.02 * y.std())


@pytest.mark.parametrize(
    ("width", "scale", "options"),
    [(900, 1, {}), (60, 1e6, {"bounds": (-9, 9)}), (60, 1, {"alpha": 1e-12})],
)
def test_a_test_row_is_forgotten_in_a_direction_that_no_other_row_has(width, scale, options):
    """The other rows are noisy, so the objective is far from 0."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(0, scale, (100, width)), rng.normal(size=100)
    x[np.arange(100) % 5 > 0, 3:] = 0
    cv = list(peer.KFold(10).split(x))[:3]
    theirs = peer.cross_validate(CSVRGRegressor(**options), x, y, cv=cv)
    assert_same(cross_validate(CSVRGRegressor(**options), x, y, cv=cv), theirs, atol=0.01)


@pytest.mark.parametrize("name", ["shuffled", "rolling"])
def test_a_function_that_mixes_rows_is_given_each_training_set_whole(name):
    for function, moves in (lambda x: np.roll(x, 1, 0) + x, False), (lambda x: x**2, True):
        step, cv = FunctionTransformer(function), SPLITTERS[name]
        model = make_incremental_pipeline(step, CSVRGRegressor(C=1))
        theirs = peer.cross_validate(make_pipeline(step, Ridge()), X, TARGET, cv=cv)
        assert_same(cross_validate(model, X, TARGET, cv=cv), theirs)
        calls = cross_validate(model, X, TARGET, cv=cv, scoring=count_calls)["test_score"]
        assert (calls.max() > 1) == moves


def make_table():
    frame = pd.DataFrame({"a": X[:, 0], "b": np.where(ROWS % 7, X[:, 1], np.nan)}, ROWS[::-1])
    frame = frame.assign(zone=[f"z{one}" for one in GROUPS], text=[f"w{k % 61} w{k}" for k in ROWS])
    return frame, make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["a", "b"]),
        (OneHotEncoder(handle_unknown="ignore"), ["zone"]),
        (TfidfVectorizer(), "text"),
    )


@pytest.mark.parametrize("refit_fraction", ["auto", None])
@pytest.mark.parametrize("front", ["table", "selector", "sampler"])
def test_no_test_row_reaches_a_transformer(front, refit_fraction):
    x, step = {
        "table": make_table(),
        "selector": (
            np.random.default_rng(0).normal(size=(203, 50)),
            SelectKBest(f_regression, k=3),
        ),
        "sampler": (X, Nystroem(n_components=9, random_state=0)),
    }[front]
    model = make_incremental_pipeline(
        step, CSVRGRegressor(C=1, tol=1e-12), refit_fraction=refit_fraction
    )
    ours = cross_val_predict(model, x, TARGET, cv=8, params={"sample_weight": WEIGHT})
    plain, weight = make_pipeline(step, Ridge(tol=1e-12)), {"ridge__sample_weight": WEIGHT}
    assert_allclose(ours, peer.cross_val_predict(plain, x, TARGET, cv=8, params=weight), atol=1e-4)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("threshold", [0, 1])
def test_a_tables_test_rows_skip_scikit_learns_checks_and_are_the_same(
    library, threshold, monkeypatch
):
    frame, columns = make_table()
    frame = library(frame.drop(columns="text").assign(c=X[:, 2]).to_dict("list"))
    columns.set_params(transformers=columns.transformers[:2], sparse_threshold=threshold)
    columns.set_params(remainder="passthrough")
    options = {"cv": peer.TimeSeriesSplit(9, test_size=20, max_train_size=90), "scoring": ["r2"]}
    theirs = peer.cross_validate(make_pipeline(columns, Ridge(tol=1e-12)), frame, TARGET, **options)
    calls, transform = [], type(columns).transform
    monkeypatch.setattr(type(columns), "transform", lambda *a: calls.append(1) or transform(*a))
    model = make_incremental_pipeline(columns, CSVRGRegressor(C=1, tol=1e-12))
    assert_same(cross_validate(model, frame, TARGET, **options), theirs, atol=1e-4)
    assert len(calls) <= 3


def test_routing_sends_weights_to_the_model_and_the_scorer_and_groups_to_the_splitter():
    with sklearn.config_context(enable_metadata_routing=True):
        options = {"params": {"w": WEIGHT, "groups": GROUPS}, "cv": peer.GroupKFold(8)}
        options["scoring"] = get_scorer("r2").set_score_request(sample_weight="w")
        scaler = StandardScaler().set_fit_request(sample_weight="w")
        last = CSVRGRegressor(C=0.1, tol=1e-12).set_fit_request(sample_weight="w")
        ridge = Ridge(10).set_fit_request(sample_weight="w")
        for ours, theirs in (
            (last, ridge),
            (make_incremental_pipeline(scaler, last), make_pipeline(scaler, ridge)),
        ):
            wanted = peer.cross_validate(theirs, X, TARGET, **options)
            assert_same(cross_validate(ours, X, TARGET, **options), wanted)


def test_untested_rows_get_nan_and_a_late_class_gets_its_column():
    labels = np.array(["b", "c", "c"])[Y]
    labels[[175, 195]] = "a"
    cv, model = peer.TimeSeriesSplit(4, test_size=10), CSVRGClassifier(C=1, tol=1e-12)
    with pytest.warns(RuntimeWarning, match="only 2 of the 3 classes"):
        proba = cross_val_predict(model, X, labels, cv=cv, method="predict_proba")
    assert np.isnan(proba[:163]).all()
    for train, test in cv.split(X):
        fit = LogisticRegression(tol=1e-10).fit(X[train], labels[train])
        assert_allclose(proba[test, -len(fit.classes_) :], fit.predict_proba(X[test]), atol=1e-5)
    assert not proba[163:183, 0].any()
    predicted = cross_val_predict(model, X, labels, cv=cv)
    assert pd.isna(predicted[:163]).all()
    assert_array_equal(predicted[163:], np.array(["a", "b", "c"])[proba[163:].argmax(axis=1)])


def test_a_failed_fold_gets_the_error_score_and_spoils_no_other():
    x = X.copy()
    x[160] = np.nan
    cv = [(ROWS[:k], ROWS[190:]) for k in (150, 155, 165, 158, 159)]
    with pytest.warns(FitFailedWarning, match="1 fits failed"):
        ours = cross_validate(CSVRGRegressor(C=1), x, TARGET, cv=cv, error_score=-9)
    with pytest.warns(FitFailedWarning):
        assert_same(ours, peer.cross_validate(Ridge(), x, TARGET, cv=cv, error_score=-9))
    with pytest.raises(ValueError, match="NaN"):
        cross_validate(CSVRGRegressor(), x, TARGET, cv=cv, error_score="raise")
    failing = "neg_mean_gamma_deviance"
    with pytest.warns(UserWarning, match="Scoring failed"):
        scores = cross_validate(CSVRGRegressor(), X, TARGET, cv=2, scoring=["r2", failing])
    assert np.isnan(scores[f"test_{failing}"]).all()
    assert np.isfinite(scores["test_r2"]).all()


def test_returned_models_have_the_users_ids_and_jobs_keep_the_order(capsys):
    model, options = CSVRGRegressor(C=1), {"cv": 7, "params": {"sample_ids": {"g": GROUPS}}}
    result = cross_validate(model, X, TARGET, return_estimator=True, return_indices=True, **options)
    for fit, train in zip(result["estimator"], result["indices"]["train"], strict=True):
        assert_array_equal(fit.sample_ids_["g"], GROUPS[train])
    with joblib.parallel_config("threading"):
        jobs = cross_validate(model, X, TARGET, n_jobs=2, verbose=1, **options)
    assert_allclose(jobs["test_score"], result["test_score"], atol=1e-6)
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize(
    "model", [CSVRGRegressor(MLP((4,)), max_epochs=1, random_state=0), Ridge()]
)
def test_networks_and_other_estimators_are_refitted(model):
    cv = peer.TimeSeriesSplit(2, test_size=10)
    theirs = peer.cross_validate(model, X, TARGET, cv=cv)
    assert_same(cross_validate(model, X, TARGET, cv=cv), theirs, atol=0)


@pytest.mark.parametrize("cv", [2, 8])
def test_a_frozen_encoder_sees_each_row_once(cv, monkeypatch):
    encoder, counts, transform = FrozenEncoder(nn.Linear(3, 4)), [], FrozenEncoder.transform
    columns = make_column_transformer((encoder, [0, 1, 2]), remainder=StandardScaler())
    theirs = peer.cross_val_predict(make_pipeline(columns, Ridge()), X, TARGET, cv=cv)
    monkeypatch.setattr(
        FrozenEncoder, "transform", lambda self, x: counts.append(len(x)) or transform(self, x)
    )
    model = make_incremental_pipeline(columns, CSVRGRegressor(C=1, tol=1e-12))
    assert_allclose(cross_val_predict(model, X, TARGET, cv=cv), theirs, atol=1e-4)
    assert sum(counts) == len(X)


def test_bad_arguments_are_refused():
    model = CSVRGRegressor()
    for call, message in (
        (lambda: cross_validate(model, X), "needs y"),
        (lambda: cross_validate(model, X, TARGET, error_score="nan"), "error_score"),
        (lambda: cross_validate(model, X, TARGET, cv=[]), "no splits"),
        (lambda: cross_validate(CSVRGRegressor(max_samples=-3), X, TARGET), "max_samples"),
        (lambda: cross_validate(CSVRGRegressor(max_age=3), X, TARGET), "needs every row's time"),
        (lambda: cross_val_predict(model, X, TARGET, method="predict_proba"), "method must"),
        (lambda: cross_val_predict(model, X, TARGET, cv=SPLITTERS["shrinking"]), "a row twice"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
