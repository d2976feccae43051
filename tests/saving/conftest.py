import pytest


@pytest.fixture
def small_files(monkeypatch):
    """So that a few hundred rows make several files."""
    monkeypatch.setattr("cfsm_sklearn._saving.pieces.MIN_BYTES", 1 << 13)
    monkeypatch.setattr("cfsm_sklearn._saving.pieces.MAX_BYTES", 1 << 13)
