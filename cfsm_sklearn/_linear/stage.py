"""One call under ``solver="auto"``: follow the changed rows, choose a solver, and prove the gap."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._linear import choice, cost
from cfsm_sklearn._linear.choice import MAX_CLASS_SUMS, MAX_HESSIAN, Ledger
from cfsm_sklearn._linear.losses import Huber
from cfsm_sklearn._linear.narrow import solver as narrow
from cfsm_sklearn._linear.narrow.expansion import Expansion
from cfsm_sklearn._linear.narrow.newton import Step
from cfsm_sklearn._linear.narrow.small import Update
from cfsm_sklearn._linear.narrow.sums import ALL
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear.progress import Goal, Solution, Stop
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._linear.wide import solver as wide
from cfsm_sklearn._linear.wide.memory import Memory
from cfsm_sklearn._linear.wide.preconditioner import Preconditioner
from cfsm_sklearn._rows import MemoryRows
from cfsm_sklearn._rows.threads import take_threads
from cfsm_sklearn._typing import Array

MAX_EPOCHS = 5000
#: A first call solves to this gap if its rows times its weights are below the first number, since
#: that costs next to nothing. From there to the second, its goal rises to ``tol``.
EXACT, SMALL_PROBLEM, LARGE_PROBLEM = 1e-18, 20_000, 500_000
#: The wide solver may spend this many of the narrow one's first steps before it hands over.
TRIAL_STEPS = 6
#: The narrow solver's step costs no more than a pass or two with up to this many weights.
FEW_WEIGHTS = 150
#: A first call with twice this many rows, and this many a weight, starts from a fit to so many.
WARM_UP_ROWS, WARM_UP_ROWS_PER_WEIGHT = 4000, 60
#: Once the objective is below this share of the unit, the gap that is aimed for falls in proportion
#: to it, down to this share of ``tol``.
CLOSE_FIT, MIN_AIM = 0.2, 1e-5

#: Raise this when ``State`` changes. It is only a cache, so one of another layout is dropped.
LAYOUT = 6


class State(NamedTuple):
    """What the next call can go on from. Without it, that call costs a pass or two more."""

    #: The narrow solver's, with the damping of Huber's loss that it was made under.
    expansion: Expansion | None = None
    damping: float | None = None
    #: The wide solver's.
    memory: Memory | None = None
    ledger: Ledger = Ledger()


class Changed(NamedTuple):
    added: list[Terms]
    removed: list[Terms]

    @property
    def size(self) -> int:
        return sum([terms.size for terms in self.added + self.removed])


class Result(NamedTuple):
    solution: Solution
    state: State | None
    #: Whether every row's derivatives were computed afresh.
    is_rebuilt: bool


def run_stage(
    objective: LinearObjective,
    w: Array,
    state: State | None,
    changed: Changed | Update | None,
    tol: float,
    max_epochs: int | None,
    aim: float,
) -> Result:
    """``changed`` is None for the first call, which has no weights or state to go on from."""
    unit, budget = objective.null.unit, objective.size * (max_epochs or MAX_EPOCHS)
    goal = Goal(aim * tol * unit, budget)
    if not objective.null.is_attained and objective.intercept:
        w = objective.baseline()
        return Result(Solution(w, objective.value(w), Stop.NO_MINIMUM), None, True)
    if changed is None and objective.penalty.l2 and goal.gap > EXACT * unit:
        sizes, gaps = np.log([SMALL_PROBLEM, LARGE_PROBLEM]), np.log([EXACT * unit, goal.gap])
        if (size := math.log(objective.size * w.size)) < sizes[1]:
            goal = Goal(math.exp(np.interp(size, sizes, gaps)), budget)
    if isinstance(changed, Update):
        result = _finish(objective, w, changed.expansion, changed.size, goal, changed.step)
    elif state is not None and state.expansion is not None:
        result = _continue(objective, w, state, changed, goal)
    else:
        result = solve(objective, w, goal, state, changed, changed is None)
    w, gap, stop = result.solution
    if stop is Stop.PROVEN or stop is Stop.NO_MINIMUM or not gap <= tol * unit:
        return result
    return result._replace(solution=Solution(w, gap, Stop.PROVEN))


def tighten(
    objective: LinearObjective, result: Result, tol: float, max_epochs: int | None
) -> Result:
    """Solve on if the objective is so low that weights far from the optimum are within ``tol``.

    A call that made no pass has moved the scores too little to need it.
    """
    unit = objective.null.unit
    while objective.n_evals >= objective.size and objective.penalty.is_coercive:
        w, gap, stop = result.solution
        if stop is not Stop.PROVEN or gap <= MIN_AIM * tol * unit:
            break
        aim = max(objective.value(w) / (CLOSE_FIT * unit), MIN_AIM)
        if gap <= aim * tol * unit:
            break
        more = run_stage(objective, w, result.state, Changed([], []), tol, max_epochs, aim)
        if not more.solution.gap < gap:
            break
        result = more._replace(is_rebuilt=more.is_rebuilt or result.is_rebuilt)
        if more.solution.gap > aim * tol * unit:
            break
    return result


def solve(
    objective: LinearObjective,
    w: Array,
    goal: Goal,
    state: State | None = None,
    changed: Changed | None = None,
    is_first: bool = False,
) -> Result:
    """From ``w``, with no expansion from an earlier call. ``state`` is from before ``changed``."""
    columns, part, start = columns_in_use(objective), objective, w
    if columns is not None:
        part = objective.on_columns(columns[: len(columns) - objective.intercept])
        start = w.take(columns, axis=1)
    memory, ledger = Memory(columns=columns), state.ledger if state else Ledger()
    if state is not None and state.memory is not None and changed is not None:
        added, removed = (part.seen(blocks, objective) for blocks in changed)
        memory = state.memory.on_columns(columns, objective.width).after(
            part, start, added, removed
        )
    # The narrow solver's sums are kept only for all the columns.
    has_choice = columns is None and choice.fits_hessian(part)
    is_narrow = choice.starts_narrow(part) or (has_choice and ledger.calls_for_change(part))
    start = part.without_unused(start)
    with take_threads():
        result = _zero_unused(part, _run_solvers(part, start, goal, memory, is_first, is_narrow))
    if has_choice and result.state is not None and changed is not None:
        if result.state.expansion is None:
            step = result.solution.w - w
            ledger = ledger.record(part, step, changed.size, goal.gap, is_narrow=False)
        else:
            ledger = ledger._replace(regret=0.0)
        result = result._replace(state=result.state._replace(ledger=ledger))
    if columns is None:
        return result
    w = np.zeros(w.shape)
    w[:, columns] = result.solution.w
    state = result.state if result.state and result.state.memory else None
    return Result(result.solution._replace(w=w), state, True)


def rewrite_state(
    objective: LinearObjective,
    weights: tuple[Array, Array],
    state: State,
    changed: Changed,
    source: Array | None,
) -> State | None:
    """Follow rows that keep their serials. The removed ones are in the columns before ``source``.

    ``weights`` are in those columns, and in the objective's.
    """
    n_features = weights[0].shape[1] - objective.intercept
    if (expansion := state.expansion) is None:
        if (memory := state.memory) is None:
            return None
        memory = memory.on_columns(None, weights[0].shape[1])
        memory = memory.after(objective, weights[0], [], changed.removed)
        memory = memory if source is None else memory.take(source, n_features)
        return state._replace(memory=memory.after(objective, weights[1], changed.added, []))
    if not _follow_class_weights(objective, expansion) or (expansion.basis and source is not None):
        return None
    if isinstance(objective.loss, Huber) and state.damping is not None:
        objective.loss = replace(objective.loss, damping=state.damping)
    for terms in changed.removed:
        expansion = expansion.remove_terms(objective, terms)
    if source is not None:
        expansion = expansion.take(source, n_features)
    for terms in changed.added:
        if (expansion := expansion.expand_again(objective, terms)) is None:
            return None
    return state._replace(expansion=expansion)


def columns_in_use(objective: LinearObjective) -> Array | None:
    """Those of the weights, if they are a small part of many, as they are of hashed features."""
    if objective.n_features <= MAX_HESSIAN or not objective.rows.is_sparse:
        return None
    used, bounds = objective.usage > 0, objective.penalty.bounds
    if bounds is not None:
        used |= (bounds[0] > 0) | (bounds[1] < 0)
    if not 0 < 2 * np.count_nonzero(used) <= len(used):
        return None
    return np.append(np.flatnonzero(used), np.arange(objective.n_features, objective.width))


def optimality_gap(objective: LinearObjective, w: Array, tol: float) -> float:
    """How much lower a tight solve gets, plus that solve's own proven gap."""
    unit = objective.null.unit
    if not objective.null.is_attained and objective.intercept:
        return objective.value(w)
    goal = Goal(min(tol / 1000, 1e-7) * unit, objective.size * MAX_EPOCHS)
    best, value = solve(objective, w, goal).solution, objective.value(w)
    gap = value - objective.value(best.w) + best.gap + 1e-15 * value
    return min(max(gap, 0), value) if math.isfinite(value) else math.inf


