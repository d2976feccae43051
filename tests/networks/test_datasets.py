"""Rows as users bring them: torch data sets, pixels of several types, and padded sequences."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from cfsm_sklearn import CSVRGClassifier, CSVRGRegressor
from cfsm_sklearn.modules import MLP
from tests.helpers import reloaded

IMAGES = np.random.default_rng(0).integers(256, size=(12, 3, 4, 5), dtype=np.uint8)
LABELS = np.arange(12) % 2


class Items(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 12

    def __getitem__(self, place):
        return self.read(place)


class Streamed(IterableDataset):
    def __iter__(self):
        buffer = np.empty_like(IMAGES[0])
        for buffer[:], label in zip(IMAGES, LABELS, strict=True):
            yield buffer, label


def network(module=MLP):
    return CSVRGClassifier(module, max_epochs=1, n_steps=1, random_state=0)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(torch.tensor(IMAGES), torch.tensor(LABELS)),
        Items(lambda i: (Image.fromarray(IMAGES[i].transpose(1, 2, 0)), i % 2)),
        Streamed(),
    ],
)
def test_a_dataset_gives_the_model_that_its_arrays_do(dataset):
    expected = network().fit(IMAGES, LABELS).partial_fit(IMAGES, LABELS).predict_proba(IMAGES)
    model = network().fit(dataset).partial_fit(dataset)
    assert_array_equal(model.predict_proba(dataset), expected)
    assert model.partial_unfit(dataset).n_samples_ == 12


def test_a_linear_model_takes_one_too_and_y_overrides_its_targets():
    dataset = TensorDataset(x := torch.arange(12.0)[:, None], 2 * x[:, 0])
    assert_allclose(CSVRGRegressor().fit(dataset).predict(dataset), 2 * x[:, 0], atol=0.01)
    assert_allclose(CSVRGRegressor().fit(dataset, -x[:, 0]).coef_, [-1], atol=0.01)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Items(lambda i: (IMAGES[i, :, : 2 + i % 2], i % 2)), "Item 1 .* resizes"),
        (Items(lambda i: (IMAGES[i] / 255 if i else IMAGES[i], i % 2)), "one type"),
        (Items(lambda i: (IMAGES[i], i % 2, i)), "3 parts"),
        (Items(lambda i: IMAGES[i]), "y"),
        (DataLoader(Streamed()), r"\.dataset"),
    ],
)
def test_a_dataset_that_is_not_rows_and_targets_is_refused(dataset, message):
    with pytest.raises(ValueError, match=message):
        network().fit(dataset)


def test_photos_are_labelled_by_their_folders_names_whichever_folders_a_root_has(tmp_path):
    for root, names in (("monday", ["black", "white"]), ("tuesday", ["white"])):
        for name in names:
            (tmp_path / root / name).mkdir(parents=True)
            Image.new("RGB", (2, 2), name).save(tmp_path / root / name / "0.png")
    monday, tuesday = ImageFolder(tmp_path / "monday"), ImageFolder(tmp_path / "tuesday")
    model = CSVRGClassifier(MLP, random_state=0).fit(monday).partial_fit(tuesday)
    model.partial_fit(Subset(tuesday + monday, [1, 0]))
    assert model.held_rows().y.tolist() == ["black", "white", "white", "black", "white"]
    assert model.score(tuesday) == 1
    monday.target_transform = lambda number: number + 5
    assert network().fit(monday).classes_.tolist() == [5, 6]


def test_a_random_transform_is_pointed_to_augment():
    with pytest.warns(UserWarning, match="augment"):
        network().fit(Items(lambda i: (torch.rand(3), i % 2)))


@pytest.mark.parametrize("first", ["uint8", "int64", "float32"])
def test_another_type_of_number_means_the_same_pixels_or_is_refused(first):
    model = network().fit(IMAGES.astype(first), LABELS)
    expected = model.predict_proba(IMAGES.astype(first))
    for later in ("uint8", "int16", "float64"):
        if {first, later} in ({"uint8", "float64"}, {"float32", "uint8"}):
            for call in (model.predict, lambda X: model.partial_fit(X, LABELS)):
                with pytest.raises(ValueError, match="first images were"):
                    call(IMAGES.astype(later))
        else:
            assert_array_equal(model.predict_proba(IMAGES.astype(later)), expected)


class MaskedSum(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, steps, gaps, attention_mask):
        both = torch.cat([steps, gaps[..., None]], dim=2)
        return super().forward((both * attention_mask[..., None]).sum(dim=1))


@pytest.mark.parametrize("mask_type", [bool, float])
def test_sequences_of_floats_may_be_padded_to_any_length(mask_type):
    values = np.random.default_rng(0).normal(size=(12, 9, 4))

    def padded(width):
        mask = np.arange(width) < 1 + np.arange(12)[:, None] % 5
        steps = values[:, :width] * mask[..., None]
        return {
            "steps": steps[..., :3],
            "gaps": steps[..., 3],
            "attention_mask": mask.astype(mask_type),
        }

    model = reloaded(network(MaskedSum).fit(padded(6), LABELS))
    for name, held in model.held_rows().X.items():
        assert_array_equal(held, padded(6)[name])
    model.partial_fit(Items(lambda i: {k: v[i] for k, v in padded(9).items()} | {"labels": i % 2}))
    assert_allclose(model.predict_proba(padded(5)), model.predict_proba(padded(8)), atol=1e-6)
    assert model.partial_unfit(padded(7), LABELS).n_samples_ == 12
