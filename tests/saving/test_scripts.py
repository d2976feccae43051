"""The examples and benchmarks of this subject run."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.routine import daily

ROOT = Path(__file__).parents[2]


def test_the_daily_routine_example_learns():
    assert runpy.run_path(str(ROOT / "examples" / "daily_table.py"))["accuracy"] > 0.75


def test_the_nightly_benchmark_ends_with_the_model_that_retraining_gives(
    tmp_path, capsys, monkeypatch
):
    rng = np.random.default_rng(0)
    for part in ("train", "test"):
        age, job = rng.integers(18, 80, 2000), rng.choice(["clerk", "cook", "?"], 2000)
        rich = age / 5 + 2 * (job == "clerk") + rng.logistic(size=2000) > 11
        frame = pd.DataFrame({"age": age, "job": job, "income": np.where(rich, "high", "low")})
        frame.to_csv(tmp_path / f"adult_{part}.csv.gz", index=False)
    monkeypatch.setitem(daily.TABLES, "adult", (daily.adult, 1, 1))
    assert daily.main(["--data", str(tmp_path), "--tables", "adult"]) == 0
    assert "| adult | 99" in capsys.readouterr().out
