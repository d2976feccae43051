"""``FrozenEncoder`` against the models' own libraries."""

import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.pipeline import make_pipeline
from torchvision.datasets import ImageFolder

from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import FrozenEncoder
from tests.helpers import reloaded

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
TEXTS = ["a B c", "", "h " * 150 + "a b " * 100, "d e f g", "b"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {**SIZES, "image_size": 32, "patch_size": 8}
CROP = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def publish_text(folder, seed=0, parts=(), pooling=None, settings=None, prompts=None):
    torch.manual_seed(seed)
    config = transformers.BertConfig(vocab_size=len(WORDS), intermediate_size=16, **SIZES)
    transformers.BertModel(config).save_pretrained(folder)
    vocab = {word: number for number, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocab, do_lower_case=False).save_pretrained(folder)
    if pooling is not None:
        kinds = ["Transformer", "Pooling", *parts]
        modules = [
            {"idx": n, "name": str(n), "path": str(n or ""), "type": kind}
            for n, kind in enumerate(f"sentence_transformers.models.{kind}" for kind in kinds)
        ]
        write_json(folder / "modules.json", modules)
        write_json(folder / "1" / "config.json", {"word_embedding_dimension": 16, **pooling})
        write_json(folder / "sentence_bert_config.json", settings or {})
        write_json(folder / "config_sentence_transformers.json", prompts or {})
    if "Dense" in parts:
        sizes = {"in_features": 16, "out_features": 5, "bias": True}
        write_json(folder / "2" / "config.json", sizes)
        torch.save(
            torch.nn.Linear(16, 5).state_dict(prefix="linear."), folder / "2/pytorch_model.bin"
        )
    return str(folder)


@pytest.mark.parametrize(
    "declared",
    [
        {},
        {"pooling": {"pooling_mode_cls_token": True}, "parts": ["Normalize"]},
        {"pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}},
        {"pooling": {"pooling_mode": ["lasttoken", "weightedmean", "mean_sqrt_len_tokens"]}},
        {
            "pooling": {},
            "parts": ["Dense", "Normalize"],
            "settings": {"max_seq_length": 200, "do_lower_case": True},
            "prompts": {"prompts": {"query": "g g "}, "default_prompt_name": "query"},
        },
    ],
)
def test_texts_get_what_sentence_transformers_gives(declared, tmp_path):
    folder = publish_text(tmp_path, **declared)
    again = str(tmp_path / "again")  # in the library's present format
    SentenceTransformer(folder, device="cpu").save(again, create_model_card=False)
    for name in (folder, again):
        expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
        assert_allclose(FrozenEncoder(name, batch_size=3).transform(TEXTS), expected, atol=1e-5)


def test_a_real_text_model_on_a_long_text():
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["Où est-il?", "rain " * 200 + "tax " * 99],
    )
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    assert_allclose(FrozenEncoder(name).transform(texts), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ({"parts": ["LayerNorm"]}, "LayerNorm"),
        ({"pooling": {"pooling_mode": "attention"}}, "attention"),
        ({"settings": {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({"prompts": {"truncate_dim": 4}}, "truncate_dim"),
    ],
)
def test_a_part_that_cannot_be_honoured_is_named(declared, named, tmp_path):
    folder = publish_text(tmp_path, **{"pooling": {}} | declared)
    with pytest.raises(ValueError, match=named):
        FrozenEncoder(folder).fit()
    assert FrozenEncoder(folder, pooling="cls").transform(TEXTS).shape == (5, 16)


def test_a_missing_text_is_named(tmp_path):
    with pytest.raises(ValueError, match="row 1 of X is nan"):
        FrozenEncoder(publish_text(tmp_path)).transform(pd.Series(["a", np.nan]))


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(OSError, match=r"folder .*moved"):
        FrozenEncoder(tmp_path / "moved").fit()


def load_older(model, **params):
    encoder = FrozenEncoder.__new__(FrozenEncoder)
    state = {"normalize": False, "batch_size": 64, "max_length": 128, "device": "auto"}
    encoder.__setstate__(state | {"model": model, "_loaded": None} | params)
    return reloaded(encoder)


def test_an_encoder_of_format_2_keeps_its_features(tmp_path):
    declared = {"pooling": {"pooling_mode_cls_token": True}, "parts": ["Dense", "Normalize"]}
    folder = publish_text(tmp_path, **declared)
    bert, tokenizer = transformers.AutoModel, transformers.AutoTokenizer
    bert, tokenizer = bert.from_pretrained(folder), tokenizer.from_pretrained(folder)
    tokens = [tokenizer(one, truncation=True, max_length=128, return_tensors="pt") for one in TEXTS]
    expected = [bert(**one)[0][0].mean(0).tolist() for one in tokens]
    assert_allclose(load_older(folder).transform(TEXTS), expected, atol=1e-5)
    module = transformers.Dinov2Model(transformers.Dinov2Config(**PATCHES))
    images = np.full((2, 3, 32, 32), 7.0)
    assert load_older(module).transform(images).shape == (2, 17 * 16)
    assert FrozenEncoder(module).transform(images / 255).shape == (2, 16)


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"pooling": {"pooling_mode": "cls"}}, {"settings": {"max_seq_length": 9}}],
)
def test_changed_files_are_noticed(change, tmp_path):
    folder, labels = publish_text(tmp_path, pooling={}), [0, 1, 0, 1, 1]
    model = make_pipeline(FrozenEncoder(folder), CSVRGClassifier()).fit(TEXTS, labels)
    saved, scores = pickle.dumps(model), model.decision_function(TEXTS)
    publish_text(tmp_path, pooling={})
    assert_array_equal(pickle.loads(saved).decision_function(TEXTS), scores)
    publish_text(tmp_path, **{"pooling": {}} | change)
    assert_array_equal(copy.deepcopy(model).decision_function(TEXTS), scores)
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(saved).predict(TEXTS)
    assert pickle.loads(saved).fit(TEXTS, labels)[0].fingerprint() != model[0].fingerprint()
    with pytest.raises(ValueError, match="has changed"):
        model.set_params(frozenencoder__normalize=True).predict(TEXTS)


