"""Which class, label or target each line of the linear model's weights stands for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfsm_sklearn._data.classes import INACTIVE, coefficients_of, regroup
from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels, Targets
from cfsm_sklearn._family import INDICATOR_SQUARES, Family
from cfsm_sklearn._model import Problem
from cfsm_sklearn._typing import Array


class Carry(NamedTuple):
    """Each new line is ``sign`` times the old line ``source``, plus a constant score."""

    source: Array
    sign: Array
    constant: Array

    def map_lines(self, lines: Array) -> Array:
        mapped, others = lines.take(self.source, axis=0), np.flatnonzero(self.sign != 1)
        mapped[others] *= self.sign[others, None]
        return mapped

    def map_weights(self, w: Array, has_intercept: bool) -> Array:
        w = self.map_lines(w)
        if has_intercept:
            w[:, -1] += self.constant
        return w


class Lines(NamedTuple):
    #: The codes of the classes that have weight, in the order of their labels. For multi-label
    #: targets, the columns of the labels that vary among the rows that have weight.
    active: tuple[int, ...] = ()
    #: The columns of the labels that all those rows have.
    universal: tuple[int, ...] = ()

    @classmethod
    def of(cls, problem: Problem) -> Lines:
        if isinstance(problem.targets, LabelSets):
            return cls(*problem.targets.split_labels(problem.statistics))
        return cls(problem.active_codes())

    def count_lines(self, targets: Targets) -> int:
        """Count them. Two classes share one line, and there is one even with nothing to learn."""
        if isinstance(targets, LabelSets):
            return max(len(self.active), 1)
        if isinstance(targets, Labels):
            return len(self.active) if len(self.active) > 2 else 1
        return targets.n_outputs

    def spread(self, w: Array, width: int, targets: Targets, family: Family) -> tuple[Array, Array]:
        """Return the coefficients and the intercept of each class, label or target."""
        is_squares = family == INDICATOR_SQUARES
        if not isinstance(targets, LabelSets):
            # Two classes' scores are half the one line each, which is right only for log-odds.
            is_halved = is_squares and len(self.active) == 2 < targets.n_outputs
            return coefficients_of(2 * w if is_halved else w, width, self.active, targets)
        lines = np.zeros((targets.n_outputs, width + 1))
        lines[:, -1] = -1.0 if is_squares else INACTIVE
        lines[list(self.universal), -1] *= -1
        lines[list(self.active)] = 0
        lines[list(self.active), : w.shape[1]] = w[: len(self.active)]
        return lines[:, :-1], lines[:, -1]

    def carry_weights(
        self, w: Array, old: Lines, targets: Targets, family: Family, has_intercept: bool
    ) -> Array:
        """Return weights for these lines that predict as ``w`` did for the ``old`` ones."""
        if isinstance(targets, Labels) and family != INDICATOR_SQUARES:
            return regroup(w, old.active, self.active)
        if not self.active or not old.active:
            return np.zeros((self.count_lines(targets), w.shape[1]))
        return self.carry_from(old, targets).map_weights(w, has_intercept)

    def carry_from(self, old: Lines, targets: Targets) -> Carry:
        """Match independent outputs. Every earlier row has one and the same target in a new one."""
        known, wanted = {key: (line, 1.0) for line, key in enumerate(old.active)}, self.active
        if isinstance(targets, Labels):
            if len(old.active) <= 2:
                known = dict(zip(old.active[::-1], [(0, 1.0), (0, -1.0)], strict=False))
            if len(wanted) <= 2:
                wanted = wanted[-1:]
        source, sign = np.array([known.get(key, (0, 0.0)) for key in wanted]).T
        constant = np.where(np.isin(wanted, old.universal), 1.0, -1.0) * (sign == 0)
        return Carry(source=source.astype(np.intp), sign=sign, constant=constant)
