"""Choose the features from the counts of each variable's values.

Under a ridge penalty, a term's scale is the prior standard deviation of its functions' heights. A
curve is a sum of terms whose scales fall as their resolution rises, so it is smooth unless the
rows insist on a step. The constants suit ``C=1``, and ``make accuracy`` measures them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from cfsm_sklearn.preprocessing._axes import Axis, Hats, Indicators
from cfsm_sklearn.preprocessing._basis import Basis, Key, Term
from cfsm_sklearn.preprocessing._counts import Counts, LevelCounts, NumberCounts
from cfsm_sklearn.preprocessing._knots import MIN_ROWS, choose_knots, choose_middle
from cfsm_sklearn.preprocessing._reading import PERIODS, Column

#: Each variable's axes, by resolution.
Axes: TypeAlias = Mapping[str, Mapping[int, Axis]]

#: The scale of a curve's term at each resolution.
CURVE = {2: 1.0, 4: 0.4, 16: 0.25, 64: 0.25}
CATEGORY = 0.4
#: For each resolution, the scale of a surface's term and how many of the first pairs have one.
SURFACE = {2: (1.0, 8), 4: (0.35, math.inf), 12: (0.4, 4), 32: (0.4, 1)}
#: At this resolution a number's axis also has the indicator of a missing value.
BASE = 4
#: A finer resolution than that needs this many rows for each interval.
ROWS_AN_INTERVAL = 40
#: The resolutions that stand for all of a category's levels, and for those that a surface uses.
ALL_LEVELS, COMMON_LEVELS = 0, -1
#: A surface uses the levels that have at least this share of the rows.
COMMON_SHARE = 1 / 100


def make_axes(counts: Mapping[str, Counts], columns: Sequence[Column]) -> Axes:
    """Return each variable's axes by resolution. It has none if it tells no rows apart."""
    axes = {
        name: _make_indicators(own) if isinstance(own, LevelCounts) else _make_hats(own)
        for name, own in counts.items()
    }
    # Until a cycle has come round, it cannot be told from a trend. It would take half of the trend,
    # and give that up on the day that it starts again.
    for name in (column.name for column in columns if column.kind == "dates"):
        knots: Sequence[float] = getattr(axes[name].get(BASE), "knots", ())
        span = knots[-1] - knots[0] if len(knots) else 0
        axes.update({f"{name}.{part}": {} for part, days in PERIODS.items() if span < days})
    return axes


def _make_hats(counts: NumberCounts) -> dict[int, Axis]:
    if counts.is_blank:
        return {}
    finest = max(int(counts.below[-1]) // ROWS_AN_INTERVAL, BASE)
    resolutions = [resolution for resolution in sorted({*CURVE, *SURFACE}) if resolution <= finest]
    if len(counts.values) <= 2:
        resolutions = [BASE]
    knots = choose_knots(counts.values, counts.below, resolutions)
    has_missing = counts.n_missing >= MIN_ROWS
    if not len(knots[0]):
        return {BASE: Hats(knots[0], None)} if has_missing else {}
    middle = choose_middle(counts.values, counts.below)
    return {
        resolution: Hats(places, None if has_missing and resolution == BASE else middle)
        for resolution, places in zip(resolutions, knots, strict=True)
    }


def _make_indicators(counts: LevelCounts) -> dict[int, Axis]:
    if len(counts.counts) < 2:
        return {}
    # A level of a row or two predicts nothing, and may well be an id or a name.
    kept = [level for level, count in counts.counts.items() if count >= MIN_ROWS]
    levels = sorted(level for level in kept if level is not None) + [None] * (None in kept)
    least = COMMON_SHARE * sum(counts.counts.values())
    common = [level for level in levels if counts.counts[level] >= least]
    choices = {ALL_LEVELS: levels, COMMON_LEVELS: common}
    return {resolution: Indicators(chosen) for resolution, chosen in choices.items() if chosen}


def make_basis(axes: Axes, pairs: Sequence[tuple[str, str]]) -> Basis:
    """Return the curves of all the variables, and then the surfaces of these pairs."""
    scales = {ALL_LEVELS: CATEGORY, **CURVE}
    terms = [
        Term(keys=((variable, resolution),), scale=scale)
        for variable, own in axes.items()
        for resolution, scale in scales.items()
        if resolution in own
    ]
    for rank, pair in enumerate(pairs):
        terms += list_surface_terms(axes, pair, rank)
    return Basis({key: axes[key[0]][key[1]] for term in terms for key in term.keys}, terms)


def list_surface_terms(axes: Axes, pair: tuple[str, str], rank: int) -> list[Term]:
    """Return the terms of the pair that has this place in ``pairs``, from coarse to fine."""
    scales: dict[tuple[Key, ...], float] = {}
    for resolution, (scale, n_pairs) in SURFACE.items():
        first, second = (_find_nearest(axes[variable], resolution) for variable in pair)
        if first and second and rank < n_pairs:
            scales.setdefault(((pair[0], first), (pair[1], second)), scale)
    return [Term(keys=keys, scale=scale) for keys, scale in scales.items()]


def _find_nearest(axes: Mapping[int, Axis], resolution: int) -> int | None:
    return max((one for one in axes if one <= resolution and one != ALL_LEVELS), default=None)
