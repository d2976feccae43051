"""All that a meta-learner has learnt, as one record that is replaced whole, and its stored form."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from cfsm_sklearn._data.targets import Labels, Values
from cfsm_sklearn._estimators import stored
from cfsm_sklearn._meta.tasks import Examples, Task
from cfsm_sklearn._typing import Array, Plain

if TYPE_CHECKING:
    from cfsm_sklearn._network import NetworkModel

HISTORY_LENGTH = 10_000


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


@dataclass(frozen=True)
class Learnt:
    #: The paper's ``w_t``.
    model: NetworkModel
    seed: int
    #: The label of each output: those of the latest task to have the most classes.
    labels: tuple[Any, ...] = ()
    declared: Array | None = None
    window: tuple[Seen, ...] = ()
    history: tuple[Round, ...] = ()
    #: None in a copy without data.
    latest: Latest | None = None
    #: A regressor's targets.
    values: Values | None = None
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
            "window": [[s.support.to_plain(), s.query.to_plain(), s.outputs] for s in self.window],
            "history": stored.history_to_plain(self.history),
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
        return cls(
            network.from_plain(plain["model"], "labels" in plain, device),
            plain["seed"],
            tuple(plain["output_labels"]),
            plain["declared"],
            tuple(Seen(Examples.from_plain(s), Examples.from_plain(q), o) for s, q, o in window),
            stored.history_from_plain(plain["history"], Round),
            latest,
            targets if isinstance(targets, Values) else None,
        )
