"""Minimise the sum of the expansions plus the penalty, and bound what rounding has left.

Everything here is a sum over the rows, and not a mean, until the result.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from cfsm_sklearn._linear import active_set, coordinate_descent
from cfsm_sklearn._linear.losses import JITTER, ROUNDING
from cfsm_sklearn._linear.narrow import kernels
from cfsm_sklearn._linear.narrow.expansion import Expansion
from cfsm_sklearn._linear.narrow.face import minimise_on_face
from cfsm_sklearn._linear.narrow.sums import Sums
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._typing import Array

#: The diagonal is lowered by this share before it is factored. If that succeeds, the matrix scaled
#: to a unit diagonal has no eigenvalue below this, whatever rounding did to its entries.
SHIFT = 1e-12
#: A smaller pivot than this share of its diagonal entry is too near the shift to solve with.
MIN_PIVOT = 1e-10
#: Sums are made afresh once a diagonal entry is this much smaller than the terms that made it.
MAX_CANCELLATION = 1e3
#: Sweeps of coordinate descent by itself, and between exact steps.
MAX_SWEEPS, FACE_SWEEPS = 100, 4
#: How far the intercepts may be from the model's minimum, so that its deviations stay in range.
MAX_MOVE = 0.01


class Step(NamedTuple):
    w: Array
    #: From the centre, in the coordinates of the sums, and its ``eᵀHe``.
    step: Array
    stiffness: float
    #: How much lower the model is at ``w`` than at the centre, roughly. 0 if rounding hides it.
    decrease: float
    #: An upper bound on how far the model at ``w`` is above its minimum.
    error: float
    #: Whether the Hessian was conditioned well enough to solve with.
    is_regular: bool

    def total_gap(self, losses_gap: float) -> float:
        """The duality gap needs the model's exact minimum. This allows for the distance to it."""
        return (math.sqrt(losses_gap) + 4 * math.sqrt(self.error)) ** 2


class Factor:
    """A Cholesky factor. If the matrix is not regular, it is that of a damped one."""

    def __init__(self, matrix: Array, diagonal: Array) -> None:
        """The diagonal of ``matrix`` is ignored."""
        damping, shifted = -SHIFT, np.empty(matrix.shape)
        while True:
            kernels.with_diagonal(matrix, diagonal, 1 + damping, shifted)
            self._lower, failed = lapack.dpotrf(shifted.T, 1, 0, 1)
            if not failed and damping < 0:
                failed = kernels.least_pivot(shifted, diagonal) < MIN_PIVOT
            if not failed or damping > 1:
                break
            damping = max(100 * damping, SHIFT)
        self.is_regular, self._diagonal = damping < 0, diagonal

    def solve(self, lines: Array) -> Array:
        return lapack.dpotrs(self._lower, lines.T, 1)[0].T

    def inverse_norm(self, is_sharp: bool) -> float:
        """An upper bound on that of the matrix scaled to a unit diagonal."""
        if not self.is_regular:
            return math.inf
        if not is_sharp:
            return 1 / SHIFT
        inverse = lapack.dtrtri(np.triu(self._lower.T) / np.sqrt(self._diagonal))[0]
        return min(float(np.vdot(inverse, inverse)), 1 / SHIFT)


