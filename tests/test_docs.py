import re
import runpy
from pathlib import Path

import pytest

from benchmarks import gaps, speed

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"```python\n(.*?)```", re.S)
PAGES = [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())]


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
