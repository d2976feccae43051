"""The examples and benchmarks of this subject run."""

import pytest

from benchmarks.routine import cluster


def test_the_cluster_benchmark_agrees_with_its_independent_gap(capsys, monkeypatch):
    monkeypatch.setattr(cluster, "N_CALLS", 2)
    cluster.main(["beyond_memory", "--rows", "4000"])
    words = capsys.readouterr().out.replace(",", "").split()
    bound, decrement = float(words[-6]), float(words[-1].rstrip("."))
    assert decrement == pytest.approx(bound, rel=0.2, abs=1e-12)
    assert "3960" in words
