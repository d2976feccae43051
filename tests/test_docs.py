import re
import runpy
from pathlib import Path

import pytest

from benchmarks import continual, gaps, speed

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
    speed.main(["digits", "--rows-a-call", "900", "--out", str(tmp_path)])
    assert "| refit newton-cg" in capsys.readouterr().out
    assert (tmp_path / "speed-digits.png").stat().st_size > 1000
    assert gaps.main(["digits", "--sizes", "5000", "--tols", "1e-4"]) == 0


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


def test_the_daily_routine_example_learns():
    assert runpy.run_path(str(ROOT / "examples" / "daily_table.py"))["accuracy"] > 0.75


def test_the_window_example_follows_the_drift():
    errors = runpy.run_path(str(ROOT / "examples" / "sliding_window.py"))["errors"]
    assert sum(errors["window of 500"]) < sum(errors["every row"]) / 5
