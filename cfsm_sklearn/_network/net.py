"""The skorch net that an estimator owns. Its targets are the module's output numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import PassthroughScoring
from skorch.dataset import Dataset
from torch import Tensor

from cfsm_sklearn import _tensors
from cfsm_sklearn._network.records import Records
from cfsm_sklearn._typing import Array

PREDICTION_BATCH = 128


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
        module, criterion = (_tensors.copy_module(m).cpu() for m in (self.module_, self.criterion_))
        device, batch_size = "auto" if self.device.type == "cuda" else "cpu", self.batch_size

        def rebuild() -> Net:
            where = _tensors.resolve_device(device)
            net = kind(
                module, criterion=criterion, device=where, batch_size=batch_size
            ).initialize()
            net.records_, net.ending_ = known
            return net

        return rebuild

    def to_input(self, rows: Any) -> Any:
        """A batch from the store, or of its kind, as the module takes it."""
        if self.records_ is not None and not isinstance(rows, dict) and isinstance(rows[0], bytes):
            rows = self.records_.decode(rows)
        return _tensors.to_input(rows, self.device, _tensors.float_dtype(self.module_))

    def output(self, x: Any) -> Tensor:
        """The module's own output, with one line a row."""
        output = _tensors.main_output(self.module_(**x) if isinstance(x, dict) else self.module_(x))
        n_rows = len(next(iter(x.values())) if isinstance(x, dict) else x)
        # A module that ends in squeeze() drops the axis of a single row.
        if n_rows > 1 and output.shape[:1] != (n_rows,):
            raise ValueError(f"For {n_rows} rows, the module gave shape {tuple(output.shape)}.")
        return output.reshape(n_rows, -1)

    def infer(self, x: Any) -> Tensor:
        return self.output(x)

    def forward_iter(self, X: Any, training: bool = False, device: Any = "cpu") -> Iterator[Tensor]:
        rows, was_training = (
            _tensors.as_rows(X.X if isinstance(X, Dataset) else X),
            self.module_.training,
        )
        for chunk in _tensors.chunks(rows, PREDICTION_BATCH):
            with torch.set_grad_enabled(training):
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


def ending_of(output: Tensor) -> str:
    """Whether a classifier's output is probabilities. Log-probabilities serve as logits."""
    node = output.grad_fn
    reshaping = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Slice", "Clone", "Alias")
    while node is not None and node.name().startswith(reshaping):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith("Sigmoid"):
        return "sigmoid"
    values = _tensors.to_numpy(output).reshape(len(output), -1)
    sums_to_one = np.allclose(values.sum(axis=1), 1, rtol=0, atol=1e-4)
    return "softmax" if values.shape[1] > 1 and (values >= 0).all() and sums_to_one else "logits"
