"""A text model's embeddings, as sentence-transformers computes them from the model's files."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cfsm_sklearn._extras import require
from cfsm_sklearn.modules._pretrained import Source
from cfsm_sklearn.modules._text import _loader

#: Each pooling mode under its older name, in the order in which several are joined.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {name: getattr(nn, name) for name in ("Tanh", "Identity", "ReLU", "GELU", "Sigmoid")}
_SETTINGS_FILES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
#: Settings that are honoured or change no embedding, whatever their value.
_FREE = {
    *("max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length"),
    *("__version__", "prompts", "default_prompt_name", "similarity_fn_name", "include_prompt"),
    *("word_embedding_dimension", "embedding_dimension", "pooling_mode", *_MODES),
    *("in_features", "out_features", "bias", "activation_function"),
}
#: Settings that are honoured only at these values. Any other must be empty.
_FIXED: dict[str, tuple[Any, ...]] = {
    "model_type": ("SentenceTransformer",),
    "transformer_task": ("feature-extraction",),
    "modality_config": (
        {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    ),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("sentence_embedding", "token_embeddings"),
}
#: Its tokens show how a tokenizer treats case, accents, spaces and other scripts.
_PROBE = "Ça va,  WORLD? 你好 \uff11\n"


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x)


class SentenceNetwork(nn.Module):
    """Under ``pooling="auto"`` it has every part that the model declares. Otherwise, only the
    transformer, with the declared length and last normalising unless those are given too."""

    def __init__(
        self, source: Source, config: Any, pooling: str, normalize: Any, max_length: int | None
    ) -> None:
        super().__init__()
        is_declared = pooling == "auto"
        needs_files = is_declared or normalize == "auto" or max_length is None
        parts = source.read_json("modules.json") if needs_files else []
        settings = _read_settings(source) if parts else {}
        self.tokenizer = require("transformers").AutoTokenizer.from_pretrained(source.name)
        self.transformer, missing = _load_transformer(source, config)
        limit = getattr(config, "max_position_embeddings", -1)
        limit = min(self.tokenizer.model_max_length, limit if limit > 0 else sys.maxsize)
        declared = settings.get("max_seq_length") or limit
        self.max_length = int(min(max_length or declared, max(limit, declared)))
        self.modes, self.prompt, self.lowers, self.layers = [pooling], "", False, nn.Sequential()
        if is_declared:
            if missing:
                source.refuse(f"no weights for {missing[0]}")
            self._follow_declaration(source, parts, settings)
        if len(self.layers) and isinstance(self.layers[-1], Normalize):
            del self.layers[-1]
        if normalize == "auto":
            normalize = bool(parts) and _name_kind(parts[-1]) == "Normalize"
        if normalize:
            self.layers.append(Normalize())
        source.note([self.tokenizer.get_vocab(), self.tokenizer(_PROBE)["input_ids"]])
        source.note([self.max_length, self.modes, bool(normalize)])
        source.note_weights(self)

    def encode(self, rows: Any, device: torch.device) -> Tensor:
        """Encode a list of strings, a matrix of token ids, or a tokenizer's dict."""
        if isinstance(rows, list):
            rows = self._tokenize(rows)
        elif not isinstance(rows, Mapping):
            rows = {"input_ids": rows}
        accepted = inspect.signature(self.transformer.forward).parameters
        tokens = {k: torch.as_tensor(v, device=device) for k, v in rows.items() if k in accepted}
        if tokens["input_ids"].is_floating_point() or tokens["input_ids"].ndim != 2:
            raise ValueError("A text model takes strings, token ids or a tokenizer's dict.")
        tokens = {name: values.long() for name, values in tokens.items()}
        mask = tokens.setdefault("attention_mask", (tokens["input_ids"] != self._pad_id).long())
        states = self.transformer(**tokens).last_hidden_state
        pooled = torch.hstack([pool_tokens(states, mask, mode) for mode in self.modes])
        return self.layers(pooled)

    @property
    def _pad_id(self) -> int:
        return int(self.tokenizer.pad_token_id or 0)

    def _tokenize(self, texts: list[str]) -> dict[str, Tensor]:
        texts = [self.prompt + text for text in texts]
        if self.lowers:
            texts = [text.lower() for text in texts]
        lines = self.tokenizer(texts, truncation=True, max_length=self.max_length)["input_ids"]
        lengths = torch.tensor(list(map(len, lines)))
        width = max(int(lengths.max()), 1)
        ids = torch.tensor([line + [self._pad_id] * (width - len(line)) for line in lines])
        return {"input_ids": ids, "attention_mask": torch.arange(width) < lengths[:, None]}

    def _follow_declaration(self, source: Source, parts: Any, settings: dict[str, Any]) -> None:
        if not parts:
            if self.tokenizer.chat_template:
                source.refuse("a chat template, and no declared pooling")
            names = self.transformer.config.architectures or [""]
            self.modes = ["lasttoken" if names[0].endswith("ForCausalLM") else "mean"]
            return
        kinds = list(map(_name_kind, parts))
        for place, (kind, part) in enumerate(zip(kinds, parts, strict=True)):
            allowed = [("Transformer",), ("Pooling",), ("Dense", "Normalize")][min(place, 2)]
            if kind not in allowed or (not place and part["path"]) or len(parts) == 1:
                source.refuse(f"the module {part['type']} in place {place} of {len(parts)}")
        settings = settings | source.read_json("config_sentence_transformers.json")
        if not (pooling := source.read_json(f"{parts[1]['path']}/config.json")):
            source.refuse(f"no settings for {parts[1]['path']}")
        _check_settings(source, settings | pooling)
        modes = pooling.get("pooling_mode") or [_MODES[key] for key in _MODES if pooling.get(key)]
        self.modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        if unknown := set(self.modes).difference(_MODES.values()):
            source.refuse(f"the pooling mode {unknown.pop()!r}")
        self.prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
        self.lowers = bool(settings.get("do_lower_case"))
        if self.prompt and not pooling.get("include_prompt", True):
            source.refuse("a default prompt with include_prompt=False")
        for kind, part in zip(kinds[2:], parts[2:], strict=True):
            self.layers.append(
                _load_dense(source, part["path"]) if kind == "Dense" else Normalize()
            )


