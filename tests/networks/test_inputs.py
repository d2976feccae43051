import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import sparse
from torch import nn

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn.modules import MLP, Conv4
from tests.helpers import make_data, make_model, reloaded

X, Y = make_data("binary", 100)


class Recorder(nn.Module):
    seen = None

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, x=None, **columns):
        Recorder.seen = columns or x
        return self.bias.expand(len(next(iter(columns.values())) if columns else x), 2)


@pytest.mark.parametrize(
    "form", [pd.DataFrame, sparse.csr_matrix, torch.tensor, np.float32, np.ndarray.tolist]
)
@pytest.mark.parametrize("labels", [np.int32, torch.tensor, lambda y: np.array(["a", "b"])[y]])
def test_every_form_of_the_same_rows_trains_the_same_model(form, labels):
    def train(x, y):
        model = make_model("binary", module=lambda: nn.Linear(5, 2), n_steps=5)
        return model.partial_fit(x, y).partial_unfit(x[:9], y[:9]).predict_proba(x)

    assert_allclose(train(form(X), labels(Y)), train(X, Y), atol=1e-6)


@pytest.mark.parametrize("shape", [(100,), (100, 1)])
@pytest.mark.parametrize("flat_output", [True, False])
def test_regression_targets_are_never_broadcast(shape, flat_output):
    y = (X @ np.arange(5.0) / 10).reshape(shape)
    module = nn.Sequential(nn.Linear(5, 1), nn.Flatten(0) if flat_output else nn.Identity())
    model = CSVRGRegressor(module, lr=0.05).fit(X, y)
    assert_allclose(model.predict(X), y, atol=0.02, strict=True)


@pytest.mark.parametrize(
    ("outputs", "ending", "criterion"),
    [
        (2, nn.Softmax(1), None),
        (2, nn.LogSoftmax(1), None),
        (2, nn.LogSoftmax(1), nn.NLLLoss),
        (2, nn.Softmax(1), nn.NLLLoss()),
        (1, nn.Identity(), None),
        (1, nn.Flatten(0), nn.BCEWithLogitsLoss),
        (1, nn.Sequential(nn.Sigmoid(), nn.Flatten(0)), None),
        (1, nn.Sigmoid(), nn.BCELoss),
    ],
)
def test_any_ending_gives_the_probabilities_of_logistic_regression(outputs, ending, criterion):
    module = nn.Sequential(nn.Linear(5, outputs), ending)
    model = CSVRGClassifier(
        module, criterion=criterion, alpha=0, solver="sgd", lr=1, max_epochs=300
    )
    expected = CSVRGClassifier(alpha=0).fit(X, Y).predict_proba(X)
    assert_allclose(reloaded(model.fit(X, Y)).predict_proba(X), expected, atol=0.02)


def test_byte_images_are_held_as_bytes_and_scaled_before_augment():
    images, seen = np.full((4, 1, 2, 2), 51, np.uint8), []
    model = CSVRGClassifier(Recorder, augment=lambda x: seen.append(x) or x)
    model.partial_fit(images, [0, 1, 0, 1]).partial_fit(images.astype(int), [0, 1, 0, 1])
    assert model._state.training.rows.values("x").dtype == np.uint8
    assert all(torch.allclose(x, torch.tensor(0.2)) for x in seen)
    with pytest.raises(ValueError, match="first images were uint8"):
        model.partial_fit(images / 255, [0, 1, 0, 1])
    with pytest.raises(ValueError, match=r"shape \(1, 1, 2\)"):
        model.partial_fit(images[:, :, :1], [0, 1, 0, 1])
    assert model.partial_unfit(images, [0, 1, 0, 1]).n_samples_ == 4


def test_a_users_module_gets_integers_unchanged():
    CSVRGClassifier(Recorder).partial_fit(np.array([[300, 2], [3, 4]], np.int32), [0, 1])
    assert (Recorder.seen.dtype, Recorder.seen.max()) == (torch.int32, 300)


@pytest.mark.parametrize("left", [False, True])
def test_dicts_may_change_their_padding_from_call_to_call(left):
    def padded(rows, width):
        ids = torch.tensor(
            [[9] * (width - len(r)) + r if left else (r + [9] * width)[:width] for r in rows]
        )
        return {
            "input_ids": ids,
            "attention_mask": 1 * (ids != 9),
            "size": [len(r) / 2 for r in rows],
        }

    model = CSVRGClassifier(Recorder).partial_fit(padded([[1], [2, 3]], 2), [0, 1])
    model = reloaded(model.partial_fit(padded([[4, 5, 6], [7]], 8), [0, 1]))
    model.partial_unfit(padded([[2, 3], [7]], 5), [1, 1]).predict(padded([[1], [4, 5, 6]], 6))
    assert Recorder.seen["input_ids"].shape == (2, 6)
    assert model.n_samples_ == 2
    for name, values in padded([[1], [4, 5, 6]], 8).items():
        assert model.held_rows().X[name].tolist() == np.asarray(values).tolist()
    with pytest.raises(ValueError, match="keys"):
        model.partial_fit({"input_ids": [[1]]}, [0])


