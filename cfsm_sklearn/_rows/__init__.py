"""Hold, find, sample, sweep and erase rows. Knows nothing of models."""

from cfsm_sklearn._rows.batch import Batch, Change
from cfsm_sklearn._rows.store import Rows

__all__ = ["Batch", "Change", "Rows"]
