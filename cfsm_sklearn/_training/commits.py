"""Make a call take effect: erase the rows that it removed, and put the new state in place.

The erasure comes first, and keeps a journal of what it overwrites, so that an error or an interrupt
up to the last assignment can be rolled back. After that only memory is freed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from cfsm_sklearn._feedback import warn
from cfsm_sklearn._rows import Rows

#: An object, and attributes to set on it.
Assignment: TypeAlias = tuple[object, dict[str, Any]]


def commit(
    old: Rows | None,
    new: Rows | None,
    assignments: Sequence[Assignment],
    reports: Sequence[Callable[[], None]] = (),
) -> None:
    """All or nothing. ``old`` and ``new`` are the rows held before and after.

    ``reports`` run once it has taken effect, when an error or an interrupt is no longer raised.
    """
    saved = [vars(owner).copy() for owner, _ in assignments]
    endings = [] if new is None else [new.confirm]
    if old is not None:
        endings.append(partial(old.give_way_to, new))
    endings += [*reports, saved.clear, endings.clear]  # which lets go of the old state
    is_committed = False
    try:
        if new is not None:
            new.prepare()
        for owner, attributes in assignments:
            vars(owner).update(attributes)
        is_committed, old = True, None
        # Python delivers a signal at the next turn of a loop, so none that comes now is left over.
        for ending in endings:
            ending()
    except BaseException as error:
        if not is_committed:
            for (owner, attributes), before in zip(assignments, saved, strict=True):
                _put_back(vars(owner), before, attributes)
            if old is not None:
                old.recover()
            raise
        if not isinstance(error, Exception | KeyboardInterrupt):
            raise
        # To raise would say that nothing has changed, and a retry might remove more rows.
        try:
            warn(
                f"{error!r} came after the call had taken effect, so the call returned. Its last "
                "step, which frees the removed rows' memory, will end in the next call."
            )
        except UserWarning as warning:  # under a filter that turns warnings into errors
            warnings.showwarning(warning, UserWarning, __file__, 0)


def _put_back(held: dict[str, Any], before: dict[str, Any], names: dict[str, Any]) -> None:
    for name in names.keys() - before.keys():
        held.pop(name, None)
    held.update({name: before[name] for name in names if name in before})
