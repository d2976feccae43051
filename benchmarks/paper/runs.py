"""Runs that can stop after any stage and go on later, and that are never mixed up."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import joblib

import cfsm_sklearn

#: A run is saved at least this often.
SAVE_SECONDS = 60


class Work(NamedTuple):
    """Counts of what a stage does, or the seconds that one of each takes."""

    calls: float = 0
    steps: float = 0
    #: Batches in passes over all the rows, which are not replayed as CUDA graphs.
    pass_batches: float = 0


@dataclass(frozen=True, kw_only=True)
class Run:
    """One experiment. Its files are named by its fields, its data and the code."""

    seed: int
    data: Path | None = field(compare=False)
    out: Path = field(compare=False)

    @property
    def n_stages(self) -> int:
        raise NotImplementedError

    def hash_data(self) -> str:
        raise NotImplementedError

    def list_needs(self) -> list[Run]:
        """Return the runs whose results this one reads."""
        return []

    def begin(self) -> Any:
        raise NotImplementedError

    def advance(self, state: Any, stage: int) -> Any:
        raise NotImplementedError

    def finish(self, state: Any) -> Any:
        raise NotImplementedError

    def count_work(self) -> list[Work]:
        """Return the work of each stage."""
        raise NotImplementedError

    def time_work(self) -> Work:
        raise NotImplementedError

    def pack(self, state: Any) -> Any:
        return state

    def unpack(self, packed: Any) -> Any:
        return packed

    @property
    def path(self) -> Path:
        settings = {k: v for k, v in asdict(self).items() if k not in ("data", "out")}
        name = joblib.hash([repr(settings), self.hash_data(), hash_code()], "sha1")
        return self.out / f"{type(self).__name__.lower()}-{name}.done"

    def read_result(self) -> Any:
        """Return None if the run is not finished."""
        if not self.path.exists():
            return None
        return pickle.loads(self.path.read_bytes())

    def estimate_seconds(self) -> float:
        """Estimate what is left of the run, from a few timed steps."""
        if self.path.exists():
            return 0
        done = 0
        if (saved := self.path.with_suffix(".stage")).exists():
            with saved.open("rb") as file:
                done = pickle.load(file)
        seconds = self.time_work()
        return sum(
            a * b for work in self.count_work()[done:] for a, b in zip(work, seconds, strict=True)
        )

    def execute(self, deadline: float) -> None:
        """Go on until the run ends, or until a stage ends after ``deadline`` on the wall clock."""
        path, saved = self.path, self.path.with_suffix(".stage")
        is_ready = all(need.path.exists() for need in self.list_needs())
        if path.exists() or not is_ready or time.time() > deadline:
            return
        if saved.exists():
            with saved.open("rb") as file:
                done, state = pickle.load(file), self.unpack(pickle.load(file))
        else:
            done, state = 0, self.begin()
        last_save = time.time()
        for stage in range(done, self.n_stages):
            state, now = self.advance(state, stage), time.time()
            if stage + 1 < self.n_stages and (now > deadline or now > last_save + SAVE_SECONDS):
                write_whole(saved, stage + 1, self.pack(state))
                last_save = now
                if now > deadline:
                    return
        write_whole(path, self.finish(state))
        saved.unlink(missing_ok=True)


def write_whole(path: Path, *values: Any) -> None:
    """Leave the old file or the new one, whenever the process is stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_suffix(".part")
    part.write_bytes(b"".join(map(pickle.dumps, values)))
    part.replace(path)


def time_call(work: Callable[[], Any]) -> float:
    work()  # the first call pays for imports and set-up
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@cache
def hash_code() -> str:
    """Hash the package and the protocols, since a change to either may change a result."""
    files = sorted(Path(cfsm_sklearn.__file__).parent.rglob("*.py"))
    files += sorted(Path(__file__).parent.glob("*.py"))
    return joblib.hash([file.read_bytes() for file in files], "sha1")
