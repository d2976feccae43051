"""The objective of a skorch net."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfsm_sklearn import _tensors
from cfsm_sklearn._network.hooks import Hooks
from cfsm_sklearn._network.losses import row_losses
from cfsm_sklearn._network.net import Net
from cfsm_sklearn._network.resident import Resident
from cfsm_sklearn._paper.objective import Objective
from cfsm_sklearn._rows import Batch, MemoryRows, Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array

DIVERGED = (
    "Training diverged, so the call was undone. Lower lr, or scale X (and a regressor's y) to "
    "values near 1."
)


class Prepared(NamedTuple):
    x: Any
    target: Tensor
    weight: Tensor
    #: Fixes the dropout masks, so that two gradients on this batch can share them.
    seed: int


class Total(NamedTuple):
    """The weighted sum of some rows' losses, and its gradient."""

    gradient: Tensor
    loss: Tensor

    def add(self, other: Total) -> Total:
        return Total(self.gradient.add_(other.gradient), self.loss.add_(other.loss))

    def like(self, w: Tensor) -> Total:
        return Total(self.gradient.to(w), self.loss.to(w))


class NetworkObjective(Objective):
    """Trains ``net`` in place. ``current`` is the vector that stands for its present weights."""

    def __init__(
        self,
        rows: Rows,
        statistics: TargetStatistics,
        class_weight: Array | None,
        alpha: float,
        *,
        net: Net,
        output_of: Array | None,
        rng: np.random.Generator,
        hooks: Hooks | None = None,
        augment: Callable[[Any], Any] | None = None,
        resident: Resident | None = None,
        mixed_precision: bool = False,
        with_frozen: bool = False,
    ) -> None:
        super().__init__(rows, statistics, class_weight, alpha)
        self.net, self.rng, self.augment, self.resident = net, rng, augment, resident
        self.hooks, self.mixed_precision = hooks or Hooks(net, None), mixed_precision
        #: Classifier: the output number of each class code.
        self.output_of = output_of
        # A callback may unfreeze a parameter at any time, so then the vector covers them all.
        self._with_frozen = every = with_frozen or self.hooks.dataset is not None
        self.parameters = [p for p in net.module_.parameters() if p.requires_grad or every]
        self._sizes = [p.numel() for p in self.parameters]
        self._norms = _tensors.batch_norms(net.module_)
        self._dtype = _tensors.float_dtype(net.module_)
        self._groups = [(group, group["lr"] / net.lr) for group in net.optimizer_.param_groups]
        #: The batch, loss and scores of the step under way.
        self._step: tuple[tuple[Any, Tensor], Tensor, Tensor] | None = None
        self._ridge: tuple[list[bool], Tensor] | None = None
        self.current = self._flat(self.parameters)

    @property
    def stopped(self) -> bool:
        return self.hooks.stopped

    def epochs(self, count: int) -> Iterator[None]:
        for _ in self.hooks.epochs(count):
            yield
            self.check_finite()

    @contextmanager
    def statistics_within(self, n_steps: int) -> Iterator[None]:
        own = [(layer, layer.momentum) for layer in self._norms if layer.momentum]
        for layer, momentum in own:
            layer.momentum = max(momentum, 1 / n_steps)
        yield
        for layer, momentum in own:
            layer.momentum = momentum

    def check_finite(self) -> None:
        statistics = [layer.running_var for layer in self._norms if layer.running_var is not None]
        if not torch.stack([part.abs().max() < 1e15 for part in (self.current, *statistics)]).all():
            raise ValueError(DIVERGED)

    def gradient(self, w: Tensor, batch: Batch) -> Tensor:
        return self._evaluate(w, self._prepare(batch), True, self.mixed_precision).gradient

    def gradient_difference(self, w: Tensor, anchor: Tensor, batch: Batch) -> Tensor:
        # Never in mixed precision: the two nearly cancel.
        prepared = self._prepare(batch)
        here = self._evaluate(w, prepared, stepping=True).gradient
        return here.sub_(self._evaluate(anchor, prepared).gradient)

    def full_gradient(self, w: Tensor) -> Tensor:
        return self._pass(w).gradient

    def mean_gradient(self, w: Tensor) -> Tensor:
        total = self._pass(w, stepping=self.net.module_.training).gradient
        return total / self.total_weight + self.penalty_gradient(w)

    def change_gradient(self, w: Tensor, batch: Batch) -> Tensor:
        # Under batch norm, a batch of one class is nothing like the batches of a full pass. So
        # each is filled up with held rows, which count for nothing but the statistics.
        size = max(self.net.batch_size // 4, 1) if self._norms else self.net.batch_size
        parts = [batch.select(part) for part in self._split(np.arange(batch.size), size)]
        return self._sum(w, self._with_company(parts) if self._norms else parts).gradient

    def penalty_gradient(self, w: Tensor) -> Tensor:
        penalised = [p.requires_grad and p.ndim > 1 for p in self.parameters]
        if self._ridge is None or self._ridge[0] != penalised:
            pairs = zip(self._sizes, penalised, strict=True)
            parts = [w.new_full((size,), self.alpha * counts) for size, counts in pairs]
            self._ridge = penalised, torch.cat(parts)
        return self._ridge[1] * w

    def step(self, w: Tensor, direction: Tensor, lr: float) -> Tensor:
        assert w is self.current
        assert self._step is not None
        self._set_gradients(direction)
        self.hooks.grad_computed(self._step[0])
        for group, factor in self._groups:
            group["lr"] = lr * factor
        self.net.optimizer_.step()
        self.hooks.batch_end(*self._step)
        self.current, self._step = self._flat(self.parameters), None
        return self.current

    def minimise(self, max_passes: int) -> Tensor:
        """L-BFGS on all the rows."""
        optimizer = torch.optim.LBFGS(
            self.parameters,
            max_iter=max_passes,
            max_eval=max_passes,
            tolerance_grad=0,
            tolerance_change=torch.finfo(self._dtype).eps * 100,
            history_size=30,
            line_search_fn="strong_wolfe",
        )

        def evaluate() -> Tensor:
            self.current = w = self._flat(self.parameters)
            penalty, (gradient, loss) = self.penalty_gradient(w), self._pass(w, in_order=True)
            self._set_gradients(penalty + gradient / self.total_weight)
            return penalty @ w / 2 + loss / self.total_weight

        optimizer.step(evaluate)  # type: ignore[no-untyped-call]
        self.current = self._flat(self.parameters)
        return self.current

    def default_lr(self, batch_size: int) -> float:
        return float(self.net.lr)

    def norm(self, vector: Tensor) -> float:
        return float(vector.norm())

    def _prepare(self, batch: Batch) -> Prepared:
        device, seed = self.net.device, int(self.rng.integers(2**62))
        on_device = self.resident and self.resident.take(batch.serial)
        x = self.net.to_input(batch.x if on_device is None else on_device)
        if self.augment is not None:
            _tensors.reseed(seed + 1, device)
            x = self.augment(x)
        if self.output_of is None:
            target = _tensors.to_device(batch.y, device, self._dtype)
        else:
            target = _tensors.to_device(self.output_of[batch.y], device)
        precise = torch.promote_types(self._dtype, torch.float32)
        return Prepared(x, target, _tensors.to_device(self.weights(batch), device, precise), seed)

    def _loss(self, prepared: Prepared, mixed: bool) -> tuple[Tensor, Tensor]:
        """The weighted sum of the rows' losses, and their scores."""
        _tensors.reseed(prepared.seed, self.net.device)
        if mixed:
            with torch.autocast(self.net.device.type, torch.bfloat16):
                scores = self.net.infer(prepared.x).to(self._dtype)
        else:
            scores = self.net.infer(prepared.x)
        losses = row_losses(self.net.criterion_, scores, prepared.target)
        self.count(len(losses))
        return self._weighted_sum(losses, scores, prepared), scores

    def _weighted_sum(self, losses: Tensor, scores: Tensor, prepared: Prepared) -> Tensor:
        return losses @ prepared.weight.to(losses.dtype)

    def _evaluate(
        self, w: Tensor, prepared: Prepared, stepping: bool = False, mixed: bool = False
    ) -> Total:
        """Only a gradient that is ``stepping`` moves batch norm's statistics or calls hooks."""
        batch = (prepared.x, prepared.target)
        if stepping and self._step is None:
            self.hooks.batch_begin(batch)
        with self._at(w), self._statistics(stepping, len(prepared.target)):
            total, scores = self._loss(prepared, mixed)
            gradient = self._backward(total)
        if stepping:
            loss = total.detach() / prepared.weight.sum().clamp(min=1e-30)
            self._step = batch, loss, scores.detach()
        return Total(gradient, total.detach())

    def _backward(self, total: Tensor) -> Tensor:
        trainable = [p for p in self.parameters if p.requires_grad]
        found = iter(torch.autograd.grad(total, trainable, materialize_grads=True))
        return self._flat([next(found) if p.requires_grad else 0 * p for p in self.parameters])

    def _sum(self, w: Tensor, batches: Iterable[Batch], stepping: bool = False) -> Total:
        gradient = torch.zeros_like(w, dtype=torch.float32 if w.is_mps else torch.float64)
        total = Total(gradient, gradient.new_zeros(()))
        for batch in batches:
            total.add(self._evaluate(w, self._prepare(batch), stepping))
        return total.like(w)

    def _pass(self, w: Tensor, stepping: bool = False, in_order: bool = False) -> Total:
        """Over all the rows. They arrive sorted by class, which batch norm would then hide."""
        if isinstance(self.rows, MemoryRows):
            ranks = np.arange(self.size) if in_order else self.rng.permutation(self.size)
            draws = self._split(ranks, 4096 if in_order else self.net.batch_size)
            return self._sum(w, self.rows.take_each(draws), stepping)
        work = self._portable_pass(w, in_order)
        total = self.rows.reduce(work, Total.add, "mixed rows" if self._norms else "rows")
        self.count(self.size)
        if stepping:  # the statistics and the hooks are here, and make do with one batch
            self.gradient(
                w, self.rows.take(self.rng.integers(self.size, size=int(self.net.batch_size)))
            )
        return total.like(w)

    def _portable_pass(self, w: Tensor, in_order: bool) -> Callable[[MemoryRows], Total]:
        """``_pass`` over some of the rows, in a function that another process can run."""
        with self._at(w):
            rebuild = self.net.portable()
        seed, sums = int(self.rng.integers(2**62)), (self.statistics, self.class_weight, self.alpha)
        rest = {
            "output_of": self.output_of,
            "augment": self.augment,
            "with_frozen": self._with_frozen,
        }

        def work(part: MemoryRows) -> Total:
            net, rng = rebuild(), np.random.default_rng([seed, int(part.field("serial")[0])])
            objective = NetworkObjective(part, *sums, net=net, rng=rng, **rest)  # type: ignore[arg-type]
            with _tensors.seeded(seed, net.device), torch.enable_grad():
                total = objective._pass(objective.current, in_order=in_order)
            return Total(total.gradient.cpu(), total.loss.cpu())

        return work

    def _with_company(self, batches: list[Batch]) -> Iterator[Batch]:
        draws = (self.rng.integers(self.size, size=3 * batch.size) for batch in batches)
        for batch, held in zip(batches, self.rows.take_each(draws), strict=True):
            yield batch.joined(held._replace(weight=0 * held.weight))

    @staticmethod
    def _split(ranks: Array, size: int) -> list[Array]:
        return np.array_split(ranks, math.ceil(len(ranks) / size))

    @staticmethod
    def _flat(tensors: list[Any]) -> Tensor:
        return torch.cat([tensor.detach().to_dense().reshape(-1) for tensor in tensors])

    def _shaped(self, vector: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for parameter, part in zip(self.parameters, vector.split(self._sizes), strict=True):  # type: ignore[no-untyped-call]
            yield parameter, part.view(parameter.shape).to(parameter.dtype)

    def _set_gradients(self, vector: Tensor) -> None:
        for parameter, part in self._shaped(vector):
            parameter.grad = part if parameter.requires_grad else None

    @contextmanager
    def _at(self, w: Tensor) -> Iterator[None]:
        """Let the module compute with ``w``, without a copy."""
        own = [] if w is self.current else [(p, p.data, part) for p, part in self._shaped(w)]
        for parameter, _, part in own:
            parameter.data = part
        yield
        for parameter, data, _ in own:
            parameter.data = data

    @contextmanager
    def _statistics(self, update: bool, n_rows: int) -> Iterator[None]:
        layers = [layer for layer in self._norms if layer.training and (n_rows == 1 or not update)]
        # One row has no statistics of its own, so it uses the running ones.
        switch = "training" if n_rows == 1 else "track_running_stats"
        for layer in layers:
            setattr(layer, switch, False)
        yield
        for layer in layers:
            setattr(layer, switch, True)
