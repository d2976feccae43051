"""The examples and benchmarks of this subject run."""

import runpy
from pathlib import Path

import pytest

from benchmarks.linear import gaps, speed

ROOT = Path(__file__).parents[2]


def test_the_demo_stays_at_the_optimum(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), {"print": print})["main"]()
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "CSVRG" in line]
    assert [float(line[2]) <= 1e-4 for line in lines] == [True] * 3


def test_the_benchmarks_give_a_table_and_a_plot(tmp_path, capsys):
    pytest.importorskip("river", reason="it does not install beside the lowest versions")
    speed.main(["digits", "--out", str(tmp_path)])
    assert "| refit newton-cg" in capsys.readouterr().out
    assert (tmp_path / "speed-digits.png").stat().st_size > 1000
    assert gaps.main(["drift", "--calls", "1"]) == 0
