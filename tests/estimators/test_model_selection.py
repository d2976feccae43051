import numpy as np
import pytest
import sklearn
import skops.io
from numpy.testing import assert_allclose
from sklearn.calibration import CalibratedClassifierCV
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.model_selection import (
    GridSearchCV,
    HalvingGridSearchCV,
    cross_validate,
    learning_curve,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline
from cfsm_sklearn.modules import MLP
from cfsm_sklearn.plotting import plot_history
from tests.helpers import make_data, true_gap

X, Y = make_data("multiclass")
WEIGHT, IDS = 1.0 + np.arange(300) % 3, np.arange(300)
META = {"sample_weight": WEIGHT, "sample_ids": IDS}


@pytest.fixture(params=["estimator", "pipeline"])
def model(request):
    with sklearn.config_context(enable_metadata_routing=True):
        last = CSVRGClassifier().set_score_request(sample_weight=True)
        last.set_fit_request(sample_weight=True, sample_ids=True)
        last.set_partial_fit_request(sample_weight=True, sample_ids=True, classes=True)
        scaler = StandardScaler().set_fit_request(sample_weight=True)
        yield last if request.param == "estimator" else make_incremental_pipeline(scaler, last)


def assert_trained_with_metadata(model, y=Y):
    rows = model.sample_ids_
    last, features = (model[-1], model[0].transform(X)) if hasattr(model, "steps") else (model, X)
    assert true_gap(last, features[rows], y[rows], WEIGHT[rows]) <= 1e-4


@pytest.mark.parametrize("search", [GridSearchCV, HalvingGridSearchCV])
def test_the_best_of_a_search_goes_on_adding_and_removing(model, search):
    alpha = "csvrgclassifier__alpha" if hasattr(model, "steps") else "alpha"
    searched = search(model, {alpha: [1e-3, 10]}, cv=2, n_jobs=2, error_score="raise")
    best = searched.fit(X[:250], Y[:250], **{k: v[:250] for k, v in META.items()}).best_estimator_
    if hasattr(best, "steps"):
        assert_allclose(best[0].mean_, np.average(X[:250], axis=0, weights=WEIGHT[:250]))
    best.partial_fit(X[250:], Y[250:], **{k: v[250:] for k, v in META.items()})
    assert_trained_with_metadata(best.partial_unfit(sample_ids=IDS[:20]))
    assert (best.get_params()[alpha], best.n_samples_) == (1e-3, 280)


def test_cross_validation_and_calibration_route_the_metadata(model):
    folds = cross_validate(model, X, Y, cv=2, n_jobs=2, params=META, return_estimator=True)
    calibrated = CalibratedClassifierCV(model, cv=2, n_jobs=2).fit(X, Y, **META)
    for fitted in [*folds["estimator"], *(c.estimator for c in calibrated.calibrated_classifiers_)]:
        assert fitted.n_samples_ == 150
        assert_trained_with_metadata(fitted)


def test_an_incremental_learning_curve_is_the_retrained_one(model):
    options = {
        "cv": 2,
        "n_jobs": 2,
        "train_sizes": [30, 60, 120],
        "params": META,
        "error_score": "raise",
    }
    curves = [
        learning_curve(model, X, Y, exploit_incremental_learning=b, **options)
        for b in (True, False)
    ]
    assert_allclose(curves[0][2], curves[1][2], atol=0.01)


@pytest.mark.parametrize("wrapper", [OneVsRestClassifier, MultiOutputClassifier])
def test_wrappers_fit_and_go_on_with_partial_fit(model, wrapper):
    indicator = 1 * (Y[:, None] == np.arange(3))
    y, classes = (Y, [0, 1, 2]) if wrapper is OneVsRestClassifier else (indicator, [[0, 1]] * 3)
    wrapped = wrapper(model, n_jobs=2).fit(
        X[:200], y[:200], **{k: v[:200] for k, v in META.items()}
    )
    wrapped.partial_fit(X[200:], y[200:], classes=classes, **{k: v[200:] for k, v in META.items()})
    for fitted, column in zip(wrapped.estimators_, indicator.T, strict=True):
        assert fitted.n_samples_ == 300
        assert_trained_with_metadata(fitted, column)


def test_without_routing_a_pipeline_takes_the_usual_prefixed_arguments():
    model = make_incremental_pipeline(StandardScaler(), CSVRGClassifier())
    assert_trained_with_metadata(
        model.fit(X, Y, **{f"csvrgclassifier__{k}": v for k, v in META.items()})
    )
    with pytest.raises(ValueError, match="standardscaler__sample_weight"):
        model.fit(X, Y, standardscaler__sample_weight=WEIGHT)


@pytest.mark.parametrize("module", [None, MLP])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_model_saved_by_skops_goes_on_exactly(module, in_pipeline):
    model = CSVRGClassifier(module, max_epochs=1 if module else None)
    model = make_incremental_pipeline(StandardScaler(), model) if in_pipeline else model
    saved = skops.io.dumps(
        model.fit(X[:250], Y[:250].astype(str), sample_ids=IDS[:250].astype(str))
    )
    untrusted = skops.io.get_untrusted_types(data=saved)
    assert all(name.startswith("cfsm_sklearn.") and "._" not in name for name in untrusted)
    models = [model, skops.io.loads(saved, trusted=untrusted)]
    for one in models:
        one.partial_fit(X[250:], Y[250:].astype(str), sample_ids=IDS[250:].astype(str))
        one.partial_unfit(X[:5], Y[:5].astype(str))
    assert (models[0].predict_proba(X) == models[1].predict_proba(X)).all()


def test_the_history_plot_shows_the_rows_the_work_and_the_moves():
    model = make_incremental_pipeline(StandardScaler(), CSVRGClassifier(), refit_fraction=None)
    model.fit(X[:290], Y[:290])
    model.partial_fit(X[290:], Y[290:]).partial_unfit(X[:1], Y[:1])
    rows, work = plot_history(model).axes
    assert rows.lines[0].get_ydata().tolist() == [290, 300, 299]
    assert work.lines[0].get_ydata().sum() == model[-1].n_grad_evals_
    assert work.lines[1].get_xdata().tolist() == [1]
    assert "StandardScaler" in model._repr_html_()
