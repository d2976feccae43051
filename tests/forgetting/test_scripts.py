"""The examples and benchmarks of this subject run."""

import pytest

from benchmarks.forgetting import removal, rollback, tenth, unlearning
from tests.networks.test_scripts import add_tiny_task


@pytest.mark.parametrize(
    ("script", "line", "count"), [(removal, "| Retrained |", 3), (tenth, " | 0.00 | 1.00 |", 1)]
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


def test_the_papers_protocol_gives_its_table_and_plot(tmp_path, capsys, monkeypatch):
    tiny = unlearning.SCALES["reduced"]._replace(
        datasets=("noise",), n_train=20, n_stages=2, batch_size=4
    )
    monkeypatch.setitem(unlearning.SCALES, "reduced", tiny)
    monkeypatch.setattr(unlearning, "STEPS", (2,))
    monkeypatch.setitem(unlearning.PAPER, "max_epochs", 1)
    unlearning.main(["--augment", "--out", str(tmp_path)])
    assert "| sgd, T=2 | 16 |" in capsys.readouterr().out
    assert (tmp_path / "unlearning-reduced-augmented.png").exists()
