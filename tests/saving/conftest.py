import pytest

from cfsm_sklearn import save
from tests.saving.faults import fitted


@pytest.fixture
def small_files(monkeypatch):
    """So that a few hundred rows make several files."""
    monkeypatch.setattr("cfsm_sklearn._saving.pieces.MIN_BYTES", 1 << 13)
    monkeypatch.setattr("cfsm_sklearn._saving.pieces.MAX_BYTES", 1 << 13)


@pytest.fixture
def folder(tmp_path, small_files, monkeypatch):
    monkeypatch.setattr("cfsm_sklearn._saving.pieces.N_THREADS", 1)  # so that steps have an order
    save(fitted(), tmp_path / "model")
    return tmp_path / "model"
