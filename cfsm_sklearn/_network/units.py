"""Keep a network's units those of the rows held: ``MLP``'s features, and a regressor's targets.

The layers work on values near 1, and buffers of the module convert. So ``module_`` takes and gives
the user's own units.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import nn

from cfsm_sklearn import _tensors
from cfsm_sklearn._family import Family
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._network import start
from cfsm_sklearn._network.losses import apply_link, element_losses
from cfsm_sklearn._network.net import Net
from cfsm_sklearn._network.state import AnyNetwork, Network, Units
from cfsm_sklearn._rows import Batch, Change, Rows
from cfsm_sklearn._rows.base import evenly
from cfsm_sklearn._typing import Array, Table
from cfsm_sklearn.modules import MLP
from cfsm_sklearn.modules._units import FEATURE_BUFFERS, TARGET_BUFFERS, set_units

#: The rows are measured again once this share of them has changed, or a value comes that is this
#: many spreads from the centre.
STALE_SHARE, FAR_OUT = 0.1, 20
#: Sizes within this factor of each other are alike.
ALIKE = 3
#: A spread under this share of the centre is only rounding.
ROUNDING = 1e-12
#: Under this one, float32 has fewer than about ten values to a spread.
TOO_FINE = 1e-6
_FOLLOWED = ("centred", "scaled")


def choose_units(model: Network) -> Units:
    """Decide what a new network follows. The linear module keeps the linear model's objective."""
    is_table = model.layout is not None and model.layout.kind == "a table"
    features = model.resizes and is_table and isinstance(model.serving.module_, MLP)
    targets = "own" if model.classifies or model.is_linear else "undecided"
    return Units(features=features, targets=targets, n_changed=None)


def follow_rows(
    model: AnyNetwork, net: Net, rows: Rows, change: Change | None, is_forced: bool
) -> tuple[AnyNetwork, float]:
    """Bring the units of ``net`` up to date if that is due. Also return how far they moved.

    At a distance of 1, what the network had learnt is of little use.
    """
    units, module = model.units, net.module_
    if not units.features and units.targets == "own":
        return model, 0.0
    if change is not None and units.n_changed is not None and not is_forced:
        units = units._replace(n_changed=(n_changed := units.n_changed + change.size))
        if n_changed < STALE_SHARE * rows.size and not _is_far_out(model, module, change.added):
            return replace(model, units=units), 0.0
    distance = _measure_features(module, rows) if units.features else 0.0
    if units.targets != "own":
        model, moved = _measure_targets(model, net, rows)
        distance = max(distance, moved)
    return replace(model, units=model.units._replace(n_changed=0), anchor=None), distance


def _is_far_out(model: Network, module: nn.Module, added: Batch | None) -> bool:
    if added is None:
        return False
    if model.units.features:
        shift, factor = _read(module, FEATURE_BUFFERS)
        x = added.x
        if not isinstance(x, np.ndarray):
            x, shift, factor = x.data, shift[x.indices], factor[x.indices]
        offset = np.abs(x - shift)
        if np.where(factor > 0, offset * factor > FAR_OUT, offset > 1e-6 * np.abs(shift)).any():
            return True
    if model.units.targets == "own" or model.family.power is not None:
        return False
    centre, scale, _ = _read(module, TARGET_BUFFERS) or (0, 1, 1)
    return bool((np.abs(added.y - centre) > FAR_OUT * scale).any())


def _read(module: nn.Module, names: tuple[str, ...]) -> list[Array]:
    found = (module._buffers.get(name) for name in names)
    return [_tensors.to_numpy(one).astype(np.float64) for one in found if one is not None]


def _write(module: nn.Module, names: tuple[str, ...], *values: Array) -> None:
    set_units(module, dict(zip(names, map(torch.tensor, values), strict=True)))


