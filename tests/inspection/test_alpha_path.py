import numpy as np
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from cfsm_sklearn.inspection import (
    alpha_path,
    leave_one_out,
)
from tests.helpers import make_data, make_model


def test_the_path_of_ridge_is_scikit_learns():
    (X, y), alphas = make_data("regression", 60, 20), np.array([1, 1e-3, 0.03, 0.3, 10])
    path = alpha_path(make_model("regression", C=7).fit(X, y), alphas)
    peer = RidgeCV(alphas * 59, store_cv_results=True).fit(X, y)
    assert_allclose(path.losses, peer.cv_results_.mean(axis=0) / 2)
    assert path.best_alpha * 59 == peer.alpha_


def test_the_default_path_looks_between_its_values():
    X, y = make_data("regression", 60, 20)
    path, fine = alpha_path(make_model("regression").fit(X, y)), np.logspace(-7, 2, 37)
    assert len(path.alphas) == 21
    assert_allclose(path.best_alpha * 59, RidgeCV(fine * 59).fit(X, y).alpha_)


def test_the_path_picks_as_well_as_cross_validation():
    X, y = make_data("binary", 20_400, 40)
    (X, X_test), (y, y_test), alphas = (
        np.split(X, [400]),
        np.split(y, [400]),
        np.logspace(-6, 0, 13),
    )
    best = alpha_path(make_model("binary").fit(X, y), alphas).best_alpha
    options = {"scoring": "neg_log_loss", "l1_ratios": (0,), "use_legacy_attributes": False}
    peer = LogisticRegressionCV(Cs=1 / alphas / 400, **options).fit(X, y)
    ours = LogisticRegression(C=1 / best / 400).fit(X, y)
    losses = [log_loss(y_test, one.predict_proba(X_test)) for one in (ours, peer)]
    assert losses[0] < 1.005 * losses[1]


def test_the_best_alpha_has_beaten_the_refitted_loss_of_the_next_one_down():
    X, y = load_breast_cancer(return_X_y=True)
    X = StandardScaler().fit_transform(X)
    model = make_model("binary", alpha=1e-5).fit(X, y)
    path = alpha_path(model, [1e-5, 3e-3])
    assert path.best_alpha == 3e-3
    assert_allclose(path.losses[0], leave_one_out(model).mean_loss, rtol=1e-3)


def test_the_default_path_of_a_lasso_ends_where_every_coefficient_is_zero():
    X, y = make_data("regression", 100)
    model = make_model("regression", l1_ratio=1.0).fit(X, 1e4 * y)
    top = alpha_path(model).alphas[-1]
    assert not model.set_params(alpha=1.001 * top).fit(X, 1e4 * y).coef_.any()
    assert model.set_params(alpha=0.99 * top, tol=1e-9).fit(X, 1e4 * y).coef_.any()


def test_the_path_by_id_is_not_flattered_by_copies():
    (X, y), alphas = make_data("regression", 30, 25), np.array([1e-4, 0.5])
    X, y, ids = X.repeat(4, axis=0), y.repeat(4), np.arange(120) // 4
    model = make_model("regression").fit(X, y, sample_ids=ids)
    path, peer = alpha_path(model, alphas, by=True), RidgeCV(alphas * 29, store_cv_results=True)
    assert_allclose(path.losses, peer.fit(X[::4], y[::4]).cv_results_.mean(axis=0) / 2)
    assert (alpha_path(model, alphas).best_alpha, path.best_alpha) == (1e-4, 0.5)
