"""A pipeline encodes each row once, and never mixes two encoders' features."""

import copy
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from cfsm_sklearn import CSVRGClassifier, load, make_incremental_pipeline, save
from cfsm_sklearn.forgetting import certified_release
from cfsm_sklearn.model_selection import cross_validate
from cfsm_sklearn.modules import FrozenEncoder
from cfsm_sklearn.modules._photos import PhotoNetwork
from tests.helpers import reloaded
from tests.networks.test_encoder import publish_text, publish_vision

RNG = np.random.default_rng(0)
IMAGES, Y = RNG.integers(256, size=(30, 3, 8, 8), dtype=np.uint8), np.arange(30) % 3
TEXTS = [" ".join(RNG.choice(list("abcdefgh"), 6)) for _ in range(30)]
IDS, GAIN = np.arange(30), 1


class Own(torch.nn.Conv2d):
    def forward(self, x):
        return squash(super().forward(x))


def squash(x):
    return (GAIN * x).tanh()


@pytest.fixture
def encoded(monkeypatch):
    """The number of rows in each run of a network."""
    counts, encode = [], FrozenEncoder._encode
    monkeypatch.setattr(
        FrozenEncoder, "_encode", lambda self, rows: counts.append(len(rows)) or encode(self, rows)
    )
    return counts


def make_head(**params):
    return CSVRGClassifier(loss="squared_error", C=1, **params)


def make_case(kind, folder):
    if kind in ("module", "scaled", "reduced"):
        after = {"module": [], "scaled": [StandardScaler()], "reduced": [PCA(2)]}[kind]
        return [FrozenEncoder(Own(3, 1, 4, 4)), *after], IMAGES
    encoder = FrozenEncoder(publish_text(folder))
    if kind == "texts":
        return [encoder], np.array(TEXTS, object)
    frame = pd.DataFrame({"title": TEXTS, "body": TEXTS[::-1], "price": RNG.normal(size=30)})
    parts = (encoder, "title"), (encoder, ["body"]), (StandardScaler(), ["price"])
    return [make_column_transformer(*parts)], frame


@pytest.mark.parametrize("kind", ["module", "scaled", "reduced", "texts", "columns"])
def test_each_row_is_encoded_once(kind, encoded, tmp_path):
    steps, X = make_case(kind, tmp_path / "encoder")
    model = make_incremental_pipeline(*steps, make_head()).fit(X[:20], Y[:20], sample_ids=IDS[:20])
    model.partial_unfit(sample_ids=[0]).partial_fit(X[20:25], Y[20:25], sample_ids=IDS[20:25])
    save(model.partial_unfit(X[1:2], Y[1:2]).refit(), tmp_path / "saved")
    model = load(tmp_path / "saved").partial_unfit(sample_ids=[2])
    model = reloaded(model).partial_fit(X[25:], Y[25:], sample_ids=IDS[25:])
    model = copy.deepcopy(model).set_params(csvrgclassifier__forget="retrain")
    model.partial_unfit(sample_ids=[3]).without_data()
    certified_release(model, epsilon=1, delta=1e-6)
    each = 2 if kind == "columns" else 1
    assert sum(encoded) == 30 * each
    cross_validate(model, X, Y, cv=3)
    assert sum(encoded) <= 34 * each  # only the rows that were removed
    peer = make_pipeline(*steps, make_head()).fit(X[4:], Y[4:])
    assert_allclose(model.decision_function(X), peer.decision_function(X), atol=1e-3)


@pytest.mark.parametrize("forget", ["auto", "retrain"])
def test_features_leave_with_their_row_and_are_never_shipped(forget):
    model = make_incremental_pipeline(FrozenEncoder(Own(3, 1, 4, 4)), make_head(forget=forget))
    features = model.fit(IMAGES, Y, sample_ids=IDS)[0].transform(IMAGES)
    saved = pickle.dumps(model.partial_unfit(sample_ids=[5]))
    assert [one.tobytes() in saved for one in features] == list(IDS != 5)
    assert features[0].tobytes() not in pickle.dumps(model.without_data())


@pytest.fixture
def photos(tmp_path):
    publish_vision(tmp_path / "encoder")
    paths = [tmp_path / f"{number}.png" for number in IDS]
    for path, pixels in zip(paths, IMAGES, strict=True):
        Image.fromarray(pixels.transpose(1, 2, 0)).resize((9 + len(path.name), 8)).save(path)
    return make_incremental_pipeline(FrozenEncoder(tmp_path / "encoder"), make_head()), paths


@pytest.mark.parametrize(
    "form", [str, lambda path: path, Image.open, lambda p: np.array(Image.open(p))]
)
def test_photos_in_any_form_outlive_their_files(form, photos, encoded, tmp_path):
    model, paths = photos
    expected = clone(model).fit(paths[2:], Y[2:])[-1].coef_
    X = list(map(form, paths))
    model.fit(X[:20], Y[:20], sample_ids=IDS[:20]).partial_fit(X[20:], Y[20:], sample_ids=IDS[20:])
    for path in paths:
        path.unlink()
    save(model.partial_unfit(X[:1], Y[:1]), tmp_path / "saved")
    model = load(tmp_path / "saved").partial_unfit(sample_ids=[1]).refit()
    assert sum(encoded) == 28 + 30
    assert_allclose(model[-1].coef_, expected, atol=1e-4)


