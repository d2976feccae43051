import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

from tests.helpers import KINDS, flat_weights, make_data, make_model, true_gap

pytestmark = pytest.mark.usefixtures("storage")

FORMS = {
    "array": np.asarray,
    "fortran": np.asfortranarray,
    "float32": lambda X: X.astype(np.float32),
    "integers": lambda X: X.astype(int),
    "lists": np.ndarray.tolist,
    "negative zeros": lambda X: np.where(X == 0, -0.0, X),
    "csr": sparse.csr_matrix,
    "counts": lambda X: sparse.csr_matrix(X.astype(int)),
    "csc": sparse.csc_array,
    "duplicates and stored zeros": lambda X: sparse.csr_array(
        (
            np.hstack([X, X]).ravel() / 2,
            np.tile(np.arange(5), 2 * len(X)),
            10 * np.arange(len(X) + 1),
        )
    ),
    "pandas": pd.DataFrame,
}


@pytest.mark.parametrize("added", FORMS)
@pytest.mark.parametrize("then", FORMS)
@pytest.mark.cluster
def test_equal_numbers_are_the_same_row_in_any_form(added, then):
    X, y = make_data("binary", 60)
    X = np.round(X) + 0.0
    model = make_model("binary").fit(FORMS[added](X[:40]), y[:40])
    model.partial_unfit(FORMS[then](X[:5]), y[:5]).partial_fit(FORMS[then](X[40:]), y[40:])
    model.partial_unfit(FORMS[added](X[35:45]), y[35:45])
    kept = np.r_[5:35, 45:60]
    assert true_gap(model, X[kept], y[kept]) <= 1e-4


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_and_their_columns_are_accepted(frame):
    table = frame({"a": [0.0, 1, 2, 3], "b": [1, 0, 1, 5], "y": list("nnyy"), "id": list("pqrs")})
    X = table[["a", "b"]]
    model = make_model("binary").fit(X, table["y"], table["a"] + 1, sample_ids=table["id"])
    model.partial_unfit(X[:1], table["y"][:1])
    assert model.feature_names_in_.tolist() == ["a", "b"]
    assert model.sample_ids_.tolist() == ["q", "r", "s"]
    assert model.predict(X[1:]).tolist() == ["n", "y", "y"]


@pytest.mark.cluster
def test_by_value_removes_the_newest_equal_row_whatever_its_weight():
    model = make_model("regression")
    model.fit([[1], [2], [1], [1]], [5, 0, 5, 6], [1, 1, 9, 1], sample_ids=[0, 1, 0, 3])
    assert model.partial_unfit([[1]], [5]).sample_ids_.tolist() == [0, 1, 3]
    assert true_gap(model, np.array([[1], [2], [1]]), np.array([5, 0, 6])) <= 1e-4


def test_by_id_removes_every_row_with_it_across_calls():
    model = make_model("regression").fit([[2]], [2])
    model.partial_fit([[0], [1]], [0, 1], sample_ids=["a", "b"])
    model.partial_fit([[3], [4]], [3, 4], sample_ids=["a", "c"])
    assert model.partial_unfit(sample_ids=["a", "a"]).sample_ids_.tolist() == [None, "b", "c"]
    assert model.partial_unfit(sample_ids=["a"], missing="ignore").n_samples_ == 3
    with pytest.raises(ValueError, match="read-only"):
        model.sample_ids_[0] = "z"


