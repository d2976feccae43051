"""Hold, find, sample, sweep and erase rows. Knows nothing of models."""

from cfsm_sklearn._rows.base import Rows, Storage
from cfsm_sklearn._rows.batch import Batch, Change
from cfsm_sklearn._rows.memory import MEMORY, MemoryRows

__all__ = ["MEMORY", "Batch", "Change", "MemoryRows", "Rows", "Storage"]
