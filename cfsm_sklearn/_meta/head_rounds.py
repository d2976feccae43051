"""Rounds and adapted models under ``adaptation="head"``."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._data.targets import Labels
from cfsm_sklearn._meta import convex, outer
from cfsm_sklearn._meta.head import HeadNetwork, estimate_level, standardise
from cfsm_sklearn._meta.state import NO_OUTPUT, Head, Learnt, Seen
from cfsm_sklearn._meta.tasks import Task
from cfsm_sklearn._network import NetworkModel
from cfsm_sklearn._rows.batch import stack_batches
from cfsm_sklearn._typing import Array
from cfsm_sklearn.modules._base import SelfSizing

#: Batch norm undoes the scale of the weights before it, so they can take longer steps.
NORMALISED_ETA = 2.5
#: A round's gradient is cut to this many times the root mean square of the earlier ones.
MAX_GRADIENT = 3.0
#: A regression task's loss is ``log(error + ERROR_FLOOR) / 2``, so a task's scale counts little.
ERROR_FLOOR = 0.01
#: Its loss before the solve counts this much, or the start would drift in ways that a solve undoes.
START_SHARE = 0.25
#: Round ``t`` counts in the average in proportion to about ``t`` to this power.
AVERAGE_POWER = 8


def play_round(estimator: Any, state: Learnt, task: Task) -> Learnt:
    """Play one round of Algorithm 2 on the query loss after the head's solve."""
    assert state.head is not None
    head = _update_units(state.head, task, state.n_rounds)
    model, labels, outputs = _assign_outputs(state.model, state.labels, task)
    window = (*state.window, Seen(task.support, task.query, outputs))[-estimator.window :]
    network = _wrap(model, model.serving.module_, head)
    net = model.around(network).serving
    weights = [one for one in network.parameters() if one.requires_grad]
    mean = [torch.zeros_like(one) for one in weights]
    for seen in window:
        loss, scores = _suffer_loss(net, model, head, seen)
        outer.add_share(mean, torch.autograd.grad(loss, weights, materialize_grads=True), estimator)
    limit = MAX_GRADIENT * math.sqrt((estimator.b1**2 + state.regret) / (state.n_rounds + 1))
    eta = estimator.eta or (NORMALISED_ETA if _tensors.batch_norms(network) else 1)
    regret = outer.descend(weights, mean, eta, estimator.b1, state.regret, limit)
    if not math.isfinite(regret + loss.item()):
        raise ValueError(convex.DIVERGED)
    share = (AVERAGE_POWER + 1) / (state.n_rounds + 1 + AVERAGE_POWER)
    head = head._replace(
        log_scales=_tensors.to_numpy(network.log_scales),
        average=_update_average(head.average, network, share),
    )
    shown = loss.item()
    if head.targets is not None:
        scores = network.targets[0].cpu() + scores * network.targets[1].cpu()
        shown = float(np.square(scores.numpy() - task.query.y).sum(axis=1).mean() / 2)
    history = outer.extend_history(state, task, shown, scores, regret)
    return replace(state, model=model, labels=labels, window=window, history=history, head=head)


def build_start(state: Learnt) -> HeadNetwork:
    """Return a new network with the average of the rounds' weights."""
    assert state.head is not None
    module = _tensors.copy_module(state.model.serving.module_)
    network = _wrap(state.model, module, state.head)
    named = _name_averaged(network)
    _tensors.assign([named[name] for name in state.head.average], [*state.head.average.values()])
    return _tensors.set_mode(network)


@torch.no_grad()
def adapt(state: Learnt, task: Task, weight: Array) -> NetworkModel:
    """Return a model whose module is the frozen start and this task's correction."""
    assert state.head is not None
    network = build_start(state)
    model, n_scores = state.model.around(network), _count_scores(state.model, state.head)
    outputs, active = None, (0,)
    if isinstance(task.targets, Labels):
        active = task.targets.by_code
        outputs = _find_outputs(state.labels, active)
        model = replace(model, outputs=active)
    selection = _make_selection(outputs, n_scores)
    x, y = task.support
    correction = torch.zeros(len(network.log_scales) - 3, selection.shape[1])
    if len(y):
        parts = (
            model.serving.output(model.serving.to_input(one)) for one in _tensors.chunks(x, 128)
        )
        described = torch.cat(list(parts)).cpu().double()
        features, scores = described[:, n_scores:], described[:, :n_scores] @ selection
        y = standardise(y, state.head)
        level = estimate_level(state.head, scores, y, weight)
        correction = convex.solve_head(features, scores + level, y, weight, convex.EXACT)
        if outputs is None:
            network.targets[0] += level.to(network.targets) * network.targets[1]
    if len(active) == 1 and outputs is not None:  # or its one score would be read as two classes'
        selection, correction = selection.repeat(1, 2), correction.repeat(1, 2)
    network.selection = selection.to(network.selection)
    network.correction = correction.to(network.correction)
    model = replace(model, active=active, resizes=False).around(network)
    model.serving.ending_ = "logits"
    return model


