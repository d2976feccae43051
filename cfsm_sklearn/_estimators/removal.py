"""Turn a request to remove rows into the slots of those that are held."""

from __future__ import annotations

from collections.abc import Iterable, Set
from typing import Any, Literal, NamedTuple

import numpy as np

from cfsm_sklearn._data.inputs import check_ids, check_length, has_no_rows
from cfsm_sklearn._estimators.state import Fitted
from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._typing import Array, Table


class Removal(NamedTuple):
    slots: Array
    #: How many of the rows or ids asked for matched nothing.
    n_missing: int


def asks_for_nothing(X: Any, y: Any, sample_ids: Any, missing: str) -> bool:
    """Checks the form of ``partial_unfit``'s arguments."""
    if missing not in ("raise", "ignore"):
        raise ValueError(f"missing must be 'raise' or 'ignore', got {missing!r}.")
    if (X is None) != (y is None) or (X is None and sample_ids is None):
        raise ValueError("partial_unfit needs both X and y, or sample_ids=..., or all three.")
    return has_no_rows(sample_ids) if X is None else has_no_rows(X) and has_no_rows(y)


class Request(NamedTuple):
    """Rows to remove by value, or ids alone."""

    x: Table | None
    y: Any
    sample_ids: Any


def find(
    state: Fitted,
    requests: Iterable[Request],
    missing: str,
    max_samples: int | None,
    field: Literal["x", "raw"] = "x",
) -> Removal:
    """Several requests are the blocks of one ``X``."""
    assert state.training is not None
    rows, slots, ids = state.training.rows, NO_SLOTS, None
    n_asked, n_absent, first, unit = 0, 0, "", "rows"
    for x, y, sample_ids in requests:
        if sample_ids is not None:
            ids, _ = check_ids(sample_ids, state.id_kind)
        if x is None:
            assert ids is not None
            (found, absent), count, unit = rows.find_ids(ids), len(set(ids)), "ids"
            first = f"sample_ids[{absent[0]}] = {ids[absent[0]]!r}" if absent else ""
        else:
            codes, count, ordered = (
                state.targets.encode(y),
                x.shape[0],
                not isinstance(sample_ids, Set),
            )
            check_length(codes, count, "y")
            found, absent = rows.find_values(x, codes, ids, ordered, field, slots)
            first = first or (f"row {n_asked + absent[0]} of X" if absent else "")
        slots = np.union1d(slots, found) if len(slots) else found
        n_asked, n_absent = n_asked + count, n_absent + len(absent)
    if n_absent and missing == "raise":
        hint = ""
        if ids is not None and state.id_kind is None:
            hint = " No row was added with sample_ids."
        elif unit == "rows":
            hint = " A row must equal a held one exactly, label included."
        raise ValueError(
            f"{n_absent} of the {n_asked} {unit} to remove {'is' if n_absent == 1 else 'are'} not "
            f"held; the first is {first}.{hint} Nothing was removed. Pass missing='ignore' to "
            "skip what is not held."
        )
    excess = rows.size - len(slots) - (max_samples or rows.size)
    if len(slots) and excess > 0:  # max_samples was lowered since the last call
        slots = np.union1d(slots, np.setdiff1d(rows.oldest(excess + len(slots)), slots)[:excess])
    return Removal(slots, n_absent)