@pytest.mark.parametrize(
    ("module", "rows", "message"),
    [
        (Conv4, np.zeros((2, 8, 8, 3)), "transpose"),
        (Conv4, np.zeros((2, 64)), "takes images"),
        (Conv4, np.full((2, 8, 8), np.nan), "NaN"),
        (MLP, ["some", "text"], "takes numbers"),
        (Recorder, ["text", None], "row 1 is None"),
        (Recorder, {"a": [1, 2], "b": [1]}, "one number of rows"),
        (Recorder, {"a": [[1, 2], [1]]}, "padded to one length"),
    ],
)
def test_rows_that_do_not_suit_the_module_get_a_clear_error(module, rows, message):
    with pytest.raises(ValueError, match=message):
        CSVRGClassifier(module).fit(rows, [0, 1])


@pytest.mark.parametrize(
    ("classes", "batches", "outputs"),
    [
        (["c", "b"], [["c"], ["a"]], ("b", "c", "a")),
        (None, [[2], [-1, 0]], (0, -1, 2)),
        (None, [[7], [0, 2]], (7, 0, 2)),
        (None, [["z"], ["b", "a"]], ("z", "a", "b")),
    ],
)
def test_a_users_module_keeps_each_labels_output(classes, batches, outputs):
    module = nn.Linear(3, 3, bias=False)
    module.weight.data = torch.eye(3)
    model = CSVRGClassifier(module, lr=1e-9, unknown_classes="add")
    for labels in batches:
        model.partial_fit(np.ones((len(labels), 3)), labels, classes)
    model.partial_unfit(np.ones((1, 3)), batches[0])
    model.partial_fit(np.ones((3, 3)), list(outputs))
    assert model.predict(np.eye(3)).tolist() == list(outputs)
    with pytest.raises(ValueError, match="none is left for the label"):
        model.partial_fit(np.ones((1, 3)), [outputs[0] * 9 or 9])


def test_our_modules_grow_and_shrink_with_the_classes_and_keep_what_they_knew():
    model = make_model("binary", module=MLP).fit(X, np.array(["k", "z"])[Y])
    before = model.decision_function(X)
    model.set_params(lr=1e-12, unknown_classes="add").partial_fit(X[:2], ["a", "m"], classes=["zz"])
    scores = model.decision_function(X)
    assert_allclose(scores[:, 3] - scores[:, 1], before, atol=1e-8)
    assert not model.predict_proba(X)[:, 4].any()
    assert model.partial_unfit(X[:2], ["a", "m"]).module_.head.out_features == 3


def test_one_of_our_modules_can_start_another_estimator_and_grow_there():
    first = make_model("binary", module=MLP).fit(X, Y)
    second = make_model("binary", module=first.module_, lr=1e-12).partial_fit(X[:3], [0, 1, 2])
    scores = reloaded(second).decision_function(X)
    assert_allclose(scores[:, 1] - scores[:, 0], first.decision_function(X), atol=1e-8)


def test_a_users_module_trains_on_the_width_that_it_was_given():
    CSVRGClassifier(Recorder).partial_fit({"input_ids": [[1, 0, 0, 0], [2, 3, 0, 0]]}, [0, 1])
    assert Recorder.seen["input_ids"].shape == (2, 4)


def test_bytes_are_the_same_numbers_as_the_integers_held():
    images = np.arange(16).reshape(4, 2, 2) * 10
    model = CSVRGClassifier(MLP).partial_fit(images, [0, 0, 1, 1])
    assert_allclose(model.predict_proba(images.astype(np.uint8)), model.predict_proba(images))
    assert model.partial_unfit(images[:1].astype(np.uint8), [0]).n_samples_ == 3


class Squeezing(nn.Linear):
    def forward(self, x):
        self.kept = [super().forward(x)]
        return self.kept[0].squeeze()


UNUSUAL = {
    "squeezes one output": (Squeezing(5, 1), X),
    "squeezes three": (Squeezing(5, 3), X),
    "spectral norm": (nn.utils.spectral_norm(nn.Linear(5, 2)), X),
    "lazy": (nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2)), X),
    "one of ours inside": (nn.Sequential(MLP(5, n_outputs=4), nn.Linear(4, 2)), X),
    "sparse gradients": (nn.EmbeddingBag(2, 2, sparse=True), 1 * (X > 0)),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_modules_train_predict_one_row_and_reload(name):
    module, rows = UNUSUAL[name]
    model = CSVRGClassifier(module, n_steps=2).partial_fit(rows[:1], Y[:1]).partial_fit(rows, Y)
    model.partial_fit(rows, Y)
    expected = model.predict_proba(rows)[:1]
    model = reloaded(model)
    assert_allclose(model.predict_proba(rows[:1]), expected, atol=1e-6, strict=True)


