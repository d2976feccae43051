"""The stored form: built-in types, NumPy arrays and a format number, with no class of ours.

It leaves out whatever a removed row could be worked out from. That is rebuilt at the next call.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels, Targets, Values
from cfsm_sklearn._estimators.history import History
from cfsm_sklearn._estimators.linear import LinearModel
from cfsm_sklearn._estimators.state import Fitted, Timeline, Training
from cfsm_sklearn._estimators.weighting import Weighting
from cfsm_sklearn._rows import MemoryRows, Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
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
    targets, training = state.targets, state.training
    plain = {"model": _model_to_plain(state.model), "training": None, **targets_to_plain(targets)}
    if training is not None:
        plain["training"] = {
            "rows": training.rows if is_for_a_folder() else training.rows.to_plain(),
            "tally": None
            if training.statistics_remember_removed
            else training.statistics._asdict(),
            "class_weight": training.class_weight,
            "id_kind": training.id_kind,
            "seed": training.seed,
            "stage": training.stage,
            "n_grad_evals": training.n_grad_evals,
            "history": training.history.to_plain(),
            "timeline": training.timeline and training.timeline._asdict(),
            "weighting": training.weighting and training.weighting._asdict(),
        }
    return plain


def from_plain(plain: Plain, device: object) -> Fitted:
    targets = targets_from_plain(plain)
    training = plain["training"] and _training(plain["training"], targets.n_codes)
    if plain["model"]["kind"] == "network":
        from cfsm_sklearn._network import stored as network

        classify = not isinstance(targets, Values)
        return Fitted(network.from_plain(plain["model"], classify, device), targets, training)
    rows = training.rows if training else None
    return Fitted(LinearModel.from_plain(plain["model"], rows), targets, training)


def targets_to_plain(targets: Targets) -> Plain:
    if isinstance(targets, LabelSets):
        return {"label_sets": targets.to_plain()}
    if isinstance(targets, Labels):
        return {"labels": [list(targets.by_code), list(targets.declared), targets.dtype]}
    return {"target_shape": targets.shape, "target_names": targets.names}


def targets_from_plain(plain: Plain) -> Targets:
    if "label_sets" in plain:
        return LabelSets.from_plain(plain["label_sets"])
    if "labels" not in plain:
        return Values(tuple(plain["target_shape"]), tuple(plain.get("target_names", ())))
    by_code, declared, dtype = plain["labels"]
    return Labels(tuple(by_code), tuple(declared), dtype)


def _model_to_plain(model: Any) -> Plain:
    if isinstance(model, LinearModel):
        # This solver's state is a cache with a number for each row, and is quickly made again.
        is_cache = model.solver == "auto" and is_for_a_folder()
        return (model.without_solver_state() if is_cache else model).to_plain()
    from cfsm_sklearn._network import stored as network

    return network.to_plain(model)


def _training(plain: Plain, n_codes: int) -> Training:
    plain = dict(plain)
    rows, saved = plain["rows"], plain.pop("tally")
    rows = rows if isinstance(rows, Rows) else MemoryRows.from_plain(rows)
    timeline, weighting = plain.get("timeline"), plain.get("weighting")
    rebuilt = {
        "rows": rows,
        "statistics": TargetStatistics(**saved) if saved else TargetStatistics.of(rows, n_codes),
        "statistics_remember_removed": False,
        "history": History.from_plain(plain["history"]),
        "timeline": timeline and Timeline(**timeline),
        "weighting": weighting and Weighting(**weighting),
    }
    return Training(**{**plain, **rebuilt})
