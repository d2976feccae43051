"""The examples and benchmarks of this subject run."""

from benchmarks.forgetting import removal, unlearning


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