def _warn_of_rounding(module: nn.Module, name: str, centre: Array, spread: Array) -> None:
    is_lost = (spread > 0) & (spread < TOO_FINE * np.abs(centre))
    if is_lost.any() and _tensors.float_dtype(module) != torch.float64:
        column = int(is_lost.argmax())
        warn(
            f"Column {column} of {name} varies by only {spread[column]:.3g} around "
            f"{centre[column]:.3g}, and the module's float32 rounds that away. Subtract a constant "
            "from it, or use float64: for X with our modules, and module.double() for your own."
        )


def _distance(shift: Array, scale: Array, new_shift: Array, new_scale: Array) -> float:
    larger = np.maximum(scale, new_scale)
    each = (np.abs(new_shift - shift) + np.abs(new_scale - scale)) / larger
    return float(np.minimum(each, 1).mean()) if each.size else 0.0


class Moments(NamedTuple):
    """Weighted totals of some rows, by column."""

    weight: float
    mean: Array
    #: The sum of the squared distances from the mean.
    scatter: Array
    #: The weight of the rows that are not 0.
    nonzero: Array

    @classmethod
    def of(cls, rows: Batch) -> Moments:
        x: Table = rows.x.astype(np.float64)
        weight, total, width = rows.weight, float(rows.weight.sum()), x.shape[1]
        if not total:
            return cls(0.0, *np.zeros((3, width)))
        mean = (weight / total) @ x
        if not sparse.issparse(x):
            return cls(total, mean, weight @ (x - mean) ** 2, weight @ (x != 0))
        columns, weights = x.indices, np.repeat(weight, np.diff(x.indptr))
        nonzero = np.bincount(columns, weights, width)
        has_zeros = np.bincount(columns, weights > 0, width) < np.count_nonzero(weight)
        scatter = np.bincount(columns, weights * (x.data - mean[columns]) ** 2, width)
        return cls(total, mean, scatter + has_zeros * (total - nonzero) * mean**2, nonzero)

    def merge(self, other: Moments) -> Moments:
        total, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / total if total else 0.0
        scatter = self.scatter + other.scatter + self.weight * share * gap**2
        return Moments(total, self.mean + share * gap, scatter, self.nonzero + other.nonzero)


def _measure_features(module: nn.Module, rows: Rows) -> float:
    """Standardise each column, and ignore a constant one.

    The scatter is shared among the rows that are not 0, so that a rare word or category counts
    for about 1, and not for the root of the number of rows.
    """
    total = rows.reduce(lambda part: part.sweep(Moments.of, Moments.merge), Moments.merge)
    spread = np.sqrt(np.maximum(total.scatter, 0) / np.where(total.nonzero > 0, total.nonzero, 1))
    varies = spread > ROUNDING * np.abs(total.mean)
    factor = np.divide(1, spread, out=np.zeros_like(spread), where=varies)
    _warn_of_rounding(module, "X", total.mean, spread * varies)
    shift, old_factor = _read(module, FEATURE_BUFFERS) or (total.mean, factor)
    _write(module, FEATURE_BUFFERS, total.mean, factor)
    both = varies & (old_factor > 0)
    return _distance(shift[both], 1 / old_factor[both], total.mean[both], spread[both])


def _measure_targets(model: AnyNetwork, net: Net, rows: Rows) -> tuple[AnyNetwork, float]:
    y, weight, module = rows.values("y"), rows.values("weight"), net.module_
    if not weight.any():  # nothing may be left of the rows that have gone
        y, weight = np.ones((1, y.shape[1])), np.ones(1)
    is_squared = model.criterion.maker is None and model.family.delta is None
    typical, spread = _locate_targets(y[weight > 0], weight[weight > 0], is_squared)
    shift = apply_link(typical, model.family)
    if model.family.power is not None:
        spread = np.ones_like(spread)
    _warn_of_rounding(module, "y", shift, spread)
    scale = np.where(spread > 0, spread, np.where(shift != 0, np.abs(shift), 1))
    loss_factor = _find_loss_factor(net, model.family, shift, scale)
    mode = model.units.targets
    if mode == "undecided":
        mode = "own" if loss_factor is None else _choose_mode(model, net, rows, shift, spread)
        model = replace(model, units=model.units._replace(targets=mode))
    if mode not in _FOLLOWED:
        return model, 0.0
    if model.first is not None and "" in model.first.layers:  # a scrub must not bring old ones back
        root = {k: v for k, v in model.first.layers[""].items() if k not in TARGET_BUFFERS}
        model = replace(model, first=replace(model.first, layers=model.first.layers | {"": root}))
    if mode == "scaled":
        shift, scale = np.zeros_like(shift), np.hypot(shift, scale)
    ones = np.ones_like(scale)
    old_shift, old_scale, _ = _read(module, TARGET_BUFFERS) or (0 * ones, ones, ones)
    _write(module, TARGET_BUFFERS, shift, scale, ones if loss_factor is None else loss_factor)
    return model, _distance(old_shift, old_scale, shift, scale)


