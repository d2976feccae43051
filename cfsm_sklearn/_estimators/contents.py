"""Validated rows on their way into the store, and requests to take some out."""

from __future__ import annotations

from collections.abc import Set
from typing import Any, Literal, NamedTuple

import numpy as np

from cfsm_sklearn._estimators.inputs import check_ids, check_length, check_weights, has_no_rows
from cfsm_sklearn._estimators.state import Fitted, Training
from cfsm_sklearn._estimators.targets import Targets
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.search import find_ids, find_values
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
        cls, state: Fitted, n_rows: int, y: Any, classes: Any, sample_weight: Any, sample_ids: Any
    ) -> Contents:
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        targets, codes = state.targets.learn(y, classes)
        check_length(codes, n_rows, "y")
        ids, id_kind = None, state.training.id_kind if state.training else None
        if isinstance(sample_ids, Set):
            raise ValueError(
                "sample_ids is a set, which has no order. Pass one id a row, in a list."
            )
        if sample_ids is not None:
            ids, id_kind = check_ids(sample_ids, id_kind)
            check_length(ids, n_rows, "sample_ids")
        return cls(codes, check_weights(sample_weight, n_rows), ids, None, targets, id_kind)

    @classmethod
    def of(cls, rows: Rows, targets: Targets, id_kind: str | None) -> Contents:
        y, weight = rows.values("y"), rows.values("weight")
        return cls(y, weight, rows.optional("id"), rows.optional("raw"), targets, id_kind)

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


def find(
    training: Training,
    targets: Targets,
    x: Table | None,
    y: Any,
    sample_ids: Any,
    missing: str,
    max_samples: int | None,
    field: Literal["x", "raw"] = "x",
) -> Removal:
    rows, ids = training.rows, None
    if sample_ids is not None:
        ids, _ = check_ids(sample_ids, training.id_kind)
    if x is None:
        assert ids is not None
        slots, absent = find_ids(rows, ids)
        asked = f"{len(set(ids))} ids"
        first = f"sample_ids[{absent[0]}] = {ids[absent[0]]!r}" if absent else ""
    else:
        codes = targets.encode(y)
        check_length(codes, x.shape[0], "y")
        slots, absent = find_values(rows, x, codes, ids, not isinstance(sample_ids, Set), field)
        asked, first = f"{len(codes)} rows", f"row {absent[0]} of X" if absent else ""
    if absent and missing == "raise":
        hint = ""
        if ids is not None and training.id_kind is None:
            hint = " No row was added with sample_ids."
        elif x is not None:
            hint = " A row must equal a held one exactly, label included."
        raise ValueError(
            f"{len(absent)} of the {asked} to remove {'is' if len(absent) == 1 else 'are'} not "
            f"held; the first is {first}.{hint} Nothing was removed. Pass missing='ignore' to "
            "skip what is not held."
        )
    excess = rows.size - len(slots) - (max_samples or rows.size)
    if len(slots) and excess > 0:  # max_samples was lowered since the last call
        slots = np.union1d(slots, np.setdiff1d(rows.oldest(excess + len(slots)), slots)[:excess])
    return Removal(slots, len(absent))
