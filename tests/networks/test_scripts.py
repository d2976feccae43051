"""The examples and benchmarks of this subject run."""

import gzip

import pytest

from benchmarks.networks import continual_data, gpu_check, overhead, streams, tasks


def add_tiny_task(monkeypatch):
    def read(name, folder):
        X, y = continual_data.load(name, folder, "test").select(slice(150))
        return continual_data.Split(X[..., ::8, ::8], y % 3)

    params = {"module": overhead.Conv4, "module__width": 2, "max_epochs": 2}
    monkeypatch.setitem(tasks.TASKS, "tiny", tasks.Task(read, "noise", params, 60))


def test_the_stream_benchmark_gives_its_table(tmp_path, capsys, monkeypatch):
    add_tiny_task(monkeypatch)
    monkeypatch.setattr(streams, "WINDOW", 10)
    streams.main(["tiny", "--seeds", "1", "--out", str(tmp_path)])
    assert "| tiny |" in capsys.readouterr().out


def test_a_table_is_read_as_a_task(tmp_path):
    (tmp_path / "spambase.csv.gz").write_bytes(gzip.compress(b"a,spam\n1,0\n5,1\n2,1\n"))
    train, test = tasks.TASKS["spambase-mlp"].split(tmp_path, 0, 2)
    assert sorted([*train.y, *test.y]) == [0, 1, 1]


def test_the_step_benchmark_gives_its_table(capsys, monkeypatch):
    monkeypatch.setattr(overhead, "SMALL", {"tiny": {"module": overhead.MLP, "module__hidden": 2}})
    monkeypatch.setattr(overhead, "N_STEPS", 2)
    overhead.main(["--rows", "1000", "--repeats", "1"])
    assert "| tiny |" in capsys.readouterr().out


def test_the_gpu_check_writes_each_part_even_after_one_fails(tmp_path, monkeypatch):
    parts = {"First": (60, ["json.tool", "no-such-file"]), "Second": (60, ["calendar", "2020"])}
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    monkeypatch.setattr(gpu_check.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu_check.torch.cuda, "get_device_name", lambda: "a GPU")
    with pytest.raises(SystemExit, match="First"):
        gpu_check.main(["--out", str(tmp_path)])
    report = (tmp_path / "gpu-check.md").read_text()
    assert all(words in report for words in ("a GPU", "First: FAILED", "Second: passed", "March"))