def _continue(
    objective: LinearObjective,
    w: Array,
    state: State,
    changed: Changed | None,
    goal: Goal,
) -> Result:
    expansion = state.expansion
    assert expansion is not None
    is_stranded = len(expansion.serials) and not isinstance(objective.rows, MemoryRows)
    is_regrouped = not _follow_class_weights(objective, expansion)
    if changed is None or is_stranded or is_regrouped or (count := changed.size) > objective.size:
        return solve(objective, w, goal)
    if state.ledger.calls_for_change(objective) and not choice.starts_narrow(objective):
        return solve(objective, w, goal, State(ledger=state.ledger._replace(regret=0.0)), changed)
    if isinstance(objective.loss, Huber) and state.damping is not None:
        objective.loss = replace(objective.loss, damping=state.damping)
    if objective.loss.is_quadratic and objective.class_weight is not None:
        expansion = replace(expansion, class_weight=objective.class_weight)
    if objective.penalty.spread is not None:
        expansion = expansion.align(objective.penalty)
    for terms in changed.removed:
        expansion = expansion.remove_terms(objective, terms)
    for terms in changed.added:
        if (expansion := expansion.add_terms(objective, terms)) is None:
            return solve(objective, w, goal)
    result = _finish(objective, w, expansion, count, goal)
    if result.state is not None and w.size > FEW_WEIGHTS:
        step = result.solution.w - w
        ledger = state.ledger.record(objective, step, count, goal.gap, is_narrow=True)
        result = result._replace(state=result.state._replace(ledger=ledger))
    return result


