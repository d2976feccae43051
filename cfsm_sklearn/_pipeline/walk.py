"""Pass rows through nested transformers, fitted or not, one innermost step at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils._indexing import _get_column_indices

from cfsm_sklearn._pipeline.steps import is_step

#: Takes a step and its input. It gives the output, or None if later steps are to be left out.
Visitor = Callable[[Any, Any], Any]


def walk(step: Any, X: Any, visit: Visitor, is_read: bool = False) -> list[Any]:
    """Return the step's output: whole if ``is_read``, and otherwise that of each branch."""
    if not is_step(step):
        return [] if step == "drop" else [X]
    if type(step) is Pipeline:
        outputs = [X]
        for number, (_, part) in enumerate(step.steps, 1):
            if outputs:
                outputs = walk(part, outputs[0], visit, is_read or number < len(step.steps))
        return outputs
    if type(step) not in (ColumnTransformer, FeatureUnion):
        return [] if (output := visit(step, X)) is None else [output]
    branches = _split_input(step, X)
    outputs = [one for part, columns in branches for one in walk(part, columns, visit)]
    if not is_read:
        return outputs
    try:
        return [step.transform(X) if _is_fitted(step) else step.fit_transform(X)]
    except (ValueError, TypeError):  # the visitor has seen the cause, or these rows are too few
        return []


def _is_fitted(step: Any) -> bool:
    return hasattr(step, "transformers_") or hasattr(step, "n_features_in_")


def _split_input(step: Any, X: Any) -> list[tuple[Any, Any]]:
    if isinstance(step, FeatureUnion):
        return [(part, X) for _, part in step.transformer_list]
    X = np.array(X, object) if isinstance(X, list) else X
    parts = getattr(step, "transformers_", None)
    if parts is None:
        parts = [
            (name, one, key(X) if callable(key) else key) for name, one, key in step.transformers
        ]
        read = {place for *_, key in parts for place in _get_column_indices(X, key)}
        parts.append(("remainder", step.remainder, sorted(set(range(X.shape[1])) - read)))
    return [
        (part, _safe_indexing(X, key, axis=1))
        for _, part, key in parts
        if part != "drop" and _get_column_indices(X, key)
    ]
