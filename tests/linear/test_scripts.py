"""The examples and benchmarks of this subject run."""

import runpy
from pathlib import Path

import pytest

from benchmarks.linear import gaps, speed

ROOT = Path(__file__).parents[2]


def test_the_demo_predicts_as_retraining_does_and_as_well_as_the_trees(capsys):
    main = runpy.run_path(str(ROOT / "examples" / "demo.py"), {"print": print})["main"]
    main.__globals__.update(N_FIRST=3000, N_CALLS=2)
    main()
    lines = capsys.readouterr().out.splitlines()
    errors = [float(line.split()[-2]) for line in lines if line.startswith(("  The", "  Ret"))]
    for ours, retrained, trees in (errors[:3], errors[3:]):
        assert ours == pytest.approx(retrained, abs=0.2)
        assert ours < 1.05 * trees


def test_the_benchmarks_give_a_table_and_a_plot(tmp_path, capsys):
    pytest.importorskip("river", reason="it does not install beside the lowest versions")
    speed.main(["digits", "--out", str(tmp_path)])
    assert "| refit newton-cg" in capsys.readouterr().out
    assert (tmp_path / "speed-digits.png").stat().st_size > 1000
    assert gaps.main(["drift", "--calls", "1"]) == 0
