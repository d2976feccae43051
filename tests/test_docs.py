import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks import cluster, continual, gaps, omniglot, removal, sines, speed, unlearning

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(.*?)```", re.S)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page):
    exec("\n".join(BLOCK.findall(page.read_text())), {"__name__": "docs"})


def test_the_demo_stays_at_the_optimum(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), {"print": print})["main"]()
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "CSVRG" in line]
    assert [float(line[2]) <= 1e-4 for line in lines] == [True] * 3


def test_the_benchmarks_give_a_table_and_a_plot(tmp_path, capsys):
    pytest.importorskip("river", reason="it does not install beside the lowest versions")
    speed.main(["digits", "--out", str(tmp_path)])
    assert "| refit newton-cg" in capsys.readouterr().out
    assert (tmp_path / "speed-digits.png").stat().st_size > 1000
    assert gaps.main(["digits", "--sizes", "5000", "--tols", "1e-4"]) == 0


def test_the_cluster_benchmark_agrees_with_its_independent_gap(capsys, monkeypatch):
    monkeypatch.setattr(cluster, "N_CALLS", 2)
    cluster.main(["beyond_memory", "--rows", "4000"])
    words = capsys.readouterr().out.replace(",", "").split()
    bound, decrement = float(words[-6]), float(words[-1].rstrip("."))
    assert decrement == pytest.approx(bound, rel=0.2, abs=1e-12)
    assert "3960" in words


def test_the_continual_benchmark_keeps_to_its_budget_and_resumes(tmp_path, capsys, monkeypatch):
    grid = ((1e9, "constant"), (0.1, "linear"))
    tiny = continual.Experiment(
        "noise", {"module": continual.Conv4, "module__width": 2}, 40, 50, 1, grid, 20, 8, 3
    )
    monkeypatch.setitem(continual.SCALES, "reduced", {"tiny": tiny})
    continual.main(["--out", str(tmp_path)])
    first = capsys.readouterr().out
    monkeypatch.setattr(continual, "CSVRGClassifier", None)
    continual.main(["--out", str(tmp_path)])
    assert capsys.readouterr().out == first

    runs = continual.Runner("tiny", tiny, None, tmp_path / "continual-reduced").results()
    order = ("auto, equal gradients", "csvrg-pl", "sgd, equal gradients")
    counts = [runs[name][0]["n_gradients"] for name in order]
    assert counts == sorted(counts)
    assert runs["csvrg-pl"][0]["params"]["lr"] == 0.1


def test_the_forgetting_benchmarks_give_their_tables_and_plot(tmp_path, capsys, monkeypatch):
    removal.main(["noise", "--rows", "40", "--width", "2", "--epochs", "1"])
    assert capsys.readouterr().out.count("| retrained |") == 3
    tiny = unlearning.SCALES["reduced"]._replace(
        datasets=("noise",), n_train=20, n_stages=2, batch_size=4
    )
    monkeypatch.setitem(unlearning.SCALES, "reduced", tiny)
    monkeypatch.setattr(unlearning, "STEPS", (2,))
    monkeypatch.setitem(unlearning.PAPER, "max_epochs", 1)
    unlearning.main(["--out", str(tmp_path)])
    assert "| sgd, T=2 | 16 |" in capsys.readouterr().out
    assert (tmp_path / "unlearning-reduced.png").exists()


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


def test_the_daily_routine_example_learns():
    assert runpy.run_path(str(ROOT / "examples" / "daily_table.py"))["accuracy"] > 0.75


def test_the_window_example_follows_the_drift():
    errors = runpy.run_path(str(ROOT / "examples" / "sliding_window.py"))["errors"]
    assert sum(errors["window of 500"]) < sum(errors["every row"]) / 5
