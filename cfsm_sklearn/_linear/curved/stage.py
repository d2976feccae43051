"""One stage: follow the changed rows, step, and move the anchor only if the gap asks for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from cfsm_sklearn._linear.curved.anchor import Anchor
from cfsm_sklearn._linear.curved.coast import LEFT, Coast, coast
from cfsm_sklearn._linear.curved.columns import Columns, columns_for
from cfsm_sklearn._linear.curved.follow import follow, is_reweighted, still_sound
from cfsm_sklearn._linear.curved.geometry import Geometry
from cfsm_sklearn._linear.curved.newton import Descent
from cfsm_sklearn._linear.curved.separation import has_no_minimum
from cfsm_sklearn._linear.curved.solve import (
    MAX_EPOCHS,
    Goals,
    descend_from,
    from_fewer_rows,
    solve,
)
from cfsm_sklearn._linear.objective import LinearObjective, Terms
from cfsm_sklearn._paper.stage import Outcome, Stage
from cfsm_sklearn._typing import Array

REFRESH_FRACTION = 0.7
#: Rows times weights up to which ``fit`` solves to rounding error, since it costs next to nothing.
SMALL_PROBLEM = 200_000
ROUNDING = 1e-20


class CurvedState(NamedTuple):
    geometry: Geometry
    anchor: Anchor | None
    coast: Coast | None
    #: Rows from this serial number on came while coasting, and are not in the sums yet.
    unsummed: int
    #: Rows added or removed since the anchor was set.
    n_changed: int
    columns: Columns | None = None

    @property
    def remembers_removed(self) -> bool:
        return self.geometry.remembers_removed


def curved_csvrg(
    objective: LinearObjective, w: Array, state: CurvedState | None, stage: Stage
) -> Outcome:
    columns, fits = columns_for(objective, state.columns if state else None)
    state = state if fits else None
    if columns is None:
        return _stage(objective, w, state, stage)
    narrow = objective.like(used=columns.in_use(objective.used), column=columns.column)
    outcome = _stage(narrow, columns.narrow(w), state, stage)
    state = outcome.state._replace(
        columns=columns.released(objective.used) if stage.removes else columns
    )
    return outcome._replace(weights=columns.widen(outcome.weights), state=state)


def _stage(
    objective: LinearObjective, w: Array, state: CurvedState | None, stage: Stage
) -> Outcome:
    if state is None or stage.change is None:
        return _moved(objective, w, None, stage)
    (geometry, anchor, coasting, unsummed, n_changed, _), rows = state, objective.rows
    tol, fraction = stage.settings.tol, stage.settings.refresh_fraction
    changes = [
        (part, sign) for batch, sign in stage.change.signed() for part in objective.split(batch)
    ]
    n_changed += sum(terms.design.size for terms, _ in changes)
    limit = rows.size * (REFRESH_FRACTION if fraction is None else fraction)
    if anchor is not None and (n_changed >= limit or is_reweighted(objective, anchor)):
        anchor = None
    step = None
    if anchor is not None and coasting is not None and len(changes) <= 2:
        step = coast(objective, w, coasting, anchor.probes, changes, tol)
    w = objective.without_unused(step.w if step else w)

    for terms, sign in changes:
        if sign < 0 and terms.serial[0] < unsummed:
            # At once, since a removed row cannot be kept for later.
            gone = terms if terms.serial[-1] < unsummed else terms.select(terms.serial < unsummed)
            anchor, geometry = follow(objective, anchor, geometry, gone, -1, stage, bool(coasting))
    if stage.removes and not geometry.remembers_removed:
        geometry = replace(geometry, remembers_removed=True)
    if step and step.enough:
        return Outcome(w, CurvedState(geometry, anchor, step.coast, unsummed, n_changed))

    added = [terms for terms, sign in changes if sign > 0]
    new: Iterable[Terms] = added
    if not added or added[0].serial[0] != unsummed:
        new = (terms for batch in rows.since(unsummed) for terms in objective.split(batch))
    for terms in new:
        anchor, geometry = follow(objective, anchor, geometry, terms, 1, stage)
    anchor, sound = still_sound(objective, anchor, geometry, tol)
    if anchor is None or sound is None:
        return _moved(objective, w, sound, stage)

    goals = Goals.of(objective, tol)
    goals = goals._replace(aim=goals.unsolved) if step else goals
    descent, geometry = descend_from(objective, w, anchor, sound, goals, _budget(objective, stage))
    if descent.noise <= max(descent.decrease, 10 * goals.noise):
        w = objective.without_unused(descent.w)
    if not goals.met(descent):
        return _moved(objective, w, geometry, stage)
    miss = step.coast.miss_after(descent.decrease) if step else LEFT
    coasting = Coast.at(objective, w, anchor, geometry, tol, miss, descent.from_anchor)
    return Outcome(w, CurvedState(geometry, anchor, coasting, rows.next_serial, n_changed))


def _moved(
    objective: LinearObjective, w: Array, geometry: Geometry | None, stage: Stage
) -> Outcome:
    """The stage's outcome under a new anchor."""
    tol, rows, w = stage.settings.tol, objective.rows, objective.without_unused(w)
    if geometry is not None and geometry.is_due(rows.size):
        geometry = None
    wish = tol
    if stage.number == 1:
        w, wish = from_fewer_rows(objective, w, stage.rng), _fit_tol(objective, w, tol)
    descent, anchor, geometry = solve(
        objective, w, geometry, tol, wish, _budget(objective, stage), stage.rng
    )
    w, warning = objective.without_unused(descent.w), _shortfall(objective, descent, stage)
    if stage.removes:
        geometry = replace(geometry, remembers_removed=True)
    coasting = Coast.at(objective, w, anchor, geometry, tol, LEFT, descent.from_anchor)
    coasting = None if warning else coasting
    kept = None if anchor.gradient is None else anchor
    return Outcome(w, CurvedState(geometry, kept, coasting, rows.next_serial, 0), True, warning)


def _budget(objective: LinearObjective, stage: Stage) -> int:
    return objective.size * (stage.settings.max_epochs or MAX_EPOCHS)


def _fit_tol(objective: LinearObjective, w: Array, tol: float) -> float:
    """``fit`` goes past ``tol`` where that is cheap."""
    if objective.size * w.size <= SMALL_PROBLEM and objective.alpha:
        return min(tol, 100 * ROUNDING)
    return tol


def _shortfall(objective: LinearObjective, descent: Descent, stage: Stage) -> str | None:
    if has_no_minimum(objective, descent.w):
        return (
            "A hyperplane separates some rows of a class from the others, so with alpha=0 the loss "
            "has no minimum and the weights are arbitrary. Set alpha above 0."
        )
    tol, gap = stage.settings.tol, descent.error / objective.unit
    if gap <= 0.7 * tol:
        return None
    epochs = stage.settings.max_epochs or MAX_EPOCHS
    if objective.n_evals >= _budget(objective, stage):
        return (
            f"The gap may still be above tol={tol:g} after max_epochs={epochs} passes. "
            "Raise max_epochs, tol or alpha, or scale the features."
        )
    return (
        f"Rounding error stopped the solver while the gap may still be above tol={tol:g}. "
        "Raise tol or alpha, or scale the features and remove extreme values."
    )
