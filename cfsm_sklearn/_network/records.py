"""Dicts of arrays, such as a tokenizer's, as one string of bytes a row with no padding in it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._typing import Array


class Field(NamedTuple):
    name: str
    dtype: str
    #: The shape of one row's value, or None for tokens, whose number varies.
    shape: tuple[int, ...] | None
    pad: int = 0


class Records(NamedTuple):
    fields: tuple[Field, ...]
    pad_left: bool
    #: Batches are padded to this at least, for a module that may count on the width it was given.
    width: int

    @classmethod
    def of(cls, columns: dict[str, Array], keep_width: bool) -> Records:
        tokens, fields = _tokens(columns), []
        for name, values in sorted(columns.items()):
            dtype = "float64" if values.dtype.kind == "f" else "int64"
            if tokens is not None and values.shape == tokens.shape and dtype == "int64":
                padding = values[~tokens]
                fields.append(Field(name, dtype, None, int(padding[0]) if len(padding) else 0))
            else:
                keep = values.dtype == bool or (values.dtype == np.uint8 and values.ndim > 2)
                fields.append(Field(name, values.dtype.name if keep else dtype, values.shape[1:]))
        if tokens is None:
            return cls(tuple(fields), False, 1)
        return cls(tuple(fields), not tokens[:, 0].all(), tokens.shape[1] if keep_width else 1)

    def encode(self, columns: dict[str, Array]) -> Array:
        names = [field.name for field in self.fields]
        if sorted(columns) != names:
            raise ValueError(f"X has the keys {sorted(columns)}, but the rows held have {names}.")
        tokens = _tokens(columns)
        fixed: list[Array] = []
        ragged: list[Array] = []
        for name, dtype, shape, _ in self.fields:
            values = columns[name]
            expected = tokens.shape[1:] if shape is None and tokens is not None else shape
            if values.shape[1:] != expected or not np.can_cast(values.dtype, dtype):
                raise ValueError(
                    f"X[{name!r}] has rows of {values.dtype} and shape {values.shape[1:]}, where "
                    f"{dtype} and {expected} were expected."
                )
            values = values.astype(dtype)
            # Adding 0.0 turns -0.0 into 0.0.
            (ragged if shape is None else fixed).append(
                values + 0.0 if dtype == "float64" else values
            )
        rows = np.empty(len(columns[names[0]]), object)
        for row in range(len(rows)):
            parts = [values[row] for values in fixed]
            parts += [values[row, tokens[row]] for values in ragged if tokens is not None]
            rows[row] = b"".join(part.tobytes() for part in parts)
        return rows

    def decode(self, rows: Array) -> dict[str, Array]:
        """The dict again, padded to one length."""
        columns, offset = {}, 0
        for name, dtype, shape, _ in self.fields:
            if shape is not None:
                parts = [np.frombuffer(row, dtype, math.prod(shape), offset) for row in rows]
                columns[name] = np.stack(parts).reshape(len(rows), *shape)
                offset += parts[0].nbytes
        ragged = [field for field in self.fields if field.shape is None]
        if ragged:
            parts = [np.frombuffer(row[offset:], np.int64).reshape(len(ragged), -1) for row in rows]
            width = max(self.width, *(part.shape[1] for part in parts))
            padded = np.empty((len(ragged), len(rows), width), np.int64)
            padded[:] = np.array([field.pad for field in ragged])[:, None, None]
            for row, part in enumerate(parts):
                start = width - part.shape[1] if self.pad_left else 0
                padded[:, row, start : start + part.shape[1]] = part
            columns.update(zip((field.name for field in ragged), padded, strict=True))
        return columns


def _tokens(columns: dict[str, Array]) -> Array | None:
    """Which places hold a token. Without a mask, trailing zeros are the padding."""
    mask, ids = columns.get("attention_mask"), columns.get("input_ids")
    if mask is not None and mask.ndim == 2 and mask.dtype.kind != "f":
        return mask != 0
    if mask is not None or ids is None or ids.ndim != 2:
        return None
    return np.asarray(np.logical_or.accumulate(ids[:, ::-1] != 0, axis=1)[:, ::-1])
