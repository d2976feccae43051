"""A pretrained Hugging Face text encoder with a linear head."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cfsm_sklearn._extras import require
from cfsm_sklearn.modules._base import SelfSizing

_TAKE_READY_MASKS = ("bert", "distilbert", "roberta", "xlm-roberta")


class BertClassifier(SelfSizing):
    """BERT, or any encoder like it, with a linear head on the mean of its tokens' vectors.

    It takes raw strings, or a tokenizer's dict. A saved model holds the vocabulary and weights, so
    it loads without ``name``. Needs the ``text`` extra.

    Parameters
    ----------
    name : str, default="google-bert/bert-base-uncased"
        A Hugging Face model's name, or a folder that one was saved in.
    max_length : int, default=128
        Strings are cut to this many tokens.
    n_outputs : int, optional
        Only for use outside the estimators, which set it themselves.

    Examples
    --------
    The model is downloaded by the first ``fit`` or ``partial_fit`` on a list of strings.

    >>> from cfsm_sklearn import CSVRGClassifier
    >>> from cfsm_sklearn.modules import BertClassifier
    >>> name = "sentence-transformers/all-MiniLM-L6-v2"
    >>> model = CSVRGClassifier(BertClassifier, module__name=name, module__max_length=64)
    """

    _adam_lr = 5e-5
    _sgd_lr = 0.01
    _epochs = 3
    _head_lr_factor = 20.0
    _mixed_precision = True

    def __init__(
        self,
        name: str = "google-bert/bert-base-uncased",
        max_length: int = 128,
        n_outputs: int | None = None,
    ) -> None:
        super().__init__(n_outputs)
        self.name, self.max_length = str(name), max_length

    def _describe(self, x: Any) -> dict[str, Any]:
        transformers = require("transformers")
        config = transformers.AutoConfig.from_pretrained(self.name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        return {
            "config": config.to_json_string(use_diff=False),
            "tokenizer": tokenizer.backend_tokenizer.to_str(),
            "max_length": int(min(self.max_length, tokenizer.model_max_length)),
            "pad": tokenizer.pad_token_id or 0,
            "dtype": "float32",
        }

    def _pad_id(self) -> int:
        return int((self._blueprint or self._describe(None))["pad"])

    def _start(self, x: Any, n_outputs: int) -> None:
        config = require("transformers").AutoConfig.from_pretrained(self.name)
        self.encoder = _loader(config).from_pretrained(self.name, dtype=torch.float32)
        super()._start(x, n_outputs)

    def _make_body(self, blueprint: dict[str, Any]) -> int:
        transformers = require("transformers")
        from tokenizers import Tokenizer

        if not hasattr(self, "encoder"):  # a saved model, whose weights come next
            config = transformers.AutoConfig.for_model(**json.loads(blueprint["config"]))
            self.encoder = _loader(config).from_config(config, dtype=torch.float32)
        if hasattr(self.encoder, "decoder"):
            self.encoder = self.encoder.get_encoder()
        if getattr(self.encoder, "pooler", None) is not None:  # unused, but some call it regardless
            self.encoder.pooler = torch.nn.Identity()
        self.encoder.train(self.training)
        self.tokenizer = Tokenizer.from_str(blueprint["tokenizer"])
        self.tokenizer.enable_truncation(blueprint["max_length"])
        self.tokenizer.enable_padding(pad_id=blueprint["pad"])
        return int(self.encoder.config.hidden_size)

    def forward(self, x: Any = None, **tokens: Tensor) -> Tensor:
        return super().forward(tokens or x)

    def _features(self, x: Any) -> Tensor:
        assert self._blueprint is not None
        if isinstance(x, Tensor):
            if x.is_floating_point() or x.ndim != 2:
                raise ValueError("BertClassifier takes strings, token ids or a tokenizer's dict.")
            x = {"input_ids": x}
        elif not isinstance(x, Mapping):
            encodings = self.tokenizer.encode_batch(list(x))
            x = {
                "input_ids": torch.tensor([one.ids for one in encodings]),
                "attention_mask": torch.tensor([one.attention_mask for one in encodings]),
            }
        accepted, device = (
            inspect.signature(self.encoder.forward).parameters,
            self.head.weight.device,
        )
        tokens = {
            k: v.to(device, torch.long, non_blocking=True) for k, v in x.items() if k in accepted
        }
        mask = tokens.setdefault("attention_mask", tokens["input_ids"] != self._blueprint["pad"])
        config = self.encoder.config
        if config.model_type in _TAKE_READY_MASKS and config._attn_implementation == "sdpa":
            # Given a plain mask, transformers would wait for the device to see if it is all ones.
            tokens["attention_mask"] = mask[:, None, None, :] != 0
        states = self.encoder(**tokens).last_hidden_state
        return (states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)


def _loader(config: Any) -> Any:
    """For T5 and its kin, the class that has only the encoder."""
    transformers = require("transformers")
    is_known = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    return transformers.AutoModelForTextEncoding if is_known else transformers.AutoModel
