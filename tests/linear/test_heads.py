"""The least-squares classifier, and multi-label targets."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_multilabel_classification
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import ElasticNet, LogisticRegression, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline

from cfsm_sklearn import CSVRGClassifier, load, make_incremental_pipeline, save
from cfsm_sklearn._linear import stage
from cfsm_sklearn.forgetting import certified_release
from cfsm_sklearn.model_selection import cross_val_predict
from tests.helpers import reloaded

LOSSES = ["log_loss", "squared_error"]
NAMES = np.array(list("dbeacf"))
#: The classes that each call brings, or with a minus, takes away.
CLASS_CALLS = ["db", "db", "a", "ec", "-d", "-b", "f", "-a", "-e", "d", "-c", "-f", "b", "adb"]


def class_rows(names, rng, count=25):
    y = rng.choice(list(names), count)
    y[: len(names)] = list(names)
    return rng.normal(size=(count, 6)) + 2 * (y[:, None] == NAMES) + 30, y


def tagged_rows(count=300, seed=0):
    X, Y = make_multilabel_classification(count, 8, n_classes=4, random_state=seed)
    return X / 4, Y


def one_vs_rest(loss):
    if loss == "squared_error":
        return OneVsRestClassifier(RidgeClassifier(alpha=2))
    return OneVsRestClassifier(LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-12))


def assert_is_one_vs_rest(model, X, Y, atol=2e-4):
    peer = one_vs_rest(model.loss).fit(X, Y)
    assert_allclose(model.decision_function(X), peer.decision_function(X), atol=atol)


def tight(loss, **params):
    return CSVRGClassifier(loss=loss, C=0.5, tol=1e-12, **params)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"a": 3, "d": 0.25, "f": 2}])
def test_squared_error_is_ridge_as_classes_come_and_go(class_weight, fit_intercept, solver):
    rng = np.random.default_rng(0)
    model = tight("squared_error", class_weight=class_weight, fit_intercept=fit_intercept)
    for call in CLASS_CALLS:
        if call.startswith("-"):
            model.partial_unfit(sample_ids=[call[1]])
        else:
            X, y = class_rows(call, rng)
            model.partial_fit(X, y, sample_ids=y)
        held, weights = model.held_rows(), class_weight
        if len(model.classes_) == 1:
            assert set(model.predict(held.X)) == set(held.y)
            continue
        if isinstance(weights, dict):
            weights = {name: weights.get(name, 1) for name in model.classes_}
        peer = RidgeClassifier(2, class_weight=weights, fit_intercept=fit_intercept)
        peer.fit(held.X, held.y)
        assert_allclose(model.decision_function(X), peer.decision_function(X), atol=1e-4)
        assert_array_equal(model.predict(X), peer.predict(X))


@pytest.mark.parametrize("class_weight", [None, {"d": 3}])
def test_a_class_that_comes_or_goes_costs_no_pass_and_one_gram_matrix(class_weight):
    rng, model = np.random.default_rng(0), tight("squared_error", class_weight=class_weight)
    model.fit(*class_rows("db", rng, 500))
    X, y = class_rows("a", rng)
    model.partial_fit(X, y).partial_fit(*class_rows("ec", rng)).partial_unfit(X, y)
    assert [call["n_grad_evals"] for call in model.history_[1:]] == [25, 25, 25]
    assert len(model._state.model.state[0].state.expansion.sums) == 1


def test_balanced_classes_with_no_room_for_a_gram_matrix_each(monkeypatch):
    monkeypatch.setattr(stage, "MAX_CLASS_SUMS", 100)
    rng, model = np.random.default_rng(0), tight("squared_error", class_weight="balanced")
    for names in ("dbea", "d", "c", "b"):
        model.partial_fit(*class_rows(names, rng))
    held = model.held_rows()
    peer = RidgeClassifier(2, class_weight="balanced").fit(held.X, held.y)
    assert_allclose(model.coef_, peer.coef_, atol=1e-8)


@pytest.mark.parametrize("loss", LOSSES)
def test_removing_a_class_of_no_weight_changes_nothing(loss):
    X, y = class_rows("dbe", np.random.default_rng(0), 300)
    model = tight(loss, class_weight={"e": 0}).fit(X, y, sample_ids=np.where(y == "e", 0, 1))
    model.partial_unfit(X[y == "e"][5:], y[y == "e"][5:]).partial_unfit(sample_ids=[0])
    assert_allclose(model.coef_, tight(loss).fit(X[y != "e"], y[y != "e"]).coef_, atol=1e-5)


def test_squared_error_with_an_l1_term_and_a_declared_class():
    X, y = class_rows("dbe", np.random.default_rng(0), 200)
    model = CSVRGClassifier(loss="squared_error", alpha=0.1, l1_ratio=0.5, tol=1e-12)
    model.fit(X[y != "e"], y[y != "e"], classes=list("bde"))
    for rows in (y != "e", y == y):
        signs = np.where(y[rows, None] == np.unique(y[rows]), 1, -1)
        peer = ElasticNet(0.1, tol=1e-12).fit(X[rows], signs)
        assert_allclose(model.coef_[: signs.shape[1]], peer.coef_, atol=1e-5)
        model.partial_fit(X[~rows], y[~rows])


def test_only_the_log_loss_has_probabilities():
    X, y = class_rows("dbe", np.random.default_rng(0), 100)
    model = tight("squared_error")
    assert not hasattr(model, "predict_proba")
    assert not hasattr(model.fit(X, y).set_params(loss="log_loss"), "predict_log_proba")
    model.partial_fit(X[:1], y[:1]).partial_unfit(X[:1], y[:1])
    assert_allclose(model.predict_proba(X), tight("log_loss").fit(X, y).predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_labels_are_one_vs_rest_through_removals_and_windows(loss, solver):
    X, Y = tagged_rows()
    model = tight(loss, max_samples=200)
    for start in range(0, 300, 60):
        rows = slice(start, start + 60)
        y = sparse.csr_array(Y[rows]) if start % 120 else Y[rows]
        model.partial_fit(X[rows], y, sample_ids=np.arange(300)[rows] // 3)
    model.partial_unfit(X[290:], Y[290:]).partial_unfit(sample_ids=[50])
    kept = np.r_[100:150, 153:290]
    assert_array_equal(model.held_rows().y, Y[kept], strict=True)
    assert_is_one_vs_rest(model, X[kept], Y[kept])
    assert model.optimality_gap() <= model.gap_bound_ <= 1e-12


@pytest.mark.parametrize("loss", LOSSES)
def test_labels_that_come_go_and_are_on_every_row(loss, storage):
    X, Y = tagged_rows()
    Y[:200, 0], Y[:200, 3], Y[200:, 1] = 1, 0, 0
    frame = pd.DataFrame(Y, columns=list("zyxw"))
    model = tight(loss, storage=storage).fit(X[:200], frame[:200][list("zyx")])
    assert model.predict(X)[:, 0].all()
    model.partial_fit(X[200:], frame[200:][list("wxz")], sample_ids=[7] * 100)
    assert model.classes_.tolist() == list("zyxw")
    assert_is_one_vs_rest(model, X, Y)
    assert model.score(X, frame[list("wxyz")]) == (model.predict(X) == Y).all(axis=1).mean()
    with pytest.warns(UserWarning, match="Label"):
        peer = one_vs_rest("log_loss").fit(X[:200], Y[:200])
    model.partial_unfit(sample_ids=[7])
    assert_array_equal(model.predict(X)[:, [0, 3]], peer.predict(X)[:, [0, 3]])
    assert_allclose(model.coef_[1:3], tight(loss).fit(X[:200], Y[:200, 1:3]).coef_, atol=1e-4)


@pytest.mark.parametrize("forget", ["auto", "retrain"])
@pytest.mark.parametrize("form", ["sets", "frames"])
def test_a_labels_name_leaves_with_its_last_row(form, forget, tmp_path):
    def add(text, *tags):
        y = [set(tags)] if form == "sets" else pd.DataFrame(1, [0], sorted(tags))
        return model.partial_fit([text], y, sample_ids=[text], if_held="replace")

    model = make_incremental_pipeline(TfidfVectorizer(), tight("log_loss", forget=forget))
    add("acme renewal", "secret", "billing")
    add("thank you")
    add("app crashes", "bug", "misfiled")
    add("charged twice", "billing")
    add("app crashes", "bug").partial_unfit(sample_ids=["acme renewal"])
    assert model.classes_.tolist() == ["billing", "(removed 1)", "bug", "(removed 3)"]
    save(model, tmp_path)
    copies = model, model.without_data(), model.to_sklearn()
    for content in (*map(pickle.dumps, copies), *(p.read_bytes() for p in tmp_path.iterdir())):
        assert b"secret" not in content
        assert b"misfiled" not in content
    model = load(tmp_path)
    with pytest.raises(ValueError, match="left with its last row"):
        model.partial_fit(["acme again"], [[0, 1, 0, 0]], sample_ids=["new"])
    held = add("late parcel", "delivery", "bug").held_rows()
    assert model.to_sklearn().classes_.tolist() == ["billing", "delivery", "bug", "(removed 3)"]
    assert held.y["delivery"].tolist() == [0, 0, 0, 1]
    peer = make_pipeline(TfidfVectorizer(), one_vs_rest("log_loss")).fit(held.X, held.y.iloc[:, :3])
    scores = model.predict_proba(held.X)
    assert_allclose(scores, np.pad(peer.predict_proba(held.X), [(0, 0), (0, 1)]), atol=1e-5)
    assert clone(model).fit(held.X, held.y).classes_.tolist() == ["billing", "delivery", "bug"]


def tagged_with_sets():
    X, Y = tagged_rows(100)
    Y[:50, 0], Y[:, 3] = 0, 1
    return X, Y, [set(np.array(list("abcd"))[row == 1].tolist()) for row in Y]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_release_shows_nothing_of_how_labels_came_and_went(loss):
    X, _, tags = tagged_with_sets()
    model = tight(loss).fit(X[:1], [{"c", "gone", "left"}], sample_ids=[0])
    model.partial_fit(X, tags, sample_ids=[1] * 100).partial_unfit(sample_ids=[0])
    pair = model, tight(loss).fit(X, tags)
    ours, theirs = (certified_release(one, epsilon=1, delta=1e-6) for one in pair)
    assert ours.classes_.tolist() == theirs.classes_.tolist() == list("abcd")
    assert_allclose(ours.decision_function(X), pair[1].decision_function(X), atol=0.02)


def test_every_fold_has_the_same_columns_for_sets_of_labels():
    X, Y, tags = tagged_with_sets()
    tags[55] = tags[55] | {"ab"}
    Y = np.insert(Y, 1, np.arange(100) == 55, axis=1)
    found = cross_val_predict(tight("log_loss"), X, tags, cv=10, method="predict_proba")
    for test in np.split(np.arange(100), 10):
        fresh = tight("log_loss").fit(np.delete(X, test, 0), np.delete(Y, test, 0))
        assert_allclose(found[test], fresh.predict_proba(X[test]), atol=1e-4)


@pytest.mark.parametrize("names", [list("zyxw"), [40, 30, 20, 10]])
def test_a_frame_of_fixed_columns_keeps_their_order_under_a_window(names):
    X, Y = tagged_rows(90)
    Y[30:, [0, 2]] = 0
    frame, model = pd.DataFrame(Y, columns=names), tight("squared_error", max_samples=30)
    declared = clone(model).fit(X[:30], frame[:30], classes=names).partial_fit(X[30:60], Y[30:60])
    assert declared.classes_.tolist() == names
    model.fit(X[:30], frame[:30]).partial_fit(X[30:60], frame[30:60])
    assert [name in model.classes_ for name in names] == [False, True, False, True]
    assert model.score(X, frame) == model.score(X, Y) == declared.score(X, Y)
    assert model.partial_fit(X[60:], frame[60:]).classes_.tolist() == names


@pytest.mark.parametrize("loss", LOSSES)
def test_a_removed_rows_set_of_labels_is_not_stored(loss):
    X, Y = tagged_rows(100)
    Y[:, 0] &= ~Y.all(axis=1)
    model = tight(loss).fit(X, Y).partial_fit(X[:1], [[1, 1, 1, 1]], sample_ids=["rare"])
    assert not len(model.without_data()._state.targets.table)
    model = reloaded(model.partial_unfit(sample_ids=["rare"]))
    assert not model._state.targets.table.all(axis=1).any()
    assert_is_one_vs_rest(model.partial_unfit(X[:5], Y[:5]), X[5:], Y[5:])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", ["binary", "classes", "labels"])
def test_exports_and_releases_predict_the_same(loss, kind):
    X, Y = tagged_rows()
    y = {"binary": NAMES[Y[:, 0]], "classes": Y[:, :2].sum(axis=1), "labels": Y}[kind]
    model = tight(loss).fit(X, y)
    plain = model.to_sklearn()
    assert b"cfsm" not in pickle.dumps(plain)
    assert_array_equal(plain.predict(X), model.predict(X))
    assert hasattr(plain, "predict_proba") == (loss == "log_loss")
    if loss == "log_loss":
        assert_allclose(plain.predict_proba(X), model.predict_proba(X))
    for twin in (plain, clone(plain).fit(X, y), certified_release(model, epsilon=1, delta=1e-6)):
        assert_allclose(twin.decision_function(X), model.decision_function(X), atol=0.02)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_papers_solver_and_retraining_take_labels(loss):
    X, Y = tagged_rows()
    model = tight(loss, forget="retrain").fit(X, Y).partial_unfit(X[:9], Y[:9])
    assert_array_equal(model.coef_, tight(loss).fit(X[9:], Y[9:]).coef_)
    stepping = tight(loss, solver="csvrg-pl", n_steps=3000, random_state=0).fit(X[9:], Y[9:])
    assert (stepping.partial_fit(X[:1], Y[:1]).predict(X) == model.predict(X)).mean() > 0.95


@pytest.mark.parametrize("loss", LOSSES)
def test_a_pipeline_of_tagged_texts(loss, tmp_path):
    X, Y = tagged_rows(200)
    texts = [" ".join(f"w{j} " * int(4 * n) for j, n in enumerate(row)) for row in X]
    texts[7] += " rare"
    model = make_incremental_pipeline(TfidfVectorizer(), tight(loss))
    model.fit(texts[:150], Y[:150], sample_ids=np.arange(150))
    save(model.partial_fit(texts[150:], Y[150:], sample_ids=np.arange(150, 200)), tmp_path / "m")
    model = load(tmp_path / "m").partial_unfit(texts[:5], Y[:5]).partial_unfit(sample_ids=[5, 6, 7])
    peer = make_pipeline(TfidfVectorizer(), one_vs_rest(loss)).fit(texts[8:], Y[8:])
    assert_allclose(model.decision_function(texts), peer.decision_function(texts), atol=1e-3)
    assert_array_equal(model.to_sklearn().predict(texts), model.predict(texts))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([[0, 1, 2, 0]], "only 0 and 1"),
        ([[0, 1, np.nan, 0]], "value nan"),
        ([[0, 1, 0]], "3 columns, and there are 4"),
        ([1], "0/1 matrix"),
        ([{1}, None], "Row 1 of y is None"),
        ([{1, "a"}], "all strings or all integers"),
        (pd.DataFrame({"a": [1]}), "all strings or all integers"),
        (pd.DataFrame([[1, 0]], columns=[1, 1]), "each label once"),
    ],
)
def test_bad_labels_are_refused(y, message):
    X, Y = tagged_rows(50)
    model = CSVRGClassifier().fit(X, Y)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X[:1], y)
    assert model.n_samples_ == 50