@pytest.mark.parametrize(
    ("ids", "left"), [([1, 2], [1, 3, 3]), ([1], [2, 3, 3]), ({3, 4}, [1, 1, 2])]
)
@pytest.mark.cluster
def test_values_and_ids_together_must_both_match(ids, left):
    model = make_model("regression").fit(
        [[0], [1], [1], [0], [1]], [0] * 5, sample_ids=[1, 1, 2, 3, 3]
    )
    assert model.partial_unfit([[0], [1]], [0, 0], sample_ids=ids).sample_ids_.tolist() == left


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.cluster
def test_zero_weights_are_held_but_change_nothing(kind):
    X, y = make_data(kind)
    model = make_model(kind).partial_fit(X[:100] * 50, y[:100], sample_weight=np.zeros(100))
    assert model.optimality_gap() == 0
    assert model.predict(X).shape == y.shape
    assert true_gap(model.partial_fit(X[100:], y[100:]), X[100:], y[100:]) <= 1e-4
    assert model.n_samples_ == 300


def test_a_call_with_no_rows_does_nothing():
    X, y = make_data("binary")
    model = make_model("binary").partial_fit(X[:0], y[:0])
    assert not hasattr(model, "classes_")
    state = model.fit(X, y)._state
    model.partial_fit([], []).partial_unfit(X[:0], y[:0]).partial_unfit(sample_ids=[])
    assert model._state is state


def test_removing_every_row_leaves_it_unfitted_and_free_to_start_afresh():
    X, y = make_data("binary")
    model = make_model("binary").fit(X, y).partial_unfit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    assert model.partial_fit([[0], [1]], ["a", "b"]).predict([[1]]).tolist() == ["b"]


def test_the_window_keeps_the_newest_rows_and_can_be_narrowed():
    X, y = make_data("regression", 30)
    model = make_model("regression", max_samples=10).fit(X[:15], y[:15], sample_ids=range(15))
    model.partial_unfit(sample_ids=[6]).partial_fit(X[15:18], y[15:18], sample_ids=range(15, 18))
    assert model.sample_ids_.tolist() == list(range(8, 18))
    model.set_params(max_samples=4).partial_unfit(sample_ids=[8, 16])
    assert model.sample_ids_.tolist() == [13, 14, 15, 17]
    assert true_gap(model, X[model.sample_ids_], y[model.sample_ids_]) <= 1e-4


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("solver", ["auto", "csvrg-pl"])
@pytest.mark.cluster
def test_changing_an_array_after_passing_it_changes_nothing(form, solver):
    X, y = make_data("multioutput")
    models = []
    for spoil in (True, False):
        model = make_model("multioutput", solver=solver)
        for rows in (slice(0, 200), slice(200, 250), slice(250, 300)):
            x, target, weight = form(X[rows]), y[rows].copy(), np.ones(len(y[rows]))
            model.partial_fit(x, target, sample_weight=weight)
            for array in (x.data if sparse.issparse(x) else x, target, weight) * spoil:
                array[:] = 7
        models.append(model.partial_unfit(X[190:260], y[190:260]))
    assert_array_equal(*map(flat_weights, models))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("solver", ["auto", "csvrg-pl", "sgd"])
def test_forget_retrain_gives_the_weights_of_a_fresh_fit(kind, solver):
    X, y = make_data(kind)
    weight = np.linspace(0.1, 2, 300)
    model = make_model(kind, solver=solver, forget="retrain")
    model.partial_fit(X[:1], y[:1], sample_weight=weight[:1])
    model.partial_fit(X[1:], y[1:], sample_weight=weight[1:]).partial_unfit(X[:9], y[:9])
    fresh = make_model(kind, solver=solver).fit(X[9:], y[9:], weight[9:])
    assert_array_equal(flat_weights(model), flat_weights(fresh))


@pytest.mark.parametrize("params", [{"alpha": 0.5}, {"fit_intercept": False}, {"tol": 1e-10}])
@pytest.mark.parametrize("kind", KINDS)
def test_a_new_parameter_takes_effect_at_the_next_call(kind, params):
    X, y = make_data(kind, 3000)
    model = make_model(kind).fit(X[:2800], y[:2800]).partial_fit(X[2800:2990], y[2800:2990])
    assert true_gap(model.set_params(**params).partial_fit(X[2990:], y[2990:]), X, y) <= model.tol
