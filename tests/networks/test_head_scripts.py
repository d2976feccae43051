"""The example and the benchmarks of heads on embeddings run."""

import runpy
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.heads import photos, speed
from tests.networks.test_encoder import publish_vision


def test_the_photo_example_learns_a_folder_and_removes_an_owner(tmp_path, monkeypatch):
    publish_vision(tmp_path / "model")
    for number in range(20):
        colour, owner = ["red", "blue"][number % 2], f"owner{number // 10}"
        (folder := tmp_path / "photos" / colour / owner).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20 + number, 30), colour).save(folder / f"{number}.jpg")
    example = Path(__file__).parents[2] / "examples" / "photo_folder.py"
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "photos"), str(tmp_path / "model")])
    ran = runpy.run_path(str(example))
    assert set(ran["model"].sample_ids_) == {"owner1"}
    assert ran["model"].score(ran["test"]["path"], ran["test"]["kind"]) == 1


def test_the_benchmarks_heads_match_their_refits(monkeypatch):
    monkeypatch.setattr(photos, "N_CLASSES", 20)
    rng, y = np.random.default_rng(0), np.arange(200) % 20
    centres = rng.normal(size=(20, 8))
    train, test = ((centres[y] / 3 + rng.normal(size=(200, 8)) / 6, y) for _ in range(2))
    lines = [line.split(" | ") for line in photos.compare(train, test, [16]).splitlines()[2:]]
    assert lines[0][1::4] == lines[1][1::4]
    assert float(speed.time_classes(200, 8, 5, are_new=True)[-1]) < 1e-9
    texts = [f"word{label} other{label % 3}" for label in np.tile(y, 3)]
    tags = np.tile(y, 3)[:, None] % [2, 3] == 0
    assert float(speed.time_tags(texts, tags, "squared_error")[-1]) == 0
