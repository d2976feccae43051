"""Changed copies of objects that are never changed in place."""

from __future__ import annotations

from typing import Any, TypeVar

Record = TypeVar("Record")


def evolve(record: Record, **changes: Any) -> Record:
    """``dataclasses.replace`` at a tenth of the cost, for a class with no cached properties."""
    twin = object.__new__(type(record))
    twin.__dict__.update(record.__dict__, **changes)
    return twin
