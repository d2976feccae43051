"""The examples and benchmarks of this subject run."""

import runpy
from pathlib import Path

from benchmarks.routine import rows

ROOT = Path(__file__).parents[2]


def test_the_window_example_follows_the_drift():
    errors = runpy.run_path(str(ROOT / "examples" / "sliding_window.py"))["errors"]
    assert sum(errors["window of 500"]) < sum(errors["every row"]) / 5


def test_the_benchmark_of_changing_rows_ends_each_stream_at_the_optimum(capsys):
    assert rows.main(["--sizes", "3000"]) == 0
    assert "| Replace |" in capsys.readouterr().out
