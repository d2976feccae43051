import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from cfsm_sklearn import CSVRGRegressor
from tests.helpers import flat_weights, make_data, make_model, reloaded

X, Y = make_data("binary", 40, 2)
FRAME = pd.DataFrame(X, columns=["a", "b"])
ROWS, LABELS = FRAME[:2], Y[:2]

BAD_ROWS = [
    ({"X": ROWS * np.nan}, "NaN"),
    ({"X": ROWS + np.inf}, "infinity"),
    ({"X": ROWS * 1e200}, "too large"),
    ({"X": ROWS.assign(a="text")}, "could not convert"),
    ({"y": None}, "requires y"),
    ({"y": [0, 1, 1]}, "inconsistent numbers"),
    ({"y": [0, np.nan]}, "NaN"),
    ({"y": [0, None]}, "none missing"),
    ({"y": [0, "a"]}, "Mixed label types"),
    ({"y": np.array([0, "a"], object)}, "Mixed label types"),
    ({"y": [0.5, 1]}, "continuous"),
    ({"y": [[0, 1], [2, 0]]}, "1d array|only 0 and 1"),
    ({"classes": ["a", "b"]}, "Mixed label types"),
    ({"classes": np.arange(20_000)}, "limit is 10,000"),
    ({"sample_weight": [1, -1]}, "Negative values in sample_weight"),
    ({"sample_weight": [1, np.nan]}, "sample_weight contains NaN"),
    ({"sample_weight": [1]}, "sample_weight has 1"),
    ({"sample_ids": [1]}, "sample_ids has 1"),
    ({"sample_ids": [1, "a"]}, "mixes integers and strings"),
    ({"sample_ids": [1.5, 2]}, "integers or strings"),
    ({"sample_ids": {1, 2}}, "has no order"),
    ({"sample_ids": "ab"}, "not one id"),
]
BAD_CALLS = [
    *(
        (method, {"X": ROWS, "y": LABELS, **arguments}, message)
        for method in ("fit", "partial_fit")
        for arguments, message in BAD_ROWS
    ),
    ("fit", {"X": ROWS[:0], "y": []}, "0 sample"),
    ("fit", {"X": ROWS, "y": LABELS, "sample_weight": [0, 0]}, "weight is zero"),
    ("partial_fit", {"X": ROWS[["b", "a"]], "y": LABELS}, "same order"),
    ("partial_fit", {"X": ROWS[["a"]], "y": LABELS}, "missing:\n- b"),
    ("partial_fit", {"X": ROWS, "y": ["a", "b"]}, "Mixed label types"),
    ("partial_fit", {"X": ROWS, "y": LABELS, "sample_ids": ["a", "b"]}, "have integer ids"),
    ("partial_unfit", {}, "needs both X and y"),
    ("partial_unfit", {"X": ROWS}, "needs both X and y"),
    ("partial_unfit", {"X": ROWS[["b", "a"]], "y": LABELS}, "same order"),
    ("partial_unfit", {"X": ROWS, "y": [Y[0], 1 - Y[1]]}, "1 of the 2 rows.* row 1 of X"),
    ("partial_unfit", {"X": ROWS, "y": [7, 7]}, "2 of the 2 rows.* row 0 of X"),
    ("partial_unfit", {"X": FRAME.iloc[[0, 0]], "y": Y[[0, 0]]}, "1 of the 2 rows"),
    ("partial_unfit", {"sample_ids": [0, 99, 98]}, r"2 of the 3 ids.*\[1\] = 99"),
    ("partial_unfit", {"sample_ids": ["0"], "missing": "ignore"}, "have integer ids"),
    ("partial_unfit", {"sample_ids": [0], "missing": "skip"}, "missing must be"),
]


@pytest.mark.parametrize(("method", "arguments", "message"), BAD_CALLS)
def test_bad_input_names_its_cause_and_changes_nothing(method, arguments, message):
    model = make_model("binary").fit(FRAME, Y, sample_ids=range(40))
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(**arguments)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones((1, 3)), [0.0], "3 features.*expecting 2"),
        ([[1, np.nan]], [0.0], "NaN"),
        ([[1, np.inf]], [0.0], "infinity"),
        ([[1.0, 1]], [np.inf], "y contains infinity"),
        ([[1.0, 1]], [[1.0, 2]], "2 targets a row"),
    ],
)
def test_the_quick_path_for_plain_arrays_refuses_the_same(form, x, y, message):
    model = make_model("regression").fit(X, Y)
    for method in (model.partial_fit, model.partial_unfit):
        with pytest.raises(ValueError, match=message):
            method(form(np.array(x)), np.array(y))
    assert model.n_samples_ == 40


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("alpha", value) for value in (-1, np.nan, "1", None)],
        *[("class_weight", value) for value in ("even", {0: -1}, {"0": 2})],
        *[("max_samples", value) for value in (0, 2.5, True)],
        *[(name, 0) for name in ("tol", "max_epochs", "n_steps", "batch_size", "lr")],
        *[(name, "?") for name in ("solver", "lr_schedule", "forget", "fit_intercept")],
        *[(name, -1) for name in ("refresh_fraction", "random_state", "verbose")],
        ("n_steps", lambda stage: 0.5),
        ("lr_schedule", lambda step: np.nan),
    ],
)
def test_a_bad_parameter_is_named_and_changes_nothing(name, value):
    model = make_model("binary", solver="sgd").fit(X, Y)
    before = flat_weights(model)
    for method in (model.partial_fit, model.partial_unfit):
        model.set_params(**{name: value})
        with pytest.raises(ValueError, match=name):
            method(X[:2], Y[:2])
    assert model.n_samples_ == 40
    assert (flat_weights(model) == before).all()


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_classes", "message"),
    [
        (3000, 2, 3000, "column of ids"),
        (50_000, 2, 20_000, "limit is 10,000"),
        (1000, 10**6, 500, "limit of 100,000,000 weights"),
        (100_000, 2, 5000, "limit of 250,000,000"),
    ],
)
def test_a_call_past_a_limit_is_refused_before_it_allocates(n_rows, n_features, n_classes, message):
    rows, labels = sparse.csr_array((n_rows, n_features)), np.arange(n_rows) % n_classes
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        make_model("multiclass").fit(rows, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6


@pytest.mark.parametrize("kind", ["binary", "regression"])
@pytest.mark.parametrize(
    "square",
    [
        lambda n: np.broadcast_to(np.int8(0), (n, n)),
        lambda n: pd.DataFrame(np.broadcast_to(np.int8(0), (n, n)), copy=False),
        lambda n: [[0] * n] * n,
        sparse.eye_array,
    ],
    ids=["array", "frame", "lists", "sparse"],
)
def test_a_y_past_the_limit_is_refused_before_it_is_read(square, kind):
    rows, y, model = np.zeros((20_000, 1)), square(20_000), make_model(kind).fit([[0], [1]], [0, 1])
    tracemalloc.start()
    for method in (model.fit, model.partial_fit, model.partial_unfit):
        with pytest.raises(ValueError, match=r"y has the shape \(20000, 20000\).*250,000,000"):
            method(rows, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


def test_named_targets_in_another_order_are_refused():
    model = reloaded(CSVRGRegressor().fit(X, FRAME))
    with pytest.raises(ValueError, match=r"order of the targets held: \['a', 'b'\]"):
        model.partial_fit(X, FRAME[["b", "a"]])
    assert model.partial_fit(X, FRAME).partial_fit(X, X).n_samples_ == 120