def _finish(
    objective: LinearObjective,
    w: Array,
    expansion: Expansion,
    n_changed: int,
    goal: Goal,
    step: Step | None = None,
) -> Result:
    """Solve from an expansion that has followed so many rows."""
    objective.count(n_changed)
    result = _narrow(objective, w, expansion.with_leverage(objective), goal, step)
    return _zero_unused(objective, _polish(objective, result) if n_changed > 4 * w.size else result)


def _follow_class_weights(objective: LinearObjective, expansion: Expansion) -> bool:
    """Choose whether to sum by class, and tell whether the expansion's sums still hold.

    A quadratic loss keeps one Hessian for all its classes, until their weights are seen to move.
    """
    then, was_by_class = expansion.class_weight, ALL not in expansion.sums
    if then is None or objective.class_weight is None:
        return then is objective.class_weight
    now, count = objective.class_weight[: len(then)], len(objective.class_weight)
    if objective.loss.is_quadratic:
        is_same = np.array_equal(now, then)
        has_room = count * objective.width**2 <= MAX_CLASS_SUMS
        objective.sums_by_class = has_room and (was_by_class or not is_same)
        if not objective.sums_by_class:
            return is_same and not was_by_class
    # The rows of a class with no weight were never summed, and must not be subtracted.
    return was_by_class and np.array_equal(now > 0, then > 0)


