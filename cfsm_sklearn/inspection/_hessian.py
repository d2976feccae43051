"""The inverse Hessian of the objective times the total weight, over the weights that are free.

It is held as a root ``T``, with ``T Tᵀ = H⁻¹``. A row times ``T`` is said to be *whitened*.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy.linalg import helmert, lapack
from sklearn.utils import murmurhash3_32

from cfsm_sklearn._linear.design import Design
from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._linear.narrow.basis import find_basis
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._linear.wide import preconditioner
from cfsm_sklearn._linear.wide.conjugate_gradients import ConjugateGradients
from cfsm_sklearn._linear.wide.hessian import Hessian
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._optimum import MAX_DIRECT

#: Pivots, as shares of the diagonal: one that calls for a better basis, and one that counts as 0.
SMALL_PIVOT, ZERO_PIVOT = 1e-9, 1e-13
#: The most numbers in a root made of probes.
MAX_PROBE_ENTRIES = 50_000_000
#: The fewest probes, for each score of a group, that show what is left of its draws.
PROBES_PER_SCORE = 4
#: The most residual that a probe's solve may leave, and its share of the root of the mean of
#: ``1 - leverage``. More would make leverages near 1 too low.
PROBE_FORCING, FORCING_SHARE = 0.005, 0.03


def inverse_hessian(objective: LinearObjective, w: Array, n_probes: int) -> InverseHessian:
    if np.count_nonzero(free := free_weights(objective, w)) <= MAX_DIRECT:
        return Factored(objective, w, free)
    if not objective.penalty.is_coercive:
        raise ValueError(
            f"With alpha=0, at most {MAX_DIRECT:,} weights can be inspected, and this model has "
            f"{np.count_nonzero(free):,} in use. Set alpha above 0."
        )
    return Probed(objective, w, free, n_probes)


def free_weights(objective: LinearObjective, w: Array) -> Array:
    """Those that rest neither at a bound, nor at 0 under an L1 penalty."""
    penalty = objective.penalty
    free = (penalty.box[0] < w) & (w < penalty.box[1]) & ((w != 0) | (penalty.lasso == 0))
    free[:, : objective.n_features] &= (objective.usage > 0) | (penalty.l2 > 0)
    return free


class InverseHessian(ABC):
    #: Of shape (columns, outputs, rank).
    root: Array
    #: None if the root is exact.
    n_probes: int | None = None
    #: With a leverage nearer to 1 than this, rounding has too large a part in a row's step.
    margin = 1e-8

    def __init__(self, objective: LinearObjective, free: Array) -> None:
        #: The columns of the weights in which any is free.
        self.columns = np.flatnonzero(free.any(axis=0))
        self._shape, self._count = free.shape, len(self.columns) - objective.intercept
        self._column = np.full(objective.n_features, -1, np.int32)
        self._column[self.columns[: self._count]] = np.arange(self._count)

    def restrict(self, design: Design) -> Design:
        """In ``columns``."""
        is_whole = self._count == len(self._column)
        return design if is_whole else design.in_columns(self._column, self._count)

    def whiten(self, restricted: Design) -> Array:
        """Of shape (rows, outputs, rank)."""
        flat = restricted.transformed(
            self.root.reshape(len(self.root), math.prod(self.root.shape[1:]))
        )
        return flat.dense().reshape(restricted.size, *self.root.shape[1:])

    @abstractmethod
    def solve(self, gradient: Array) -> Array: ...


class Factored(InverseHessian):
    """By Cholesky's method with pivoting. It drops directions in which the objective is flat."""

    def __init__(self, objective: LinearObjective, w: Array, free: Array) -> None:
        super().__init__(objective, free)
        free, loss = free[:, self.columns], objective.loss
        self.ridge = objective.penalty.ridge[self.columns] * objective.total_weight
        self.root = self._root(objective, w, free, None, SMALL_PIVOT)
        n_shifts = np.count_nonzero(free.all(axis=0) & (self.ridge == 0)) * loss.is_shift_invariant
        #: Whether ``T Tᵀ`` can be formed without losing digits.
        self.is_well_conditioned = self.root.shape[2] >= np.count_nonzero(free) - n_shifts
        if not self.is_well_conditioned:
            basis = find_basis(objective.on_columns(self.columns[: self._count]))
            if basis is not None and not basis.only_centres:
                free = np.ones((len(w), basis.matrix.shape[1]), bool)
            self.root = self._root(objective, w, free, basis and basis.matrix, ZERO_PIVOT)

    def whiten_gradient(self, gradient: Array) -> Array:
        return np.tensordot(gradient[:, self.columns].T, self.root)

    def solve(self, gradient: Array) -> Array:
        solution = np.zeros(self._shape)
        solution[:, self.columns] = (self.root @ self.whiten_gradient(gradient)).T
        return solution

    def whiten_penalty(self) -> Array:
        """The L2 term's part of the whitened Hessian, which is the identity."""
        scaled = self.root * np.sqrt(self.ridge)[:, None, None]
        return np.tensordot(scaled, scaled, ([0, 1], [0, 1]))

    def _root(
        self, objective: LinearObjective, w: Array, free: Array, basis: Array | None, pivot: float
    ) -> Array:
        loss, count = objective.loss, len(w)
        if not free.any():
            return np.zeros((len(self.columns), count, 0))

        def block(terms: Terms) -> Found:
            design = self.restrict(terms.design)
            design = design if basis is None else design.transformed(basis)
            return Found([loss.hessian_sum(design, terms.derivatives(loss, w)[1], terms.weight)])

        ridge = np.diag(self.ridge) if basis is None else (basis.T * self.ridge) @ basis
        matrix = objective.sweep(block).sums[0] + np.kron(np.eye(count), ridge)
        places = np.flatnonzero(free.ravel() & (matrix.diagonal() > 0))
        scale = np.sqrt(matrix.diagonal()[places])
        scaled = matrix[np.ix_(places, places)] / scale / scale[:, None]
        upper, order, rank, _ = lapack.dpstrf(scaled, tol=pivot)
        if rank:
            self.margin = float(np.clip(1e-14 / upper[rank - 1, rank - 1] ** 2, 1e-8, 1e-4))
        kept, root = order[:rank] - 1, np.zeros((len(matrix), rank))
        root[places[kept]] = lapack.dtrtri(np.triu(upper[:rank, :rank]))[0] / scale[kept, None]
        root = root.reshape(count, -1, rank)
        return np.ascontiguousarray((root if basis is None else basis @ root).transpose(1, 0, 2))