def rows_seen(model, *calls):
    """Each distinct row that the module is given while these calls train it, and then predict."""
    seen = {True: set(), False: set()}

    def note(module, _, columns):
        lines = zip(*(values.tolist() for _, values in sorted(columns.items())), strict=True)
        kinds = [values.dtype for _, values in sorted(columns.items())]
        seen[module.training] |= {repr((line, kinds)) for line in lines}

    model.module.register_forward_pre_hook(note, with_kwargs=True)
    for columns in calls:
        model.partial_fit(columns, np.arange(len(next(iter(columns.values())))) % 2)
    seen[False].clear()
    for columns in calls:
        model.predict(columns)
    return seen[True], seen[False]


DICTS = {
    "left padding after none": [
        {"input_ids": [[1, 2, 3], [4, 5, 6]], "attention_mask": [[1, 1, 1]] * 2},
        {"input_ids": [[7, 7, 1], [7, 2, 3]], "attention_mask": [[0, 0, 1], [0, 1, 1]]},
    ],
    "widths and sides that vary": [
        {"input_ids": [[1, 9], [4, 5]], "attention_mask": [[1, 0], [1, 1]]},
        {"input_ids": [[8, 8, 1, 8], [2, 3, 9, 9]], "attention_mask": [[0, 0, 1, 0], [1, 1, 0, 0]]},
    ],
    "gaps in a mask of booleans, beside floats": [
        {"x": [[0.5, -9, 2], [-9, 1, -9]], "attention_mask": np.array([[1, 0, 1], [0, 1, 0]], bool)}
    ],
    "values under the padding": [
        {"positions": [[0, 1, 2], [0, 1, 2]], "attention_mask": [[1, 0, 0], [0, 0, 0]]}
    ],
    "no mask, and a pad that is not 0": [
        {"input_ids": [[0, 4, 2, 1], [0, 5, 2, 0]]},
        {"input_ids": [[0, 4, 4, 4, 4, 2], [0, 2, 1, 1, 1, 1]]},
    ],
    "small integers, and whole floats": [
        {"code": np.int8([3, 4]), "size": [0.5, 1.5]},
        {"code": [5.0, 6.0], "size": np.uint8([1, 2])},
    ],
}


@pytest.mark.parametrize("name", DICTS)
def test_a_module_gets_a_dicts_rows_as_given_in_training_and_prediction(name):
    trained, predicted = rows_seen(CSVRGClassifier(Recorder()), *DICTS[name])
    assert trained == predicted
    assert len(trained) == 2 * len(DICTS[name])


def test_padding_does_not_count_in_a_removal(storage):
    left, right = (
        {"input_ids": [ids], "attention_mask": [[int(i != 9) for i in ids]]}
        for ids in ([9, 9, 4, 5], [4, 5, 9])
    )
    model = make_model("binary", module=Recorder).partial_fit(
        DICTS["widths and sides that vary"][1], [0, 1]
    )
    assert reloaded(model.partial_fit(left, [1])).partial_unfit(right, [1]).n_samples_ == 2


@pytest.mark.parametrize("dtype", ["category", "Int64", "Int8", "int8", "uint16"])
def test_a_frame_of_ids_reaches_an_embedding(dtype):
    ids = np.random.default_rng(0).integers(3, 9, size=(60, 2))
    frame, y = pd.DataFrame(ids).astype(dtype), ids[:, 0] % 2
    models = [
        make_model("binary", module=lambda: nn.EmbeddingBag(9, 2), max_epochs=2) for _ in "ab"
    ]
    expected = models[0].fit(ids, y).predict_proba(ids)
    for rows in (frame, ids.astype(float)):
        assert_allclose(models[1].fit(frame, y).predict_proba(rows), expected)


def test_whole_numbers_reach_a_module_that_was_trained_on_floats_as_floats():
    model = CSVRGClassifier(nn.Linear(5, 2), max_epochs=1).fit(X, Y)
    assert_allclose(
        model.predict_proba([[1, 2, 3, 4, 5]]), model.predict_proba([np.arange(1.0, 6)])
    )


class Ending(nn.Linear):
    def __init__(self, ending, n_outputs):
        super().__init__(5, n_outputs)
        self.ending = ending
        self.weight.data.zero_(), self.bias.data.fill_(0.5)

    def forward(self, x):
        return self.ending(super().forward(x))


@pytest.mark.parametrize(
    ("ending", "n_outputs", "meaning"),
    [
        (lambda z: z, 1, "logits"),
        (lambda z: z, 2, "logits"),  # it starts at (0.5, 0.5)
        (lambda z: z.relu(), 2, "logits"),
        (lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6).double(), 1, "sigmoid"),
        (lambda z: 1 / (1 + (-z).exp()), 1, "sigmoid"),
        (lambda z: (z - 0.5).sigmoid(), 2, "sigmoid"),
        (lambda z: z.softmax(1).clamp(min=1e-4), 3, "softmax"),
    ],
)
def test_an_ending_is_known_by_what_it_gives(ending, n_outputs, meaning):
    model = make_model("binary", module=Ending(ending, n_outputs), lr=1e-9, max_epochs=1).fit(X, Y)
    assert model.net_.ending_ == meaning
    assert model.module_.weight.abs().max() < 1e-6
