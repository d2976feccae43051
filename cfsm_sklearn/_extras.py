"""Import what only an extra installs, and say which extra if it is not there."""

from __future__ import annotations

from importlib import import_module
from typing import Any

EXTRAS = {
    "distributed": "dask",
    "huggingface_hub": "text",
    "matplotlib": "plot",
    "pandas": "plot",
    "timm": "image",
    "transformers": "text",
}


def require(name: str) -> Any:
    package = name.partition(".")[0]
    try:
        return import_module(name)
    except ImportError as error:
        extra = EXTRAS[package]
        raise ImportError(
            f"This needs {package}. Install the {extra!r} extra: pip install '.[{extra}]' in a "
            "clone of cfsm_sklearn."
        ) from error
