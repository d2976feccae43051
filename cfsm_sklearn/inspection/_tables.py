"""Results as tables. Users' labels, ids and names stay text in every form."""

from __future__ import annotations

import html
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from cfsm_sklearn._extras import require
from cfsm_sklearn._typing import Array

#: A longer cell keeps its two ends, since a pipeline's feature names differ at the last.
MAX_CELL = 65


class Table(ABC):
    #: Columns by name: those that name a line, and the others.
    _index: dict[str, Array]
    _columns: dict[str, Array]

    @abstractmethod
    def _summary(self) -> tuple[str, Array, list[str]]:
        """A title, the lines to print, and notes to go under them."""

    def to_frame(self) -> Any:
        """The whole result, as a pandas frame."""
        pandas = require("pandas")
        index = pandas.MultiIndex.from_arrays(list(self._index.values()), names=list(self._index))
        index = index if index.nlevels > 1 else index.get_level_values(0)
        return pandas.DataFrame(self._columns, index=index)

    def __repr__(self) -> str:
        title, cells, notes = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        aligns = [str.ljust] * len(self._index) + [
            str.ljust if name == "note" else str.rjust for name in self._columns
        ]
        lines = (zip(aligns, line, widths, strict=True) for line in cells)
        body = ("  ".join(align(cell, width) for align, cell, width in line) for line in lines)
        return "\n".join([title, *map(str.rstrip, body), *notes])

    def _repr_html_(self) -> str:
        def tagged(tag: str, *texts: str) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        title, (header, *body), notes = self._cells()
        lines = "".join(f"<tr>{tagged('td', *line)}</tr>" for line in body)
        table = (
            f"<table><thead><tr>{tagged('th', *header)}</tr></thead><tbody>{lines}</tbody></table>"
        )
        # These classes keep a notebook from reading a label with dollar signs as mathematics.
        start = '<div class="tex2jax_ignore mathjax_ignore">'
        return f"{start}{tagged('p', title)}{table}{tagged('p', *notes)}</div>"

    def _cells(self) -> tuple[str, list[list[str]], list[str]]:
        title, lines, notes = self._summary()
        named = [*self._index.items(), *self._columns.items()]
        columns = [[shown(name), *map(shown, column[lines].tolist())] for name, column in named]
        return title, [list(line) for line in zip(*columns, strict=True)], notes


def shown(value: Any) -> str:
    """On one line, with no control character."""
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.4g}"
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))
    end = MAX_CELL // 2
    return text if len(text) <= MAX_CELL else f"{text[:end]}…{text[-end:]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def new_axes(height: float = 3.6, width: float = 7) -> Any:
    return require("matplotlib.pyplot").subplots(figsize=(width, height), layout="constrained")[1]


def by_target(name: str, values: Array) -> dict[str, Array]:
    """One column, or one for each target."""
    if values.ndim == 1:
        return {name: values}
    return {f"{name}_{number}": column for number, column in enumerate(values.T)}
