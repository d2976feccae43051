"""All that a meta-learner has learnt, as one record that is replaced whole, and its stored form."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from cfsm_sklearn._data.targets import Labels, Values
from cfsm_sklearn._meta.tasks import Examples, Task
from cfsm_sklearn._meta.units import Units
from cfsm_sklearn._training import stored
from cfsm_sklearn._training.history import history_from_plain, history_to_plain
from cfsm_sklearn._typing import Array, Plain

if TYPE_CHECKING:
    from torch import Tensor

    from cfsm_sklearn._network import NetworkModel

HISTORY_LENGTH = 10_000
#: Stands for the output of a label that the module has none for.
NO_OUTPUT = -1


class Adaptation(NamedTuple):
    lr: float
    n_steps: int


class Round(NamedTuple):
    """One line of ``history_``."""

    round: int
    n_support: int
    n_query: int
    query_loss: float
    query_score: float
    local_regret: float


class Seen(NamedTuple):
    """A task in the window."""

    support: Examples
    query: Examples
    #: The module's output for each of its classes. None for regression.
    outputs: list[int] | None


class Latest(NamedTuple):
    """What ``predict`` is adapted to."""

    task: Task
    adaptation: Adaptation


class Head(NamedTuple):
    """What ``adaptation="head"`` learns beside the module's weights."""

    #: The path of the module's last linear layer.
    layer: str
    #: These set how far a task may move from the learnt head: by block, and then by feature.
    log_scales: Array
    #: A running average of the weights, from which tasks are adapted.
    average: dict[str, Tensor]
    #: None unless one of our dense modules reads a table.
    inputs: Units | None
    #: None for a classifier.
    targets: Units | None
    #: Those of the targets' distances from their own task's mean.
    within: Units | None

    def drop_tasks(self) -> Head:
        return self._replace(
            inputs=self.inputs and self.inputs.drop_tasks(),
            targets=self.targets and self.targets.drop_tasks(),
            within=self.within and self.within.drop_tasks(),
        )

    def to_plain(self) -> Plain:
        return {
            **self._asdict(),
            "average": {name: one.cpu().numpy() for name, one in self.average.items()},
            "inputs": self.inputs and self.inputs._asdict(),
            "targets": self.targets and self.targets._asdict(),
            "within": self.within and self.within._asdict(),
        }

    @classmethod
    def from_plain(cls, plain: Plain, device: Any) -> Head:
        import torch

        return cls(
            layer=plain["layer"],
            log_scales=plain["log_scales"],
            average={k: torch.tensor(one, device=device) for k, one in plain["average"].items()},
            inputs=plain["inputs"] and Units(**plain["inputs"]),
            targets=plain["targets"] and Units(**plain["targets"]),
            within=plain["within"] and Units(**plain["within"]),
        )


@dataclass(frozen=True)
class Learnt:
    #: The paper's ``w_t``.
    model: NetworkModel
    seed: int
    #: The label of each output.
    labels: tuple[Any, ...] = ()
    declared: Array | None = None
    window: tuple[Seen, ...] = ()
    history: tuple[Round, ...] = ()
    #: None in a copy without data.
    latest: Latest | None = None
    #: A regressor's targets.
    values: Values | None = None
    #: None under the paper's adaptation.
    head: Head | None = None
    #: The estimator for ``latest``, once a prediction has asked for it.
    cache: list[Any] = field(default_factory=list, init=False)

    @property
    def n_rounds(self) -> int:
        return self.history[-1].round if self.history else 0

    @property
    def regret(self) -> float:
        """The sum of the squared norms of the gradients: the paper's ``b_t^2 - b_1^2``."""
        return self.history[-1].local_regret if self.history else 0.0

    def latest_task(self, error: type[Exception]) -> Latest:
        if self.latest is None:
            raise error(
                "This meta-learner came from without_data(), so it has no latest task. Call "
                "adapt(X, y), and predict with what that returns."
            )
        return self.latest

    def to_plain(self) -> Plain:
        from cfsm_sklearn._network import stored as network

        latest = self.latest
        targets = latest.task.targets if latest else self.values or Labels()
        return {
            "model": network.to_plain(self.model),
            "seed": self.seed,
            "output_labels": list(self.labels),
            "declared": self.declared,
            "head": self.head and self.head.to_plain(),
            "window": [[s.support.to_plain(), s.query.to_plain(), s.outputs] for s in self.window],
            "history": history_to_plain(self.history),
            "latest": latest and latest.task.support.to_plain(),
            "adaptation": latest and list(latest.adaptation),
            **stored.targets_to_plain(targets),
        }

    @classmethod
    def from_plain(cls, plain: Plain, device: Any) -> Learnt:
        from cfsm_sklearn._network import stored as network

        targets, window, latest = stored.targets_from_plain(plain), plain["window"], None
        if plain["latest"] is not None:
            rows = Examples.from_plain(plain["latest"])
            latest = Latest(Task(rows, rows, targets), Adaptation(*plain["adaptation"]))
        model, head = (
            network.from_plain(plain["model"], "labels" in plain, device),
            plain.get("head"),
        )
        return cls(
            model=model,
            seed=plain["seed"],
            labels=tuple(plain["output_labels"]),
            declared=plain["declared"],
            window=tuple(
                Seen(Examples.from_plain(s), Examples.from_plain(q), o) for s, q, o in window
            ),
            history=history_from_plain(plain["history"], Round),
            latest=latest,
            values=targets if isinstance(targets, Values) else None,
            head=head and Head.from_plain(head, model.serving.device),
        )
