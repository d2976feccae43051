"""What the solvers' operations cost, counted from their sizes.

The unit is about a nanosecond of one core. No clock is read, so one input gives one model. These
figures choose between methods: they change a call's speed, and never whether its bound is true.
"""

from __future__ import annotations

from cfsm_sklearn._linear.objective import LinearObjective

#: The Python around a pass or a Newton step, and a round trip to a cluster.
OVERHEAD, TRIP = 1e5, 3e7


def count_classes(objective: LinearObjective) -> int:
    """Count the outputs that interact, and so multiply the Hessian's rows."""
    return objective.loss.n_outputs if objective.loss.is_shift_invariant else 1


def price_pass(objective: LinearObjective) -> float:
    """Price one gradient of all the rows, with the arithmetic on the weights that follows it."""
    count = objective.loss.n_outputs
    by_entry = 1.4 + 0.3 * count if objective.rows.is_sparse else 0.5 + 0.09 * count
    work = by_entry * objective.n_entries + 12 * count * (objective.size + objective.width)
    return work + (OVERHEAD if objective.is_local else TRIP)


def price_gram(objective: LinearObjective, n_rows: float) -> float:
    """Price one weighted Gram matrix of this many rows."""
    width = objective.width
    by_row = width * (1.5 + 0.023 * width)
    if objective.rows.is_sparse:
        entries = objective.n_entries / objective.size + 1
        by_row = min(entries * (3 + 0.6 * entries), by_row + 15 * entries)
    return n_rows * by_row + 3 * width**2


def price_hessian(objective: LinearObjective, n_rows: float) -> float:
    """Price the second-order expansions of this many rows."""
    count = count_classes(objective)
    grams = max(0.7 * count * (count - 1), 1) * price_gram(objective, n_rows)
    return grams + n_rows / objective.size * price_pass(objective)


def price_factor(size: int) -> float:
    """Price the Cholesky factor of a matrix with this many rows, and the copies around it."""
    return size**2 * (4 + 0.01 * size)


def price_step(objective: LinearObjective) -> float:
    """Price a Newton step from a Hessian at hand."""
    size, n_factors = objective.width * count_classes(objective), 1.0
    if not objective.penalty.is_smooth:  # with few rows for each weight, faces are hard to find
        n_factors = 3 + 5 * min(objective.width / objective.size, 2)
    return n_factors * price_factor(size) + OVERHEAD
