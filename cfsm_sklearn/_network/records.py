"""Dicts of arrays, such as a tokenizer's, as one string of bytes a row.

A row's padding is kept in a note, which equality ignores. So the module gets the row as it was
given, and a removal finds it under any padding.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfsm_sklearn import _tensors
from cfsm_sklearn._rows.equality import split_note, with_note
from cfsm_sklearn._typing import Array

Columns = dict[str, Array]


class Field(NamedTuple):
    name: str
    dtype: str
    #: The shape of one row's value, or None for tokens, whose number varies.
    shape: tuple[int, ...] | None
    #: What to pad with where no row shows it.
    pad: int = 0
    #: The shape of the value at each token, such as a time step's readings.
    inner: tuple[int, ...] = ()

    @property
    def n_lines(self) -> int:
        return math.prod(self.inner)

    def to_lines(self, values: Array) -> Array:
        """Return int64 of shape (rows, lines, tokens). Floats keep their bits, but for -0.0."""
        bits = (values + 0.0).view(np.int64) if self.dtype == "float64" else values.astype(np.int64)
        return bits.reshape(*values.shape[:2], self.n_lines).transpose(0, 2, 1)

    def from_lines(self, lines: Array) -> Array:
        """Undo ``to_lines``."""
        bits = np.ascontiguousarray(lines.transpose(0, 2, 1))
        values = bits.view(np.float64) if self.dtype == "float64" else bits.astype(self.dtype)
        return values.reshape(*bits.shape[:2], *self.inner)


class Tokens(NamedTuple):
    """One row's fields of varying length."""

    #: Without the padding, one line for each number at a token.
    values: Array
    left: int
    right: int
    #: Each line's value in the padding, as a column.
    fill: Array

    @property
    def width(self) -> int:
        return self.left + self.values.shape[1] + self.right


