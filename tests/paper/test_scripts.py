"""The benchmark of this subject runs."""

from benchmarks.paper import complexity
from benchmarks.paper.finite_sums import Waves


def test_every_method_holds_epsilon_on_the_waves(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(complexity, "EPSILONS", (0.1, 0.03))
    complexity.main(["waves", "--rows", "40", "--out", str(tmp_path)])
    report = capsys.readouterr().out
    assert all(f"| {name} |" in report for name in complexity.METHODS)
    assert "failed" not in report
    assert (tmp_path / "complexity.png").exists()


def test_the_networks_solver_goes_on_from_its_last_weights():
    waves = Waves(100)
    auto, sgd = (complexity.tuned(waves, name, 0.03)[-1] for name in ("auto", "SGD"))
    assert auto < 2 * sgd
