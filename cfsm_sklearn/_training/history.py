"""One record for each call, as ``history_`` shows them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from cfsm_sklearn._model import Report
from cfsm_sklearn._typing import Plain

if TYPE_CHECKING:
    from cfsm_sklearn._training.plans import Call
    from cfsm_sklearn._training.state import Training

HISTORY_LENGTH = 1000
_NO_TRAINING = Report()


class Record(NamedTuple):
    """The defaults are for lines that an earlier format saved."""

    call: int
    method: str
    n_added: int
    n_removed: int
    n_missing: int
    n_samples: int
    n_grad_evals: int
    anchor_moved: bool
    gap_bound: float | None = None
    n_expired: int = 0
    n_replaced: int = 0
    n_skipped: int = 0
    seconds: float | None = None
    new_loss: float | None = None
    #: The serial of the first row that it added. Users do not see it.
    first_serial: int = 0


@dataclass(frozen=True)
class History:
    """The latest ``HISTORY_LENGTH`` records. A call copies only the last few.

    A loss can give a row away, so ``new_loss`` is left out up to a call, and up to a row.
    """

    recent: tuple[Record, ...] = ()
    older: tuple[Record, ...] = ()
    last_forgotten_call: int = 0
    last_forgotten_serial: int = -1

    @property
    def last(self) -> Record:
        return self.recent[-1]

    def __iter__(self) -> Iterator[Record]:
        call, serial = self.last_forgotten_call, self.last_forgotten_serial
        for record in (self.older + self.recent)[-HISTORY_LENGTH:]:
            is_forgotten = record.call <= call or record.first_serial <= serial
            yield record._replace(new_loss=None) if is_forgotten and record.new_loss else record

    def append(self, record: Record) -> History:
        marks = self.last_forgotten_call, self.last_forgotten_serial
        if len(self.recent) < 32:
            return History((*self.recent, record), self.older, *marks)
        return History((record,), (self.older + self.recent)[-HISTORY_LENGTH:], *marks)

    def extend(self, later: History) -> History:
        """Go on with the calls of a history that began anew."""
        count = self.last.call
        return History((*self, *(one._replace(call=one.call + count) for one in later)))

    def forget_losses(self, last_serial: int | None = None) -> History:
        """Forget those of the calls that added rows up to this one, or those of all calls."""
        if last_serial is None:
            return History(self.recent, self.older, self.last.call, -1)
        serial = max(self.last_forgotten_serial, last_serial)
        return History(self.recent, self.older, self.last_forgotten_call, serial)

    def to_dicts(self) -> list[dict[str, Any]]:
        return [dict(zip(Record._fields[:-1], record, strict=False)) for record in self]

    def to_plain(self) -> Plain:
        return history_to_plain(tuple(self))

    @classmethod
    def from_plain(cls, plain: Plain) -> History:
        if "n_expired" not in plain:  # format 1, in which only a window took rows from an addition
            lines = zip(plain["n_added"], plain["n_removed"], strict=True)
            plain = plain | {"n_expired": [removed if added else 0 for added, removed in lines]}
        records = history_from_plain(plain, Record)
        if "first_serial" in plain:
            return cls(records)
        removals = [record.call for record in records if record.n_removed]  # formats 1 and 2
        return cls(records, last_forgotten_call=max(removals, default=0))


def describe_call(
    before: Training | None, call: Call, n_samples: int, report: Report = _NO_TRAINING
) -> Record:
    number, n_held, serial = 1, 0, 0
    if before is not None:
        number, n_held = before.history.recent[-1].call + 1, before.rows.size
        serial = before.rows.next_serial
    return Record(
        call=number,
        method=call.method,
        n_added=call.n_added,
        n_removed=n_held + call.n_added - n_samples,
        n_missing=call.n_missing,
        n_samples=n_samples,
        n_grad_evals=report.n_evals,
        anchor_moved=report.anchor_moved,
        gap_bound=report.gap_bound,
        n_expired=call.n_expired,
        n_replaced=call.n_replaced,
        n_skipped=call.n_skipped,
        seconds=time.perf_counter() - call.started,
        new_loss=report.new_loss,
        first_serial=serial,
    )


def history_to_plain(records: tuple[Any, ...]) -> Plain:
    """Give one list for each field of some named tuples."""
    return dict(zip(records[0]._fields, map(list, zip(*records, strict=True)), strict=True))


def history_from_plain(plain: Plain, kind: Any) -> tuple[Any, ...]:
    """A field that is newer than the file gets its default."""
    return tuple(
        kind(**dict(zip(plain, line, strict=True))) for line in zip(*plain.values(), strict=True)
    )
