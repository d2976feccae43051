"""Products with the rows' features. The only place that tells dense from sparse."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse

from cfsm_sklearn._typing import Array, Table

#: Entries in a scratch array.
SCRATCH = 1 << 18
#: Entries in a block that is quicker to copy than to loop over.
SMALL_BLOCK = 1 << 16


class Design:
    """The feature matrix of some rows, in blocks, with a column of ones if there is an intercept.

    Blocks keep their dtype, and every product is computed in float64. If ``single``, dense blocks
    are float32, and so are ``scores`` and ``pull`` within a block, which doubles their speed.
    """

    def __init__(
        self, blocks: Iterable[Table], n_features: int, intercept: bool, single: bool = False
    ) -> None:
        self.n_features, self.intercept, self.single = n_features, intercept, single
        self.parts: list[tuple[Table, slice]] = []
        self.size = 0
        for block in blocks:
            if block.shape[0]:
                block = _quickest(block)
                if single and isinstance(block, np.ndarray):
                    block = block.astype(np.float32, copy=False)
                self.parts.append((block, slice(self.size, self.size + block.shape[0])))
                self.size += block.shape[0]
        first = self.parts[0][0] if len(self.parts) == 1 and not single else None
        #: The one dense block of a small call, which is spared the loops.
        self._only = first if isinstance(first, np.ndarray) else None

    def scores(self, w: Array) -> Array:
        """``w @ X.T``."""
        coef = w[:, : self.n_features]
        if (only := self._only) is not None:
            return coef @ only.T + w[:, -1:] if self.intercept else coef @ only.T
        scores = np.empty((len(w), self.size))
        by_feature, coef = None, coef.astype(np.float32) if self.single else coef
        for block, span in self.parts:
            if isinstance(block, np.ndarray):
                scores[:, span] = coef @ block.T
            else:
                by_feature = np.ascontiguousarray(coef.T) if by_feature is None else by_feature
                scores[:, span] = (block @ by_feature).T
        if self.intercept:
            scores += w[:, -1:]
        return scores

    def times(self, vector: Array) -> Array:
        """``X @ vector``, without the column of ones."""
        return _joined([block @ vector for block, _ in self.parts])

    def pull(self, residual: Array) -> Array:
        """``residual @ X``: the sum of the rows' gradients."""
        if (only := self._only) is not None and self.intercept:
            return np.concatenate([residual @ only, residual.sum(axis=1, keepdims=True)], axis=1)
        total = np.zeros((len(residual), self.n_features + self.intercept))
        factors = residual.astype(np.float32) if self.single else residual
        for block, span in self.parts:
            total[:, : self.n_features] += factors[:, span] @ block
        if self.intercept:
            total[:, -1] = residual.sum(axis=1)
        return total

    def squared_norms(self) -> Array:
        return _joined([_squared_norms(block) for block, _ in self.parts])

    def moments(self, weights: Array, centre: Array) -> Array:
        """``weights @ (X - centre) ** 2``."""
        if (only := self._only) is not None and self.intercept:
            squares = weights @ np.square(only - centre)
            return np.concatenate([squares, weights.sum(axis=1, keepdims=True)], axis=1)
        total = np.zeros((len(weights), self.n_features + self.intercept))
        features = total[:, : self.n_features]
        for block, span in self.parts:
            part = weights[:, span]
            if isinstance(block, np.ndarray):
                centred = block - centre
                features += part @ np.square(centred, out=centred)
            else:
                # The stored entries, then the zeros. Expanding the square would cancel.
                squares = (block.data - centre[block.indices]) ** 2
                for line, row_weight in zip(features, part, strict=True):
                    each = np.repeat(row_weight, np.diff(block.indptr))
                    stored = np.bincount(block.indices, each, self.n_features)
                    line += np.bincount(block.indices, each * squares, self.n_features)
                    line += (row_weight.sum() - stored) * centre**2
        if self.intercept:
            total[:, -1] = weights.sum(axis=1)
        return total

    def gram(self, root: Array, centre: Array) -> Array:
        """``Z.T @ Z``, where ``Z`` is ``X - centre`` with each row times its ``root``."""
        total = None
        if len(self.parts) == 1 and not isinstance(block := self.parts[0][0], np.ndarray):
            total = self._sparse_gram(block, root, centre)
        for rows, span in self.centred(centre) if total is None else ():
            rows *= root[span, None]
            part = rows.T @ rows if len(rows) > 1 else rows.T * rows
            total = part if total is None else np.add(total, part, out=total)
        assert total is not None
        return total

    def _sparse_gram(self, block: Table, root: Array, centre: Array) -> Array | None:
        """Centred afterwards, which spares passes over the zeros. None if that loses digits."""
        width, counts = self.n_features + self.intercept, np.diff(block.indptr)
        total, step = np.zeros((width, width)), max(SCRATCH // (4 * width), 256)
        data, scratch = block.data * np.repeat(root, counts), np.zeros((step, width))
        places = np.repeat(np.arange(len(root)) % step * width, counts) + block.indices
        for start in range(0, len(root), step):
            rows = scratch[: len(root) - start]
            entries = slice(block.indptr[start], block.indptr[start + len(rows)])
            scratch.ravel()[places[entries]] = data[entries]
            rows[:, self.n_features :] = root[start : start + step, None]
            total += rows.T @ rows
            scratch.ravel()[places[entries]] = 0
        if not self.intercept:
            return total
        before, shift = total.diagonal().copy(), np.append(centre, 0)
        cross = np.outer(total[-1] - total[-1, -1] * shift / 2, shift)
        total -= cross + cross.T
        return total if (total.diagonal() >= 1e-3 * before).all() else None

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
        """Each feature's mean over its middle fifth, which is no one row's value. 0 if sparse."""
        blocks = [block for block, _ in self.parts]
        if not all(isinstance(block, np.ndarray) for block in blocks):
            return np.zeros(self.n_features)
        middle = slice(2 * self.size // 5, 3 * self.size // 5 + 1)
        return np.sort(np.concatenate(blocks), axis=0)[middle].mean(axis=0, dtype=np.float64)

    def select(self, keep: Array) -> Design:
        """The rows where ``keep`` is true. Blocks that lose none are shared."""
        blocks = (
            block if keep[span].all() else block[np.flatnonzero(keep[span])]
            for block, span in self.parts
        )
        return Design(blocks, self.n_features, self.intercept, self.single)

    def joined(self, other: Design) -> Design:
        """These rows and then a copy of the others, merged into the last block if it is small."""
        blocks = [block for block, _ in self.parts]
        for block, _ in other.parts:
            if blocks and blocks[-1].size + block.size <= SMALL_BLOCK:
                pair = [blocks.pop(), block]
                if all(isinstance(one, np.ndarray) for one in pair):
                    blocks.append(np.concatenate(pair))
                else:
                    blocks.append(sparse.vstack([sparse.csr_array(one) for one in pair], "csr"))
            else:
                blocks.append(block.copy())
        return Design(blocks, self.n_features, self.intercept, self.single)


def renumbered(block: Table, column: Array, width: int) -> Table:
    """Sparse rows with each feature moved to its ``column``."""
    block = sparse.csr_array(block) if isinstance(block, np.ndarray) else block
    parts = block.data, column[block.indices], block.indptr
    return sparse.csr_array(parts, shape=(block.shape[0], width))


def _quickest(block: Table) -> Table:
    """On a small, narrow block, SciPy's overhead costs more than the zeros do."""
    if isinstance(block, np.ndarray):
        return block
    rows, width = block.shape
    return block.toarray() if width <= 256 and rows * width <= SCRATCH else block


def _dense(block: Table) -> Array:
    return block if isinstance(block, np.ndarray) else block.toarray()


def _squared_norms(block: Table) -> Array:
    if isinstance(block, np.ndarray):
        return np.vecdot(block, block, dtype=np.float64)
    # The extra 0 ends the last row. An empty row would get the next row's first square.
    squares = np.zeros(block.nnz + 1)
    np.square(block.data, out=squares[:-1], dtype=np.float64)
    return np.add.reduceat(squares, block.indptr[:-1]) * (np.diff(block.indptr) > 0)


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate([*parts, ()])
