"""The sum of the rows' second-order expansions, which is a quadratic in the weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._linear.narrow.basis import Basis
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array


class Sums(NamedTuple):
    """Weighted sums over rows, in the coordinates of a ``Basis`` if there is one."""

    hessian: Array
    #: Of the expansions, at the centre.
    gradient: Array
    #: The gradient and the Hessian's diagonal, had every term been added in its absolute value.
    #: Rounding errors are in proportion to these.
    gross_gradient: Array
    gross_diagonal: Array
    #: ``gross_diagonal`` in the features' own coordinates and for all outputs, under a basis.
    gross_squares: Array | float

    @classmethod
    def of(
        cls,
        loss: Loss,
        terms: Terms,
        basis: Basis | None,
        points: Array,
        offsets: Array | None = None,
    ) -> Sums:
        """Of rows that are expanded at ``points``, and score ``offsets`` more at the centre."""
        design, squares = terms.design, 0.0
        residual, curvature = loss.derivatives(points, terms.target)
        if offsets is not None:
            residual = residual + loss.hessian_product(curvature, offsets)
        if basis is not None:
            squares = design.rmatvec((loss.diagonal(curvature) * terms.weight).sum(0)[None], 2)[0]
            design = design.transformed(basis.matrix)
        hessian, residual = (
            loss.hessian_sum(design, curvature, terms.weight),
            residual * terms.weight,
        )
        gradient, gross = design.rmatvec(residual), design.rmatvec(np.abs(residual), 1)
        return cls(hessian, gradient, gross, hessian.diagonal().copy(), squares)

    def __add__(self, other: Sums) -> Sums:  # type: ignore[override]
        return Sums(self[0] + other[0], self[1] + other[1], *self._gross(other))

    def __sub__(self, other: Sums) -> Sums:
        return Sums(self[0] - other[0], self[1] - other[1], *self._gross(other))

    def scaled(self, factor: float) -> Sums:
        return Sums(*(factor * part for part in self))  # type: ignore[arg-type]

    def product(self, step: Array) -> Array:
        return step.reshape(-1, len(self.hessian)).dot(self.hessian).reshape(step.shape)

    def moved(self, step: Array) -> Sums:
        """About a centre that is ``step`` away."""
        root = np.sqrt(self.gross_diagonal)
        gross = np.abs(step).reshape(-1, len(root)).dot(root)[:, None] * root
        return self._replace(
            gradient=self.gradient + self.product(step),
            gross_gradient=self.gross_gradient + gross.reshape(step.shape),
        )

    def _gross(self, other: Sums) -> tuple[Array, Array, Array | float]:
        return self[2] + other[2], self[3] + other[3], self[4] + other[4]


class ClassSums(dict[int, Sums]):
    """``Sums`` without class weights, which may change at every call, and so one for each class.

    Where there are no class weights, all rows are under the key 0.
    """

    @classmethod
    def of(
        cls,
        loss: Loss,
        class_weight: Array | None,
        terms: Terms,
        basis: Basis | None,
        points: Array,
        offsets: Array | None = None,
    ) -> ClassSums:
        if class_weight is None:
            return cls({0: Sums.of(loss, terms, basis, points, offsets)})
        by_class = cls()
        for code in np.unique(terms.y).tolist():
            own = np.flatnonzero(terms.y == code)
            part = terms.select(own)
            part.weight = part.weight / class_weight[code]
            own_offsets = None if offsets is None else offsets[:, own]
            by_class[code] = Sums.of(loss, part, basis, points[:, own], own_offsets)
        return by_class

    def __add__(self, other: ClassSums) -> ClassSums:
        total = ClassSums(self)
        for code, sums in other.items():
            total[code] = self[code] + sums if code in self else sums
        return total

    def __sub__(self, other: ClassSums) -> ClassSums:
        return ClassSums(self | {code: self[code] - sums for code, sums in other.items()})

    def moved(self, step: Array) -> ClassSums:
        return ClassSums({code: sums.moved(step) for code, sums in self.items()})

    def weighted(self, class_weight: Array | None) -> Sums:
        if class_weight is None:
            return self[0]
        first, *rest = (self[code].scaled(class_weight[code]) for code in sorted(self))
        return sum(rest, first)
