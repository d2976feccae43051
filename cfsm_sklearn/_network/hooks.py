"""skorch's callbacks and history, driven by our solvers instead of skorch's own loop."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from typing import Any

from skorch import callbacks as skorch_callbacks
from skorch.dataset import Dataset
from torch import Tensor

from cfsm_sklearn._network.net import Net

HISTORY_LENGTH = 1000
_REFUSED = {
    "LRScheduler": "use lr_schedule",
    "Checkpoint": "pickle the estimator between calls",
    "TrainEndCheckpoint": "pickle the estimator between calls",
    "LoadInitState": "pass a module instance that has the weights",
    "InputShapeSetter": "use a module that sizes its own input",
    "ProgressBar": "use verbose=1",
}


def check_callbacks(callbacks: list[Any]) -> None:
    for item in callbacks:
        callback = item[1] if isinstance(item, tuple | list) else item
        kind = callback if isinstance(callback, type) else type(callback)
        if not issubclass(kind, skorch_callbacks.Callback):
            raise ValueError(f"callbacks must be skorch callbacks, got {callback!r}.")
        for name, instead in _REFUSED.items():
            if issubclass(kind, getattr(skorch_callbacks, name)):
                raise ValueError(f"The callback {kind.__name__} is not supported: {instead}.")
        callback = callback() if kind is callback is skorch_callbacks.EarlyStopping else callback
        monitors_validation = str(getattr(callback, "monitor", "")).startswith("valid_")
        if monitors_validation or not getattr(callback, "on_train", True):
            fix = "monitor='train_loss'" if monitors_validation else "on_train=True"
            raise ValueError(
                f"The callback {kind.__name__} needs validation rows, and every row held is "
                f"trained on. Give it {fix}."
            )


class Hooks:
    """Without callbacks, nothing here waits for the device inside an epoch."""

    def __init__(self, net: Net, dataset: Dataset | None) -> None:
        """``dataset`` is the rows held, or None if there are no callbacks."""
        self.net, self.dataset = net, dataset
        self.stopped = False
        self._losses: list[Tensor] = []

    def train_hook(self, name: str) -> None:
        if self.dataset is not None:
            self._notify(name, X=self.dataset.X, y=self.dataset.y)

    def epochs(self, count: int) -> Iterator[None]:
        history, datasets = self.net.history, {"dataset_train": self.dataset, "dataset_valid": None}
        for _ in range(count):
            if self.stopped:
                return
            number = history[-1]["epoch"] + 1 if history else 1
            if history:
                history[-1]["batches"] = []
            del history[: 1 - HISTORY_LENGTH]
            history.new_epoch()
            history.record("epoch", number)
            self._notify("on_epoch_begin", **datasets)
            yield
            if self._losses:
                history.record("train_loss", float(sum(self._losses) / len(self._losses)))
                self._losses = []
            elif history[-1]["batches"]:
                self._notify("on_epoch_end", **datasets)

    def batch_begin(self, batch: tuple[Any, Tensor]) -> None:
        if self.dataset is not None:
            self.net.history.new_batch()
            self._notify("on_batch_begin", batch=batch, training=True)

    def grad_computed(self, batch: tuple[Any, Tensor]) -> None:
        parameters = list(self.net.get_all_learnable_params()) if self.dataset is not None else []
        self._notify("on_grad_computed", named_parameters=parameters, batch=batch)

    def batch_end(self, batch: tuple[Any, Tensor], loss: Tensor, scores: Tensor) -> None:
        if self.dataset is None:
            self._losses.append(loss)
            return
        self.net.history.record_batch("train_loss", loss.item())
        self.net.history.record_batch("train_batch_size", len(scores))
        self._notify("on_batch_end", batch=batch, training=True, loss=loss, y_pred=scores)

    def _notify(self, name: str, **arguments: Any) -> None:
        for _, callback in self.net.callbacks_ if self.dataset is not None else ():
            try:
                getattr(callback, name)(self.net, **arguments)
            except KeyboardInterrupt as interrupt:
                if not _was_raised_by_code(interrupt):
                    raise
                self.stopped = True


def _was_raised_by_code(error: BaseException) -> bool:
    """Tells a callback's way of stopping, which commits the call, from Ctrl-C, which undoes it."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return bool(
        trace and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    )
