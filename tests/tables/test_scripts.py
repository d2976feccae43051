"""The benchmarks, on a small table."""

from benchmarks.tables import accuracy, speed
from benchmarks.tables.data import simulate


def test_the_curves_beat_a_plain_linear_model_and_match_the_trees():
    ratios = accuracy.compare(simulate(1500), with_ebm=False)
    assert ratios["Curves"] < min(ratios["Plain linear"], 1.05)


def test_the_speed_benchmark_runs():
    assert speed.measure_speed(simulate(800), with_pairs=False, n_calls=2)[0] == "700"
