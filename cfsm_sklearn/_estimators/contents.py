"""Validated rows on their way into the store, and requests to take some out."""

from __future__ import annotations

from collections.abc import Iterable, Set
from typing import Any, Literal, NamedTuple

import numpy as np

from cfsm_sklearn._estimators.inputs import check_ids, check_length, check_weights, has_no_rows
from cfsm_sklearn._estimators.state import Fitted
from cfsm_sklearn._estimators.targets import Targets
from cfsm_sklearn._rows import MemoryRows
from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._typing import Array, Table


class Contents(NamedTuple):
    """All that is held of some rows, apart from their features."""

    y: Array
    weight: Array
    ids: Array | None
    #: Under a pipeline, each row as it was before the transformers.
    raw: Array | None
    #: What ``y`` is coded in.
    targets: Targets
    id_kind: str | None

    @classmethod
    def checked(
        cls,
        known: Fitted | Contents,
        n_rows: int,
        y: Any,
        classes: Any,
        sample_weight: Any,
        sample_ids: Any,
    ) -> Contents:
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        targets, codes = known.targets.learn(y, classes)
        check_length(codes, n_rows, "y")
        ids, id_kind = None, known.id_kind
        if isinstance(sample_ids, Set):
            raise ValueError(
                "sample_ids is a set, which has no order. Pass one id a row, in a list."
            )
        if sample_ids is not None:
            ids, id_kind = check_ids(sample_ids, id_kind)
            check_length(ids, n_rows, "sample_ids")
        return cls(codes, check_weights(sample_weight, n_rows), ids, None, targets, id_kind)

    @classmethod
    def of(cls, rows: MemoryRows, targets: Targets, id_kind: str | None) -> Contents:
        ids, raw = (rows.values(name) if name in rows.columns else None for name in ("id", "raw"))
        return cls(rows.values("y"), rows.values("weight"), ids, raw, targets, id_kind)

    def last(self, count: int | None) -> Contents:
        if count is None or count >= len(self.y):
            return self
        ids, raw = (None if part is None else part[-count:] for part in (self.ids, self.raw))
        return self._replace(y=self.y[-count:], weight=self.weight[-count:], ids=ids, raw=raw)

    def after(self, earlier: Contents) -> Contents:
        joined = {}
        for name in ("y", "weight", "ids", "raw"):
            parts = [(getattr(one, name), len(one.y)) for one in (earlier, self)]
            if any(part is not None for part, _ in parts):
                filled = [np.full(size, None) if part is None else part for part, size in parts]
                joined[name] = np.concatenate(filled)
        return self._replace(**joined)  # type: ignore[arg-type]

    def relearnt(self) -> Contents:
        """Coded as they would be if they were the first rows."""
        targets, y = self.targets.relearn(self.y)
        return self._replace(y=y, targets=targets)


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
