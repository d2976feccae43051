import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from tokenizers import Tokenizer, models, pre_tokenizers

from cfsm_sklearn import CSVRGClassifier
from cfsm_sklearn.modules import BertClassifier, FrozenEncoder
from tests.helpers import reloaded

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very", "film", "book"]
TEXTS = [
    f"{'very ' * n}{mood} {thing}" for n in range(3) for thing in WORDS[8:] for mood in WORDS[5:7]
]
LABELS = ["up", "down"] * 6


@pytest.fixture
def folder(tmp_path):
    """A tiny BERT with random weights, so that nothing is downloaded."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    transformers.BertTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.DataFrame])
def test_it_learns_from_raw_strings_and_loads_without_its_folder(folder, form):
    model = CSVRGClassifier(
        BertClassifier, module__name=folder, lr=0.01, n_steps=40, random_state=0
    )
    model.partial_fit(form([*TEXTS, "book " * 999]), [*LABELS, "long"])
    shutil.rmtree(folder)
    model = reloaded(model).partial_unfit(["book " * 999], ["long"])
    assert model.predict(form(TEXTS)).tolist() == LABELS
    assert_allclose(model.predict_proba(TEXTS[:1]), model.predict_proba(TEXTS)[:1], atol=1e-6)


@pytest.mark.parametrize("bare", [False, True])
def test_tokens_of_any_padding_are_the_same_as_their_strings(folder, bare):
    def tokens(texts, width):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        batch = tokenizer(texts, padding="max_length", max_length=width, return_tensors="pt")
        return batch["input_ids"] if bare else batch

    models = [
        CSVRGClassifier(BertClassifier, module__name=folder, random_state=0) for _ in range(2)
    ]
    models[0].partial_fit(TEXTS[:4], LABELS[:4]).partial_fit(TEXTS[4:], LABELS[4:])
    models[1].partial_fit(tokens(TEXTS[:4], 4), LABELS[:4]).partial_fit(
        tokens(TEXTS[4:], 9), LABELS[4:]
    )
    for rows in (TEXTS, tokens(TEXTS, 7)):
        assert_allclose(*(model.decision_function(rows) for model in models), atol=1e-7)
    assert models[1].partial_unfit(tokens(TEXTS[:6], 20), LABELS[:6]).n_samples_ == 6


def test_the_frozen_encoder_averages_a_text_models_token_vectors(folder):
    tokenizer, bert = (
        kind.from_pretrained(folder)
        for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    expected = [
        bert(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).tolist() for text in TEXTS
    ]
    assert_allclose(
        reloaded(FrozenEncoder(folder, batch_size=5).fit()).transform(TEXTS), expected, atol=1e-5
    )
    pipeline = make_pipeline(FrozenEncoder(folder, normalize=True), CSVRGClassifier()).fit(
        TEXTS, LABELS
    )
    assert_allclose(np.linalg.norm(pipeline[0].transform(TEXTS), axis=1), 1, rtol=1e-5)
    assert pipeline.predict(TEXTS).tolist() == LABELS


def test_the_frozen_encoder_runs_a_copy_of_any_module_in_evaluation_mode():
    module = torch.nn.Sequential(
        torch.nn.Conv2d(1, 2, 2), torch.nn.BatchNorm2d(2), torch.nn.Dropout()
    )
    images = np.arange(45, dtype=np.uint8).reshape(5, 1, 3, 3)
    features = FrozenEncoder(module, batch_size=2).fit_transform(images)
    assert module.training
    assert_allclose(
        features, module.eval()(torch.tensor(images) / 255).detach().flatten(1), atol=1e-6
    )


def test_without_transformers_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"\[text\]"):
        CSVRGClassifier(BertClassifier).partial_fit(TEXTS, LABELS)


def test_a_text_step_reads_nothing_back_from_the_device(folder, monkeypatch):
    module = BertClassifier(folder, n_outputs=2)
    module(TEXTS)
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: pytest.fail("a value was read"))
    assert module(TEXTS).shape == (12, 2)
    assert module.to("meta")(TEXTS).is_meta


def test_the_frozen_encoder_can_give_a_frame():
    frame = FrozenEncoder(torch.nn.Linear(3, 2)).set_output(transform="pandas").transform(np.eye(3))
    assert frame.columns.tolist() == ["frozenencoder0", "frozenencoder1"]


def test_the_frozen_text_example_runs(folder, monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "frozen_text.py"
    monkeypatch.setattr(sys, "argv", [str(example), str(folder)])
    model = runpy.run_path(str(example))["model"]
    assert (model.n_samples_, model.classes_.tolist()) == (6, ["billing", "bug", "delivery"])
    assert model[-1].optimality_gap() <= 1e-4


def saved_encoder(folder, kind, words, pad, **sizes):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=pad).save_pretrained(
        folder
    )
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(words), **sizes)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)


SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
ENCODERS = {
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
    "bart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0},
    "layoutlm": SIZES,
    "albert": SIZES,
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_other_encoders_train_and_reload(kind, tmp_path):
    saved_encoder(tmp_path, kind, WORDS, "[PAD]", **ENCODERS[kind])
    model = CSVRGClassifier(BertClassifier, module__name=tmp_path, lr=0.003, n_steps=60)
    model.set_params(random_state=0).partial_fit(TEXTS, LABELS)
    assert model.predict(TEXTS).tolist() == LABELS
    assert_allclose(reloaded(model).predict_proba(TEXTS), model.predict_proba(TEXTS), atol=1e-6)
    assert not any("decoder" in name for name in model.module_.state_dict())


def test_token_ids_are_padded_with_the_models_own_pad(tmp_path):
    saved_encoder(tmp_path, "roberta", ["<s>", "<pad>", "</s>", "good", "bad"], "<pad>", **SIZES)
    seen = set()

    def note(x):
        seen.update(map(tuple, x["input_ids"].tolist()))
        return x

    model = CSVRGClassifier(BertClassifier, module__name=tmp_path, augment=note, n_steps=1)
    model.partial_fit([[0, 3, 2, 1, 1, 1]], [1]).partial_fit([[0, 4, 4, 2]], [0])
    assert seen == {(0, 3, 2, 1), (0, 4, 4, 2)}
    assert model.partial_unfit([[0, 3, 2]], [1]).n_samples_ == 1
