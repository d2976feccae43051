"""The objective of a skorch net."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._network.averaging import Average, Damping, Decay
from cfsm_sklearn._network.graphs import Graphs
from cfsm_sklearn._network.losses import row_losses
from cfsm_sklearn._network.net import PREDICTION_BATCH
from cfsm_sklearn._network.step import Inputs, Step, computing_with
from cfsm_sklearn._network.validation import Validation
from cfsm_sklearn._paper.objective import Anchor, Objective
from cfsm_sklearn._rows import Batch, MemoryRows, Rows
from cfsm_sklearn._rows.statistics import TargetStatistics
from cfsm_sklearn._typing import Array, Vector

DIVERGED = (
    "Training diverged, so the call was undone. Lower lr, or scale X (and a regressor's y) to "
    "values near 1."
)
#: The rows of up to this many steps are fetched together.
STEPS_A_FETCH = 32
#: A network's weights, as a solver sees them: None for those that the net has now, which steps
#: change in place, or else a flat vector. Only an anchor needs one.
Weights = Tensor | None


class Total(NamedTuple):
    """The weighted sum of some rows' losses, and its gradient."""

    gradient: Tensor
    loss: Tensor

    def add(self, other: Total) -> Total:
        return Total(self.gradient.add_(other.gradient), self.loss.add_(other.loss))

    def to(self, *where: Any) -> Total:
        return Total(self.gradient.to(*where), self.loss.to(*where))


