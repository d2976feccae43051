"""The design matrix of a block of rows. The only place that tells dense from sparse.

It has a last column of ones if there is an intercept. Every product is computed in float64.
"""

from __future__ import annotations

import numpy as np

from cfsm_sklearn._linear.design.base import Design
from cfsm_sklearn._linear.design.dense import Explicit, add_counts, dense_design
from cfsm_sklearn._linear.design.sparse import Sparse, compress
from cfsm_sklearn._typing import Array, Table

__all__ = ["Design", "Explicit", "column_counts", "compress", "design_of"]


def design_of(block: Table, intercept: bool, may_copy: bool = True) -> Design:
    if isinstance(block, np.ndarray):
        return dense_design(block, intercept, may_copy)
    ends = block.indptr.astype(np.int64, copy=False)
    indices = block.indices.astype(np.int32, copy=False)
    return Sparse(block.data, indices, ends[:-1], ends[1:], block.shape[1], intercept)


def column_counts(block: Table) -> Array:
    """How many rows have each feature, in a new array."""
    if not isinstance(block, np.ndarray):
        return np.bincount(block.indices, minlength=block.shape[1])
    add_counts(block, counts := np.zeros(block.shape[1], np.intp))
    return counts
