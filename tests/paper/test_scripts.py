"""The papers' tables run, follow their protocols, and resume."""

import copy
import math
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.paper import complexity, few_shot, protocols, published, reproduce
from benchmarks.paper.finite_sums import Waves

TINY = protocols.Scale(
    network="Conv4", width=2, stage_rows=10, batch_size=10, n_removals=3, epochs=2
)


def write_images(folder, seed=0):
    y = np.arange(60) % 3
    X = np.random.default_rng(seed).integers(99, size=(60, 4, 4)) + 70 * y[:, None, None]
    X = X.astype(np.uint8)
    np.savez(folder / "mnist.npz", X_train=X, y_train=y, X_test=X[:30], y_test=y[:30])
    protocols.prepare_data.cache_clear()


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    write_images(tmp_path)
    monkeypatch.setitem(protocols.SCALES, "small", TINY)

    def run(words):
        folders = ["--data", str(tmp_path), "--out", str(tmp_path)]
        reproduce.main([*words.split(), "--seeds", "0", *folders])
        return capsys.readouterr().out

    return run


def make_removal(folder, out, **fields):
    run = protocols.Unlearning(
        dataset="mnist",
        scale=TINY,
        seed=0,
        data=folder,
        out=out,
        lr=0.1,
        schedule="constant",
        **fields,
    )
    run.list_needs()[0].execute(math.inf)
    return run


def test_every_method_holds_epsilon_on_the_waves(show, monkeypatch):
    monkeypatch.setattr(complexity, "EPSILONS", (0.1, 0.03))
    monkeypatch.setattr(complexity.Count, "n_stages", 2)
    monkeypatch.setitem(complexity.N_ROWS, "small", 40)
    report = show("1 --datasets waves")
    assert report.count("| 1 of 1 |") == len(complexity.METHODS)
    assert "diverged" not in report


def test_the_networks_solver_goes_on_from_its_last_weights():
    waves = Waves(100)
    auto, sgd = (complexity.tune(waves, name, 0.03, 0)[-1] for name in ("auto", "sgd"))
    assert auto < 2 * sgd


def test_a_table_tells_its_time_and_shows_the_published_figures(show):
    words = "5 --datasets mnist --steps 10 --methods sgd retrained"
    waiting = show(f"{words} --minutes 0")
    assert "3 runs are left: about" in waiting
    assert "not run yet [99.15]" in waiting
    assert "60 training rows, of the paper's 60,000" in waiting
    finished = show(words)
    assert "not run yet" not in finished
    assert show(words).split("Means")[1] == finished.split("Means")[1]
    assert "are left" not in show(words)


def test_table_2_takes_the_step_size_that_table_4_finds_best(show, monkeypatch):
    monkeypatch.setattr(protocols, "score_outputs", lambda model, rows: model.lr)
    words = "--datasets mnist --methods sgd --lrs 1e-9 0.1 1e30 --schedules linear"
    assert "| 1e+30 linear | 1 of 1 | diverged |" in show(f"4 {words}")
    report = show(f"2 {words}")
    assert "1 runs are left" in report
    assert "| sgd | 0.1 linear | 1 of 1 |" in report
    assert published.choose_step("fashion", "csvrg-pl") == (0.05, "linear")


@pytest.mark.parametrize(("name", "n_train"), [("mnist", 95), ("ag_news", 25)])
def test_tuning_splits_the_training_rows_as_the_paper_does(name, n_train, tmp_path, monkeypatch):
    parts = {"train": protocols.Split(np.arange(100), np.arange(100) % 4)}
    monkeypatch.setattr(protocols, "load", lambda name, folder, part: parts[part])
    train, validation, *_ = protocols.prepare_data(name, tmp_path, TINY, True)
    assert len(train.y) == n_train
    assert sorted([*train.X, *validation.X]) == list(range(100))


@pytest.mark.parametrize("method", ["csvrg-pl", "auto"])
def test_a_run_that_stops_after_each_stage_ends_as_one_that_does_not(method, tmp_path, monkeypatch):
    write_images(tmp_path)
    monkeypatch.setattr(protocols, "REFRESH_FRACTION", 0.4)
    monkeypatch.setattr(protocols.Unlearning, "finish", lambda _, m: m.module_.head.weight.tolist())
    whole, pieces = (make_removal(tmp_path, tmp_path / out, method=method) for out in "ab")
    whole.execute(math.inf)
    for _ in range(3):
        assert pieces.read_result() is None
        clock = SimpleNamespace(time=partial(next, iter([0]), 2), perf_counter=time.perf_counter)
        with monkeypatch.context() as patch:  # for that module alone: Dask's threads read it too
            patch.setattr("benchmarks.paper.runs.time", clock)
            pieces.execute(1)
    assert pieces.read_result() == whole.read_result()


@pytest.mark.parametrize("words", ["meta --steps 5", "1 --augment", "1 --lrs 1", "2 --steps 1 2"])
def test_a_setting_that_a_table_would_ignore_is_refused(words):
    with pytest.raises(SystemExit):
        reproduce.parse_options(words.split())


def test_other_data_or_settings_never_share_a_result(tmp_path):
    write_images(tmp_path)
    run = make_removal(tmp_path, tmp_path, method="sgd")
    changes = {"seed": 1, "lr": 0.2, "n_steps": 3, "scale": TINY._replace(augment=True)}
    paths = [run.path, *(replace(run, **{name: value}).path for name, value in changes.items())]
    write_images(tmp_path, seed=1)
    assert len({*paths, run.path}) == 6


def test_a_class_that_has_left_keeps_its_output_in_training_and_in_scoring(tmp_path):
    write_images(tmp_path)
    run = make_removal(tmp_path, tmp_path, method="sgd", n_steps=1)
    model = run.begin().set_params(lr=1e-9)
    for stage in range(2):  # all the rows of class 0
        model = run.advance(model, stage)
    X = run.rows.train.X
    module = copy.deepcopy(model.module_)
    with torch.no_grad():
        model.module_.head.bias[0] += 20
    assert 0 not in model.predict(X)
    assert protocols.score_outputs(model, run.rows.train.select(slice(20))) == 100
    # The output has all the probability and no row, so its bias has a gradient of 1.
    after = run.advance(model.set_params(lr=0.5), 2).module_.head.bias[0].item()
    assert after == pytest.approx(module.head.bias[0].item() + 20 - 0.5, abs=1e-3)


def test_the_second_papers_comparison_runs(show, tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(4, 20, 4, 4), dtype=np.uint8)
    np.savez(tmp_path / "omniglot.npz", images=images, background=np.arange(4) < 2)
    monkeypatch.setitem(few_shot.SIZES, "small", (6, 2))
    monkeypatch.setitem(few_shot.BASELINES, "scratch", (1, 2))
    assert show("meta").count("| 1 of 1 |") == 4
