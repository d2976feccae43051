"""The sum of the rows' second-order expansions, which is a quadratic in the weights."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn import _records
from cfsm_sklearn._linear.columns import take_columns
from cfsm_sklearn._linear.losses import Loss
from cfsm_sklearn._linear.narrow.basis import Basis
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._typing import Array

#: The key of sums over the rows of every class.
ALL = -1


class Expanded(NamedTuple):
    """Rows that are expanded at ``points``, and score ``offsets`` more at the centre."""

    terms: Terms
    points: Array
    offsets: Array | None = None

    def by_class(self, class_weight: Array) -> Iterator[tuple[int, Expanded]]:
        """Each class's rows, with its weight taken out of theirs."""
        terms, points, offsets = self
        for code in np.unique(terms.y).tolist():
            own = np.flatnonzero(terms.y == code)
            part = terms.select(own)
            part = part.with_weight(part.weight / class_weight[code])
            yield code, Expanded(part, points[:, own], None if offsets is None else offsets[:, own])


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
    def empty(cls, loss: Loss, width: int, basis: Basis | None) -> Sums:
        shape = loss.n_outputs, width if basis is None else basis.matrix.shape[1]
        size = shape[1] * (shape[0] if loss.is_shift_invariant else 1)
        return cls(np.zeros((size, size)), np.zeros(shape), np.zeros(shape), np.zeros(size), 0.0)

    def plus(self, loss: Loss, rows: Expanded, basis: Basis | None, sign: float) -> Sums:
        (terms, points, offsets), squares = rows, self.gross_squares
        design, weight = terms.design, terms.weight
        residual, curvature = loss.derivatives(points, terms.target)
        if offsets is not None:
            residual = residual + loss.hessian_product(curvature, offsets)
        if basis is not None:
            squares = squares + design.rmatvec((loss.diagonal(curvature) * weight).sum(0)[None], 2)
            design = design.transformed(basis.matrix)
        sums = self[0].copy(), self[1].copy(), self[2].copy(), self[3].copy()
        if loss.is_shift_invariant:
            hessian = loss.hessian_sum(design, curvature, weight)
            design.add_gradient(hessian, residual * weight, sign, *sums)
        else:
            design.add_moments(weight, curvature, residual, sign, *sums)
        return Sums(*sums, squares)

    def __add__(self, other: Sums) -> Sums:  # type: ignore[override]
        return Sums(*map(operator.add, self, other))

    def rescale_by(self, factor: float) -> Sums:
        return Sums(*(factor * part for part in self))  # type: ignore[arg-type]

    def take(self, source: Array, n_features: int) -> Sums:
        """Change the columns, where there is no basis."""
        width = self.gradient.shape[1]
        count, move = len(self.hessian) // width, partial(take_columns, n_features=n_features)
        blocks = move(
            move(self.hessian.reshape(count, width, count, width), source, axis=1), source
        )
        diagonal = move(self.gross_diagonal.reshape(count, width), source).ravel()
        return self._replace(
            hessian=blocks.reshape(len(diagonal), -1),
            gradient=move(self.gradient, source),
            gross_gradient=move(self.gross_gradient, source),
            gross_diagonal=diagonal,
        )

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


class ClassSums(dict[int, Sums]):
    """``Sums`` without class weights, which may change at every call, and so one for each class.

    Unless the objective ``sums_by_class``, all rows are under ``ALL``, with their class weights.
    """

    def plus(
        self, objective: LinearObjective, rows: Expanded, basis: Basis | None, sign: float = 1.0
    ) -> ClassSums:
        """With these rows added, or subtracted if ``sign`` is -1."""
        loss, class_weight, total = objective.loss, objective.class_weight, ClassSums(self)
        parts: Iterable[tuple[int, Expanded]] = [(ALL, rows)]
        if class_weight is not None and objective.sums_by_class:
            parts = rows.by_class(class_weight)
        for code, part in parts:
            sums = self.get(code) or Sums.empty(loss, objective.width, basis)
            total[code] = sums.plus(loss, part, basis, sign)
        return total

    def to_plain(self) -> list[Any]:
        return [[code, _records.to_plain(sums)] for code, sums in self.items()]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> ClassSums:
        return cls({code: _records.from_plain(Sums, sums) for code, sums in plain})

    def __add__(self, other: ClassSums) -> ClassSums:
        total = ClassSums(self)
        for code, sums in other.items():
            total[code] = self[code] + sums if code in self else sums
        return total

    def moved(self, step: Array) -> ClassSums:
        return ClassSums({code: sums.moved(step) for code, sums in self.items()})

    def weighted(self, class_weight: Array | None) -> Sums:
        if class_weight is None or ALL in self:
            return self[ALL]
        first, *rest = (self[code].rescale_by(class_weight[code]) for code in sorted(self))
        return sum(rest, first)
