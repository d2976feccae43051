"""Decide when rows that have left a network are scrubbed, and how."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from cfsm_sklearn._model import Problem
from cfsm_sklearn._network import replay, scrub
from cfsm_sklearn._network.first import First
from cfsm_sklearn._network.net import Net
from cfsm_sklearn._network.objective import NetworkObjective
from cfsm_sklearn._network.state import Network
from cfsm_sklearn._network.trainer import Trainer
from cfsm_sklearn._paper import algorithms as paper
from cfsm_sklearn._paper.objective import row_weights, total_weight
from cfsm_sklearn._paper.stage import Stage
from cfsm_sklearn._rows import Batch, Rows

#: Rows that expire wait for a scrub until they are this share of those held.
EXPIRED_SHARE = 0.1


def uses_scrub(model: Network, forget: str, solver: str) -> bool:
    """What an earlier call has put off stays owed under every mode that forgets."""
    is_owed = model.lightly_scrubbed > 0 and forget != "descend"
    return is_owed or forget == "scrub" or (forget == "auto" and solver in ("auto", "convex"))


def is_due(unscrubbed: float, refresh_fraction: float | None) -> bool:
    """Say whether a ``partial_unfit`` must scrub deeply for this share of the rows."""
    return unscrubbed > 0 and unscrubbed >= (refresh_fraction or 0)


def measure_share(problem: Problem | NetworkObjective, rows: Batch | None) -> float:
    """Return the ratio of these rows to those held, by number or by weight if that is more."""
    if rows is None:
        return 0.0
    by_number = rows.size / problem.rows.size
    held = total_weight(problem.statistics, problem.class_weight)
    if not held:
        return by_number
    return max(by_number, float(row_weights(rows, problem.class_weight).sum()) / held)


def choose_depth(unscrubbed: float, problem: Problem, stage: Stage) -> str | None:
    """Return "deep", "quick" or None, where ``unscrubbed`` counts this stage's rows too."""
    change, fraction = stage.change, stage.settings.refresh_fraction
    if change is None:
        return None
    withdrawn = change.withdrawn
    if withdrawn is not None:
        is_deep = is_due(unscrubbed, fraction) or scrub.ends_a_class(problem, withdrawn)
        return "deep" if is_deep or not _has_features(problem.rows, withdrawn) else "quick"
    if change.added is not None:
        # The sum of ten hundredths falls just short of a tenth.
        fraction = max(EXPIRED_SHARE, fraction or 0) - 1e-9
    return "deep" if is_due(unscrubbed, fraction) else None


def _has_features(held: Rows, removed: Batch | None) -> bool:
    """Say whether the module can still read these rows: a pipeline may change its columns."""
    return removed is not None and removed.x.shape[1:] == held.take(np.arange(1)).x.shape[1:]


def thaw(net: Net, first: First) -> list[torch.Tensor]:
    """Free the weights that trained before they were frozen, and return them."""
    frozen = {name: p for name, p in net.learnable().items() if not p.requires_grad}
    return [
        frozen[name].requires_grad_()
        for name, value in first.select_weights(frozen).items()
        if value.is_floating_point() and not torch.equal(value, frozen[name])
    ]


@contextmanager
def reaching_frozen(net: Net, first: First) -> Iterator[None]:
    """Inside this, the net is in training mode, and every weight that has trained can train."""
    for part in net.modules():
        part.train()
    thawed = thaw(net, first)
    yield
    for parameter in thawed:
        parameter.requires_grad_(False)
    for part in net.modules():
        part.eval()


def run_scrub(
    model: Network,
    trainer: Trainer,
    objective: NetworkObjective,
    stage: Stage,
    first: First,
    depth: str,
) -> None:
    """Scrub the trainer's net, and teach it any rows that came in the same call."""
    change = stage.change
    assert change is not None
    thaw(trainer.net, first)  # which a callback may just have frozen again
    if depth == "deep":
        is_set = stage.settings.lr is not None or callable(stage.settings.lr_schedule)
        is_all = model.lightly_scrubbed == measure_share(objective, change.removed)
        is_at_hand = is_all and _has_features(objective.rows, change.removed)
        scrub.scrub_deeply(
            objective,
            stage,
            first,
            unscrubbed=model.lightly_scrubbed,
            removed=change.removed if is_at_hand else None,
            has_default_steps=trainer.setup.is_tuned and not is_set,
            normalised=trainer.tuning.normalised,
        )
        return
    assert change.withdrawn is not None
    weights = first.select_weights(trainer.net.learnable())
    scrub.scrub_quickly(objective, stage, change.withdrawn, weights, model.family)
    if change.added is not None and change.added.size:
        learn = replay.replay if model.solver == "auto" else paper.sgd
        learn(objective, None, None, replace(stage, change=change._replace(removed=None)))
