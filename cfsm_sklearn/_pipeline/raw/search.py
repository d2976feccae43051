"""Find the held rows that equal some raw rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from cfsm_sklearn._data.ids import fields_of_ids
from cfsm_sklearn._estimators.removal import Removal, Request, find
from cfsm_sklearn._estimators.state import Fitted
from cfsm_sklearn._pipeline.raw.alike import read_alike
from cfsm_sklearn._pipeline.raw.form import sought
from cfsm_sklearn._pipeline.raw.keys import keys_of
from cfsm_sklearn._pipeline.raw.store import RawRows
from cfsm_sklearn._rows import MemoryRows


def find_raw(state: Fitted, raw: RawRows, X: Any, y: Any, ids: Any, missing: str) -> Removal:
    """Labels and ids are matched as an estimator does, in a store of just the equal rows."""
    assert state.training is not None
    alike = read_alike(raw.form._replace(is_renumbered=True, has_labels=True), X)  # any index
    asked, could_be_held = sought(raw.form, X) if alike is None else (alike, True)
    distinct, groups = np.unique(keys_of(asked), return_inverse=True)
    serials, held_groups = raw.find_keys(distinct)
    slots = state.training.rows.slots_of(serials)
    fields = state.training.rows.select(slots, ["y", *fields_of_ids(state.id_kind)])
    x = held_groups.astype(float)[:, None]
    equal = MemoryRows.of(x, fields.pop("y"), np.ones(len(slots)), fields)
    request = Request(np.where(could_be_held, groups, -1.0)[:, None], y, ids)
    removal = find(replace(state, training=replace(state.training, rows=equal)), [request], missing)
    return removal._replace(slots=slots[removal.slots])
