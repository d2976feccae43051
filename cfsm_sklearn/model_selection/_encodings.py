"""Let all the folds share one ``FrozenEncoder``, so that no row is encoded twice."""

from __future__ import annotations

import pickle
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.utils import Tags, _safe_indexing
from xxhash import xxh3_128_digest

from cfsm_sklearn._encodings import keep_encodings, name_rows
from cfsm_sklearn._typing import Array
from cfsm_sklearn.model_selection._steps import is_from_library, list_transformers, replace_steps


def has_encoder(estimator: Any) -> bool:
    return any(map(_is_encoder, list_transformers(estimator)))


def share_encoders(pipeline: Any) -> Any:
    """Clone the pipeline, with encoders that remember each row's features.

    They start from those that the pipeline holds, if it is fitted.
    """
    front = getattr(pipeline, "_front", None)
    by_row = front.encodings.values() if front else ()
    held = {key: vector for own in by_row for key, vector in own.items()}

    def share(step: Any) -> Any:
        return SharedEncoder(step, {}, held) if _is_encoder(step) else step

    return replace_steps(clone(pipeline), share)


def _is_encoder(step: Any) -> bool:
    # Importing the class would import torch.
    return is_from_library(step) and type(step).__name__ == "FrozenEncoder"


class SharedEncoder(TransformerMixin, BaseEstimator):
    """An encoder, and its features by the hash of each row. Its clones share both."""

    def __init__(self, encoder: Any, known: dict[bytes, Array], held: dict[bytes, Array]) -> None:
        self.encoder, self.known, self.held = encoder, known, held

    def fit(self, X: Any = None, y: Any = None) -> Self:
        return self

    def transform(self, X: Any) -> Array:
        rows = X if isinstance(X, list | tuple) else np.asarray(X)
        keys = [xxh3_128_digest(pickle.dumps(row)) for row in rows]
        new = {key: place for place, key in enumerate(keys) if key not in self.known}
        if new:
            # These rows have no serials, so all go under one, and are found by value alone.
            with keep_encodings({0: self.held}), name_rows(lambda: np.zeros(len(new), int)):
                features = self.encoder.transform(_safe_indexing(X, list(new.values())))
            self.known.update(zip(new, np.asarray(features), strict=True))
        return np.array([self.known[key] for key in keys])

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        return self.encoder.get_feature_names_out(input_features)

    def __repr__(self) -> str:
        return repr(self.encoder)

    def __sklearn_clone__(self) -> Self:
        return self

    def __sklearn_tags__(self) -> Tags:
        return self.encoder.__sklearn_tags__()
