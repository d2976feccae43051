"""Solve with the Hessian through its products."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cfsm_sklearn._linear.wide.hessian import Hessian
from cfsm_sklearn._linear.wide.outliers import Corrected
from cfsm_sklearn._linear.wide.preconditioner import Preconditioner
from cfsm_sklearn._typing import Array

#: On a face of the L1 penalty the Hessian may be singular, and the face soon changes. So this
#: share of the diagonal is added, and a rough solve takes at most so many products.
DAMPING, FACE_PRODUCTS = 1e-7, 40


@dataclass
class ConjugateGradients:
    """The Hessian as an ``active_set.Quadratic``."""

    hessian: Hessian
    preconditioner: Preconditioner
    #: Of the Hessian of the outliers, which the preconditioner leaves out.
    roots: Array | None
    #: A solve ends once its residual has shrunk by this factor, or is as short as ``enough``.
    forcing: float
    enough: float
    max_products: int
    n_products: int = 0
    is_direct = False

    def product(self, direction: Array) -> Array:
        self.n_products += 1
        return self.hessian.product(direction)

    def solve(self, gradient: Array, free: Array | None = None) -> Array:
        options = self.hessian.objective.loss.is_shift_invariant and free is None, free
        base = self.preconditioner
        corrected = None if self.roots is None else Corrected(base, self.roots, *options)
        residual = gradient.copy() if free is None else gradient * free
        limit = self.max_products
        if free is not None and self.forcing >= 0.1:
            limit = min(limit, self.n_products + FACE_PRODUCTS)
        solution, direction, last, first = np.zeros_like(gradient), None, 0.0, None
        while True:
            step = corrected(residual) if corrected else base.solve(residual, *options)
            size = float(np.vdot(residual, step))
            first = size if first is None else first
            if not size > self.forcing**2 * first or self._is_short(residual, size, first):
                return solution
            direction = step if direction is None else step + size / last * direction
            product, last = self.product(direction), size
            if free is not None:
                product = product + DAMPING / base.inverse * direction
            curvature = np.vdot(direction, product)
            if not curvature > 1e-14 * size:  # flat, so the caller's search decides how far to go
                return solution if solution.any() else direction
            solution += size / curvature * direction
            residual -= size / curvature * (product if free is None else product * free)
            if self.n_products >= limit:
                return solution

    def descend(self, w: Array, gradient: Array) -> Array | None:
        return None

    def _is_short(self, residual: Array, size: float, first: float) -> bool:
        """Even a call that needs no step takes most of one, so that every change takes effect."""
        if size > 0.1 * first:
            return False
        penalty = self.hessian.objective.penalty
        centred = penalty.unscale(self.preconditioner.centre(residual))[:, : penalty.n_features]
        return bool(np.vecdot(centred, centred).sum() <= self.enough**2)