class Records(NamedTuple):
    fields: tuple[Field, ...]
    #: How a row with no note, as in format 1, is padded.
    pad_left: bool = False
    width: int = 1
    #: Whether the module is known to ignore padding on the right, so that it can be cut or added.
    ignores_padding: bool = False

    @classmethod
    def of(cls, columns: Columns, pad_id: int | None) -> Records:
        """``pad_id`` is that of a module that ignores padding, and otherwise None."""
        tokens, fields = _tokens(columns, 0), []
        for name, values in sorted(columns.items()):
            keep = values.dtype == bool or (values.dtype == np.uint8 and values.ndim > 2)
            dtype = "float64" if values.dtype.kind == "f" else "int64"
            dtype, pad = values.dtype.name if keep else dtype, (name == "input_ids" and pad_id) or 0
            if tokens is not None and (name == "attention_mask" or _is_sequence(values, tokens)):
                fields.append(Field(name, dtype, shape=None, pad=pad, inner=values.shape[2:]))
            else:
                fields.append(Field(name, dtype, shape=values.shape[1:], pad=pad))
        return cls(tuple(fields), ignores_padding=pad_id is not None)

    def cast(self, columns: Columns) -> Columns:
        """The same values in the first rows' types, for training and for prediction alike."""
        names = [field.name for field in self.fields]
        if sorted(columns) != names:
            raise ValueError(f"X has the keys {sorted(columns)}, but the rows held have {names}.")
        cast, width = {}, columns.get("attention_mask", columns.get("input_ids", np.empty(0))).shape
        for name, dtype, shape, _, inner in self.fields:
            values, expected = columns[name], (width[-1], *inner) if shape is None else shape
            if values.ndim > 2 and dtype == "float64":
                values = _tensors.match_pixels(values, "floats")
            with np.errstate(invalid="ignore"):
                cast[name] = values.astype(dtype)
            is_exact = np.can_cast(values.dtype, dtype) or (
                (cast[name] == values).all() and (dtype, values.dtype.kind) != ("uint8", "f")
            )
            if values.shape[1:] != expected or not is_exact:
                raise ValueError(
                    f"X[{name!r}] has rows of {values.dtype} and shape {values.shape[1:]}, where "
                    f"{dtype} and {expected} were expected."
                )
        return cast

    def encode(self, columns: Columns) -> Array:
        """Of columns that have been cast."""
        # Adding 0.0 turns -0.0 into 0.0.
        fixed = [columns[field.name] for field in self.fields if field.shape is not None]
        fixed = [values + 0.0 if values.dtype.kind == "f" else values for values in fixed]
        rows = np.empty(len(columns[self.fields[0].name]), object)
        rows[:] = [b"".join(values[row].tobytes() for values in fixed) for row in range(len(rows))]
        if not (ragged := self._ragged):
            return rows
        tokens = _tokens(columns, next((f.pad for f in ragged if f.name == "input_ids"), 0))
        assert tokens is not None
        lines = np.concatenate([field.to_lines(columns[field.name]) for field in ragged], axis=1)
        for row in range(len(rows)):
            values, left, right, fill = _strip(lines[row], tokens[row])
            note = np.array([left, right, *fill.ravel()], np.int64).tobytes()
            rows[row] = with_note(rows[row] + values.tobytes(), note)
        return rows

    def by_width(self, rows: Array) -> list[tuple[Array, Columns]]:
        """For each width that these rows were given in, their places and their dict."""
        fixed, tokens = self._read(rows)
        if not tokens or self.ignores_padding:
            tokens = [row._replace(right=0) for row in tokens]
            return [(np.arange(len(rows)), fixed | self._pad_tokens(tokens, on_left=False))]
        widths = np.array([row.width for row in tokens])
        groups = []
        for width in np.unique(widths):
            places = np.flatnonzero(widths == width)
            columns = {name: values[places] for name, values in fixed.items()}
            groups.append(
                (places, columns | self._pad_tokens([tokens[at] for at in places], False))
            )
        return groups

    def decode(self, rows: Array) -> Columns:
        """One dict. Narrow rows are padded further, on the side where padding was given."""
        fixed, tokens = self._read(rows)
        on_left = not self.ignores_padding and any(row.left for row in tokens)
        return fixed | self._pad_tokens(tokens, on_left)

    @property
    def _ragged(self) -> list[Field]:
        return [field for field in self.fields if field.shape is None]

    @property
    def _pads(self) -> list[int]:
        return [field.pad for field in self._ragged for _ in range(field.n_lines)]

    def _read(self, rows: Array) -> tuple[Columns, list[Tokens]]:
        fixed, offset = {}, 0
        for name, dtype, shape, *_ in self.fields:
            if shape is not None:
                parts = [np.frombuffer(row, dtype, math.prod(shape), offset) for row in rows]
                fixed[name] = np.array(parts, dtype).reshape(len(rows), *shape)
                offset += math.prod(shape) * np.dtype(dtype).itemsize
        pads, tokens = self._pads, []
        for content, note in map(split_note, rows) if pads else ():
            values = np.frombuffer(content[offset:], np.int64).reshape(len(pads), -1)
            lack = max(self.width - values.shape[1], 0)
            implied = [lack * self.pad_left, lack * (not self.pad_left), *pads]
            left, right, *fill = np.frombuffer(note, np.int64).tolist() or implied
            tokens.append(Tokens(values, left, right, np.array(fill)[:, None]))
        return fixed, tokens

    def _pad_tokens(self, tokens: list[Tokens], on_left: bool) -> Columns:
        ragged, width = self._ragged, max([1, *(row.width for row in tokens)])
        shown = (row.fill for row in tokens if row.left or row.right)
        fill = next(shown, np.array(self._pads)[:, None])
        padded = np.empty((len(fill), len(tokens), width), np.int64)
        for place, row in enumerate(tokens):
            start = row.left + (width - row.width) * on_left
            padded[:, place] = row.fill if row.left or row.right else fill
            padded[:, place, start : start + row.values.shape[1]] = row.values
        parts = np.split(padded.transpose(1, 0, 2), np.cumsum([f.n_lines for f in ragged]), axis=1)
        return {f.name: f.from_lines(lines) for f, lines in zip(ragged, parts, strict=False)}


def _is_sequence(values: Array, tokens: Array) -> bool:
    """Tell whether there is a value for each token, and not just as many of something else."""
    if values.shape[:2] != tokens.shape or values.ndim > 3:
        return False
    if values.ndim == 3:
        return bool(values.dtype != np.uint8)
    # Floats may be a table's columns, unless they are all the same in the padding.
    return values.dtype.kind != "f" or len(np.unique(values[~tokens])) == 1


def _strip(lines: Array, is_token: Array) -> Tokens:
    """Padding is what lies outside the tokens, if each field has one value all through it."""
    places = np.flatnonzero(is_token)
    start, stop = (places[0], places[-1] + 1) if len(places) else (0, 0)
    padding = np.hstack([lines[:, :start], lines[:, stop:]])
    if not padding.size or (padding != padding[:, :1]).any():
        return Tokens(lines, 0, 0, np.zeros((len(lines), 1), np.int64))
    return Tokens(lines[:, start:stop], start, lines.shape[1] - stop, padding[:, :1])


def _tokens(columns: Columns, pad_id: int) -> Array | None:
    """Which places hold a token. Without a mask, the padding is a trailing run of ``pad_id``."""
    mask, ids = columns.get("attention_mask"), columns.get("input_ids")
    if mask is not None and mask.ndim == 2:
        return mask != 0
    if mask is not None or ids is None or ids.ndim != 2:
        return None
    return np.asarray(np.logical_or.accumulate(ids[:, ::-1] != pad_id, axis=1)[:, ::-1])
