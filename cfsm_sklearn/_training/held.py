"""Read the rows held, in the form in which they were given."""

from __future__ import annotations

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import Bunch

from cfsm_sklearn._data.ids import fields_of_ids, ids_as_given
from cfsm_sklearn._data.times import times_as_given
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._training.contents import Contents
from cfsm_sklearn._training.removal import Request, find
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._typing import Array, Table


def slots_with(state: Fitted, sample_ids: Any) -> Array | None:
    """None stands for every row."""
    if sample_ids is None:
        return None
    return find(state, [Request(None, None, sample_ids)], "ignore").slots


def as_bunch(state: Fitted, slots: Array | None, X: Any) -> Bunch:
    held = Contents.of(state, slots)
    times, unit = held.times, held.time_unit
    return Bunch(
        X=X,
        y=held.targets.decode(held.y),
        sample_weight=held.weight,
        sample_ids=ids_as_given(held.ids or {}, held.id_kind),
        timestamps=None if times is None or unit is None else times_as_given(times, unit),
    )


def features_as_given(state: Fitted, x: Table) -> Any:
    X, features = state.model.as_given(x), state.model.features
    if features is None or features.library is None or not isinstance(X, np.ndarray):
        return X
    assert features.names is not None
    return nw.from_numpy(X, features.names.tolist(), backend=features.library).to_native()


def ids_of(state: Fitted, rows: Rows) -> Array | dict[str, Array] | None:
    fields = fields_of_ids(state.id_kind)
    return ids_as_given(rows.select(None, fields), state.id_kind) if fields else None
