"""Bring the anchor's sums and sample up to date from the changed rows alone."""

from __future__ import annotations

import numpy as np

from cfsm_sklearn._frozen import evolved
from cfsm_sklearn._linear.curvature import Hessian, hessian_sum
from cfsm_sklearn._linear.curved.anchor import Anchor, Readings, chance_on_arrival, read_rows
from cfsm_sklearn._linear.curved.geometry import Geometry
from cfsm_sklearn._linear.objective import LinearObjective, Terms
from cfsm_sklearn._paper.objective import row_weights
from cfsm_sklearn._paper.stage import Stage


def follow(
    objective: LinearObjective,
    anchor: Anchor | None,
    geometry: Geometry,
    terms: Terms,
    sign: int,
    stage: Stage,
    ordinary: bool = False,
) -> tuple[Anchor | None, Geometry]:
    """Rows came (``sign`` is 1) or went (-1). If ``ordinary``, none is a giant."""
    design, curvature = terms.design, geometry.curvature
    share = sign if ordinary else sign * geometry.share(design)
    moments = design.moments((share * objective.weights(terms))[None], curvature.centre)[0]
    if anchor is not None:
        weight = row_weights(terms, anchor.class_weight)
        if sign > 0:
            readings = read_rows(objective, terms, anchor.point, anchor.probes, share)
            chance = chance_on_arrival(objective, anchor, readings, weight, geometry.exact)
            residual, local = readings.residual, readings.local
            sample, sampled = _joined(anchor, terms, readings._replace(chance=chance), stage)
        else:
            residual, local = objective.derivatives(anchor.point, terms)
            sample, sampled = _without(anchor, terms)
        weight = share * weight
        gradient = anchor.gradient + design.pull(residual * weight)
        anchor = evolved(anchor, gradient=gradient, terms=sample, readings=sampled)
        objective.count(design.size * (1 + geometry.exact))
        if isinstance(curvature, Hessian) and geometry.exact:
            part = hessian_sum(design, objective.loss, local, sign * weight, curvature.centre)
            sums = (np.add if sign > 0 else np.subtract)(curvature.sums, part, out=part)
            curvature = Hessian(sums, curvature.centre, objective.ridge, objective.total_weight)
        if sample.design.size > anchor.max_sample:
            anchor = None
    spread, n_changed = geometry.spread + moments, geometry.n_changed + design.size
    giants = geometry.has_giants or (sign > 0 and bool(np.min(share) < 1))
    return anchor, evolved(
        geometry, curvature=curvature, spread=spread, n_changed=n_changed, has_giants=giants
    )


def still_sound(
    objective: LinearObjective, anchor: Anchor | None, geometry: Geometry, tol: float
) -> tuple[Anchor | None, Geometry | None]:
    """With None for whatever the changes have made unreliable."""
    curvature = geometry.curvature
    if geometry.has_drifted(objective):
        return None, None
    if anchor is None:
        return None, geometry
    if anchor.terms.design.single and not geometry.allows_single(objective, tol):
        return None, geometry
    if geometry.exact and isinstance(curvature, Hessian):
        # Rows may also have come and gone without ever being summed.
        hessian = Hessian(curvature.sums, curvature.centre, objective.ridge, objective.total_weight)
        return (anchor, evolved(geometry, curvature=hessian)) if hessian.accurate else (None, None)
    return anchor, geometry


def is_reweighted(objective: LinearObjective, anchor: Anchor) -> bool:
    """Whether the class weights have moved too far from those that the sample was drawn under."""
    then, now = anchor.class_weight, objective.class_weight
    if then is None or now is None or len(then) != len(now):
        return then is not now
    return bool((np.abs(now - then) > 0.1 * then).any())


def _joined(
    anchor: Anchor, terms: Terms, readings: Readings, stage: Stage
) -> tuple[Terms, Readings]:
    if readings.chance.any():
        drawn = stage.rng.random(terms.design.size) < readings.chance
        if drawn.any():
            return anchor.terms.joined(terms.select(drawn)), anchor.readings.joined(
                readings.select(drawn)
            )
    return anchor.terms, anchor.readings


def _without(anchor: Anchor, terms: Terms) -> tuple[Terms, Readings]:
    serial = anchor.terms.serial
    if len(serial):
        places = serial.searchsorted(terms.serial)
        if (gone := serial.take(places, mode="clip") == terms.serial).any():
            keep = np.ones(len(serial), bool)
            keep[places[gone]] = False
            return anchor.terms.select(keep), anchor.readings.select(keep)
    return anchor.terms, anchor.readings
