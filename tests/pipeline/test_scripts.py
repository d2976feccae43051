"""The pipelines' benchmark, on a small stream."""

import pytest

from benchmarks.pipelines import streams
from tests.pipeline.test_following import drifting


@pytest.mark.parametrize("measure", ["agreement", "speed", "memory"])
def test_the_benchmark_runs_and_finds_the_pipelines_equal(measure, monkeypatch, capsys):
    table, y = drifting(500)
    table = table.drop(columns="text")
    stream = streams.Stream(streams.for_tables(), table, y, table, classify=False)
    monkeypatch.setattr(streams, "STREAMS", {"drifting": lambda folder: stream})
    assert streams.main([measure]) == 0
    assert "| drifting |" in capsys.readouterr().out
