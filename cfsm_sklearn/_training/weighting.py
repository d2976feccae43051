"""The weights that models see, as a function of the rows' given weights and times.

Under a half-life h, a row of time t has the true weight ``given * 2 ** ((t - now) / h)``. Models
see ``given * 2 ** ((t - origin) / h - exponent)`` instead, with a fixed origin. The two differ by
one factor for all rows, which a weighted mean ignores, so the passing of time changes no row. This
is forward decay (Cormode and others, 2009). When the weights' total drifts out of a safe range,
a new origin and exponent are chosen, and every row is weighed again.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from cfsm_sklearn._data.times import measure_elapsed
from cfsm_sklearn._rows import MemoryRows, Rows
from cfsm_sklearn._rows.base import Fields
from cfsm_sklearn._typing import Array

#: The range of the total weight. Within it, even float32 has room for products with gradients.
MIN_TOTAL, MAX_TOTAL = 2.0**-40, 2.0**48
#: Below two to this power a weight is 0, so that dividing by a class's total cannot overflow.
MIN_POWER = -900
#: A weight stops at two to this power. That puts the total out of range, so it never stays there.
MAX_POWER = 50


class Weighting(NamedTuple):
    """A store under one has the field "given_weight". With none, models see the given weights."""

    #: In ticks, or None for weights that are only scaled.
    half_life: float | None
    #: A multiple of the half-life, so that it does not keep the time of a row that is removed.
    origin: float
    exponent: int

    def weights(self, given: Array, times: Array | None) -> Array:
        mantissa, power = self._split(given, times)
        weight = mantissa * np.exp2(power.clip(MIN_POWER, MAX_POWER))
        weight[power < MIN_POWER] = 0
        return weight

    def scale(self, now: float | None) -> float:
        """A row's true weight over the one that models see. It stays above 0, to be divided by."""
        age = (now - self.origin) / self.half_life if self.half_life and now is not None else 0
        return 2.0 ** min(max(self.exponent - age, -500), 500)

    def _split(self, given: Array, times: Array | None) -> tuple[Array, Array]:
        """Each weight as a mantissa and a power of two, which neither overflow nor underflow."""
        mantissa, power = np.frexp(given)
        power = power - float(self.exponent)
        if self.half_life is not None:
            assert times is not None
            power += measure_elapsed(times, self.origin) / self.half_life
        return mantissa, power


def is_in_range(total: float) -> bool:
    return MIN_TOTAL <= total <= MAX_TOTAL


def choose_weighting(
    rows: Rows | Fields, current: Weighting | None, half_life: float | None, now: float | None
) -> Weighting | None:
    """The weighting under which the heaviest of these rows weighs about 1, if they need one."""
    origin = 0 if half_life is None or now is None else _multiple(now, half_life)
    trial, names = Weighting(half_life, origin, 0), _inputs(current, half_life)

    def extent(fields: Fields) -> tuple[float, float]:
        given = fields[names[0]]
        power = trial._split(given, fields.get("time"))[1]
        return power.max(where=given > 0, initial=-np.inf), given.sum()

    def of_part(part: MemoryRows) -> tuple[float, float]:
        return extent(part.select(None, names))

    if isinstance(rows, Rows):
        top, total = rows.reduce(of_part, lambda a, b: (max(a[0], b[0]), a[1] + b[1]), "labels")
    else:
        top, total = extent(rows)
    if half_life is None and (is_in_range(total) or not total):
        return None
    return trial._replace(exponent=math.ceil(top) if total else 0)


def weigh_fields(fields: Fields, weighting: Weighting | None) -> Fields:
    """The two weight fields of these rows under ``weighting``. One that is not needed is None."""
    given = fields["given_weight" if "given_weight" in fields else "weight"]
    if weighting is None:
        return {"weight": given, "given_weight": None}
    return {"weight": weighting.weights(given, fields.get("time")), "given_weight": given}


def reweigh(rows: Rows, old: Weighting | None, new: Weighting | None) -> Rows:
    if new == old:
        return rows
    return rows.with_fields(
        partial(weigh_fields, weighting=new), _inputs(old, new and new.half_life)
    )


def weights_at(rows: Rows, slots: Array, old: Weighting | None, new: Weighting | None) -> Array:
    """Under ``new``, of some rows that are held under ``old``."""
    return weigh_fields(rows.select(slots, _inputs(old, new and new.half_life)), new)["weight"]


def given_field(weighting: Weighting | None) -> str:
    return "weight" if weighting is None else "given_weight"


def _inputs(current: Weighting | None, half_life: float | None) -> list[str]:
    return [given_field(current), *(["time"] if half_life else [])]


def _multiple(now: float, half_life: float) -> float:
    """The next one from ``now`` towards 0. It is an int if ``now`` is, to keep every digit."""
    whole = abs(now) // half_life * half_life * (1 if now >= 0 else -1)
    return int(whole) if isinstance(now, int) else float(whole)
