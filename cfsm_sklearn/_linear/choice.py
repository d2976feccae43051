"""Choose between the narrow solver and the wide one by the work that each would do.

The wide solver needs no set-up. The narrow one needs the Hessian, and may then serve a call without
a pass. Like a renter who buys once the rent has added up to the price, a model changes its solver
once the other would have saved as much as the Hessian costs.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear import cost
from cfsm_sklearn._linear.narrow.expansion import STALE
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._typing import Array

#: The limits of memory: the Hessian's rows, and the numbers in those of all the classes.
MAX_HESSIAN, MAX_CLASS_SUMS = 2049, 1 << 24
#: The passes that the wide solver makes in place of one Newton step, or of the only one.
STEP_PASSES, QUADRATIC_PASSES = 6, 15
#: The rows on which a step's effect is measured.
N_MEASURED = 256


class Ledger(NamedTuple):
    #: The work that the other solver would have saved of late.
    regret: float = 0.0
    #: What the wide solver's last call took.
    n_passes: float = STEP_PASSES

    def record(
        self, objective: LinearObjective, step: Array, n_changed: int, goal: float, is_narrow: bool
    ) -> Ledger:
        """Add a call that changed so many rows, and moved the weights by ``step``."""
        n_passes = self.n_passes if is_narrow else objective.n_evals / objective.size
        saving = n_passes * cost.price_pass(objective)
        saving -= _price_narrow_call(objective, step, n_changed, goal)
        return Ledger(max(self.regret + (-saving if is_narrow else saving), 0.0), n_passes)

    def calls_for_change(self, objective: LinearObjective) -> bool:
        return self.regret > 0 and self.regret >= price_start(objective)


def fits_hessian(objective: LinearObjective) -> bool:
    count = cost.count_classes(objective)
    size, groups = objective.width * count, max(count, 2) if objective.sums_by_class else 1
    return size <= MAX_HESSIAN and groups * size**2 <= MAX_CLASS_SUMS


def price_start(objective: LinearObjective) -> float:
    """Price the narrow solver's first step. It is infinite if the Hessian does not fit."""
    if not fits_hessian(objective):
        return math.inf
    return cost.price_hessian(objective, objective.size) + cost.price_step(objective)


def starts_narrow(objective: LinearObjective) -> bool:
    """Tell whether the narrow solver is as quick, even with no Hessian at hand."""
    if not objective.penalty.is_coercive:  # the wide solver's proof needs a penalty
        return fits_hessian(objective)
    n_passes = QUADRATIC_PASSES if objective.loss.is_quadratic else STEP_PASSES
    if not (objective.penalty.is_smooth and objective.loss.is_self_concordant):
        n_passes *= 2  # it then runs Newton's method too, with many products a step
    return price_start(objective) <= n_passes * cost.price_pass(objective)


def _price_narrow_call(
    objective: LinearObjective, step: Array, n_changed: int, goal: float
) -> float:
    stale = check = 0.0
    if not objective.loss.is_quadratic and objective.n_evals >= objective.size:
        stale, check = _measure_stale_share(objective, step, goal), 0.7 * cost.price_pass(objective)
    steps = (1 + 3 * stale) * (cost.price_step(objective) + check)
    return steps + cost.price_hessian(objective, n_changed + 3 * stale * objective.size)


def _measure_stale_share(objective: LinearObjective, step: Array, goal: float) -> float:
    """Estimate the share of rows that such steps send out of their expansions' range, each."""
    if not (objective.is_local and objective.loss.is_self_concordant):
        return 0.1
    moves = objective.blocks()[-1].design.select(slice(N_MEASURED)).matvec(step)
    deviation = objective.loss.deviation(np.zeros(moves.shape), moves)
    reach = min(STALE, (10 * goal / objective.null.unit) ** 0.25)
    return float(np.square(np.fmin(deviation / reach, 1)).mean())
