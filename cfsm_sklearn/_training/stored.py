"""The stored form: built-in types, NumPy arrays and a format number, with no class of ours.

It leaves out whatever a removed row could be worked out from. That is rebuilt at the next call.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cfsm_sklearn import _records
from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels, Targets, Values
from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._linear_model.model import LinearModel
from cfsm_sklearn._rows import MemoryRows, Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._training.state import Fitted, Training
from cfsm_sklearn._typing import Plain

FORMAT = 3
_FOR_A_FOLDER = ContextVar("for_a_folder", default=False)


@contextmanager
def for_a_folder() -> Iterator[None]:
    """Within this, a stored form has its rows as they are held, for ``save`` to pick out."""
    token = _FOR_A_FOLDER.set(True)
    try:
        yield
    finally:
        _FOR_A_FOLDER.reset(token)


def is_for_a_folder() -> bool:
    return _FOR_A_FOLDER.get()


def check_format(number: int) -> None:
    if number > FORMAT:
        raise ValueError(
            f"This model was saved in format {number}, and this version of cfsm_sklearn reads "
            f"formats up to {FORMAT}. Upgrade cfsm_sklearn to load it."
        )


def to_plain(state: Fitted) -> Plain:
    plain = {"model": _model_to_plain(state.model), **targets_to_plain(state.targets)}
    if (training := state.training) is None:
        return plain | {"training": None}
    if training.statistics_remember_removed:
        training = evolve(training, statistics=None, statistics_remember_removed=False)
    if is_for_a_folder():
        fields = _records.to_plain(evolve(training, rows=None)) | {"rows": training.rows}
        return plain | {"training": fields}
    return plain | {"training": _records.to_plain(training)}


def from_plain(plain: Plain, device: object) -> Fitted:
    targets = targets_from_plain(plain)
    training = plain["training"] and _read_training(plain["training"], targets.n_codes)
    if plain["model"]["kind"] == "linear":
        return Fitted(LinearModel.from_plain(plain["model"]), targets, training)
    from cfsm_sklearn._network import stored as network

    classify = not isinstance(targets, Values)
    return Fitted(network.from_plain(plain["model"], classify, device), targets, training)


def targets_to_plain(targets: Targets) -> Plain:
    if isinstance(targets, LabelSets):
        return {"label_sets": targets.to_plain()}
    return {"labels" if isinstance(targets, Labels) else "values": _records.to_plain(targets)}


def targets_from_plain(plain: Plain) -> Targets:
    kinds: dict[str, Any] = {"label_sets": LabelSets, "labels": Labels, "values": Values}
    for name in kinds.keys() & plain.keys():
        return _records.from_plain(kinds[name], plain[name])
    old = plain["target_shape"], plain.get("target_names", ())  # formats 1 and 2
    return _records.from_plain(Values, old)


def _model_to_plain(model: Any) -> Plain:
    if isinstance(model, LinearModel):
        # This solver's state is a cache with a number for each row, and is quickly made again.
        is_cache = model.solver == "auto" and is_for_a_folder()
        return (model.without_solver_state() if is_cache else model).to_plain()
    from cfsm_sklearn._network import stored as network

    return network.to_plain(model)


def _read_training(plain: Plain, n_codes: int) -> Training:
    rows = plain["rows"]
    rows = rows if isinstance(rows, Rows) else MemoryRows.from_plain(rows)
    old = {"statistics": plain.get("tally"), "statistics_remember_removed": False}  # formats 1, 2
    training = _records.from_plain(Training, old | plain | {"rows": None})
    statistics = training.statistics or TargetStatistics.of(rows, n_codes)
    return evolve(training, rows=rows, statistics=statistics)
