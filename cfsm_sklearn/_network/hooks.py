"""skorch's callbacks and history, driven by our solvers instead of skorch's own loop."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from skorch import callbacks as skorch_callbacks
from skorch.dataset import Dataset
from torch import Tensor

from cfsm_sklearn._network.net import Net

HISTORY_LENGTH = 1000
_REFUSED = {
    "LRScheduler": "use lr_schedule",
    "Checkpoint": "save the estimator between calls",
    "TrainEndCheckpoint": "save the estimator between calls",
    "LoadInitState": "pass a module instance that has the weights",
    "InputShapeSetter": "use a module that sizes its own input",
    "ProgressBar": "use verbose=1",
}


def check_callbacks(callbacks: list[Any], has_validation: bool) -> None:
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
        if not has_validation and (monitors_validation or not getattr(callback, "on_train", True)):
            fix = "monitor='train_loss'" if monitors_validation else "on_train=True"
            raise ValueError(
                f"The callback {kind.__name__} needs validation rows, and every row held is "
                f"trained on. Set early_stopping=True, or give it {fix}."
            )


class Hooks:
    """For one call. Without callbacks, it only keeps the history."""

    def __init__(self, net: Net, dataset: Dataset | None, valid: Dataset | None = None) -> None:
        """``dataset`` and ``valid`` are the rows held, or None if there are no callbacks."""
        self.net, self.dataset, self._valid = net, dataset, valid
        self.active = dataset is not None
        self.stopped = False
        self._signalled = False

    @contextmanager
    def watching_signals(self) -> Iterator[None]:
        """A callback stops training by raising ``KeyboardInterrupt``, and the call is committed.

        Ctrl-C raises the same, and must undo the call. So this notes when a signal was the cause.
        """
        watches = self.active and threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in signal.Signals if watches}
        handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
        try:
            for number, handler in handlers.items():
                signal.signal(number, partial(self._handle, handler))
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def train_hook(self, name: str) -> None:
        if self.dataset is not None:
            self._notify(name, X=self.dataset.X, y=self.dataset.y)

    def epochs(self, count: int) -> Iterator[None]:
        history = self.net.history
        datasets = {"dataset_train": self.dataset, "dataset_valid": self._valid}
        self.net.max_epochs = count
        self.train_hook("on_train_begin")
        for _ in range(count):
            if self.stopped:
                return
            number = history[-1]["epoch"] + 1 if history else 1
            if history:
                history[-1] = {**history[-1], "batches": []}
            del history[: 1 - HISTORY_LENGTH]
            history.new_epoch()
            history.record("epoch", number)
            self._notify("on_epoch_begin", **datasets)
            yield
            if history[-1]["batches"]:
                self._notify("on_epoch_end", **datasets)

    def batch_begin(self, batch: tuple[Any, Tensor]) -> None:
        self.net.history.new_batch()
        self._notify("on_batch_begin", batch=batch, training=True)

    def grad_computed(self, batch: tuple[Any, Tensor]) -> None:
        parameters = list(self.net.get_all_learnable_params())
        self._notify("on_grad_computed", named_parameters=parameters, batch=batch)

    def batch_end(self, batch: tuple[Any, Tensor], loss: Tensor, scores: Tensor) -> None:
        self.net.history.record_batch("train_loss", loss.item())
        self.net.history.record_batch("train_batch_size", len(scores))
        self._notify("on_batch_end", batch=batch, training=True, loss=loss, y_pred=scores)

    def batch_validated(self, batch: tuple[Any, Tensor], loss: float, scores: Tensor) -> None:
        self.net.history.new_batch()
        self._notify("on_batch_begin", batch=batch, training=False)
        self.net.history.record_batch("valid_loss", loss)
        self.net.history.record_batch("valid_batch_size", len(scores))
        results = {"loss": scores.new_tensor(loss), "y_pred": scores}
        self._notify("on_batch_end", batch=batch, training=False, **results)

    def _handle(self, handler: Any, *arguments: Any) -> None:
        try:
            handler(*arguments)
        except KeyboardInterrupt:
            self._signalled = True
            raise

    def _notify(self, name: str, **arguments: Any) -> None:
        for _, callback in self.net.callbacks_ if self.active else ():
            optimizer, before = self.net.optimizer_, self._settings()
            try:
                getattr(callback, name)(self.net, **arguments)
            except KeyboardInterrupt:
                if self._signalled:
                    raise
                self.stopped = True
            for setting, value in self._settings().items():
                renewed = setting == "lr_schedule" and self.net.optimizer_ is not optimizer
                if value != before[setting] and not renewed:
                    raise ValueError(
                        f"The callback {type(callback).__name__} changed a setting that the "
                        f"estimator controls, so the call was undone. Use its {setting} parameter."
                    )

    def _settings(self) -> dict[str, Any]:
        """What a callback may read but not change, by the parameter that sets it."""
        net = self.net
        return {
            "lr_schedule": [net.lr, *(group["lr"] for group in net.optimizer_.param_groups)],
            "batch_size": net.batch_size,
            "module": id(net.module_),
            "criterion": id(net.criterion_),
        }
