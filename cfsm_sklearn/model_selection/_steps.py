"""What is known of a pipeline's steps before they are fitted."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline

#: Steps whose fit depends neither on ``y`` nor on the order of the rows. A subclass may differ.
_ORDER_FREE = frozenset(
    {
        *("OneHotEncoder", "OrdinalEncoder", "SimpleImputer", "MissingIndicator"),
        *("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Normalizer"),
        *("CountVectorizer", "TfidfVectorizer", "TfidfTransformer", "HashingVectorizer"),
        *("DictVectorizer", "FeatureHasher", "FunctionTransformer", "Binarizer"),
        *("PolynomialFeatures", "SplineTransformer", "VarianceThreshold"),
        *("AdditiveFeatures", "FrozenEncoder", "SharedEncoder", "FrozenEstimator"),
    }
)
#: The parameter that lists each container's parts, as tuples with the step in second place.
_PARTS = {Pipeline: "steps", ColumnTransformer: "transformers", FeatureUnion: "transformer_list"}


def get_last_step(estimator: Any) -> Any:
    """Return a pipeline's last step, or the estimator itself."""
    return estimator.steps[-1][1] if isinstance(estimator, Pipeline) else estimator


def list_transformers(estimator: Any) -> list[Any]:
    """List a pipeline's transformers, with each container replaced by its parts."""
    if not isinstance(estimator, Pipeline):
        return []
    return [leaf for _, step in estimator.steps[:-1] for leaf in _walk(step)]


def is_from_library(step: Any) -> bool:
    """Tell whether the step's class is scikit-learn's or this package's."""
    return type(step).__module__.partition(".")[0] in ("sklearn", "cfsm_sklearn")


def is_order_free(step: Any) -> bool:
    """Tell whether the step is sure to ignore ``y`` and the order of the rows."""
    return is_from_library(step) and type(step).__name__ in _ORDER_FREE


def runs_own_code(step: Any) -> bool:
    """Tell whether the step is of the user's own class, or applies the user's function."""
    return not is_from_library(step) or getattr(step, "func", None) is not None


def replace_steps(step: Any, change: Callable[[Any], Any]) -> Any:
    """Copy the containers in ``step``, with ``change`` applied to every other step."""
    field = next((name for kind, name in _PARTS.items() if isinstance(step, kind)), None)
    if field is None:
        return change(step)
    twin, parts = copy.copy(step), getattr(step, field)
    setattr(twin, field, [(name, replace_steps(one, change), *rest) for name, one, *rest in parts])
    if isinstance(step, ColumnTransformer):
        twin.remainder = replace_steps(step.remainder, change)
    return twin


def _walk(step: Any) -> Iterator[Any]:
    if type(step) in _PARTS:
        for _, part, *_ in getattr(step, _PARTS[type(step)]):
            yield from _walk(part)
        yield from _walk(getattr(step, "remainder", None))
    elif step is not None and not isinstance(step, str):
        yield step