def _wrap(model: NetworkModel, module: nn.Module, head: Head) -> HeadNetwork:
    return HeadNetwork(module, head, torch.tensor(head.log_scales, device=model.serving.device))


def _update_units(head: Head, task: Task, n_rounds: int) -> Head:
    support, query = task.support, task.query
    if head.inputs is not None:
        head = head._replace(
            inputs=head.inputs.update(stack_batches([support.x, query.x]), n_rounds)
        )
    if head.targets is not None and head.within is not None:
        y = np.concatenate([support.y, query.y], dtype=np.float64)
        shifted = y - y[0]  # so that a constant target has no spread at all
        within = head.within.update(shifted - shifted.mean(axis=0), n_rounds)
        head = head._replace(targets=head.targets.update(y, n_rounds), within=within)
    return head


def _suffer_loss(net: Any, model: NetworkModel, head: Head, seen: Seen) -> tuple[Tensor, Tensor]:
    """Return the paper's ``l_t`` and the query rows' scores, in standard units."""
    support, query, outputs = seen
    size, n_scores = len(support.y), _count_scores(model, head)
    described = net.output(net.to_input(stack_batches([support.x, query.x]))).cpu().double()
    features = described[:, n_scores:]
    scores = described[:, :n_scores] @ _make_selection(outputs, n_scores)
    known, hidden = standardise(support.y, head), standardise(query.y, head)
    start, scores = scores, scores + estimate_level(head, scores[:size], known, np.ones(size))
    correction = convex.solve_head(
        features[:size], scores[:size], known, np.ones(size), convex.FOR_TRAINING
    )
    scores = scores[size:] + features[size:] @ correction
    if head.targets is None:
        loss = nn.functional.cross_entropy(scores, torch.tensor(hidden).long())
    else:
        loss = _take_log_error(scores, hidden) + START_SHARE * _take_log_error(start[size:], hidden)
    return loss, scores.detach()


def _take_log_error(scores: Tensor, y: Array) -> Tensor:
    return ((scores - torch.tensor(y)).square().mean() / 2 + ERROR_FLOOR).log() / 2


def _count_scores(model: NetworkModel, head: Head) -> int:
    if head.targets is None:
        return len(model.outputs)
    return len(head.targets.centre)


def _make_selection(outputs: list[int] | None, n_scores: int) -> Tensor:
    """Return the matrix from the module's scores to those of a task's classes or targets."""
    lines = np.arange(n_scores)
    columns = lines if outputs is None else np.array(outputs)
    return torch.from_numpy(lines[:, None] == columns).double()


def _assign_outputs(
    model: NetworkModel, known: tuple[Any, ...], task: Task
) -> tuple[NetworkModel, tuple[Any, ...], list[int] | None]:
    """Give new labels the free outputs. A label keeps its output, and never takes another's."""
    if not isinstance(task.targets, Labels):
        return model, known, None
    labels = task.targets.by_code
    if isinstance(model.serving.module_, SelfSizing):
        model = outer.grow_outputs(model, len(labels))
    known = tuple(dict.fromkeys((*known, *labels)))[: len(model.outputs)]
    return model, known, _find_outputs(known, labels)


def _find_outputs(known: tuple[Any, ...], labels: tuple[Any, ...]) -> list[int]:
    place = {label: output for output, label in enumerate(known)}
    return [place.get(label, NO_OUTPUT) for label in labels]


def _name_averaged(network: nn.Module) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {
        k: one for k, one in network.named_parameters() if one.requires_grad
    }
    statistics = ("running_mean", "running_var")
    return named | {k: one for k, one in network.named_buffers() if k.endswith(statistics)}


@torch.no_grad()
def _update_average(old: dict[str, Tensor], network: nn.Module, share: float) -> dict[str, Tensor]:
    average = {}
    for name, now in _name_averaged(network).items():
        before = old.get(name, now).to(now.device)
        if before.shape != now.shape:  # the head has grown
            before = torch.cat([before, now[len(before) :]])
        average[name] = before.lerp(now, share)
    return average