def pool_tokens(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """Pool the vectors of the tokens that ``mask`` has, into one a row."""
    place = mask.long().cumsum(dim=1) * mask  # from 1, wherever the padding is
    if mode in ("cls", "lasttoken"):
        chosen = (mask.long() if mode == "cls" else place).argmax(dim=1)
        return states[torch.arange(len(states)), chosen] * mask.any(dim=1, keepdim=True)
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, -1e9).amax(dim=1)
    weight = place if mode == "weightedmean" else mask
    total = weight.sum(dim=1, keepdim=True).clamp(min=1)
    divisor = total.sqrt() if mode == "mean_sqrt_len_tokens" else total
    return (states * weight[..., None]).sum(dim=1) / divisor


def _name_kind(part: dict[str, str]) -> str | None:
    """Return the class's name, unless it is from the model's own code."""
    kind = part["type"]
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else None


def _read_settings(source: Source) -> dict[str, Any]:
    found = (source.read_json(f"sentence_{name}_config.json") for name in _SETTINGS_FILES)
    return next(filter(None, found), {})


def _check_settings(source: Source, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if value and name not in _FREE and value not in _FIXED.get(name, ()):
            source.refuse(f"the setting {name}={value!r}")


def _load_transformer(source: Source, config: Any) -> tuple[Any, list[str]]:
    network, missing = source.load_network(_loader(config))
    if network.main_input_name != "input_ids":
        raise ValueError(
            f"The model {source.name!r} takes {network.main_input_name}, and FrozenEncoder "
            "prepares only texts and images. Pass it as a module, with rows that you prepare."
        )
    if hasattr(network, "decoder"):
        network = network.get_encoder()
    if getattr(network, "pooler", None) is not None:  # unused, but some call it regardless
        network.pooler = nn.Identity()
    return network, [name for name in missing if not name.startswith(("pooler.", "decoder."))]


def _load_dense(source: Source, folder: str) -> nn.Module:
    from safetensors.torch import load_file

    settings = source.read_json(f"{folder}/config.json")
    _check_settings(source, settings)
    activation = settings.get("activation_function", "torch.nn.Tanh")
    kind = _ACTIVATIONS.get(activation.rpartition(".")[2])
    if kind is None or not activation.startswith("torch.nn."):
        source.refuse(f"a Dense module with the activation {activation}")
    if file := source.find_file(f"{folder}/model.safetensors"):
        weights = load_file(file)
    elif file := source.find_file(f"{folder}/pytorch_model.bin"):
        weights = torch.load(file, "cpu", weights_only=True)
    else:
        source.refuse(f"no weights for {folder}")
    sizes = settings["in_features"], settings["out_features"], settings.get("bias", True)
    linear = nn.Linear(*sizes, device="meta")
    weights = {name.removeprefix("linear."): one.float() for name, one in weights.items()}
    linear.load_state_dict(weights, assign=True)
    return nn.Sequential(linear, kind())
