"""The examples and benchmarks of this subject run."""

import runpy
from pathlib import Path

import numpy as np

from benchmarks.meta import omniglot, sines

ROOT = Path(__file__).parents[2]


def test_the_meta_learning_benchmarks_give_their_tables_and_plots(tmp_path, capsys):
    images = np.random.default_rng(0).integers(256, size=(6, 20, 4, 4), dtype=np.uint8)
    np.savez(tmp_path / "omniglot.npz", images=images, background=np.arange(6) < 3)
    folders = ["--data", str(tmp_path), "--out", str(tmp_path)]
    for experiment in ("paper", "transfer"):
        omniglot.main([experiment, "--rounds", "2", "--width", "2", *folders])
    assert "| train on everything |" in capsys.readouterr().out
    assert "| 16 |" in sines.regret(4, tmp_path)
    assert {path.name for path in tmp_path.glob("*.png")} == {"omniglot.png", "regret.png"}


def test_the_meta_learning_example_beats_both_ridges():
    errors = runpy.run_path(str(ROOT / "examples" / "one_task_a_group.py"))["errors"]
    adapted, *others = map(np.mean, errors.values())
    assert adapted < 0.8 * min(others)
