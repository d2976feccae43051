"""The fields that hold ids, and what a search by id asks for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cfsm_sklearn._typing import Array


def id_field(name: str | None) -> str:
    """The store's field for the id of this name, or for plain ids."""
    return "id" if name is None else f"id:{name}"


def is_id_field(field: str) -> bool:
    return field == "id" or field.startswith("id:")


class IdQuery:
    """Ids by field. A row must match in every field.

    It must match all the ``paired`` columns at one position, and each of the others anywhere.
    """

    def __init__(self, columns: dict[str, Array], paired: Sequence[str]) -> None:
        self.columns, self.paired = columns, paired

    @cached_property
    def lines(self) -> list[tuple[Any, ...]]:
        """The ids at each position of the paired columns."""
        return self.lines_of(self.columns)

    def lines_of(self, rows: Mapping[str, Array]) -> list[tuple[Any, ...]]:
        """The ids of these rows in the paired fields."""
        return list(zip(*(rows[field].tolist() for field in self.paired), strict=True))

    def accepts(self, ids: Mapping[str, Any], line: tuple[Any, ...] | None = None) -> bool:
        """Whether a row with these ids is asked for, by that ``line`` or else by any."""
        if self.paired:
            own = tuple(ids[field] for field in self.paired)
            if own not in (self._line_set if line is None else [line]):
                return False
        return all(ids[field] in wanted for field, wanted in self._sets.items())

    def accepts_each(self, rows: Mapping[str, Array]) -> Array:
        lines = zip(*(rows[field].tolist() for field in self.columns), strict=True)
        by_field = (dict(zip(self.columns, line, strict=True)) for line in lines)
        return np.fromiter(map(self.accepts, by_field), bool)

    @cached_property
    def _line_set(self) -> set[tuple[Any, ...]]:
        return set(self.lines)

    @cached_property
    def _sets(self) -> dict[str, set[Any]]:
        others = self.columns.keys() - self.paired
        return {field: set(self.columns[field].tolist()) for field in others}