class Probed(InverseHessian):
    """Each probe solves for a gradient whose covariance is ``H``, and so has that of ``H⁻¹``."""

    n_probes: int

    def __init__(self, objective: LinearObjective, w: Array, free: Array, n_probes: int) -> None:
        super().__init__(objective, free)
        self._hessian = Hessian(objective, w)
        self._free = None if objective.penalty.is_smooth else free
        if preconditioner.can_correlate(objective):
            self._preconditioner = preconditioner.measure_correlations(objective, w)
        else:
            moments = preconditioner.moments(objective, w)
            self._preconditioner = preconditioner.diagonal(objective, moments)
        self.n_probes = max(min(n_probes, MAX_PROBE_ENTRIES // (len(w) * len(self.columns))), 16)
        root = np.empty((len(self.columns), len(w), self.n_probes))
        forcing = min(PROBE_FORCING, FORCING_SHARE * math.sqrt(self._measure_unfitted_share()))
        for number in range(self.n_probes):
            root[..., number] = self.solve(self._noise(number), forcing)[:, self.columns].T
        self.root = np.divide(root, math.sqrt(self.n_probes), out=root)

    def solve(self, gradient: Array, forcing: float = 1e-4) -> Array:
        solver = ConjugateGradients(self._hessian, self._preconditioner, None, forcing, 0.0, 5000)
        return solver.solve(gradient / self._hessian.objective.total_weight, self._free)

    def rescaled(self, rows: Array, terms: Terms) -> Array:
        """Whitened rows, of shape (groups, scores, probes), whose leverages are below 1.

        The step divides by ``1 - h``, which the noise in a leverage ``h`` near 1 swamps. But a
        row's own draws, less what the probes fit of them, have the covariance ``1 - h``. That gives
        it with a small relative error.
        """
        count, size, _ = rows.shape
        if size * PROBES_PER_SCORE > self.n_probes:
            return rows
        objective, w = self._hessian
        each = weigh_roots(objective.loss, terms, w).transpose(2, 0, 1)
        each = each.reshape(count, -1, len(w), len(w))
        roots = np.einsum("girk,ij->girjk", each, np.eye(each.shape[1])).reshape(count, size, size)
        draws = _signs(terms.serial, len(w), range(self.n_probes))
        fitted = roots @ rows
        left = draws.reshape(rows.shape) / math.sqrt(self.n_probes) - fitted
        cross = fitted @ rows.mT
        # Q + QRᵀ(I - RQRᵀ)⁻¹RQ is the Q of the Hessian that lacks the group. Then it is put back.
        unbiased = 1 - (size + 1) / self.n_probes
        without = rows @ rows.mT + unbiased * cross.mT @ np.linalg.solve(left @ left.mT, cross)
        leverage = np.square(fitted).reshape(count, -1, len(w) * self.n_probes).sum(axis=2)
        leverage /= max(len(w) - 1, 1)
        values, vectors = _denoise(without, self.n_probes / ((1 + leverage) ** 2 + leverage**2))
        wide = vectors * np.sqrt(np.maximum(values, 0))[:, None]
        stiff = roots @ wide
        lower = np.linalg.cholesky(np.eye(wide.shape[2]) + stiff.mT @ stiff)
        return np.linalg.solve(lower, wide.mT).mT

    def _measure_unfitted_share(self) -> float:
        """The mean of ``1 - leverage``, from one accurate probe."""
        (objective, w), solution = self._hessian, self.solve(self._noise(0), 1e-6)

        def block(terms: Terms) -> Found:
            roots = weigh_roots(objective.loss, terms, w)
            fitted = np.einsum("rki,ki->ir", roots, terms.design.matvec(solution))
            return Found([np.square(_signs(terms.serial, len(w), [0])[..., 0] - fitted).sum()])

        return float(objective.sweep(block).sums[0] / objective.size / len(w))

    def _noise(self, probe: int) -> Array:
        objective, w = self._hessian
        loss = objective.loss

        def block(terms: Terms) -> Found:
            roots = terms.kept(w, "roots", lambda: weigh_roots(loss, terms, w))
            draws = _signs(terms.serial, len(w), [probe])[..., 0]
            return Found([terms.design.rmatvec(np.einsum("rki,ir->ki", roots, draws))])

        spread = np.sqrt(objective.penalty.ridge * objective.total_weight)
        own = np.random.default_rng(probe).normal(size=w.shape) * spread
        return objective.sweep(block).sums[0] + own


def weigh_roots(loss: Loss, terms: Terms, w: Array) -> Array:
    """Of each row's Hessian in its scores, of shape (roots, outputs, rows)."""
    return loss.hessian_roots(terms.derivatives(loss, w)[1]) * np.sqrt(terms.weight)


def _denoise(covariances: Array, sample_sizes: Array) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors of each group's covariance, with less of the probes' noise.

    Two rows of a group often have little to do with each other, so their correlation is mostly
    noise. It is split into what all the classes share and the rest, and each part is shrunk by the
    share of its square that noise accounts for (James and Stein's rule).
    """
    count, n_rows = sample_sizes.shape
    outputs, own = covariances.shape[1] // n_rows, np.arange(n_rows)
    blocks = covariances.reshape(count, n_rows, outputs, n_rows, outputs).swapaxes(2, 3)
    diagonal = blocks[:, own, own].reshape(-1, outputs, outputs)
    if outputs > 1:
        values, vectors = _shrunk(diagonal, sample_sizes.ravel())
    else:
        values, vectors = diagonal[:, 0], np.ones_like(diagonal)
    if n_rows == 1:
        return values, vectors
    axes = helmert(outputs).T if outputs > 1 else np.eye(1)
    rank, shape = axes.shape[1], (count, n_rows, outputs, -1)
    roots = ((vectors * np.sqrt(np.fmax(values, 0))[:, None]) @ vectors.mT @ axes).reshape(shape)
    inverses = np.linalg.pinv(roots)
    correlations = inverses[:, :, None] @ blocks @ inverses[:, None].mT
    shared = np.linalg.trace(correlations)[..., None, None] * np.eye(rank) / rank
    noise = (sample_sizes[:, :, None] * sample_sizes[:, None])[..., None, None] ** -0.5
    kept = np.zeros_like(shared)
    for part, freedom in ((shared, 1), (correlations - shared, rank**2 - 1)):
        square = np.square(part).sum(axis=(3, 4), keepdims=True)
        kept += part * (1 - (freedom * noise / np.fmax(square, freedom * noise + 1e-300)) ** 2)
    kept[:, own, own] = np.eye(rank)
    blocks = roots[:, :, None] @ kept @ roots[:, None].mT
    return np.linalg.eigh(blocks.swapaxes(2, 3).reshape(covariances.shape))


def _shrunk(covariances: Array, sample_sizes: Array) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors, for the differences between the classes' scores.

    For text the eigenvalues are nearly equal, and their spread is the probes' noise. So they are
    drawn together as far as Mauchly's test of sphericity finds no more than that. Each matrix is as
    noisy as the covariance of a sample of the given size.
    """
    contrasts = helmert(covariances.shape[1])
    values, vectors = np.linalg.eigh(contrasts @ covariances @ contrasts.T)
    mean, count = values.mean(axis=1, keepdims=True), len(contrasts)
    ratios = np.fmax(values / mean, 1e-12)
    noise = (count * (count + 1) / 2 - 1) / sample_sizes[:, None]
    share = noise / np.maximum(-np.log(ratios).sum(axis=1, keepdims=True), noise)
    return mean * ratios ** (1 - share**2), contrasts.T @ vectors


def _signs(serials: Array, outputs: int, probes: Sequence[int]) -> Array:
    """Of shape (rows, outputs, probes). They are hashes, so any process can draw a row's again."""
    keys, seeds = (
        serials.astype(np.int32),
        np.multiply(probes, outputs) + np.arange(outputs)[:, None],
    )
    bits = np.array([murmurhash3_32(keys, seed) & 1 for seed in seeds.ravel().tolist()], np.int8)
    return (2 * bits - 1).T.reshape(len(keys), *seeds.shape)
