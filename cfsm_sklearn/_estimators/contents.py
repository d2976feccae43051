"""Validated rows on their way into the store."""

from __future__ import annotations

from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._data.inputs import check_ids, check_length, check_weights
from cfsm_sklearn._data.targets import Targets
from cfsm_sklearn._estimators.state import Fitted
from cfsm_sklearn._rows import MemoryRows
from cfsm_sklearn._rows.base import Fields, fields_of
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

    def beside(self, x: Table) -> Fields:
        """What a new store holds of these rows."""
        return fields_of(x, self.y, self.weight, self.ids, self.raw)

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
