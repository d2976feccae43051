"""A copy of the rows' features on an accelerator, so that a step sends only their numbers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfsm_sklearn._rows import Rows
from cfsm_sklearn._tensors import to_device
from cfsm_sklearn._typing import Array


class Resident(NamedTuple):
    serial: Array
    x: Tensor

    def take(self, serial: Array) -> Tensor | None:
        """None if one of the rows has left."""
        places = np.minimum(np.searchsorted(self.serial, serial), len(self.serial) - 1)
        if (self.serial[places] != serial).any():
            return None
        return self.x[to_device(places, self.x.device)]


def mirror(rows: Rows, device: torch.device, old: Resident | None) -> Resident | None:
    """The rows held, sending only those that ``old`` lacks. None where they don't suit or fit."""
    if device.type in ("cpu", "mps") or rows.size > rows.max_take:
        return None
    first = rows.take(np.zeros(1, np.intp)).x
    if not isinstance(first, np.ndarray) or first.dtype == object:
        return None
    # Three copies are alive while they are joined, and training needs room as well.
    if device.type == "cuda" and 6 * first.nbytes * rows.size > torch.cuda.mem_get_info(device)[0]:
        return None
    serial, parts = rows.values("serial"), []
    if old is not None and (old.x.device, old.x.dtype) == (device, torch.tensor(first).dtype):
        kept = np.flatnonzero(np.isin(old.serial, serial))
        parts.append(old.x[to_device(kept, device)])
    for start in range(len(parts[0]) if parts else 0, rows.size, 4096):
        parts.append(to_device(rows.take(np.arange(start, min(start + 4096, rows.size))).x, device))
    return Resident(serial, torch.cat(parts))