class NetworkObjective(Objective):
    """Trains the net of ``step`` in place."""

    def __init__(
        self,
        rows: Rows,
        statistics: TargetStatistics,
        class_weight: Array | None,
        alpha: float,
        step: Step,
        output_of: Array | None,
        rng: np.random.Generator,
        with_frozen: bool = False,
    ) -> None:
        """A callback may unfreeze a parameter at any time, so then vectors are ``with_frozen``."""
        super().__init__(rows, statistics, class_weight, alpha)
        self.stepper, self.net, self.rng, self._with_frozen = step, step.net, rng, with_frozen
        #: Classifier: the output number of each class code.
        self.output_of = output_of
        self.parameters = [p for p in step.parameters if p.requires_grad or with_frozen]
        self.norms = _tensors.list_counting_norms(self.net.module_)
        self.graphs: Graphs | None = None
        self.average: Average | None = None
        self.decay: Decay | None = None
        self.validation: Validation | None = None
        #: The share of what the network had learnt that a change of units has spoilt.
        self.spoilt = 0.0
        self.solves_late_classes = False
        #: Moves the weights a share of the way back to their random start.
        self.pull_back: Callable[[float], None] | None = None
        #: Whether those weights only read a large embedding out.
        self.pulls_readout = False
        self.lr_factors: Sequence[float] = ()
        self._n_steps = 0
        self._damping: Damping | None = None
        #: The batch, loss and scores that ``step`` reports, where a whole pass gives its direction.
        self._shown: tuple[Inputs, Tensor, Tensor] | None = None
        step.alpha.fill_(alpha)

    @property
    def stopped(self) -> bool:
        return self.stepper.hooks.stopped

    def epochs(self, count: int) -> Iterator[None]:
        for _ in self.stepper.hooks.epochs(count):
            self._n_steps = 0
            self.stepper.loss_sum.zero_()
            yield
            loss = self.check_finite()
            if self._n_steps and not self.stepper.hooks.active:
                self.net.history.record("train_loss", loss / self._n_steps)
            if self._n_steps and self.validation is not None:
                self.validation.check(ends_epoch=True)

    def check_finite(self) -> float:
        """The one place where training waits for the device. Returns the sum of the losses."""
        tensors: list[Any] = [p.detach() for p in self.parameters] + [
            one.running_var for one in self.norms
        ]
        numbers = [*torch._foreach_norm(tensors), self.stepper.loss_sum]
        *norms, loss = torch.stack([one.to(self.stepper.precise) for one in numbers]).tolist()
        if not all(norm < 1e15 for norm in norms):
            raise ValueError(DIVERGED)
        return float(loss)

    @contextmanager
    def statistics_within(self, n_steps: int) -> Iterator[None]:
        """Let running statistics look back over no more than ``n_steps``, of at least 2."""
        layers = [
            one for one in self.norms if one.training and 0 < (one.momentum or 0) < 1 / n_steps
        ]
        own = [layer.momentum for layer in layers]
        for layer in layers:
            layer.momentum = Damping.MOMENTUM
        self._damping = Damping(layers, 1 / n_steps) if layers else None
        yield
        self._damping = None
        for layer, momentum in zip(layers, own, strict=True):
            layer.momentum = momentum

    def descend(
        self, w: Weights, draws: Iterable[Array], lrs: Iterable[float], anchor: Anchor | None = None
    ) -> Vector:
        if anchor is not None:
            point, mean = self.shaped(anchor.point), anchor.gradient / self.total_weight
            self.stepper.set_anchor({p: (point[p], part) for p, part in self.shaped(mean).items()})
        runs, ahead = itertools.tee(self._runs(zip(lrs, draws, strict=False)))
        batches = self.rows.take_each(np.concatenate(ranks) for _, ranks in ahead)
        for (sizes, ranks), batch in zip(runs, batches, strict=True):
            scale = self.size / (len(ranks[0]) * self.total_weight)
            self.take_steps(batch, self.weights(batch) * scale, sizes, anchor is not None)
            if self.stopped:
                break
        return w

    def take_steps(
        self, batch: Batch, weight: Array, lrs: Sequence[float], corrected: bool = False
    ) -> None:
        """One step for each of ``lrs``, on its share of these rows, under these weights."""
        step, size = self.stepper, batch.size // len(lrs)
        parts = batch.x, self._targets(batch), weight
        graphs = (
            self.graphs if isinstance(batch.x, np.ndarray) and batch.x.dtype != object else None
        )
        for place, lr in enumerate(lrs):
            if self.stopped:
                return
            # The first step is a plain one, which gives the optimizer its state.
            if graphs is not None and step.has_run:
                rest = [part.reshape(-1, size, *part.shape[1:])[place:] for part in parts]
                rest.append(np.outer(lrs[place:], self.lr_factors))
                if replays := graphs.prepare(rest, self.steps_a_fetch(size), corrected):
                    for later in itertools.takewhile(lambda _: not self.stopped, lrs[place:]):
                        step.run(replays, self.rng)
                        self._after_step(later, size * (1 + corrected))
                    return
                graphs = None
            self._set_lr(lr)
            inputs = self._inputs(*(part[place * size : (place + 1) * size] for part in parts))
            step.run(step.phases(lambda: inputs, corrected), self.rng)  # noqa: B023
            self._after_step(lr, size * (1 + corrected))

    def steps_a_fetch(self, batch_size: int) -> int:
        """Few enough that the rows take a few megabytes."""
        return min(max(self.rows.block_rows() // batch_size, 1), STEPS_A_FETCH)

    def point(self, w: Weights) -> Tensor:
        return _flat(self.parameters) if w is None else w

    def gradient(self, w: Weights, batch: Batch) -> Tensor:
        return self._sum(w, [batch]).gradient

    def full_gradient(self, w: Weights) -> Tensor:
        return self._pass(w).gradient

    def mean_gradient(self, w: Weights) -> Tensor:
        total = self._pass(w, stepping=self.net.module_.training).gradient
        return total / self.total_weight + self.penalty_gradient(w)

    def change_gradient(self, w: Weights, batch: Batch) -> Tensor:
        # Under batch norm, a batch of one class is nothing like the batches of a full pass. So
        # each is filled up with held rows, which count for nothing but the statistics.
        size = max(self._pass_batch // 4, 1) if self._mixes_rows else self._pass_batch
        parts = [batch.select(part) for part in split(np.arange(batch.size), size)]
        return self._sum(w, self._with_company(parts) if self._mixes_rows else parts).gradient

    def penalty_gradient(self, w: Weights) -> Tensor:
        penalised = {p for p in self.stepper.penalised if p.requires_grad}
        values = self.shaped(self.point(w)).items()
        return _flat([part * (self.alpha * (p in penalised)) for p, part in values])

    def step(self, w: Weights, direction: Tensor, lr: float) -> None:
        assert self._shown is not None
        self._set_gradients(direction)
        self._set_lr(lr)
        self.stepper.update(*self._shown)
        self._shown = None
        self._after_step(lr, 0)

    def minimise(self, max_passes: int) -> None:
        """L-BFGS on all the rows."""
        optimizer = torch.optim.LBFGS(
            self.parameters,
            max_iter=max_passes,
            max_eval=max_passes,
            tolerance_grad=0,
            tolerance_change=torch.finfo(self.stepper.dtype).eps * 100,
            history_size=30,
            line_search_fn="strong_wolfe",
        )

        def evaluate() -> Tensor:
            w = self.point(None)
            penalty, (gradient, loss) = self.penalty_gradient(w), self._pass(None, in_order=True)
            self._set_gradients(penalty + gradient / self.total_weight)
            return penalty @ w / 2 + loss / self.total_weight

        optimizer.step(evaluate)  # type: ignore[no-untyped-call]

    def default_lr(self, batch_size: int) -> float:
        return float(self.net.lr)

    def norm(self, vector: Tensor) -> float:
        return float(vector.norm())

    @torch.no_grad()
    def mean_loss(self, batch: Batch) -> float | None:
        """In the mode that the module is in. None if these rows have no weight."""
        weight, losses = self.weights(batch), []
        if not weight.any():
            return None
        for start in range(0, batch.size, PREDICTION_BATCH):
            x, target, _ = self.inputs_of(batch.select(slice(start, start + PREDICTION_BATCH)))
            losses.append(row_losses(self.net.criterion_, self.net.infer(x), target))
        counted = _tensors.to_numpy(torch.cat(losses))[weight > 0]
        return float(np.average(counted, weights=weight[weight > 0]))

    def inputs_of(self, batch: Batch) -> Inputs:
        return self._inputs(batch.x, self._targets(batch), self.weights(batch))

    def shaped(self, vector: Tensor) -> dict[nn.Parameter, Tensor]:
        parts = vector.split([p.numel() for p in self.parameters])  # type: ignore[no-untyped-call]
        pairs = zip(self.parameters, parts, strict=True)
        return {p: part.view(p.shape).to(p.dtype) for p, part in pairs}

    def flat_gradient(self) -> Tensor:
        """What the last backward pass left, which is then cleared."""
        flat = _flat([torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters])
        self.stepper.clear_gradients()
        return flat

    def _runs(self, steps: Iterable[tuple[float, Array]]) -> Iterator[tuple[Any, Any]]:
        """The step sizes and draws of consecutive steps with one size of batch."""
        for size, equals in itertools.groupby(steps, lambda step: len(step[1])):
            while run := list(itertools.islice(equals, self.steps_a_fetch(size))):
                lrs, draws = zip(*run, strict=True)
                yield lrs, draws

    def _set_lr(self, lr: float) -> None:
        for group, factor in zip(self.net.optimizer_.param_groups, self.lr_factors, strict=False):
            group["lr"] = lr * factor

    def _after_step(self, lr: float, n_evals: int) -> None:
        self._n_steps += 1
        self.count(n_evals)
        if self._damping is not None:
            self._damping.after_step()
        if self.decay is not None:
            self.decay.after_step(lr)
        if self.average is not None:
            self.average.after_step()
        if self.validation is not None:
            self.validation.after_step()

    def _targets(self, batch: Batch) -> Array:
        return batch.y if self.output_of is None else self.output_of[batch.y]

    def _inputs(self, x: Any, target: Array, weight: Array) -> Inputs:
        step, device = self.stepper, self.net.device
        return Inputs(
            self.net.to_input(x, step.dtype),
            _tensors.to_device(target, device, step.dtype),
            _tensors.to_device(weight, device, step.precise),
        )

    @property
    def _mixes_rows(self) -> bool:
        return bool(_tensors.batch_norms(self.net.module_))

    @property
    def _pass_batch(self) -> int:
        return max(int(self.net.batch_size), 2)

    def _sum(self, w: Weights, batches: Iterable[Batch], stepping: bool = False) -> Total:
        """Only a sum that is ``stepping`` moves running statistics or calls a hook."""
        step, size = self.stepper, sum(p.numel() for p in self.parameters)
        gradient = torch.zeros(size, dtype=torch.float64, device=self.net.device)
        total = Total(gradient, gradient.new_zeros(()))
        kept = nullcontext() if stepping else _tensors.buffers_kept(*self.net.modules())
        step.clear_gradients()
        with self._at(w), kept:
            for batch in batches:
                inputs = step.augmented(self.inputs_of(batch))
                if stepping and self._shown is None and step.hooks.active:
                    step.hooks.batch_begin(step.shown(inputs))
                loss, scores = step.backward(inputs)
                total.add(Total(self.flat_gradient(), loss))
                self.count(batch.size)
                if stepping:
                    self._shown = inputs, loss / inputs.weight.sum().clamp(min=1e-30), scores
        return total.to(step.precise)

    def _pass(self, w: Weights, stepping: bool = False, in_order: bool = False) -> Total:
        """Over all the rows. They may be sorted by class, which batch norm would then hide."""
        if isinstance(self.rows, MemoryRows):
            ranks = np.arange(self.size) if in_order else self.rng.permutation(self.size)
            draws = split(ranks, 4096 if in_order else self._pass_batch)
            return self._sum(w, self.rows.take_each(draws), stepping)
        work = self._portable_pass(w, in_order)
        total = self.rows.reduce(work, Total.add, "mixed rows" if self._mixes_rows else "rows")
        self.count(self.size)
        if stepping:  # the statistics and the hooks are here, and make do with one batch
            self._sum(
                w, [self.rows.take(self.rng.integers(self.size, size=self._pass_batch))], True
            )
        return total.to(self.net.device)

    def _portable_pass(self, w: Weights, in_order: bool) -> Callable[[MemoryRows], Total]:
        """``_pass`` over some of the rows, in a function that another process can run."""
        with self._at(w):
            rebuild = self.net.portable()
        seed, sums = int(self.rng.integers(2**62)), (self.statistics, self.class_weight, self.alpha)
        output_of, augment, with_frozen = self.output_of, self.stepper.augment, self._with_frozen

        def work(part: MemoryRows) -> Total:
            step, rng = Step(rebuild()), np.random.default_rng([seed, int(part.field("serial")[0])])
            step.augment = augment
            objective = NetworkObjective(part, *sums, step, output_of, rng, with_frozen)
            with _tensors.seeded(int(rng.integers(2**62)), step.net.device, in_worker=True):
                return objective._pass(None, in_order=in_order).to("cpu")

        return work

    def _with_company(self, batches: list[Batch]) -> Iterator[Batch]:
        draws = (self.rng.integers(self.size, size=3 * batch.size) for batch in batches)
        for batch, held in zip(batches, self.rows.take_each(draws), strict=True):
            yield batch.joined(held._replace(weight=0 * held.weight))

    def _set_gradients(self, vector: Tensor) -> None:
        for p, part in self.shaped(vector).items():
            p.grad = torch.empty_like(p).copy_(part) if p.requires_grad else None

    def _at(self, w: Weights) -> AbstractContextManager[None]:
        parts = {} if w is None else self.shaped(w)
        return computing_with({p: torch.empty_like(p).copy_(part) for p, part in parts.items()})


def split(ranks: Array, size: int) -> list[Array]:
    return np.array_split(ranks, math.ceil(len(ranks) / size))


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().to_dense().reshape(-1) for tensor in tensors])