class System:
    """The model's Hessian with the L2 term, and its gradient at the centre."""

    is_direct = True

    def __init__(self, objective: LinearObjective, expansion: Expansion, sums: Sums) -> None:
        penalty, basis, total = objective.penalty, expansion.basis, objective.total_weight
        count = objective.loss.n_outputs if objective.loss.is_shift_invariant else 1
        ridge = penalty.ridge * total
        if not penalty.l2 and not objective.usage.all():
            # No row has such a feature, so any curvature takes it to 0 and changes nothing else.
            ridge[: objective.n_features] = total * (objective.usage == 0)
        matrix, pull = sums.hessian, ridge * expansion.centre
        if basis is not None:
            dense = (basis.matrix.T * ridge) @ basis.matrix
            matrix, pull = matrix + np.kron(np.eye(count), dense), pull @ basis.matrix
            ridge = np.zeros(len(dense))
        if count > 1:
            ridge = np.tile(ridge, count)
            matrix = _with_gauge(matrix, ridge, count, objective)
        self.matrix, self.gradient, self._objective = matrix, sums.gradient + pull, objective
        self.diagonal, gross = np.empty(len(matrix)), sums.gross_gradient.reshape(-1, len(matrix))
        length, ratio = kernels.assemble(matrix, ridge, gross, sums.gross_diagonal, self.diagonal)
        #: The most that rounding has added to the gradient, in the scaling to a unit diagonal.
        self.noise = ROUNDING * length
        self.is_sound = ratio <= MAX_CANCELLATION and math.isfinite(length)

    def product(self, direction: Array) -> Array:
        line = direction.ravel()
        product = line.dot(self.matrix) + (self.diagonal - self.matrix.diagonal()) * line
        return product.reshape(direction.shape)

    def solve(self, gradient: Array, free: Array) -> Array:
        places, solution = np.flatnonzero(free), np.zeros(gradient.shape)
        if len(places):
            factor = Factor(self.matrix.take(places, 0).take(places, 1), self.diagonal[places])
            solution.put(places, factor.solve(gradient.take(places)))
        return solution

    def descend(self, w: Array, gradient: Array) -> Array:
        w = w.copy()
        coordinate_descent.on_matrix(*self._problem(w, gradient), MAX_SWEEPS)
        return w

    def minimise(self, w: Array, gradient: Array) -> tuple[Array, Array]:
        """Return lower weights than ``w``, where it has this gradient, and the gradient's change.

        By turns, sweeps find a face and an exact step its minimum.
        """
        new = w.copy()
        problem = self._problem(new, gradient)
        for number in range(MAX_SWEEPS):
            if not coordinate_descent.on_matrix(*problem, FACE_SWEEPS) and number:
                break
            minimise_on_face(*problem)
        change, lasso = self.product(new - w), problem[4].reshape(w.shape)
        rise = np.vdot(new - w, gradient + change / 2) + np.vdot(np.abs(new) - np.abs(w), lasso)
        # Rounding can spoil it, along a flat direction.
        return (new, change) if rise <= 0 else (w, np.zeros(w.shape))

    def _problem(
        self, w: Array, gradient: Array
    ) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
        """As the kernels take it, with a view of ``w`` and a copy of ``gradient``."""
        penalty = self._objective.penalty
        by_column = penalty.lasso * self._objective.total_weight, *penalty.box
        lasso, lower, upper = (np.tile(part, len(w)) if len(w) > 1 else part for part in by_column)
        return self.matrix, self.diagonal, w.ravel(), gradient.flatten(), lasso, lower, upper


def newton_step(objective: LinearObjective, expansion: Expansion, goal: float) -> Step | None:
    """None if the sums have overflowed, or have cancelled too far to be trusted."""
    sums, total = expansion.sums.weighted(objective.class_weight), objective.total_weight
    system, basis, centre = System(objective, expansion, sums), expansion.basis, expansion.centre
    if not system.is_sound:
        return None
    negligible, size = goal * total / 1600, len(system.matrix)
    gradient, is_smooth = system.gradient.reshape(-1, size), objective.penalty.is_smooth
    if is_smooth:
        factor = Factor(system.matrix, system.diagonal)
        step = factor.solve(-gradient).reshape(len(centre), -1)
        w = centre + (step if basis is None else step @ basis.matrix.T)
    else:
        w, step, error = _step_constrained(objective, expansion, system, sums, negligible)
    squares = sums.gross_diagonal if basis is None else np.ravel(sums.gross_squares)
    length, slope, stiffness, scores = kernels.measure(
        step.reshape(-1, size),
        gradient,
        sums.hessian[:0] if objective.loss.is_quadratic else sums.hessian,
        system.diagonal,
        w.reshape(-1, len(squares)),
        squares,
    )
    if is_smooth:
        # The residual of the solve is the shift times the step, and as much again for rounding.
        error = _bound(factor, system.noise + 2 * SHIFT * length, negligible)
        is_regular, decrease = factor.is_regular, -slope / 2
    else:
        is_regular, decrease = error <= negligible, float(np.vdot(step, system.product(step))) / 2
    # Rounding in the scores acts as an offset of each row's, which costs its own second order.
    offset = ROUNDING * scores
    error = (math.sqrt(error) + offset) ** 2
    decrease = 0.0 if decrease < offset * offset else decrease
    return Step(w, step, stiffness, decrease / total, error / total, is_regular)


