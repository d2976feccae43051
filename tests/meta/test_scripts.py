"""The examples and benchmarks of this subject run."""

import runpy
from pathlib import Path

import numpy as np

from benchmarks.meta import baselines, sines

ROOT = Path(__file__).parents[2]


def test_the_meta_learning_benchmarks_give_their_tables_and_plots(tmp_path, capsys, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(4, 20, 4, 4), dtype=np.uint8)
    np.savez(tmp_path / "omniglot.npz", images=images, background=np.arange(4) < 2)
    monkeypatch.setattr(baselines, "N_TEST_TASKS", 2)
    tiny = {"omniglot": (lambda *args: baselines.run_omniglot(2, 2, [0.01], *args), max)}
    monkeypatch.setattr(baselines, "EXPERIMENTS", tiny)
    baselines.main(["--seeds", "1", "--data", str(tmp_path)])
    assert "| prototypical network |" in capsys.readouterr().out
    assert "| 16 |" in sines.regret(4, tmp_path)
    assert (tmp_path / "regret.png").exists()


def test_the_meta_learning_example_beats_a_pooled_model_with_ridge():
    errors = runpy.run_path(str(ROOT / "examples" / "one_task_a_group.py"))["errors"]
    adapted, *others = map(np.mean, errors.values())
    assert adapted < 0.8 * min(others)
