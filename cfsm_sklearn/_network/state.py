"""All that a network has learnt, as one record that is replaced whole and never changed."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor, nn

from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._family import Family
from cfsm_sklearn._network import parts
from cfsm_sklearn._network.averaging import SETTLED
from cfsm_sklearn._network.first import First
from cfsm_sklearn._network.layout import Layout
from cfsm_sklearn._network.net import ClassifierNet
from cfsm_sklearn._network.outputs import Outputs, output_of
from cfsm_sklearn._network.parts import Recipe, Tuning
from cfsm_sklearn._network.structure import Structure
from cfsm_sklearn._network.trainer import Momentum, Trainer
from cfsm_sklearn._paper.objective import Anchor
from cfsm_sklearn._typing import Array, Plain, Table
from cfsm_sklearn.modules import Linear


class Checkpoint(NamedTuple):
    """For ``forget="rollback"``: the network as a call that added rows found it."""

    #: It has seen no row of this serial number or a later one.
    serial: int
    stage: int
    #: In the stored form.
    learnt: Plain


class Units(NamedTuple):
    """Which of the module's units follow the rows held. By default, none."""

    features: bool = False
    #: "centred" and "scaled" follow, with and without a shift. "own" never will, and "undecided"
    #: will if the targets get far from 1.
    targets: str = "own"
    #: The rows that have changed since they were last measured. None if that is due in any case.
    n_changed: int | None = 0


@dataclass(frozen=True)
class Network:
    recipe: Recipe
    layout: Layout | None = None
    #: The ``Net`` that predicts, in evaluation mode. None until the first call.
    serving: Any = None
    #: What the module was first built under, so that it can be built again the same.
    seed: int = 0
    #: Whether the module's outputs follow the classes, rather than each label keeping its own.
    resizes: bool = False
    tuning: Tuning = field(default_factory=Tuning)
    #: The tensors that a new module has outside its ``state_dict``, by name.
    loose_tensors: tuple[str, ...] = ()
    #: That of the module as ``recipe`` builds it.
    structure: Structure = field(default_factory=dict)
    outputs: Outputs = ()
    #: The labels of positive weight. For a regressor, ``(0,)`` if any row has weight.
    active: tuple[Any, ...] = ()
    alpha: float = 0.0
    C: float | None = None
    criterion: Recipe = field(default_factory=lambda: Recipe(None, {}))
    family: Family = field(default_factory=Family)
    momentum: Momentum = field(default_factory=lambda: Momentum("", {}, []))
    #: The optimizer's iterate less the average that predicts, by name, and the average's steps.
    offsets: dict[str, Tensor] = field(default_factory=dict)
    n_averaged: int = SETTLED
    #: Whether rows that have since left went into ``momentum`` and ``offsets``.
    remembers_removed: bool = False
    solver: str = ""
    #: The names of the parameters that ``anchor`` was computed for.
    trainable: tuple[str, ...] = ()
    anchor: Anchor | None = None
    #: The rows that have left since the last deep scrub, over the rows held.
    lightly_scrubbed: float = 0.0
    checkpoints: tuple[Checkpoint, ...] = ()
    units: Units = field(default_factory=Units)
    #: The share of the rows that has never been trained on.
    validation_fraction: float = 0.0
    #: None in a shipped copy, and in a model from formats 1 and 2 until a call needs it.
    first: First | None = None
    #: Holds the trainer whose weights are those of ``serving``, until a call takes it. A call that
    #: fails does not put it back, and the next builds another.
    spare: list[Trainer] = field(default_factory=list)

    @property
    def classifies(self) -> bool:
        return isinstance(self.serving, ClassifierNet)

    @property
    def is_linear(self) -> bool:
        return self.resizes and isinstance(self.serving.module_, Linear)

    @property
    def has_nothing_to_learn(self) -> bool:
        """No weight, or one class. The paper's solvers still train a network on one class."""
        one_class = self.classifies and len(self.active) == 1
        return not self.active or (one_class and (self.is_linear or self.solver == "auto"))

    def restart(self) -> Self:
        return type(self)(self.recipe, self.layout, seed=self.seed, first=self.first)

    def without_average(self) -> Self:
        """The next steps start from the weights that predict, and the average from nothing."""
        return replace(self, offsets={}, n_averaged=0)

    def without_history(self) -> Self:
        """Without the optimizer's state, the average or the anchor: only the weights."""
        nothing: dict[str, Any] = {"offsets": {}, "anchor": None, "spare": []}
        return replace(self, momentum=Momentum("", {}, []), remembers_removed=False, **nothing)

    def as_given(self, x: Table) -> Any:
        return self.layout.as_given(x) if self.layout else x

    def around(self, module: nn.Module, device: Any = None) -> Self:
        """This model with a new net around ``module``."""
        old = self.serving
        net = parts.make_net(module, self.classifies, device or old.device, old.criterion_)
        net.records_, net.ending_ = old.records_, old.ending_
        net.classes = np.arange(max(len(self.outputs), 2))
        return replace(self, serving=net, spare=[])

    def output_numbers(self, targets: Targets) -> Array | None:
        """Return the criterion's target for each code: an output's number, or a 0 or 1 for each."""
        if isinstance(targets, LabelSets):
            spare = len(self.outputs) - targets.n_outputs
            return np.pad(targets.table, [(0, 0), (0, spare)]).astype(np.float32)
        return output_of(self.outputs, targets) if isinstance(targets, Labels) else None


AnyNetwork = TypeVar("AnyNetwork", bound=Network)
