"""Find the held rows that equal some raw rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfsm_sklearn._data.ids import fields_of_ids
from cfsm_sklearn._pipeline.raw.alike import read_alike
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._pipeline.raw.keys import keys_of
from cfsm_sklearn._pipeline.raw.reading import cast_sought
from cfsm_sklearn._rows import MemoryRows
from cfsm_sklearn._training.removal import Removal, Request, find
from cfsm_sklearn._training.rewriting import get_memory_rows, replace_rows
from cfsm_sklearn._training.state import Fitted


def find_raw(state: Fitted, X: Any, y: Any, ids: Any, missing: str) -> Removal:
    """Labels and ids are matched as an estimator does, in a store of just the equal rows."""
    form, store = state.front.form, get_memory_rows(state)
    alike = read_alike(form._replace(is_renumbered=True, has_labels=True), X)  # any index
    asked, could_be_held = cast_sought(form, X) if alike is None else (alike, True)
    distinct, groups = np.unique(keys_of(asked), return_inverse=True)
    slots, keys = store.find_raw(distinct, lambda table: keys_of(Raw(form, table)))
    fields = store.select(slots, ["y", *fields_of_ids(state.id_kind)])
    x = distinct.searchsorted(keys).astype(float)[:, None]
    equal = MemoryRows.of(x, fields.pop("y"), np.ones(len(slots)), fields)
    request = Request(np.where(could_be_held, groups, -1.0)[:, None], y, ids)
    removal = find(replace_rows(state, equal), [request], missing)
    return removal._replace(slots=slots[removal.slots])
