import pytest

from cfsm_sklearn._linear import choice
from cfsm_sklearn._linear.narrow import solver as narrow
from cfsm_sklearn._linear.wide import preconditioner
from cfsm_sklearn._linear.wide import solver as wide


def run_as(name, monkeypatch):
    """Send small problems the way that large ones go, and check afterwards that they went it."""
    calls = set()

    def watch(module, function, label):
        original = getattr(module, function)
        monkeypatch.setattr(module, function, lambda *given: calls.add(label) or original(*given))

    watch(narrow, "solve", "narrow")
    watch(wide, "solve", "wide")
    watch(preconditioner, "measure_correlations", "correlations")
    watch(preconditioner, "diagonal", "diagonal")
    if name == "narrow":
        monkeypatch.setattr(choice, "starts_narrow", lambda _: True)
    else:
        monkeypatch.setattr(choice, "fits_hessian", lambda _: False)
    if name == "diagonal":
        monkeypatch.setattr(preconditioner, "can_correlate", lambda _: False)
    yield name
    assert name in calls
    assert ("narrow" in calls) == (name == "narrow")


@pytest.fixture(params=["narrow", "correlations", "diagonal"])
def regime(request, monkeypatch):
    """Each solver, and each of the wide one's preconditioners."""
    yield from run_as(request.param, monkeypatch)


@pytest.fixture(params=["narrow", "wide"])
def solver(request, monkeypatch):
    yield from run_as(request.param, monkeypatch)


@pytest.fixture
def narrow_only(monkeypatch):
    yield from run_as("narrow", monkeypatch)


@pytest.fixture
def wide_only(monkeypatch):
    yield from run_as("wide", monkeypatch)