def _locate_targets(y: Array, weight: Array, is_squared: bool) -> tuple[Array, Array]:
    """Return a centre and a spread. Under a loss that may resist outliers, they do too."""
    centre = np.average(y, 0, weight)
    spread = np.sqrt(np.average((y - centre) ** 2, 0, weight))
    if not is_squared:
        centre = np.median(y, axis=0)
        robust = 1.4826 * np.median(np.abs(y - centre), axis=0)  # the deviation, if y is normal
        spread = np.where(robust > 0, robust, spread)
    return centre, np.where(spread > ROUNDING * np.abs(centre), spread, 0)


@torch.no_grad()
def _find_loss_factor(net: Net, family: Family, shift: Array, scale: Array) -> Array | None:
    """Return what makes the loss of an error of ``scale`` a half, as it is for targets near 1.

    Return None for a criterion that is not 0 at the target, and so reads the output another way.
    """
    dtype = _tensors.float_dtype(net.module_) if net.criterion_.state_dict() else torch.float64
    target = _tensors.to_device(family.mean(shift)[None], net.device, dtype)

    def find_loss(errors: int) -> Array:
        scores = _tensors.to_device((shift + errors * scale)[None], net.device, dtype)
        losses = element_losses(net.criterion_, scores, target)
        return _tensors.to_numpy(losses[0] if losses.shape == target.shape else losses.sum())

    if family.power is None and find_loss(0).any():
        return None
    with np.errstate(all="ignore"):
        factor = np.ones(len(shift)) / (find_loss(1) + find_loss(-1))
    return factor if ((factor > 0) & np.isfinite(factor)).all() else None


@torch.no_grad()
def _choose_mode(model: Network, net: Net, rows: Rows, shift: Array, spread: Array) -> str:
    """Leave a user's module as in plain torch, unless its outputs are far from the targets."""
    if model.resizes:
        return "centred"
    is_spread_near_one = (spread == 0) | _are_alike(spread, 1)
    is_near_one = (is_spread_near_one & (np.abs(shift) <= ALIKE)).all()
    if is_near_one and "target_scale" not in net.module_._buffers:
        return "undecided"
    x = rows.take(evenly(range(rows.size), 32)).x
    outputs = net.scores(x).astype(np.float64)
    has_size = _are_alike(np.sqrt((outputs**2).mean(axis=0)), np.hypot(shift, spread))
    if (has_size & ((outputs.std(axis=0) <= ALIKE * spread) | (spread == 0))).all():
        return "own"  # it was trained in these units, or has them built in
    if "target_scale" in net.module_._buffers:
        _write(net.module_, TARGET_BUFFERS[:2], np.zeros_like(shift), np.ones_like(shift))
    small, large = (start.shake_outputs(net, x[:4], size) for size in (10, 100))
    if len(small) == len(large) > 0 and large.abs().max() < ALIKE * small.abs().max():
        return "own"  # it ends in something bounded, which sets its range
    return "centred" if (large < 0).any() and (large > 0).any() else "scaled"


def _are_alike(first: Array, second: Array | float) -> Array:
    return (first <= ALIKE * second) & (second <= ALIKE * first)
