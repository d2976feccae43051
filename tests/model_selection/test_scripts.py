"""The example of this subject runs."""

import runpy
from pathlib import Path


def test_the_backtest_example_draws_its_plot_and_covers_new_rows(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "backtest.py"))
    example["main"](tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 1000
    assert 85 <= int(capsys.readouterr().out.split("covered: ")[1].strip("%\n")) <= 95
