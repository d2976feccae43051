"""The fields that hold ids, and what a search by id asks for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from cfsm_sklearn._typing import Array


def id_field(name: str | None) -> str:
    """The store's field for the id of this name, or for plain ids."""
    return "id" if name is None else f"id:{name}"


def is_id_field(field: str) -> bool:
    return field == "id" or field.startswith("id:")


class IdQuery:
    """Ids by field. A row must match in every field.

    If the columns are ``paired``, it must match them all at one position. Otherwise, each anywhere.
    """

    def __init__(self, columns: dict[str, Array], paired: bool) -> None:
        self.columns, self.paired = columns, paired

    @cached_property
    def lines(self) -> list[tuple[Any, ...]]:
        """The ids at each position of paired columns."""
        return list(zip(*(ids.tolist() for ids in self.columns.values()), strict=True))

    def accepts(self, ids: Sequence[Any]) -> bool:
        """Whether a row with these ids, one for each field, is asked for."""
        if self.paired:
            return tuple(ids) in self._line_set
        return all(one in wanted for one, wanted in zip(ids, self._sets, strict=True))

    @cached_property
    def _line_set(self) -> set[tuple[Any, ...]]:
        return set(self.lines)

    @cached_property
    def _sets(self) -> list[set[Any]]:
        return [set(ids.tolist()) for ids in self.columns.values()]
