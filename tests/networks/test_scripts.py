"""The examples and benchmarks of this subject run."""

from benchmarks.networks import continual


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