def _zero_unused(objective: LinearObjective, result: Result) -> Result:
    w = objective.without_unused(result.solution.w)
    return (
        result
        if w is result.solution.w
        else result._replace(solution=result.solution._replace(w=w))
    )


def _run_solvers(
    objective: LinearObjective,
    w: Array,
    goal: Goal,
    memory: Memory,
    is_first: bool,
    is_narrow: bool,
) -> Result:
    loss, penalty = objective.loss, objective.penalty
    if is_first or not (penalty.is_coercive or loss.is_quadratic or not loss.is_self_concordant):
        # With no penalty, earlier weights may be far on the way to a minimum that was not there.
        w, kept = _warm_up(objective)
        memory = Memory(columns=memory.columns, kept=kept)
    elif loss.is_shift_invariant and penalty.is_smooth and memory.gradient is None:
        w = w - w.mean(axis=0)
    if not is_narrow:
        n_passes = TRIAL_STEPS * choice.price_start(objective) / cost.price_pass(objective)
        budget = min(objective.n_evals + n_passes * objective.size, goal.budget)
        solution, memory = wide.solve(objective, w, memory, Goal(goal.gap, budget))
        if solution.stop is Stop.PROVEN or math.isinf(n_passes) or objective.n_evals >= goal.budget:
            return Result(solution, State(memory=memory), True)
        w = solution.w
    result = _narrow(objective, w, None, goal)
    return _polish(objective, result) if is_first else result


def _polish(objective: LinearObjective, result: Result) -> Result:
    """After a large call, so that a small one moves the weights by little but its own effect."""
    if result.state is None or result.state.expansion is None:
        return result
    expansion = result.state.expansion.with_leverage(objective)
    solution = narrow.polish(objective, result.solution, expansion)
    return Result(solution, result.state._replace(expansion=expansion), result.is_rebuilt)


def _narrow(
    objective: LinearObjective,
    w: Array,
    expansion: Expansion | None,
    goal: Goal,
    step: Step | None = None,
) -> Result:
    solution, expansion, is_rebuilt = narrow.solve(objective, w, expansion, goal, step)
    damping = objective.loss.damping if isinstance(objective.loss, Huber) else None
    is_short = solution.gap > max(goal.gap, 1e-13 * objective.null.unit)
    if solution.stop is Stop.STALLED and objective.penalty.is_coercive and is_short:
        other = wide.solve(objective, solution.w, None, goal).solution  # its proof needs no factor
        solution = min(solution, other, key=lambda one: one.gap)
    return Result(solution, State(expansion, damping) if expansion else None, is_rebuilt)


def _warm_up(objective: LinearObjective) -> tuple[Array, Preconditioner | None]:
    """The null model, or a rough fit to every few rows if there are many."""
    w = objective.baseline()
    enough = max(WARM_UP_ROWS, WARM_UP_ROWS_PER_WEIGHT * w.size)
    stride = min(objective.size // enough, 12)
    if stride < 2 or objective.loss.is_quadratic or not objective.is_local:
        return w, None
    blocks = [terms.select(np.arange(0, terms.size, stride)) for terms in objective.blocks()]
    sample = objective.on_rows(blocks, sum(terms.weight.sum() for terms in blocks))
    noise = w.size / sample.size * objective.null.unit  # about what a fit to so few rows loses
    goal = Goal(noise / 20, sample.n_evals + 40 * sample.size)
    start, kept = _warm_up(sample)
    if choice.starts_narrow(sample):
        solution = narrow.solve(sample, start, None, goal).solution
    else:
        solution, memory = wide.solve(sample, start, Memory(kept=kept), goal)
        kept = memory.kept
    return w if solution.stop is Stop.NO_MINIMUM else solution.w, kept
