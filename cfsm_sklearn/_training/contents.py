"""Validated rows on their way into the store, or out of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._data.ids import IdKind, check_ids, fields_of_ids
from cfsm_sklearn._data.inputs import MAX_CELLS, check_cells, check_length, check_weights
from cfsm_sklearn._data.targets import Targets
from cfsm_sklearn._data.times import Unit, check_times
from cfsm_sklearn._rows.base import RAW, Fields
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._training.weighting import Weighting, given_field
from cfsm_sklearn._typing import Array


class Contents(NamedTuple):
    """All that is held of some rows, apart from their features."""

    y: Array
    #: As given, with no decay.
    weight: Array
    #: By field, in the order given.
    ids: Fields | None
    #: What ``y`` is coded in.
    targets: Targets
    id_kind: IdKind
    times: Array | None = None
    time_unit: Unit | None = None
    #: A pipeline's raw rows, as an Arrow table. It is set just before they are stored.
    raw: Any = None

    @classmethod
    def checked(
        cls,
        known: Fitted | Contents,
        n_rows: int,
        y: Any,
        classes: Any,
        sample_weight: Any,
        sample_ids: Any,
        timestamps: Any = None,
    ) -> Contents:
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        for name, values in (("y", y), ("classes", classes), ("sample_weight", sample_weight)):
            if values is not None and (type(values) is not np.ndarray or values.size > MAX_CELLS):
                check_cells(values, name)
        targets, codes = known.targets.learn(y, classes)
        check_length(codes, n_rows, "y")
        ids, id_kind, times, unit = None, known.id_kind, None, None
        if sample_ids is not None:
            ids, id_kind = check_ids(sample_ids, id_kind, n_rows)
        if timestamps is not None:
            times, unit = check_times(timestamps, known.time_unit, n_rows)
        weight = check_weights(sample_weight, n_rows)
        return cls(codes, weight, ids, targets, id_kind, times, unit)

    @classmethod
    def of(
        cls, state: Fitted, slots: Array | None = None, without: Array | None = None
    ) -> Contents:
        """Of the rows held in ``slots``, or of all that are not in ``without``."""
        training = state.training
        assert training is not None
        rows = training.rows if without is None else training.rows.without(without)
        given, id_fields = given_field(training.weighting), fields_of_ids(training.id_kind)
        fields = rows.select(slots, ["y", given, *id_fields, *["time"] * bool(training.timeline)])
        ids = {name: fields[name] for name in id_fields} or None
        described = state.targets, training.id_kind, fields.get("time"), state.time_unit
        return cls(fields["y"], fields[given], ids, *described)

    def for_store(self, weighting: Weighting | None) -> tuple[Array, Fields | None]:
        """The weights that models are to see, and the store's extra fields."""
        if weighting is None and self.times is None and self.raw is None:
            return self.weight, self.ids
        extras = {"time": self.times, "given_weight": weighting and self.weight, RAW: self.raw}
        extras = {name: part for name, part in extras.items() if part is not None}
        weight = weighting.weights(self.weight, self.times) if weighting else self.weight
        return weight, extras | (self.ids or {})

    def select(self, positions: Array | slice) -> Contents:
        times = None if self.times is None else self.times[positions]
        ids = self.ids and {name: part[positions] for name, part in self.ids.items()}
        y, weight = self.y[positions], self.weight[positions]
        return self._replace(y=y, weight=weight, ids=ids, times=times)

    @classmethod
    def joined(cls, parts: Sequence[Contents]) -> Contents:
        """Coded as the last part is. Where only some have a field, the others' rows get None."""

        def column(pieces: list[Array | None]) -> Any:
            if all(piece is None for piece in pieces):
                return None
            pairs = zip(pieces, parts, strict=True)
            return np.concatenate([np.full(len(b.y), None) if a is None else a for a, b in pairs])

        all_ids = [part.ids or {} for part in parts]
        id_fields = dict.fromkeys(name for ids in all_ids for name in ids)
        ids = {name: column([one.get(name) for one in all_ids]) for name in id_fields}
        names = ("y", "weight", "times")
        columns = {name: column([getattr(part, name) for part in parts]) for name in names}
        return parts[-1]._replace(ids=ids or None, **columns)

    def relearnt(self) -> Contents:
        """Coded as they would be if they were the first rows."""
        targets, y = self.targets.relearn(self.y)
        return self._replace(y=y, targets=targets)