def _bound(factor: Factor, residual: float, negligible: float) -> float:
    """Half the squared Newton decrement of a subgradient whose scaled length is ``residual``."""
    bound = residual * residual / 2 * factor.inverse_norm(is_sharp=False)
    if not factor.is_regular:
        return math.inf
    return bound if bound <= negligible else residual**2 / 2 * factor.inverse_norm(is_sharp=True)


def _step_constrained(
    objective: LinearObjective,
    expansion: Expansion,
    system: System,
    sums: Sums,
    negligible: float,
) -> tuple[Array, Array, float]:
    """The weights, the step and the error, with an L1 term or bounds. A basis only centres."""
    penalty, total, centre = objective.penalty, objective.total_weight, expansion.centre
    root = np.sqrt(system.diagonal).reshape(centre.shape)
    ceiling = objective.ceiling() if penalty.l1 else math.inf  # which may cost a pass
    summed, noise = penalty.rescale_by(total), system.noise
    places = np.arange(objective.n_features, centre.size, objective.width)[: centre.size]
    places = places if objective.intercept else places[:0]
    coupling = system.matrix[places]
    coupling[np.arange(len(places)), places] = system.diagonal[places] * (1 + JITTER)

    def by_duality(w: Array, gradient: Array) -> float:
        """With the intercepts minimised out, and the worst that rounding can do to the gradient."""
        move = np.linalg.solve(coupling[:, places], gradient.take(places))
        if not objective.loss.is_quadratic and not np.abs(move).max(initial=0) < MAX_MOVE:
            return math.inf
        gain, gradient = (
            move.dot(gradient.take(places)),
            gradient - (move @ coupling).reshape(w.shape),
        )
        slack = ROUNDING * (sums.gross_gradient + root * np.vdot(root, np.abs(w - centre)))
        gaps = summed.gaps(
            np.vstack([w, w]), np.vstack([gradient + slack, gradient - slack]), ceiling * total
        )
        return float(gain / 2 + np.maximum(gaps[: len(w)], gaps[len(w) :]).sum())

    def residual(w: Array, gradient: Array) -> float:
        return float(np.linalg.norm(summed.least_subgradient(w, gradient) / root))

    error = math.inf

    def is_enough(w: Array, gradient: Array) -> bool:
        nonlocal error
        error = by_duality(w, gradient) if penalty.is_coercive else math.inf
        floor = noise + ROUNDING * np.vdot(root, np.abs(w - centre))
        return error <= negligible or residual(w, gradient) <= floor

    w, gradient, rounds = centre, system.gradient, 20 + 2 * centre.size
    w, change = system.minimise(centre, gradient)
    gradient = gradient + change
    if w is centre or not is_enough(w, gradient):
        w, gradient = active_set.minimise(w, gradient, system, summed, is_enough, rounds)
    # A new array even if it has not moved, or a check would find its results for older sums.
    w, step = w.copy(), w - centre
    if not error <= negligible and not (is_enough(w, gradient) and error <= negligible):
        length = residual(w, gradient) + noise + SHIFT * np.linalg.norm(step * root)
        error = min(error, _bound(Factor(system.matrix, system.diagonal), length, negligible))
    if expansion.basis is not None:
        w[:, -1] = centre[:, -1] + step @ expansion.basis.matrix[-1]
    return w, step, error


def _with_gauge(matrix: Array, ridge: Array, count: int, objective: LinearObjective) -> Array:
    """Adding the same to every class's weights changes no loss. Make those directions stiff.

    An L2 penalty is least where the classes' weights add up to 0, and the steps keep them there. An
    L1 term makes its own choice, so it leaves only the intercepts to be held.
    """
    stiffness = (matrix.diagonal() + ridge).reshape(count, -1).mean(axis=0) / count
    if not objective.penalty.is_smooth:
        stiffness[: objective.n_features] = 0
    matrix, columns = matrix.copy(), np.arange(len(stiffness))
    matrix.reshape(count, len(columns), count, -1)[:, columns, :, columns] += stiffness[
        :, None, None
    ]
    return matrix
