"""Products with the rows' features. The only place that tells dense from sparse."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse

from cfsm_sklearn._typing import Array, Table

#: Entries in a scratch array.
SCRATCH = 1 << 18


class Design:
    """The feature matrix of some rows, in blocks, with a column of ones if there is an intercept.

    Blocks keep their dtype. Every product is computed in float64.
    """

    def __init__(self, blocks: Iterable[Table], n_features: int, intercept: bool) -> None:
        self.n_features, self.intercept = n_features, intercept
        self.parts: list[tuple[Table, slice]] = []
        self.size = 0
        for block in blocks:
            if block.shape[0]:
                self.parts.append((_quickest(block), slice(self.size, self.size + block.shape[0])))
                self.size += block.shape[0]

    def scores(self, w: Array) -> Array:
        """``w @ X.T``."""
        coef = w[:, : self.n_features]
        scores = np.empty((len(w), self.size))
        by_feature = None
        for block, span in self.parts:
            if isinstance(block, np.ndarray):
                scores[:, span] = coef @ block.T
            else:
                by_feature = np.ascontiguousarray(coef.T) if by_feature is None else by_feature
                scores[:, span] = (block @ by_feature).T
        if self.intercept:
            scores += w[:, -1:]
        return scores

    def pull(self, residual: Array) -> Array:
        """``residual @ X``: the sum of the rows' gradients."""
        total = np.zeros((len(residual), self.n_features + self.intercept))
        for block, span in self.parts:
            total[:, : self.n_features] += residual[:, span] @ block
        if self.intercept:
            total[:, -1] = residual.sum(axis=1)
        return total

    def squared_norms(self) -> Array:
        norms = np.empty(self.size)
        for block, span in self.parts:
            if isinstance(block, np.ndarray):
                norms[span] = np.einsum("ij,ij->i", block, block, dtype=np.float64)
            else:
                norms[span] = _squared(block) @ np.ones(self.n_features)
        return norms

    def moments(self, weights: Array, centre: Array) -> Array:
        """``weights @ (X - centre) ** 2``."""
        total = np.zeros((len(weights), self.n_features + self.intercept))
        features = total[:, : self.n_features]
        for block, span in self.parts:
            part = weights[:, span]
            if isinstance(block, np.ndarray):
                centred = block - centre
                features += part @ np.square(centred, out=centred)
            else:
                # The stored entries, then the zeros. Expanding the square would cancel.
                stored = _like(block, np.ones(block.nnz))
                features += part @ _like(block, (block.data - centre[block.indices]) ** 2)
                features += (part.sum(axis=1)[:, None] - part @ stored) * centre**2
        if self.intercept:
            total[:, -1] = weights.sum(axis=1)
        return total

    def centred(self, centre: Array, repeats: int = 1) -> Iterator[tuple[Array, slice]]:
        """Dense scratch copies of ``X - centre``, small enough to be ``repeats`` times wider."""
        width = self.n_features + self.intercept
        step = max(SCRATCH // (width * repeats), 256)
        for block, span in self.parts:
            for start in range(0, block.shape[0], step):
                rows = block if block.shape[0] <= step else block[start : start + step]
                scratch = np.empty((rows.shape[0], width))
                scratch[:, self.n_features :] = 1
                np.subtract(_dense(rows), centre, out=scratch[:, : self.n_features])
                yield scratch, slice(span.start + start, span.start + start + len(scratch))

    def median(self) -> Array:
        """Each feature's median, or 0 for sparse rows."""
        blocks = [block for block, _ in self.parts]
        if not all(isinstance(block, np.ndarray) for block in blocks):
            return np.zeros(self.n_features)
        return np.sort(np.concatenate(blocks), axis=0)[self.size // 2].astype(np.float64)

    def select(self, keep: Array) -> Design:
        """The rows where ``keep`` is true. Blocks that lose none are shared."""
        blocks = (
            block if keep[span].all() else block[np.flatnonzero(keep[span])]
            for block, span in self.parts
        )
        return Design(blocks, self.n_features, self.intercept)

    def detached(self) -> Design:
        """The same rows in few blocks, none of which is a view of the store."""
        return Design([], self.n_features, self.intercept).joined(self)

    def joined(self, other: Design) -> Design:
        """These rows and then a copy of the others, merged with the last block if it is small."""
        blocks = [block for block, _ in self.parts]
        for block, _ in other.parts:
            if blocks and blocks[-1].size + block.size <= 2 * SCRATCH:
                pair = [blocks.pop(), block]
                if all(isinstance(one, np.ndarray) for one in pair):
                    blocks.append(np.concatenate(pair))
                else:
                    blocks.append(sparse.vstack([sparse.csr_array(one) for one in pair], "csr"))
            else:
                blocks.append(block.copy())
        return Design(blocks, self.n_features, self.intercept)


def _quickest(block: Table) -> Table:
    """On a small, narrow block, SciPy's overhead costs more than the zeros do."""
    if isinstance(block, np.ndarray):
        return block
    rows, width = block.shape
    return block.toarray() if width <= 256 and rows * width <= SCRATCH else block


def _dense(block: Table) -> Array:
    return block if isinstance(block, np.ndarray) else block.toarray()


def _like(block: Table, data: Array) -> Table:
    return sparse.csr_array((data, block.indices, block.indptr), shape=block.shape)


def _squared(block: Table) -> Table:
    return _like(block, np.square(block.data, dtype=np.float64))
