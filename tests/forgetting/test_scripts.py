"""The examples and benchmarks of this subject run."""

import pytest

from benchmarks.forgetting import removal, rollback, tenth
from tests.networks.test_scripts import add_tiny_task


@pytest.mark.parametrize(
    ("script", "line", "count"), [(removal, "| Retrained |", 2), (tenth, "| Scrub |", 1)]
)
def test_a_removal_benchmark_gives_its_tables(script, line, count, tmp_path, capsys, monkeypatch):
    add_tiny_task(monkeypatch)
    monkeypatch.setattr(tenth, "N_ROWS", 60)
    monkeypatch.setattr(tenth, "N_REQUESTS", 2)
    script.main(["tiny", "--seeds", "1", "--out", str(tmp_path)])
    assert capsys.readouterr().out.count(line) == count


def test_the_rollback_benchmark_gives_its_table(capsys, monkeypatch):
    add_tiny_task(monkeypatch)
    monkeypatch.setattr(rollback, "CALL", 8)
    rollback.main(["tiny", "--calls", "6"])
    assert "| 6 |" in capsys.readouterr().out
