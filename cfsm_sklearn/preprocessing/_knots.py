"""Where a curve may bend, as a function of the values held and of nothing else.

The candidates are fixed in advance: they are the midpoints of a binary subdivision of the
floating-point numbers, which halves the exponent's range first and the mantissa's after it. A
midpoint is a knot while enough rows lie in each half of its cell. So knots are dense where rows
are, as quantiles would be, but they never move. A few come and go as the rows change, and each of
those alters the features of the rows between its two neighbours only.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array

#: One value counts for at most this share of the rows, so that a spike leaves knots for the rest.
MAX_SHARE = 1 / 16
#: The fewest rows on each side of a knot.
MIN_ROWS = 3
#: A curve is flat beyond its end knots, which leave out between these shares of the rows.
TAIL = (1 / 500, 1 / 100)
#: The quantiles between which a typical value lies.
MIDDLE = np.array([0.4, 0.6])


def choose_knots(values: Array, below: Array, resolutions: Sequence[int]) -> list[Array]:
    """Return sorted knots for each resolution, which is about its number of intervals.

    ``values`` are distinct and sorted, and ``below[i]`` counts the rows under ``values[i]``.
    """
    if len(values) < 2:
        return [np.empty(0) for _ in resolutions]
    cap = max(int(below[-1] * MAX_SHARE), 2 * MIN_ROWS)
    # A value with more rows than that is at one of these ranks.
    ends = below.searchsorted(np.arange(0, below[-1], cap), "right")
    if (below[ends] - below[ends - 1] > cap).any():
        below = np.append(0, np.minimum(np.diff(below), cap).cumsum())
    total = int(below[-1])
    fewest = min(MIN_ROWS - 1, total // 4)
    outer, inner = (int(total * share) for share in TAIL)
    first, last = _choose_ends(values, below, outer, max(inner, fewest))
    if first >= last:  # all but a few rows have one value
        first, last = _choose_ends(values, below, 0, fewest)
    if first >= last:
        return [np.empty(0) for _ in resolutions]

    needs = [max(total / (1.5 * resolution), MIN_ROWS) for resolution in resolutions]
    places, support, rival = _list_candidates(values, below, float(min(needs)))
    is_inside = (first < places) & (places < last)
    chosen = (places[is_inside & (rival < need) & (need <= support)] for need in needs)
    return [np.concatenate(([first], np.sort(inner), [last])) for inner in chosen]


def choose_middle(values: Array, below: Array) -> float:
    """Return a round number near the median."""
    ranks = (below[-1] * MIDDLE).astype(int)
    return _find_roundest(*values[below.searchsorted(ranks, "right") - 1].tolist())


def _choose_ends(values: Array, below: Array, outer: int, inner: int) -> tuple[float, float]:
    """Return round numbers that leave out between ``outer`` and ``inner`` rows at each end."""
    ranks = [outer, inner, below[-1] - 1 - inner, below[-1] - 1 - outer]
    a, b, c, d = values[below.searchsorted(ranks, "right") - 1].tolist()
    return _find_roundest(a, b), _find_roundest(c, d)


def _find_roundest(low: float, high: float) -> float:
    """Return the number between these two, or one of them, that the subdivision reaches first."""
    if low <= 0 <= high:
        return 0.0
    if high < 0:
        return -_find_roundest(-high, -low)
    before, last = (np.array([low, high]).view(np.int64) - [1, 0]).tolist()
    shift = (before ^ last).bit_length() - 1
    return float(np.int64(last >> shift << shift).view(np.float64))


@kernel
def _list_candidates(values: Array, below: Array, need: float) -> tuple[Array, Array, Array]:
    """List the possible knots that ``need`` rows support, with two counts for each.

    A midpoint's support is the count of its cell's smaller half. A frequent value is a knot too,
    on the support of its own rows, and then replaces the midpoint next to it, whose rival it is.
    """
    size = 3 * int(below[-1] / need) + 4
    places, support, rival = np.empty(size), np.empty(size), np.zeros(size)
    bits, magnitude = np.empty(1, np.int64), np.int64(2**63 - 1)
    keys, number = values.view(np.int64), bits.view(np.float64)

    negative = int(np.searchsorted(values, 0.0))
    positive = int(np.searchsorted(values, 0.0, side="right"))
    places[0] = 0.0
    support[0] = min(below[positive], below[-1] - below[negative])
    found = 1
    cells = [(0, negative), (positive, len(values))]
    while cells:
        start, stop = cells.pop()
        if below[stop] - below[start] < need:
            continue
        if stop - start == 1:
            places[found], support[found] = values[start], below[stop] - below[start]
            found += 1
            continue
        one, other = keys[start] & magnitude, keys[stop - 1] & magnitude
        shift = 0
        while (one ^ other) >> (shift + 1):
            shift += 1
        bits[0] = max(one, other) >> shift << shift
        # A value that is the midpoint itself goes with the half that is further from zero.
        if values[start] > 0:
            midpoint = number[0]
            split = start + int(np.searchsorted(values[start:stop], midpoint))
            neighbour = split
        else:
            midpoint = -number[0]
            split = start + int(np.searchsorted(values[start:stop], midpoint, side="right"))
            neighbour = split - 1
        smaller = min(below[split] - below[start], below[stop] - below[split])
        if smaller >= need:
            places[found], support[found] = midpoint, smaller
            rival[found] = below[neighbour + 1] - below[neighbour]
            found += 1
        cells.append((start, split))
        cells.append((split, stop))
    return places[:found], support[:found], rival[:found]