def test_one_path_may_be_used_for_many_photos(photos):
    model, paths = photos
    expected, upload = clone(model).fit(paths[:6], Y[:6])[-1].coef_, paths[0].with_name("new.png")
    for row in range(6):
        model.partial_fit([str(paths[row].replace(upload))], Y[row : row + 1])
    assert_allclose(model.refit()[-1].coef_, expected, atol=1e-4)


@pytest.mark.parametrize("content", [None, b"no image", "half"])
def test_an_unreadable_file_is_named_and_changes_nothing(content, photos):
    model, paths = photos
    whole = paths[7].read_bytes()
    paths[7].unlink()
    if content:
        paths[7].write_bytes(whole[:150] if content == "half" else content)
    for n_held in (0, 5):
        with pytest.raises(ValueError, match=r"7\.png"):
            model.partial_fit(paths[5:9], Y[5:9])
        assert getattr(model, "n_samples_", 0) == n_held
        model.partial_fit(paths[:5], Y[:5])


def test_a_missing_file_is_found_before_any_photo_is_encoded(photos, monkeypatch):
    model, paths = photos
    model.set_params(frozenencoder__batch_size=2).fit(paths[:5], Y[:5])
    paths[-1].unlink()
    monkeypatch.setattr(PhotoNetwork, "encode", lambda *_: pytest.fail("It encoded a photo."))
    for call in (model.partial_fit, model.fit):
        with pytest.raises(ValueError, match=r"29\.png"):
            call(paths, Y)


def test_a_save_keeps_the_files_of_encodings_that_have_not_changed(tmp_path):
    X = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
    encoder = FrozenEncoder(torch.nn.Linear(3, 80_000, bias=False))
    model = make_incremental_pipeline(encoder, FunctionTransformer(keep_three), make_head())
    save(model.fit(X, Y, sample_ids=IDS), tmp_path)
    before = set(tmp_path.glob("*.array"))
    save(model.partial_unfit(sample_ids=[0]), tmp_path)
    assert len(before - set(tmp_path.glob("*.array"))) == 1 < len(before)


def keep_three(X):
    return X[:, :3]


def test_a_changed_encoder_is_refused_until_a_refit(encoded, tmp_path):
    model = make_incremental_pipeline(FrozenEncoder(publish_text(tmp_path)), make_head())
    saved = pickle.dumps(model.fit(TEXTS, Y, sample_ids=IDS))
    shipped = pickle.dumps(model.without_data())
    publish_text(tmp_path, seed=1)
    model = pickle.loads(saved).partial_unfit(sample_ids=[0])
    for call in (model.predict, pickle.loads(shipped).predict):
        with pytest.raises(ValueError, match=r"^The FrozenEncoder's model .* has changed"):
            call(TEXTS)
    with pytest.raises(ValueError, match=r"^The FrozenEncoder's model .* has changed"):
        model.partial_fit(TEXTS[:1], Y[:1], sample_ids=[0])
    assert_array_equal(model.refit()[-1].coef_, clone(model).fit(TEXTS[1:], Y[1:])[-1].coef_)
    model.set_params(frozenencoder__pooling="cls").partial_unfit(sample_ids=[1])
    assert_array_equal(model[-1].coef_, clone(model).fit(TEXTS[2:], Y[2:])[-1].coef_)


@pytest.mark.parametrize(
    "edit",
    [
        (Own, "forward", lambda self, x: -torch.nn.Conv2d.forward(self, x)),
        (sys.modules[__name__], "squash", lambda x: x.sin()),
        (sys.modules[__name__], "GAIN", 3),
    ],
)
def test_a_module_whose_code_has_changed_encodes_afresh(edit, monkeypatch):
    model = make_incremental_pipeline(FrozenEncoder(Own(3, 1, 4, 4)), make_head())
    saved = pickle.dumps(model.fit(IMAGES[:20], Y[:20]))
    monkeypatch.setattr(*edit)
    model = pickle.loads(saved).partial_fit(IMAGES[20:], Y[20:])
    assert_allclose(model[-1].coef_, clone(model).fit(IMAGES, Y)[-1].coef_, atol=1e-5)


@pytest.mark.parametrize("later", [IMAGES / 255, IMAGES.astype(np.float32), IMAGES.astype(int)])
def test_another_number_type_never_changes_the_pixels_held(later):
    model = make_incremental_pipeline(FrozenEncoder(Own(3, 1, 4, 4)), make_head())
    expected = clone(model).fit(IMAGES, Y)[-1].coef_
    model.fit(IMAGES[:20], Y[:20])
    if later.dtype.kind == "f":
        with pytest.raises(ValueError, match="uint8"):
            model.partial_fit(later[20:], Y[20:])
        later = IMAGES
    assert_allclose(model.partial_fit(later[20:], Y[20:]).refit()[-1].coef_, expected, atol=1e-5)
