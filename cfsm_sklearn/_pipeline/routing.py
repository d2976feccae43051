"""Share out a training call's arguments among the steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sklearn import config_context, get_config
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object

from cfsm_sklearn._data.inputs import local
from cfsm_sklearn._training.trainable import Given

Steps = list[tuple[str, Any]]
_OF_A_FIT = ("sample_weight", "classes", "sample_ids", "timestamps")
_OF_A_CALL = frozenset({*_OF_A_FIT, "if_held"})


def share_out(steps: Steps, method: str, y: Any, params: Mapping[str, Any]) -> Given:
    """Return the last step's arguments, and the metadata to be held for the transformers."""
    routes = get_config()["enable_metadata_routing"]
    if not routes and params.keys() <= _OF_A_CALL and (method != "fit" or "if_held" not in params):
        return Given(y, **params)
    (name, last), names = steps[-1], _OF_A_FIT + ("if_held",) * (method != "fit")
    params = {
        k.removeprefix(f"{name}__"): value for k, value in params.items() if value is not None
    }
    keys, wanted = {one: one for one in names}, set()
    if routes:
        keys, wanted = (
            _find_keys(last, method, names),
            find_consumed(steps[:-1], "fit_transform", params),
        )
    if unknown := params.keys() - keys.values() - wanted:
        raise ValueError(
            f"{method} got {sorted(unknown)}, which no step has requested. The last step takes "
            f"{', '.join(names)}. A transformer takes what it requests under metadata routing."
        )
    given = Given(y, **{one: params[key] for one, key in keys.items() if key in params})
    if keys.get("sample_weight") == "sample_weight":  # the last step holds those already
        wanted.discard("sample_weight")
    if not wanted:
        return given
    return given._replace(metadata={key: np.asarray(local(params[key])) for key in sorted(wanted)})


def find_consumed(front: Steps, method: str, keys: Iterable[str]) -> set[str]:
    """Find those of ``keys`` that a transformer has requested."""
    if not front or not (keys := list(keys)):
        return set()
    with config_context(enable_metadata_routing=True):
        return set(Pipeline(front).get_metadata_routing().consumes(method, keys))


def wants_weights(front: Steps) -> bool:
    routes = get_config()["enable_metadata_routing"]
    return bool(routes and find_consumed(front, "fit_transform", ["sample_weight"]))


def _find_keys(last: Any, method: str, names: Iterable[str]) -> dict[str, str]:
    """Find the keyword of each argument. One that has not been declined needs no request."""
    routing, keys = get_routing_for_object(last), {}
    for name in names:
        request = getattr(routing, method).requests.get(name)
        request = routing.fit.requests.get(name) if request is None else request
        if request is not False:
            keys[name] = request if isinstance(request, str) else name
    return keys
