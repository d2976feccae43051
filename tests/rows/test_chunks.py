"""The column of raw rows, against a dict of rows by slot."""

import numpy as np
import pyarrow as pa
import pytest

from cfsm_sklearn._rows import chunks
from cfsm_sklearn._rows.chunks import TEXT, TableColumn
from cfsm_sklearn._saving import tables


def draw_table(rng, slots, n_levels):
    towns = [f"<town {one}>" if one else None for one in rng.integers(n_levels, size=len(slots))]
    towns = [f"<only {s}>" if s % 97 == 0 else town for s, town in zip(slots, towns, strict=True)]
    return pa.table({"slot": slots, "town": pa.array(towns, TEXT)})


@pytest.mark.parametrize("seed", range(4))
def test_it_holds_the_right_rows_and_no_byte_of_the_others(seed, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 600)
    monkeypatch.setattr(chunks, "_SAMPLE", 64)
    rng, column, held, size = np.random.default_rng(seed), TableColumn(), {}, 0
    for _ in range(25):
        slots = np.arange(size, size + rng.choice([2, 40, 900]))
        table = draw_table(rng, slots, rng.choice([3, 12, 500]))
        column, size = column.extend_by(size, table), size + len(slots)
        held |= dict(zip(slots.tolist(), table.to_pylist(), strict=True))
        gone = rng.choice(list(held), rng.integers(len(held) // 3 + 1), replace=False)
        column = column.without(gone)
        traces = [held.pop(slot)["town"] for slot in gone.tolist()]
        arrays = [one for chunk in column.chunks for one in chunk.table["town"].chunks]
        buffers = [b for one in arrays for b in getattr(one, "dictionary", one).buffers() if b]
        content = b"".join(buffer.to_pybytes() for buffer in buffers)
        assert not [one for one in traces if one and "only" in one and one.encode() in content]
        some = np.sort(rng.choice(list(held), len(held) // 2 + 1, replace=False))
        expected = [held[slot] for slot in some.tolist()]
        assert column.take(some).to_pylist() == column.pack(some).to_pylist() == expected


def test_a_packed_table_does_not_depend_on_the_calls_that_brought_its_rows():
    table, in_parts = draw_table(np.random.default_rng(0), np.arange(5000), 9), TableColumn()
    for start in range(0, 5000, 300):
        in_parts = in_parts.extend_by(start, table.slice(start, 300))
    packed = [one.pack(slice(700, 4950)) for one in (in_parts, TableColumn().extend_by(0, table))]
    assert pa.types.is_dictionary(packed[0]["town"].type)
    assert len({tables.digest(tables.to_arrow({"raw": one})) for one in packed}) == 1
