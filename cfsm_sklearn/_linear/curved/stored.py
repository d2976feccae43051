"""The solver's state as plain data. Sampled rows are saved by serial number, not a second time.

This is only a cache. Raise ``LAYOUT`` when a field changes its name or meaning: an older one is
then dropped as it loads, and the next call builds a new one.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

from cfsm_sklearn._linear.curvature import Curvature, Factored, Hessian
from cfsm_sklearn._linear.curved.anchor import Anchor, Readings
from cfsm_sklearn._linear.curved.coast import Coast
from cfsm_sklearn._linear.curved.columns import Columns
from cfsm_sklearn._linear.curved.geometry import Geometry
from cfsm_sklearn._linear.curved.stage import CurvedState
from cfsm_sklearn._linear.design import Design, renumbered
from cfsm_sklearn._linear.objective import Terms
from cfsm_sklearn._rows import Rows
from cfsm_sklearn._typing import Plain

LAYOUT = 1


def to_plain(state: CurvedState) -> Plain:
    geometry, anchor, coast, unsummed, n_changed, columns = state
    plain: Plain = {"geometry": {**vars(geometry), "curvature": _curvature(geometry.curvature)}}
    if anchor is not None:
        design = anchor.terms.design
        # The blocks are rebuilt as they were, so that a copy's sums round as the original's do.
        blocks = [[span.stop, sparse.issparse(block)] for block, span in design.parts]
        terms = {"serial": anchor.terms.serial, "blocks": blocks, "single": design.single}
        plain["anchor"] = {**vars(anchor), "terms": terms, "readings": anchor.readings._asdict()}
    plain["layout"], plain["counts"] = LAYOUT, [unsummed, n_changed]
    if columns is not None:
        plain["columns"] = [columns.feature, len(columns.column)]
    if coast is not None:
        # Only a removal parts it from the geometry's, and then no state is saved.
        assert coast.hessian is geometry.curvature
        plain["coast"] = {**coast._asdict(), "hessian": None}
    return plain


def from_plain(plain: Plain, rows: Rows) -> CurvedState | None:
    if plain["layout"] != LAYOUT:
        return None
    fields = plain["geometry"]
    geometry = Geometry(**{**fields, "curvature": _curvature_from(fields["curvature"])})
    columns = Columns.of(*plain["columns"]) if "columns" in plain else None
    unsummed, n_changed = plain["counts"]
    if "anchor" not in plain:
        return CurvedState(geometry, None, None, unsummed, n_changed, columns)
    coast = plain.get("coast")
    if coast is not None:
        coast = Coast(**{**coast, "hessian": geometry.curvature})
    fields = plain["anchor"]
    batch, blocks, start = rows.take(rows.ranks_of(fields["terms"]["serial"])), [], 0
    if columns is not None:
        batch = batch._replace(x=renumbered(batch.x, columns.column, len(columns.feature)))
    for stop, is_sparse in fields["terms"]["blocks"]:
        block = batch.x[start:stop].copy()
        blocks.append(block.toarray() if sparse.issparse(block) and not is_sparse else block)
        start = stop
    n_features = batch.x.shape[1]
    design = Design(
        blocks, n_features, fields["point"].shape[1] > n_features, fields["terms"]["single"]
    )
    parts = {"terms": Terms(design, *batch[1:]), "readings": Readings(**fields["readings"])}
    return CurvedState(geometry, Anchor(**{**fields, **parts}), coast, unsummed, n_changed, columns)


def _curvature(curvature: Curvature) -> Plain:
    if isinstance(curvature, Factored):
        return dict(vars(curvature))
    return {
        "triangle": curvature.sums[np.tri(len(curvature.sums), dtype=bool)],
        "centre": curvature.centre,
        "ridge": curvature.ridge,
        "total_weight": curvature.total_weight,
    }


def _curvature_from(plain: Plain) -> Curvature:
    if "triangle" not in plain:
        return Factored(**plain)
    size = int(np.sqrt(2 * len(plain["triangle"])))
    sums, lower = np.empty((size, size)), np.tri(size, dtype=bool)
    sums[lower] = sums.T[lower] = plain["triangle"]
    return Hessian(sums, plain["centre"], plain["ridge"], plain["total_weight"])
