"""Capture CUDA graphs safely beside other graphs, threads and devices.

Only one thread is here at a time, since every caller is inside ``_tensors.seeded``.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Phase = Callable[[], None]
WARM_UP_STEPS = 3


class Workspace:
    """The graphs of one stream, which all use the memory that cuBLAS keeps for that stream.

    Destroying any of them frees that memory (pytorch issue 193402), so then all must go.
    """

    def __init__(self) -> None:
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()
        self.is_freed = False

    def add(self, graph: Any) -> None:
        self.graphs.add(graph)
        weakref.finalize(graph, setattr, self, "is_freed", True)


#: By device and stream. torch hands out a few dozen streams in turn, so trainers can share one.
_WORKSPACES: dict[tuple[torch.device, int], Workspace] = {}


class Recorder:
    """One trainer's stream, and what has been captured on it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._workspace = _WORKSPACES.setdefault((device, self._stream.cuda_stream), Workspace())
        self._workspace.recorders.add(self)
        #: The caller keeps its replays here, and nowhere else, so that they can be dropped.
        self.captured: dict[Any, Any] = {}
        self._kept_alive: list[Any] = []

    def acquire(self) -> None:
        """Drop the graphs that are no longer safe, and let no other die until ``release``."""
        workspace = self._workspace
        self._kept_alive = list(workspace.graphs)
        if workspace.is_freed:
            self.drop_all()
            self._kept_alive = list(workspace.graphs)

    def release(self) -> None:
        self._kept_alive = []

    def drop_all(self) -> None:
        """Drop every graph of the stream. Other trainers that used it will capture again."""
        self._stream.synchronize()
        for recorder in self._workspace.recorders:
            recorder.release()
            recorder.captured.clear()
        self._workspace.is_freed = False

    def warm_up(self, step: Callable[[], object]) -> None:
        """Do the lazy set-up before the capture, and fail on a step that would spoil one."""
        with self._on_stream():
            for _ in range(WARM_UP_STEPS - 1):
                step()
            with _RefusingReads():  # type: ignore[no-untyped-call]
                step()

    def capture(self, phases: list[Phase], optimizer: torch.optim.Optimizer) -> list[Phase]:
        """Return what replays each phase. They share memory, so they must be replayed in order."""
        # A fused optimizer runs the same kernel either way, but checks this flag.
        groups = [group for group in optimizer.param_groups if group.get("capturable") is False]
        replays: list[Phase] = []
        try:
            for group in groups:
                group["capturable"] = True
            with self._on_stream():
                pool = torch.cuda.graph_pool_handle()
                for phase in phases:
                    self._workspace.add(graph := torch.cuda.CUDAGraph())
                    with torch.cuda.graph(graph, pool, self._stream, "thread_local"):
                        phase()
                    replays.append(graph.replay)
        finally:
            for group in groups:
                group["capturable"] = False
        return replays

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """Put the thread back on its own stream afterwards, which a failed capture does not."""
        with torch.cuda.device(self._device):
            current = torch.cuda.current_stream()
            self._stream.wait_stream(current)
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                current.wait_stream(self._stream)


class _RefusingReads(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Refuses what waits for the device. Unlike torch's sync debug mode, it binds one thread."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = torch.Tag.data_dependent_output in func.tags
        if func is torch.ops.aten.index.Tensor:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif torch.Tag.dynamic_output_shape in func.tags:
            reads = True
        if not reads:
            result = func(*args, **(kwargs or {}))
            is_copy = func is torch.ops.aten._to_copy.default and isinstance(result, Tensor)
            if not is_copy or result.device == args[0].device:
                return result
        raise RuntimeError(f"a value is read back from the device, or sent to it, in {func}.")
