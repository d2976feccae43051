"""The skorch net that an estimator owns. Its targets are the module's output numbers."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from skorch import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import PassthroughScoring
from skorch.dataset import Dataset
from skorch.history import History
from torch import Tensor, nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._network.records import Records
from cfsm_sklearn._typing import Array

PREDICTION_BATCH = 128
#: The prefix of a criterion's parameters, among the module's.
CRITERION = "criterion_"


class Groups(NamedTuple):
    """A batch whose rows were given in several widths. The module is called once for each."""

    parts: list[dict[str, Tensor]]
    #: Where each row of the batch is, among those of the parts.
    order: Tensor


class Net(NeuralNet):
    """Its ``infer`` gives logits or predicted values, of shape (n, n_outputs), from any module."""

    records_: Records | None = None
    #: What the module's output stands for: "logits", "softmax" or "sigmoid".
    ending_ = "logits"

    @property
    def _default_callbacks(self) -> list[tuple[str, Any]]:
        return [("train_loss", PassthroughScoring(name="train_loss", on_train=True))]

    def portable(self) -> Callable[[], Net]:
        """What builds this net in another process, without its optimizer's state or callbacks."""
        kind, known = type(self), (self.records_, self.ending_)
        module, criterion = (_tensors.picklable(_tensors.copy_module(m)) for m in self.modules())
        device, batch_size = "auto" if self.device.type == "cuda" else "cpu", self.batch_size

        def rebuild() -> Net:
            where, own = _tensors.resolve_device(device), _tensors.copy_module(module)
            _tensors.reparametrize(own)
            loss = _tensors.copy_module(criterion)
            net = kind(own, criterion=loss, device=where, batch_size=batch_size).initialize()
            net.records_, net.ending_ = known
            return net

        return rebuild

    def learnable(self) -> dict[str, nn.Parameter]:
        return learnable(*self.modules())

    def snapshot(self) -> Self:
        """A copy that shares nothing which training changes, at a fraction of a new net's cost."""
        copies: dict[int, Any] = {}
        module, criterion = (_tensors.copy_module(m, copies) for m in self.modules())
        old = self.optimizer_
        optimizer = evolve(old, state=defaultdict(dict), param_groups=[])
        for group in old.param_groups:
            parameters = [copies[id(parameter)] for parameter in group["params"]]
            optimizer.param_groups.append({**group, "params": parameters})
        for parameter, state in old.state.items():
            optimizer.state[copies[id(parameter)]] = copy_state(state)
        parts = {"module": module, "module_": module, "criterion_": criterion}
        return evolve(self, **parts, optimizer_=optimizer, history_=History(self.history))

    def modules(self) -> tuple[nn.Module, nn.Module]:
        return self.module_, self.criterion_

    def to_input(self, rows: Any, dtype: torch.dtype | None = None) -> Any:
        """A batch from the store, or of its kind, as the module takes it."""
        dtype = dtype or _tensors.float_dtype(self.module_)
        if self.records_ is None or isinstance(rows, dict) or not isinstance(rows[0], bytes):
            return _tensors.to_input(rows, self.device, dtype)
        places, groups = zip(*self.records_.by_width(rows), strict=True)
        parts = [_tensors.to_input(columns, self.device, dtype) for columns in groups]
        if len(parts) == 1:
            return parts[0]
        return Groups(parts, _tensors.to_device(np.argsort(np.concatenate(places)), self.device))

    def output(self, x: Any) -> Tensor:
        """The module's own output, with one line a row."""
        if isinstance(x, Groups):
            return torch.cat([self.output(part) for part in x.parts])[x.order]
        module, n_rows = self.module_, len(next(iter(x.values())) if isinstance(x, dict) else x)
        # One row has no statistics of its own, so it uses the running ones.
        with evaluating(_tensors.batch_norms(module)) if n_rows == 1 else nullcontext():
            output = _tensors.main_output(module(**x) if isinstance(x, dict) else module(x))
        # A module that ends in squeeze() drops the axis of a single row.
        if n_rows > 1 and output.shape[:1] != (n_rows,):
            raise ValueError(f"For {n_rows} rows, the module gave shape {tuple(output.shape)}.")
        return output if output.ndim == 2 and len(output) == n_rows else output.reshape(n_rows, -1)

    def infer(self, x: Any) -> Tensor:
        return self.output(x)

    def forward_iter(self, X: Any, training: bool = False, device: Any = "cpu") -> Iterator[Tensor]:
        rows, was_training = (
            _tensors.as_rows(X.X if isinstance(X, Dataset) else X),
            self.module_.training,
        )
        for chunk in _tensors.chunks(rows, PREDICTION_BATCH):
            with torch.set_grad_enabled(training), _tensors.full_precision(self.device):
                if was_training != training:
                    self.module_.train(training)
                scores = self.infer(self.to_input(chunk))
                if was_training != training:
                    self.module_.train(was_training)
            yield scores.to(device)

    def scores(self, X: Any) -> Array:
        return _tensors.to_numpy(torch.cat(list(self.forward_iter(X))))


class ClassifierNet(Net, NeuralNetClassifier):
    def infer(self, x: Any) -> Tensor:
        scores = super().infer(x)
        if self.ending_ == "softmax":
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        elif self.ending_ == "sigmoid":
            scores = torch.logit(scores, torch.finfo(scores.dtype).eps)
        # One logit stands for two classes.
        return torch.hstack([torch.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores

    def predict_proba(self, X: Any) -> Array:
        return torch.from_numpy(self.scores(X)).softmax(dim=1).numpy()


class RegressorNet(Net, NeuralNetRegressor):
    def predict_proba(self, X: Any) -> Array:  # what skorch's predict calls
        return self.scores(X)


@contextmanager
def evaluating(layers: Sequence[nn.Module]) -> Iterator[None]:
    """These layers alone, not their children, in evaluation mode."""
    training = [layer for layer in layers if layer.training]
    try:
        for layer in training:
            layer.training = False
        yield
    finally:
        for layer in training:
            layer.training = True


def learnable(module: nn.Module, criterion: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters of both, frozen or not."""
    return dict(module.named_parameters()) | dict(criterion.named_parameters(CRITERION))


def of_module(named: dict[str, Any]) -> dict[str, Any]:
    """Without the entries for the criterion's parameters."""
    return {name: value for name, value in named.items() if not name.startswith(f"{CRITERION}.")}


def copy_state(state: dict[str, Any]) -> dict[str, Any]:
    """Of what an optimizer keeps for one parameter."""
    return {k: v.clone() if isinstance(v, Tensor) else copy.deepcopy(v) for k, v in state.items()}
