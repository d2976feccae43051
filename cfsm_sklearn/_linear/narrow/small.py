"""A call on a few rows of a small model, in one compiled loop.

Such a call is mostly the cost of starting NumPy's operations. This does what ``add_terms``,
``remove_terms`` and ``newton_step`` do, for one output under an L2 penalty. Wherever anything else
is needed, it gives up, and the call goes the general way.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._jit import kernel
from cfsm_sklearn._linear.design import Explicit
from cfsm_sklearn._linear.losses import ROUNDING
from cfsm_sklearn._linear.narrow.expansion import Expansion
from cfsm_sklearn._linear.narrow.leverage import MARGIN
from cfsm_sklearn._linear.narrow.newton import MAX_CANCELLATION, MIN_PIVOT, SHIFT, Step
from cfsm_sklearn._linear.narrow.sums import ALL, ClassSums, Sums
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._rows import Change
from cfsm_sklearn._typing import Array

#: Beyond this many weights, or entries in the changed rows, the general way is as quick.
MAX_WIDTH, MAX_ENTRIES = 150, 40_000
#: The factor's rows are padded to a multiple of this, so that its loops run in whole vectors.
PADDING = 16
NO_MATRIX = np.empty((0, 0))


class Update(NamedTuple):
    #: With the changed rows followed, and the Newton step from there.
    expansion: Expansion
    step: Step
    size: int
    #: The added rows' mean loss, at the weights from before.
    new_loss: float | None


def update(
    objective: LinearObjective, w: Array, expansion: Expansion, change: Change, goal: float
) -> Update | None:
    """Follow ``change``, and take a step whose rounding error is far below ``goal``."""
    loss, penalty, width, total = objective.loss, objective.penalty, w.size, objective.total_weight
    is_plain = len(w) == 1 and penalty.is_smooth and penalty.l2 and loss.is_self_concordant
    is_plain = is_plain and objective.class_weight is None and expansion.class_weight is None
    (added, removed, _), leverage, probe = change, expansion.leverage, expansion.probe
    n_added = 0 if added is None else len(added.weight)
    n_rows = n_added if removed is None else n_added + len(removed.weight)
    is_small = width <= MAX_WIDTH and 0 < n_rows <= min(MAX_ENTRIES / width, objective.size)
    is_stranded = len(expansion.serials) and not objective.is_local
    if not (is_plain and is_small) or is_stranded or expansion.basis is not None:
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
        points = scores.copy()
        _look_up(expansion.serials, expansion.points[0], removed.serial, points[0, n_added:])
    residual, curvature = loss.derivatives(points, target)
    if points is not scores:
        residual = residual + curvature * (scores - points)

    sums, new, step, (form, move, error, slope, stiffness) = _add_and_solve(
        rows,
        weight,
        n_added,
        not isinstance(x, np.ndarray) and 4 * x.nnz < x.shape[0] * width,
        residual,
        curvature,
        *expansion.sums[ALL][:4],
        NO_MATRIX if leverage is None else leverage.inverse,
        NO_MATRIX if probe is None else probe.change,
        expansion.centre,
        penalty.ridge,
        total,
    )
    if not error <= goal / 1600:
        return None
    if leverage is not None and form > leverage.largest:
        leverage = leverage.with_rows(Explicit(rows[:n_added]), None)
    if probe is not None and MARGIN * move > probe.deviation:
        probe = probe._replace(deviation=MARGIN * move)
    new_loss = None
    if added is not None:
        losses = loss.value(w.dot(rows[:n_added].T), target[..., :n_added])
        new_loss = float(losses.dot(added.weight) / np.add.reduce(added.weight))
    by_class = ClassSums({ALL: Sums(*sums, 0.0)})
    expansion = evolve(expansion, sums=by_class, leverage=leverage, probe=probe)
    return Update(expansion, Step(new, step, stiffness, -slope / 2, error, True), n_rows, new_loss)


@kernel
def _look_up(serials: Array, points: Array, wanted: Array, out: Array) -> None:
    """Set ``out`` to the points of the ``wanted`` rows, but for those that came after them all."""
    low, size = np.zeros(len(wanted), np.intp), len(serials)
    while size > 1:  # all the searches advance together, so that their reads overlap
        half = size // 2
        for row in range(len(wanted)):
            low[row] += half * (serials[low[row] + half] <= wanted[row])
        size -= half
    for row in range(len(wanted)):
        if serials[low[row]] == wanted[row]:
            out[row] = points[low[row]]


@kernel
def _add_and_solve(
    rows: Array,
    weight: Array,
    n_added: int,
    is_sparse: bool,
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
    total: float,
) -> tuple[tuple[Array, Array, Array, Array], Array, Array, tuple[float, ...]]:
    """Add the first ``n_added`` rows to copies of the sums, subtract the others, and solve.

    Return the sums, the weights, the step, and five numbers: the added rows' largest form under
    ``inverse`` and product with ``probe``; the step's ``error``, which is infinite after any
    trouble; its product with the mean gradient; and its ``stiffness``.
    """
    count, width = rows.shape
    sums = hessian.copy(), gradient.copy(), gross_gradient.copy(), gross_diagonal.copy()
    hessian, gradient, gross_gradient, gross_diagonal = sums
    step, forms, moves = np.zeros((1, width)), np.zeros(count), np.zeros(count)
    failure = sums, step, step, (0.0, 0.0, math.inf, 0.0, 0.0)
    for row in range(count):
        if not weight[row] > 0:
            return failure
    n_measured, n_probed = n_added if len(inverse) else 0, n_added if len(probe) else 0
    if is_sparse:
        used, values = np.empty(width + 1, np.uint64), np.empty(width + 1)
        for row in range(count):
            sign, n_used = 1.0 if row < n_added else -1.0, 0
            gross, slope = weight[row] * curvature[0, row], weight[row] * residual[0, row]
            for j in range(width):
                used[n_used], values[n_used] = j, rows[row, j]
                n_used += rows[row, j] != 0
            for entry in range(n_used):
                column, x, form = used[entry], values[entry], 0.0
                for other in range(n_used):
                    hessian[column, used[other]] += sign * gross * x * values[other]
                for other in range(n_used if row < n_measured else 0):
                    form += inverse[column, used[other]] * values[other]
                gradient[0, column] += sign * slope * x
                gross_gradient[0, column] += abs(slope * x)
                gross_diagonal[column] += gross * x * x
                forms[row] += form * x
                moves[row] += probe[0, column] * x if row < n_probed else 0.0
    else:
        signed = np.empty(rows.shape)
        for row in range(count):
            sign, move = 1.0 if row < n_added else -1.0, 0.0
            gross, slope = weight[row] * curvature[0, row], weight[row] * residual[0, row]
            for j in range(width):
                x = rows[row, j]
                signed[row, j] = sign * gross * x
                gradient[0, j] += sign * slope * x
                gross_gradient[0, j] += abs(slope * x)
                gross_diagonal[j] += gross * x * x
            for j in range(width if row < n_probed else 0):
                move += probe[0, j] * rows[row, j]
            moves[row] = move
        products = np.dot(signed.T, rows)
        for j in range(width):
            for k in range(width):
                hessian[j, k] += products[j, k]
        products = np.dot(rows[:n_measured], inverse) if n_measured else products
        for row in range(n_measured):
            form = 0.0
            for j in range(width):
                form += products[row, j] * rows[row, j]
            forms[row] = form
    largest_form = largest_move = 0.0
    for row in range(n_added):
        if not forms[row] + abs(moves[row]) < math.inf:
            return failure
        largest_form = max(largest_form, forms[row])
        largest_move = max(largest_move, abs(moves[row]))

    padded = np.uint64(width + -width % PADDING)
    factor, line, diagonal = np.zeros((width + 3, padded)), np.zeros(padded), np.empty(width)
    pulls = np.empty(width)
    for j in range(width):  # a row of the upper Cholesky factor, and of the forward solve
        diagonal[j] = hessian[j, j] + total * ridge[j]
        pull = pulls[j] = -gradient[0, j] - total * ridge[j] * centre[0, j]
        for k in range(width):
            line[k] = hessian[j, k]
        line[j] = (1 - SHIFT) * diagonal[j]
        for i in range(0, j, 4):  # the rows from j on are still 0
            a, b, c, d = factor[i, j], factor[i + 1, j], factor[i + 2, j], factor[i + 3, j]
            for k in range(np.uint64(j - j % PADDING), padded):
                first = a * factor[i, k] + b * factor[i + 1, k]
                line[k] -= first + c * factor[i + 2, k] + d * factor[i + 3, k]
        for i in range(j):
            pull -= factor[i, j] * step[0, i]
        is_regular = diagonal[j] > 1e-250 and line[j] >= MIN_PIVOT * diagonal[j]
        if not (is_regular and gross_diagonal[j] <= MAX_CANCELLATION * diagonal[j]):
            return failure
        scale = 1 / math.sqrt(line[j])
        for k in range(np.uint64(j), np.uint64(width)):
            factor[j, k] = line[k] * scale
        step[0, j] = pull * scale
    for j in range(width - 1, -1, -1):
        pull = step[0, j]
        for k in range(np.uint64(j + 1), np.uint64(width)):
            pull -= factor[j, k] * step[0, k]
        step[0, j] = pull / factor[j, j]

    new, noise, length, slope, stiffness, size = centre.copy(), 0.0, 0.0, 0.0, 0.0, 0.0
    for j in range(width):
        product = 0.0
        for k in range(width):
            product += hessian[j, k] * step[0, k]
        new[0, j] += step[0, j]
        stiffness += product * step[0, j]
        slope -= pulls[j] * step[0, j]
        noise += gross_gradient[0, j] ** 2 / diagonal[j]
        length += diagonal[j] * step[0, j] ** 2
        size += abs(new[0, j]) * math.sqrt(gross_diagonal[j])
    residue = ROUNDING * math.sqrt(noise) + 2 * SHIFT * math.sqrt(length)
    error = (residue / math.sqrt(2 * SHIFT) + ROUNDING * size) ** 2 / total
    return sums, new, step, (largest_form, largest_move, error, slope / total, stiffness)
