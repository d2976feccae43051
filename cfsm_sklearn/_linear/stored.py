"""The solver's state as arrays and built-in types."""

from __future__ import annotations

from typing import Any

from cfsm_sklearn._linear.choice import Ledger
from cfsm_sklearn._linear.narrow.basis import Basis
from cfsm_sklearn._linear.narrow.expansion import Expansion, Spread
from cfsm_sklearn._linear.narrow.leverage import Leverage, Probe
from cfsm_sklearn._linear.narrow.sums import ClassSums, Sums
from cfsm_sklearn._linear.stage import State
from cfsm_sklearn._linear.wide.memory import Memory
from cfsm_sklearn._linear.wide.preconditioner import Preconditioner
from cfsm_sklearn._typing import Plain

#: Raise this when the state changes. It is only a cache, so one of another layout is dropped.
LAYOUT = 4


def to_plain(state: State) -> Plain:
    plain: Plain = {
        "layout": LAYOUT,
        "expansion": None,
        "damping": state.damping,
        "memory": None,
        "is_calm": state.is_calm,
        "ledger": state.ledger._asdict(),
    }
    if (memory := state.memory) is not None:
        plain["memory"] = memory._asdict() | {"kept": _fields(memory.kept)}
    if (expansion := state.expansion) is not None:
        plain["expansion"] = vars(expansion) | {
            "sums": [[code, _fields(sums)] for code, sums in expansion.sums.items()],
            "basis": _fields(expansion.basis),
            "spread": _fields(expansion.spread),
            "leverage": _fields(expansion.leverage),
            "probe": _fields(expansion.probe),
        }
    return plain


def from_plain(plain: Plain) -> State | None:
    if plain["layout"] != LAYOUT:
        return None
    expansion, memory = plain["expansion"], plain["memory"]
    if expansion is not None:
        basis, leverage = expansion["basis"], expansion["leverage"]
        parts = {
            "sums": ClassSums({code: Sums(**sums) for code, sums in expansion["sums"]}),
            "basis": basis and Basis(**basis),
            "spread": Spread(**expansion["spread"]),
            "leverage": leverage and Leverage(**leverage),
            "probe": expansion["probe"] and Probe(**expansion["probe"]),
        }
        expansion = Expansion(**expansion | parts)
    if memory is not None:
        kept = memory["kept"] and Preconditioner(**memory["kept"])
        memory = Memory(**memory)._replace(kept=kept)
    return State(expansion, plain["damping"], memory, Ledger(**plain["ledger"]), plain["is_calm"])


def _fields(record: Any) -> Plain | None:
    return None if record is None else record._asdict()
