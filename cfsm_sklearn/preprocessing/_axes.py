"""One variable's basis functions: hats on a number's knots, or indicators of its levels."""

from __future__ import annotations

from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from cfsm_sklearn._typing import Array, Plain
from cfsm_sklearn.preprocessing._reading import Categories

#: For each row, the functions that may be non-zero there and their values, as lines of two arrays.
Entries: TypeAlias = tuple[Array, Array]
#: A missing number may lie far from a typical one, so its indicator is taller than a hat.
MISSING_HEIGHT = 2.0


class Hats:
    """Splines of degree 1, which are flat beyond the end knots.

    NaN is read as ``fill``. If that is None, it has an indicator of its own.
    """

    def __init__(self, knots: Array, fill: float | None) -> None:
        self.knots, self.fill, self.has_missing = knots, fill, fill is None
        self.size = len(knots) + self.has_missing

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Hats)
            and self.fill == other.fill
            and self.knots.tobytes() == other.knots.tobytes()
        )

    def evaluate(self, x: Array) -> Entries:
        knots, is_missing = self.knots, np.isnan(x)
        index, value = np.zeros((2, len(x)), np.int32), np.zeros((2, len(x)))
        if len(knots):
            inside = np.minimum(np.maximum(x, knots[0]), knots[-1])
            if self.fill is not None:
                inside[is_missing] = min(max(self.fill, knots[0]), knots[-1])
            left = knots[1:-1].searchsorted(inside, "right")
            start, right = knots[left], left + 1
            index[0], index[1] = left, right
            np.divide(inside - start, knots[right] - start, out=value[1])
            np.subtract(1, value[1], out=value[0])
        if self.has_missing:
            index[:, is_missing] = self.size - 1
            value[0, is_missing], value[1, is_missing] = MISSING_HEIGHT, 0
        return index, value

    def name_functions(self, variable: str, is_date: bool) -> list[str]:
        names = [f"{variable}≈{text}" for text in _format_knots(self.knots, is_date)]
        return names + [f"{variable} is missing"] * self.has_missing

    def find_sources(self, old: Hats) -> Array:
        """Return each function's position in ``old``, or -1."""
        sources = np.full(self.size, -1)
        if len(old.knots):
            places = old.knots.searchsorted(self.knots).clip(max=len(old.knots) - 1)
            sources[: len(self.knots)] = np.where(old.knots[places] == self.knots, places, -1)
            # An end that has moved is nearly the function that it was, and keeps its weight.
            for end, old_end in ((0, 0), (len(self.knots) - 1, len(old.knots) - 1)):
                if len(self.knots) and sources[end] < 0 and old_end not in sources:
                    sources[end] = old_end
        if self.has_missing and old.has_missing:
            sources[-1] = old.size - 1
        return sources

    def mark_changed(self, old: Hats, x: Array) -> Array:
        """Mark the values at which ``old`` has other functions."""
        shared = np.intersect1d(self.knots, old.knots, assume_unique=True)
        edges = np.concatenate(([-np.inf], shared, [np.inf]))
        changed = np.setxor1d(self.knots, old.knots, assume_unique=True)
        marks = np.isnan(x) & (self.fill != old.fill)
        x = x if self.fill is None else np.where(np.isnan(x), self.fill, x)
        for gap in set(shared.searchsorted(changed).tolist()):
            marks |= (edges[gap] < x) & (x < edges[gap + 1])
        return marks

    def to_plain(self) -> Plain:
        return {"knots": self.knots, "fill": self.fill}


class Indicators:
    """One function for each level. Any other level has none, and so gets the average effect."""

    def __init__(self, levels: list[Any]) -> None:
        self.levels, self.size = levels, len(levels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Indicators) and self.levels == other.levels

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {level: place for place, level in enumerate(self.levels)}

    def _find(self, levels: list[Any]) -> Array:
        return np.array([self._places.get(level, -1) for level in levels], np.int32)

    def evaluate(self, values: Categories) -> Entries:
        index = self._find(values.levels)[values.codes][None]
        return index, (index >= 0).astype(np.float64)

    def name_functions(self, variable: str, is_date: bool) -> list[str]:
        names = [f"{variable}={level}" for level in self.levels if level is not None]
        return names + [f"{variable} is missing"] * (None in self._places)

    def find_sources(self, old: Indicators) -> Array:
        """Return each function's position in ``old``, or -1."""
        return old._find(self.levels)

    def mark_changed(self, old: Indicators, values: Categories) -> Array:
        """Mark the values at which ``old`` has other functions."""
        return ((self._find(values.levels) < 0) != (old._find(values.levels) < 0))[values.codes]

    def to_plain(self) -> Plain:
        return {"levels": self.levels}


Axis: TypeAlias = Hats | Indicators


def restore_axis(plain: Plain) -> Axis:
    return Hats(**plain) if "knots" in plain else Indicators(**plain)


def multiply(first: Entries, second: Entries, second_size: int) -> Entries:
    """Return the entries of the products of two axes' functions."""
    shape = -1, first[0].shape[1]
    index = first[0][:, None] * second_size + second[0]
    return index.reshape(shape), (first[1][:, None] * second[1]).reshape(shape)


def _format_knots(knots: Array, is_date: bool) -> list[str]:
    """Write the knots as briefly as tells them apart."""
    if is_date and len(knots) and knots[0] > -719_162 and knots[-1] < 2_932_896:  # years 1 to 9999
        times = [str(datetime(1970, 1, 1) + timedelta(days)) for days in knots.tolist()]
        choices = ([time[:length] for time in times] for length in (10, 16, 19, 26))
    else:
        choices = ([f"{knot:.{digits}g}" for knot in knots.tolist()] for digits in range(7, 17))
    distinct = (texts for texts in choices if len(set(texts)) == len(texts))
    return next(distinct, list(map(repr, knots.tolist())))
