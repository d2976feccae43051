import numpy as np
import pytest
from numpy.testing import assert_allclose

from cfsm_sklearn import CSVRGClassifier
from tests.helpers import make_data, make_model, true_gap


def test_classes_come_and_go_in_sorted_order():
    model = CSVRGClassifier().partial_fit([[0], [4]], ["m", "z"])
    model.partial_fit([[-4]], ["a much longer one"])
    assert model.classes_.tolist() == ["a much longer one", "m", "z"]
    assert model.coef_.shape == (3, 1)
    model.partial_unfit([[0]], ["m"]).partial_fit([[9]], ["b"])
    assert model.predict([[-4], [4], [9]]).tolist() == ["a much longer one", "z", "b"]
    assert model.partial_unfit([[9]], ["b"]).decision_function([[0]]).shape == (1,)


def test_declared_classes_keep_their_columns_and_have_no_probability():
    X, y = make_data("binary")
    model = CSVRGClassifier().partial_fit(X, 2 * y, classes=[0, 1, 2, 3])
    proba = model.predict_proba(X)
    assert_allclose(proba[:, [0, 2]], CSVRGClassifier().fit(X, y).predict_proba(X), atol=1e-3)
    assert not proba[:, [1, 3]].any()
    assert np.isfinite(model.predict_log_proba(X)).all()
    assert_allclose(model.decision_function(X), X @ model.coef_.T + model.intercept_)
    assert model.partial_unfit(X[y == 1], 2 * y[y == 1]).classes_.tolist() == [0, 1, 2, 3]


def test_a_label_outside_the_declared_classes_is_warned_of_or_refused():
    model = CSVRGClassifier().partial_fit([[0], [1]], [0, 1], classes=[0, 1])
    with pytest.raises(ValueError, match=r"y has -1, outside the declared classes \(0, 1\)"):
        model.partial_fit([[2], [3]], [1, -1])
    assert (model.n_samples_, model.classes_.tolist()) == (2, [0, 1])
    with pytest.warns(UserWarning, match="y has -1.*class 1 from column 1 to 2"):
        model.set_params(unknown_classes="add").partial_fit([[2], [3]], [1, -1])
    assert model.classes_.tolist() == [-1, 0, 1]


def test_a_label_that_was_held_before_the_declaration_is_refused_only_on_request():
    model = CSVRGClassifier().fit([[0], [1]], [0, 1]).partial_fit([[2]], [1], classes=[2])
    assert model.classes_.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="y has 1, outside"):
        model.set_params(unknown_classes="raise").partial_fit([[2]], [1])


@pytest.mark.filterwarnings("error")
def test_with_none_declared_new_labels_come_silently():
    model = CSVRGClassifier(unknown_classes="raise").fit([[0], [1]], [0, 1])
    assert model.partial_fit([[2]], [-1]).classes_.tolist() == [-1, 0, 1]


@pytest.mark.filterwarnings("ignore:y has 5, outside")
@pytest.mark.parametrize("classes", [None, [0, 1], [1, 2], [0, 1, 2]])
def test_one_active_class_is_always_predicted(classes):
    model = CSVRGClassifier(unknown_classes="add").fit([[1], [2], [3]], [1, 1, 5], classes=classes)
    model.partial_unfit([[3]], [5])
    assert model.predict([[-1e9], [1e9]]).tolist() == [1, 1]
    assert model.predict_proba([[0]]).max() == 1
    assert not model.coef_.any()
    assert model.optimality_gap() == model.gradient_norm() == 0


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
@pytest.mark.parametrize("tol", [1e-4, 1e-8])
def test_balanced_weights_follow_the_rows_held(kind, tol):
    X, y = make_data(kind, 6000)
    order = np.argsort(np.arange(6000) + 2000 * y)
    X, y, weight = X[order], y[order], 1 + np.arange(6000) % 3
    model = make_model(kind, class_weight="balanced", tol=tol, max_samples=4000)
    for end in range(150, 6001, 150):
        new, held = slice(end - 150, end), slice(max(end - 4000, 0), end)
        model.partial_fit(X[new], y[new], sample_weight=weight[new])
        balanced = weight[held] / np.bincount(y[held], weight[held])[y[held]]
        assert true_gap(model, X[held], y[held], balanced / balanced.mean()) <= tol


@pytest.mark.parametrize("weights", [{0: 5}, {1: 0}, {0: 1.05, 7: 3}])
def test_class_weights_can_be_set_mid_stream(weights):
    X, y = make_data("multiclass", 3000)
    model = make_model("multiclass", class_weight={}).fit(X[:2990], y[:2990])
    model.set_params(class_weight=weights).partial_fit(X[2990:], y[2990:])
    assert true_gap(model, X, y, [weights.get(label, 1) for label in y]) <= 1e-4


@pytest.mark.parametrize("labels", [[True, False], [1.0, -1.0], np.array([3, 2], np.uint8)])
def test_predictions_keep_the_labels_type(labels):
    predicted = CSVRGClassifier().fit([[0], [1]], labels).predict([[0], [1]])
    np.testing.assert_array_equal(predicted, np.asarray(labels), strict=True)
