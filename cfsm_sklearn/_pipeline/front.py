"""All that a pipeline has besides its last step's state, as one record that is replaced whole."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cfsm_sklearn._encodings import Encodings
from cfsm_sklearn._pipeline.edits import Snapshot
from cfsm_sklearn._pipeline.following.tree import Chain
from cfsm_sklearn._pipeline.raw.form import Form
from cfsm_sklearn._pipeline.raw.serving import Conformer
from cfsm_sklearn._pipeline.steps import Steps


@dataclass(frozen=True)
class Front:
    """It lies in the last step's state, so that one assignment commits both."""

    #: The transformers that made the features held.
    steps: Steps
    #: That of the raw rows, which the last step's store holds.
    form: Form | None
    #: How many rows there were at the last fit, and how many have come and gone since.
    n_fitted: int = 0
    n_added: int = 0
    n_removed: int = 0
    #: The steps as the last call left them. None if they must be fitted again.
    snapshot: Snapshot | None = None
    #: Whether the features held are known to come from the user's code as ``snapshot`` has it.
    is_verified: bool = True
    #: The steps' followers, once a call has followed them, and whether a last scaler is deferred.
    chain: Chain | None = None
    defers: bool = False
    #: What keeps the transformers from being fitted.
    why: str | None = None
    #: Those that a model of format 2 was stored with. They hold in the units of the features.
    stored_bounds: Any = None
    #: What any ``FrozenEncoder`` in the steps gave for the rows.
    encodings: Encodings = field(default_factory=dict)

    @cached_property
    def conformer(self) -> Conformer:
        return Conformer(self.form)