def test_a_module_that_trains_on_changes_no_fitted_encoder():
    module = torch.nn.Linear(3, 2)
    encoder = FrozenEncoder(module).fit()
    features, fingerprint = encoder.transform(np.eye(3)), encoder.fingerprint()
    module.bias.data += 1
    for twin in (encoder, reloaded(encoder), copy.deepcopy(encoder)):
        assert_array_equal(twin.transform(np.eye(3)), features)
    assert reloaded(encoder).fit().fingerprint() == fingerprint != encoder.fit().fingerprint()


def test_a_change_of_number_type_never_changes_what_a_modules_pixels_mean():
    images = np.arange(36, dtype=np.uint8).reshape(4, 1, 3, 3)
    encoder = FrozenEncoder(torch.nn.Conv2d(1, 2, 2))
    with pytest.raises(ValueError, match="uint8"):
        encoder.transform(images.astype(float))
    features = encoder.fit_transform(images)
    assert_array_equal(reloaded(encoder).transform(images.astype(int)), features)
    with pytest.raises(ValueError, match="first images were uint8"):
        encoder.transform(images + 0.5)


@pytest.fixture
def photos():
    rng = np.random.default_rng(0)
    shapes = [(50, 70, 3), (41, 33), (40, 40, 4), (5, 90, 3)]
    images = [Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)) for shape in shapes]
    return [*images, *(images[0].convert(mode) for mode in ("P", "CMYK", "1", "LA"))]


def publish_vision(folder, kind="dinov2"):
    """Return what transformers computes from pixels."""
    torch.manual_seed(0)
    transformers.BitImageProcessor(**CROP).save_pretrained(folder)
    if kind == "clip":
        config = transformers.CLIPConfig(text_config=SIZES, vision_config=PATCHES, projection_dim=7)
        model = transformers.CLIPModel(config)
        run = lambda x: model.visual_projection(model.vision_model(x).pooler_output)  # noqa: E731
    elif kind == "vit":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**PATCHES))
        run = lambda x: model.vit(x).last_hidden_state[:, 0]  # noqa: E731
    else:
        model = transformers.Dinov2Model(transformers.Dinov2Config(**PATCHES))
        run = lambda x: model(x).pooler_output  # noqa: E731
    model.eval().requires_grad_(False).save_pretrained(folder)
    return run


@pytest.mark.parametrize("kind", ["dinov2", "vit", "clip"])
def test_images_get_what_transformers_gives(kind, photos, tmp_path):
    run = publish_vision(tmp_path, kind)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    expected = run(
        processor([one.convert("RGB") for one in photos], return_tensors="pt").pixel_values
    )
    assert_allclose(FrozenEncoder(tmp_path, batch_size=3).transform(photos), expected, atol=1e-5)


def test_a_real_timm_model(photos):
    name, photos = "timm/resnet18.a1_in1k", photos[:2]
    peer = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
    expected = peer(torch.stack([prepare(one.convert("RGB")) for one in photos])).detach()
    assert_allclose(FrozenEncoder(name).transform(photos), expected, atol=1e-4)


def test_every_form_of_an_image_gives_the_same_features(photos, tmp_path):
    publish_vision(tmp_path / "model")
    encoder, (colour, grey) = FrozenEncoder(tmp_path / "model"), map(np.array, photos[:2])
    (folder := tmp_path / "photos" / "one").mkdir(parents=True)
    paths, exif = [folder / "colour.png", folder / "grey.png"], Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    photos[0].rotate(90, expand=True).save(paths[0], exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(paths[1])
    expected = encoder.transform(photos[:2])
    for X in (
        paths,
        pd.DataFrame({"path": map(str, paths)}),
        ImageFolder(folder.parent, loader=Image.open),
        [colour, grey[..., None]],
        [colour.astype(int), grey.astype(np.float32) / 255],
        [torch.tensor(colour).permute(2, 0, 1) / 255, grey[None]],
    ):
        assert_array_equal(encoder.transform(X), expected)
    assert_allclose(encoder.transform(np.stack([grey] * 2)), expected[[1, 1]], atol=1e-5)
    with pytest.raises(ValueError, match="one image"):
        encoder.transform(colour)
    for pixels in (colour.astype(float), colour / 127 - 1, colour.astype(int) * 257):
        with pytest.raises(ValueError, match="integers from 0 to 255, or floats from 0 to 1"):
            encoder.transform([pixels])


def test_progress_is_shown(capsys):
    FrozenEncoder(torch.nn.Identity(), batch_size=2, verbose=2).transform(np.eye(5))
    assert "encoding: 100%" in capsys.readouterr().err
