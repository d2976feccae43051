"""A call on a few rows of a small model, in one compiled loop.

Such a call is mostly the cost of starting NumPy's operations. This does what ``Expansion.adding``,
``Expansion.removing`` and ``newton_step`` do, for one output under an L2 penalty. Wherever anything
else is needed, it gives up, and the call goes the general way.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._frozen import evolved
from cfsm_sklearn._jit import kernel
from cfsm_sklearn._linear.losses import ROUNDING
from cfsm_sklearn._linear.narrow.expansion import Expansion
from cfsm_sklearn._linear.narrow.leverage import MARGIN
from cfsm_sklearn._linear.narrow.newton import MAX_CANCELLATION, MIN_PIVOT, SHIFT, Step
from cfsm_sklearn._linear.narrow.solver import bound_without_pass
from cfsm_sklearn._linear.narrow.sums import ALL, ClassSums, Sums
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._rows import Change
from cfsm_sklearn._typing import Array

#: Beyond this many weights, or rows times weights squared, BLAS is quicker.
MAX_WIDTH, MAX_WORK = 128, 400_000
NO_MATRIX = np.empty((0, 0))


class Update(NamedTuple):
    w: Array
    gap: float
    expansion: Expansion
    n_rows: int
    #: The added rows' mean loss, at the weights from before.
    new_loss: float | None


def update(
    objective: LinearObjective, w: Array, expansion: Expansion, change: Change, goal: float
) -> Update | None:
    """Follow ``change`` and prove ``goal`` with no pass, or return None."""
    loss, penalty, width, total = objective.loss, objective.penalty, w.size, objective.total_weight
    is_plain = len(w) == 1 and penalty.is_smooth and penalty.l2 and loss.is_self_concordant
    is_plain = is_plain and objective.class_weight is None and expansion.class_weight is None
    (added, removed, _), leverage, probe = change, expansion.leverage, expansion.probe
    n_added = 0 if added is None else len(added.weight)
    n_rows = n_added if removed is None else n_added + len(removed.weight)
    is_small = width <= MAX_WIDTH and 0 < n_rows <= min(MAX_WORK / width**2, objective.size)
    if not (is_plain and is_small and expansion.basis is None and (leverage or loss.is_quadratic)):
        return None

    rows, weight, targets = np.empty((n_rows, width)), np.empty(n_rows), []
    rows[:, -1] = 1
    for batch, span in ((added, slice(n_added)), (removed, slice(n_added, None))):
        if batch is not None:
            x, weight[span] = batch.x, batch.weight
            rows[span, : objective.n_features] = x if isinstance(x, np.ndarray) else x.toarray()
            targets.append(loss.targets(batch.y))
    target = targets[0] if len(targets) == 1 else np.concatenate(targets, axis=-1)
    points = scores = expansion.centre.dot(rows.T)
    if removed is not None and len(expansion.serials):
        places, points = expansion.serials.searchsorted(removed.serial), scores.copy()
        places = places[places < len(expansion.serials)]  # the others came later
        points[:, n_added : n_added + len(places)] = expansion.points[:, places]
    residual, curvature = loss.derivatives(points, target)
    if points is not scores:
        residual = residual + curvature * (scores - points)

    old, step = expansion.sums[ALL], np.empty(w.shape)
    sums = Sums(old[0].copy(), old[1].copy(), old[2].copy(), old[3].copy(), 0.0)
    is_sound, form, move, noise, length, stiffness, size = _add_and_solve(
        rows,
        weight,
        n_added,
        residual[0],
        curvature[0],
        *sums[:4],
        NO_MATRIX if leverage is None else leverage.inverse,
        NO_MATRIX if probe is None else probe.change,
        expansion.centre[0],
        penalty.ridge * total,
        np.empty((width + 1, width)),
        step[0],
    )
    is_stale = (leverage and form > leverage.largest) or (probe and MARGIN * move > probe.deviation)
    error = ((ROUNDING * noise + 2 * SHIFT * length) / math.sqrt(2 * SHIFT) + ROUNDING * size) ** 2
    if is_stale or not is_sound:
        return None
    new = Step(expansion.centre + step, step, stiffness, 0.0, error / total, is_regular=True)
    if not (gap := bound_without_pass(objective, expansion, new)) <= goal:
        return None
    new_loss = None
    if n_added:
        losses = loss.value(w.dot(rows[:n_added].T), target[..., :n_added])
        new_loss = float(losses.dot(weight[:n_added]) / np.add.reduce(weight[:n_added]))
    expansion = evolved(expansion, sums=ClassSums({ALL: sums}))
    return Update(objective.without_unused(new.w), gap, expansion, n_rows, new_loss)


@kernel
def _add_and_solve(
    rows: Array,
    weight: Array,
    n_added: int,
    residual: Array,
    curvature: Array,
    hessian: Array,
    gradient: Array,
    gross_gradient: Array,
    gross_diagonal: Array,
    inverse: Array,
    probe: Array,
    centre: Array,
    ridge: Array,
    factor: Array,
    step: Array,
) -> tuple[bool, float, float, float, float, float, float]:
    """Add the first ``n_added`` rows to the sums, subtract the others, and set ``step``.

    Return whether all went well; the added rows' largest form under ``inverse`` and product with
    ``probe``; and the lengths that ``kernels.assemble`` and ``kernels.measure`` give.
    """
    width, failure = len(centre), (False, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    form = move = noise = length = stiffness = size = 0.0
    for row in range(len(rows)):
        if not weight[row] > 0:
            return failure
        x, sign, own_form, own_move = rows[row], 1.0 if row < n_added else -1.0, 0.0, 0.0
        for j in range(width):
            if x[j] == 0:
                continue
            gross, slope = weight[row] * curvature[row] * x[j], weight[row] * residual[row] * x[j]
            for k in range(width):
                hessian[j, k] += sign * gross * x[k]
            gradient[0, j] += sign * slope
            gross_gradient[0, j] += abs(slope)
            gross_diagonal[j] += gross * x[j]
            if row < n_added:
                product = 0.0
                for k in range(len(inverse)):
                    product += inverse[j, k] * x[k]
                own_form += product * x[j]
                own_move += probe[0, j] * x[j] if len(probe) else 0.0
        if not own_form + abs(own_move) < math.inf:
            return failure
        form, move = max(form, own_form), max(move, abs(own_move))
    diagonal = factor[width]
    for j in range(width):  # a row of the upper Cholesky factor, and of the forward solve
        diagonal[j], line = hessian[j, j] + ridge[j], factor[j, j:]
        for k in range(width - j):
            line[k] = hessian[j, j + k]
        line[0], pull = (1 - SHIFT) * diagonal[j], -gradient[0, j] - ridge[j] * centre[j]
        for i in range(j):
            above, by = factor[i, j:], factor[i, j]
            for k in range(len(line)):
                line[k] -= by * above[k]
            pull -= by * step[i]
        is_regular = diagonal[j] > 1e-250 and line[0] >= MIN_PIVOT * diagonal[j]
        if not (is_regular and gross_diagonal[j] <= MAX_CANCELLATION * diagonal[j]):
            return failure
        scale = 1 / math.sqrt(line[0])
        for k in range(len(line)):
            line[k] *= scale
        step[j] = pull * scale
    for j in range(width - 1, -1, -1):
        total = step[j]
        for k in range(j + 1, width):
            total -= factor[j, k] * step[k]
        step[j] = total / factor[j, j]
    for j in range(width):
        product = 0.0
        for k in range(width):
            product += hessian[j, k] * step[k]
        stiffness += product * step[j]
        noise += gross_gradient[0, j] ** 2 / diagonal[j]
        length += diagonal[j] * step[j] ** 2
        size += abs(centre[j] + step[j]) * math.sqrt(gross_diagonal[j])
    return True, form, move, math.sqrt(noise), math.sqrt(length), stiffness, size
